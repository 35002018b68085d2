"""A cluster of VMs, as a stack file or a program describes it."""

import re
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, WrapValidator, model_validator

from gpufleet.spec.base import AnyCase, Late, Spec
from gpufleet.spec.cloud import CloudSpec
from gpufleet.spec.gate import ValidationSpec
from gpufleet.spec.hooks import Hooks
from gpufleet.spec.machine import MachineType
from gpufleet.spec.nccl import NcclSpec
from gpufleet.spec.node_controls import NodeControls
from gpufleet.spec.prices import Prices
from gpufleet.spec.quantities import MAX_NODES, NodeCount
from gpufleet.spec.resources import Resources
from gpufleet.spec.storage import DiskSpec, FilesystemSpec
from gpufleet.spec.tags import Tags, check_tags
from gpufleet.spec.text import Id, Label, MountPoint, OneOrMore, PublicKey, Script, Source, matching
from gpufleet.spec.users import Users

MAIN_POOL = "main"
"""What outputs and state call the pool that a cluster's own `nodes` and `resources` describe."""
# A dash would make node names ambiguous. At this length the longest VM name has 63 characters, the clouds' limit.
_POOL_NAME = "[a-z][a-z0-9]{0,11}"
_HELD_BY_SCRATCH = ("/var/lib/docker/", "/var/lib/containerd/", "/var/lib/gpufleet/")

Port = Annotated[int, Field(ge=1, le=65535)]
Preflight = Annotated[Literal["fail", "warn"], AnyCase]
PublicIp = Annotated[Literal["none", "dynamic", "static"], AnyCase]
PoolName = Annotated[str, matching(_POOL_NAME, "use up to 12 lowercase letters and digits, such as login")]
JumpHost = Annotated[
    str, matching(r"(\w[\w.-]*@)?\w[\w.-]*(:\d{1,5})?", "use a node's name, `none`, or user@host[:port]")
]


def _name_or_description(value: Any, _: object) -> Any:
    # A plain union would report each mistake once for each of its arms.
    return value if isinstance(value, str) else MachineType.model_validate(value)


MachineChoice = Annotated[str | MachineType, WrapValidator(_name_or_description)]


def _unix_time(seconds: int) -> int:
    """Reject a duration, which as a time would be in the past and shut the nodes down as they boot."""
    if not 10**9 <= seconds < 10**10:
        raise ValueError("expected a Unix time in seconds, such as `date -d tomorrow +%s` prints")
    return seconds


class PoolSpec(Spec):
    """Further nodes of one type."""

    nodes: NodeCount
    """A number, or a range as for the cluster."""
    resources: Resources | None = None
    """What one node must have, such as `{gpu: 0, cpu: 8..}`."""
    machine_type: MachineChoice | None = None
    """A type by its name in the catalog, or a description of one that is not listed."""
    image: Late[Id] | None = None
    """The default is the one for the machine type, whatever the cluster's `image` is."""
    fabric: Late[Id] | None = None
    """The InfiniBand network, by id or name. The cluster's `cloud.fabric` is only the main pool's."""
    partition: Late[Id] | None = None
    """An existing partition to join, by id or name. It is never deleted."""
    nvlink_domain: Late[Id] | None = Field(None, exclude_if=lambda domain: domain is None)
    """For GB200 and GB300: the id of a Crusoe NVLink domain, or of an existing Nebius NVL instance group."""
    reservation: Late[Id] | None = None
    """The id of the reservation that the nodes must come from."""
    reservation_overflow: bool = False
    """Lets nodes that the reservation has no room for be billed on demand."""
    min_busbw_gbps: PositiveFloat | None = None
    """Its own floor for all_reduce, in GB/s. The cluster's `validation.min_busbw_gbps` is only the main pool's."""

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        check_node_type(self)
        return self


def check_node_type(pool: "PoolSpec | ClusterSpec") -> None:
    if pool.resources is None and pool.machine_type is None:
        example = '"H100:8"' if isinstance(pool, ClusterSpec) else "0"
        raise ValueError(f"the node type is missing: give `resources: {{gpu: {example}}}`, or a `machine_type`")
    described = pool.machine_type
    if not isinstance(described, MachineType):
        return
    if described.gpus and pool.nodes.max > 1 and "nics" not in described.model_fields_set:
        raise ValueError("machine_type needs `nics`: how many InfiniBand ports a node has, or 0 for none")


def main_pool(cluster: Any) -> PoolSpec:
    """Gathers the main pool's fields from a cluster's spec, or from a model that has the same ones. Spares count."""
    own = {name: getattr(cluster, name) for name in ("nodes", "resources", "machine_type", "image")}
    if spares := getattr(cluster, "spares", 0):
        own["nodes"] = NodeCount.model_construct(min=cluster.nodes.min + spares, max=cluster.nodes.max + spares)
    of_cloud = {
        name: getattr(cluster.cloud, name) for name in PoolSpec.model_fields.keys() & CloudSpec.model_fields.keys()
    }
    return PoolSpec.model_construct(**own, **of_cloud, min_busbw_gbps=cluster.validation.min_busbw_gbps)


class ClusterSpec(NodeControls):
    cloud: CloudSpec
    nodes: NodeCount
    """A number, or a range such as `2..4` for as many as stock and quota allow. The count is then kept."""
    spares: Annotated[int, Field(ge=0, le=MAX_NODES)] = 0
    """Further nodes that are kept proven outside the hostfile, to take a bad node's place at once. They bill."""
    resources: Resources | None = None
    """What one node must have, such as `{gpu: "H100:8"}`. The cheapest type that fits is chosen."""
    machine_type: MachineChoice | None = None
    """A type by its name in the catalog, or a description of one that is not listed."""
    pools: Annotated[dict[PoolName, PoolSpec], Field(max_length=16)] = {}
    """Nodes of other types, by a name such as `login`. They are named like `train-login-0`."""
    allow_from: Annotated[tuple[Late[Source], ...], OneOrMore, Field(min_length=1, max_length=40)]
    """IPv4 ranges that may reach SSH. `deployer` is whichever machine runs the command, for that run only."""
    open_ports: Annotated[tuple[Port, ...], Field(max_length=7)] = ()
    """Other TCP ports that those ranges may reach."""
    public_ip: PublicIp | None = None
    """The kind of public address for every node. By default only the jump host has one, where the cloud allows that."""
    jump_host: Late[JumpHost] | None = None
    """A node's name, your own `user@host[:port]`, or `none` to connect directly. By default a CPU pool's first node."""
    ssh_keys: Annotated[tuple[Late[PublicKey], ...], OneOrMore] = ()
    """Public keys that may log in. A key that is removed from the list stops working."""
    management_key: Late[str] | None = Field(None, repr=False)
    """A private key to use in place of a generated one. Adopted VMs must already accept it. It can be changed."""
    rotate_management_key: Label | None = None
    """A label, such as a date. Each new label generates a management key and revokes the old one."""
    image: Late[Id] | None = None
    """A vendor's image or your own. The default is the one for the machine type."""
    startup_script: Late[Script] | None = Field(None, repr=False)
    """Runs as root once disks are mounted, and again at every boot. It is kept secret."""
    disks: Annotated[tuple[DiskSpec, ...], Field(max_length=8)] = ()
    filesystems: Annotated[tuple[FilesystemSpec, ...], Field(max_length=4)] = ()
    scratch: MountPoint | None = None
    """Where each node that has local NVMe disks mounts them, as one. Container images go there too."""
    users: Users = {}
    """Accounts on every node, by name. One that is taken out loses access, and keeps its files."""
    service_account: Late[Id] | None = None
    """The id of the service account that the nodes act as."""
    tags: Tags = {}
    """Labels for everything that the cluster creates in the cloud."""
    hooks: Hooks = Hooks()
    nccl: NcclSpec = NcclSpec()
    """Changes to the NCCL settings that the machine type comes with."""
    validation: ValidationSpec = ValidationSpec()
    preflight: Preflight = "fail"
    """With `warn`, a lack of stock or quota does not stop the deploy from trying."""
    prices: Prices | None = None
    max_hourly_cost: PositiveFloat | None = None
    """In US dollars. The preview fails if the cost is higher, or if a price is unknown."""
    power_off_at: Annotated[int, AfterValidator(_unix_time)] | None = None
    """A Unix time at which nodes created from now on shut themselves down. Their disks go on billing."""
    protect: bool = False
    """Refuses to destroy the cluster or any of its nodes, except one that `replace` names, with `confirm`."""

    @model_validator(mode="before")
    @classmethod
    def _reject_empty_allow_from(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("allow_from", True) in (None, [], ()):
            raise ValueError("allow_from is empty, so the nodes could not be set up: write `allow_from: [deployer]`")
        return value

    @model_validator(mode="after")
    def _check_fields_agree(self) -> Self:
        check_node_type(self)
        check_tags(self.cloud.name, self.tags)
        if (self.hooks.files or self.hooks.after_create) and self.nodes.min < self.nodes.max:
            raise ValueError("hooks on nodes need to know their names beforehand: give `nodes` one number, not a range")
        if self.spares and self.nodes.min < self.nodes.max:
            raise ValueError("spares come on top of a fixed size: give `nodes` one number, not a range")
        volumes = self.disks + self.filesystems
        if len({volume.name for volume in volumes}) < len(volumes):
            raise ValueError("disks and filesystems each need a name of their own")
        if len({volume.mount_point for volume in volumes}) < len(volumes):
            raise ValueError("disks and filesystems each need a mount of their own")
        needs = {
            "`cloud.subnet`, where the VMs are": self.cloud.subnet,
            "a `management_key` that the VMs accept": self.management_key,
        }
        if self.adopt and (missing := [text for text, value in needs.items() if value is None]):
            raise ValueError(f"adopt needs {', and '.join(missing)}")
        if len(set(self.adopt.values())) < len(self.adopt):
            raise ValueError("adopt names one VM for two nodes")
        return self

    @model_validator(mode="after")
    def _check_mounts(self) -> Self:
        volumes = self.disks + self.filesystems
        if f"{self.scratch}/".startswith(_HELD_BY_SCRATCH):
            raise ValueError("scratch: container images go there by themselves: use a folder such as /scratch")
        for path in (self.scratch or "", *(volume.mount_point for volume in volumes)):
            for name in self.users:
                # With a link in its place, the user could have any folder of the system mounted over.
                if path.startswith(f"/home/{name}/") and not self.users[name].sudo:
                    raise ValueError(f"a mount on {path} would let users.{name} become root: use a path such as /data")
        for volume in volumes if self.scratch else ():
            outer, inner = sorted([f"{self.scratch}/", f"{volume.mount_point}/"], key=len)
            if inner.startswith(outer):
                raise ValueError(
                    f"scratch: {self.scratch} overlaps {volume.mount_point}, where {volume.name} is mounted: "
                    "give each a folder of its own"
                )
        return self

    @model_validator(mode="after")
    def _check_pools(self) -> Self:
        if MAIN_POOL in self.pools:
            raise ValueError(f"pools.{MAIN_POOL}: the cluster's own `nodes` have that name: choose another")
        if (total := sum(pool.nodes.max for pool in self.all_pools().values())) > MAX_NODES:
            raise ValueError(
                f"{'pools' if self.pools else 'spares'}: a cluster has up to {MAX_NODES:,} nodes in all, not {total:,}"
            )
        if self.prices and (unknown := sorted(self.prices.pool_node_hour.keys() - self.pools.keys())):
            raise ValueError(f"prices.pool_node_hour: `pools` has no {unknown[0]!r}")
        return self

    def all_pools(self) -> dict[str, PoolSpec]:
        return {MAIN_POOL: main_pool(self), **self.pools}


def pool_prefix(cluster: str, pool: str) -> str:
    """Returns what the names of a pool's nodes and resources start with."""
    return cluster if pool == MAIN_POOL else f"{cluster}-{pool}"


def node_names(prefix: str, count: int, without: tuple[str, ...]) -> list[str]:
    """Return the first `count` of PREFIX-0, PREFIX-1 and so on, skipping those in `without`."""
    candidates = (f"{prefix}-{index}" for index in range(count + len(without)))
    return [name for name in candidates if name not in without][:count]


@lru_cache(maxsize=4096)  # A plan asks a dozen times for each node.
def split_node_name(cluster: str, name: str) -> tuple[str | None, int] | None:
    """Returns a node's pool, which is None for the main one, and its number. None if it is no node's name."""
    parts = re.fullmatch(rf"{re.escape(cluster)}(?:-({_POOL_NAME}))?-(0|[1-9][0-9]*)", name)
    return (parts[1], int(parts[2])) if parts else None


def pool_of(cluster: str, node: str) -> str:
    parts = split_node_name(cluster, node)
    return (parts and parts[0]) or MAIN_POOL
