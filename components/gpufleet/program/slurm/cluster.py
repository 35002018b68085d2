"""The SlurmCluster component: Soperator on a Kubernetes cluster, validated through Slurm."""

from collections.abc import Mapping
from typing import Any

import pulumi
import pulumi_kubernetes as k8s

from gpufleet.clouds.kubernetes import NodeTemplate
from gpufleet.findings.unfinished import UPDATE_FAILED, update_failed
from gpufleet.program.cluster import Cluster
from gpufleet.program.kubernetes.charts import release
from gpufleet.program.kubernetes.cluster import KubernetesCluster
from gpufleet.program.kubernetes.edits import jail_mounts, schedules_by_topology
from gpufleet.program.kubernetes.node_group import GpuNodeGroup
from gpufleet.program.kubernetes.outputs import overall_validation
from gpufleet.program.slurm import values
from gpufleet.program.slurm.args import SoperatorArgs
from gpufleet.program.slurm.checks import check_slurm, check_soperator
from gpufleet.program.support.args import ArgsError, cloud_name
from gpufleet.program.support.gate import add_gate, ready_after
from gpufleet.program.support.outputs import deferred, json_digest
from gpufleet.program.support.plugin_resource import PluginResource, if_set, is_live, late, output, plain, secret
from gpufleet.program.support.secrets import with_secrets
from gpufleet.program.validation import GatedValidation, Host
from gpufleet.spec.kubernetes import SPOOL
from gpufleet.spec.sharing import PRIVILEGED
from gpufleet.spec.slurm import SlurmSpec
from gpufleet.spec.slurm_cluster import NAMESPACE, SLURM_VALIDATION_SUFFIX, SlurmClusterSpec
from gpufleet.spec.storage import JAIL
from gpufleet.spec.users import root_keys
from gpufleet.state import tokens
from gpufleet.state.gate import GateInputs
from gpufleet.state.keys import KeysInputs, KeysState
from gpufleet.state.outputs import GroupNode
from gpufleet.state.slurm_startup import StartupInputs, StartupState
from gpufleet.state.target import SlurmInputs
from gpufleet.state.validation import ValidationInputs

OPERATOR_SECONDS = 600
# With this problem, the validation does not wait a second time for a Slurm that failed to start.
_NOT_STARTED = update_failed("Slurm has not started, so its workers were not tested.")


class SlurmCluster(Cluster[GroupNode]):
    """Slurm with a worker on each node of its groups, validated with NCCL in jobs of its own.

    With SlurmClusterArgs it makes its Kubernetes cluster. With SoperatorArgs it takes yours as `cluster`. `gate_after`
    is as for a VmCluster.
    """

    def __init__(
        self,
        name: str,
        args: SlurmClusterSpec | SoperatorArgs,
        opts: pulumi.ResourceOptions | None = None,
        *,
        cluster: KubernetesCluster | None = None,
        gate_after: pulumi.Input[Any] = None,
    ) -> None:
        _check(cloud_name(name), args, cluster)
        super().__init__(tokens.SLURM_CLUSTER, name, with_secrets(opts, args))
        if not (args.ssh_keys or args.users):
            pulumi.log.warn("ssh_keys lists no key, so only gpufleet can log in", self)
        self._args = args
        keys = KeysInputs.model_construct(
            user_keys=root_keys(args.ssh_keys, args.users) if args.users else (),
            rotate_management_key=args.rotate_management_key,
            keeps_retired=False,
        )
        self.keys = self._child(tokens.KEYS, "keys", keys, KeysState)
        with deferred() as (exported, awaited):
            if isinstance(args, SlurmClusterSpec):
                options = pulumi.ResourceOptions(parent=self)
                login = output(self.keys.state.private_key), args.login_port
                cluster = KubernetesCluster(name, args.kubernetes(), options, gate_after=exported, _slurm_login=login)
            assert cluster
            assert cluster.runtime
            self.cluster, self.runtime, self.node_groups = cluster, cluster.runtime, cluster.node_groups
            self.nodes, self.disks, self.cost = cluster.nodes, cluster.disks, cluster.cost
            self.claim, self.network, self.disk_sets = cluster.claim, cluster.network, cluster.disk_sets
            self.id, self.control_plane, self.firewall = cluster.id, cluster.control_plane, cluster.firewall
            self.kubeconfig, self.kubernetes = cluster.kubeconfig, cluster.kubernetes

            self._mounts = jail_mounts(cluster.args, cluster.layout.state)
            self._by_topology = schedules_by_topology(args.topology, cluster.layout.state)

            self.releases: dict[str, k8s.helm.v3.Release] = {}
            self._install()
            self.startup = self._add_startup()
            self.login = Host(
                name=f"{name}-login",
                address=output(self.startup.state.address),
                port=args.login_port,
                user="root",
                private_key=output(self.keys.state.private_key),
                host_key=output(self.startup.state.host_key),
            )
            """The login node, for a Task's or an NcclValidation's `slurm`."""
            self.validations = {key: self._add_validation(key, group) for key, group in cluster.gpu_groups.items()}
            self._set_outputs()
            awaited += [self.outputs, gate_after]

        startup = GateInputs.model_construct(
            name=name,
            subject="Slurm start-up",
            validation=self.startup.state.report,
            accepted=("pass",),
            after=late(exported),
        )
        startup_gate = add_gate(self, tokens.GATE, f"{name}-startup-gate", startup)
        for validation in self.validations.values():
            validation.add_gate(exported)
        self.gates = [*cluster.gates, startup_gate, *(each.gate for each in self.validations.values())]
        self.ready = ready_after(cluster.system_group, *self.gates)
        self.register_outputs({key: self.outputs[key] for key in ("login", "validation")})

    def _install(self) -> None:
        args, cluster = self._args, self.cluster
        # Their pods must run before the next chart's objects are sent to their webhooks.
        wait = {"skip_await": False, "create_namespace": True, "timeout": OPERATOR_SECONDS}
        last: pulumi.Resource = cluster.system_group
        if args.install_cert_manager:
            last = self._release("cert_manager", values.CERT_MANAGER, last, namespace="cert-manager", **wait)
        last = self._release("operator", values.OPERATOR, last, namespace="soperator-system", **wait)
        # It cannot be deleted while it is claimed, and the claim goes only with the namespace.
        last = k8s.core.v1.PersistentVolume(
            f"{self._name}-{SPOOL}", metadata={"name": "slurmctld"}, spec=values.SPOOL_VOLUME, opts=self._options(last)
        )
        last = k8s.core.v1.Namespace(
            f"{self._name}-{NAMESPACE}", metadata={"name": NAMESPACE, "labels": PRIVILEGED}, opts=self._options(last)
        )
        tags = [output(cluster.filesystems[name].source) for name in (JAIL, SPOOL)]
        last = self._release("storage", values.storage(*tags), last)
        keys = [output(self.keys.state.public_key), *args.ssh_keys]
        # An output for each key, so that the user's own `slurmConfig` is merged with them.
        topology = {key: self._by_topology.apply(values.topology)[key] for key in values.topology(is_on=False)}
        settings = self._mounts.apply(
            lambda mounts: values.cluster([*cluster.node_groups], keys, args.login_port, mounts, topology)
        )
        last = self._release("cluster", settings, last, *cluster.filesystem_claims.values())
        node_sets = {"nodesets": [self._node_set(name) for name in sorted(cluster.node_groups)]}
        # Once the workers hold the GPUs, the runtime's check has none to run CUDA on.
        self._release("node_sets", node_sets, last, self.runtime.test)

    def _node_set(self, name: str) -> pulumi.Output[values.Values]:
        group = self.node_groups[name]
        template = output(self.cluster.layout.state.placed[name].template)
        # The group's own size: after a shrink that failed, the spec's would have Helm delete workers.
        return pulumi.Output.all(template, group.size, self._mounts).apply(
            lambda got: values.node_set(name, got[1], group.tolerations, NodeTemplate.model_validate(got[0]), got[2])
        )

    def _release(
        self,
        key: str,
        defaults: Mapping[str, Any] | pulumi.Output[values.Values],
        *after: pulumi.Resource,
        namespace: str = NAMESPACE,
        **settings: Any,
    ) -> pulumi.Resource:
        name, spec = f"{self._name}-{key.replace('_', '-')}", getattr(self._args.charts, key)
        settings["kubeconfig"] = self.kubeconfig
        self.releases[key] = release(
            name, values.CHARTS[key], spec, namespace, defaults, self._options(*after), **settings
        )
        return self.releases[key]

    def _options(self, *depends_on: pulumi.Resource) -> pulumi.ResourceOptions:
        return pulumi.ResourceOptions(
            parent=self,
            provider=self.kubernetes,
            depends_on=depends_on,
            deleted_with=self.control_plane,
        )

    def _add_startup(self) -> PluginResource[StartupState]:
        args = self._args
        settings = json_digest([args.ssh_keys, plain(args.charts), values.VERSION])
        inputs = StartupInputs.model_construct(
            kubeconfig=late(self.kubeconfig),
            private_key=self.keys.state.private_key,
            port=args.login_port,
            system_nodes=self.cluster.system_group.state.nodes,
            workers={name: plain(group.fixed_ids) for name, group in self.node_groups.items()},
            gpus=self.runtime.test.state.proof.verdict,
            settings=late(settings),
            seconds=args.start_seconds,
            private=if_set(self.cluster.args.private or None),
            by_topology=late(self._by_topology),
            mounts=late(self._mounts.apply(lambda mounts: tuple(mounts.values()))),
            users=if_set(args.users or None),
            users_secret=if_set(self.keys.state.peer_private_key if args.users else None),
            live=is_live(),
        )
        return self._child(tokens.SLURM_STARTUP, "startup", inputs, StartupState, [*self.releases.values()])

    def _add_validation(self, name: str, group: GpuNodeGroup) -> GatedValidation:
        args = self._args
        nodes = SlurmInputs.model_construct(
            **dict(SlurmSpec(partition=name, queue_seconds=args.queue_seconds, drain=args.drain)),
            login=plain(self.login),
            nodes=plain(group.fixed_ids),
            kubeconfig=late(self.kubeconfig),
        )
        problems = pulumi.Output.all(group.problems, output(self.startup.state.report)).apply(
            lambda got: got[0] or _startup_problems(got[1])
        )
        inputs = ValidationInputs.model_construct(
            name=f"{self.cluster.pulumi_resource_name}-{name}{SLURM_VALIDATION_SUFFIX}",
            slurm=secret(nodes),
            hardware=plain(group.hardware),
            settings=args.validation,
            nccl_env=late(group.nccl_env),
            problems=plain(problems),
            live=is_live(),
        )
        return GatedValidation(self, inputs)

    def _set_outputs(self) -> None:
        login, startup = self.login, self.startup.state
        verdicts = {name: each.validation for name, each in self.validations.items()}
        tested = pulumi.Output.all(self.runtime.proof, output(startup.report), [*verdicts.values()]).apply(
            lambda got: overall_validation(got[0], [overall_validation(got[1], got[2])])
        )
        self.validation = self.cluster.with_failed_updates(tested)
        groups = {
            name: group.outputs | ({"validation": verdicts[name]} if group.has_gpus else {})
            for name, group in self.node_groups.items()
        }
        self.outputs = self.cluster.outputs | {
            "login": {
                "address": login.address,
                "port": login.port,
                "user": login.user,
                "host_key": login.host_key,
                "command": pulumi.Output.format("ssh -p {0} {1}@{2}", login.port, login.user, login.address),
            },
            "workers": output(startup.placement),
            "node_groups": groups,
            "validation": self.validation,
        }


def _startup_problems(report: Mapping[str, Any]) -> list[Any]:
    failed = [finding for finding in report["findings"] if finding["code"] == UPDATE_FAILED]
    return [] if report["verdict"] == "pass" else failed or [_NOT_STARTED.model_dump()]


def _check(name: str, args: SlurmClusterSpec | SoperatorArgs, cluster: KubernetesCluster | None) -> None:
    if isinstance(args, SlurmClusterSpec) and not cluster:
        check_slurm(name, args)
    elif isinstance(args, SoperatorArgs) and cluster:
        check_soperator(name, args, cluster.args)
    else:
        raise ArgsError(f"{name}: give either SlurmClusterArgs, or SoperatorArgs and a `cluster`")
