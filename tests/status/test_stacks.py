"""`gpufleet status` through the real engine, with credentials that may only read."""

import json

import pytest

from tests.support.stack import cluster


def status(stack, *arguments):
    done = stack.sandbox.run("gpufleet", "status", "--json", "--timeout=120", *arguments, cwd=stack.folder)
    assert done.stdout, done.stderr
    [only] = json.loads(done.stdout)["clusters"]
    return done.returncode, only


def states(stack, *arguments):
    code, only = status(stack, *(arguments or ["-s", stack.name]))
    return code, {node["name"]: node["state"] for node in only["nodes"]}


def everything(stack):
    backend = stack.sandbox.folder / "backend"
    return stack.sandbox.ls(), {file: file.stat().st_mtime_ns for file in backend.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    "cloud", ["crusoe", *(pytest.param(it, marks=pytest.mark.extended) for it in ("nebius", "yandex"))]
)
def test_vms(stack, cloud):
    stack.configure(train=cluster(cloud=cloud)).up().succeeds()
    assert states(stack) == (0, {"train-0": "good", "train-1": "good"})

    stack.sandbox.restart("missing-gpu:train-1")
    stack.run("gpufleet", "validate", "-s", stack.name, "--passive", "--watch=0.1").fails("FAIL")
    stack.sandbox.restart("read-only", "stopped:train-0")
    before = everything(stack)
    assert states(stack) == (1, {"train-0": "missing", "train-1": "bad"})
    assert everything(stack) == before

    stack.sandbox.restart("api-down")
    stack.run("gpufleet", "status", "-s", stack.name, "--timeout=1").fails(
        f"not read     {cloud}'s VMs", "unknown      train-0", "bad          train-1", "0 of 2"
    )


@pytest.mark.extended
def test_vms_that_let_this_machine_in_tell_of_failures_found_elsewhere(stack, tmp_path):
    stack.configure(train=cluster(cloud="nebius", allow_from=["127.0.0.1"], spares=1)).up().succeeds()
    assert [(node["state"], node["spare"]) for node in status(stack, "-s", stack.name)[1]["nodes"]] == [
        ("good", False),
        ("good", False),
        ("good", True),
    ]
    stack.sandbox.restart("missing-gpu:train-1", "maintenance:train-0,due=3600")
    stack.run("gpufleet", "validate", "-s", stack.name, f"--history={tmp_path}/elsewhere").fails("FAIL")
    code, only = status(stack, "-s", stack.name)
    assert (code, [node["state"] for node in only["nodes"]]) == (1, ["good", "bad", "good"])
    assert [bool(node["maintenance"]) for node in only["nodes"]] == [True, False, False]


@pytest.mark.extended
@pytest.mark.parametrize("name", ["sandbox-nebius-k8s", "sandbox-crusoe-k8s", "sandbox-nebius-slurm"])
def test_kubernetes_and_slurm(stack, tmp_path, name):
    stack.use(name).up().succeeds()
    code, only = status(stack, "-s", stack.name)
    assert (code, only["verdict"], only["not_read"]) == (0, "pass", []), only
    first, second = [node for node in only["nodes"] if node["group"] == only["nodes"][0]["group"]][:2]

    stack.sandbox.restart(f"missing-gpu:{second['id']}")
    validate = [
        "gpufleet",
        "validate",
        "-s",
        stack.name,
        "--cluster",
        first["group"],
        f"--history={tmp_path}/elsewhere",
    ]
    stack.run(*validate, "--passive", "--watch=0.1").fails("FAIL")
    kubeconfig = tmp_path / "kubeconfig"
    outputs = json.loads(stack.pulumi("stack", "output", "clusters", "--json", "--show-secrets").text)
    kubeconfig.write_text(outputs[only["name"]]["kubeconfig"])
    if only["kind"] == "slurm":
        stack.on(f"{only['name']}-login", f"scontrol update NodeName={first['name']} State=DRAIN Reason=cable")
    else:
        stack.run("kubectl", f"--kubeconfig={kubeconfig}", "cordon", first["name"]).succeeds()
    # A restart of the sandbox would make its Slurm forget the drain.
    stack.sandbox.add_faults("read-only")
    before = everything(stack)
    code, only = status(stack, "-s", stack.name)
    nodes = {node["name"]: (node["state"], bool(node["cordoned"])) for node in only["nodes"]}
    assert (code, nodes[first["name"]], nodes[second["name"]]) == (1, ("good", True), ("bad", False)), only
    assert everything(stack) == before
    assert {"bad", "unproven"} <= set(states(stack, f"--kubeconfig={kubeconfig}")[1].values())

    stack.sandbox.restart(f"stopped:{first['id']}")
    assert states(stack)[1][first["name"]] == "missing"


@pytest.mark.extended
def test_hosts(stack, tmp_path):
    stack.sandbox.restart(hosts="dgx-h100:2")
    target = [f"--hostfile={stack.sandbox.hostfile}"]
    code, nodes = states(stack, *target)
    assert (code, set(nodes.values())) == (3, {"unproven"})
    target.append(f"--history={tmp_path}/h")
    stack.run("gpufleet", "validate", *target).succeeds()
    assert states(stack, *target) == (0, dict.fromkeys(nodes, "good"))
    stack.sandbox.restart(f"unreachable:{min(nodes)}", hosts="dgx-h100:2")
    assert states(stack, *target) == (3, {min(nodes): "unknown", max(nodes): "good"})
