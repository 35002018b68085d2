"""Changes a node by what it is when the change lands, since watchers, updates and people write to it at once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus

from gpufleet.kube.api import Api, ApiError, Object
from gpufleet.kube.nodes import NODES, KubeNode, patch_node

_TRIES = 10


@dataclass(frozen=True)
class Edit:
    """A merge patch, in which None removes a key."""

    spec: Object = field(default_factory=dict)
    annotations: Mapping[str, str | None] = field(default_factory=dict)
    labels: Mapping[str, str | None] = field(default_factory=dict)


async def edit_node(api: Api, node: KubeNode, decide: Callable[[KubeNode], Edit | None]) -> None:
    """Decides again whenever the node has changed since it was read. A node that is gone needs no edit."""
    for left in reversed(range(_TRIES)):
        if not (edit := decide(node)):
            return
        version = node.raw["metadata"]["resourceVersion"]
        try:
            await patch_node(
                api, node.name, edit.spec, annotations=edit.annotations, labels=edit.labels, resourceVersion=version
            )
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT or not left:
                raise
        else:
            return
        if not (raw := await api.get(f"{NODES}/{node.name}")):
            return
        node = KubeNode(raw)
