"""Reads the clusters out of a stack's state, whatever its program chose to export."""

import json
from dataclasses import replace
from typing import Any

from gpufleet.masking import SECRETS_INPUT, remember
from gpufleet.state import tokens
from gpufleet.state.clusters import Cluster, Node, NodeGroup, Stack
from gpufleet.state.stack_kubernetes import kubernetes_cluster
from gpufleet.state.stack_resources import StackResource, StackResources
from gpufleet.state.stack_vms import vm_cluster
from gpufleet.state.validation import ValidationInputs


def read_stack(exported: str) -> Stack:
    """Parses the output of `pulumi stack export --show-secrets`, and registers its secrets for masking."""

    def reveal(value: dict[str, Any]) -> Any:
        return json.loads(value["plaintext"], object_hook=reveal) if "plaintext" in value else value

    deployment = json.loads(exported, object_hook=reveal).get("deployment") or {}
    # An order changes no input, so only this shows that a run of one is under way, or was killed.
    updating = {it["resource"]["urn"] for it in deployment.get("pending_operations") or () if it["type"] == "updating"}
    resources = [
        StackResource.model_validate(it | {"initErrors": ["interrupted"]} if it["urn"] in updating else it)
        for it in deployment.get("resources") or ()
    ]
    remember(secret for resource in resources for secret in resource.inputs.get(SECRETS_INPUT, ()))
    stack = StackResources(resources)
    clusters = [vm_cluster(stack, found) for found in stack.all(tokens.NODE_SET)]
    clusters += [kubernetes_cluster(stack, found) for found in stack.all(tokens.KUBECONFIG)]
    tests = [found for found in stack.all(tokens.VALIDATION) if found.urn in stack.attributed]
    proven = {id_ for test in tests for id_ in test.outputs.get("proven", ())}
    lapsed = {id_ for test in tests for id_ in test.outputs.get("lapsed", ())}
    clusters = [replace(cluster, proven=proven, lapsed=lapsed) for cluster in clusters]
    clusters += [_external(found) for found in stack.all(tokens.VALIDATION) if found.urn not in stack.attributed]
    root = stack.root()
    name, project = root.urn.removeprefix("urn:pulumi:").split("::")[:2] if root else ("in use", "")
    return Stack(name, clusters, project)


def _external(validation: StackResource) -> Cluster:
    inputs = ValidationInputs.model_validate(validation.inputs)
    nodes = [Node(host.name, (host.id,) if host.id else ()) for host in inputs.hosts]
    group = NodeGroup(inputs.name, inputs, nodes, host_keys=validation.outputs.get("host_keys", {}))
    proven = set(validation.outputs.get("proven", ()))
    return Cluster(inputs.name, "external", [group], {inputs.name: validation.verdict()}, proven=proven)
