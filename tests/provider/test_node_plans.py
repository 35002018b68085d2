"""Which edits may cost a node, and what is made of VMs that state does not know."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.catalog.machines import find
from gpufleet.clouds.model import Disk, Node, Purchase
from gpufleet.clouds.poller import Listing
from gpufleet.errors import GpufleetError
from gpufleet.program.stack import read_cluster
from gpufleet.program.support.args import ArgsError
from gpufleet.provider.vm.edit_checks import check_edit, loss_warnings
from gpufleet.provider.vm.inventory import adopt, take_inventory, vm_name, with_inputs
from gpufleet.provider.vm.mounts import mount_variables
from gpufleet.provider.vm.outputs import access_to, with_outputs
from gpufleet.provider.vm.plan import change_code, make_plan
from gpufleet.spec.cluster import node_names
from gpufleet.spec.node_controls import NodeControls
from gpufleet.state.base import digest
from gpufleet.state.node_set import NodeSetInputs, NodeSetState
from gpufleet.state.volume import Volume
from tests.support.stack import cluster

EMPTY = NodeSetState.model_validate(
    {
        "site": {"cloud": "crusoe", "project": "p"},
        "token": "0123abcd",
        "revision": 1,
        "cluster": "train",
        "names": node_names("train", 4, ()),
        "least": 4,
        "location": "here",
        "machine": find("crusoe", "h100-80gb-sxm-ib.8x"),
        "image": "first",
        "boot_disk_gib": 128,
        "purchase": {},
        "network": {"id": "n", "subnet": "s", "cidr": "10.0.0.0/16"},
        "shared_network": False,
        "partition": "ib",
        "allow_from": ["deployer"],
        "public_key": "",
        "private_key": "",
        "volumes": [],
        "orders": {},
        "protected": False,
        "setup": {"ssh_keys": [], "peer_public_key": "", "peer_private_key": "", "nccl": {}},
        "validation": {},
        "members": {},
        "ssh_user": "ubuntu",
    }
)


def vm(name, generation=0, spec=EMPTY):
    cloud_name = vm_name(spec, name, generation)
    return Node(id=f"id-{cloud_name}", name=cloud_name, status="running", partition="ib", public_ip="127.0.0.2")


LIVE = take_inventory(EMPTY, Listing([vm(name) for name in EMPTY.names]))


def edit(state=LIVE, nodes=4, inputs=None, **orders):
    orders = NodeControls(**orders)
    names = tuple(node_names("train", nodes, orders.without))
    return state.model_copy(update={"orders": orders, "names": names, "least": nodes, **(inputs or {})})


def allowed(new, old=LIVE):
    plan = make_plan(new)
    check_edit(old, new, plan)
    return plan


def test_the_recipe_of_a_vms_name_is_part_of_the_states_format():
    assert vm_name(EMPTY, "train-2", 1) == "train-2-0151bb0123abcd"


@given(st.integers(1, 8), st.sets(st.integers(0, 5), max_size=3), st.booleans())
def test_a_node_goes_only_if_it_was_named_or_the_count_was_lowered(nodes, gone, protected):
    without = [f"train-{index}" for index in gone]
    try:
        plan = allowed(edit(nodes=nodes, without=without, inputs={"protected": protected}))
    except GpufleetError:
        assert protected or max(gone) >= len(LIVE.names)
        return
    assert not (protected and plan.destroyed)
    assert len(set(plan.destroyed) - set(without)) <= max(4 - nodes, 0)


def test_forgetting_an_entry_of_without_costs_no_node():
    gappy = take_inventory(
        edit(EMPTY, nodes=3, without=["train-1"]), Listing([vm(f"train-{index}") for index in (0, 2, 3)])
    )
    with pytest.raises(GpufleetError, match="destroy train-3 and create train-1"):
        allowed(edit(gappy, nodes=3), gappy)


def test_a_shrink_does_not_take_a_quarantined_node():
    with pytest.raises(GpufleetError, match="train-3, which is quarantined"):
        allowed(edit(nodes=3, quarantine=["train-3"]))


def test_a_code_allows_one_change_once():
    code = change_code(edit(inputs={"image": "second"}))
    assert allowed(edit(inputs={"image": "second"}, confirm=code)).rebuild == list(LIVE.names)
    for other in ({"image": "third"}, {"image": "second", "epoch": 1}, {"image": "second", "boot_disk_gib": 200}):
        with pytest.raises(GpufleetError, match="so it is refused"):
            allowed(edit(inputs=other, confirm=code))


def test_a_label_replaces_once_even_if_the_run_was_killed_after_the_swap():
    asked = edit(replace={"train-1": "ticket-7"})
    assert allowed(asked).replace == ["train-1"]
    others = [vm(name) for name in LIVE.names if name != "train-1"]
    swapped = take_inventory(asked, Listing([*others, vm("train-1", 1)]))
    assert (swapped.members["train-1"].generation, make_plan(swapped).replace) == (1, [])
    half_way = take_inventory(asked, Listing([*others, vm("train-1"), vm("train-1", 1)]))
    assert (half_way.members["train-1"].vm, half_way.strays) == (vm("train-1"), (vm("train-1", 1),))


def test_a_strangers_vm_is_never_counted_and_a_renamed_one_of_ours_is():
    stranger = vm("train-0", spec=EMPTY.model_copy(update={"token": "ffffffff"}))
    renamed = vm("train-1").model_copy(update={"name": "pet"})
    inventory = take_inventory(LIVE, Listing([stranger, renamed]))
    assert ([member.vm for member in inventory.members.values()], inventory.strays) == ([renamed], ())


def test_a_listing_that_says_little_costs_no_node():
    vague = {"partition": None, "status": "unknown", "ready": False}
    plan = make_plan(take_inventory(LIVE, Listing([vm(name).model_copy(update=vague) for name in LIVE.names])))
    assert plan.destroyed + plan.stopped + plan.add == []


def test_a_vm_in_any_range_of_the_subnet_can_be_adopted():
    asked = edit(nodes=5, adopt={"train-4": "pet"})
    pet = Node(id="pet", name="pet", status="running", partition="ib", private_ip="192.168.0.5", subnet="s")
    assert adopt(asked, Listing([pet])).members["train-4"].vm == pet
    with pytest.raises(GpufleetError, match=r"outside `cloud\.subnet`"):
        adopt(asked, Listing([pet.model_copy(update={"subnet": "another"})]))


def test_a_vm_of_a_rack_is_adopted_only_into_a_pool_that_names_its_domain():
    pet = Node(id="pet", name="pet", status="running", partition="ib", private_ip="10.0.0.5", nvlink_domain="rack-1")
    asked = edit(nodes=5, adopt={"train-4": "pet"})
    # A type that the user describes may say nothing of racks.
    assert "train-4" in adopt(asked, Listing([pet])).members
    asked = asked.model_copy(update={"machine": find("crusoe", "gb200-186gb-nvl-ib.4x")})
    with pytest.raises(GpufleetError, match="pet is in the NVLink domain rack-1: make the `nvlink_domain`"):
        adopt(asked, Listing([pet]))
    named = asked.model_copy(update={"purchase": Purchase(nvlink_domain="rack-1")})
    assert "train-4" in adopt(named, Listing([pet])).members


def test_vms_that_an_older_state_does_not_know_are_named_and_protected():
    newer = vm("train-4")
    older = take_inventory(LIVE, Listing([*(member.vm for member in LIVE.members.values()), newer]))
    assert f"{newer.name} ({newer.id})" in loss_warnings(older, older, allowed(older, older), ())[0]
    with pytest.raises(GpufleetError, match=f"protect: this edit would destroy {newer.name}"):
        allowed(edit(older, inputs={"protected": True}), older)


@pytest.mark.parametrize(
    "fields",
    [{"without": ["train-01"]}, {"without": ["train-\u0661"]}, {"jump_host": "trian-1"}, {"jump_host": "train-2"}],
)
def test_a_misspelt_name_is_refused_in_the_spec(fields):
    with pytest.raises((ArgsError, GpufleetError), match=next(iter(fields))):
        read_cluster("train", cluster(**fields))
    read_cluster("train", cluster(without=["train-10"], jump_host="bastion-1"))


@pytest.mark.parametrize(
    "orders",
    [{"without": ["train-7"]}, {"replace": {"train-7": "a"}}, {"quarantine": ["train-7"]}, {"adopt": {"train-7": "a"}}],
)
def test_a_new_order_must_name_a_node_that_the_cluster_has(orders):
    with pytest.raises(GpufleetError, match=f"{next(iter(orders))}: train has no node train-7"):
        allowed(edit(nodes=3, **orders))


def test_an_entry_of_without_may_stay_or_skip_a_name():
    shrunk = take_inventory(edit(nodes=3, without=["train-3"]), Listing([vm(f"train-{index}") for index in range(3)]))
    assert allowed(edit(shrunk, nodes=2, without=["train-3"]), shrunk).drop == ["train-2"]
    assert allowed(edit(nodes=5, without=["train-4"])).add == ["train-5"]


def data(name="data", *, keep):
    disks = {
        node: Disk(id=f"id-{node}-{name}", name=f"{node}-{name}", location="here", size_gib=500, source="")
        for node in LIVE.names
    }
    return {"volumes": (Volume(mount=f"/mnt/{name}", keep=keep, disks=disks),)}


def with_disks(nodes, *, keep):
    spec = edit(EMPTY, nodes, data(keep=keep))
    return take_inventory(spec, Listing([vm(name, spec=spec) for name in spec.names]))


def test_a_disk_that_a_shrink_kept_goes_only_with_a_code():
    shrunk = with_disks(3, keep=True)
    discarding = edit(shrunk, 3, data(keep=False), confirm=change_code(shrunk))
    with pytest.raises(GpufleetError, match=r"all data on them: train-3-data \(id-train-3-data, 500 GiB\)\."):
        allowed(discarding, shrunk)
    allowed(edit(discarding, 3, confirm=change_code(discarding)), shrunk)
    with pytest.raises(GpufleetError, match="protect: this edit would destroy train-3-data"):
        allowed(edit(discarding, 3, {"protected": True}, confirm=change_code(discarding)), shrunk)


def test_a_shrink_names_the_disks_that_go_with_its_nodes():
    live = with_disks(3, keep=False)
    shrunk = edit(live, 2)
    assert loss_warnings(live, shrunk, allowed(shrunk, live), ())[1].endswith(
        ": train-2-data (id-train-2-data, 500 GiB)."
    )


@pytest.mark.parametrize("stopped", [False, True])
def test_renaming_a_disk_that_is_not_kept_says_that_its_data_goes(stopped):
    live = with_disks(4, keep=False)
    with pytest.raises(GpufleetError, match="all data on them: train-0-data"):
        allowed(edit(live, inputs=data("scratch", keep=False), stopped=stopped), live)


def inputs_of(state):
    return NodeSetInputs.model_construct(**{name: getattr(state, name) for name in NodeSetInputs.model_fields})


def released(state):
    """As version 0.1.0 recorded it, with the disks in each template."""

    def member(name):
        template = digest("first", 128, False, "dynamic", [disk.name for disk in state.disks_of(name)])
        return state.members[name].model_copy(update={"template": template, "volumes": None})

    return state.model_copy(update={"members": {name: member(name) for name in state.members}})


def test_a_released_node_loses_a_disk_without_a_rebuild():
    old = released(with_disks(4, keep=True))
    assert make_plan(with_inputs(old, inputs_of(old))).alter == {}
    plan = make_plan(with_inputs(old, inputs_of(edit(old, inputs={"volumes": ()}))))
    assert (plan.destroyed, plan.stopped, list(plan.alter["train-1"].detach)) == ([], [], ["id-train-1-data"])


def test_vms_that_a_killed_run_of_the_released_version_made_are_used():
    old = released(with_disks(4, keep=True))
    names = [f"{node}-01{old.members[node].template[:4]}{old.token}" for node in ("train-0", "train-1")]
    made = [vm("train-0").model_copy(update={"id": name, "name": name}) for name in names]
    listing = Listing([*made, *(member.vm for name, member in old.members.items() if name != "train-0")])
    state = take_inventory(with_inputs(old, inputs_of(edit(old, replace={"train-1": "a"}))), listing)
    plan = make_plan(state)
    assert (state.members["train-0"].vm.id, plan.rebuild, plan.strays) == (names[0], [], [])
    assert vm_name(state, "train-1", 1) == names[1]


@pytest.mark.parametrize(("by_leaf", "order"), [(False, "0123"), (True, "0213")])
def test_only_a_new_clusters_ranks_follow_the_leaves(by_leaf, order):
    placed = [
        vm(name).model_copy(update={"private_ip": "10.0.0.1", "topology": ("spine", f"leaf-{index % 2}")})
        for index, name in enumerate(LIVE.names)
    ]
    state = take_inventory(LIVE.model_copy(update={"ranks_by_leaf": by_leaf}), Listing(placed))
    assert "".join(node.name[-1] for node in access_to(state).nodes) == order


def test_scratch_rebuilds_a_vm_that_lacks_its_local_disks_and_its_removal_does_not():
    site, machine = (
        EMPTY.site.model_copy(update={"cloud": "nebius"}),
        EMPTY.machine.model_copy(update={"local_disks": 6}),
    )
    plain, scratch = (
        {"site": site, "machine": machine},
        {"setup": EMPTY.setup.model_copy(update={"scratch": "/scratch"})},
    )
    with pytest.raises(GpufleetError, match="scratch: this edit would destroy and rebuild train-0"):
        allowed(edit(inputs=plain | scratch), edit(inputs=plain))
    spec = edit(EMPTY, inputs=plain | scratch)
    built = take_inventory(spec, Listing([vm(name, spec=spec) for name in spec.names]))
    without = with_inputs(built, inputs_of(edit(inputs=plain)))
    assert make_plan(without).rebuild == make_plan(with_inputs(without, inputs_of(spec))).rebuild == []
    assert [with_outputs(state).has_local_disks for state in (edit(inputs=plain), built, without)] == [
        False,
        True,
        True,
    ]


def test_a_filesystem_that_the_cloud_has_moved_is_mounted_and_unmounted_by_its_new_source():
    def shared(source):
        disk = Disk(id="fs", name="fs", location="here", size_gib=1024, source=source)
        return {"volumes": (Volume(mount="/shared", keep=True, disks={"*": disk}),)}

    listed = [vm(name).model_copy(update={"private_ip": "10.0.0.1", "volumes": {"fs": ""}}) for name in LIVE.names]
    live = take_inventory(edit(EMPTY, inputs=shared("tag")), Listing(listed))
    moved = with_inputs(live, inputs_of(edit(inputs=shared("server:/fs"))))
    assert "server:/fs" in mount_variables(access_to(moved).nodes[0], moved.volumes)
    assert make_plan(with_inputs(moved, inputs_of(LIVE))).alter["train-0"].detach == {"fs": "server:/fs"}


def test_members_are_stored_as_one_string_and_read_in_either_form():
    stored = LIVE.model_dump(mode="json", round_trip=True)
    unpacked = stored | {"members": json.loads(stored["members"])}
    assert [NodeSetState.model_validate(form).members for form in (stored, unpacked)] == [LIVE.members] * 2
