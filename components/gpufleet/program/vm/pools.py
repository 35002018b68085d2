"""The resources that each pool of a VmCluster has to itself, beside the node set and set-up that all share."""

from typing import Any

import pulumi

from gpufleet.findings.spares import SPARE_UNREADY
from gpufleet.program.support.outputs import concatenated, known_or
from gpufleet.program.support.plugin_resource import PluginResource, if_set, is_live, late, output, plain
from gpufleet.program.validation import GatedValidation
from gpufleet.spec.cluster import MAIN_POOL, ClusterSpec, pool_of, pool_prefix
from gpufleet.spec.machine import MachineType
from gpufleet.state.install import InstallSettings
from gpufleet.state.network import PartitionState
from gpufleet.state.node_set import NodePool, NodeSetOutputs
from gpufleet.state.outputs import Finding
from gpufleet.state.placement import PlacementState
from gpufleet.state.setup import SetupState
from gpufleet.state.validation import ValidationInputs

PLANNED_PARTITION = "(new)"


class PoolResources:
    """One of the cluster's `pools`, or its main one."""

    partition: PluginResource[PartitionState] | None = None
    gated: GatedValidation
    problems: pulumi.Output[list[Finding]]
    """Those that fail the deploy."""

    def __init__(self, cluster: str, name: str, spec: ClusterSpec, placement: PlacementState) -> None:
        self.name, self.prefix, self.spec = name, pool_prefix(cluster, name), spec.all_pools()[name]
        self._cluster, self._cluster_spec, self._placement = cluster, spec, placement

    def placed(self, field: str) -> pulumi.Output[Any]:
        """Returns a field of the pool's PlacedPool."""
        return self._own(self._placement, "placed", field)

    def set_up(self, setup: SetupState, field: str) -> pulumi.Output[Any]:
        return self._own(setup, "pools", field)

    def _own(self, state: object, others: str, field: str) -> pulumi.Output[Any]:
        """A resource has the main pool's outputs as its own, and those of the other pools in one mapping."""
        if self.name == MAIN_POOL:
            return output(getattr(state, field))
        # After `--target`, a resource may not know the pool yet.
        return output(getattr(state, others)).apply(lambda pools: (pools or {}).get(self.name, {}).get(field))

    @property
    def may_need_partition(self) -> bool:
        """The main pool has always had the resource, which creates nothing for a type with no InfiniBand."""
        is_cpu = self.name != MAIN_POOL and self.spec.resources and self.spec.resources.rules_out_gpus
        return self.spec.partition is None and not is_cpu

    @property
    def partition_id(self) -> pulumi.Output[Any]:
        return output(self.partition.state.partition_id) if self.partition else self.placed("partition")

    def node_pool(self) -> NodePool:
        # One unknown value would hide from a preview what the node set does to all of these pools.
        is_planned = self.partition and not is_live()
        partition = known_or(self.partition_id, PLANNED_PARTITION) if is_planned else self.partition_id
        image = output(self._placement.pool_images).apply(lambda images: (images or {}).get(self.name))
        return NodePool.model_construct(
            names=late(self.placed("names")),
            least=self.spec.nodes.min,
            machine=late(self.placed("machine")),
            image=plain(image),
            boot_disk_gib=late(self.placed("boot_disk_gib")),
            purchase=late(self.placed("purchase")),
            partition=plain(partition),
            min_busbw_gbps=self.spec.min_busbw_gbps,
        )

    def add_validation(
        self, parent: pulumi.Resource, node_set: NodeSetOutputs, setup: SetupState, installer: InstallSettings
    ) -> None:
        """A pool with no GPUs has one too, which finds the nodes that are missing or not set up."""
        spec = self._cluster_spec
        own_problems = output(setup.problems).apply(lambda found: [*filter(self._concerns, found)])
        # A rollout that stopped at one pool's node has not reached those of the next.
        problems = concatenated([own_problems, output(node_set.rollout_problems)])
        self.problems = problems.apply(lambda found: [each for each in found if each["code"] != SPARE_UNREADY])
        hardware = self.placed("machine").apply(
            lambda found: found and MachineType.model_validate(found).hardware(spec.cloud.name).model_dump()
        )
        inputs = ValidationInputs.model_construct(
            name=self.prefix,
            pool=if_set(None if self.name == MAIN_POOL else self.name),
            access=node_set.access,
            hardware=plain(hardware),
            settings=spec.validation.model_copy(update={"min_busbw_gbps": self.spec.min_busbw_gbps}),
            subject=late(self.set_up(setup, "subject")),
            conditions=late(self.set_up(setup, "conditions")),
            problems=plain(problems),
            installer=installer,
            stopped=spec.stopped,
            live=is_live(),
        )
        self.gated = GatedValidation(parent, inputs)

    def summary(self, setup: SetupState) -> dict[str, pulumi.Output[Any]]:
        """Returns the fields of a VmPool. Each is its own Output, so that a secret setting hides no verdict."""
        machine = self.placed("machine")
        return {
            "machine_type": machine.apply(lambda found: found and found["name"]),
            "gpus_per_node": machine.apply(lambda found: found and int(found["gpus"])),
            "nodes": self.placed("names"),
            "nccl_env": self.set_up(setup, "nccl_env"),
            "validation": self.gated.validation,
        }

    def _concerns(self, problem: Finding) -> bool:
        """A node of a pool that the spec no longer has counts as the main pool's, so that some gate reports it."""
        if not (node := problem.get("node")):
            return True
        pool = pool_of(self._cluster, node)
        return self.name == (pool if pool in self._cluster_spec.pools else MAIN_POOL)
