"""The base class of every kind of cluster."""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypedDict, TypeVar

import pulumi

from gpufleet.clouds.model import NO_TAGS, Record, Site, Subnet
from gpufleet.program.support.dropped_clusters import displaced_by
from gpufleet.program.support.overrides import refuse_unread_overrides
from gpufleet.program.support.plugin_resource import PluginResource, State, child, if_set, is_live, late, plain
from gpufleet.spec.cloud import CloudSpec
from gpufleet.spec.storage import AttachedFilesystem, DiskSpec
from gpufleet.state import tokens
from gpufleet.state.claim import ClaimInputs, ClaimState
from gpufleet.state.cost import Cost
from gpufleet.state.network import NetworkInputs, NetworkState, PartitionInputs, PartitionState
from gpufleet.state.outputs import Disk, Node, Validation
from gpufleet.state.volume import EVERY_NODE, DiskSetInputs, DiskSetState

NodeType = TypeVar("NodeType", bound=Node)


class Owner(TypedDict):
    """The inputs that tie a resource to its cluster."""

    site: Site
    token: str


class Cluster(pulumi.ComponentResource, Generic[NodeType]):
    """The attributes that a VmCluster, a KubernetesCluster and a SlurmCluster all have."""

    nodes: pulumi.Output[list[NodeType]]
    """The nodes of all pools or node groups."""
    disks: pulumi.Output[list[Disk]]
    """The data disks and shared filesystems."""
    cost: pulumi.Output[Cost]
    validation: pulumi.Output[Validation]
    outputs: dict[str, Any]
    """Everything that a stack should export."""
    gates: Sequence[pulumi.CustomResource]
    """The resources that fail the deploy on a bad verdict, for `depends_on`."""
    ready: pulumi.Output[bool]
    """Resolves only once every verdict is accepted. Use it for work that must not start on a bad cluster."""
    claim: PluginResource[ClaimState]
    network: PluginResource[NetworkState]
    disk_sets: dict[str, PluginResource[DiskSetState]]

    def __init__(self, token: str, name: str, opts: pulumi.ResourceOptions | None) -> None:
        refuse_unread_overrides(name)
        super().__init__(token, name, None, opts)

    def _child(
        self,
        token: str,
        role: str,
        inputs: Record,
        state_model: type[State],
        depends_on: Sequence[pulumi.Resource] = (),
    ) -> PluginResource[State]:
        return child(self, token, f"{self._name}-{role}", inputs, state_model, depends_on)

    def _add_claim_and_network(
        self,
        cloud: CloudSpec,
        volumes: Sequence[DiskSpec | AttachedFilesystem],
        site: Site,
        location: str,
        subnet: Subnet | None,
        tags: Mapping[str, str] = NO_TAGS,
        *,
        kubernetes: bool | None = None,
        racks: pulumi.Output[bool | None] | None = None,
    ) -> None:
        claim = ClaimInputs.model_construct(
            cloud=cloud.name,
            project=site.project,
            discarded_volumes=tuple(volume.name for volume in volumes if not volume.keep),
            volumes=tuple(volume.name for volume in volumes) if is_live() else None,
            displaces=plain(displaced_by(self)),
            tags=if_set(dict(tags) or None),
            kubernetes=if_set(kubernetes),
            racks=plain(racks),
        )
        self.claim = self._child(tokens.CLAIM, "claim", claim, ClaimState)
        self._owner, self._location = Owner(site=site, token=self.claim.state.token), location
        self._tags = claim.tags
        network = NetworkInputs.model_construct(
            **self._owner,
            cluster=self._name,
            location=location,
            subnet=None if cloud.subnet is None else subnet,
            tags=self._tags,
        )
        self.network = self._child(tokens.NETWORK, "network", network, NetworkState)
        self.disk_sets = {}

    def add_partition(
        self, parent: pulumi.Resource, name: str, location: str, fabric: str | None
    ) -> PluginResource[PartitionState]:
        inputs = PartitionInputs.model_construct(
            **self._owner, name=name, location=location, fabric=fabric, tags=self._tags
        )
        return child(parent, tokens.PARTITION, f"{name}-partition", inputs, PartitionState)

    def _add_disk_set(
        self,
        volume: DiskSpec | AttachedFilesystem,
        node_names: tuple[str, ...] = (),
        *,
        live: bool | None = None,
        protected: bool | None = None,
        is_jail: bool | None = None,
        disk_type: str | None = None,
    ) -> None:
        holders: tuple[str, ...]
        if isinstance(volume, DiskSpec):
            holders, existing = node_names, volume.existing
        else:
            holders, existing = (EVERY_NODE,), {} if volume.existing is None else {EVERY_NODE: volume.existing}
        inputs = DiskSetInputs.model_construct(
            **self._owner,
            cluster=self._name,
            location=self._location,
            name=volume.name,
            size_gib=volume.size_gib,
            keep=volume.keep,
            holders=holders,
            existing=late(existing),
            live=if_set(live),
            protected=if_set(protected),
            is_jail=if_set(is_jail),
            type=disk_type,
            tags=self._tags,
        )
        self.disk_sets[volume.name] = self._child(tokens.DISK_SET, f"disk-{volume.name}", inputs, DiskSetState)


def with_protect(opts: pulumi.ResourceOptions | None, protect: bool) -> pulumi.ResourceOptions | None:
    return pulumi.ResourceOptions.merge(opts, pulumi.ResourceOptions(protect=True)) if protect else opts
