"""RoCE, EFA and AMD's GPUs, behind the same checks and the same search."""

import re

import pytest

from gpufleet_sandbox.boards.profiles import PROFILES
from gpufleet_sandbox.clouds.crusoe.inventory import TYPES
from tests.health.model import cluster, found, prove


def on(profile, *faults, size=4, **options):
    return prove(cluster(*faults, size=size, board=PROFILES[profile], toolset="both"), None, **options)


@pytest.mark.parametrize(("profile", "figure"), [("oci-h100", 470), ("aws-p5", 487), ("mi300x", 357)])
def test_two_healthy_nodes_pass_at_their_platforms_figure(profile, figure):
    validation = on(profile, size=2, level="standard")
    assert (validation.verdict, validation.findings, validation.expected_gbps) == ("pass", (), figure)


@pytest.mark.parametrize(
    ("profile", "fault", "code", "words"),
    [
        ("oci-h100", "wrong-gid:n1,nic=2", "roce-gid", "mlx5_3:1 has no address at GID index 3. It is at 5."),
        ("oci-h100", "wrong-mtu:n1,nic=2", "roce-mtu", "mlx5_3:1 has an MTU of 1500"),
        ("oci-h100", "link-errors:n1,nic=2", "port-errors", "mlx5_3:1"),
        ("aws-p5", "missing-port:n1", "missing-port", "31 of its 32"),
        ("aws-p5", "slow-nic:n1,nic=5", "slow-port", "rdmap96s0:1 or rdmap97s0:1 or rdmap98s0:1 or rdmap99s0:1"),
        ("aws-p5", "security-group:n1", "libfabric-error", "security group"),
        ("aws-p5", "tcp-fallback:n1", "tcp-fallback", "fi_info -p efa"),
        ("mi300x", "ecc-errors:n1,gpu=0", "ecc-errors", "GPU 3 has 2 uncorrected"),
        ("mi300x", "bad-nvlink:n1,gpu=0", "nvlink-inactive", "GPU 3 has 4 of its 7 XGMI links"),
        ("mi300x", "nvlink-errors:n1,gpu=0", "nvlink-errors", "XGMI correctable"),
        ("mi300x", "narrow-pcie:n1,gpu=0", "narrow-pcie", "GPU 3 has 8 of 16"),
        ("mi300x", "missing-gpu:n1", "missing-gpu", "7 of its 8"),
        ("mi300x", "xid:n1", "xid", "a fatal error"),
        ("mi300x", "hung-driver:n1", "driver-hung", "never answered"),
        ("mi300x", "slow-gpu:n1,gpu=0", "gpu-slow", "GPU 3 "),
    ],
)
def test_the_bad_node_is_named_in_its_platforms_words(profile, fault, code, words):
    validation = on(profile, fault, level="standard")
    text = " ".join(f"{it.message} {it.remedy}" for it in validation.findings)
    assert (validation.bad_nodes, (code, "n1") in found(validation), words in text) == (("n1",), True, True), text
    assert not re.search(
        {"mi300x": "(?i)nvidia|NVLink|CUDA", "aws-p5": "ibstat|InfiniBand"}.get(profile, "InfiniBand"), text
    )


@pytest.mark.parametrize(("fault", "code"), [("security-group", "libfabric-error"), ("tcp-fallback", "tcp-fallback")])
def test_a_nodes_cause_comes_before_its_symptoms(fault, code):
    findings = on("aws-p5", f"{fault}:n1", level="standard").findings
    assert [it.code for it in findings if it.severity == "fail"] == [code, "node-failed"]


@pytest.mark.parametrize(("fault", "code"), [("security-group", "libfabric-error"), ("tcp-fallback", "tcp-fallback")])
def test_what_all_of_efa_shares_blames_no_node(fault, code):
    validation = on("aws-p5", fault)
    assert (validation.verdict, validation.bad_nodes, (code, None) in found(validation)) == ("fail", (), True)


def test_efas_dropped_packets_only_warn():
    validation = on("aws-p5", "link-errors:n1")
    assert (validation.verdict, found(validation)) == ("pass", {("port-errors-few", "n1")})


def test_a_gid_index_that_is_wrong_everywhere_is_no_nodes_fault():
    validation = on("oci-h100", *(f"wrong-gid,nic={nic}" for nic in range(16)))
    assert (validation.verdict, validation.bad_nodes) == ("fail", ())
    assert {("roce-settings", None), ("ib-connect-failed", None)} <= found(validation)


def test_a_job_on_amd_is_left_alone():
    assert ("gpus-busy", "n1") in found(on("mi300x", "busy-gpus:n1"))


@pytest.mark.parametrize("toolset", ["nccl-tests", "both"])
@pytest.mark.parametrize(("faults", "bad"), [((), ()), (("slow-nic:n1",), ("n1",)), (("wrong-partition:n2",), ("n2",))])
def test_on_rails_that_are_apart_only_a_faulty_amd_node_is_blamed(toolset, faults, bad):
    validation = prove(cluster(*faults, board=TYPES["mi355x-288gb-roce.8x"], toolset=toolset), None)
    assert (validation.verdict, validation.bad_nodes) == ("fail" if bad else "pass", bad)
