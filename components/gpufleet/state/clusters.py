"""A deployed stack's clusters, in the same terms for every kind."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gpufleet.clouds.model import Maintenance, Site
from gpufleet.errors import GpufleetError
from gpufleet.findings.model import Validation
from gpufleet.spec.cluster import MAIN_POOL
from gpufleet.spec.provider import ProviderArgs
from gpufleet.spec.task import Mount
from gpufleet.state.node_group import GroupState
from gpufleet.state.orders import NodeOrder, Repair
from gpufleet.state.validation import ValidationInputs
from gpufleet.wording import name_list


@dataclass(frozen=True)
class Node:
    name: str
    """As findings name it. In a SlurmCluster that is the worker's name."""
    aliases: tuple[str, ...] = ()
    """Its cloud id, and a Slurm worker's name in Kubernetes."""
    quarantined: bool = False
    id: str | None = None
    """Its VM's id, which an order names."""
    spare: bool = False
    """It is kept outside the hostfile, to take a bad node's place."""
    running: bool = True
    proven: bool = False
    """Whether its pass is recorded."""
    maintenance: Maintenance | None = None
    """Like `running`, it is as of the last update or refresh."""


@dataclass(frozen=True)
class NodeGroup:
    """Nodes that share a verdict: a pool of a VmCluster, or one node group of a Kubernetes or Slurm cluster."""

    name: str
    """CLUSTER for a main pool, or else CLUSTER-POOL or CLUSTER-GROUP."""
    inputs: ValidationInputs
    """How to reach the nodes, and what they must meet."""
    nodes: Sequence[Node] = ()
    """An autoscaler may have changed them since."""
    unfinished: bool = False
    """Whether an update has changed the nodes, or begun to, since their verdict."""
    mounts: Sequence[Mount] = ()
    """The cluster's disks and filesystems, for a task's container."""
    host_keys: Mapping[str, str] = field(default_factory=dict)
    provider: ProviderArgs = field(default_factory=ProviderArgs)
    place: Mapping[str, str] = field(default_factory=dict)
    """Its project, location and fabric, by the label that a ticket gives each."""

    def node_names(self) -> list[str]:
        login = self.inputs.slurm and self.inputs.slurm.login
        return [*([login.name] if login else []), *(node.name for node in self.nodes)]

    def has_nodes(self, names: Collection[str]) -> bool:
        return set(names) <= {*self.node_names(), *(alias for node in self.nodes for alias in node.aliases)}

    def ready_spares(self) -> list[Node]:
        """Returns the spares that a `swap` order may use. The plugin checks one again before it does."""
        return [node for node in self.nodes if node.spare and node.running and node.proven and not node.quarantined]

    def has_whole_gpus(self) -> bool:
        """A pool stands for its whole VmCluster, which is taken to have some."""
        kubernetes = self.inputs.kubernetes
        return bool(self.inputs.access) or (self.inputs.has_gpus() and not (kubernetes and kubernetes.shared))


def place_of(
    site: Site, location: str | None, fabric: str | None, fabric_name: str | None, partition: str | None
) -> dict[str, str]:
    named = f"{fabric_name} ({fabric})" if fabric and fabric_name not in (None, fabric) else fabric
    place = {"Project": site.project, "Location": location, "Fabric": named, "InfiniBand partition": partition}
    return {label: value for label, value in place.items() if value}


def login_group(groups: Sequence[NodeGroup]) -> NodeGroup:
    """Returns where people log in: the CPU pool that has the jump host, else the first CPU pool, else the first."""
    of_cpus = [group for group in groups if not group.inputs.has_gpus()]
    jumps = [
        group for group in of_cpus if group.inputs.access and group.has_nodes([group.inputs.access.jump_host or ""])
    ]
    return (*jumps, *of_cpus, *groups)[0]


@dataclass(frozen=True)
class KubernetesDetails:
    kubeconfig: str = field(repr=False)
    open_ports: Sequence[int]
    system: GroupState | None
    groups: Sequence[GroupState]


@dataclass(frozen=True)
class Cluster:
    name: str
    kind: Literal["vm", "kubernetes", "slurm", "external"]
    """`external` is the target of an NcclValidation that gpufleet did not create."""
    groups: Sequence[NodeGroup]
    validations: Mapping[str, Validation]
    """The recorded verdicts by group, and the GPU software's or Slurm's start-up if that did not pass."""
    hourly_usd: float | None = None
    kubernetes: KubernetesDetails | None = None
    users: Sequence[str] = ()
    """The names in its `users`."""
    repairs: Sequence[Repair] = ()
    """The latest orders that were carried out, oldest first."""
    protected: bool = False
    proven: Collection[str] = ()
    """The ids of the nodes whose passes are recorded, including any that an autoscaler added."""
    lapsed: Collection[str] = ()
    """The ids of those that have lost a pass."""

    @property
    def nodes(self) -> list[Node]:
        return [node for group in self.groups for node in group.nodes]

    @property
    def unfinished(self) -> bool:
        return any(group.unfinished for group in self.groups)

    def has_done(self, order: NodeOrder) -> bool:
        """Whether the order was carried out, or needs nothing since the node has another VM."""
        is_recorded = any((it.node, it.label) == (order.node, order.label) for it in self.repairs)
        # A node group's new node has another name.
        is_recorded |= any(it.node_id == order.node_id and it.new_node_id for it in self.repairs)
        named = (node for node in self.nodes if order.node in (node.name, *node.aliases))
        return is_recorded or any(node.id not in (None, order.node_id) for node in named)

    def pool(self, name: str) -> NodeGroup:
        if self.kind != "vm":
            raise GpufleetError(
                f"--pool: {self.name} has no pools. Name a node group with --cluster {self.name}-GROUP."
            )
        pools = {group.inputs.pool or MAIN_POOL: group for group in self.groups}
        if name not in pools:
            raise GpufleetError(f"--pool: {self.name} has no {name!r}. Name one of: {', '.join(pools)}.")
        return pools[name]


@dataclass(frozen=True)
class Stack:
    name: str
    clusters: Sequence[Cluster]
    project: str = ""

    def find_cluster(self, name: str | None) -> Cluster:
        """Returns the named cluster or the only one, among those that gpufleet created."""
        created = [cluster for cluster in self.clusters if cluster.kind != "external"]
        matches = [cluster for cluster in created if name in (None, cluster.name)]
        if len(matches) != 1:
            raise self._which(name, [cluster.name for cluster in created])
        return matches[0]

    def named_clusters(self, name: str | None) -> list[Cluster]:
        """Returns the named cluster, or all."""
        if not (matches := [cluster for cluster in self.clusters if name in (None, cluster.name)]):
            raise self._which(name, [cluster.name for cluster in self.clusters])
        return matches

    def find_group(self, name: str | None, nodes: Collection[str] = ()) -> NodeGroup:
        """Returns the group that a cluster's or group's `name` and the names of some `nodes` leave no doubt about."""
        every = [(cluster, group) for cluster in self.clusters for group in cluster.groups]
        matches = [(cluster, group) for cluster, group in every if name in (None, cluster.name, group.name)]
        preferences: list[Callable[[Cluster, NodeGroup], bool]] = [
            lambda _, group: group.has_nodes(nodes),
            lambda _, group: group.name == name,
            lambda _, group: group.inputs.pool is None,
            lambda cluster, _: cluster.kind != "external",
            lambda _, group: group.has_whole_gpus(),
        ]
        for is_preferred in preferences:
            matches = [match for match in matches if is_preferred(*match)] or matches
        if len(matches) == 1:
            return matches[0][1]
        owners = {cluster.name for cluster, group in matches if nodes and group.has_nodes(nodes)}
        if len(owners) == 1:
            # Every group of a SlurmCluster has its login node.
            return matches[0][1]
        if nodes and matches and not owners:
            known = name_list(dict.fromkeys(node for _, group in every for node in group.node_names())) or "none"
            raise GpufleetError(
                f"no one cluster or node group of stack {self.name} has {name_list(nodes)}. Its nodes are: {known}. "
                "For a node that an autoscaler added, give --cluster too."
            )
        raise self._which(None if matches else name, [group.name for _, group in matches or every])

    def find_groups(self, name: str | None, nodes: Sequence[str] = (), pool: str | None = None) -> list[NodeGroup]:
        """Like `find_group`, but of a VmCluster it returns every pool that is left, the main one first."""
        first = self.find_group(name, nodes[:1])
        cluster = next(cluster for cluster in self.clusters if any(group is first for group in cluster.groups))
        if pool is not None:
            groups = [cluster.pool(pool)]
        elif cluster.kind == "vm":
            groups = list(cluster.groups) if name in (None, cluster.name) else [first]
        else:
            return [self.find_group(name, nodes)]
        if unknown := [node for node in nodes if not any(group.has_nodes([node]) for group in groups)]:
            known = name_list(node for group in groups for node in group.node_names()) or "none"
            raise GpufleetError(f"there is no node {unknown[0]!r}. The nodes are: {known}.")
        return [group for group in groups if not nodes or any(group.has_nodes([node]) for node in nodes)]

    def slurm_login(self, name: str | None) -> list[str]:
        """Returns the login node's name, if `name` leaves one cluster and that runs Slurm."""
        clusters = [it for it in self.clusters if it.kind != "external" and name in (None, it.name)]
        logins = [it.inputs.slurm.login for each in clusters for it in each.groups if it.inputs.slurm]
        return [login.name for login in logins[:1] if login] if len(clusters) == 1 else []

    def _which(self, unknown: str | None, choices: Sequence[str]) -> GpufleetError:
        if not choices:
            return GpufleetError(f"stack {self.name} has no deployed GPU nodes. Run `pulumi up` first.")
        problem = f"has no {unknown!r}" if unknown else "has several"
        return GpufleetError(f"--cluster: stack {self.name} {problem}. Name one of: {', '.join(choices)}.")
