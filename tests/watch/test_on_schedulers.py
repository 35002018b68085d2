"""`gpufleet watch` on Kubernetes and Slurm stacks, through the real engine."""

import asyncio
import json

import pytest

from gpufleet.kube.api import connect
from gpufleet.kube.drain import evictable_pods
from gpufleet.state.stack import read_stack
from tests.kubernetes.clusters.harness import PODS, group, spec
from tests.soperator.test_verdict import slurm
from tests.support.stack import wait_for
from tests.watch.running import Watch

pytestmark = pytest.mark.extended


def kubernetes(stack):
    """Returns a function that makes one call to the cluster's API."""
    [cluster] = read_stack(stack.pulumi("stack", "export", "--show-secrets").text).clusters

    async def call(work):
        async with connect(cluster.kubernetes.kubeconfig) as api:
            return await work(api)

    return lambda work: asyncio.run(call(work))


def namespaces(ask, purpose):
    found = ask(lambda api: api.items("/api/v1/namespaces"))
    live = (it["metadata"] for it in found if "deletionTimestamp" not in it["metadata"])
    return {it["name"] for it in live if it["name"].startswith(f"gpufleet-{purpose}")}


def test_kubernetes_nodes_are_watched_from_pods_that_block_nothing_and_go_after_a_kill(stack):
    groups = {"h100": group(3), "notebooks": group(1, "L40S:1", sharing={"time_slicing": 2})}
    stack.configure(train=spec("nebius", runtime={}, node_groups=groups)).up().succeeds()
    first, second, third = (node["name"] for node in stack.outputs()["nodes"] if node["group"] == "h100")
    ask = kubernetes(stack)
    with Watch.on_stack(stack) as watch:
        watch.says("watching  4 nodes: 4 good")
        assert not [pod for pod in ask(lambda api: evictable_pods(api, {first})) if "gpufleet-watch" in str(pod)]
        stack.sandbox.add_faults(f"xid:{first},code=79")
        watch.says(f"{first}  opened #1  xid")
        wait_for(lambda: "xid" in json.dumps(ask(lambda api: api.get(f"/api/v1/nodes/{first}"))["metadata"]))
        watch.process.kill()
    left = namespaces(ask, "watch")
    assert len(left) == 2

    with Watch.on_stack(stack) as watch:
        watch.says("watching  4 nodes: 3 good, 1 bad")
        wait_for(lambda: not left & namespaces(ask, "watch"))
        for namespace in namespaces(ask, "watch"):
            ask(lambda api: api.delete(f"/api/v1/namespaces/{namespace}/pods"))  # noqa: B023
        stack.sandbox.add_faults(f"dead-port:{second}")
        watch.says(f"{second}  opened #2  port-down")
        stack.sandbox.add_faults(f"stopped:{third}")
        watch.says(f"{third}  opened #3  node-")
    assert (len(watch.opened()), namespaces(ask, "watch")) == (2, set())


def test_a_retest_on_kubernetes_gives_its_gpus_to_a_job(stack):
    stack.configure(train=spec("nebius", runtime={}, node_groups={"h100": group(2)})).up().succeeds()
    ask, node = kubernetes(stack), stack.outputs()["nodes"][0]["name"]

    def testing():
        pods = ask(lambda api: api.items("/api/v1/pods", fields={"status.phase": "Running"}))
        return [pod for pod in pods if pod["metadata"]["name"].startswith("gpufleet-retest")]

    stack.sandbox.add_faults(f"hung-node:{node}")
    with Watch.on_stack(stack, "--retest=1s") as watch:
        wait_for(lambda: len(testing()) == 2)
        assert [pod["spec"]["priority"] < 0 for pod in testing()] == [True, True]
        container = {"name": "job", "image": "ubuntu:24.04", "command": ["sleep", "600"]}
        container["resources"] = {"limits": {"nvidia.com/gpu": 8}}
        job = {"nodeSelector": {"kubernetes.io/hostname": node}, "tolerations": [{"operator": "Exists"}]}
        ask(lambda api: api.create(PODS, {"metadata": {"name": "job"}, "spec": job | {"containers": [container]}}))
        watch.says("gave-way")
        wait_for(lambda: ask(lambda api: api.get(f"{PODS}/job"))["status"]["phase"] == "Running")
        watch.says(r"tested  \w+, 1 node")
    assert watch.opened() == []
    assert "gpufleet" not in json.dumps(ask(lambda api: api.items("/apis/scheduling.k8s.io/v1/priorityclasses")))


def test_repair_tests_a_node_that_its_group_made_by_itself(stack):
    stack.configure(train=spec("nebius", runtime={}, node_groups={"h100": group(3)})).up().succeeds()
    gone = next(node for node in stack.outputs()["nodes"] if node["group"] == "h100")

    def states():
        status = json.loads(
            stack.sandbox.run("gpufleet", "status", "-s", stack.name, "--json", cwd=stack.folder).stdout
        )
        return {node["id"]: node["state"] for node in status["clusters"][0]["nodes"] if "h100" in node["group"]}

    with Watch.on_stack(stack, "--repair") as watch:
        watch.says("watching  3 nodes: 3 good")
        stack.sandbox.add_faults(f"deleted:{gone['id']}")
        watch.says("joined")
        assert "tested" not in watch.text
        watch.says("tested  pass")
        found = states()
    assert (gone["id"] in found, list(found.values())) == (False, ["good"] * 3)


def test_slurm_workers_are_watched_beside_a_job_and_a_retest_makes_room_for_one(stack):
    stack.configure(train=slurm()).up().succeeds()
    vms = {worker["name"]: worker["node"] for worker in stack.outputs()["workers"]}
    stack.sandbox.add_faults(f"hung-node:{vms['h100-0']}")
    with Watch.on_stack(stack, "--retest=1s") as watch:
        watch.says("watching  2 nodes: 2 good")
        wait_for(lambda: "gpufleet-retest" in stack.on("train-login", "squeue -h -o %j"))
        stack.on("train-login", "salloc --no-shell -N 2 -J training")
        watch.says("gave-way")
        stack.sandbox.add_faults(f"lost-gpu:{vms['h100-1']}")
        watch.says("h100-1  opened #1  gpu-lost")
    assert (len(watch.opened()), stack.on("train-login", "squeue -h -o %j")) == (1, "training\n")
