"""The steps of draining one node: cordoning it, finding the work on it, and evicting that."""

import re
from collections.abc import Collection, Iterable

from gpufleet.errors import GpufleetError
from gpufleet.kube.api import Api, Object
from gpufleet.kube.edits import Edit, edit_node
from gpufleet.kube.nodes import FAILED, KubeNode
from gpufleet.kube.pods import active_pods, pod_path
from gpufleet.spec.kubernetes import SYSTEM
from gpufleet.spec.slurm_cluster import NAMESPACE

DRAINING = "gpufleet/draining"
"""The annotation on a node that we have cordoned. Its value is WAS_CORDONED if someone else had done so first."""
WAS_CORDONED = "was-cordoned"
PLACEHOLDER = "gpufleet/occupies"
"""The label of the idle pods that keep a cloud from choosing a node for removal."""
_GPU = re.compile(r"(nvidia|amd)\.com/(gpu|mig-)")


def is_draining(node: KubeNode) -> bool:
    return DRAINING in node.annotations


def is_out_of_service(node: KubeNode) -> bool:
    """Returns whether the node is down, has failed a test, or was cordoned by someone else."""
    return not node.ready or FAILED in node.annotations or (node.cordoned and node.annotations.get(DRAINING) != "true")


async def cordon(api: Api, node: KubeNode) -> None:
    def cordoned(node: KubeNode) -> Edit | None:
        mark = WAS_CORDONED if node.cordoned else "true"
        return None if is_draining(node) and node.cordoned else Edit({"unschedulable": True}, {DRAINING: mark})

    await edit_node(api, node, cordoned)


async def uncordon(api: Api, node: KubeNode) -> None:
    """Undoes `cordon`. A node that someone else had cordoned stays cordoned."""

    def uncordoned(node: KubeNode) -> Edit | None:
        spec = {} if node.annotations.get(DRAINING) == WAS_CORDONED else {"unschedulable": None}
        return Edit(spec, {DRAINING: None}) if is_draining(node) else None

    await edit_node(api, node, uncordoned)


async def evictable_pods(api: Api, node_names: Collection[str]) -> list[Object]:
    """Lists the pods that a drain of these nodes has to move."""
    return [
        pod
        for pod in await active_pods(api)
        if pod["spec"].get("nodeName") in node_names
        and PLACEHOLDER not in pod["metadata"].get("labels", {})
        and not _owner_kinds(pod) & {"DaemonSet", "Node"}
    ]


async def evict(api: Api, pod: Object, *, force: bool) -> str:
    """Returns the reason if the eviction is refused. With `force`, disruption budgets are ignored."""
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod["metadata"]["name"]}}
    try:
        await (api.delete(pod_path(pod)) if force else api.create(f"{pod_path(pod)}/eviction", eviction))
    except GpufleetError as error:
        return str(error)
    return ""


def is_slurm_worker(pod: Object) -> bool:
    """Recognizes Soperator's worker pod, which holds its node's GPUs whether or not Slurm has a job there."""
    return pod["metadata"]["namespace"] == NAMESPACE and any(c["name"] == "slurmd" for c in pod["spec"]["containers"])


def is_gpu_job(pod: Object, *, with_services: bool) -> bool:
    """Returns whether the pod uses GPUs. A Deployment's pod is a service: it never ends, and can move elsewhere."""
    containers = (*pod["spec"].get("initContainers", []), *pod["spec"]["containers"])
    limits = [name for container in containers for name in container.get("resources", {}).get("limits", {})]
    has_gpus = bool(pod["spec"].get("resourceClaims")) or any(map(_GPU.match, limits))
    return has_gpus and not is_slurm_worker(pod) and (with_services or "ReplicaSet" not in _owner_kinds(pod))


def cpu_jobs(nodes: Iterable[KubeNode], pods: Iterable[Object]) -> list[Object]:
    """Lists the pods on CPU groups' nodes that will end by themselves."""
    names = {node.name for node in nodes if node.group not in ("", SYSTEM) and not node.has_gpus}
    return [
        pod
        for pod in pods
        if pod["spec"]["nodeName"] in names and pod["spec"].get("restartPolicy", "Always") != "Always"
    ]


def _owner_kinds(pod: Object) -> set[str]:
    return {owner["kind"] for owner in pod["metadata"].get("ownerReferences", [])}
