"""All of a cluster's nodes as one resource, so that they boot at once. It never reports a replacement."""

from contextlib import suppress

from gpufleet.clouds.errors import CloudError
from gpufleet.clouds.model import Node
from gpufleet.clouds.ownership import REMOVED_FROM_PROGRAM, delete_owned, owned
from gpufleet.clouds.poller import Listing
from gpufleet.errors import GpufleetError
from gpufleet.findings.unfinished import UPDATE_FAILED, update_failed
from gpufleet.provider.protocol.resource import Changes, Resource
from gpufleet.provider.removal_guard import PendingRemoval
from gpufleet.provider.vm.disks import removed_disk_ids
from gpufleet.provider.vm.edit_checks import check_edit, loss_warnings
from gpufleet.provider.vm.inventory import adopt, refresh, take_inventory, with_inputs, with_unrecorded
from gpufleet.provider.vm.leftovers import left_disks
from gpufleet.provider.vm.ordered import Ordered
from gpufleet.provider.vm.outputs import with_outputs
from gpufleet.provider.vm.plan import has_passed, make_plan, repaired_pools
from gpufleet.spec.traits import cloud_traits
from gpufleet.state.node_set import NodeSetInputs, NodeSetOutputs, NodeSetState, node_path
from gpufleet.state.orders import read_orders


class NodeSet(Resource[NodeSetInputs, NodeSetOutputs]):
    """Imports the modules that use SSH only where it needs them, which keeps a preview fast."""

    secret_outputs = ("private_key", "setup", "access", "before_destroy", "healthy_as", "pool_healthy_as")
    undiffed_inputs = ("validation", "live", "given")
    repair_inputs = ()
    watched_inputs = ("validation",)
    takes_orders = True

    async def diff(self, old: NodeSetOutputs, new: NodeSetInputs) -> Changes:
        state = with_inputs(old, new)
        plan, declared = make_plan(state), self.context.session.declared_disks
        ordered = Ordered.of(read_orders(), state)
        changes = Changes().update(name for name in self.edited(old, new) if name != "setup")
        changes.update(map(node_path, (*ordered.nodes, *ordered.unanswered)))
        if ordered.given.unattended:
            ordered.other_work(state, plan)
            return changes.update(["rollout_problems"] if _has_failed(old) else [])
        try:
            plan = ordered.other_work(state, plan)
            check_edit(old, state, plan, declared)
            for warning in loss_warnings(old, state, plan, declared):
                self.context.messages.warn(warning)
        except GpufleetError:
            # In an `up` the refusal is left to `apply`, which can report it without losing the stack's outputs.
            if not new.live:
                raise
        changes.update(map(node_path, plan.updated))
        changes.paths |= {node_path(name): "add" for name in plan.add}
        changes.paths |= {node_path(name): "delete" for name in plan.drop}
        pending = {
            "strays": old.strays,
            "network": plan.secure,
            "unreached": old.unreached,
            "rollout_problems": old.rollout_problems,
            "setup": old.script() != new.script(),
            "discarding": old.discarding,
            "validation": _needs_validation(state),
        }
        changes.update(name for name, is_pending in pending.items() if is_pending)
        if new.live and not changes.paths:
            # The validation gets the same error, and reports how old the verdict is.
            with suppress(CloudError):
                if await self._needs_repair(state):
                    changes.update(["validation"])
        return changes

    async def preview(self, old: NodeSetOutputs | None, new: NodeSetInputs) -> NodeSetOutputs | None:
        if old is None:
            return None
        state = with_inputs(old, new)
        plan = make_plan(state)
        if plan.add or plan.drop or plan.updated or state.strays or _needs_validation(state):
            return None
        if Ordered.of(read_orders(), state).due:
            return None
        return None if state.left_disks != old.left_disks or old.discarding else with_outputs(state)

    async def apply(self, old: NodeSetOutputs | None, new: NodeSetInputs) -> NodeSetOutputs:
        from gpufleet.provider.vm.repairs import once_settled
        from gpufleet.provider.vm.update import Update

        if old and (retagged := await self._only_retagged(old, new)):
            return retagged
        user, declared = cloud_traits(new.site.cloud).ssh_user, self.context.session.declared_disks
        before = old or NodeSetState(**dict(new), members={}, ssh_user=user, ranks_by_leaf=True)
        given = read_orders()

        async def inventory() -> NodeSetState:
            listing = await self._list(new)
            found = adopt(take_inventory(with_inputs(before, new), listing), listing)
            return with_unrecorded(found, before.applied_revision)

        try:
            state = await once_settled(self.context, given, inventory)
            ordered = Ordered.of(given, state)
            plan = ordered.other_work(state, make_plan(state))
            check_edit(before, state, plan, declared)
            state = state.model_copy(update={"discarding": removed_disk_ids(before, state, declared)})
            update = Update(self.context, await self.context.cloud(new.site), state, plan, ordered)
            await update.check_busy()
            has_work = plan.add or plan.drop or plan.updated or state.strays or ordered.due
            if old and (has_work or state.replaces_bad_nodes()):
                await self.context.session.withdraw_passes()
        except GpufleetError as error:
            # Nothing has changed, so raising leaves this cluster's outputs true. But it also keeps Pulumi from
            # writing those of any other cluster, whose last `pass` may no longer hold.
            if old is None or given.unattended or self.context.session.cluster_tokens <= {new.token}:
                raise
            return old.model_copy(update={"unreached": (update_failed(error),), "rollout_problems": ()})
        return with_outputs(await update.run(before.tags.keys() - new.tags.keys()))

    async def read(self, old: NodeSetOutputs) -> NodeSetOutputs:
        state = refresh(old, await self._list(old))
        if old.left_disks:
            state = state.model_copy(update={"left_disks": await left_disks(await self.context.cloud(old.site), old)})
        return with_outputs(state)

    async def pending_removal(self, old: NodeSetOutputs) -> PendingRemoval:
        from gpufleet.provider.vm.disruption import access_with_strays, cluster_removal

        return cluster_removal(self.context, access_with_strays(await self.read(old)), old.orders.timeouts)

    async def delete(self, old: NodeSetOutputs) -> None:
        if old.before_destroy:
            from gpufleet.provider.vm.ssh_steps import run_before_destroy

            now = await self.read(old)
            await run_before_destroy(self.context, now, now.members)
        cloud, ids = await self.context.cloud(old.site), {member.vm.id for member in old.members.values()}
        await delete_owned(
            self.context, cloud, cloud.nodes, old.token, ids, old.orders.timeouts.cloud_seconds, REMOVED_FROM_PROGRAM
        )

    async def _only_retagged(self, old: NodeSetOutputs, new: NodeSetInputs) -> NodeSetOutputs | None:
        """Returns the outputs if nothing but new tags is due. The claim's revision omits tags, so no VM may change."""
        has_adopted = any(not member.vm.name.endswith(old.token) for member in old.members.values())
        has_work = has_adopted or old.unreached or old.rollout_problems or new.replaces_bad_nodes()
        return await self.preview(old, new) if self.edited(old, new) == ["tags"] and not has_work else None

    async def _list(self, spec: NodeSetInputs) -> Listing[Node]:
        cloud = await self.context.cloud(spec.site)
        return await self.context.reconciler(cloud, cloud.nodes).list()

    async def _needs_repair(self, state: NodeSetState) -> bool:
        """Looks for what no edit shows: VMs that the state lacks, a bad node, or a replacement that was interrupted."""
        listing = await self._list(state)
        recorded = {member.vm.id for member in state.members.values()}
        if unrecorded := [vm.id for vm in owned(listing, state.token) if vm.id not in recorded]:
            self.context.messages.warn(
                f"VMs of {state.cluster} are billing, and its state does not have them: {', '.join(unrecorded)}. "
                "Run `pulumi up --refresh`."
            )
        if not state.replaces_bad_nodes():
            return False
        from gpufleet.provider.vm.ssh_steps import failed_spares, has_failed_node

        now = take_inventory(state, listing)
        has_replacement = len(make_plan(now).strays) < len(now.strays)
        if has_replacement or _needs_validation(now):
            return True
        if not state.protected and await failed_spares(self.context, now):
            return True
        return any([await has_failed_node(self.context, now, pool) for pool in repaired_pools(now)])


def _has_failed(state: NodeSetState) -> bool:
    """Whether the last update left a failure, which would stand in place of any verdict."""
    return any(found.code == UPDATE_FAILED for found in (*state.rollout_problems, *state.unreached))


def _needs_validation(state: NodeSetState) -> bool:
    return not all(has_passed(state, pool) for pool in repaired_pools(state))
