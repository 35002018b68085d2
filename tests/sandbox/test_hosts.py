"""`--hosts`, through the real ssh."""

import pytest

from gpufleet_sandbox.testing import Sandbox


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("hosts")) as sandbox:
        sandbox.restart("narrow-nic:host-0,nic=4", "no-kernel-log:host-0", hosts="dgx-a100:1 hgx-b200:1023")
        yield sandbox


def on(sandbox, host, command):
    done = sandbox.run("ssh", host, f"exec 2>&1; {command}")
    assert done.returncode < 255, done.stderr
    return done.stdout.splitlines()


def test_hosts_are_listed_and_no_cloud_owns_them(sandbox):
    assert sandbox.run("cat", sandbox.hostfile).stdout.split() == [f"host-{number}" for number in range(1024)]
    assert sandbox.ls() == []


def test_a_nics_device_leads_through_its_bridges(sandbox):
    assert on(sandbox, "host-0", "cd -P /sys/class/infiniband/mlx5_6/device; pwd; cat *_link_width numa_node") == [
        "/sys/devices/pci0000:80/0000:80:01.0/0000:81:00.0/0000:82:04.0/0000:8b:00.0/0000:8c:00.0/0000:8d:00.0",
        *("8", "16", "7"),
    ]


def test_only_root_reads_product_data_and_the_kernel_log(sandbox):
    marked = "grep -l SW_MNG /sys/class/infiniband/mlx5_[0-4]/device/vpd"
    said = on(sandbox, "host-1023", f"sudo -n {marked} | cut -d/ -f5; {marked} 2>&1 | grep -c 'Permission denied'")
    assert said == ["mlx5_0", "mlx5_1", "5"]
    logs = [on(sandbox, host, "dmesg; sudo -n dmesg") for host in ("host-0", "host-1023")]
    assert [sum("Operation not permitted" in line for line in log) for log in logs] == [2, 1]


def test_like_hosts_share_their_sysfs(sandbox):
    where = "stat -c %i /sys/class/infiniband"
    assert len({on(sandbox, f"host-{number}", where)[0] for number in (1, 2, 3)}) <= 2


def test_a_host_keeps_its_files_until_it_gets_another_profile(gpufleet_sandbox):
    seen = []
    for profile in ("dgx-h100", "dgx-h100", "mi300x"):
        gpufleet_sandbox.restart(hosts=f"{profile}:1")
        seen.append(on(gpufleet_sandbox, "host-0", "test -e /opt/rocm/bin/amd-smi && echo amd; ls ~; touch ~/mine"))
    assert [("mine" in lines, "amd" in lines) for lines in seen] == [(False, False), (True, False), (False, True)]
