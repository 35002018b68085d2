"""Nebius's VMs: validates requests, and starts and stops the machines."""

import time
from functools import partial
from typing import Literal

from gpufleet_sandbox.clouds import hosts
from gpufleet_sandbox.clouds.nebius import topology
from gpufleet_sandbox.clouds.nebius.accounts import PROJECTS
from gpufleet_sandbox.clouds.nebius.addresses import reserved_id
from gpufleet_sandbox.clouds.nebius.attachments import Attachments, volumes
from gpufleet_sandbox.clouds.nebius.capacity import Capacity, pool
from gpufleet_sandbox.clouds.nebius.errors import ApiError, bad_request, bad_state
from gpufleet_sandbox.clouds.nebius.inventory import MACHINES, RESERVATION, gpu_count
from gpufleet_sandbox.clouds.nebius.nvl_groups import check_room
from gpufleet_sandbox.clouds.nebius.quotas import ALLOCATIONS, CPUS, PREEMPTIBLE_VMS, PUBLIC_ADDRESSES, VMS, Quotas
from gpufleet_sandbox.clouds.nebius.resources import Resources
from gpufleet_sandbox.clouds.nebius.software import image_of
from gpufleet_sandbox.clouds.nebius.state import Call, Json, State, body
from gpufleet_sandbox.clouds.nebius.vm_checks import check_vm, find_subnet, reservation_policy
from gpufleet_sandbox.clouds.nebius.vpc import Rules, interface
from gpufleet_sandbox.nodes.machine import Machine
from gpufleet_sandbox.store import Record


class Vms(Resources):
    """A VM's data also has its `network`, its addresses, and the `fabrics` that it may be placed on."""

    kind = "vm"
    service = "compute.v1.InstanceService"

    def __init__(
        self, state: State, quotas: Quotas, capacity: Capacity, rules: Rules, attachments: Attachments
    ) -> None:
        super().__init__(state, quotas)
        self._context = state.context
        self._capacity = capacity
        self._rules = rules
        self._attachments = attachments
        self._by_address = {(vm.data["network"], vm.data["private_ip"]): vm for vm in state.table("vm").values()}
        state.methods |= {f"{self.service}/Start": self._start, f"{self.service}/Stop": self._stop}
        state.actions |= {"start vm": self.finish_create, "stop vm": self._finish_stop}

    async def resume(self) -> None:
        for vm in self.state.table("vm").values():
            if body(vm)["status"]["state"] == "RUNNING":
                await self._context.machines.resume(self.machine(vm))

    def make(self, project: str, request: Json) -> Record:
        if "spec" not in request:
            raise bad_request("spec", "value is required")
        spec = request["spec"]
        fabrics, subnet = check_vm(self.state, project, spec)
        check_room(self.state, project, spec)
        # The call fails if the quota is already too small. VMs that race for the last of it fail in their operations.
        uses = self._uses(request, self._reserved_fabric(project, spec, fabrics) is not None)
        self.quotas.check(project, {**uses, **self._attachments.check(project, spec)})
        vm = self.add(project, request, {"state": "STOPPED", "reconciling": True}, {})
        network, cidr = (
            body(subnet)["spec"]["network_id"],
            body(subnet)["status"]["ipv4_private_pools"][-1]["cidrs"][-1],
        )
        private_ip = self._context.private_address(network + cidr, cidr)
        vm.data |= {"network": network, "fabrics": fabrics, "private_ip": private_ip, "public_ip": None}
        self._by_address[network, private_ip] = vm
        self._attachments.add_all(vm)
        return vm

    def change(self, record: Record, spec: Json) -> None:
        """Update a VM. Only its security groups and its volumes can change."""
        if _unchangeable(spec) != _unchangeable(body(record)["spec"]):
            super().change(record, spec)
        find_subnet(self.state, record.data["project"], spec)
        self._attachments.change(record, spec)
        is_running = body(record)["status"]["state"] == "RUNNING"
        self.state.set_status(record, state="UPDATING" if is_running else "STOPPED", reconciling=True)

    async def finish_update(self, record_id: str) -> None:
        vm = self.state.find("vm", record_id)
        if is_running := body(vm)["status"]["state"] == "UPDATING":
            await self._context.machines.resume(self.machine(vm))
        self._finish_transition(vm, "RUNNING" if is_running else "STOPPED", body(vm)["status"]["reservation_id"])

    def users(self, record: Record) -> list[str]:
        return []

    def create_seconds(self) -> float:
        return self._context.boot_seconds

    def is_listed(self, record: Record) -> bool:
        return not (self._context.has_fault("late-listing") and "network_interfaces" not in body(record)["status"])

    def listed(self, call: Call) -> list[Json]:
        for vm in self.state.table("vm").values():
            event_id, _ = self.maintenance_of(vm) or ("", None)
            body(vm)["status"]["maintenance_event_id"] = event_id
        return super().listed(call)

    def maintenance_of(self, vm: Record) -> tuple[str, float] | None:
        """Return the id and the deadline of a VM's maintenance event."""
        due = self._maintenance_at(vm, vm.data["host"]) if "host" in vm.data else None
        return None if due is None else (vm.id.replace("computeinstance", "computemaintenance"), due or time.time())

    def _maintenance_at(self, vm: Record, host: str) -> float | None:
        return self._context.maintenance_at(partial(self.machine, vm), host)

    async def finish_create(self, record_id: str) -> None:
        vm = self.state.find("vm", record_id)
        before = vm.data["uses"]
        try:
            reservation = self._place(vm)
        except ApiError:
            self.state.use(vm, before)
            self._finish_transition(vm, "STOPPED")
            raise
        if "public_ip_address" in interface(vm):
            vm.data["public_ip"] = vm.data["public_ip"] or self._context.public_address()
        # A stop and a start is how a VM leaves a host that is due for maintenance.
        hosts.place(self._context.store, vm, lambda host: self._maintenance_at(vm, host) is not None)
        await self._context.machines.boot(self.machine(vm))
        self._finish_transition(vm, "RUNNING", reservation)

    async def finish_delete(self, record_id: str) -> None:
        vm = self.state.find("vm", record_id)
        await self._context.machines.remove(record_id)
        await self._attachments.remove_all(vm)
        self._by_address.pop((vm.data["network"], vm.data["private_ip"]), None)
        self.state.drop(vm)

    def _start(self, call: Call) -> Json:
        return self.state.start(
            "start", self._begin_transition(call, "STOPPED", "STARTING"), call, self.create_seconds()
        )

    def _stop(self, call: Call) -> Json:
        return self.state.start("stop", self._begin_transition(call, "RUNNING", "STOPPING"), call)

    def _begin_transition(self, call: Call, before: str, during: str) -> Record:
        vm = self.target(call)
        self.state.check_idle(vm)
        if body(vm)["status"]["state"] != before:
            raise bad_state(vm.id, f"the instance is not {before}")
        # The spec says whether it should be stopped, so an update that left the field out would start it.
        spec = {field: value for field, value in body(vm)["spec"].items() if field != "stopped"}
        body(vm)["spec"] = spec | ({"stopped": True} if during == "STOPPING" else {})
        self.state.set_status(vm, state=during, reconciling=True)
        return vm

    async def _finish_stop(self, record_id: str) -> None:
        vm = self.state.find("vm", record_id)
        await self._context.machines.halt(record_id)
        is_reserved = reserved_id(body(vm)["spec"])
        if not (is_reserved or interface(vm).get("public_ip_address", {}).get("static")):
            vm.data["public_ip"] = None
        # A stopped VM releases its GPUs, but still counts against the other quotas.
        kept = {name: vm.data["uses"].get(name, 0) for name in (VMS, PREEMPTIBLE_VMS, CPUS, ALLOCATIONS)}
        self.state.use(vm, kept | {PUBLIC_ADDRESSES: int(bool(vm.data["public_ip"] and not is_reserved))})
        self._finish_transition(vm, "STOPPED")

    def _finish_transition(self, vm: Record, state: str, reservation: str = "") -> None:
        spec = interface(vm)
        shown = {"name": spec["name"], "ip_address": {"address": f"{vm.data['private_ip']}/32"}}
        if vm.data["public_ip"]:
            shown["public_ip_address"] = {"address": f"{vm.data['public_ip']}/32", **spec["public_ip_address"]}
        shown["security_groups"] = spec.get("security_groups", [])
        # A stopped VM is on no host.
        placed = {"path": topology.path(vm)} if state == "RUNNING" and topology.gpu_cluster(vm) else None
        status = {"network_interfaces": [shown], "reservation_id": reservation, "infiniband_topology_path": placed}
        self.state.set_status(vm, state=state, reconciling=False, **status)

    def _uses(self, message: Json, reserved: bool) -> dict[str, int]:
        spec, preset = message["spec"], message["spec"]["resources"]["preset"]
        gpus = gpu_count(preset)
        public = int("public_ip_address" in spec["network_interfaces"][0] and not reserved_id(spec))
        # A Kubernetes node has a range for its pods too.
        private = 2 if "mk8s-node-group-id" in message["metadata"].get("labels", {}) else 1
        uses = {PUBLIC_ADDRESSES: public, ALLOCATIONS: private + public}
        if not gpus:
            return uses | {VMS: 1, CPUS: int(preset.partition("vcpu")[0])}
        if "preemptible" in spec:
            return uses | {PREEMPTIBLE_VMS: 1}
        return uses | {VMS: 1, RESERVATION.id if reserved else MACHINES[spec["resources"]["platform"]].quota: gpus}

    def _reserved_fabric(self, project: str, spec: Json, fabrics: list[str]) -> str | None:
        """Find a fabric on which a reservation that the VM may use has room for it."""
        if "preemptible" in spec or reservation_policy(spec) == "FORBID":
            return None
        free = partial(self._capacity.reserved_gpus, PROJECTS[project].tenant, spec["resources"]["platform"])
        return next((fabric for fabric in fabrics if free(fabric) >= gpu_count(spec["resources"]["preset"])), None)

    def _place(self, vm: Record) -> str:
        """Allocate GPUs to the VM, and return the id of the reservation that they came from, if any."""
        project, spec = vm.data["project"], body(vm)["spec"]
        platform, gpus = spec["resources"]["platform"], gpu_count(spec["resources"]["preset"])
        self.state.use(vm, {})
        reserved = self._reserved_fabric(project, spec, vm.data["fabrics"]) is not None
        uses = self._uses(body(vm), reserved)
        self.quotas.check(project, uses)
        if gpus and not reserved:
            free = partial(self._capacity.free_gpus, platform, PROJECTS[project].region)
            fabric = max(vm.data["fabrics"], key=free)
            if (
                reservation_policy(spec) == "STRICT"
                or free(fabric) < gpus
                or self._context.has_node_fault("out-of-stock", vm)
            ):
                raise ApiError("NotEnoughResources", "VM schedule timeout, most likely due to insufficient hardware")
            uses[pool(platform, fabric)] = gpus
        self.state.use(vm, uses)
        return RESERVATION.id if reserved else ""

    def machine(self, vm: Record) -> Machine:
        spec = body(vm)["spec"]
        partition = topology.gpu_cluster(vm)
        return Machine(
            id=vm.id,
            name=vm.name,
            hostname=spec.get("hostname", vm.id),
            host=hosts.host_of(vm),
            board=MACHINES[spec["resources"]["platform"]].board(spec["resources"]["preset"], bool(partition)),
            image=image_of(self.state, vm),
            network=vm.data["network"],
            private_ip=vm.data["private_ip"],
            public_ip=vm.data["public_ip"],
            partition=partition,
            admits=partial(self._allows, vm, "ingress"),
            may_reach=partial(self._allows, vm, "egress"),
            cloud_init=spec.get("cloud_init_user_data"),
            volumes=volumes(vm),
            leaf=topology.leaf(vm),
            rack=spec.get("nvl_instance_group_id") or vm.id,
        )

    def _allows(self, vm: Record, direction: Literal["ingress", "egress"], address: str, port: int) -> bool:
        return self._rules.allows(vm, direction, address, self._by_address.get((vm.data["network"], address)), port)


def _unchangeable(spec: Json) -> Json:
    """Return a spec without the parts that the sandbox can update."""
    interfaces = [each | {"security_groups": None} for each in spec.get("network_interfaces", [])]
    return spec | dict.fromkeys(("boot_disk", "secondary_disks", "filesystems")) | {"network_interfaces": interfaces}
