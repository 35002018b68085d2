"""The files that a machine or a container starts with."""

from pathlib import Path

from gpufleet_sandbox.fabric.runs import COLLECTIVES
from gpufleet_sandbox.nodes.accounts import BASHRC
from gpufleet_sandbox.nodes.files import Files
from gpufleet_sandbox.nodes.machine import Board, Machine
from gpufleet_sandbox.nodes.packages import DOCKER, FIO, NFS, TOOLKIT, add_package, has_package
from gpufleet_sandbox.nodes.pytorch import ROCM_PYTORCH, PyTorch
from gpufleet_sandbox.nodes.support_files import SANDBOX_DIR, SCRIPTS, STUB

HPCX = "/opt/hpcx"
MPI = f"{HPCX}/ompi"
AMD_SMI = "/opt/rocm/bin/amd-smi"
KFD, DRI, IMEX_CHANNELS = "/dev/kfd", "/dev/dri", "/dev/nvidia-caps-imex-channels"
BUG_REPORT = "nvidia-bug-report.sh"
UNITS = "/etc/systemd/system"
ENABLED_UNITS = f"{UNITS}/multi-user.target.wants"
_FOLDERS = "root home opt mnt srv run tmp var/tmp var/log var/lib usr/local/bin usr/local/sbin etc/security/limits.d"
_MACHINE_PROGRAMS = (
    "sudo systemctl shutdown reboot journalctl cloud-init blkid mkfs.ext4 resize2fs mount umount mountpoint ibstat "
    "apt-get apt-helper ib_write_bw ssh-keyscan mdadm udevadm useradd usermod groupadd groupmod setpriv"
)
# On Debian-based systems, these programs in /usr/bin are links through /etc/alternatives.
_ALTERNATIVES = ("awk", "which", "pager", "editor")


def create_system_files(files: Files, hostname: str, *, gpus: bool) -> None:
    for folder in _FOLDERS.split():
        (files.root / folder).mkdir(parents=True, exist_ok=True)
    files.write("/root/.bashrc", BASHRC)
    files.link("/var/run", "/run")
    for name, text in {
        "gpufleet-simulated": "This node is simulated by gpufleet-sandbox.",
        "hostname": hostname,
        "hosts": "127.0.0.1 localhost",
        "passwd": "root:x:0:0:root:/root:/bin/bash",
        "group": "root:x:0:\nadm:x:4:\nsudo:x:27:\nvideo:x:44:\ndocker:x:998:",
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files",
        "os-release": 'NAME="Ubuntu"\nID=ubuntu\nVERSION_ID="22.04"\nPRETTY_NAME="Ubuntu 22.04 (simulated)"',
        "profile": f'{BASHRC}for i in /etc/profile.d/*.sh; do if [ -r "$i" ]; then . "$i"; fi; done',
    }.items():
        files.write(f"/etc/{name}", f"{text}\n")
    for name in _ALTERNATIVES:
        if (choice := Path("/etc/alternatives", name)).exists():
            files.link(str(choice), str(choice.resolve()))
    for name in ("chown", "chgrp", "install", "id", "whoami"):
        files.link(
            f"/usr/local/bin/{name}", f"{SANDBOX_DIR}/kit/{'identity' if name in ('id', 'whoami') else 'owners'}"
        )
    _link_stubs(
        files,
        "/usr/local/bin",
        ["ssh", "read-tcp", "df", "ip", "hostname", "dmesg", "findmnt", *(["nvidia-smi"] if gpus else [])],
    )


def create_machine_files(files: Files, machine: Machine) -> None:
    image, model = machine.image, machine.board.model
    has_nvidia_driver = machine.board.gpus > 0 and image.driver and not model.amd
    create_system_files(files, machine.hostname, gpus=has_nvidia_driver)
    if image.driver:
        _install_board_tools(files, machine.board)
    for package, installed in {DOCKER: image.docker, TOOLKIT: image.toolkit, NFS: image.nfs, FIO: image.fio}.items():
        if installed:
            add_package(files, package)
    _link_stubs(files, "/usr/local/bin", [*_MACHINE_PROGRAMS.split(), *(["dcgmi"] if image.dcgm else [])])
    if has_nvidia_driver:
        files.link(f"/usr/local/bin/{BUG_REPORT}", f"{SANDBOX_DIR}/kit/{BUG_REPORT}")
    files.write("/etc/hosts", f"127.0.1.1 {machine.hostname}\n", append=True)
    files.write("/etc/fstab", "LABEL=cloudimg-rootfs\t/\text4\tdiscard,errors=remount-ro\t0 1\n")
    for folder in ("/etc/profile.d", "/etc/sudoers.d", "/etc/ssh/ssh_config.d", "/etc/apt/sources.list.d"):
        files.mkdir(folder)
    files.write("/etc/ssh/ssh_config", "Include /etc/ssh/ssh_config.d/*.conf\n")
    for unit in system_units(files, machine):
        enable_unit(files, unit)
    if image.pytorch:
        (ROCM_PYTORCH if model.amd else PyTorch()).install(files)
    if machine.image.hpcx:
        install_hpcx(files, machine.image.hpcx, f"/opt/{'rccl' if model.amd else 'nccl'}-tests/build")


def _install_board_tools(files: Files, board: Board) -> None:
    if board.model.amd:
        files.link(AMD_SMI, STUB)
    if board.model.rack:
        _link_stubs(files, "/usr/local/bin", ["nvidia-imex-ctl", "mknod"])
    if board.nccl_conf:
        files.write("/etc/nccl.conf", board.nccl_conf)


def install_hpcx(files: Files, version: str, nccl_tests: str) -> None:
    files.write(f"{HPCX}/VERSION", f"HPC-X v{version.removeprefix('v')}\n")
    files.write(f"{HPCX}/hpcx-init.sh", (SCRIPTS / "hpcx-init.sh").read_text())
    files.write(f"{MPI}/lib/libmpi.so.40", "")
    _link_stubs(files, f"{MPI}/bin", ["mpirun", "mpiexec", "orted"])
    _link_stubs(files, nccl_tests, [f"{collective}_perf" for collective in COLLECTIVES])


def system_units(files: Files, machine: Machine) -> list[str]:
    """List the systemd units of the image and of the packages installed since."""
    names = {
        "ssh": True,
        "docker": has_package(files, DOCKER),
        "nvidia-fabricmanager": machine.board.gpus and machine.image.driver and not machine.board.model.amd,
        "nvidia-imex": machine.board.gpus and machine.board.model.rack,
        machine.image.topology_service: True,
    }
    return [unit_name(name) for name, present in names.items() if name and present]


def enable_unit(files: Files, unit: str) -> None:
    files.link(f"{ENABLED_UNITS}/{unit}", f"/lib/systemd/system/{unit}")


def is_enabled(files: Files, unit: str) -> bool:
    return files.entry(f"{ENABLED_UNITS}/{unit}").is_symlink()


def unit_name(name: str) -> str:
    return name if "." in name else f"{name}.service"


def _link_stubs(files: Files, folder: str, names: list[str]) -> None:
    files.mkdir(folder)
    host_path = files.path(folder)
    for name in names:
        (host_path / name).symlink_to(STUB)
