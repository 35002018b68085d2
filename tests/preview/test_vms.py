"""No way of losing a node or a disk reads as harmless."""

import pytest

from gpufleet.preview.steps import SECRET
from gpufleet.provider.protocol.wire import UNKNOWN
from tests.preview.previews import deployed, losses, names, node_inputs, nodes, step, summary_of

FOUR = deployed(node_inputs(4))
ALL = names(4)
EVERY_MEMBER = [f'node["{name}"]' for name in ALL]


@pytest.mark.parametrize(
    ("new", "touched", "lost", "running"),
    [
        (node_inputs(2), [], {("destroy", "node"): ALL[2:]}, 2),
        (node_inputs(4, names=[*ALL[1:], "train-4"]), [], {("destroy", "node"): ["train-0"]}, 4),
        (node_inputs(4, orders={"replace": {"train-1": "x"}}), [], {("rebuild", "node"): ["train-1"]}, 4),
        (node_inputs(4, image="second"), EVERY_MEMBER, {("rebuild", "node"): ALL}, 4),
        (node_inputs(4, orders={"stopped": True}), EVERY_MEMBER, {("stop", "node"): ALL}, 0),
        (node_inputs(4, orders={"stopped": True, "quarantine": ["train-0"]}), [], {("stop", "node"): ALL[1:]}, 1),
        (node_inputs(4, partition="other"), EVERY_MEMBER, {("stop", "node"): ALL}, 4),
        (node_inputs(4), ["setup", *EVERY_MEMBER], {("rescript", "node"): ALL}, 4),
        (node_inputs(4), EVERY_MEMBER[3:], {("rescript", "node"): ["train-3"]}, 4),
        (node_inputs(4, image=UNKNOWN, orders={"confirm": "c1"}), [], {("unknown", "node"): ALL}, 4),
        (node_inputs(5, validation={"on_failure": "replace"}), [], {("unknown", "node"): ALL}, 5),
        (node_inputs(6), [], {}, 6),
        (node_inputs(4, image=UNKNOWN), [], {}, 4),
        (node_inputs(4, allow_from=[SECRET], orders={"quarantine": ["train-2"]}), [], {}, 4),
    ],
)
def test_an_update_of_the_node_set(new, touched, lost, running):
    summary = summary_of(nodes("update", FOUR, new, touched=touched))
    assert losses(summary) == lost
    assert summary.status == ("destructive" if lost else "change")
    assert (summary.before.gpus, summary.after.nodes, summary.after.gpus) == (32, running, 8 * running)


def test_starting_a_stopped_cluster_loses_nothing_and_costs_more():
    summary = summary_of(nodes("update", deployed(node_inputs(4), halted=True), node_inputs(4), touched=EVERY_MEMBER))
    assert summary.status == "change"
    assert summary.before.hourly_usd < 1 < 100 < summary.after.hourly_usd


@pytest.mark.parametrize(
    ("made", "effect"),
    [
        (nodes("delete", FOUR), "destroy"),
        (nodes("replace", FOUR, node_inputs(4)), "rebuild"),
        (nodes("delete", FOUR, retainOnDelete=True), "abandon"),
    ],
)
def test_pulumis_own_ways_to_lose_nodes(made, effect):
    assert losses(summary_of(made)) == {(effect, "node"): ALL}


def test_a_shrink_shows_though_a_late_value_hides_the_names():
    wish = {"cluster": "train", "nodes": {"min": 3, "max": 3}, "without": ["train-1"], "allow_from": [UNKNOWN]}
    placement = step("update", "gpufleet:placement:Placement", "train-placement", {"cluster": "train"}, wish)
    late = node_inputs(3, **dict.fromkeys(("names", "machine", "image", "purchase", "boot_disk_gib"), UNKNOWN))
    assert losses(summary_of(placement, nodes("update", FOUR, late))) == {("destroy", "node"): ["train-1"]}


def test_strays_that_a_killed_run_left_are_named():
    old = FOUR | {"strays": [{"id": "1", "name": "train-9-abc", "status": "running"}]}
    assert losses(summary_of(nodes("update", old, node_inputs(4)))) == {("destroy", "stray VM"): ["train-9-abc"]}


@pytest.mark.parametrize("old", [FOUR | {"members": SECRET}, {"cluster": "train"}, FOUR | {"machine": 7}])
def test_what_cannot_be_read_counts_as_destructive(old):
    summary = summary_of(nodes("update", old, node_inputs(4)))
    assert losses(summary) == {("unknown", "cluster"): ["train"]}
    assert summary.after.hourly_usd is None


def test_a_figure_that_is_not_known_is_not_zero():
    late = node_inputs(2, machine=UNKNOWN)
    after = summary_of(nodes("create", None, late), nodes("create", None, node_inputs(1, "eval"))).after
    assert (after.nodes, after.gpus, after.hourly_usd, after.monthly_usd) == (3, None, None, None)


def disk_set(op, holders, old_keep, keep, now=None):
    disks = {name: {"id": name, "name": name, "location": "", "size_gib": 100, "source": ""} for name in holders}
    old = {"name": "data", "size_gib": 100, "keep": old_keep, "holders": holders, "disks": disks}
    new = None if op == "delete" else {"name": "data", "size_gib": 100, "keep": keep, "holders": now or holders}
    return step(op, "gpufleet:disk_set:DiskSet", "train-disk-data", old, new)


@pytest.mark.parametrize(
    ("volume", "count", "deleted"),
    [
        (disk_set("update", ALL, False, False, ALL[:3]), 3, {"data disk": ["train-3"]}),
        (disk_set("update", ALL, True, False, ALL[:3]), 3, {"data disk": ["train-3"]}),
        (disk_set("update", ALL, False, True, ALL[:3]), 3, {}),
        (disk_set("update", names(6), True, False, ALL), 4, {"data disk": ["train-4", "train-5"]}),
        (disk_set("delete", ALL, False, None), 4, {"data disk": ALL}),
        (disk_set("replace", ALL, False, False), 4, {"data disk": ALL}),
        (disk_set("delete", ALL, True, None), 4, {}),
        (disk_set("delete", ["*"], False, None), 4, {"data filesystem": ["train"]}),
        (disk_set("same", ["*"], False, False), 3, {}),
    ],
)
def test_disks_that_are_not_kept(volume, count, deleted):
    lost = losses(summary_of(volume, nodes("update", FOUR, node_inputs(count))))
    assert {what: which for (effect, what), which in lost.items() if effect == "delete"} == deleted


def test_kept_disks_go_on_billing_after_their_cluster():
    summary = summary_of(disk_set("delete", ALL, True, None), nodes("delete", FOUR))
    assert 0 < summary.after.hourly_usd < 1
    assert "keeps 4 data disks" in summary.notes[0].text


@pytest.mark.parametrize(
    ("op", "token", "status"),
    [
        ("delete", "gpufleet:claim:NodeClaim", "destructive"),
        ("replace", "aws:s3/bucket:Bucket", "destructive"),
        ("delete", "gpufleet:gate:Gate", "change"),
        ("replace", "command:remote:Command", "change"),
        ("delete", "my:index:Component", "change"),
        ("refresh", "aws:s3/bucket:Bucket", "no-change"),
    ],
)
def test_other_resources(op, token, status):
    assert summary_of(step(op, token, "thing", {})).status == status


def test_a_preview_saved_without_the_unchanged_gives_no_total():
    summary = summary_of(nodes("update", FOUR, node_inputs(2)), changeSummary={"update": 1, "same": 20})
    assert (summary.status, summary.after.gpus) == ("destructive", None)
    assert "--show-sames" in summary.notes[0].text


def notes(summary, topic="nodes"):
    return [note.text for note in summary.notes if note.topic == topic]


def test_a_spare_is_named_and_priced():
    summary = summary_of(nodes("update", FOUR, node_inputs(5, spares=1)))
    assert notes(summary) == ["adds 1 node (train-4)", "makes spares of 1 node (train-4)"]
    assert (summary.after.gpus, losses(summary)) == (40, {})


def adopting(*indexes):
    return {"adopt": {f"train-{index}": f"vm-{index}" for index in indexes}}


def test_an_adoption_is_no_purchase():
    summary = summary_of(nodes("create", None, node_inputs(2, orders=adopting(0, 1))))
    assert (summary.status, summary.before.nodes, summary.before) == ("change", 2, summary.after)
    assert notes(summary) == ["adopts 2 nodes (train-0, train-1), counted as running and billing already"]
    assert notes(summary, "stock and quota") == []


def test_only_the_nodes_that_are_not_adopted_are_bought():
    summary = summary_of(nodes("update", FOUR, node_inputs(6, orders=adopting(0, 4))))
    assert (summary.before.nodes, summary.after.nodes) == (5, 6)
    assert [text.partition(",")[0] for text in notes(summary)] == ["adopts 1 node (train-4)", "adds 1 node (train-5)"]


@pytest.mark.parametrize(
    ("orders", "lost"), [({"stopped": True}, {("stop", "node"): ["train-0"]}), ({"quarantine": ["train-0"]}, {})]
)
def test_an_adopted_vm_is_stopped_only_with_its_cluster(orders, lost):
    empty = deployed(node_inputs(1)) | {"members": {}}
    assert losses(summary_of(nodes("update", empty, node_inputs(1, orders=adopting(0) | orders)))) == lost


def test_a_filesystem_that_the_user_brings_is_no_purchase():
    def added_cost(existing):
        new = {"name": "home", "size_gib": 1024, "keep": True, "holders": ["*"], "existing": existing}
        volume = step("create", "gpufleet:disk_set:DiskSet", "train-disk-home", None, new)
        summary = summary_of(volume, nodes("same", FOUR, node_inputs(4)))
        assert ("mounts 1 existing home filesystem" in summary.model_dump_json()) == bool(existing)
        return summary.after.hourly_usd - summary.before.hourly_usd

    assert added_cost({"*": "filesystem-1"}) == 0 < added_cost({})


@pytest.mark.parametrize(
    ("warning", "said"),
    [("there may be no room for 2 x it: stale", "in doubt"), ("resources: it names no GPU", "no shortage")],
)
def test_only_a_warning_about_stock_or_quota_puts_them_in_doubt(warning, said):
    placement = step("create", "gpufleet:placement:Placement", "train-placement", None, {"cluster": "train"})
    warned = [{"urn": placement["urn"], "severity": "warning", "message": f"warning: {warning}"}]
    (note,) = notes(summary_of(placement, nodes("create", None, node_inputs(2)), diagnostics=warned), "stock and quota")
    assert said in note
