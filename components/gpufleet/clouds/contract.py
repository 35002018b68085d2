"""The calls that every cloud implements. Waiting, retries, adoption and partial state are left to the reconciler."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeAlias, TypeVar

from gpufleet.clouds.errors import CloudError
from gpufleet.clouds.model import (
    NO_TAGS,
    Address,
    AddressRequest,
    CloudObject,
    Demand,
    Disk,
    DiskRequest,
    Fabric,
    Network,
    Node,
    NodeRequest,
    Partition,
    PartitionRequest,
    Purchase,
    RuleRequest,
    Stock,
    Subnet,
    Tags,
)
from gpufleet.clouds.quota import QuotaReport
from gpufleet.spec.machine import MachineType
from gpufleet.spec.provider import ProviderArgs
from gpufleet.spec.traits import KubernetesTraits, Traits

if TYPE_CHECKING:
    from gpufleet.clouds.kubernetes import (
        ApiLogin,
        ControlPlane,
        ControlPlaneRequest,
        GroupRequest,
        NodeGroup,
        NodeTemplate,
    )

Item = TypeVar("Item", bound=CloudObject)
Request = TypeVar("Request")

Poll: TypeAlias = Callable[[], Awaitable[bool]]
"""Checks once whether an operation has finished. Raises CloudError if it failed, TransientError if it cannot tell."""


class Collection(ABC, Generic[Item, Request]):
    """The resources of one kind in one project. Changes are sent once, and return None if they have finished."""

    kind: str
    """Its name in messages, such as `VM` or `subnet`."""

    @abstractmethod
    async def list(self) -> Sequence[Item]:
        """List all of them, including those being created or deleted. An error must never become an empty list."""

    @abstractmethod
    async def create(self, name: str, request: Request, key: str, tags: Tags = NO_TAGS) -> Poll | None:
        """Start a create. `key` is an idempotency key: a UUID that stays the same when the request is retried.

        The tags also go on whatever the cloud makes for it and lets us tag, such as a VM's boot disk.
        """

    async def set_tags(self, item: Item, tags: Tags, key: str) -> Poll | None:
        """Replace the tags of an item whose `tags` is not None, and of what was made for it. Nothing restarts."""
        raise CloudError(f"a {self.kind} takes no tags")

    async def parts(self, items: Sequence[Item]) -> tuple[Collection[Any, Any], Sequence[CloudObject]] | None:
        """Return the collection and the objects that the cloud made for the items, and could not tag at creation."""
        return None

    @abstractmethod
    async def delete(self, item: Item) -> Poll | None:
        """Start a delete. A VM's boot disk and addresses are deleted with it, and its data disks are not."""

    async def has_unlisted(self) -> bool:
        """Whether something is being created that `list` does not show yet."""
        return False


@dataclass(frozen=True)
class NetworkPart:
    """One resource of a cluster's network. Nodes go in those with the roles `subnet` (a Subnet) and `group`."""

    role: str
    collection: Collection[Any, Any]
    request: Callable[[Mapping[str, CloudObject]], object]
    """Builds the create request from the parts of earlier stages, by role."""


class Cloud(ABC):
    """A connection to one project. Every call has a deadline, and fails with a CloudError."""

    traits: ClassVar[Traits]

    project: str
    nodes: Collection[Node, NodeRequest]
    partitions: Collection[Partition, PartitionRequest]
    disks: Collection[Disk, DiskRequest]
    filesystems: Collection[Disk, DiskRequest]
    addresses: Collection[Address, AddressRequest] | None = None
    """Set if `traits.reserves_addresses`. It lists only those made through it, not those that go with a VM."""
    racks: Collection[CloudObject, MachineType] | None = None
    """NVLink domains for a type's nodes. Set if `traits.creates_racks`."""
    network_collections: Sequence[Collection[Any, Any]]
    """The collections of network parts, each after those that it depends on. They are deleted in reverse."""

    @classmethod
    @abstractmethod
    async def connect(cls, project: str | None, settings: ProviderArgs) -> Self:
        """Find credentials, and check that they can access `project`, or else their default project."""

    @abstractmethod
    async def close(self) -> None: ...

    @cached_property
    def kubernetes(self) -> ManagedKubernetes:
        """Load `KUBERNETES` from kubernetes.py in the cloud's folder. VM stacks never import it."""
        module = importlib.import_module(f"{type(self).__module__.rpartition('.')[0]}.kubernetes")
        assert self.traits.kubernetes, "the spec refuses a cloud that has none"
        found: ManagedKubernetes = module.KUBERNETES(self, self.traits.kubernetes)
        return found

    @abstractmethod
    async def start(self, node: Node, key: str) -> Poll | None: ...

    @abstractmethod
    async def stop(self, node: Node, key: str) -> Poll | None: ...

    async def restart(self, node: Node, key: str) -> Poll | None:
        """Reboot a running VM without stopping it, so that it keeps its GPUs, if `traits.restarts_vms`."""
        raise CloudError(f"{self.traits.title} cannot restart a VM in one call")

    async def report_bad_host(self, node: Node, reason: str) -> None:
        """Ask the cloud to keep new VMs off this VM's host, if `traits.takes_host_reports`. The VM must still exist."""
        raise CloudError(f"{self.traits.title} takes no reports of bad hosts")

    async def move(self, node: Node, partition: str, key: str) -> Poll | None:
        raise CloudError(f"{self.traits.title} cannot move a node to another partition")

    async def set_security_group(self, node: Node, group: str, key: str) -> Poll | None:
        """Replace all of a running or stopped node's security groups with this one."""
        raise CloudError(f"{self.traits.title} has no security groups")

    async def attach(self, node: Node, volumes: Sequence[Disk], key: str) -> Poll | None:
        """Attach data disks or filesystems that `node.volumes` lacks. The traits say whether it must be stopped.

        If the cloud takes one change at a time, this returns once all but the last have finished.
        """
        raise CloudError(f"{self.traits.title} cannot attach a volume to an existing VM")

    async def detach(self, node: Node, volume_ids: Sequence[str], key: str) -> Poll | None:
        """The reverse of `attach`. It deletes nothing."""
        raise CloudError(f"{self.traits.title} cannot detach a volume from a VM")

    async def check_service_account(self, account: str) -> None:
        """Raise CloudError, naming `service_account`, if the account is known not to exist."""
        return

    async def set_service_account(self, node: Node, account: str | None, key: str) -> Poll | None:
        raise CloudError(f"{self.traits.title} cannot change a VM's service account")

    @abstractmethod
    async def grow(self, disk: Disk, size_gib: int, key: str) -> Poll | None:
        """Grow a data disk or a shared filesystem, attached or not."""

    @abstractmethod
    async def fabrics(self) -> list[Fabric]: ...

    @abstractmethod
    async def stock(self, machine: MachineType, purchase: Purchase) -> list[Stock]:
        """List every place where the project can order the type, sold out or not. With InfiniBand, a place is a fabric.

        If the cloud's figures are unavailable, stale or unreadable, set `warning` and do not raise.
        """

    @abstractmethod
    async def quotas(self, demands: Sequence[Demand]) -> QuotaReport:
        """Report the quotas that the demands use together. A quota that cannot be read is a warning, not an error."""

    async def outside_reservation(self, nodes: Sequence[Node], reservation: str) -> list[Node]:
        """Return the nodes that the cloud does not show in the reservation."""
        return [node for node in nodes if node.reservation != reservation]

    @abstractmethod
    async def image(self, reference: str, location: str) -> str:
        """Resolve a name, family or id to one fixed image, so that nodes added later boot the same one."""

    @abstractmethod
    async def subnet(self, subnet_id: str) -> Subnet: ...

    async def open_sources(self, subnet: Subnet, adopted: Sequence[Node] = ()) -> list[str]:
        """List the outside ranges that a subnet's existing rules let in. Empty on clouds with security groups."""
        return []

    @abstractmethod
    def network_parts(self, location: str, existing: Subnet | None) -> list[list[NetworkPart]]:
        """Describe, in stages, a network where nodes reach each other and the internet, and nothing gets in."""

    @abstractmethod
    def rules(self, network: Network) -> Collection[CloudObject, RuleRequest]:
        """Return a network's inbound rules. The collection lists none if its security group is gone."""


class ManagedKubernetes(ABC):
    """The calls of a cloud's managed Kubernetes service."""

    traits: KubernetesTraits
    control_planes: Collection[ControlPlane, ControlPlaneRequest]
    identities: Sequence[Collection[Any, Any]] = ()
    """The collections of the prerequisites that are not deleted with the network, such as service accounts."""

    @abstractmethod
    async def versions(self, templates: Iterable[NodeTemplate] = ()) -> list[str]:
        """List the versions that a cluster can be created with or upgraded to, with node images for all `templates`."""

    async def prerequisites(self, network: Network) -> list[NetworkPart]:
        """Describe what must exist before a control plane, other than the network."""
        return []

    @abstractmethod
    async def update(self, plane: ControlPlane, request: ControlPlaneRequest, key: str) -> Poll | None:
        """Update a control plane's version and `allow_from`."""

    @abstractmethod
    async def login(self, plane_id: str) -> ApiLogin:
        """Get credentials for the Kubernetes API, as the account that calls the cloud."""

    @abstractmethod
    def groups(self, plane_id: str) -> Collection[NodeGroup, GroupRequest]: ...

    @abstractmethod
    async def update_group(self, group: NodeGroup, request: GroupRequest, key: str) -> Poll | None:
        """Update a group's settings. A rollout removes a node before it adds one, so that it needs no spare quota."""

    async def node_errors(self, group: NodeGroup, since: datetime) -> list[str]:
        """Return the cloud's messages on why nodes are missing, if it reports them outside its operations."""
        return []
