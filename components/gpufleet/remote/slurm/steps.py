"""Runs each script as a job step, so that Slurm confines it, accounts for it and ends it with the job."""

import re
import shlex
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpufleet.errors import Unreachable
from gpufleet.remote.bash import forward_script
from gpufleet.remote.slurm.login import LEAVE_JOB, Login
from gpufleet.remote.transport import Lines, Node, OnLine

_FROM_SLURM = re.compile(r"(srun|slurmstepd[^:]*|pyxis): ")


@dataclass(frozen=True)
class Steps:
    login: Login
    job: str | None
    """Without one, each script is a small job of its own."""
    nodes: Mapping[str, Node]
    options: Sequence[str] = ()
    env: Sequence[str] = ()
    """NAME=VALUE, for srun's plugins."""

    async def stream(self, node: str, script: str, on_line: OnLine, lines: Lines | None = None) -> int:
        """`node` may also be several, with commas between."""
        # srun's own status does not tell a script that failed from a step that never ran, or that Slurm ended.
        mark = f"gpufleet-{uuid.uuid4().hex} "
        # A step inherits the login node's SSH_CONNECTION, which the checks would take for its own node's.
        step = f"trap 'cancelled=yes' TERM\nunset SSH_CONNECTION\n{LEAVE_JOB}(\n{script}\n)\nstatus=$?\n"
        step += f'[ -n "${{cancelled-}}" ] || echo "{mark}$status"'
        statuses: list[int] = []
        errors: list[str] = []

        def route(line: str) -> None:
            text, found, status = line.partition(mark)
            if found:
                statuses.append(int(status))
            if _FROM_SLURM.match(text):
                errors.append(text.strip())
            elif text:
                on_line(text)

        await self.login.stream(forward_script(shlex.join(self._srun(node, "bash", "-s")), step), route, lines)
        if not statuses:
            causes = [line for line in errors if "ERROR]" in line] or [line for line in errors if "error" in line]
            raise Unreachable(f"Slurm ended or refused the step on {node}. {' '.join(causes[:3])}".strip())
        return max(statuses)

    async def attach(self, node: str, command: Sequence[str]) -> int:
        return await self.login.attach(self._srun(node, "--pty", *command))

    def _srun(self, node: str, *command: str) -> list[str]:
        count = node.count(",") + 1
        words = ["env", *self.env] if self.env else []
        words += ["srun", *([f"--jobid={self.job}", "--overlap"] if self.job else [])]
        words += [f"--nodes={count}", f"--ntasks={count}", f"--nodelist={node}", "--mpi=none", "--cpu-bind=none"]
        # By default a step inherits the login node's limits, whose memlock is too low for RDMA.
        return [*words, "--propagate=NONE", "--quiet", *self.options, *command]
