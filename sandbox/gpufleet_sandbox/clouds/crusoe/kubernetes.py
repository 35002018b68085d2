"""Crusoe Managed Kubernetes. A cluster's API is open to the internet, and a node pool may be only partly filled."""

import base64
from functools import partial

import yaml

from gpufleet_sandbox.clouds.crusoe.inventory import LOCATIONS, TYPES
from gpufleet_sandbox.clouds.crusoe.networking import default_subnet
from gpufleet_sandbox.clouds.crusoe.requests import NewCluster, NewPool, NewVm, PoolChange
from gpufleet_sandbox.clouds.crusoe.software import DATED_TAG
from gpufleet_sandbox.clouds.crusoe.state import CLOUD, ApiError, Json, State, bad_request, timestamp
from gpufleet_sandbox.clouds.crusoe.vms import RUNNING, Vms
from gpufleet_sandbox.clouds.managed_kubernetes import CLUSTER, GROUP, NodeGroupController, NodeTemplate, minor
from gpufleet_sandbox.clouds.operations import OperationError
from gpufleet_sandbox.kubernetes.model import DEPLOYMENTS, NAMESPACES, Cluster, Object, workload
from gpufleet_sandbox.nodes.machine import Machine
from gpufleet_sandbox.store import Record

CLUSTER_VERSIONS = ("1.33.4-cmk.73", "1.34.3-cmk.9", "1.34.3-cmk.31", "1.35.5-cmk.13")
POOL_VERSIONS = ("1.33.4-cmk.12", "1.34.3-cmk.4")
"""These are released after the cluster versions, and later for some products than for others."""
DEPRECATED_POOL_VERSION = "1.32.7-cmk.21"
LATE_PRODUCT = "a100"
NODE_IMAGE = f"ubuntu22.04-nvidia-sxm-docker:{DATED_TAG}"
PLACEHOLDER_SSH_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAICkuf9PlIslT+wcUxelRpp02xvhOYRB3CgD+ilWkTFpr"


class Kubernetes(NodeGroupController):
    cloud = CLOUD
    removes_surplus = False

    def __init__(self, state: State, vms: Vms) -> None:
        super().__init__(state.context, state.operations)
        self._state = state
        self._compute = vms
        state.actions |= {f"create {CLUSTER}": self._run_cluster, f"delete {CLUSTER}": self._drop_cluster}
        state.actions |= {f"fill {GROUP}": self._fill_pool, f"delete {GROUP}": self._drop_pool}

    def versions(self, product: str | None, show_deprecated: bool) -> Json:
        pools = _pool_versions(product or "", show_deprecated)
        common: Json = {"tags": [], "version_details": {}, "supported_features": []}
        return {
            "kubernetes_cluster_versions": [{"cluster_version_name": name, **common} for name in CLUSTER_VERSIONS],
            "kubernetes_node_pool_versions": [{"node_pool_version_name": name, **common} for name in pools],
        }

    def create_cluster(self, project: str, request: NewCluster) -> Json:
        self._state.check_name(CLUSTER, project, request.name)
        if request.version not in CLUSTER_VERSIONS or request.location not in LOCATIONS:
            raise bad_request("unknown version or location")
        body = request.model_dump() | {
            "subnet_id": self._subnet(project, request.subnet_id, request.location),
            "project_id": project,
            "configuration": "ha",
            "node_pools": [],
            "state": "STATE_PROVISIONING",
            "dns_name": f"{request.name}.invalid",
            "kubelogin_args": {},
            "created_at": timestamp(),
            "updated_at": timestamp(),
        }
        return self._state.start(
            f"create {CLUSTER}", self._state.add(CLUSTER, project, body), self.context.boot_seconds
        )

    def delete_cluster(self, cluster: Record) -> Json:
        if self.groups_of(cluster.id):
            raise bad_request("the cluster still has node pools")
        return self._start_operation("delete", cluster, "STATE_DELETING")

    def credentials(self, cluster: Record) -> Json:
        plane = self.planes[self._require_running(cluster).id]
        certificate, key = plane.client_certificate("admin")
        name, user = cluster.name, {"client-certificate-data": _base64(certificate), "client-key-data": _base64(key)}
        server = {"server": plane.url, "certificate-authority-data": _base64(plane.ca_pem)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": f"admin@{name}",
            "contexts": [{"name": f"admin@{name}", "context": {"cluster": name, "user": "admin"}}],
            "clusters": [{"name": name, "cluster": server}],
            "users": [{"name": "admin", "user": user}],
        }
        # The OpenAPI description calls these fields legacy, and the vendor's client reads only kube_config.
        legacy = (
            "cluster_address",
            "cluster_ca_certificate",
            "user_name",
            "user_client_certificate",
            "user_client_key",
        )
        return {"cluster_name": name, "kube_config": yaml.safe_dump(config), **dict.fromkeys(legacy, "")}

    def create_pool(self, project: str, request: NewPool) -> Json:
        cluster = self._require_running(self._state.find(CLUSTER, request.cluster_id, project))
        self._state.check_name(GROUP, project, request.name)
        if request.product_name not in TYPES:
            raise bad_request(f"unknown VM type {request.product_name}")
        location, adapters = cluster.data["body"]["location"], request.adapters()
        self._compute.partition(project, request.product_name, location, adapters)
        copied = {"name", "cluster_id", "count", "node_labels", "node_taints", "public_ip_type"}
        body = request.model_dump(include=copied) | {
            "project_id": project,
            "type": request.product_name,
            "subnet_id": self._subnet(project, request.subnet_id, location),
            "image_id": _pool_version(request.node_pool_version, request.product_name, cluster),
            "instance_ids": [],
            "state": "STATE_PROVISIONING",
            "reservation_id": "",
            "ephemeral_storage_for_containerd": False,
            "created_at": timestamp(),
            "updated_at": timestamp(),
        }
        vm = request.model_dump(include={"reservation_specification"}) | {
            "location": location,
            "host_channel_adapters": [adapter.model_dump() for adapter in adapters],
            "ssh_public_key": request.ssh_public_key or PLACEHOLDER_SSH_KEY,
        }
        internal = {"cluster": cluster.id, "target": request.count, "nodes": {}, "made": 0, "vm": vm}
        pool = self._state.add(GROUP, project, body, by_user=True, **internal)
        cluster.data["body"]["node_pools"].append(pool.id)
        self.context.store.put(cluster)
        return self._state.start(f"fill {GROUP}", pool, self.context.boot_seconds)

    def change_pool(self, pool: Record, request: PoolChange) -> Json:
        """Update a pool. A lower count deletes no VM, and other changes apply only to new nodes."""
        edits = request.model_dump(include={"count", "node_labels", "node_taints"}, exclude_none=True)
        if request.node_pool_version:
            cluster = self.clusters[pool.data["cluster"]]
            edits["image_id"] = _pool_version(request.node_pool_version, pool.data["body"]["type"], cluster)
        reply = self._state.start(f"fill {GROUP}", pool, self.context.boot_seconds)
        pool.data["body"] |= edits
        pool.data["target"] = request.count
        self.context.store.put(pool)
        return reply

    def delete_pool(self, pool: Record) -> Json:
        return self._start_operation("delete", pool, "STATE_DELETING")

    def cluster_spec(self, cluster: Record) -> Cluster:
        add_ons = tuple(cluster.data["body"]["add_ons"])
        objects = _autoscaler() if "cluster_autoscaler" in add_ons else []
        csi_volume = partial(_csi_volume, self._state, cluster)
        return Cluster(cluster.id, cluster.name, add_ons=add_ons, objects=objects, csi_volume=csi_volume)

    def node_template(self, group: Record) -> NodeTemplate:
        body = group.data["body"]
        cpus = 22 * TYPES[body["type"]].gpus or int(body["type"].partition(".")[2].removesuffix("x"))
        labels = {"crusoe.ai/nodepool.id": group.id, "node.kubernetes.io/instance-type": body["type"]}
        version = body["image_id"].partition("-")[0]
        return NodeTemplate(version, body["node_labels"] | labels, body["node_taints"], cpus, 4 * cpus)

    def vm_labels(self, vm: Record) -> dict[str, str]:
        # Crusoe's controller manager sets the pod's label even when the VM has none.
        labels = {"crusoe.ai/instance.id": vm.id, "crusoe.ai/pod.id": vm.data["body"].get("pod_id", "")}
        return labels | ({"crusoe.ai/ib.partition.id": vm.data["partition"]} if vm.data["partition"] else {})

    async def launch(self, group: Record) -> Record:
        body, number = group.data["body"], group.data["made"] + 1
        fields = {"name": f"np-{group.id[:8]}-{number}", "type": body["type"], "image": NODE_IMAGE}
        request = NewVm(**fields, **group.data["vm"], network_interfaces=[{"subnet": body["subnet_id"]}])
        try:
            vm = self._compute.add(group.data["project"], request, is_public=body.get("public_ip_type") != "none")
        except ApiError as error:
            raise OperationError(error.body["code"], error.body["message"]) from None
        await self._compute.place(vm.id)
        group.data["made"] = number
        return vm

    async def destroy(self, vm_id: str) -> None:
        await self._compute.drop(vm_id)

    def machine(self, vm: Record) -> Machine:
        return self._compute.machine(vm)

    def update_status(self, group: Record) -> None:
        group.data["body"] |= {"instance_ids": list(group.data["nodes"]), "state": RUNNING, "updated_at": timestamp()}

    def _subnet(self, project: str, subnet_id: str | None, location: str) -> str:
        subnet = self._state.find("subnet", subnet_id or default_subnet(project, location), project)
        if subnet.data["body"]["location"] != location:
            raise bad_request("the subnet is in another location")
        return subnet.id

    def _require_running(self, cluster: Record) -> Record:
        if cluster.data["body"]["state"] != RUNNING:
            raise bad_request("the cluster is not running")
        return cluster

    def _start_operation(self, verb: str, record: Record, state: str) -> Json:
        reply = self._state.start(f"{verb} {record.kind}", record)
        record.data["body"]["state"] = state
        self.context.store.put(record)
        return reply

    async def _run_cluster(self, cluster_id: str) -> Json:
        cluster = self.clusters[cluster_id]
        await self.start(cluster)
        cluster.data["body"]["state"] = RUNNING
        return dict(self.context.store.put(cluster).data["body"])

    async def _drop_cluster(self, cluster_id: str) -> None:
        await self.stop(cluster_id)
        self._state.drop(self.clusters[cluster_id])

    async def _fill_pool(self, pool_id: str) -> Json:
        pool = self.groups[pool_id]
        await self.reconcile(pool)
        error = pool.data["error"]
        details = {"error": f"{error['message']} ({error['code']})" if error else "", "num_vms_created": 0}
        return {"node_pool": dict(pool.data["body"]), "details": details}

    async def _drop_pool(self, pool_id: str) -> None:
        pool = self.groups[pool_id]
        await self.empty(pool)
        cluster = self.clusters[pool.data["cluster"]]
        cluster.data["body"]["node_pools"].remove(pool_id)
        self.context.store.put(cluster)
        self.context.store.drop(pool)


def _csi_volume(state: State, cluster: Record, source: Object) -> str | None:
    """Find the shared volume that Crusoe's driver would mount. Without NFS it goes by the volume's name."""
    body = cluster.data["body"]
    if "crusoe_csi" not in body["add_ons"] or source.get("driver") != "fs.csi.crusoe.ai":
        return None
    name = source.get("volumeAttributes", {}).get("csi.crusoe.ai/disk-name")
    wanted = (source.get("volumeHandle"), name, "shared-volume", body["location"])
    disks = state.bodies("disk", cluster.data["project"])
    return next((d["id"] for d in disks if (d["id"], d["name"], d["type"], d["location"]) == wanted), None)


def _autoscaler() -> list[tuple[str, Object]]:
    deployment = workload("cluster-autoscaler", "crusoe-system", "cluster-autoscaler-crusoecloud")
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    container["command"] = ["./cluster-autoscaler", "--namespace=crusoe-system", "--cloud-provider=crusoecloud"]
    return [(NAMESPACES, {"metadata": {"name": "crusoe-system"}}), (DEPLOYMENTS, deployment)]


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _pool_versions(product: str, with_deprecated: bool) -> list[str]:
    current = POOL_VERSIONS[:-1] if product.startswith(LATE_PRODUCT) else POOL_VERSIONS
    return [DEPRECATED_POOL_VERSION, *current] if with_deprecated else list(current)


def _pool_version(requested: str | None, product: str, cluster: Record) -> str:
    newest = minor(cluster.data["body"]["version"])
    usable = [version for version in _pool_versions(product, True) if minor(version) <= newest]
    if requested and requested not in usable:
        raise bad_request("the node pool version is unknown, or newer than the cluster's")
    return requested or usable[-1]
