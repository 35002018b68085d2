"""What the simulated Crusoe sells: machine types, fabrics and one reservation."""

from dataclasses import dataclass

from gpufleet_sandbox.boards.profiles import PROFILES
from gpufleet_sandbox.boards.vms import flat, flat_with_pollara
from gpufleet_sandbox.clouds.crusoe.state import fixed_id
from gpufleet_sandbox.nodes.machine import NO_GPUS, Board

LOCATIONS = ("us-east1-a", "us-southcentral1-a", "eu-iceland1-a", "us-east2-a")


def _infiniband(family: str, nic_gbps: int = 400, *, bridges: bool = False) -> dict[str, Board]:
    topology = f"/etc/crusoe/nccl_topo/{family}-cloud-hypervisor.xml"
    layout = flat(8, 8, nic_gbps, 5 if bridges else 1, bridges=bridges)
    return {f"{family}.8x": Board(family.split("-")[0].upper(), 8, 8, nic_gbps, topology_file=topology, layout=layout)}


def _cards(family: str, gpu: str, *counts: int, card: str | None = None) -> dict[str, Board]:
    return {f"{family}.{gpus}x": Board(gpu, gpus, layout=flat(gpus, 0, 0, 0), card=card) for gpus in counts}


TYPES = {
    **_infiniband("a100-80gb-sxm-ib", nic_gbps=200),
    **_infiniband("h100-80gb-sxm-ib"),
    **_infiniband("h200-141gb-sxm-ib"),
    **_infiniband("b200-180gb-sxm-ib", bridges=True),
    "gb200-186gb-nvl-ib.4x": PROFILES["gb200-nvl72"],
    "mi300x-192gb-ib.8x": Board("MI300X", 8, 8, 400, first_nic=1, driver="6.12.12"),
    "mi355x-288gb-roce.8x": Board(
        "MI355X",
        gpus=8,
        nics=8,
        nic_gbps=400,
        topology_file="/etc/crusoe/rccl_topo/mi355x-288gb-ib.xml",
        layout=flat_with_pollara(),
        driver="6.16.13",
        rails_joined=False,
    ),
    **_cards("l40s-48gb", "L40S", 1, 2, 4, 8, 10),
    **_cards("a100", "A100", 1, 2, 4, 8, card="A100-PCIE-40GB"),
    **_cards("a100-80gb", "A100", 1, 2, 4, 8, card="A100-PCIE-80GB"),
    **{f"c1a.{cpus}x": NO_GPUS for cpus in (2, 4, 8, 16, 32, 176)},
}


def local_disks(machine_type: str) -> int:
    """Count a type's NVMe disks. The L40S and CPU types have none, and no source gives the AMD types any."""
    return 0 if machine_type.startswith(("l40s", "mi3")) else TYPES[machine_type].gpus


@dataclass(frozen=True)
class Fabric:
    name: str
    location: str
    machines: dict[str, int]


# The first H100 fabric is small on purpose: taking the first one listed is a known mistake.
FABRICS = {
    fixed_id(fabric.name): fabric
    for fabric in (
        Fabric("us-east1-a-ib-1", "us-east1-a", {"a100-80gb-sxm-ib.8x": 64}),
        Fabric("us-east1-a-ib-2", "us-east1-a", {"h100-80gb-sxm-ib.8x": 3}),
        Fabric("us-southcentral1-a-ib-1", "us-southcentral1-a", {"h100-80gb-sxm-ib.8x": 2048}),
        # Empty, and in the reservation's location, because a reservation does not say which fabric has its machines.
        Fabric("eu-iceland1-a-ib-0", "eu-iceland1-a", {"h200-141gb-sxm-ib.8x": 0}),
        Fabric("eu-iceland1-a-ib-1", "eu-iceland1-a", {"h100-80gb-sxm-ib.8x": 16, "h200-141gb-sxm-ib.8x": 64}),
        Fabric("eu-iceland1-a-ib-2", "eu-iceland1-a", {"b200-180gb-sxm-ib.8x": 32}),
        Fabric("eu-iceland1-a-ib-3", "eu-iceland1-a", {"gb200-186gb-nvl-ib.4x": 36}),
        Fabric("us-east1-a-ib-3", "us-east1-a", {"mi300x-192gb-ib.8x": 16}),
        Fabric("us-east2-a-roce-1", "us-east2-a", {"mi355x-288gb-roce.8x": 16}),
    )
}
NVLINK_DOMAINS = ("0a11ce00-0000-4000-8000-000000000001", "0a11ce00-0000-4000-8000-000000000002")


@dataclass(frozen=True)
class Reservation:
    id: str
    machine_type: str
    location: str
    gpus: int


RESERVATION = Reservation("7e5e77ed-0000-4000-8000-000000000001", "h200-141gb-sxm-ib.8x", "eu-iceland1-a", 16)
