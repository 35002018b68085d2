"""Times a dead node's way to a proven hostfile, with a spare and without: python -m benchmarks.repair_time"""

import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from benchmarks.project import Project, compile_sources, spec_of
from benchmarks.repair.cluster import Deployed, Watcher, wait_until
from gpufleet_sandbox.testing import Sandbox

CASES = (
    ("A spare", 1, "missing-gpu:{},on=host"),
    ("No spare, and a reboot cures it", 0, "missing-gpu:{},until=reboot"),
    ("No spare, and the VM is gone", 0, "deleted:{}"),
    ("No spare, and a reboot does not cure it", 0, "missing-gpu:{},on=host"),
)


@dataclass(frozen=True)
class Timing:
    seconds: float
    boots: int
    test_seconds: float


def is_proven(deployed: Deployed, nodes: int, since: float) -> bool:
    """Whether the outputs pass, and were written since, with a full hostfile of nodes that in truth have no fault."""
    try:
        outputs = deployed.project.outputs()
    except (OSError, ValueError, StopIteration):
        return False
    last = {event["id"]: event for event in deployed.project.sandbox.events()}
    listed = {line.split()[0] for line in outputs["hostfile"].splitlines()}
    serving = [last.get(it["id"]) for it in outputs["nodes"] if listed & {it["name"], it.get("private_ip")}]
    healthy = [it for it in serving if it and not it["faults"] and it["kind"] not in ("stop", "delete", "reboot")]
    is_new = deployed.project.state_file.stat().st_mtime > since
    return is_new and outputs["validation"]["verdict"] == "pass" and len(healthy) == len(listed) == nodes


def measure(cloud: str, nodes: int, spares: int, fault: str, boot: float) -> Timing:
    with (
        TemporaryDirectory(prefix="repair-", ignore_cleanup_errors=True) as name,
        Sandbox(Path(name, "sandbox")) as box,
    ):
        box.restart(boot=boot)
        deployed = Deployed(Project(box, Path(name, "project")), "vm", spec_of("vm", cloud, nodes, spares))
        started = time.monotonic()
        deployed.must("gpufleet", "validate")
        test_seconds = time.monotonic() - started
        watcher = Watcher(deployed, "history")
        watcher.start()
        try:
            wait_until(watcher.is_watching, 120, "the watcher's start")
            time.sleep(5)
            earlier, struck_at = len(box.events()), time.time()
            box.add_faults(fault.format(deployed.nodes()[1].id))
            wait_until(lambda: is_proven(deployed, nodes, struck_at), 900, "a proven hostfile")
            seconds = time.time() - struck_at
            return Timing(seconds, sum(it["kind"] == "boot" for it in box.events()[earlier:]), test_seconds)
        finally:
            watcher.stop()


def main(
    cloud: str = "crusoe",
    nodes: Annotated[int, typer.Option(min=2)] = 8,
    boot: Annotated[float, typer.Option(min=0, help="Seconds that a VM takes to boot.")] = 20,
    runs: Annotated[int, typer.Option(min=1)] = 1,
) -> None:
    compile_sources()
    print("| Case | To a proven hostfile | Boots | Against the target |\n|---|---|---|---|")
    for label, spares, fault in CASES:
        timings = [measure(cloud, nodes, spares, fault, boot) for _ in range(runs)]
        seconds = statistics.median(it.seconds for it in timings)
        test = statistics.median(it.test_seconds for it in timings)
        target = (
            f"{seconds / 30:.2f}x 30 s"
            if spares
            else f"{seconds / (boot + test):.2f}x a boot and a test of {test:.1f} s"
        )
        print(f"| {label} | {seconds:.1f} s | {max(it.boots for it in timings)} | {target} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
