"""Refuses edits that would destroy a live cluster or group. A field may be dropped, or set to what was chosen."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from gpufleet.catalog.machines import fits
from gpufleet.clouds.context import Context
from gpufleet.errors import GpufleetError
from gpufleet.provider.placement.field_paths import errors_under, pool_path
from gpufleet.spec.cloud import CloudSpec
from gpufleet.spec.cluster import MAIN_POOL, PoolSpec, pool_prefix
from gpufleet.spec.machine import MachineType
from gpufleet.state.placement import PlacedPool, PlacementInputs, PlacementState

if TYPE_CHECKING:
    from gpufleet.spec.kubernetes import GroupShape
    from gpufleet.state.layout import LayoutState

Moves = Iterator[tuple[str, object]]
"""The edited fields that cannot change in place, each with what the live nodes use."""


async def refuse_vm_edits(context: Context, old: PlacementState, new: PlacementInputs) -> None:
    await refuse_site_moves(context, old, new.cloud)
    gone, added = sorted(old.pools.keys() - new.pools.keys()), sorted(new.pools.keys() - old.placed.keys())
    # A pool that the cluster had before does not count as added, so that an edit can be undone.
    if gone and added:
        raise GpufleetError(
            f"pools: a pool cannot be renamed. This edit would destroy {gone[0]} with all its nodes and create "
            f"{added[0]}, so it is refused. If you want that, add the one and remove the other in separate deploys."
        )
    before, after, placed = old.all_pools(), new.all_pools(), old.all_placed()
    for name in before.keys() & after.keys():
        refuse_pool_edits(old.cluster, name, placed[name], before[name], after[name])
    _refuse_disk_type_edits(old, new)


def refuse_pool_edits(cluster: str, name: str, placed: PlacedPool, old: PoolSpec | None, new: PoolSpec) -> None:
    """`old` is None for a pool that was taken out of the spec, and still has its nodes."""
    # The node set rebuilds the nodes of a pool that changes its type, once that is confirmed.
    moves = [] if name != MAIN_POOL and not placed.machine.nics else [*type_moves(placed.machine, old, new)]
    if new.fabric not in (None, old and old.fabric, placed.fabric, placed.fabric_name):
        moves.insert(0, ("cloud.fabric", placed.fabric_name or "no fabric"))
    if new.nvlink_domain != placed.purchase.nvlink_domain:
        moves.append(("cloud.nvlink_domain", placed.purchase.nvlink_domain or "no named rack"))
    with errors_under(pool_path(name)):
        for field, current in moves:
            raise refusal(field, pool_prefix(cluster, name), current, "cluster" if name == MAIN_POOL else "pool")


def _refuse_disk_type_edits(old: PlacementState, new: PlacementInputs) -> None:
    for name in old.disk_gib.keys() & new.disk_gib.keys():
        if (was := old.disk_types.get(name)) != new.disk_types.get(name):
            raise GpufleetError(
                f"disks: {name} is of {f'type {was}' if was else 'the default type'}, which cannot change without "
                "losing its data. Put the old value back, add a disk under a new name, and copy the data."
            )


async def refuse_site_moves(context: Context, old: PlacementState | LayoutState, asked: CloudSpec) -> None:
    if asked.name != old.site.cloud:
        raise refusal("cloud", old.cluster, old.site.cloud)
    if asked.project not in (None, old.cloud.project, old.site.project):
        # It may be another name for the same project.
        cloud = await context.session.cloud(asked.name, str(asked.project))
        if cloud.project != old.site.project:
            raise refusal("cloud.project", old.cluster, old.site.project)
    if asked.location not in (None, old.location):
        raise refusal("cloud.location", old.cluster, old.location)
    if asked.subnet != old.cloud.subnet:
        raise refusal("cloud.subnet", old.cluster, old.cloud.subnet or "a network of its own")


def type_moves(machine: MachineType, old: PoolSpec | GroupShape | None, new: PoolSpec | GroupShape) -> Moves:
    asked = new.machine_type.name if isinstance(new.machine_type, MachineType) else new.machine_type
    if asked and asked.strip().lower() != machine.name.lower():
        yield "machine_type", machine.name
    if new.resources and new.resources != (old and old.resources) and not fits(machine, new.resources):
        yield "resources", machine.name


def refusal(field: str, name: str, current: object, kind: str = "cluster") -> GpufleetError:
    return GpufleetError(
        f"{field}: {name} uses {current}, and this edit would destroy all its nodes, so it is refused. "
        f"Put the old value back. To make the change, add a {kind} under a new name and then remove this one, "
        "or run `pulumi destroy` first."
    )
