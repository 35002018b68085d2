"""A node set's inputs and state."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Self

from pydantic import Field, Json

from gpufleet.clouds.model import Address, Disk, Network, Node, PublicIp, Purchase, Record, Site
from gpufleet.findings.model import Finding
from gpufleet.spec.gate import ValidationSpec
from gpufleet.spec.machine import MachineType
from gpufleet.spec.node_controls import NodeControls
from gpufleet.spec.traits import cloud_traits
from gpufleet.state.access import Access, jumps_through_a_node, node_pool
from gpufleet.state.base import AS_ONE_STRING, OptionalId, digest
from gpufleet.state.orders import Repair
from gpufleet.state.setup import SetupSettings
from gpufleet.state.validation import StoredSettings
from gpufleet.state.volume import Volume
from gpufleet.wording import grouped

EXTRAS = ("address", "local_disks")
"""What a VM has only if it was created with it."""


class Member(Record):
    """One node, under the name that users know it by."""

    name: str
    vm: Node
    generation: int = 0
    """How many times the node has been replaced."""
    template: str
    """The digest of the settings that cannot change on a VM. If it was read from the VM's name, only its start."""
    script: str | None
    """The digest of the startup script that it should have run."""
    labels: tuple[str, ...] = ()
    """The `replace` labels and `adopt` ids that were already acted on."""
    host_key: str | None = None
    on_trial: bool = False
    """Changed by a rollout, and not validated since."""
    is_unlabelled: bool = False
    """Found by a refresh, which cannot know which `replace` label the VM was created for."""
    volumes: dict[str, str] | None = None
    """By id, the sources of the volumes that gpufleet gave it. None in state of version 0.1.0."""
    service_account: str | None = None
    """The one that gpufleet gave it."""
    machine: str | None = None
    """The name of its type, if it is not in the main pool. Empty if that is unknown."""
    has_gpus: bool = True
    has_local_disks: bool = False
    """It was ordered with them, and they bill until it is replaced, with or without `scratch`."""
    swaps: int = 0
    """How often a spare has taken this VM's place."""


Members = Annotated[dict[str, Member], *AS_ONE_STRING]


def node_path(name: str) -> str:
    """Names one node in a diff. Under a property that exists, Pulumi would show all of that property as deleted."""
    return f'node["{name}"]'


class NodePool(Record):
    """What the nodes of one pool are built from."""

    names: tuple[str, ...]
    least: int
    """The fewest nodes that are acceptable."""
    machine: MachineType
    image: str
    boot_disk_gib: int
    purchase: Purchase
    partition: OptionalId = None
    min_busbw_gbps: float | None = None
    """For a pool other than the main one, whose floor is in `validation`."""


class NodeSetInputs(NodePool):
    """The fields of NodePool describe the main pool."""

    site: Site
    token: str
    revision: int
    cluster: str
    location: str
    network: Network
    shared_network: bool
    public_ip: PublicIp | None = None
    jump_host: str | None = None
    allow_from: tuple[str, ...]
    public_key: str
    private_key: str = Field(repr=False)
    volumes: tuple[Volume, ...]
    orders: NodeControls
    protected: bool
    power_off_at: int | None = None
    before_destroy: str | None = Field(None, repr=False)
    setup: SetupSettings
    validation: StoredSettings
    pools: dict[str, NodePool] = {}
    """The pools beside the main one."""
    spares: int = 0
    """How many of the main pool's `names` are spares."""
    reserves_address: bool = False
    """Whether the jump node has a public address that outlives its VM."""
    given: dict[str, int] = {}
    """From the claim: by the digest of its id, the last revision that gave the nodes a volume or service account."""
    service_account: str | None = None
    tags: dict[str, str] = {}
    live: bool | None = None
    """True in an `up`, and false in a preview."""

    def all_pools(self) -> dict[str | None, NodePool]:
        return {None: self, **{name: self.pools[name] for name in sorted(self.pools)}}

    def all_names(self) -> list[str]:
        return [name for pool in self.all_pools().values() for name in pool.names]

    def pool_name(self, node: str) -> str | None:
        return node_pool(self.cluster, node)

    def pool_of(self, node: str) -> NodePool:
        """For a node of a pool that has been removed, it returns the main pool."""
        return self.pools.get(self.pool_name(node) or "", self)

    def by_pool(self, nodes: Iterable[str]) -> dict[str | None, list[str]]:
        return grouped(nodes, self.pool_name)

    def jump_node(self) -> str | None:
        """Returns the node that should be the jump host, if one should."""
        if self.public_ip == "none" or not jumps_through_a_node(self.cluster, self.jump_host):
            return None
        named = self.jump_host
        return named if named and named in self.pool_of(named).names else self.names[0]

    def disks_of(self, node: str) -> list[Disk]:
        return [disk for volume in self.volumes if (disk := volume.disk_of(node))]

    def volume_ids(self) -> set[str]:
        return {disk.id for volume in self.volumes for disk in volume.disks.values()}

    def extras_of(self, node: str) -> tuple[str, ...]:
        """Returns those of EXTRAS that the node needs. A GPU node is never rebuilt to become the jump host."""
        machine, traits = self.pool_of(node).machine, cloud_traits(self.site.cloud)
        others_differ = self.reserves_address or (traits.private_nodes and not self.public_ip)
        needs = {
            "address": not machine.gpus and others_differ and node == self.jump_node(),
            "local_disks": self.setup.scratch and machine.local_disks and traits.local_disks_on_request,
        }
        return tuple(extra for extra in EXTRAS if needs[extra])

    def template_of(self, node: str, extras: Sequence[str] | None = None, disks: Iterable[str] = ()) -> str:
        # This recipe is part of the state's format: changing it would roll every node.
        pool = self.pool_of(node)
        later = [*([] if pool is self else [pool.machine.name]), *(self.extras_of(node) if extras is None else extras)]
        address = self.public_ip or "dynamic"
        return digest(pool.image, pool.boot_disk_gib, pool.purchase.spot, address, sorted(disks), *later)

    def validation_of(self, pool: str | None) -> ValidationSpec:
        floor = {"min_busbw_gbps": self.pools[pool].min_busbw_gbps} if pool else {}
        return self.validation.model_copy(update=floor)

    def replaces_bad_nodes(self) -> bool:
        return self.validation.on_failure == "replace" and not self.orders.stopped

    def script(self) -> str | None:
        return self.setup.script_digest(self.token)


class NodeSummary(Record):
    """An entry of the `nodes` output."""

    name: str
    id: str
    cloud_name: str
    private_ip: str | None
    public_ip: str | None
    status: str
    quarantined: bool
    spare: bool = Field(False, exclude_if=lambda spare: not spare)
    pool: str | None = Field(None, exclude_if=lambda pool: pool is None)
    topology: tuple[str, ...] = Field((), exclude_if=lambda path: not path)


class NodeSetState(NodeSetInputs):
    members: Members
    strays: tuple[Node, ...] = ()
    """VMs that have the cluster's token and are not members, such as those that a killed run created."""
    forgone: tuple[str, ...] = ()
    """Names within a range of `nodes` that there was no stock for."""
    epoch: int = 0
    """Counts finished changes, so that a code allows one of them only."""
    starts: int = 0
    """Counts restarts, after which a node may be on other hardware."""
    applied_revision: int = 0
    """The claim's revision as of the last update. A gap shows an update that never finished."""
    failed_tests: int = 0
    """Counts the validations during updates that did not pass, so that the cluster is validated again."""
    healthy_as: str | None = None
    """With `on_failure: replace`, the digest of what last passed."""
    unreached: tuple[Finding, ...] = ()
    """What Setup must skip: each node that SSH did not reach, or all of them if the edit was refused."""
    rollout_problems: tuple[Finding, ...] = ()
    """Why the last update did not finish."""
    ssh_user: str
    pool_starts: dict[str, int] = {}
    pool_failed_tests: dict[str, int] = {}
    pool_healthy_as: dict[str, str | None] = {}
    """Like `starts`, `failed_tests` and `healthy_as`, which are the main pool's, for each other pool."""
    ranks_by_leaf: bool = False
    """Whether the hostfile keeps the nodes of a leaf together. A cluster of version 0.1.0 keeps its order."""
    addresses: tuple[Address, ...] = ()
    """The reserved addresses that exist."""
    left_disks: tuple[Disk, ...] = ()
    """Disks and filesystems that the cluster created, that are in none of its volumes, and that still bill."""
    discarding: tuple[str, ...] = ()
    """Ids of the disks of removed volumes with `keep: false`, which are deleted once they are detached."""
    spare_names: tuple[str, ...] = ()
    """The nodes that are spares now. A swap changes which, and no name."""
    repairs: tuple[Repair, ...] = ()

    def optional_spares(self) -> set[str]:
        """Returns the spares that the nodes in service can do without, which a jump node is not."""
        is_way_in = cloud_traits(self.site.cloud).private_nodes and not self.public_ip
        return set(self.spare_names) - {self.jump_node() if is_way_in else None}

    def of_pool(self, pool: str | None, field: str) -> Any:
        """Returns a pool's `starts`, `failed_tests` or `healthy_as`."""
        if pool is None:
            return getattr(self, field)
        return getattr(self, f"pool_{field}").get(pool, NodeSetState.model_fields[field].default)

    def with_pool(self, pool: str | None, field: str, value: object) -> Self:
        """The reverse of `of_pool`."""
        others = f"pool_{field}"
        return self.model_copy(update={others: getattr(self, others) | {pool: value}} if pool else {field: value})

    def sorted_members(self) -> list[Member]:
        return sorted(self.members.values(), key=lambda m: (self.pool_name(m.name) or "", len(m.name), m.name))


class NodeSetOutputs(NodeSetState):
    """The state, with what other resources and the stack read of it."""

    access: Json[Access]
    nodes: tuple[NodeSummary, ...]
    hostfile: str
    ssh_config: str
    known_hosts: str
    has_local_disks: bool = False
    """Whether any member does."""
