"""What is to be watched, as last read from the stack or given by flags."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from gpufleet.clouds.model import Site
from gpufleet.findings.model import Validation
from gpufleet.spec.hardware import Hardware
from gpufleet.spec.validation import ValidatorSettings
from gpufleet.state.activity import Activity
from gpufleet.state.clusters import Node
from gpufleet.state.node_group import GroupState
from gpufleet.targets.opening import Selection


@dataclass(frozen=True)
class Subject:
    """One group."""

    selection: Selection
    activity: Activity = field(default_factory=Activity)
    read_at: float = math.inf
    """When the reading of the stack began. Flags are never out of date."""
    given_hardware: Mapping[str, object] = field(default_factory=dict)
    given_settings: Mapping[str, object] = field(default_factory=dict)
    """Both are from flags, and win over the stack."""

    @cached_property
    def hardware(self) -> Hardware:
        group = self.selection.group
        return (group.inputs.hardware if group else Hardware()).model_copy(update=self.given_hardware)

    @cached_property
    def settings(self) -> ValidatorSettings:
        group = self.selection.group
        deployed = group.inputs.settings.validator_settings() if group else ValidatorSettings()
        return deployed.model_copy(update=self.given_settings)

    @cached_property
    def verdict(self) -> Validation | None:
        """The last update's."""
        stack, group = self.selection.stack, self.selection.group
        found = (it.validations.get(group.name) for it in stack.clusters) if stack and group else ()
        return next(filter(None, found), None)

    @cached_property
    def passed_at(self) -> dict[str | None, float]:
        """By id, when an update last found each of the proven nodes good."""
        if not (self.selection.group and self.verdict and self.verdict.tested_at):
            return {}
        at = datetime.fromisoformat(self.verdict.tested_at).timestamp()
        return {node.id: at for node in self.selection.group.nodes if node.proven}

    @property
    def nccl_env(self) -> dict[str, str]:
        return self.selection.group.inputs.nccl_env if self.selection.group else {}

    @property
    def site(self) -> Site | None:
        """Where its VMs are, if gpufleet created them."""
        inputs = self.selection.inputs
        owner = (inputs and inputs.access) or self._node_group()
        return owner.site if owner else None

    @property
    def promised(self) -> Sequence[Node]:
        """The nodes of a Kubernetes group that no autoscaler changes."""
        state, group = self._node_group(), self.selection.group
        return group.nodes if group and state and state.settings.min == state.settings.max else ()

    def _node_group(self) -> GroupState | None:
        stack, group = self.selection.stack, self.selection.group
        states = (state for it in (stack.clusters if stack else ()) if it.kubernetes for state in it.kubernetes.groups)
        return next((state for state in states if group and f"{state.cluster}-{state.name}" == group.name), None)
