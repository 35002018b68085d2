"""The NVLink domains that a node set creates for its pools, on a cloud that makes them on request."""

from gpufleet.clouds.context import Context
from gpufleet.clouds.contract import Cloud
from gpufleet.clouds.guard import RemovalPolicy, guarded_delete
from gpufleet.clouds.model import owned_name
from gpufleet.clouds.ownership import owned
from gpufleet.clouds.reconciler import raise_failures
from gpufleet.spec.cluster import MAIN_POOL, pool_prefix
from gpufleet.state.node_set import NodeSetState


async def ensure_rack(context: Context, cloud: Cloud, state: NodeSetState, pool: str | None) -> str | None:
    """Returns the id of the pool's domain. The name of one that it creates ends in the token, so a retry finds it."""
    settings = state.all_pools()[pool]
    if settings.purchase.nvlink_domain or not (settings.machine.rack_nodes and cloud.racks):
        return settings.purchase.nvlink_domain
    reconciler, name = context.reconciler(cloud, cloud.racks), _rack_name(state, pool)
    raise_failures(await reconciler.ensure({name: settings.machine}, tags=state.tags))
    return reconciler.seen[name].id


async def release_racks(context: Context, cloud: Cloud, state: NodeSetState) -> None:
    """Deletes those of the pools that have been removed, and have no node left."""
    if cloud.racks:
        reconciler = context.reconciler(cloud, cloud.racks)
        wanted = {_rack_name(state, pool) for pool in (*state.all_pools(), *state.by_pool(state.members))}
        unused = [rack for rack in owned(await reconciler.list(), state.token) if rack.name not in wanted]
        await guarded_delete(context.messages, reconciler, unused, RemovalPolicy(token=state.token, busy=None))


def _rack_name(state: NodeSetState, pool: str | None) -> str:
    return owned_name(pool_prefix(state.cluster, pool or MAIN_POOL), "nvl", token=state.token)
