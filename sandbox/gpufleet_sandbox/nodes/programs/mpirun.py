"""Open MPI 4's mpirun and orted. As in the real one, a launch agent starts each remote daemon, which connects back."""

import asyncio
import itertools
from collections import defaultdict
from contextlib import AsyncExitStack, suppress
from ipaddress import ip_address, ip_network
from subprocess import DEVNULL
from typing import Any

from gpufleet_sandbox.nodes.calls import Call
from gpufleet_sandbox.nodes.errors import ProgramError
from gpufleet_sandbox.nodes.jail import Process
from gpufleet_sandbox.nodes.programs.mpi_jobs import JOB, RANKS, RUNNING_JOBS, Job
from gpufleet_sandbox.nodes.programs.mpirun_args import MpirunArgs, boxed, parse_args, place_ranks
from gpufleet_sandbox.nodes.rootfs import MPI
from gpufleet_sandbox.nodes.support_files import STUB
from gpufleet_sandbox.nodes.tasks import cancel

_CALLBACK_PORT = 43171
"""The port that firewalls are checked for. Real Open MPI listens on any free high port."""
_JOB_FAMILIES = itertools.count(14411)
"""Real job ids may repeat, since a daemon finds its mpirun by address. Here it uses the id, so they are unique."""


async def mpirun(call: Call) -> int:
    args = parse_args(call)
    if args.options.has("version", "V"):
        await call.print("mpirun (Open MPI) 4.1.7rc1")
        return 0
    confirmed = all(call.environment.get(f"OMPI_ALLOW_RUN_AS_ROOT{end}") == "1" for end in ("", "_CONFIRM"))
    if not call.account.uid and not args.options.has("allow-run-as-root") and not confirmed:
        raise ProgramError(boxed("mpirun has detected an attempt to run as root. Add --allow-run-as-root."))
    if not args.command:
        raise ProgramError(boxed("mpirun could not find anything to do."))
    remote: dict[str, int] = {}
    ranks = defaultdict(list)
    for rank, host in enumerate(hosts := place_ranks(call, args)):
        local = host == call.jail.hostname or call.resolve(host) is call.guest
        ranks[0 if local else remote.setdefault(host, len(remote) + 1)].append(rank)
    _check_interfaces(call, args, across_nodes=bool(remote))

    id = str(next(_JOB_FAMILIES) << 16)
    job = RUNNING_JOBS[id] = Job(call, len(hosts), {number: asyncio.Future() for number in remote.values()})
    seconds = args.number("timeout")
    try:
        async with asyncio.timeout(seconds), AsyncExitStack() as children:
            await _start_daemons(job, id, args, remote, children)
            return await _run_ranks(job, id, args, ranks, children)
    except TimeoutError:
        message = f"The user-provided time limit for job execution has been reached:\n\n  Timeout: {seconds} seconds"
        raise ProgramError(boxed(message), 110) from None
    finally:
        job.ended.set()
        del RUNNING_JOBS[id]


async def orted(call: Call) -> None:
    mca = {call.args[at + 1]: call.args[at + 2] for at, word in enumerate(call.args[:-2]) if word.endswith("-mca")}
    job, number = RUNNING_JOBS.get(mca.get("ess_base_jobid", "")), int(mca.get("ess_base_vpid", 0))
    if not job or number not in job.daemons or job.daemons[number].done() or not connects(call, job.launcher):
        raise ProgramError(
            boxed(
                "A process or daemon was unable to complete a TCP connection\nto another process:\n"
                f"  Local host:    {call.jail.hostname}\nThis is usually caused by a firewall on the remote host."
            )
        )
    job.daemons[number].set_result(call)
    try:
        await job.ended.wait()
    finally:
        if not job.lost.done() and not job.ended.is_set():
            job.lost.set_result(number)


def connects(source: Call, target: Call, port: int = _CALLBACK_PORT) -> bool:
    """Check whether one process can open a TCP connection to the other."""
    behind_bridge = target.container is not None and not target.container.spec.host_network
    return source.jail is target.jail or (not behind_bridge and source.guest.reaches(target.guest, port))


def _check_interfaces(call: Call, args: MpirunArgs, *, across_nodes: bool) -> None:
    machine = call.guest.machine

    def matches_interface(entry: str) -> bool:
        with suppress(ValueError):
            return ip_address(machine.private_ip) in ip_network(entry, strict=False)
        return entry == machine.image.interface or (entry == "lo" and not across_nodes)

    for wanted in (args.mca.get(f"{layer}_tcp_if_include") for layer in ("oob", "btl")):
        if wanted and not any(map(matches_interface, wanted.split(","))):
            raise ProgramError(boxed(f"None of the TCP networks to be included reaches the job's hosts: {wanted}"))


def _daemon_command(job: Job, id: str, args: MpirunArgs, number: int) -> str:
    """Build the shell command that starts orted. HPC-X's build puts its own folders first in the paths."""
    settings = {"ess": "env", "ess_base_jobid": id, "ess_base_vpid": number, "ess_base_num_procs": len(job.daemons) + 1}
    settings["orte_hnp_uri"] = f"{id}.0;tcp://{job.launcher.guest.machine.private_ip}:{_CALLBACK_PORT}"
    arguments = " ".join(f'-mca {key} "{value}"' for key, value in (settings | args.mca).items())
    if args.options.has("noprefix"):
        return f" orted {arguments}"
    prefix = args.options.last("prefix") or MPI
    return (
        f"    OPAL_PREFIX={prefix} ; export OPAL_PREFIX;    PATH={prefix}/bin:$PATH ; export PATH ; "
        f"LD_LIBRARY_PATH={prefix}/lib:${{LD_LIBRARY_PATH:-}} ; export LD_LIBRARY_PATH ;"
        f"   {prefix}/bin/orted {arguments}"
    )


async def _start_daemons(job: Job, id: str, args: MpirunArgs, remote: dict[str, int], children: AsyncExitStack) -> None:
    call = job.launcher
    choices = [choice.split() for choice in args.mca.get("plm_rsh_agent", "ssh").split(":")]
    agent = next((c for c in choices if c and call.files.which(c[0], call.environment.get("PATH", ""), call.cwd)), None)
    if not agent:
        raise ProgramError(
            boxed('The value of the MCA parameter "plm_rsh_agent" was set to a path\nthat could not be found')
        )
    agent += args.mca.get("plm_rsh_args", "").split()

    async def wait_for_daemon(host: str, number: int, process: Process) -> None:
        exited = asyncio.create_task(process.wait())
        try:
            either: list[asyncio.Future[Any]] = [exited, job.daemons[number]]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not job.daemons[number].done() and (status := exited.result()):
                message = f"ORTE was unable to reliably start one or more daemons.\nThe launch agent failed for: {host}"
                raise ProgramError(boxed(message), status)
            await job.daemons[number]
        finally:
            exited.cancel()

    waiting: list[asyncio.Task[None]] = []
    try:
        for host, number in remote.items():
            argv = [*agent, host, _daemon_command(job, id, args, number)]
            process = await children.enter_async_context(call.child(argv, call.environment, (DEVNULL, *call.stdio[1:])))
            waiting.append(asyncio.create_task(wait_for_daemon(host, number, process)))
        await asyncio.gather(*waiting)
    finally:
        await cancel(*waiting)


async def _exported_variables(call: Call, args: MpirunArgs) -> dict[str, str]:
    variables = {key: value for key, value in call.environment.items() if key.startswith("OMPI_")}
    for name, equals, value in (entry.partition("=") for entry in args.options.all("x")):
        if equals or name in call.environment:
            variables[name] = value if equals else call.environment[name]
        else:
            await call.print(f'Warning: could not find environment variable "{name}"', fd=2)
    return variables


async def _run_ranks(job: Job, id: str, args: MpirunArgs, ranks: dict[int, list[int]], children: AsyncExitStack) -> int:
    """Run the ranks. Each gets the `-x` variables and its daemon's environment, or mpirun's on the launching node."""
    call, exported = job.launcher, await _exported_variables(job.launcher, args)
    cwd = args.options.last("wdir", "wd") or call.cwd
    running: dict[asyncio.Future[int], int] = {}
    try:
        for number, local in ranks.items():
            daemon = job.daemons[number].result() if number else call
            environment = daemon.environment | exported | {JOB: id, "OMPI_COMM_WORLD_SIZE": str(job.size)}
            environment["OMPI_COMM_WORLD_LOCAL_SIZE"] = str(len(local))
            if not args.options.has("noprefix"):
                environment["LD_LIBRARY_PATH"] = f"{MPI}/lib:{environment.get('LD_LIBRARY_PATH', '')}"
            if not (program := daemon.files.which(args.command[0], f"{environment.get('PATH', '')}:{cwd}", cwd)):
                raise ProgramError(
                    boxed(
                        "mpirun was unable to find the specified executable file, and therefore\ndid not launch the"
                        f" job.\n\nNode:       {daemon.jail.hostname}\nExecutable: {args.command[0]}"
                    ),
                    134,
                )
            is_nccl_test = program.endswith("_perf") and daemon.files.realpath(program) == STUB
            for position, group in enumerate([local] if is_nccl_test else [[rank] for rank in local]):
                rank_variables = {"OMPI_COMM_WORLD_RANK": str(group[0]), "OMPI_COMM_WORLD_LOCAL_RANK": str(position)}
                rank_variables[RANKS] = ",".join(map(str, group))
                stdio = (DEVNULL if group[0] else call.stdio[0], call.stdio[1], call.stdio[2])
                child = daemon.child([program, *args.command[1:]], environment | rank_variables, stdio, cwd)
                running[asyncio.create_task((await children.enter_async_context(child)).wait())] = group[0]
        return await _first_failure(job, running)
    finally:
        await cancel(*running)


async def _first_failure(job: Job, running: dict[asyncio.Future[int], int]) -> int:
    while running:
        done, _ = await asyncio.wait([*running, job.lost], return_when=asyncio.FIRST_COMPLETED)
        if job.lost in done:
            host = job.daemons[job.lost.result()].result().jail.hostname
            raise ProgramError(
                boxed(f"ORTE has lost communication with a remote daemon.\n\n  Remote daemon on node {host}"), 205
            )
        for process in done:
            rank = running.pop(process)
            if status := process.result():
                message = (
                    "mpirun detected that one or more processes exited with non-zero status, thus causing\n"
                    "the job to be terminated. The first process to do so was:\n\n"
                    f"  Process name: [[14411,1],{rank}]\n  Exit code:    {status}"
                )
                raise ProgramError(boxed(message), status)
    return 0
