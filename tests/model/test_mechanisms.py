"""The model can fail: with any one mechanism taken out of the product, it reports a broken promise."""

import contextlib
import inspect
import textwrap
from pkgutil import resolve_name
from typing import NamedTuple

import pytest

from tests.model.promises import BrokenPromiseError
from tests.model.steps import play


class Mechanism(NamedTuple):
    promise: str
    steps: str
    cuts: list[tuple[str, str, str]]
    """A function, a piece of its source, and what takes its place. There are several where a check is made twice."""


MECHANISMS = {
    "the look on every up": Mechanism(
        "no false pass",
        "up; happen missing-gpu: 1; up",
        [("gpufleet.provider.shared.validation:Validation.diff", "if new.live and", "if False and")],
    ),
    "the stamp that is read back": Mechanism(
        "no false pass",
        "up; edit script: damages; up kill@script; happen job starts; undo; up",
        [("gpufleet.health.verdict:is_covered", "return passes[node.id] in", "return True or passes[node.id] in")],
    ),
    "standing failures": Mechanism(
        "no false pass",
        "up; happen slow-nic: 1; validate; up",
        [("gpufleet.targets.validation:_record_failures", "if decision.failures and", "if False and")],
    ),
    "absent nodes": Mechanism(
        "no false pass",
        "up; happen console stops: 1; up",
        [("gpufleet.health.verdict:decide", "*map(_missing, inventory.absent),", "")],
    ),
    "a busy node needs an earlier proof": Mechanism(
        "no false pass",
        "up; happen job starts; edit settings: good; up",
        [("gpufleet.health.verdict:decide", "and found.node in covered}", "}")],
    ),
    "a failed update reaches the verdict": Mechanism(
        "no false pass",
        "edit disk: keep; up; happen sold out; edit replace: 1; up",
        [("gpufleet.provider.vm.update:Update.run", "except GpufleetError as", "except KeyError as")],
    ),
    "the claim's revision": Mechanism(
        "a stale pass is noticed",
        "up; edit grow; up kill@create-VM; undo; up",
        [("gpufleet.provider.shared.claim:NodeClaim.apply", "revision += 1", "pass")],
    ),
    "the commands notice an unfinished update": Mechanism(
        "a stale pass is noticed",
        "up; edit script: good; up target@nodes; edit shrink; up kill@NodeSet",
        [("gpufleet.state.stack_vms:_is_unfinished", "return (", "return False and (")],
    ),
    "the guard asks who is busy": Mechanism(
        "busy",
        "up; happen job starts; edit shrink; up",
        [("gpufleet.clouds.guard:check_removal", "if names and policy.busy:", "if False:")],
    ),
    "a removed cluster is asked too": Mechanism(
        "busy",
        "up; happen job starts; edit remove; up",
        [("gpufleet.provider.removal_guard:refuse_if_busy", "else removal.busy", "else None")],
    ),
    "the guard honours protect": Mechanism(
        "protect",
        "edit protect; up; edit shrink; up",
        [
            ("gpufleet.clouds.guard:check_removal", "if protected and destroys:", "if False:"),
            ("gpufleet.provider.vm.edit_checks:check_edit", "if state.protected:", "if False:"),
        ],
    ),
    "a protected node is replaced only with its code": Mechanism(
        "protect",
        "edit protect; up; edit replace: 1; up",
        [("gpufleet.provider.vm.plan:exempt_from_protect", "if orders.confirm in (code, label)", "")],
    ),
    "a refusal lets other clusters' outputs be written": Mechanism(
        "no false pass",
        "edit add cluster; up; happen busy-gpus: 2; edit shrink; edit other cluster; edit settings: bad; up",
        [("gpufleet.provider.vm.node_set:NodeSet.apply", "if old is None or", "if True or")],
    ),
    "a retried batch is asked whether it is busy": Mechanism(
        "busy",
        "up; edit script: good; up ctrl-c@4; happen busy-gpus: 0; up",
        [("gpufleet.provider.vm.rollout:Rollout._change", "if name not in rebuilt]", "if False]")],
    ),
    "the guard honours keep": Mechanism(
        "no loss",
        "edit disk: keep; up; destroy",
        [
            ("gpufleet.clouds.guard:check_removal", "if id_ in policy.kept", "if False"),
            ("gpufleet.provider.shared.claim:Claim.delete", "if disk.id not in kept", ""),
        ],
    ),
    "the guard checks ownership": Mechanism(
        "strangers",
        "up; happen stranger; destroy",
        [("gpufleet.clouds.guard:RemovalPolicy.owns", "item.name.endswith(self.token)", "self.token in item.name")],
    ),
    "a clean-up spares disks that were there before": Mechanism(
        "no loss",
        "edit disk: keep; up; happen console deletes: 0; happen disk breaks: 0; edit grow; up refresh",
        [
            ("gpufleet.clouds.guard:delete_failed", "if item.id in new_ids or not isinstance(item, Disk)", ""),
            ("gpufleet.provider.shared.disk_set:DiskSet.apply", " if holder not in found}", "}"),
            ("gpufleet.provider.shared.disk_set:DiskSet.apply", "and found[holder].halted", "and False"),
        ],
    ),
    "a rebuild needs its code": Mechanism(
        "no loss",
        "up; edit image; up",
        [("gpufleet.provider.vm.edit_checks:_check_confirmed", "if losses and", "if False and")],
    ),
    "a renamed cluster needs its code": Mechanism(
        "no loss",
        "up; edit rename; up",
        [("gpufleet.provider.shared.claim:_refuse_to_displace", "if new.displaces and", "if False and")],
    ),
    "the claim sweeps what a killed create left": Mechanism(
        "nothing bills unseen",
        "up kill@create-partition; destroy",
        [
            (
                "gpufleet.provider.shared.claim:Claim.delete",
                "(cloud.addresses, racks, cloud.partitions, *reversed(cloud.network_collections))",
                "()",
            )
        ],
    ),
    "a secret in the config is found": Mechanism(
        "secrets stay secret",
        "edit settings: secret; up",
        [
            (
                "gpufleet.program.support.secret_config:read_with_secrets",
                "if not is_config_secret(",
                "if True or is_config_secret(",
            )
        ],
    ),
    "old management keys are revoked": Mechanism(
        "a retired key opens nothing",
        "up; edit rotate key; up",
        [("gpufleet.provider.vm.key_rotation:rotate_keys", "if not access.retired_keys:", "if True:")],
    ),
    "a node says what it was set up for": Mechanism(
        "no false pass",
        "up; edit script: good; up; restore: 1; up",
        [("gpufleet.provider.vm.node_setup:NodeSetup.has_drifted", "return any(", "return False and any(")],
    ),
    "a volume is unmounted before it is detached": Mechanism(
        "unmounted first",
        "edit disk: keep; up; edit disk: remove; up",
        [("gpufleet.provider.vm.in_place:InPlace._unmount", "state(), mounted)", "state(), {})")],
    ),
    "a node behind a dead jump host may be busy": Mechanism(
        "busy",
        "use: yandex; edit login: add; up; happen job starts; happen jump host dies; edit replace: 1; up",
        [("gpufleet.provider.vm.ssh_steps:busy_vms", "raise cut_off", "pass")],
    ),
    "secrets are marked": Mechanism(
        "secrets stay secret",
        "edit script: good; up",
        [
            ("gpufleet.provider.protocol.wire:encode", "key in secret", "False"),
        ],
    ),
}
QUICK = "the look on every up"


@contextlib.contextmanager
def cut(name, changes):
    function = resolve_name(name)
    source, whole, scope = textwrap.dedent(inspect.getsource(function)), function.__code__, {}
    for piece, replacement in changes:
        assert source.count(piece) == 1, f"{name} has changed: say anew how to take the mechanism out"
        source = source.replace(piece, replacement)
    exec("from __future__ import annotations\n" + source, function.__globals__, scope)
    function.__code__ = scope[function.__name__].__code__
    try:
        yield
    finally:
        function.__code__ = whole


def test_every_cut_still_matches_its_function():
    """The other test is mostly extended, so this is what notices a rewrite."""
    for mechanism in MECHANISMS.values():
        for function, *change in mechanism.cuts:
            with cut(function, [change]):
                pass


@pytest.mark.parametrize(
    "name", [name if name == QUICK else pytest.param(name, marks=pytest.mark.extended) for name in MECHANISMS]
)
def test_taking_a_mechanism_out_breaks_a_promise(name):
    promise, steps, cuts = MECHANISMS[name]
    play(steps)
    with contextlib.ExitStack() as taken_out:
        for function in {each[0] for each in cuts}:
            taken_out.enter_context(cut(function, [each[1:] for each in cuts if each[0] == function]))
        with pytest.raises(BrokenPromiseError, match=f"^{promise}:"):
            play(steps)
