"""`gpufleet validate` as a user runs it, over real SSH against the sandbox's nodes."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from gpufleet.cli import build_app, hostfile
from gpufleet.errors import GpufleetError
from gpufleet.findings.model import Validation
from gpufleet_sandbox.boards.profiles import PROFILES
from gpufleet_sandbox.nodes.software import Image
from tests.sandbox.nodes.harness import KEY, Cluster, eventually, machine

GPU_WORK = "/var/log/gpufleet-simulated-gpu-work"
NODES = {
    "good-a": machine(0),
    "good-b": machine(1),
    "slow": machine(2),
    "hung": machine(3),
    "busy": machine(4),
    "docker-a": machine(5, image=Image()),
    "docker-b": machine(6, image=Image()),
    "docker-hung": machine(7, image=Image()),
    "shut": machine(8, admits=lambda source, port: False),
}
FAULTS = ["slow-nic:id-2,nic=5,loss=15", "hung-node:id-3", "busy-gpus:id-4", "throttling:id-4", "hung-node:id-7"]


class Site:
    def __init__(self, cluster, home):
        self.cluster, self.home = cluster, home

    def start(self, *arguments):
        return subprocess.Popen(
            [Path(sys.executable).with_name("gpufleet"), "validate", *arguments],
            env=os.environ | {"HOME": str(self.home), "SSH_AUTH_SOCK": ""},
            stdout=subprocess.PIPE,
            text=True,
        )

    def validate(self, *arguments):
        process = self.start(*arguments, "--json")
        result = json.loads(process.communicate()[0])
        return process.returncode, result

    def processes(self, *names):
        return [line for name in names for line in self.cluster.machines.processes(NODES[name].id)]

    def containers(self, name):
        return self.cluster.out("sudo docker ps -aq", list(NODES).index(name))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("validate")
    with Cluster(folder / "nodes", *NODES.values(), faults=FAULTS) as running:
        running.machines.write_ssh_client_files(folder / "home", folder / "bin")
        KEY.write_private_key(folder / "home/.ssh/id_ed25519")
        with (folder / "home/.ssh/config").open("a") as config:
            config.writelines(
                f"\nHost {name}\nHostName {node.public_ip}\nUser ubuntu\n" for name, node in NODES.items()
            )
        yield Site(running, folder / "home")


def test_a_hostfile_gets_its_bad_node_and_port_named(site, tmp_path):
    (tmp_path / "hosts").write_text("good-a slots=8\nslow slots=8\ngood-b slots=8\n")
    files = ["--html", tmp_path / "page.html", "--log", tmp_path / "raw.log"]
    status, result = site.validate("--hostfile", tmp_path / "hosts", *files)
    assert (status, result["bad_nodes"], result["findings"][0]["code"]) == (1, ["slow"], "slow-port")
    assert result.keys() == Validation.model_fields.keys()
    assert "mlx5_5:1" in (tmp_path / "page.html").read_text()
    log = (tmp_path / "raw.log").read_text()
    assert '"name": "alltoall"' in log
    assert "all_reduce_perf" in log


def test_nodes_with_only_docker_pass_and_keep_no_container(site):
    status, result = site.validate("docker-a", "docker-b")
    assert (status, result["findings"], result["simulated"]) == (0, [], True)
    assert result["busbw_gbps"] == pytest.approx(470, rel=0.05)
    assert (site.containers("docker-a"), site.containers("docker-b")) == ("", "")


def test_a_host_that_refuses_us_is_inconclusive(site):
    status, result = site.validate("shut")
    assert (status, result["bad_nodes"], result["findings"][0]["code"]) == (3, [], "unreachable")


def test_a_machine_listed_twice_is_tested_once_and_not_blamed(site):
    status, result = site.validate("good-a", f"ubuntu@{NODES['good-a'].public_ip}", "--level", "network")
    assert (status, result["bad_nodes"]) == (3, [])
    assert {finding["code"] for finding in result["findings"]} == {"same-machine", "not-proven"}


def test_passive_ranks_a_busy_cluster_and_starts_no_gpu_work(site):
    process = site.start("good-a", "busy", "--passive", "--watch", "0.1")
    assert process.communicate()[0].splitlines()[1].startswith("  1  busy: slowest port 400 Gb/s")
    assert (process.returncode, site.cluster.machines.path("id-4", GPU_WORK).exists()) == (1, False)


@pytest.mark.parametrize(
    ("node", "how"),
    [
        ("hung", signal.SIGINT),
        ("hung", signal.SIGHUP),
        ("docker-hung", signal.SIGTERM),
        ("docker-hung", signal.SIGKILL),
    ],
)
def test_an_interruption_leaves_nothing_on_the_nodes(site, node, how):
    # As in the background of a script.
    usual = signal.signal(signal.SIGINT, signal.SIG_IGN)
    process = site.start(node)
    signal.signal(signal.SIGINT, usual)
    eventually(lambda: any(line.count("mpirun") == 1 and "bash" not in line for line in site.processes(node)), 60)
    process.send_signal(how)
    process.communicate()
    assert process.returncode == (-how if how == signal.SIGKILL else 128 + how)
    eventually(lambda: not site.processes(node), 30)
    assert site.containers(node) == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "say which nodes"),
        (["a", "-s", "dev"], "only one target"),
        (["a", "--cluster", "x"], "only one target"),
        ([""], "HOST: it is empty"),
        (["-s", ""], "--stack: it is empty"),
        (["a", "--drain"], "Give --slurm too"),
        (["a", "--namespace", "x"], "Give --kubeconfig FILE too"),
        (["-s", "dev", "--nodelist", "x"], "nodes with --only"),
        (["a", "--only", "b"], "no node 'b'. The nodes are: a"),
        (["a", "-x", "NCCL DEBUG"], "NAME=VALUE"),
        (["a", "--level", "deep"], "--level: it must be 'network', 'standard' or 'full'"),
        (["a", "--level", "full", "--burn-seconds", "0"], "--burn-seconds: it must be greater than 0"),
        (["a", "--level", "full", "--burn-seconds", "nan"], "--burn-seconds: it must be a finite number"),
        (["a", "--burn-seconds", "60"], "Give --level full too"),
        (["a", "--only", ","], "names no node"),
        (["a", "--html", "no/such/page.html"], "cannot write"),
        (["--hostfile", "hosts", "--log", "hosts"], "already given"),
        (["--hostfile", "no-such-file"], "cannot read"),
        (["gpu[1-4]"], "Expand ranges"),
        (["a;reboot"], "is not a host"),
        (["a:0"], "is not a host"),
    ],
)
def test_bad_usage_is_refused_before_any_connection(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(GpufleetError, match=message):
        CliRunner().invoke(build_app(), ["validate", *arguments], catch_exceptions=False)


def test_a_hostfile_reads_the_same_however_it_was_saved(tmp_path):
    text = "\ufeff# GPU nodes\r\n\r\n  me@gpu-1:2222\tSLOTS = 8 max_slots=8 \r\n[::1] # spare\r\nGPU-1:2222"
    (tmp_path / "hosts").write_text(text, encoding="utf-8", newline="")
    hosts = hostfile.read_hosts((), tmp_path / "hosts")
    assert [(host.user, host.address, host.port) for host in hosts] == [("me", "gpu-1", 2222), (None, "::1", None)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"My cluster\na\n", "line 1"),
        ("a".encode("utf-16"), "not UTF-8"),
        (b"# none", "no host"),
        (b"a\n" * 2**20, "1 MiB"),
    ],
    ids=["title", "utf-16", "empty", "huge"],
)
def test_an_unusable_hostfile_names_the_cause(tmp_path, content, message):
    (tmp_path / "hosts").write_bytes(content)
    with pytest.raises(GpufleetError, match=message):
        hostfile.read_hosts((), tmp_path / "hosts")


def report(*arguments):
    command = [Path(sys.executable).with_name("gpufleet"), "report", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_recording_replays_to_the_same_verdict_and_page(site, tmp_path):
    kept, page, again = (tmp_path / name for name in ("kept", "page.html", "again.html"))
    status, result = site.validate("docker-a", "docker-b", "-x", "A_TOKEN=hunter2", "--record", kept, "--html", page)
    replayed = report(kept, "--json", "--html", again)
    assert (replayed.returncode, json.loads(replayed.stdout), again.read_text()) == (status, result, page.read_text())
    text = kept.read_text()
    assert [word for word in ("nvidia-smi", "docker", "mpirun", "hunter2") if word not in text] == ["hunter2"]

    kept.write_text(text[: len(text) // 2])
    refused = report(kept)
    assert (refused.returncode, "damaged" in refused.stderr, "Traceback" in refused.stderr) == (2, True, False)


@pytest.mark.parametrize(
    "profile", ["dgx-a100", *(pytest.param(name, marks=pytest.mark.extended) for name in [*PROFILES][1:])]
)
def test_each_profile_passes_unaided_and_has_its_bad_port_named(gpufleet_sandbox, profile):
    gpufleet_sandbox.restart("slow-nic:host-2,nic=1", "job-xids:host-0", hosts=f"{profile}:3")

    def validate(*options):
        done = gpufleet_sandbox.run("gpufleet", "validate", "--hostfile", gpufleet_sandbox.hostfile, "--json", *options)
        return done.returncode, json.loads(done.stdout)

    status, result = validate()
    assert (status, result["bad_nodes"]) == (1, ["host-2"])
    named = re.match("Port (.*) is slow", result["findings"][0]["message"])[1].split(" or ")
    assert f"{PROFILES[profile].parts.compute[1].device}:1" in named
    assert len(named) == (4 if profile == "aws-p5" else 1)
    assert validate("--only", "host-0,host-1")[0] == 0
