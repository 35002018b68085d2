"""The GpuRuntime component: NVIDIA's software on a Kubernetes cluster, its sharing, and a check of both."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

import pulumi
import pulumi_kubernetes as k8s
from pydantic import Field

from gpufleet.errors import GpufleetError
from gpufleet.program.kubernetes import runtime_values
from gpufleet.program.kubernetes.charts import locate, merged, release
from gpufleet.program.support.args import Args, ArgsError, Fields
from gpufleet.program.support.gate import add_gate
from gpufleet.program.support.outputs import json_digest, known_or, resolved
from gpufleet.program.support.plugin_resource import PluginResource, is_live, late, output, plain
from gpufleet.program.support.secrets import with_secrets
from gpufleet.spec.base import AnyCase, Late
from gpufleet.spec.gpu_plan import ALL_NODES, NAMESPACE, GpuPlan, plan_gpus, required_driver
from gpufleet.spec.runtime import RuntimeSpec
from gpufleet.spec.sharing import PRIVILEGED, GpuGroup, Sharing
from gpufleet.state import tokens
from gpufleet.state.gate import GateInputs
from gpufleet.state.gpus import (
    Expectation,
    GpuProof,
    LabelsInputs,
    LabelsState,
    ProofInputs,
    ProofState,
    SurveyInputs,
    SurveyState,
)

NETWORK_NAMESPACE = "gpufleet-network"


class GpuRuntimeArgs(Args):
    kubeconfig: Late[str] = Field(repr=False)
    """The kubeconfig's text."""
    cloud: Annotated[str, AnyCase] | None = None
    """The cloud's name. On one that gpufleet supports, it decides who installs the driver, toolkit and plugin."""
    groups: tuple[GpuGroup, ...] = ()
    """With none, all GPU nodes are one group."""
    sharing: Sharing | None = None
    """The cluster's default."""
    runtime: RuntimeSpec = RuntimeSpec()
    """Who installs the driver, the toolkit and the device plugin, and from which charts."""
    nodes: Late[tuple[str, ...]] | None = None
    """Any ids whose change should label and check the nodes again."""

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            kubeconfig: pulumi.Input[str],
            cloud: str | None = ...,
            groups: Sequence[GpuGroup | Fields] = ...,
            sharing: Sharing | Fields | str | None = ...,
            runtime: RuntimeSpec | Fields = ...,
            nodes: pulumi.Input[Sequence[str]] | None = ...,
        ) -> None: ...


@dataclass(frozen=True)
class Installed:
    """The GPU software, before it is checked."""

    resources: pulumi.Output[Any]
    expectations: tuple[Expectation, ...]
    conditions: pulumi.Output[str]


class GpuRuntime(pulumi.ComponentResource):
    """Fails `pulumi up` unless every node offers GPUs x replicas and CUDA runs on them.

    `kubernetes` is the cluster's provider, if it has one already. `driver_image` says whether its nodes' image turned
    out to have the cloud's NVIDIA software, so that nothing is installed. `gate_after` is as for a VmCluster.
    `problems` are the findings of an update of the nodes that failed. `before_check` may replace nodes, and returns
    the `nodes` and `problems` that the check then has.
    """

    def __init__(
        self,
        name: str,
        args: GpuRuntimeArgs,
        opts: pulumi.ResourceOptions | None = None,
        *,
        kubernetes: k8s.Provider | None = None,
        driver_image: pulumi.Output[bool] | None = None,
        gate_after: pulumi.Input[Any] = None,
        problems: pulumi.Input[Sequence[Mapping[str, Any]]] = (),
        before_check: Callable[[Installed], tuple[pulumi.Output[Any], pulumi.Output[Any]]] | None = None,
    ) -> None:
        try:
            self.plan = plan_gpus(args.cloud, args.groups, args.runtime, args.sharing)
        except GpufleetError as error:
            raise ArgsError(str(error)) from None
        if driver_image is None and self.plan.install in ("operator", "device-plugin"):
            locate(runtime_values.chart_of(self.plan), args.runtime.chart)
        if args.runtime.network_chart.source and self.plan.needs_network_operator:
            locate(runtime_values.NETWORK_OPERATOR, args.runtime.network_chart)
        super().__init__(tokens.GPU_RUNTIME, name, None, with_secrets(opts, args))
        for warning in self.plan.warnings():
            pulumi.log.warn(warning, self)
        self._opts = opts or pulumi.ResourceOptions()
        kubeconfig = self._kubeconfig = pulumi.Output.secret(args.kubeconfig)
        self.kubernetes = kubernetes or k8s.Provider(
            f"{name}-kubernetes", kubeconfig=kubeconfig, opts=pulumi.ResourceOptions(parent=self)
        )
        self._args, self._expectations = args, expectations_of(self.plan)
        self.releases: list[k8s.helm.v3.Release] = []
        self._values: Mapping[str, Any] = {}
        # What to install follows from the image and the GPUs that were chosen, which a live cluster keeps.
        chosen = pulumi.Output.all(known_or(driver_image), *(known_or(group.gpu) for group in self.plan.groups))
        installed = chosen.apply(lambda got: self._install_for(got[0], got[1:]))
        conditions: pulumi.Output[str] = installed.apply(lambda _: self._conditions())
        nodes = plain(args.nodes)
        if before_check:
            nodes, problems = before_check(Installed(installed, self._expectations, conditions))
        all_problems = pulumi.Output.all(problems, installed.apply(_problems_of))
        inputs = ProofInputs.model_construct(
            kubeconfig=late(kubeconfig),
            expectations=self._expectations,
            nodes=nodes,
            image=args.runtime.smoke_image,
            seconds=args.runtime.timeout_seconds,
            conditions=late(conditions),
            problems=plain(all_problems.apply(lambda got: [*got[0], *got[1]])),
            live=is_live(),
        )
        options = pulumi.ResourceOptions.merge(self._options(), pulumi.ResourceOptions(depends_on=installed))
        self.test = PluginResource(tokens.GPU_PROOF, f"{name}-gpus", inputs, ProofState, options)
        # The model restores the nulls that Pulumi drops, so that a program can rely on every key.
        self.proof = output(self.test.state.proof).apply(lambda got: GpuProof(**got).model_dump(mode="json"))
        gate = GateInputs.model_construct(
            name=name,
            subject="GPU",
            validation=plain(self.test.state.proof),
            accepted=("pass", "skipped"),
            after=late(resolved(gate_after)),
        )
        self.gate = add_gate(self, tokens.GATE, f"{name}-gpus-gate", gate)
        self.register_outputs({"proof": self.proof})

    def _options(self, *after: pulumi.Resource, kubernetes: bool = False) -> pulumi.ResourceOptions:
        """Returns a child's options. A component's own `depends_on` would not order its children's deletes."""
        inherited = pulumi.ResourceOptions(depends_on=self._opts.depends_on, deleted_with=self._opts.deleted_with)
        own = pulumi.ResourceOptions(parent=self, depends_on=after, provider=self.kubernetes if kubernetes else None)
        return pulumi.ResourceOptions.merge(inherited, own)

    def _install_for(self, driver_image: bool | None, gpus: Sequence[str | None]) -> list[PluginResource[LabelsState]]:
        groups = tuple(group.model_copy(update={"gpu": gpu}) for group, gpu in zip(self.plan.groups, gpus, strict=True))
        self.plan = replace(self.plan, groups=groups, install="none" if driver_image else self.plan.install)
        return [] if self.plan.install == "none" else [self._install()]

    def _install(self) -> PluginResource[LabelsState]:
        name, plan = self._name, self.plan
        inputs = SurveyInputs.model_construct(
            kubeconfig=late(self._kubeconfig),
            expectations=self._expectations,
            cloud=self._args.cloud or "",
            install=plan.install,
            brings_nfd="nfd" not in plan.runtime.preinstalled,
            seconds=plan.runtime.timeout_seconds,
        )
        survey = PluginResource(tokens.GPU_SURVEY, f"{name}-survey", inputs, SurveyState, self._options())
        operator = output(survey.state.operator)
        if plan.install == "existing-operator":
            configured: pulumi.Resource = k8s.apiextensions.CustomResourcePatch(
                f"{name}-cluster-policy",
                api_version="nvidia.com/v1",
                kind="ClusterPolicy",
                metadata={"name": operator["policy"], "annotations": {"pulumi.com/patchForce": "true"}},
                spec=runtime_values.policy_patch(plan),
                opts=self._options(self._config_map(operator["namespace"], survey), kubernetes=True),
            )
        else:
            home = self._namespace(NAMESPACE, survey)
            needs = [
                self._config_map(NAMESPACE, home),
                *([self._network(survey)] if plan.needs_network_operator else []),
            ]
            driver = operator.apply(self._driver_version) if plan.install == "operator" else None
            self._values = runtime_values.values_of(plan, driver)
            configured = release(
                f"{name}-nvidia",
                runtime_values.chart_of(plan),
                plan.runtime.chart,
                NAMESPACE,
                self._values,
                self._options(*needs, kubernetes=True),
                kubeconfig=self._kubeconfig,
                # A newer chart's policy has fields that the CRD gets only from the upgrade's own hook.
                disable_openapi_validation=True,
            )
            self.releases.append(configured)
        labels = LabelsInputs.model_construct(
            kubeconfig=inputs.kubeconfig,
            expectations=inputs.expectations,
            cloud=inputs.cloud,
            nodes=plain(self._args.nodes),
        )
        return PluginResource(tokens.GPU_LABELS, f"{name}-labels", labels, LabelsState, self._options(configured))

    def _driver_version(self, surveyed: Mapping[str, str]) -> str:
        plan = self.plan
        required = required_driver(plan.cloud, plan.groups)
        if required and not (plan.runtime.driver_version or "driver" in surveyed):
            pulumi.log.warn(
                f"{plan.cloud} supports only driver branch {required.partition('.')[0]} on some of these GPUs, and the "
                f"cluster keeps the one that it has. `runtime.driver_version: {required}` changes it, once no job "
                "uses the GPUs.",
                self,
            )
        return runtime_values.driver_version(plan, surveyed.get("driver"))

    def _namespace(self, namespace: str, after: pulumi.Resource) -> pulumi.Resource:
        """Declares a namespace and a quota, without which some clusters refuse the priority class of NVIDIA's pods."""
        name = f"{self._name}-{namespace}"
        metadata: k8s.meta.v1.ObjectMetaArgsDict = {"name": namespace, "labels": PRIVILEGED}
        created = k8s.core.v1.Namespace(name, metadata=metadata, opts=self._options(after, kubernetes=True))
        critical: k8s.core.v1.ScopedResourceSelectorRequirementArgsDict = {
            "scope_name": "PriorityClass",
            "operator": "In",
            "values": ["system-node-critical", "system-cluster-critical"],
        }
        return k8s.core.v1.ResourceQuota(
            name,
            metadata={"name": "critical-pods", "namespace": namespace, "annotations": {"pulumi.com/skipAwait": "true"}},
            spec={"hard": {"pods": "100k"}, "scope_selector": {"match_expressions": [critical]}},
            opts=self._options(created, kubernetes=True),
        )

    def _config_map(self, namespace: pulumi.Input[str], after: pulumi.Resource) -> pulumi.Resource:
        name, data = runtime_values.config_map(self.plan)
        # Named after its content here too, so that the old one goes only once nothing refers to it.
        return k8s.core.v1.ConfigMap(
            f"{self._name}-{name}",
            metadata={"name": name, "namespace": namespace},
            data=data,
            immutable=True,
            opts=self._options(after, kubernetes=True),
        )

    def _network(self, after: pulumi.Resource) -> pulumi.Resource:
        operator = release(
            f"{self._name}-network",
            runtime_values.NETWORK_OPERATOR,
            self.plan.runtime.network_chart,
            NETWORK_NAMESPACE,
            runtime_values.NETWORK_VALUES,
            self._options(self._namespace(NETWORK_NAMESPACE, after), kubernetes=True),
            kubeconfig=self._kubeconfig,
        )
        self.releases.append(operator)
        return k8s.apiextensions.CustomResource(
            f"{self._name}-nic-policy",
            api_version="mellanox.com/v1alpha1",
            kind="NicClusterPolicy",
            metadata={"name": "nic-cluster-policy"},
            spec=runtime_values.nic_policy(self.plan),
            opts=self._options(operator, kubernetes=True),
        )

    def _conditions(self) -> pulumi.Output[str]:
        """Returns a digest of the settings whose change calls for a new check."""
        plan = self.plan
        chart, spec = runtime_values.chart_of(plan), plan.runtime.chart
        values = merged(self._values, spec.values)
        settings = [plan.runtime.rerun, plan.install, spec.version or chart.version, values]
        return json_digest(settings, sort_keys=True)


def _problems_of(labels: Sequence[PluginResource[LabelsState]]) -> pulumi.Input[list[Any]]:
    return output(labels[0].state.problems).apply(lambda found: found or []) if labels else []


def expectations_of(plan: GpuPlan) -> tuple[Expectation, ...]:
    groups = plan.groups or [GpuGroup(name=ALL_NODES, sharing=plan.default)]
    sharings = plan.sharings()
    return tuple(
        Expectation.model_construct(
            group=group, resource=plan.resource(sharings[group.name]), everywhere=not plan.groups
        )
        for group in groups
    )
