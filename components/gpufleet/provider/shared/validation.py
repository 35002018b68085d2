"""Records a verdict, and succeeds whatever it is. The gate is what fails a deploy."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from gpufleet.errors import GpufleetError
from gpufleet.findings import model
from gpufleet.findings.spares import SPARE_UNREADY, without_spares
from gpufleet.findings.unfinished import UPDATE_FAILED, update_failed
from gpufleet.health.verdict import Decision, Inventory, Passes, decide, untested
from gpufleet.provider.protocol.resource import Changes, Resource
from gpufleet.provider.removal_guard import PendingRemoval
from gpufleet.state.validation import ValidationInputs, ValidationState

if TYPE_CHECKING:
    from gpufleet.provider.kubernetes.repair.trials import Trials
    from gpufleet.targets.base import Target, ValidationOptions

# A new firewall rule takes a moment to work.
RECHECK_LOGIN_SECONDS = 20


class Validation(Resource[ValidationInputs, ValidationState]):
    secret_outputs = ("access", "hosts", "kubernetes", "slurm", "stamps")
    retests = True
    undiffed_inputs = ("access", "problems", "installer", "stopped", "live")

    async def diff(self, old: ValidationState, new: ValidationInputs) -> Changes:
        is_on = new.settings.enabled and not new.stopped
        is_toggled = old.settings.enabled != new.settings.enabled
        reasons = {
            "subject": old.subject != new.subject,
            "hosts": old.identity() != new.identity(),
            "settings": is_toggled or not old.meets(new),
            "validation": old.validation.verdict not in ("pass", "skipped")
            or (is_on and bool(without_spares(new.problems))),
        }
        if new.live and not any(reasons.values()):
            reasons["validation"] = bool(await _trials(new)) or (is_on and await self._needs_retest(old, new))
        return Changes().update(reason for reason, holds in reasons.items() if holds)

    async def apply(self, old: ValidationState | None, new: ValidationInputs) -> ValidationState:
        host_keys = dict(old.host_keys) if old else {}
        passes = old.passes_for(new) if old else {}
        if trials := await _trials(new):
            passes = {id_: stamp for id_, stamp in passes.items() if id_ not in {node.id for node, _ in trials}}
        # If the update that was to stop the nodes failed, they may still be running.
        has_failed = any(problem.code == UPDATE_FAILED for problem in new.problems)
        if not new.settings.enabled or (new.stopped and not has_failed):
            reason = "the nodes are stopped" if new.stopped else "validation is off"
            decision = Decision(untested("skipped", reason), {})
        elif has_failed:
            decision = _without_tests(new.problems, passes)
        else:
            decision = await self._validate(old, new, host_keys, passes)
        if trials or (new.slurm and new.slurm.kubeconfig):
            from gpufleet.provider.kubernetes.repair.trials import end_trials

            await end_trials(self.context.messages, new, decision)
        validation = decision.validation
        if old and validation.verdict == "pass" and not decision.ran_tests:
            # Every node was busy, so nothing ran, and the pass keeps its earlier date and figures.
            earlier = old.validation.model_dump(include={"busbw_gbps", "expected_gbps", "tested_at"})
            validation = validation.model_copy(update=earlier)
        stamps = {id_: stamp for id_, stamp in decision.passes.items() if stamp}
        return ValidationState.model_construct(
            **dict(new),
            validation=validation,
            proven=tuple(decision.passes),
            lapsed=old.lapsed_after(decision.passes) if old else (),
            stamps=stamps,
            host_keys=host_keys,
        )

    async def pending_removal(self, old: ValidationState) -> PendingRemoval | None:
        if not (target := old.kubernetes or old.slurm):
            return None
        from gpufleet.provider.kubernetes.removal_guard import removal_for_validation

        return await removal_for_validation(old.name, target)

    async def _validate(
        self, old: ValidationState | None, new: ValidationInputs, host_keys: dict[str, str], passes: Passes
    ) -> Decision:
        from gpufleet.targets.base import TicketOptions
        from gpufleet.targets.validation import validate_deploy

        messages, scope = self.context.messages, None
        if new.access:
            from gpufleet.provider.vm.retests import scope_of, without_rebooted

            scope, passes = scope_of(old, new, new.access), without_rebooted(passes)
        try:
            async with self._open(new, new.settings.timeout_seconds, host_keys) as (target, options):
                ticket = TicketOptions({"Project": new.access.site.project} if new.access else {})
                with_ticket = replace(options, ticket=ticket)
                return await validate_deploy(messages, new.name, target, with_ticket, passes, new.problems, scope)
        except GpufleetError as error:
            # Raising would leave the last verdict in the stack's outputs.
            return _without_tests((*new.problems, update_failed(error)), passes)

    async def _needs_retest(self, old: ValidationState, new: ValidationInputs) -> bool:
        """Runs the host checks, to find a node that has gone bad since it passed."""
        from gpufleet.targets.validation import recheck, recheck_spares

        messages, passes = self.context.messages, old.passes_for(new)
        spare_ids = new.access.spare_ids() if new.access else set()
        try:
            async with self._open(new, RECHECK_LOGIN_SECONDS, dict(old.host_keys)) as (target, options):
                serving = {id_: stamp for id_, stamp in passes.items() if id_ not in spare_ids}
                findings = await recheck(messages, target, options, serving)
                had_unready = any(found.code == SPARE_UNREADY for found in old.validation.findings)
                if had_unready or await recheck_spares(target, options, passes):
                    return True
        except GpufleetError as error:
            age = f" Its verdict is {_age(old.validation)}." if new.has_gpus() else ""
            messages.warn(f"the nodes of {new.name} could not be checked ({str(error).rstrip('.')}).{age}")
            return False
        known = {(found.code, found.node) for found in old.validation.findings}
        for found in findings:
            if found.severity == "warning" and (found.code, found.node) not in known:
                messages.warn(f"{found.node or new.name} [{found.code}]: {found.message}")
        return any(found.severity != "warning" for found in findings)

    @asynccontextmanager
    async def _open(
        self, new: ValidationInputs, login_seconds: float, host_keys: dict[str, str]
    ) -> AsyncIterator[tuple["Target", "ValidationOptions"]]:
        from gpufleet.targets.base import ValidationOptions
        from gpufleet.targets.opening import open_target

        options = ValidationOptions(
            new.hardware, new.settings.validator_settings(), self.context.messages.progress, new.nccl_env
        )
        async with open_target(self.context, new, login_seconds, host_keys, installer=new.installer) as target:
            await target.refresh()
            yield target, options


async def _trials(new: ValidationInputs) -> "Trials":
    """Returns the nodes of a node group that a repair holds until they pass."""
    if not (new.kubernetes or (new.slurm and new.slurm.kubeconfig)):
        return []
    from gpufleet.provider.kubernetes.repair.trials import trials_for

    return await trials_for(new)


def _without_tests(problems: tuple[model.Finding, ...], passes: Passes) -> Decision:
    """Decides on `problems` alone. The nodes keep their passes, since nothing was learnt about them."""
    return Decision(decide(None, Inventory(), {}, problems).validation, passes)


def _age(validation: model.Validation) -> str:
    if not validation.tested_at:
        return "of an unknown date"
    minutes = int((datetime.now(UTC) - datetime.fromisoformat(validation.tested_at)).total_seconds()) // 60
    age = (
        f"{minutes} min" if minutes < 120 else f"{minutes // 60} hours" if minutes < 2880 else f"{minutes // 1440} days"
    )
    return f"{age} old, from {validation.tested_at}"
