"""Inputs and outputs of the claims, which record ownership before anything is created."""

from typing import Any

from gpufleet.clouds.model import Network, Record, Site


class ClaimInputs(Record):
    cloud: str
    project: str | None = None
    discarded_volumes: tuple[str, ...] = ()
    """The names of the volumes with `keep: false`."""
    volumes: tuple[str, ...] | None = None
    """The names of all volumes, or None in a preview. The disks of any other volume are in no output."""
    displaces: tuple[str, ...] = ()
    """The clusters that the program drops as it adds this one."""
    tags: dict[str, str] = {}
    kubernetes: bool = False
    """Whether the tags also go on a control plane and its node groups."""
    racks: bool = False
    """Whether it may have created NVLink domains. Others' credentials need no right to list those."""


class ClaimState(ClaimInputs):
    site: Site
    token: str
    once_kept: tuple[str, ...] = ()
    """Ids of the disks that a volume had before it got `keep: false`. Only their disk set may delete them."""
    dropped_tags: tuple[str, ...] = ()
    """Keys that `tags` no longer has, and that some object may still have."""


class NodeClaimInputs(Record):
    site: Site
    token: str
    network: Network
    intent: dict[str, Any]
    """The inputs that decide which VMs should exist."""
    on_nodes: dict[str, Any] | None = None
    """The other inputs that make an update change the nodes."""
    live: bool = False
    """True in an `up`, and false in a preview."""


class NodeClaimState(NodeClaimInputs):
    revision: int
    """Counts the edits to those inputs."""
    given: dict[str, int] = {}
    """By the digest of its id, the last revision that gave the nodes a volume or a service account."""
