"""The bus bandwidth that healthy hardware reaches, and the floor that it must clear. All in GB/s."""

import re
import tomllib
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.resources import files

from gpufleet.spec.hardware import Hardware

_DATA = tomllib.loads((files("gpufleet.catalog") / "data" / "bandwidth.toml").read_text(encoding="utf-8"))
_NETWORK, _FLOOR = _DATA["network"], _DATA["floor"]

GIB = 2**30
FULL_NODE = 8
_RING_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")
_POINT_TO_POINT = ("alltoall", "sendrecv")
_OWN_FLOOR = "Give your own floor with {min_busbw}."


@dataclass(frozen=True)
class GpuModel:
    name: str
    ring: float = 0
    one_node: float = 0
    two_nodes: float = 0
    rack: float = 0
    nic_gbps: float = 0
    per_node: int = FULL_NODE
    switched: bool = True
    """Whether a node of 8 joins them through NVSwitch."""
    nics_fed: int = 1
    """How many standard NICs one GPU can keep busy."""
    grace: bool = False
    """Whether it reaches its NICs through a Grace CPU. Its NVLink may then reach other nodes too."""
    unnamed: bool = False
    """A cloud's label for a chip that it does not name."""
    published_nodes: int = 2
    """For AMD's: up to how many nodes all_reduce has a published figure."""
    source: str = ""

    @property
    def nvlink(self) -> bool:
        return self.ring > 0


@dataclass(frozen=True)
class Workload:
    collective: str = "all_reduce"
    nodes: int = 1
    ring: bool = False
    """NCCL_ALGO=Ring, or anything else that rules out NVLink SHARP."""
    loopback: bool = False
    """One node forced through its NICs."""
    per_rail: bool = False
    """NCCL_TESTS_SPLIT, with one GPU of each node in a group."""
    size: int | None = None
    """The largest message in bytes. Left out, it is large enough to fill the links."""
    tree: bool = False
    in_one_rack: bool = False
    """The nodes share an NVLink domain, and NCCL may use it."""
    network: str = ""
    """One of the data's `networks`. Empty for InfiniBand and RoCE."""

    @property
    def is_default_all_reduce(self) -> bool:
        return self.collective == "all_reduce" and not (self.ring or self.tree or self.loopback or self.per_rail)


@dataclass(frozen=True)
class Expectation:
    busbw: float | None
    """None, as is the floor, where there is no fast link to measure and a run is judged on correctness alone."""
    floor: float | None
    basis: str
    ceiling: float | None = None
    """More than this cannot have crossed the NICs."""
    assumed: bool = False
    """The NICs were not given, so meeting the floor is a pass, but missing it is inconclusive."""
    inconclusive_from: float | None = None
    """Where the cloud has published a run under the floor: from here up to the floor, a result is inconclusive."""
    without_switch: float | None = None
    """The figure if the GPUs are on a board that wires them to each other, which a log does not show."""
    unpublished: bool = False
    """Derived from other hardware or tests, so meeting the floor is a pass, but missing it is inconclusive."""


@dataclass(frozen=True)
class Unknown:
    reason: str
    remedy: str
    """It names settings by the placeholders of `gpufleet.findings.terms`."""


_GPUS = {name.upper(): GpuModel(name.split()[0], **figures) for name, figures in _DATA["gpus"].items()}
_GPUS |= {name.upper(): GpuModel(name) for name in _DATA["pcie"]["gpus"]}
_GPUS |= {name.upper(): replace(_GPUS[like], name=name, unnamed=True) for name, like in _DATA["unnamed"].items()}


@lru_cache(maxsize=256)
def find_gpu(name: str) -> GpuModel | None:
    """Looks a GPU up by its catalog name or by what the driver prints, such as `NVIDIA A100-SXM4-40GB`."""
    words = re.findall(r"RTX|[A-Z0-9]+", name.upper())
    variants = (gpu for key, gpu in _GPUS.items() if " " in key and set(key.split()) <= set(words))
    gpu = next(variants, None) or next((_GPUS[word] for word in words if word in _GPUS), None)
    if gpu and not gpu.grace and any(mark.upper() in words for mark in _DATA["pcie"]["marks"]):
        return GpuModel(gpu.name)
    return gpu


def is_amd(name: str) -> bool:
    return bool(re.search(r"\b(AMD|MI\d{3}[AX]?)\b", name.upper()))


def with_machine(hardware: Hardware, machine: str) -> Hardware:
    """Fills in the NICs of a machine type that a node or a log names, unless they were given."""
    if machine not in _DATA["machines"] or hardware.nics_per_node == 0:
        return hardware
    count, gbps = _DATA["machines"][machine]
    nics = {"nics_per_node": hardware.nics_per_node or count, "nic_gbps": hardware.nic_gbps or gbps}
    return hardware.model_copy(update=nics)


def large_size(collective: str, ranks: int) -> int:
    """Returns the smallest message size, in bytes, at which a run is judged in full."""
    per_rank = GIB // 64 if collective in _POINT_TO_POINT else GIB // 16
    return min(max(1 << (ranks * per_rank - 1).bit_length(), GIB), 8 * GIB)


def expect(hardware: Hardware, workload: Workload) -> Expectation | Unknown:
    crosses_nics = (workload.nodes > 1 and not workload.in_one_rack) or workload.loopback
    if hardware.gpus_per_node == 1 and workload.nodes == 1:
        return Expectation(None, None, "One GPU has no link to measure.")
    if crosses_nics and hardware.nics_per_node == 0:
        return Expectation(None, None, "These nodes have no RDMA NICs, and plain Ethernet has no figure to meet.")
    gpu = find_gpu(hardware.gpu or "")
    if gpu is None:
        return _unknown_gpu(hardware.gpu)
    if not gpu.nvlink:
        return Expectation(None, None, f"No figure holds for {gpu.name} PCIe cards: their speed depends on the board.")
    if workload.collective not in _RING_COLLECTIVES + _POINT_TO_POINT:
        return Unknown(f"No healthy figure is known for {workload.collective}.", f"Run all_reduce_perf. {_OWN_FLOOR}")
    gpus = hardware.gpus_per_node or gpu.per_node
    if crosses_nics:
        found = _over_network(gpu, gpus, hardware, workload)
    else:
        found = _in_rack(gpu, gpus, workload) if workload.nodes > 1 else _over_nvlink(gpu, gpus, workload)
    is_published = workload.is_default_all_reduce and workload.nodes <= gpu.published_nodes and gpus == FULL_NODE
    if is_amd(gpu.name) and not is_published:
        found = replace(found, unpublished=True)
    if workload.collective == "all_reduce" and (workload.ring or workload.tree):
        found = replace(found, basis=f"{'Tree' if workload.tree else 'Ring'} on {found.basis}")
    if workload.size and found.busbw and found.floor:
        reached = share_reached(found.busbw, workload.collective, gpus * workload.nodes, workload.size)
        # The floor already has room for the last tenth of the rise.
        share = min(1, reached / 0.9)
        lowest = found.inconclusive_from and found.inconclusive_from * share
        return replace(found, floor=found.floor * share, inconclusive_from=lowest)
    return found


def share_reached(busbw: float, collective: str, ranks: int, size: int) -> float:
    """Returns how much of the large-size figure a healthy run shows at a smaller size."""
    # Past a few hundred ranks all_reduce moves to trees, whose start-up cost hardly grows.
    steps = min(ranks, 256) if collective == "all_reduce" else ranks
    return size / (size + busbw * 1e9 * steps * float(_NETWORK["seconds_per_rank"]))


def _unknown_gpu(name: str | None) -> Unknown:
    known = ", ".join(dict.fromkeys(gpu.name for gpu in _GPUS.values() if gpu.nvlink))
    return Unknown(
        f"No healthy figure is known for the GPU {name!r}." if name else "The GPU model is not known.",
        f"Name it with {{gpu}}; there are figures for {known}. {_OWN_FLOOR}",
    )


def _over_nvlink(gpu: GpuModel, gpus: int, workload: Workload) -> Expectation:
    busbw = gpu.ring
    if workload.collective == "all_reduce" and workload.tree:
        busbw *= _NETWORK["tree"]
    elif workload.collective == "all_reduce" and gpus >= FULL_NODE and not workload.ring:
        busbw = gpu.one_node or gpu.ring
    floor = min(busbw * _FLOOR["share"], gpu.ring * _FLOOR["ring_share"])
    # Without a switch a GPU's links are divided among its peers, and those to idle GPUs carry nothing.
    peers = 1 if workload.collective == "sendrecv" else gpus - 1
    without_switch = busbw * peers / 3 if gpus <= 4 and peers < 3 else None
    if not gpu.switched and (gpus < FULL_NODE or workload.collective in _POINT_TO_POINT):
        floor /= 6
    elif without_switch:
        floor /= 3
    basis = f"{gpus} {gpu.name} over {'XGMI' if is_amd(gpu.name) else 'NVLink'}. Source: {gpu.source}."
    return Expectation(busbw, floor, basis, without_switch=None if is_amd(gpu.name) else without_switch)


def _in_rack(gpu: GpuModel, gpus: int, workload: Workload) -> Expectation:
    busbw = gpu.rack if workload.is_default_all_reduce else gpu.ring * (_NETWORK["tree"] if workload.tree else 1)
    floor = min(busbw * _FLOOR["share"], gpu.ring * _FLOOR["ring_share"])
    basis = f"{workload.nodes} x {gpus} {gpu.name} in one NVLink domain. Source: {gpu.source}."
    is_published = workload.collective in ("all_reduce", "all_gather", "reduce_scatter") and gpus == gpu.per_node
    return Expectation(busbw, floor, basis, unpublished=workload.tree or not is_published)


def _over_network(gpu: GpuModel, gpus: int, hardware: Hardware, workload: Workload) -> Expectation:
    nics = hardware.nics_per_node or gpus
    nic_gbps = hardware.nic_gbps or gpu.nic_gbps
    assumed = hardware.nics_per_node is None or hardware.nic_gbps is None
    # A part of a node reaches only the NICs beside its GPUs, and no GPU takes more than its PCIe link carries.
    rails = min(nics, gpus * max(nics // gpu.per_node, 1)) if gpus < gpu.per_node else nics
    node_rate = min(rails * nic_gbps, gpus * gpu.nic_gbps * gpu.nics_fed) / 8 * _NETWORK["efficiency"]
    busbw, source, unpublished = _network_busbw(gpu, gpus, rails, node_rate, workload), gpu.source, False
    if network := _DATA["networks"].get(workload.network):
        is_alike = workload.is_default_all_reduce and (workload.nodes, gpus) == (2, FULL_NODE)
        unpublished = not (is_alike and nics * nic_gbps == network["node_gbps"] and gpu.name in network["two_nodes"])
        if not unpublished:
            busbw, source = network["two_nodes"][gpu.name], f"{network['source']}, over {network['title']}"
    floor = busbw * _FLOOR["partial_share" if gpus == 1 or rails < gpus else "share"]
    if workload.loopback:
        floor *= _FLOOR["loopback_share"] / _FLOOR["share"]
    basis = (
        f"{workload.nodes} x {gpus} {gpu.name} with {nics} x {nic_gbps:g} Gb/s NICs a node"
        f"{' (assumed)' if assumed else ''}. Source: {source}."
    )
    lowest = None
    if not workload.loopback and (cloud := _DATA["clouds"].get((hardware.cloud or "").lower())):
        like_published = replace(workload, size=None) == Workload(nodes=2) and gpus == FULL_NODE
        slow = cloud["two_nodes"] if like_published else _network_busbw(gpu, gpus, rails, cloud["node_gbps"], workload)
        if (published := slow * _FLOOR["share"]) < floor:
            lowest, assumed = published, False
            basis += f" A result as slow as {cloud['source']} is inconclusive."
    # At best a buffer crosses each node's NICs once, which busbw counts nearly twice.
    line_rate = nics * nic_gbps / 8
    one_rail = workload.loopback or workload.per_rail
    ceiling = 2.1 * (max(line_rate / gpus, nic_gbps / 8) if one_rail else line_rate)
    most = None if gpu.grace or gpu.unnamed else ceiling
    return Expectation(busbw, floor, basis, most, assumed, lowest, unpublished=unpublished)


def _network_busbw(gpu: GpuModel, gpus: int, rails: int, node_rate: float, workload: Workload) -> float:
    ranks = gpus * workload.nodes
    if workload.collective == "sendrecv":
        share: float = _NETWORK["sendrecv_pair" if workload.nodes == 2 else "sendrecv_many"]
        return node_rate / max(rails, gpus if workload.loopback or workload.per_rail else 1) * share
    if workload.loopback or workload.per_rail:
        return node_rate / gpus
    if workload.collective == "alltoall":
        return node_rate / gpus * (ranks - 1) / (ranks - gpus)
    ring = min(gpu.ring, node_rate)
    if workload.collective != "all_reduce" or workload.ring:
        return ring
    if workload.tree:
        return min(gpu.ring * float(_NETWORK["tree"]), node_rate if workload.nodes == 2 else node_rate / 2)
    if workload.nodes == 2 and gpus >= FULL_NODE:
        # Two nodes reduce inside each node first, so the buffer crosses the network only once.
        return min(gpu.two_nodes or ring, 2 * node_rate * (ranks - 1) / ranks)
    return ring
