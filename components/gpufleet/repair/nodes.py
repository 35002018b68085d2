"""The nodes that a repair works on. They are read, tested and drained through a Target, and changed through orders."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from gpufleet.clouds.context import WarningsOnly
from gpufleet.errors import GpufleetError, Unreachable
from gpufleet.findings.model import Finding
from gpufleet.health.checks.results import checks_above
from gpufleet.history.model import Incident
from gpufleet.history.store import History
from gpufleet.history.validations import record_validation
from gpufleet.remote.owner import own_mark
from gpufleet.repair.engine import Engine
from gpufleet.repair.model import Reading
from gpufleet.repair.stack_reading import locate, with_power
from gpufleet.spec.hardware import Hardware
from gpufleet.spec.slurm import FOR_REPAIR
from gpufleet.spec.validation import ValidatorSettings
from gpufleet.state.base import digest
from gpufleet.state.clusters import Stack
from gpufleet.state.orders import NodeOrder, Orders
from gpufleet.targets.base import Target, ValidationOptions
from gpufleet.targets.bug_reports import fetch_bug_reports
from gpufleet.targets.history_path import group_name
from gpufleet.targets.opening import Selection
from gpufleet.targets.validation import validate_selection

_NOT_ASKED = ("unreachable", "jump-host-down", "not-checked", "out-of-time", "answer-cut-off")


@dataclass
class GroupNodes:
    """One repair's view of a group. It follows the stack, whose nodes change."""

    selection: Selection
    history: History
    say: Callable[[str], None]
    engine: Engine | None = None
    """None for a target that is no stack."""
    approved: bool = False
    bug_reports: Path | None = None
    _reported: str = ""
    _just_read: tuple[Stack, str] | None = None

    async def read(self, incident: Incident) -> Reading:
        assert incident.node
        own_mark.set(digest(ascii(self.history.path), incident.id, incident.opened_at))
        reading = Reading(node=incident.node, node_id=incident.node_id, group_size=0)
        if self.engine:
            (stack, revision), self._just_read = self._just_read or await self.engine.read(), None
            self.selection, reading = locate(stack, self.selection, incident, revision)
            reading = await with_power(self.selection, reading)
        if reading.left_alone or reading.cloud_repair or reading.cannot_tell or reading.power != "running":
            return reading
        try:
            reading = await self._with_current_worker(reading)
            async with self._only(reading.node).open() as target:
                return await self._examined(target, reading)
        except GpufleetError as error:
            return replace(reading, cannot_tell=f"It could not be checked, so it is not blamed: {error}")

    async def _with_current_worker(self, reading: Reading) -> Reading:
        """A SlurmCluster's worker may have left its VM, or moved to another, since the stack's state was written."""
        if not (reading.cluster and reading.node_id and self.selection.inputs and self.selection.inputs.slurm):
            return reading
        async with self._only(reading.node_id).open() as target:
            return replace(reading, node=next(iter((await target.inventory({})).nodes), reading.node))

    async def _examined(self, target: Target, reading: Reading) -> Reading:
        node = reading.node
        await target.remove_leftovers(own_mark.get())
        condition = await target.condition(node)
        reading = replace(
            reading,
            busy=condition.busy,
            idle_peers=tuple(condition.idle_peers),
            boot_id=condition.boot_id,
            has_scheduler=condition.has_scheduler,
            cloud_repair=await target.cloud_repair(node),
        )
        if condition.down:
            return replace(reading, findings=(condition.down,))
        state = (await target.inventory({})).nodes.get(node)
        outcome = await target.check_hosts(self._options())
        found = outcome.validation.findings if outcome else ()
        faults = tuple(it for it in found if it.node == node and it.severity == "fail")
        if not faults and (obstacle := next((it for it in found if it.code in _NOT_ASKED), None)):
            raise Unreachable(obstacle.message)
        if not faults and condition.lacks_worker:
            return replace(reading, cannot_tell="Waiting for a Slurm worker to start on it, to test it")
        return replace(reading, findings=faults, recorded=state.failures if state else ())

    async def test(self, reading: Reading) -> tuple[Finding, ...]:
        options = self._options()
        # A failure stands until the check that found it passes.
        if {found.check for found in reading.recorded} & checks_above(options.settings):
            options = replace(options, settings=options.settings.model_copy(update={"level": "full"}))
        options = replace(options, not_queued_for=[reading.node, *reading.idle_peers])
        async with self.engine.turn() if self.engine else nullcontext():
            selection = self._only(reading.node, *reading.idle_peers)
            outcome = await validate_selection(WarningsOnly(self.say), selection, options, record=True)
        record_validation(self.history, group_name(selection), outcome, counts=True, is_whole=False)
        status = next((it.status for it in outcome.report.nodes if it.name == reading.node), None)
        found = [it for it in outcome.validation.findings if it.node in (reading.node, None)]
        faults, bad = tuple(it for it in found if it.severity == "fail"), outcome.validation.bad_nodes
        # Of a node that was not tested, the verdict only repeats what was on its record.
        if faults and status in ("bad", "suspect"):
            return faults
        if (status == "good" and reading.node not in bad) or not self._has_gpus():
            # A bad partner explains a failure that names no node.
            return () if bad else faults
        why = next((it.message for it in found if it.severity == "inconclusive"), "it was not tested.")
        raise GpufleetError(f"its test reached no verdict: {why}")

    async def drain(self, reading: Reading, reason: str) -> None:
        async with self._only(reading.node).open() as target:
            await target.drain(reading.node, f"{FOR_REPAIR}: {reason}")

    async def resume(self, reading: Reading) -> None:
        async with self._only(reading.node).open() as target:
            await target.resume(reading.node)

    async def update(self, reading: Reading, order: NodeOrder | None, begin: Callable[[], None]) -> str:
        assert self.engine
        assert reading.cluster
        if order and order.action != "swap" and reading.power == "running":
            await self._save_bug_report(reading)
        orders = Orders(orders=(order,) if order else (), unattended=True, approved=self.approved)
        errors = await self.engine.update(reading.cluster, orders, reading.revision, begin)
        after = await self.engine.read()
        if order and not after[0].find_cluster(reading.cluster).has_done(order):
            raise GpufleetError(errors or f"`pulumi up` did not {order.action} {order.node}.")
        self._just_read = after
        return errors

    async def _save_bug_report(self, reading: Reading) -> None:
        """Once for each boot. A reboot empties the kernel log too."""
        if self.bug_reports and self._reported != reading.epoch:
            self._reported = reading.epoch
            for line in await save_bug_reports(self.selection, [reading.node], self.bug_reports):
                self.say(line)

    def _only(self, *nodes: str) -> Selection:
        return replace(self.selection, only=nodes)

    def _has_gpus(self) -> bool:
        return self.selection.inputs is None or self.selection.inputs.has_gpus()

    def _options(self) -> ValidationOptions:
        if not (group := self.selection.group):
            return ValidationOptions(Hardware(), ValidatorSettings(), lambda _: None)
        inputs = group.inputs
        return ValidationOptions(inputs.hardware, inputs.settings.validator_settings(), lambda _: None, inputs.nccl_env)


async def save_bug_reports(selection: Selection, nodes: Collection[str], folder: Path) -> list[str]:
    """Returns a line for each node. One that cannot be reached must not hold up its own replacement."""
    try:
        async with replace(selection, only=nodes).open() as target:
            return [report.summary for report in await fetch_bug_reports(target, nodes, folder)]
    except GpufleetError as error:
        return [f"No bug report: {error}"]
