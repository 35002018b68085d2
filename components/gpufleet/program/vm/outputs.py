"""Derives a VmCluster's outputs from those of its resources."""

from collections.abc import Sequence
from typing import Any

from gpufleet.catalog.cost import estimate_cost
from gpufleet.clouds import model
from gpufleet.program.support.verdicts import worst_validation
from gpufleet.spec.cluster import MAIN_POOL, ClusterSpec
from gpufleet.state.cost import Cost, cost_output
from gpufleet.state.deployed_cost import BilledVm, Storage, holder_and_volume, vm_pools
from gpufleet.state.outputs import Disk, Validation, VmNode
from gpufleet.state.placement import VmKind
from gpufleet.state.volume import EVERY_NODE

Json = dict[str, Any]
# One pool that was not tested keeps the cluster from passing.
_WORST_FIRST = ("fail", "inconclusive", "skipped", "pass")


def disks(
    spec: ClusterSpec, names: list[str], nodes: list[VmNode], left: list[Json], *disk_sets: dict[str, Json]
) -> list[Disk]:
    """Lists every disk that bills, including those kept from nodes and volumes that have been removed."""
    # A node whose removal failed is no longer among the names, and still has its disks.
    present = {EVERY_NODE, *names, *(node["name"] for node in nodes)}
    found: dict[str, Disk] = {}
    for volume, disk_set in zip([*spec.disks, *spec.filesystems], disk_sets, strict=True):
        # Sorted, because a mapping arrives from the engine in any order.
        for holder, disk in sorted(disk_set.items()):
            if volume.keep or holder in present:
                found[disk["id"]] = _disk(disk, holder, volume.name)
    for disk in left:
        found.setdefault(disk["id"], _disk(disk, *holder_and_volume(model.Disk.model_validate(disk))))
    return [*found.values()]


def _disk(disk: Json, holder: str, volume: str) -> Disk:
    row = Disk(volume=volume, id=disk["id"], size_gib=disk["size_gib"], shared=holder == EVERY_NODE)
    if disk.get("type"):
        row["type"] = disk["type"]
    return row if row["shared"] else row | {"node": holder}


def cost(
    cluster: str,
    spec: ClusterSpec,
    nodes: list[VmNode],
    volumes: list[Disk],
    reserved: list[Json],
    has_local_disks: bool,
    pools: dict[str, Json],
    machine: Json,
    boot_disk_gib: float,
    purchase: Json,
) -> Cost:
    """Prices what exists now, which may be less than was planned. The last three arguments are the main pool's."""
    main = {"machine": machine, "boot_disk_gib": boot_disk_gib, "purchase": purchase}
    kinds = {name: VmKind.model_validate(kind) for name, kind in (pools | {MAIN_POOL: main}).items()}
    vms = [BilledVm(node["name"], node["status"] == "stopped", bool(node.get("public_ip"))) for node in nodes]
    storage = Storage()
    for disk in volumes:
        storage.add({disk.get("node", EVERY_NODE): int(disk["size_gib"])}, disk.get("type"))
    unused = {address["ip"] for address in reserved} - {node.get("public_ip") for node in nodes}
    priced = vm_pools(cluster, kinds, vms, storage, has_local_disks=has_local_disks, spare_addresses=len(unused))
    return cost_output(
        estimate_cost(spec.cloud.name, priced, filesystem_gib=storage.filesystem_gib, prices=spec.prices)
    )


def cluster_validation(pools: Sequence[tuple[int, Validation]]) -> Validation:
    """Takes each pool's GPUs a node and its validation. It is `pass` only if there are GPUs, and all have passed."""
    of_gpus = [validation for gpus, validation in pools if gpus]
    of_cpus = [validation for gpus, validation in pools if not gpus]
    overall = worst_validation(of_gpus or of_cpus)
    verdicts = {each["verdict"] for each in of_gpus} | {each["verdict"] for each in of_cpus} - {"pass", "skipped"}
    findings = [finding for each in (*of_gpus, *of_cpus) for finding in each["findings"]]
    dates = [date for each in of_gpus if (date := each["tested_at"])]
    return overall | {
        "verdict": min(verdicts, key=_WORST_FIRST.index, default="skipped"),
        # A failed update is a finding of every pool.
        "findings": list({repr(finding): finding for finding in findings}.values()),
        "bad_nodes": [node for _, validation in pools for node in validation["bad_nodes"]],
        "tested_at": min(dates, default=None),
    }


def has_racks(main: Json, pools: dict[str, Json]) -> bool | None:
    """Pools that have been removed count too. None is not sent, so other clusters' inputs stay as they are."""
    return any(machine.get("rack_nodes") for machine in (main, *(pool["machine"] for pool in pools.values()))) or None


def billing(nodes: list[VmNode], cost: Cost) -> str:
    if not nodes:
        return ""
    price = f" ${cost['hourly_usd']:,.2f} an hour" if cost["hourly_usd"] is not None else ""
    return f"All {len(nodes)} nodes are kept, and are billing{price}. `pulumi destroy` deletes them."


def bash_script(commands: list[str]) -> str:
    return "\n".join(["set -e", *commands]).replace("\r\n", "\n")
