"""One group under watch. It does no input or output but the history's, and is told the time."""

import math
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime

from gpufleet.findings.model import Finding, worst_first
from gpufleet.history.store import History
from gpufleet.targets.history_path import group_name
from gpufleet.watch.baselines import Baselines
from gpufleet.watch.connection import Connection
from gpufleet.watch.faults import Evidence, is_fault
from gpufleet.watch.incidents import Incidents, Tell, open_faults
from gpufleet.watch.memories import Memories
from gpufleet.watch.node import WatchedNode
from gpufleet.watch.roster import Roster
from gpufleet.watch.subject import Subject
from gpufleet.watch.view import GroupView, NodeStatus, NodeView
from gpufleet.watch.warnings import Warnings

_REBOOT_SHOWN_SECONDS = 3600
_SHUTDOWN_SECONDS = 120
_SAVE_SECONDS = 2


class Group:
    def __init__(self, subject: Subject, history: History, tell: Tell, now: float) -> None:
        self.subject, self.name = subject, group_name(subject.selection)
        self._history = history
        self.nodes: dict[str, WatchedNode] = {}
        self.roster: Roster | None = None
        self.incidents = Incidents(self.name, history, tell, is_partial=bool(subject.selection.only))
        self.connection = Connection(self.name, history, now)
        self.needs_listing_from = -math.inf
        """A decision waits for a reading of the stack and the roster that begins after this time."""
        self.untested: list[Finding] = []
        """What `--once` has to say of the tests under load."""
        self._memories, self._warnings = Memories(self.name, history), Warnings(self.name, history)
        self._baselines = Baselines()
        self._showing: dict[str, list[Finding]] = {}
        self._saved_at = now

    @property
    def is_updating(self) -> bool:
        return self.subject.activity.is_updating(self.subject.read_at)

    def take_roster(self, roster: Roster, now: float) -> None:
        old, self.nodes, is_first = self.nodes, {}, self.roster is None
        for member in roster.members:
            node = old.get(member.name)
            # A deleted VM loses its id in a refresh.
            if node and member.id in (None, node.member.id):
                node.member = replace(member, id=node.member.id)
            else:
                self._baselines.remove(member.name)
                node = WatchedNode(member, self._memories.recall(member, self.incidents.open), now, is_new=not is_first)
            node.passed_at = self.subject.passed_at.get(node.member.id, -math.inf)
            if member.failures is not None:
                node.take_record(now, member.failures, roster.listed_at)
            self.nodes[member.name] = node
        for name in old.keys() - self.nodes.keys():
            self._baselines.remove(name)
        if not (is_first or self.is_updating):
            self._note_turnover(old)
        self.roster = roster

    def _note_turnover(self, old: Mapping[str, WatchedNode]) -> None:
        """A node group replaces a deleted VM by itself, often between two listings, so no incident opens."""
        for name in sorted(old.keys() - self.nodes.keys()):
            self._history.add_event(self.name, name, old[name].member.id, "left", "It is no longer in the group.")
        for name in sorted(self.nodes.keys() - old.keys()):
            self._history.add_event(self.name, name, self.nodes[name].member.id, "joined", "It is new in the group.")

    def tick(self, now: float) -> None:
        self.incidents.follow(now, self.nodes)
        self._baselines.judge(now, self.subject.hardware, self.nodes.values())
        self.connection.follow(now, self.nodes.values(), self.roster)
        self._showing = {name: self._findings(now, node) for name, node in self.nodes.items()}
        opening = []
        for name, node in self.nodes.items():
            if self.incidents.is_repairing(name):
                node.booted_at = None
                node.faults.by_code = {fault.code: fault for fault in node.faults.open()}
            elif self._showing[name] or node.faults.by_code or node.booted_at:
                opening += [(node, fault) for fault in node.faults.observe(now, self._evidence(now, node))]
                self._ask_about(now, node)
        open_faults(opening, self.nodes.values())
        for node, fault in opening:
            if node.readings and fault.is_failure:
                node.readings.ask_all(fault.since)
        self.incidents.write(now, self.nodes, self.connection.cut_off(now), is_listed=self.roster is not None)
        self._warnings.write(now)
        if opening or now - self._saved_at >= _SAVE_SECONDS:
            self._saved_at = now
            self._memories.save(self.nodes)

    def finish(self, now: float) -> None:
        self._warnings.write(now, everything=True)
        self._memories.save(self.nodes, everything=True)

    def view(self) -> GroupView:
        shared = self.incidents.open.get(None)
        findings = [found for found in shared.findings if not found.node] if shared else []
        findings += [*self.connection.findings, *self._baselines.doubts, *self.untested]
        nodes = tuple(map(self._view, self.nodes.values()))
        return GroupView(self.name, nodes, worst_first(dict.fromkeys(findings)), self.connection.is_up)

    def _findings(self, now: float, node: WatchedNode) -> list[Finding]:
        assert self.roster
        name, found = node.member.name, [*(node.findings or ())]
        # A cloud calls a VM unready while it merely changes a label.
        if name in self.roster.stopped and not node.is_heard(now) and (node.member.is_streamed or node.member.findings):
            found.append(self.roster.stopped[name])
        else:
            found += node.member.findings
            if node.silence and node.member.is_streamed and self.connection.is_up:
                found.append(node.silence)
        if name in self.roster.maintenance:
            found.append(self.roster.maintenance[name])
        if (at := node.memory.rebooted_at) and now - at < _REBOOT_SHOWN_SECONDS:
            when = f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC"
            found.append(Finding.of("node-rebooted", f"It booted at {when}, and gpufleet had not asked.", node=name))
        return found

    def _evidence(self, now: float, node: WatchedNode) -> Evidence:
        member, listed_at = node.member, self._listed_at()
        is_listed = self.connection.is_up and listed_at >= node.trusted_from
        # Where a script can run, only an answer shows that the node is there.
        is_present = is_listed and (node.is_heard(now) or not (self.connection.is_direct and member.is_streamed))
        node.has_settled |= not member.has_gpus and is_present and not member.findings
        return Evidence(
            self._showing[member.name],
            node.is_read,
            is_present,
            node.readings.read_at if node.readings else -math.inf,
            listed_at,
            node.was_healthy,
            node.is_settling(now, is_updating=self.is_updating),
            self.is_updating,
        )

    def _ask_about(self, now: float, node: WatchedNode) -> None:
        """Asks for the readings that a doubtful fault or a new boot waits for, and notes the warnings."""
        for fault in node.faults.pending():
            if fault.wait is not None and now >= (due := fault.since + fault.wait):
                self.needs_listing_from = max(self.needs_listing_from, due)
                if node.readings and fault.is_failure and not (fault.is_from_record or self.is_updating):
                    node.readings.ask_all(due)
        if node.booted_at and node.readings:
            if self._listed_at() < node.connected_at:
                self.needs_listing_from = max(self.needs_listing_from, node.connected_at)
                return
            if not self.is_updating and self.subject.activity.written_at < node.booted_at - _SHUTDOWN_SECONDS:
                node.memory.rebooted_at = node.booted_at
                node.memory.warned_at.pop("node-rebooted", None)
            node.booted_at = None
        elif not node.is_settling(now, is_updating=self.is_updating) and not node.faults.pending():
            self._warnings.note(now, node, self._showing[node.member.name])

    def _listed_at(self) -> float:
        return min(self.roster.listed_at, self.subject.read_at) if self.roster else -math.inf

    def _view(self, node: WatchedNode) -> NodeView:
        member, standing = node.member, node.faults.open()
        showing = self._showing.get(member.name, [])
        live = {found.code for found in showing}
        findings = [*showing, *(found for fault in standing if fault.code not in live for found in fault.findings)]
        notice = self.roster and self.roster.maintenance.get(member.name)
        return NodeView(
            self.name,
            member.name,
            member.id,
            self._state(node, showing),
            node.is_busy,
            worst_first(findings),
            datetime.fromtimestamp(node.seen_at, UTC) if node.seen_at else None,
            notice.message if notice else None,
            member.leaf,
            node.memory.boot_id,
        )

    def _state(self, node: WatchedNode, showing: list[Finding]) -> NodeStatus:
        standing = node.faults.open()
        if self.incidents.is_repairing(node.member.name):
            return "repairing"
        if any(found.code == "node-missing" for found in showing):
            return "missing"
        if any(fault.is_failure and not fault.is_shared for fault in standing):
            return "bad"
        is_known = node.is_read or (self.connection.is_up and not (node.member.has_gpus or self.connection.is_direct))
        is_absent = any(is_fault(found) and found.severity != "fail" for found in showing)
        if is_absent or not is_known or node.faults.pending():
            return "unknown"
        return "warning" if showing or standing else "good"
