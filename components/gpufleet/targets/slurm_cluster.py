"""A SlurmCluster's node group as a target."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from gpufleet.errors import GpufleetError, Unreachable
from gpufleet.findings.model import Finding
from gpufleet.health.outcome import Outcome
from gpufleet.health.verdict import Inventory, Passes
from gpufleet.kube.api import Api
from gpufleet.kube.holds import hold, release, trial_of
from gpufleet.kube.nodes import KubeNode, chosen_nodes
from gpufleet.remote.pods.batch import remove_marked
from gpufleet.remote.slurm.login import SlurmNode
from gpufleet.remote.ssh.pool import SshPool
from gpufleet.remote.transport import Routes
from gpufleet.spec.sharing import GROUP_LABEL
from gpufleet.spec.slurm_cluster import NAMESPACE
from gpufleet.spec.topology import Topology
from gpufleet.state.target import SlurmInputs
from gpufleet.targets.base import Reached, ValidationOptions, select_nodes, unread_inventory
from gpufleet.targets.conditions import Condition
from gpufleet.targets.failures import Failures
from gpufleet.targets.kubernetes import annotate_failures, log_in_to_node, node_state
from gpufleet.targets.kubernetes_condition import kubernetes_condition
from gpufleet.targets.kubernetes_hosts import HostChecks, NamedNodes, reach_nodes
from gpufleet.targets.slurm import SlurmTarget, slurm_outcome
from gpufleet.targets.soperator import availability_findings


class SlurmClusterTarget(SlurmTarget):
    """Each worker is identified by the VM that its pod runs on, which Kubernetes reaches without Slurm's queue."""

    def __init__(self, pool: SshPool, api: Api, inputs: SlurmInputs, only: Collection[str] = ()) -> None:
        super().__init__(pool, inputs, only)
        self._api = api
        self._workers = [f"{inputs.partition}-{index}" for index in range(len(inputs.nodes))]

    async def inventory(self, passes: Passes) -> Inventory:
        try:
            nodes = await self._nodes(self._only)
        except Unreachable:
            return unread_inventory(passes)
        absent = [] if self._only else [name for name in self._workers if name not in nodes]
        return Inventory({name: node_state(node, name) for name, node in nodes.items()}, absent)

    async def topology(self) -> Topology:
        return {name: node.topology for name, node in (await self._nodes()).items()}

    async def test(self, options: ValidationOptions) -> Outcome:
        hosts, nodes = HostChecks(self._api, options), await self._nodes(self._only)
        if options.passive:
            checked, findings = await hosts.run(nodes)
            return slurm_outcome(checked, [*findings, *await self._unavailable_nodes()])
        outcome = await super().test(options)
        # A job may not be allowed to read the kernel log. A pass would then clear an Xid that a pod had found there.
        unread = [found for found in outcome.validation.findings if found.code == "kernel-log-unread"]
        tested = set(outcome.validation.tested_nodes) - {found.node for found in unread}
        if nodes.keys() <= set(outcome.validation.tested_nodes):
            # Their counters have just been read under load.
            hosts = HostChecks(self._api, replace(options, watch_seconds=0))
        if unread:
            outcome = outcome.amended(findings=tuple(it for it in outcome.validation.findings if it not in unread))
        return await hosts.add_to(outcome, {name: node for name, node in nodes.items() if name not in tested})

    async def check_hosts(self, options: ValidationOptions) -> Outcome:
        return await self.test(replace(options, passive=True))

    async def record_failures(self, failures: Failures) -> list[str]:
        try:
            nodes = await self._nodes()
        except GpufleetError:
            return list(failures)
        missed = await annotate_failures(self._api, {nodes[n].name: failures[n] for n in failures if n in nodes})
        return [name for name in failures if name not in nodes or nodes[name].name in missed]

    @asynccontextmanager
    async def reach(self, nodes: Collection[str]) -> AsyncIterator[Reached]:
        async with reach_nodes(self._api, await self._nodes(), nodes) as reached:
            yield reached

    async def log_in(self, node: str, command: Sequence[str]) -> int:
        """Reaches a worker's VM without Slurm, so that a drained or busy one can be looked at."""
        if self._inputs.login and node == self._inputs.login.name:
            return await super().log_in(node, command)
        [found] = (await self._nodes([node])).values()
        return await log_in_to_node(self._api, found, command)

    async def drain(self, node: str, reason: str) -> None:
        """A VM that has no worker is cordoned, so that none starts on it."""
        if (found := (await self._nodes()).get(node)) and found.name == node:
            await hold(self._api, found, reason)
        else:
            await super().drain(node, reason)

    async def resume(self, node: str) -> None:
        await super().resume(node)
        if found := (await self._nodes()).get(node):
            await release(self._api, found)

    async def condition(self, node: str) -> Condition:
        [found] = (await self._nodes([node])).values()
        of_vm = kubernetes_condition(found, node, ())
        if found.name == node:
            return replace(of_vm, lacks_worker=True)
        of_worker = await super().condition(node)
        return replace(of_worker, down=of_vm.down or of_worker.down, boot_id=of_vm.boot_id)

    async def remove_leftovers(self, mark: str) -> None:
        await remove_marked(self._api, mark)

    async def cloud_repair(self, node: str) -> str:
        return found.cloud_repair if (found := (await self._nodes()).get(node)) else ""

    async def _has_registered(self, nodes: Sequence[SlurmNode]) -> bool:
        """After a repair only its workers are waited for, although they are drained."""
        if repaired := [name for name, node in (await self._nodes()).items() if trial_of(node)]:
            return not any("*" in node.state for node in nodes if node.name in repaired)
        return await super()._has_registered(nodes)

    async def _selected_names(self) -> Collection[str]:
        return list(await self._nodes(self._only)) if self._only else ()

    @asynccontextmanager
    async def _peers_of(self, node: str, options: ValidationOptions) -> AsyncIterator[Routes]:
        others = {name: other for name, other in (await self._nodes()).items() if name != node}
        async with HostChecks(self._api, options).peers(others) as routes:
            yield routes

    async def _unavailable_nodes(self) -> list[Finding]:
        """A login node that does not answer may only be behind a firewall. Soperator knows whether Slurm is down."""
        if self._only and (await self._nodes(self._only)).keys().isdisjoint(self._workers):
            return []
        try:
            return await super()._unavailable_nodes()
        except Unreachable as error:
            warning = Finding.of("not-checked", f"Slurm was not asked about its workers: {error}", variant="slurm")
            return await availability_findings(self._api) or [warning]

    async def _nodes(self, only: Collection[str] = ()) -> NamedNodes:
        """Lists the VMs by worker. One whose worker is restarting goes by its own name, and so keeps its pass."""
        workers, found = set(self._workers), dict[str, KubeNode]()
        for node in await chosen_nodes(self._api, {GROUP_LABEL: self._inputs.partition or ""}):
            pods = {pod["metadata"]["name"] for pod in node.pods if pod["metadata"]["namespace"] == NAMESPACE}
            found[min(pods & workers, default=node.name)] = node
        aliases = {name: (found[name].id, found[name].name) for name in sorted(found, key=lambda n: (len(n), n))}
        return {name: found[name] for name in select_nodes(only, aliases)}
