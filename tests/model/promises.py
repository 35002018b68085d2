"""The promises, checked against the truth. The witness sees each call, and never asks the product what happened."""

import contextlib
import re
from collections import defaultdict

from gpufleet.spec.cluster import node_names
from gpufleet.state.orders import Orders
from tests.model.world import BAD_SETTING, faults_of

SEEN_BY_HOST_CHECKS = {"missing-gpu", "ecc-errors", "dead-port"}
SEEN_BY_GPU_TESTS = {"slow-nic", "wrong-values", "wrong-partition", "tcp-fallback"}
EDITED_SETTINGS = ("NCCL_IB_SL", BAD_SETTING)
HARDWARE_FAULTS = SEEN_BY_HOST_CHECKS | SEEN_BY_GPU_TESTS


class BrokenPromiseError(AssertionError):
    def __init__(self, promise, detail):
        super().__init__(f"{promise}: {detail}")
        self.promise = promise


def node_of(thing):
    return re.match(r"\w+(-[a-z]+)?-\d+(?=-)", thing.name)[0]


def names_in(cluster, spec):
    return node_names(cluster, spec["nodes"] + spec.get("spares", 0), spec.get("without", ()))


def all_names(cluster, spec):
    pools = spec.get("pools", {}).items()
    return names_in(cluster, spec) + [node for name, pool in pools for node in names_in(f"{cluster}-{name}", pool)]


def pool_in(spec, node):
    """Returns the part of the spec that has the node's type and image."""
    return spec.get("pools", {}).get(node.split("-")[1], spec)


def is_busy(vm):
    """A node that does not answer counts as dead."""
    return vm.status == "running" and vm.guest.faults & {"busy-gpus", "unreachable"} == {"busy-gpus"}


def _condition(vm):
    return vm.guest.script_runs, sorted(vm.guest.settings().items()), vm.guest.boots


def _on_nodes(spec):
    return spec.get("nccl"), spec.get("startup_script")


class Witness:
    def __init__(self, world):
        self._world, self._cloud = world, world.cloud
        self.broken = []
        self.clusters, self.is_destroy, self.is_forced = {}, False, False
        """What the user asks of the command that is running."""
        self.orders = Orders()
        """Those of the command that is running."""
        self.deployed = {}
        """By cluster, the specs that its state may hold."""
        self.applied = defaultdict(list)
        """By cluster, every spec that a person has run `up` with."""
        self.changed = defaultdict(list)
        """By cluster, what was done to its nodes since the outputs were written."""
        self.lent = set()
        """Strangers' disks that a spec has named."""
        self._served, self._succeeded = set(), set()
        self._labels, self._rebooted, self._proven = {}, set(), set()
        self._tests = defaultdict(list)
        self._exposed = defaultdict(set)

    def expect(self, holds, promise, detail):
        """Raised after the command, or the plugin would take it for an error of its own."""
        if not holds:
            self.broken.append(BrokenPromiseError(promise, detail))

    def begin(self, orders):
        self.orders = orders
        vms = (vm for vm in self._cloud.all("VM") if vm.guest)
        sound = (vm for vm in vms if not faults_of(vm) & self._exposed[vm] & HARDWARE_FAULTS)
        self._proven = {vm for vm in sound if _condition(vm) in self._tests[vm]}

    def was_proven(self, vm):
        """When the command began."""
        return vm in self._proven

    def _order_for(self, vm, *actions):
        return next((it for it in self.orders.orders if it.node_id == vm.id and it.action in actions), None)

    def _check_unattended(self, thing, verb):
        """The firewall opens for the run, and a new jump node needs its address."""
        if self.orders.unattended and thing.kind not in ("rule", "address"):
            named = {order.node for order in self.orders.orders if order.action != "swap"}
            self.expect(thing.kind == "VM" and node_of(thing) in named, "nothing but the repair", f"{verb} {thing}")

    def _check_reboot(self, vm, verb, order):
        """Where the node cannot be asked, only the order's boot can show that it has been carried out."""
        self.expect(order.force or not is_busy(vm), "busy", f"{verb} {vm}")
        if self._world.answers(vm):
            is_known = order.boot_id or vm.guest.reboot_mark
            self.expect((vm, order.label) not in self._rebooted or not is_known, "once", f"{verb} {vm}")
            self.expect(verb == "restart" or order.host_is_bad or vm.guest.until_reboot, "no loss", f"stop {vm}")
        self._rebooted.add((vm, order.label))

    def created(self, thing):
        self._check_unattended(thing, "create")
        if thing.kind == "VM":
            spec = self.clusters[thing.cluster]
            self._succeeded |= {vm for vm in self._twins(thing) if self._is_given_up(vm, spec)}
            self._labels[thing] = spec.get("replace", {}).get(node_of(thing))
            self.changed[thing.cluster].append(f"{thing} was made")

    @contextlib.contextmanager
    def setting_up(self, vm):
        before, runs = _condition(vm), vm.guest.script_runs
        yield
        spec = self.clusters.get(vm.cluster, {})
        if vm in self._served and _condition(vm) != before and self.orders.unattended:
            is_deployed = any(_on_nodes(spec) == _on_nodes(old) for old in self.applied[vm.cluster])
            self.expect(is_deployed, "nothing but the repair", f"{vm} was given other settings")
        if vm.guest.ours is not None:
            self._served.add(vm)
        if _condition(vm) != before and node_of(vm) not in spec.get("quarantine", ()):
            self.changed[vm.cluster].append(f"{vm} was set up")
        if vm.guest.script_runs != runs and is_busy(vm):
            self.expect(self.is_forced or "force" in spec, "busy", f"a script was run on {vm}")

    def tested(self, vms):
        for vm in filter(None, vms):
            self.expect(not is_busy(vm), "busy", f"GPU work was started on {vm}")
            self._tests[vm].append(_condition(vm))
            # Only another node can show that one is cut off.
            self._exposed[vm] |= faults_of(vm) - ({"wrong-partition"} if len(vms) == 1 else set())

    def gpu_tests(self, vms=None):
        return sum(len(self._tests[vm]) for vm in vms or self._tests)

    def repaired(self, vm):
        self._exposed[vm].clear()

    def changing(self, thing, verb):
        self._check_unattended(thing, verb)
        if thing.cluster is None:
            is_allowed = thing in self.lent and (verb == "grow" or self._is_discarded(thing))
            self.expect(is_allowed, "strangers", f"{verb} {thing}")
        elif thing.kind == "disk" and verb == "delete":
            self.expect(self._may_delete_disk(thing), "no loss", f"delete {thing}")
        elif thing.kind == "filesystem" and verb == "delete":
            earlier = [each for old in self.deployed.get(thing.cluster, ()) for each in old.get("filesystems", ())]
            is_gone = self.is_destroy or not self.clusters.get(thing.cluster, {}).get("filesystems")
            self.expect(is_gone and any(not each["keep"] for each in earlier), "no loss", f"delete {thing}")
        elif thing.kind == "VM" and verb in ("start", "stop", "restart", "delete"):
            if verb in ("stop", "restart") and (order := self._order_for(thing, "reboot")):
                self._check_reboot(thing, verb, order)
            elif verb != "start":
                self._check_taking(thing, verb)
            if thing in self._served:
                self.changed[thing.cluster].append(f"{verb} {thing}")

    def detaching(self, vm, sources):
        self.expect(vm.status != "running" or not vm.guest.mounted & sources, "unmounted first", f"{sources} on {vm}")
        self.expect(not is_busy(vm) or "force" in self.clusters[vm.cluster], "busy", f"detach from {vm}")
        vm.guest.mounted -= sources

    def _filesystems_on(self, vm):
        return [id_ for id_ in vm.fields["volumes"] if self._cloud.things[id_].kind == "filesystem"]

    def _check_taking(self, vm, verb):
        spec = self.clusters.get(vm.cluster)
        # A successor that was never used may go, while the node that it was for stays.
        is_spare = vm not in self._served and any(twin.id < vm.id for twin in self._twins(vm))
        if self.is_destroy or (verb == "delete" and is_spare):
            return
        order = self._order_for(vm, "replace")
        is_forced = order.force if order else self.is_forced or "force" in (spec or {})
        self.expect(is_forced or not is_busy(vm), "busy", f"{verb} {vm}")
        if spec is None:
            added = self.clusters.keys() - self.deployed.keys()
            self.expect(is_forced or not added, "no loss", f"{verb} {vm}, as {added} is added")
        elif node_of(vm) in spec.get("quarantine", ()):
            self.expect(False, "no loss", f"{verb} {vm}, which is quarantined")
        elif verb == "restart":
            self.expect(False, "no loss", f"restart {vm}")
        elif verb == "stop":
            differs = len(self._filesystems_on(vm)) != len(spec.get("filesystems", ()))
            is_needed = differs and self._cloud.traits.attaches_filesystems == "stopped"
            is_allowed = "confirm" in spec or vm not in self._served
            self.expect(spec.get("stopped") or (is_needed and is_allowed), "no loss", f"stop {vm}")
        else:
            is_confirmed = self._is_named_for_replacement(vm, spec) and "confirm" in spec
            is_confirmed |= bool(order and (self.orders.approved or not self.orders.unattended))
            self.expect(is_confirmed or not spec.get("protect"), "protect", f"delete {vm}")
            self.expect(self._is_given_up(vm, spec), "no loss", f"delete {vm}")

    def _is_given_up(self, vm, spec):
        node = node_of(vm)
        pool, machine = pool_in(spec, node), vm.request.machine
        # Volumes are not among the reasons.
        is_outdated = vm.request.image != pool["image"]
        if not machine.gpus and pool is not spec:
            is_outdated |= machine.name != pool["machine_type"]["name"]
            is_outdated |= not vm.request.address and self._cloud.traits.reserves_addresses
        return (
            node not in all_names(vm.cluster, spec)
            or self._is_named_for_replacement(vm, spec)
            or self._order_for(vm, "replace")
            or (is_outdated and "confirm" in spec)
            or (spec["validation"].get("on_failure") == "replace" and faults_of(vm) & HARDWARE_FAULTS)
            # A replacement that was asked for, and cut short, leaves two.
            or (vm in self._succeeded and self._twins(vm))
        )

    def _is_named_for_replacement(self, vm, spec):
        return spec.get("replace", {}).get(node_of(vm)) not in (None, self._labels[vm])

    def _twins(self, vm):
        ours = (other for other in self._cloud.all("VM") if other.cluster and other.exists)
        return [other for other in ours if other is not vm and node_of(other) == node_of(vm)]

    def _is_discarded(self, lent):
        """`keep: false` holds for an `existing` disk too."""
        specs = [*self.clusters.values(), *(spec for specs in self.deployed.values() for spec in specs)]
        volumes = (volume for spec in specs for volume in spec.get("disks", ()))
        return any(lent.id in volume["existing"].values() and not volume["keep"] for volume in volumes)

    def _may_delete_disk(self, disk):
        spec, volume = self.clusters.get(disk.cluster), disk.name.split("-")[2]
        now = [each for each in (spec or {}).get("disks", ()) if each["name"] == volume]
        if now and not self.is_destroy:
            # One that an earlier shrink kept goes only with a code.
            node, specs = node_of(disk), self.deployed.get(disk.cluster, ())
            is_leaving = "confirm" in spec or any(node in names_in(disk.cluster, old) for old in specs)
            return is_leaving and not (now[0]["keep"] or spec.get("protect") or node in names_in(disk.cluster, spec))
        earlier = (each for old in self.deployed.get(disk.cluster, ()) for each in old.get("disks", ()))
        return any(each["name"] == volume and not each["keep"] for each in earlier)

    def check_pass(self, cluster, outputs, *, is_after_look):
        """A fault that only a GPU test can see counts once such a test has met it."""
        spec = self.clusters[cluster]
        listed = {node["name"]: self._cloud.things[node["id"]] for node in outputs["nodes"]}
        spares = {node["name"] for node in outputs["nodes"] if node.get("spare")}
        # The outputs do not list a spare that has no VM.
        unlisted = [name for name in names_in(cluster, spec) if name not in listed]
        unlisted.sort(key=lambda name: name in spec.get("quarantine", ()))
        spares.update(unlisted[: max(spec.get("spares", 0) - len(spares), 0)])
        self.expect(len(spares) == spec.get("spares", 0), "no false pass", f"the spares are {spares}")
        wanted = [name for name in all_names(cluster, spec) if name not in (*spec.get("quarantine", ()), *spares)]
        serving = [listed[name] for name in wanted if name in listed and pool_in(spec, name) is spec]
        hostfile = sorted(f"{vm.fields['private_ip']} slots=8" for vm in serving)
        self.expect(sorted(outputs["hostfile"].splitlines()) == hostfile, "no false pass", outputs["hostfile"])
        # With no node in reach, the old verdict stands, with its age.
        seen = {id(pool_in(spec, name)) for name in wanted if name in listed and self._world.is_in_reach(listed[name])}
        for name in wanted:
            if not (vm := listed.get(name)):
                self.expect(False, "no false pass", f"{name} is missing")
                continue
            faults, pool = faults_of(vm), pool_in(spec, name)
            is_seen, has_gpus = is_after_look and id(pool) in seen, vm.request.machine.gpus
            volumes = len(spec.get("filesystems", ())) + len(pool.get("disks", ()))
            given = {
                name: value
                for name, value in vm.guest.settings().items()
                if f"{name}={value}" in (vm.guest.ours or ()) and name in EDITED_SETTINGS
            }
            script = spec.get("startup_script", "").rstrip("\n")
            reasons = {
                "is untested as it is": has_gpus and _condition(vm) not in self._tests[vm],
                f"failed a test, with {faults}": faults & self._exposed[vm] & HARDWARE_FAULTS,
                "has another script": vm.guest.startup != script or vm.guest.script_cut_short,
                "has another hostfile": is_seen and sorted(vm.guest.hostfile.splitlines()) != hostfile,
                "has other settings": given != (spec["nccl"]["env"] if pool is spec else {}),
                "has another image": vm.request.image != pool["image"],
                "lacks a volume": len(vm.guest.mounted & {*vm.fields["volumes"].values()}) < volumes,
                "has another service account": vm.fields["service_account"] != spec.get("service_account"),
                "does not answer": is_seen and not self._world.answers(vm),
                f"has {faults}": is_seen and faults & SEEN_BY_HOST_CHECKS,
            }
            for reason, holds in reasons.items():
                self.expect(not holds, "no false pass", f"{vm} {reason}")

    def check_parts(self, *, lost_a_record):
        """After an `up` that succeeded. A tag that no state has recorded looks like someone else's, and stays."""
        for thing in self._cloud.all():
            if thing.exists and (spec := self.clusters.get(thing.cluster)):
                tags, wanted = thing.fields.get("tags"), spec.get("tags", {})
                has_them = tags in (None, wanted) or (lost_a_record and wanted.items() <= tags.items())
                self.expect(has_them, "everything has the tags", f"{thing} has {tags}")
                is_spare = thing.kind == "address" and not self._cloud.holder(thing.id)
                self.expect(not is_spare or "login" in spec.get("pools", ()), "no address leaks", thing)

    def check_keys(self, outputs, current):
        """After an `up` that succeeded. A quarantined node may be dead, and fails nothing."""
        for cluster, found in outputs.items():
            for node in found["nodes"]:
                vm = self._cloud.things[node["id"]]
                if node["status"] == "running" and not (
                    node["quarantined"] or (node.get("spare") and not self._world.answers(vm))
                ):
                    is_shut = all(current[cluster].startswith(key) for key in vm.guest.keys)
                    self.expect(is_shut, "a retired key opens nothing", vm)

    def check_billing(self, outputs, said, deletes_are_due=False):
        """A disk that is kept after its cluster has gone, or that no state knows, is named in a warning.

        A failed `up` deletes no cluster that the spec has dropped. It is in the state for the next one.
        """
        shown = {item["id"] for found in outputs.values() for item in found["nodes"] + found["disks"]}
        for thing in self._cloud.all():
            if (
                thing.cluster
                and thing.exists
                and thing.id not in shown
                and not (deletes_are_due and thing.cluster not in self.clusters)
            ):
                is_part = thing.kind not in ("VM", "disk", "filesystem") and thing.cluster in outputs
                is_named = thing.id in said or (thing.kind == "VM" and thing.name in said)
                self.expect(is_part or is_named, "nothing bills unseen", f"{thing} is in no output")
