"""Starts and stops the machines of all simulated clouds."""

import asyncio
import os
import resource
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from subprocess import DEVNULL
from typing import NamedTuple, Self

from gpufleet_sandbox import events
from gpufleet_sandbox.errors import SandboxError, report_crash
from gpufleet_sandbox.faults import JOB, Fault
from gpufleet_sandbox.nodes import fds
from gpufleet_sandbox.nodes.accounts import find_account
from gpufleet_sandbox.nodes.calls import Program
from gpufleet_sandbox.nodes.dispatcher import Dispatcher, open_socket
from gpufleet_sandbox.nodes.files import remove_tree
from gpufleet_sandbox.nodes.guest import Guest
from gpufleet_sandbox.nodes.machine import Machine
from gpufleet_sandbox.nodes.network import Network
from gpufleet_sandbox.nodes.programs import PROGRAMS
from gpufleet_sandbox.nodes.runtime import Runtime, guest_folder, local_disks_folder, volume_folder
from gpufleet_sandbox.nodes.schedule import Schedule
from gpufleet_sandbox.nodes.ssh_client import write_ssh_config
from gpufleet_sandbox.nodes.sshd import serve_external_connection
from gpufleet_sandbox.nodes.tasks import Tasks
from gpufleet_sandbox.nodes.uptime import end_boot
from gpufleet_sandbox.nodes.volumes import DEVICE_NAMES

_TICK_SECONDS = 0.25
_SHUTDOWN_SECONDS = 0.3
"""How long a node still answers after it was told to reboot."""


class Result(NamedTuple):
    status: int
    stdout: str
    stderr: str


class Machines:
    """Their files persist in `folder` between runs. No process outlives the `async with` block."""

    def __init__(self, folder: Path, faults: Sequence[Fault] = (), boot_seconds: float = 0) -> None:
        self._folder, self._boot_seconds = folder.resolve(), boot_seconds
        self.faults = Schedule(faults)
        self.faults.listeners.append(self._apply_faults)
        self.on_change: list[Callable[[], None]] = []
        """Called when a machine's faults change, and when one starts or stops."""
        self._running: dict[Guest, None] = {}
        self._last: dict[str, Guest] = {}
        """Each machine's latest boot in this run, which may be over."""
        self._rebooting: dict[str, object] = {}
        self._tasks = Tasks()
        self._listeners: dict[str, Tasks] = {}

    async def __aenter__(self) -> Self:
        # Each public address takes a descriptor, and each command several.
        _, maximum = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (maximum, maximum))
        self._folder.mkdir(parents=True, exist_ok=True)
        self._reservation = self._reserve_port()
        self.ssh_port: int = self._reservation.getsockname()[1]
        self._runtime = await asyncio.to_thread(Runtime, self._folder, self.faults, self._start_reboot)
        self._network = Network(self.ssh_port)
        self._dispatcher = Dispatcher(self._network)
        self._tasks.serve(open_socket(self._runtime.support_files.folder), self._dispatcher.serve)
        self._tasks.start(self._tick_forever())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._rebooting.clear()
        await self.faults.stop()
        await asyncio.gather(*map(self._stop, list(self._network.guests)))
        await self._tasks.stop()
        self._reservation.close()

    async def boot(self, machine: Machine) -> None:
        """Power a machine on, or reboot it. This does not wait for its startup scripts, but logins do."""
        await self._power_off(machine.id, "reboot")
        await self.resume(machine)
        self.record("boot", self._last[machine.id])

    async def reboot(self, id: str) -> None:
        """Reboot a machine as `reboot` on it does. The cloud does not notice, and a stop or a delete meanwhile wins."""
        if id not in self._network.guests:
            return
        self._rebooting[id] = turn = object()
        await self._power_off(id, "reboot", turn)
        await asyncio.sleep(self._boot_seconds)
        if self._rebooting.get(id) is turn:
            await self.boot(self._last[id].machine)

    def record(self, kind: str, guest: Guest, detail: str = "") -> None:
        """Add to the list of what really happened, with the faults that the machine has."""
        machine, faults = guest.machine, {fault.name for fault in guest.faults} - {JOB}
        path = self._folder / Path(events.FILE).name
        events.append(path, kind, machine.id, machine.name, machine.host or machine.id, faults, detail)

    async def resume(self, machine: Machine) -> None:
        """Bring back a machine that was on in an earlier run, or update a running one.

        On a running one, volumes are attached and detached at once. Commands that had started do not see new ones.
        """
        if machine.public_ip and not ip_address(machine.public_ip).is_loopback:
            raise SandboxError(f"{machine.name}: its public address {machine.public_ip} must be in 127.0.0.0/8")
        if machine.id in self._rebooting:
            self._last[machine.id].machine = machine
            return
        if guest := self._network.guests.get(machine.id):
            moved = guest.machine.public_ip != machine.public_ip
            guest.update(machine)
            if not moved:
                return
            await self._listeners[machine.id].stop()
        else:
            guest = self._network.guests[machine.id] = self._last[machine.id] = self.create_guest(machine, {})
            guest.power_on()
            self._changed()
        listener = self._listeners[machine.id] = Tasks()
        if machine.public_ip:
            address = (machine.public_ip, self.ssh_port)
            listener.serve(socket.create_server(address, backlog=1024), partial(self.serve_ssh, guest))

    async def halt(self, id: str) -> None:
        """Stop a machine, which erases its local disks."""
        await self._power_off(id, "stop")
        remove_tree(local_disks_folder(self._folder, id))

    async def reinstall(self, id: str) -> None:
        """Give a machine a fresh boot disk at its next start. It keeps its host key."""
        await self.halt(id)
        for name in ("installed", "provisioned"):
            (guest_folder(self._folder, id) / name).unlink(missing_ok=True)

    async def remove(self, id: str) -> None:
        was_on = id in self._network.guests
        await self._power_off(id, "delete")
        if (guest := self._last.pop(id, None)) and not was_on:
            self.record("delete", guest)
        remove_tree(guest_folder(self._folder, id))

    def remove_volume(self, id: str) -> None:
        remove_tree(self.volume_folder(id))

    def volume_folder(self, id: str) -> Path:
        return volume_folder(self._folder, id)

    def create_guest(self, machine: Machine, extra_programs: Mapping[str, Program]) -> Guest:
        """Create a node that can run programs. It is not on the network, and the caller must `stop_guest` it."""
        guest = Guest(self._runtime, machine)
        self._dispatcher.register(guest, {**PROGRAMS, **extra_programs})
        self._running[guest] = None
        self._set_faults(guest)
        self.faults.note_boot(guest.uptime)
        return guest

    async def stop_guest(self, guest: Guest) -> None:
        self._dispatcher.unregister(guest)
        self._running.pop(guest, None)
        await guest.stop()

    async def serve_ssh(self, guest: Guest, link: socket.socket) -> None:
        """Serve a connection from outside the sandbox, if the node's firewall allows it."""
        await serve_external_connection(self._network, guest, link)

    def write_ssh_client_files(self, home: Path, bin: Path, hosts: str = "") -> None:
        """Write `home/.ssh/config`, keeping the user's own lines, and an `ssh` in `bin` that reaches only nodes."""
        write_ssh_config(home, bin, self.ssh_port, hosts)

    async def run(self, id: str, command: str, user: str = "root") -> Result:
        """Run a command as if from the serial console, without a key or an address."""
        guest = self._network.guests[id]
        await guest.ready()
        if not (account := find_account(guest.files, user)):
            raise SandboxError(f"{guest.machine.name} has no user {user}")
        (out, out_end), (err, err_end) = os.pipe(), os.pipe()
        with ExitStack() as stack:
            stack.callback(os.close, out)
            stack.callback(os.close, err)
            try:
                process = await guest.login(account, command, {}, (DEVNULL, out_end, err_end))
            finally:
                os.close(out_end)
                os.close(err_end)
            stdout, stderr = await asyncio.gather(fds.read_all(out), fds.read_all(err))
        return Result(await process.wait(), stdout.decode(errors="replace"), stderr.decode(errors="replace"))

    def guest(self, id: str) -> Guest | None:
        """Return the machine if it is running."""
        return self._network.guests.get(id)

    def processes(self, id: str) -> list[str]:
        """List the command lines of a machine's processes, including those in containers."""
        return self._network.guests[id].processes()

    def path(self, id: str, path: str) -> Path:
        """Locate one of a machine's files on this machine. A machine has files only after its first login."""
        return self._network.guests[id].files.path(path)

    def _start_reboot(self, id: str) -> None:
        guest = self._network.guests.get(id)

        async def shut_down() -> None:
            await asyncio.sleep(_SHUTDOWN_SECONDS)
            if self._network.guests.get(id) is guest:
                await self.reboot(id)

        self._tasks.start(shut_down())

    def _set_faults(self, guest: Guest) -> bool:
        """Give a machine the faults that are due, and return whether that changed any."""
        began, ended = guest.hardware.set_faults(self.faults.on(guest.machine, guest.uptime), self.faults.entries)
        for fault in began:
            self.record("job-started" if fault.name == JOB else "fault", guest, fault.name)
        for fault in ended:
            self.record("job-ended" if fault.name == JOB else "fault-ended", guest, fault.name)
        return bool(began or ended)

    async def _apply_faults(self) -> None:
        if changed := [guest for guest in self._running if self._set_faults(guest)]:
            await asyncio.gather(*(guest.show_faults() for guest in changed))
            self._changed()

    def _changed(self) -> None:
        for listener in self.on_change:
            listener()

    async def _tick_forever(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for guest in list(self._running):
                # A machine may be removed while another's /sys is replaced.
                with report_crash("updating a node's hardware"), suppress(FileNotFoundError):
                    await guest.tick()

    async def _power_off(self, id: str, event: str, reboot: object = None) -> None:
        if not reboot:
            self._rebooting.pop(id, None)
        if guest := self._network.guests.get(id):
            self.record(event, guest)
            if guest.has_fault(JOB):
                self.record("job-killed", guest, event)
        await self._stop(id)
        end_boot(guest_folder(self._folder, id))
        for name in ("booted", DEVICE_NAMES):
            (guest_folder(self._folder, id) / name).unlink(missing_ok=True)

    async def _stop(self, id: str) -> None:
        if guest := self._network.guests.pop(id, None):
            await self._listeners.pop(id).stop()
            await self.stop_guest(guest)
            self._changed()

    def _reserve_port(self) -> socket.socket:
        """Reserve the SSH port. Reuse the last run's if it is free, because known_hosts files contain it."""
        record, reservation = self._folder / "ssh_port", socket.socket()
        try:
            reservation.bind(("127.0.0.1", int(record.read_text())))
        except (OSError, ValueError):
            reservation.bind(("127.0.0.1", 0))
        record.write_text(str(reservation.getsockname()[1]))
        return reservation
