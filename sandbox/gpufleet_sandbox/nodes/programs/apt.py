"""apt-get and apt-helper, as on a cloud image just after first boot: the locks are held and the lists are stale."""

import re

from gpufleet_sandbox.nodes import dockerd
from gpufleet_sandbox.nodes.calls import Call
from gpufleet_sandbox.nodes.errors import ProgramError
from gpufleet_sandbox.nodes.packages import APT_HISTORY, DOCKER, PROGRAMS, TOOLKIT, add_package, has_package, is_online
from gpufleet_sandbox.nodes.rootfs import enable_unit

_FAILED = 100
_MIRROR = "http://mirror.invalid/ubuntu"
_NVIDIA = "https://nvidia.github.io/libnvidia-container"
_NVIDIA_KEY = "-----BEGIN PGP PUBLIC KEY BLOCK-----\n\nsimulated\n-----END PGP PUBLIC KEY BLOCK-----\n"
_NVIDIA_SOURCE = re.compile(
    rf"^deb (?:\[signed-by=(\S+)\] )?{re.escape(_NVIDIA)}/stable/deb/\$\(ARCH\) /$", re.MULTILINE
)
_LISTS = "/var/lib/apt/lists"
_TIMED_OUT = "Could not connect, connection timed out"


async def apt_get(call: Call) -> None:
    long = "quiet yes simulate no-remove install-recommends no-install-recommends"
    options, words = call.options("qyso:", long, status=_FAILED)
    verb, *packages = words or [""]
    if verb == "update":
        _take_lock(call, f"{_LISTS}/lock", "apt-get")
        await _update(call)
    elif verb != "install":
        raise ProgramError(f"E: Invalid operation {verb}, or the sandbox does not model it", _FAILED)
    elif options.has("-s", "--simulate"):
        await call.print(*(f"Inst {package} (1.0 simulated [amd64])" for package in _to_install(call, packages)))
    else:
        _take_lock(call, "/var/lib/dpkg/lock-frontend", "unattended-upgr")
        missing = _to_install(call, packages)
        if missing and not options.has("-y", "--yes"):
            raise ProgramError("Do you want to continue? [Y/n] Abort.")
        for package in missing:
            await _install(call, package)


async def apt_helper(call: Call) -> None:
    _, words = call.options("o:", status=_FAILED)
    if words[:1] != ["download-file"] or len(words) != 3:
        raise ProgramError("E: the sandbox models only `apt-helper download-file URL FILE`", _FAILED)
    _, url, target = words
    if not _reaches_repositories(call) or url != f"{_NVIDIA}/gpgkey":
        cause = "404  Not Found" if _reaches_repositories(call) else _TIMED_OUT
        raise ProgramError(f"E: Failed to fetch {url}  {cause}\nE: Download Failed", _FAILED)
    call.files.write(call.absolute(target), _NVIDIA_KEY)


async def helper_program(call: Call) -> None:
    raise ProgramError(f"{call.program}: the sandbox does not model running it directly")


def _reaches_repositories(call: Call) -> bool:
    return is_online(call.guest.machine) and not call.guest.has_fault("no-packages")


def _take_lock(call: Call, lock: str, holder: str) -> None:
    """Take one of apt's locks. The first attempt on each finds it held by another process."""
    call.require_root(f"E: Could not open lock file {lock} - open (13: Permission denied)", _FAILED)
    if not call.files.exists(lock):
        call.files.write(lock, "")
        raise ProgramError(f"E: Could not get lock {lock}. It is held by process 1412 ({holder})", _FAILED)


async def _update(call: Call) -> None:
    files = call.files
    if not _reaches_repositories(call):
        # The real one also exits with 0.
        await call.print(
            f"W: Failed to fetch {_MIRROR}/dists/jammy/InRelease  {_TIMED_OUT}",
            "W: Some index files failed to download. They have been ignored, or old ones used instead.",
            fd=2,
        )
        return
    files.write(f"{_LISTS}/ubuntu", "")
    sources = "\n".join(files.read(path) or "" for path in files.glob("/etc/apt/sources.list.d/*.list"))
    for key in _NVIDIA_SOURCE.findall(sources):
        # apt accepts an ASCII-armored key only from a file named *.asc.
        if not key.endswith(".asc") or files.read(key) != _NVIDIA_KEY:
            raise ProgramError(f"E: The repository '{_NVIDIA}/stable/deb/amd64  InRelease' is not signed.", _FAILED)
        files.write(f"{_LISTS}/nvidia", "")
    await call.print("Reading package lists...")


def _to_install(call: Call, packages: list[str]) -> list[str]:
    for package in packages:
        if package not in PROGRAMS:
            raise ProgramError(f"E: Unable to locate package {package}, or the sandbox does not model it", _FAILED)
    missing = [package for package in packages if not has_package(call.files, package)]
    if TOOLKIT in missing and not call.files.exists(f"{_LISTS}/nvidia"):
        raise ProgramError(f"E: Unable to locate package {TOOLKIT}", _FAILED)
    return missing


async def _install(call: Call, package: str) -> None:
    if not _reaches_repositories(call) or not call.files.exists(f"{_LISTS}/ubuntu"):
        cause = "404  Not Found" if _reaches_repositories(call) else _TIMED_OUT
        raise ProgramError(
            f"E: Failed to fetch {_MIRROR}/pool/{package}.deb  {cause}\n"
            "E: Unable to fetch some archives, maybe run apt-get update or try with --fix-missing?",
            _FAILED,
        )
    add_package(call.files, package)
    call.files.write(APT_HISTORY, f"Install: {package}\n", append=True)
    if package == DOCKER:
        enable_unit(call.files, dockerd.UNIT)
        dockerd.start(call.guest.jail)
    await call.print(f"Setting up {package} (1.0) ...")
