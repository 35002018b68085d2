"""The promises hold, whatever is drawn, and in each case that once broke one."""

import itertools

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.model.machine import Fleet
from tests.model.steps import play, playing

# Each with the verdict that the stack's outputs must end on.
EXAMPLES = {
    "an older state takes the newer script off": ("up; edit script: good; up; restore: 1; up", "pass"),
    "a VM that the state lacks is named": ("up; edit grow; up; restore: 1; up", "pass"),
    "with validation off too": ("edit validation; up; edit grow; up; restore: 1; up", "skipped"),
    "a new pool is left out by --target": ("up; edit extra: add; up target@Claim", "pass"),
    "so is one that has the name of a lost one": (
        "up; happen console deletes: 0; up refresh; restore: 1; up",
        "inconclusive",
    ),
    "an undo runs no script on a busy node": (
        "edit script: good; up; edit script: tunes; up kill@script; happen job starts; undo; up",
        "inconclusive",
    ),
    "a node that goes bad after a pass is replaced": (
        "edit on_failure: replace; up; happen missing-gpu: 1; up; happen slow-nic: 2; validate; up",
        "pass",
    ),
    "a lifted quarantine is recorded first": (
        "edit quarantine: 2; up; undo; up kill@create-VM; edit quarantine: 2; up",
        "pass",
    ),
    "a quarantined node with no VM is no spare": ("edit quarantine: 1; up; edit spares: 2; up", "pass"),
    "a volume's first disks are named after an undo": ("up; edit disk: discard; up kill@create-disk; undo; up", "pass"),
    "so are those of a volume that an older state lacks": ("up; edit disk: keep; up; restore: 0; up", "pass"),
    "a refresh does not get a node replaced twice": ("up; edit replace: 1; up kill@delete-VM; up refresh", "pass"),
    "nor rebuilt twice": ("up; edit image; up; allow; up kill@delete-VM; up refresh", "pass"),
    "a kill just before the outputs is noticed": ("up; edit script: damages; up kill@Validation; up", "fail"),
    "another cluster's failure is noticed": (
        "up; edit script: damages; edit add cluster; happen sold out; up; happen sold out; up",
        "fail",
    ),
    "a restored script waits for a busy node that had none": (
        "up; edit script: good; up; happen job starts; restore: 1; up; restore: 0; up",
        "inconclusive",
    ),
    "a retried rollout runs no script on a busy node": (
        "up; edit script: good; up ctrl-c@4; happen busy-gpus: 0; up",
        "inconclusive",
    ),
    "an edit of the tags, which the claim does not count, creates no node": (
        "use: yandex; up; happen console deletes: 1; edit tags; up",
        "inconclusive",
    ),
    "a partition that a killed removal deleted gets no nodes": (
        "up; edit rename; up; allow; up kill@delete-partition; undo; up; allow; up; up refresh",
        "pass",
    ),
}
EDITS = (
    "edit grow",
    "edit without: 0",
    "edit replace: 1",
    "edit script: breaks nccl",
    "edit settings: bad",
    "edit stopped",
    "edit image; up; allow",
    "edit disk: discard; up; allow",
    "happen slow-nic: 1; edit on_failure: replace",
    "edit rename; up; allow",
)


def run_machine(examples, steps):
    # Shrinking takes minutes. The steps are printed, for `play`.
    limits = {"max_examples": examples, "stateful_step_count": steps, "phases": [Phase.generate]}
    run_state_machine_as_test(Fleet, settings=settings(suppress_health_check=list(HealthCheck), **limits))


def test_the_promises_hold_after_every_step():
    run_machine(examples=10, steps=6)


@pytest.mark.extended
def test_the_promises_hold_for_thousands_of_steps():
    run_machine(examples=100, steps=10)


@pytest.mark.extended
@pytest.mark.parametrize("edit", EDITS)
def test_a_kill_at_each_call_and_then_an_undo(edit):
    for call in itertools.count(1):
        with playing(f"up; {edit}; up kill@{call}") as stack:
            if not stack.world.had_mishap:
                break
            stack.play("undo; up; converge")
    assert call > 5


@pytest.mark.parametrize("name", EXAMPLES)
def test_what_once_broke_a_promise(name):
    steps, verdict = EXAMPLES[name]
    assert play(steps).verdict() == verdict
