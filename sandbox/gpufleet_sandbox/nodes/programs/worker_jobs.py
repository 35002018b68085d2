"""How the nodes of one of the worker's jobs meet, and what the fabric model gives each of them."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpufleet_sandbox.fabric.worker.errors import traceback
from gpufleet_sandbox.fabric.worker.job import Measured, WorkerJob
from gpufleet_sandbox.fabric.worker.run import JOINED, NodeOutput, render, run_measurement
from gpufleet_sandbox.nodes.calls import Call
from gpufleet_sandbox.nodes.programs import nccl
from gpufleet_sandbox.nodes.programs.mpirun import connects

_NO_DRIVER = (
    "RuntimeError: Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU and installed a "
    "driver from http://www.nvidia.com/Download/index.aspx"
)


@dataclass(eq=False)
class Part:
    """One node's ranks of a job."""

    call: Call
    """With the environment of those ranks."""
    order: Mapping[str, Any]
    gpus: Sequence[int]
    is_warm: bool
    output: asyncio.Future[NodeOutput] = field(default_factory=asyncio.Future)
    uses_nccl: bool = False


class Store:
    """A worker's TCP store, in which the jobs whose first node it is meet."""

    def __init__(self, call: Call, address: str) -> None:
        self._call, self._address = call, address
        self._jobs: dict[object, list[Part]] = {}

    def is_reached(self, call: Call, address: str, port: int) -> bool:
        """It listens on one address only."""
        own = self._call
        if address.startswith("127.") or self._address.startswith("127."):
            is_right = address == self._address and call.guest is own.guest
        else:
            is_right = call.resolve(address) is own.guest
        return is_right and connects(call, own, port)

    def join(self, part: Part) -> None:
        """Run the job if this is its last node. One with a rank missing or given twice, or a used id, never runs."""
        parts = self._jobs.setdefault(part.order["run"], [])
        parts.append(part)
        ranks, size = part.order["ranks"], part.order["size"]
        if len(parts) * ranks == size and not any(each.output.cancelled() for each in parts):
            parts.sort(key=lambda each: each.order["first_rank"])
            if [each.order["first_rank"] for each in parts] == list(range(0, size, ranks)):
                run_job(parts)


def run_job(parts: Sequence[Part]) -> None:
    first, calls = parts[0], [part.call for part in parts]
    name, options, variables = first.order["measurement"], first.order["options"], nccl.variables(first.call)
    job = WorkerJob(
        [call.guest.id for call in calls],
        first.order["ranks"],
        {part.call.guest.id: nccl.settings(part.call, part.gpus) for part in parts},
        loopback=nccl.is_loopback(first.call, options.get("name", "")),
        env=variables,
        debug=variables.get("NCCL_DEBUG", "").upper(),
        warm={part.call.guest.id for part in parts if part.is_warm},
    )
    fabric = first.call.network.fabric()
    measured, outputs = run_measurement(fabric, job, name, options)
    if failure := _failure_on_nodes(calls, measured):
        outputs = render(fabric, job, failure)
    statuses = {output.status for output in outputs.values()}
    nccl.record_work(calls, f"worker's {name}", "error" if 1 in statuses else "hung" if None in statuses else "ok")
    for part in parts:
        part.uses_nccl = measured.communicators > 0
        part.output.set_result(outputs[part.call.guest.id])


def _failure_on_nodes(calls: Sequence[Call], measured: Measured) -> Measured | None:
    """Return a failure whose cause is outside the fabric model."""
    lines = {call.guest.id: traceback(_NO_DRIVER) for call in calls if not nccl.has_driver(call)}
    if lines:
        return Measured({}, 0, lines=lines, failed=tuple(lines))
    if not measured.communicators:
        return None
    first = calls[0].guest.id
    if nccl.is_blocked(calls):
        return Measured({}, float("inf"), lines={first: [JOINED]})
    lines = {call.guest.id: [warning] for call in calls if (warning := nccl.graph_file_warning(call))}
    if not lines:
        return None
    return Measured({}, 0, lines=lines | {first: [JOINED, *lines.get(first, ())]}, failed=tuple(lines))
