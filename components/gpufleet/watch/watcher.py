"""Runs the watch of every group, and follows the stack as updates change it."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from gpufleet.concurrency import cancel_and_wait, run_concurrently
from gpufleet.errors import GpufleetError
from gpufleet.history.store import History
from gpufleet.targets.history_path import group_name
from gpufleet.watch.group import Group
from gpufleet.watch.observers import Observers
from gpufleet.watch.once import Once
from gpufleet.watch.retest import Retester
from gpufleet.watch.roster import Roster
from gpufleet.watch.session import Session
from gpufleet.watch.subject import Subject
from gpufleet.watch.view import GroupView, Observer

TICK_SECONDS = 0.4
_SHOW_SECONDS = 1
_HEARTBEAT_SECONDS = 15
_STACK_SECONDS = 60
_SOONEST_SECONDS = 2


@dataclass
class Watcher:
    subjects: Sequence[Subject]
    history: History
    observers: Sequence[Observer]
    warn: Callable[[str], None]
    read_stack: Callable[[], Awaitable[Sequence[Subject]]] | None = None
    retest_seconds: float | None = None
    names: set[str] = field(default_factory=set)
    """Of the groups, kept up to date for whoever shares the set."""

    def __post_init__(self) -> None:
        self._observers = Observers(self.observers, self.warn)
        self._sessions: dict[str, Session] = {}
        self._tasks: dict[str, list[asyncio.Task[None]]] = {}
        self._loops: list[asyncio.Task[None]] = []
        self._problems: dict[str, str | None] = {}
        self._once_seconds: float | None = None

    async def run(self, once_seconds: float | None = None) -> list[GroupView]:
        """Watches until it is cancelled. With `once_seconds` it ends after that long, once nothing is in doubt."""
        self._once_seconds = once_seconds
        async with self._observers.running():
            try:
                await self._take(self.subjects)
                self._loops = [asyncio.create_task(self._follow_stack())] if self.read_stack else []
                finishing = asyncio.create_task(self._finish_once())
                self._loops.append(finishing)
                await self._keep_ticking(finishing)
                return self._show()
            finally:
                for session in self._sessions.values():
                    session.group.finish(time.time())
                self.history.heartbeat(sorted(self.names), 0)
                await cancel_and_wait([*self._loops, *(task for own in self._tasks.values() for task in own)])

    async def _keep_ticking(self, finishing: asyncio.Task[None]) -> None:
        shown_at = beat_at = -math.inf
        while True:
            is_last = finishing.done()
            for task in (*self._loops, *(task for own in self._tasks.values() for task in own)):
                if task.done() and not task.cancelled():
                    task.result()
            for session in self._sessions.values():
                session.group.tick(time.time())
            if is_last:
                return
            if (now := time.monotonic()) - shown_at >= _SHOW_SECONDS:
                shown_at = now
                self._show()
            if now - beat_at >= _HEARTBEAT_SECONDS:
                beat_at = now
                self.history.heartbeat(sorted(self.names), 4 * _HEARTBEAT_SECONDS)
                self._mention("history", self.history.problem)
            await asyncio.sleep(TICK_SECONDS)

    async def _finish_once(self) -> None:
        if (seconds := self._once_seconds) is None:
            await asyncio.Event().wait()
            return
        await run_concurrently(
            Once(session, self.history, seconds).run(self._retester(session)) for session in self._sessions.values()
        )

    def _retester(self, session: Session) -> Retester | None:
        if not self.retest_seconds:
            return None
        return Retester(session, self.history, self.retest_seconds, all_at_once=self._once_seconds is not None)

    def _show(self) -> list[GroupView]:
        views = [session.group.view() for session in self._sessions.values()]
        self._observers.show(views)
        return views

    async def _follow_stack(self) -> None:
        assert self.read_stack
        tried_at, pause = time.time(), 0.0
        while True:
            await asyncio.sleep(TICK_SECONDS)
            groups = [session.group for session in self._sessions.values()]
            is_asked = any(group.is_updating or group.needs_listing_from > group.subject.read_at for group in groups)
            if time.time() - tried_at < (pause if is_asked else _STACK_SECONDS):
                continue
            tried_at = time.time()
            try:
                subjects = await self.read_stack()
            except GpufleetError as error:
                self._mention("stack", f"the stack cannot be read, so the watch goes by its last reading: {error}")
                subjects = [replace(group.subject, read_at=tried_at) for group in groups]
            else:
                self._mention("stack", None)
            pause = min(max(_SOONEST_SECONDS, 5 * (time.time() - tried_at)), _STACK_SECONDS)
            await self._take(subjects)

    async def _take(self, subjects: Sequence[Subject]) -> None:
        by_name = {group_name(subject.selection): subject for subject in subjects}
        for name, subject in by_name.items():
            if session := self._sessions.get(name):
                session.group.subject = subject
                continue
            group = Group(subject, self.history, self._observers.tell, time.time())
            session = self._sessions[name] = Session(group, self.history, self.warn)
            self._tasks[name] = [asyncio.create_task(session.run())]
            if self._once_seconds is None and (retester := self._retester(session)):
                self._tasks[name].append(asyncio.create_task(retester.run()))
            self.names.add(name)
        for name in self._sessions.keys() - by_name.keys():
            group = self._sessions.pop(name).group
            with suppress(GpufleetError):
                await cancel_and_wait(self._tasks[name])
            del self._tasks[name]
            group.take_roster(Roster((), time.time()), time.time())
            group.connection.problem = None
            group.tick(time.time())

    def _mention(self, topic: str, problem: str | None) -> None:
        if problem and not self._problems.get(topic):
            self.warn(problem)
        self._problems[topic] = problem
