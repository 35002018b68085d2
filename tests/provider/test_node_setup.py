"""Pools, mounts, users and scratch, through the real scripts on the sandbox's nodes."""

from contextlib import contextmanager

import asyncssh
import pytest

from gpufleet.provider.vm.mounts import unmount_script
from gpufleet.spec.machine import MachineType
from gpufleet.spec.nccl import NcclSpec
from gpufleet.spec.users import UserSpec, uid_of
from gpufleet_sandbox.nodes.machine import NO_GPUS, Volume
from gpufleet_sandbox.nodes.software import PLAIN_UBUNTU
from tests.provider.nodes import Nodes, volume
from tests.sandbox.nodes.harness import Cluster, eventually, machine

SHARES = tuple(Volume(tag, "virtiofs", tag) for tag in ("one", "two"))
LOCAL = tuple(Volume(str(number), "local", f"/dev/disk/by-id/nvme-local_{number}") for number in range(2))
WITH_DISKS = MachineType(name="gpu", gpu="H100", gpus=8, local_disks=2)
CI_KEY = asyncssh.generate_private_key("ssh-ed25519")
CI = UserSpec(ssh_keys=CI_KEY.export_public_key().decode())
ARRAY = "/dev/md/gpufleet-scratch"


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))

    @contextmanager
    def started(*machines, faults=(), **options):
        with Cluster(tmp_path / "nodes", *machines, faults=faults) as cluster:
            addresses = {each.hostname: each.public_ip for each in machines}
            yield cluster, Nodes(addresses, cluster.machines.ssh_port, cloud="nebius", **options)

    return started


def share(mount, tag):
    return volume(mount, fstype="virtiofs", source=tag)


def hold(cluster, folder):
    cluster.out(f"cd {folder}; setsid sleep 600 </dev/null &>/dev/null &")
    eventually(lambda: "sleep 600" in cluster.processes())


def release(cluster):
    cluster.out("pkill -x sleep")
    eventually(lambda: "sleep 600" not in cluster.processes())


def can_log_in(cluster, address):
    async def attempt():
        async with cluster.connect(address, username="ci", client_keys=[CI_KEY]) as connection:
            return (await connection.run("whoami")).stdout == "ci\n"

    try:
        return cluster.wait(attempt())
    except asyncssh.PermissionDenied:
        return False


def test_each_pool_gets_its_own_settings_and_users_reach_every_node(start):
    login = machine(1, hostname="train-login-0", board=NO_GPUS, image=PLAIN_UBUNTU, volumes=SHARES)
    types = {
        "login": MachineType(name="cpu", gpus=0),
        "eval": MachineType(name="e", gpu="H100", gpus=8, nccl_env={"NCCL_A": "2"}),
    }
    main = MachineType(name="m", gpu="H100", gpus=8, nccl_env={"NCCL_A": "1"})
    machines = machine(volumes=SHARES), login, machine(2, hostname="train-eval-0", volumes=SHARES)
    with start(*machines, machine=main, machines=types) as (cluster, nodes):
        script = "#!/bin/sh\ncat /etc/gpufleet/pool >>/data/pools\n"
        settings = {"nccl": NcclSpec(env={"NCCL_B": "3"}), "users": {"ci": CI}, "scratch": "/scratch"}
        assert nodes.set_up(share("/data", "one"), startup_script=script, **settings) == []
        look = "cat /etc/gpufleet/hostfile /etc/nccl.conf 2>/dev/null; id -u; test ! -e /scratch"
        seen = cluster.out(f"for n in 0 login-0 eval-0; do ssh train-$n '{look}'; done", user="ci").splitlines()
        hostfile, uid = "10.0.0.10 slots=8", str(uid_of("ci", CI))
        assert seen == [hostfile, "NCCL_A=1", "NCCL_B=3", uid, hostfile, uid, hostfile, "NCCL_A=2", uid]
        assert cluster.out("sort /data/pools").split() == ["eval", "login", "main"]


@pytest.mark.extended
def test_a_user_is_added_promoted_taken_out_and_put_back(start):
    node, admin = machine(), CI.model_copy(update={"sudo": True})
    with start(node) as (cluster, nodes):
        assert nodes.set_up(users={"ci": CI, "ops": UserSpec()}) == []
        assert can_log_in(cluster, node.public_ip)
        assert cluster.run("sudo true || docker ps || ssh ubuntu@train-0 true || ssh ops@train-0", user="ci").status
        assert nodes.set_up(users={"ci": admin}) == []
        cluster.out(f"sudo true; echo kept >file; echo '{CI.ssh_keys[0]} mine' >>.ssh/authorized_keys", user="ci")

        assert nodes.set_up() == []
        assert not can_log_in(cluster, node.public_ip)
        assert cluster.out("sudo cat /etc/sudoers.d/gpufleet-users /home/ci/file") == "kept"

        assert nodes.set_up(users={"ci": UserSpec(uid=2000)}) == []
        assert not can_log_in(cluster, node.public_ip)
        assert cluster.out("cat file; ssh train-0 'id -u; id -g'", user="ci").split() == ["kept", "2000", "2000"]


@pytest.mark.extended
def test_access_ends_whatever_was_done_to_the_home_or_the_account(start):
    node = machine()
    with start(node) as (cluster, nodes):
        assert nodes.set_up(users={"ci": CI}) == []
        cluster.out("mkdir .ssh/authorized_keys.new", user="ci")
        assert nodes.set_up(users={"ci": UserSpec()}) == []
        assert "~ci/.ssh could not be written, and was renamed" in nodes.warnings[0]
        assert not can_log_in(cluster, node.public_ip)

        assert nodes.set_up(users={"ci": CI}) == nodes.warnings == []
        cluster.out("usermod --comment 'A full name' ci", user="root")
        assert can_log_in(cluster, node.public_ip)
        assert nodes.set_up() == []
        assert not can_log_in(cluster, node.public_ip)


@pytest.mark.extended
def test_a_user_gets_no_services_volume_and_no_later_users_images(start):
    with start(machine(volumes=(*SHARES, *LOCAL))) as (cluster, nodes):
        spec = share("/data", "one"), share("/var/lib/store", "two")
        assert nodes.set_up(*spec, users={"ci": CI}, scratch="/scratch") == []
        assert cluster.out("stat -Lc %a /data /var/lib/store").split() == ["1777", "755"]
        images = "/var/lib/gpufleet/scratch/enroot/2000"
        cluster.out(f"mkdir -p {images}/data", user="root")
        assert nodes.set_up(*spec, users={"ci": CI, "ops": UserSpec(uid=2000)}, scratch="/scratch") == []
        assert cluster.out(f"ls -A {images}", user="root") == ""


@pytest.mark.extended
@pytest.mark.parametrize("faults", [[], ["busy-gpus"]])
def test_a_mount_hides_nothing_in_silence(start, faults):
    with start(machine(volumes=(*SHARES, *LOCAL)), faults=faults) as (cluster, nodes):
        cluster.out("mkdir /a /b /scratch; touch /a/file /scratch/file; mount -t virtiofs two /b", user="root")
        assert "something else is mounted on /b" in nodes.set_up(share("/b", "one"))[0].message
        for folder, volumes, scratch in (("/scratch", [], "/scratch"), ("/a", [share("/a", "one")], None)):
            problems = nodes.set_up(*volumes, scratch=scratch)
            if faults:
                assert f"a mount on {folder} would hide" in problems[0].message
                assert cluster.out(f"ls {folder}/") == "file"
            else:
                assert (problems, f"the mount on {folder} hides" in nodes.warnings[0]) == ([], True)


@pytest.mark.extended
def test_a_collision_is_named_and_changes_no_other_account(start):
    with start(machine()) as (cluster, nodes):
        cluster.out("groupadd --gid 3000 theirs; useradd --uid 3000 --gid 3000 theirs", user="root")
        assert nodes.set_up(users={"ci": CI}) == []
        (problem,) = nodes.set_up(users={"theirs": UserSpec(sudo=True), "ops": UserSpec(uid=uid_of("ci", CI))})
        assert "users.theirs: the node already has an account of that name" in problem.message
        assert f"users.ops: {uid_of('ci', CI)} is the id of ci on the node" in problem.message
        assert cluster.run("sudo true", user="theirs").status
        assert not can_log_in(cluster, machine().public_ip)


@pytest.mark.extended
def test_mounts_follow_the_volumes_and_one_in_use_stays(start):
    mounted = "findmnt -rno TARGET,SOURCE | tail -n +2 | sort; findmnt -srno TARGET | tail -n +2 | sort"
    with start(machine(volumes=SHARES)) as (cluster, nodes):
        # The second has another tag on this VM, and the third is not attached yet.
        spec, attached = (
            [share("/a", "one"), share("/b", "id-2"), share("/c", "three")],
            {"one": "one", "id-2": "two"},
        )
        assert nodes.set_up(*spec, attached=attached) == []
        before = cluster.out(mounted)
        assert before.splitlines() == ["/a one", "/b two", "/a", "/b"]

        hold(cluster, "/a")
        assert "/a is in use by sleep (pid " in nodes.run(unmount_script(["two", "one"]), root=True).stderr
        assert "/a is in use by sleep" in nodes.set_up(share("/moved", "one"), attached=attached)[0].message
        assert nodes.set_up(attached=attached) == []
        release(cluster)
        assert nodes.run(unmount_script(["one"], check_only=True), root=True).status == 0
        assert cluster.out(mounted) == before

        assert nodes.run(unmount_script(["two"]), root=True).status == 0
        assert cluster.out(f"{mounted}; cat /var/lib/gpufleet/set-up-as").split() == ["/a", "one", "/a", "unfinished"]
        assert nodes.set_up(share("/moved", "one"), share("/a", "id-2"), attached=attached) == []
        assert cluster.out(mounted).splitlines() == ["/a two", "/moved one", "/a", "/moved"]


@pytest.mark.extended
def test_an_adopted_vm_keeps_the_mounts_of_its_earlier_cluster(start):
    with start(machine(volumes=SHARES)) as (cluster, nodes):
        assert nodes.set_up(share("/theirs", "one")) == []
        cluster.out("echo kept >/theirs/file")
        nodes.adopted = tuple(nodes.addresses)
        [problem] = nodes.set_up(share("/theirs", "two"))
        assert "something else is mounted on /theirs" in problem.message
        for mount in ("/ours", "/moved"):
            assert nodes.set_up(share(mount, "two")) == []
            listed = cluster.out("cat /theirs/file; awk '/virtiofs/ {print $2}' /etc/fstab")
            assert listed.split() == ["kept", mount, "/theirs"]


def test_scratch_through_a_reboot_a_stop_a_move_and_its_removal(start):
    node = machine(volumes=LOCAL)
    look = "cat /var/lib/docker/images /var/lib/docker/volumes/*; findmnt -rno SOURCE -M /var/lib/docker; ls /scratch/"
    with start(node, machine=WITH_DISKS) as (cluster, nodes):
        cluster.out("docker pull ubuntu; mkdir /var/lib/docker/volumes; echo a >/var/lib/docker/volumes/a", user="root")
        job = cluster.out("sudo docker run -d ubuntu sleep 1000")
        assert nodes.set_up(scratch="/scratch") == []
        assert "stay on the boot disk while containers run" in nodes.warnings[0]
        cluster.out(f"touch /scratch/file; sudo docker exec {job} true && sudo docker rm -f {job}")
        assert nodes.set_up(scratch="/scratch") == nodes.warnings == []
        cluster.out("docker pull cuda && echo b >/var/lib/docker/volumes/b", user="root")

        cluster.wait(cluster.machines.boot(node))
        assert cluster.out(look).split() == ["ubuntu:latest", "cuda:latest", "a", "b", ARRAY, "file"]
        cluster.wait(cluster.machines.halt(node.id))
        cluster.wait(cluster.machines.boot(node))
        assert cluster.out(look).split() == ["ubuntu:latest", "a", "b", ARRAY]

        cluster.out("sudo docker pull cuda; touch /scratch/new")
        hold(cluster, "/scratch")
        assert "/scratch is in use by sleep" in nodes.set_up(scratch="/fast")[0].message
        release(cluster)
        assert nodes.set_up(scratch="/fast") == []
        assert cluster.out("ls /scratch/; ls /fast/") == "new"

        assert nodes.set_up() == []
        cluster.out("sudo docker ps")
        cluster.wait(cluster.machines.boot(node))
        assert cluster.out(f"{look}; ls /fast/").split() == ["ubuntu:latest", "cuda:latest", "a", "b"]
        assert nodes.set_up(scratch="/scratch") == []
        assert cluster.out("ls /scratch/") == "new"


@pytest.mark.extended
def test_scratch_formats_no_disk_that_holds_data_or_is_not_local(start):
    remote = Volume("remote", "block", "/dev/disk/by-id/virtio-remote")
    with start(machine(volumes=(*LOCAL, remote)), machine=WITH_DISKS) as (cluster, nodes):
        cluster.out("mkfs.ext4 -q -L theirs /dev/nvme0n1", user="root")
        assert nodes.set_up(scratch="/scratch") == []
        assert nodes.warnings == ["train-0: scratch leaves out the local disks that hold other data: /dev/nvme0n1."]
        assert cluster.out("sudo blkid -o value -s TYPE").split() == ["ext4", "linux_raid_member"]
        cluster.wait(cluster.machines.boot(machine(volumes=(LOCAL[0], remote))))
        assert "(/dev/nvme0n1) hold data, and were left" in nodes.set_up(scratch="/scratch")[0].message
        cluster.wait(cluster.machines.boot(machine(volumes=(remote,))))
        assert "has 2 local disks, and none is in" in nodes.set_up(scratch="/scratch")[0].message
        assert cluster.run("sudo blkid -p /dev/vdb").status == 2


@pytest.mark.extended
def test_a_job_on_the_gpus_gets_new_mounts_and_loses_none(start):
    with start(machine(volumes=(*SHARES, *LOCAL)), faults=["busy-gpus"]) as (cluster, nodes):
        assert nodes.set_up(share("/a", "one"), scratch="/scratch") == []
        assert "/a stays mounted while a job" in nodes.set_up(share("/b", "one"), scratch="/scratch")[0].message
        assert "/scratch stays mounted while a job" in nodes.set_up(share("/a", "one"))[0].message
        cluster.out("mountpoint /a && mountpoint /scratch")
