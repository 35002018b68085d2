"""A cluster and its stack in memory, in virtual time. It holds every order to the truth that only it knows."""

import asyncio
import itertools
from dataclasses import dataclass, field
from datetime import UTC, datetime

from gpufleet.errors import GpufleetError
from gpufleet.findings.model import Finding
from gpufleet.history.store import History
from gpufleet.repair.cures import row_of
from gpufleet.repair.model import NotNowError, OutdatedError, Reading, Settings
from gpufleet.repair.steps import NodeRepair
from gpufleet.state.orders import Repair

EPOCH = 1_800_000_000


@dataclass(frozen=True)
class Fault:
    code: str
    lasts: str = "boot"
    """`boot`, `host`, or `name` for one that the replacement has too."""


@dataclass
class Vm:
    name: str
    id: str
    power: str = "running"
    boot: int = 0
    fault: Fault | None = None
    job_ends: float = 0
    recorded: tuple = ()
    drained: bool = False
    proven: bool = True
    passed_id: str | None = None
    spare: bool = False
    is_set_up: bool = True


@dataclass
class World:
    size: int = 4
    spares: int = 0
    has_scheduler: bool = False
    protected: bool = False
    obstacle: str = ""
    """Pending edits, or a lock."""
    is_cut_off: bool = False
    cloud_repairs: set = field(default_factory=set)
    has_stock: bool = True
    is_stack: bool = True

    def __post_init__(self):
        self._ids = (f"vm-{number}" for number in itertools.count())
        names = [f"n{index}" for index in range(self.size + self.spares)]
        self.vms = {name: Vm(name, next(self._ids), spare=index >= self.size) for index, name in enumerate(names)}
        self.repairs, self.changes, self.harm = [], [], []
        self.revision, self.unfinished, self._lock = 0, False, asyncio.Lock()

    @staticmethod
    def time():
        return EPOCH + asyncio.get_running_loop().time()

    def history(self):
        return History(clock=self.time)

    def strike(self, name, code, lasts="boot", job_seconds=0):
        """Returns the finding with which a watcher would open the incident."""
        vm = self.vms[name]
        vm.job_ends = self.time() + job_seconds
        if code in ("stopped", "deleted"):
            vm.power, vm.job_ends = code, 0
            return Finding.of("node-missing", node=name)
        vm.fault = Fault(code, lasts)
        vm.recorded = (Finding.of(code, node=name),)
        return vm.recorded[0]

    def open(self, history, finding):
        return history.open_incident("train", finding.node, self.vms[finding.node].id, [finding])[0]

    def repair(self, history, incident, **settings):
        self.said = []
        nodes = WorldNodes(self, settings.get("attended", False))
        return NodeRepair(history, nodes, history.incident(incident.id), Settings(**settings), self.said.append)

    def shown(self, vm, *, under_load):
        if not vm.is_set_up:
            return (Finding.of("driver-failed", node=vm.name),)
        found = vm.fault and Finding.of(vm.fault.code, node=vm.name)
        is_plain = found and row_of(found).source == "host" and not row_of(found).intermittent
        return (found,) if found and (under_load or is_plain) else ()

    def is_busy(self, vm):
        return vm.job_ends > self.time()

    def test(self, vm):
        vm.recorded = self.shown(vm, under_load=True)
        return vm.recorded

    def change(self, order):
        vm = self.vms[order.node]
        if vm.power == "running" and not vm.fault:
            self.harm.append(f"{order.action} of the healthy {vm.name}")
        if self.is_busy(vm) and not (vm.fault and row_of(Finding.of(vm.fault.code)).gpu_dead):
            self.harm.append(f"the job on {vm.name} was killed")
        if vm.name in self.cloud_repairs:
            self.harm.append(f"a race with the cloud on {vm.name}")
        self.changes.append((order.action, vm.name))
        outlasted = ("host", "name") if order.action == "reboot" else ("name",)
        vm.fault = vm.fault if vm.fault and vm.fault.lasts in outlasted else None
        vm.power, vm.boot, vm.job_ends = "running", vm.boot + 1, 0
        if order.action == "replace":
            vm.id, vm.recorded, vm.is_set_up, vm.proven = next(self._ids), (), False, False


class WorldNodes:
    """Each `sleep` is a point at which the repair can be killed."""

    def __init__(self, world, approved):
        self.world, self.approved = world, approved

    async def read(self, incident):
        world = self.world
        await asyncio.sleep(1)
        vm = world.vms[incident.node]
        state = {
            "node": vm.name,
            "node_id": vm.id,
            "group_size": len(world.vms),
            "cluster": "train" if world.is_stack else None,
            "cluster_size": world.size,
            "protected": world.protected,
            "can_swap": not vm.spare and any(it.spare and it.proven for it in world.vms.values()),
            "proven": vm.proven,
            "has_lost_its_pass": not vm.proven and vm.passed_id == vm.id,
            "unfinished": world.unfinished,
            "repairs": tuple(world.repairs),
            "own_repairs": tuple(it for it in world.repairs if it.node == vm.name and it.action != "swap"),
            "revision": str(world.revision),
        }
        await asyncio.sleep(2)
        if vm.name in world.cloud_repairs:
            return Reading(**state, cloud_repair="maintenance")
        if vm.power != "running":
            return Reading(**state, power=vm.power, findings=(Finding.of("node-missing", node=vm.name),))
        if world.is_cut_off:
            return Reading(**state, cannot_tell="no connection")
        return Reading(
            **state,
            findings=world.shown(vm, under_load=False),
            recorded=vm.recorded,
            busy=world.is_busy(vm),
            boot_id=f"{vm.id}-{vm.boot}",
            has_scheduler=world.has_scheduler,
        )

    async def test(self, reading):
        async with self.world._lock:
            await asyncio.sleep(10)
            vm = self.world.vms[reading.node]
            if self.world.is_busy(vm) or vm.power != "running":
                raise GpufleetError("its test reached no verdict")
            return self.world.test(vm)

    async def drain(self, reading, reason):
        self.world.vms[reading.node].drained = True
        await asyncio.sleep(1)

    async def resume(self, reading):
        vm = self.world.vms[reading.node]
        if vm.fault:
            self.world.harm.append(f"the bad {vm.name} was given back")
        vm.drained = False
        await asyncio.sleep(1)

    async def update(self, reading, order, begin):
        world = self.world
        async with world._lock:
            await asyncio.sleep(2)
            if reading.revision != str(world.revision):
                raise OutdatedError("changed")
            if world.obstacle:
                raise NotNowError(world.obstacle)
            begin()
            await asyncio.sleep(1)
            world.revision, world.unfinished = world.revision + 1, True
            await asyncio.sleep(1)
            if order and not reading.has_record_of(order):
                await self._carry_out(order)
            await asyncio.sleep(5)
            for vm in world.vms.values():
                vm.is_set_up = True
            await asyncio.sleep(5)
            for vm in world.vms.values():
                if vm.power == "running" and not world.is_busy(vm) and not (vm.proven and vm.name != reading.node):
                    vm.proven = not world.test(vm)
                    vm.passed_id = vm.id if vm.proven else vm.passed_id
            world.revision, world.unfinished = world.revision + 1, False
        return ""

    async def _carry_out(self, order):
        world, vm = self.world, self.world.vms[order.node]
        if order.action == "swap":
            ready = [
                it for it in world.vms.values() if it.spare and it.proven and not it.fault and it.power == "running"
            ]
            if not ready:
                world.unfinished = False
                raise GpufleetError("no spare is ready")
            ready[0].spare, vm.spare, vm.proven = False, True, False
        elif vm.id == order.node_id:
            if order.action == "replace" and not world.has_stock:
                world.unfinished = False
                raise GpufleetError("out of stock")
            world.change(order)
            if order.action == "reboot":
                # A kill here leaves a reboot of which the stack has no record.
                await asyncio.sleep(8)
        vm.proven = False
        at = datetime.fromtimestamp(int(world.time()), UTC)
        fields = order.model_dump(include={"label", "node", "node_id", "action"})
        world.repairs.append(Repair(**fields, at=at, unattended=not self.approved))
        world.revision += 1
