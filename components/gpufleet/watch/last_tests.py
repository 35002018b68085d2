"""When each node of a group was last tested under load."""

import math
from datetime import datetime

from gpufleet.findings.model import Finding
from gpufleet.history.store import History
from gpufleet.watch.group import Group
from gpufleet.watch.node import WatchedNode

NEVER = -math.inf


def last_tests(group: Group, history: History) -> dict[str, float]:
    """A deploy's pass counts too."""
    deployed = dict[str, float]()
    if (last := group.subject.verdict) and last.verdict == "pass" and last.tested_at:
        deployed = dict.fromkeys(last.tested_nodes, datetime.fromisoformat(last.tested_at).timestamp())
    results, times = history.results(group.name), {}
    for name, node in group.nodes.items():
        result = results.get(name)
        own = result.at.timestamp() if result and result.node_id in (None, node.member.id) else NEVER
        times[name] = max(own, deployed.get(node.member.id or name, NEVER))
    return times


def has_joined_since_update(group: Group, node: WatchedNode) -> bool:
    """It is true only in a group that updates test."""
    id_, deployed, verdict = node.member.id, group.subject.selection.group, group.subject.verdict
    if not (id_ and deployed and verdict):
        return False
    return id_ not in verdict.tested_nodes and not any(it.id == id_ for it in deployed.nodes)


def never_tested(group: Group, history: History) -> list[Finding]:
    if group.subject.verdict and group.subject.verdict.verdict == "skipped":
        return []
    times = last_tests(group, history)
    return [
        Finding.of("never-tested", node=name)
        for name, node in group.nodes.items()
        if times[name] == NEVER and node.member.has_gpus and has_joined_since_update(group, node)
    ]
