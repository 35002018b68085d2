"""Inputs and outputs of Validation."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from gpufleet.findings.model import Finding, Validation
from gpufleet.health.verdict import Passes, Stamp
from gpufleet.spec.gate import ValidationSpec
from gpufleet.spec.hardware import Hardware
from gpufleet.state.base import digest
from gpufleet.state.install import InstallSettings
from gpufleet.state.target import TargetInputs

_LAPSED_KEPT = 100


def _without_old_default(stored: Any) -> Any:
    """Version 0.1.0, which had no `burn_seconds`, stored `all_paths: false` for a user who had not opted out."""
    is_old = isinstance(stored, dict) and "burn_seconds" not in stored and stored.get("all_paths") is False
    return stored | {"all_paths": None} if is_old else stored


StoredSettings = Annotated[ValidationSpec, BeforeValidator(_without_old_default)]


class ValidationInputs(TargetInputs):
    name: str
    hardware: Hardware
    settings: StoredSettings
    nccl_env: dict[str, str] = {}
    """Variables for the tests. A VmCluster has none: it is tested with the nccl.conf that its users get."""
    subject: str = ""
    """From Setup. When it changes, the cluster is tested again."""
    conditions: str = ""
    """From Setup. When it changes, earlier passes no longer count."""
    problems: tuple[Finding, ...] = ()
    """Failures of the update that came before the validation."""
    installer: InstallSettings = InstallSettings()
    stopped: bool = False
    live: bool = False
    """True in an `up` and false in a preview. The engine does not tell a provider's Diff which it is."""

    def has_gpus(self) -> bool:
        return self.hardware.gpus_per_node != 0

    def requirements_digest(self) -> str:
        """Returns a digest of what the nodes must meet. A pass counts only while it stays the same."""
        return digest(self.hardware, self.nccl_env, self.conditions, *self.settings.retest_settings())


class ValidationState(ValidationInputs):
    validation: Validation
    proven: tuple[str, ...] = ()
    """Ids of the nodes that have passed under the current requirements."""
    lapsed: tuple[str, ...] = ()
    """Ids of the latest nodes to have lost a pass. A repair does not take these for replacements that never worked."""
    stamps: dict[str, Stamp] = {}
    """The software and settings that each of them had when it passed."""
    host_keys: dict[str, str] = {}
    """SSH host keys, pinned at first contact."""

    def meets(self, new: ValidationInputs) -> bool:
        """Returns whether what was tested is all that `new` requires. A lower level requires nothing more."""
        return self.requirements_digest() == new.requirements_digest() and self.settings.covers(new.settings)

    def lapsed_after(self, passes: Passes) -> tuple[str, ...]:
        earlier = [id_ for id_ in (*self.lapsed, *self.proven) if id_ not in passes]
        return tuple(earlier[-_LAPSED_KEPT - len(self.proven) :])

    def passes_for(self, new: ValidationInputs) -> Passes:
        """Returns the recorded passes that still count under `new`, by the ids that its nodes have."""
        if not self.meets(new):
            return {}
        passes = {id_: self.stamps.get(id_) for id_ in self.proven}
        if not (self.slurm and new.slurm) or self.slurm.kubeconfig or any(passes.values()):
            return passes
        # Version 0.1.0 recorded Slurm nodes by name, and a name counts only for the machine that had it then.
        if new.slurm.kubeconfig:
            return dict.fromkeys(self.slurm.nodes) if len(passes) == len(self.slurm.nodes) else {}
        return passes if self.identity() == new.identity() else {}
