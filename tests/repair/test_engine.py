"""The commands, as a user runs them, through the real engine in the sandbox."""

import json
import signal

import psutil
import pytest

from benchmarks.project import spec_of
from benchmarks.repair import score
from benchmarks.repair.cluster import Deployed
from benchmarks.repair.faults import CURED_BY_NEW_VM
from tests.support.stack import cluster, wait_for
from tests.watch.running import Watch

extended = pytest.mark.extended


def gpufleet(stack, *words):
    return stack.run("gpufleet", *words, "-s", stack.name)


def changes(stack):
    return [(it["kind"], it["id"]) for it in stack.sandbox.events() if it["kind"] in ("reboot", "stop", "delete")]


def is_proven(stack):
    assert stack.outputs()["validation"]["verdict"] == "pass"
    assert stack.vms() == set(stack.ids().values())
    stack.has_no_changes()


def locks(stack):
    return list((stack.sandbox.folder / "backend/.pulumi/locks").rglob("*.json"))


def test_a_fault_that_outlasts_a_reboot_gets_a_new_vm(stack):
    before = stack.configure(train=cluster()).up().succeeds() and stack.ids()
    stack.sandbox.add_faults("missing-gpu:train-1,on=host")
    gpufleet(stack, "repair", "train-1", "--yes").succeeds().says("1. Rebooting it", "Replaced by train-1")
    assert changes(stack) == [("reboot", before["train-1"]), ("delete", before["train-1"])]
    assert stack.outputs()["validation"]["verdict"] == "pass"


@extended
def test_a_replacement_that_had_passed_is_repaired_although_an_update_finds_its_new_fault_first(stack):
    stack.configure(train=cluster(nodes=3)).up().succeeds()
    gpufleet(stack, "replace", "train-1", "--yes").succeeds()
    stack.sandbox.add_faults("lost-gpu:train-1,until=reboot")
    stack.up().fails("gpu-lost")
    with Watch.on_stack(stack, "--repair") as watch:
        assert watch.says("needs-person|closed #1 +(.*)")[1] == "Rebooted, and proven."
    is_proven(stack)


@extended
def test_repair_asks_first_and_changes_no_healthy_node(stack):
    stack.configure(train=cluster(nodes=3, protect=True)).up().succeeds()
    gpufleet(stack, "repair", "train-0", "--yes").succeeds().says("nothing was changed")
    gpufleet(stack, "repair", "train-9").fails("has no node 'train-9'", "train-0, train-1, train-2")
    stack.sandbox.add_faults("slow-nic:train-1,on=host")
    gpufleet(stack, "repair", "train-1", "--dry-run").fails("[slow-port]", "Replacing it")
    gpufleet(stack, "repair", "train-1").fails("Give --yes")
    assert changes(stack) == []
    gpufleet(stack, "repair", stack.ids()["train-1"], "--yes", "--bug-report").succeeds()
    assert [kind for kind, _ in changes(stack)] == ["delete"]
    assert len(list(stack.folder.glob("nvidia-bug-report-train-1-*"))) == 1
    is_proven(stack)


@extended
def test_reboot_and_replace_take_several_nodes_and_spare_a_job(stack):
    before = stack.configure(train=cluster(nodes=4)).up().succeeds() and stack.ids()
    quietly = ("--yes", "--skip-preview")
    stack.sandbox.add_faults("busy-gpus:train-0,until=reboot", "preempted:train-1")
    gpufleet(stack, "reboot", "train-0", *quietly).fails("busy", "--force")
    gpufleet(stack, "reboot", "Train-0", before["train-1"], "--force", *quietly).succeeds()
    assert stack.ids() == before
    stack.sandbox.add_faults("deleted:train-2")
    stack.refresh().succeeds()
    gpufleet(stack, "replace", "train-2", "train-3", "--bug-report", *quietly).succeeds()
    assert [name for name, id_ in stack.ids().items() if id_ != before[name]] == ["train-2", "train-3"]
    is_proven(stack)


PROGRAM = """
import pathlib, pulumi, gpufleet
from pulumi import dynamic

class Files(dynamic.ResourceProvider):
    def create(self, props):
        with open("../" + props["file"], "w") as file:
            file.write(props["text"])
        return dynamic.CreateResult(props["file"], props)

    def update(self, id, old, new):
        return dynamic.UpdateResult(self.create(new).outs)

class File(dynamic.Resource):
    pass

spec = gpufleet.VmClusterArgs(cloud="crusoe", nodes=2, resources={"gpu": "H100:8"}, allow_from=["deployer"])
train = gpufleet.VmCluster("train", spec)
File(Files(), "follows", {"file": "follows", "text": train.nodes[1]["id"]})
File(Files(), "other", {"file": "other", "text": "echo one"})
pulumi.export("clusters", {"train": train.outputs})
"""


@extended
def test_in_a_users_program_it_applies_nothing_but_itself(stack):
    # Pulumi starts a dynamic provider with a virtualenv that it looks for beside the program.
    (stack.folder / "infra/.venv").symlink_to(stack.folder / ".venv")
    stack.program(PROGRAM).up().succeeds()
    stack.sandbox.add_faults("lifetime-ecc:train-1,on=host")
    for edited in (PROGRAM.replace("echo one", "echo two"), PROGRAM.replace("nodes=2", "nodes=3")):
        assert gpufleet(stack.program(edited), "repair", "train-1", "--yes").fails("pending edits").status == 3

    # This one is saved while the preview runs.
    late = 'here = pathlib.Path(__file__)\nhere.write_text(here.read_text().replace("echo " + "one", "echo two"))\n'
    gpufleet(stack.program(PROGRAM + late), "repair", "train-1", "--yes").fails("changed after the repair's preview")
    assert (changes(stack), (stack.folder / "other").read_text()) == ([], "echo one")

    gpufleet(stack.program(PROGRAM), "repair", "train-1", "--yes").succeeds()
    assert (stack.folder / "follows").read_text().strip() == stack.ids()["train-1"]
    is_proven(stack)


@extended
@pytest.mark.parametrize(("kind", "cloud"), [("slurm", "nebius"), ("kubernetes", "crusoe")])
def test_a_schedulers_node_is_drained_rebooted_replaced_and_given_back(stack, kind, cloud):
    deployed = Deployed(stack, kind, spec_of(kind, cloud, 2))
    good, bad = deployed.nodes()
    # Crusoe cannot be told that a host is bad, so a group's new VM may get the same one.
    stack.sandbox.add_faults(f"missing-gpu:{bad.id}" + ",on=host" * (cloud == "nebius"))
    gpufleet(stack, "repair", bad.name, "--yes").succeeds().says("Drained it", "Rebooting it", "Replaced by")
    assert good in deployed.nodes()
    assert [*score.unrepaired(deployed, 2, CURED_BY_NEW_VM), *score.leaks(deployed, 0)] == []
    stack.has_no_changes()


@extended
@pytest.mark.lifecycle
def test_only_the_lock_of_our_own_dead_update_is_cleared(stack):
    before = stack.configure(train=cluster()).up().succeeds() and stack.vms()
    stack.sandbox.restart("lifetime-ecc:train-1,on=host", boot=3)
    repair = stack.spawn("gpufleet", "repair", "train-1", "--yes")
    wait_for(lambda: stack.vms() - before, 600)
    for process in (psutil.Process(repair.pid), *psutil.Process(repair.pid).children(recursive=True)):
        process.send_signal(signal.SIGKILL)
    repair.communicate()
    [lock] = locks(stack)
    ours = lock.read_text()

    lock.write_text(json.dumps(json.loads(ours) | {"hostname": "another-machine"}))
    runs = next(stack.sandbox.folder.rglob("*.runs"))
    record = runs.read_text()
    gpufleet(stack, "repair", "train-1", "--yes").fails("locked by", "another-machine")
    assert locks(stack) == [lock]

    lock.write_text(ours)
    runs.write_text(record)
    gpufleet(stack, "repair", "train-1", "--yes").succeeds()
    assert (locks(stack), "pending_operations" in stack.state_file.read_text()) == ([], False)
    is_proven(stack)


@extended
def test_a_silent_node_is_rebooted_only_on_its_peers_word(stack):
    before = stack.configure(train=cluster(nodes=3)).up().succeeds() and stack.ids()
    stack.sandbox.add_faults("unreachable:train-1,until=reboot")
    gpufleet(stack, "repair", "train-1", "--yes").succeeds().says("nor its peers")
    assert changes(stack) == [("reboot", before["train-1"])]
    stack.sandbox.add_faults(*(f"unreachable:{name}" for name in before))
    gpufleet(stack, "repair", "train-1", "--yes").fails("not blamed")
    assert len(changes(stack)) == 1
