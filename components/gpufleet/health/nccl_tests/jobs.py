"""The job behind each kind of probe, for nccl-tests or for the worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gpufleet.catalog.bandwidth import GIB, Expectation, Workload, expect, large_size
from gpufleet.health.hardware.baseline import Baseline
from gpufleet.health.hardware.fabric import Rail
from gpufleet.nccl.isolate.probes import Probe
from gpufleet.nccl.judge.setup import network_of
from gpufleet.remote.launcher import Job, worker_command
from gpufleet.remote.nccl_settings import DEBUG, MAX_NODES_WITH_DEBUG

MIB = 2**20
_WARMUPS, _ITERATIONS = 2, 5
_THROUGH_OWN_NICS = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_ALGO": "Ring"}
# RCCL turns PXN off in small jobs. alltoall then goes straight from one rail to another, which not every fabric joins.
_ALONG_RAILS = {"NCCL_PXN_DISABLE": "0"}
WITHOUT_RACK_NVLINK = {"NCCL_MNNVL_ENABLE": "0"}


@dataclass(frozen=True)
class Plan:
    job: Job
    workload: Workload


def plan(
    probe: Probe,
    baseline: Baseline,
    rails: Mapping[str, Sequence[Rail]],
    *,
    own_floor: bool,
    for_worker: bool,
    racks: int | None = None,
) -> Plan:
    """`racks` is how many NVLink domains the job may use. Without it, what leaves a node goes through the NICs."""
    hardware = baseline.hardware
    gpus, nodes = hardware.gpus_per_node or 1, len(probe.nodes)
    collective = "alltoall" if probe.kind == "exchange" else "all_reduce"
    loopback = probe.kind in ("loopback", "own-ports")
    network = network_of(baseline.platforms)
    workload = Workload(collective, nodes, loopback=loopback, in_one_rack=racks == 1, network=network)
    figure = expect(hardware, workload)
    if isinstance(figure, Expectation) and figure.busbw is None and not hardware.nics_per_node:
        # Gigabytes would take minutes over plain Ethernet.
        largest = 256 * MIB if own_floor and probe.kind == "whole" else 32 * MIB
    else:
        sizes = {"whole": 8 * GIB, "rack": 8 * GIB, "port": GIB // 2, "own-ports": GIB // 2, "loopback": GIB}
        largest = sizes.get(probe.kind) or max(2 * GIB, large_size(collective, gpus * nodes))
    smallest = 8 * MIB if probe.kind == "whole" else largest
    if for_worker:
        steps = [smallest << step for step in range((largest // smallest).bit_length())]
        command = worker_command("collective", name=collective, sizes=steps, warmups=_WARMUPS, iterations=_ITERATIONS)
        # With no variables of its own, a job uses the processes that are already running.
        env = {}
    else:
        flags = f"-b {smallest // MIB}M -e {largest // MIB}M -f 2 -g 1 -w {_WARMUPS} -n {_ITERATIONS} -c 1"
        command = (f"{collective}_perf", *flags.split())
        env = DEBUG if nodes <= MAX_NODES_WITH_DEBUG else DEBUG | {"NCCL_DEBUG": "WARN"}

    if baseline.has_racks and not racks and (nodes > 1 or loopback):
        env = env | WITHOUT_RACK_NVLINK
    if "amd" in baseline.platforms and collective == "alltoall" and nodes > 1:
        env = env | _ALONG_RAILS

    used: dict[str, list[Rail]] = {}
    for node, port in probe.ends:
        used.setdefault(node, []).append(rails[node][port])
    node_env = {
        node: {
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "CUDA_VISIBLE_DEVICES": ",".join(str(rail.gpu) for rail in own),
            "NCCL_IB_HCA": "=" + ",".join(rail.port.name for rail in own),
        }
        for node, own in used.items()
    }
    job = Job(
        nodes=probe.nodes,
        ranks_per_node=len(probe.ports) // nodes or gpus,
        command=command,
        env=env | (_THROUGH_OWN_NICS if loopback else {}),
        node_env=node_env,
    )
    return Plan(job, replace(workload, size=largest))
