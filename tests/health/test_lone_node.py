"""A node with no idle partner is proven between its own ports, and by reaching its busy peers."""

from dataclasses import replace

import pytest

from gpufleet_sandbox.boards.profiles import PROFILES
from gpufleet_sandbox.fabric import Fabric, Node
from gpufleet_sandbox.nodes.machine import Board
from tests.health.model import H100, cluster, found, outcome_of, statuses
from tests.health.test_recording import assert_replays, record

pytestmark = pytest.mark.usefixtures("with_each_prober")

BUSY = ("busy-gpus:n0", "busy-gpus:n1")
RAILS_APART = replace(H100, rails_joined=False)
BUILDS = {
    "joined": H100,
    "rails apart": RAILS_APART,
    "two ports": Board("H100", 8, 2, 400),
    "one port": Board("H100", 1, 1, 400),
}


def beside_a_job(*faults, board=H100, tools=None, floor=None):
    launcher = cluster(*BUSY, *faults, size=3, board=board)
    launcher.tools = launcher.tools if tools is None else tools
    outcome = outcome_of(launcher, board, floor)
    assert {node for job in launcher.jobs for node in job.nodes} == {"n2"}
    return outcome


def about(outcome, node="n2"):
    return {finding.code: finding.severity for finding in outcome.validation.findings if finding.node == node}


@pytest.mark.parametrize("floor", [None, 2])
@pytest.mark.parametrize("board", [*BUILDS.values(), Board("L40S", 4)], ids=[*BUILDS, "no port"])
def test_a_healthy_node_is_good_and_gives_no_figure(board, floor):
    outcome = beside_a_job(board=board, floor=floor)
    assert (statuses(outcome)["n2"], about(outcome), outcome.validation.busbw_gbps) == ("good", {}, None)
    assert {finding.code for finding in outcome.validation.findings if finding.severity != "warning"} == {"gpus-busy"}


@pytest.mark.parametrize("board", BUILDS.values(), ids=BUILDS)
@pytest.mark.parametrize("fault", ["slow-nic:n2,loss=15", "bad-cable:n2,loss=15", "wrong-partition:n2"])
def test_a_faulty_node_is_not_good(board, fault):
    outcome = beside_a_job(fault, board=board)
    assert statuses(outcome)["n2"] != "good"
    assert set(about(outcome).values()) & {"fail", "inconclusive"}


@pytest.mark.parametrize("nic", [0, 5])
def test_a_bad_cable_is_named_by_its_port(nic):
    validation = beside_a_job(f"bad-cable:n2,nic={nic},loss=15").validation
    assert (validation.bad_nodes, validation.findings[0].code) == (("n2",), "slow-port")
    assert f"Port mlx5_{nic + 1}:1 is slow" in validation.findings[0].message
    assert [check.name for check in validation.checks if check.status == "failed"] == ["nccl-each-node"]


def test_it_takes_two_peers_to_blame_a_partition():
    assert beside_a_job("wrong-partition:n2").validation.bad_nodes == ("n2",)
    assert statuses(beside_a_job("wrong-partition:n0"))["n2"] == "good"
    assert about(outcome_of(cluster("busy-gpus:n0", "wrong-partition:n0", size=2)), "n1") == {
        "wrong-partition": "inconclusive"
    }


def test_a_fabric_that_only_looks_the_same_is_found_by_the_exchange(monkeypatch):
    monkeypatch.setattr("gpufleet_sandbox.fabric.host._pkey", lambda *_: 0xFFFF)
    outcome = beside_a_job("wrong-partition:n2")
    assert about(outcome) == {"not-proven": "inconclusive"}
    assert "Failed status 12" in outcome.validation.findings[-1].evidence[0]


def test_idle_nodes_that_pass_together_must_also_be_on_the_jobs_network():
    launcher = cluster(*BUSY)
    nodes = [Node(f"n{index}", H100, partition="ab"[index // 2]) for index in range(4)]
    launcher._fabric = Fabric(nodes, launcher._fabric._wiring.faults["n0"] + launcher._fabric._wiring.faults["n1"])
    outcome = outcome_of(launcher)
    assert [about(outcome, node) for node in ("n2", "n3")] == [{"wrong-partition": "inconclusive"}] * 2


def test_without_perftest_what_was_not_shown_is_said():
    assert about(beside_a_job(tools=["ssh-keyscan"])) == {"peers-not-asked": "warning"}
    assert about(beside_a_job("wrong-partition:n2", tools=[])) == {"wrong-partition": "fail"}
    assert about(beside_a_job(tools=["ssh-keyscan"], board=RAILS_APART)) == {"not-proven": "inconclusive"}


def test_only_one_node_is_proven_in_the_same_way():
    assert found(outcome_of(cluster(), only=["n2"]).validation) == set()
    for fault in ("bad-cable:n2,loss=15", "wrong-partition:n2"):
        assert outcome_of(cluster(fault), only=["n2"]).validation.bad_nodes == ("n2",)
    assert outcome_of(cluster("unreachable:n0", size=2), only=["n1"]).validation.verdict == "inconclusive"


def test_the_one_node_that_a_scheduler_gives_is_tested_between_its_ports():
    outcome = outcome_of(cluster(size=1), has_peers=True)
    assert (statuses(outcome), about(outcome, "n0")) == ({"n0": "good"}, {"peers-not-asked": "warning"})
    assert outcome_of(cluster("bad-cable:n0,loss=15", size=1), has_peers=True).validation.bad_nodes == ("n0",)


def test_a_cluster_of_one_is_not_blamed_for_rails_that_are_not_joined():
    assert about(outcome_of(cluster(size=1, board=RAILS_APART)), "n0") == {"not-proven": "inconclusive"}


@pytest.mark.parametrize(("faults", "size", "has_peers"), [(BUSY, 3, False), ((), 1, True)])
def test_it_replays(tmp_path, faults, size, has_peers):
    assert_replays(tmp_path / "r", record(tmp_path / "r", cluster(*faults, size=size), has_peers=has_peers))


@pytest.mark.extended
@pytest.mark.parametrize("board", [name for name, board in PROFILES.items() if board.nics])
def test_real_builds(board):
    board = PROFILES[board]
    assert statuses(beside_a_job(board=board))["n2"] == "good"
    for nic in range(board.nics):
        assert statuses(beside_a_job(f"bad-cable:n2,nic={nic},loss=15", board=board))["n2"] != "good", nic
