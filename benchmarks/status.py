"""How long `gpufleet status` takes, beside `pulumi stack export` alone: python -m benchmarks.status --help"""

import json
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from benchmarks.project import Project, cluster
from gpufleet.findings.model import Finding
from gpufleet.history.limits import MAX_BYTES
from gpufleet.history.store import History
from gpufleet_sandbox.testing import Sandbox

REPEATS = 7


def fill_history(path: Path, ids: dict[str, str]) -> int:
    """Gives every node a pass and a tenth of them an open incident, in a file near its limit. Returns how many."""
    bad = list(ids)[::10]
    with History(path) as history:
        while path.stat().st_size < 0.85 * MAX_BYTES:
            for node in bad:
                findings = [Finding.of("unreachable", node=node, evidence=["x" * 200])]
                history.close(history.open_incident("train", node, ids[node], findings)[0].id)
        history.set_results("train", {node: (id_, ()) for node, id_ in ids.items()})
        for node in bad:
            history.open_incident("train", node, ids[node], [Finding.of("earlier-failure", node=node, severity="fail")])
    return len(bad)


def timed(project: Project, *command: str) -> tuple[float, str]:
    started = time.perf_counter()
    output = project.spawn(*command, "--stack", project.name).communicate()[0]
    return time.perf_counter() - started, output


def measure(folder: Path, cloud: str, nodes: int) -> list[str]:
    with Sandbox(folder / "sandbox") as sandbox:
        project = Project(sandbox, folder / "project")
        project.configure(train=cluster(cloud=cloud, nodes=nodes, validation=False))
        engine = project.start("up", "--yes", "--skip-preview")
        if (output := engine.communicate()[0]) and engine.returncode:
            raise SystemExit(output[-3000:])
        history = folder / "history.sqlite"
        history.unlink(missing_ok=True)
        bad = fill_history(history, project.ids())
        status = ["gpufleet", "status", f"--history={history}"]
        [found] = json.loads(timed(project, *status, "--json")[1])["clusters"]
        states = [node["state"] for node in found["nodes"]]
        if (states.count("bad"), states.count("good")) != (bad, nodes - bad):
            raise SystemExit(f"status is wrong: {found['not_read'] or set(states)}")
        runs = [
            (timed(project, *status)[0], timed(project, "pulumi", "stack", "export", "--show-secrets")[0])
            for _ in range(REPEATS)
        ]
    ours, export = map(statistics.median, zip(*runs, strict=True))
    return [cloud, f"{nodes:,}", f"{ours:.2f} s", f"{export:.2f} s", f"{ours / export:.2f}x"]


def main(
    nodes: int = 1024,
    cloud: str = "crusoe",
    keep: Annotated[
        Path | None, typer.Option(help="A folder that keeps the deployed cluster for the next run.")
    ] = None,
) -> None:
    with TemporaryDirectory() as temporary:
        cells = measure(keep.absolute() if keep else Path(temporary), cloud, nodes)
    print("| Cloud | Nodes | `gpufleet status` | `pulumi stack export` | Ratio |\n" + "|---" * 5 + "|")
    print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    typer.run(main)
