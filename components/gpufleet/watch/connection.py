"""Whether the watcher reaches a group. While it does not, no node's silence counts against the node."""

from collections.abc import Collection

from gpufleet.findings.jump_host import jump_host_down
from gpufleet.findings.model import Finding
from gpufleet.history.store import History
from gpufleet.watch.incidents import CUT_OFF
from gpufleet.watch.node import WatchedNode
from gpufleet.watch.roster import Roster

_MENTION_SECONDS = 5
_CUT_OFF_SECONDS = 300


class Connection:
    def __init__(self, group: str, history: History, now: float) -> None:
        self._group, self._history = group, history
        self.is_direct = False
        self.is_up = False
        self.down_since = now
        self.problem: str | None = None
        """Why the target cannot be opened or listed."""
        self._cause = ""
        self._is_mentioned = self._is_problem_mentioned = False

    @property
    def findings(self) -> list[Finding]:
        if self.is_up or not self._cause:
            return []
        return [jump_host_down(self._cause) or Finding.of(CUT_OFF, f"The nodes are not being watched: {self._cause}")]

    def cut_off(self, now: float) -> Finding | None:
        """Nobody is blamed, but after a while somebody should know."""
        if self.is_up or now - self.down_since < _CUT_OFF_SECONDS:
            return None
        return Finding.of(CUT_OFF)

    def follow(self, now: float, nodes: Collection[WatchedNode], roster: Roster | None) -> None:
        is_up, self._cause = roster is not None and not self.problem, self.problem or ""
        if is_up and roster and self.is_direct:
            running = [node for node in nodes if node.member.is_streamed and node.member.name not in roster.stopped]
            silent = [node for node in running if not node.is_heard(now)]
            is_up = 2 * len(silent) <= len(running)
            self._cause = next((node.silence.evidence[0] for node in silent if node.silence), "")
        if is_up:
            self.down_since = now
        is_lost = not is_up and bool(self._cause) and now - self.down_since >= _MENTION_SECONDS
        # Why it cannot reconnect matters more than how the connections ended.
        if is_lost and (not self._is_mentioned or (self.problem and not self._is_problem_mentioned)):
            self._history.add_event(self._group, None, None, "connection-lost", self._cause)
            self._is_problem_mentioned = bool(self.problem)
        elif is_up and self._is_mentioned:
            self._history.add_event(self._group, None, None, "connected", "The nodes answer again.")
        self.is_up, self._is_mentioned = is_up, not is_up and (is_lost or self._is_mentioned)
