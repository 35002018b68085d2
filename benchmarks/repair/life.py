"""One cluster, from its deploy to its destroy, and the rounds of incidents that strike it."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from benchmarks.project import Project, spec_of
from benchmarks.repair import faults, score
from benchmarks.repair.cluster import BrokenError, Deployed, Node, Watcher, wait_until
from benchmarks.repair.faults import Fault
from benchmarks.repair.jobs import start_job, still_runs
from benchmarks.truth import Truth
from gpufleet.history.model import Incident
from gpufleet.spec.traits import cloud_traits
from gpufleet_sandbox.testing import Sandbox

BOOT_SECONDS = 0.3
ROUND_SECONDS = 600
_SETTLE_SECONDS = 30


@dataclass(frozen=True)
class Plan:
    kind: str
    cloud: str
    incidents: int
    watchers: int = 1
    spares: int = 0
    may_replace: bool = True


PLANS = (
    Plan("slurm", "nebius", 10),
    Plan("kubernetes", "crusoe", 14, watchers=2),
    Plan("vm", "crusoe", 20, watchers=2),
    Plan("vm", "nebius", 20, spares=1),
    Plan("slurm", "nebius", 10),
    Plan("kubernetes", "nebius", 13),
    Plan("kubernetes", "yandex", 3, may_replace=False),
    Plan("vm", "yandex", 20),
    Plan("vm", "crusoe", 25, spares=1),
    Plan("vm", "crusoe", 25),
    Plan("vm", "nebius", 15),
    Plan("vm", "crusoe", 25),
)
"""A seed takes these in turn. Together they have 200 incidents, and the costliest come first."""


@dataclass(frozen=True)
class Result:
    seed: int
    plan: Plan
    fault: str
    ending: str
    kill: str
    seconds: float
    problems: tuple[str, ...]


class Life:
    def __init__(self, deployed: Deployed, seed: int, report: Callable[[Result], None], over: threading.Event) -> None:
        self._deployed, self._seed, self._report, self._over = deployed, seed, report, over
        self._plan, self._sandbox = PLANS[seed % len(PLANS)], deployed.project.sandbox
        self._rng, self._size, self._done = random.Random(seed), len(deployed.nodes()), 0
        self.watchers = [Watcher(deployed, f"history-{number}") for number in range(self._plan.watchers)]
        self._bystander = deployed.nodes()[0]
        self._spared = [self._bystander]

    def run(self, incidents: int) -> None:
        """The daily limit is met once with its default. Then it is raised, since no cluster has so bad a day."""
        start_job(self._deployed, self._bystander, None)
        self._start_watchers()
        first = [[faults.WORN_OUT], [faults.OVER_THE_LIMIT]] if self._plan.may_replace and incidents > 3 else []
        for each in first:
            self._round(each)
        self._start_watchers("--daily-limit=1000")
        if self._plan.kind == "vm" and incidents > 5:
            self._round([faults.REPLACEMENT_FAILS])
        while self._done < incidents:
            count = min(self._rng.choice([1, 2, 3] if self._plan.kind == "vm" else [1, 2]), incidents - self._done)
            self._round(faults.draw(self._rng, count, self._plan.kind, may_replace=self._plan.may_replace))

    def _start_watchers(self, *options: str) -> None:
        for watcher in self.watchers:
            watcher.stop()
            watcher.options = list(options)
            watcher.start()
        self._wait(lambda: all(it.is_watching() for it in self.watchers), 120, "the watchers' start")

    def _round(self, drawn: Sequence[Fault]) -> None:
        rng, started, since = self._rng, time.monotonic(), datetime.now(UTC)
        rng.seed(f"{self._seed} {self._done}")
        nodes = self._deployed.nodes()
        chosen = rng.sample([it for it in nodes if it not in self._spared], len(drawn))
        struck, earlier = dict(zip(chosen, drawn, strict=True)), len(self._sandbox.events())
        # A second fault would call for a new VM.
        self._spared += [] if self._plan.may_replace else chosen
        work = {it.id: len(Truth(self._sandbox).gpu_work(it.id)) for it in struck}
        problems: list[str] = []
        handed, kill, has_broken = dict[str, str](), "", False
        self._deployed.note(f"===== {', '.join(f'{it.label}: {node.name}' for node, it in struck.items())}")
        try:
            edited = self._plan.kind == "vm" and rng.random() < 0.15 and faults.OVER_THE_LIMIT not in drawn
            if edited:
                self._deployed.project.configure(train=self._deployed.spec | {"nodes": self._size + 1})
            self._strike(struck, rng.choice([it for it in nodes if it not in struck]))
            self._wait(lambda: all(self._seen(since, it) for it in struck), 240, "the incidents' opening")
            if edited:
                self._wait(
                    lambda: any("pending edits" in it.note for it in self._since(since)), 300, "a report of edits"
                )
                self._deployed.project.configure(train=self._deployed.spec)
            kill = self._kill() if rng.random() < 0.6 else ""
            self._wait(lambda: self._is_quiet(since), ROUND_SECONDS, "the end of the repairs")
            handed = {it.node or "": it.note for it in self._since(since) if it.state == "needs-person"}
            problems += self._as_the_person(struck, handed)
            problems += self._problems(struck, work)
        except BrokenError as error:
            problems.append(f"{error}. Open: {[(it.node, it.note) for it in self._since(since) if not it.closed_at]}")
            has_broken = True
        if not self._over.is_set():
            problems += score.harm(self._sandbox.events()[earlier:], {node.id: it for node, it in struck.items()})
            for node, fault in struck.items():
                ending = "unfinished" if has_broken else "handed over" if node.name in handed else "repaired"
                seconds = time.monotonic() - started
                self._report(Result(self._seed, self._plan, fault.label, ending, kill, seconds, tuple(problems)))
        self._done += len(drawn)
        if has_broken:
            raise BrokenError

    def _strike(self, struck: dict[Node, Fault], healthy: Node) -> None:
        texts = [self._rng.choice(faults.HARMLESS).format(healthy.id)]
        for node, fault in struck.items():
            if self._rng.random() < 0.3 and self._plan.kind == "vm":
                start_job(self._deployed, node, seconds=12)
            text = fault.text.format(node.name if fault is faults.REPLACEMENT_FAILS else node.id)
            # Elsewhere a new VM may get the bad host again, which is the case REPLACEMENT_FAILS.
            texts.append(text if cloud_traits(self._plan.cloud).takes_host_reports else text.removesuffix(",on=host"))
        self._sandbox.add_faults(*texts)

    def _kill(self) -> str:
        watcher, with_children = self._rng.choice(self.watchers), self._rng.random() < 0.6
        # Counted from an event of the repair, so that a slow machine is killed in the same steps.
        if self._rng.random() < 0.7:
            with suppress(BrokenError):
                self._wait(self._is_locked, 60, "an update")
        time.sleep(self._rng.uniform(0, 4))
        was_updating = watcher.kill(with_children=with_children)
        how = ("with its update" if with_children else "beside its update") if was_updating else "between updates"
        self._deployed.note(f"killed the watcher {how}")
        watcher.start()
        self._wait(watcher.is_watching, 120, "the watcher's restart")
        return how

    def _as_the_person(self, struck: dict[Node, Fault], handed: dict[str, str]) -> list[str]:
        """Does what the hand-over asks for, and returns what was wrong with it."""
        due = {node.name: fault for node, fault in struck.items() if fault.person}
        problems = [f"{name} was handed over: {why}" for name, why in handed.items() if name not in due]
        problems += [f"{name} was not handed over" for name, it in due.items() if it.person not in handed.get(name, "")]
        for name in filter(None, handed):
            if due.get(name) is faults.REPLACEMENT_FAILS:
                self._sandbox.clear_faults(f"{due[name].name}:{name}")
            for watcher in self.watchers:
                # A group's new node has another name, and the other watcher then closes its incident by itself.
                if name in {it.name for it in self._deployed.nodes()}:
                    self._wait(partial(self._repair_by_hand, name, watcher), 120, "a repair by hand")
        return problems

    def _repair_by_hand(self, name: str, watcher: Watcher) -> bool:
        """Returns False while a watcher that saw the fault late is still looking at it."""
        done = self._deployed.run("gpufleet", "repair", name, "--yes", f"--history={watcher.history_file}")
        if done.returncode and "Another process is repairing it" not in done.stdout:
            raise BrokenError(f"`gpufleet repair {name}` failed: {(done.stdout + done.stderr)[-600:]}")
        return not done.returncode

    def _problems(self, struck: dict[Node, Fault], work: dict[str, int]) -> list[str]:
        deployed, truth = self._deployed, Truth(self._sandbox)
        problems = list(score.unrepaired(deployed, self._size, list(struck.values())))
        problems += [
            f"{it.name} was not tested" for it in deployed.nodes() if len(truth.gpu_work(it.id)) <= work.get(it.id, 0)
        ]
        problems += [] if still_runs(deployed, self._bystander) else ["the job on a healthy node has ended"]
        problems += score.pending_changes(deployed)
        with suppress(BrokenError):
            self._wait(lambda: not any(score.leaks(deployed, len(self.watchers))), _SETTLE_SECONDS, "")
        return [*problems, *score.leaks(deployed, len(self.watchers))]

    def _since(self, since: datetime) -> list[Incident]:
        with suppress(BrokenError):
            return [
                it for each in self.watchers for it in each.incidents() if not it.closed_at or it.opened_at >= since
            ]
        return []

    def _seen(self, since: datetime, node: Node) -> bool:
        return any(node.id == it.node_id or node.name == it.node for it in self._since(since))

    def _is_quiet(self, since: datetime) -> bool:
        is_watched = all(it.is_watching() for it in self.watchers)
        return is_watched and all(it.state in ("closed", "needs-person") for it in self._since(since))

    def _is_locked(self) -> bool:
        return any((self._sandbox.folder / "backend/.pulumi/locks").rglob("*.json"))

    def _wait(self, condition: Callable[[], object], seconds: float, what: str) -> None:
        wait_until(lambda: self._over.is_set() or condition(), seconds, what)
        if self._over.is_set():
            raise BrokenError("the time is up")


def live(seed: int, incidents: int, folder: Path, report: Callable[[Result], None], over: threading.Event) -> list[str]:
    """Returns what was wrong outside the rounds."""
    plan = PLANS[seed % len(PLANS)]
    with Sandbox(folder / "sandbox") as sandbox:
        sandbox.restart(boot=BOOT_SECONDS)
        spec = spec_of(plan.kind, plan.cloud, 6 if plan.kind == "vm" else 4, plan.spares)
        deployed = Deployed(Project(sandbox, folder / "project"), plan.kind, spec)
        life = Life(deployed, seed, report, over)
        with ExitStack() as watchers:
            for watcher in life.watchers:
                watchers.callback(watcher.stop)
            life.run(incidents)
        problems = list(score.leaks(deployed, 0))
        deployed.must("pulumi", "destroy", "--yes", "--skip-preview")
        return problems + [f"the destroy left {row['kind']} {row['name']}" for row in sandbox.ls()]
