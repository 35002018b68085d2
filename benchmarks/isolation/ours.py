"""The product's `validate`, with its default settings, scored from the findings that a user would read."""

import asyncio

from benchmarks.isolation.cases import BOARD, Answer, Cluster, Scope
from benchmarks.isolation.clock import LAUNCH_SECONDS, Result
from benchmarks.isolation.launcher import ModelLauncher
from gpufleet.findings.codes import codes
from gpufleet.health.outcome import Outcome
from gpufleet.health.runner import validate
from gpufleet.spec.hardware import Hardware
from gpufleet.spec.validation import ValidatorSettings

HARDWARE = Hardware(gpu=BOARD.gpu, gpus_per_node=BOARD.gpus, nics_per_node=BOARD.nics, nic_gbps=BOARD.nic_gbps)
_SCOPES: dict[str, Scope] = {
    "switch": "switch",
    "uplink": "uplink",
    "link": "link",
    "cluster": "cluster",
    "either": "unknown",
    "erratic": "unknown",
}


def gpufleet(cluster: Cluster) -> Result:
    first, timed_out = _run(cluster, LAUNCH_SECONDS[0])
    if not timed_out:
        return first
    # The wait for a node that has hung before depends on how long a launch takes.
    results = [first, *(_run(cluster, launch)[0] for launch in LAUNCH_SECONDS[1:])]
    worst = next((result for result in results if not cluster.is_exact(result.answer)), first)
    return Result(
        worst.answer,
        tuple(result.seconds[at] for at, result in enumerate(results)),
        worst.rounds,
    )


def answer_of(outcome: Outcome) -> Answer:
    validation = outcome.validation
    untestable = {found.node or "" for found in validation.findings if found.code in ("unreachable", "gpus-busy")}
    culprits = outcome.isolation.culprits if outcome.isolation else ()
    shared = tuple((_SCOPES[found.kind], frozenset(found.nodes)) for found in culprits if found.kind in _SCOPES)
    nodes = frozenset({*validation.bad_nodes, *untestable})
    if validation.verdict != "pass" and not nodes and not shared:
        return Answer(shared=(("unknown", frozenset()),))
    return Answer(nodes, shared)


def _run(cluster: Cluster, launch_seconds: float) -> tuple[Result, bool]:
    launcher = ModelLauncher(cluster.fabric(), cluster.names, launch_seconds, cluster.case.software)
    outcome = asyncio.run(
        validate(
            launcher, HARDWARE, ValidatorSettings(), progress=lambda _: None, clock=launcher, topology=cluster.topology
        )
    )
    clock, causes = launcher.clock, {found.code for found in outcome.validation.findings if found.severity != "warning"}
    culprits = [
        found for found in (outcome.isolation.culprits if outcome.isolation else ()) if found.kind != "unproven"
    ]
    by_host_checks = any(code == "unreachable" or codes()[code].source == "host" for code in causes)
    if "port-errors" in causes or not (culprits or by_host_checks):
        seconds, rounds = clock.seconds, clock.rounds
    else:
        rounds = max((found.round for found in culprits), default=0)
        seconds = launcher.after_rounds[rounds - 1] if rounds else launcher.after_host_checks[0]
    return Result(answer_of(outcome), seconds, rounds), launcher.timed_out
