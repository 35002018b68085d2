"""Refuses what a cloud does not support."""

import math
from collections.abc import Mapping, Sequence

from gpufleet.clouds.model import Purchase
from gpufleet.errors import GpufleetError
from gpufleet.spec.machine import MachineType
from gpufleet.spec.resources import Resources
from gpufleet.spec.traits import DiskType, Traits
from gpufleet.state.access import external_jump_host
from gpufleet.state.placement import PlacementInputs

DEFAULT_BOOT_DISK_GIB = 100
SMALLEST_BOOT_DISK_GIB = 40


def check_purchase(traits: Traits, purchase: Purchase) -> None:
    if purchase.spot and not traits.spot:
        raise GpufleetError(f"resources.interruptible: {traits.title} has no way to ask for spot nodes: leave it out")
    if purchase.reservation and not traits.reservations:
        raise GpufleetError(f"cloud.reservation: gpufleet cannot use reservations on {traits.title}: leave it out")
    if purchase.reservation and purchase.spot:
        raise GpufleetError("cloud.reservation: spot nodes cannot come from a reservation: leave one of the two out")


def fitting_rack(traits: Traits, machines: Sequence[MachineType], nodes: int, domain: str | None) -> list[MachineType]:
    """Keeps the types that suit `nvlink_domain`. If none does, it raises with the first one's reason."""
    problems = [_rack_problem(traits, machine, nodes, domain) for machine in machines]
    if all(problems):
        raise GpufleetError(str(problems[0]))
    return [machine for machine, problem in zip(machines, problems, strict=True) if not problem]


def _rack_problem(traits: Traits, machine: MachineType, nodes: int, domain: str | None) -> str | None:
    if domain and not machine.rack_nodes:
        return f"cloud.nvlink_domain: {machine.name} has no NVLink between nodes: leave it out"
    if machine.rack_nodes and nodes > machine.rack_nodes:
        return (
            f"nodes: a rack holds {machine.rack_nodes} of {machine.name}, spares included, and this asks for {nodes}: "
            "give each further rack an entry in `pools`"
        )
    if machine.rack_nodes and nodes > 1 and not (domain or traits.creates_racks):
        return (
            f"cloud.nvlink_domain: nodes of {machine.name} share NVLink only within a rack, so name one: "
            f"give the id of an NVLink domain of your {traits.title} project"
        )
    return None


def check_rule_count(traits: Traits, sources: int, ports: int) -> None:
    if traits.inbound_rules and sources * ports > traits.inbound_rules:
        raise GpufleetError(
            f"allow_from: {sources} ranges on {ports} ports, the cluster's own included, take {sources * ports} "
            f"firewall rules, and {traits.title} allows {traits.inbound_rules}: list fewer ranges or `open_ports`"
        )


def boot_disk_gib(traits: Traits, resources: Resources | None, preferred: int | None = None) -> int:
    """Returns the size in `resources.disk` that is nearest to the preferred one."""
    size = preferred or traits.boot_disk_gib or DEFAULT_BOOT_DISK_GIB
    wanted = resources.disk_gb if resources else None
    if wanted is None or size in wanted:
        return size
    if traits.boot_disk_gib:
        raise GpufleetError(
            f"resources.disk: every {traits.title} boot disk is {size}GB, which is not {wanted}: "
            "leave it out, and add `disks` for more room"
        )
    size = math.ceil(wanted.min if wanted.min and wanted.min > size else wanted.max or size)
    if size < SMALLEST_BOOT_DISK_GIB:
        raise GpufleetError(f"resources.disk: a GPU image needs a boot disk of {SMALLEST_BOOT_DISK_GIB}GB or more")
    return size


def check_vm_cluster(traits: Traits, spec: PlacementInputs) -> None:
    if spec.public_ip == "none" and not traits.private_nodes:
        raise GpufleetError(f"public_ip: every {traits.title} VM has a public address: use dynamic or static")
    bastion = external_jump_host(spec.cluster, spec.jump_host)
    if (spec.public_ip == "none" or bastion) and not (spec.cloud.subnet and (bastion or spec.jump_host == "none")):
        raise GpufleetError(
            "public_ip: nodes without a public address, or behind your own jump host, can be reached only in a network "
            "that you are connected to: give `cloud.subnet`, and a `jump_host` (user@host, or `none` over a VPN)"
        )
    racks = [pool.nvlink_domain for pool in spec.all_pools().values() if pool.nvlink_domain]
    if len(set(racks)) < len(racks):
        raise GpufleetError("pools: two have the same `nvlink_domain`, and would not share NVLink: make them one pool")
    check_rule_count(traits, len(spec.allow_from), 1 + len(spec.open_ports))
    _check_sizes(traits, spec)
    if spec.has_service_account and not traits.service_accounts:
        raise GpufleetError(f"service_account: {traits.title} cannot give a VM a service account: leave it out")


def _check_sizes(traits: Traits, spec: PlacementInputs) -> None:
    choices = ", ".join(filter(None, [traits.default_disk_type, *traits.disk_types]))
    priced = spec.prices.typed_disk_gib_month if spec.prices else {}
    for field, kinds in (("disks", spec.disk_types.values()), ("prices.typed_disk_gib_month", priced)):
        if unknown := [kind for kind in kinds if kind not in traits.disk_types]:
            remedy = f"use one of {choices}" if traits.disk_types else "it has only one, so leave `type` out"
            raise GpufleetError(f"{field}: {traits.title} has no disk type {unknown[0]!r}: {remedy}")
    for name, gib in spec.disk_gib.items():
        kind = spec.disk_types.get(name)
        rule = traits.disk_types[kind] if kind else DiskType(traits.disk_gib)
        _check_size(f"disks: {name}", gib, rule, f"{traits.title}'s {kind}" if kind else traits.title)
    check_filesystem_sizes(traits, spec.filesystem_gib)


def check_filesystem_sizes(traits: Traits, gib_by_name: Mapping[str, int]) -> None:
    for name, gib in gib_by_name.items():
        rule = DiskType(traits.filesystem_gib, traits.filesystem_step_gib)
        _check_size(f"filesystems: {name}", gib, rule, traits.title)


def _check_size(subject: str, gib: int, rule: DiskType, seller: str) -> None:
    (least, most), step = rule.gib, rule.step_gib
    if not least <= gib <= most or gib % step:
        nearest = min(max(math.ceil(gib / step) * step, least), most // step * step)
        steps = f", in steps of {step}GB: write {nearest}GB" if step > 1 else ""
        raise GpufleetError(f"{subject} is {gib}GB, and {seller} allows {least} to {most}GB{steps}")
