"""Five published methods, rewritten for the fabric model with their own flags and thresholds.

docs/benchmarks.md gives their sources, and the choices made where a source leaves room.
"""

import itertools
import math
import random
import statistics
from collections.abc import Sequence

from benchmarks.isolation.cases import BOARD, Answer, Cluster
from benchmarks.isolation.clock import Clock, Result
from gpufleet_sandbox.fabric import Fabric, Run, Test
from gpufleet_sandbox.fabric.uplinks import Traffic

GIB = 2**30
# For methods that state no limit: the same as ours.
TIMEOUT_SECONDS = 120
_HOST_COPY_GBYTES = 55


def google_scanner(cluster: Cluster) -> Result:
    fabric, clock, chance = cluster.fabric(), Clock(), random.Random(cluster.case.seed)
    test = Test("all_gather", (2 * GIB, 4 * GIB, 8 * GIB), iterations=300, warmups=50)

    def passing(pairs: Sequence[Sequence[str]]) -> set[str]:
        launches = list(zip(*(run_at_once(fabric, test, pairs) for _ in range(3)), strict=True))
        clock.round((sum(run.seconds for run in runs) for runs in launches), limit=600, launches=3)
        passed: set[str] = set()
        for pair, runs in zip(pairs, launches, strict=True):
            averages = [int(statistics.fmean(row.busbw for row in run.rows)) for run in runs if run.outcome == "ok"]
            in_time = sum(run.seconds for run in runs) < 600
            if in_time and len(averages) >= 2 and statistics.fmean(averages) >= 250:
                passed.update(pair)
        return passed

    nodes = chance.sample(cluster.names, len(cluster.names))
    odd_one = [[nodes[-1], chance.choice(nodes[:-1])]] if len(nodes) % 2 else []
    good = passing([*_neighbours(nodes), *odd_one])
    if not good:
        return result_of(Answer(shared=(("cluster", frozenset(nodes)),)), clock)
    suspects = [node for node in nodes if node not in good]
    partners = chance.sample(sorted(good), len(good))
    good |= passing(list(zip(suspects, itertools.cycle(partners))))
    return result_of(Answer(frozenset(nodes) - good), clock)


def dlrover(cluster: Cluster) -> Result:
    """With `exclude_straggler` on. It is off by default, and nothing slow is then ever named."""
    fabric, clock, failed = cluster.fabric(), Clock(), 3600.0
    test = Test("all_reduce", (64 * 2**20,), iterations=40, warmups=20, checks=0)

    def scores(groups: list[list[str]]) -> dict[str, float]:
        found: dict[str, float] = {}
        seconds = []
        for group, run in zip(groups, run_at_once(fabric, test, groups), strict=True):
            product_ms = {node: 12.5 / _compute_speed(fabric, node) for node in group}
            step_ms = run.rows[0].seconds * 1000 if run.rows else 0
            found |= {node: product_ms[node] + step_ms if run.rows else failed for node in group}
            seconds.append(0.503 * max(product_ms.values()) + (0.06 * step_ms if run.rows else run.seconds))
        clock.round(seconds, limit=300)
        return found

    def stragglers(times: dict[str, float]) -> set[str]:
        median = statistics.median(times.values())
        return {node for node, time in times.items() if time > 2 * median}

    nodes = cluster.names
    groups = _neighbours(nodes)
    groups[-1] += nodes[len(groups) * 2 :]
    first = scores(groups)
    if failed not in first.values() and not stragglers(first):
        return result_of(Answer(), clock)
    if len(nodes) <= 3 and failed in first.values():
        return result_of(Answer(frozenset(nodes)), clock)
    clock.wait(5)
    ranked, half = sorted(nodes, key=first.__getitem__), len(nodes) // 2
    groups = [[ranked[at], ranked[-1 - at]] for at in range(half)]
    groups[-1] += ranked[half : len(nodes) - half]
    best = {node: min(first[node], score) for node, score in scores(groups).items()}
    return result_of(Answer(frozenset(node for node in nodes if best[node] == failed) | stragglers(best)), clock)


def oci_ncclscout(cluster: Cluster) -> Result:
    """With `--parallel`: ten pairs at a time, and retests one after another."""
    fabric, clock = cluster.fabric(), Clock()
    test = Test("all_reduce", (GIB, 10 * GIB), iterations=20)
    nodes = [node for node in cluster.names if fabric.host(node).reachable]
    best = dict.fromkeys(nodes, 0.0)

    def wave(pairs: Sequence[Sequence[str]]) -> None:
        runs = run_at_once(fabric, test, pairs)
        clock.round((run.seconds for run in runs), limit=120)
        for pair, run in zip(pairs, runs, strict=True):
            score = run.in_place[0].busbw if ended_well(run, 120) else 0
            best.update({node: max(best[node], score) for node in pair})

    pairs = _neighbours(nodes)
    for start in range(0, len(pairs), 10):
        wave(pairs[start : start + 10])
    if len(nodes) % 2 and pairs:
        wave([[nodes[-1], nodes[0]]])
    good = [node for node in nodes if best[node] >= 440]
    for pair in zip([node for node in nodes if best[node] < 440], itertools.cycle(good)):
        wave([pair])
    return result_of(Answer(frozenset(node for node in cluster.names if best.get(node, 0) < 440)), clock)


def azure_node_check(cluster: Cluster) -> Result:
    """Each node alone, with the suite's checks of ports and GPUs, which are charged no time."""
    fabric, clock = cluster.fabric(), Clock()
    test = Test("all_reduce", (16 * GIB,))
    runs = {node: fabric.run(test, [node]) for node in cluster.names}
    # Then a wait of 5 s, and ib_write_bw on all the NICs at once.
    clock.round((run.seconds + 5 + 1 for run in runs.values()), limit=TIMEOUT_SECONDS)

    def healthy(node: str) -> bool:
        host = fabric.host(node)
        return (
            ended_well(runs[node])
            and runs[node].busbw >= 460
            and all(fabric.ib_write_bw(node, nic, node, nic) >= 380 for nic in range(BOARD.nics))
            and all(_HOST_COPY_GBYTES * fault.speed >= 48 for fault in fabric.faults(node, "slow-host-link"))
            and host.memlock == "unlimited"
            and not any(port.link_downed for port in host.ports)
            and not any(gpu.uncorrected_errors or gpu.throttled for gpu in host.gpus)
            and not any("Xid" in line for _, line in host.kernel_log)
        )

    return result_of(Answer(frozenset(itertools.filterfalse(healthy, cluster.names))), clock)


def azure_bisection(cluster: Cluster) -> Result:
    """Its closing run over the remaining nodes comes after the culprits are named, and is not charged."""
    fabric, clock = cluster.fabric(), Clock()
    test = Test("all_reduce", (8 * GIB, 16 * GIB), iterations=20)

    def failing(groups: Sequence[Sequence[str]]) -> list[Sequence[str]]:
        runs = run_at_once(fabric, test, groups)
        clock.round((run.seconds for run in runs), limit=TIMEOUT_SECONDS)
        # Its warning level for pairs, and its reporting level for more nodes, where healthy runs are under 400.
        return [
            group
            for group, run in zip(groups, runs, strict=True)
            if not ended_well(run) or run.busbw < (400 if len(group) == 2 else 300)
        ]

    nodes = cluster.names
    if not (groups := failing([nodes])):
        return result_of(Answer(), clock)
    suspects: list[str] = []
    while groups:
        suspects += [node for group in groups if len(group) <= 3 for node in group]
        large = [group for group in groups if len(group) > 3]
        groups = failing([half for group in large for half in (group[: len(group) // 2], group[len(group) // 2 :])])
    good = sorted(set(nodes) - set(suspects))
    if not good or not suspects:
        return result_of(Answer(shared=(("unknown" if good else "cluster", frozenset(nodes)),)), clock)
    bad: set[str] = set()
    for start in range(0, len(suspects), len(good)):
        bad.update(pair[0] for pair in failing(list(zip(suspects[start:], good, strict=False))))
    return result_of(Answer(frozenset(bad)) if bad else Answer(shared=(("unknown", frozenset(suspects)),)), clock)


def run_at_once(fabric: Fabric, test: Test, groups: Sequence[Sequence[str]]) -> list[Run]:
    with fabric.at_once(Traffic(group, test.collective) for group in groups):
        return [fabric.run(test, group) for group in groups]


def _neighbours(nodes: Sequence[str]) -> list[list[str]]:
    return [list(nodes[at : at + 2]) for at in range(0, len(nodes) - 1, 2)]


def ended_well(run: Run, limit: float = TIMEOUT_SECONDS) -> bool:
    return run.outcome == "ok" and run.seconds < limit


def _compute_speed(fabric: Fabric, node: str) -> float:
    gpus = fabric.host(node).gpus
    slow = (fault.speed for fault in fabric.faults(node, "slow-gpu"))
    return math.prod((0.75 if any(gpu.throttled for gpu in gpus) else 1, 0.5 if gpus[0].busy else 1, *slow))


def result_of(answer: Answer, clock: Clock) -> Result:
    return Result(answer, clock.seconds, clock.rounds)
