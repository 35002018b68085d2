"""Arguments and results of the functions that a program invokes in the plugin."""

from typing import Any, Generic, NotRequired, TypedDict, TypeVar

from gpufleet.state import tokens

Arguments = TypeVar("Arguments")
Result = TypeVar("Result")
ERROR = "gpufleet_error"
"""As an argument, it asks for an error's message under this key of the result. Pulumi would show a traceback."""


class Function(str, Generic[Arguments, Result]):
    """A function's token, with its signature."""


class FabricsArguments(TypedDict):
    cloud: str
    project: NotRequired[str | None]


class FabricPartition(TypedDict):
    id: str
    name: str


class Fabric(TypedDict):
    """One physical InfiniBand network."""

    id: str
    name: str
    location: str
    room: dict[str, int | None]
    """How many more nodes fit, by machine type. None if the cloud does not say."""
    partitions: list[FabricPartition]
    max_partitions: NotRequired[int | None]


class FabricsResult(TypedDict):
    fabrics: list[Fabric]


class ConnectionsArguments(TypedDict):
    access: str
    """An Access, as JSON."""
    preview: bool
    after: bool
    """Never read. It delays the call until the cluster has passed."""


class ConnectionsResult(TypedDict):
    nodes: dict[str, dict[str, Any]]
    """The keywords of pulumi-command's ConnectionArgs, by node."""


class ReleaseArguments(TypedDict):
    kubeconfig: str
    namespace: str
    name: str
    description: str
    values: NotRequired[dict[str, Any] | None]
    version: NotRequired[str | None]
    """What is about to be installed. A chart in a folder has no version."""
    after: NotRequired[str | None]
    """Never read. It delays the call until the release exists."""


class ReleaseResult(TypedDict):
    description: str


class RecordedResource(TypedDict):
    type: str
    outputs: dict[str, Any]


class RemovalArguments(TypedDict):
    resources: list[RecordedResource]


class RemovalResult(TypedDict):
    refusals: list[str]


CONFIRM_RELEASE = Function[ReleaseArguments, ReleaseResult](tokens.CONFIRM_RELEASE)
LIST_FABRICS = Function[FabricsArguments, FabricsResult](tokens.LIST_FABRICS)
OPEN_CONNECTIONS = Function[ConnectionsArguments, ConnectionsResult](tokens.OPEN_CONNECTIONS)
PREPARE_RELEASE = Function[ReleaseArguments, ReleaseResult](tokens.PREPARE_RELEASE)
