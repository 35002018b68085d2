"""A node's hardware as the node itself reports it."""

import hashlib
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from gpufleet_sandbox.boards.gpus import GpuModel
from gpufleet_sandbox.boards.pci import Layout, Nic, Slot
from gpufleet_sandbox.fabric.kernel_log import amd_kernel_log, flaps, kernel_log
from gpufleet_sandbox.faults import Fault
from gpufleet_sandbox.nodes.machine import Board

_RATES = {10: "SDR", 40: "QDR", 56: "FDR", 100: "EDR", 200: "HDR", 400: "NDR", 800: "XDR"}
_ZERO_COUNTERS = (
    "VL15_dropped",
    "local_link_integrity_errors",
    "port_rcv_constraint_errors",
    "port_rcv_remote_physical_errors",
    "port_xmit_constraint_errors",
    "port_xmit_discards",
)
_OLD_COUNTS = {"excessive_buffer_overrun_errors": 3, "port_rcv_switch_relay_errors": 1, "port_xmit_wait": 812345678}
_PORT_KILLERS = ("dead-port", "nic-fatal")
FIRMWARE = "28.39.3004"
LOST = "GPU is lost"
_GPU_ERRORS = {"lost-gpu": LOST, "gpu-needs-reset": "GPU requires reset"}


@dataclass(frozen=True)
class Node:
    name: str
    board: Board
    partition: str | None = "default"
    id: str = ""
    hostname: str = ""
    """Defaults to the name."""
    address: str = "10.0.0.1"
    interface: str = "eth0"
    leaf: int | None = None
    """Its leaf group within the partition. By default nodes fill the leaves in order."""
    host: str = ""
    """The server whose GPUs and NICs it has. By default it has its own."""
    rack: int | str = 0


@dataclass(frozen=True)
class Gpu:
    index: int
    """As CUDA or HIP numbers it: a missing GPU leaves no gap."""
    slot: int
    uuid: str
    serial: str | None
    active_nvlinks: int
    pcie_width: int
    uncorrected_errors: int
    throttled: bool
    busy: bool
    """In use by a job other than a test."""
    address: str
    error: str | None = None
    """What the driver reports instead of a value when it cannot read the GPU."""
    lifetime_sram_errors: int = 0
    """Uncorrected, and from before this boot."""
    nvlink_errors: int = 0
    changes_clocks: bool = False
    has_old_errors: bool = False
    """It had memory and link errors in the past, and recovered from all of them."""


@dataclass(frozen=True)
class Port:
    device: str
    infiniband: bool
    active: bool
    rate: str
    position: int
    """The index of its NIC in the layout."""
    nic: Nic = field(repr=False)
    symbol_errors: int = 0
    link_downed: int = 0
    pcie_width: int = 16
    has_old_errors: bool = False
    pkey: int = 0xFFFF
    mtu: int = 4220
    first_ip_gid: int = 2
    """On RoCE its IPv4 address is here as v1, and at the next index as v2."""

    @property
    def physical_state(self) -> str:
        return "5: LinkUp" if self.active else "2: Polling" if self.infiniband else "3: Disabled"

    def counters(self) -> dict[str, int]:
        return {
            "symbol_error": self.symbol_errors,
            "port_rcv_errors": self.symbol_errors // 4 + (14 if self.has_old_errors else 0),
            "link_error_recovery": self.link_downed,
            "link_downed": self.link_downed,
            **{name: count if self.has_old_errors else 0 for name, count in _OLD_COUNTS.items()},
            **dict.fromkeys(_ZERO_COUNTERS, 0),
        }

    def files(self) -> list[tuple[str, str]]:
        """List the device's files under /sys/class/infiniband."""
        values: dict[str, object] = {
            "state": "4: ACTIVE" if self.active else "1: DOWN",
            "phys_state": self.physical_state,
            "link_layer": "InfiniBand" if self.infiniband else "Unknown" if self.nic.efa else "Ethernet",
            "rate": self.rate,
            "sm_lid": "0x1" if self.infiniband and self.active else "0x0",
            "pkeys/0": f"{self.pkey if self.infiniband else 0xFFFF:#06x}",
        }
        device = {"hca_type": self.nic.hca_type, "fw_ver": FIRMWARE, "board_id": "MT_0000000838"}
        if self.nic.efa:
            device = {"fw_ver": "0.0.0.0"}
            values |= {"hw_counters/rx_drops": self.symbol_errors, "hw_counters/retrans_timeout_events": 0}
        elif self.nic.pollara:
            device = {"fw_ver": "1.117.5-a-196"}
            values |= {"gids/1": f"fc01:{self.position:04x}{':0000' * 5}:0001"}
            values |= {f"gid_attrs/types/{index}": "RoCE v2" for index in (0, 1)}
        else:
            values |= {f"counters/{name}": count for name, count in self.counters().items()}
            if self.nic.roce and self.nic.role == "compute":
                values |= {"hw_counters/roce_slow_restart": 41 + self.symbol_errors, **dict(self._gids())}
        named = device | {f"ports/1/{name}": value for name, value in values.items()}
        return [(name, f"{value}\n") for name, value in named.items()]

    def interface_files(self) -> dict[str, object]:
        """Return the files of a RoCE port's network interface, by their path under its PCI device."""
        values = {"mtu": self.mtu, "carrier_changes": 2 + 2 * self.link_downed} if self.nic.roce else {}
        return {f"net/rdma{self.position}/{name}": value for name, value in values.items()}

    def _gids(self) -> Iterator[tuple[str, str]]:
        """An empty entry reads as zeros, and has no type. Entry 0 differs by node, and is written elsewhere."""
        ipv4 = f"0000:0000:0000:0000:0000:ffff:0ae0:{self.position + 1:04x}"
        used = {1: "fe80:0000:0000:0000:a288:c2ff:fe00:0001", self.first_ip_gid: ipv4, self.first_ip_gid + 1: ipv4}
        yield from ((f"gids/{index}", used.get(index, ":".join(["0000"] * 8))) for index in range(1, 7))
        yield from ((f"gid_attrs/types/{index}", "RoCE v2" if index % 2 else "IB/RoCE v1") for index in (0, *used))


@dataclass(frozen=True)
class Host:
    model: GpuModel
    gpus: tuple[Gpu, ...]
    ports: tuple[Port, ...]
    kernel_log: tuple[tuple[float, str], ...]
    """Seconds since boot, and the message. It is all that the journal has; the kernel keeps only the end."""
    driver: str
    peermem: bool
    fabric_manager: bool | None
    """None on a board without NVSwitches."""
    memlock: str
    reachable: bool
    hung_driver: bool
    layout: Layout = field(repr=False)
    nvswitches: tuple[Slot, ...] = field(default=(), repr=False)
    kernel_log_readable: bool = True
    product_name: str = ""
    nvlink_domain: tuple[str, int] | None = None
    """The rack's UUID and the partition's id."""
    imex: bool = False

    def smi_number(self, index: int) -> int:
        """Return a GPU's place on the bus, by which nvidia-smi and amd-smi count."""
        return sorted(gpu.address for gpu in self.gpus).index(self.gpus[index].address) if self.model.amd else index

    def sysfs(self) -> dict[str, str]:
        """Return the RDMA devices' files, by their path under /sys."""
        return {f"class/infiniband/{port.device}/{name}": text for port in self.ports for name, text in port.files()}


def describe_host(
    node: Node, faults: Sequence[Fault], at: float, past: Sequence[Fault] = (), first_seen: float = 30
) -> Host:
    """Compute a node's hardware state from its own `faults`, `at` seconds after it booted.

    `past` are those that have ended since then, and `first_seen` is the uptime by which the boot was over.
    """
    board, names = node.board, {fault.name for fault in faults}
    model, driver = board.model, board.driver
    if "old-driver" in names and not model.amd:
        driver = "570.86.15" if model.blackwell else "535.54.03" if driver.startswith("535.") else "535.183.06"
    has_switches = model.nvlinks >= 12 and (board.gpus >= 8 or model.rack > 0)
    nvswitches = board.parts.nvswitches if has_switches and not model.blackwell else ()
    labels = [(id, _serial(model, id)) for id in (_gpu_uuid(node, n) for n in range(board.gpus) if faults or past)]
    log = kernel_log(board.parts, nvswitches, [*past, *faults], driver, at, first_seen, labels)
    return Host(
        model=model,
        gpus=_gpus(node, model, faults, at, past),
        ports=_ports(node, faults, at, past),
        kernel_log=amd_kernel_log(board.parts, log, [*past, *faults]) if model.amd else log,
        driver=driver,
        peermem=board.nics > 0 and "no-gpudirect" not in names,
        fabric_manager="no-fabric-manager" not in names if has_switches else None,
        memlock="64" if "low-memlock" in names else "unlimited",
        reachable="unreachable" not in names,
        hung_driver="hung-driver" in names,
        layout=board.parts,
        nvswitches=nvswitches,
        kernel_log_readable="no-kernel-log" not in names,
        product_name=board.product_name,
        nvlink_domain=_nvlink_domain(node, is_alone="out-of-domain" in names) if model.rack else None,
        imex=model.rack > 0 and "no-imex" not in names,
    )


def _nvlink_domain(node: Node, *, is_alone: bool) -> tuple[str, int]:
    """The default partition of every rack has the same id."""
    rack = uuid.UUID(bytes=hashlib.sha256(f"{node.partition}/{node.rack}".encode()).digest()[:16])
    return str(rack), 1 + int.from_bytes(_part_bytes(node, "partition")[:2]) % 32000 if is_alone else 32766


def _faults_by_part(faults: Sequence[Fault], count: int) -> list[dict[str, Fault]]:
    """Group a node's faults by the GPU or compute NIC that their index selects."""
    return [{fault.name: fault for fault in faults if fault.index % count == number} for number in range(count)]


def _has_old_errors(node: Node, number: int) -> bool:
    """Choose the parts with a history of errors. There are only two patterns, so that nodes can share their /sys."""
    return number % 4 == 1 + hashlib.sha256(node.name.encode()).digest()[0] % 2


def _part_bytes(node: Node, part: object) -> bytes:
    return hashlib.sha256(f"{node.id}/{node.host or node.name}/{part}".encode()).digest()


def _gpu_uuid(node: Node, slot: int) -> str:
    return f"GPU-{uuid.UUID(bytes=_part_bytes(node, slot)[:16])}"


def _serial(model: GpuModel, gpu_uuid: str) -> str | None:
    """Some GPUs give none. Here those are the cards without NVLink."""
    return f"16549{int(gpu_uuid[4:10], 16):08}" if model.nvlinks else None


def port_guids(node: Node) -> list[str]:
    """Return the GUID of each NIC of the layout, as 16 digits."""
    return [f"a088c20300{_part_bytes(node, f'nic {n}')[:3].hex()}" for n in range(len(node.board.parts.nics))]


def _named(faults: Sequence[Fault], name: str, part: int, parts: int) -> list[Fault]:
    return [fault for fault in faults if fault.name == name and fault.index % parts == part]


def _gpus(node: Node, model: GpuModel, faults: Sequence[Fault], at: float, past: Sequence[Fault]) -> tuple[Gpu, ...]:
    board = node.board
    links = model.nvlinks if board.gpus > 1 else 0
    parts = enumerate(_faults_by_part(faults, board.gpus))
    present = [
        (slot, part_faults) for slot, part_faults in parts if not part_faults.keys() & {"missing-gpu", "off-the-bus"}
    ]
    return tuple(
        Gpu(
            index=index,
            slot=slot,
            uuid=_gpu_uuid(node, slot),
            serial=_serial(model, _gpu_uuid(node, slot)),
            active_nvlinks=int(links * part_faults["bad-nvlink"].speed) if "bad-nvlink" in part_faults else links,
            pcie_width=8 if "narrow-pcie" in part_faults else 16,
            uncorrected_errors=2 if "ecc-errors" in part_faults else 0,
            throttled="throttling" in part_faults,
            busy=any(fault.name == "busy-gpus" for fault in faults),
            address=board.parts.gpus[slot].address,
            error=next((error for name, error in _GPU_ERRORS.items() if name in part_faults), None),
            lifetime_sram_errors=6 if "lifetime-ecc" in part_faults else 0,
            nvlink_errors=sum(
                fault.count(at) + (500 if fault.began is None else 0)
                for fault in _named([*past, *faults], "nvlink-errors", slot, board.gpus)
            ),
            changes_clocks="clock-change" in part_faults,
            has_old_errors=board.layout is not None and _has_old_errors(node, slot),
        )
        for index, (slot, part_faults) in enumerate(present)
    )


def _ports(node: Node, faults: Sequence[Fault], at: float, past: Sequence[Fault]) -> tuple[Port, ...]:
    layout = node.board.parts
    compute = (nic.device for nic in layout.compute)
    part_faults = dict(zip(compute, _faults_by_part(faults, len(layout.compute)), strict=True))
    if dead := next((fault for fault in faults if fault.name == "dead-storage-port"), None):
        others = [nic.device for role in ("storage", "management") for nic in layout.nics if nic.role == role]
        part_faults |= {device: {"dead-port": replace(dead, name="dead-port")} for device in others[:1]}
    gone = [_number(device) for device, found in part_faults.items() if "missing-port" in found]
    # The functions of one card share its link.
    narrow = {nic.slot.address[:-1] for nic in layout.compute if "narrow-nic" in part_faults[nic.device]}
    ports, rails = [], len(layout.compute)
    for position, nic in sorted(enumerate(layout.nics), key=lambda entry: _number(entry[1].device)):
        found, number = part_faults.get(nic.device, {}), _number(nic.device)
        if "missing-port" in found:
            continue
        flapping = found.get("flapping-port")
        in_use = nic.role != "unused" and not any(fault.began is None for fault in _fatal(found))
        active = nic.role != "unused" and not _fatal(found) and not (flapping and flaps(flapping, at)[1])
        # Healthy ports have a few old errors too. Only a growing count indicates a fault.
        old = in_use and _has_old_errors(node, position)
        has_old_errors = old and node.board.layout is not None
        # Counters keep what faults that have ended added to them.
        ended = [fault for fault in past if nic.role == "compute" and layout.compute[fault.index % rails] == nic]
        symbol_errors, link_downed = _error_counts([*ended, *found.values()], at)
        is_numbered = not (nic.efa or nic.pollara or "bond" in nic.device)
        ports.append(
            Port(
                # The driver numbers the devices that it finds, so one that is gone renames those after it.
                device=f"mlx5_{number - sum(n < number for n in gone)}" if is_numbered else nic.device,
                infiniband=nic.infiniband,
                active=active,
                rate=_rate(nic, active=active, halved="downrated-port" in found),
                position=position,
                nic=nic,
                symbol_errors=(3 if old else 0) + symbol_errors,
                link_downed=has_old_errors + link_downed,
                pcie_width=8 if nic.slot.address[:-1] in narrow else 16,
                has_old_errors=has_old_errors,
                pkey=_pkey(node, faults),
                mtu=1500 if "wrong-mtu" in found or nic.role != "compute" else Port.mtu,
                first_ip_gid=4 if "wrong-gid" in found else Port.first_ip_gid,
            )
        )
    return tuple(ports)


def _fatal(found: dict[str, Fault]) -> list[Fault]:
    return [found[name] for name in _PORT_KILLERS if name in found]


def _error_counts(faults: Sequence[Fault], at: float) -> tuple[int, int]:
    """Return what a port's faults have added to its symbol errors and to the times that it went down."""
    symbol_errors = link_downed = 0
    for fault in faults:
        if fault.name == "link-errors":
            since_boot = fault.began is None
            symbol_errors += fault.count(at) + 120 * since_boot
            link_downed += (int(fault.age(at) / 60) + 3) * since_boot
        elif fault.name == "flapping-port":
            link_downed += flaps(fault, at)[0]
        else:
            link_downed += fault.name in _PORT_KILLERS
    return symbol_errors, link_downed


def _pkey(node: Node, faults: Sequence[Fault]) -> int:
    """Return the node's partition key, as a full member."""
    isolated = node.partition is None or any(fault.name == "wrong-partition" for fault in faults)
    partition = f"of {node.name}" if isolated else str(node.partition)
    return 0x8001 + int.from_bytes(hashlib.sha256(partition.encode()).digest()[:2]) % 0x7FFE


def _number(device: str) -> int:
    return int(device.removeprefix("rdmap").removesuffix("s0").rpartition("_")[2])


def _rate(nic: Nic, *, active: bool, halved: bool) -> str:
    if not active:
        return "10 Gb/sec (4X SDR)" if nic.infiniband else "40 Gb/sec (4X QDR)"
    signalling = _RATES.get(nic.gbps, "NDR")
    return f"{nic.gbps // 2} Gb/sec (2X {signalling})" if halved else f"{nic.gbps} Gb/sec (4X {signalling})"
