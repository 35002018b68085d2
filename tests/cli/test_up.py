"""How `gpufleet up` ends."""

from datetime import UTC, datetime

import pytest

from gpufleet.cli import deploy
from gpufleet.findings.model import Validation
from gpufleet.state.clusters import Cluster, Node, NodeGroup
from gpufleet.state.target import TargetInputs
from tests.support.stack import cluster

NOW = datetime(2027, 1, 2, 12, tzinfo=UTC)
PASS = Validation(verdict="pass", busbw_gbps=471.24, tested_at="2027-01-02T12:05:00+00:00")


def deployed(name, validation, hourly_usd=72.0, unfinished=False, kind="vm"):
    group = NodeGroup(name, TargetInputs(), [Node(f"{name}-0"), Node(f"{name}-1")], unfinished)
    return Cluster(name, kind, [group], {name: validation} if validation else {}, hourly_usd)


@pytest.mark.parametrize(
    ("found", "line"),
    [
        (deployed("train", PASS), "PASS  train (471.2 GB/s)"),
        (deployed("train", None), "NO VERDICT  train"),
        (deployed("train", Validation(verdict="skipped")), "SKIPPED  train"),
        (deployed("train", PASS, unfinished=True), "INCONCLUSIVE  train: its nodes have changed since their last test"),
        (
            deployed("train", Validation(verdict="fail", bad_nodes=["train-1"], simulated=True), unfinished=True),
            "FAIL  train (bad nodes: train-1; simulated)",
        ),
        (
            deployed("train", Validation(verdict="pass", tested_at="2026-12-24T08:00:00+00:00")),
            "PASS  train (tested at 2026-12-24T08:00:00+00:00)",
        ),
    ],
)
def test_the_summary_ends_with_the_verdict(found, line):
    assert deploy.summary([found], NOW, succeeded=True) == ["train: 2 nodes, $72.00 an hour", line]


@pytest.mark.parametrize(("other", "total"), [(1000.5, "$1,072.50 an hour"), (None, "cost unknown")])
def test_the_total_is_known_only_if_every_price_is(other, total):
    clusters = [deployed("a", PASS), deployed("b", PASS, other), deployed("theirs", PASS, None, kind="external")]
    lines = deploy.summary(clusters, NOW, succeeded=False)
    assert lines[0].startswith("`pulumi up` did not succeed")
    assert lines[-1] == f"Total: {total}"


def fail_to_deploy(stack, nodes, faults, **fields):
    """Returns the lines that follow the engine's progress."""
    stack.configure(train=cluster(nodes=nodes, **fields)).sandbox.restart(*faults)
    done = stack.sandbox.run("gpufleet", "up", "-s", stack.name, "--yes", "--skip-preview", cwd=stack.folder)
    assert done.returncode, done.stdout
    return (done.stdout.rpartition("Diagnostics:")[2] + done.stderr).splitlines()


def test_a_failed_deploy_ends_with_the_bad_node_and_the_cost(stack):
    lines = fail_to_deploy(stack, 2, ["ecc-errors:train-1"])
    assert lines[-2] == f"train: 2 nodes, ${stack.outputs()['cost']['hourly_usd']:,.2f} an hour"
    assert lines[-1].startswith("FAIL  train (bad nodes: train-1;")
    assert not [line for line in lines if "warning:" in line or "Outputs:" in line]


def test_an_override_that_the_program_would_ignore_is_refused(stack):
    stack.configure(train=cluster()).program(
        f"from gpufleet import VmCluster, VmClusterArgs\nVmCluster('train', VmClusterArgs(**{cluster()}))"
    )
    stack.run("gpufleet", "up", "-s", stack.name, "--yes", "--set", "nodes=1").fails("--set would be ignored")
    assert not stack.vms()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("faults", "fields", "verdict"),
    [
        ([f"xid:train-{n},gpu={n % 8},code={code}" for n, code in enumerate([48, 74, 79, 95] * 5)], {}, "FAIL"),
        ([], {"startup_script": "seq 50 >&2; hostname >&2; exit 1"}, "INCONCLUSIVE"),
        ([f"unreachable:train-{n}" for n in range(1, 64)], {"timeouts": {"ssh_seconds": 30}}, "INCONCLUSIVE"),
    ],
    ids=["hardware", "script", "unreachable"],
)
def test_a_failed_deploy_of_64_nodes_takes_under_60_lines(stack, faults, fields, verdict):
    lines = fail_to_deploy(stack, 64, faults, **fields)
    assert len(lines) < 60, "\n".join(lines)
    assert lines[-1].startswith(f"{verdict}  train")
