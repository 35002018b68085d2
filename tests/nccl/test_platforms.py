"""Logs from racks, AWS, Google, RoCE and AMD. The figures are those of the runs that bandwidth.toml cites."""

import pytest

from gpufleet.findings.terms import command_line_terms
from tests.nccl.logs import channel, crashed, info, judge, log, outcome, warn

GB200, MI300X = "NVIDIA GB200", "AMD Instinct MI300X"
RACK = [f"t{number}" for number in range(18)]
TRAY_NICS = {"nics_per_node": 4, "nic_gbps": 400}


def trays(busbw, hosts=RACK, gpu=GB200, **options):
    return log(busbw, hosts, 4, gpu, **options)


def in_domain(host, uuid="a1b2.c3d4", clique="0x7ffe"):
    return info(host, f"MNNVL busId 0x801000 fabric UUID {uuid} cliqueId {clique} state 3 healthMask 0xaa")


def efa(host, devices=32, machine="p5.48xlarge"):
    return (
        info(host, f"NET/OFI Running on {machine} platform, topology file not needed")
        + info(host, f"NET/OFI Selected provider is efa, fabric is efa-direct (found {devices} nics)")
        + info(host, "Using network Libfabric")
    )


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (trays(840), {}, ("pass",)),
        (trays(834, RACK[:2]), {}, ("pass",)),
        (trays(681, RACK[:1]), {}, ("pass",)),
        (trays(937, gpu="NVIDIA GB300"), {}, ("pass",)),
        (trays(675, collective="all_gather"), {"racks": 1}, ("pass",)),
        (trays(190), {}, ("inconclusive", "unknown-racks")),
        (trays(190), TRAY_NICS, ("inconclusive", "unknown-racks")),
        (trays(190), {"racks": 1}, ("fail", "low-bandwidth")),
        (trays(190), {"racks": 18}, ("pass",)),
        (trays(190), {"racks": 2}, ("inconclusive", "unknown-racks")),
        (trays(60), TRAY_NICS, ("fail", "low-bandwidth")),
        (trays(190, said=info("t0", "NCCL_MNNVL_ENABLE set by environment to 0.")), {}, ("pass",)),
        (trays(190, said="".join(map(in_domain, RACK))), {}, ("fail", "low-bandwidth")),
        (trays(197, RACK[:2], said=in_domain("t0") + in_domain("t1", uuid="e5.f6")), {}, ("pass",)),
        (trays(400, [*RACK, "u0"]), {}, ("inconclusive", "unknown-racks")),
        (trays(100, collective="alltoall"), {"racks": 1}, ("inconclusive", "unknown-hardware")),
    ],
)
def test_a_rack_is_held_to_nvlinks_figure_once_it_is_known_to_be_one(text, options, expected):
    assert outcome(text, **options) == expected


@pytest.mark.parametrize(
    ("apart", "options"), [({"uuid": "0.0", "clique": "0x0"}, {}), ({"clique": "0x1"}, {"racks": 1})]
)
def test_the_node_that_left_its_domain_is_named(apart, options):
    said = "".join(in_domain(host, **(apart if host == "t5" else {})) for host in RACK)
    found = judge(trays(190, said=said), **options).findings
    assert [(it.code, it.node) for it in found if it.node] == [("out-of-nvlink-domain", "t5")]


def test_an_h100_is_in_no_rack_and_that_is_no_fault():
    assert outcome(log(said=in_domain("a", "0.0", "0x0") + in_domain("b", "0.0", "0x0"))) == ("pass",)


def test_the_user_is_told_how_to_settle_it():
    with command_line_terms():
        assert "--racks" in judge(trays(190)).findings[0].remedy


@pytest.mark.parametrize(
    ("text", "expected", "figure"),
    [
        (log(487, said=efa("a") + efa("b")), ("pass",), 487),
        (log(250, said=efa("a") + efa("b")), ("fail", "low-bandwidth"), 487),
        (log(60, said=efa("a") + efa("b"), collective="alltoall"), ("inconclusive", "unknown-hardware"), 91),
        (log(60, gpu="NVIDIA A100-SXM4-40GB", said=efa("a", 4, "p4d.24xlarge")), ("pass",), 48),
        (log(339, said=info("a", "Using network FasTrak")), ("pass",), 339),
        (log(150, said=info("a", "Using network FasTrak")), ("fail", "low-bandwidth"), 339),
        (log(357, gpu=MI300X), ("pass",), 357),
        (log(317, ["a"], gpu=f"{MI300X} VF"), ("pass",), 314),
        (log(120, ["a"], gpu=MI300X), ("fail", "low-bandwidth"), 314),
        (log(120, "abcd", gpu=MI300X), ("inconclusive", "unknown-hardware"), 314),
        (log(382, gpu="AMD Instinct MI355X"), ("pass",), 382),
        (log(120, ["a"], gpu="AMD Instinct MI355X"), ("fail", "low-bandwidth"), 368),
        (log(400, gpu="AMD Instinct MI325X"), ("inconclusive", "unknown-hardware"), None),
    ],
)
def test_only_a_published_figure_is_a_floor(text, expected, figure):
    assert outcome(text) == expected
    assert judge(text).expected == (figure and pytest.approx(figure, abs=1))


def test_missing_efa_devices_name_the_node_only_if_others_have_them():
    one, both = (judge(log(487, said=efa("a", count) + efa("b", 16))).findings[0] for count in (32, 16))
    assert (one.code, one.node, both.code, both.node) == ("missing-nics", "b", "missing-nics", None)
    assert "16 EFA devices on b, not 32" in one.message


ROCE = info("a", "NET/IB : Using [0]mlx5_0:1/RoCE [1]mlx5_1:1/RoCE [RO]; OOB eth0:192.0.2.1<0>")
NO_ANSWER = warn("a", "NET/IB: Got completion from peer 192.0.2.2<4> with status=12 opcode=0 len=0 vendor err 129")
ON_AWS = info("a", "NET/OFI Configuring AWS-specific options")
OFI_TCP = info("a", "NET/OFI Selected provider is tcp, fabric is 10.0.0.0/16 (found 1 nics)")
BLOCKED = warn("a", "NET/OFI Request 0x7f completed with error. RC: 113. Error: 15 (Unreachable remote).")


@pytest.mark.parametrize(
    ("text", "code", "has", "lacks"),
    [
        (crashed(ROCE + NO_ANSWER), "ib-retry-exceeded", "NCCL_IB_GID_INDEX", "InfiniBand"),
        (log(9, said=ON_AWS + OFI_TCP), "tcp-fallback", "fi_info -p efa", "ibstat"),
        (crashed(efa("a") + BLOCKED), "libfabric-error", "security group", "Elsewhere"),
        (
            log(9, said=info("a", "Initializing network FasTrak, version: 1.0.17") + channel("a", "Socket/0")),
            "tcp-fallback",
            "nccl-env-profile.sh",
            "ibstat",
        ),
        (
            crashed("rccl-tests: Version develop:e1b8a3a\na: Test HIP failure common.cu:9 'x'\n"),
            "cuda-error",
            "amd-smi",
            "CUDA",
        ),
    ],
)
def test_remedies_fit_the_platform(text, code, has, lacks):
    (found,) = [it for it in judge(text).findings if it.code == code]
    assert has in found.remedy
    assert lacks not in found.message + found.remedy
