"""A watched group in virtual time. Its nodes answer from the sandbox's hardware model, as the script would."""

from dataclasses import replace
from datetime import UTC, datetime

from benchmarks.isolation.host_answer import host_answer
from gpufleet.findings.model import Finding, Validation
from gpufleet.health.hardware.facts import read_sections
from gpufleet.health.hardware.script import DRIVER_SECTIONS
from gpufleet.history.store import History
from gpufleet.spec.gate import ValidationSpec
from gpufleet.spec.hardware import Hardware
from gpufleet.state import clusters
from gpufleet.state.activity import Activity
from gpufleet.state.clusters import NodeGroup
from gpufleet.state.validation import ValidationInputs
from gpufleet.targets.failures import write_failures
from gpufleet.targets.feeds.base import Member
from gpufleet.targets.opening import Selection
from gpufleet.watch.group import Group
from gpufleet.watch.readings import Readings
from gpufleet.watch.roster import Roster
from gpufleet.watch.subject import Subject
from gpufleet_sandbox.fabric import Node
from gpufleet_sandbox.fabric.host import describe_host
from gpufleet_sandbox.faults import parse_fault
from gpufleet_sandbox.nodes.machine import Board

BOARD = Board("H100", 2, 2, 400)
HARDWARE = Hardware(gpu="H100", gpus_per_node=2, nics_per_node=2, nic_gbps=400)
START = 1e9


class Vm:
    def __init__(self, name):
        self.name, self.id, self.boots, self.booted_at = name, f"id-{name}", 0, START - 86400
        self.faults, self.past, self.record = [], [], ()
        self.is_up = True
        self.is_stopped = False
        self.readings, self.orders, self.sent, self.asked = None, [], {}, []
        self._text = (None, "")

    def sections(self, now):
        uptime = now - self.booted_at
        key = (tuple(self.faults), tuple(self.past), [fault.count(uptime) for fault in self.faults])
        if key != self._text[0]:
            host = describe_host(Node(self.name, BOARD), self.faults, uptime, self.past)
            self._text = key, read_sections(host_answer(host, self.name, 1))
        bodies, statuses = self._text[1]
        own = {"uptime": f"{uptime:.1f}", "boot": f"boot-{self.boots}", "record": write_failures(self.record)}
        return {name: f"@@ {name}\x1f{text}\x1f@@ {statuses.get(name, 0)}" for name, text in (bodies | own).items()}

    def answer(self, now):
        self.readings.on_line("@ beat\n", now)
        while self.orders:
            if (order := self.orders.pop(0).strip()) == ".":
                continue
            self.asked.append(order)
            reader = "driver" if order.isupper() else "system"
            self.readings.on_line(f"@ begin {reader}\n", now)
            if order.isupper() and any(fault.name == "hung-driver" for fault in self.faults):
                continue
            for name, text in self.sections(now).items():
                if (name in DRIVER_SECTIONS) == order.isupper() and self.sent.get(name) != text:
                    self.sent[name] = text
                    self.readings.on_line(f"@ last {name} {text}\n", now)
            self.readings.on_line(f"@ end {reader}\n", now)


class Watched:
    """Stands in for the session too: it connects, lists, and records."""

    def __init__(self, size=4, *faults, hardware=HARDWARE):
        self.now, self.told, self.activity = START, [], Activity()
        self.history = History(clock=lambda: self.now)
        self.vms = {f"n{number}": Vm(f"n{number}") for number in range(size)}
        inputs = ValidationInputs(name="train", hardware=hardware, settings=ValidationSpec())
        self.selection = Selection(inputs, group=NodeGroup("train", inputs))
        self.strike(*faults)
        self.restart()

    def restart(self, after=0):
        if hasattr(self, "group"):
            self.group.finish(self.now)
        self.now += after
        self.group = Group(Subject(self.selection), self.history, self._tell, self.now)
        self.group.connection.is_direct = True
        return self.run(3)

    def strike(self, *faults):
        for fault in map(parse_fault, faults):
            for vm in (self.vms[fault.node],) if fault.node else self.vms.values():
                vm.faults.append(replace(fault, began=self.now - vm.booted_at))
                self._notice(vm)
        return self

    def mend(self, *names):
        for vm in map(self.vms.get, names or self.vms):
            vm.past += [replace(fault, ended=self.now - vm.booted_at) for fault in vm.faults]
            vm.faults = []
            self._notice(vm)
        return self

    def reboot(self, name):
        vm = self.vms[name]
        vm.faults, vm.past, vm.boots, vm.booted_at, vm.readings = [], [], vm.boots + 1, self.now - 30, None
        return self

    def deploy(self, proven, ago):
        """Has the stack record an update that found these nodes good."""
        verdict = Validation(verdict="pass", tested_at=datetime.fromtimestamp(self.now - ago, UTC).isoformat())
        nodes = [clusters.Node(name, id=vm.id, proven=name in proven) for name, vm in self.vms.items()]
        group = replace(self.selection.group, nodes=nodes)
        stack = clusters.Stack("test", [clusters.Cluster("train", "vm", [group], {"train": verdict})])
        self.group.subject = Subject(replace(self.selection, group=group, stack=stack))
        return self

    def run(self, seconds, step=0.5):
        end = self.now + seconds
        while self.now < end:
            self.now += step
            self._list()
            for name, node in self.group.nodes.items():
                self._serve(self.vms[name], node)
            self.group.tick(self.now)
        return self

    def wait(self, seconds):
        return self.run(seconds, step=5)

    def incidents(self):
        return [(it.node, [found.code for found in it.findings]) for it in self.history.open_incidents()]

    def states(self):
        return {node.name: node.state for node in self.group.view().nodes if node.state != "good"}

    def events(self, *kinds):
        return [(it.node, it.text.partition(":")[0]) for it in self.history.events() if it.kind in kinds]

    def _tell(self, method, incident):
        self.told.append((method, incident.node))

    def _notice(self, vm):
        for what in ("ports", "kernel", "gpus") if vm.readings else ():
            vm.readings.on_line(f"@ changed {what}\n", self.now)

    def _list(self):
        group = self.group
        group.subject = replace(group.subject, activity=self.activity, read_at=self.now)
        members = [Member(name, vm.id) for name, vm in self.vms.items()]
        stopped = {name: Finding.of("node-missing", node=name) for name, vm in self.vms.items() if vm.is_stopped}
        group.take_roster(Roster(members, self.now, stopped), self.now)

    def _serve(self, vm, node):
        if not vm.is_up or vm.is_stopped:
            vm.readings, node.silence = None, Finding.of("unreachable", node=vm.name, evidence=["no answer"])
            return node.connect(None, self.now)
        if not vm.readings or node.readings is not vm.readings:
            vm.orders, vm.sent = [], {}
            vm.readings = Readings(vm.orders.append, 120)
            node.connect(vm.readings, self.now)
        vm.answer(self.now)
        is_ours = node.record is not None and not self.group.incidents.is_repairing(vm.name)
        if is_ours and (wanted := node.faults.record_to_write(node.record)) is not None:
            vm.record = tuple(wanted)
            node.take_record(self.now, vm.record, self.now)
        return None
