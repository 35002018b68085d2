"""The sandbox, held open for a test or a benchmark to run many commands in."""

import json
import subprocess
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Literal, Self

from gpufleet_sandbox import control
from gpufleet_sandbox.backend import create_sandbox_stacks
from gpufleet_sandbox.clouds.stand_in import stand_ins
from gpufleet_sandbox.errors import SandboxError
from gpufleet_sandbox.events import read_events
from gpufleet_sandbox.faults import parse_fault
from gpufleet_sandbox.store import Record, Store

_HOLD_OPEN = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"


class Sandbox:
    """A running sandbox, started on first use. The clouds' resources survive `restart`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.faults: tuple[str, ...] = ()
        self._process: subprocess.Popen[str] | None = None
        self._environment: dict[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def environment(self) -> dict[str, str]:
        """The environment in which a command sees only the sandbox."""
        if self._process is None:
            self.restart()
        return self._environment

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def hostfile(self) -> str:
        """The path of the file that lists the hosts."""
        return self.environment["GPUFLEET_SANDBOX_HOSTFILE"]

    def restart(self, *faults: str, boot: float = 0, hosts: str = "") -> None:
        """Restart with only these faults and these `hosts`, such as `dgx-h100:4` or `dgx-h100:2 dgx-a100:1`."""
        self.stop()
        self.faults = faults
        options = ["--dir", str(self.folder), "--boot", str(boot), *(f"--fault={fault}" for fault in faults)]
        options += [f"--hosts={group}" for group in hosts.split()]
        command = [sys.executable, "-m", "gpufleet_sandbox", "run", *options, "--", sys.executable, "-Sc", _HOLD_OPEN]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            self.stop()
            raise SandboxError("the sandbox did not start: its standard error says why")
        self._environment = json.loads(line)

    def add_faults(self, *faults: str) -> None:
        """Add faults without a restart. Those with no `after` show on the nodes when this returns."""
        self._request("add", faults)
        self.faults += faults

    def clear_faults(self, *faults: str) -> None:
        """Remove the faults given as NAME or NAME:NODE, or all of them."""
        self._request("clear", faults)
        cleared = {fault.partition(",")[0] for fault in faults}
        self.faults = tuple(
            text for text in self.faults if cleared and not cleared & {(f := parse_fault(text)).name, f.label}
        )

    def events(self) -> list[dict[str, Any]]:
        """List what has happened to the nodes: `at`, `kind`, `id`, `name`, `host`, `faults` and `detail` of each."""
        return read_events(self.folder)

    def _request(self, action: Literal["add", "clear"], faults: Sequence[str]) -> None:
        control.request(Path(self.environment["GPUFLEET_SANDBOX_DIR"]), action, faults)

    def stop(self) -> None:
        if self._process:
            self._process.communicate()
            self._process = None

    def run(
        self, *command: str, cwd: Path | None = None, env: dict[str, str] | None = None, timeout: float = 600
    ) -> subprocess.CompletedProcess[str]:
        """Run a command in the sandbox, after creating the stacks named sandbox* of the Pulumi project in `cwd`."""
        environment = self.environment | (env or {})
        create_sandbox_stacks(self.folder, cwd or Path.cwd())
        return subprocess.run(
            command, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout
        )

    def ls(self, kind: str | None = None) -> list[dict[str, str]]:
        """List the `cloud`, `kind`, `name` and `id` of each resource that API calls have created."""
        return [record.summary() for record in self._records(kind)]

    def labels(self, kind: str | None = None) -> dict[str, dict[str, str]]:
        """Return the labels of each of those resources that takes any, by `KIND NAME`."""
        return {
            f"{record.kind} {record.name or record.id}": dict(labels)
            for record in self._records(kind)
            if (labels := stand_ins()[record.cloud].labels(record)) is not None
        }

    def attached(self) -> dict[str, set[str]]:
        """Return the ids of each VM's data disks, filesystems and reserved address, by the VM's id."""
        return {vm.id: set(stand_ins()[vm.cloud].attached(vm)) for vm in self._records("vm")}

    def _records(self, kind: str | None) -> list[Record]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with closing(Store(self.folder)) as store:
            return [record for record in store.user_records() if kind in (None, record.kind)]
