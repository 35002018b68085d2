"""A VmCluster's arguments: the stack file's model, with the short forms that type checkers should accept."""

import re
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import pulumi

from gpufleet.program.support.args import Args, ArgsError, Fields
from gpufleet.spec.cloud import CloudSpec
from gpufleet.spec.cluster import (
    MAIN_POOL,
    ClusterSpec,
    PoolSpec,
    Preflight,
    PublicIp,
    node_names,
    pool_of,
    pool_prefix,
    split_node_name,
)
from gpufleet.spec.gate import ValidationSpec
from gpufleet.spec.hooks import Hooks
from gpufleet.spec.machine import MachineType
from gpufleet.spec.nccl import NcclSpec
from gpufleet.spec.node_controls import Timeouts
from gpufleet.spec.prices import Prices
from gpufleet.spec.quantities import NodeCountInput
from gpufleet.spec.resources import ResourcesInput
from gpufleet.spec.storage import DiskSpec, FilesystemSpec
from gpufleet.spec.users import UserSpec


class VmClusterArgs(Args, ClusterSpec):
    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            cloud: str | CloudSpec | Fields,
            nodes: NodeCountInput,
            allow_from: Sequence[pulumi.Input[str]],
            spares: int = ...,
            resources: ResourcesInput | None = ...,
            machine_type: str | MachineType | Fields | None = ...,
            pools: Mapping[str, PoolSpec | Fields] = ...,
            open_ports: Sequence[int] = ...,
            public_ip: PublicIp | None = ...,
            jump_host: pulumi.Input[str] | None = ...,
            ssh_keys: Sequence[pulumi.Input[str]] = ...,
            management_key: pulumi.Input[str] | None = ...,
            rotate_management_key: str | None = ...,
            image: pulumi.Input[str] | None = ...,
            startup_script: pulumi.Input[str] | None = ...,
            disks: Sequence[DiskSpec | Fields] = ...,
            filesystems: Sequence[FilesystemSpec | Fields] = ...,
            scratch: str | None = ...,
            users: Mapping[str, UserSpec | Fields] = ...,
            service_account: pulumi.Input[str] | None = ...,
            tags: Mapping[str, str] = ...,
            hooks: Hooks | Fields = ...,
            nccl: NcclSpec | Fields = ...,
            validation: ValidationSpec | Fields | bool = ...,
            preflight: Preflight = ...,
            prices: Prices | Fields | None = ...,
            max_hourly_cost: float | None = ...,
            power_off_at: int | None = ...,
            protect: bool = ...,
            without: Sequence[str] = ...,
            replace: Mapping[str, str] = ...,
            quarantine: Sequence[str] = ...,
            adopt: Mapping[str, pulumi.Input[str]] = ...,
            stopped: bool = ...,
            batch_size: int | None = ...,
            confirm: str | None = ...,
            force: str | None = ...,
            on_shortfall: Literal["keep", "rollback"] = ...,
            timeouts: Timeouts | Fields = ...,
        ) -> None: ...


def check_node_names(cluster: str, spec: ClusterSpec) -> None:
    """Checks the node names and file paths in a spec. A mistyped name would otherwise be silently ignored."""
    pools = {
        pool: node_names(pool_prefix(cluster, pool), each.nodes.max, spec.without)
        for pool, each in spec.all_pools().items()
    }
    for name in spec.without:
        if not split_node_name(cluster, name) or pool_of(cluster, name) not in pools:
            examples = " or ".join(f"{pool_prefix(cluster, pool)}-1" for pool in pools)
            raise ArgsError(f"{cluster}: without: {name!r} is not a node's name, such as {examples}")
    used = {"replace": [*spec.replace], "quarantine": [*spec.quarantine], "adopt": [*spec.adopt]}
    if isinstance(spec.jump_host, str) and _looks_like_a_node(cluster, spec.jump_host, pools):
        used["jump_host"] = [spec.jump_host]
    for field, mentioned in used.items():
        _check_exist(f"{cluster}: {field}", mentioned, [*pools.values()])
    with_disks = [name for disk in spec.disks for name in disk.existing]
    _check_exist(f"{cluster}: disks.existing", with_disks, [pools[MAIN_POOL]], " with disks" if spec.pools else "")
    for pool, names in pools.items():
        if set(names) <= set(spec.quarantine):
            where = f" of pool {pool}" if spec.pools else ""
            raise ArgsError(f"{cluster}: quarantine: at least one node{where} must stay in service")
    if absent := [file.source for file in spec.hooks.files if not Path(file.source).exists()]:
        raise ArgsError(f"{cluster}: hooks.files: there is no {absent[0]} in {Path.cwd()}, the program's folder")


def claim_node_names(cluster: str, spec: ClusterSpec) -> None:
    """Refuses a pool whose nodes would have the names of another cluster's, as `a` with pool `b` and `a-b` do."""
    owners = _owners(pulumi.runtime.get_root_resource())
    for pool in spec.all_pools():
        prefix = pool_prefix(cluster, pool)
        if (other := owners.setdefault(prefix, cluster)) != cluster:
            raise ArgsError(
                f"{cluster}: pools: it and {other} would both have a node {prefix}-0: choose another name for the new "
                "pool or cluster"
            )


@lru_cache(maxsize=1)
def _owners(stack: pulumi.Resource | None) -> dict[str, str]:
    """Returns this run's clusters, by what their nodes' names start with."""
    return {}


def _check_exist(field: str, mentioned: list[str], pools: list[list[str]], which: str = "") -> None:
    known = {name for names in pools for name in names}
    if unknown := [name for name in mentioned if name not in known]:
        ranges = ", ".join(names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}" for names in pools)
        raise ArgsError(f"{field}: there is no node {unknown[0]!r}{which}, only {ranges}: correct or remove it")


def _looks_like_a_node(cluster: str, host: str, pools: Collection[str]) -> bool:
    """Tells a mistyped node name from the user's own bastion, which has another name, a user, a domain or a port."""
    prefixes = [pool_prefix(cluster, pool) for pool in pools]
    others = {*pools, *prefixes[1:]} - {MAIN_POOL}
    if split_node_name(cluster, host) or host.lower() in others:
        return True
    parts = re.fullmatch(r"(?:([\w-]+)-)?\d+", host)
    return bool(parts and (not parts[1] or get_close_matches(parts[1].lower(), [cluster, *others], cutoff=0.8)))
