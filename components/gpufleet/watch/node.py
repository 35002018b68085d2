"""One watched VM: its latest facts, its counters over time, and what the checks make of them."""

import math
from dataclasses import dataclass, field
from functools import cache

from gpufleet.findings.model import Finding
from gpufleet.findings.platforms import for_platforms
from gpufleet.health.checks.base import Check, EachHost, Host
from gpufleet.health.checks.registry import all_checks
from gpufleet.health.hardware.baseline import Baseline
from gpufleet.health.hardware.collect import start_up_seconds
from gpufleet.health.hardware.counters import Sample, growth_of, with_reading
from gpufleet.health.hardware.facts import HostFacts
from gpufleet.health.hardware.watch_script import PORTS
from gpufleet.spec.hardware import Hardware
from gpufleet.targets.failures import read_failures
from gpufleet.targets.feeds.base import RECORD, SCRIPT_RUN, Member
from gpufleet.watch.faults import Faults
from gpufleet.watch.readings import Readings

QUIET_SECONDS = 12
"""Two beats are missing."""
SETTLE_SECONDS = 900
"""An operator may take that long to build a driver after a boot."""


@dataclass
class Memory:
    """What outlives the watcher."""

    id: str | None = None
    boot_id: str | None = None
    samples: list[Sample] = field(default_factory=list)
    faults: Faults = field(default_factory=Faults)
    warned_at: dict[str, float] = field(default_factory=dict)
    """When each warning last showed."""
    had: Hardware | None = None
    """What it had when it was last healthy."""
    rebooted_at: float | None = None
    """Of the last boot that nothing is known to have asked for."""


@cache
def host_checks() -> list[tuple[Check, EachHost]]:
    return [(check, check.run) for check in all_checks() if isinstance(check.run, EachHost)]


class WatchedNode:
    def __init__(self, member: Member, memory: Memory, now: float, *, is_new: bool = False) -> None:
        self.member, self.memory = member, memory
        self.readings: Readings | None = None
        self.facts: HostFacts | None = None
        self.findings: tuple[Finding, ...] | None = None
        """Of the host checks. None while it is not read."""
        self.is_stale = False
        self.was_healthy = False
        self.seen_at: float | None = None
        self.connected_at = now
        self.silence: Finding | None = None
        """Why the last try to reach it failed."""
        self.record: tuple[Finding, ...] | None = None
        self.trusted_from = -math.inf
        """A reading or listing from before a change that we know of is out of date."""
        self.booted_at: float | None = None
        """Set for a new boot, until it is known whether something asked for it."""
        self.passed_at = -math.inf
        """When an update last found it good."""
        self._joined_at = now if is_new else -math.inf
        self._restarted_at = -math.inf
        """When it last booted or ran its startup script, if the watch has seen that."""
        self.has_settled = False
        self._script_run: str | None = None
        self._record_at = self._counted_at = -math.inf

    @property
    def faults(self) -> Faults:
        return self.memory.faults

    @property
    def is_read(self) -> bool:
        return self.findings is not None and all(found.severity != "inconclusive" for found in self.findings)

    @property
    def is_busy(self) -> bool:
        return bool(self.facts and self.facts.processes)

    def is_heard(self, now: float) -> bool:
        return bool(self.readings and self.readings.heard_at and now - self.readings.heard_at < QUIET_SECONDS)

    def is_settling(self, now: float, *, is_updating: bool) -> bool:
        """After a boot or a startup script, what is not up yet is no fault. A later pass shows that all was up."""
        was_up = self.has_settled or self.passed_at > self._restarted_at
        return now - max(self._joined_at, self._restarted_at) < SETTLE_SECONDS and (is_updating or not was_up)

    def connect(self, readings: Readings | None, now: float) -> None:
        """Takes the readings of a new run of the script, or None once that has ended."""
        self.readings, self.facts, self.findings, self.was_healthy = readings, None, None, False
        self.connected_at = now

    def distrust(self, now: float) -> None:
        """Starts afresh after a repair or a passed test, which has answered for the errors so far."""
        self.trusted_from, self.memory.samples, self.facts, self.findings = now, [], None, None
        if self.readings:
            self.readings.ask_all(now)

    def take_record(self, now: float, record: tuple[Finding, ...], read_at: float) -> None:
        if read_at > self._record_at and read_at >= self.trusted_from:
            self.record, self._record_at = record, read_at
            if self.faults.read_record(now, record):
                self.distrust(now)

    def read(self, now: float) -> bool:
        """Takes in what the node has sent. Returns whether there are new facts."""
        if not (readings := self.readings) or readings.heard_at is None:
            return False
        self.seen_at = readings.heard_at
        self.silence = None
        readings.tick(now)
        readings.ask_all(self.trusted_from)
        if readings.is_stuck(now):
            self.facts, self.findings = None, (Finding.of("not-read", "/sys does not answer.", node=self.member.name),)
            return False
        is_first = self.facts is None
        if is_first and self.trusted_from > readings.read_at > -math.inf:
            return False
        if not (readings.has_news or is_first) or not (facts := readings.facts(now)):
            self._count(now, readings)
            return False
        self.facts, self.is_stale = facts, True
        self._follow_boot(now, readings, facts, is_first=is_first)
        self.memory.samples = with_reading(self.memory.samples, facts, now)
        if (record := readings.section(RECORD)) is not None:
            self.take_record(now, read_failures(record, self.member.name), readings.asked_at[PORTS])
        return self.facts is not None

    def judge(self, now: float, baseline: Baseline) -> None:
        if not (facts := self.facts):
            return
        self.was_healthy = self.is_healthy()
        # What must be seen twice is confirmed by later readings, so this one stands in for the earlier.
        host = Host(self.member.name, facts, baseline, facts, growth_of(self.memory.samples, now))
        checks = [run for check, run in host_checks() if self.member.has_gpus and check.applies(baseline)]
        found = (result for check in checks for result in check.results(host) if isinstance(result, Finding))
        self.findings = tuple(dict.fromkeys(for_platforms(_as_watched(it), baseline.platforms) for it in found))
        self.is_stale = False
        if self.is_healthy():
            self.has_settled, self.memory.had = True, baseline.hardware

    def is_healthy(self) -> bool:
        return self.is_read and not self._fails()

    def _fails(self) -> bool:
        return any(found.severity == "fail" for found in self.findings or ())

    def _count(self, now: float, readings: Readings) -> None:
        """Counters that have not changed still age."""
        if self.facts and readings.asked_at[PORTS] > self._counted_at:
            self._counted_at, self.is_stale = readings.asked_at[PORTS], self.is_stale or len(self.memory.samples) > 1
            self.memory.samples = with_reading(self.memory.samples, self.facts, now)

    def _follow_boot(self, now: float, readings: Readings, facts: HostFacts, *, is_first: bool) -> None:
        memory, script_run = self.memory, readings.section(SCRIPT_RUN)
        if is_first:
            booted_at, boot_id = now - facts.uptime_seconds, readings.section("boot")
            is_new_boot = bool(boot_id and memory.boot_id not in (None, boot_id))
            if is_new_boot:
                memory.samples, self.booted_at = [], booted_at
                # Someone may have changed its hardware on purpose.
                memory.had = memory.had if memory.faults.open() else None
            if is_new_boot or start_up_seconds(facts) or facts.driver in ("absent", "failed"):
                self._restarted_at, self.has_settled = booted_at, False
            memory.boot_id = boot_id or memory.boot_id
        if self._script_run not in (None, script_run):
            self._restarted_at, self.has_settled = now, False
        self._script_run = script_run
        # Links drop and count errors as they first come up.
        if self.is_settling(now, is_updating=False):
            memory.samples = []


def _as_watched(found: Finding) -> Finding:
    if found.code != "driver-slow":
        return found
    return Finding.of(
        "not-read", "nvidia-smi has not answered yet, or an earlier one is still running.", node=found.node
    )
