"""`gpufleet validate` and `watch` on someone's cluster of AMD nodes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from gpufleet_sandbox.boards.profiles import PROFILES
from tests.sandbox.kubernetes.harness import NO_GPU, Kubernetes, eventually, pod, worker
from tests.sandbox.nodes.test_live_faults import add

pytestmark = pytest.mark.extended
GPU = "amd.com/gpu"


def test_amd_nodes_are_tested_in_pods_and_checked_beside_a_job(tmp_path):
    nodes = [worker(number, PROFILES["mi300x"], preinstalled=["rdma"]) for number in (1, 2, 3, 4)]
    with Kubernetes(tmp_path, worker(0, NO_GPU), *nodes) as kubernetes:

        def verdict(*words):
            command = [Path(sys.executable).with_name("gpufleet"), *words, f"--kubeconfig={kubernetes.file}", "--json"]
            done = subprocess.run(command, capture_output=True, text=True, env={"HOME": str(tmp_path)})
            assert done.stdout, done.stderr
            found = json.loads(done.stdout)
            print(found["findings"])
            return found["verdict"], {(it["node"], it["code"]) for it in found["findings"] if it["severity"] == "fail"}

        eventually(lambda: all(kubernetes.offered(number) == {GPU: 8} for number in (1, 2, 3, 4)))
        assert verdict("validate") == ("pass", set())

        kubernetes.create("/api/v1/namespaces/default/pods", pod("job", {GPU: 8}, nodeName="node-4"))
        add(kubernetes, "slow-nic:node-2", "ecc-errors:node-4")
        assert verdict("validate") == ("fail", {("node-2", "slow-port"), ("node-4", "ecc-errors")})
        watched = verdict("watch", "--once", "--watch=1")
        assert (watched[0], {node for node, _ in watched[1]}) == ("fail", {"node-4"})
        assert kubernetes.phases() == {"job": "Running"}
