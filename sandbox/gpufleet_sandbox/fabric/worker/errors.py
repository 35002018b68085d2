"""What a rank prints when it fails, in the words of PyTorch 2.13."""

import math
from collections import defaultdict
from dataclasses import replace

from gpufleet_sandbox.fabric.host import Host
from gpufleet_sandbox.fabric.log import NCCL_RESULTS, NCCL_VERSION, nccl_lines, warnings_of
from gpufleet_sandbox.fabric.model import Fabric
from gpufleet_sandbox.fabric.runs import Failure, Rank, Run
from gpufleet_sandbox.fabric.worker.job import Measured, WorkerJob

_CUDA_ADVICE = (
    "CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be "
    "incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1"
)
_NOT_INITIALIZED = (
    "RuntimeError: Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions before calling "
    "NumCudaDevices() that might have already set an error? Error 802: system not yet initialized"
)
_NCCL_DETAILS = {
    "invalid": "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.",
    "unhandled": "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error. ",
    "remote": "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.",
}
"""By the first word of NCCL's own text."""


def traceback(error: str) -> list[str]:
    return ["Traceback (most recent call last):", '  File "<string>", line 1, in <module>', *error.split("\n")]


def out_of_memory(host: Host, gpu: int, size: int) -> str:
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {size / 2**30:.2f} GiB. GPU {gpu} has a total "
        f"capacity of {host.model.memory_mib / 1024:.2f} GiB of which {size / 2**31:.2f} GiB is free."
    )


def failure_to_start(fabric: Fabric, job: WorkerJob) -> Measured | None:
    """Return what becomes of any measurement whose ranks cannot all open their GPUs."""
    lines: dict[str, list[str]] = defaultdict(list)
    hangs = False
    for node in job.nodes:
        host = fabric.host(node)
        if not host.reachable or host.hung_driver:
            hangs = True
            continue
        for error in filter(None, (_cuda_error(host, gpu) for gpu in job.gpus(node))):
            lines[node] += traceback(error)
    if lines:
        return Measured({}, 0, lines=dict(lines), failed=tuple(lines))
    return Measured({}, math.inf) if hangs else None


def nccl_output(run: Run, job: WorkerJob) -> dict[str, list[str]]:
    """Return NCCL's own lines, by node."""
    lines: dict[str, list[str]] = defaultdict(list)
    for number, line in nccl_lines(run, job.debug, warm=job.warm):
        lines[run.ranks[number].member.node.name] += line.split("\n")
    return lines


def failure_of(run: Run, job: WorkerJob) -> Measured:
    """Return what becomes of a measurement whose collective failed or hung."""
    assert run.failure
    lines = nccl_output(run, job)
    measured = Measured({}, run.seconds, communicators=1, lines=lines)
    if math.isinf(run.seconds):
        return measured
    node = run.failure.member.node.name
    for rank in run.ranks:
        if rank.member is run.failure.member:
            lines[node] += traceback(_error(run, run.failure, rank))
    return replace(measured, failed=(node,))


def _cuda_error(host: Host, gpu: int) -> str | None:
    if host.fabric_manager is False:
        return _NOT_INITIALIZED
    if gpu >= len(host.gpus):
        cause = "invalid device ordinal\nGPU device may be out of range, do you have enough GPUs?"
    elif host.gpus[gpu].error:
        cause = "CUDA-capable device(s) is/are busy or unavailable"
    else:
        return None
    return f"torch.AcceleratorError: CUDA error: {cause}\n{_CUDA_ADVICE}"


def _error(run: Run, failure: Failure, rank: Rank) -> str:
    if failure.cause not in NCCL_RESULTS:
        return out_of_memory(rank.member.host, rank.device, max(run.test.sizes))
    result = NCCL_RESULTS[failure.cause]
    return (
        "torch.distributed.DistBackendError: NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:93, "
        f"{result}, NCCL version {NCCL_VERSION}\n{_NCCL_DETAILS[result.split()[0]]}\n"
        f"Last error:\n{warnings_of(failure, rank)[-1][1]}"
    )
