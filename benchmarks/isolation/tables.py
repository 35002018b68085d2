"""The scores as Markdown. A cell is one size, fault and count of bad nodes, over its seeds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

from benchmarks.isolation.cases import OF_THE_FABRIC, ONLY_SLOW, TIMED, Case
from benchmarks.isolation.clock import LAUNCH_SECONDS
from benchmarks.isolation.scores import ACROSS_NODES, ENGINE, METHODS, OURS, WITHOUT_WORKER, Score
from gpufleet.wording import grouped

_LAUNCHES = [f"launch {launch} s" for launch in LAUNCH_SECONDS]


@dataclass(frozen=True)
class Comparison:
    """Our mean time over a peer's, in one cell, on the clusters where both were exact."""

    cell: Case
    peer: str
    ratios: tuple[float, ...]


def all_tables(scores: Sequence[Score]) -> str:
    steady = [found for found in scores if found.case.fault not in (None, "flaky-node")]
    comparisons = list(_comparisons(scores))
    target = [c for c in comparisons if c.cell.size >= 64 and c.cell.fault in ONLY_SLOW and c.peer in ACROSS_NODES]
    sections = {
        "Seconds to name one NIC that lost 30%, at launches of 2 / 10 / 30 s": _against_engine(scores),
        "Seconds for the whole validation of a healthy cluster": _seconds(scores, None),
        "Exact answers for steady faults": _by(steady, "Nodes", lambda case: case.size, _exact),
        "Exact answers for steady faults, by spread": _by(steady, "Spread, %", lambda case: case.spread, _exact),
        "Exact answers by fault": _by(scores, "Fault", lambda case: case.fault or "none", _exact),
        "Healthy nodes blamed": _by(scores, "Nodes", lambda case: case.size, lambda s: sum(x.blamed for x in s)),
        "Seconds to name one NIC at half speed": _seconds(scores, "slow-nic,loss=50"),
        "Our time as a share of each peer's, for slow nodes, from 64 nodes": _shares(target),
        "Our rounds": _rounds(scores),
        "Cells where we are not always exact": _misses(scores),
        "Cells where a peer is exact and faster": _slower(comparisons),
    }
    return "\n".join(f"### {title}\n\n{table}" for title, table in sections.items())


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    body = list(rows)
    lines = [head, ["---"] * len(head), *body]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines) if body else "None.\n"


def _of(method: str, scores: Iterable[Score]) -> list[Score]:
    return [found for found in scores if found.method == method]


def _exact(scores: Sequence[Score]) -> str:
    return f"{fmean(found.exact for found in scores):.1%}".replace(".0%", "%")


def _by(
    scores: Sequence[Score], label: str, key: Callable[[Case], object], figure: Callable[[Sequence[Score]], object]
) -> str:
    groups = grouped(scores, lambda found: str(key(found.case))) | {"all": list(scores)}
    rows = (
        [name, len(_of(OURS, group)), *(figure(_of(method, group)) for method in METHODS)]
        for name, group in groups.items()
    )
    return _table([label, "Clusters", *METHODS], rows)


def _mean_seconds(scores: Sequence[Score]) -> list[float]:
    return [fmean(column) for column in zip(*(found.result.seconds for found in scores), strict=True)]


def _slashed(seconds: Iterable[float]) -> str:
    return " / ".join(f"{figure:.0f}" for figure in seconds) or "misses it"


def _exact_seconds(method: str, scores: Sequence[Score]) -> list[float]:
    return _mean_seconds([found for found in _of(method, scores) if found.exact])


def _time_of(method: str, scores: Sequence[Score]) -> str:
    return _slashed(_exact_seconds(method, scores)) if _of(method, scores) else "not run"


def _with_one(fault: str | None, scores: Sequence[Score]) -> list[Score]:
    return [found for found in scores if found.case.fault == fault and found.case.count < 2]


def _seconds(scores: Sequence[Score], fault: str | None) -> str:
    methods = [OURS, WITHOUT_WORKER, *list(METHODS)[1:]] if fault in TIMED else list(METHODS)
    groups = grouped(_with_one(fault, scores), lambda found: found.case.size)
    rows = ([size, *(_time_of(method, group) for method in methods)] for size, group in groups.items())
    return _table(["Nodes", *methods], rows)


def _against_engine(scores: Sequence[Score]) -> str:
    def row(size: int, spread: float | None, group: Sequence[Score]) -> list[object]:
        ratios = (a / b for a, b in zip(_exact_seconds(OURS, group), _exact_seconds(ENGINE, group), strict=False))
        return [size, spread, *(_time_of(m, group) for m in methods), " / ".join(f"{ratio:.2f}" for ratio in ratios)]

    methods = (OURS, WITHOUT_WORKER, ENGINE)
    groups = grouped(_with_one(TIMED[1], scores), lambda found: (found.case.size, found.case.spread))
    head = ["Nodes", "Spread, %", *methods, "Our share of its time"]
    return _table(head, (row(*key, group) for key, group in groups.items()))


def _cells(scores: Iterable[Score]) -> dict[Case, list[Score]]:
    return grouped(scores, lambda found: replace(found.case, seed=0, spread=None))


def _comparisons(scores: Sequence[Score]) -> Iterator[Comparison]:
    for cell, group in _cells(scores).items():
        for peer in [method for method in METHODS if method != OURS]:
            both = [pair for pair in zip(_of(OURS, group), _of(peer, group), strict=True) if all(x.exact for x in pair)]
            # OCI runs nothing, in no time, where no two nodes answer.
            if any(theirs.result.rounds for _, theirs in both):
                ours, theirs = (_mean_seconds(side) for side in zip(*both, strict=True))
                yield Comparison(cell, peer, tuple(a / b for a, b in zip(ours, theirs, strict=True)))


def _shares(comparisons: Sequence[Comparison]) -> str:
    def row(peer: str, group: Sequence[Comparison]) -> list[object]:
        columns = zip(*(each.ratios for each in group), strict=True)
        return [peer, len(group), *(f"{median(ratios):.2f}, worst {max(ratios):.2f}" for ratios in columns)]

    groups = grouped(comparisons, lambda each: each.peer)
    return _table(["Peer", "Cells that it finds", *_LAUNCHES], (row(*item) for item in groups.items()))


def _rounds(scores: Sequence[Score]) -> str:
    def row(size: int, group: Sequence[Score]) -> list[object]:
        def most(faults: Sequence[str | None], counts: Callable[[int], bool] = lambda _: True) -> object:
            chosen = (x for x in group if x.case.fault in faults and counts(x.case.count) and x.exact)
            return max((found.result.rounds for found in chosen), default="")

        return [
            size,
            most(ONLY_SLOW, lambda count: count == 1),
            most(ONLY_SLOW, lambda count: count > 1),
            *(most([fault]) for fault in others),
        ]

    others = (*OF_THE_FABRIC, "flaky-node", None)
    head = ["Nodes", "One slow node", "Several", *(fault or "none" for fault in others)]
    return _table(head, (row(*item) for item in grouped(_of(OURS, scores), lambda found: found.case.size).items()))


def _misses(scores: Sequence[Score]) -> str:
    rows = []
    for cell, group in _cells(scores).items():
        if not all(found.exact for found in _of(OURS, group)):
            peer = max((m for m in METHODS if m != OURS), key=lambda m: sum(x.exact for x in _of(m, group)))
            best = f"{peer} {_exact(_of(peer, group))}" if any(x.exact for x in _of(peer, group)) else "0%"
            rows.append([cell.size, cell.fault or "none", cell.count, _exact(_of(OURS, group)), best])
    return _table(["Nodes", "Fault", "Count", OURS, "Best peer"], rows)


def _slower(comparisons: Sequence[Comparison]) -> str:
    def row(peer: str, group: Sequence[Comparison]) -> list[object]:
        lost = [each for each in group if max(each.ratios) > 1]
        large = dict.fromkeys((each.cell.fault or "none").partition(",")[0] for each in lost if each.cell.size >= 64)
        worst = max((max(each.ratios) for each in group), default=0)
        return [peer, f"{len(lost)} of {len(group)}", f"{worst:.1f} times", ", ".join(large) or "-"]

    head = ["Peer", "Cells", "Our time at worst", "From 64 nodes, faster for"]
    return _table(head, (row(*item) for item in grouped(comparisons, lambda each: each.peer).items()))
