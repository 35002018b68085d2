"""Keeps users' work off a node until gpufleet gives it back. A cordon that someone else made is never lifted."""

from contextlib import suppress

from pydantic import BaseModel, ValidationError

from gpufleet.kube.api import Api
from gpufleet.kube.drain import DRAINING, WAS_CORDONED, is_draining
from gpufleet.kube.edits import Edit, edit_node
from gpufleet.kube.nodes import KubeNode, patch_node
from gpufleet.spec.slurm import FOR_REPAIR

REASON = "gpufleet/drain-reason"
"""The annotation on a node whose cordon is ours to lift."""
TRIAL = "gpufleet/on-trial"
"""The annotation on a node that was rebooted or replaced, until it has passed its tests."""


class Trial(BaseModel, frozen=True, defer_build=True):
    is_verified: bool = False
    """Whether it offers its GPUs, and CUDA has run on them."""
    worker: str | None = None
    """The Slurm worker that it, or the node that it replaces, had."""
    their_reason: str = ""
    """Why someone else had drained that worker. Soperator undrains a worker as it starts."""


def trial_of(node: KubeNode) -> Trial | None:
    with suppress(ValidationError):
        return Trial.model_validate_json(node.annotations[TRIAL]) if TRIAL in node.annotations else None
    return Trial()


def is_held(node: KubeNode) -> bool:
    return TRIAL in node.annotations or node.annotations.get(REASON, "").startswith(FOR_REPAIR)


def has_their_cordon(node: KubeNode) -> bool:
    return node.cordoned and REASON not in node.annotations and node.annotations.get(DRAINING) != "true"


async def hold(api: Api, node: KubeNode, reason: str, trial: Trial | None = None) -> None:
    def held(node: KubeNode) -> Edit:
        annotations = {TRIAL: trial.model_dump_json()} if trial else {}
        if not has_their_cordon(node):
            # The end of an edit's drain must not lift this cordon.
            annotations |= {REASON: reason} | ({DRAINING: WAS_CORDONED} if is_draining(node) else {})
        return Edit({"unschedulable": True}, annotations)

    await edit_node(api, node, held)


async def set_trial(api: Api, node: KubeNode, trial: Trial) -> None:
    await patch_node(api, node.name, annotations={TRIAL: trial.model_dump_json()})


async def release(api: Api, node: KubeNode, trial: Trial | None = None) -> None:
    """Lifts our cordon, and ends any trial. With `trial`, that takes its place."""

    def released(node: KubeNode) -> Edit:
        annotations = {REASON: None, TRIAL: trial.model_dump_json() if trial else None}
        # An edit, or the cloud's own repair, lifts the cordon when it ends.
        lifts = REASON in node.annotations and not (is_draining(node) or node.cloud_repair)
        if REASON in node.annotations and is_draining(node):
            annotations[DRAINING] = "true"
        return Edit({"unschedulable": None} if lifts else {}, annotations)

    await edit_node(api, node, released)
