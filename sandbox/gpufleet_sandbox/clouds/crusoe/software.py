"""Crusoe's images, and what each has installed."""

from gpufleet_sandbox.nodes.software import LOW_MEMLOCK, PLAIN_UBUNTU, Image

TOPOLOGY_SERVICE = "crusoe_nccl_topo.service"
DATED_TAG = "2026-06-01"
_MI355X = "ubuntu24.04-amd-mi355-vm-bundle2.2"
# The vendor's own playbooks install nfs-common. They run MPI on the SXM images without raising locked memory.
_SXM = Image("2.21", TOPOLOGY_SERVICE, nfs=False)
_PCIE = Image(memlock=LOW_MEMLOCK, nfs=False)
IMAGES = {
    "ubuntu22.04-nvidia-sxm-docker": Image("2.17", TOPOLOGY_SERVICE, nfs=False),
    "ubuntu24.04-nvidia-sxm-docker": _SXM,
    "ubuntu24.04-nvidia-sxm-docker-b200": _SXM,
    "ubuntu24.04-nvidia-sxm-docker-b300": _SXM,
    "ubuntu22.04-nvidia-pcie-docker": _PCIE,
    "ubuntu24.04-nvidia-pcie-docker": _PCIE,
    "ubuntu24.04-nvidia-nvl-arm64-gb200": Image("2.21", nfs=False, imex_set_up=False),
    # Nothing says that these have Docker.
    "ubuntu24.04-nvidia-b.gb200.1.0": Image("2.21", docker=False, toolkit=False, nfs=False, imex_set_up=False),
    _MI355X: Image("2.21", docker=False, toolkit=False, refused_queries=2),
    "ubuntu-rocm": Image(memlock=LOW_MEMLOCK, docker=False, toolkit=False, nfs=False),
    "ubuntu22.04": PLAIN_UBUNTU,
    "ubuntu24.04": PLAIN_UBUNTU,
}
CUSTOM_IMAGES = {"team-image": _SXM}


def image_tags(name: str) -> tuple[str, ...]:
    """Crusoe's own recipe for MI355X refuses `latest`, so that image may have none."""
    return ("2026-10-05",) if name == _MI355X else (DATED_TAG, "latest")
