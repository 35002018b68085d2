import hashlib
import io
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.isolation.launcher import ModelLauncher
from gpufleet.errors import GpufleetError
from gpufleet.findings.model import Finding
from gpufleet.findings.terms import command_line_terms
from gpufleet.health import runner
from gpufleet.health.recording.reader import MAX_BYTES
from gpufleet.health.recording.recorder import Recorder
from gpufleet.health.recording.replay import replay
from gpufleet.health.report.page import NodeResult, render_page
from gpufleet.targets.untested import with_untested
from gpufleet_sandbox.nodes.machine import Board
from tests.health.model import cluster, found, outcome_of

DRAINED = Finding(code="node-unavailable", severity="inconclusive", node="n9", message="drained", remedy="")


def record(path, launcher, amend=lambda outcome: outcome, **options):
    with Recorder() as recorder:
        outcome = amend(outcome_of(launcher, recorder=recorder, **options) if launcher else None)
        recorder.save(path, outcome)
    return outcome


def replayed(data):
    return replay(io.BytesIO(data))


def resealed(data):
    lines = data.splitlines()[:-1]
    return b"\n".join([*lines, json.dumps({"sha256": hashlib.sha256(b"".join(lines)).hexdigest()}).encode()])


def assert_replays(path, outcome):
    again = replayed(path.read_bytes())
    assert again.validation == outcome.validation
    assert render_page(again.report) == render_page(outcome.report)


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    path = tmp_path_factory.mktemp("recording") / "healthy"
    record(path, cluster(size=2))
    return path.read_bytes()


@pytest.mark.parametrize(
    ("faults", "options"),
    [
        ([], {"board": None}),
        (["slow-nic:n1", "unreachable:n2"], {}),
        (["hung-node:n1", "hung-driver:n3"], {"floor": 100}),
        (["link-errors:n1"], {"passive": True, "watch_seconds": 0, "only": ["n0", "n1"]}),
    ],
)
def test_a_replay_gives_the_same_verdict_and_page(tmp_path, faults, options):
    assert_replays(tmp_path / "kept", record(tmp_path / "kept", cluster(*faults), **options))


@pytest.mark.parametrize(
    ("name", "busbw", "warnings"),
    [
        ("h100-after-a-jobs-xid", None, {"bandwidth-not-judged"}),
        ("h100-two-hosts-over-tcp", 1.85, {"bandwidth-not-judged", "kernel-log-unread"}),
    ],
)
def test_recordings_of_a_real_gpu_replay_from_their_answers(name, busbw, warnings):
    """One H100 with driver 580. The two hosts are UTS namespaces that share it. Never record these again."""
    outcome = replayed((Path(__file__).parent / "released/1" / f"{name}.recording").read_bytes())
    validation = outcome.validation
    assert (validation.verdict, validation.simulated, validation.busbw_gbps) == ("pass", False, busbw)
    assert ({finding.code for finding in validation.findings}, len(outcome.report.runs)) == (warnings, 1)


@pytest.mark.parametrize(
    ("name", "verdict", "own_checks"),
    [
        ("h100-worker", "pass", {"gpu-results", "gpu-matrix-speed"}),
        ("h100-level-full", "inconclusive", {"burn", "training"}),
    ],
)
def test_the_workers_results_on_a_real_gpu_pass(name, verdict, own_checks):
    """One H100 with PyTorch 2.11, on a VM that has no fio and whose host copies are a little slow."""
    validation = replayed((Path(__file__).parent / "released/1" / f"{name}.recording").read_bytes()).validation
    assert (validation.verdict, validation.simulated, validation.bad_nodes) == (verdict, False, ())
    assert own_checks <= {check.name for check in validation.checks if check.status == "passed"}
    assert {it.code: it.severity for it in validation.findings}["host-link-slow"] == "warning"


def test_a_search_is_replayed_by_another_process(tmp_path):
    outcome = record(tmp_path / "kept", cluster("flaky-node:n1", "slow-nic:n5", "bad-link:n2,n7", size=12))
    command = [Path(sys.executable).with_name("gpufleet"), "report", "-", "--json"]
    data, env = (tmp_path / "kept").read_bytes(), os.environ | {"PYTHONHASHSEED": "7"}
    result = subprocess.run(command, input=data, env=env, capture_output=True)
    assert (result.returncode, json.loads(result.stdout)) == (1, outcome.validation.model_dump(mode="json"))


def test_a_step_that_depends_on_the_clock_is_replayed(tmp_path, monkeypatch):
    times = iter(range(0, 10_000, 2 * runner.STALE_SECONDS))
    monkeypatch.setattr("gpufleet.health.clock.Clock.now", lambda _: next(times))
    launcher = cluster()
    assert_replays(tmp_path / "kept", record(tmp_path / "kept", launcher))
    assert len(launcher.after_host_checks) == 3


@pytest.mark.parametrize("size", [0, 2])
def test_what_a_scheduler_added_is_replayed(tmp_path, size):
    def amend(outcome):
        return with_untested(outcome, [DRAINED], [NodeResult("n9", "untested")], title="Slurm", to_reach="")

    assert_replays(tmp_path / "kept", record(tmp_path / "kept", cluster(size=size) if size else None, amend))


def test_another_versions_recording_is_judged_anew_or_shown_as_it_was(healthy):
    validation = replayed(resealed(healthy.replace(b"section memlock ", b"section limits "))).validation
    assert (validation.verdict, found(validation)) == ("pass", {("not-replayed", None)})
    before, _, after = healthy.rpartition(b"Completed, Success")
    validation = replayed(resealed(before + b"In Progress, N/A" + after)).validation
    assert (validation.verdict, found(validation)) == ("fail", {("fabric-not-ready", "n1"), ("judged-anew", None)})


def test_a_deploys_recording_is_replayed_in_the_terms_of_the_command_line(tmp_path):
    cards = Board("L40S", 4)
    (deployed,) = record(tmp_path / "kept", cluster(size=2, board=cards), board=cards).validation.findings
    with command_line_terms():
        (shown,) = replayed((tmp_path / "kept").read_bytes()).validation.findings
    assert ("`min_busbw_gbps`" in deployed.remedy, "--min-busbw" in shown.remedy) == (True, True)


def test_no_key_or_secret_is_kept(tmp_path):
    secrets = ["hunter2", "s3cr3t-of-no-name", "in-a-url", "b3BlbnNzaC1rZXk"]
    said = (
        f"A_TOKEN={secrets[0]} NCCL_X={secrets[1]} https://me:{secrets[2]}@proxy.example\n"
        f"-----BEGIN OPENSSH PRIVATE KEY-----\n{secrets[3]}\n-----END OPENSSH PRIVATE KEY-----\n"
    )

    class Careless(ModelLauncher):
        nccl_env = {"A_TOKEN": secrets[0], "NCCL_X": secrets[1], "UCX_NET_DEVICES": "mlx5_1:1"}

        async def launch(self, jobs, timeout):
            return [replace(output, text=said + output.text) for output in await super().launch(jobs, timeout)]

    outcome = record(tmp_path / "kept", cluster("slow-nic:n1,nic=0", kind=Careless))
    assert [secret for secret in secrets if secret in (tmp_path / "kept").read_text()] == []
    assert_replays(tmp_path / "kept", outcome)


def test_a_recording_that_was_saved_on_windows_replays(healthy):
    saved = b"\xef\xbb\xbf" + healthy.replace(b"\n", b"\r\n") + b"\r\n"
    assert replayed(saved).validation == replayed(healthy).validation


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "is cut off"),
        (lambda data: data[: data.rindex(b'{"sha256"')], "is cut off"),
        (lambda data: data + b"Thanks!", "something after its end"),
        (lambda data: data.replace(b"Success", b"Failure", 1), "has changed"),
        (lambda data: b"".join(line for line in data.splitlines(True) if b'"test"' not in line), "has changed"),
        (lambda data: data[:40], "no header"),
        (lambda data: data.replace(b'"version": 1', b'"version": 2'), "format version 2.*Upgrade"),
        (lambda data: data.partition(b"\n")[0] + b"\n" + b"x" * (2**26 + 1), "longer than 64 MiB"),
        (lambda data: resealed(data.replace(b'"status": 0', b'"status": ' + b"[" * 9999, 1)), "line 5 is no entry"),
        (lambda data: resealed(data.replace(b'{"kind": "end"', b'{"kind": "judged", "findings": []')), "no verdict"),
    ],
)
def test_a_damaged_recording_is_refused(healthy, damage, message):
    with pytest.raises(GpufleetError, match=message):
        replayed(damage(healthy))


def test_a_huge_recording_is_refused_unread(healthy, tmp_path):
    with (tmp_path / "huge").open("w+b") as file:
        file.write(healthy)
        file.truncate(MAX_BYTES + 1)
        with pytest.raises(GpufleetError, match="limit of 1 GiB"):
            replay(file)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.data())
def test_no_edit_of_a_recording_gives_a_traceback(healthy, data):
    entries = [json.loads(line) for line in healthy.splitlines()]
    entry = data.draw(st.sampled_from(entries[:-1]))
    entry[data.draw(st.sampled_from(sorted(entry)))] = data.draw(
        st.sampled_from([None, "", -1, 1e300, [], {}, {"x": "y"}, ["x"]])
    )
    try:
        verdict = replayed(resealed("\n".join(map(json.dumps, entries)).encode())).validation.verdict
    except GpufleetError:
        return
    assert verdict in ("pass", "fail", "inconclusive")
