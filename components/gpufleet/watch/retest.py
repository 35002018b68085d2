"""Tests idle nodes under load now and then, and stops as soon as a job wants them."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from gpufleet.clouds.context import WarningsOnly
from gpufleet.concurrency import cancel_and_wait
from gpufleet.errors import GpufleetError
from gpufleet.findings.model import Finding
from gpufleet.health.outcome import Outcome
from gpufleet.health.verdict import Inventory, NodeState, decide
from gpufleet.history.incidents import summary
from gpufleet.history.store import History
from gpufleet.history.validations import record_validation
from gpufleet.targets.base import ValidationOptions
from gpufleet.targets.feeds.base import Feed
from gpufleet.targets.opening import Selection
from gpufleet.targets.validation import validate_selection
from gpufleet.watch.last_tests import NEVER, has_joined_since_update, last_tests
from gpufleet.watch.node import WatchedNode
from gpufleet.watch.session import Session
from gpufleet.wording import some_of

NEW_NODES_ONLY = math.inf
_MOST_AT_ONCE = 16
_LOOK_SECONDS = 5
_POLL_SECONDS = 1
_QUEUE_SECONDS = 10
_BETWEEN_JOBS_SECONDS = 300
_RETRY_SECONDS = 900
_NOT_IDLE = ("gpus-busy", "queue-timeout", "tests-disturbed", "node-unavailable")


class Retester:
    def __init__(self, session: Session, history: History, every_seconds: float, *, all_at_once: bool) -> None:
        """A watch that goes on tests a few nodes at a time, since a job on any of them stops the whole test.

        With NEW_NODES_ONLY for `every_seconds`, it tests only the nodes that a stack's node group has made by itself.
        """
        self._session, self._group, self._history, self._every = session, session.group, history, every_seconds
        self._most = None if all_at_once else _MOST_AT_ONCE
        # Or nodes that are due again by the end of their test would keep `--once` from ending.
        self._retry_seconds = math.inf if all_at_once else min(every_seconds, _RETRY_SECONDS)
        self._tried_at: dict[str, float] = {}
        self._busy_at: dict[str, float] = {}
        self._missed: dict[str, str] = {}
        """For each node that was due and has no job, why it was not tested."""

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            await self.test_due()

    async def test_due(self) -> bool:
        """Tests some of the nodes that are due. Returns whether there were any."""
        feed, group, now = self._session.feed, self._group, time.time()
        self._busy_at |= {name: now for name, node in group.nodes.items() if node.is_busy}
        fit = [name for name, node in group.nodes.items() if self._is_fit(now, node)]
        tested_at = last_tests(group, self._history)
        if not (due := {name for name in fit if self._is_due(now, group.nodes[name], tested_at[name])}):
            return False
        if (obstacle := self._obstacle(feed)) or not feed:
            self._missed |= dict.fromkeys(due, obstacle)
            return False
        names: Sequence[str] = ()
        try:
            idle = sorted(await feed.idle(fit), key=lambda name: (name not in due, tested_at[name]))
            if names := self._with_partners(idle, due):
                self._tried_at |= dict.fromkeys(names, now)
                await self._test(feed, names)
        except GpufleetError as error:
            self._tried_at |= dict.fromkeys(names or due, now)
            self._missed |= dict.fromkeys(names or due, str(error))
            self._history.add_event(group.name, None, None, "warning", f"A retest did not run: {error}")
        return bool(names)

    def missed(self) -> list[Finding]:
        by_cause = defaultdict(list)
        for name, cause in sorted(self._missed.items()):
            by_cause[cause].append(name)
        return [Finding.of("not-retested", f"{some_of(names)}: {cause}") for cause, names in by_cause.items()]

    def _obstacle(self, feed: Feed | None) -> str:
        """Says why no test may run now, if there is a reason."""
        group = self._group
        if not feed or self._session.feed is not feed:
            return "the connection was lost"
        if group.is_updating:
            return "an update is under way"
        return "a repair is under way" if any(map(group.incidents.is_repairing, group.nodes)) else ""

    def _is_fit(self, now: float, node: WatchedNode) -> bool:
        """A node whose host checks fail would only fail them again. One that only Slurm reaches has none."""
        member, pause = node.member, min(self._every, _BETWEEN_JOBS_SECONDS)
        is_healthy = node.is_healthy() or (node.findings is None and not self._group.connection.is_direct)
        is_free = now - self._busy_at.get(member.name, -math.inf) >= pause and not node.is_busy
        is_whole = member.has_gpus and not (member.shares_gpus or member.findings or node.faults.pending())
        return is_healthy and is_free and is_whole and not (node.facts and node.facts.uses_mig)

    def _is_due(self, now: float, node: WatchedNode, tested_at: float) -> bool:
        awaits_test = any(fault.needs_test and fault.seen_at > tested_at + 60 for fault in node.faults.open())
        may_retry = now - self._tried_at.get(node.member.name, -math.inf) >= self._retry_seconds
        if self._every == NEW_NODES_ONLY:
            # An older reading of the stack would not show an update that has made the node, and is about to test it.
            is_current = self._group.subject.read_at >= node.connected_at
            return may_retry and is_current and tested_at == NEVER and has_joined_since_update(self._group, node)
        return may_retry and (awaits_test or now - tested_at >= self._every)

    def _with_partners(self, idle: Sequence[str], due: set[str]) -> Sequence[str]:
        """It takes three nodes of a kind to tell which is at fault."""
        nodes = self._group.nodes
        if not idle or idle[0] not in due:
            return ()
        alike = [name for name in idle if nodes[name].member.kind == nodes[idle[0]].member.kind]
        alike = [name for name in alike if name in due or not nodes[name].faults.by_code]
        return alike[: max(3, len(due.intersection(alike)))][: self._most]

    async def _test(self, feed: Feed, names: Sequence[str]) -> None:
        group, subject = self._group, self._group.subject
        options = ValidationOptions(
            subject.hardware, subject.settings, lambda _: None, subject.nccl_env, not_queued_for=names, gives_way=True
        )
        warnings = WarningsOnly(lambda text: self._history.add_event(group.name, None, None, "warning", text))
        # Recording waits until it is certain that no job has disturbed the test.
        test = asyncio.create_task(validate_selection(warnings, _only(subject.selection, names), options, record=False))
        try:
            while not (must_stop := await self._must_stop(feed, names)) and not test.done():
                await asyncio.wait([test], timeout=_POLL_SECONDS)
        finally:
            await cancel_and_wait([test])
        if must_stop:
            self._busy_at |= dict.fromkeys(names, time.time())
            self._history.add_event(group.name, None, None, "gave-way", f"The test of {some_of(names)} was stopped.")
        else:
            self._take(test.result(), names)

    async def _must_stop(self, feed: Feed, names: Sequence[str]) -> bool:
        """Returns whether a job, an update or a repair needs the nodes. True if the target cannot be asked."""
        if not (cause := self._obstacle(feed)):
            try:
                return await feed.is_wanted(names)
            except GpufleetError as error:
                cause = str(error)
        self._missed |= dict.fromkeys(names, cause)
        return True

    def _take(self, outcome: Outcome, names: Sequence[str]) -> None:
        group, now = self._group, time.time()
        record_validation(self._history, group.name, outcome, counts=True, is_whole=False)
        self._missed = {name: cause for name, cause in self._missed.items() if name not in names}
        for found in outcome.validation.findings:
            if found.severity == "inconclusive" and found.code not in _NOT_IDLE:
                self._missed |= dict.fromkeys([found.node] if found.node else names, summary([found]))
        tested = Inventory({name: NodeState(name) for name in names if name in group.nodes})
        for name, failures in decide(outcome, tested, {}).failures.items():
            group.nodes[name].faults.fail_test(now, failures)


def _only(selection: Selection, names: Sequence[str]) -> Selection:
    """The watch has opened the firewall already."""
    if not (inputs := selection.inputs):
        return selection
    if inputs.access:
        inputs = inputs.model_copy(update={"access": inputs.access.model_copy(update={"allow_from": ()})})
    if inputs.slurm:
        slurm = inputs.slurm.model_copy(update={"queue_seconds": _QUEUE_SECONDS, "drain": False})
        inputs = inputs.model_copy(update={"slurm": slurm})
    return replace(selection, inputs=inputs, only=names)
