"""Runs the host script on all nodes at once, and finds those that cannot be given GPU work."""

import math
from collections.abc import Iterator, Mapping, Sequence

from gpufleet.findings.model import Finding
from gpufleet.health.clock import Clock
from gpufleet.health.hardware.fabric import candidates
from gpufleet.health.hardware.facts import HostFacts, read_facts
from gpufleet.health.hardware.script import host_script
from gpufleet.remote.launcher import Launcher
from gpufleet.wording import printable

_START_UP_SECONDS = 60
_AMD_DRIVER_SECONDS = 180
"""As long as Crusoe's own validation of MI355X nodes waits for it."""
JUST_BOOTED_SECONDS = 300
_POLL_SECONDS = 2


async def collect_facts(
    launcher: Launcher, clock: Clock, nodes: Sequence[str], timeout: float, *, waits: bool = True
) -> tuple[dict[str, HostFacts], dict[str, str]]:
    """Returns the facts of each node that answered, and for each other node the reason.

    If it `waits`, a node that has just booted gets a little time to bring up its driver, ports and NVLink fabric.
    """
    facts: dict[str, HostFacts] = {}
    lost: dict[str, str] = {}
    script = host_script(launcher.nccl_env)
    started = clock.now()
    while True:
        for node, output in zip(nodes, await launcher.execute(nodes, script, timeout), strict=True):
            found = read_facts(output.text, timed_out=output.status is None)
            if output.lost or not found.hostname:
                lost[node] = output.lost.get(node) or f"{node} ran no script: {printable(output.text)[-200:]}"
                facts.pop(node, None)
            else:
                facts[node] = found
        limits = {node: min(timeout, seconds) for node, found in facts.items() if (seconds := start_up_seconds(found))}
        # Each look at the clock is in the recording, and a replay must make the same ones.
        waited = clock.now() - started if waits and limits else math.inf
        nodes = [node for node, limit in limits.items() if waited <= limit]
        if not nodes:
            return facts, lost
        await clock.sleep(_POLL_SECONDS)


def start_up_seconds(facts: HostFacts) -> float:
    """Returns how long a node is waited for, or 0 if it is not starting."""
    if facts.uptime_seconds >= JUST_BOOTED_SECONDS:
        return 0
    if facts.amd and facts.driver == "failed":
        return _AMD_DRIVER_SECONDS
    states = {port.state for port in candidates(facts)} | {gpu.values.get("fabric.state") for gpu in facts.gpus}
    return _START_UP_SECONDS if states & {"INIT", "ARMED", "In Progress"} else 0


def find_busy(nodes: Mapping[str, HostFacts]) -> Iterator[Finding]:
    """Yields a finding for each node whose GPUs are in use or split with MIG."""
    for node, facts in nodes.items():
        if facts.cut_off_at:
            continue
        if facts.processes:
            message = "Its GPUs are in use, so it was left alone."
            yield Finding.of("gpus-busy", message, node=node, evidence=facts.processes[:8])
        elif facts.processes is None and facts.driver == "ok":
            message = "nvidia-smi would not say whether its GPUs are in use, so it was left alone."
            yield Finding.of("gpus-busy", message, node=node)
        elif facts.uses_mig:
            yield Finding.of("mig-enabled", node=node)


def find_duplicates(nodes: Mapping[str, HostFacts]) -> Iterator[Finding]:
    """Yields a finding for each second name of a machine, which would slow itself down if tested under both."""
    first: dict[tuple[str, ...], str] = {}
    for node, facts in nodes.items():
        if facts.gpu_uuids and (other := first.setdefault((facts.hostname, *facts.gpu_uuids), node)) != node:
            yield Finding.of("same-machine", f"It is the same machine as {other}.", node=node)
