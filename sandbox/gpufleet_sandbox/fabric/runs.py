"""The parameters and results of an nccl-tests run."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Literal

from gpufleet_sandbox.fabric.host import Gpu, Host, Node, Port
from gpufleet_sandbox.fabric.routing import Distance, Route

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "alltoall", "sendrecv", "broadcast", "reduce")
SPLIT_BY_RANK = ("all_gather", "reduce_scatter", "alltoall")
"""Their buffer has a part for each rank."""
Cause = Literal[
    "unreachable", "too-few-gpus", "duplicate-gpu", "fabric-manager", "no-interface", "no-network", "memlock",
    "out-of-memory", "no-answer", "mixed-link-layers", "small-shm", "hung", "gpu-unavailable", "no-imex", "no-gid",
]  # fmt: skip
Average = Literal["first", "mean", "min", "max"]


@dataclass(frozen=True)
class Test:
    __test__: ClassVar[bool] = False  # Not for pytest to collect.

    collective: str = "all_reduce"
    sizes: tuple[int, ...] = (2**33,)
    iterations: int = 20
    warmups: int = 1
    checks: int = 1
    ring: bool = False
    """NCCL_ALGO=Ring."""
    split: bool | str = False
    """True for one group per rail, or a value of NCCL_TESTS_SPLIT such as `DIV 16`."""
    loopback: bool = False
    """Without P2P and shared memory, the GPUs of one node talk through their NICs."""
    average: Average = "mean"
    """How the ranks' times are combined into the one that is printed."""
    gpus: tuple[int, ...] | None = None
    """The GPUs used on each node. The default is as many as the board should have."""
    datatype: str = "float"
    element_bytes: int = 4
    operation: str = "sum"


@dataclass(frozen=True)
class Settings:
    """The effect of NCCL's variables on one node. The defaults are the correct settings."""

    devices: tuple[str, ...] | None = None
    """The RDMA devices that NCCL may use. The default is the compute ones."""
    gpus: tuple[int, ...] | None = None
    """Overrides the test's `gpus` on this node."""
    gpudirect: bool = True
    topology: str | None = None
    """The text of the topology file that NCCL read, which is empty if it read none."""
    merged_nics: bool = False
    plugin: bool = True
    memlock: bool = True
    enough_shm: bool = True
    interface_found: bool = True
    sockets_allowed: bool = True
    verbs_library: bool = True
    """Without libibverbs, `devices` is empty too."""
    notes: tuple[str, ...] = ()
    """The lines that NCCL logs while it reads its variables."""
    hostname: str = ""
    """The hostname of the ranks' container, if it has its own."""
    rack_nvlink: bool = True
    """NCCL_MNNVL_ENABLE."""
    imex_channel: bool = True
    gid_index: int | None = 3
    pxn: bool | None = None
    """The opposite of NCCL_PXN_DISABLE, if that is set."""


@dataclass(frozen=True)
class Member:
    """A node's state during one run."""

    node: Node
    host: Host
    settings: Settings
    ports: tuple[Port, ...]
    """The devices that NCCL opened."""
    gpudirect: bool
    """Whether the driver and the settings allow it."""

    @property
    def hostname(self) -> str:
        return self.settings.hostname or self.node.hostname or self.node.name

    @property
    def efa(self) -> bool:
        return any(nic.efa for nic in self.host.layout.compute[:1])

    @property
    def domain(self) -> object:
        """Is equal for nodes between which NCCL will use NVLink."""
        return (self.settings.rack_nvlink and self.host.nvlink_domain) or self.node.name


@dataclass(frozen=True)
class Rank:
    member: Member
    device: int
    route: Route | None = None
    """None where the node has no RDMA device for NCCL, or no such GPU."""

    @property
    def ports(self) -> tuple[Port, ...]:
        """The ports that this GPU uses."""
        return tuple(port for port in self.member.ports if self.route and port.position in self.route.nics)

    @property
    def gpudirect(self) -> bool:
        return self.member.gpudirect and self.route is not None and self.route.detected == Distance.SWITCH

    @property
    def gpu(self) -> Gpu:
        return self.member.host.gpus[self.device]


@dataclass(frozen=True)
class Failure:
    cause: Cause
    member: Member
    """Where the error is printed, which is not always where the fault is."""
    peer: Member | None = None


@dataclass(frozen=True)
class Row:
    size: int
    seconds: float
    algbw: float
    busbw: float
    wrong: int = 0


@dataclass(frozen=True)
class Run:
    test: Test
    ranks: tuple[Rank, ...] = field(repr=False)
    groups: tuple[tuple[int, ...], ...] = field(repr=False)
    """The ranks of each communicator."""
    failure: Failure | None = field(default=None, repr=False)
    rows: tuple[Row, ...] = ()
    """The out-of-place results."""
    in_place: tuple[Row, ...] = field(default=(), repr=False)
    rails: tuple[float, ...] = ()
    """The bus bandwidth of each group at the last size."""
    size_limit: int | None = None
    """Set if GPU memory was too small for the largest sizes."""
    seconds: float = 0.0
    """The time spent moving data, without the launch."""
    tcp_losses: Mapping[str, float] = field(default_factory=dict)
    """Where the data goes over TCP: by node, the share that is lost."""

    @property
    def outcome(self) -> Literal["ok", "wrong", "error", "hung", "unreachable"]:
        if self.failure is None:
            return "wrong" if any(row.wrong for row in self.rows) else "ok"
        cause = self.failure.cause
        return cause if cause in ("hung", "unreachable") else "error"

    @cached_property
    def domains(self) -> Counter[object]:
        """How many of its ranks each NVLink domain has."""
        return Counter(rank.member.domain for rank in self.ranks)

    @property
    def busbw(self) -> float:
        return self.rows[-1].busbw if self.rows else 0.0

    @property
    def status(self) -> int:
        """The exit status. For a hung run, it is the one that `-T` causes."""
        if self.failure is None:
            return 7 if self.outcome == "wrong" else 0
        statuses = dict.fromkeys(("fabric-manager", "out-of-memory", "gpu-unavailable"), 2)
        statuses |= {"hung": 4, "too-few-gpus": 5, "unreachable": 255}
        return statuses.get(self.failure.cause, 3)
