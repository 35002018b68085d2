"""NVL instance groups: the VMs of each share one rack's NVLink."""

from typing import ClassVar

from gpufleet_sandbox.boards.profiles import RACK_NODES
from gpufleet_sandbox.clouds.nebius.errors import bad_request, bad_state
from gpufleet_sandbox.clouds.nebius.inventory import NVL_GROUP
from gpufleet_sandbox.clouds.nebius.resources import Resources
from gpufleet_sandbox.clouds.nebius.state import Json, State, body
from gpufleet_sandbox.store import Record

_EXISTING: Json = {"type": "GB300", "size": RACK_NODES}


class NvlGroups(Resources):
    kind = "rack"
    service = "compute.v1.NVLInstanceGroupService"
    # It is true while any of its VMs has an operation, which may be at any time.
    created: ClassVar[Json] = {"reconciling": True}
    deleting: ClassVar[Json] = {"reconciling": True}

    def make(self, project: str, request: Json) -> Record:
        spec = request.get("spec", {})
        if "type" not in spec or not 1 <= int(spec.get("size", 0)) <= RACK_NODES:
            raise bad_request("spec", f"needs a type, and a size of 1 to {RACK_NODES}")
        return self.add(project, request, self.created, {})

    def users(self, record: Record) -> list[str]:
        return _members(self.state, record.id)


def check_room(state: State, project: str, spec: Json) -> None:
    """Check that a new VM may join the group that it names."""
    if not (group := spec.get("nvl_instance_group_id")):
        return
    own = _EXISTING if group == NVL_GROUP else body(state.find("rack", group, project))["spec"]
    if spec["resources"]["platform"] != f"gpu-{own['type'].lower()}":
        raise bad_request("spec.nvl_instance_group_id", "the group is for another platform")
    if len(_members(state, group)) >= int(own["size"]):
        raise bad_state(group, "the group is full")


def _members(state: State, group: str) -> list[str]:
    return [vm.id for vm in state.table("vm").values() if body(vm)["spec"].get("nvl_instance_group_id") == group]
