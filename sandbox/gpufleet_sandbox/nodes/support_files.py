"""What every node mounts from this machine: system programs, a Python, and the stub for stand-in programs."""

import os
import sys
from functools import cache
from pathlib import Path

from gpufleet_sandbox.nodes.files import Bind
from gpufleet_sandbox.tools import tool_dir

SANDBOX_DIR = "/.sandbox"
PYTHON = f"{SANDBOX_DIR}/python"
STUB = f"{SANDBOX_DIR}/kit/stub"
SOCKET = "calls"
SCRIPTS = Path(__file__).with_name("shell")
_OPTIONAL_PROGRAMS = (
    "docker",
    "nvidia-container-runtime-hook",
    "nvidia-smi",
    "nvidia-bug-report.sh",
    "mount.nfs",
    "apt-get",
    "fio",
    "dcgmi",
)
"""Hidden from nodes even if this machine has them, because a node's image may lack them."""


class SupportFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.bwrap = tool_dir("bubblewrap") / "bwrap"
        self.python = Path(sys.executable).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "stub").write_text(f"#!{PYTHON} -IS\n" + Path(__file__).with_name("stub.py").read_text())
        for script in SCRIPTS.iterdir():
            (folder / script.name).write_text(script.read_text())
        for program in folder.iterdir():
            program.chmod(0o755)

    def binds(self, root: Path) -> list[Bind]:
        """List the mounts for a jail whose root folder is `root`."""
        binds = [*system_binds(), Bind(root / "usr/local", "/usr/local")]
        # Python is mounted at its original path, where it expects to find its libraries.
        prefix = Path(sys.base_prefix).resolve()
        if prefix == Path("/usr/local"):
            python_files = [self.python, *prefix.glob("lib/libpython3*"), *prefix.glob("lib/python3.*")]
        else:
            python_files = [] if prefix == Path("/usr") else [prefix]
        binds += [Bind(path, str(path), writable=False) for path in python_files]
        binds += [Bind(Path(os.devnull), path, writable=False) for path in _programs_to_hide()]
        binds += [Bind(self.folder, f"{SANDBOX_DIR}/kit", writable=False)]
        return [*binds, Bind(self.folder / "bashenv", f"{SANDBOX_DIR}/bashenv", writable=False)]


@cache
def _programs_to_hide() -> list[str]:
    folders = ("/usr/bin", "/usr/sbin", "/bin", "/sbin")
    paths = (Path(folder, name) for folder in folders for name in _OPTIONAL_PROGRAMS)
    return [str(path) for path in paths if path.is_file() and not path.is_symlink()]


@cache
def system_binds() -> tuple[Bind, ...]:
    folders = (Path(name) for name in ("/usr", "/bin", "/sbin", "/lib", "/lib64"))
    return tuple(Bind(folder.resolve(), str(folder), writable=False) for folder in folders if folder.exists())
