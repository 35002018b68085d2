"""Whether a node runs a job, and whether its peers or its scheduler confirm that it is down."""

import asyncio
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from gpufleet.errors import GpufleetError, Refused, Unreachable, is_jump_failure
from gpufleet.findings.model import Finding
from gpufleet.remote.slurm.login import SlurmNode
from gpufleet.remote.ssh.host import SshHost
from gpufleet.remote.ssh.pool import SshPool
from gpufleet.state.access import GPU_PROCESSES, SSH_PORT

MOST_PEERS = 3
_ANSWER_SECONDS = 15
# nvidia-smi fails after a driver upgrade, while jobs that began before it run on.
_BOOT_AND_JOBS = f"""\
echo "boot $(cat /proc/sys/kernel/random/boot_id)"
{GPU_PROCESSES} || {{ sudo -n true && sudo=sudo; $sudo find /proc/[0-9]*/fd -lname /dev/nvidia-uvm | cut -d/ -f3; }}
"""
_SSH_BANNER = "timeout 5 bash -c 'read -r _ </dev/tcp/$0/{port}' {address}"


@dataclass(frozen=True)
class Condition:
    busy: bool = False
    down: Finding | None = None
    """Set if its peers or its scheduler have lost it."""
    idle_peers: Sequence[str] = ()
    """A few nodes that it could be tested with."""
    boot_id: str | None = None
    has_scheduler: bool = False
    lacks_worker: bool = False
    """It is a SlurmCluster's VM that Slurm does not know, as when it has too few GPUs for a worker's pod."""


def slurm_condition(name: str, nodes: Sequence[SlurmNode]) -> Condition:
    if not (node := next((it for it in nodes if it.name == name), None)):
        raise GpufleetError(f"Slurm has no node {name!r}.")
    is_down = "*" in node.state or node.state.startswith("down")
    idle = [it.name for it in nodes if it.idle and it.usable and it.gpus == node.gpus and it is not node]
    return Condition(
        busy=node.busy or node.state.startswith(("draining", "failing", "comp")),
        down=Finding.of("node-unavailable", node.condition, node=name, variant="slurm") if is_down else None,
        idle_peers=idle[:MOST_PEERS],
        has_scheduler=True,
    )


async def ssh_condition(pool: SshPool, hosts: Mapping[str, SshHost], node: str, login_seconds: float) -> Condition:
    """Raises Unreachable unless the node answers, or its peers answer and cannot reach it either."""

    async def ask(host: SshHost) -> list[str]:
        if login_seconds:
            await pool.wait_until_reachable(host, login_seconds)
        return (await pool.run(host, _BOOT_AND_JOBS, timeout=2 * _ANSWER_SECONDS)).stdout.splitlines()

    names = list(hosts)
    after = names.index(node) + 1
    peers = [*names[after:], *names[: after - 1]][:MOST_PEERS]
    asking = {name: asyncio.ensure_future(ask(hosts[name])) for name in (node, *peers)}
    try:
        # A new firewall rule takes a while to work. Once one host answers, the others get only a little longer.
        for first in asyncio.as_completed(asking.values()):
            with suppress(Unreachable):
                await first
                break
        await asyncio.wait([asking[node]], timeout=_ANSWER_SECONDS)
        await asyncio.wait(asking.values(), timeout=2)
    finally:
        for task in asking.values():
            task.cancel()
        results = dict(zip(asking, await asyncio.gather(*asking.values(), return_exceptions=True), strict=True))
    answers = {name: lines for name, lines in results.items() if isinstance(lines, list)}
    if node not in answers:
        error = results[node] if isinstance(results[node], Unreachable) else Unreachable("it gave no answer in time")
        if isinstance(error, Refused) or is_jump_failure(error):
            raise Unreachable(f"{node} cannot be asked: {error}")
        return Condition(down=await _lost_by_peers(pool, hosts[node], [hosts[name] for name in answers], str(error)))
    busy = {name for name, lines in answers.items() if any(line.strip().isdigit() for line in lines)}
    boot_id = next((line.removeprefix("boot").strip() for line in answers[node] if line.startswith("boot ")), None)
    return Condition(node in busy, None, [name for name in answers if name not in {node, *busy}], boot_id or None)


async def _lost_by_peers(pool: SshPool, host: SshHost, peers: Sequence[SshHost], cause: str) -> Finding:
    def read_banner(other: SshHost) -> str:
        address = shlex.quote(other.private_address or other.address)
        return _SSH_BANNER.format(address=address, port=other.port or SSH_PORT)

    # A peer that cannot reach its own SSH server in this way does not count.
    scripts = {
        peer: f"{read_banner(peer)} || exit; if {read_banner(host)}; then echo up; else echo down; fi" for peer in peers
    }
    replies = await asyncio.gather(*(pool.run(peer, script, timeout=30) for peer, script in scripts.items()))
    if {reply.stdout.strip() for reply in replies} - {""} != {"down"}:
        raise Unreachable(f"{host.name} does not answer this machine, and no peer confirms that it is down: {cause}")
    return Finding.of("unreachable", "Neither this machine nor its peers reach it.", node=host.name, evidence=[cause])
