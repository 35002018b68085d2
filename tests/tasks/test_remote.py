"""`gpufleet run --remote`, through the real engine and the sandbox's clouds."""

import re
import signal
import subprocess
import time
from contextlib import closing

import pytest

from gpufleet.cli.running import _DETACHED
from gpufleet_sandbox.store import Store
from tests.slurm.cluster import eventually
from tests.support.processes import has_ended

WORKFLOW = """\
workflows:
  - name: train
    provider: bash
    remote: true
    commands:
      - cat data.txt /run/systemd/shutdown/scheduled
      - mkdir model && nvidia-smi -L > model/weights
      - exit 9
    artifacts: [model]
    resources: {L40S/gpu: 1}
"""


@pytest.fixture
def rentals(gpufleet_sandbox):
    return lambda: list(gpufleet_sandbox.folder.glob("home/.local/state/gpufleet/rentals/*"))


def start(sandbox, folder, cloud, *arguments):
    command = ["gpufleet", "run", "--remote", "--cloud", cloud, "--gpu", "1", *arguments]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, env=sandbox.environment, text=True, **streams)


def test_a_failed_workflow_gives_its_artifacts_and_leaves_nothing(gpufleet_sandbox, rentals, tmp_path):
    project = tmp_path / "project"
    (project / ".dstack").mkdir(parents=True)
    (project / ".dstack/workflows.yaml").write_text(WORKFLOW)
    (project / "data.txt").write_text("sent along\n")

    done = gpufleet_sandbox.run("gpufleet", "run", "train", "--max-duration", "2h", "--cloud", "crusoe", cwd=project)

    assert done.returncode == 9, done.stderr
    assert re.match(r"1 node of crusoe l40s\S+ \(1 x L40S\): \$\d+\.\d\d an hour", done.stderr)
    assert done.stdout.startswith("sent along\n")
    assert int(re.search(r"USEC=(\d+)", done.stdout)[1]) / 1e6 - time.time() == pytest.approx(3 * 3600, abs=300)
    [weights] = project.glob("gpufleet-artifacts/train-*/model/weights")
    assert weights.read_text().count("L40S") == 1
    assert (gpufleet_sandbox.ls(), rentals()) == ([], [])


@pytest.mark.extended
def test_ctrl_c_while_nodes_boot_destroys_them(gpufleet_sandbox, rentals, tmp_path):
    gpufleet_sandbox.restart(boot=4)
    with start(gpufleet_sandbox, tmp_path, "crusoe", "-c", "echo ran") as caller:
        eventually(lambda: gpufleet_sandbox.ls("vm") or caller.poll() is not None, 120)
        for _ in range(3):
            caller.send_signal(signal.SIGINT)
            time.sleep(0.2)
        assert caller.stdout.read() == ""
    assert (caller.returncode, gpufleet_sandbox.ls(), rentals()) == (130, [], [])


@pytest.mark.extended
def test_after_a_kill_the_node_powers_off_soon_and_clean_destroys_it(gpufleet_sandbox, rentals, tmp_path):
    def powers_off_in():
        [file] = gpufleet_sandbox.folder.glob("machines/**/run/systemd/shutdown/scheduled")
        return int(re.search(r"USEC=(\d+)|$", file.read_text())[1] or 10**20) / 1e6 - time.time()

    with start(gpufleet_sandbox, tmp_path, "nebius", "-c", "echo up; sleep 600") as caller:
        try:
            assert caller.stdout.readline() == "up\n"
            assert "No ended run" in gpufleet_sandbox.run("gpufleet", "clean").stdout
        finally:
            caller.kill()
    eventually(lambda: powers_off_in() < 660, 20)
    with closing(Store(gpufleet_sandbox.folder)) as store:
        [vm] = store.table("nebius", "vm").values()
    assert vm.data["body"]["spec"]["recovery_policy"] == "FAIL", "Nebius would start it again"
    assert gpufleet_sandbox.run("gpufleet", "clean").stdout == "Destroyed 1.\n"
    assert (gpufleet_sandbox.ls(), rentals()) == ([], [])


@pytest.mark.extended
def test_a_detached_run_rents_the_type_whose_price_was_shown_and_gives_it_back(gpufleet_sandbox, rentals, tmp_path):
    def run(*arguments, **variables):
        command = ["gpufleet", "run", "--remote", "--cloud", "crusoe", "--gpu", "1", "-d", "--log", "log", *arguments]
        environment = gpufleet_sandbox.environment | variables
        return subprocess.run(command, cwd=tmp_path, env=environment, text=True, capture_output=True, check=True)

    shown = run("-c", "nvidia-smi -L")
    eventually(lambda: has_ended(re.search(r"`kill (\d+)`", shown.stdout)[1]), 120)
    quoted, gpu = re.match(r"1 node of crusoe (\S+) \(1 x (\w+)", shown.stderr).groups()
    log = (tmp_path / "log").read_text()
    assert re.search(rf"{re.escape(quoted)}.*GPU 0: NVIDIA {gpu}", log, re.DOTALL)

    # As the detached process starts when a cheaper type has come into stock since the price was shown.
    assert quoted != (dearer := "a100-80gb.1x")
    assert "GPU 0: NVIDIA A100" in run("-c", "nvidia-smi -L", **{_DETACHED: dearer}).stdout
    assert (gpufleet_sandbox.ls(), rentals()) == ([], [])
