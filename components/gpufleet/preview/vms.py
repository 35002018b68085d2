"""What a preview does to a VM cluster's nodes. To Pulumi, nearly all of it is an update of one resource."""

from collections.abc import Collection, Iterator

from pydantic import TypeAdapter

from gpufleet.preview.disks import read_disks
from gpufleet.preview.model import Cluster, Impact, Size, loss_by
from gpufleet.preview.size import prices_of, size_of
from gpufleet.preview.steps import Children, Step, is_hidden
from gpufleet.preview.vm_inputs import Json, planned_state, pools_of, shown_inputs
from gpufleet.preview.vm_settings import changes_on_adoption, note_settings
from gpufleet.preview.wording import named
from gpufleet.provider.placement.adoption import may_need_stop
from gpufleet.provider.vm.addresses import address_kinds
from gpufleet.provider.vm.plan import Plan, make_plan
from gpufleet.spec.cluster import pool_of, pool_prefix
from gpufleet.spec.traits import cloud_traits
from gpufleet.state import tokens
from gpufleet.state.deployed_cost import BilledVm, Storage, vm_pools
from gpufleet.state.node_set import Member, Members, NodeSetState, node_path
from gpufleet.state.placement import VmKind
from gpufleet.wording import grouped

_BUILT_FROM = ("image", "boot_disk_gib", "purchase", "public_ip", "partition", "pools")
_MEMBERS = TypeAdapter[dict[str, Member]](Members)


def read_vm_cluster(nodes: Step, children: Children, impact: Impact) -> None:
    name, placement = nodes.shown("cluster"), children.one(tokens.PLACEMENT)
    inputs, members = shown_inputs(nodes, placement), _MEMBERS.validate_python(nodes.old.get("members", {}))
    wanted = [node for pool in pools_of(inputs).values() for node in pool["names"]] if nodes.new else []
    # Adopted VMs run and bill already, so they count on both sides and do not read as a purchase.
    adopted = [
        node for node in wanted if nodes.changes and node not in members and node in nodes.new["orders"]["adopt"]
    ]
    if adopted:
        impact.note("nodes", name, f"adopts {named(adopted, 'node')}, counted as running and billing already")
        if placement:
            impact.note("nodes", name, f"on the nodes that it adopts, {changes_on_adoption(placement)}")
    existed = {*members, *adopted}
    ran = {*(node for node, member in members.items() if not member.vm.halted), *adopted}

    present, running = existed, ran
    if nodes.op == "update":
        state = planned_state(nodes, placement, inputs)
        plan = make_plan(state)
        _read_plan(nodes, state, plan, adopted, impact)
        _read_pools(nodes, children, state, plan, impact)
        present = existed.union(plan.add).difference(plan.drop)
        # Quarantined nodes are left as they are.
        quarantined = present.intersection(state.orders.quarantine)
        running = (quarantined & ran) | (set() if state.orders.stopped else present - quarantined)
    elif nodes.changes:
        impact.lose(loss_by(nodes), "node", members if nodes.deletes else ())
        present = set(wanted)
        running = present if wanted and not nodes.new["orders"]["stopped"] else set()
    # Only the deploy sees what an adopted VM lacks, and it refuses to stop one unless there is a `confirm` code.
    may_restart = adopted and placement and nodes.new["orders"].get("confirm") and _may_need_stop(placement.new)
    impact.lose("stop", "node", [node for node in adopted if may_restart or node in present - running])
    if nodes.op == "delete":
        impact.removed.add(nodes.parent)
    impact.explained.add(nodes.urn)
    if placement:
        note_settings(name, placement, impact)

    public = _public_nodes(inputs, [node for node in wanted if node in present], running)
    was_public = {node for node, member in members.items() if member.vm.public_ip} | public.intersection(adopted)
    same_addresses = all(inputs[field] == nodes.old.get(field) for field in ("public_ip", "jump_host"))
    if same_addresses and (present, running) == (existed, ran):
        public = was_public
    old_state = {**nodes.old, "members": members}
    old_storage, new_storage = read_disks(name, children, old_state, inputs["names"] if wanted else (), impact)
    old_prices, new_prices = prices_of(placement)
    had_local_disks = any(member.has_local_disks for member in members.values())
    has_local_disks = had_local_disks or bool(placement and placement.new.get("scratch"))
    # A pool that comes with the edit is there before it too, if its VMs are adopted.
    old_pools = pools_of(inputs) | pools_of(nodes.old)
    before = _size(inputs, old_pools, _vms(existed, ran, was_public), old_storage, old_prices, had_local_disks)
    after = _size(inputs, pools_of(inputs), _vms(present, running, public), new_storage, new_prices, has_local_disks)
    impact.clusters.append(Cluster(name=name, kind="vm", before=before, after=after))


def _may_need_stop(placement: Json) -> bool:
    has = (placement.get(field) for field in ("disk_gib", "filesystem_gib", "has_service_account"))
    return may_need_stop(cloud_traits(placement["cloud"]["name"]), *has)


def _vms(present: set[str], running: set[str], public: set[str]) -> list[BilledVm]:
    return [BilledVm(node, node not in running, node in public) for node in present]


def _size(
    inputs: Json, pools: dict[str, Json], vms: list[BilledVm], storage: Storage, prices: object, local_disks: bool
) -> Size:
    if not vms and storage == Storage():
        return Size()
    if inputs["site"] is None or any(pool[field] is None for pool in pools.values() for field in VmKind.model_fields):
        return Size(nodes=sum(not vm.is_stopped for vm in vms), gpus=None, hourly_usd=None)
    kinds = {name: VmKind.model_validate(pool) for name, pool in pools.items()}
    priced = vm_pools(inputs["cluster"], kinds, vms, storage, has_local_disks=local_disks)
    return size_of(inputs["site"], priced, storage.filesystem_gib, prices)


def _public_nodes(inputs: Json, names: list[str], running: set[str]) -> set[str]:
    """Returns the nodes that will hold a public address. A stopped node keeps only a static or reserved one."""
    if not names or inputs["site"] is None or is_hidden(inputs["site"]):
        return set()
    traits, jump_host = cloud_traits(inputs["site"]["cloud"]), inputs["jump_host"]
    kinds = address_kinds(traits, inputs["cluster"], names, inputs["public_ip"], jump_host)
    if inputs["reserves_address"]:
        kinds[jump_host] = "static"
    return {name for name in names if kinds[name] == "static" or (kinds[name] == "dynamic" and name in running)}


def _read_plan(nodes: Step, state: NodeSetState, plan: Plan, adopted: Collection[str], impact: Impact) -> None:
    impact.lose("destroy", "node", plan.drop)
    impact.lose("rebuild", "node", plan.replace + plan.rebuild)
    impact.lose("stop", "node", plan.stopped)

    touched, gone = nodes.detailed_diff or {}, {*plan.destroyed, *plan.stopped}
    staying = [name for name in state.members if name not in gone]
    impact.lose("rescript", "node", _rescripted(nodes, plan, staying))

    impact.lose("destroy", "stray VM", [vm.name for vm in state.strays])
    # An unknown value may need a rebuild or a stop, which the deploy refuses unless there is a `confirm` code.
    if state.orders.confirm and any(is_hidden(nodes.new.get(field)) for field in _BUILT_FROM):
        impact.lose("unknown", "node", staying)
    elif state.orders.confirm:
        volumes, account = (
            field in touched and is_hidden(nodes.new.get(field)) for field in ("volumes", "service_account")
        )
        if may_need_stop(cloud_traits(state.site.cloud), volumes, volumes, account):
            impact.lose("stop", "node", staying)

    quarantined = set(state.orders.quarantine)
    earlier, spares = _was_quarantined(nodes, state), nodes.old.get("spare_names") or ()
    actions = {
        "adds": [name for name in plan.add if name not in adopted],
        "starts": plan.start,
        "quarantines": [*quarantined - earlier],
        "puts back in service": [*(earlier - quarantined) & set(staying)],
        "makes spares of": [name for name in state.spare_names if name not in spares],
        "puts in service": [name for name in spares if name in state.names and name not in state.spare_names],
    }
    for verb, names in actions.items():
        if names:
            impact.note("nodes", state.cluster, f"{verb} {named(names, 'node')}")
    for text in _attachments(nodes, state, plan):
        impact.note("disks", state.cluster, text)
    if nodes.old["protected"] and not state.protected:
        impact.note("nodes", state.cluster, "turns protect off")
    if nodes.old.get("jump_host") != state.jump_host and (jump := state.jump_node()):
        impact.note("access", state.cluster, f"the jump host becomes {jump}")
    is_tested = not state.orders.stopped and (plan.add or plan.updated or "validation" in touched)
    if is_tested and state.validation.on_failure == "replace":
        # `on_failure: replace` destroys whichever of them fail the test.
        tested = {
            pool_of(state.cluster, name) for name in (staying if "validation" in touched else plan.add + plan.updated)
        }
        at_risk = [name for name in staying if name not in quarantined and pool_of(state.cluster, name) in tested]
        impact.lose("unknown", "node", [name for name in at_risk if state.pool_of(name).machine.gpus])


def _rescripted(nodes: Step, plan: Plan, staying: Collection[str]) -> list[str]:
    """The startup script is a secret, so only the plugin's diff shows which nodes get a new one."""
    touched = nodes.detailed_diff or {}
    explained = set() if "setup" in touched else {*plan.start, *plan.first_login, *plan.alter} - set(plan.retry)
    return [name for name in staying if node_path(name) in touched and name not in explained]


def _was_quarantined(nodes: Step, state: NodeSetState) -> set[str]:
    return set(nodes.old["orders"]["quarantine"] if isinstance(nodes.old["orders"], dict) else state.orders.quarantine)


def _attachments(nodes: Step, state: NodeSetState, plan: Plan) -> Iterator[str]:
    """Says, by mount, which nodes gain or lose a volume, and whether they keep running."""
    gained = {disk.name: volume.mount for volume in state.volumes for disk in volume.disks.values()}
    lost = {disk["id"]: volume["mount"] for volume in nodes.old["volumes"] for disk in volume["disks"].values()}
    rows = [(f"attaches {gained[disk.name]} to", node) for node, it in plan.alter.items() for disk in it.attach]
    rows += [(f"detaches {lost.get(id_, id_)} from", node) for node, it in plan.alter.items() for id_ in it.detach]
    for (change, restarts), alike in grouped(rows, lambda row: (row[0], row[1] in plan.restart)).items():
        how = "stopping and starting them in batches" if restarts else "in place"
        yield f"{change} {named([node for _, node in alike], 'node')}, {how}"


def _read_pools(nodes: Step, children: Children, state: NodeSetState, plan: Plan, impact: Impact) -> None:
    """Finds the pools that keep their verdict, which Pulumi cannot tell while the node set's outputs are unknown."""
    cluster, pools = state.cluster, pools_of(nodes.new)
    # The partition of a pool that is taken out goes with its nodes, which are listed already.
    gone = {f"{pool_prefix(cluster, name)}-partition" for name in pools_of(nodes.old).keys() - pools.keys()}
    impact.explained.update(step.urn for step in children.all(tokens.PARTITION) if step.name in gone)

    setup = children.one(tokens.SETUP)
    if (
        not setup
        or {"settings", "machine"}.intersection(setup.diff_reasons or ())
        or state.revision > nodes.old["revision"] + 1
    ):
        return
    in_place = set(plan.alter) - {*plan.restart, *plan.start, *plan.first_login, *plan.retry}
    changed = {*plan.add, *plan.drop, *(set(plan.updated) - in_place), *_rescripted(nodes, plan, state.members)}
    changed |= _was_quarantined(nodes, state).symmetric_difference(state.orders.quarantine)
    changed |= set(nodes.old.get("spare_names") or ()).symmetric_difference(state.spare_names)
    retested = {pool_of(cluster, node) for node in changed}
    impact.unchanged_pools.update(pool_prefix(cluster, name) for name in pools.keys() - retested)
