"""Prints each case as it ends, and the summary tables."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import yaml

from benchmarks.campaign.life import Case
from gpufleet.wording import grouped


def line(case: Case) -> str:
    met = ", ".join(filter(None, (case.fault, *case.api_faults)))
    ending = "cut short" if case.run.interrupted else f"exit {case.run.status}"
    result = f"BROKEN: {'; '.join(case.problems)}" if case.problems else "held"
    where = f"seed {case.seed}.{case.number} {case.kind} on {case.cloud}"
    return f"{where}: {case.step} [{met}] {ending} in {case.seconds:.0f} s, {result}"


def keep_failure(folder: Path, life: Sequence[Case]) -> None:
    """Saves the spec and output of every case of a life whose last case broke a promise."""
    seed = life[-1].seed
    parts = [f"Run it alone with: python -m benchmarks.campaign --seed {seed}", *map(line, life)]
    parts += [f"\n===== {line(case)}\n{yaml.safe_dump(case.spec)}\n{case.run.text}" for case in life]
    folder.mkdir(parents=True, exist_ok=True)
    (file := folder / f"seed-{seed}.txt").write_text("\n".join(parts))
    print(f"its steps and output are in {file}", file=sys.stderr)


def table(heading: str, cases: Sequence[Case], key: Callable[[Case], str]) -> str:
    rows = [f"| {heading} | Cases | The run failed or was cut short | Every promise held |", "|---|---|---|---|"]
    for name, group in (*sorted(grouped(cases, key).items()), ("All", list(cases))):
        disturbed, held = sum(not case.run.succeeded for case in group), sum(not case.problems for case in group)
        rows.append(f"| {name} | {len(group)} | {disturbed} | {held} |")
    return "\n".join(rows)


def tables(cases: Sequence[Case]) -> str:
    return "\n\n".join(
        (
            table("Fault", cases, lambda case: case.fault or "only the API's, and what the last run left"),
            table("Step", cases, lambda case: case.step),
            table("Cluster", cases, lambda case: f"{case.kind} on {case.cloud}"),
        )
    )
