"""Cluster time, kept for each cost of a launch at once."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from benchmarks.isolation.cases import Answer

LAUNCH_SECONDS = (2, 10, 30)
"""Of an MPI job, with its CUDA contexts and its communicator. The worker's start costs the same, without either."""

# The worker's other costs are assumed too. NVIDIA/nccl issue 534 reports communicators of 2.0 s for 8 ranks and 4.1 s
# for 32, and 9 s to a first barrier on 8 H100s, where this charges 4. Issue 415 has 10 to 100 ms for a first transfer.
CONTEXT_SECONDS = 2.0
"""For new processes to open their GPUs."""
COMMUNICATOR_SECONDS = 2.0
COMMUNICATOR_SECONDS_A_RANK = 0.0027
"""NCCL's bootstrap is a ring, so it grows with the ranks: by 22 s for 1,024 nodes of eight."""
CONNECTION_SECONDS = 0.05
"""For each new peer."""


class Clock:
    def __init__(self) -> None:
        self.seconds = tuple(0.0 for _ in LAUNCH_SECONDS)
        self.rounds = 0

    def wait(self, seconds: float) -> None:
        self.seconds = tuple(so_far + seconds for so_far in self.seconds)

    def round(self, data_seconds: Iterable[float], limit: float, launches: int = 1) -> None:
        """Tests that run at once, each launched `launches` times in a row, and all stopped at `limit`."""
        if costs := [(launches, seconds) for seconds in data_seconds]:
            self.jobs(costs, limit)

    def jobs(self, costs: Collection[tuple[int, float]], limit: float) -> None:
        """A round of jobs that run at once, each with its number of launches and its other seconds."""
        self.rounds += 1
        self.seconds = tuple(
            so_far + min(max((launches * launch + rest for launches, rest in costs), default=0), limit)
            for so_far, launch in zip(self.seconds, LAUNCH_SECONDS, strict=True)
        )

    def launch(self) -> None:
        self.seconds = tuple(so_far + launch for so_far, launch in zip(self.seconds, LAUNCH_SECONDS, strict=True))


@dataclass(frozen=True)
class Result:
    answer: Answer
    seconds: tuple[float, ...]
    """Until the last culprit was named, or else until the end."""
    rounds: int
