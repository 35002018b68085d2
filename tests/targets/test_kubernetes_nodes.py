"""How a Kubernetes node that has lost its kubelet or its driver is seen."""

from datetime import UTC, datetime, timedelta

import pytest

from gpufleet.kube.nodes import KubeNode
from gpufleet.targets.kubernetes_condition import kubernetes_condition

CONTAINER = {"resources": {"limits": {"nvidia.com/gpu": "8"}}}
JOB = {"metadata": {"name": "job", "namespace": "default"}, "spec": {"containers": [CONTAINER]}}


def node(pods=(), **status):
    return KubeNode({"metadata": {"name": "n", "uid": "u"}, "spec": {}, "status": status}, pods)


@pytest.mark.parametrize(("seconds", "is_busy"), [(30, True), (290, True), (310, False)])
def test_a_job_is_waited_for_until_kubernetes_gives_its_node_up(seconds, is_busy):
    since = (datetime.now(UTC) - timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")
    silent = node([JOB], conditions=[{"type": "Ready", "status": "Unknown", "lastTransitionTime": since}])
    condition = kubernetes_condition(silent, "n", ())
    assert (condition.busy, condition.down.code) == (is_busy, "node-not-ready")


def test_a_node_that_has_lost_all_its_gpus_is_still_a_gpu_node():
    assert node(allocatable={"nvidia.com/gpu": "0"}).has_gpus
    assert not node(allocatable={"pods": "110"}).has_gpus
