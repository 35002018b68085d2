"""A cloud's description of a VM for the sandbox to boot."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from gpufleet_sandbox.boards import servers, vms
from gpufleet_sandbox.boards.gpus import GpuModel, gpu_model
from gpufleet_sandbox.boards.pci import Layout
from gpufleet_sandbox.nodes.software import Image


@dataclass(frozen=True)
class Board:
    """A machine type's GPUs and NICs."""

    gpu: str
    """A100, H100, H200, B200, B300, L40S, T4, V100 and the like."""
    gpus: int
    nics: int = 0
    """The number of compute ports."""
    nic_gbps: int = 0
    first_nic: int = 0
    """Without a layout, InfiniBand ports are `mlx5_<first_nic>` upwards, and the devices before them are Ethernet."""
    topology_file: str | None = None
    """The image's NCCL topology file, on a VM that hides its PCIe switches. GPUDirect needs it there."""
    layout: Layout | None = None
    """The PCI layout of a real machine. A board with one also gets a realistic history of harmless errors."""
    card: str | None = None
    """The PCIe card's model, for a GPU that is usually an SXM module."""
    driver: str = "580.95.05"
    product_name: str = "Standard PC (Q35 + ICH9, 2009)"
    nccl_conf: str = ""
    """What the vendor's image has in /etc/nccl.conf."""
    rails_joined: bool = True
    """If not, a port reaches only the same-numbered port of other nodes."""

    @property
    def model(self) -> GpuModel:
        return gpu_model(self.card or self.gpu)

    @property
    def parts(self) -> Layout:
        usual = vms.flat if self.topology_file else servers.plain
        return self.layout or usual(self.gpus, self.nics, self.nic_gbps, self.first_nic)


NO_GPUS = Board("", 0)


@dataclass(frozen=True)
class Volume:
    id: str
    """The contents are stored under this id, and outlive any machine unless the disk is local."""
    kind: Literal["block", "local", "nfs", "virtiofs"]
    """A local disk is an NVMe disk of the machine's host. It keeps its data over a reboot, and not over a stop."""
    source: str
    """What the guest mounts: a path under /dev/disk/by-id, `server:/export`, or a tag."""

    @property
    def is_disk(self) -> bool:
        return self.kind in ("block", "local")


@dataclass(frozen=True)
class Machine:
    id: str
    name: str
    """The cloud's name for it. A fault for `train-0` also hits `train-0-<suffix>`."""
    hostname: str
    board: Board
    image: Image
    network: str
    """Private addresses are unique only within one network."""
    private_ip: str
    public_ip: str | None
    """In 127.0.0.0/8."""
    partition: str | None
    admits: Callable[[str, int], bool]
    """The cloud's inbound firewall. It is called for each connection, with the source address and the TCP port."""
    may_reach: Callable[[str, int], bool]
    """The outbound firewall, called with the destination address and the port."""
    user: str | None = None
    ssh_key: str | None = None
    startup_script: str | None = None
    """Run as root at every boot."""
    cloud_init: str | None = None
    """User data, on clouds that take it instead of the three fields above."""
    volumes: tuple[Volume, ...] = ()
    leaf: int | None = None
    """Its leaf group within the partition."""
    host: str = ""
    """The physical server that it runs on. By default each VM has its own, named as its id."""
    rack: int | str = 0
    """Which NVLink rack of its partition it is in, if its GPUs have such racks."""
