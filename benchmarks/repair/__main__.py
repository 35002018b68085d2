"""python -m benchmarks.repair --incidents 200 --minutes 150"""

import itertools
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from pydantic import TypeAdapter

from benchmarks.project import compile_sources
from benchmarks.repair.cluster import BrokenError
from benchmarks.repair.life import PLANS, Result, live
from gpufleet.wording import grouped

_RESULTS = TypeAdapter(list[Result])


def lives(incidents: int, seeds: Sequence[int] | None) -> Iterator[tuple[int, int]]:
    """Yields each cluster's seed, and how many of the incidents it gets."""
    for seed in seeds or itertools.count():
        yield seed, min(incidents, PLANS[seed % len(PLANS)].incidents)
        if (incidents := incidents - PLANS[seed % len(PLANS)].incidents) <= 0:
            return


def table(heading: str, results: Sequence[Result], key: Callable[[Result], str]) -> str:
    rows = [f"| {heading} | Incidents | Repaired | Handed over | Every promise held |", "|---|---|---|---|---|"]
    for name, group in (*sorted(grouped(results, key).items()), ("All", list(results))):
        endings, held = Counter(it.ending for it in group), sum(not it.problems for it in group)
        rows.append(f"| {name} | {len(group)} | {endings['repaired']} | {endings['handed over']} | {held} |")
    return "\n".join(rows)


def main(
    incidents: Annotated[int, typer.Option(min=1)] = 200,
    minutes: Annotated[float, typer.Option(min=0, help="Incidents still under way then are not counted.")] = 150,
    workers: Annotated[int, typer.Option(min=1, help="Clusters at once.")] = 3,
    seed: Annotated[list[int] | None, typer.Option(help="Only this cluster. May be repeated.")] = None,
    failures: Annotated[Path, typer.Option(help="Gets the log of each cluster that fails.")] = Path(
        "campaign-failures"
    ),
    keep: Annotated[
        Path | None, typer.Option(help="A folder for the results of clusters that held, to go on later.")
    ] = None,
) -> None:
    started, over = time.monotonic(), threading.Event()
    results: list[Result] = []
    compile_sources()
    os.environ.setdefault("GOGC", "400")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    def note(it: Result) -> None:
        results.append(it)
        where = f"{len(results):4} seed {it.seed}, {it.plan.kind} on {it.plan.cloud}: {it.fault}"
        held = f"BROKEN: {'; '.join(it.problems)}" if it.problems else "held"
        killed = f", killed {it.kill}" if it.kill else ""
        print(f"{where}{killed}: {it.ending} in {it.seconds:.0f} s, {held}", file=sys.stderr, flush=True)

    def work(seed: int, count: int) -> str | None:
        """Returns how to run the cluster again, if anything failed."""
        kept = keep and keep / f"seed-{seed}-{count}.json"
        if kept and kept.exists():
            results.extend(_RESULTS.validate_json(kept.read_bytes()))
            return None
        with TemporaryDirectory(prefix="repair-", ignore_cleanup_errors=True) as folder:
            try:
                problems = [] if over.is_set() else live(seed, count, Path(folder), note, over)
            except BrokenError as error:
                problems = [str(error)] if str(error) and not over.is_set() else []
            except Exception:
                problems = [traceback.format_exc()]
            own = [it for it in results if it.seed == seed]
            if not (problems := [*problems, *(text for it in own for text in it.problems)]):
                if kept and not over.is_set():
                    kept.parent.mkdir(parents=True, exist_ok=True)
                    kept.write_bytes(_RESULTS.dump_json(own))
                return None
            failures.mkdir(parents=True, exist_ok=True)
            Path(folder, "log").touch()
            log = shutil.copy(Path(folder, "log"), failures / f"repair-seed-{seed}.txt")
        rerun = f"python -m benchmarks.repair --seed {seed} --incidents {count}"
        return f"seed {seed}: {'; '.join(dict.fromkeys(problems))}\n  Its log is {log}. To run it again: {rerun}"

    with ThreadPoolExecutor(workers) as threads:
        futures = [threads.submit(work, *each) for each in lives(incidents, seed)]
        with suppress(KeyboardInterrupt):
            wait(futures, minutes * 60)
        over.set()
    print(table("Cluster", results, lambda it: f"{it.plan.kind} on {it.plan.cloud}"), end="\n\n")
    print(table("Fault", results, lambda it: it.fault), end="\n\n")
    print(table("Watcher killed", results, lambda it: it.kill or "no"))
    print(f"\n{len(results)} incidents in {(time.monotonic() - started) / 60:.1f} min")
    if failed := [text for future in futures if (text := future.result())]:
        sys.exit("\n".join(failed))


if __name__ == "__main__":
    typer.run(main)
