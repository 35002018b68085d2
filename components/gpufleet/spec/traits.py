"""The list of clouds, and what each one supports, from the `traits` table of catalog/data/<cloud>.toml.

Specs are checked against these and the CLI's help lists them, so this module imports no SDK, and not even pydantic.
"""

import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from gpufleet.errors import GpufleetError

_PACKAGE = Path(__file__).parents[1]
_DATA = _PACKAGE / "catalog" / "data"

CLOUDS = tuple(sorted(file.stem for file in _DATA.glob("*.toml") if (_PACKAGE / "clouds" / file.stem).is_dir()))
"""Each data file that has a folder of the same name in clouds/."""

Change = Literal["running", "stopped", "never"]
"""The state in which an existing VM takes a change."""


@dataclass(frozen=True)
class DiskType:
    """A type of data disk. Its price is the rate `disk_gib_month_<name>`."""

    gib: tuple[int, int]
    step_gib: int = 1


@dataclass(frozen=True)
class AutoscalerAddOn:
    """An autoscaler that is chosen when a cluster is created. It copies a live node, so cannot grow an empty group."""

    namespace: str
    flag: str
    """The argument that tells its container from the others in the namespace."""


@dataclass(frozen=True)
class KubernetesTraits:
    """What a cloud's managed Kubernetes supports."""

    label_domain: str
    """The prefix of the node labels that the cloud reserves for itself."""
    filters_api: bool = True
    """Whether the API endpoint can be limited to some address ranges."""
    api_ports: tuple[int, ...] = ()
    """The API's ports, if it is the network's firewall that limits them."""
    upgrades: bool = True
    """Whether the cloud's API can upgrade a control plane."""
    autoscaler: AutoscalerAddOn | None = None
    """Set if the cloud's own API takes no range of sizes."""
    switches_scaling: bool = True
    """Whether a live group can go from a fixed size to a range, and back."""
    quota_counts_maximum: bool = False
    """Whether an autoscaled group uses quota for its maximum size."""
    removes_nodes: bool = True
    """Whether the cloud drains and deletes the nodes that a shrink or an upgrade leaves over."""
    removes_empty_first: bool = False
    """Whether it starts with the nodes that have no pods."""
    replaces_nodes: bool = False
    """Whether one VM of a group may be deleted, and the group then makes another."""
    starts_stopped_nodes: bool = False
    """Whether the group itself starts a VM that has stopped."""
    repair_conditions: tuple[str, ...] = ()
    """The conditions of a Node on which the cloud drains it, and restarts or replaces it."""
    attaches_filesystems: bool = False
    """Whether a group's nodes can be built with virtiofs filesystems. Changing them replaces the nodes."""
    filesystem_driver: str | None = None
    """The CSI driver that mounts a filesystem by its id, on live nodes."""
    filesystem_name_attribute: str | None = None
    """The volume attribute in which that driver needs the filesystem's name."""
    most_filesystems: int = 8
    """How many one node can mount."""
    service_account_on: Literal["group", "cluster"] | None = None
    """Where the nodes' service account is set. Changing a group's replaces its nodes."""
    topology_labels: tuple[str, ...] = ()
    """The node labels that hold the ids of the switch groups above a node, widest first. The last is its leaf."""
    retags_nodes: bool = True
    """Whether new tags reach a live group's VMs. If not, they wait for a rollout that has another cause."""
    largest_group: int | None = None
    least_boot_disk_gib: int = 64
    size_label: str | None = None
    """The node label that holds the second half of a machine type named `platform/size`."""
    driver_label: str | None = None
    """The node label that holds the NVIDIA driver's version on the cloud's own GPU image."""
    operator_add_on: bool = False
    """Whether the cloud runs the GPU Operator itself. If not, it has node images with and without a driver."""
    operator_version: str | None = None
    """The GPU Operator to install, if the newest does not support the cloud's nodes."""
    rdma_drivers: bool = False
    """Whether nodes get InfiniBand drivers from their image or an add-on."""
    required_drivers: Mapping[str, str] = field(default_factory=dict)
    """By GPU model, the only NVIDIA driver that the cloud supports."""
    device_plugin_label: str | None = None
    """Set if the cloud runs a device plugin in kube-system whatever the image: the node label that switches it."""

    @property
    def takes_any_node(self) -> bool:
        """Whether a shrink may remove any node, busy or not."""
        return self.removes_nodes and not self.removes_empty_first


@dataclass(frozen=True)
class Traits:
    """What a cloud supports, and its limits."""

    title: str
    """Its name in messages."""
    ssh_user: str
    spot: bool
    reservations: bool
    private_nodes: bool
    """Whether a node can do without a public address."""
    network_wide_rules: bool = False
    """Whether firewall rules belong to the network, where other clouds have a security group for each cluster."""
    boot_disk_gib: int | None = None
    """The size of every boot disk, if it cannot be chosen."""
    disk_gib: tuple[int, int] = (1, 2**18)
    filesystem_gib: tuple[int, int] = (1, 2**22)
    filesystem_step_gib: int = 1
    default_disk_type: str | None = None
    """The name of the type that `disk_gib` and the rate `disk_gib_month` describe."""
    disk_types: Mapping[str, DiskType] = field(default_factory=dict)
    """The other types, by name."""
    attaches_disks: Change = "never"
    attaches_filesystems: Change = "never"
    local_disk_ids: tuple[str, ...] = ()
    """Shell patterns for the names in /dev/disk/by-id that local disks have, and that no other disk has."""
    local_disks_on_request: bool = False
    """Whether a VM has its type's local disks only if created with them. The rate is `local_disk_gib_month`."""
    reserves_addresses: bool = False
    """Whether a public address can be kept, and given to another VM."""
    service_accounts: bool = False
    changes_service_account: Change = "never"
    tag_key: str | None = None
    """A regular expression for a tag's key. None if the cloud has no tags."""
    tag_value: str = ".*"
    tag_rule: str = ""
    """The two in words, for errors."""
    most_tags: int = 0
    partitions_per_fabric: int | None = None
    concurrent_operations: int | None = None
    inbound_rules: int | None = None
    """How many pairs of a source and a port a cluster's firewall can hold."""
    moves_nodes: bool = False
    """Whether a stopped node can change its partition."""
    restarts_vms: bool = False
    """Whether one call reboots a VM. If not, it has to be stopped and started."""
    takes_host_reports: bool = False
    """Whether it can be told that a VM's host is faulty, and then puts new VMs elsewhere."""
    creates_racks: bool = False
    """Whether an NVLink domain is made on request. If not, the project has some, and a pool must name one."""
    topology_service: str | None = None
    """The systemd unit on the vendor's images that would override a custom topology file."""
    is_default: bool = False
    """Whether commands use this cloud when `--cloud` is left out."""
    example_gpu: str = "H100:8"
    """What the stacks of a new project ask for."""
    dstack_backend: bool = False
    """Whether dstack has a backend of the same name."""
    kubernetes: KubernetesTraits | None = None
    """None if gpufleet supports no managed Kubernetes on this cloud."""


@cache
def read_data_file(cloud: str) -> dict[str, Any]:
    if cloud not in CLOUDS:
        raise GpufleetError(f"cloud: {cloud!r} is unknown. Choose from {', '.join(CLOUDS)}.")
    return tomllib.loads((_DATA / f"{cloud}.toml").read_text(encoding="utf-8"))


@cache
def cloud_traits(cloud: str) -> Traits:
    return Traits(**_fields(read_data_file(cloud)["traits"]))


def kubernetes_traits(cloud: str | None) -> KubernetesTraits | None:
    """Return None for a cloud that gpufleet does not know, as an existing cluster may be on any."""
    return cloud_traits(cloud).kubernetes if cloud in CLOUDS else None


def all_kubernetes_traits() -> dict[str, KubernetesTraits]:
    """Return the traits of each cloud that has managed Kubernetes, by name."""
    return {cloud: traits for cloud in CLOUDS if (traits := cloud_traits(cloud).kubernetes)}


def default_cloud() -> str:
    return next(cloud for cloud in CLOUDS if cloud_traits(cloud).is_default)


def cloud_choices(clouds: Iterable[str] = CLOUDS) -> str:
    """List cloud names as `a, b or c`."""
    *others, last = clouds
    return f"{', '.join(others)} or {last}" if others else last


def _fields(table: Mapping[str, Any]) -> dict[str, Any]:
    fields = {key: tuple(value) if isinstance(value, list) else value for key, value in table.items()}
    nested = {"kubernetes": KubernetesTraits, "autoscaler": AutoscalerAddOn}
    if "disk_types" in table:
        fields["disk_types"] = {name: DiskType(**_fields(each)) for name, each in table["disk_types"].items()}
    return fields | {key: kind(**_fields(table[key])) for key, kind in nested.items() if key in table}
