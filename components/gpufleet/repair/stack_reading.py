"""What a stack's state, and its cloud, say of a node."""

from dataclasses import replace

from gpufleet.clouds.model import Site
from gpufleet.findings.model import Finding
from gpufleet.history.model import Incident
from gpufleet.repair.lookup import NO_VM, members_of
from gpufleet.repair.model import Reading
from gpufleet.spec.traits import all_kubernetes_traits
from gpufleet.state.clusters import Cluster, Node, NodeGroup, Stack
from gpufleet.state.target import TargetInputs
from gpufleet.targets.opening import Selection
from gpufleet.targets.temporary_access import standalone_context

_NOT_A_MEMBER = "It is no longer one of the cluster's nodes."


def locate(stack: Stack, before: Selection, incident: Incident, revision: str) -> tuple[Selection, Reading]:
    """Finds the incident's node, or the one that has replaced it, in the stack as it is now."""
    assert incident.node
    reading = Reading(node=incident.node, node_id=incident.node_id, revision=revision)
    owners = ((cluster, group) for cluster in stack.clusters for group in cluster.groups)
    found = next((pair for pair in owners if pair[1].name == incident.group), None)
    if not found:
        return before, replace(reading, left_alone="Its cluster or node group is no longer in the stack.")
    cluster, group = found
    selection = Selection(_with_flags(group.inputs, before.inputs), (), group, stack=stack)
    reading = replace(reading, group_size=len(group.nodes))
    if cluster.kind == "external":
        return replace(before, group=group), reading
    node = _current(cluster, group, incident)
    if not node:
        return selection, replace(reading, left_alone=_NOT_A_MEMBER)
    own = [
        it
        for it in cluster.repairs
        if it.action != "swap" and (node.id in (it.node_id, it.new_node_id) or it.node == node.name)
    ]
    return selection, replace(
        reading,
        node=node.name,
        node_id=node.id,
        left_alone=_why_left_alone(cluster, group, node),
        cluster=cluster.name,
        cluster_size=sum(not it.spare for it in cluster.nodes),
        protected=cluster.protected,
        can_swap=not node.spare and bool(group.ready_spares()),
        can_replace=not cluster.kubernetes or all_kubernetes_traits()[_site(cluster).cloud].replaces_nodes,
        is_tested_by_deploys=group.inputs.settings.enabled and group.has_whole_gpus() and group.inputs.has_gpus(),
        proven=node.proven,
        has_lost_its_pass=node.id in cluster.lapsed,
        unfinished=group.unfinished,
        repairs=tuple(cluster.repairs),
        own_repairs=tuple(own),
    )


def _with_flags(inputs: TargetInputs, given: TargetInputs | None) -> TargetInputs:
    """Keeps the command's --namespace and --account."""
    if given and given.kubernetes and inputs.kubernetes:
        kept = given.kubernetes.model_dump(include={"namespace"})
        return inputs.model_copy(update={"kubernetes": inputs.kubernetes.model_copy(update=kept)})
    if given and given.slurm and inputs.slurm:
        kept = given.slurm.model_dump(include={"account"}) | {"drain": False}
        return inputs.model_copy(update={"slurm": inputs.slurm.model_copy(update=kept)})
    return inputs


def _current(cluster: Cluster, group: NodeGroup, incident: Incident) -> Node | None:
    name, id_ = incident.node, incident.node_id
    for repair in cluster.repairs:
        if repair.node_id == id_ and repair.new_node_id:
            name, id_ = repair.new_node or name, repair.new_node_id
    members = members_of(cluster, group)
    found = [node for node in members if node.id == id_ != NO_VM] or [node for node in members if node.name == name]
    if found:
        return replace(found[0], id=id_ or NO_VM) if found[0].id == NO_VM else found[0]
    # The state does not list a node that an autoscaler added.
    return Node(name, id=id_, proven=id_ in cluster.proven) if cluster.kubernetes and name and id_ else None


def _why_left_alone(cluster: Cluster, group: NodeGroup, node: Node) -> str:
    if node.quarantined:
        return "It is quarantined, so it is left as it is."
    access = group.inputs.access
    if access and not access.absent and not any(it.running for it in cluster.nodes if not it.quarantined):
        return "Its cluster has `stopped: true`."
    return ""


async def with_power(selection: Selection, reading: Reading) -> Reading:
    """Asks the cloud. An error is raised, and never taken for a VM that is gone."""
    if reading.left_alone or not (reading.cluster and reading.node_id and selection.group and selection.stack):
        return reading
    async with standalone_context(selection.group.provider) as context:
        cloud = await context.cloud(_site(selection.stack.find_cluster(reading.cluster)))
        vm = (await context.reconciler(cloud, cloud.nodes).list()).by_id.get(reading.node_id)
    if vm and vm.maintenance and vm.maintenance.under_way:
        return replace(reading, cloud_repair=vm.maintenance.detail or vm.status)
    if vm and not (vm.ready or vm.halted):
        return replace(reading, cloud_repair=f"its VM is {vm.status}")
    if not (vm or selection.group.inputs.access or selection.group.has_nodes([reading.node_id])):
        return replace(reading, left_alone=_NOT_A_MEMBER)
    if not (vm and vm.ready):
        message = f"Its VM is {vm.status}." if vm else "Its VM is gone."
        missing = Finding.of("node-missing", message, node=reading.node)
        return replace(reading, power="stopped" if vm else "deleted", findings=(missing,), busy=False)
    access = selection.group.inputs.access
    if access and not any((it.id, it.public_ip) == (vm.id, vm.public_ip) for it in access.nodes):
        return replace(reading, cannot_tell="It runs, but not as the stack's state has it. Run `pulumi up --refresh`.")
    return reading


def _site(cluster: Cluster) -> Site:
    if access := cluster.groups[0].inputs.access:
        return access.site
    assert cluster.kubernetes
    return cluster.kubernetes.groups[0].site
