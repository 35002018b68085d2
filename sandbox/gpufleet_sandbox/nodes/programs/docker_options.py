"""Reads the options of `docker run` and `docker exec`."""

import csv
import re

from gpufleet_sandbox.nodes.accounts import ROOT, Account, numbered_account
from gpufleet_sandbox.nodes.calls import Call, Options
from gpufleet_sandbox.nodes.containers import ContainerSpec
from gpufleet_sandbox.nodes.dockerd import has_gpu_driver
from gpufleet_sandbox.nodes.errors import ProgramError
from gpufleet_sandbox.nodes.files import Bind
from gpufleet_sandbox.nodes.rootfs import DRI, IMEX_CHANNELS, KFD

USAGE = 125
DAEMON = "Error response from daemon:"
RUN_OPTIONS = (
    "rm detach interactive init privileged quiet name= gpus= network= net= ipc= pid= uts= ulimit= cap-add= device= "
    "volume= env= entrypoint= workdir= hostname= shm-size= label= pull= security-opt= runtime= "
    "mount= user= tty"
)


def read_variables(call: Call, options: Options) -> dict[str, str]:
    entries = (entry.partition("=") for entry in options.all("-e", "--env"))
    return {k: v if equals else call.environment[k] for k, equals, v in entries if equals or k in call.environment}


def read_container_spec(call: Call, options: Options, image: str) -> ContainerSpec:
    files, name = call.files, options.last("--name")
    if name is not None and not re.fullmatch(r"[a-zA-Z0-9][a-zA-Z0-9_.-]+", name):
        raise ProgramError(f"docker: {DAEMON} Invalid container name ({name})", USAGE)
    if options.has("--gpus") and not (call.guest.machine.board.gpus and has_gpu_driver(call.guest.jail)):
        reason = 'could not select device driver "" with capabilities: [[gpu]]'
        raise ProgramError(f"docker: {DAEMON} {reason}\n\nRun 'docker run --help' for more information", USAGE)
    devices = [device.partition(":")[0] for device in options.all("--device")]
    for device in devices:
        if not files.exists(device):
            raise ProgramError(
                f'docker: {DAEMON} error gathering device information while adding custom device "{device}": '
                "no such file or directory",
                USAGE,
            )
    # Mounting /dev/infiniband with -v makes the devices visible, but does not allow opening them.
    verbs = options.has("--privileged") or any(device.startswith("/dev/infiniband") for device in devices)
    shared = {"/dev/infiniband": verbs, "/dev/shm": options.last("--ipc") == "host"}
    shared |= {device: device in devices or options.has("--privileged") for device in (KFD, DRI, IMEX_CHANNELS)}
    binds = [bind for bind in files.binds if shared.get(bind.target)]
    binds += [
        _volume(call, volume) for volume in options.all("-v", "--volume") if not volume.startswith("/dev/infiniband")
    ]
    binds += [_mount(call, mount) for mount in options.all("--mount")]
    limits = dict(limit.partition("=")[::2] for limit in options.all("--ulimit"))
    capabilities = {name.upper().removeprefix("CAP_") for name in options.all("--cap-add")}
    unlimited = limits.get("memlock") in ("-1", "-1:-1") or "IPC_LOCK" in capabilities or options.has("--privileged")
    return ContainerSpec(
        image=image,
        name=name,
        account=read_user(options),
        labels=dict(label.partition("=")[::2] for label in options.all("-l", "--label")),
        hostname=options.last("-h", "--hostname"),
        binds=binds,
        gpus=options.has("--gpus"),
        host_network=options.last("--network", "--net") == "host",
        large_shm=options.has("--shm-size") or any(bind.target == "/dev/shm" for bind in binds),
        memlock="unlimited" if unlimited else "8192",
        capabilities=frozenset(capabilities | ({"SYSLOG"} if options.has("--privileged") else set())),
        remove=options.has("--rm"),
        init=options.has("--init"),
        workdir=options.last("-w", "--workdir") or "/",
        environment=read_variables(call, options),
    )


def _volume(call: Call, text: str) -> Bind:
    if not (parts := re.fullmatch(r"(/[^:]*):(/[^:]+?)/?(?::(ro|rw))?", text)):
        raise ProgramError(f"docker: invalid volume, or the sandbox does not model it: {text}", USAGE)
    source, target, mode = parts.groups()
    # Docker creates a missing source as a folder.
    if not call.files.exists(source):
        call.files.mkdir(source)
    return _bind(call, source, target, read_only=mode == "ro")


def _mount(call: Call, text: str) -> Bind:
    names = {"src": "source", "dst": "target", "destination": "target", "ro": "readonly"}
    entries = (field.partition("=") for field in next(csv.reader([text]), []))
    fields = {names.get(key, key): value if equals else "true" for key, equals, value in entries}
    read_only = fields.pop("readonly", "false") in ("true", "1")
    if fields.pop("type", "volume") != "bind" or fields.keys() != {"source", "target"}:
        raise ProgramError(f"docker: invalid mount, or the sandbox does not model it: {text}", USAGE)
    source, target = fields["source"], fields["target"].rstrip("/")
    invalid = f'docker: {DAEMON} invalid mount config for type "bind":'
    if not source.startswith("/") or not target.startswith("/"):
        raise ProgramError(f"{invalid} mount path must be absolute", USAGE)
    if not call.files.exists(source):
        raise ProgramError(f"{invalid} bind source path does not exist: {source}", USAGE)
    return _bind(call, source, target, read_only=read_only)


def _bind(call: Call, source: str, target: str, *, read_only: bool) -> Bind:
    # Docker follows the image's /var/run link, but bubblewrap would not.
    target = re.sub("^/var/run/", "/run/", target)
    return Bind(call.files.path(source), target, writable=not read_only and call.files.is_writable(source))


def read_user(options: Options, default: Account = ROOT) -> Account:
    """Return the account for `--user`. The images have no user but root, so any other must be numeric."""
    if not (name := (options.last("-u", "--user") or "").partition(":")[0]):
        return default
    if name != "root" and not name.isdecimal():
        raise ProgramError(f"docker: {DAEMON} unable to find user {name}: no matching entries in passwd file", USAGE)
    return numbered_account(name)
