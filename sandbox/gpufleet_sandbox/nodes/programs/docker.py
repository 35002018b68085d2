"""docker, for the commands that run a test image."""

import asyncio
import hashlib
import json
import re
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from subprocess import DEVNULL

from gpufleet_sandbox.nodes.accounts import groups_of
from gpufleet_sandbox.nodes.calls import Call
from gpufleet_sandbox.nodes.containers import Container
from gpufleet_sandbox.nodes.dockerd import is_running
from gpufleet_sandbox.nodes.errors import ProgramError
from gpufleet_sandbox.nodes.images import in_registry
from gpufleet_sandbox.nodes.packages import is_online
from gpufleet_sandbox.nodes.programs.docker_options import (
    DAEMON,
    RUN_OPTIONS,
    USAGE,
    read_container_spec,
    read_user,
    read_variables,
)
from gpufleet_sandbox.nodes.programs.docker_streams import attached

_DATA_ROOT = "/var/lib/docker"
_IMAGES = f"{_DATA_ROOT}/images"


async def docker(call: Call) -> int | None:
    words = call.args[1:] if call.args[:1] == ["container"] else call.args
    if words == ["--version"]:
        await call.print("Docker version 28.3.3, build simulated")
        return 0
    verb, args = (" ".join(words[:2]), words[2:]) if words[:1] == ["image"] else ("".join(words[:1]), words[1:])
    if verb not in _COMMANDS:
        raise ProgramError(f"docker: unknown command, or the sandbox does not model it: docker {verb}")
    if call.account.uid and "docker" not in groups_of(call.files, call.account.name):
        raise ProgramError(
            "permission denied while trying to connect to the Docker daemon socket at unix:///var/run/docker.sock"
        )
    if not is_running(call.guest.jail):
        raise ProgramError(
            "Cannot connect to the Docker daemon at unix:///var/run/docker.sock. Is the docker daemon running?"
        )
    return await _COMMANDS[verb](call, args)


async def _info(call: Call, args: list[str]) -> None:
    call.options("", args=args, status=USAGE)
    driver = "vfs" if call.guest.has_fault("docker-vfs") else "overlay2"
    await call.print("Server:", " Server Version: 28.3.3", f" Storage Driver: {driver}")
    call.files.mkdir(_DATA_ROOT)
    await call.print(" Runtimes: io.containerd.runc.v2 runc", f" Docker Root Dir: {_DATA_ROOT}")


def _with_tag(image: str) -> str:
    return image if ":" in image.rpartition("/")[2] else f"{image}:latest"


def _has_image(call: Call, image: str) -> bool:
    return _with_tag(image) in (call.files.read(_IMAGES) or "").split()


def _download(call: Call, image: str, status: int) -> None:
    if not re.fullmatch(r"[a-z0-9][a-z0-9._:/-]*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?", image):
        raise ProgramError("docker: invalid reference format", status)
    if not is_online(call.guest.machine):
        raise ProgramError(f'{DAEMON} Get "https://{image.partition("/")[0]}/v2/": dial tcp: i/o timeout', status)
    if not in_registry(image):
        raise ProgramError(f"{DAEMON} pull access denied for {image}, repository does not exist", status)
    if not _has_image(call, image):
        call.files.write(_IMAGES, f"{_with_tag(image)}\n", append=True)


async def _pull(call: Call, args: list[str]) -> None:
    _, images = call.options("q", "quiet", args=args, status=USAGE)
    if len(images) != 1:
        raise ProgramError("docker: 'docker pull' requires 1 argument")
    _download(call, images[0], 1)
    await call.print(_with_tag(images[0]))


async def _remove_image(call: Call, args: list[str]) -> None:
    _, images = call.options("", args=args, status=USAGE)
    for image in map(_with_tag, images):
        if not _has_image(call, image):
            raise ProgramError(f"{DAEMON} No such image: {image}")
        kept = [other for other in (call.files.read(_IMAGES) or "").split() if other != image]
        call.files.write(_IMAGES, "".join(f"{other}\n" for other in kept))
        await call.print(f"Untagged: {image}")


async def _inspect_image(call: Call, args: list[str]) -> None:
    _, images = call.options("", args=args, status=USAGE)
    for image in images:
        if not _has_image(call, image):
            raise ProgramError(f"{DAEMON} No such image: {_with_tag(image)}")
    found = [{"Id": f"sha256:{hashlib.sha256(i.encode()).hexdigest()}", "RepoTags": [_with_tag(i)]} for i in images]
    await call.print(json.dumps(found, indent=4))


async def _run(call: Call, args: list[str]) -> int:
    options, words = call.options("diqte:v:w:h:l:u:", RUN_OPTIONS, args=args, mixed=False, status=USAGE)
    if not words:
        raise ProgramError("docker: 'docker run' requires at least 1 argument", USAGE)
    spec = read_container_spec(call, options, words[0])
    if not _has_image(call, spec.image):
        if options.last("--pull") == "never":
            raise ProgramError(f"docker: {DAEMON} No such image: {_with_tag(spec.image)}", USAGE)
        await call.print(f"Unable to find image '{_with_tag(spec.image)}' locally", fd=2)
        _download(call, spec.image, USAGE)
    if any(other.name == spec.name for other in call.guest.containers):
        raise ProgramError(f'docker: {DAEMON} Conflict. The container name "/{spec.name}" is already in use.', USAGE)
    container = call.guest.containers.create(spec)
    argv = [*filter(None, options.all("--entrypoint")[-1:]), *words[1:]] or ["bash"]
    if not container.jail.files.which(argv[0], container.environment["PATH"], spec.workdir):
        await container.remove()
        raise ProgramError(f'docker: {DAEMON} exec: "{argv[0]}": executable file not found in $PATH', 127)
    if options.has("-d", "--detach"):
        await container.start(argv, (DEVNULL, DEVNULL, DEVNULL))
        await call.print(container.id)
        return 0
    async with attached(call, options) as stdio:
        await container.start(argv, stdio)
        await call.relay_signals(container.signal)
        await container.ended.wait()
    return 137 if container.status is None else container.status


def _find(call: Call, name: str) -> Container:
    named = [it for it in call.guest.containers if it.name == name]
    if found := named or [it for it in call.guest.containers if name and it.id.startswith(name)]:
        return found[0]
    raise ProgramError(f"{DAEMON} No such container: {name}")


async def _exec(call: Call, args: list[str]) -> int:
    options, words = call.options(
        "ite:w:u:", "interactive tty env= workdir= user=", args=args, mixed=False, status=USAGE
    )
    if len(words) < 2:
        raise ProgramError("docker: 'docker exec' requires at least 2 arguments")
    container = _find(call, words[0])
    if container.status is not None:
        raise ProgramError(f"{DAEMON} container {container.id} is not running")
    environment = container.environment | read_variables(call, options)
    cwd = options.last("-w", "--workdir") or container.spec.workdir
    if not container.jail.files.which(words[1], environment["PATH"], cwd):
        raise ProgramError(f'OCI runtime exec failed: exec: "{words[1]}": executable file not found in $PATH', 127)
    account = read_user(options, container.spec.account)
    async with attached(call, options) as stdio:
        return await (await container.jail.spawn(words[1:], account, environment, cwd, stdio)).wait()


async def _remove(call: Call, args: list[str]) -> None:
    options, names = call.options("fv", "force volumes", args=args, status=USAGE)
    force = options.has("-f", "--force")
    if not names:
        raise ProgramError("docker: 'docker rm' requires at least 1 argument")
    for name in names:
        try:
            container = _find(call, name)
        except ProgramError as missing:
            if not force:
                raise
            await call.print(missing, fd=2)
            continue
        if container.status is None and not force:
            raise ProgramError(f'{DAEMON} cannot remove container "{name}": container is running')
        await container.remove()
        await call.print(name)


async def _stop(call: Call, args: list[str]) -> None:
    options, names = call.options("t:", "time= timeout=", args=args, status=USAGE)
    for container in [_find(call, name) for name in names]:
        container.signal(signal.SIGTERM)
        with suppress(TimeoutError):
            await asyncio.wait_for(container.ended.wait(), int(options.last("-t", "--time", "--timeout") or 10))
        await container.stop()
        await container.ended.wait()
    await call.print(*names)


async def _kill(call: Call, args: list[str]) -> None:
    await _stop(call, ["-t", "0", *args])


async def _ps(call: Call, args: list[str]) -> None:
    options, _ = call.options("aqf:", "all quiet filter= format=", args=args, status=USAGE)
    shown = [c for c in call.guest.containers if c.status is None or options.has("-a", "--all")]
    for wanted in options.all("-f", "--filter"):
        shown = [container for container in shown if _matches_filter(container, wanted)]
    template = options.last("--format") or ("{{.ID}}" if options.has("-q", "--quiet") else None)
    if not template:
        template = "{{.ID}}   {{.Image}}   {{.Status}}   {{.Names}}"
        await call.print("CONTAINER ID   IMAGE   STATUS   NAMES")
    await call.print(*(_format(template, container) for container in shown))


def _matches_filter(container: Container, wanted: str) -> bool:
    key, _, pattern = wanted.partition("=")
    if key == "name":
        return any(re.search(pattern, name) for name in (container.name, f"/{container.name}"))
    if key != "label":
        raise ProgramError("docker: the sandbox filters by name and label only", USAGE)
    label, equals, value = pattern.partition("=")
    return container.spec.labels.get(label) == value if equals else label in container.spec.labels


def _format(template: str, container: Container) -> str:
    running = container.status is None
    fields = {
        ".ID": container.id[:12],
        ".Image": container.spec.image,
        ".Names": container.name,
        ".State": "running" if running else "exited",
        ".Status": "Up" if running else f"Exited ({container.status})",
    }

    def field(action: re.Match[str]) -> str:
        if label := re.fullmatch(r'\.Label "(.*)"', action[1]):
            return container.spec.labels.get(label[1], "")
        if action[1] not in fields:
            raise ProgramError(f"docker: the sandbox does not model {action[0]}")
        return fields[action[1]]

    return re.sub(r"{{\s*(.*?)\s*}}", field, template.replace(r"\t", "\t"))


_COMMANDS: dict[str, Callable[[Call, list[str]], Awaitable[int | None]]] = {
    "exec": _exec,
    "image inspect": _inspect_image,
    "image pull": _pull,
    "image rm": _remove_image,
    "info": _info,
    "kill": _kill,
    "ps": _ps,
    "pull": _pull,
    "rm": _remove,
    "run": _run,
    "stop": _stop,
}
