"""What a node's VM is ordered with, whether there is room for it, and whether it came from the reservation."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from gpufleet.clouds.context import Messages
from gpufleet.clouds.contract import Cloud
from gpufleet.clouds.errors import CloudError
from gpufleet.clouds.model import Address, NodeRequest, PublicIp
from gpufleet.provider.placement.quota import replacement_demand
from gpufleet.provider.vm.node_setup import boot_script
from gpufleet.state.node_set import Member, NodeSetState
from gpufleet.state.volume import EVERY_NODE
from gpufleet.wording import name_list


def node_request(
    state: NodeSetState, node: str, public_ip: PublicIp, address: Address | None, rack: str | None
) -> NodeRequest:
    pool = state.pool_of(node)
    return NodeRequest(
        location=state.location,
        machine=pool.machine,
        image=pool.image,
        boot_disk_gib=pool.boot_disk_gib,
        network=state.network,
        partition=pool.partition,
        public_ip=public_ip,
        purchase=pool.purchase.model_copy(update={"nvlink_domain": rack}),
        public_key=state.public_key,
        boot_script=boot_script(state.power_off_at),
        powers_off=state.power_off_at is not None,
        disks=tuple(volume.disks[node] for volume in state.volumes if node in volume.disks),
        filesystems=tuple(volume.disks[EVERY_NODE] for volume in state.volumes if EVERY_NODE in volume.disks),
        address=address,
        service_account=state.service_account,
        local_disks="local_disks" in state.extras_of(node),
    )


async def lacks_room(cloud: Cloud, state: NodeSetState, members: Sequence[Member], public_addresses: int) -> bool:
    """Returns whether one pool's new VMs are known to fit only once the old are deleted. In any doubt it is False."""
    pool, more = state.pool_of(members[0].name), len(members)
    # Deleting a VM of another type may free nothing that the new one needs.
    if any(member.machine not in (None, pool.machine.name) for member in members):
        return False
    in_pool = state.by_pool(state.members).get(state.pool_name(members[0].name), [])
    if pool.machine.rack_nodes and len(in_pool) + more > pool.machine.rack_nodes:
        return True
    if pool.purchase.reservation:
        with suppress(CloudError):
            stock = await cloud.stock(pool.machine, pool.purchase.model_copy(update={"overflow": False}))
            here = [place.nodes for place in stock if place.location == state.location]
            if here and all(room is not None and room < more for room in here):
                return True
    demand = replacement_demand(state.location, pool, more, public_addresses)
    demand = demand.model_copy(update={"static_addresses": public_addresses if state.public_ip == "static" else 0})
    full = [quota for quota in (await cloud.quotas([demand])).quotas if quota.least_need > max(quota.left, 0)]
    # Deleting a node frees nothing of a quota that it does not use, and too little of an overdrawn one.
    # A node from a reservation frees its place there, which may take no quota.
    reserved = not pool.purchase.spot and all(member.vm.reservation for member in members)
    return bool(full) and all(quota.left >= 0 and (reserved or quota.least_need <= quota.used) for quota in full)


async def check_reservations(
    messages: Messages, cloud: Cloud, state: NodeSetState, created: Mapping[str, Member]
) -> None:
    """Warns of nodes outside their reservation. It is no error, since a cloud may assign or show one late."""
    for pool, nodes in state.by_pool(created).items():
        purchase = state.all_pools()[pool].purchase
        if purchase.reservation and not purchase.overflow:
            running = [created[node].vm for node in nodes if created[node].vm.ready]
            outside = {vm.id for vm in await cloud.outside_reservation(running, purchase.reservation)}
            if names := [node for node in nodes if created[node].vm.id in outside]:
                messages.warn(
                    f"{cloud.traits.title} does not show {name_list(names)} in the reservation "
                    f"{purchase.reservation}. Check in its console: a node outside a reservation bills on demand"
                )
