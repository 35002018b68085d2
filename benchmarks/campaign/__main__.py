"""python -m benchmarks.campaign --cases 300 --minutes 25"""

import itertools
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from benchmarks.campaign import plan, report
from benchmarks.campaign.life import Case, Life
from benchmarks.project import compile_sources


class Campaign:
    def __init__(self, seeds: list[int] | None, first_seed: int, wanted: int, failures: Path) -> None:
        self._seeds = iter(seeds) if seeds else itertools.count(first_seed)
        self._wanted, self._failures = wanted, failures
        self._lock, self._over = threading.Lock(), threading.Event()
        self._lives: dict[int, Life] = {}
        self.cases: list[Case] = []
        self.crashed: list[int] = []

    def work(self) -> None:
        """Runs lives to their end, so there may be more cases than were wanted."""
        while len(self.cases) < self._wanted and not self._over.is_set():
            if (seed := next(self._seeds, None)) is None:
                return
            try:
                with TemporaryDirectory(prefix="campaign-", ignore_cleanup_errors=True) as folder:
                    plan.live(
                        seed, Path(folder), self._note, self._over, lambda life: self._lives.update({life.seed: life})
                    )
            except Exception:
                if not self._over.is_set():
                    self.crashed.append(seed)
                    print(f"seed {seed} crashed:\n{traceback.format_exc()}", file=sys.stderr)
            self._lives.pop(seed, None)

    def stop(self) -> None:
        self._over.set()
        for life in list(self._lives.values()):
            print(f"seed {life.seed} is abandoned at: {life.step}", file=sys.stderr)
            life.abandon()

    def _note(self, case: Case) -> None:
        with self._lock:
            self.cases.append(case)
            print(f"{len(self.cases):4} {report.line(case)}", file=sys.stderr, flush=True)
            if case.problems:
                report.keep_failure(self._failures, [each for each in self.cases if each.seed == case.seed])


def main(
    cases: Annotated[int, typer.Option(min=1, help="No life begins once this many cases have ended.")] = 300,
    minutes: Annotated[float, typer.Option(min=0, help="Runs still under way then are ended, and not counted.")] = 25,
    workers: Annotated[int, typer.Option(min=1, help="Lives at once. They often wait, so more than the cores.")] = 5,
    first_seed: int = 0,
    seed: Annotated[list[int] | None, typer.Option(help="Only this life. May be repeated.")] = None,
    failures: Annotated[Path, typer.Option(help="Gets a file for each life that fails.")] = Path("campaign-failures"),
) -> None:
    started = time.monotonic()
    # Every run would otherwise compile these again, where Python is told to write no bytecode.
    compile_sources()
    os.environ.setdefault("GOGC", "400")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    campaign = Campaign(seed, first_seed, cases, failures)
    threads = [threading.Thread(target=campaign.work) for _ in range(workers)]
    for thread in threads:
        thread.start()
    try:
        while any(thread.is_alive() for thread in threads) and time.monotonic() < started + minutes * 60:
            time.sleep(0.2)
    finally:
        campaign.stop()
        print(report.tables(campaign.cases))
        print(
            f"\n{len({case.seed for case in campaign.cases})} lives in {(time.monotonic() - started) / 60:.1f} min",
            flush=True,
        )
        for thread in threads:
            thread.join()
    if broken := sorted({case.seed for case in campaign.cases if case.problems} | set(campaign.crashed)):
        sys.exit(f"these seeds failed: {broken}")


if __name__ == "__main__":
    typer.run(main)
