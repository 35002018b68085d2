"""Times each command and kind of cluster as users run it, against a floor: python -m benchmarks.commands --help"""

import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import psutil
import typer

from benchmarks.project import Project, compile_sources, spec_of
from benchmarks.read_log import PLAIN_RUN
from gpufleet_sandbox.testing import Sandbox

REPEATS = 3
QUICK_SECONDS = 5
"""A command that takes longer is run once."""
LARGEST_GROUP = 100
"""On Nebius."""
LARGEST_TESTED = 256
"""A simulated node costs the sandbox 1.5 CPU-seconds a test, so larger clusters are deployed with no validation."""
UP = "pulumi up --yes --skip-preview"
FLEET = "type: fleet\nname: train\nnodes: 2\nresources: {gpu: 'H100:8'}\n"


@dataclass(frozen=True, order=True)
class Timing:
    seconds: float
    sandbox_cpu: float = 0


def sandbox_cpu(sandbox: Sandbox) -> float:
    """The CPU seconds of the simulated clouds and nodes so far, with their processes that have ended."""
    top, total = psutil.Process(sandbox.pid), 0.0
    for process in (top, *top.children(recursive=True)):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def once(project: Project, command: str, statuses: Sequence[int] = (0,)) -> Timing:
    words = [word.format(stack=project.name, python=sys.executable) for word in command.split()]
    cpu, started = sandbox_cpu(project.sandbox), time.perf_counter()
    process = project.start(*words[1:]) if words[0] == "pulumi" else project.spawn(*words)
    output = process.communicate()[0]
    seconds = time.perf_counter() - started
    if process.returncode not in statuses:
        raise SystemExit(f"{command} exited with {process.returncode}:\n{output[-3000:]}")
    return Timing(seconds, max(sandbox_cpu(project.sandbox) - cpu, 0))


def median(project: Project, command: str, statuses: Sequence[int] = (0,)) -> Timing:
    first = once(project, command, statuses)
    more = range(REPEATS - 1 if first.seconds < QUICK_SECONDS else 0)
    return statistics.median_low([first, *(once(project, command, statuses) for _ in more)])


def show(what: str, nodes: int | str, ours: Timing, floor_name: str, floor: float) -> None:
    what = what.replace(" -s {stack}", "")
    cells = [what, nodes, f"{ours.seconds:.2f}", f"{ours.sandbox_cpu:.2f}", floor_name, f"{floor:.2f}"]
    print(f"| {' | '.join(map(str, cells))} | {ours.seconds / floor:.1f}x |", flush=True)


def without_a_cluster(project: Project) -> None:
    (project.folder / "nccl.log").write_text(PLAIN_RUN)
    (project.folder / "fleet.yml").write_text(FLEET)
    (project.folder / "floor.py").write_text("import typer\nfrom pydantic import BaseModel\n")
    floor = median(project, "{python} floor.py").seconds
    show("gpufleet init", "", once(project, "gpufleet init new"), "Python with typer and pydantic", floor)
    for command in (
        "--help",
        "report nccl.log",
        "from-dstack fleet.yml",
        "schema",
        "clean",
        "offers --no-stock",
        "offers",
        "fabrics",
        "doctor --cloud crusoe",
    ):
        show(f"gpufleet {command}", "", median(project, f"gpufleet {command}"), "Python with typer and pydantic", floor)


def engine_commands(project: Project, empty: Project, kind: str, nodes: int) -> None:
    for ours, theirs in {
        "pulumi preview --expect-no-changes": "pulumi preview",
        "gpufleet preview -s {stack}": "pulumi preview",
        f"{UP} --expect-no-changes": UP,
        "gpufleet up -s {stack} --yes --skip-preview": UP,
        "pulumi refresh --yes --skip-preview": "pulumi refresh --yes --skip-preview",
    }.items():
        floor = median(empty, theirs).seconds
        show(f"{kind}: {ours}", nodes, median(project, ours), "An empty program", floor)


def stack_commands(project: Project, kind: str, nodes: int) -> None:
    floor = median(project, "pulumi stack export --show-secrets").seconds
    # A passive validation is inconclusive at best.
    commands = {"validate": 0, "validate --passive --watch 1": 3, "watch --once --watch 1": 0, "status": 0}
    commands = commands | {"history": 0} if nodes <= LARGEST_TESTED else {"status": 3}
    if kind == "vm":
        # Two cores cannot play more nodes than this within the time that each has to answer.
        only = "" if nodes <= LARGEST_TESTED else " --only train-1"
        commands |= {"export ansible": 0, f"run -c true{only}": 0, f"containers{only}": 0, "ssh train-1 -- true": 0}
    for words, status in commands.items():
        name, _, rest = words.partition(" ")
        command = f"gpufleet {name} -s {{stack}} {rest}".strip()
        show(f"{kind}: {command}", nodes, median(project, command, [status]), "pulumi stack export", floor)


def repair_commands(project: Project, kind: str, nodes: int, boot: float) -> None:
    for name in ("reboot", "replace"):
        node = project.outputs()["nodes"][-1]["id"]
        timing = once(project, f"gpufleet {name} {node} -s {{stack}} --yes --skip-preview")
        show(f"{kind}: gpufleet {name}", nodes, timing, "One boot", boot)


def life(folder: Path, kind: str, nodes: int, boot: float) -> None:
    with Sandbox(folder / "sandbox") as sandbox:
        sandbox.restart(boot=boot)
        spec = spec_of(kind, "crusoe" if kind == "vm" else "nebius", nodes)
        is_tested = nodes <= LARGEST_TESTED
        spec |= {} if is_tested else {"validation": False}
        project = Project(sandbox, folder / "ours", list_packages=True).configure(train=spec)
        empty = Project(sandbox, folder / "empty", "sandbox-empty", list_packages=True).program("import pulumi")
        once(empty, UP)
        # A node group cannot be made before its control plane runs.
        floor = ("One boot", boot) if kind == "vm" else ("Two boots", 2 * boot)
        goal = "a proven cluster" if is_tested else "a cluster that is set up"
        show(f"{kind}: from nothing to {goal}", nodes, once(project, UP), *floor)
        engine_commands(project, empty, kind, nodes)
        stack_commands(project, kind, nodes)
        repair_commands(project, kind, nodes, boot)
        destroy = "pulumi destroy --yes --skip-preview"
        show(f"{kind}: {destroy}", nodes, once(project, destroy), "An empty program", once(empty, destroy).seconds)


def main(
    nodes: Annotated[list[int] | None, typer.Option(help="May be repeated. The default is 2, 64 and 1,024.")] = None,
    kind: Annotated[list[str] | None, typer.Option(help="vm, kubernetes or slurm. The default is all.")] = None,
    boot: float = 20,
) -> None:
    compile_sources()
    print("| What | Nodes | Seconds | The sandbox's CPU seconds | Floor | Its seconds | Ratio |\n" + "|---" * 7 + "|")
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with Sandbox(folder / "sandbox") as sandbox:
            sandbox.restart()
            without_a_cluster(Project(sandbox, folder / "project"))
        for size, each in product(nodes or [2, 64, 1024], kind or ["vm", "kubernetes", "slurm"]):
            if each == "vm" or size <= LARGEST_GROUP:
                life(folder / f"{each}-{size}", each, size, boot)
            else:
                print(f"{each}: {size} nodes are skipped, since a group has at most {LARGEST_GROUP}", file=sys.stderr)


if __name__ == "__main__":
    typer.run(main)
