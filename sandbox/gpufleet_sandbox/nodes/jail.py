"""Runs commands in bubblewrap, with a folder as their root."""

import asyncio
import json
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from subprocess import PIPE

from gpufleet_sandbox.errors import SandboxError
from gpufleet_sandbox.nodes import fds
from gpufleet_sandbox.nodes.accounts import Account
from gpufleet_sandbox.nodes.files import Bind, Files
from gpufleet_sandbox.nodes.support_files import PYTHON, SANDBOX_DIR, SupportFiles, system_binds

Stdio = tuple[int, int, int]
MEMLOCK = "SANDBOX_MEMLOCK"
"""The variable that carries `ulimit -l` from process to process, because the real limit cannot be raised."""
_WRITABLE_BY_ROOT_ONLY = ("/etc", "/root", "/usr/local")
_REMOUNT = Path(__file__).with_name("remount.py")
PRIVATE = f"{SANDBOX_DIR}/private"
"""Files in /sys that only root may read are links into this folder, whose target depends on the user."""


def private_folder(*, root: bool) -> str:
    return f"/sys/.private/{'root' if root else 'others'}"


class Process:
    """A command and its process group."""

    def __init__(self, bwrap: asyncio.subprocess.Process, pid: int | None) -> None:
        self._bwrap = bwrap
        self.pid = pid
        """The pid on this machine, or None if the jail closed before the command started."""

    async def wait(self) -> int:
        status = await self._bwrap.wait()
        return status if status >= 0 else 128 - status

    def signal(self, number: int) -> None:
        if self.pid and self._bwrap.returncode is None:
            with suppress(ProcessLookupError):
                # It has no process group of its own until it has finished starting.
                (os.killpg if os.getpgid(self.pid) == self.pid else os.kill)(self.pid, number)


class Jail:
    """A root folder and a process table, which a node or a container keeps between commands.

    Pid 1 is a `cat` that reads a pipe from this process and keeps the namespaces open, so everything in the jail ends
    when this process does, even if it is killed. Each command is a separate bubblewrap that joins those namespaces.
    """

    def __init__(self, support_files: SupportFiles, files: Files, hostname: str, token: str) -> None:
        self.files = files
        self.hostname = hostname
        self.token = token
        """Tells the dispatcher which jail a stand-in program was called from."""
        self.devices: list[str] = []
        """Extra bubblewrap options, which add devices to /dev."""
        self.support_files = support_files
        self._init: asyncio.subprocess.Process | None = None
        self._init_pid = 0
        self._commands: list[asyncio.subprocess.Process] = []
        self._lock = asyncio.Lock()
        self._closed = False

    async def spawn(
        self,
        argv: Sequence[str],
        account: Account,
        environment: Mapping[str, str],
        cwd: str,
        stdio: Stdio,
        *,
        terminal: bool = False,
    ) -> Process:
        # bash takes EUID and UID from the environment, and reads `bashenv` for its `ulimit`.
        identity = {"EUID": str(account.uid), "UID": str(account.uid), "BASH_ENV": f"{SANDBOX_DIR}/bashenv"}
        options = [*self._filesystem_options(account), "--chdir", cwd if self.files.path(cwd).is_dir() else "/"]
        for name, value in {**environment, **identity}.items():
            options += ["--setenv", name, value]
        if not terminal:
            options.append("--new-session")
        command = ["/usr/bin/setsid", "--ctty", *argv] if terminal else argv
        spawning = asyncio.create_task(self._spawn_inside(options, command, stdio))
        try:
            return await asyncio.shield(spawning)
        except asyncio.CancelledError:
            # A spawn cannot be interrupted, and the caller will never get the process to kill it.
            (await spawning).signal(signal.SIGKILL)
            raise

    async def _spawn_inside(self, options: list[str], argv: Sequence[str], stdio: Stdio) -> Process:
        async with self._lock:
            if self._closed:
                raise ProcessLookupError(f"{self.hostname} has stopped")
            await self._create_namespaces()
            user, pid = (os.open(f"/proc/{self._init_pid}/ns/{name}", os.O_RDONLY) for name in ("user", "pid"))
            options = [*options, "--userns", str(user), "--pidns", str(pid)]
            bwrap, info = await self._start_bwrap(options, argv, stdio, [user, pid])
            self._commands = [*(other for other in self._commands if other.returncode is None), bwrap]
            return Process(bwrap, await _child_pid(info))

    def processes(self) -> list[str]:
        """List the command lines of the running processes."""
        lines = []
        for entry in self._process_folders():
            with suppress(OSError):
                words = (entry / "cmdline").read_text(errors="replace").split("\0")[:-1]
                if words and entry.name != "1":
                    lines.append(" ".join(words[2:] if words[0] == PYTHON else words))
        return lines

    async def replace_sysfs(self, old: Path, new: Path) -> None:
        """Give the commands that are running, and all later ones, another folder as /sys."""
        self.files.binds = [replace(bind, source=new) if bind.source == old else bind for bind in self.files.binds]
        for entry in self._process_folders():
            with suppress(OSError):
                if (entry / "root/sys").samefile(old):
                    helper = await asyncio.create_subprocess_exec(
                        sys.executable, "-IS", _REMOUNT, new, entry, stderr=PIPE
                    )
                    error = (await helper.communicate())[1].decode().strip()
                    if (entry / "root/sys").samefile(old):
                        raise SandboxError(f"cannot change /sys on {self.hostname}, which needs Linux 5.2: {error}")

    def _process_folders(self) -> list[Path]:
        with suppress(OSError):
            return list(Path(f"/proc/{self._init_pid}/root/proc").glob("[0-9]*") if self._init else ())
        return []

    async def release_if_idle(self) -> bool:
        """Release the namespaces if nothing runs in them, and return whether it did.

        The next command creates new ones.
        """
        async with self._lock:
            if idle := all(command.returncode is not None for command in self._commands) and not self.processes():
                await self._release()
            return idle

    async def close(self) -> None:
        self._closed = True
        async with self._lock:
            await self._release()

    async def _release(self) -> None:
        if init := self._init:
            self._init = None
            assert init.stdin
            # The kernel kills everything in the namespace when its pid 1 ends.
            init.stdin.close()
            await asyncio.gather(init.communicate(), *(command.wait() for command in self._commands))

    async def _create_namespaces(self) -> None:
        if self._init:
            return
        options = ["--unshare-user", "--uid", "0", "--gid", "0", "--unshare-pid", "--as-pid-1", "--proc", "/proc"]
        options += _mounts(system_binds())
        # Ignoring SIGCHLD makes the kernel reap the orphans that pid 1 inherits.
        init, info = await self._start_bwrap(options, ["/usr/bin/env", "--ignore-signal=CHLD", "cat"], (PIPE,) * 3, [])
        assert init.stdin
        assert init.stdout
        pid = await _child_pid(info)
        init.stdin.write(b"\n")
        if not pid or not await init.stdout.read(1):
            raise SandboxError(
                f"cannot isolate a node with bubblewrap: {(await init.communicate())[1].decode().strip()}. "
                "The sandbox needs Linux with unprivileged user namespaces enabled."
            )
        self._init, self._init_pid = init, pid

    async def _start_bwrap(
        self, options: list[str], argv: Sequence[str], stdio: Stdio, namespaces: list[int]
    ) -> tuple[asyncio.subprocess.Process, int]:
        """Start bubblewrap and close `namespaces`. Also return a pipe on which it reports the command's pid."""
        info, info_end = os.pipe()
        options = ["--clearenv", "--unshare-net", "--unshare-ipc", "--cap-drop", "ALL", *options]
        # The options go through a file and not the command line, because the environment may hold secrets.
        arguments = os.memfd_create("options")
        os.pwrite(arguments, b"".join(os.fsencode(word) + b"\0" for word in [*options, "--info-fd", str(info_end)]), 0)
        passed = [*namespaces, arguments, info_end]
        try:
            command = [str(self.support_files.bwrap), "--args", str(arguments), "--", *argv]
            return await asyncio.create_subprocess_exec(
                *command, stdin=stdio[0], stdout=stdio[1], stderr=stdio[2], env={}, cwd="/",
                pass_fds=passed, start_new_session=True,
            ), info  # fmt: skip
        finally:
            for fd in passed:
                os.close(fd)

    def _filesystem_options(self, account: Account) -> list[str]:
        options = ["--unshare-uts", "--hostname", self.hostname, "--bind", str(self.files.root), "/"]
        options += [
            "--proc",
            "/proc",
            "--dev",
            "/dev",
            *self.devices,
            "--tmpfs",
            SANDBOX_DIR,
            *_mounts(self.files.binds),
        ]
        if account.uid:
            # The kernel sees one user, so read-only mounts stand in for the permissions of the system's own folders.
            options += _mounts(
                [Bind(self.files.path(folder), folder, writable=False) for folder in _WRITABLE_BY_ROOT_ONLY]
            )
            options += _mounts([bind for bind in self.files.binds if bind.target.startswith("/root/")])
        options += [
            "--symlink",
            str(self.support_files.python),
            PYTHON,
            "--symlink",
            private_folder(root=not account.uid),
            PRIVATE,
        ]
        return [*options, "--symlink", f"{self.token}:{account.name}", f"{SANDBOX_DIR}/caller"]


def _mounts(binds: Sequence[Bind]) -> list[str]:
    return [word for b in binds for word in ("--bind" if b.writable else "--ro-bind", str(b.source), b.target)]


async def _child_pid(info: int) -> int | None:
    try:
        text = await fds.read_all(info)
    finally:
        os.close(info)
    return int(json.loads(text)["child-pid"]) if text else None
