"""Turns a stack file's `clusters` into components and stack outputs."""

from collections.abc import Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple

import pulumi

from gpufleet.errors import GpufleetError
from gpufleet.program.support.args import ArgsError, cloud_name
from gpufleet.program.support.dropped_clusters import check_dropped
from gpufleet.program.support.gate import any_gate_fails
from gpufleet.program.support.outputs import deferred
from gpufleet.program.support.overrides import note_config_read
from gpufleet.program.support.plugin_resource import PluginResource
from gpufleet.program.support.secret_config import read_with_secrets
from gpufleet.program.support.stack_outputs import stack_outputs
from gpufleet.spec.base import Spec
from gpufleet.spec.problems import parse
from gpufleet.state import tokens
from gpufleet.state.cluster_kind import KindInputs


class Kind(NamedTuple):
    """A kind of cluster. Each field is a `module.name` under gpufleet, so a stack imports only the kinds it has."""

    spec: str
    check: str
    """Takes the cluster's name and spec, and raises for mistakes that the spec alone cannot show."""
    component: str


DEFAULT_KIND = "vm"
KINDS = {
    "vm": Kind("spec.cluster.ClusterSpec", "program.vm.args.check_node_names", "program.vm.cluster.VmCluster"),
    "kubernetes": Kind(
        "spec.kubernetes.KubernetesSpec",
        "program.kubernetes.checks.check_groups",
        "program.kubernetes.cluster.KubernetesCluster",
    ),
    "slurm": Kind(
        "spec.slurm_cluster.SlurmClusterSpec", "program.slurm.checks.check_slurm", "program.slurm.cluster.SlurmCluster"
    ),
}


def read_clusters() -> dict[str, Spec]:
    """Reads and checks every cluster in the stack's config."""
    note_config_read()
    config = pulumi.Config()
    written = config.get_object("clusters")
    if not isinstance(written, dict):
        # Reading this as no clusters would destroy them all, because of a typo in one key.
        raise ArgsError(
            f"the stack's config needs `{config.full_key('clusters')}`: a mapping of names to specs. "
            "Check the key's spelling, case and indentation. To have no clusters, write `{}`."
        )
    specs, problems = {}, []
    for name, fields in written.items():
        try:
            specs[name] = read_with_secrets(partial(read_cluster, name), fields, "clusters", name)
        except (GpufleetError, ArgsError) as error:
            problems.append(str(error))
    if problems:
        raise ArgsError("\n".join(problems))
    return specs


def read_cluster(name: str, fields: object) -> Spec:
    kind = DEFAULT_KIND
    if isinstance(fields, dict):
        if "node_groups" in fields and "kind" not in fields:
            raise GpufleetError(f"clusters.{name}.node_groups: a cluster of VMs has none: add `kind: kubernetes`")
        kind = str(fields.get("kind", kind)).strip().lower()
        fields = {key: value for key, value in fields.items() if key != "kind"}
    if kind not in KINDS:
        raise GpufleetError(f"clusters.{name}.kind: expected {' or '.join(KINDS)}, not {kind[:80]!r}")
    spec: Spec = parse(_load(KINDS[kind].spec), fields, f"clusters.{name}")
    _load(KINDS[kind].check)(cloud_name(name), spec)
    return spec


def deploy_clusters(specs: Mapping[str, Spec]) -> dict[str, Any]:
    """Deploys the clusters, and exports them as `clusters`. No verdict fails the deploy until all have finished."""
    dropped = check_dropped(specs)
    clusters = {}
    with deferred() as (exported, awaited):
        for name, spec in specs.items():
            kind = _kind_of(spec)
            inputs = KindInputs.model_construct(cluster=name, kind=kind)
            PluginResource(tokens.CLUSTER_KIND, name, inputs, KindInputs, pulumi.ResourceOptions())
            clusters[name] = _load(KINDS[kind].component)(name, spec, gate_after=exported)
            awaited.append(clusters[name].outputs)
    outputs = {name: cluster.outputs for name, cluster in clusters.items()}
    # A deploy that fails deletes nothing.
    billing = {name: before for name in dropped if (before := stack_outputs().previous_item("clusters", name))}
    value = any_gate_fails().apply(lambda fails: outputs | billing if fails else outputs) if billing else outputs
    pulumi.export("clusters", value)
    return clusters


def _kind_of(spec: Spec) -> str:
    kinds = {f"gpufleet.{kind.spec}": name for name, kind in KINDS.items()}
    models = (f"{model.__module__}.{model.__name__}" for model in type(spec).__mro__)
    return next(kinds[model] for model in models if model in kinds)


def _load(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return resolve_name(f"gpufleet.{module}:{name}")
