"""What a repair knows of its node, what it remembers, and the steps that it can take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, Protocol

from gpufleet.clouds.model import Record
from gpufleet.errors import GpufleetError
from gpufleet.findings.model import Finding
from gpufleet.history.model import Incident
from gpufleet.state.orders import NodeOrder, Repair


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A node as it is now. The stack is read first, so a fault seen here has outlasted every one of `repairs`."""

    node: str
    node_id: str | None
    power: Literal["running", "stopped", "deleted"] = "running"
    findings: tuple[Finding, ...] = ()
    """The faults that the host checks, or the cloud, show now."""
    recorded: tuple[Finding, ...] = ()
    """The failures on the node's record. They may have been cured since."""
    busy: bool = False
    boot_id: str | None = None
    idle_peers: tuple[str, ...] = ()
    left_alone: str = ""
    """Why it is no longer for a repair to touch, as when it is quarantined."""
    cannot_tell: str = ""
    """Why it could not be read."""
    cloud_repair: str = ""
    """What the cloud is doing to it."""
    has_scheduler: bool = False
    group_size: int = 1

    cluster: str | None = None
    """None unless gpufleet created it. The fields below are from the stack's state."""
    cluster_size: int = 1
    protected: bool = False
    can_swap: bool = False
    can_replace: bool = True
    """False where the cloud cannot remove a chosen node of a group."""
    is_tested_by_deploys: bool = True
    proven: bool = False
    has_lost_its_pass: bool = False
    """Any update may find its fault first, such as another node's repair."""
    unfinished: bool = False
    repairs: tuple[Repair, ...] = ()
    """The whole cluster's, oldest first."""
    own_repairs: tuple[Repair, ...] = ()
    """The reboots and replacements of this VM and of the one that it replaced."""
    revision: str = ""
    """Changes with every write to the state."""

    @property
    def epoch(self) -> str:
        """Changes when the node is rebooted or replaced, after which what was found on it no longer counts."""
        last = self.own_repairs[-1].label if self.own_repairs else ""
        return f"{self.node_id} {self.boot_id} {last}"

    def has_record_of(self, order: NodeOrder) -> bool:
        return any(it.label == order.label for it in self.repairs)


class Journal(Record):
    """What a repair has done. It is stored in the incident, so that another process can go on from there."""

    drained: bool = False
    order: NodeOrder | None = None
    """The last reboot or replacement that was ordered. It may not have been carried out."""
    swap_failed: bool = False
    tested: str | None = None
    """The epoch of the last test under load that reached a verdict."""
    test_findings: tuple[Finding, ...] = ()
    tries: int = 0
    """The updates and tests in a row that got nowhere."""
    problem: str = ""
    """Why the last of them did not."""
    noted: tuple[str, ...] = ()
    """The labels of the repairs that the history has an event for."""


@dataclass(frozen=True)
class Settings:
    attended: bool = False
    """A person has asked for this repair, which lifts the limits and `protect`."""
    force: bool = False
    daily_limit: int | None = None
    """Replacements a cluster a day. None is a tenth of its nodes."""


@dataclass(frozen=True)
class Case:
    """All that the policy decides from."""

    incident: Incident
    journal: Journal
    reading: Reading
    settings: Settings
    now: datetime
    others: Sequence[Incident] = ()
    """The group's other open incidents."""
    cured_at: datetime | None = None
    """When the history last saw this VM rebooted for a fault."""


@dataclass(frozen=True)
class Step:
    kind: Literal["wait", "drain", "test", "update", "close", "hand-over"]
    text: str
    order: NodeOrder | None = None
    """For an update. Without one it only finishes the set-up and the test that an earlier update left."""
    ends_by_itself: bool = False
    """For a wait: whether nobody has to do anything."""


class NotNowError(GpufleetError):
    """Nothing was changed, and a later try may succeed."""


class OutdatedError(NotNowError):
    """The stack has changed since the node was read."""


class StillRunningError(NotNowError):
    """The update of a repair that was killed has outlived it."""


class Nodes(Protocol):
    """One group's nodes. Its methods raise GpufleetError."""

    async def read(self, incident: Incident) -> Reading: ...

    async def test(self, reading: Reading) -> tuple[Finding, ...]:
        """Tests the node under load, and returns its faults. Raises if the test reached no verdict."""

    async def drain(self, reading: Reading, reason: str) -> None: ...

    async def resume(self, reading: Reading) -> None:
        """Undoes gpufleet's drain, if there is one."""

    async def update(self, reading: Reading, order: NodeOrder | None, begin: Callable[[], None]) -> str:
        """Runs `pulumi up` for this order alone, and calls `begin` just before.

        Raises unless the order was carried out. Returns Pulumi's errors, which may be about another node.
        """
