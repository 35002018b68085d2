"""Judges a log against what was asked for."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from gpufleet.findings.model import Finding, Verdict, verdict_of, worst_first
from gpufleet.findings.platforms import Platform, for_platforms
from gpufleet.nccl.judge.diagnosis import diagnose
from gpufleet.nccl.judge.job import judge_job, validate_command
from gpufleet.nccl.judge.layout import check_layout, check_one_job
from gpufleet.nccl.judge.racks import check_domains
from gpufleet.nccl.judge.results import check_curve, check_ending, check_values, compare_runs
from gpufleet.nccl.judge.setup import Request, infer_setup
from gpufleet.nccl.judge.speed import JudgedRun, check_speed
from gpufleet.nccl.parse.log import Log, Run
from gpufleet.wording import counted, grouped, some_of


@dataclass(frozen=True)
class Judgement:
    findings: tuple[Finding, ...]
    runs: tuple[JudgedRun, ...]
    simulated: bool

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings)

    @property
    def complete(self) -> bool:
        return bool(self.runs) and all(judged.run.complete for judged in self.runs)

    @property
    def busbw(self) -> float | None:
        return self._main_run.run.busbw

    @property
    def expected(self) -> float | None:
        return self._main_run.expected

    @property
    def _main_run(self) -> JudgedRun:
        return max(
            reversed(self.runs),
            key=lambda judged: (bool(judged.run.rows), judged.run.collective == "all_reduce"),
            default=JudgedRun(Run()),
        )


def judge_log(log: Log, request: Request) -> Judgement:
    if not log.runs:
        return Judgement(worst_first(_without_runs(log, request)), (), log.simulated)
    runs = [_named(run, request.collective) for run in log.runs]
    judged = _excuse_side_runs([_judge_run(run, request) for run in runs])
    findings = [
        *check_one_job(runs, request),
        *_check_collective(runs, request.collective),
        *compare_runs(runs),
        *(_merged(judged) if len(judged) > 1 else judged[0].findings),
    ]
    return Judgement(worst_first(findings), tuple(judged), log.simulated)


def _without_runs(log: Log, request: Request) -> list[Finding]:
    stray = Run(trace=log.outside_runs)
    setup = infer_setup(stray, request)
    platforms: list[Platform] = [*setup.platforms, "job"] if log.job else [*setup.platforms]
    findings = [for_platforms(found, platforms) for found in diagnose(stray, setup, request)]
    if log.job:
        return judge_job(log.job, stray.trace, findings)
    hosts = sorted({host for group in stray.trace.line_groups.values() for host in group.hosts if host})
    remedy = f"If it is part of a job's log, test the job's nodes, as with {validate_command(hosts)}."
    return [*findings, Finding.of("no-results", remedy=remedy) if findings else Finding.of("no-results")]


def _named(run: Run, collective: str | None) -> Run:
    fits = collective in run.collectives or not run.collectives
    return replace(run, collectives=(collective,)) if collective and fits else run


def _judge_run(run: Run, request: Request) -> JudgedRun:
    setup = infer_setup(run, request)
    speed = check_speed(run, setup, request)
    errors = diagnose(run, setup, request, slow=any(found.code == "low-bandwidth" for found in speed.findings))
    findings = [*check_layout(run, request), *errors, *check_values(run, speed.floor is not None), *check_curve(run)]
    findings += check_domains(run, request.racks) if setup.racks != "nics" else ()
    # A run that stopped early is reported as that, and not for its small sizes.
    findings += [found for found in speed.findings if run.complete or found.code != "sizes-too-small"]
    if run.complete or verdict_of(errors) != "fail":
        findings += check_ending(run)
    fitted = tuple(for_platforms(found, setup.platforms) for found in findings)
    return replace(speed, expected=_rounded(speed.expected), floor=_rounded(speed.floor), findings=fitted)


def _excuse_side_runs(runs: Sequence[JudgedRun]) -> list[JudgedRun]:
    """Only warns of a latency sweep, or a collective with no figure, if another run of its ranks met a floor."""
    passed = {tuple(judged.run.listed.items()) for judged in runs if judged.met_floor and judged.run.nodes}

    def excused(finding: Finding, judged: JudgedRun) -> Finding:
        unjudged = finding.code == "sizes-too-small" or (finding.code == "unknown-hardware" and judged.floor is None)
        excuse = unjudged and tuple(judged.run.listed.items()) in passed
        return finding.model_copy(update={"severity": "warning"}) if excuse else finding

    return [replace(judged, findings=tuple(excused(f, judged) for f in judged.findings)) for judged in runs]


def _check_collective(runs: Sequence[Run], asked: str | None) -> Iterator[Finding]:
    if asked and not any(run.collective == asked for run in runs):
        held = some_of(dict.fromkeys(name for run in runs for name in run.collectives))
        yield Finding.of("collective-mismatch", f"The log holds no run of {asked}, only of {held}.")


def _merged(runs: Iterable[JudgedRun]) -> Iterator[Finding]:
    """Yields one finding for each kind of fault and node, however many runs show it."""
    labelled = [(f"Run {n} ({judged.title})", found) for n, judged in enumerate(runs, 1) for found in judged.findings]
    for (label, first), *others in grouped(labelled, lambda x: (x[1].code, x[1].severity, x[1].node)).values():
        also = f" Likewise in {counted(len(others), 'more run')}." if others else ""
        evidence = (*first.evidence, *(f"{name}: {_difference(other, first)}" for name, other in others[:2]))
        yield first.model_copy(update={"message": f"{label}: {first.message}{also}", "evidence": evidence})


def _difference(finding: Finding, first: Finding) -> str:
    return finding.evidence[0] if finding.evidence and finding.message == first.message else finding.message


def _rounded(busbw: float | None) -> float | None:
    return None if busbw is None else round(busbw, 2)
