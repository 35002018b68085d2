"""The `checks` output."""

import pytest

from gpufleet.health.checks.registry import all_checks
from gpufleet.health.report.page import NodeResult, render_page
from gpufleet.targets.untested import with_untested
from gpufleet_sandbox.nodes.machine import Board
from tests.health.model import cluster, outcome_of, prove

NAMES = [check.name for check in all_checks() if check.level == "network" and not check.applies_to]
A100 = Board("A100", 8, 8, 200)
TESTS = NAMES[-5:]


def having(status, validation):
    assert [check.name for check in validation.checks] == NAMES
    return {check.name: check.reason for check in validation.checks if check.status == status}


def test_every_check_passes_on_a_healthy_cluster():
    passed = having("passed", prove(cluster()))
    assert {name: reason.partition(";")[0] for name, reason in passed.items()} == dict.fromkeys(NAMES, "on 4 nodes")


@pytest.mark.parametrize(
    ("fault", "failed"),
    [
        ("lost-gpu:n1", {"driver": "n1: gpu-lost"}),
        ("throttling:n1", {"gpu-throttling": "n1: gpu-throttled"}),
        ("link-errors:n1", {"port-errors": "n1: port-errors"}),
        ("hung-node:n1", {"nccl-each-node": "n1"}),
        ("slow-nic:n1,loss=15", {"nccl-pairs": "n1"}),
        ("bad-link:n0,n3", {"nccl-paths": "n0, n3", "bandwidth": "low-bandwidth"}),
    ],
)
def test_the_check_that_found_the_fault_has_failed(fault, failed):
    assert having("failed", prove(cluster(fault))) == failed


def test_a_check_that_missed_one_node_has_not_passed():
    not_run = having("not-run", prove(cluster("no-kernel-log:n2")))
    assert not_run == {"kernel-log": "n2: the kernel log could not be read"}


def test_a_busy_node_gets_only_the_passive_checks():
    assert having("not-run", prove(cluster("busy-gpus:n2"))) == dict.fromkeys(TESTS, "n2: gpus-busy")


def test_no_check_passes_without_an_unreachable_node():
    assert having("passed", prove(cluster("unreachable:n2"))) == {}


@pytest.mark.parametrize(
    ("fault", "reason"), [("hung-node:n1", "n1: node-hung"), ("no-fabric-manager:n1", "n1: fabric-manager-down")]
)
def test_tests_that_left_a_bad_node_out_have_not_passed(fault, reason):
    not_run = having("not-run", prove(cluster(fault, board=A100), A100))
    assert {name: not_run[name] for name in TESTS if name in not_run} == dict.fromkeys(TESTS[1:], reason)


def test_a_passive_validation_runs_no_test():
    assert having("not-run", prove(cluster(), passive=True, watch_seconds=0)) == dict.fromkeys(TESTS, "passive-only")


@pytest.mark.parametrize(("size", "not_run"), [(1, {"nccl-pairs", "nccl-paths"}), (65, {"nccl-paths"})])
def test_paths_that_were_not_tried_are_not_run(size, not_run):
    assert having("not-run", prove(cluster(size=size))).keys() == not_run


def test_checks_of_hardware_that_is_absent_are_not_run():
    cards = Board("L40S", 4)
    unseen = {"nvlink", "nvlink-errors", "ports", "nic-pcie", "port-errors", "bandwidth"}
    assert having("not-run", prove(cluster(board=cards), cards)).keys() == unseen


def test_a_run_that_crashed_proves_no_bandwidth():
    assert "bandwidth" in having("not-run", prove(cluster("no-fabric-manager:n0", size=1, board=A100), A100))


def test_a_node_that_a_scheduler_withheld_leaves_no_check_passed():
    outcome = with_untested(outcome_of(cluster()), [], [NodeResult("<n9>", "untested")], title="", to_reach="")
    assert set(having("not-run", outcome.validation).values()) == {"<n9>: not available for testing"}
    assert "&lt;n9&gt;: not available" in render_page(outcome.report)
