"""Judges a training job's log. It measures nothing, so at most it shows which error came first, and where."""

import shlex
from collections.abc import Sequence

from gpufleet.findings.model import Finding
from gpufleet.nccl.parse.log import JobLog, Trace

# When one rank stops or hangs, for whatever reason, every other rank prints one of these.
_OF_BYSTANDERS = ("test-timeout", "peer-lost", "test-failed", "launch-failed")
_MOST_LISTED = 32


def judge_job(job: JobLog, trace: Trace, findings: Sequence[Finding]) -> list[Finding]:
    """Takes the findings of the log's messages, earliest first."""
    kept = [found for found in findings if found.code not in _OF_BYSTANDERS]
    lines = {group.code: group for group in reversed(trace.line_groups.values())}
    command = validate_command(job.hosts)
    if first := next((found for found in kept if found.severity != "warning" and found.code in lines), None):
        origin = _origin(next(iter(lines[first.code].hosts), ""), job.first_ranks.get(first.code))
        named = {"message": f"The first error came from {origin}. {first.message}"}
        named["remedy"] = f"{first.remedy} To test the job's nodes, run {command}."
        return [first.model_copy(update=named), *(found for found in kept if found is not first)]
    if timeout := lines.get("test-timeout"):
        remedy = f"Run {command}. If that passes, look for a rank that the job itself held up."
        return [Finding.of("only-a-timeout", evidence=timeout.lines, remedy=remedy), *kept]
    evidence = [line for found in findings if found.code in _OF_BYSTANDERS for line in found.evidence[:1]]
    remedy = f"Give the output of every rank, best with NCCL_DEBUG=INFO. To test the job's nodes, run {command}."
    return [Finding.of("no-gpu-error", evidence=evidence, remedy=remedy), *kept]


def _origin(host: str, rank: int | None) -> str:
    if rank is None:
        return host or "a rank that the log does not name"
    return f"rank {rank} on {host}" if host else f"rank {rank}, whose host the log does not show"


def validate_command(hosts: Sequence[str]) -> str:
    if 0 < len(hosts) <= _MOST_LISTED and all(host[0].isalnum() for host in hosts):
        return f"`gpufleet validate {shlex.quote(','.join(hosts))}`"
    return "`gpufleet validate --hostfile FILE`, with the job's hosts in FILE"
