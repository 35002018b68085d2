"""Prints a status on one screen."""

import shutil
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime

import typer
from pydantic_core import to_json

from gpufleet.health.report.timeline import utc_text
from gpufleet.history.model import Incident
from gpufleet.history.timeline import codes_of
from gpufleet.masking import mask
from gpufleet.status.model import ClusterStatus, NodeStatus, Status
from gpufleet.wording import counted, grouped, printable, some_of

_SCREEN_LINES, _LEAST_TABLE_LINES = 23, 4
_COLOURS = {
    "good": "green",
    "bad": "red",
    "missing": "red",
    "unknown": "yellow",
    "unproven": "yellow",
    "not read": "yellow",
}
_LABEL_WIDTH = 13
_UNITS = {"d": 86400, "h": 3600, "min": 60}

Line = tuple[str, str]
"""A label and its text."""


def show_status(status: Status, *, as_json: bool) -> None:
    if as_json:
        typer.echo(to_json(status, indent=2))
        return
    # Piped output keeps whole messages, for grep.
    width = shutil.get_terminal_size().columns if _is_terminal() else 2000
    for label, text in screen(status):
        line = printable(mask(f"{label:<{_LABEL_WIDTH}}{text}" if label else text)).replace("\n", " ")
        line = line if len(line) <= width else line[: width - 3] + "..."
        typer.echo(typer.style(line[: len(label)], fg=_COLOURS.get(label.lower()), bold=True) + line[len(label) :])


def screen(status: Status) -> list[Line]:
    """Every kind of trouble gets a line before any gets a second."""
    table = _table(status)
    sections = [section for section in _sections(status) if section]
    end = [("watcher", _watchers(status)), (status.health.upper(), _summary(status))]
    room = [1] * len(sections)
    spare = _SCREEN_LINES - len(end) - len(sections) - 1
    if len(table) > (most := max(spare, _LEAST_TABLE_LINES)):
        table[most - 1 :] = [("", f"and {counted(len(table) - most + 1, 'more cluster')}, which --json lists")]
    spare -= len(table)
    while spare > 0 and (short := [n for n, section in enumerate(sections) if room[n] < len(section)][:spare]):
        for n in short:
            room[n] += 1
        spare -= len(short)
    lines = [line for section, most in zip(sections, room, strict=True) for line in _first(section, most)]
    return [*table, ("", ""), *lines, *end]


def age(now: datetime, then: datetime) -> str:
    seconds = max((now - then).total_seconds(), 0)
    unit, size = next(((unit, size) for unit, size in _UNITS.items() if seconds >= 2 * size), ("s", 1))
    return f"{seconds // size:.0f} {unit}"


def _is_terminal() -> bool:
    return sys.stdout.isatty()


def _first(section: Sequence[Line], most: int) -> list[Line]:
    *lines, (label, text) = section[:most]
    return [*lines, (label, f"(+{len(section) - most:,} more) {text}" if section[most:] else text)]


def _table(status: Status) -> list[Line]:
    def row(cluster: ClusterStatus) -> list[str]:
        test = (cluster.verdict or "none") + (f", {age(status.at, cluster.tested_at)} ago" if cluster.tested_at else "")
        states = Counter(node.state for node in cluster.nodes)
        nodes = f"{states['good']:,} of {len(cluster.nodes):,}"
        cost = "-" if cluster.kind == "external" else _dollars(cluster.hourly_usd)
        return [cluster.name, cluster.kind, cluster.health, test, nodes, cost]

    worst_first = sorted(status.clusters, key=lambda cluster: ("bad", "unknown", "good").index(cluster.health))
    rows = [["cluster", "kind", "now", "last test", "good nodes", "an hour"], *map(row, worst_first)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [("", "  ".join(map(str.ljust, cells, widths))) for cells in rows]


def _sections(status: Status) -> list[list[Line]]:
    clusters = status.clusters
    nodes = [node for cluster in clusters for node in cluster.nodes]

    def section(label: str, chosen: Callable[[NodeStatus], object], why: Callable[[NodeStatus], str]) -> list[Line]:
        # Failures of one kind differ in their details, and share a line.
        alike = grouped(filter(chosen, nodes), lambda node: node.codes[:1] if label == "bad" else why(node))
        return [(label, _names(own) + (f": {why(own[0])}" if why(own[0]) else "")) for own in alike.values()]

    def of_state(state: str) -> list[Line]:
        return section(state, lambda node: node.state == state, lambda node: node.reason)

    incidents = sorted(
        (it for cluster in clusters for it in cluster.incidents), key=lambda it: it.state != "needs-person"
    )
    return [
        [
            ("not read", line)
            for line in dict.fromkeys([*status.not_read, *(x for it in clusters for x in it.not_read)])
        ],
        [("problem", problem.text) for cluster in clusters for problem in cluster.problems],
        *map(of_state, ("bad", "missing", "unknown", "unproven")),
        section("maintenance", lambda node: node.maintenance, _maintenance),
        section("cordoned", lambda node: node.cordoned is not None, lambda node: node.cordoned or ""),
        *map(of_state, ("quarantined", "stopped")),
        section("spare", lambda node: node.spare, lambda node: "ready" if node.state == "good" else node.state),
        [("incident", _incident(it, status.at)) for it in incidents],
        [("repeats", some_of(f"{it.node} ({it.incidents} incidents)" for it in status.repeat_offenders))]
        * bool(status.repeat_offenders),
        _next_steps(nodes),
        [("not asked", line) for line in dict.fromkeys(line for it in clusters for line in it.not_asked)],
    ]


def _next_steps(nodes: Sequence[NodeStatus]) -> list[Line]:
    states = {node.state for node in nodes}
    steps = ["`gpufleet repair NODE` for a bad or missing node"] if states & {"bad", "missing"} else []
    steps += ["`gpufleet validate` for an unproven node"] if "unproven" in states else []
    return [("next", ", and ".join(steps))] if steps else []


def _incident(incident: Incident, now: datetime) -> str:
    what = ", ".join(filter(None, (incident.state, codes_of(incident)))) + (
        f": {incident.note}" if incident.note else ""
    )
    return f"#{incident.id} {incident.node or incident.group}, {age(now, incident.opened_at)} old, {what}"


def _names(nodes: Sequence[NodeStatus]) -> str:
    return some_of((node.name for node in nodes), 2 if nodes[3:] else 3)


def _maintenance(node: NodeStatus) -> str:
    assert node.maintenance
    due = node.maintenance.due
    when = "under way" if node.maintenance.under_way else f"due {utc_text(due)} UTC" if due else "due"
    return ", ".join(filter(None, (when, node.maintenance.detail)))


def _watchers(status: Status) -> str:
    if alive := [watcher for watcher in status.watchers if watcher.alive]:
        others = [cluster.name for cluster in status.clusters if not cluster.watched]
        which = some_of((f"pid {it.pid} on {it.host}" for it in alive), 2)
        return f"alive, {which}" + (f". Not watched: {some_of(others)}" if others else "")
    if status.watchers:
        return f"none is alive. The last was seen {age(status.at, status.watchers[0].at)} ago"
    return "unknown" if status.not_read else "none on this machine"


def _summary(status: Status) -> str:
    states = Counter(node.state for cluster in status.clusters for node in cluster.nodes)
    parts = [f"{states[state]:,} {state}" for state in ("bad", "missing", "unknown", "unproven") if states[state]]
    parts += [counted(count, "open incident")] if (count := sum(len(it.incidents) for it in status.clusters)) else []
    parts += [f"{_dollars(status.hourly_usd)} an hour"] if status.hourly_usd is not None else []
    simulated = " (simulated)" if any(cluster.simulated for cluster in status.clusters) else ""
    return ", ".join([counted(states.total(), "node"), *parts]) + simulated


def _dollars(usd: float | None) -> str:
    return "unknown" if usd is None else f"${usd:,.2f}"
