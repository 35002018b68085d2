"""`--once`: watches a group just long enough to give a verdict."""

import asyncio
import time
from collections.abc import Callable, Sequence

from gpufleet.findings.model import Finding, Validation, verdict_of, worst_first
from gpufleet.history.store import History
from gpufleet.watch.last_tests import never_tested
from gpufleet.watch.node import WatchedNode
from gpufleet.watch.retest import Retester
from gpufleet.watch.session import Session
from gpufleet.watch.view import GroupView

# A new firewall rule or a pod may take that long.
_REACH_SECONDS = 120
_DOUBT_SECONDS = 75
_FAILED_SECONDS = 20
_POLL_SECONDS = 0.2
_RESULTS_SECONDS = 3


class Once:
    def __init__(self, session: Session, history: History, seconds: float) -> None:
        self._session, self._group, self._history, self._seconds = session, session.group, history, seconds

    async def run(self, retester: Retester | None) -> None:
        """Reads every node twice, `seconds` apart, and waits for the faults that need a second look."""
        group, began = self._group, time.time()
        await self._until(_REACH_SECONDS, lambda: self._is_reached(began))
        if not group.roster:
            return
        await asyncio.sleep(self._seconds)
        await self._read_again()
        if retester:
            # An update counts as under way for some seconds after its end, and no test starts beside one.
            await self._until(_DOUBT_SECONDS, lambda: not group.is_updating)
        while retester and await retester.test_due():
            await asyncio.sleep(_RESULTS_SECONDS)
            await self._read_again()
        group.untested = [*(retester.missed() if retester else ()), *never_tested(group, self._history)]
        await self._until(_DOUBT_SECONDS, lambda: not any(map(self._is_in_doubt, group.nodes.values())))
        if feed := self._session.feed:
            await self._session.record(feed, at_once=True)

    async def _read_again(self) -> None:
        nodes, since = self._group.nodes, time.time()
        for node in nodes.values():
            if node.readings:
                node.readings.ask_all(since)
        limit = self._group.subject.settings.timeout_seconds + _FAILED_SECONDS
        await self._until(limit, lambda: all(_is_read_since(node, since) for node in self._group.nodes.values()))

    def _is_reached(self, began: float) -> bool:
        group, feed = self._group, self._session.feed
        has_waited = time.time() - began > _FAILED_SECONDS
        if not (group.roster and feed):
            return has_waited and bool(group.connection.problem)
        streamed = [node for node in group.nodes.values() if node.member.is_streamed]
        # A new firewall rule does not work at once.
        may_open = feed.is_direct and feed.leftovers() and not group.connection.is_up
        return not may_open and all(node.findings is not None or node.silence for node in streamed)

    def _is_in_doubt(self, node: WatchedNode) -> bool:
        is_cleared = node.is_read and any(fault.has_passed for fault in node.faults.open())
        return is_cleared or bool(node.faults.pending() or node.booted_at)

    async def _until(self, seconds: float, is_done: Callable[[], bool]) -> None:
        for _ in range(round(seconds / _POLL_SECONDS)):
            if is_done():
                return
            await asyncio.sleep(_POLL_SECONDS)


def _is_read_since(node: WatchedNode, since: float) -> bool:
    readings = node.readings
    if not readings or readings.heard_at is None:
        return True
    return readings.read_at >= since and not (readings.has_news or node.is_stale) and node.findings is not None


def result_of(views: Sequence[GroupView], *, may_be_empty: bool = False) -> Validation:
    """`pass` says that nothing is wrong as far as the host checks can tell. What was not read is not healthy."""
    findings = [found for view in views for found in view.findings]
    for view in views:
        if not view.connected and verdict_of(view.findings) == "pass":
            findings.append(Finding.of("watch-cut-off", f"The nodes of {view.name} did not answer."))
        elif not (view.nodes or view.findings or may_be_empty):
            findings.append(Finding.of("no-nodes", variant="kubernetes"))
        for node in view.nodes:
            is_unsure = node.state in ("unknown", "repairing")
            # What failed once and was not confirmed is no verdict on the node.
            findings += [
                found.model_copy(update={"severity": "inconclusive"})
                if is_unsure and found.severity == "fail"
                else found
                for found in node.findings
            ]
            if is_unsure and view.connected and verdict_of(node.findings) == "pass":
                findings.append(Finding.of("not-watched", f"It is {node.state}.", node=node.name))
    bad = tuple(node.name for view in views for node in view.nodes if node.state == "bad")
    return Validation(verdict=verdict_of(findings), bad_nodes=bad, findings=worst_first(dict.fromkeys(findings)))
