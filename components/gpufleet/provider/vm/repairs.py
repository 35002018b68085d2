"""Carries out a run's orders on a node set. Each step looks at what is there, so a killed run can be repeated."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial

from gpufleet.clouds.context import Context
from gpufleet.clouds.guard import RefusedError
from gpufleet.clouds.model import Node
from gpufleet.provider.vm.ordered import Ordered
from gpufleet.provider.vm.plan import health_digest, repaired_pools
from gpufleet.provider.vm.reboots import Reboots
from gpufleet.provider.vm.rollout import Rollout
from gpufleet.provider.vm.vms import Vms
from gpufleet.state.node_set import NodeSetState
from gpufleet.state.orders import NodeOrder, Orders, with_repairs

SETTLE_SECONDS = 300
LISTING_INTERVAL = 2


async def once_settled(
    context: Context, given: Orders, take_inventory: Callable[[], Awaitable[NodeSetState]]
) -> NodeSetState:
    """Takes inventories until no ordered VM is between states, as after a killed run or in the cloud's own recovery."""
    began = time.monotonic()
    while True:
        state = await take_inventory()
        changing = _in_transition(Ordered.of(given, state), state)
        is_late = time.monotonic() - began >= min(SETTLE_SECONDS, state.orders.timeouts.cloud_seconds)
        if not changing:
            return state
        for order, vm in changing:
            if is_late or (vm.maintenance and vm.maintenance.under_way):
                doing = (vm.maintenance and vm.maintenance.detail) or f"it is {vm.status}"
                raise RefusedError(
                    f"cannot {order.action} {order.node}: the cloud is working on it ({doing}). Wait, or use --force."
                )
        context.messages.progress(f"waiting for {changing[0][0].node}, which is {changing[0][1].status}")
        await asyncio.sleep(LISTING_INTERVAL)


def _in_transition(ordered: Ordered, state: NodeSetState) -> list[tuple[NodeOrder, Node]]:
    """Returns the ordered VMs that the cloud is working on. Swaps and orders that a person forced need not wait."""
    found = []
    for order in ordered.due:
        member, is_overruled = state.members.get(order.node), order.force and not ordered.given.are_automatic
        if member and order.action != "swap" and not is_overruled:
            vm = member.vm
            if (vm.maintenance and vm.maintenance.under_way) or not (vm.ready or vm.halted):
                found.append((order, vm))
    return found


class Repairs:
    def __init__(self, context: Context, vms: Vms, rollout: Rollout, ordered: Ordered) -> None:
        self._vms, self._rollout, self._ordered = vms, rollout, ordered
        self._spares = rollout.spares
        self._reboots = Reboots(context, vms, rollout, ordered.given)
        self._stand_ins: dict[str, str] = {}

    async def check(self) -> None:
        """Raises if any order is refused. It changes nothing."""
        ordered, state = self._ordered, self._vms.state()
        leaving = [node for node in ordered.to("swap") if node not in state.spare_names]
        self._stand_ins = await self._spares.require(leaving, apart_from=ordered.nodes)
        reboots, replacements = ordered.to("reboot"), self._with_old_vm(ordered.to("replace"))
        await self._reboots.read_boots([*reboots.values(), *replacements.values()])
        await self._vms.check_busy([*self._reboots.still_due(reboots), *replacements], ordered.strays(state))

    async def run(self) -> None:
        """A spare's repair comes last, and its failure is only a warning."""
        ordered, vms = self._ordered, self._vms
        self._spares.swap(self._stand_ins)
        self._record([*ordered.to("swap").values()])
        try:
            optional = vms.state().optional_spares()
            for is_spare in (False, True):
                for action, step in (("reboot", self._reboots.run), ("replace", self._replace)):
                    orders = [it for it in ordered.due if it.action == action and (it.node in optional) == is_spare]
                    with self._spares.tolerated() if is_spare else nullcontext():
                        await self._do(step, orders)
            await self._rollout.wait_for_ssh(ordered.unanswered)
        finally:
            if ordered.given.unattended:
                self._leave_test_to_validation()

    async def _do(self, step: Callable[[dict[str, NodeOrder]], Awaitable[None]], orders: list[NodeOrder]) -> None:
        if orders:
            await step({order.node: order for order in orders})
            self._record(orders)

    async def _replace(self, orders: dict[str, NodeOrder]) -> None:
        vms, rollout, old = self._vms, self._rollout, self._with_old_vm(orders)
        await vms.report_bad_hosts({node: order.reason for node, order in old.items() if order.host_is_bad})
        deleted = [node for node in orders if node not in vms.members]
        made_earlier = [node for node in orders if node not in old and node not in deleted]
        # The others may be behind the jump node.
        add = partial(rollout.add, deleted, made_earlier)
        is_way_in = vms.state().jump_node() in (*deleted, *made_earlier)
        if is_way_in:
            await add()
        await rollout.replace([*old], "a replacement was asked for")
        if not is_way_in:
            await add()
        ids = {order.node_id for order in orders.values()}
        await vms.delete_strays([vm for vm in vms.state().strays if vm.id in ids])

    def _with_old_vm(self, orders: dict[str, NodeOrder]) -> dict[str, NodeOrder]:
        members = self._vms.members
        return {node: it for node, it in orders.items() if node in members and members[node].vm.id == it.node_id}

    def _record(self, orders: list[NodeOrder]) -> None:
        repairs = with_repairs(self._vms.state().repairs, orders, unattended=self._ordered.given.are_automatic)
        self._vms.update_state(repairs=repairs)

    def _leave_test_to_validation(self) -> None:
        """Keeps `on_failure: replace` from showing a pending test. It still finds a failure, on the node itself."""
        for pool in repaired_pools(state := self._vms.state()):
            if pool in state.by_pool(self._ordered.nodes):
                self._vms.update_pool(pool, "healthy_as", health_digest(state, pool))
