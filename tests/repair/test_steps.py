"""Repairs from start to end, against a cluster in memory."""

import asyncio
import random
from contextlib import suppress

import pytest

from gpufleet.repair.plan import plan_of
from tests.model.loop import in_virtual_time
from tests.repair.world import World

HOUR, DAY = 3600, 86400
REBOOT, REPLACE = ("reboot", "n1"), ("replace", "n1")


async def repaired(world, history, name, code, lasts="boot", job_seconds=0, **settings):
    incident = world.open(history, world.strike(name, code, lasts, job_seconds))
    async with asyncio.timeout(DAY):
        last = await world.repair(history, incident, **settings).run()
    assert world.harm == []
    return last


async def killed_after(seconds, work):
    with suppress(TimeoutError):
        await asyncio.wait_for(work, seconds)


CASES = [
    ("xid", "boot", [REBOOT], "close"),
    ("xid", "host", [REBOOT, REPLACE], "close"),
    ("xid", "name", [REBOOT, REPLACE], "hand-over"),
    ("row-remap-failed", "host", [REPLACE], "close"),
    ("gpu-slow", "boot", [REBOOT], "close"),
    ("gpu-slow", "host", [REBOOT, REPLACE], "close"),
    ("port-errors", "host", [REPLACE], "close"),
    ("nvlink-errors", "boot", [REBOOT], "close"),
    ("slow-port", "name", [REPLACE], "hand-over"),
    ("memlock-limit", "name", [], "hand-over"),
    ("stopped", "", [REBOOT], "close"),
    ("deleted", "", [REPLACE], "close"),
]


@pytest.mark.parametrize(("code", "lasts", "changes", "end"), CASES)
@in_virtual_time
async def test_it_does_what_the_fault_calls_for_and_no_more(code, lasts, changes, end):
    world = World(has_scheduler=True)
    history = world.history()
    assert (await repaired(world, history, "n1", code, lasts)).kind == end
    assert world.changes == changes
    assert (world.vms["n1"].drained, world.vms["n1"].proven or not changes) == (
        end != "close",
        end == "close" or not changes,
    )
    left = [(it.state, it.node_id) for it in history.open_incidents()]
    assert left == ([] if end == "close" else [("needs-person", world.vms["n1"].id)])


@pytest.mark.parametrize(("code", "lasts", "changes", "end"), CASES)
@in_virtual_time
async def test_a_kill_at_any_second_is_taken_up_again(code, lasts, changes, end):
    for second in range(0, 90, 2):
        world = World(has_scheduler=True)
        history = world.history()
        incident = world.open(history, world.strike("n1", code, lasts))
        await killed_after(second + 0.5, world.repair(history, incident).run())
        if history.incident(incident.id).state != "repairing":
            break
        assert (await world.repair(history, incident).run()).kind == end, second
        assert (world.harm, world.unfinished, world.vms["n1"].drained) == ([], False, end != "close"), second
        # Only a reboot that cured nothing, and that the kill kept off the record, is made again.
        assert world.changes == changes or (lasts != "boot" and world.changes == [REBOOT, *changes]), second


@in_virtual_time
async def test_it_waits_for_a_job_unless_that_has_lost_a_gpu():
    for code, waits in (("port-down", True), ("gpu-slow", True), ("gpu-lost", False)):
        world, started = World(), World.time()
        await repaired(world, world.history(), "n1", code, job_seconds=5 * HOUR)
        assert (world.changes, world.time() - started > 5 * HOUR) == ([REBOOT], waits)


@in_virtual_time
async def test_a_spare_goes_in_before_the_job_ends_and_is_then_refilled():
    world = World(spares=1)
    history = world.history()
    incident = world.open(history, world.strike("n1", "row-remap-failed", "host", job_seconds=HOUR))
    repair = asyncio.create_task(world.repair(history, incident).run())
    await asyncio.sleep(30)
    assert (world.vms["n1"].spare, world.vms["n4"].spare, world.changes) == (True, False, [])
    await repair
    assert (world.changes, world.vms["n1"].proven, world.harm) == ([REPLACE], True, [])
    assert [it.kind for it in history.events() if it.kind not in ("waiting", "repairing")] == [
        "opened",
        "swapped",
        "replaced",
        "closed",
    ]


@in_virtual_time
async def test_a_spare_that_has_gone_bad_holds_up_nothing():
    world = World(spares=1)
    world.strike("n4", "gpu-lost")
    await repaired(world, world.history(), "n1", "xid")
    assert (world.changes, world.vms["n1"].spare) == ([REBOOT], False)


@pytest.mark.parametrize(("days", "second"), [(2, REPLACE), (8, REBOOT)])
@pytest.mark.parametrize("forgets", ["stack", "history"])
@in_virtual_time
async def test_a_fault_that_comes_back_gets_a_new_vm(days, second, forgets):
    world = World()
    history = world.history()
    await repaired(world, history, "n1", "xid")
    await asyncio.sleep(days * DAY)
    if forgets == "stack":
        world.repairs.clear()
    await repaired(world, history if forgets == "stack" else world.history(), "n1", "ecc-errors")
    assert world.changes == [REBOOT, second]


@in_virtual_time
async def test_a_preemption_counts_nothing_against_the_vm_but_is_not_fought_for_ever():
    world = World()
    history = world.history()
    await repaired(world, history, "n1", "stopped")
    await repaired(world, history, "n1", "xid")
    for _ in range(2):
        await repaired(world, history, "n1", "stopped")
    assert "stopped again" in (await repaired(world, history, "n1", "stopped")).text
    assert world.changes == [REBOOT] * 4


@pytest.mark.parametrize(("size", "allowed"), [(4, 1), (19, 1), (20, 2)])
@in_virtual_time
async def test_a_tenth_of_the_nodes_may_go_in_a_day_whoever_counts(size, allowed):
    world = World(size)
    ends = [await repaired(world, world.history(), f"n{index}", "ecc-worn-out", "host") for index in range(3)]
    assert [it.kind for it in ends] == ["close"] * allowed + ["hand-over"] * (3 - allowed)
    assert "within a day is used up. `gpufleet repair n2` goes on" in ends[2].text
    assert (await repaired(world, world.history(), "n2", "ecc-worn-out", "host", attended=True)).kind == "close"
    await asyncio.sleep(DAY)
    assert (await repaired(world, world.history(), "n3", "ecc-worn-out", "host")).kind == "close"


@pytest.mark.parametrize(
    ("fields", "reason", "changes"),
    [
        ({"protected": True}, "`protect`", [REBOOT]),
        ({"is_stack": False}, "did not create it", []),
        ({"has_stock": False}, "failed 3 times: out of stock", [REBOOT]),
    ],
)
@in_virtual_time
async def test_what_it_may_not_or_cannot_do_is_left_drained_for_a_person(fields, reason, changes):
    world = World(has_scheduler=True, **fields)
    assert reason in (await repaired(world, world.history(), "n1", "xid", "host")).text
    assert (world.changes, world.vms["n1"].drained) == (changes, True)


@pytest.mark.parametrize(
    ("codes", "reason"),
    [
        (["bad-link"], "is the fabric's"),
        (["one-of-two"], "two suspects"),
        (["port-down", "port-errors", "port-downrated"], "may be the fabric's"),
        (["missing-gpu"] * 5, "5 of 8 nodes"),
        (["stopped"] * 8, "8 of 8 nodes"),
    ],
)
@in_virtual_time
async def test_a_fault_that_is_not_the_nodes_own_changes_and_drains_nothing(codes, reason):
    world = World(8, has_scheduler=True)
    history = world.history()
    incidents = [world.open(history, world.strike(f"n{index}", code)) for index, code in enumerate(codes)]
    for last in await asyncio.gather(*(world.repair(history, it).run() for it in incidents)):
        assert (last.kind, reason in last.text) == ("hand-over", True)
    assert world.changes == []
    assert len(codes) == 1 or not any(vm.drained for vm in world.vms.values())


@pytest.mark.parametrize(
    ("field", "value", "note"),
    [
        ("obstacle", "pending edits", "pending"),
        ("is_cut_off", True, "no connection"),
        ("cloud_repairs", {"n1"}, "cloud"),
    ],
)
@in_virtual_time
async def test_it_reports_once_and_waits(field, value, note):
    world = World(**{field: value})
    history = world.history()
    incident = world.open(history, world.strike("n1", "xid"))
    repair = asyncio.create_task(world.repair(history, incident).run())
    await asyncio.sleep(HOUR)
    assert (world.changes, note in history.incident(incident.id).note) == ([], True)
    assert len(world.said) == len(history.events()) - 1 <= 2
    setattr(world, field, type(value)())
    assert ((await repair).kind, world.changes) == ("close", [REBOOT])


@pytest.mark.parametrize("code", ["xid", "gpu-slow", "row-remap-failed"])
@in_virtual_time
async def test_a_fault_that_has_gone_while_it_waited_changes_nothing(code):
    world = World(has_scheduler=True, obstacle="locked")
    history = world.history()
    incident = world.open(history, world.strike("n1", code, "host"))
    repair = asyncio.create_task(world.repair(history, incident).run())
    await asyncio.sleep(HOUR + 0.5)
    world.vms["n1"].fault, world.vms["n1"].boot = None, 1
    await asyncio.sleep(100)
    world.obstacle = ""
    assert ((await repair).kind, world.changes, world.vms["n1"].drained) == ("close", [], False)


@in_virtual_time
async def test_a_node_that_a_person_has_fixed_is_proven_and_given_back():
    world = World(has_scheduler=True)
    history, vm = world.history(), world.vms["n1"]
    await repaired(world, history, "n1", "ecc-worn-out", "name")
    vm.fault, [incident] = None, history.open_incidents()
    assert (await world.repair(history, incident, attended=True).run()).kind == "close"
    assert (world.changes, vm.proven, vm.drained) == ([REPLACE], True, False)


@in_virtual_time
async def test_the_plan_says_each_step_and_changes_nothing():
    world = World(spares=1, has_scheduler=True)
    history = world.history()
    incident = world.open(history, world.strike("n1", "port-down", job_seconds=HOUR))
    plan = plan_of(await world.repair(history, incident, attended=True).examine())
    assert [line.split()[0] for line in plan] == ["Drain", "Swap", "Wait", "Rebooting", "Test", "Replace"]
    assert (world.revision, world.vms["n1"].drained) == (0, False)


async def watch(world, history, rng):
    """Repairs every open incident, and is killed now and then."""
    while work := [it for it in history.open_incidents() if it.state != "needs-person"]:
        repairs = asyncio.gather(*(world.repair(history, it, daily_limit=9).run() for it in work))
        await killed_after(rng.choice([rng.uniform(1, 90), HOUR]), repairs)
        await asyncio.sleep(rng.uniform(0.1, 20))


@pytest.mark.parametrize("seeds", [range(80), pytest.param(range(80, 1500), marks=pytest.mark.extended)])
@in_virtual_time
async def test_two_watchers_that_are_killed_repair_several_nodes_once_each(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        world = World(8, spares=rng.choice([0, 0, 1]), has_scheduler=rng.random() < 0.5)
        histories, cases = [world.history(), world.history()], dict(enumerate(rng.sample(CASES, rng.randint(1, 3))))
        for index, (code, lasts, _, _) in cases.items():
            finding = world.strike(f"n{index}", code, lasts, job_seconds=rng.choice([0, 0, 50]))
            for history in histories:
                world.open(history, finding)
        async with asyncio.timeout(DAY):
            await asyncio.gather(*(watch(world, history, rng) for history in histories))
        assert world.harm == [], seed
        for index, (_, _, changes, end) in cases.items():
            vm = world.vms[f"n{index}"]
            assert world.changes.count(("replace", vm.name)) == changes.count(REPLACE), seed
            waiting = [it for history in histories for it in history.open_incidents() if it.node == vm.name]
            assert (bool(vm.fault), len(waiting)) == ((False, 0) if end == "close" else (True, 2)), seed
            assert end != "close" or (vm.proven and not vm.drained), seed


@in_virtual_time
async def test_a_replacement_that_is_deleted_is_replaced_although_the_stack_has_forgotten_its_pass():
    world = World(size=20)
    history = world.history()
    await repaired(world, history, "n1", "row-remap-failed", "host")
    world.vms["n1"].proven, world.vms["n1"].passed_id = False, None
    end = await world.repair(history, world.open(history, world.strike("n1", "deleted"))).run()
    assert (end.kind, world.changes) == ("close", [REPLACE, REPLACE])


@in_virtual_time
async def test_a_replacement_that_had_passed_is_repaired_even_if_another_update_takes_its_pass_first():
    world = World()
    history = world.history()
    await repaired(world, history, "n1", "row-remap-failed", "host")
    incident = world.open(history, world.strike("n1", "xid"))
    world.vms["n1"].proven = False
    assert ((await world.repair(history, incident).run()).kind, world.changes) == ("close", [REPLACE, REBOOT])
