"""The rules for a VM's spec that the descriptors do not hold."""

from gpufleet_sandbox.clouds.nebius.accounts import PROJECTS, SERVICE_ACCOUNTS
from gpufleet_sandbox.clouds.nebius.errors import ApiError, bad_request, not_found
from gpufleet_sandbox.clouds.nebius.inventory import (
    MACHINES,
    RESERVATION,
    gpu_count,
    local_disk_count,
    wants_local_disks,
)
from gpufleet_sandbox.clouds.nebius.state import Json, State, body
from gpufleet_sandbox.clouds.nebius.vpc import require_ready
from gpufleet_sandbox.store import Record


def check_vm(state: State, project: str, spec: Json) -> tuple[list[str], Record]:
    """Validate a spec, and return the fabrics that the VM may be placed on, and its subnet."""
    fabrics = _fabrics(state, project, spec)
    _check_purchase(spec)
    if wants_local_disks(spec) and not local_disk_count(spec):
        raise bad_request("spec.local_disks", "this platform and preset have no local disks")
    if account := spec.get("service_account_id"):
        if account not in SERVICE_ACCOUNTS:
            raise not_found(account)
        if PROJECTS[SERVICE_ACCOUNTS[account]].tenant != PROJECTS[project].tenant:
            raise ApiError("PermissionDenied", "permission denied", resource_id=account)
    return fabrics, find_subnet(state, project, spec)


def find_subnet(state: State, project: str, spec: Json) -> Record:
    first = spec["network_interfaces"][0]
    subnet = require_ready(state.find("subnet", first["subnet_id"], project))
    for entry in first.get("security_groups", []):
        group = require_ready(state.find("security-group", entry.get("id", ""), project))
        if body(group)["spec"]["network_id"] != body(subnet)["spec"]["network_id"]:
            raise bad_request("spec.network_interfaces", "the security group is in another network")
    return subnet


def reservation_policy(spec: Json) -> str:
    return str(spec.get("reservation_policy", {}).get("policy", "AUTO"))


def _fabrics(state: State, project: str, spec: Json) -> list[str]:
    region, preset = PROJECTS[project].region, spec["resources"]["preset"]
    platform = MACHINES.get(spec["resources"]["platform"])
    if platform is None or preset not in platform.presets_in(region):
        raise bad_request("spec.resources", f"no such platform and preset in {region}")
    if not (cluster := spec.get("gpu_cluster", {}).get("id")):
        return platform.fabrics(region)
    fabric = body(state.find("partition", cluster, project))["spec"]["infiniband_fabric"]
    if not platform.allows_clustering(preset) or fabric not in platform.fabrics(region):
        raise bad_request("spec.gpu_cluster", f"this platform and preset cannot join a GPU cluster on {fabric}")
    return [fabric]


def _check_purchase(spec: Json) -> None:
    ids = spec.get("reservation_policy", {}).get("reservation_ids", [])
    if unknown := set(ids) - {RESERVATION.id}:
        raise not_found(unknown.pop())
    if ids and reservation_policy(spec) == "FORBID":
        raise bad_request("spec.reservation_policy", "reservation_ids cannot be given with FORBID")
    spot_priced = "follows_spot_price" in spec or "spot_pricing_policy" in spec
    is_reserved = ids or reservation_policy(spec) == "STRICT"
    if spot_priced != ("preemptible" in spec):
        raise bad_request("spec.pricing_model", "a preemptible VM needs a spot pricing model, and no other VM has one")
    if spot_priced and (spec.get("recovery_policy") != "FAIL" or is_reserved):
        raise bad_request("spec.preemptible", "needs the recovery policy FAIL, and cannot use a reservation")
    if (spot_priced or is_reserved) and not gpu_count(spec["resources"]["preset"]):
        raise bad_request("spec.resources", "a VM without GPUs can be neither preemptible nor reserved")
