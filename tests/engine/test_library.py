"""The components in someone else's program."""

import json
import time
from pathlib import Path

import pytest

from gpufleet.clouds.model import PartitionRequest
from gpufleet_sandbox.clouds.crusoe.accounts import MAIN, OTHER
from gpufleet_sandbox.clouds.crusoe.inventory import FABRICS
from tests.support.console import create, key_pair
from tests.support.processes import descendants
from tests.support.stack import cluster

SHARED_PARTITION = """
import os
import pulumi
import gpufleet as g

h100 = {"gpu": "H100:8"}
there = {"name": "crusoe", "location": "eu-iceland1-a"}
fabric = g.InfinibandNetwork("ib", g.InfinibandNetworkArgs(cloud=there, machine_type="h100-80gb-sxm-ib.8x"))
chosen = {"name": "crusoe", "fabric": os.environ.get("FABRIC") or fabric.id}
partition = g.InfinibandPartition("team", g.InfinibandPartitionArgs(cloud=chosen, nodes=4, resources=h100))
parent = pulumi.ComponentResource("my:index:Platform", "platform", None, pulumi.ResourceOptions(protect=True))
inside = g.VmCluster(
    "train",
    g.VmClusterArgs(
        cloud={"name": "crusoe", "partition": partition.id},
        nodes=int(os.environ.get("NODES", 2)),
        resources=h100,
        allow_from=[partition.id.apply(lambda _: "127.0.0.1/32")],
    ),
    pulumi.ResourceOptions(parent=parent),
)
second_account = g.Provider("other", profile=os.environ.get("PROFILE", "other"))
elsewhere = g.VmCluster(
    "eval",
    g.VmClusterArgs(cloud="crusoe", nodes=1, resources=h100, allow_from=["deployer"], validation=False),
    pulumi.ResourceOptions(providers=[second_account]),
)
pulumi.export("nccl", inside.validation)
pulumi.export("location", partition.location)
pulumi.export("project", elsewhere.placement.site["project"])
pulumi.export("fabrics", g.list_fabrics("crusoe").apply(len))
"""


@pytest.mark.extended
def test_components_share_a_partition_take_outputs_and_use_two_accounts(stack):
    config = Path(stack.sandbox.environment["HOME"]) / ".crusoe/config"
    config.parent.mkdir()
    profile = f'access_key_id = "{OTHER.key_id}"\nsecret_key = "{OTHER.secret_key}"\n'
    config.write_text(f"[other]\n{profile}[rotated]\n{profile}")
    stack.program(SHARED_PARTITION).pulumi("up", "--yes").succeeds()
    outputs, vms = stack.outputs(None), stack.vms()
    assert (outputs["nccl"]["verdict"], outputs["location"]) == ("pass", "eu-iceland1-a")
    assert (outputs["project"], outputs["fabrics"]) == (OTHER.project, len(FABRICS))

    stack.preview(env={"NODES": "1"}).fails("protect: this edit would destroy train-1")
    stack.up(env={"FABRIC": "us-southcentral1-a-ib-1"}).fails("any edit replaces a partition")
    stack.up(env={"PROFILE": "rotated"}).succeeds().says("~ 1 updated")
    assert stack.vms() == vms
    listed = json.loads(stack.run("gpufleet", "fabrics", "--json", "--location", "eu-iceland1-a").succeeds().text)
    assert [partition["name"][:4] for fabric in listed for partition in fabric["partitions"]] == ["team"]


@pytest.mark.extended
def test_a_partition_is_imported_and_replaced_while_empty(stack):
    first, second = list(FABRICS)[:2]
    made = create(stack.sandbox, "crusoe", "partitions", {"team": PartitionRequest(fabric=first, location="")})["team"]
    program = (
        "import gpufleet as g\n"
        "g.InfinibandPartition('team', g.InfinibandPartitionArgs("
        "cloud={{'name': 'crusoe', 'fabric': {!r}}}, adopt={!r}))"
    )
    stack.program(program.format(first, made.id)).up().succeeds().says("1 imported")
    stack.has_no_changes()
    stack.program(program.format(second, None)).up().succeeds().says("1 replaced")
    (replacement,) = stack.sandbox.ls()
    assert replacement["id"] != made.id
    stack.destroy().succeeds()
    assert stack.sandbox.ls() == []


def test_a_mistake_in_arguments_has_no_traceback(stack):
    stack.program("import gpufleet as g\ng.VmClusterArgs(cloud='crusoe', nodes=0, allow_from=['deployer'])")
    stack.preview().fails("nodes: a cluster has from 1 to")


def test_anyones_hosts_are_validated_and_no_secret_shows_in_state_logs_or_arguments(stack):
    private_key, _ = key_pair()
    spec = cluster(management_key=private_key, startup_script="TOKEN=hunter2hunter2", allow_from=["127.0.0.1"])
    secrets = ["hunter2hunter2", "PRIVATE KEY", private_key.splitlines()[2], MAIN.secret_key]
    engine = stack.configure(train=spec).start("up", "--yes", "--skip-preview", "--diff")
    arguments = set()
    while engine.poll() is None:
        arguments |= {seen.command for seen in descendants()}
        time.sleep(0.02)
    log = engine.communicate()[0]
    assert engine.returncode == 0, log
    assert any("pulumi-resource-gpufleet" in line for line in arguments)
    nodes = stack.outputs()["nodes"]

    stack.program(
        (stack.folder / "infra/__main__.py").read_text()
        + "import pulumi, gpufleet as g\n"
        + "hosts = [g.Host(name=n['name'], address=n['public_ip'], private_address=n['private_ip'], user='ubuntu', "
        + f"private_key={private_key!r}) for n in {nodes!r}]\n"
        + "pulumi.export('theirs', g.NcclValidation('theirs', g.NcclValidationArgs(hosts=hosts)).validation)"
    )
    log += stack.pulumi("up", "--yes", "--diff").succeeds().text
    assert stack.outputs(None)["theirs"]["verdict"] == "pass"
    assert "ciphertext" in stack.state_file.read_text()
    for place in (stack.state_file.read_text(), log, "\n".join(arguments)):
        assert [secret for secret in secrets if secret in place] == []


def test_a_crusoe_stack_imports_no_other_sdk(stack):
    for sdk in ("nebius", "yandexcloud", "pulumi_kubernetes"):
        (stack.folder / f"poison/{sdk}").mkdir(parents=True)
        (stack.folder / f"poison/{sdk}/__init__.py").write_text("raise SystemExit('imported')")
    stack.use("sandbox-crusoe").up(env={"PYTHONPATH": str(stack.folder / "poison")}).succeeds()
    assert len(stack.ids()) == 4
