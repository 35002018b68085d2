"""VM clusters of GB200, GB300 and AMD nodes."""

import pytest

from gpufleet_sandbox.clouds.crusoe.inventory import NVLINK_DOMAINS
from gpufleet_sandbox.clouds.nebius.inventory import NVL_GROUP, OWN_IMAGE
from tests.support.stack import cluster

RACK, OTHER_RACK = NVLINK_DOMAINS
NODE_LIST = "cat /etc/nvidia-imex/nodes_config.cfg"


def gb200(domain=RACK, **fields):
    return cluster(cloud={"name": "crusoe", "nvlink_domain": domain}, resources={"gpu": "GB200"}, **fields)


def assert_at_rack_speed(stack):
    validation = stack.outputs()["validation"]
    statuses = {check["name"]: check["status"] for check in validation["checks"]}
    assert (validation["verdict"], statuses["imex"], statuses["nccl-racks"]) == ("pass", "passed", "passed")


def addresses(stack):
    return sorted(node["private_ip"] for node in stack.outputs()["nodes"])


def test_a_rack_gets_imex_and_is_proven_over_nvlink(stack):
    stack.configure(train=gb200()).up().succeeds()
    assert_at_rack_speed(stack)
    assert stack.on("train-1", NODE_LIST).split() == addresses(stack)
    stack.configure(train=gb200(OTHER_RACK)).preview().fails("cloud.nvlink_domain", "would destroy all its nodes")


@pytest.mark.extended
def test_imex_follows_growth_and_a_reboot_but_never_restarts_under_a_job(stack):
    stack.configure(train=gb200()).up().succeeds()
    before = addresses(stack)
    stack.sandbox.restart("busy-gpus:train-0")
    stack.configure(train=gb200(nodes=3, validation={"on_failure": "replace"})).up().fails("end the jobs on train-0")
    assert (stack.outputs()["validation"]["verdict"], stack.outputs()["validation"]["bad_nodes"]) == (
        "inconclusive",
        [],
    )
    assert stack.on("train-0", NODE_LIST).split() == stack.on("train-1", NODE_LIST).split() == before

    stack.sandbox.restart()
    stack.configure(train=gb200(nodes=3)).up().succeeds()
    assert stack.on("train-0", NODE_LIST).split() == addresses(stack)
    stack.run("gpufleet", "reboot", "train-1", "--yes", "--stack", stack.name).succeeds()
    assert_at_rack_speed(stack)
    stack.destroy().succeeds()
    assert stack.sandbox.ls() == []


@pytest.mark.extended
def test_a_rack_stays_whole_through_a_rollout(stack):
    stack.configure(train=gb200(nodes=3)).up().succeeds()
    old, edit = stack.vms(), gb200(nodes=3, public_ip="static")
    code = stack.configure(train=edit).up().fails().code("confirm")
    stack.configure(train=edit | {"confirm": code}).up().succeeds()
    assert not old & stack.vms()
    assert_at_rack_speed(stack)


@pytest.mark.extended
def test_nebius_puts_gb300_nodes_in_their_instance_group(stack):
    spec = cluster(cloud={"name": "nebius", "nvlink_domain": NVL_GROUP}, resources={"gpu": "GB300"})
    stack.configure(train=spec).preview().fails("no default image")
    stack.configure(train=spec | {"image": OWN_IMAGE}).up().succeeds()
    assert_at_rack_speed(stack)
    assert stack.sandbox.ls("rack") == []


def gb300(**fields):
    return {"nodes": 2, "resources": {"gpu": "GB300"}, "image": OWN_IMAGE} | fields


@pytest.mark.extended
def test_on_nebius_each_pool_gets_an_instance_group_that_goes_with_it(stack):
    def racks():
        return sorted(rack["name"].rpartition("-")[0] for rack in stack.sandbox.ls("rack"))

    stack.sandbox.restart("lost-reply")
    stack.configure(train=cluster(cloud="nebius", **gb300(pools={"more": gb300()}))).up().succeeds()
    assert_at_rack_speed(stack)
    assert racks() == ["train-more-nvl", "train-nvl"]
    stack.has_no_changes()

    stack.configure(train=cluster(cloud="nebius", **gb300(nodes=3, tags={"team": "ml"}))).up().succeeds()
    assert_at_rack_speed(stack)
    assert racks() == ["train-nvl"]
    stack.destroy().succeeds()
    assert stack.sandbox.ls() == []


@pytest.mark.extended
def test_the_group_of_a_pool_that_got_no_node_goes_with_the_cluster(stack):
    spec = cluster(cloud="nebius", nodes=1, validation=False)
    stack.configure(train=spec).up().succeeds()
    stack.sandbox.restart("out-of-stock:train-more-0", "out-of-stock:train-more-1")
    stack.configure(train=spec | {"pools": {"more": gb300()}}).up().fails("out of stock")
    stack.configure(train=spec).up().succeeds()
    stack.destroy().succeeds()
    assert stack.sandbox.ls() == []


@pytest.mark.extended
def test_mi355x_is_proven_though_its_rails_are_apart_and_its_driver_is_slow_to_load(stack):
    stack.configure(train=cluster(nodes=3, resources={"gpu": "MI355X"})).up().succeeds()
    validation = stack.outputs()["validation"]
    assert (validation["verdict"], validation["findings"], validation["expected_gbps"]) == ("pass", [], 368)
    assert "NCCL_IB_GID_INDEX=1" in stack.on("train-0", "cat /etc/rccl.conf")
    stack.sandbox.restart("slow-nic:train-2,nic=5")
    stack.run("gpufleet", "validate", "--stack", stack.name).fails("train-2: Port ionic_5:1 is slow")


@pytest.mark.extended
def test_a_node_of_a_full_rack_is_deleted_before_its_replacement_is_created(stack):
    stack.configure(train=gb200(nodes=18, validation=False)).up().succeeds()
    old = stack.ids()["train-5"]
    stack.configure(train=gb200(nodes=18, validation=False, replace={"train-5": "x"})).up().succeeds()
    assert old not in stack.vms()
    assert len(stack.vms()) == 18


@pytest.mark.extended
def test_amd_nodes_get_docker_without_nvidias_toolkit_and_a_slow_one_is_named(stack):
    stack.sandbox.restart("slow-nic:train-2")
    stack.configure(train=cluster(nodes=4, resources={"gpu": "MI300X"})).up().fails("train-2")
    assert stack.outputs()["validation"]["bad_nodes"] == ["train-2"]
    assert "hook" not in stack.on("train-0", "command -v docker nvidia-container-runtime-hook || true")
    stack.sandbox.restart()
    stack.up().succeeds()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("spec", "phrases"),
    [
        (gb200(None), ["cloud.nvlink_domain", "name one"]),
        (gb200(nodes=18, spares=1), ["a rack holds 18", "asks for 19", "`pools`"]),
        (gb200() | {"resources": {"gpu": "H100:8"}}, ["cloud.nvlink_domain", "leave it out"]),
        (gb200(pools={"more": {"nodes": 2, "resources": {"gpu": "GB200"}}}), ["pools.more.nvlink_domain"]),
        (gb200(pools={"more": {"nodes": 2, "resources": {"gpu": "GB200"}, "nvlink_domain": RACK}}), ["one pool"]),
    ],
)
def test_a_rack_that_cannot_work_is_refused_before_anything_is_created(stack, spec, phrases):
    stack.configure(train=spec).up().fails(*phrases)
    assert stack.sandbox.ls() == []
