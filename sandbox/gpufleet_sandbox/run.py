"""Starts the simulated clouds and their nodes, and builds the environment of the command that uses them."""

import os
import sys
import sysconfig
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout
from starlette.responses import PlainTextResponse

from gpufleet_sandbox import console, tools
from gpufleet_sandbox.backend import prepare_backend
from gpufleet_sandbox.clouds.http_server import serve_http
from gpufleet_sandbox.clouds.stand_in import stand_ins
from gpufleet_sandbox.context import CloudContext
from gpufleet_sandbox.control_server import serve_control
from gpufleet_sandbox.errors import SandboxError
from gpufleet_sandbox.faults import CONSOLE_ACTIONS, Fault
from gpufleet_sandbox.hosts import describe_hosts, note_board, ssh_config
from gpufleet_sandbox.kubernetes.charts import CHARTS
from gpufleet_sandbox.nodes.machine import Board, Machine
from gpufleet_sandbox.nodes.machines import Machines
from gpufleet_sandbox.store import Store

# Prefixes of the variables that could lead to the user's own login, files or clusters.
WITHHELD = ("PULUMI_", "XDG_", "SSH_AUTH_SOCK", "KUBECONFIG", "KUBERNETES_", "HELM_")


def inherited_environment(cloud_variables: Iterable[str]) -> dict[str, str]:
    """Return this process's environment without anything that could lead to a real account.

    A vendor's variables share their first word, so ACME_* is withheld if a stand-in sets ACME_ENDPOINT or its folder is
    acme/. Vendors' config files are out of reach, since the command gets another HOME.
    """
    vendors = {name.partition("_")[0].upper() for name in (*cloud_variables, *stand_ins())}
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(WITHHELD) and name.partition("_")[0].upper() not in vendors
    }


@asynccontextmanager
async def sandbox(
    folder: Path, faults: Sequence[Fault], boot_seconds: float, engine: str, boards: Sequence[Board] = ()
) -> AsyncIterator[dict[str, str]]:
    """Yield an environment in which a command sees only the sandbox. `boards` has one entry for each of `--hosts`."""
    home, programs = folder / "home", folder / "bin"
    async with AsyncExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / "lock", timeout=0))
        except Timeout:
            raise SandboxError(f"another `run` is using {folder}: wait for it, or pass another --dir") from None
        except OSError as error:
            raise SandboxError(f"--dir: cannot use {folder}: {error.strerror}") from None
        home.mkdir(exist_ok=True)
        tools.link(tools.engine_programs(engine), programs)
        # This link starts to work when the first cluster does.
        tools.link([tools.tool_dir("kubernetes", install=False) / "kubectl"], programs)
        store = stack.enter_context(closing(Store(folder)))
        machines = await stack.enter_async_context(Machines(folder / "machines", faults, boot_seconds))
        schedule = machines.faults
        hosts = describe_hosts(folder / "hosts", boards)
        machines.write_ssh_client_files(home, programs, ssh_config(folder / "hosts", hosts) if hosts else "")
        for host in hosts:
            if note_board(folder / "hosts", host):
                await machines.reinstall(host.id)
            await machines.resume(host)

        environment = prepare_backend(folder) | {
            "HOME": str(home),
            "PATH": os.pathsep.join([str(programs), sysconfig.get_path("scripts"), *os.get_exec_path()]),
            "GPUFLEET_ADDRESS_URL": await stack.enter_async_context(serve_http(PlainTextResponse("127.0.0.1\n"))),
            "GPUFLEET_CHART_MIRROR": str(CHARTS),
            "GPUFLEET_SANDBOX_DIR": str(folder),
            "GPUFLEET_SANDBOX_HOSTFILE": str(folder / "hosts/hostfile"),
            tools.CACHE_VARIABLE: str(tools.cache_dir()),
            # A dead end for any gRPC client that still aims at a vendor's real endpoint.
            "grpc_proxy": "http://127.0.0.1:1",
            **dict.fromkeys(("NO_PROXY", "no_proxy", "no_grpc_proxy"), "127.0.0.1,localhost"),
        }
        context = CloudContext(folder, home, store, machines, schedule.current, boot_seconds)
        stack.push_async_callback(context.kubernetes.close)
        console.break_disks(store, schedule.current)
        operations = console.queue_operations(store, schedule.take(CONSOLE_ACTIONS))
        cloud_variables: dict[str, str] = {}
        for cloud in stand_ins().values():
            cloud_variables |= await stack.enter_async_context(cloud.serve(context))
        await console.wait_until_finished(operations)
        await context.kubernetes.wake()
        schedule.listeners.append(partial(console.apply_live, store, schedule))
        stack.push_async_callback(schedule.stop)
        await stack.enter_async_context(serve_control(folder, schedule))
        await schedule.start()
        yield inherited_environment(cloud_variables) | environment | cloud_variables
        _warn_of_unused_faults(schedule.given, store, hosts)


def _warn_of_unused_faults(faults: Sequence[Fault], store: Store, hosts: Sequence[Machine]) -> None:
    nodes = [(vm.id, vm.name) for vm in store.seen("vm")] + [(host.id, host.name) for host in hosts]
    disks = [*store.seen("disk"), *store.seen("filesystem")]
    for fault in faults:
        on_disk = fault.name == "broken-disk" and any(console.hits_disk(fault, disk) for disk in disks)
        if fault.node and nodes and not on_disk and not any(fault.hits(*node) for node in nodes):
            print(f"warning: --fault {fault.name} did nothing: no node is called {fault.node}", file=sys.stderr)
