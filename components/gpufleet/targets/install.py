"""Installs the tools that validation needs, on VMs that gpufleet created."""

import asyncio
from collections.abc import Collection, Iterable, Sequence
from importlib.resources import files
from typing import TYPE_CHECKING

from gpufleet.errors import Unreachable
from gpufleet.findings.model import Finding
from gpufleet.remote.ssh.host import SshHost
from gpufleet.spec.node_controls import Timeouts
from gpufleet.state.install import InstallSettings

if TYPE_CHECKING:
    from gpufleet.remote.ssh.pool import SshPool
    from gpufleet.targets.base import ValidationOptions

APT_LOCK_SHARE = 0.5
"""The share of `timeouts.setup_seconds` that may be spent waiting for apt's lock."""
_QUERY_SECONDS = 60


def install_functions(timeouts: Timeouts) -> str:
    """Returns the shell functions of install.sh, to put before a script that calls them."""
    functions = files(__package__).joinpath("install.sh").read_text()
    return f"lock_seconds={int(timeouts.setup_seconds * APT_LOCK_SHARE)}\n{functions}"


def error_summary(stderr: str) -> str:
    """Returns the last lines that a failed script printed, as one line."""
    # sudo prints this before every command on a node whose own name is not in its DNS.
    lines = [line for line in stderr.strip().splitlines() if not line.startswith("sudo: unable to resolve host")]
    return " ".join(lines[-3:])


async def install_test_tools(
    pool: "SshPool",
    hosts: Sequence[SshHost],
    settings: InstallSettings,
    problems: Iterable[Finding],
    options: "ValidationOptions",
    proven: Collection[str],
) -> list[Finding]:
    """Installs what the tests need, skipping nodes in `problems`. `proven` has the ids of the nodes that have passed.

    Returns `problems`, and one more for each node that cannot be tested because its install failed. Call it after the
    startup script, which may bring its own Docker, MPI or PyTorch.
    """
    problems = list(problems)
    skipped = {problem.node for problem in problems}
    hosts = [host for host in hosts if host.name not in skipped]
    allowed = [host for host in hosts if settings.was_created(host.name)]
    functions = install_functions(settings.timeouts)
    query = f"{functions}has_container_tools || echo lacks-container-tools"
    if lacking := [host for host, output in await _query(pool, allowed, query) if "lacks-container-tools" in output]:
        lacking, has_mpi = await _lacking_containers(pool, hosts, lacking)
        if lacking and (not has_mpi or await _wants_image(pool, hosts, lacking, options, proven)):
            options.progress(f"installing Docker and NVIDIA's container toolkit on {len(lacking)} nodes")
            failures = await asyncio.gather(
                *(_install_container_tools(pool, host, settings.timeouts) for host in lacking)
            )
            problems += [failure for failure in failures if failure and not has_mpi]
    if options.settings.includes("full"):
        # Where this fails, the storage check says that fio is missing.
        script = f"umask 022\n{functions}install_package fio fio"
        await _query(pool, allowed, script, settings.timeouts.setup_seconds, root=True)
    return problems


async def _lacking_containers(
    pool: "SshPool", hosts: Sequence[SshHost], without_tools: Sequence[SshHost]
) -> tuple[list[SshHost], bool]:
    """Returns the nodes that cannot give a container their GPUs, and whether all nodes can run nccl-tests without."""
    from gpufleet.remote.discovery import NodeSoftware, discovery_script

    found = {
        host.name: NodeSoftware.read(text) for host, text in await _query(pool, hosts, discovery_script(None, None))
    }
    # The nodes of one test need the same MPI and NCCL, so one node that differs puts them all in containers.
    kinds = {software.tools.kind if software.tools else None for software in found.values()}
    # With CDI, a container gets its GPUs without the toolkit's hook.
    lacking = [host for host in without_tools if host.name in found and not found[host.name].cdi]
    return lacking, len(kinds) == 1 and None not in kinds


async def _wants_image(
    pool: "SshPool",
    hosts: Sequence[SshHost],
    lacking: Sequence[SshHost],
    options: "ValidationOptions",
    proven: Collection[str],
) -> bool:
    """Says whether to install Docker only for PyTorch. A node that has passed gets it only if a level is asked for."""
    from gpufleet.remote.workers.pytorch import FIND_SECONDS, PyTorch, find_pytorch_script, read_pytorch

    if not options.settings.level and any(host.id in proven for host in lacking):
        return False
    if options.settings.container_image:
        return True
    found = [read_pytorch(text) for _, text in await _query(pool, hosts, find_pytorch_script(), FIND_SECONDS)]
    kinds = {each.kind if isinstance(each, PyTorch) else None for each in found}
    return len(kinds) != 1 or None in kinds


async def _install_container_tools(pool: "SshPool", host: SshHost, timeouts: Timeouts) -> Finding | None:
    script = f"set -euo pipefail\numask 022\n{install_functions(timeouts)}install_container_tools"
    try:
        done = await pool.run(host, script, timeout=timeouts.setup_seconds, root=True)
    except Unreachable as error:
        cause = f"installing Docker and NVIDIA's container toolkit did not finish: {error}"
    else:
        if not done.status:
            return None
        cause = error_summary(done.stderr)
    return Finding.of("no-test-tools", f"It cannot run the tests: {cause}", node=host.name, variant="install")


async def _query(
    pool: "SshPool", hosts: Sequence[SshHost], script: str, seconds: float = _QUERY_SECONDS, *, root: bool = False
) -> list[tuple[SshHost, str]]:
    """Returns each host's output. Unreachable hosts are left out, since the validation reports them."""

    async def output(host: SshHost) -> str | None:
        try:
            return (await pool.run(host, script, timeout=seconds, root=root)).stdout
        except Unreachable:
            return None

    outputs = await asyncio.gather(*map(output, hosts))
    return [(host, text) for host, text in zip(hosts, outputs, strict=True) if text is not None]
