"""What NCCL does in any process that loads it: nccl-tests' or PyTorch's."""

import re
from collections.abc import Sequence
from dataclasses import replace

from gpufleet_sandbox.fabric import Settings
from gpufleet_sandbox.fabric.settings import nccl_variables, read_settings, uses_ring
from gpufleet_sandbox.nodes.calls import Call
from gpufleet_sandbox.nodes.jail import MEMLOCK
from gpufleet_sandbox.nodes.programs.hardware import has_imex_list
from gpufleet_sandbox.nodes.programs.mpirun import connects
from gpufleet_sandbox.nodes.pytorch import installed_pytorch
from gpufleet_sandbox.nodes.rootfs import HPCX, IMEX_CHANNELS, KFD

GPU_WORK_LOG = "/var/log/gpufleet-simulated-gpu-work"


def variables(call: Call) -> dict[str, str]:
    """Return the environment plus nccl.conf. NCCL exports that file's settings, so nccl-tests sees them too."""
    name = "rccl.conf" if call.guest.host.model.amd else "nccl.conf"
    paths = (call.environment.get("NCCL_CONF_FILE") or f"{call.account.home}/.{name}", f"/etc/{name}")
    return nccl_variables("\n".join(call.files.read(path) or "" for path in paths), call.environment)


def has_driver(call: Call) -> bool:
    return call.files.exists(KFD if call.guest.host.model.amd else "/usr/local/bin/nvidia-smi")


def visible_gpus(call: Call, numbers: range) -> list[int]:
    """List the GPUs that CUDA gives these numbers. An index past the last GPU means that there is no such GPU."""
    count, listed = len(call.guest.host.gpus), call.environment.get("CUDA_VISIBLE_DEVICES")
    visible = list(range(count)) if listed is None else [int(n) for n in listed.split(",") if n.strip().isdecimal()]
    return [visible[n] if n < len(visible) else count + n - len(visible) for n in numbers]


def settings(call: Call, gpus: Sequence[int]) -> Settings:
    version = re.search(r"\d+\.\d+", call.files.read(f"{HPCX}/VERSION") or "")
    has_plugin = "nccl_rdma_sharp_plugin" in call.environment.get("LD_LIBRARY_PATH", "")
    has_library = pytorch.verbs_library if (pytorch := installed_pytorch(call.files)) else True
    found = read_settings(
        call.guest.node,
        call.guest.host,
        variables(call),
        read=lambda path: call.files.read(call.absolute(path)),
        hpcx=version[0] if version and has_plugin else None,
        verbs=has_library and call.files.exists("/dev/infiniband/uverbs0"),
        memlock=call.environment.get(MEMLOCK, "unlimited"),
    )
    enough_shm = not call.container or call.container.spec.large_shm
    found = replace(found, imex_channel=call.files.exists(f"{IMEX_CHANNELS}/channel0") and has_imex_list(call))
    return replace(
        found, gpus=tuple(gpus), enough_shm=enough_shm, hostname=call.jail.hostname, verbs_library=has_library
    )


def is_loopback(call: Call, collective: str) -> bool:
    """Check whether the GPUs of one node talk through their NICs."""
    own = variables(call)
    # NVLS does not need P2P, so it keeps an all_reduce on NVLink.
    in_switch = collective == "all_reduce" and not uses_ring(own) and call.guest.host.model.sums_in_switch
    return own.get("NCCL_P2P_DISABLE") == own.get("NCCL_SHM_DISABLE") == "1" and not in_switch


def is_blocked(ends: Sequence[Call]) -> bool:
    """Check whether a firewall cuts the ring of TCP connections over which a communicator is set up."""
    return not all(connects(one, other) for one, other in zip(ends, [*ends[1:], ends[0]], strict=True))


def graph_file_warning(call: Call) -> str | None:
    """Return NCCL's warning if NCCL_GRAPH_FILE is missing. Unlike a missing topology file, this is fatal."""
    path = variables(call).get("NCCL_GRAPH_FILE")
    if not path or call.files.exists(call.absolute(path)):
        return None
    place = f"{call.jail.hostname}:{call.pid}:{call.pid} [0] graph/xml.cc:1041"
    return f"{place} NCCL WARN Could not open XML graph file {path} : No such file or directory"


def debug_file(call: Call, own: dict[str, str], pid: int) -> str | None:
    """Return the file that NCCL logs to under these variables, or None if it prints."""
    path = own.get("NCCL_DEBUG_FILE", "").replace("%h", call.jail.hostname).replace("%p", str(pid))
    return call.absolute(path) if path and not path.startswith("/dev/std") else None


def record_work(ends: Sequence[Call], work: str, outcome: str) -> None:
    for call in ends:
        call.guest.files.write(GPU_WORK_LOG, f"{work} on {len(ends)} nodes: {outcome}\n", append=True)
