"""When incidents open and close, in virtual time."""

import pytest

from gpufleet.findings.model import Finding
from gpufleet.health.checks.registry import all_checks
from gpufleet.spec.hardware import Hardware
from gpufleet.state.activity import Activity
from gpufleet.watch.node import host_checks
from gpufleet.watch.once import result_of
from gpufleet.watch.view import GroupView
from tests.watch.model import Vm, Watched

OPENED, CLOSED = ("opened", "n1"), ("closed", "n1")


def recorded(watched):
    return {name: [found.code for found in vm.record] for name, vm in watched.vms.items() if vm.record}


def test_it_runs_every_check_that_needs_no_idle_gpus():
    assert [run for _, run in host_checks()] == [check.run for check in all_checks() if not check.needs_idle_gpus]


@pytest.mark.parametrize("harmless", ["busy-gpus", "job-xids", "xid:n0,code=63", "link-errors:n0,rate=0.02"])
def test_healthy_nodes_get_no_incident(harmless):
    watched = Watched(1, harmless).run(7200 if "errors" in harmless else 60, step=10)
    assert (watched.told, result_of([watched.group.view()]).verdict) == ([], "pass")


@pytest.mark.parametrize(
    ("fault", "code"),
    [("xid", "xid"), ("lost-gpu", "gpu-lost"), ("dead-port", "port-down"), ("nic-fatal", "nic-failed")],
)
def test_a_sudden_fault_opens_one_incident_at_once_and_is_recorded(fault, code):
    watched = Watched().strike(f"{fault}:n1").run(2.5)
    assert watched.told == [OPENED]
    assert code in recorded(watched.wait(300))["n1"]
    assert (watched.told, watched.states()) == ([OPENED], {"n1": "bad"})


@pytest.mark.parametrize(
    ("fault", "code", "seconds"),
    [
        ("link-errors:n1,rate=0.1", "port-errors", 1200),
        ("nvlink-errors:n1", "nvlink-errors", 150),
        ("throttling:n1", "gpu-throttled", 20),
        ("narrow-pcie:n1", "narrow-pcie", 20),
        ("hung-driver:n1", "driver-hung", 130),
    ],
)
def test_a_fault_that_takes_time_to_show(fault, code, seconds):
    watched = Watched(2).strike(fault).run(1)
    assert not watched.told
    assert watched.wait(seconds + 90).incidents() == [("n1", [code])]


@pytest.mark.parametrize("fault", ["throttling:n1", "narrow-pcie:n1", "missing-port:n1"])
def test_what_a_restart_of_software_shows_for_a_moment_is_no_incident(fault):
    assert Watched().strike(fault).run(8).mend().wait(120).told == []


def test_a_port_that_comes_back_closes_its_incident_and_one_that_drops_again_needs_a_test():
    watched = Watched(2).strike("dead-port:n1").run(5).mend().wait(50)
    assert watched.told == [OPENED]
    assert (watched.wait(20).told, recorded(watched)) == ([OPENED, CLOSED], {})
    for _ in range(2):
        watched.strike("dead-port:n1").run(5).mend().run(1000, step=10)
    assert watched.told == [OPENED, CLOSED, OPENED]


@pytest.mark.parametrize("proof", ["record", "history"])
@pytest.mark.parametrize("fault", ["xid:n1", "link-errors:n1"])
def test_neither_a_reboot_nor_silence_nor_a_restart_clears_a_failure_but_a_test_does(fault, proof):
    watched = Watched(2).strike(fault).wait(90).reboot("n1").wait(100).restart(after=7200).wait(100)
    assert (watched.told, watched.states()) == ([OPENED], {"n1": "bad"})
    assert "test under load" in watched.history.open_incidents()[0].note
    if proof == "record":
        watched.vms["n1"].record = ()
    else:
        watched.history.set_results("train", {"n1": ("id-n1", [])})
    assert (watched.wait(200).told, recorded(watched)) == ([OPENED, CLOSED], {})


def test_errors_from_before_a_passed_test_do_not_count_again():
    watched = Watched(2).strike("link-errors:n1").wait(90).mend().wait(90)
    watched.vms["n1"].record = ()
    assert watched.wait(600).told == [OPENED, CLOSED]


def test_a_record_that_is_removed_while_the_fault_shows_is_written_again():
    watched = Watched(2).strike("xid:n1").wait(20)
    watched.vms["n1"].record = ()
    assert (watched.wait(200).told, recorded(watched)) == ([OPENED], {"n1": ["xid"]})


def test_a_failure_that_a_test_recorded_is_an_incident_until_a_test_clears_it():
    watched = Watched(2)
    watched.vms["n1"].record = (Finding.of("slow-port", node="n1"),)
    assert watched.wait(600).incidents() == [("n1", ["slow-port"])]
    watched.vms["n1"].record = ()
    assert watched.wait(90).told == [OPENED, CLOSED]


def test_the_counters_of_an_earlier_run_give_a_rate():
    assert Watched(2, "link-errors:n1,rate=0.02").restart(after=86400).wait(10).told == []
    assert Watched(2, "link-errors:n1,rate=0.05").restart(after=86400).wait(10).told == [OPENED]


def test_a_fault_on_many_nodes_is_one_incident_and_what_stays_of_it_is_that_nodes_own():
    watched = Watched(8)
    for number in range(1, 5):
        watched.strike(f"dead-port:n{number}").run(0.3, step=0.3)
    watched.wait(30).restart().wait(30)
    assert [(node, codes[0]) for node, codes in watched.incidents()] == [(None, "many-nodes")]
    assert (watched.told, recorded(watched), "bad" in watched.states().values()) == ([("opened", None)], {}, False)
    watched.mend("n2", "n3", "n4").wait(100)
    assert (watched.incidents(), len(watched.told)) == ([("n1", ["port-down"])], 3)


def test_the_same_fault_minutes_apart_is_each_nodes_own():
    watched = Watched(8)
    for number in range(3):
        watched.strike(f"xid:n{number}").wait(120)
    assert [node for node, _ in watched.incidents()] == ["n0", "n1", "n2"]


def test_a_loss_on_every_node_does_not_become_the_norm():
    watched = Watched(2, hardware=Hardware()).strike("dead-port:n0", "dead-port:n1").wait(600).restart().wait(600)
    assert watched.told == [("opened", None)]


@pytest.mark.parametrize("is_proven", [True, False])
@pytest.mark.parametrize(
    ("change", "fault"), [("replace", "port-down"), ("replace", "node-missing"), ("reboot", "port-down")]
)
def test_a_fault_just_after_a_repair_is_not_taken_for_a_slow_start(change, fault, is_proven):
    watched = Watched()
    watched.reboot("n1").vms["n1"].id += "-new" * (change == "replace")
    watched.vms["n1"].is_stopped = fault == "node-missing"
    watched.strike("dead-port:n1").deploy(proven=["n1"] * is_proven, ago=5)
    assert watched.wait(60).incidents() == [("n1", [fault])] * is_proven


def test_a_pass_from_before_a_boot_does_not_cut_its_start_short():
    watched = Watched().deploy(proven=["n1"], ago=60).reboot("n1").strike("dead-port:n1")
    assert watched.wait(60).incidents() == []


def test_why_the_watch_cannot_reconnect_is_said_once():
    watched = Watched()
    for vm in watched.vms.values():
        vm.is_up = False
    watched.wait(30).group.connection.problem = "the quota of rules is full"
    causes = [text for _, text in watched.wait(60).events("connection-lost")]
    assert causes == ["no answer", "the quota of rules is full"]


def test_a_silent_node_is_named_only_while_its_peers_answer():
    watched = Watched()
    for vm in watched.vms.values():
        vm.is_up = False
    assert (watched.wait(200).told, watched.events("connection-lost")) == ([], [(None, "no answer")])
    assert result_of([watched.group.view()]).verdict == "inconclusive"
    assert watched.wait(200).incidents() == [(None, ["watch-cut-off"])]
    for name in ("n0", "n2", "n3"):
        watched.vms[name].is_up = True
    assert watched.wait(50).incidents() == []
    assert (watched.wait(30).incidents(), recorded(watched)) == ([("n1", ["unreachable"])], {})
    watched.vms["n1"].is_stopped = True
    assert (watched.wait(20).incidents(), watched.states()) == ([("n1", ["node-missing"])], {"n1": "missing"})
    watched.vms["n1"].is_up, watched.vms["n1"].is_stopped = True, False
    assert watched.wait(90).told[2:] == [OPENED, CLOSED]


def test_what_an_update_restarts_is_not_blamed_but_an_xid_meanwhile_is():
    watched = Watched()
    watched.activity = Activity(watched.now, has_pending=True)
    watched.vms["n2"].is_stopped = True
    watched.wait(300).vms["n2"].is_stopped = False
    watched.reboot("n2").strike("dead-port:n2", "xid:n1").wait(200).mend("n2").wait(20)
    watched.activity = Activity(watched.now)
    assert (watched.wait(200).told, watched.events("warning")) == ([OPENED], [])


def test_a_killed_update_does_not_excuse_a_missing_node_for_ever():
    watched = Watched(2)
    watched.activity, watched.vms["n1"].is_stopped = Activity(watched.now - 3500, has_pending=True), True
    assert watched.wait(60).told == []
    assert watched.wait(60).told == [OPENED]


def test_a_reboot_that_nobody_asked_for_is_one_warning_even_if_the_watcher_was_off():
    watched = Watched(2).reboot("n1").restart(after=60).wait(60).restart().wait(60)
    assert (watched.told, watched.events("warning")) == ([], [("n1", "node-rebooted")])


def test_a_port_that_does_not_come_up_after_a_boot_is_blamed_in_the_end():
    watched = Watched(2).reboot("n1").strike("dead-port:n1")
    assert (watched.wait(120).told, watched.states()) == ([], {"n1": "unknown"})
    assert watched.wait(900).told == [OPENED]


def test_a_node_under_repair_is_left_to_it_and_starts_afresh():
    watched = Watched().strike("link-errors:n1").wait(90)
    [incident] = watched.history.open_incidents()
    watched.history.update(incident.id, state="repairing")
    watched.vms["n1"].is_stopped = True
    assert (watched.wait(300).incidents(), watched.states()) == ([("n1", ["port-errors"])], {"n1": "repairing"})
    watched.vms["n1"].is_stopped, watched.vms["n1"].record = False, ()
    watched.reboot("n1").wait(10).history.close(incident.id)
    assert (watched.wait(300).told, watched.states(), recorded(watched)) == ([OPENED, CLOSED], {}, {})


def test_an_incident_that_needs_a_person_closes_when_the_vm_is_replaced():
    watched = Watched().strike("xid:n1").wait(10)
    watched.history.update(watched.history.open_incidents()[0].id, state="needs-person")
    watched.wait(10).reboot("n1").vms["n1"].id, watched.vms["n1"].record = "new", ()
    assert watched.wait(100).told == [OPENED, ("needs_person", "n1"), CLOSED]


def test_a_warning_on_every_node_is_one_event():
    watched = Watched(4, "low-memlock").wait(300).restart().wait(30)
    assert watched.events("warning") == [(None, "memlock-limited on 4 nodes (n0, n1, n2, n3)")]


def test_what_keeps_changing_is_read_only_so_often_and_a_hung_driver_is_asked_once():
    watched = Watched(1).strike("hung-driver:n0").run(1)
    vm = watched.vms["n0"]
    vm.asked.clear()
    for _ in range(200):
        vm.readings.on_line("@ changed kernel\n", watched.now)
        watched.run(0.5)
    assert 10 <= vm.asked.count("k") <= 15
    assert not [order for order in vm.asked if order.isupper()]


def test_a_target_that_matches_no_node_is_no_pass():
    assert result_of([GroupView("typo")]).verdict == "inconclusive"
    assert result_of([GroupView("stopped")], may_be_empty=True).verdict == "pass"


def test_a_new_vm_that_a_repair_hands_over_is_not_closed_before_it_is_listed():
    watched = Watched()
    watched.run(5)
    incident, _ = watched.history.open_incident("train", "n1", "id-new", [Finding.of("ecc-worn-out", node="n1")])
    watched.history.update(incident.id, state="needs-person")
    watched.run(30)
    assert watched.history.incident(incident.id).state == "needs-person"
    watched.run(100)
    assert watched.history.incident(incident.id).state == "closed"


def test_a_node_that_the_cloud_swaps_between_two_listings_is_on_record():
    watched = Watched().run(5)
    del watched.vms["n1"]
    watched.vms["n9"] = Vm("n9")
    watched.run(70)
    turnover = [(it.node, it.kind) for it in watched.history.events() if it.kind in ("left", "joined")]
    assert sorted(turnover) == [("n1", "left"), ("n9", "joined")]
