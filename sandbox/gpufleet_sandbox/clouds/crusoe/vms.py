"""Crusoe's VMs: validates requests, and starts and stops the machines."""

import time
from functools import partial
from uuid import uuid4

from gpufleet_sandbox.boards.profiles import RACK_NODES
from gpufleet_sandbox.clouds import hosts
from gpufleet_sandbox.clouds.crusoe.capacity import Capacity, quota_use
from gpufleet_sandbox.clouds.crusoe.inventory import FABRICS, NVLINK_DOMAINS, RESERVATION, TYPES
from gpufleet_sandbox.clouds.crusoe.networking import Networking, default_subnet
from gpufleet_sandbox.clouds.crusoe.requests import Adapter, NewVm, VmChange
from gpufleet_sandbox.clouds.crusoe.software import CUSTOM_IMAGES, IMAGES, image_tags
from gpufleet_sandbox.clouds.crusoe.state import ApiError, Json, State, bad_request, fixed_id, timestamp
from gpufleet_sandbox.clouds.crusoe.storage import Storage, os_disk, volumes_of
from gpufleet_sandbox.clouds.deletion_lag import LAG_SECONDS
from gpufleet_sandbox.clouds.operations import OperationError
from gpufleet_sandbox.fabric.leaves import leaf_of
from gpufleet_sandbox.nodes.machine import Machine
from gpufleet_sandbox.store import Record

RUNNING = "STATE_RUNNING"
STOPPED = "STATE_SHUTOFF"


class Vms:
    def __init__(self, state: State, capacity: Capacity, networking: Networking, storage: Storage) -> None:
        self._state = state
        self._context = state.context
        self._capacity = capacity
        self._networking = networking
        self._storage = storage
        state.actions |= {"create vm": self.place, "delete vm": self.drop, "stop vm": self._stop}
        state.actions |= {"start vm": self._start, "reset vm": self._reset, "update vm": self._get_body}

    async def resume(self) -> None:
        for vm in self._state.records("vm"):
            if vm.data["body"]["state"] == RUNNING:
                await self._context.machines.resume(self.machine(vm))

    def create(self, project: str, request: NewVm) -> Json:
        return self._state.start("create vm", self.add(project, request), self._context.boot_seconds)

    def add(self, project: str, request: NewVm, *, is_public: bool = True) -> Record:
        """Only a node pool can ask for a VM with no public address."""
        if request.type not in TYPES:
            raise bad_request(f"unknown VM type {request.type}")
        self._state.check_name("vm", project, request.name)
        self._capacity.check_quota(project, quota_use(request.type))
        interface = request.network_interfaces[0]
        subnet_id = interface.subnet or default_subnet(project, request.location)
        subnet = self._state.find("subnet", subnet_id, project).data["body"]
        if subnet["location"] != request.location:
            raise bad_request("the subnet is in another location")
        partition, fabric = self.partition(project, request.type, request.location, request.host_channel_adapters)
        self._check_rack(request)
        internal = {
            "image": _image(request),
            "key": request.ssh_public_key,
            "script": request.startup_script,
            "reservation": self._reservation(request),
            "network": subnet["vpc_network_id"],
            "subnet": subnet_id,
            "private_ip": self._context.private_address(subnet_id, subnet["cidr"]),
            "public_ip": self._context.public_address() if is_public else None,
        }
        public = {"id": str(uuid4()), "address": internal["public_ip"], "type": interface.ips[0].public_ipv4.type}
        addresses = {"private_ipv4": {"address": internal["private_ip"]}} | (
            {"public_ipv4": public} if is_public else {}
        )
        disks = [os_disk(request.name, request.location)]
        body = request.model_dump(include={"name", "type", "location", "maintenance_policy", "nvlink_domain_id"}) | {
            "project_id": project,
            "state": "STATE_DEFINING",
            "billing_type": "On-demand",
            # The vendor's Terraform provider finds this empty even when the reservation lists the VM.
            "reservation_id": "",
            "created_at": timestamp(),
            "updated_at": timestamp(),
            "disks": self._storage.with_attached(project, request.location, disks, request.disks),
            "host_channel_adapters": _adapters(request.type, partition, fabric),
            "network_interfaces": [
                {
                    "id": str(uuid4()),
                    "name": "ens7",
                    "network": subnet["vpc_network_id"],
                    "subnet": subnet_id,
                    "interface_type": "ethernet",
                    "mac_address": uuid4().bytes[:6].hex(":"),
                    "external_dns_name": "",
                    "ips": [addresses],
                }
            ],
        }
        vm = self._state.add(
            "vm", project, body, by_user=True, partition=partition, fabric=fabric, placed=False, **internal
        )
        self._storage.set_attached(vm.data["body"], attached=True)
        return vm

    def delete(self, vm: Record) -> Json:
        if time.time() < vm.data.get("stopped_at", 0) + LAG_SECONDS:
            raise ApiError(409, "conflict", f"{vm.name} is still stopping")
        reply = self._state.start("delete vm", vm)
        self._set_state(vm, "STATE_DELETING")
        return reply

    def change(self, vm: Record, request: VmChange) -> Json:
        body = vm.data["body"]
        if request.action == "STOP":
            return self._state.start("stop vm", vm)
        if request.action == "RESET":
            if body["state"] != RUNNING:
                raise bad_request("the VM must be running")
            # Nothing says that its state changes meanwhile.
            return self._state.start("reset vm", vm, self._context.boot_seconds)
        if body["state"] != STOPPED:
            raise bad_request("the VM must be stopped")
        if request.action == "START":
            reply = self._state.start("start vm", vm, self._context.boot_seconds)
            self._set_state(vm, "STATE_DEFINING")
            return reply
        adapters = request.host_channel_adapters
        partition, fabric = self.partition(vm.data["project"], body["type"], body["location"], adapters)
        reply = self._state.start("update vm", vm)
        vm.data |= {"partition": partition, "fabric": fabric}
        body["host_channel_adapters"] = _adapters(body["type"], partition, fabric)
        self._context.store.put(vm)
        return reply

    def partition(
        self, project: str, machine_type: str, location: str, adapters: list[Adapter]
    ) -> tuple[str | None, str | None]:
        partition = (adapters[0].transport_partition_id or adapters[0].ib_partition_id) if adapters else None
        if not TYPES[machine_type].nics:
            if partition:
                raise bad_request("this VM type has no InfiniBand")
            return None, None
        if not partition:
            raise bad_request("infiniband partition ID is required for this VM type")
        fabric = self._state.find("partition", partition, project).data["body"]["ib_network_id"]
        if FABRICS[fabric].location != location:
            raise bad_request("the IB partition is in another location")
        return partition, fabric

    def _check_rack(self, request: NewVm) -> None:
        if not (domain := request.nvlink_domain_id):
            return
        if domain not in NVLINK_DOMAINS or "-nvl-" not in request.type:
            raise bad_request("no such NVLink domain for this VM type")
        if sum(vm.data["body"].get("nvlink_domain_id") == domain for vm in self._state.records("vm")) >= RACK_NODES:
            raise bad_request("the NVLink domain has no available nodes")

    def _reservation(self, request: NewVm) -> str:
        choice = request.reservation_specification
        if choice.id and choice.selection_strategy:
            raise bad_request("a reservation id is incompatible with a selection strategy")
        matches = (request.type, request.location) == (RESERVATION.machine_type, RESERVATION.location)
        has_room = matches and len(self._capacity.reserved_vms()) * TYPES[request.type].gpus < RESERVATION.gpus
        if choice.id and not (choice.id == RESERVATION.id and has_room):
            raise bad_request("the reservation does not match, or is full")
        return RESERVATION.id if has_room and choice.selection_strategy != "on_demand" else ""

    async def place(self, vm_id: str) -> Json:
        try:
            return await self._boot(self._state.find("vm", vm_id))
        except OperationError:
            await self.drop(vm_id)
            raise

    async def _start(self, vm_id: str) -> Json:
        vm = self._state.find("vm", vm_id)
        (interface,) = vm.data["body"]["network_interfaces"] or vm.data["interfaces"]
        public = interface["ips"][0].get("public_ipv4")
        if public and public["type"] == "dynamic":
            public["address"] = vm.data["public_ip"] = self._context.public_address()
        try:
            return await self._boot(vm)
        except OperationError:
            self._set_state(vm, STOPPED)
            raise

    async def _boot(self, vm: Record) -> Json:
        fabric, machine_type = vm.data["fabric"], vm.data["body"]["type"]
        if self._context.has_node_fault("out-of-stock", vm) or (
            fabric and self._capacity.free_vms(fabric, machine_type) < 1
        ):
            raise OperationError("out_of_stock", f"no {machine_type} is available at this time")
        vm.data |= {"placed": True, "has_booted": True}
        vm.data["body"]["pod_id"] = fixed_id(f"{fabric}/{leaf_of(vm.name)}") if fabric else ""
        hosts.place(self._context.store, vm)
        await self._context.machines.boot(self.machine(vm))
        if interfaces := vm.data.pop("interfaces", None):
            vm.data["body"]["network_interfaces"] = interfaces
        return self._set_state(vm, RUNNING)

    async def _stop(self, vm_id: str) -> Json:
        vm = self._state.find("vm", vm_id)
        await self._context.machines.halt(vm_id)
        vm.data |= {"placed": False, "stopped_at": time.time()}
        # It has no host now, and Crusoe's controller manager finds a stopped VM's interfaces detached.
        vm.data.setdefault("interfaces", vm.data["body"]["network_interfaces"])
        vm.data["body"] |= {"pod_id": "", "network_interfaces": []}
        return self._set_state(vm, STOPPED)

    async def _reset(self, vm_id: str) -> Json:
        await self._context.machines.boot(self.machine(self._state.find("vm", vm_id)))
        return await self._get_body(vm_id)

    async def _get_body(self, vm_id: str) -> Json:
        return dict(self._state.find("vm", vm_id).data["body"])

    async def drop(self, vm_id: str) -> None:
        vm = self._state.find("vm", vm_id)
        await self._context.machines.remove(vm_id)
        self._storage.set_attached(vm.data["body"], attached=False)
        self._state.drop(vm)

    def _set_state(self, vm: Record, state: str) -> Json:
        vm.data["body"] |= {"state": state, "updated_at": timestamp()}
        return dict(self._context.store.put(vm).data["body"])

    def machine(self, vm: Record) -> Machine:
        data = vm.data
        return Machine(
            id=vm.id,
            name=vm.name,
            hostname=vm.name,
            host=hosts.host_of(vm),
            board=TYPES[data["body"]["type"]],
            image=(IMAGES | CUSTOM_IMAGES)[data["image"]],
            network=data["network"],
            private_ip=data["private_ip"],
            public_ip=data["public_ip"],
            partition=data["partition"],
            admits=partial(self._networking.allows, vm, "ingress"),
            may_reach=partial(self._networking.allows, vm, "egress"),
            user="ubuntu",
            ssh_key=data["key"],
            startup_script=data["script"],
            volumes=volumes_of(data["body"]),
            leaf=leaf_of(vm.name) if data["partition"] else None,
            rack=data["body"].get("nvlink_domain_id") or vm.id,
        )


def _adapters(machine_type: str, partition: str | None, fabric: str | None) -> list[Json]:
    adapter = {"type": "ib", "ib_network_id": fabric, "transport_network_id": fabric}
    adapter |= {"ib_partition_id": partition, "transport_partition_id": partition}
    return [adapter | {"guid": uuid4().hex[:16]} for _ in range(TYPES[machine_type].nics)]


def _image(request: NewVm) -> str:
    if request.custom_image:
        known = [name for name in CUSTOM_IMAGES if request.custom_image in (name, fixed_id(name))]
    else:
        known = [name for name in IMAGES for tag in image_tags(name) if request.image == f"{name}:{tag}"]
    if not known:
        raise bad_request("image not found")
    return known[0]
