"""The part of a KubernetesCluster that node groups are added to: its control plane and its system group."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import pulumi

from gpufleet.clouds.kubernetes import GroupSettings
from gpufleet.clouds.model import Disk
from gpufleet.program.cluster import Cluster
from gpufleet.program.kubernetes.edits import rebuild_permission, worker_settings
from gpufleet.program.kubernetes.outputs import cost_with_kept
from gpufleet.program.support.outputs import apply_to, concatenated, known_or
from gpufleet.program.support.plugin_resource import (
    PluginResource,
    child,
    if_set,
    is_live,
    late,
    output,
    plain,
    secret,
    subset,
)
from gpufleet.spec.cloud import CloudSpec
from gpufleet.spec.digest import spec_digest
from gpufleet.spec.kubernetes import SYSTEM, GroupShape, KubernetesSpec, NodeGroupSpec
from gpufleet.spec.sharing import GROUP_LABEL
from gpufleet.spec.storage import JAIL
from gpufleet.spec.traits import KubernetesTraits, all_kubernetes_traits
from gpufleet.state import tokens
from gpufleet.state.claim import NodeClaimInputs, NodeClaimState
from gpufleet.state.control_plane import ControlPlaneInputs, ControlPlaneState, KubeconfigInputs, KubeconfigState
from gpufleet.state.cost import Cost
from gpufleet.state.layout import LayoutInputs, LayoutState, PlacedGroup
from gpufleet.state.network import FirewallInputs, FirewallState
from gpufleet.state.node_group import GroupInputs, GroupState
from gpufleet.state.outputs import GroupNode
from gpufleet.state.volume import EVERY_NODE

T = TypeVar("T")


def problems_of(group: PluginResource[GroupState]) -> pulumi.Output[list[Any]]:
    # Only a drifted group has any. Older state has no `problems`, and a preview would take that for unknown.
    problems = output(group.state.problems)
    return output(group.state.drifted).apply(lambda drifted: problems.apply(lambda got: got or []) if drifted else [])


class ClusterBase(Cluster[GroupNode]):
    def __init__(self, name: str, args: KubernetesSpec, opts: pulumi.ResourceOptions | None) -> None:
        super().__init__(tokens.KUBERNETES_CLUSTER, name, opts)
        self.args, self._may_rebuild = args, rebuild_permission(args)
        self.layout = self._last_layout = self._add_layout(self, name, args.node_groups)
        layout = self.layout.state
        self._add_claim_and_network(
            args.cloud, args.filesystems, layout.site, layout.location, layout.subnet, args.tags, kubernetes=True
        )
        for filesystem in args.filesystems:
            self._add_disk_set(filesystem, is_jail=filesystem.name == JAIL)
        self._add_control_plane()

        self._group_nodes: dict[str, pulumi.Output[list[GroupNode]]] = {}
        self._group_inputs: dict[str, GroupInputs] = {}
        settings = GroupSettings.model_construct(
            min=args.system.nodes,
            max=args.system.nodes,
            version=layout.pinned_version,
            labels={GROUP_LABEL: SYSTEM},
            taints=(),
            public_ip=layout.public_system,
        )
        self.system_group = self.add_group(self, SYSTEM, layout.placed[SYSTEM], settings)
        self.outputs = {}
        self._update_totals()

    @property
    def filesystems(self) -> dict[str, Disk]:
        # A property, because Pulumi reads every attribute of a component that a program exports.
        return {key: disk_set.state.disks[EVERY_NODE] for key, disk_set in self.disk_sets.items()}

    @property
    def _traits(self) -> KubernetesTraits:
        return all_kubernetes_traits()[self.args.cloud.name]

    def place_later_group(self, parent: pulumi.Resource, name: str, group: NodeGroupSpec) -> LayoutState:
        """Places a group that `node_groups` does not list. It counts against the same `max_hourly_cost`."""
        self._last_layout = self._add_layout(parent, f"{self._name}-{name}", {name: group}, self._last_layout.state)
        self._update_totals()
        return self._last_layout.state

    def add_group(
        self,
        parent: pulumi.Resource,
        name: str,
        placed: PlacedGroup,
        settings: GroupSettings,
        partition: pulumi.Output[str] | None = None,
    ) -> PluginResource[GroupState]:
        args, layout, stem = self.args, self.layout.state, f"{self._name}-{name}"
        intent = {"stem": stem, "plane_id": self.id, "partition": partition, "settings": settings}
        template = output(placed.template)
        ids = [output(self.filesystems[key].id) for key in sorted(self.filesystems)]
        if ids and self._traits.attaches_filesystems:
            # In the claim too, so that a group whose create failed is deleted before the filesystems attached to it.
            intent["filesystems"] = ids
            template = pulumi.Output.all(template, ids).apply(lambda got: got[0] | {"filesystems": got[1]})
        account = args.service_account if self._traits.service_account_on == "group" else None
        intent |= {} if account is None else {"service_account": account}
        claim = self._add_claim(parent, tokens.GROUP_CLAIM, f"{stem}-group-claim", intent)
        inputs = GroupInputs.model_construct(
            **self._owner,
            cluster=self._name,
            name=name,
            location=layout.location,
            network=self.network.state.network,
            plane_id=late(self.id),
            prerequisites=self.control_plane.state.prerequisites,
            kubeconfig=late(self.kubeconfig),
            revision=claim.state.revision,
            partition=late(partition),
            template=late(template),
            settings=settings,
            with_autoscaler=layout.with_autoscaler,
            service_account=late(account),
            may_rebuild=self._may_rebuild,
            tags=self._tags,
            seconds=args.timeout_seconds,
            drain_seconds=args.drain_seconds,
            protected=bool(parent._protect),
            is_listed=bool(args.node_groups),
            blocked_by=() if name == SYSTEM else plain(problems_of(self.system_group)),
            live=is_live(),
        )
        if name == SYSTEM:
            return child(parent, tokens.NODE_GROUP, f"{stem}-nodes", inputs, GroupState)
        # GPUs would bill for nothing if the system group failed.
        group = child(parent, tokens.NODE_GROUP, f"{stem}-nodes", inputs, GroupState, [self.system_group])
        self._group_inputs[name] = inputs
        return group

    def inputs_of(self, group: str) -> GroupInputs:
        return self._group_inputs[group]

    def set_group_nodes(self, group: str, nodes: pulumi.Output[list[GroupNode]]) -> None:
        self._group_nodes[group] = nodes

    def _update_totals(self) -> None:
        def cost() -> pulumi.Output[Cost]:
            planned = output(self._last_layout.state.cost)
            return apply_to(partial(cost_with_kept, self.args), planned, self.kept_filesystems)

        self.cost = self._with_later_groups(cost)
        self.nodes = self._with_later_groups(lambda: concatenated([*self._group_nodes.values()]))
        self.outputs |= {"nodes": self.nodes, "cost": self.cost}

    def _with_later_groups(self, total: Callable[[], pulumi.Output[T]]) -> pulumi.Output[T]:
        """Delays a total until the last layout is done, so that it includes groups added after it was exported."""
        last = self._last_layout
        placed: pulumi.Output[Any] = known_or(output(last.state.location))
        return placed.apply(lambda _: total() if self._last_layout is last else self._with_later_groups(total))

    def _add_control_plane(self) -> None:
        args, layout = self.args, self.layout.state
        intent = {"version": layout.pinned_version, "allow_from": args.allow_from}
        claim = self._add_claim(self, tokens.CONTROL_PLANE_CLAIM, f"{self._name}-control-plane-claim", intent)
        rules = FirewallInputs.model_construct(
            **self._owner,
            cluster=self._name,
            network=self.network.state.network,
            allow_from=late(args.allow_from),
            open_ports=layout.firewall_ports,
            tags=self._tags,
        )
        self.firewall = self._child(tokens.API_FIREWALL, "firewall", rules, FirewallState, [claim])
        plane = ControlPlaneInputs.model_construct(
            **self._owner,
            cluster=self._name,
            location=layout.location,
            network=self.network.state.network,
            version=layout.pinned_version,
            allow_from=late(args.allow_from),
            with_autoscaler=layout.with_autoscaler,
            private=if_set(args.private or None),
            service_account=late(args.service_account),
            filesystems={key: disk.id for key, disk in self.filesystems.items()},
            discarded_filesystems=tuple(each.name for each in args.filesystems if not each.keep),
            dropped_filesystems=known_or(output(layout.dropped_filesystems), []),
            may_rebuild=self._may_rebuild,
            tags=self._tags,
            revision=claim.state.revision,
            confirm=args.confirm,
            # Pulumi's own `protect` would still let an update remove every node. `_protect` includes the parents'.
            protected=bool(self._protect),
            seconds=args.timeout_seconds,
            drain_seconds=args.drain_seconds,
            sizes={key: group.nodes.max for key, group in args.node_groups.items()},
            worker_charts=secret(plain(args.worker_charts or None)),
            worker_settings=if_set(plain(worker_settings(args, layout))),
            live=is_live(),
        )
        self.control_plane = self._child(
            tokens.CONTROL_PLANE, "control-plane", plane, ControlPlaneState, [self.firewall]
        )
        self.id = output(self.control_plane.state.plane_id)
        # Older state has no such output, and a preview would take that for unknown.
        self.kept_filesystems: pulumi.Output[list[Any]] = known_or(
            output(self.control_plane.state.kept_filesystems), []
        )
        access = KubeconfigInputs.model_construct(
            site=layout.site,
            cluster=self._name,
            plane_id=late(self.id),
            rotation=args.rotate_kubeconfig,
            private=if_set(args.private or None),
            seconds=args.timeout_seconds,
        )
        self.access = self._child(tokens.KUBECONFIG, "kubeconfig", access, KubeconfigState)
        self.kubeconfig: pulumi.Output[str] = pulumi.Output.secret(output(self.access.state.kubeconfig))

    def _add_claim(
        self, parent: pulumi.Resource, token: str, name: str, intent: dict[str, Any]
    ) -> PluginResource[NodeClaimState]:
        inputs = NodeClaimInputs.model_construct(**self._owner, network=self.network.state.network, intent=intent)
        return child(parent, token, name, inputs, NodeClaimState)

    def _add_layout(
        self,
        parent: pulumi.Resource,
        stem: str,
        groups: Mapping[str, NodeGroupSpec],
        previous: LayoutState | None = None,
    ) -> PluginResource[LayoutState]:
        """Declares the cluster's own layout or, given the `previous` one, that of a later group."""
        args = self.args
        inputs = LayoutInputs.model_construct(
            cluster=self._name,
            cloud=args.cloud if previous is None else self._chosen_cloud(),
            allow_from=late(args.allow_from),
            open_ports=args.open_ports,
            version=args.version,
            system=args.system if previous is None else None,
            groups={name: subset(GroupShape, group) for name, group in groups.items()},
            filesystems={filesystem.name: filesystem.size_gib for filesystem in args.filesystems},
            existing_filesystems=tuple(each.name for each in args.filesystems if each.existing is not None),
            private=if_set(args.private or None),
            service_account=late(args.service_account),
            may_rebuild=self._may_rebuild,
            with_drivers=args.with_drivers,
            either_image=args.either_image,
            preflight=args.preflight,
            prices=args.prices,
            max_hourly_cost=args.max_hourly_cost,
            spent=None if previous is None else previous.cost,
            joins_autoscaler=if_set(None if previous is None else self.layout.state.with_autoscaler),
            protected=bool(parent._protect),
            spec=spec_digest(args),
        )
        return child(parent, tokens.LAYOUT, f"{stem}-layout", inputs, LayoutState)

    def _chosen_cloud(self) -> Any:
        layout = self.layout.state
        cloud = CloudSpec.model_construct(
            name=self.args.cloud.name, project=layout.site.project, location=layout.location
        )
        return {name: getattr(cloud, name) for name in cloud.model_fields_set}
