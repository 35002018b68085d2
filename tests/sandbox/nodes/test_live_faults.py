"""Faults that come and go on running nodes, and what a reboot does."""

import asyncio
import json
from contextlib import suppress
from dataclasses import replace

import asyncssh
import pytest

from gpufleet_sandbox.boards.profiles import PROFILES
from gpufleet_sandbox.errors import SandboxError
from gpufleet_sandbox.fabric.host import Node, describe_host
from gpufleet_sandbox.faults import parse_fault
from gpufleet_sandbox.nodes.schedule import Entry
from gpufleet_sandbox.nodes.uptime import Uptime
from tests.sandbox.nodes.harness import OPEN_BOARD, Cluster, eventually, machine

PORT = "/sys/class/infiniband/mlx5_3/ports/1"
BOOT_ID = "cat /proc/sys/kernel/random/boot_id"


def add(cluster, *faults):
    cluster.wait(cluster.machines.faults.add(*map(parse_fault, faults)))


def test_a_command_that_is_running_sees_faults_come_and_go_and_its_twin_does_not(tmp_path):
    script = (
        f"sudo dmesg -w > log & while read -r _; do echo $(cat {PORT}/state; ls /sys/class/infiniband | wc -l); done"
    )
    with Cluster(tmp_path, machine(0), machine(1)) as cluster:

        async def start():
            connection = await cluster.connect(machine(0).public_ip)
            return connection, await connection.create_process(script)

        async def look():
            process.stdin.write("\n")
            return (await process.stdout.readline()).strip()

        connection, process = cluster.wait(start())
        assert cluster.wait(look()) == "4: ACTIVE 8"
        add(cluster, "nic-fatal:train-0", "xid:train-0,code=79")
        assert cluster.wait(look()) == "1: DOWN 8"
        assert cluster.out(f"cat {PORT}/state", 1) == "4: ACTIVE"
        log = cluster.machines.path("id-0", "/home/ubuntu/log")
        eventually(lambda: "fallen off the bus" in log.read_text())
        assert log.read_text().count("health compromised") == 1
        add(cluster, "missing-port:train-0,nic=0")
        assert cluster.wait(look()) == "4: ACTIVE 7"
        cluster.wait(cluster.machines.faults.clear(lambda fault: True))
        assert cluster.wait(look()) == "4: ACTIVE 8"
        assert cluster.out(f"cat {PORT}/counters/link_downed; sudo dmesg | grep -c Xid || true") == "1\n0"
        assert cluster.run(f"echo 1 > {PORT}/state", user="root").status
        add(cluster, "unreachable:train-0")
        with pytest.raises(TimeoutError):
            cluster.wait(asyncio.wait_for(look(), 0.2))
        cluster.wait(cluster.machines.faults.clear(lambda fault: True))
        assert cluster.wait(process.stdout.readline()) == "4: ACTIVE 8\n"
        cluster.wait(cluster.machines.reboot("id-0"))
        cluster.wait(connection.wait_closed())


def test_a_roce_port_goes_and_comes_back(tmp_path):
    with Cluster(tmp_path, machine(0, board=PROFILES["h100-roce"])) as cluster:
        before = cluster.out("find /sys/class/infiniband/*/ports/1/gids | sort")
        add(cluster, "missing-port:train-0,nic=0")
        assert cluster.out("find /sys/class/infiniband/*/ports/1/gids | sort") != before
        cluster.wait(cluster.machines.faults.clear(lambda fault: True))
        assert cluster.out("find /sys/class/infiniband/*/ports/1/gids | sort") == before


def test_a_reboot_from_inside_is_a_new_boot_and_is_recorded(tmp_path):
    faults = ["ecc-errors:train-0,until=reboot", "busy-gpus:train-0,until=reboot", "narrow-pcie:train-0,on=host"]
    look = (
        "nvidia-smi -i 3 --query-gpu=ecc.errors.uncorrected.volatile.total,pcie.link.width.current"
        " --format=csv,noheader;"
        "nvidia-smi --query-compute-apps=pid --format=csv,noheader | wc -l; sudo journalctl -kq | grep -c Xid || true"
    )
    with Cluster(tmp_path, machine(0), faults=faults) as cluster:
        first, guest = cluster.out(BOOT_ID), cluster.machines.guest("id-0")
        assert cluster.out(look) == "2, 8\n8\n1"
        assert cluster.run("reboot").status
        with suppress(asyncssh.ConnectionLost):
            cluster.ssh(machine(0).public_ip, "sudo reboot; sleep 600")
        eventually(lambda: cluster.machines.guest("id-0") not in (None, guest))
        second = cluster.out(BOOT_ID)
        assert second != first
        assert cluster.machines.guest("id-0").booted_at > guest.uptime.started_at
        assert cluster.out(look) == "0, 8\n0\n0"
    events = [json.loads(line) for line in (tmp_path / "events.jsonl").read_text().splitlines()]
    assert [(e["kind"], e["faults"]) for e in events if e["kind"] in ("reboot", "job-killed")] == [
        ("reboot", ["ecc-errors", "narrow-pcie"]),
        ("job-killed", ["ecc-errors", "narrow-pcie"]),
    ]
    with Cluster(tmp_path) as cluster:
        cluster.wait(cluster.machines.resume(machine(0)))
        assert cluster.out(BOOT_ID) == second


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", "first later rebooted rebooted-later replaced same-host"),
        (",after=5", "later rebooted rebooted-later replaced same-host"),
        (",for=5", "first"),
        (",until=reboot", "first later"),
        (",on=host", "first later rebooted rebooted-later same-host"),
        (",again=5,on=host", "first later rebooted-later"),
    ],
)
def test_what_a_fault_stays_with(tmp_path, options, expected):
    fault = parse_fault(f"xid:train-0{options}")
    entry, old = Entry(fault, fault.after), machine(0, host="h1")
    new = replace(old, id="new", host="h2")
    boots = [Uptime(tmp_path / str(number)) for number in range(4)]
    for boot, started_at in zip(boots, (0, 20, 40, 50), strict=True):
        boot.started_at = started_at
    moments = {
        "first": (old, boots[0], 1),
        "later": (old, boots[0], 10),
        "rebooted": (old, boots[1], 21),
        "rebooted-later": (old, boots[1], 30),
        "replaced": (new, boots[2], 41),
        "same-host": (replace(new, host="h1"), boots[3], 51),
    }
    assert [name for name, moment in moments.items() if entry.is_on(*moment)] == expected.split()


def test_counters_follow_the_time_since_a_fault_struck():
    def port(text, at, **times):
        fault = replace(parse_fault(text), began=100, **times)
        faults, past = ([], [fault]) if times else ([fault], [])
        found = describe_host(Node("a", OPEN_BOARD), faults, at, past).ports[3]
        return found.active, found.link_downed, found.symbol_errors

    assert [port("flapping-port:a,every=8", at) for at in (100.5, 104, 116.5)] == [
        (False, 1, 0),
        (True, 1, 0),
        (False, 3, 0),
    ]
    assert port("flapping-port:a,every=8", 500, ended=116.5) == (True, 3, 0)
    assert port("link-errors:a,rate=0.5", 120) == (True, 0, 10)


def test_a_flood_pushes_the_boot_out_of_dmesg_and_not_out_of_the_journal(tmp_path):
    with Cluster(tmp_path, machine(0), faults=["log-flood"]) as cluster:
        count = "grep -c 'Linux version'"
        assert cluster.out(f"dmesg | {count}; journalctl -kq | {count}", user="root") == "0\n1"


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("xid:a,after=soon", "after must be a number of seconds"),
        ("xid:a,until=monday", "until must be reboot"),
        ("busy-gpus,on=host", "needs a NODE"),
        ("api-down,until=reboot", "the cloud's fault"),
        ("deleted:a,for=3", "happens once"),
    ],
)
def test_bad_timing_is_refused(text, error):
    with pytest.raises(SandboxError, match=error):
        parse_fault(text)
