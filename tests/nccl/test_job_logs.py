"""Logs of training jobs, in the words of PyTorch, torchrun and Slurm."""

import pytest

from tests.nccl.logs import info, judge, outcome, warn

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
STEPS = "step 10 | loss 2.31 | 4096 tokens/s\n" * 3


def timeout(rank):
    return (
        f"[rank{rank}]:[E1119 10:00:00.1 ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught collective operation "
        "timeout: WorkNCCL(SeqNum=216, OpType=ALLREDUCE, Timeout(ms)=600000) ran for 600011 milliseconds.\n"
    )


def joined(host, rank, size=16):
    return info(host, f"ncclCommInitRank comm 0x55d2 rank {rank} nranks {size} cudaDev 0 nvmlDev 0 - Init COMPLETE")


WORLD = "".join(joined(f"gpu-{rank // 8}", rank) for rank in range(16))


@pytest.mark.parametrize(
    "text",
    [
        f"{WORLD}{joined('gpu-0', 12, 14)}{STEPS}[rank12]: {ECC}\n",
        f"{STEPS}gpu-1: [rank12]: {ECC}\n",
        f"[pod/gpu-1/trainer] [rank12]: {ECC}\n",
        f"[rank12]: {ECC}\nRoot Cause:\n  host      : gpu-1\n  rank      : 12 (local_rank: 4)\n",
    ],
)
def test_the_first_error_is_named_with_its_host_though_time_outs_surround_it(text):
    judgement = judge(timeout(0) + text + timeout(3))
    (found,) = judgement.findings
    assert (judgement.verdict, found.code, found.node) == ("fail", "gpu-hardware-error", "gpu-1")
    assert found.message.startswith("The first error came from rank 12 on gpu-1. ")
    assert "gpu-1`" in found.remedy


@pytest.mark.parametrize("listed", ["localhost", "gpu-1.cluster.internal"])
def test_torchruns_name_for_a_host_does_not_make_it_two(listed):
    summary = f"Root Cause:\n  host      : {listed}\n  rank      : 12 (local_rank: 4)\n"
    (found,) = judge(f"{WORLD}[rank12]: {ECC}\n{summary}").findings
    assert (found.node, "`gpufleet validate gpu-0,gpu-1`" in found.remedy) == ("gpu-1", True)


def test_a_rank_without_a_host_blames_no_host():
    (found,) = judge(f"[rank12]: {ECC}\n").findings
    assert (found.node, "rank 12, whose host the log does not show" in found.message) == (None, True)
    assert "--hostfile FILE" in found.remedy


def test_a_time_out_alone_blames_nobody():
    lost = warn("gpu-0", "socketProgress: Connection closed by remote peer gpu-1<4711>")
    judgement = judge(WORLD + timeout(9) + timeout(0) + lost + "srun: error: gpu-1: task 1: Exited with exit code 1\n")
    assert [(found.code, found.node) for found in judgement.findings] == [("only-a-timeout", None)]
    assert judgement.verdict == "inconclusive"
    assert "`gpufleet validate gpu-0,gpu-1`" in judgement.findings[0].remedy


def test_an_excerpt_with_no_sign_of_a_job_still_gives_the_command():
    findings = judge(warn("gpu-1", "NET/IB : Got completion with error 12, opcode 0")).findings
    assert "`gpufleet validate gpu-1`" in findings[-1].remedy


def test_the_earlier_of_two_errors_is_first():
    late = warn("gpu-0", "NET/IB: Got completion from peer 192.0.2.2<4> with status=12 opcode=0", second=9)
    early = warn("gpu-1", "NET/IB : mlx5_3:1 Got async event : port error", second=1)
    first = judge(WORLD + timeout(1) + late + early).findings[0]
    assert (first.code, first.node) == ("ib-port-error", "gpu-1")


@pytest.mark.parametrize("error", ["CUDA error: an illegal memory access was encountered", "CUDA out of memory."])
def test_what_a_job_does_to_itself_blames_no_node(error):
    (found,) = judge(f"{WORLD}[rank3]: RuntimeError: {error}\n").findings
    assert (found.node, "rank 3 on gpu-0" in found.message, "job" in found.remedy.partition(".")[0]) == (
        None,
        True,
        True,
    )


def test_a_job_with_no_gpu_error_proves_nothing():
    assert outcome(f"{WORLD}[rank0]: KeyError: 'labels'\n") == ("inconclusive", "no-gpu-error")


def test_the_ranks_of_one_node_are_not_taken_for_several_nodes():
    sockets = info("gpu-0", "NET/Socket : Using [0]eth0:192.0.2.1<0>") + info("gpu-0", "Using network Socket")
    assert outcome(sockets + timeout(0) + timeout(1)) == ("inconclusive", "only-a-timeout")
