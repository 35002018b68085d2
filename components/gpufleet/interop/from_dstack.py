"""Turns a dstack fleet file into a stack file that buys the nodes that dstack would."""

from dataclasses import dataclass
from typing import Any, cast

import yaml

from gpufleet.catalog.cost import estimate_cost
from gpufleet.catalog.machines import machine_types, matching, matching_across
from gpufleet.catalog.pool import Pool
from gpufleet.errors import GpufleetError
from gpufleet.interop import bounded_yaml
from gpufleet.interop.dstack_fleet import Fleet, read_fleet
from gpufleet.spec.cluster import ClusterSpec
from gpufleet.spec.machine import MachineType
from gpufleet.spec.problems import parse
from gpufleet.spec.quantities import CountRange
from gpufleet.spec.resources import Gpu, Resources
from gpufleet.spec.text import DEPLOYER, check_name
from gpufleet.spec.traits import CLOUDS, cloud_traits

DEFAULT_PROJECT = "gpu-clusters"


@dataclass(frozen=True)
class Conversion:
    clusters: dict[str, Any]
    notes: list[str]

    def stack_file(self, project: str = DEFAULT_PROJECT) -> str:
        stack = {"config": {f"{project}:clusters": self.clusters}}
        return "".join(f"# {note}\n" for note in self.notes) + yaml.safe_dump(stack, sort_keys=False)


@dataclass(frozen=True)
class _Choice:
    cloud: str
    machine: MachineType
    location: str | None


def convert(content: bytes, *, cloud: str | None = None) -> Conversion:
    """Converts a fleet file. `cloud`, if given, replaces the fleet's backends."""
    document = bounded_yaml.load(content)
    fleet, notes = read_fleet(document)
    if fleet.nodes.created == 0:
        reason = "dstack buys no nodes for this fleet until a run needs them, so the stack has no cluster"
        return Conversion({}, [f"nodes: {reason}. Give a number, such as `nodes: 2`, and convert again.", *notes])
    if fleet.nodes.max != fleet.nodes.created:
        notes.append(f"nodes: the stack keeps the {fleet.nodes.created} that dstack starts with, and does not scale.")
    if fleet.spot_policy == "auto":
        notes.append("spot_policy: auto becomes on demand. For spot nodes, set resources.interruptible.")
    if cloud and fleet.backends and cloud not in fleet.backends:
        notes.append(f"backends, regions and instance_types are not carried: they are not about {cloud}.")
        fleet = fleet.model_copy(update={"regions": (), "instance_types": ()})

    written = dict(cast("dict[str, Any]", document).get("resources") or {})
    if fleet.spot_policy == "spot":
        written["interruptible"] = True
    cluster = _cluster(fleet, written, [cloud] if cloud else _candidate_clouds(fleet), notes)
    parse(ClusterSpec, cluster)
    return Conversion({_name(fleet, notes): cluster}, notes)


def _name(fleet: Fleet, notes: list[str]) -> str:
    if fleet.name is None:
        notes.append("The fleet has no name, so the cluster is called fleet.")
    try:
        return check_name(fleet.name or "fleet")
    except ValueError as error:
        raise GpufleetError(f"name: {error}") from None


def _candidate_clouds(fleet: Fleet) -> list[str]:
    backends = fleet.backends or [cloud for cloud in CLOUDS if cloud_traits(cloud).dstack_backend]
    clouds = [backend for backend in dict.fromkeys(backends) if backend in CLOUDS]
    if not clouds:
        raise GpufleetError(
            f"backends: gpufleet does not run on {', '.join(fleet.backends)}. "
            f"Pass --cloud with one of {', '.join(CLOUDS)}."
        )
    return clouds


def _cluster(fleet: Fleet, written: dict[str, Any], clouds: list[str], notes: list[str]) -> dict[str, Any]:
    if gpu := _gpu_bought(fleet, clouds):
        written["gpu"] = gpu
    resources = parse(Resources, written, "resources")
    choice = _choose(fleet, resources, clouds, notes)
    nodes, machine = fleet.nodes.created, choice.machine
    if len(set(fleet.backends or clouds)) > 1 and len(clouds) > 1:
        notes.append(f"backends: a cluster lives on one cloud, and {choice.cloud} fits best. --cloud picks another.")
    if others := [backend for backend in fleet.backends if backend not in CLOUDS]:
        notes.append(f"backends: gpufleet does not run on {', '.join(others)}.")
    if len(fleet.regions) > 1:
        notes.append(f"regions: a cluster lives in one, and {choice.location} is the first that sells its type.")
    traits = cloud_traits(choice.cloud)
    if traits.boot_disk_gib and written.pop("disk", None) is not None:
        notes.append(f"resources.disk is not carried: {traits.title}'s boot disk has one size. Add `disks` for more.")

    cluster: dict[str, Any] = {
        "cloud": {"name": choice.cloud, "location": choice.location} if choice.location else choice.cloud,
        "nodes": nodes,
        **({"resources": written} if written else {}),
    }
    # Left to itself, a stack of several nodes takes a type with InfiniBand, which can be 8 times the size.
    place = choice.location
    if fleet.instance_types or matching(choice.cloud, resources, infiniband=nodes > 1, location=place)[0] != machine:
        cluster["machine_type"] = machine.name
    if nodes > 1 and machine.gpus and not machine.nics:
        notes.append(f"{machine.name} has no InfiniBand. `gpufleet offers --nodes {nodes}` lists the types that do.")
    if nodes > 1 and machine.rack_nodes and not cloud_traits(choice.cloud).creates_racks:
        notes.append(f"Before you deploy, set cloud.nvlink_domain to a rack. One holds {machine.rack_nodes} nodes.")
    if fleet.max_price:
        cluster["max_hourly_cost"] = round(fleet.max_price * nodes, 6)
        notes.append("max_price becomes max_hourly_cost, which is for all nodes and also counts disks and addresses.")
    cost = estimate_cost(choice.cloud, [Pool(machine=machine, nodes=nodes, spot=resources.interruptible)])
    notes.append(f"The stack buys {nodes} x {machine.name} on {choice.cloud}, for {cost}.")
    return cluster | {"allow_from": [DEPLOYER]}


def _gpu_bought(fleet: Fleet, clouds: list[str]) -> str | None:
    """Says whether dstack would buy GPUs, if the fleet leaves that open: only where `instance_types` has no other."""
    gpu = fleet.resources.gpu or Gpu(count=CountRange(min=0))
    if gpu.count.min or gpu.names or gpu.memory_gb or gpu.total_memory_gb or fleet.resources.rules_out_gpus:
        return None
    named = [machine for cloud in clouds for machine in machine_types(cloud) if machine.name in fleet.instance_types]
    if not named or not all(machine.gpus for machine in named):
        return "0"
    return None if fleet.resources.wants_gpus else "1.."


def _choose(fleet: Fleet, resources: Resources, clouds: list[str], notes: list[str]) -> _Choice:
    """Picks the cheapest offer that fits, as dstack does, unless a cluster can have the same GPUs with InfiniBand."""
    found = matching_across(clouds, resources, infiniband=False, every=bool(fleet.instance_types))
    if fleet.instance_types:
        fitting = ", ".join(machine.name for _, machine in found[:5])
        found = [(cloud, machine) for cloud, machine in found if machine.name in fleet.instance_types]
        if not found:
            raise GpufleetError(f"instance_types: the catalog has none of them that fits. These fit: {fitting}.")
    choices = [_Choice(cloud, machine, place) for cloud, machine in found for place in _places(fleet, machine)]
    if not choices:
        places = ", ".join(dict.fromkeys(place for _, machine in found for place in machine.locations))
        raise GpufleetError(f"regions: no type that fits is sold in {', '.join(fleet.regions)}. Choose from {places}.")

    cheapest = choices[0]
    if fleet.placement == "cluster" and fleet.nodes.created > 1 and not cheapest.machine.nics:
        same_gpus = (cheapest.machine.gpu, cheapest.machine.gpus)
        for choice in choices:
            if choice.machine.nics and (choice.machine.gpu, choice.machine.gpus) == same_gpus:
                notes.append(f"placement: the cheaper {cheapest.machine.name} is passed over for lack of InfiniBand.")
                return choice
    return cheapest


def _places(fleet: Fleet, machine: MachineType) -> list[str | None]:
    sold_in = machine.locations or fleet.regions
    return [region for region in fleet.regions if region in sold_in] if fleet.regions else [None]
