"""What a preview says of pools, live volumes, people and adopted VMs."""

import pytest

from gpufleet.catalog import machines
from gpufleet.preview.steps import SECRET
from gpufleet.provider.protocol.wire import UNKNOWN
from gpufleet.state.node_set import NodeSetInputs
from tests.preview.previews import SETUP, deployed, losses, names, node_inputs, nodes, step, summary_of
from tests.preview.test_vms import adopting, notes

SMALL = machines.find("crusoe", "l40s-48gb.1x").model_dump(mode="json")
NEBIUS = {"cloud": "nebius", "project": "p"}


def pool(count, **fields):
    built = {"machine": SMALL, "image": "first", "boot_disk_gib": 128, "purchase": {}, "partition": "ib"}
    return {"eval": {"names": names(count, "train-eval"), "least": count} | built | fields}


def with_members(inputs):
    state, spec = deployed(inputs), NodeSetInputs.model_validate(inputs | {"setup": SETUP})
    first = state["members"]["train-0"]
    for name in spec.all_names():
        vm = first["vm"] | {"id": name, "name": name, "volumes": {disk.id: "" for disk in spec.disks_of(name)}}
        own = {"name": name, "vm": vm, "template": spec.template_of(name), "volumes": vm["volumes"]}
        state["members"][name] = first | own
    return state


def placement(op, old, new, *touched):
    usual = {"cluster": "train", "cloud": {"name": "nebius"}, "disk_gib": {}, "filesystem_gib": {}}
    usual |= {"validation": {"enabled": True}, "nodes": 2, "without": []}
    old = None if old is None else usual | old
    return step(op, "gpufleet:placement:Placement", "train-placement", old, usual | new, touched=touched)


LIVE = with_members(node_inputs(2, pools=pool(2)))


@pytest.mark.parametrize(
    ("pools", "lost", "gpus"),
    [
        (pool(3), {}, 19),
        (pool(1), {("destroy", "node"): ["train-eval-1"]}, 17),
        ({}, {("destroy", "node"): names(2, "train-eval")}, 16),
        (pool(2, image="second"), {("rebuild", "node"): names(2, "train-eval")}, 18),
        (pool(1, names=UNKNOWN, machine=UNKNOWN, image=UNKNOWN), {("destroy", "node"): ["train-eval-1"]}, 17),
    ],
)
def test_an_edit_to_one_pool(pools, lost, gpus):
    asked = placement("update", {}, {"pools": {"eval": {"nodes": 1}}})
    summary = summary_of(asked, nodes("update", LIVE, node_inputs(2, pools=pools)))
    assert (losses(summary), summary.before.gpus, summary.after.gpus) == (lost, 18, gpus)
    assert (summary.after.hourly_usd > summary.before.hourly_usd) == (gpus > 18)


@pytest.mark.parametrize(("edited", "main"), [(["access"], "will not rerun"), (["access", "settings"], "will rerun")])
def test_only_the_pool_that_changes_is_said_to_be_tested_again(edited, main):
    def validation(name, **fields):
        inputs = {"name": name} | fields
        return step("update", "gpufleet:validation:Validation", f"{name}-validation", {}, inputs, touched=["subject"])

    summary = summary_of(
        nodes("update", LIVE, node_inputs(2, pools=pool(3))),
        step("update", "gpufleet:setup:Setup", "train-setup", {}, {}, touched=edited),
        validation("train"),
        validation("train-eval", pool="eval"),
        validation("train-login", pool="login", hardware={"gpus_per_node": 0}),
    )
    said = {note.subject: note.text for note in summary.notes if note.topic == "validation"}
    assert said == {"train": main, "train-eval": "will rerun"}


@pytest.mark.parametrize(
    ("site", "how", "lost"),
    [({}, "in place", {}), ({"site": NEBIUS}, "stopping and starting them in batches", {("stop", "node"): names(2)})],
)
def test_a_filesystem_comes_and_goes_without_a_rebuild(site, how, lost):
    disk = {"id": "f", "name": "train-home-t", "location": "", "size_gib": 1024, "source": "", "fstype": "virtiofs"}
    without = node_inputs(2, **site)
    having = without | {"volumes": [{"mount": "/mnt/home", "keep": True, "disks": {"*": disk}}]}
    touched = [f'node["{name}"]' for name in names(2)]
    for old, new, change in ((without, having, "attaches /mnt/home to"), (having, without, "detaches /mnt/home from")):
        summary = summary_of(nodes("update", with_members(old), new, touched=touched))
        assert (losses(summary), notes(summary, "disks")) == (lost, [f"{change} 2 nodes (train-0, train-1), {how}"])


def test_the_disks_of_a_volume_that_is_long_gone_still_cost():
    left = {"id": "d", "name": "train-0-data-t", "location": "", "size_gib": 7300, "source": ""}
    plain, summary = (summary_of(nodes("same", LIVE | more, LIVE)) for more in ({}, {"left_disks": [left]}))
    assert summary.after == summary.before
    assert summary.after.hourly_usd > plain.after.hourly_usd


def test_a_reviewer_is_told_who_gains_and_loses_access():
    old = {"users": {"ci": {"ssh_keys": ["a"]}, "ops": {"sudo": True}, "research": {}}, "tags": {"old": "1"}}
    new = {"users": {"ci": {"ssh_keys": ["b"], "sudo": True}, "ops": {}, "audit": {}}, "tags": {"team": "x"}}
    edit = placement("update", old, new | {"service_account": SECRET}, "users", "tags", "service_account")
    summary = summary_of(edit, nodes("same", LIVE, LIVE))
    assert notes(summary, "access") == [
        "users gains audit; ends the access of research, whose files stay; gives sudo to ci; takes sudo from ops; "
        "changes the keys of ci",
        "the nodes' service account becomes one that is secret or not known yet",
    ]
    assert notes(summary) == ["tags change in place: sets team=x, removes old"]


@pytest.mark.parametrize(("confirm", "lost"), [(None, {}), ("c1", {("stop", "node"): ["train-0"]})])
def test_an_adoption_lists_what_changes_on_those_nodes(confirm, lost):
    asked = placement("create", None, {"filesystem_gib": {"home": 1}, "has_startup_script": True})
    summary = summary_of(asked, nodes("create", None, node_inputs(1, orders=adopting(0) | {"confirm": confirm})))
    changes = notes(summary)[1]
    assert all(text in changes for text in ("security group", "home will be attached", "script runs", "is stopped"))
    assert (losses(summary), "scratch" in changes, summary.before) == (lost, False, summary.after)
