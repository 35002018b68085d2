"""Matches the VMs that the cloud lists to the cluster's nodes, including those that a killed run never recorded."""

import re
from ipaddress import ip_address, ip_network
from typing import Any

from gpufleet.clouds.model import Node
from gpufleet.clouds.ownership import owned
from gpufleet.clouds.poller import Listing
from gpufleet.errors import GpufleetError
from gpufleet.provider.vm.alterations import attached_volumes
from gpufleet.provider.vm.templates import fitting_template, released_template
from gpufleet.state.base import digest
from gpufleet.state.node_set import EXTRAS, Member, NodeSetInputs, NodeSetState

GENERATIONS = 256


def vm_name(state: NodeSetState, node: str, generation: int) -> str:
    """Names a node's VM. Deterministic, so a retry finds the VM that an earlier attempt created."""
    name, released = (
        f"{node}-{generation % GENERATIONS:02x}{template[:4]}{state.token}"
        for template in (state.template_of(node), released_template(state, node))
    )
    return released if not state.extras_of(node) and any(vm.name == released for vm in state.strays) else name


def parse_vm_name(spec: NodeSetInputs, name: str) -> re.Match[str] | None:
    return re.fullmatch(rf"(?P<node>.+)-(?P<generation>[0-9a-f]{{2}})(?P<template>[0-9a-f]{{4}}){spec.token}", name)


def new_member(spec: NodeSetInputs, node: str, vm: Node, generation: int, previous: Member | None) -> Member:
    """Records a new VM for a node. It satisfies the node's current `replace` and `adopt` entries."""
    return Member(
        name=node,
        vm=vm,
        generation=generation,
        template=spec.template_of(node),
        script=spec.script(),
        labels=_labels(spec, node, previous),
        volumes=_sources(spec, node),
        service_account=spec.service_account if vm.service_account == spec.service_account else None,
        has_local_disks="local_disks" in spec.extras_of(node),
        **_type_of(spec, node),
    )


def take_inventory(state: NodeSetState, listing: Listing[Node]) -> NodeSetState:
    """Updates the members from a listing. An unrecorded VM with the token fills a vacant node, or becomes a stray."""
    members = {
        name: _as_listed(member, listing.by_id[member.vm.id])
        for name, member in state.members.items()
        if member.vm.id in listing.by_id
    }
    recorded, wanted, strays = {member.vm.id for member in members.values()}, set(state.all_names()), []
    unrecorded = (vm for vm in owned(listing, state.token) if vm.id not in recorded)
    for vm in sorted(unrecorded, key=lambda vm: (vm.ready, vm.name), reverse=True):
        name = parse_vm_name(state, vm.name)
        if name and (node := name["node"]) in wanted and node not in members:
            member = new_member(state, node, vm, int(name["generation"], 16), state.members.get(node))
            # If it took a recorded VM's place, a rollout may have been under way.
            found = {"template": name["template"], "on_trial": node in state.members}
            found |= {"machine": member.machine and "", "has_gpus": True}
            members[node] = _reconciled(member.model_copy(update=found), state)
        else:
            strays.append(vm)
    return state.model_copy(update={"members": members, "strays": tuple(strays)})


def refresh(old: NodeSetState, listing: Listing[Node]) -> NodeSetState:
    """Takes an inventory without the program's inputs, so `with_inputs` has to complete the members that it finds."""
    state, recorded = take_inventory(old, listing), {member.vm.id for member in old.members.values()}
    replacements = {
        name: member.model_copy(update={"is_unlabelled": True})
        for name, member in state.members.items()
        if member.vm.id not in recorded and member.generation
    }
    return state.model_copy(update={"members": state.members | replacements})


def with_inputs(old: NodeSetState, new: NodeSetInputs) -> NodeSetState:
    """Returns the recorded nodes under the new inputs, which is what a plan is made from."""
    members = {name: _reconciled(_upgraded(member, old), new) for name, member in old.members.items()}
    earlier = (*old.left_disks, *(disk for volume in old.volumes for disk in volume.disks.values()))
    used = new.volume_ids()
    left = {disk.id: disk for disk in earlier if disk.name.endswith(old.token) and disk.id not in used}
    fields = {"applied_revision": new.revision, "members": members, "left_disks": tuple(left.values())}
    fields["spare_names"] = _spare_names(old, new)
    if not old.validation.covers(new.validation):
        fields |= {"healthy_as": None, "pool_healthy_as": {}}
    return with_unrecorded(old.model_copy(update=dict(new) | fields), old.applied_revision)


def with_unrecorded(state: NodeSetState, applied_revision: int) -> NodeSetState:
    """Records the volumes and service accounts that an update after that revision gave the VMs before it was killed."""
    if not (given := {key for key, revision in state.given.items() if revision > applied_revision}):
        return state

    def completed(member: Member) -> Member:
        volumes = {id_: source for id_, source in attached_volumes(member).items() if digest(id_) in given}
        account = member.vm.service_account if digest(member.vm.service_account) in given else member.service_account
        return member.model_copy(update={"volumes": (member.volumes or {}) | volumes, "service_account": account})

    return state.model_copy(update={"members": {name: completed(member) for name, member in state.members.items()}})


def adopt(state: NodeSetState, listing: Listing[Node]) -> NodeSetState:
    """Adds the VMs under `adopt`. What the cloud does not report (image, key, script) is assumed to match the spec."""
    members = dict(state.members)
    for node, vm_id in state.orders.adopt.items():
        current, vm = members.get(node), listing.by_id.get(str(vm_id))
        if current and (vm_id in current.labels or vm_id == current.vm.id):
            continue
        if current:
            raise GpufleetError(f"adopt: {node} already exists, as {current.vm.id}: use a name that is free")
        if vm is None:
            raise GpufleetError(f"adopt: project {state.site.project} has no VM {vm_id}: correct or remove that entry")
        if any(member.vm.id == vm.id for member in members.values()):
            raise GpufleetError(f"adopt: {vm_id} is already a node of this cluster, under another name")
        if vm.partition != state.pool_of(node).partition:
            field = partition_field(state, node)
            raise GpufleetError(f"adopt: {vm.name} is in partition {vm.partition}: set `{field}` to that")
        if (pool := state.pool_of(node)).machine.rack_nodes and vm.nvlink_domain != pool.purchase.nvlink_domain:
            where = f"the NVLink domain {vm.nvlink_domain}" if vm.nvlink_domain else "no NVLink domain"
            raise GpufleetError(f"adopt: {vm.name} is in {where}: make the `nvlink_domain` of its pool say so")
        if not (vm.private_ip or vm.subnet):
            raise GpufleetError(f"adopt: {vm.name} shows no address, so its subnet cannot be checked: start it first")
        # The subnet may have more ranges than its first.
        in_subnet = vm.subnet == state.network.subnet
        if vm.private_ip and not (in_subnet or ip_address(vm.private_ip) in ip_network(state.network.cidr)):
            raise GpufleetError(f"adopt: {vm.name} is at {vm.private_ip}, outside `cloud.subnet`")
        members[node] = new_member(state, node, vm, 0, None)
    return state.model_copy(update={"members": members})


def partition_field(spec: NodeSetInputs, node: str) -> str:
    return f"pools.{pool}.partition" if (pool := spec.pool_name(node)) else "cloud.partition"


def _spare_names(old: NodeSetState, new: NodeSetInputs) -> tuple[str, ...]:
    """Keeps every role that it can. A further spare is a new node if there is one, or else the last in service."""
    running = {name for name, member in old.members.items() if member.vm.ready}
    earlier, quarantined = set(old.names), set(new.orders.quarantine)
    kept = [name for name in old.spare_names if name in new.names]
    if len(kept) >= new.spares:
        staying = sorted(kept, key=lambda name: name in running - quarantined)[: new.spares]
        return tuple(name for name in kept if name in staying)
    others = [name for name in reversed(new.names) if name not in kept]
    others.sort(key=lambda name: (name in earlier, name in quarantined))
    return (*kept, *reversed(others[: new.spares - len(kept)]))


def _upgraded(member: Member, old: NodeSetInputs) -> Member:
    """Takes the volumes out of the template of a node that version 0.1.0 recorded."""
    volumes = _sources(old, member.name) if member.volumes is None else member.volumes
    return member.model_copy(update={"template": fitting_template(old, member) or member.template, "volumes": volumes})


def _sources(spec: NodeSetInputs, node: str) -> dict[str, str]:
    return {disk.id: disk.source for disk in spec.disks_of(node)}


def _type_of(spec: NodeSetInputs, node: str) -> dict[str, Any]:
    machine = spec.pool_of(node).machine
    return {"machine": machine.name if spec.pool_name(node) else None, "has_gpus": bool(machine.gpus)}


def _reconciled(member: Member, spec: NodeSetInputs) -> Member:
    """Fills in what a VM's name does not say about it, so that a node is not rebuilt or replaced a second time."""
    changes: dict[str, object] = {}
    if template := fitting_template(spec, member):
        with_disks = (spec.template_of(member.name, extras) for extras in (["local_disks"], EXTRAS))
        changes |= {"template": template, "has_local_disks": template in with_disks, **_type_of(spec, member.name)}
    if member.volumes:
        # The cloud may have moved a filesystem to other servers, or another protocol.
        sources = _sources(spec, member.name)
        changes["volumes"] = {id_: sources.get(id_) or source for id_, source in member.volumes.items()}
    if member.is_unlabelled:
        changes |= {"labels": _labels(spec, member.name, member), "is_unlabelled": False}
    # Removing the script runs nothing, so it needs no rollout.
    if not spec.setup.startup_script:
        changes["script"] = None
    return member.model_copy(update=changes)


def _labels(spec: NodeSetInputs, node: str, previous: Member | None) -> tuple[str, ...]:
    current = [str(label) for label in (spec.orders.replace.get(node), spec.orders.adopt.get(node)) if label]
    return tuple(dict.fromkeys([*(previous.labels if previous else ()), *current]))


def _as_listed(member: Member, vm: Node) -> Member:
    # A reply may omit the partition. No VM leaves one for none, so that must not get it stopped and moved.
    known: dict[str, object] = {"partition": vm.partition or member.vm.partition, "topology": vm.topology}
    # Nor must an omitted topology reorder the hostfile.
    if vm.ready and member.vm.ready:
        known["topology"] = vm.topology or member.vm.topology
    return member.model_copy(update={"vm": vm.model_copy(update=known)})
