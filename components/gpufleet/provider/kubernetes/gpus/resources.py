"""The resources of a GpuRuntime: Survey before its charts are installed, then Labels and Proof."""

from collections.abc import Sequence
from contextlib import suppress

from gpufleet.concurrency import run_concurrently
from gpufleet.errors import GpufleetError, Unreachable
from gpufleet.findings.model import Finding
from gpufleet.findings.unfinished import update_failed
from gpufleet.kube.api import Api, connect, server_of
from gpufleet.kube.nodes import list_nodes, patch_node, read_nodes
from gpufleet.provider.kubernetes.gpus import conflicts
from gpufleet.provider.kubernetes.gpus.job_guard import refuse_to_end_jobs
from gpufleet.provider.kubernetes.gpus.verify import group_result, verify_gpus, with_lost_gpus
from gpufleet.provider.kubernetes.repair.trials import Trials, mark_verified, trials_among
from gpufleet.provider.protocol.resource import Changes, Resource
from gpufleet.spec.gpu_plan import NAMESPACE, required_driver
from gpufleet.spec.sharing import MIG_LABEL
from gpufleet.spec.traits import kubernetes_traits
from gpufleet.state.base import UNKNOWN_FIELDS, approval_code
from gpufleet.state.gpus import (
    ClusterInputs,
    GpuProof,
    LabelsInputs,
    LabelsState,
    ProofInputs,
    ProofState,
    SurveyInputs,
    SurveyState,
)

RESTART_SECONDS = 15
"""With no edit and no new node, only a device plugin's restart is worth waiting for."""


class Survey(Resource[SurveyInputs, SurveyState]):
    """Refuses to install beside conflicting GPU software, already in the preview if the cluster exists."""

    secret_outputs = ("kubeconfig",)
    changes_nodes = "on-update"
    stable_outputs = ("operator",)
    repair_inputs = ()
    undiffed_inputs = ("kubeconfig", "expectations", "seconds")

    async def diff(self, old: SurveyState, new: SurveyInputs) -> Changes:
        return Changes().update([*self.edited(old, new), *_changed_server(old, new)])

    async def preview(self, old: SurveyState | None, new: SurveyInputs) -> SurveyState:
        return SurveyState.model_construct(**UNKNOWN_FIELDS, operator=await self._survey(old, new, 0))

    async def apply(self, old: SurveyState | None, new: SurveyInputs) -> SurveyState:
        # A cloud's add-on may still be starting.
        operator = await self._survey(old, new, new.seconds if new.cloud else 0)
        return SurveyState.model_construct(**dict(new), operator=operator)

    async def _survey(self, old: SurveyState | None, new: SurveyInputs, seconds: float) -> dict[str, str]:
        async with connect(new.kubeconfig) as api:
            if new.install == "existing-operator":
                policy = await conflicts.existing_operator(api, seconds)
                return {"namespace": policy["status"]["namespace"], "policy": policy["metadata"]["name"]}
            allowed = [NAMESPACE] if old else []
            if _cloud_plugin_label(new.cloud):
                allowed.append("kube-system")
            if (other := await conflicts.running_operator(api)) and other["status"].get("namespace") not in allowed:
                raise GpufleetError("runtime.install: a GPU Operator runs here already. Use existing-operator.")
            conflicts.refuse_conflicts(await read_nodes(api), new.expectations, allowed, brings_nfd=new.brings_nfd)
        driver = old.operator.get("driver") if old else required_driver(new.cloud, (e.group for e in new.expectations))
        return {"namespace": NAMESPACE} | ({"driver": driver} if driver else {})


class Labels(Resource[LabelsInputs, LabelsState]):
    """Labels the nodes that exist. A label must never outlast its config: the device plugin would not start."""

    secret_outputs = ("kubeconfig",)
    changes_nodes = "on-update"
    repair_inputs = ("nodes",)
    takes_orders = True

    async def diff(self, old: LabelsState, new: LabelsInputs) -> Changes:
        return Changes().update(self.edited(old, new) or (["nodes"] if old.problems else []))

    async def apply(self, old: LabelsState | None, new: LabelsInputs) -> LabelsState:
        """Records a failure and succeeds, so that the failure reaches the verdict."""
        before, given = old.given if old else {}, dict[str, tuple[str, ...]]()

        def partial_state(error: object = "The nodes' labels were not all set.") -> LabelsState:
            # The next try needs the old expectations, to undo a MIG split.
            state = old or LabelsState.model_construct(**dict(new))
            return state.model_copy(update={"given": before | given, "problems": (update_failed(error),)})

        self.context.partial_state = partial_state
        try:
            await self._label(old, new, given)
        except GpufleetError as error:
            return partial_state(error)
        return LabelsState.model_construct(**dict(new), given=given)

    async def _label(self, old: LabelsState | None, new: LabelsInputs, given: dict[str, tuple[str, ...]]) -> None:
        before = old.given if old else {}
        async with connect(new.kubeconfig) as api:
            nodes = await list_nodes(api)
            wanted = {
                n.name: e.group.node_labels for e in new.expectations if not e.everywhere for n in e.members(nodes)
            }
            were_split = {n.name for e in (old.expectations if old else ()) if e.sharing.mig for n in e.members(nodes)}
            patches = {}
            for node in nodes:
                labels, keys = wanted.get(node.name, {}), before.get(node.name, ())
                changes: dict[str, str | None] = {**dict.fromkeys(keys), **labels}
                if node.name in were_split and MIG_LABEL not in labels:
                    changes[MIG_LABEL] = "all-disabled"
                if labels and (switch := _cloud_plugin_label(new.cloud)) and node.labels.get(switch) == "true":
                    changes[switch] = "false"
                if changes := {key: value for key, value in changes.items() if node.labels.get(key) != value}:
                    patches[node.name] = changes
                if ours := tuple(key for key in labels if key in keys or key in changes):
                    given[node.name] = ours
            # A delete has no expectations, and takes the labels off whatever runs.
            if new.expectations and (split := [node for node in nodes if MIG_LABEL in patches.get(node.name, ())]):
                code = approval_code("split", sorted(n.name for n in split), [e.sharing.mig for e in new.expectations])
                await refuse_to_end_jobs(api, split, "A new MIG profile", code)
            await run_concurrently(patch_node(api, name, labels=changes) for name, changes in patches.items())

    async def delete(self, old: LabelsState) -> None:
        if old.given:
            await self._label(old, LabelsInputs(kubeconfig=old.kubeconfig, expectations=()), {})


class Proof(Resource[ProofInputs, ProofState]):
    """Records the verdict and succeeds, as a validation does."""

    secret_outputs = ("kubeconfig",)
    retests = True
    repair_inputs = ("nodes",)
    takes_orders = True
    undiffed_inputs = ("kubeconfig", "seconds", "problems", "live")

    async def diff(self, old: ProofState, new: ProofInputs) -> Changes:
        reasons = self._reasons(old, new)
        if new.live and not reasons:
            # If the cluster does not answer, the validation warns of the verdict's age.
            with suppress(GpufleetError):
                async with connect(new.kubeconfig) as api:
                    is_same = await _current_counts(api, new) == old.proof.counts_by_node()
                    reasons = [] if is_same and not await _unverified(api, new) else ["proof"]
        return Changes().update(reasons)

    async def apply(self, old: ProofState | None, new: ProofInputs) -> ProofState:
        is_comparable = old and not {*self.edited(old, new), *_changed_server(old, new)} - {"nodes"}
        good = old.good_counts() if old and is_comparable else {}
        proof = _inconclusive(new, new.problems) if new.problems else with_lost_gpus(await self._verify(old, new), good)
        for finding in proof.findings:
            if finding.severity == "warning":
                self.context.messages.warn(": ".join(filter(None, [finding.node, finding.message])))
        return ProofState.model_construct(**dict(new), proof=proof, last_good=good)

    def _reasons(self, old: ProofState, new: ProofInputs) -> list[str]:
        has_failed = new.problems or old.proof.verdict not in ("pass", "skipped")
        return [*self.edited(old, new), *_changed_server(old, new), *(["proof"] if has_failed else [])]

    async def _verify(self, old: ProofState | None, new: ProofInputs) -> GpuProof:
        try:
            async with connect(new.kubeconfig) as api:
                seconds = new.seconds
                verified = old.proof.counts_by_node() if old and not self._reasons(old, new) else None
                repaired = await _unverified(api, new)
                if (
                    verified is not None
                    and not repaired
                    and (await _current_counts(api, new)).keys() <= verified.keys()
                ):
                    seconds = min(seconds, RESTART_SECONDS)
                proof = await verify_gpus(api, new.expectations, new.image, seconds, self.context.messages.progress)
                good = proof.counts_by_node().keys() - {f.node for f in proof.findings if f.severity != "warning"}
                await run_concurrently(mark_verified(api, node, trial) for node, trial in repaired if node.name in good)
                return proof
        except GpufleetError as error:
            if isinstance(error, Unreachable):
                return _inconclusive(new, [Finding.of("unreachable", str(error), variant="kubernetes-api")])
            return _inconclusive(new, [Finding.of("refused", str(error))])


def _cloud_plugin_label(cloud: str) -> str | None:
    return traits.device_plugin_label if (traits := kubernetes_traits(cloud)) else None


def _changed_server(old: ClusterInputs, new: ClusterInputs) -> list[str]:
    """Reports the kubeconfig as changed only if it points at another cluster. New credentials are no change."""
    return ["kubeconfig"] if server_of(old.kubeconfig) != server_of(new.kubeconfig) else []


def _inconclusive(new: ProofInputs, findings: Sequence[Finding]) -> GpuProof:
    groups = {expected.group.name: group_result(expected, "inconclusive") for expected in new.expectations}
    return GpuProof(verdict="inconclusive", groups=groups, findings=tuple(findings))


async def _unverified(api: Api, new: ProofInputs) -> Trials:
    nodes = await list_nodes(api)
    members = [node for expected in new.expectations for node in expected.members(nodes)]
    return [(node, trial) for node, trial in trials_among(members) if not trial.is_verified]


async def _current_counts(api: Api, new: ProofInputs) -> dict[str, int]:
    """Reads what each node offers now, which an autoscaler, an upgrade or a lost GPU changes without an edit."""
    nodes = await list_nodes(api)
    return {n.name: n.gpu_resources.get(e.resource, 0) for e in new.expectations for n in e.members(nodes)}
