"""Changing a live cluster."""

import pytest

from benchmarks.project import kill_engine
from gpufleet.clouds.model import PartitionRequest
from tests.support.clouds import DEFAULT_SUBNETS, on_every_cloud
from tests.support.console import create, in_cloud, key_pair, reconciler
from tests.support.stack import Stack, cluster, wait_for

BOOTS = "cat /var/lib/boots"
COUNT_BOOTS = "echo up >> /var/lib/boots"


def changed(before, after):
    return [name for name in after if before.get(name) != after[name]]


@pytest.mark.extended
@on_every_cloud(usually="crusoe")
def test_a_new_image_rolls_only_when_confirmed_and_stops_at_a_bad_canary(stack, cloud):
    script = "echo + >> /mnt/data/boots"
    spec = cluster(cloud=cloud, nodes=3, disks=[{"name": "data", "size": 10}], startup_script=script)
    stack.configure(train=spec).up().succeeds()
    before = stack.ids()
    spec |= {"image": "team-image"}
    code = stack.configure(train=spec).up().fails("image: this edit would destroy and rebuild train-0").code("confirm")
    assert stack.vms() == set(before.values())

    stack.sandbox.restart("slow-nic:train-0")
    stack.configure(train=spec | {"confirm": code}).up().fails("rollout stopped after train-0, and left 2 nodes")
    assert changed(before, stack.ids()) == ["train-0"]
    assert stack.outputs()["validation"]["verdict"] == "fail"

    stack.sandbox.restart()
    stack.up().succeeds()
    assert changed(before, stack.ids()) == list(before)
    assert stack.on("train-2", "cat /mnt/data/boots").split() == ["+", "+"]
    stack.configure(train=spec | {"image": None, "confirm": code}).preview().fails("so it is refused")


@pytest.mark.extended
@on_every_cloud(usually="crusoe")
def test_disks_outlive_a_destroy_and_can_be_attached_again_with_their_data(stack, cloud):
    spec = cluster(cloud=cloud, disks=[{"name": "data", "size": 10}], validation=False)
    stack.configure(train=spec | {"startup_script": "hostname > /mnt/data/owner"}).up().succeeds()
    written = stack.on("train-1", "cat /mnt/data/owner")
    kept = [disk["id"] for disk in stack.outputs()["disks"]]
    stack.destroy().succeeds().says("still billing", *kept)
    assert sorted(row["id"] for row in stack.sandbox.ls()) == sorted(kept)
    again = [{"name": "data", "size": 20, "existing": {"train-0": kept[1]}}]
    stack.configure(train=cluster(cloud=cloud, nodes=1, disks=again, validation=False)).up().succeeds()
    assert stack.on("train-0", "cat /mnt/data/owner") == written
    assert stack.outputs()["disks"][0]["size_gib"] == 20


@pytest.mark.extended
def test_a_new_script_rolls_in_place_and_stops_at_the_first_failure(stack):
    stack.configure(train=cluster(nodes=3)).up().succeeds()
    before = stack.ids()
    stack.configure(train=cluster(nodes=3, startup_script="touch /var/lib/tried; exit 1"))
    stack.up().fails("rollout stopped after train-0, and left 2 nodes")
    assert (
        stack.on("train-0", "ls /var/lib/tried; ssh train-1 ls /var/lib/tried 2>/dev/null; true") == "/var/lib/tried\n"
    )
    stack.configure(train=cluster(nodes=3, startup_script="touch /var/lib/done")).up().succeeds()
    assert (stack.ids(), stack.outputs()["validation"]["verdict"]) == (before, "pass")
    assert stack.on("train-2", "ls /var/lib/done") == "/var/lib/done\n"


@pytest.mark.extended
def test_a_node_that_was_moved_in_the_console_is_moved_back(stack):
    stack.configure(train=cluster()).up().succeeds()
    before = stack.ids()

    async def move_away(cloud):
        (own,), vms = await cloud.partitions.list(), reconciler(cloud.nodes)
        other = reconciler(cloud.partitions)
        await other.ensure({"other": PartitionRequest(fabric=own.fabric, location="")})
        vm = next(vm for vm in await cloud.nodes.list() if vm.id == before["train-1"])
        await vms.change("", [vm], cloud.stop, lambda vm: vm.halted)
        await cloud.move(vm, other.seen["other"].id, "")

    in_cloud(stack.sandbox, "crusoe", move_away)
    stack.up("--refresh").succeeds().says("will be STOPPED: train-1")
    assert (stack.ids(), stack.outputs()["validation"]["verdict"]) == (before, "pass")


@pytest.mark.extended
@on_every_cloud(usually="crusoe")
def test_growing_and_shrinking_leave_busy_survivors_alone(stack, cloud):
    stack.configure(train=cluster(cloud=cloud)).up().succeeds()
    before = stack.ids()
    stack.sandbox.restart("busy-gpus:train-0", "busy-gpus:train-1")
    stack.configure(train=cluster(cloud=cloud, nodes=4)).up().succeeds()
    assert changed(before, stack.ids()) == ["train-2", "train-3"]
    assert stack.outputs()["validation"]["verdict"] == "pass"

    shrunk = cluster(cloud=cloud, nodes=3, without=["train-1"])
    diff = stack.configure(train=shrunk).preview("--diff").succeeds().text
    assert ("- train-1: " in diff, "train-0: " in diff, "members" in diff) == (True, False, False)
    refusal = stack.up().fails("will be DESTROYED: train-1.", "NVMe", "GPUs are busy")
    assert len(stack.vms()) == 4
    stack.configure(train=shrunk | {"force": refusal.code("force")}).up().succeeds()
    assert list(stack.ids()) == ["train-0", "train-2", "train-3"]
    assert stack.vms() == set(stack.ids().values())


@pytest.mark.extended
@on_every_cloud(usually="crusoe")
def test_the_replace_command_swaps_a_dead_node_of_a_protected_cluster_and_skips_a_quarantined_one(stack, cloud):
    spec = cluster(cloud=cloud, nodes=4, protect=True, timeouts={"ssh_seconds": 8})
    stack.configure(train=spec).up().succeeds()
    before = stack.ids()
    stack.sandbox.restart(f"unreachable:{before['train-0']}", "slow-nic:train-3")
    written = stack.configure(train=spec | {"quarantine": ["train-3"]}).file.read_text()
    stack.run("gpufleet", "replace", "train-0", "-s", stack.name, "--yes", "--skip-preview").succeeds()
    assert stack.file.read_text() == written
    assert changed(before, stack.ids()) == ["train-0"]
    assert stack.vms() == set(stack.ids().values())
    assert before["train-3"] not in stack.outputs()["validation"]["tested_nodes"]
    assert len(stack.outputs()["hostfile"].splitlines()) == 3


@pytest.mark.extended
@on_every_cloud(usually="crusoe")
def test_a_withdrawn_user_key_stops_working(stack, cloud, tmp_path):
    (old_private, old_public), (new_private, new_public) = key_pair(), key_pair()
    spec = cluster(cloud=cloud, ssh_keys=[old_public], allow_from=["127.0.0.1"], validation=False)
    stack.configure(train=spec).up().succeeds()

    def logs_in(private_key):
        (tmp_path / "key").touch(0o600)
        (tmp_path / "key").write_text(private_key)
        options = f"Host *\n IdentityFile {tmp_path}/key\n BatchMode yes\n UserKnownHostsFile {tmp_path}/known\n"
        (tmp_path / "config").write_text(stack.outputs()["ssh_config"] + options)
        return stack.run("ssh", "-F", str(tmp_path / "config"), "train-1", "true").status == 0

    assert logs_in(old_private)
    stack.configure(train=spec | {"ssh_keys": [new_public]}).up().succeeds()
    assert (logs_in(old_private), logs_in(new_private)) == (False, True)


@pytest.mark.extended
@on_every_cloud(usually="crusoe")
def test_a_replacement_comes_first_unless_quota_is_full(stack, cloud):
    spec = cluster(cloud=cloud, validation=False)
    stack.configure(train=spec).up().succeeds()
    before = stack.ids()

    stack.sandbox.restart("out-of-stock:train-1")
    stack.configure(train=spec | {"replace": {"train-1": "ticket-481"}}).up().fails("The old node is kept")
    assert stack.vms() == set(before.values())

    stack.sandbox.restart("small-quota")
    stack.up().succeeds()
    assert changed(before, stack.ids()) == ["train-1"]
    assert stack.vms() == set(stack.ids().values())


@pytest.mark.extended
@on_every_cloud(usually="crusoe")
def test_stopping_and_starting_keep_every_node(stack, cloud):
    spec = cluster(cloud=cloud, startup_script=COUNT_BOOTS)
    stack.configure(train=spec).up().succeeds()
    before = stack.ids()
    stack.configure(train=spec | {"stopped": True}).up().succeeds().says("will be STOPPED: train-0, train-1")
    assert stack.outputs()["validation"]["verdict"] == "skipped"
    assert stack.outputs()["cost"]["known_hourly_usd"] < 1
    stack.configure(train=spec).up().succeeds()
    assert (stack.ids(), stack.outputs()["validation"]["verdict"]) == (before, "pass")
    assert len(stack.on("train-1", BOOTS).split()) == 2


@pytest.mark.extended
def test_moving_to_another_partition_keeps_every_node(stack):
    spec = cluster(startup_script=COUNT_BOOTS)
    stack.configure(train=spec).up().succeeds()
    before = stack.ids()
    (own,) = in_cloud(stack.sandbox, "crusoe", lambda cloud: cloud.partitions.list())
    made = create(stack.sandbox, "crusoe", "partitions", {"team": PartitionRequest(fabric=own.fabric, location="")})

    spec |= {"cloud": {"name": "crusoe", "partition": "team"}}
    code = stack.configure(train=spec).preview().fails("would stop, move and start train-0, train-1").code("confirm")
    stack.configure(train=spec | {"confirm": code}).up().succeeds()
    vms = in_cloud(stack.sandbox, "crusoe", lambda cloud: cloud.nodes.list())
    assert {vm.partition for vm in vms} == {made["team"].id}
    assert (stack.ids(), stack.outputs()["validation"]["verdict"]) == (before, "pass")
    assert len(stack.on("train-1", BOOTS).split()) == 2
    stack.destroy().succeeds()
    assert [row["name"] for row in stack.sandbox.ls()] == ["team"]


@pytest.mark.extended
@on_every_cloud(usually="crusoe")
def test_vms_in_an_existing_subnet_are_adopted_without_replacement(stack, cloud):
    private_key, _ = key_pair()
    cloud = {"name": cloud, "subnet": DEFAULT_SUBNETS[cloud], "accept_open_subnet": True}
    earlier = Stack(stack.sandbox, stack.folder, "sandbox-earlier")
    spec = cluster(cloud=cloud, management_key=private_key, validation=False, allow_from=["127.0.0.0/30"])
    # Yandex's subnet has no NAT gateway, and validation pulls a container.
    spec["public_ip"] = "dynamic"
    earlier.configure(old=spec | {"image": "team-image"}).up().succeeds()
    vms = list(earlier.ids("old").values())
    (partition,) = stack.sandbox.ls("partition")

    adopting = {"cloud": cloud | {"partition": partition["id"]}, "adopt": {"train-0": vms[0], "train-1": vms[1]}}
    stack.configure(train=spec | adopting | {"validation": True}).up().succeeds()
    assert list(stack.ids().values()) == vms
    assert stack.vms() == set(vms)
    stack.has_no_changes()


@pytest.mark.extended
def test_a_node_that_goes_bad_after_a_pass_is_replaced_and_a_kill_in_that_leaks_nothing(stack):
    spec = cluster(nodes=3, validation={"on_failure": "replace"})
    stack.configure(train=spec).up().succeeds()
    before = stack.ids()
    stack.sandbox.restart(f"missing-gpu:{before['train-1']}", boot=5)
    engine = stack.start("up", "--yes", "--skip-preview")
    wait_for(lambda: len(stack.vms()) == 4)
    kill_engine(engine)
    stack.pulumi("cancel", "--yes").succeeds()

    stack.configure(train=cluster(nodes=3)).up().fails("Bad nodes: train-1")
    assert stack.vms() == set(before.values())
    stack.configure(train=spec).up().succeeds()
    assert changed(before, stack.ids()) == ["train-1"]
    assert stack.vms() == set(stack.ids().values())


@pytest.mark.extended
def test_a_cluster_cannot_change_its_kind(stack):
    stack.configure(train=cluster(nodes=1, validation=False)).up().succeeds()
    groups = {"gpu": {"nodes": 1, "resources": {"gpu": "T4:1"}}}
    other_kind = {"kind": "kubernetes", "cloud": "yandex", "allow_from": ["127.0.0.1"], "node_groups": groups}
    stack.configure(train=other_kind).preview().fails("kind: it is a vm cluster")
