"""A running machine."""

import asyncio
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import asyncssh

from gpufleet_sandbox.boards.topology import DEFAULT_FILE, write_topology
from gpufleet_sandbox.fabric import Host, Node
from gpufleet_sandbox.fabric.host import port_guids
from gpufleet_sandbox.fabric.smi import GpuProcess
from gpufleet_sandbox.faults import Fault
from gpufleet_sandbox.nodes import dockerd, imex, sysfs
from gpufleet_sandbox.nodes.accounts import Account, memlock_of
from gpufleet_sandbox.nodes.boot import Boot
from gpufleet_sandbox.nodes.containers import Containers
from gpufleet_sandbox.nodes.files import Bind, Files, remove_tree
from gpufleet_sandbox.nodes.hardware import Hardware
from gpufleet_sandbox.nodes.jail import MEMLOCK, Jail, Process, Stdio
from gpufleet_sandbox.nodes.machine import Machine
from gpufleet_sandbox.nodes.rootfs import DRI, IMEX_CHANNELS, KFD, create_machine_files
from gpufleet_sandbox.nodes.runtime import Runtime, guest_folder, local_disks_folder, volume_folder
from gpufleet_sandbox.nodes.tasks import Tasks
from gpufleet_sandbox.nodes.uptime import Uptime
from gpufleet_sandbox.nodes.volumes import Volumes

_BOOT_WAIT_SECONDS = 60
"""How long a login waits for a startup script, which might never end."""
_BOOT_SLOT_SECONDS = 2
_TEST_MEMORY_MIB = 2048


class Guest:
    """A node's operating system. It gets files and processes only when something first needs them."""

    def __init__(self, runtime: Runtime, machine: Machine) -> None:
        self.runtime, self.id = runtime, machine.id
        self.folder = guest_folder(runtime.folder, machine.id)
        self.uptime = Uptime(self.folder)
        self.boot_id, self.booted_at = self.uptime.boot_id, self.uptime.booted_at
        self.files = Files(self.folder / "root", [])
        self.jail = Jail(runtime.support_files, self.files, machine.hostname, token=secrets.token_hex(8))
        self.volumes = Volumes(self.files, self.folder)
        self.tasks = Tasks()
        self.containers = Containers(self.jail, self.folder / "containers", self.tasks)
        self._gpu_holders: list[dict[int, GpuProcess]] = []
        self._spent_faults: set[str] = set()
        self.boot_failed = False
        """The boot stopped before sshd started."""
        self._starting: asyncio.Task[None] | None = None
        self.clock_readings = 0
        self.refused_queries = 0
        self.host: Host
        """Set when the node's files are created."""
        self.machine = machine
        self.hardware = Hardware(_node(machine), self.uptime, runtime.sysfs, self._jails)

    def update(self, machine: Machine) -> None:
        self.machine, self.hardware.node = machine, _node(machine)
        if self.has_files:
            self._attach_devices()

    @property
    def has_files(self) -> bool:
        return hasattr(self, "host")

    @property
    def node(self) -> Node:
        return self.hardware.node

    @property
    def faults(self) -> list[Fault]:
        return self.hardware.faults

    async def show_faults(self) -> None:
        """Make the node show its faults, after they have changed."""
        if self.has_files:
            self.refresh_hardware()
        await self.hardware.show()

    async def tick(self) -> None:
        if self.has_files:
            self.uptime.tick()
            await self.hardware.tick()

    @property
    def is_reachable(self) -> bool:
        return not self.boot_failed and not self.has_fault("unreachable")

    def has_fault(self, name: str) -> bool:
        return any(fault.name == name for fault in self.faults)

    def spend_fault(self, name: str) -> bool:
        """Check for a fault that strikes once."""
        strikes = self.has_fault(name) and name not in self._spent_faults
        self._spent_faults.add(name)
        return strikes

    @property
    def gpu_tests(self) -> dict[int, GpuProcess]:
        """The processes that nvidia-smi shows, by GPU."""
        return {gpu: process for held in self._gpu_holders for gpu, process in held.items()}

    @contextmanager
    def holding_gpus(self, gpus: Iterable[int], pid: int, program: str) -> Iterator[None]:
        held = dict.fromkeys(gpus, GpuProcess(pid, program, _TEST_MEMORY_MIB))
        self._gpu_holders.append(held)
        try:
            yield
        finally:
            self._gpu_holders.remove(held)

    @cached_property
    def host_key(self) -> asyncssh.SSHKey:
        path = self.folder / "host_key"
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
            asyncssh.generate_private_key("ssh-ed25519").write_private_key(path)
        return asyncssh.read_private_key(path)

    def power_on(self) -> None:
        """Queue the boot scripts.

        They run one machine at a time, so that a large cluster does not overload this one.
        """

        async def boot_in_queue() -> None:
            async with self.runtime.boot_queue:
                await self.ready(_BOOT_SLOT_SECONDS)

        if (self.machine.startup_script or self.machine.cloud_init) and not self.booted_marker.exists():
            self.tasks.start(boot_in_queue())

    @property
    def booted_marker(self) -> Path:
        return self.folder / "booted"

    async def ready(self, seconds: float | None = _BOOT_WAIT_SECONDS) -> None:
        """Boot the node if needed, and wait up to `seconds` for its scripts."""
        if not self._starting:
            self._starting = self.tasks.start(self._start())
        await asyncio.wait([self._starting], timeout=seconds)
        if self._starting.cancelled():
            raise ProcessLookupError(f"{self.machine.name} has stopped")
        if self._starting.done():
            self._starting.result()

    async def login(
        self, account: Account, command: str | None, variables: dict[str, str], stdio: Stdio, *, terminal: bool = False
    ) -> Process:
        """Start a command, or a login shell if there is none, as sshd does."""
        memlock = self.host.memlock
        if memlock == "unlimited":
            memlock = memlock_of(self.files, account.name, self.machine.image.memlock)
        environment = account.environment | {MEMLOCK: memlock} | variables
        argv = [account.shell, "-l"] if command is None else [account.shell, "-c", command]
        await self.runtime.mark_used(self.jail)
        return await self.jail.spawn(argv, account, environment, account.home, stdio, terminal=terminal)

    def reaches(self, other: "Guest", port: int) -> bool:
        """Check whether both nodes' firewalls allow a TCP connection."""
        here, there = self.machine, other.machine
        if other is self:
            return True
        return (
            here.network == there.network
            and here.may_reach(there.private_ip, port)
            and there.admits(here.private_ip, port)
        )

    def has_imex_list(self, rack: Iterable[str]) -> bool:
        """Whether IMEX was started with exactly these addresses."""
        return self.machine.image.imex_set_up or sorted(imex.loaded_nodes(self.files)) == sorted(rack)

    def processes(self) -> list[str]:
        return [line for jail in self._jails() for line in jail.processes()]

    def _jails(self) -> list[Jail]:
        return [self.jail, *(container.jail for container in self.containers)]

    async def stop(self) -> None:
        await self.jail.close()
        await self.tasks.stop()
        await self.containers.remove_all()

    def refresh_hardware(self) -> Host:
        """Recompute the hardware's state from the faults and the time since boot."""
        self.host = self.hardware.describe()
        return self.host

    async def _start(self) -> None:
        board = self.machine.board
        self.refresh_hardware()
        self.hardware.write_sysfs()
        sysfs.write_gids(self.folder / "gids", port_guids(self.node))
        self._attach_devices()
        if not (self.folder / "installed").exists():
            remove_tree(self.files.root)
            create_machine_files(self.files, self.machine)
            if board.topology_file:
                self.files.write(board.topology_file, write_topology(board.parts))
            self.files.write("/etc/ssh/ssh_host_ed25519_key.pub", self.host_key.export_public_key())
            (self.folder / "installed").touch()
        # Containers last for one run of the sandbox.
        remove_tree(self.containers.folder)
        dockerd.apply_toolkit_fault(self.jail, self.machine.image, self.faults)
        if not self.booted_marker.exists():
            boot = Boot(self.runtime, self.machine, self.faults, self.jail, self.volumes, self.folder / "provisioned")
            self.boot_failed = not await boot.run()
            if not self.boot_failed:
                self.booted_marker.touch()
        if board.parts.topologyd:
            self.files.write(DEFAULT_FILE, write_topology(board.parts))

    def _attach_devices(self) -> None:
        nics = self.machine.board.parts.nics
        verbs = self.folder / "infiniband"
        for folder in (verbs, self.folder / "shm"):
            folder.mkdir(parents=True, exist_ok=True)
        for name in ("rdma_cm", *(f"uverbs{number}" for number in range(len(nics)))):
            (verbs / name).touch()
        shared, local = self.runtime.folder, local_disks_folder(self.runtime.folder, self.id)
        volumes, self.jail.devices = self.volumes.attach(
            {v: volume_folder(local if v.kind == "local" else shared, v.id) for v in self.machine.volumes}
        )
        self.files.binds = [
            *self.runtime.support_files.binds(self.files.root),
            Bind(self.hardware.sysfs, "/sys", writable=False),
            *([Bind(self.folder / "gids", sysfs.GIDS, writable=False)] if nics else []),
            *self.uptime.binds(),
            Bind(self.folder / "shm", "/dev/shm"),
            *([Bind(verbs, "/dev/infiniband", writable=False)] if nics else []),
            *self._gpu_devices(),
            *volumes,
        ]

    def _gpu_devices(self) -> Iterator[Bind]:
        model = self.machine.board.model
        wanted = {KFD: model.amd, f"{DRI}/renderD128": model.amd, f"{IMEX_CHANNELS}/channel0": model.rack}
        if model.rack and not self.machine.image.imex_set_up:
            del wanted[f"{IMEX_CHANNELS}/channel0"]
            (channels := self.folder / IMEX_CHANNELS[1:]).mkdir(parents=True, exist_ok=True)
            (self.folder / "devices").write_text(imex.DEVICES)
            yield from (Bind(channels, IMEX_CHANNELS), Bind(self.folder / "devices", "/proc/devices", writable=False))
        for path in filter(wanted.__getitem__, wanted):
            (file := self.folder / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            file.touch()
            yield Bind(file, KFD) if path == KFD else Bind(file.parent, path.rpartition("/")[0])


def _node(machine: Machine) -> Node:
    place = machine.hostname, machine.private_ip, machine.image.interface
    return Node(machine.id, machine.board, machine.partition, "", *place, machine.leaf, machine.host, machine.rack)
