"""The host checks on Kubernetes nodes. They take no GPU, so they can run on busy and shared nodes."""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace

from gpufleet.errors import GpufleetError
from gpufleet.findings.model import CheckResult, Finding, verdict_of, worst_first
from gpufleet.health.outcome import Outcome
from gpufleet.kube.api import Api
from gpufleet.kube.nodes import KubeNode
from gpufleet.remote.containers.images import SMALLER_IMAGE
from gpufleet.remote.pods.host_pods import SMALL_IMAGE, open_host_pods
from gpufleet.remote.pods.transport import Pods
from gpufleet.remote.shell_launcher import ShellLauncher
from gpufleet.remote.transport import Routed, Routes
from gpufleet.targets.base import Reached, ValidationOptions

_MOST_PEERS = 4
NamedNodes = Mapping[str, KubeNode]
"""By the names that findings use."""


@dataclass(frozen=True)
class HostChecks:
    api: Api
    options: ValidationOptions
    namespace: str | None = None

    async def run(self, nodes: NamedNodes) -> tuple[Outcome | None, list[Finding]]:
        """Checks the nodes that are Ready. Also returns a warning for each that could not be checked."""
        if not (nodes := {name: node for name, node in nodes.items() if node.ready}):
            return None, []
        try:
            async with self._open_pods(nodes) as pods:
                problems = {name: pods.problems.get(node.name) for name, node in nodes.items()}
                warnings = [_not_checked(name, problem) for name, problem in problems.items() if problem]
                if not (routes := _routes(pods, nodes)):
                    return None, warnings
                launcher = ShellLauncher(Routed(routes), self.options.nccl_env)
                return await replace(self.options, passive=True).run(launcher), warnings
        except GpufleetError as error:
            return None, [_not_checked(None, str(error))]

    @asynccontextmanager
    async def peers(self, nodes: NamedNodes, image: str | None = None) -> AsyncIterator[Routes]:
        """Opens a few of `nodes`, if it can, for a node that is tested alone to reach over the fabric."""
        ready = [(name, node) for name, node in nodes.items() if node.ready]
        routes: Routes = {}
        async with AsyncExitStack() as stack:
            if (chosen := dict(ready[:_MOST_PEERS])) and self.options.hardware.nics_per_node != 0:
                # There is no time for a pull, and the nodes may have been tested with the smaller image.
                for each in [image, SMALLER_IMAGE[image]] if image in SMALLER_IMAGE else [image]:
                    with suppress(GpufleetError):
                        if routes := _routes(await stack.enter_async_context(self._open_pods(chosen, each)), chosen):
                            break
            yield routes

    async def add_to(self, outcome: Outcome, untested: NamedNodes) -> Outcome:
        """Checks the nodes that the tests left alone, and adds the results to `outcome`."""
        checked, added = await replace(self, options=replace(self.options, recorder=None)).run(untested)
        bad = checked.validation.bad_nodes if checked else ()
        added += [found for found in checked.validation.findings if found.node] if checked else []
        before = outcome.validation
        findings = worst_first(dict.fromkeys([*before.findings, *added]))
        verdict = before.verdict if verdict_of(added) == "pass" else verdict_of(findings)
        shown = [replace(node, status="bad") if node.name in bad else node for node in outcome.report.nodes]
        outcome = replace(outcome, report=replace(outcome.report, nodes=shown))
        on_all = checked is not None and {it.name for it in shown} <= {it.name for it in checked.report.nodes}
        checks = _merged(before.checks, checked.validation.checks if checked else (), on_all=on_all)
        return outcome.amended(verdict=verdict, findings=findings, bad_nodes=(*before.bad_nodes, *bad), checks=checks)

    def _open_pods(self, nodes: NamedNodes, image: str | None = None) -> AbstractAsyncContextManager[Pods]:
        image = image or self.options.settings.container_image or SMALL_IMAGE
        return open_host_pods(self.api, [*nodes.values()], image, self.options.nccl_env, self.namespace)


@asynccontextmanager
async def reach_nodes(
    api: Api, known: NamedNodes, wanted: Collection[str], namespace: str | None = None
) -> AsyncIterator[Reached]:
    """Opens a privileged pod on each of the `wanted` nodes."""
    ready = {name: known[name] for name in wanted if name in known and known[name].ready}
    problems = {name: "it is not Ready" if name in known else "it is gone" for name in wanted if name not in ready}
    if not ready:
        yield Reached(Routed({}), problems)
        return
    async with open_host_pods(api, [*ready.values()], SMALL_IMAGE, {}, namespace) as pods:
        problems |= {name: pods.problems[node.name] for name, node in ready.items() if node.name in pods.problems}
        yield Reached(Routed(_routes(pods, ready)), problems)


def _merged(first: Sequence[CheckResult], second: Sequence[CheckResult], *, on_all: bool) -> tuple[CheckResult, ...]:
    """A failure in the second run counts. Its pass fills a gap in the first only if it ran `on_all` nodes."""
    later = {check.name: check for check in second}
    wins = {("passed", "failed"), ("not-run", "failed"), *([("not-run", "passed")] if on_all else [])}
    return tuple(later[it.name] if (it.status, later.get(it.name, it).status) in wins else it for it in first)


def _routes(pods: Pods, nodes: NamedNodes) -> Routes:
    return {name: (pods, node.name) for name, node in nodes.items() if node.name in pods.nodes}


def _not_checked(node: str | None, cause: str) -> Finding:
    return Finding.of("not-checked", f"The host checks did not run: {cause}", node=node)
