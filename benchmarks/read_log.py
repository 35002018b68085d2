"""Times `gpufleet report` on large logs, from start to exit, and takes its peak memory.

Run as `python benchmarks/read_log.py`. It exits 1 if the 100 MB debug log misses its target or is misread.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path

MEGABYTES = (10, 100)
MAX_SECONDS, MAX_MEMORY_MB = 5, 150
HOSTS = [f"{number}f3a9c07d2e" for number in range(10, 74)]
SIZES = [2**power for power in range(28, 34)]
RANKS = 8 * len(HOSTS)

# What NCCL_DEBUG=INFO prints most, with its connection lines, which cost the most to read, at a quarter.
DEBUG_LINES = (
    "Channel 07/0 : 15[7] -> 16[0] [send] via NET/IB/3/GDRDMA",
    "Channel 02/0 : 3[3] -> 4[4] via P2P/CUMEM",
    "AllReduce: opCount 1f sendbuff 0x7f3c40000000 recvbuff 0x7f3a20000000 count 67108864 datatype 7 op 0 root 0",
    "Connected all trees",
)


def opening() -> Iterator[str]:
    yield "# nThread 1 nGpus 1 minBytes 268435456 maxBytes 8589934592 step: 2(factor) validation: 1\n# Using devices\n"
    for rank in range(RANKS):
        yield f"#  Rank {rank:2} Group  0 Pid   4242 on {HOSTS[rank // 8]} device  {rank % 8} [0x8d] NVIDIA H100\n"


def row_pieces(size: int) -> list[str]:
    algbw = 350 * RANKS / (2 * (RANKS - 1))
    half = f"  {size / algbw / 1e3:7.0f}  {algbw:6.2f}  350.00       0"
    return [f"{size:12}  {size // 4:12}     float     sum      -1", half, f"{half}\n"]


def ending() -> str:
    return "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : 350\n"


def debug_log(size: int, prefix: str = "") -> Iterator[str]:
    """One run of 64 nodes. Debug lines land in the middle of every row."""
    lines = [f"{prefix}{host}:4242:4301 [3] NCCL INFO {line}\n" for host in HOSTS for line in DEBUG_LINES]
    noise = "".join(lines)
    yield from opening()
    pieces = [piece for row in SIZES for piece in row_pieces(row)]
    for piece in pieces:
        yield piece
        yield noise * round(size / len(pieces) / len(noise))
    yield ending()


def repeated(text: str) -> Callable[[int], Iterator[str]]:
    return lambda size: (text for _ in range(size // len(text)))


def junk(size: int) -> Iterator[str]:
    seeded = random.Random(0)
    return (seeded.randbytes(10**6).decode("latin-1") for _ in range(size // 10**6))


def training_log() -> str:
    losses = cycle((2.31, 2.29, 2.3))
    return "".join(
        f"2027-01-01 10:00:00 step {step} loss {next(losses)} lr 3e-04 tokens/s 41873\n" for step in range(999)
    )


PLAIN_RUN = "".join((*opening(), *(piece for size in SIZES for piece in row_pieces(size)), ending()))
INPUTS: dict[str, tuple[Callable[[int], Iterator[str]], str]] = {
    "debug log": (debug_log, "pass"),
    "debug log, launcher tags": (lambda size: debug_log(size, "[1,115]<stdout>:"), "pass"),
    "many runs, no debug lines": (repeated(PLAIN_RUN), "pass"),
    "unrelated text": (repeated(training_log()), "inconclusive"),
    "one line of digits": (repeated("1234567890" * 10**5), "inconclusive"),
    "random bytes": (junk, "inconclusive"),
}


def measure(log: Path) -> tuple[float, float, str]:
    """CPU seconds, so that other work on the machine does not count; peak megabytes; the verdict."""
    command = [str(Path(sys.executable).with_name("gpufleet")), "report", str(log), "--json"]
    with tempfile.TemporaryFile() as output:
        _, _, usage = os.wait4(subprocess.Popen(command, stdout=output).pid, 0)
        output.seek(0)
        return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, json.load(output)["verdict"]


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    missed = False
    print("| Input | 10 MB | 100 MB | Ratio | Peak memory |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "nccl.log")
        for name, (make, right_verdict) in INPUTS.items():
            times = []
            for megabytes in MEGABYTES:
                with log.open("w", encoding="latin-1") as file:
                    file.writelines(make(megabytes * 10**6))
                seconds, memory, verdict = measure(log)
                times.append(seconds)
                missed |= verdict != right_verdict
            print(f"| {name} | {times[0]:.1f} s | {times[1]:.1f} s | {times[1] / times[0]:.1f} | {memory:.0f} MB |")
            missed |= name.startswith("debug log") and (seconds >= MAX_SECONDS or memory >= MAX_MEMORY_MB)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
