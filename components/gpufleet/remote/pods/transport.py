"""A transport that starts one pod on each node, and runs every script in it with exec."""

import asyncio
import codecs
import json
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from gpufleet.concurrency import cancel_and_wait, run_concurrently
from gpufleet.errors import Unreachable
from gpufleet.kube.api import Api, Object
from gpufleet.kube.nodes import KubeNode
from gpufleet.kube.pods import pod_path
from gpufleet.remote.bash import WIND_DOWN_SECONDS, with_stop_pipe
from gpufleet.remote.discovery import nccl_input_files
from gpufleet.remote.pods.batch import GIVES_WAY, open_batch
from gpufleet.remote.transport import Lines, Node, OnLine, collect, sending
from gpufleet.spec.sharing import WHOLE_GPU
from gpufleet.spec.task import Mount

if TYPE_CHECKING:
    from aiohttp import ClientWebSocketResponse

PULL_SECONDS = 1200
LEASE_SECONDS = 300
_LEASE = "/dev/shm/.gpufleet-lease"
RENEW_LEASE = f"echo renewed >{_LEASE}"
_STDIN, _STDOUT, _STATUS, _RESIZE = b"\0", b"\1", b"\3", b"\4"
_CHUNK = 2**15
_HOST_DEVICES = ("nvidia.com/hostdev", "vpc.amazonaws.com/efa")


@dataclass(frozen=True)
class Workload:
    image: str
    """It must have bash."""
    gpus: int | None = None
    """How many of each node's GPUs it takes. By default, all."""
    shm_size_gb: float | None = None
    mounts: Sequence[Mount] = ()
    privileged: bool = False
    rdma: bool = True
    """A pod with all of a node's GPUs gets its InfiniBand devices, by being privileged if no plugin offers them."""
    kernel_log: bool = False
    """Lets such a pod run `dmesg`, if the cluster admits that."""
    on_host: bool = False
    """Uses the node's network and skips the scheduler, so it starts on a full or cordoned node and evicts nothing."""
    gives_way: bool = False
    """The scheduler ends it for any other pod."""
    env: Mapping[str, str] = field(default_factory=dict)
    """It shows in the pod's spec, so it is not for secrets."""
    claims: Mapping[str, str] = field(default_factory=dict)
    """The names of PersistentVolumeClaims in its namespace, by mount point."""


@asynccontextmanager
async def open_pods(
    api: Api, nodes: Sequence[KubeNode], workload: Workload, timeout: float = PULL_SECONDS, namespace: str | None = None
) -> AsyncIterator["Pods"]:
    async with open_batch(api, GIVES_WAY if workload.gives_way else "run", namespace) as batch:
        # A pod without RDMA devices is privileged, and so asks for no capability.
        if workload.kernel_log and (sample := next(filter(_rdma_devices, nodes), None)):
            workload = replace(workload, kernel_log=await batch.admits(sample, pod_spec(sample, workload)))
        started = await batch.start([(node, pod_spec(node, workload)) for node in nodes], timeout)
        ids = {node.name: node.id for node in nodes}
        pods = Pods(api, dict(zip(ids, started, strict=True)), ids)
        renewing = asyncio.create_task(pods.renew_leases())
        try:
            yield pods
        finally:
            await cancel_and_wait([renewing])


def pod_spec(node: KubeNode, workload: Workload) -> Object:
    resource, offered = next(iter(node.gpu_resources.items()), (WHOLE_GPU, 0))
    gpus = offered if workload.gpus is None else workload.gpus
    # A privileged pod sees every GPU, so RDMA may make a pod privileged only if it has them all.
    needs_rdma = workload.rdma and 0 < gpus == offered and not node.shared
    devices = _rdma_devices(node) if needs_rdma else {}
    capabilities = ["IPC_LOCK", "SYS_RESOURCE", *(["SYSLOG"] if workload.kernel_log else [])]
    security: Object = {"capabilities": {"add": capabilities}} if needs_rdma else {}
    if workload.privileged or (needs_rdma and not devices):
        security = {"privileged": True}
    shm = {"medium": "Memory"} | ({"sizeLimit": f"{workload.shm_size_gb * 1024:.0f}Mi"} if workload.shm_size_gb else {})
    volumes: list[Object] = [{"name": "shm", "emptyDir": shm}]
    mounts: list[Object] = [{"name": "shm", "mountPath": "/dev/shm"}]
    for number, mount in enumerate(workload.mounts):
        volumes.append({"name": f"host-{number}", "hostPath": {"path": mount.source}})
        mounts.append({"name": f"host-{number}", "mountPath": mount.target, "readOnly": mount.read_only})
    for path, claim in workload.claims.items():
        volumes.append({"name": f"claim-{claim}", "persistentVolumeClaim": {"claimName": claim}})
        mounts.append({"name": f"claim-{claim}", "mountPath": path})
    # If gpufleet is killed, the pod ends and frees its GPUs within two leases.
    hold = f"trap exit TERM; while : >{_LEASE}; sleep {LEASE_SECONDS} & wait $!; [ -s {_LEASE} ]; do :; done"
    container = {
        "name": "main",
        "image": workload.image,
        "command": ["bash", "-c", hold],
        "resources": {"limits": ({resource: gpus} if gpus else {}) | devices},
        "env": [{"name": name, "value": value} for name, value in workload.env.items()],
        "securityContext": security,
        "volumeMounts": mounts,
    }
    # NCCL's messages then name the node.
    hostname = re.sub("[^a-z0-9]", "-", node.name)[:63].strip("-")
    spec = {"hostname": hostname, "containers": [container], "volumes": volumes}
    on_host = {"nodeName": node.name, "hostNetwork": True, "tolerations": [{"operator": "Exists"}]}
    return spec | on_host if workload.on_host else spec


def nccl_mounts(nccl_env: Mapping[str, str]) -> list[Mount]:
    """Returns mounts for the node's files that NCCL's settings name."""
    # Mounting a missing file would leave a folder in its place, so its folder is mounted, unless that is top-level.
    paths = [file.parent if len(file.parents) > 2 else file for file in map(PurePosixPath, nccl_input_files(nccl_env))]
    return [Mount(source=path, target=path, read_only=True) for path in dict.fromkeys(map(str, paths))]


def _rdma_devices(node: KubeNode) -> dict[str, int]:
    """Requests all host devices, which are the adapters, or else one of each shared device."""
    offered = node.allocatable
    adapters = {name: offered[name] for name in _HOST_DEVICES if name in offered}
    return adapters or {name: 1 for name in offered if name.startswith("rdma/")}


class Pods:
    def __init__(self, api: Api, started: Mapping[str, Object | str], ids: Mapping[str, str]) -> None:
        self._api = api
        self.problems = {name: why for name, why in started.items() if isinstance(why, str)}
        """The nodes whose pod did not start, each with the reason. They are not among `nodes`."""
        self._pods = {name: pod for name, pod in started.items() if not isinstance(pod, str)}
        self.nodes = {name: Node(ids.get(name), pod["status"].get("podIP")) for name, pod in self._pods.items()}

    async def stream(self, node: str, script: str, on_line: OnLine, lines: Lines | None = None) -> int:
        decoder, partial_line = codecs.getincrementaldecoder("utf-8")("replace"), ""

        def on_output(data: bytes) -> None:
            nonlocal partial_line
            *whole, partial_line = (partial_line + decoder.decode(data)).split("\n")
            for line in whole:
                on_line(f"{line}\n")

        async def send(text: str) -> None:
            data = text.encode()
            for start in range(0, len(data), _CHUNK):
                await link.send_bytes(_STDIN + data[start : start + _CHUNK])

        link = await self._api.execute(pod_path(self._pods[node]), ["bash", "-s"])
        try:
            await send("exec 2>&1; ulimit -l unlimited 2>/dev/null\n" + with_stop_pipe(script))
            async with sending(lines, send):
                return await _read(link, node, on_output)
        except asyncio.CancelledError:
            partial_line = ""
            # This protocol cannot close the input alone, but an empty line also stops the script.
            with suppress(OSError, Unreachable):
                async with asyncio.timeout(WIND_DOWN_SECONDS):
                    await send("\n\n")
                    await _read(link, node, lambda _: None)
            raise
        except ConnectionError as error:
            raise Unreachable(f"lost the connection to the pod on {node}: {error}") from None
        finally:
            if partial_line:
                on_line(partial_line)
            await link.close()

    async def attach(self, node: str, command: Sequence[str]) -> int:
        # Windows has no termios.
        from gpufleet.remote.terminal import raw_terminal, show, terminal_size, terminal_type

        outgoing = asyncio.Queue[bytes]()

        def resize() -> None:
            width, height = terminal_size()
            outgoing.put_nowait(_RESIZE + json.dumps({"Width": width, "Height": height}).encode())

        async def send() -> None:
            while True:
                await link.send_bytes(await outgoing.get())

        resize()
        link = await self._api.execute(
            pod_path(self._pods[node]), ["env", f"TERM={terminal_type()}", *command], tty=True
        )
        sender = asyncio.create_task(send())
        try:
            with raw_terminal(lambda keys: outgoing.put_nowait(_STDIN + keys), resize):
                return await _read(link, node, show)
        finally:
            await cancel_and_wait([sender])
            await link.close()

    async def renew_leases(self) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 5)
            await run_concurrently(
                collect(node, partial(self.stream, node, RENEW_LEASE), LEASE_SECONDS / 5) for node in self.nodes
            )


async def _read(link: "ClientWebSocketResponse", node: str, on_output: Callable[[bytes], None]) -> int:
    """Passes on a command's output until it ends, and returns its exit status."""
    ending = b""
    async for message in link:
        if not isinstance(message.data, bytes):
            continue
        channel, data = message.data[:1], message.data[1:]
        if channel == _STDOUT:
            on_output(data)
        elif channel == _STATUS:
            ending += data
    status = json.loads(ending or "{}")
    if status.get("status") == "Success":
        return 0
    if status.get("reason") == "NonZeroExitCode":
        return int(status["details"]["causes"][0]["message"])
    raise Unreachable(f"lost the pod on {node}: {status.get('message', 'the connection closed')}")
