"""Begins the pull of the tests' image on new VMs, so that it goes on during their set-up and host checks."""

import asyncio
import shlex
from collections.abc import Sequence
from contextlib import suppress

from gpufleet.errors import Unreachable
from gpufleet.remote.bash import quote_word
from gpufleet.remote.containers.engines import PULL_SECONDS
from gpufleet.remote.containers.images import image_for
from gpufleet.remote.containers.room import BEING_PULLED, SHORT, docker_room_script
from gpufleet.remote.mpi.tools import FIND_TOOLS
from gpufleet.remote.ssh.host import SshHost
from gpufleet.remote.ssh.pool import SshPool
from gpufleet.remote.workers.pytorch import find_pytorch_script
from gpufleet.state.access import LOGINS_AT_ONCE
from gpufleet.state.setup import SetupInputs

LEAST_FREE_GIB = 50
"""With less, the image could take the room that the script needs, as before it moves Docker to a larger disk."""
_ANSWER_SECONDS = 15
_ASK = "timeout 10 nvidia-smi --query-gpu=name,driver_version --format=csv,noheader"
_DOCKER_IS_READY = """\
if command -v cloud-init; then cloud-init status --wait; fi
command -v docker || exit
"""


async def pull_on_new_nodes(pool: SshPool, old: SetupInputs | None, new: SetupInputs) -> None:
    if not new.live:
        return
    known = {node.id for node in old.access.nodes} if old else set()
    skipped = {problem.node for problem in new.earlier_problems}
    fresh = {node.name: node.pool for node in new.access.in_service() if node.id not in known and node.host_key}
    hosts = [host for host in new.access.hosts(direct=True) if host.name in fresh and host.name not in skipped]
    hosts = [host for host in hosts if new.installer.was_created(host.name)]
    await asyncio.gather(
        *(
            pull_ahead(pool, [host for host in hosts if fresh[host.name] == name], new.installer.image)
            for name, machine in [(None, new.machine), *new.machines.items()]
            if machine.gpus
        )
    )


async def pull_ahead(pool: SshPool, hosts: Sequence[SshHost], image: str | None) -> None:
    """Takes the nodes of one pool, and returns once their pulls have begun. Any failure is left to the validation."""
    if not hosts:
        return
    room = docker_room_script("docker", LEAST_FREE_GIB)
    script = f'{_DOCKER_IS_READY}short=$(\n{room})\n[[ $short == "{SHORT}"* ]] && exit\n'
    if not image:
        gpu, _, driver = (await _ask(pool, hosts[0], _ASK)).partition("\n")[0].partition(", ")
        if not driver[:1].isdecimal():
            return
        image = image_for(gpu, [driver])
        script += f"found=$(\n{FIND_TOOLS}{find_pytorch_script()})\n"
        script += 'grep -q "^tests " <<<"$found" && grep -q "^pytorch " <<<"$found" && exit\n'
    script += f": >{BEING_PULLED}\ntimeout {PULL_SECONDS} docker pull -q {shlex.quote(image)}\nrm {BEING_PULLED}\n"
    detached = f"setsid bash -c {quote_word(script)} </dev/null >/dev/null 2>&1 &"
    logins = asyncio.Semaphore(LOGINS_AT_ONCE)

    async def begin(host: SshHost) -> None:
        async with logins:
            await _ask(pool, host, detached)

    await asyncio.gather(*map(begin, hosts))


async def _ask(pool: SshPool, host: SshHost, script: str) -> str:
    with suppress(Unreachable):
        return (await pool.run(host, script, timeout=_ANSWER_SECONDS, root=True)).stdout
    return ""
