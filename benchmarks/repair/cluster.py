"""A deployed cluster of any kind, with its watchers and its users' jobs."""

import json
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.project import Project
from gpufleet.history.model import Incident
from gpufleet.history.store import History


class BrokenError(Exception):
    """The cluster cannot be used for further incidents."""


@dataclass(frozen=True)
class Node:
    name: str
    id: str


def wait_until(condition: Callable[[], object], seconds: float, what: str) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise BrokenError(f"{what}: not within {seconds:g} s")
        time.sleep(0.5)


class Deployed:
    def __init__(self, project: Project, kind: str, spec: dict[str, Any]) -> None:
        self.project, self.kind, self.spec = project.configure(train=spec), kind, spec
        self.log = project.folder.parent / "log"
        self.must("pulumi", "up", "--yes", "--skip-preview", "--suppress-outputs")
        if kind != "vm":
            self._kubeconfig = project.folder.parent / "kubeconfig"
            outputs = json.loads(self.must("pulumi", "stack", "output", "--json", "--show-secrets", is_secret=True))
            self._kubeconfig.write_text(outputs["clusters"]["train"]["kubeconfig"])

    def run(self, *command: str, is_secret: bool = False) -> "subprocess.CompletedProcess[str]":
        done = self.project.sandbox.run(*command, cwd=self.project.folder, timeout=900)
        self.note(f"$ {' '.join(command)}\n{'' if is_secret else done.stdout}{done.stderr}")
        return done

    def must(self, *command: str, is_secret: bool = False) -> str:
        if (done := self.run(*command, is_secret=is_secret)).returncode:
            raise BrokenError(f"`{' '.join(command[:3])}` failed: {(done.stdout + done.stderr)[-600:]}")
        return done.stdout

    def note(self, text: str) -> None:
        with self.log.open("a") as file:
            print(f"{time.strftime('%H:%M:%S')} {text}", file=file)

    def kubectl(self, *words: str) -> Any:
        return json.loads(self.must("kubectl", f"--kubeconfig={self._kubeconfig}", *words, "-o=json", is_secret=True))

    def slurm(self, command: str) -> str:
        return self.must("gpufleet", "ssh", "train-login", "--", command)

    def nodes(self) -> list[Node]:
        """The GPU nodes, with any spares, as the stack's outputs have them."""
        outputs = self.project.outputs()
        workers = {worker["node"]: worker["name"] for worker in outputs.get("workers") or ()}
        return [Node(workers.get(it["name"], it["name"]), it["id"]) for it in outputs["nodes"]]


class Watcher:
    """`gpufleet watch --repair`, with a history file of its own."""

    def __init__(self, deployed: Deployed, name: str) -> None:
        self._deployed, self.history_file = deployed, deployed.log.with_name(f"{name}.sqlite")
        self._process: subprocess.Popen[bytes] | None = None
        self._orphans: list[psutil.Process] = []
        self.options: list[str] = []

    def start(self) -> None:
        project = self._deployed.project
        command = ["gpufleet", "watch", "--repair", f"--history={self.history_file}", *self.options]
        with self._deployed.log.open("a") as log:
            self._process = subprocess.Popen(
                command,
                cwd=project.folder,
                env=project.sandbox.environment | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def is_watching(self) -> bool:
        assert self._process
        if self._process.poll() is not None:
            raise BrokenError(f"the watcher ended with status {self._process.returncode}")
        return self.history_file.exists() and any(it.pid == self._process.pid for it in self._read(History.watchers))

    def incidents(self) -> list[Incident]:
        return self._read(History.incidents) if self.is_watching() else []

    def kill(self, *, with_children: bool) -> bool:
        """Returns whether its `pulumi up` was running. Without `with_children` that runs on, as after a crash."""
        assert self._process
        watcher = psutil.Process(self._process.pid)
        watcher.suspend()
        children = watcher.children(recursive=True)
        was_updating = any(map(_is_update, children))
        self._process.kill()
        self._process.wait()
        self._orphans += children
        if with_children:
            _kill(children)
        return was_updating

    def stop(self) -> None:
        if self._process and self._process.poll() is None:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(60)
            if self._process.poll() is None:
                self.kill(with_children=True)
        _kill(self._orphans)

    def _read(self, query: Callable[[History], list[Any]]) -> list[Any]:
        with History(Path(self.history_file), read_only=True) as history:
            return query(history)


def _is_update(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.name() == "pulumi" and "up" in process.cmdline()
    return False


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        # Once psutil has seen a process gone, it would signal whichever now has that id.
        with suppress(psutil.NoSuchProcess):
            if process.is_running():
                process.kill()
