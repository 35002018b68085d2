"""Tells compute ports from storage, management and NVSwitch ports, and pairs them with GPUs."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from gpufleet.health.hardware.facts import HostFacts
from gpufleet.health.hardware.rdma import Port
from gpufleet.spec.hardware import Hardware
from gpufleet.wording import grouped

# Many VMs have a few ordinary Ethernet NICs that can do RDMA.
_MIN_ROCE_PORTS = 4
_BRIDGE_GBPS = 100
_BRIDGED_GPUS = ("B100", "B200", "B300")


@dataclass(frozen=True)
class Rail:
    """A working port, and the GPU that is nearest to it."""

    port: Port
    gpu: int
    """Its place among the node's GPUs."""
    others: tuple[Port, ...] = ()
    """libfabric gives a GPU all the EFA devices beside it, so no test can tell them apart."""

    @property
    def name(self) -> str:
        return " or ".join(port.name for port in (self.port, *self.others))


@dataclass(frozen=True)
class Fabric:
    """The compute ports that every node should have."""

    count: int = 0
    gbps: float = 0
    infiniband: bool = True
    """Otherwise they are RoCE or EFA."""
    models: frozenset[str] = frozenset()
    """Of the adapters. Empty if no port works."""
    given_count: int = 0
    efa: bool = False

    def matching_ports(self, facts: HostFacts) -> list[Port]:
        """Returns the node's ports that are of the fabric's kind, working or not."""
        return [
            port
            for port in candidates(facts, self.given_count)
            if port.infiniband == self.infiniband and (port.model in self.models or not self.models or self.works(port))
        ]

    def ports(self, facts: HostFacts) -> list[Port]:
        return self.matching_ports(facts) if self.count else []

    def works(self, port: Port) -> bool:
        return port.works_at(self.gbps)

    def working(self, facts: HostFacts) -> list[Port]:
        return list(filter(self.works, self.ports(facts)))

    def rails(self, facts: HostFacts) -> list[Rail]:
        """Pairs the working ports with GPUs, in GPU order, so that an index means the same rail on every node."""
        gpus = [gpu.position for gpu in facts.gpus]
        if not gpus:
            return []
        ports = sorted(self.working(facts), key=lambda port: port.position.address)
        closeness = {port.name: [port.position.closeness(gpu) for gpu in gpus] for port in ports}
        load = Counter[int]()
        ranked = []
        for port in sorted(ports, key=lambda port: max(closeness[port.name]), reverse=True):
            best = max(closeness[port.name])
            nearest = [gpu for gpu, close in enumerate(closeness[port.name]) if close == best]
            gpu = min(nearest, key=lambda gpu: load[gpu])
            ranked.append((load[gpu], Rail(port, gpu)))
            load[gpu] += 1
        # Of more ports than the fabric has, those that come last to a GPU are left out.
        rails = [rail for _, rail in sorted(ranked, key=lambda pair: pair[0])[: self.count]]
        rails.sort(key=lambda rail: rail.gpu)
        if not self.efa:
            return rails
        by_gpu = grouped(rails, lambda rail: rail.gpu).values()
        return [replace(first, others=tuple(rail.port for rail in rest)) for first, *rest in by_gpu]


def find_fabric(given: Hardware, nodes: Collection[HostFacts]) -> Fabric:
    """Works out the compute fabric. What is not `given` is the most that any node shows."""
    if given.nics_per_node == 0:
        return Fabric()
    given_count = given.nics_per_node or 0
    pools = [candidates(node, given_count) for node in nodes]
    efa = any(port.efa for pool in pools for port in pool)
    layers = []
    for infiniband in (True, False):
        alike = [[port for port in pool if port.infiniband == infiniband] for pool in pools]
        gbps = given.nic_gbps or max(map(_capacity, alike), default=(0, 0))[1]
        working = max((sum(port.works_at(gbps) for port in ports) for ports in alike), default=0)
        if infiniband or given_count or efa or working >= _MIN_ROCE_PORTS:
            models = frozenset(port.model for ports in alike for port in ports if port.works_at(gbps))
            present = max(map(len, alike), default=0)
            layers.append(((working * gbps, present), working, gbps, infiniband, models))
    _, working, gbps, infiniband, models = max(layers, key=lambda layer: layer[0])
    # GPUs have equal shares, so ports beyond a whole number for each are for something else.
    gpus = given.gpus_per_node or max((len(node.gpus) for node in nodes), default=0)
    if gpus > 1 and working > gpus:
        working -= working % gpus
    return Fabric(given_count or working, gbps, infiniband, models, given_count, efa)


def candidates(facts: HostFacts, given_count: int = 0) -> list[Port]:
    """Returns the ports that the node's own layout and settings leave for NCCL."""
    ports = [port for port in facts.ports if not _is_nvswitch_bridge(port, facts)]
    ports = _narrowed(ports, lambda port: _is_beside_a_gpu(port, facts))
    allowed = _narrowed(ports, lambda port: port.allowed)
    # A setting that leaves out ports that the node should have is a mistake in the setting, and no fault of the node.
    return allowed if len(allowed) >= given_count else ports


def _is_beside_a_gpu(port: Port, facts: HostFacts) -> bool:
    return any(port.position.shared_bridges(gpu.position) for gpu in facts.gpus)


def _is_nvswitch_bridge(port: Port, facts: HostFacts) -> bool:
    # Blackwell boards manage their NVSwitches through InfiniBand ports, which lead nowhere else.
    return (
        port.infiniband
        and port.gbps == _BRIDGE_GBPS
        and any(model in gpu.name for gpu in facts.gpus[:1] for model in _BRIDGED_GPUS)
        and not _is_beside_a_gpu(port, facts)
    )


def _narrowed(ports: list[Port], keep: Callable[[Port], bool]) -> list[Port]:
    """Filters the ports, unless that would drop most of their bandwidth."""
    kept = [port for port in ports if keep(port)]
    return kept if kept and _capacity(kept) >= _capacity([port for port in ports if port not in kept]) else ports


def _capacity(ports: Sequence[Port]) -> tuple[float, float]:
    """Returns the most Gb/s that the ports can carry when all go at one rate, and that rate."""
    rates = sorted((port.gbps for port in ports if port.active), reverse=True)
    return max(((count * rate, rate) for count, rate in enumerate(rates, 1)), default=(0, 0))
