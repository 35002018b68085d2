"""A VM cluster's pools as the program sees them: their names, their resources and the one verdict."""

import itertools

import pytest

import gpufleet
from gpufleet.errors import GpufleetError
from gpufleet.findings.model import Finding, Validation
from gpufleet.program.stack import read_cluster
from gpufleet.program.support.args import ArgsError
from gpufleet.program.vm.outputs import cluster_validation
from tests.multilang.mocks import preview
from tests.support.stack import cluster

LOGIN = {"nodes": 2, "resources": {"gpu": 0}}
POOLS = {"login": LOGIN, "eval": {"nodes": 2, "resources": {"gpu": "A100:8"}}}
DISK = {"name": "data", "size": 10}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pools": {"log-in": LOGIN}}, "up to 12 lowercase letters and digits"),
        ({"pools": {"a" * 13: LOGIN}}, "up to 12 lowercase letters and digits"),
        ({"pools": {"main": LOGIN}}, "pools.main: the cluster's own `nodes` have that name"),
        ({"pools": {"login": {"nodes": 1}}}, "pools.login: the node type is missing"),
        ({"pools": {"login": LOGIN | {"gpu": 0}}}, "Did you mean resources.gpu?"),
        ({"pools": {"login": LOGIN | {"nodes": 4095}}}, "up to 4,096 nodes in all"),
        ({"prices": {"pool_node_hour": {"logn": 1}}}, "`pools` has no 'logn'"),
        ({"scratch": "/mnt/data", "disks": [DISK]}, "scratch: /mnt/data overlaps /mnt/data"),
        ({"scratch": "/mnt", "filesystems": [DISK]}, "scratch: /mnt overlaps /mnt/data"),
        ({"scratch": "/mnt/data/tmp", "disks": [DISK]}, "overlaps /mnt/data"),
        ({"jump_host": "train-login-2"}, "only train-0 to train-1, train-login-0 to train-login-1, "),
        ({"jump_host": "train-logn-0"}, "jump_host: there is no node"),
        ({"jump_host": "login"}, "jump_host: there is no node"),
        ({"jump_host": "login-0"}, "jump_host: there is no node"),
        ({"without": ["train-etl-0"]}, "such as train-1 or train-login-1"),
        ({"replace": {"train-eval-2": "x"}}, "replace: there is no node"),
        ({"quarantine": ["train-eval-0", "train-eval-1"]}, "one node of pool eval must stay in service"),
        ({"disks": [DISK | {"existing": {"train-login-0": "id"}}]}, "no node 'train-login-0' with disks"),
        ({"cloud": "nebius", "tags": {"managed-by": "us"}}, "tags: gpufleet keeps the key"),
    ],
)
def test_a_mistake_is_named(fields, message):
    with pytest.raises((GpufleetError, ArgsError)) as caught:
        read_cluster("train", cluster(**{"pools": POOLS} | fields))
    assert message in str(caught.value)


def test_every_list_of_nodes_may_name_a_pools():
    fields = {"without": ["train-login-0"], "jump_host": "train-login-2", "quarantine": ["train-eval-1"]}
    fields |= {"replace": {"train-eval-0": "x"}, "scratch": "/mnt/database", "disks": [DISK]}
    assert read_cluster("train", cluster(pools=POOLS, **fields)).jump_host == "train-login-2"


def test_each_pool_has_a_gate_and_only_gpu_pools_a_partition():
    gates = []

    def program():
        made = gpufleet.VmCluster("train", gpufleet.VmClusterArgs(**cluster(pools=POOLS)))
        gates.extend(gate.pulumi_resource_name for gate in made.gates)
        assert list(made.outputs["pools"]) == ["main", "login", "eval"]
        assert "pools" not in gpufleet.VmCluster("plain", gpufleet.VmClusterArgs(**cluster())).outputs
        with pytest.raises(ArgsError, match="would both have a node train-login-0"):
            gpufleet.VmCluster("train-login", gpufleet.VmClusterArgs(**cluster()))

    partitions = {name for token, name in preview(program) if token.endswith(":Partition")}
    assert partitions == {"train-partition", "train-eval-partition", "plain-partition"}
    assert gates == ["train-gate", "train-login-gate", "train-eval-gate"]


def pool(gpus, verdict, **fields):
    return gpus, Validation(verdict=verdict, **fields).model_dump(mode="json")


def test_the_cluster_passes_only_if_it_has_gpus_all_have_passed_and_no_cpu_node_is_in_doubt():
    kinds = list(itertools.product((0, 8), ("pass", "skipped", "inconclusive", "fail")))
    for pools in itertools.product(kinds, repeat=3):
        verdict = cluster_validation([pool(*each) for each in pools])["verdict"]
        is_sound = all(found == "pass" or (found == "skipped" and not gpus) for gpus, found in pools)
        assert (verdict == "pass") == (is_sound and any(gpus for gpus, _ in pools)), pools
        assert (verdict == "fail") == any(found == "fail" for _, found in pools), pools


def test_the_verdict_has_the_gpus_figures_the_oldest_date_and_each_finding_once():
    failed, missing = Finding.of("update-failed"), Finding.of("node-missing", node="train-login-0")
    overall = cluster_validation(
        [
            pool(0, "inconclusive", findings=[failed, missing]),
            pool(8, "pass", busbw_gbps=400, tested_at="2027-02", tested_nodes=["a"], findings=[failed]),
            pool(8, "pass", busbw_gbps=90, tested_at="2027-01", tested_nodes=["b"]),
        ]
    )
    assert (overall["verdict"], overall["busbw_gbps"], overall["tested_at"]) == ("inconclusive", 400, "2027-01")
    assert overall["tested_nodes"] == ["a", "b"]
    assert [finding["code"] for finding in overall["findings"]] == ["update-failed", "node-missing"]
