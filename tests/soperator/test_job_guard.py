from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from gpufleet.errors import GpufleetError
from gpufleet.provider.kubernetes.gpus import job_guard
from gpufleet.remote.slurm.soperator import SlurmController
from gpufleet.spec.slurm_cluster import NAMESPACE

pytestmark = pytest.mark.anyio


def worker(index):
    slurmd = {"name": "slurmd", "resources": {"limits": {"nvidia.com/gpu": 8}}}
    return {
        "metadata": {"name": f"h100-{index}", "namespace": NAMESPACE},
        "spec": {"nodeName": f"node-{index}", "containers": [slurmd]},
        "status": {"phase": "Running"},
    }


async def test_a_new_driver_waits_for_slurms_jobs_and_not_for_its_idle_workers(monkeypatch):
    nodes = [SimpleNamespace(name=f"node-{index}") for index in range(2)]
    monkeypatch.setattr(job_guard, "evictable_pods", AsyncMock(return_value=[worker(0), worker(1)]))
    monkeypatch.setattr(SlurmController, "busy_workers", AsyncMock(side_effect=[set(), {"h100-1"}]))
    await job_guard.refuse_to_end_jobs(None, nodes, "A new driver", "c123456")
    with pytest.raises(GpufleetError, match=r"node-1, whose GPUs are busy") as refusal:
        await job_guard.refuse_to_end_jobs(None, nodes, "A new driver", "c123456")
    assert "node-0" not in str(refusal.value)
