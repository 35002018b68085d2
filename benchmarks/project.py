"""A Pulumi project in a folder of its own, run by the real engine against a sandbox."""

import compileall
import json
import random
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil
import yaml

from gpufleet.spec.traits import CLOUDS, cloud_traits
from gpufleet_sandbox.backend import create_sandbox_stacks
from gpufleet_sandbox.testing import Sandbox

ROOT = Path(__file__).parents[1]
SALT = yaml.safe_load((ROOT / "stacks/Pulumi.sandbox-crusoe.yaml").read_text())["encryptionsalt"]
GPUS = {cloud: cloud_traits(cloud).example_gpu for cloud in CLOUDS}


def cluster(**fields: object) -> dict[str, object]:
    cloud = fields.get("cloud", "crusoe")
    gpu = GPUS[str(cloud["name"] if isinstance(cloud, dict) else cloud)]
    return {"cloud": cloud, "nodes": 2, "resources": {"gpu": gpu}, "allow_from": ["deployer"]} | fields


def spec_of(kind: str, cloud: str, nodes: int, spares: int = 0) -> dict[str, Any]:
    if kind == "vm":
        return cluster(cloud=cloud, nodes=nodes) | ({"spares": spares} if spares else {})
    spec: dict[str, Any] = {"kind": kind, "cloud": cloud, "system": {"nodes": 1, "cpus": 8}}
    spec["allow_from"] = ["0.0.0.0/0" if cloud == "crusoe" else "127.0.0.1"]
    spec["node_groups"] = {"gpu": {"nodes": nodes, "resources": {"gpu": GPUS[cloud]}}}
    # Every sandbox on this machine has the same addresses.
    slurm = {"jail": {"keep": False}, "login_port": random.SystemRandom().randrange(30100, 32700)}
    return spec | slurm if kind == "slurm" else spec


def compile_sources() -> None:
    """Or, where Python may write no bytecode, each short process would compile them again."""
    for package in ("components", "sandbox"):
        compileall.compile_dir(ROOT / package, quiet=1)


class Project:
    """Runs the repository's own program, unless `program` replaces it."""

    def __init__(self, sandbox: Sandbox, folder: Path, name: str = "sandbox", *, list_packages: bool = False) -> None:
        self.sandbox = sandbox
        self.folder = folder
        self.name = name
        self.file = folder / "stacks" / f"Pulumi.{name}.yaml"
        self.state_file = sandbox.folder / "backend/.pulumi/stacks/gpu-clusters" / f"{name}.json"
        self.file.parent.mkdir(parents=True, exist_ok=True)
        if not (folder / "infra").exists():
            shutil.copy(ROOT / "Pulumi.yaml", folder)
            shutil.copytree(ROOT / "infra", folder / "infra")
            (folder / ".venv").symlink_to(sys.prefix)
            if not list_packages:
                # Pulumi's Python host spends a second on `pip list` each run, to find plugins that we name anyway.
                (folder / "infra/pip.py").write_text("print('[]')")
        self.configure()

    def configure(self, **clusters: object) -> Self:
        self.file.write_text(yaml.safe_dump({"encryptionsalt": SALT, "config": {"gpu-clusters:clusters": clusters}}))
        return self

    def program(self, source: str) -> Self:
        (self.folder / "infra/__main__.py").write_text(source)
        return self

    def start(self, *arguments: str) -> "subprocess.Popen[str]":
        """Pulumi in the background, with its output on `stdout`."""
        return self.spawn("pulumi", *arguments, "--stack", self.name, "--non-interactive")

    def spawn(self, *command: str) -> "subprocess.Popen[str]":
        environment = self.sandbox.environment
        create_sandbox_stacks(self.sandbox.folder, self.folder)
        return subprocess.Popen(
            command,
            cwd=self.folder,
            env=environment,
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def resources(self) -> list[dict[str, Any]]:
        return list(json.loads(self.state_file.read_text())["checkpoint"]["latest"].get("resources") or [])

    def outputs(self, cluster: str | None = "train") -> Any:
        """As stored, so secrets are still encrypted. With None, all of the stack's."""
        outputs = next(item for item in self.resources() if item["type"] == "pulumi:pulumi:Stack")["outputs"]
        return outputs["clusters"][cluster] if cluster else outputs

    def ids(self, cluster: str = "train") -> dict[str, str]:
        return {node["name"]: node["id"] for node in self.outputs(cluster)["nodes"]}

    def vms(self) -> set[str]:
        return {row["id"] for row in self.sandbox.ls("vm")}


def plugin_of(engine: "subprocess.Popen[str]") -> psutil.Process | None:
    try:
        children = psutil.Process(engine.pid).children()
        return next((child for child in children if "pulumi-resource-gpufleet" in " ".join(child.cmdline())), None)
    except psutil.Error:
        return None


def kill_engine(engine: "subprocess.Popen[str]") -> None:
    """The plugin must notice, and end by itself. Pulumi's other processes do not, so they are ended here."""
    plugin, others = plugin_of(engine), psutil.Process(engine.pid).children(recursive=True)
    engine.kill()
    engine.wait()
    deadline = time.monotonic() + 60
    with suppress(psutil.NoSuchProcess):
        while plugin and plugin.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                raise TimeoutError("the plugin outlived its engine")
            time.sleep(0.05)
    for process in others:
        with suppress(psutil.NoSuchProcess):
            process.kill()
