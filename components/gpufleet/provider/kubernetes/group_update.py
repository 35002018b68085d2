"""Reconciles one node group with its settings, from whatever state an earlier run left it in."""

import asyncio
import re
from collections.abc import Collection, Coroutine, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from gpufleet.clouds.context import Context
from gpufleet.clouds.contract import Cloud, Poll
from gpufleet.clouds.errors import CloudError
from gpufleet.clouds.guard import WHAT_IS_LOST, RemovalPolicy, guarded_delete
from gpufleet.clouds.kubernetes import GroupSettings, NodeGroup
from gpufleet.clouds.reconciler import Failures, raise_failures
from gpufleet.concurrency import run_concurrently
from gpufleet.errors import GpufleetError
from gpufleet.findings.model import Finding
from gpufleet.findings.unfinished import update_failed
from gpufleet.kube.api import Api, polls
from gpufleet.kube.edits import Edit, edit_node
from gpufleet.kube.nodes import NODES, KubeNode, group_nodes, list_nodes
from gpufleet.provider.kubernetes.attachments import differing_field, edited_field, request_for
from gpufleet.provider.kubernetes.autoscaler import autoscaler_for
from gpufleet.provider.kubernetes.drain import RESUME_SECONDS, Drain, undrain
from gpufleet.provider.kubernetes.drain_plan import DrainPlan, GroupEdit, kubelet_version
from gpufleet.spec.kubernetes import SYSTEM
from gpufleet.state.node_group import GroupInputs, GroupState, NodeAddress
from gpufleet.wording import name_list

# After one of these the cloud would keep trying, while the nodes that did arrive are billed and idle.
NO_CAPACITY = re.compile(r"not ?enough ?resources|quota|resource_exhausted", re.IGNORECASE)
LONGEST_PAUSE = 10


class GroupUpdate:
    def __init__(self, context: Context, cloud: Cloud, api: Api, old: GroupState | None, new: GroupInputs) -> None:
        self._context, self._cloud, self._api, self._old, self._new = context, cloud, api, old, new
        self._traits = cloud.kubernetes.traits
        self._autoscaler = autoscaler_for(new, cloud, api)
        self._wanted, self._request = new.settings, new
        self._earlier: list[GroupSettings] = [old.settings] if old else []
        self._name = new.cloud_name
        self._started = datetime.now(UTC)
        self._cloud_was_asked = False
        self._cloud_errors: list[str] = []
        rolls = old and (
            (old.settings.version, old.settings.public_ip) != (new.settings.version, new.settings.public_ip)
            or edited_field(old, new)
        )
        self._seconds = new.seconds * (max(new.settings.max, 1) if rolls else 1)
        self._reconciler = context.reconciler(cloud, cloud.kubernetes.groups(new.plane_id), self._seconds)

    async def run(self) -> GroupState:
        try:
            if not self._new.blocked_by:
                return await self._update()
            if self._old and not self._old.problems:
                await self._undo_drain()
            return await self._failed_state(self._new.blocked_by)
        except (GpufleetError, asyncio.CancelledError) as error:
            # Once asked, such a cloud goes on deleting nodes, so they must stay cordoned.
            if not (self._cloud_was_asked and self._traits.removes_nodes):
                await self._undo_drain()
            if isinstance(error, GpufleetError) and self._new.is_listed and await self._invalidates_verdict():
                return await self._failed_state((update_failed(error),))
            raise

    async def _undo_drain(self) -> None:
        if self._old:
            with suppress(GpufleetError):
                await undrain(self._context, self._api, self._new.name, self._old.settings.min)

    async def _invalidates_verdict(self) -> bool:
        if self._old:
            # In an upgrade or a rebuild, other nodes have been replaced by now.
            is_upgrade = self._old.settings.version != self._wanted.version
            return self._cloud_was_asked or is_upgrade or bool(edited_field(self._old, self._new))
        with suppress(GpufleetError):
            return self._cloud_was_asked and any(
                node.group not in ("", SYSTEM, self._new.name) for node in await list_nodes(self._api)
            )
        return False

    async def _failed_state(self, problems: tuple[Finding, ...]) -> GroupState:
        """Keeps the earlier settings, so that nothing which reads them acts on an edit that did not happen."""
        state = self._old or GroupState(**dict(self._new), group_id="", nodes=())
        seen, nodes = self._reconciler.seen.get(self._name), state.nodes
        with suppress(GpufleetError):
            nodes = ready_addresses(await self._nodes())
        found = {"group_id": seen.id if seen else state.group_id, "nodes": nodes, "kubeconfig": self._new.kubeconfig}
        return state.model_copy(update=found | {"drifted": True, "problems": problems})

    async def _update(self) -> GroupState:
        old, new = self._old, self._new
        # This comes first, or the autoscaler could resize a new group, or one whose range it has lost. A new system
        # group is the exception, since the autoscaler is still waiting for those nodes to run on.
        if (old or new.name != SYSTEM) and (autoscaler := autoscaler_for(old or new, self._cloud, self._api)):
            await autoscaler.set_range(new.seconds)
        listing = await self._reconciler.list()
        group = listing.by_id.get(old.group_id if old else "") or listing.by_name.get(self._name)
        self._request = request_for(old, new, group)
        plan = (await self._drain(group)).plan if group else DrainPlan()
        self._cloud_was_asked = True
        if group:
            self._name = group.name
            self._earlier.append(group.settings)
            await self._change(group, plan)
        else:
            await self._wait_for_cloud(self._reconciler.ensure({self._name: self._request}, listing, new.tags))
        if self._autoscaler:
            await self._autoscaler.set_range(new.seconds)
        if group and not self._traits.removes_nodes:
            await self._shrink_and_roll()
        # Kubernetes shows a deleted VM as Ready for a while, and after this rebuild it has the wanted version too.
        replaced = {node.id for node in plan.rebuilt} if group and not self._has_attachments(group) else ()
        nodes = await self._wait_for_nodes(self._wanted.version, replaced)
        await self._report_shrink(plan)
        if self._autoscaler:
            await self._autoscaler.annotate(nodes)
        was_drained = plan.at_risk or (old and (old.problems or old.settings.version != self._wanted.version))
        await undrain(self._context, self._api, new.name, self._wanted.min, RESUME_SECONDS if was_drained else 0)
        repairs = old.repairs if old else ()
        return GroupState(**dict(new), group_id=self._group.id, nodes=ready_addresses(nodes), repairs=repairs)

    @property
    def _group(self) -> NodeGroup:
        return self._reconciler.seen[self._name]

    async def _nodes(self) -> list[KubeNode]:
        return await group_nodes(self._api, self._new.name)

    async def _drain(self, group: NodeGroup) -> Drain:
        wanted = self._wanted
        is_built_alike = group.settings.public_ip == wanted.public_ip and self._has_attachments(group)
        rebuilds = self._traits.removes_nodes and not is_built_alike
        edit = GroupEdit(
            group,
            self._traits,
            self._new.name,
            wanted.max,
            wanted.version,
            wanted.taints,
            rebuilds,
            labels=wanted.labels,
        )
        drain = Drain(self._context, self._api, self._new, edit)
        await drain.wait_for_jobs()
        await drain.evict_leaving()
        return drain

    def _has_attachments(self, group: NodeGroup) -> bool:
        return not differing_field(group, self._request.template.filesystems, self._request.template.service_account)

    async def _change(self, group: NodeGroup, plan: DrainPlan) -> None:
        async def update(now: NodeGroup, key: str) -> Poll | None:
            return await self._cloud.kubernetes.update_group(now, self._request, key)

        def is_done(now: NodeGroup) -> bool:
            return now.ready and now.has(self._wanted) and self._has_attachments(now)

        if self._autoscaler:
            await self._autoscaler.set_range(self._new.seconds)
        if self._traits.takes_any_node and plan.staying:
            # Whichever nodes the cloud then removes, the bad ones will not be among those that stay.
            await self._delete_nodes(plan.bad, "it is faulty or cordoned, and the group is shrinking")
        await self._wait_for_cloud(self._reconciler.change("updating", [group], update, is_done))

    async def _shrink_and_roll(self) -> None:
        """Deletes surplus and outdated VMs, on a cloud that leaves this to us. The group's count is already set."""
        # VMs may have arrived since the first drain.
        drain = await self._drain(self._group)
        await self._delete_nodes(drain.plan.leaving, "the group is shrinking", drain.plan.unjoined)
        # One node at a time: the group refills itself with its new version.
        for node in drain.plan.rebuilt:
            if node.ready:
                await self._wait_for_nodes(None)
            await drain.evict([node])
            await self._delete_nodes([node], f"the group is moving to {self._wanted.version}")

    async def _delete_nodes(self, drained: Sequence[KubeNode], reason: str, unjoined: Sequence[str] = ()) -> None:
        names = {node.id: node.name for node in drained}
        if ids := {*unjoined, *names}:
            reconciler = self._context.reconciler(self._cloud, self._cloud.nodes, self._new.seconds)
            vms = [vm for vm in (await reconciler.list()).by_id.values() if vm.id in ids]
            policy = RemovalPolicy(
                token="", ids=ids, busy=None, protected=self._new.protected, reason=reason, names=names
            )
            raise_failures(await guarded_delete(self._context.messages, reconciler, vms, policy))
            await run_concurrently(self._api.delete(f"{NODES}/{name}") for name in names.values())

    async def _report_shrink(self, plan: DrainPlan) -> None:
        """Warns of the nodes that the cloud chose to delete, and of bad nodes that it kept."""
        if not (plan.leaving and self._traits.removes_nodes):
            return
        remaining, title = {node.id for node in await self._nodes()}, self._cloud.traits.title
        if gone := [node for node in (*plan.leaving, *plan.staying) if node.id not in remaining]:
            names = ", ".join(node.name if node.name == node.id else f"{node.name} ({node.id})" for node in gone)
            self._context.messages.warn(f"deleted, as {title} shrank the group: {names}. {WHAT_IS_LOST}")
        if kept := [node.name for node in plan.bad if node.id in remaining]:
            self._context.messages.warn(
                f"{title} kept {name_list(kept)}, which is faulty or cordoned. "
                "Delete its VM, and the group will replace it."
            )

    async def _wait_for_cloud(self, operation: Coroutine[Any, Any, Failures]) -> None:
        """Runs a create or an update, and gives up early if the cloud has no capacity for it."""
        task, pause = asyncio.create_task(operation), 0.25
        try:
            while not (task.done() or await self._lacks_capacity()):
                await asyncio.wait([task], timeout=(pause := min(pause * 1.5, LONGEST_PAUSE)))
                if not task.done():
                    await self._read_cloud_errors()
        finally:
            task.cancel()
        if not task.done():
            raise await self._not_ready("the cloud cannot fill it")
        if failures := task.result():
            await self._read_cloud_errors()
            raise await self._not_ready("".join(map(str, failures.values())))

    async def _wait_for_nodes(self, version: str | None, replaced: Collection[str] = ()) -> list[KubeNode]:
        """Returns the Ready nodes once there are enough. A running VM is not yet a node that takes pods."""
        cause = ""
        async for _ in polls(self._seconds):
            try:
                nodes = await self._nodes()
                await run_concurrently(edit_node(self._api, node, self._relabelled) for node in nodes)
                ready = [node for node in nodes if node.ready]
                outdated = [node.name for node in ready if version not in (None, kubelet_version(node))]
                outdated += [node.name for node in ready if node.id in replaced]
                if self._wanted.min <= len(ready) <= self._wanted.max and not outdated:
                    return ready
                waiting = name_list([node.name for node in nodes if not node.ready] + outdated)
                cause = f"{len(ready)} nodes are Ready" + (f", and it waits for {waiting}" if waiting else "")
            except GpufleetError as error:
                cause = str(error)
            await self._read_cloud_errors()
            if await self._lacks_capacity():
                break
            self._context.messages.progress(cause)
        raise await self._not_ready(cause)

    def _relabelled(self, node: KubeNode) -> Edit | None:
        """Updates a live node's labels and taints, which clouds give only to new nodes. Those of others stay."""
        wanted, taints = self._wanted, node.raw["spec"].get("taints", [])
        dropped = {key: None for settings in self._earlier for key in settings.labels}
        changed = {key: value for key, value in (dropped | wanted.labels).items() if node.labels.get(key) != value}
        ours = {(taint.key, taint.effect) for settings in (*self._earlier, wanted) for taint in settings.taints}
        theirs = [taint for taint in taints if (taint["key"], taint["effect"]) not in ours]
        current = {(taint["key"], taint.get("value", ""), taint["effect"]) for taint in taints if taint not in theirs}
        if changed or current != {(taint.key, taint.value, taint.effect) for taint in wanted.taints}:
            return Edit({"taints": [*theirs, *(taint.model_dump() for taint in wanted.taints)]}, labels=changed)
        return None

    async def _read_cloud_errors(self) -> None:
        # They only explain a failure, and the deadline holds without them.
        with suppress(CloudError):
            if self._name in self._reconciler.seen:
                self._cloud_errors = await self._cloud.kubernetes.node_errors(self._group, self._started)

    async def _lacks_capacity(self) -> bool:
        if not any(map(NO_CAPACITY.search, self._cloud_errors)):
            return False
        # The error may be about nodes that are no longer wanted, or that only an autoscaler wants.
        return sum(node.ready for node in await self._nodes()) < self._wanted.min

    async def _not_ready(self, cause: str) -> GpufleetError:
        lines = [f"node group {self._new.name} is not ready: {cause}"]
        lines += [f"{self._cloud.traits.title} says: {error}" for error in self._cloud_errors[:5]]
        if self._name in {group.name for group in (await self._reconciler.list()).by_id.values()}:
            try:
                joined = f"{sum(node.ready for node in await self._nodes())} of {self._wanted.min} nodes"
                lines.append(f"{joined} have joined, and are billing. The cloud may still add more.")
            except GpufleetError:
                lines.append("Its nodes may be billing.")
            lines.append("Run `pulumi up` to keep trying, lower `nodes` to accept fewer, or run `pulumi destroy`.")
        return GpufleetError("\n".join(lines))


def ready_addresses(nodes: Iterable[KubeNode]) -> tuple[NodeAddress, ...]:
    def address(node: KubeNode) -> NodeAddress:
        addresses = {item["type"]: item["address"] for item in node.raw["status"].get("addresses", [])}
        return NodeAddress(
            name=node.name,
            id=node.id,
            group=node.group,
            private_ip=addresses.get("InternalIP"),
            public_ip=addresses.get("ExternalIP"),
            topology=node.topology,
        )

    return tuple(address(node) for node in nodes if node.ready)
