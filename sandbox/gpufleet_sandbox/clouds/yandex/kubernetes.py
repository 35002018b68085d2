"""Managed Kubernetes clusters."""

import secrets
from ipaddress import IPv4Network

from grpc import StatusCode

from gpufleet_sandbox.clouds.managed_kubernetes import (
    CLUSTER,
    NVIDIA_SOFTWARE,
    NodeGroupController,
    NodeTemplate,
    effect_name,
    minor,
)
from gpufleet_sandbox.clouds.operations import OperationError
from gpufleet_sandbox.clouds.tokens import strip_expiry
from gpufleet_sandbox.clouds.yandex.accounts import ACCOUNTS, Account
from gpufleet_sandbox.clouds.yandex.errors import ApiError, failed_precondition, invalid_argument
from gpufleet_sandbox.clouds.yandex.inventory import GIB
from gpufleet_sandbox.clouds.yandex.networks import Subnets
from gpufleet_sandbox.clouds.yandex.resource import Resource, copy_fields, mask_paths
from gpufleet_sandbox.clouds.yandex.security_groups import SecurityGroups
from gpufleet_sandbox.clouds.yandex.service_accounts import ServiceAccounts
from gpufleet_sandbox.clouds.yandex.state import CLOUD, Json, State, new_id
from gpufleet_sandbox.clouds.yandex.storage import public_image
from gpufleet_sandbox.clouds.yandex.vms import Vms
from gpufleet_sandbox.kubernetes.model import Cluster
from gpufleet_sandbox.nodes.machine import Machine
from gpufleet_sandbox.store import Record

VERSIONS = {"RAPID": ["1.33", "1.34", "1.35"], "REGULAR": ["1.33", "1.34"], "STABLE": ["1.33"]}
API_PORT = 443
VERSION_PATH, NODE_ACCOUNT_PATH = "master_spec.version.version", "node_service_account_id"
MASTER_CHARGES = {
    "managed-kubernetes.clusters.count": 1,
    "managed-kubernetes.masterCores.count": 2,
    "managed-kubernetes.masterMemory.size": 8 * GIB,
}
IMAGES = {"RUNC": ["toolkit", "rdma"], "RUNC_DRIVERS_CUDA": NVIDIA_SOFTWARE}


def list_versions(account: Account, request: Json) -> Json:
    return {"available_versions": [{"release_channel": name, "versions": found} for name, found in VERSIONS.items()]}


def account_of(record: Record) -> Account:
    return next(account for account in ACCOUNTS if account.folder == record.data["folder"])


def vm_request(group: Json, account: Account, name: str) -> Json:
    template = group["node_template"]
    interface, disk = template["network_interface_specs"][0], template["boot_disk_spec"]
    image = public_image(account)
    disk_spec = {"type_id": disk.get("disk_type_id", "network-hdd"), "size": disk["disk_size"], "image_id": image["id"]}
    cluster = template.get("gpu_settings", {}).get("gpu_cluster_id")
    return copy_fields(template, "platform_id", "resources_spec", "scheduling_policy") | {
        "folder_id": account.folder,
        "name": name,
        "hostname": name,
        "zone_id": group["allocation_policy"]["locations"][0]["zone_id"],
        "boot_disk_spec": {"auto_delete": True, "disk_spec": disk_spec},
        "network_interface_specs": [
            {"primary_v4_address_spec": {}, **interface, "subnet_id": interface["subnet_ids"][0]}
        ],
        **({"gpu_settings": {"gpu_cluster_id": cluster}} if cluster else {}),
    }


class GroupController(NodeGroupController):
    cloud = CLOUD

    def __init__(self, state: State, vms: Vms, groups: SecurityGroups) -> None:
        super().__init__(state.context, state.operations)
        self._compute = vms
        self._security = groups

    def cluster_spec(self, cluster: Record) -> Cluster:
        def admits(source: str) -> bool:
            groups = cluster.data["body"]["master"]["security_group_ids"]
            return self._security.allow(groups, "INGRESS", source, API_PORT, lambda _: False)

        account = account_of(cluster)
        users = {account.token: account.id("aje")}
        return Cluster(
            cluster.id, cluster.name, admits=admits, user_of=lambda token: users.get(strip_expiry(token) or "")
        )

    def node_template(self, group: Record) -> NodeTemplate:
        body = group.data["body"]
        template, version = body["node_template"], body["version_info"]["current_version"]
        own = {"yandex.cloud/node-group-id": group.id, "node.kubernetes.io/instance-type": template["platform_id"]}
        # Only `node_labels` reach Kubernetes. The group's `labels` are cloud resource labels.
        return NodeTemplate(
            f"{version}.3",
            body.get("node_labels", {}) | own,
            [{"value": ""} | taint | {"effect": effect_name(taint["effect"])} for taint in body.get("node_taints", [])],
            int(template["resources_spec"]["cores"]),
            int(template["resources_spec"]["memory"]) // GIB,
            IMAGES[template.get("gpu_settings", {}).get("gpu_environment", "RUNC_DRIVERS_CUDA")]
            if template["resources_spec"].get("gpus")
            else [],
            # New labels reach the VMs while they run.
            build=[version, {key: value for key, value in template.items() if key != "labels"}],
        )

    async def launch(self, group: Record) -> Record:
        body, account = group.data["body"], account_of(group)
        request = vm_request(body, account, f"{body['instance_group_id']}-y{secrets.token_hex(2)}")
        request["service_account_id"] = self.clusters[body["cluster_id"]].data["body"]["node_service_account_id"]
        try:
            vm = self._compute.build(account, request)
        except ApiError as error:
            raise OperationError(error.code.name, error.message) from None
        self._compute.state.table("disk")[vm.data["body"]["boot_disk"]["disk_id"]].data["of_node_group"] = True
        await self._compute.become_ready(vm.id)
        return vm

    def heal(self, vm: Record) -> None:
        if vm.data["body"]["status"] == "STOPPED" and not self._operations.is_busy(vm.id):
            self._compute.begin_start(vm)

    def update_vms(self, group: Record, **fields: object) -> None:
        for vm_id in group.data["nodes"].keys() & self._compute.records.keys():
            self._compute.state.update(self._compute.records[vm_id], **fields)

    async def surplus_node(self, group: Record) -> str:
        """Choose a node to remove, preferring one without pods."""
        busy = await self.planes[group.data["cluster"]].nodes_with_workloads()
        return str(min(group.data["nodes"], key=lambda vm_id: vm_id in busy))

    async def destroy(self, vm_id: str) -> None:
        await self._compute.remove(vm_id)

    def machine(self, vm: Record) -> Machine:
        return self._compute.machine(vm)

    def update_status(self, group: Record) -> None:
        body = group.data["body"]
        unsettled = "PROVISIONING" if body["status"] == "PROVISIONING" else "RECONCILING"
        body["status"] = unsettled if group.data["error"] else "RUNNING"


class Clusters(Resource):
    """A cluster's data has its `folder`, whether it is `public`, and the subnets `reserved` for pods and services."""

    kind, service = CLUSTER, "k8s.v1.ClusterService"
    id_field, list_field, ready_status = "cluster_id", "clusters", "RUNNING"

    def __init__(
        self,
        state: State,
        managed: GroupController,
        accounts: ServiceAccounts,
        subnets: Subnets,
        groups: SecurityGroups,
    ) -> None:
        super().__init__(state)
        self._managed = managed
        self._accounts = accounts
        self._subnets = subnets
        self._groups = groups

    def build(self, account: Account, request: Json) -> Record:
        master, network = request["master_spec"], request.get("network_id", "")
        version, public = master.get("version"), "external_v4_address_spec" in master
        if version not in VERSIONS[request.setdefault("release_channel", "REGULAR")]:
            raise invalid_argument(f"version: {version} is not in the release channel")
        (location,) = master["locations"]
        subnet = self._subnets.find_ready(account, location["subnet_id"]).data["body"]
        groups = [
            self._groups.find_ready(account, group).data["body"] for group in master.get("security_group_ids", [])
        ]
        if subnet["zone_id"] != location["zone_id"] or any(part["network_id"] != network for part in (subnet, *groups)):
            raise invalid_argument("the master's subnet and security groups must be in its zone and network")
        self._accounts.find_ready(account, request["node_service_account_id"])
        roles = set(self._accounts.find_ready(account, request["service_account_id"]).data["roles"])
        needed = {"k8s.clusters.agent", "vpc.publicAdmin"} if public else {"k8s.clusters.agent"}
        if not (needed <= roles or "editor" in roles):
            raise ApiError(StatusCode.PERMISSION_DENIED, "Permission denied: the cluster's service account lacks roles")
        ranges = [request["ip_allocation_policy"][f"{use}_ipv4_cidr_block"] for use in ("cluster", "service")]
        self._check_free(network, ranges)
        default_group = self.state.table("network")[network].data["body"]["default_security_group_id"]
        shown = {key: master[key] for key in ("version", "locations", "maintenance_policy") if key in master}
        shown["security_group_ids"] = master.get("security_group_ids", [default_group])
        kept = (
            "network_id",
            "service_account_id",
            "node_service_account_id",
            "release_channel",
            "ip_allocation_policy",
        )
        body = copy_fields(request, *kept) | {"id": new_id("cat"), "status": "PROVISIONING", "master": shown}
        charges = MASTER_CHARGES | {"vpc.externalAddresses.count": int(public)}
        self.state.quotas.check(account.folder, charges | {"vpc.subnets.count": len(ranges)})
        reserved = [
            self.state.add(
                "subnet",
                subnet | {"id": new_id("e9b"), "name": "", "v4_cidr_blocks": [block]},
                {"vpc.subnets.count": 1},
            ).id
            for block in ranges
        ]
        return self.add(body, charges, folder=account.folder, public=public, reserved=reserved)

    def seconds_to_create(self) -> float:
        return self.state.context.boot_seconds

    async def become_ready(self, record_id: str) -> Json:
        cluster = self.records[record_id]
        plane = await self._managed.start(cluster)
        master = cluster.data["body"]["master"]
        endpoint = "external_v4_endpoint" if cluster.data["public"] else "internal_v4_endpoint"
        master |= {"endpoints": {endpoint: plane.url}, "master_auth": {"cluster_ca_certificate": plane.ca_pem}}
        for group in self._managed.groups_of(record_id):
            self._managed.update_vms(group, service_account_id=cluster.data["body"]["node_service_account_id"])
        return self.state.update(cluster, status="RUNNING", health="HEALTHY")

    async def remove(self, record_id: str) -> None:
        for group in self._managed.groups_of(record_id):
            await self._managed.empty(group)
            self.state.drop(group)
        await self._managed.stop(record_id)
        for subnet in self.records[record_id].data["reserved"]:
            await self._subnets.remove(subnet)
        await super().remove(record_id)

    def _check_free(self, network: str, ranges: list[str]) -> None:
        subnets = [body for body in self.state.bodies("subnet") if body["network_id"] == network]
        taken = [IPv4Network(block) for body in subnets for block in body["v4_cidr_blocks"]]
        for block in map(IPv4Network, ranges):
            if any(map(block.overlaps, taken)):
                raise failed_precondition(f"{block} overlaps a subnet of the network")
            taken.append(block)

    def _update(self, account: Account, request: Json) -> Record:
        cluster = self.find_for_update(account, request)
        body, paths = cluster.data["body"], set(mask_paths(request))
        if not paths <= {VERSION_PATH, NODE_ACCOUNT_PATH}:
            return super()._update(account, request)
        given = request.get("master_spec", {}).get("version", {}).get("version")
        version = given if VERSION_PATH in paths else body["master"]["version"]
        major, before = minor(body["master"]["version"])
        if version not in VERSIONS[body["release_channel"]] or minor(version) not in (
            (major, before),
            (major, before + 1),
        ):
            raise invalid_argument("version: it can only be raised, by one minor version of the release channel")
        if NODE_ACCOUNT_PATH in paths:
            body[NODE_ACCOUNT_PATH] = self._accounts.find_ready(account, request.get(NODE_ACCOUNT_PATH, "")).id
        body["master"]["version"] = version
        self.set_status(cluster, "RECONCILING")
        return self.state.start("update", cluster, self.seconds_to_create())
