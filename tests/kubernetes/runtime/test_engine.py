"""GpuRuntime and NcclValidation on anyone's cluster, through the real engine, pulumi-kubernetes and Helm."""

import re

import pytest

from tests.sandbox.kubernetes.harness import NO_GPU, Kubernetes, pod, worker
from tests.sandbox.nodes.harness import OPEN_BOARD

PROGRAM = """
import os
from pathlib import Path

import pulumi
from gpufleet import GpuRuntime, GpuRuntimeArgs, NcclValidation, NcclValidationArgs

kubeconfig = Path(os.environ["CLUSTER"]).read_text()
sharing = {"time_slicing": int(os.environ["REPLICAS"])}
groups = [
    {"name": "serve", "selector": {"pool": "t4"}, "taints": "team=ml", "sharing": sharing},
    {"name": "train", "selector": {"pool": "h100"}},
]
settings = {"install": "device-plugin", "preinstalled": ["driver", "toolkit"], "timeout_seconds": os.environ["WAIT"]}
runtime = GpuRuntime("gpus", GpuRuntimeArgs(kubeconfig=kubeconfig, groups=groups, runtime=settings))
target = {"kubeconfig": kubeconfig, "selector": {"pool": "h100"}}
nccl = NcclValidation("nccl", NcclValidationArgs(kubernetes=target), pulumi.ResourceOptions(depends_on=[runtime.test]))
pulumi.export("gpus", runtime.proof)
pulumi.export("nccl", nccl.validation)
"""
IMAGE = ("driver", "toolkit", "rdma")


@pytest.mark.extended
def test_from_the_first_deploy_to_a_clean_destroy(stack, tmp_path):
    taint = {"key": "team", "value": "ml", "effect": "NoSchedule"}
    nodes = [worker(0, NO_GPU), worker(1, labels={"pool": "t4"}, taints=[taint], preinstalled=IMAGE)]
    nodes += [worker(number, OPEN_BOARD, {"pool": "h100"}, preinstalled=IMAGE) for number in (2, 3)]
    with Kubernetes(tmp_path, *nodes) as kubernetes:
        env = {"CLUSTER": str(kubernetes.file), "REPLICAS": "5", "WAIT": "300"}
        stack.program(PROGRAM).up(env=env).succeeds()
        first = stack.outputs(None)
        serve = first["gpus"]["groups"]["serve"]
        assert (serve["resource"], serve["seen"], serve["pods_run"]) == ("nvidia.com/gpu.shared", {"node-1": 5}, 5)
        assert (first["nccl"]["verdict"], first["nccl"]["tested_nodes"]) == ("pass", ["id-2", "id-3"])
        assert "client-key-data" not in stack.state_file.read_text()

        kubernetes.join(worker(4, labels={"pool": "t4"}, taints=[taint]))
        env |= {"REPLICAS": "8", "WAIT": "3"}
        stack.up(env=env).fails(
            "the GPU verdict is fail", "node-4 [operand-stuck]", "should offer nvidia.com/gpu.shared"
        )
        assert stack.outputs(None)["gpus"]["verdict"] == "fail"

        kubernetes.leave(4)
        env |= {"WAIT": "300"}
        stack.up(env=env).succeeds()
        assert stack.outputs(None)["gpus"]["groups"]["serve"]["pods_run"] == 8
        assert stack.outputs(None)["nccl"] == first["nccl"]
        stack.preview("--expect-no-changes", env=env).succeeds()

        stack.destroy(env=env).succeeds()
        assert "gpufleet" not in kubernetes.kubectl("get", "namespaces")
        assert "gpufleet/group" not in kubernetes.node(1)["metadata"]["labels"]


WITH_A_CHART = """
import os
from pathlib import Path

import pulumi
from gpufleet import GpuRuntime, GpuRuntimeArgs

values = {"updateStrategy": {"type": os.environ["STRATEGY"]}, "note": pulumi.Output.secret("hunter2")}
settings = {"install": "device-plugin", "preinstalled": ["driver", "toolkit"], "chart": {"values": values}}
runtime = GpuRuntime("gpus", GpuRuntimeArgs(kubeconfig=Path(os.environ["CLUSTER"]).read_text(), runtime=settings))
verdict = runtime.proof["verdict"]
if os.environ.get("FAIL"):
    # The plugin has no such type.
    verdict = pulumi.CustomResource("gpufleet:index:Unknown", "other", {"after": verdict}).id
pulumi.export("verdict", verdict)
"""


@pytest.mark.extended
def test_a_failed_helm_upgrade_leaves_no_pass_and_another_failure_does(stack, tmp_path):
    with Kubernetes(tmp_path, worker(0, NO_GPU), worker(1, preinstalled=IMAGE)) as kubernetes:
        env = {"CLUSTER": str(kubernetes.file), "STRATEGY": "RollingUpdate"}
        stack.program(WITH_A_CHART).up(env=env).succeeds()
        stack.up(env=env | {"FAIL": "yes"}).fails("does not know")
        assert stack.outputs(None) == {"verdict": "pass"}

        failed = stack.up(env=env | {"STRATEGY": "Sideways"}).fails("updateStrategy")
        assert stack.outputs(None) == {"verdict": "inconclusive"}
        assert any(it.get("initErrors") for it in stack.resources() if it["type"].endswith(":Release"))
        assert "hunter2" not in failed.text + stack.state_file.read_text()


WITH_A_DRIVER = """
import os
from pathlib import Path

import pulumi
from gpufleet import GpuRuntime, GpuRuntimeArgs

settings = {"driver_version": os.environ["DRIVER"]}
args = GpuRuntimeArgs(kubeconfig=Path(os.environ["CLUSTER"]).read_text(), runtime=settings, sharing={"time_slicing": 2})
pulumi.export("verdict", GpuRuntime("gpus", args).proof["verdict"])
"""


@pytest.mark.extended
def test_a_new_driver_is_refused_while_a_job_uses_the_gpus(stack, tmp_path):
    with Kubernetes(tmp_path, worker(0, NO_GPU), worker(1)) as kubernetes:

        def driver():
            return kubernetes.get("/apis/nvidia.com/v1/clusterpolicies")["items"][0]["spec"]["driver"]["version"]

        env = {"CLUSTER": str(kubernetes.file), "DRIVER": "580.126.20"}
        stack.program(WITH_A_DRIVER).up(env=env).succeeds()
        [slot] = kubernetes.offered(1)
        kubernetes.create("/api/v1/namespaces/default/pods", pod("job", {slot: 1}, nodeName="node-1"))
        stack.up(env=env).succeeds()

        env["DRIVER"] = "580.173.02"
        refused = stack.up(env=env).fails("node-1, whose GPUs are busy", "A new driver")
        assert (driver(), stack.outputs(None), "Traceback" in refused.text) == (
            "580.126.20",
            {"verdict": "pass"},
            False,
        )
        stack.up(env=env | {"GPUFLEET_FORCE": re.search(r"GPUFLEET_FORCE=(\w+)", refused.text)[1]}).succeeds()
        assert driver() == "580.173.02"
