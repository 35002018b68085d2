"""No pass outlives a group's VMs, a fault or a failed start. Through the real engine."""

import json
import random

import pytest

from tests.kubernetes.clusters.harness import group, spec

UPGRADE = {"version": "1.35", "confirm": "upgrade-1.35"}
pytestmark = pytest.mark.extended


def slurm(**fields):
    # Every sandbox on this machine has the same addresses.
    cluster = {"kind": "slurm", "cloud": "nebius", "allow_from": ["127.0.0.1"], "version": "1.34"}
    cluster |= {"system": {"nodes": 1, "cpus": 8}, "login_port": random.SystemRandom().randrange(30100, 32700)}
    return cluster | {"node_groups": {"h100": group()}} | fields


def validation(stack):
    return stack.outputs()["validation"]


def test_an_upgraded_autoscaled_group_is_tested_again(stack):
    cluster = spec("nebius", runtime={}, node_groups={"gpu": group("2..3")}, version="1.34")
    stack.configure(train=cluster).up().succeeds()
    before = set(validation(stack)["tested_nodes"])
    stack.up("--expect-no-changes").succeeds()

    stack.sandbox.restart("slow-cluster")
    stack.configure(train=cluster | UPGRADE).up().fails("the verdict is")
    assert validation(stack)["verdict"] != "pass"
    assert set(validation(stack)["tested_nodes"]) == set(stack.ids().values()) - before != set()


def test_a_worker_is_its_vm_and_is_checked_without_the_queue(stack):
    cluster = slurm()
    stack.configure(train=cluster).up().succeeds()
    node = stack.outputs()["workers"][1]["node"]

    def kernel_log():
        checked = stack.sandbox.run("gpufleet", "validate", "-s", stack.name, "--json", cwd=stack.folder)
        return next(it["status"] for it in json.loads(checked.stdout)["checks"] if it["name"] == "kernel-log")

    assert kernel_log() == "passed"
    stack.sandbox.restart("busy-gpus", f"xid:{node}")
    checked = stack.sandbox.run("gpufleet", "validate", "-s", stack.name, "--passive", "--json", cwd=stack.folder)
    assert json.loads(checked.stdout)["bad_nodes"] == ["h100-1"], checked.stderr
    stack.sandbox.restart("busy-gpus")
    stack.up().fails("h100-1 [xid]")
    assert validation(stack)["verdict"] == "fail"

    stack.sandbox.restart("slow-cluster", "busy-gpus")
    stack.configure(train=cluster | UPGRADE).up().fails("h100-0, h100-1 [gpus-busy]")
    assert validation(stack)["verdict"] == "inconclusive"
    assert set(validation(stack)["tested_nodes"]) == set(stack.ids().values())


def test_the_partner_of_a_bad_worker_is_not_asked_to_reach_it_over_ssh(stack):
    stack.configure(train=slurm()).up().succeeds()
    stack.sandbox.add_faults(f"missing-gpu:{stack.outputs()['workers'][1]['node']},on=host")
    checked = stack.sandbox.run("gpufleet", "validate", "-s", stack.name, "--json", cwd=stack.folder)
    assert (json.loads(checked.stdout)["bad_nodes"], "no peer over TCP" in checked.stdout) == (["h100-1"], False)


def test_a_slurm_that_has_not_started_leaves_no_group_skipped(stack):
    stack.configure(train=slurm(start_seconds=0.001)).up().fails("not-started")
    outputs = stack.outputs()
    assert outputs["validation"]["verdict"] == outputs["node_groups"]["h100"]["validation"]["verdict"] == "inconclusive"
