"""Turns what the search found into findings."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from statistics import median

from gpufleet.findings.model import Finding
from gpufleet.nccl.isolate.probes import Culprit, Reading
from gpufleet.nccl.isolate.state import SearchState
from gpufleet.wording import counted, printable, some_of

_LISTED = 8


def findings_of(search: SearchState, port_names: Mapping[str, Sequence[str]]) -> Iterator[Finding]:
    def shown(readings: Sequence[Reading]) -> list[str]:
        return [describe_reading(found, port_names, search.history.reference) for found in readings[:_LISTED]]

    for culprit in search.culprits:
        ports = " and ".join(port_names[culprit.nodes[0]][port] for port in culprit.ports)
        code, message = _describe(culprit, ports)
        if culprit.kind == "uplink" and culprit.nodes[0] in search.contention.bottleneck:
            message = f"These nodes slow each other when they send to the rest at once: {some_of(culprit.nodes, 32)}."
        if message and code in ("bad-switch", "bad-uplink"):
            message += _cloud_ids(culprit, search)
        node = culprit.nodes[0] if len(culprit.nodes) == 1 and culprit.kind not in ("unproven", "cluster") else None
        blame = Finding.of(
            code,
            message,
            node=node,
            evidence=(*_port_by_port(culprit, search.readings, port_names), *shown(culprit.readings)),
            severity="inconclusive" if code == "one-of-two" and len(culprit.readings) == 1 else None,
            variant="no-partner" if code == "not-proven" else None,
        )
        causes = _from_logs(culprit.readings, node)
        # That its tests fail says less than why, and would advise a new node for a wrong setting.
        yield from (*causes, blame) if code == "node-failed" else (blame, *causes)
    yield from _shared_uplinks(search)
    if search.noise.is_too_great:
        yield Finding.of(
            "too-noisy", f"Repeats of one test vary by {search.noise.greatest:.0%}, so no speed is judged."
        )
    if readings := search.unexplained:
        yield Finding.of("not-repeated", evidence=shown(readings))
        yield from _from_logs(readings, None)
    swept = [found for found in search.failed_once if found.probe.kind == "sweep" and found.outcome == "ran"]
    if is_shared := len(swept) > 1:
        # The sweep's steps can load an uplink more than any round of pairs did.
        who = some_of([node for node in search.nodes if any(node in found.probe.nodes for found in swept)], 32)
        message = f"These nodes were slow while all exchanged data at once, and passed in pairs: {who}."
        yield Finding.of("shared-uplinks", message, evidence=shown(swept))
    if readings := [found for found in search.failed_once if not (is_shared and found in swept)]:
        message = f"{counted(len(readings), 'test')} failed once and passed when repeated, so no node is blamed."
        yield Finding.of("failed-once", message, evidence=shown(readings))


def _shared_uplinks(search: SearchState) -> Iterator[Finding]:
    runs, remaining = search.contention.shown_by, set(search.remaining)
    bottleneck = [node for node in search.contention.bottleneck if node in remaining]
    # A bottleneck that was blamed has a finding of its own.
    if runs and (bottleneck or not search.contention.bottleneck):
        share = median(loaded.speed / apart.speed for loaded, apart in runs)
        message = f"Pairs that ran at once kept {share:.0%} of their speed, so they were tested in turns."
        if bottleneck:
            message += f" The full uplink is between these nodes and the rest: {some_of(bottleneck, 32)}."
        evidence = [
            f"{' + '.join(loaded.probe.nodes)}: {loaded.speed:.1f} GB/s among the others, and {apart.speed:.1f} apart"
            for loaded, apart in runs[:_LISTED]
        ]
        yield Finding.of("shared-uplinks", message, evidence=evidence)


def _describe(culprit: Culprit, ports: str) -> tuple[str, str | None]:
    who, count = some_of(culprit.nodes, 32), len(culprit.nodes)
    outcomes = {reading.outcome for reading in culprit.readings}
    if outcomes == {"unlaunched"}:
        return "cannot-launch", f"A test could not start on {who}. That says nothing about the hardware."
    if culprit.kind in ("inside", "node"):
        return _describe_node(culprit, ports)
    slow = "slow" if outcomes == {"ran"} else "failing"
    at_port = f" on port {ports}" if ports else ""
    if culprit.kind == "cluster":
        alone = culprit.readings[0].probe.kind == "inside"
        what = "Every node alone" if alone else "Every pair of nodes"
        code = "cluster-slow" if slow == "slow" else "cluster-failed"
        if count == 1:
            return code, f"Tests of {who} are {slow}. With no node to compare it with, the cause may be a setting."
        return code, f"{what} is {slow}{at_port}, so no single node is to blame."
    return {
        "flaky": ("flaky-node", f"It is {slow} in some tests and not in others."),
        "lossy": ("packet-loss", None),
        "switch": ("bad-switch", f"Port {ports} is slow on {count} nodes, which points to a switch: {who}."),
        "uplink": ("bad-uplink", f"These nodes pass with each other, but are {slow} with all the rest: {who}."),
        "link": ("bad-link", f"Traffic between these two is always {slow}, though each passes with others: {who}."),
        "either": ("one-of-two", f"One of these two, or the path between them, is {slow}{at_port}: {who}."),
        "erratic": ("erratic-fabric", None),
        "unproven": ("not-proven", f"There was no healthy partner to test the network of {who}."),
    }[culprit.kind]


def _cloud_ids(culprit: Culprit, search: SearchState) -> str:
    """Names the switch group by the id that the cloud's support knows it by, if the topology has it."""
    paths = {search.topology.get(node, ()) for node in culprit.nodes}
    shared = tuple(ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, zip(*paths, strict=False)))
    others = {search.topology.get(node, ()) for node in search.nodes} - paths
    # A wider group is not the place of a leaf switch, nor of an uplink that others under it do not need.
    is_wider = len(paths) > 1 and (culprit.kind == "switch" or any(path[: len(shared)] == shared for path in others))
    if not shared or is_wider:
        return ""
    text = f" The cloud's id for their switch group is {printable(shared[-1])}."
    if culprit.kind == "uplink" and len(others) == 1 and (other := others.pop()):
        text += f" The rest are all in {printable(other[-1])}, so the fault may be at either end."
    return text


def _describe_node(culprit: Culprit, ports: str) -> tuple[str, str | None]:
    outcomes = {reading.outcome for reading in culprit.readings}
    where = "on its own" if culprit.kind == "inside" else "across the network"
    if "hung" in outcomes:
        return "node-hung", f"NCCL tests {where} never end."
    if outcomes != {"ran"}:
        return "node-failed", f"NCCL tests {where} fail."
    if culprit.kind == "inside":
        return "nvlink-slow", None
    if ports:
        return "slow-port", f"Port {ports} is slow, although it reports its full rate."
    return "slow-node", None


def _from_logs(readings: Sequence[Reading], node: str | None) -> Iterator[Finding]:
    """Yields one finding of each kind. The host that prints an error may not be at fault, so `node` replaces it."""
    readings = [reading for reading in readings if reading.outcome != "unlaunched"]
    first = {
        found.code: found for reading in reversed(readings) for found in reading.findings if found.severity == "fail"
    }
    if "tcp-fallback" in first:
        # NCCL names its network only in a process's first test. The later ones show just the lack of GPUDirect.
        first.pop("no-gpudirect", None)
    yield from (found.model_copy(update={"node": node}) for found in first.values())


def _port_by_port(culprit: Culprit, readings: Sequence[Reading], names: Mapping[str, Sequence[str]]) -> Iterator[str]:
    node = culprit.nodes[0]
    speeds: dict[str, float] = {}
    for reading in readings if culprit.ports else ():
        if reading.probe.kind == "port" and node in reading.probe.nodes:
            speeds.setdefault(names[node][reading.probe.ports[reading.probe.nodes.index(node)]], reading.speed)
    if speeds:
        yield f"{node}, port by port, in GB/s: " + ", ".join(f"{name} {speed:.1f}" for name, speed in speeds.items())


def describe_reading(reading: Reading, port_names: Mapping[str, Sequence[str]], pair_reference: float = 0) -> str:
    nodes = " + ".join(reading.probe.nodes) if len(reading.probe.nodes) < 3 else some_of(reading.probe.nodes, _LISTED)
    if reading.probe.ports:
        nodes = " + ".join(f"{node} {port_names[node][port]}" for node, port in reading.probe.ends)
    causes = ", ".join(dict.fromkeys(found.code for found in reading.findings))
    if not reading.finished:
        return f"{nodes}: {reading.outcome} after {reading.seconds:.0f} s. {reading.error_line or causes}".strip()
    if causes:
        nodes += f" ({causes})"
    healthy = pair_reference if reading.probe.is_pair and pair_reference >= (reading.floor or 0) else reading.expected
    against = f" against {_speed(healthy)} for healthy nodes" if healthy else ""
    losses = f", and {reading.lost_share:.1%} of the data was lost and sent again" if reading.lost_share else ""
    return f"{nodes}: {_speed(reading.speed)} GB/s{against}{losses}"


def _speed(gbytes: float) -> str:
    return f"{gbytes:.1f}" if gbytes >= 1 else f"{gbytes:.2g}"
