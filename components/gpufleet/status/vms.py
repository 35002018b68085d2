"""Reads a VmCluster's pool from its cloud, and from its nodes where they already let this machine in."""

from collections.abc import Mapping
from dataclasses import replace

from gpufleet.clouds.model import Node as Vm
from gpufleet.errors import GpufleetError
from gpufleet.spec.text import DEPLOYER
from gpufleet.state.access import LOGINS_AT_ONCE, Access, node_pool
from gpufleet.state.clusters import NodeGroup
from gpufleet.status.reader import Reader
from gpufleet.status.sighting import SeenNode, Sighting

_ELSEWHERE = "The nodes themselves. `gpufleet watch --once` checks them, and reads what other machines found"


async def see_vms(reader: Reader, group: NodeGroup, access: Access) -> Sighting:
    # The cloud goes first, since loading its SDK would use up the nodes' time to answer.
    vms = await reader.vms(access.site, group.provider)
    records = await _records(reader, group, access, vms)
    not_created = [name for name in access.absent if node_pool(access.cluster, name) == group.inputs.pool]
    nodes = {name: SeenNode(None, missing="It has no VM") for name in not_created}
    if isinstance(vms, GpufleetError):
        nodes |= {node.name: SeenNode(node.id, unknown="The cloud did not answer") for node in group.nodes}
        not_read = [f"{access.site.cloud}'s VMs: {vms}"]
    else:
        nodes |= {node.name: seen_vm(node.id, vms.get(node.id or "")) for node in group.nodes}
        not_read = []
    for name, record in records.nodes.items():
        if name in nodes:
            nodes[name] = replace(nodes[name], failures=record.failures, unknown=nodes[name].unknown or record.unknown)
    return Sighting(nodes, [*not_read, *records.not_read], records.not_asked)


def seen_vm(id: str | None, vm: Vm | None) -> SeenNode:
    if vm is None:
        return SeenNode(id, missing="Its VM is deleted")
    return SeenNode(id, missing="" if vm.ready else f"Its VM is {vm.status.lower()}", maintenance=vm.maintenance)


async def _records(reader: Reader, group: NodeGroup, access: Access, vms: Mapping[str, Vm] | GpufleetError) -> Sighting:
    """Logging in takes too long for a large pool, and `deployer` would need a firewall rule."""
    running = [it for it in access.nodes if isinstance(vms, GpufleetError) or (it.id in vms and vms[it.id].ready)]
    names = {node.name for node in running if node.pool == group.inputs.pool}
    if not (names and group.inputs.has_gpus()):
        return Sighting({})
    if set(access.allow_from) == {DEPLOYER} or len(names) > LOGINS_AT_ONCE:
        return Sighting({}, not_asked=[_ELSEWHERE])
    from gpufleet.status.hosts import see_hosts

    hosts = [host for host in access.hosts(direct=True) if host.name in names]
    if DEPLOYER not in access.allow_from:
        return await see_hosts(reader, hosts)
    # This machine may well be outside the ranges, and a firewall then gives no answer at all.
    seen = await see_hosts(reader, hosts, reader.seconds / 5)
    return Sighting({}, not_asked=[_ELSEWHERE]) if seen.not_read else seen
