"""VMs and GPU clusters."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from types import ModuleType
from typing import Any

from nebius.api.nebius.common.v1 import ListOperationsResponse
from nebius.api.nebius.compute import v1 as compute

from gpufleet.clouds.cloud_init import user_data
from gpufleet.clouds.errors import CloudError
from gpufleet.clouds.model import CloudObject, Disk, Node, NodeRequest, Partition, PartitionRequest, Purchase, Tags
from gpufleet.clouds.nebius import hosts
from gpufleet.clouds.nebius.api import PAGE_SIZE, Api, fast_method
from gpufleet.clouds.nebius.collection import (
    LABELS,
    Service,
    ServiceCollection,
    identity_fields,
    read_tags,
    replace_tags,
    require_identity,
)
from gpufleet.clouds.nebius.storage import (
    DISKS,
    device_path,
    disk_attachment,
    disk_spec,
    filesystem_attachment,
    filesystem_id,
)
from gpufleet.clouds.notices import Notices
from gpufleet.clouds.operations import finish
from gpufleet.clouds.reading import read_address, require
from gpufleet.clouds.tags import with_same_edit
from gpufleet.spec.machine import MachineType
from gpufleet.spec.traits import cloud_traits

CREATE_SECONDS = 3600
"""A create that began longer ago is assumed to have finished or failed."""
STATES = {state.value: state.name.lower() for state in compute.InstanceStatus.InstanceState}
VMS = Service("VM", compute, "Instance")
GPU_CLUSTERS = Service("GPU cluster", compute, "GpuCluster")
NVL_GROUPS = Service("NVL instance group", compute, "NVLInstanceGroup")


class Vms(ServiceCollection[Node, NodeRequest]):
    def __init__(self, api: Api, project: str) -> None:
        super().__init__(api, VMS, project, _read_vm, _write_vm)
        self._events = Notices(partial(hosts.active_events, api, project))

    async def list(self) -> Sequence[Node]:
        vms = [require_identity(self.kind, vm) for vm in await VMS.list(self.api, self.parent)]
        events = await self._events.read() if any(vm.status.maintenance_event_id for vm in vms) else {}
        return [
            hosts.with_event(node, events.get(event, hosts.UNREAD))
            if (event := vm.status.maintenance_event_id)
            else node
            for vm, node in zip(vms, map(_read_vm, vms), strict=True)
        ]

    def tag_parts(self, spec: compute.InstanceSpec, tags: Tags) -> None:
        replace_tags(spec.boot_disk.managed_disk, tags)

    async def set_tags(self, item: Node, tags: Tags, key: str) -> None:
        async with self._editing(item, key) as vm:
            # A managed disk is updated only through its VM.
            if disk := vm.spec.boot_disk.managed_disk:
                replace_tags(disk, with_same_edit(read_tags(disk), read_tags(vm.metadata), tags))
            replace_tags(vm.metadata, tags)

    async def set_security_group(self, node: Node, group: str, key: str) -> None:
        async with self._editing(node, key) as vm:
            for interface in vm.spec.network_interfaces:
                interface.security_groups = [compute.SecurityGroup(id=group)]

    async def attach(self, node: Node, volumes: Sequence[Disk], key: str) -> None:
        async with self._editing(node, key) as vm:
            attached = _volumes(vm.spec)
            _add_volumes(vm.spec, [volume for volume in volumes if volume.id not in attached])

    async def detach(self, node: Node, ids: Sequence[str], key: str) -> None:
        async with self._editing(node, key) as vm:
            spec = vm.spec
            spec.secondary_disks = [disk for disk in spec.secondary_disks if _disk_id(disk) not in ids]
            spec.filesystems = [shared for shared in spec.filesystems if filesystem_id(shared) not in ids]

    @asynccontextmanager
    async def _editing(self, node: Node, key: str) -> AsyncIterator[compute.Instance]:
        """Yield a VM to edit, and then update it. This waits, since a listing shows the new spec before it applies."""
        vm: compute.Instance = await self.get(node.id)
        # An update that left out a managed boot disk would delete it.
        has_boot_disk = vm.spec.HasField("boot_disk")
        require(f"Nebius's VM {node.id}", network_interfaces=vm.spec.network_interfaces, boot_disk=has_boot_disk)
        yield vm
        await finish(await self.update(vm, key))

    async def has_unlisted(self) -> bool:
        # Operations cannot be filtered and have no documented order, so past one page, new boot disks are checked too.
        method = fast_method(self.client, "ListOperationsByParent", ListOperationsResponse)
        request = compute.ListOperationsByParentRequest(parent_id=self.parent, page_size=PAGE_SIZE)
        page = await self.api.get(method, request)
        ids = {op.resource_id for op in page.operations if not op.HasField("status") and _is_recent(op.created_at)}
        if page.next_page_token:
            ids |= await self._owners_of_new_disks()
        ids.discard("")
        return bool(ids and ids - {vm.id for vm in await self.list()})

    async def _owners_of_new_disks(self) -> set[str]:
        return {
            disk.status.managed_by
            for disk in await DISKS.list(self.api, self.parent)
            if disk.status.state != compute.DiskStatus.State.DELETING and _is_recent(disk.metadata.created_at)
        }


def _is_recent(created: Any) -> bool:
    return bool(not created.seconds or time.time() - created.seconds < CREATE_SECONDS)


def gpu_clusters(api: Api, project: str) -> ServiceCollection[Partition, PartitionRequest]:
    def read(item: compute.GpuCluster) -> Partition:
        require(f"Nebius's GPU cluster {item.metadata.id}", fabric=item.spec.infiniband_fabric)
        return Partition(**identity_fields(item), ready=not item.status.reconciling, fabric=item.spec.infiniband_fabric)

    return ServiceCollection(
        api, GPU_CLUSTERS, project, read, lambda _, request: compute.GpuClusterSpec(infiniband_fabric=request.fabric)
    )


def nvl_groups(api: Api, project: str) -> ServiceCollection[CloudObject, MachineType]:
    def write(_: str, machine: MachineType) -> compute.NVLInstanceGroupSpec:
        kinds = compute.NVLInstanceGroupSpec.NVLInstanceGroupType.__members__
        if machine.gpu not in kinds:
            raise CloudError(f"machine_type: Nebius has no NVL instance group of {machine.gpu}: check `gpu`")
        return compute.NVLInstanceGroupSpec(type=kinds[machine.gpu], size=machine.rack_nodes)

    # Its `reconciling` is about its VMs, so it is ready as soon as it exists.
    return ServiceCollection(api, NVL_GROUPS, project, lambda item: CloudObject(**identity_fields(item)), write)


def _read_vm(vm: Any) -> Node:
    status = STATES.get(vm.status.state, "unknown")
    interface = next(iter(vm.status.network_interfaces), compute.NetworkInterfaceStatus())
    what = f"Nebius's VM {vm.metadata.id}"
    require(what, network_interfaces=vm.spec.network_interfaces)
    private_ip = read_address(what, interface.ip_address.address)
    public_ip = read_address(what, interface.public_ip_address.address)
    # A field that is not set reads as an empty message, just as one that asks for an address does.
    is_public = vm.spec.network_interfaces[0].HasField("public_ip_address")
    return Node(
        **identity_fields(vm),
        ready=status == "running" and bool(private_ip and (public_ip or not is_public)),
        halted=status in ("stopped", "error") and not vm.status.reconciling,
        status=status,
        private_ip=private_ip,
        public_ip=public_ip,
        subnet=vm.spec.network_interfaces[0].subnet_id or None,
        partition=vm.spec.gpu_cluster.id or None,
        reservation=vm.status.reservation_id or None,
        security_groups=tuple(
            sorted({group.id for nic in vm.spec.network_interfaces for group in nic.security_groups})
        ),
        volumes=_volumes(vm.spec),
        service_account=vm.spec.service_account_id or None,
        topology=tuple(vm.status.infiniband_topology_path.path),
        nvlink_domain=vm.spec.nvl_instance_group_id or None,
    )


def _volumes(spec: Any) -> dict[str, str]:
    """Return each volume's source by its id. Managed disks are left out, since detaching one would delete it."""
    disks = {
        _disk_id(disk): device_path(disk.device_id or f"disk-{index}")
        for index, disk in enumerate(spec.secondary_disks)
    }
    shared = {filesystem_id(shared): shared.mount_tag for shared in spec.filesystems}
    return {id_: source for id_, source in (disks | shared).items() if id_}


def _disk_id(attachment: Any) -> str:
    return attachment.existing_disk.id if attachment.existing_disk else ""


def _add_volumes(spec: compute.InstanceSpec, volumes: Sequence[Disk]) -> None:
    for volume in volumes:
        if volume.fstype == "virtiofs":
            spec.filesystems.append(filesystem_attachment(compute, volume.id))
        else:
            spec.secondary_disks.append(disk_attachment(volume.id))


def _write_vm(name: str, request: NodeRequest) -> compute.InstanceSpec:
    platform, _, preset = request.machine.name.partition("/")
    read_write = compute.AttachedDiskSpec.AttachMode.READ_WRITE
    # A managed disk is made and deleted with its VM, so a failed create cannot leave one behind.
    boot_disk = compute.ManagedDisk(
        name=f"boot-{name}", labels=LABELS, spec=disk_spec(request.boot_disk_gib, request.image)
    )
    spec = compute.InstanceSpec(
        hostname=name,
        resources=compute.ResourcesSpec(platform=platform, preset=preset),
        gpu_cluster=compute.InstanceGpuClusterSpec(id=request.partition) if request.partition else None,
        nvl_instance_group_id=request.purchase.nvlink_domain,
        network_interfaces=[_interface(request)],
        boot_disk=compute.AttachedDiskSpec(attach_mode=read_write, managed_disk=boot_disk),
        service_account_id=request.service_account,
        cloud_init_user_data=user_data(cloud_traits("nebius").ssh_user, request),
        **purchase_fields(compute, request.purchase, on_preemption=compute.PreemptibleSpec.PreemptionPolicy.STOP),
    )
    _add_volumes(spec, [*request.disks, *request.filesystems])
    if request.local_disks and request.machine.local_disks:
        spec.local_disks = compute.LocalDisksSpec(passthrough_group=compute.PassthroughGroupRequest(requested=True))
    if request.powers_off or request.purchase.spot:
        # By default Nebius treats a guest's own power-off as a failure, and restarts it.
        spec.recovery_policy = compute.InstanceRecoveryPolicy.FAIL
    return spec


def _interface(request: NodeRequest) -> compute.NetworkInterfaceSpec:
    # An empty message asks for an address.
    public = None if request.public_ip == "none" else compute.PublicIPAddress(static=request.public_ip == "static")
    if request.address:
        public = compute.PublicIPAddress(allocation_id=request.address.id)
    # With no group, Nebius would use the network's default one, which lets everything in.
    assert request.network.security_group
    return compute.NetworkInterfaceSpec(
        name="eth0",
        subnet_id=request.network.subnet,
        ip_address=compute.IPAddress(),
        public_ip_address=public,
        security_groups=[compute.SecurityGroup(id=request.network.security_group)],
    )


def purchase_fields(package: ModuleType, purchase: Purchase, **preemption: object) -> dict[str, Any]:
    """Build the fields that say how a VM or a node group is billed. `compute` and `mk8s` each define the same ones."""
    if purchase.spot:
        preemptible = package.PreemptibleSpec(**preemption)
        return {"preemptible": preemptible, "follows_spot_price": package.FollowsSpotPriceSpec()}
    if purchase.reservation:
        policy = package.ReservationPolicy.Policy["AUTO" if purchase.overflow else "STRICT"]
        return {"reservation_policy": package.ReservationPolicy(policy=policy, reservation_ids=[purchase.reservation])}
    return {}
