"""Carries out a plan, in the order that risks the least."""

from collections.abc import Collection
from contextlib import suppress

from gpufleet.clouds.context import Context
from gpufleet.clouds.contract import Cloud
from gpufleet.clouds.errors import CloudError, OutOfStockError
from gpufleet.clouds.guard import UnansweredError
from gpufleet.clouds.reconciler import Failures, raise_failures
from gpufleet.errors import GpufleetError
from gpufleet.findings.model import Finding
from gpufleet.findings.unfinished import update_failed
from gpufleet.provider.vm.disks import discarded_disks
from gpufleet.provider.vm.leftovers import delete_disks, left_disks, release_addresses
from gpufleet.provider.vm.ordered import Ordered
from gpufleet.provider.vm.outputs import with_outputs
from gpufleet.provider.vm.plan import Plan, make_plan, repaired_pools
from gpufleet.provider.vm.racks import release_racks
from gpufleet.provider.vm.repairs import Repairs
from gpufleet.provider.vm.rollout import Rollout
from gpufleet.provider.vm.vms import Vms
from gpufleet.state.node_set import NodeSetState
from gpufleet.wording import by_cause, name_list


class Update:
    def __init__(self, context: Context, cloud: Cloud, state: NodeSetState, plan: Plan, ordered: Ordered) -> None:
        self._context = context
        self._cloud = cloud
        self._spec = state
        self._plan = plan
        self._vms = Vms(context, cloud, state, ordered)
        self._rollout = Rollout(context, cloud, self._vms)
        self._ordered = ordered
        self._repairs = Repairs(context, self._vms, self._rollout, ordered)
        self._jump_goes_first = False
        if ordered.given.unattended:
            self._rollout.unreached = [found for found in state.unreached if found.node in state.members]

    async def check_busy(self) -> None:
        """Asks all affected nodes at once, so that an edit is refused before its first step."""
        plan, spec = self._plan, self._spec
        await self._repairs.check()
        try:
            await self._check(plan)
        except UnansweredError:
            # If this update brings the jump node back, the nodes behind it are asked then.
            is_behind = any(member.vm.ready and not member.vm.public_ip for member in spec.members.values())
            is_restored = spec.jump_node() in plan.add + plan.replace + plan.readdress + plan.start
            if not (is_behind and is_restored):
                raise
            self._jump_goes_first = True

    async def run(self, dropped_tags: Collection[str] = ()) -> NodeSetState:
        """Records a failure as a finding, so that it reaches the verdict and the stack's outputs."""
        plan, vms, spec = self._plan, self._vms, self._spec
        self._context.partial_state = lambda: with_outputs(vms.state())
        problems: list[Finding] = []
        try:
            await self._repairs.run()
            if self._ordered.given.unattended:
                await self._rollout.wait_for_ssh(plan.first_login)
            else:
                problems = await self._apply_edits(dropped_tags)
        except GpufleetError as error:
            problems = [update_failed(f"{error}\n{_what_is_billing(vms.state())}")]
        with suppress(CloudError):
            vms.update_state(addresses=await release_addresses(self._context, self._cloud, vms.state()))
        if spec.by_pool(plan.drop).keys() - spec.all_pools().keys():
            # What is left bills nothing, and goes with the cluster.
            with suppress(CloudError):
                await release_racks(self._context, self._cloud, vms.state())
        if spec.volumes or spec.left_disks or problems:
            vms.update_state(left_disks=await left_disks(self._cloud, spec))
        finished = bool(plan.destroyed or plan.updated or plan.add or spec.strays) and not problems
        epoch = spec.epoch + 1 if finished else spec.epoch
        vms.update_state(unreached=tuple(self._rollout.unreached), rollout_problems=tuple(problems), epoch=epoch)
        return vms.state()

    async def _apply_edits(self, dropped_tags: Collection[str]) -> list[Finding]:
        plan, vms = self._plan, self._vms
        await vms.set_security_group(plan.secure)
        await vms.tag_adopted(dropped_tags)
        problems = await self._change_nodes(await self._restore_jump_node() if self._jump_goes_first else plan)
        # A rollout that stopped may have created replacements, which the next one will use.
        awaited = {vms.replacement_name(name) for name in make_plan(vms.state()).rebuild}
        await vms.delete_strays([vm for vm in vms.state().strays if vm.name not in awaited])
        if not problems:
            await self._delete_disks(self._spec.discarding, "the spec no longer has their volume, and `keep` is false")
            vms.update_state(discarding=())
        return problems

    async def _check(self, plan: Plan) -> None:
        detaching = [node for node, alteration in plan.alter.items() if alteration.detach]
        nodes = dict.fromkeys(plan.destroyed + plan.stopped + plan.rerun_script + detaching)
        await self._vms.check_busy(nodes, plan.strays)
        await self._rollout.in_place.check_unused(detaching)

    async def _restore_jump_node(self) -> Plan:
        """Does the jump node's part of the plan, and returns the rest once that has been checked."""
        plan, jump = self._plan, [str(self._spec.jump_node())]
        if jump[0] in plan.add:
            await self._add(jump)
        elif jump[0] in plan.start:
            await self._rollout.start(jump)
        else:
            await self._rollout.replace(jump, "it is the jump host, and must be replaced first")
        await self._rollout.wait_for_ssh(jump)
        await self._check(rest := make_plan(self._vms.state()))
        return rest

    async def _change_nodes(self, plan: Plan) -> list[Finding]:
        vms, spec, rollout, in_place = self._vms, self._spec, self._rollout, self._rollout.in_place
        # A login node is the way in until its successor is there.
        last = [node for node in plan.drop if vms.members[node].vm.public_ip and not vms.members[node].has_gpus]
        if spec.jump_node() not in plan.add + plan.replace + plan.readdress:
            last = []
        await vms.delete_strays(plan.strays)
        await vms.drop([node for node in plan.drop if node not in last])
        ids = {disk.id for disk in discarded_disks(spec)}
        await self._delete_disks(ids, "their node was removed, and `keep` is false")
        await vms.move(plan.move)
        # Another node is waiting for these disks.
        used = spec.volume_ids()
        await in_place.detach([n for n, each in plan.alter.items() if used & {*each.detach} and n not in plan.restart])
        await self._add(plan.add)
        await rollout.replace(plan.readdress, "to rebuild the jump host")
        await rollout.replace(plan.replace, "`replace` names them")
        await vms.drop(last)
        serving = [name for name in vms.members if name not in spec.orders.quarantine]
        if spec.orders.stopped:
            await vms.stop(serving, "`stopped` is set")
            await in_place.alter(serving)
            return []
        await self._start(started := list(dict.fromkeys(plan.start + plan.move)))
        await rollout.wait_for_ssh({*plan.add, *plan.first_login, *started} & vms.members.keys())
        await in_place.alter(node for node in plan.alter if node not in plan.restart)
        await rollout.restart(plan.restart)
        problems = await rollout.roll_out(plan)
        for pool in () if problems else repaired_pools(spec):
            if pool is None:
                await rollout.replace_bad_spares()
            await rollout.replace_bad_nodes(pool, [*self._plan.add, *self._plan.replace, *self._ordered.nodes])
        return problems

    async def _start(self, nodes: list[str]) -> None:
        """The spares go second, so that they take no stock from the nodes in service."""
        spares = self._vms.state().optional_spares()
        await self._rollout.start([node for node in nodes if node not in spares])
        with self._rollout.spares.tolerated():
            await self._rollout.start([node for node in nodes if node in spares])

    async def _add(self, nodes: list[str]) -> None:
        vms, spec = self._vms, self._spec
        if not (failures := self._without_spares(nodes, await vms.add(nodes))):
            return
        no_stock = all(isinstance(error, OutOfStockError) for error in failures.values())
        pools = [spec.all_pools()[name] for name in spec.by_pool(failures)]
        has_enough = all(len(pool.names) > pool.least <= len(vms.members.keys() & pool.names) for pool in pools)
        if no_stock and has_enough and not (spec.jump_node() in failures and spec.jump_host):
            vms.update_state(forgone=tuple(sorted({*spec.forgone, *failures})))
            self._context.messages.warn(
                f"there was no stock for {name_list(failures)}: going on with {len(vms.members)} nodes"
            )
            return
        if spec.orders.on_shortfall == "rollback":
            await vms.roll_back([name for name in nodes if name in vms.members])
        raise CloudError(("out of stock\n" if no_stock else "") + by_cause(failures))

    def _without_spares(self, added: list[str], failures: Failures) -> Failures:
        """All are created in one wave. If some fail, those are the spares, as far as that goes."""
        spares, optional = self._rollout.spares, self._vms.state().optional_spares()
        arrived = [node for node in added if node in optional and node not in failures]
        lacking = [node for node in failures if node in self._spec.names and node not in self._vms.state().spare_names]
        spares.swap(dict(zip(lacking, arrived, strict=False)))
        optional = self._vms.state().optional_spares()
        with spares.tolerated():
            raise_failures({node: error for node, error in failures.items() if node in optional})
        return {node: error for node, error in failures.items() if node not in optional}

    async def _delete_disks(self, ids: Collection[str], reason: str) -> None:
        await delete_disks(self._context, self._cloud, self._spec, ids, reason)


def _what_is_billing(state: NodeSetState) -> str:
    wanted = len(state.all_names())
    billing = f"{len(state.members)} of {wanted} nodes exist, and are billing: {name_list(state.members)}"
    if not state.members:
        billing = "No node exists, so none is billing"
    if state.strays:
        billing += f". These VMs are not nodes, and are billing: {name_list(vm.name for vm in state.strays)}"
    return f"{billing}. `pulumi up` does only what is left; `pulumi destroy` deletes the cluster."
