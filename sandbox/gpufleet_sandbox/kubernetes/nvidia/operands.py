"""The effects of NVIDIA's pods on the node that they run on."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpufleet_sandbox.fabric.host import Host, describe_host
from gpufleet_sandbox.kubernetes.model import INSTANCE_TYPE, Object, Worker, is_running
from gpufleet_sandbox.kubernetes.nvidia.plugin import (
    CONFIG_LABEL,
    NEWEST,
    FatalError,
    Gpus,
    Offer,
    choose_config,
    offer,
)
from gpufleet_sandbox.kubernetes.pods import AMD_GPU, WaitingState, image_name, variables_of
from gpufleet_sandbox.nodes.guest import Guest

NVIDIA_PCI = "feature.node.kubernetes.io/pci-10de.present"
MELLANOX_PCI = "feature.node.kubernetes.io/pci-15b3.present"
CLOUD_PLUGIN_LABEL = "node.kubernetes.io/nvidia-device-plugin-ds-ready"
MIG_LABEL = "nvidia.com/mig.config"
OWNED_LABELS = re.compile(r"nvidia\.com/(gpu|mig-[^/]+)\.(count|replicas|sharing-strategy|product|memory)")
"""GPU feature discovery removes those of these labels that it no longer writes."""
# The memory in GB that the profiles of 1, 1, 2, 3, 4 and 7 slices are named after.
_MIG_MEMORY = {
    "A100": (10, 20, 20, 40, 40, 80),
    "H100": (10, 20, 20, 40, 40, 80),
    "H200": (18, 35, 35, 71, 71, 141),
    "B200": (23, 45, 45, 90, 90, 180),
    "B300": (34, 67, 67, 135, 135, 269),
}
_MIG_SHAPES = ((1, 7), (1, 4), (2, 3), (3, 2), (4, 1), (7, 1))
# Their baseboards manage the NVSwitches through a ConnectX bridge.
_NVLINK_5 = ("B200", "B300")
# On these Yandex platforms, a service VM has initialized the GPUs with this driver branch, and they cannot be reset.
_HOST_BRANCH = {"gpu-standard-v3": 535, "gpu-standard-v3i": 535}
_NO_RUNTIME = "Incompatible strategy detected auto. If this is a GPU node, did you configure the container toolkit?"


@dataclass
class NodeEffects:
    labels: dict[str, str] = field(default_factory=dict)
    rewrites_labels: bool = False
    resources: dict[str, int] = field(default_factory=dict)
    limited_to_one: set[str] = field(default_factory=set)
    waiting: dict[str, WaitingState] = field(default_factory=dict)
    """The pods that cannot start, by uid."""
    rdma_driver: bool = False
    fabric_manager: bool = True
    driver_root: str | None = None
    """The prefix of /usr/bin/nvidia-smi on the node, or None if it has no driver."""


def containers_by_program(pod: Object) -> dict[str, Object]:
    """Index a long-running pod's containers by their command, or else by their image's name."""
    containers = pod["spec"]["containers"] if pod["spec"]["restartPolicy"] == "Always" else []
    return {(c.get("command") or [image_name(c)])[0].rpartition("/")[2]: c for c in containers}


def _pods_by_program(pods: list[Object]) -> dict[str, list[Object]]:
    found: dict[str, list[Object]] = defaultdict(list)
    for pod in pods:
        for program in containers_by_program(pod):
            found[program].append(pod)
    return found


class Operands:
    def __init__(self) -> None:
        self._config_maps: dict[tuple[str, str], dict[str, str]] = {}
        self._loaded_configs: dict[str, tuple[str | None, str]] = {}
        self._nfd_master = False

    def observe(self, pods: list[Object], config_maps: list[Object]) -> None:
        self._config_maps = {
            (c["metadata"]["namespace"], c["metadata"]["name"]): c.get("data", {}) for c in config_maps
        }
        self._nfd_master = any("nfd-master" in containers_by_program(pod) for pod in pods if is_running(pod))

    def on_node(self, worker: Worker, guest: Guest, labels: Mapping[str, str], pods: list[Object]) -> NodeEffects:
        pods_by_program = _pods_by_program(pods)
        board, image = worker.machine.board, worker.preinstalled
        effects = NodeEffects(rdma_driver="rdma" in image or "doca-driver" in pods_by_program)
        if "nfd-worker" in pods_by_program and self._nfd_master:
            effects.labels |= {
                key: "true" for key, n in {NVIDIA_PCI: board.gpus, MELLANOX_PCI: _has_mellanox(worker)}.items() if n
            }
        if board.nics and effects.rdma_driver and "sriov-network-device-plugin" in pods_by_program:
            effects.resources["nvidia.com/hostdev"] = board.nics
        if not board.gpus:
            return effects
        if board.model.amd:
            # AMD's operator is not simulated, so the node is taken to have its plugin.
            effects.resources[AMD_GPU] = len(describe_host(guest.node, guest.faults, 0).gpus)
            return effects
        if "device-plugin" in image:
            effects.labels[CLOUD_PLUGIN_LABEL] = "true"

        has_driver = "driver" in image or "driver" in pods_by_program
        for pod in pods_by_program.get("driver", []):
            if waiting := _start_driver(worker, pod, effects):
                effects.waiting[pod["metadata"]["uid"]] = waiting
                has_driver = False
        if has_driver:
            effects.driver_root = "" if "driver" in image else "/run/nvidia/driver"
        usable = has_driver and ("toolkit" in image or "container-toolkit" in pods_by_program)
        mig = (
            _apply_mig_config(board.gpu, labels.get(MIG_LABEL), effects)
            if usable and "k8s-mig-manager" in pods_by_program
            else {}
        )
        host = describe_host(guest.node, guest.faults, 0)
        self._run_plugins(pods_by_program, labels, host, Gpus(len(host.gpus), mig=mig) if usable else None, effects)
        return effects

    def _run_plugins(
        self,
        pods_by_program: Mapping[str, list[Object]],
        labels: Mapping[str, str],
        host: Host,
        gpus: Gpus | None,
        effects: NodeEffects,
    ) -> None:
        for program in ("nvidia-device-plugin", "gpu-feature-discovery"):
            # Two plugins may register the same resource. Here the cloud's own registers last, and wins.
            for pod in sorted(
                pods_by_program.get(program, []), key=lambda pod: pod["metadata"]["namespace"] == "kube-system"
            ):
                try:
                    config = self._config(pod, labels.get(CONFIG_LABEL))
                    if not gpus:
                        raise FatalError(_NO_RUNTIME)
                    container = containers_by_program(pod)[program]
                    found = offer(config, variables_of(container), gpus, _version(container) or NEWEST)
                except FatalError as error:
                    effects.waiting[pod["metadata"]["uid"]] = WaitingState("CrashLoopBackOff", str(error))
                    continue
                if program == "gpu-feature-discovery":
                    effects.labels |= _feature_labels(found, host)
                    effects.rewrites_labels = True
                else:
                    effects.resources[found.advertised] = found.devices * found.replicas
                    effects.limited_to_one |= {found.advertised} if found.limited_to_one else set()

    def _config(self, pod: Object, label: str | None) -> str:
        """Return the plugin's config.

        It is read when the pod starts or the label changes, but not when the ConfigMap does.
        """
        uid, volumes = pod["metadata"]["uid"], pod["spec"].get("volumes", [])
        if not (name := next((v["configMap"]["name"] for v in volumes if "configMap" in v), None)):
            return ""
        if uid not in self._loaded_configs or self._loaded_configs[uid][0] != label:
            if (configs := self._config_maps.get((pod["metadata"]["namespace"], name))) is None:
                raise FatalError(f'configmap "{name}" not found')
            settings = _variables(pod)
            fallbacks = settings.get("FALLBACK_STRATEGIES", "").split(",")
            self._loaded_configs[uid] = (
                label,
                choose_config(configs, label, settings.get("DEFAULT_CONFIG", ""), fallbacks),
            )
        return self._loaded_configs[uid][1]


def _has_mellanox(worker: Worker) -> bool:
    board = worker.machine.board
    return bool(board.nics) or board.gpu in _NVLINK_5


def _start_driver(worker: Worker, pod: Object, effects: NodeEffects) -> WaitingState | None:
    waits_for_rdma = "GPU_DIRECT_RDMA_ENABLED" in _variables(pod)
    if waits_for_rdma and _has_mellanox(worker) and not effects.rdma_driver:
        return WaitingState("PodInitializing", "waiting for MOFED drivers")
    branch = _HOST_BRANCH.get(worker.labels.get(INSTANCE_TYPE, ""))
    if branch and _version(containers_by_program(pod)["driver"])[:1] != (branch,):
        return WaitingState("CrashLoopBackOff", "No devices were found")
    if worker.machine.board.gpu in _NVLINK_5 and not waits_for_rdma and "rdma" not in worker.preinstalled:
        # The GPU driver always starts before the network driver. Fabric Manager then exits, but the pod is still Ready.
        effects.fabric_manager = False
    return None


def _version(container: Object) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", container["image"].rpartition("/")[2].partition(":")[2])))


def _variables(pod: Object) -> dict[str, str]:
    containers = [*pod["spec"].get("initContainers", []), *pod["spec"]["containers"]]
    return {name: value for container in containers for name, value in variables_of(container).items()}


def _apply_mig_config(gpu: str, wanted: str | None, effects: NodeEffects) -> dict[str, int]:
    """Do the MIG manager's work, and return the number of devices on each GPU by profile."""
    if gpu not in _MIG_MEMORY or not wanted:
        return {}
    profiles = {f"{slices}g.{gb}gb": n for (slices, n), gb in zip(_MIG_SHAPES, _MIG_MEMORY[gpu], strict=True)}
    profile = wanted.removeprefix("all-")
    effects.labels[f"{MIG_LABEL}.state"] = "success" if profile in (*profiles, "disabled") else "failed"
    return {profile: profiles[profile]} if profile in profiles else {}


def _feature_labels(found: Offer, host: Host) -> dict[str, str]:
    shared = "-SHARED" if found.replicas > 1 and not found.renamed else ""
    return {
        f"{found.resource}.count": str(found.devices),
        f"{found.resource}.replicas": str(found.replicas),
        f"{found.resource}.sharing-strategy": found.strategy,
        f"{found.resource}.product": host.model.product.replace(" ", "-") + shared,
        "nvidia.com/gpu.memory": str(host.model.memory_mib),
        "nvidia.com/cuda.driver-version.full": host.driver,
    }
