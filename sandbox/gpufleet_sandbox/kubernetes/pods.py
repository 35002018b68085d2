"""Runs a pod on a node.

Containers whose image is in the sandbox's registry really run. Any other is a placeholder: it runs forever, or succeeds
at once if it is expected to finish.
"""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from subprocess import DEVNULL

from gpufleet_sandbox.errors import report_crash
from gpufleet_sandbox.kubernetes.model import Object
from gpufleet_sandbox.kubernetes.volumes import Claims
from gpufleet_sandbox.nodes.accounts import ROOT
from gpufleet_sandbox.nodes.containers import Container, ContainerSpec
from gpufleet_sandbox.nodes.files import Bind, Files, remove_tree
from gpufleet_sandbox.nodes.guest import Guest
from gpufleet_sandbox.nodes.images import in_registry, repository_name
from gpufleet_sandbox.nodes.rootfs import AMD_SMI, BUG_REPORT, DRI, KFD
from gpufleet_sandbox.nodes.support_files import SANDBOX_DIR, STUB

CUDA_SAMPLE = "cuda-sample"
AMD_GPU = "amd.com/gpu"
_KILLED = 137
_MOUNT_RETRY_SECONDS = 0.5
_PRIVILEGED = frozenset({"IPC_LOCK", "SYS_RESOURCE", "SYSLOG"})
_CONTAINERD_MEMLOCK_KIB = "8192"
# A process in a jail cannot chroot, so this runs the program from under the new root instead.
_CHROOT = """\
#!/bin/sh
export SANDBOX_CHROOT=$1
program=$2
shift 2
case $program in
test) test "$1" "$SANDBOX_CHROOT$2" ;;
/*) exec "$SANDBOX_CHROOT$program" "$@" ;;
*) exec "$SANDBOX_CHROOT/usr/bin/$program" "$@" ;;
esac
"""


@dataclass(frozen=True)
class WaitingState:
    """Why a container is waiting."""

    reason: str
    message: str


def image_name(container: Object) -> str:
    return repository_name(container["image"])


def limits_of(container: Object) -> dict[str, int]:
    """Return a container's limits on extended resources, such as GPUs."""
    return {name: int(n) for name, n in container.get("resources", {}).get("limits", {}).items() if "/" in name}


def variables_of(container: Object) -> dict[str, str]:
    return {entry["name"]: entry.get("value", "") for entry in container.get("env", [])}


class _CannotStartError(Exception):
    pass


class PodRun:
    def __init__(self, pod: Object, guest: Guest, changed: Callable[[], None], claims: Claims) -> None:
        self._claims, self._claim_folders = claims, dict[str, Path]()
        self.pod, self.guest, self._changed = pod, guest, changed
        self.spec = pod["spec"]
        self.containers: dict[str, Container] = {}
        self.rdma_driver, self.fabric_manager = False, True
        self.driver_root: str | None = None
        self._states: dict[str, Object] = {}
        self._folder = guest.folder / "pods" / pod["metadata"]["uid"]
        self._started = f"{datetime.now(UTC):%FT%TZ}"

    async def run(self) -> None:
        try:
            with report_crash(f"running the pod {self.pod['metadata']['name']}"):
                for container in self.spec.get("initContainers", []):
                    if await self._run(container, should_exit=True):
                        return
                should_exit = self.spec["restartPolicy"] != "Always"
                await asyncio.gather(
                    *(self._run(container, should_exit=should_exit) for container in self.spec["containers"])
                )
                await asyncio.Event().wait()
        finally:
            for instance in self.containers.values():
                await instance.remove()

    def clean_up(self) -> None:
        remove_tree(self._folder)

    def log(self, container: str) -> str:
        path = self._folder / f"{container}.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def status(self, waiting: WaitingState | None = None) -> Object:
        """Build the pod's status. With `waiting`, its placeholder containers are reported as waiting."""
        init, main = ([self._status(c) for c in self.spec.get(key, [])] for key in ("initContainers", "containers"))
        if waiting:
            main = [entry | {"ready": False, "started": False, "state": _waiting_status(waiting)} for entry in main]
        codes = [entry["state"].get("terminated", {}).get("exitCode") for entry in (*init, *main)]
        if any(codes[: len(init)]) or None not in codes:
            phase = "Failed" if any(codes) else "Succeeded"
        else:
            reasons = {entry["state"]["waiting"]["reason"] for entry in main if "waiting" in entry["state"]}
            phase = "Pending" if reasons - {"CrashLoopBackOff"} else "Running"
        ready = str(all(entry["ready"] for entry in main))
        address = self.guest.machine.private_ip
        return {
            "phase": phase,
            "hostIP": address,
            "podIP": address,
            "startTime": self._started,
            "initContainerStatuses": init,
            "containerStatuses": main,
            "conditions": [
                {"type": kind, "status": status, "lastTransitionTime": self._started}
                for kind, status in {"PodScheduled": "True", "ContainersReady": ready, "Ready": ready}.items()
            ],
        }

    def _status(self, container: Object) -> Object:
        state = self._states.get(container["name"], {"waiting": {"reason": "ContainerCreating"}})
        running = "running" in state
        fields = {"name": container["name"], "image": container["image"], "imageID": "", "restartCount": 0}
        return fields | {"state": state, "ready": running, "started": running}

    def _set_state(self, container: Object, state: Object) -> None:
        self._states[container["name"]] = state
        self._changed()

    async def _run(self, container: Object, *, should_exit: bool) -> int:
        """Run a container and return its exit code. It is never restarted."""
        try:
            code = await self._exit_code(container, should_exit=should_exit)
        except _CannotStartError as error:
            self._set_state(container, _waiting_status(WaitingState(*error.args)))
            return 1
        policy = self.spec["restartPolicy"]
        from_log = code and container.get("terminationMessagePolicy") == "FallbackToLogsOnError"
        message = self.log(container["name"])[-2048:] if from_log else ""
        if (code and policy != "Never") or not should_exit:
            self._set_state(
                container, _waiting_status(WaitingState("CrashLoopBackOff", message or f"it exited with {code}"))
            )
        else:
            ended = {"exitCode": code, "reason": "Error" if code else "Completed"}
            self._set_state(container, {"terminated": ended | {"message": message}})
        return code

    async def _exit_code(self, container: Object, *, should_exit: bool) -> int:
        image, argv = container["image"], [*container.get("command", []), *container.get("args", [])]
        running = {"running": {"startedAt": self._started}}
        if image.partition("/")[0].endswith(".invalid"):
            raise _CannotStartError("ErrImagePull", f'failed to pull image "{image}": no such host')
        is_sample = image_name(container) == CUDA_SAMPLE
        if not (is_sample or (argv and in_registry(image))):
            if not should_exit:
                self._set_state(container, running)
                await asyncio.Event().wait()
            return 0
        await self.guest.ready()
        self._folder.mkdir(parents=True, exist_ok=True)
        log = self._folder / f"{container['name']}.log"
        if not argv:
            error = await self._cuda_error(container)
            log.write_text(f"Failed to allocate device vector A (error code {error})!\n" if error else "Test PASSED\n")
            return int(bool(error))
        if _mounts_on_node(container):
            return await self._run_on_node(argv, log)
        await self._mount_claims(container)
        instance = self.containers[container["name"]] = self.guest.containers.create(self._container_spec(container))
        if container.get("securityContext", {}).get("privileged"):
            instance.jail.files.write("/usr/local/bin/chroot", _CHROOT, 0o755)
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        try:
            await instance.start(argv, (DEVNULL, output, output))
        finally:
            os.close(output)
        self._set_state(container, running)
        await instance.ended.wait()
        return _KILLED if instance.status is None else instance.status

    async def _run_on_node(self, argv: list[str], log: Path) -> int:
        """Run a container's command on the node itself, since a jail cannot propagate its mounts."""
        for volume in self.spec["volumes"]:
            if volume.get("hostPath", {}).get("type") == "DirectoryOrCreate":
                self.guest.files.mkdir(volume["hostPath"]["path"])
        with log.open("ab") as output:
            stdio = (DEVNULL, output.fileno(), output.fileno())
            process = await self.guest.jail.spawn(argv, ROOT, ROOT.environment, "/", stdio)
        return await process.wait()

    async def _mount_claims(self, container: Object) -> None:
        """Wait until the node can mount each of the pod's claims."""
        for volume in self.spec.get("volumes", []):
            if claim := volume.get("persistentVolumeClaim"):
                where = self.guest, self.pod["metadata"]["namespace"], claim["claimName"]
                while not (folder := await self._claims.folder(*where)):
                    failure = WaitingState("ContainerCreating", f"MountVolume.SetUp failed for {volume['name']}")
                    self._set_state(container, _waiting_status(failure))
                    await asyncio.sleep(_MOUNT_RETRY_SECONDS)
                self._claim_folders[volume["name"]] = folder

    async def _cuda_error(self, container: Object) -> str | None:
        if not _has_gpus(container):
            return "CUDA driver version is insufficient for CUDA runtime version"
        if self.guest.host.hung_driver:
            await asyncio.Event().wait()
        has_fabric = self.fabric_manager and self.guest.host.fabric_manager is not False
        return None if has_fabric else "system not yet initialized"

    def _container_spec(self, container: Object) -> ContainerSpec:
        security = container.get("securityContext", {})
        privileged = security.get("privileged", False)
        granted = privileged or any(name.startswith(("rdma/", "nvidia.com/hostdev")) for name in limits_of(container))
        shared = {"/dev/infiniband": granted and self.rdma_driver, "/dev/shm": self.spec.get("hostIPC")}
        shared |= dict.fromkeys((KFD, DRI), privileged or AMD_GPU in limits_of(container))
        binds = [bind for bind in self.guest.files.binds if shared.get(bind.target)]
        binds += filter(None, map(self._bind, container.get("volumeMounts", [])))
        # Read-only applies to the node's root, and not to what is mounted below it, such as a driver's container.
        below = f"{self.driver_root}/tmp" if self.driver_root else "/dev/shm"
        for root in [bind for bind in binds if bind.source == self._folder / "node-root"]:
            Path(f"{root.source}{below}").mkdir(parents=True, exist_ok=True)
            binds.append(Bind(Path(f"{root.source}{below}"), f"{root.target}{below}"))
        name = self.pod["metadata"]["name"]
        capabilities = _PRIVILEGED if privileged else frozenset(security.get("capabilities", {}).get("add", []))
        # IPC_LOCK exempts a process from containerd's limit, but raising that limit needs SYS_RESOURCE.
        limit = {"SANDBOX_MEMLOCK_SHOWN": _CONTAINERD_MEMLOCK_KIB}
        limit["SANDBOX_MEMLOCK_MAY_RISE"] = "yes" if "SYS_RESOURCE" in capabilities else ""
        return ContainerSpec(
            image=container["image"],
            name=f"k8s_{name}_{container['name']}",
            account=ROOT,
            labels={},
            hostname=None if self.spec.get("hostNetwork") else self.spec.get("hostname", name),
            binds=binds,
            gpus=_has_gpus(container),
            # Pods reach each other as their nodes do.
            host_network=True,
            large_shm=any(bind.target == "/dev/shm" for bind in binds),
            memlock="unlimited" if "IPC_LOCK" in capabilities else _CONTAINERD_MEMLOCK_KIB,
            remove=False,
            init=False,
            workdir=container.get("workingDir", "/"),
            environment=limit | variables_of(container),
            capabilities=capabilities,
        )

    def _bind(self, mount: Object) -> Bind | None:
        volume = next(volume for volume in self.spec["volumes"] if volume["name"] == mount["name"])
        target, writable = mount["mountPath"].rstrip("/"), not mount.get("readOnly")
        if "persistentVolumeClaim" in volume:
            return Bind(self._claim_folders[volume["name"]], target, writable)
        if "emptyDir" in volume:
            (folder := self._folder / "volumes" / volume["name"]).mkdir(parents=True, exist_ok=True)
            return Bind(folder, target, writable)
        if not (host := volume.get("hostPath")):
            return None
        if host["path"] == "/":
            return Bind(self._node_root(), target, writable=False)
        files = self.guest.files
        if not files.exists(host["path"]):
            if host.get("type") in ("File", "Directory") or not files.is_writable(host["path"]):
                raise _CannotStartError("ContainerCreating", f"hostPath type check failed: {host['path']} is missing")
            files.mkdir(host["path"])
        return Bind(files.path(host["path"]), target, writable and files.is_writable(host["path"]))

    def _node_root(self) -> Path:
        """Build the node's / for a hostPath mount. It has only the GPU driver's programs."""
        folder: Path = self._folder / "node-root"
        (folder / "run").mkdir(parents=True, exist_ok=True)
        if self.guest.host.model.amd:
            Files(folder, ()).link(AMD_SMI, STUB)
        if self.driver_root is not None:
            Files(folder, ()).link(f"{self.driver_root}/usr/bin/nvidia-smi", STUB)
            Files(folder, ()).link(f"{self.driver_root}/usr/bin/{BUG_REPORT}", f"{SANDBOX_DIR}/kit/{BUG_REPORT}")
        return folder


def _mounts_on_node(container: Object) -> bool:
    """The API server allows this only in a privileged container."""
    return any(mount.get("mountPropagation") == "Bidirectional" for mount in container.get("volumeMounts", []))


def _has_gpus(container: Object) -> bool:
    return any(name.startswith(("nvidia.com/gpu", "nvidia.com/mig-")) for name in limits_of(container))


def _waiting_status(waiting: WaitingState) -> Object:
    return {"waiting": {"reason": waiting.reason, "message": waiting.message}}
