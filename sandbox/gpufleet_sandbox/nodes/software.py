"""What a VM image has installed."""

from dataclasses import dataclass

LOW_MEMLOCK = "8192"
"""systemd's default, in KiB."""


@dataclass(frozen=True)
class Image:
    hpcx: str | None = None
    """The version of HPC-X under /opt/hpcx, which comes with /opt/nccl-tests."""
    topology_service: str | None = None
    """The systemd unit that writes the board's topology file into /etc/nccl.conf at each boot."""
    interface: str = "eth0"
    """The name of the Ethernet interface."""
    memlock: str = "unlimited"
    """`ulimit -l` for a login, unless /etc/security overrides it."""
    driver: bool = True
    """The GPU driver, with nvidia-smi or amd-smi."""
    docker: bool = True
    toolkit: bool = True
    """NVIDIA's container toolkit, without which Docker has no `--gpus`."""
    nfs: bool = True
    """nfs-common, without which `mount` cannot mount NFS."""
    pytorch: bool = False
    """In /opt/conda, which is not on the PATH."""
    fio: bool = False
    imex_set_up: bool = True
    """On NVLink racks: whether IMEX already has its channel and its list of nodes."""
    refused_queries: int = 0
    """How often amd-smi fails after each boot, while its driver loads."""
    dcgm: str | None = None
    """The version of DCGM, which decides the layout of dcgmi's JSON."""


PLAIN_UBUNTU = Image(memlock=LOW_MEMLOCK, driver=False, docker=False, toolkit=False, nfs=False)
