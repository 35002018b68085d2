"""The state that all services share: records, their quota usage, operations, and the table of methods."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeAlias

from gpufleet_sandbox.clouds.deletion_lag import DeletionLag
from gpufleet_sandbox.clouds.nebius.accounts import PROJECTS, REGION_CODES, Account
from gpufleet_sandbox.clouds.nebius.errors import ApiError, bad_request, not_found
from gpufleet_sandbox.clouds.operations import Action, Operations
from gpufleet_sandbox.context import CloudContext
from gpufleet_sandbox.store import Record

Json: TypeAlias = dict[str, Any]
"""A message in protobuf's JSON form, with the descriptors' field names. A 64-bit number may be a string."""

CLOUD = "nebius"
DEFAULT_OPERATION_SECONDS = 0.05
DEFAULT_PAGE, MAX_PAGE_SIZE = 10, 100
ID_TYPES = {
    "vm": "computeinstance",
    "partition": "computegpucluster",
    "rack": "computenvlinstancegroup",
    "disk": "computedisk",
    "filesystem": "computefilesystem",
    "network": "vpcnetwork",
    "subnet": "vpcsubnet",
    "address": "vpcallocation",
    "security-group": "vpcsecuritygroup",
    "security-rule": "vpcsecurityrule",
    "control-plane": "mk8scluster",
    "node-group": "mk8snodegroup",
}


@dataclass(frozen=True)
class Call:
    account: Account
    request: Json
    key: str | None = None

    def check_access(self, container: str) -> str:
        if not self.account.can_access(container):
            raise ApiError("PermissionDenied", "permission denied", resource_id=container)
        return container

    def check_project(self, project_id: str) -> str:
        if self.check_access(project_id) not in PROJECTS:
            raise bad_request("parent_id", "must be a project")
        return project_id

    def page(self, items: Sequence[Json], field: str = "items") -> Json:
        """Return one page. Pages are small whatever size is requested, to catch a client that reads only the first."""
        size = min(int(self.request.get("page_size", DEFAULT_PAGE)), MAX_PAGE_SIZE)
        after = self.request.get("page_token", "")
        keyed = {item.get("metadata", item).get("id") or f"{place:06}": item for place, item in enumerate(items)}
        keys = sorted(key for key in keyed if key > after)
        return {field: [keyed[key] for key in keys[:size]], "next_page_token": keys[size - 1] if keys[size:] else ""}


def timestamp(seconds: float | None = None) -> str:
    return datetime.fromtimestamp(seconds or time.time(), UTC).isoformat()


def body(record: Record) -> Json:
    found: Json = record.data["body"]
    return found


class State:
    """A record's data has its `project`, its `body` as the API returns it, and the quota and stock that it `uses`."""

    def __init__(self, context: CloudContext) -> None:
        self.context = context
        self.methods: dict[str, Callable[[Call], Json]] = {}
        """By names such as `compute.v1.DiskService/Create`."""
        self.deletion_lag = DeletionLag()
        self.actions: dict[str, Action] = {}
        self.operations = Operations(context.store, CLOUD, self.actions)
        self.used: dict[str, Counter[str]] = {project: Counter() for project in PROJECTS}
        self._by_key = {op.data["key"]: op for op in self.operations.all.values() if op.data["key"]}
        for kind in ID_TYPES:
            for record in self.table(kind).values():
                self.used[record.data["project"]].update(record.data["uses"])

    def table(self, kind: str) -> Mapping[str, Record]:
        return self.context.store.table(CLOUD, kind)

    def children(self, kind: str, parent: str) -> list[Record]:
        return [record for record in self.table(kind).values() if body(record)["metadata"]["parent_id"] == parent]

    def find(self, kind: str, record_id: str, project: str | None = None) -> Record:
        record = self.table(kind).get(record_id)
        if record is None or project not in (None, record.data["project"]):
            raise not_found(record_id)
        return record

    def find_accessible(self, kind: str, record_id: str, call: Call) -> Record:
        record = self.find(kind, record_id)
        call.check_access(record.data["project"])
        return record

    def check_name(self, kind: str, parent: str, name: str) -> None:
        for record in self.table(kind).values():
            if name and record.name == name and body(record)["metadata"]["parent_id"] == parent:
                raise ApiError("ResourceAlreadyExists", f"the name {name} is taken", resource_id=record.id)

    def add(self, kind: str, project: str, message: Json, status: Json, *, by_user: bool = True) -> Record:
        code = REGION_CODES[PROJECTS[project].region]
        made = {"resource_version": 1, "created_at": timestamp(), "updated_at": timestamp()}
        metadata = {"id": f"{ID_TYPES[kind]}-{code}{secrets.token_hex(8)[:15]}", **message["metadata"], **made}
        shown = {"metadata": metadata, "spec": message.get("spec", {}), "status": status}
        data = {"project": project, "body": shown, "uses": {}}
        return self.context.store.put(Record(CLOUD, kind, metadata["id"], metadata.get("name", ""), data, by_user))

    def set_status(self, record: Record, **fields: Any) -> None:
        body(record)["status"] |= fields
        self.context.store.put(record)

    def use(self, record: Record, amounts: Mapping[str, int]) -> None:
        """Set the quota and stock that a record uses."""
        used = self.used[record.data["project"]]
        used.subtract(record.data["uses"])
        used.update(amounts)
        record.data["uses"] = dict(amounts)
        self.context.store.put(record)

    def drop(self, record: Record) -> None:
        self.used[record.data["project"]].subtract(record.data["uses"])
        self.deletion_lag.record_deletion(record)
        self.context.store.drop(record)

    def check_idle(self, record: Record) -> None:
        if self.operations.is_busy(record.id):
            raise ApiError("OperationConflict", "another operation is running", resource_id=record.id)

    def start(self, verb: str, target: Record, call: Call, seconds: float = DEFAULT_OPERATION_SECONDS) -> Json:
        """Start an operation that runs the action `<verb> <kind>`."""
        service = next(name for name in ("compute", "vpc", "mk8s") if target.id.startswith(name))
        details = {"project": target.data["project"], "service": service, "kind": target.kind, "key": call.key}
        operation_id = f"{service}operation-e00{secrets.token_hex(8)}"
        operation = self.operations.start(operation_id, f"{verb} {target.kind}", target.id, seconds, **details)
        if call.key:
            self._by_key[call.key] = operation
        return operation_json(operation)

    def replayed_operation(self, call: Call) -> Json | None:
        """Return the operation that an earlier call with the same idempotency key started."""
        operation = self._by_key.get(call.key)
        return operation_json(operation) if operation else None


def operation_json(operation: Record) -> Json:
    data = operation.data
    shown: Json = {
        "id": operation.id,
        "description": data["action"],
        "created_at": timestamp(data["started"]),
        "resource_id": data["target"],
    }
    if "finished" in data:
        # The presence of a status, even an empty one, is what marks an operation as finished.
        status = ApiError(**data["error"]).status(data["service"]) if "error" in data else {}
        shown |= {"finished_at": timestamp(data["finished"]), "status": status}
    return shown
