"""Takes one incident through the policy's steps, and journals each, so that a kill at any point loses nothing."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from pydantic import ValidationError

from gpufleet.errors import GpufleetError, Unreachable
from gpufleet.history.model import Incident
from gpufleet.history.store import History
from gpufleet.repair.model import (
    Case,
    Journal,
    Nodes,
    NotNowError,
    OutdatedError,
    Reading,
    Settings,
    Step,
    StillRunningError,
)
from gpufleet.repair.policy import evidence, is_fault_reboot, next_step
from gpufleet.state.orders import NodeOrder

FIRST_PAUSE_SECONDS = 2.0
LONGEST_PAUSE_SECONDS = 60.0
RETRY_SECONDS = 5.0
"""After an update or test that got nowhere, times the square of the tries."""
_EVENTS = {"reboot": "rebooted", "replace": "replaced", "swap": "swapped"}


@dataclass
class NodeRepair:
    history: History
    nodes: Nodes
    incident: Incident
    settings: Settings
    say: Callable[[str], None]
    sleep: Callable[[float], Awaitable[None]] = asyncio.sleep
    journal: Journal = field(default_factory=Journal)
    _said: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        # A repair that was handed over begins anew. So does one whose journal another version wrote.
        with suppress(ValidationError):
            stored = Journal.model_validate(self.history.progress(self.incident.id) or {})
            self.journal = Journal(noted=stored.noted) if self.incident.state == "needs-person" else stored

    async def run(self) -> Step:
        """Returns the last step: `close`, `hand-over`, or for a person a `wait` that does not end by itself."""
        pause, reading = FIRST_PAUSE_SECONDS, None
        self._write()
        while incident := self.history.update(self.incident.id, state="repairing"):
            self.incident = incident
            try:
                reading = reading or await self.nodes.read(incident)
                self._note(reading)
                step = await self._take(next_step(self.case(reading)), reading)
            except OutdatedError:
                reading = None
                continue
            except GpufleetError as error:
                step = Step("wait", str(error), ends_by_itself=isinstance(error, StillRunningError))
            if step.kind in ("close", "hand-over"):
                return step
            if step.kind == "wait":
                if self.settings.attended and not step.ends_by_itself:
                    return step
                self._report(step.text, is_waiting=True)
                await self.sleep(max(pause, RETRY_SECONDS * self.journal.tries**2))
            pause = min(1.5 * pause, LONGEST_PAUSE_SECONDS) if step.kind == "wait" else FIRST_PAUSE_SECONDS
            reading = reading if step.kind == "drain" else None
        return Step("close", "Its incident was closed meanwhile.")

    async def examine(self) -> Case:
        """Finds out what is wrong, with a test if need be, and changes nothing."""
        reading = await self.nodes.read(self.incident)
        self.incident = replace(self.incident, findings=self.incident.findings or reading.recorded)
        if next_step(self.case(reading)).kind == "test":
            self.say("Testing it under load")
            found = await self.nodes.test(reading)
            self.journal = self.journal.model_copy(update={"test_findings": found, "tested": reading.epoch})
        return self.case(reading)

    def case(self, reading: Reading) -> Case:
        others = [it for it in self.history.open_incidents(self.incident.group) if it.node != self.incident.node]
        events = self.history.events(node=reading.node_id) if reading.node_id else []
        cured = [it.at for it in events if it.kind == _EVENTS["reboot"] and it.incident_id]
        now = self.history.now()
        return Case(self.incident, self.journal, reading, self.settings, now, others, max(cured, default=None))

    async def _take(self, step: Step, reading: Reading) -> Step:
        """Returns the step, or a wait if it got nowhere."""
        if step.kind == "drain":
            await self.nodes.drain(reading, step.text)
            self._write(drained=True)
            self._event(reading, "drained", step.text)
            self.say("Drained it")
        elif step.kind in ("test", "update"):
            return await self._try(step, reading)
        elif step.kind == "close":
            if reading.has_scheduler:
                await self.nodes.resume(reading)
                self._event(reading, "resumed")
            self.history.close(self.incident.id, step.text)
        elif step.kind == "hand-over":
            return self._hand_over(step, reading)
        return step

    async def _try(self, step: Step, reading: Reading) -> Step:
        self._report(step.text)
        order, before, errors = step.order, self.journal.order, ""
        try:
            if step.kind == "test":
                self._write(test_findings=await self.nodes.test(reading), tested=reading.epoch)
            else:
                errors = await self.nodes.update(reading, order, lambda: self._begin(order))
        except (NotNowError, Unreachable):
            self._write(order=before)
            raise
        except GpufleetError as error:
            if order and order.action == "swap":
                self._write(swap_failed=True)
                self._report(f"No spare could take its place: {error}")
                return step
            self._write(tries=self.journal.tries + 1, problem=str(error))
            return Step("wait", f"Trying again after: {error}", ends_by_itself=True)
        # An update with no new order is asked for again only if it left the node unproven.
        is_progress = step.kind == "test" or (order is not None and not reading.has_record_of(order))
        self._write(tries=0 if is_progress else self.journal.tries + 1, problem=errors or "it is still not proven.")
        return step

    def _begin(self, order: NodeOrder | None) -> None:
        if order and order.action != "swap":
            self._write(order=order)

    def _hand_over(self, step: Step, reading: Reading) -> Step:
        note = f"{step.text} `gpufleet repair {reading.node}` goes on from here, and gives it back once it passes."
        incident = self.incident
        if reading.node_id != incident.node_id:
            # The fault is now the new VM's, which may have another name too.
            found = evidence(self.case(reading)) or incident.findings
            self.history.close(incident.id, f"Replaced by {reading.node} ({reading.node_id}), which has not passed.")
            incident, _ = self.history.open_incident(incident.group, reading.node, reading.node_id, found)
        self.history.update(incident.id, state="needs-person", note=note)
        return Step("hand-over", note)

    def _note(self, reading: Reading) -> None:
        """Takes the events from the stack's record, which also has what a killed process or another watcher did."""
        incident = self.incident
        since, ids = incident.opened_at.replace(microsecond=0), (reading.node_id, incident.node_id)
        for repair in reading.repairs:
            if repair.node_id in ids and repair.at >= since and repair.label not in self.journal.noted:
                is_start = repair.action == "reboot" and not is_fault_reboot(repair)
                kind = "started" if is_start else _EVENTS[repair.action]
                self.history.add_event(incident.group, repair.node, repair.node_id, kind, "", incident.id)
                self._write(noted=(*self.journal.noted, repair.label))
        known = {it.code for it in incident.findings}
        new = [it for it in evidence(self.case(reading)) if it.code not in known]
        if new and reading.node_id == incident.node_id and not reading.unfinished:
            self.history.update(incident.id, findings=(*incident.findings, *new))

    def _report(self, text: str, *, is_waiting: bool = False) -> None:
        """A step that is refused again and again, and its refusal, are each reported once."""
        is_new = text not in self._said
        if is_new or is_waiting:
            self.history.update(self.incident.id, note=text)
        if is_new:
            self._said = [*self._said[-1:], text]
            self.say(text)
            incident, kind = self.incident, "waiting" if is_waiting else "repairing"
            self.history.add_event(incident.group, incident.node, incident.node_id, kind, text, incident.id)

    def _event(self, reading: Reading, kind: str, text: str = "") -> None:
        self.history.add_event(self.incident.group, reading.node, reading.node_id, kind, text, self.incident.id)

    def _write(self, **changes: object) -> None:
        self.journal = self.journal.model_copy(update=changes)
        self.history.set_progress(self.incident.id, self.journal.model_dump(mode="json"))
