"""What the clouds' managed Kubernetes services have in common: keeping each node group at its target size."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Self

from gpufleet_sandbox.clouds.operations import OperationError, Operations
from gpufleet_sandbox.context import CloudContext
from gpufleet_sandbox.kubernetes.control_planes import ControlPlane
from gpufleet_sandbox.kubernetes.model import Cluster, Worker
from gpufleet_sandbox.nodes.machine import Machine
from gpufleet_sandbox.store import Record

CLUSTER, GROUP = "control-plane", "node-group"
TICK_SECONDS = 0.1
RETRY_SECONDS = 1
REFILL_SECONDS = 1
"""How long a group takes to notice that a VM was deleted."""
NVIDIA_SOFTWARE = ["driver", "toolkit", "device-plugin", "rdma"]


@dataclass(frozen=True)
class NodeTemplate:
    """What a group's new nodes are created from. An existing node keeps the template that it was created from."""

    version: str
    labels: dict[str, str]
    taints: list[dict[str, str]]
    cpus: int
    memory_gb: int
    preinstalled: list[str] = field(default_factory=list)
    build: Any = None
    """The settings whose change makes the cloud replace the nodes."""


class NodeGroupController(ABC):
    """Creates and removes the VMs of node groups.

    A group's data has its `cluster`, a `target` count, its `nodes` by VM id, and the last `error` from creating one.
    """

    cloud: ClassVar[str]
    removes_surplus: ClassVar[bool] = True
    maintenance_condition: ClassVar[str | None] = None

    def __init__(self, context: CloudContext, operations: Operations) -> None:
        self.context = context
        self.clusters = context.store.table(self.cloud, CLUSTER)
        self.groups = context.store.table(self.cloud, GROUP)
        self.planes: dict[str, ControlPlane] = {}
        self._operations = operations
        self._vms = context.store.table(self.cloud, "vm")
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._last_attempt: dict[str, float] = {}
        self._lost_at: dict[str, float] = {}

    @abstractmethod
    def cluster_spec(self, cluster: Record) -> Cluster: ...

    @abstractmethod
    def node_template(self, group: Record) -> NodeTemplate: ...

    @abstractmethod
    async def launch(self, group: Record) -> Record:
        """Boot one more VM, or raise OperationError and leave none behind."""

    @abstractmethod
    async def destroy(self, vm_id: str) -> None: ...

    @abstractmethod
    def machine(self, vm: Record) -> Machine: ...

    @abstractmethod
    def update_status(self, group: Record) -> None:
        """Update the status that the cloud's API reports for the group."""

    async def surplus_node(self, group: Record) -> str:
        """Choose a node to remove.

        Unless the cloud documents a rule, it is the oldest, even if busy or not cordoned.
        """
        return str(next(iter(group.data["nodes"])))

    def heal(self, vm: Record) -> None:  # noqa: B027
        """Start a VM that has stopped, if the cloud's groups do."""

    def vm_labels(self, vm: Record) -> dict[str, str]:
        return {}

    async def __aenter__(self) -> Self:
        for cluster in self.clusters.values():
            await self.start(cluster)
        for group in self.groups.values():
            for vm_id in group.data["nodes"].keys() & self._vms.keys():
                await self.join(group, vm_id)
        self._refilling = asyncio.create_task(self._refill_forever())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._refilling.cancel()
        with suppress(asyncio.CancelledError):
            await self._refilling

    async def start(self, cluster: Record) -> ControlPlane:
        self.planes[cluster.id] = await self.context.kubernetes.start(self.cluster_spec(cluster))
        return self.planes[cluster.id]

    def groups_of(self, cluster_id: str) -> list[Record]:
        return [group for group in self.groups.values() if group.data["cluster"] == cluster_id]

    async def join(self, group: Record, vm_id: str) -> None:
        vm, template = self._vms[vm_id], NodeTemplate(**group.data["nodes"][vm_id])
        worker = Worker(
            self.machine(vm),
            labels=template.labels | self.vm_labels(vm),
            taints=tuple(template.taints),
            cpus=template.cpus,
            memory_gb=template.memory_gb,
            version=template.version,
            preinstalled=frozenset(template.preinstalled),
            provider_id=f"{self.cloud}://{vm_id}",
            maintenance_condition=self.maintenance_condition,
        )
        await self.planes[group.data["cluster"]].add_node(worker)

    async def reconcile(self, group: Record) -> None:
        async with self._locks[group.id]:
            if group.id not in self.groups:
                return
            nodes, wanted = group.data["nodes"], self.node_template(group)
            for vm_id in nodes.keys() - self._vms.keys():
                await self._remove(group, vm_id)
            while self.removes_surplus and len(nodes) > group.data["target"]:
                await self._remove(group, await self.surplus_node(group))
            group.data["error"] = None
            try:
                await self._fill(group, wanted)
                for vm_id in [vm_id for vm_id, template in nodes.items() if template["build"] != wanted.build]:
                    await self._remove(group, vm_id)
                    await self._fill(group, wanted)
            except OperationError as error:
                group.data["error"] = {"code": error.code, "message": error.message}
            self._last_attempt[group.id] = time.monotonic()
            self.update_status(group)
            self.context.store.put(group)

    async def empty(self, group: Record) -> None:
        async with self._locks[group.id]:
            for vm_id in list(group.data["nodes"]):
                await self._remove(group, vm_id)
            group.data["target"] = 0

    async def stop(self, cluster_id: str) -> None:
        self.planes.pop(cluster_id, None)
        await self.context.kubernetes.delete(cluster_id)

    async def _fill(self, group: Record, wanted: NodeTemplate) -> None:
        while len(group.data["nodes"]) < group.data["target"]:
            vm = await self.launch(group)
            group.data["nodes"][vm.id] = asdict(wanted)
            self.context.store.put(group)
            await self.join(group, vm.id)

    async def _remove(self, group: Record, vm_id: str) -> None:
        await self.planes[group.data["cluster"]].remove_node(vm_id)
        if vm_id in self._vms:
            await self.destroy(vm_id)
        del group.data["nodes"][vm_id]
        self.context.store.put(group)

    def _note_lost(self, group: Record, lost: set[str]) -> float:
        """Return when the group will have noticed these VMs, and booted their replacements."""
        for vm_id in lost:
            self.planes[group.data["cluster"]].lose_node(vm_id)
            self._lost_at.setdefault(vm_id, time.monotonic())
        return max((self._lost_at[vm_id] + REFILL_SECONDS + self.context.boot_seconds for vm_id in lost), default=0)

    async def _refill_forever(self) -> None:
        """Replace missing nodes, and keep retrying while there is no stock."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for group in list(self.groups.values()):
                present = group.data["nodes"].keys() & self._vms.keys()
                for vm_id in present:
                    self.heal(self._vms[vm_id])
                if self._note_lost(group, group.data["nodes"].keys() - present) > time.monotonic():
                    continue
                needs_nodes = len(present) < max(group.data["target"], len(group.data["nodes"]))
                backing_off = (
                    group.data.get("error") and time.monotonic() < self._last_attempt.get(group.id, 0) + RETRY_SECONDS
                )
                if needs_nodes and not backing_off and not self._operations.is_busy(group.id):
                    await self.reconcile(group)


def minor(version: str) -> tuple[int, ...]:
    """Return the major and minor numbers of a version."""
    return tuple(int(number) for number in version.split("-")[0].split(".")[:2])


def effect_name(constant: str) -> str:
    """Convert a taint effect such as NO_SCHEDULE to NoSchedule."""
    return constant.title().replace("_", "")
