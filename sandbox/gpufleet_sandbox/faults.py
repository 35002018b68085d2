"""The faults that the sandbox can simulate, and the syntax of `--fault`."""

import difflib
from dataclasses import dataclass
from typing import Literal

from gpufleet_sandbox.errors import SandboxError

SYNTAX = (
    "NAME[:NODE][,OPTION=VALUE]... NODE is a VM's id or name, for a Slurm worker too. "
    "Options, where a fault lists them: "
    "nic counts compute ports and gpu GPUs, from 0 (default 3); loss, chance and spread are percentages; "
    "severity is fatal (the default) or nonfatal; rate counts errors a second; every and due are in seconds. "
    "Any fault takes after=SECONDS and for=SECONDS. A node's fault follows its name, unless it has until=reboot, "
    "again=SECONDS (a reboot cures it for that long) or on=host (it stays with the VM's host)."
)
CONSOLE_ACTIONS = {"deleted": "delete vm", "stopped": "stop vm", "preempted": "stop vm"}
JOB = "busy-gpus"


@dataclass(frozen=True)
class Kind:
    description: str
    target: Literal["", "[:NODE]", ":NODE", ":NODE,NODE"] = ":NODE"
    part: Literal["nic", "gpu"] | None = None
    loss: float | None = None
    """The share of its speed, or of its packets, that the part loses by default."""
    intermittent: bool = False
    coded: bool = False
    """Whether it has a code and a severity in the kernel log."""
    noisy: bool = False
    rate: float | None = None
    """How many errors it counts in a second by default."""
    periodic: bool = False
    announced: bool = False

    @property
    def options(self) -> list[str]:
        names = [self.part, self.loss and "loss", self.intermittent and "chance", self.noisy and "spread"]
        names += [self.rate and "rate", self.periodic and "every", self.announced and "due"]
        return [name for name in names if name] + (["code", "severity"] if self.coded else [])


KINDS = {
    "out-of-stock": Kind("No stock; with NODE, stock looks fine and only that node's create fails", "[:NODE]"),
    "no-quota": Kind("The project's quota is used up", ""),
    "small-quota": Kind("The project's quota is 16 GPUs of each kind", ""),
    "new-account": Kind("Each cloud has its documented default quotas", ""),
    "advice-down": Kind("Calls that read stock and quota fail with a server error", ""),
    "lost-reply": Kind("The first reply to each create is lost after it took effect", ""),
    "stalled-reply": Kind("The first create of a VM takes effect, and is never answered", ""),
    "short-tokens": Kind("Access tokens expire after two seconds, on the clouds that issue them", ""),
    "flaky-api": Kind("Some calls get 429 or a server error", ""),
    "late-listing": Kind("A VM is not listed until it has booted", ""),
    "api-down": Kind("Every call fails with a server error", ""),
    "read-only": Kind("The credentials may read, and change nothing", ""),
    "no-host-reports": Kind("The credentials may not report a VM's host as unhealthy", ""),
    "stopped": Kind("The VM was stopped in the console, and stays so after this run"),
    "preempted": Kind("The cloud took the VM back, which leaves it stopped"),
    "deleted": Kind("The VM was deleted in the console, and stays so after this run"),
    "broken-disk": Kind("Data disks and filesystems are in the cloud's error state", "[:NODE]"),
    "maintenance": Kind("The cloud announces maintenance of the VM's host; at due=0 it is under way", announced=True),
    "tcp-fallback": Kind("NCCL finds no InfiniBand device and uses sockets", "[:NODE]"),
    "no-gpudirect": Kind("Traffic between GPU and NIC goes through host memory", "[:NODE]"),
    "slow-nic": Kind("A NIC is slow while its port reports the full rate", part="nic", loss=0.3),
    "bad-cable": Kind("Like slow-nic, but the port is fast when looped to itself", part="nic", loss=0.3),
    "downrated-port": Kind("A port came up at half its rate, and says so", part="nic"),
    "dead-port": Kind("A port is down, and NCCL does without it", part="nic"),
    "missing-port": Kind("A NIC is gone, and the devices after it take its name", part="nic"),
    "narrow-nic": Kind("A NIC's PCIe link has half its lanes", part="nic"),
    "dead-storage-port": Kind("A storage or management port is down, which NCCL does not use"),
    "link-errors": Kind("A port's error counters keep growing", part="nic", loss=0.02, rate=40),
    "flapping-port": Kind("A port keeps going down for a moment", part="nic", periodic=True),
    "nic-fatal": Kind("A NIC's firmware has crashed: the kernel log says so, and its port is down", part="nic"),
    "bad-link": Kind("Only traffic between two nodes is slow, or dead at a loss of 100", ":NODE,NODE", loss=0.5),
    "bad-switch": Kind("One of the node's leaf switches is slow for every node on it", part="nic", loss=0.5),
    "bad-uplink": Kind("Traffic between the node's leaf switches and other leaves is slow", loss=0.8),
    "missing-uplinks": Kind("The node's leaf switches have lost uplinks, which shows only under load", loss=0.5),
    "oversubscribed": Kind("Every leaf switch has fewer uplinks than nodes: 2:1 at a loss of 50", "", loss=0.5),
    "flaky-node": Kind("A NIC is slow in some tests only", part="nic", loss=0.5, intermittent=True),
    "packet-loss": Kind("Some of what the node sends over TCP is lost, which slows some tests", "[:NODE]", loss=0.03),
    "slow-cluster": Kind("Every NIC of every node is equally slow", "", loss=0.4),
    "noise": Kind("The speed of each test varies at random, by that standard deviation", "", noisy=True),
    "wrong-partition": Kind("The node's ports are up, but reach no other node"),
    "wrong-gid": Kind("A RoCE port's addresses have moved from GID index 2 and 3 to 4 and 5", "[:NODE]", part="nic"),
    "wrong-mtu": Kind("A RoCE port's interface has an MTU of 1500", "[:NODE]", part="nic", loss=0.1),
    "security-group": Kind("The security group lets no EFA traffic through", "[:NODE]"),
    "out-of-domain": Kind("A GB200 or GB300 node is alone in an NVLink partition", "[:NODE]"),
    "no-imex": Kind("The IMEX daemon is not running, so NCCL cannot use NVLink between nodes", "[:NODE]"),
    "slow-rack-link": Kind("NVLink to the rest of the rack is slow, with every link up", "[:NODE]", loss=0.5),
    "hung-node": Kind("NCCL tests that include the node never end"),
    "hung-driver": Kind("Like hung-node, and nvidia-smi never answers either"),
    "unreachable": Kind("The node answers no connection"),
    "busy-gpus": Kind("A training job is using the GPUs", "[:NODE]"),
    "missing-gpu": Kind("A GPU has fallen off the bus", part="gpu"),
    "off-the-bus": Kind("Like missing-gpu, with no Xid in the kernel log", part="gpu"),
    "lost-gpu": Kind("A GPU is listed, and its fields say that it is lost", part="gpu"),
    "gpu-needs-reset": Kind("A GPU is listed, and its fields say that it requires a reset", part="gpu"),
    "nvlink-errors": Kind("An NVLink's error counters keep growing", part="gpu", rate=200),
    "bad-nvlink": Kind("Some NVLinks of a GPU are inactive", part="gpu", loss=0.33),
    "narrow-pcie": Kind("A GPU's PCIe link has half its lanes", part="gpu"),
    "ecc-errors": Kind("A GPU has uncorrected memory errors, and a row remap is pending", part="gpu"),
    "lifetime-ecc": Kind("A GPU had uncorrected SRAM errors before this boot", part="gpu"),
    "xid": Kind("The kernel log has an Xid for a GPU, by default 74", part="gpu", coded=True),
    "sxid": Kind("The kernel log has an SXid for an NVSwitch, by default 20034", coded=True),
    "job-xids": Kind("A faulty job has filled the kernel log with its own Xids", "[:NODE]"),
    "log-flood": Kind("Firewall messages push older lines out of the kernel's buffer", "[:NODE]", rate=2000),
    "no-kernel-log": Kind("Not even root may read the kernel log", "[:NODE]"),
    "clock-change": Kind("A healthy GPU shows a hardware slowdown for a moment", part="gpu"),
    "throttling": Kind("A GPU is overheated and slowed by its hardware", part="gpu", loss=0.25),
    "hot-under-load": Kind("A GPU overheats and is slowed only while it computes", part="gpu", loss=0.25),
    "slow-gpu": Kind("A GPU computes slowly, and reports no cause", part="gpu", loss=0.15),
    "slow-host-link": Kind("Copies between a GPU and the host are slow, with all PCIe lanes up", part="gpu", loss=0.5),
    "silent-corruption": Kind("A GPU gives wrong products at full speed, and logs nothing", part="gpu"),
    "slow-disk": Kind("The node reads and writes its disks and filesystems slowly", loss=0.5),
    "busy-cpu": Kind("The node's CPUs are busy, which slows training steps and no test of its GPUs", loss=0.25),
    "disk-errors": Kind("Writes to the node's disks and filesystems end in I/O errors"),
    "bad-gpu-memory": Kind("A GPU has bad memory cells that only `dcgmi diag` finds", part="gpu"),
    "hung-dcgm": Kind("The PCIe test of `dcgmi diag` never ends", "[:NODE]"),
    "no-persistence": Kind("Persistence mode is off, for which `dcgmi diag` fails a healthy node", "[:NODE]"),
    "wrong-values": Kind("Collectives that include the node give wrong values at full speed"),
    "no-fabric-manager": Kind("Fabric Manager is down, so CUDA cannot start"),
    "old-driver": Kind("The node has an older driver than the others"),
    "docker-vfs": Kind("Docker stores images with its slow vfs driver", "[:NODE]"),
    "no-container-toolkit": Kind("Docker is there, and NVIDIA's container toolkit is not", "[:NODE]"),
    "no-packages": Kind("The node cannot reach its package repositories", "[:NODE]"),
    "low-memlock": Kind("Locked memory is limited, so NCCL cannot register buffers", "[:NODE]"),
    "no-pytorch": Kind("No Python can import PyTorch, on the node or in any image", "[:NODE]"),
    "worker-crash": Kind("The PyTorch worker crashes at its first job, once"),
    "worker-hang": Kind("The PyTorch worker stops answering at its first job, once"),
}
_OF_THE_CLOUD = list(KINDS)[: list(KINDS).index("broken-disk") + 1]
_CHOICES = {"until": ("reboot",), "on": ("host", "name")}


@dataclass(frozen=True)
class Fault:
    name: str
    node: str | None = None
    peer: str | None = None
    """The other end of a bad link."""
    index: int = 3
    """Which GPU or compute NIC, from 0. It wraps round on a node that has fewer."""
    loss: float | None = None
    """The share of its speed that the part loses, or None for the default of its kind."""
    chance: float = 0.5
    """The share of tests in which a flaky node is slow."""
    code: int | None = None
    fatal: bool = True
    spread: float = 0.03
    rate: float | None = None
    every: float = 10
    due: float = 86400
    """How long after it is announced the maintenance begins."""
    after: float = 0
    lasts: float | None = None
    until_reboot: bool = False
    again: float | None = None
    """How long after each later boot it is back."""
    on_host: bool = False
    began: float | None = None
    """The uptime at which it struck a machine, or None if it was there at boot."""
    ended: float | None = None
    logged: bool = True
    """Whether its lines are still in the kernel log."""

    @property
    def label(self) -> str:
        return f"{self.name}:{self.node}" if self.node else self.name

    @property
    def is_timed(self) -> bool:
        return bool(self.after or self.lasts) or KINDS[self.name].announced

    def age(self, at: float) -> float:
        """Return for how long it has acted by that uptime."""
        return max(0, min(at, self.ended or at) - (self.began or 0))

    def count(self, at: float) -> int:
        """Return how many errors it has caused by that uptime."""
        return int(self.age(at) * (self.rate or KINDS[self.name].rate or 0))

    @property
    def speed(self) -> float:
        """The share of its speed that the part keeps."""
        return 1 - (self.loss or KINDS[self.name].loss or 0)

    def hits(self, id: str, name: str) -> bool:
        """Whether the machine has this fault. A fault without a NODE is on every machine."""
        return self.node is None or self.node in aliases(id, name)


def aliases(id: str, name: str) -> set[str]:
    """Return the values of NODE that select a machine."""
    stem, _, suffix = name.rpartition("-")
    # The 2 of `train-2` is not a cluster's token, so `train` must not select every node.
    is_node_number = suffix.isdigit() and len(suffix) < 8
    return {id, name, name if is_node_number else stem} - {""}


def usage(name: str) -> str:
    """Return a fault's syntax, such as `slow-nic:NODE[,nic=N][,loss=30]`."""
    kind = KINDS[name]
    shown = {"loss": f"{(kind.loss or 0) * 100:g}", "chance": f"{Fault.chance * 100:g}", "severity": "fatal"}
    shown |= {"spread": f"{Fault.spread * 100:g}", "rate": f"{kind.rate or 0:g}", "every": f"{Fault.every:g}"}
    shown["due"] = f"{Fault.due:g}"
    return name + kind.target + "".join(f"[,{option}={shown.get(option, 'N')}]" for option in kind.options)


def parse_fault(text: str) -> Fault:
    head, *rest = (word.strip() for word in text.split(","))
    name, colon, node = (word.strip() for word in head.partition(":"))
    name = name.lower().replace("_", "-")
    if name not in KINDS:
        close = difflib.get_close_matches(name, KINDS, 1)
        hint = f"Did you mean {close[0]}?" if close else f"The faults are {', '.join(KINDS)}."
        raise SandboxError(f"--fault {text}: there is no fault {name!r}. {hint}")
    words = [node, *rest] if colon else rest
    nodes = [word for word in words if "=" not in word]
    try:
        allowed = {"": (0,), "[:NODE]": (0, 1), ":NODE": (1,), ":NODE,NODE": (2,)}[KINDS[name].target]
        if len(set(nodes)) != len(nodes) or len(nodes) not in allowed or "" in nodes:
            wanted = {(0,): "no node", (0, 1): "one node or none", (1,): "one node", (2,): "two different nodes"}
            raise ValueError(f"it takes {wanted[allowed]}")
        options = dict(_option(KINDS[name], word) for word in words if "=" in word)
        _check_timing(name, bool(nodes), options)
    except ValueError as error:
        raise SandboxError(f"--fault {text}: {error}. Write {usage(name)}") from None
    first, second, *_ = *nodes, None, None
    index = int(options.get("nic", options.get("gpu", Fault.index)))
    chance, code = options.get("chance", Fault.chance), int(options.get("code", 0)) or None
    fatal, spread = bool(options.get("severity", True)), options.get("spread", Fault.spread)
    return Fault(
        *(name, first, second, index, options.get("loss"), chance, code, fatal, spread),
        rate=options.get("rate"),
        every=options.get("every", Fault.every),
        due=options.get("due", Fault.due),
        after=options.get("after", 0),
        lasts=options.get("for"),
        until_reboot=bool(options.keys() & {"until", "again"}),
        again=options.get("again"),
        on_host=bool(options.get("on", KINDS[name].announced)),
    )


def _check_timing(name: str, has_node: bool, options: dict[str, float]) -> None:
    of_a_node = sorted(options.keys() & {"until", "again", "on"})
    if name in CONSOLE_ACTIONS and (of_a_node or "for" in options):
        raise ValueError("it happens once, so of the times it takes only after=SECONDS")
    if of_a_node and name in _OF_THE_CLOUD:
        raise ValueError(f"it is the cloud's fault and no node's, so it has no option {of_a_node[0]!r}")
    if options.get("on") and not has_node:
        raise ValueError("on=host needs a NODE")


def _amount(key: str, value: str) -> float:
    least, number = (
        0 if key in ("after", "again", "due") else 0.001,
        value if key == "rate" else value.removesuffix("s"),
    )
    if not number.replace(".", "", 1).isdecimal() or not least <= float(number) <= 1e6:
        raise ValueError(f"{key} must be a number {'' if key == 'rate' else 'of seconds '}from {least} to 1000000")
    return float(number)


def _option(kind: Kind, word: str) -> tuple[str, float]:
    key, _, value = (part.strip() for part in word.lower().partition("="))
    if key not in (*kind.options, *_CHOICES, "after", "for", "again"):
        raise ValueError(f"it has no option {key!r}")
    if key in _CHOICES:
        if value not in _CHOICES[key]:
            raise ValueError(f"{key} must be {' or '.join(_CHOICES[key])}")
        return key, value == _CHOICES[key][0]
    if key in ("after", "for", "again", "every", "due", "rate"):
        return key, _amount(key, value)
    number = value.removesuffix("%")
    if key == "severity":
        if value not in ("fatal", "nonfatal"):
            raise ValueError("severity must be fatal or nonfatal")
        return key, value == "fatal"
    if key in (kind.part, "code"):
        least = int(key == "code")
        if not value.isdecimal() or int(value) < least:
            raise ValueError(f"{key} must be a whole number from {least}")
        return key, int(value)
    lowest, highest = 0.1 if key == "spread" else 1, 100 if kind is KINDS["bad-link"] else 99
    if not number.replace(".", "", 1).isdecimal() or not lowest <= float(number) <= highest:
        raise ValueError(f"{key} must be a percentage from {lowest} to {highest}")
    return key, float(number) / 100
