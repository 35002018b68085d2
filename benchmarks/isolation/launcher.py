"""A launcher and a clock on the fabric model, so that the product's whole `validate` runs in simulated time.

It answers in the text of nvidia-smi, sysfs, nccl-tests and the worker, which the product reads as it would a node's.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Literal

from benchmarks.isolation.clock import LAUNCH_SECONDS, Clock
from benchmarks.isolation.full_answers import full_answers
from benchmarks.isolation.host_answer import UPTIME_SECONDS, host_answer
from benchmarks.isolation.peer_answers import peer_answers
from benchmarks.isolation.workers import CANCEL_SECONDS, ModelWorkers
from gpufleet.health.clock import Clock as ValidationClock
from gpufleet.remote.launcher import Job, Output, Toolset
from gpufleet_sandbox.fabric import Fabric, Run, Settings, Test, render
from gpufleet_sandbox.fabric.imex import imex_status
from gpufleet_sandbox.fabric.settings import uses_pxn
from gpufleet_sandbox.fabric.uplinks import Traffic

# Assumed, as the cost of a launch is: connecting and five calls of nvidia-smi; then looking for MPI.
HOST_CHECK_SECONDS = 3
TOOL_CHECK_SECONDS = 1

Software = Literal["both", "nccl-tests", "pytorch"]
_PYTORCH = "PyTorch 2.8.0 on the nodes"
TOOLSETS: Mapping[Software, Toolset] = {
    "both": Toolset(no_pytorch="", pytorch=_PYTORCH),
    "nccl-tests": Toolset(),
    "pytorch": Toolset(no_nccl_tests="no nccl-tests was found", no_pytorch="", pytorch=_PYTORCH),
}


class ModelLauncher(ValidationClock):
    nccl_env: Mapping[str, str] = {}
    slow_storage = ()
    preparation = ()
    tools: Collection[str] = ("ib_write_bw", "ssh-keyscan")

    def __init__(
        self,
        fabric: Fabric,
        names: Sequence[str],
        launch_seconds: float = LAUNCH_SECONDS[0],
        toolset: Software = "both",
    ) -> None:
        self.toolset = TOOLSETS[toolset]
        self.nodes: dict[str, str | None] = dict.fromkeys(names)
        self.clock = Clock()
        self.after_host_checks: list[tuple[float, ...]] = []
        self.after_rounds: list[tuple[float, ...]] = []
        self.timed_out = False
        self.jobs: list[Job] = []
        self.launches_by_node: Counter[str] = Counter()
        """Each MPI job and each start of the worker."""
        self._workers = ModelWorkers(fabric)
        self.workers = self._workers.running
        """The nodes on which the worker is running."""
        self._fabric = fabric
        self._launch_seconds = launch_seconds

    def now(self) -> float:
        return self.clock.seconds[0]

    async def sleep(self, seconds: float) -> None:
        self.clock.wait(seconds)

    async def execute(self, nodes: Sequence[str], script: str, timeout: float) -> list[Output]:
        if (answers := full_answers(self._fabric, nodes, script, in_use=self.workers)) is not None:
            self.clock.wait(max(output.seconds for output in answers))
            return answers
        if "\nsection gpus " not in script:
            self.clock.wait(TOOL_CHECK_SECONDS)
            return [Output(text, 0) for text in peer_answers(self._fabric, nodes, script, self.tools)]
        outputs = [self._inspect(node) for node in nodes]
        self.clock.wait(timeout if any(output.status is None for output in outputs) else HOST_CHECK_SECONDS)
        self.after_host_checks.append(self.clock.seconds)
        return outputs

    async def prepare(self, nodes: Sequence[str], image: str, timeout: float) -> dict[str, str]:
        self.clock.wait(TOOL_CHECK_SECONDS)
        if not self.toolset.no_pytorch:
            self._start_workers(nodes)
        return {}

    async def launch(self, jobs: Sequence[Job], timeout: float) -> list[Output]:
        self.jobs += jobs
        self._start_workers([node for job in jobs if job.is_for_worker for node in job.nodes])
        self.launches_by_node.update(node for job in jobs if not job.is_for_worker for node in job.nodes)
        given_up = self._workers.given_up
        with self._fabric.at_once([self._traffic(job) for job in jobs if len(job.nodes) > 1]):
            outputs = [self._run(job, timeout) for job in jobs]
        self.timed_out |= any(output.status is None for output in outputs)
        self.clock.jobs([self._cost(*pair) for pair in zip(jobs, outputs, strict=True)], timeout)
        self.clock.wait(CANCEL_SECONDS if self._workers.given_up > given_up else 0)
        self.after_rounds.append(self.clock.seconds)
        return outputs

    async def stop_workers(self) -> None:
        self._workers.release(self.workers)
        self.workers.clear()

    def _start_workers(self, nodes: Collection[str]) -> None:
        if new := set(nodes) - self.workers:
            self.workers |= new
            self.launches_by_node.update(new)
            self.clock.launch()

    def _traffic(self, job: Job) -> Traffic:
        nics = self._fabric.nodes[job.nodes[0]].board.nics
        collective = "alltoall" if "alltoall" in " ".join(job.command) else "all_reduce"
        return Traffic(job.nodes, collective=collective, nics=min(1, job.ranks_per_node / (nics or 1)))

    def _cost(self, job: Job, output: Output) -> tuple[int, float]:
        if job.is_for_worker or output.status is None:
            return 0, output.seconds
        return 1, output.seconds - self._launch_seconds

    def _inspect(self, node: str) -> Output:
        host = self._fabric.host(node, at=UPTIME_SECONDS + self.clock.seconds[0])
        if not host.reachable:
            return Output("", None, lost={node: f"{node} gave no answer"})
        imex = imex_status(*self._fabric.rack_of(node)) if host.model.rack else (127, "")
        text = host_answer(host, self._fabric.nodes[node].hostname or node, len(self.after_host_checks), imex)
        return Output(text, None if host.hung_driver else 0)

    def _simulate(self, job: Job) -> Run:
        return self._fabric.run(_test(job.command, "NCCL_P2P_DISABLE" in job.env), job.nodes, _settings(job))

    def _run(self, job: Job, timeout: float) -> Output:
        if missing := self.toolset.no_pytorch if job.is_for_worker else self.toolset.no_nccl_tests:
            raise AssertionError(f"{job.command[0]} was launched although {missing}")
        if job.is_for_worker:
            return self._workers.run(job, _settings(job), timeout)
        self._workers.release(job.nodes)
        run = self._simulate(job)
        # Debug lines are most of the cost, and a sound probe's say nothing that would change its reading.
        telling = run.failure or len(run.rows) > 1 or not all(r.member.ports and r.member.gpudirect for r in run.ranks)
        text = render(run, debug=bool(telling) and job.env["NCCL_DEBUG"] == "INFO")
        seconds = self._launch_seconds + run.seconds
        if seconds > timeout:
            return Output(text.partition("out-of-place")[0], None, timeout)
        return Output(text, run.status, seconds)


def _settings(job: Job) -> dict[str, Settings]:
    settings = {}
    for_all = job.env.keys() & {"CUDA_VISIBLE_DEVICES", "NCCL_MNNVL_ENABLE", "NCCL_PXN_DISABLE"}
    for node in job.nodes if for_all else job.node_env:
        env = {**job.env, **job.node_env.get(node, {})}
        ports, gpus = env.get("NCCL_IB_HCA"), env.get("CUDA_VISIBLE_DEVICES")
        settings[node] = Settings(
            devices=tuple(re.findall(r"(\w+):", ports)) if ports else None,
            gpus=tuple(map(int, gpus.split(",")))[: job.ranks_per_node] if gpus else None,
            rack_nvlink=env.get("NCCL_MNNVL_ENABLE") != "0",
            pxn=uses_pxn(env),
        )
    return settings


@lru_cache
def _test(command: tuple[str, ...], loopback: bool) -> Test:
    flags = {flag: int(value.removesuffix("M")) for flag, value in zip(command[1::2], command[2::2], strict=True)}
    sizes = (flags["-b"] * flags["-f"] ** step for step in range(32))
    return Test(
        command[0].removesuffix("_perf"),
        tuple(size * 2**20 for size in sizes if size <= flags["-e"]),
        iterations=flags["-n"],
        warmups=flags["-w"],
        checks=flags["-c"],
        loopback=loopback,
    )
