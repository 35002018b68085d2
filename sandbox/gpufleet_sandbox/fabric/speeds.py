"""How fast a collective goes over given NVLinks, NICs and paths. All bandwidths are in GB/s."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from gpufleet_sandbox.boards.gpus import GpuModel
from gpufleet_sandbox.fabric.runs import SPLIT_BY_RANK, Test


@dataclass(frozen=True)
class Endpoint:
    """One node's part in a communicator."""

    name: str
    model: GpuModel
    nvlink: float
    """The fraction of its normal speed that traffic inside the node achieves."""
    lanes: tuple[tuple[int, float], ...]
    """For each GPU, the NIC that it uses and that NIC's speed."""

    @property
    def nics(self) -> int:
        return len({nic for nic, _ in self.lanes})

    @property
    def slowest_nic(self) -> float:
        return min(speed for _, speed in self.lanes)

    @property
    def lane_speeds(self) -> list[float]:
        """The speed of each GPU's path out of the node. GPUs that share a NIC share its speed."""
        users = Counter(nic for nic, _ in self.lanes)
        return [speed / users[nic] for nic, speed in self.lanes]


@dataclass(frozen=True)
class Paths:
    speed: Callable[[str, str], float]
    """Returns the fraction of its normal speed that traffic between two nodes achieves."""
    slow_path_nodes: Collection[str]
    """Every slow path has one of these nodes at one end."""
    share: float = 1.0
    """The fraction of the NICs' speed that busy uplinks leave to the whole test."""


@dataclass(frozen=True)
class Curve:
    """A collective's time as a function of message size."""

    busbw: float
    factor: float
    """busbw / algbw."""
    pipeline_seconds: float
    """The time that a large message spends filling the pipeline."""

    def seconds(self, size: int) -> float:
        filling = self.pipeline_seconds * size / (size + 2**23)
        return 25e-6 + filling + size * (self.factor or 0.1) / (self.busbw * 1e9)


def bus_factor(collective: str, ranks: int) -> float:
    if collective == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if collective in SPLIT_BY_RANK else 1.0


def curve(test: Test, ends: Sequence[Endpoint], paths: Paths) -> Curve:
    ranks = sum(len(end.lanes) for end in ends)
    factor = bus_factor(test.collective, ranks)
    if test.loopback and ranks > 1:
        return Curve(0.96 * min(min(end.lane_speeds) for end in ends), factor, 100e-6)
    inside = min(_intra_node_busbw(test, end) for end in ends)
    if len(ends) == 1:
        return Curve(inside, factor, 130e-6 if test.collective == "all_reduce" else 60e-6)
    if test.collective == "alltoall":
        return Curve(min(inside, _alltoall(ends, ranks, paths)), factor, 20e-6 * math.log2(len(ends)))
    edges = list(zip(ends, [*ends[1:], ends[0]], strict=True))
    if test.collective == "sendrecv":
        # Only a node's last GPU sends out, to the next node's first.
        wire = min(min(a.lanes[-1][1], b.lanes[0][1]) * paths.speed(a.name, b.name) for a, b in edges)
        return Curve(wire * paths.share * (0.936 if len(ends) == 2 else 0.311), factor, 40e-6)

    # Channels are loaded evenly, so the slowest NIC sets the pace of all.
    network = paths.share * min(
        min(a.nics, b.nics) * min(a.slowest_nic, b.slowest_nic) * paths.speed(a.name, b.name) for a, b in edges
    )
    default_algorithm = test.collective == "all_reduce" and not test.ring
    if default_algorithm and len(ends) == 2 and ranks > 2:
        # A tree sums inside each node first, so the buffer crosses the wire once.
        efficiency = 0.98 if all(end.nics == len(end.lanes) for end in ends) else 0.88
        ceiling = min(end.model.two_nodes * end.nvlink for end in ends)
        return Curve(min(ceiling, network * factor * efficiency), factor, 205e-6)
    # One PCIe card alone has no peer in its node to wait for.
    bound = [end for end in ends if end.model.nvlinks or len(end.lanes) > 1]
    nvlink = min((end.model.ring * end.nvlink for end in bound), default=math.inf)
    ring = min(nvlink, network)
    ring *= 1 - (1 - ends[0].model.ring_across_nodes) * (ring / nvlink) ** 2
    return Curve(ring, factor, 120e-6 * math.log2(len(ends)) if default_algorithm else 70e-6 * len(ends) * factor)


def rack_curve(test: Test, ends: Sequence[Endpoint], link: float, domain_ranks: Sequence[int]) -> Curve:
    """Return the curve where NVLink joins nodes. `link` is what the slowest link between them keeps of its speed.

    Across racks, it is assumed that the smallest sends through all its NICs at once.
    """
    model = ends[0].model
    usual = model.rack if test.collective == "all_reduce" and not test.ring else model.ring
    busbw = (model.alltoall if test.collective == "alltoall" else usual) * link * min(end.nvlink for end in ends)
    if len(domain_ranks) > 1:
        busbw = min(busbw, model.ring, min(domain_ranks) * min(min(end.lane_speeds) for end in ends))
    return Curve(busbw, bus_factor(test.collective, sum(len(end.lanes) for end in ends)), 250e-6)


def _intra_node_busbw(test: Test, end: Endpoint) -> float:
    if test.collective == "alltoall":
        return end.model.alltoall * end.nvlink
    default_algorithm = test.collective == "all_reduce" and not test.ring and len(end.lanes) > 4
    return (end.model.all_reduce if default_algorithm else end.model.ring) * end.nvlink


def _alltoall(ends: Sequence[Endpoint], ranks: int, paths: Paths) -> float:
    """Return the bus bandwidth.

    Each GPU sends to every remote one through its own NIC, so the slowest NIC limits it.
    """

    def busbw(end: Endpoint) -> float:
        remote: float = ranks - len(end.lanes)
        if end.name in paths.slow_path_nodes:
            remote = sum(len(peer.lanes) / paths.speed(end.name, peer.name) for peer in ends if peer is not end)
        return min(end.lane_speeds) * (ranks - 1) / remote

    contention = 1 - 0.06 * (1 - 2 / len(ends))
    return paths.share * contention * min(map(busbw, ends))
