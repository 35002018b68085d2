"""The routes of Crusoe's API."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from gpufleet_sandbox.clouds.crusoe import requests
from gpufleet_sandbox.clouds.crusoe.accounts import Account, authenticate
from gpufleet_sandbox.clouds.crusoe.cloud import Crusoe
from gpufleet_sandbox.clouds.crusoe.inventory import LOCATIONS
from gpufleet_sandbox.clouds.crusoe.software import CUSTOM_IMAGES, IMAGES, image_tags
from gpufleet_sandbox.clouds.crusoe.state import (
    ApiError,
    Json,
    State,
    as_go_json,
    bad_request,
    fixed_id,
    operation_json,
    timestamp,
)
from gpufleet_sandbox.clouds.crusoe.storage import NFS_PROJECTS
from gpufleet_sandbox.clouds.managed_kubernetes import CLUSTER, GROUP
from gpufleet_sandbox.clouds.paging import FIRST_PAGE_TOKEN
from gpufleet_sandbox.store import Record

Handler = Callable[[Request, Account], Awaitable[Json | None]]

PROJECT = "/projects/{project}"
VMS = f"{PROJECT}/compute/vms/instances"
DISKS = f"{PROJECT}/storage/disks"
KUBERNETES = f"{PROJECT}/kubernetes"
PAGE_SIZE = 100
FORBIDDEN = (403, "unauthorized", "unauthorized")
SERVER_ERROR = (500, "internal_error", "internal error")


def build_app(cloud: Crusoe) -> Starlette:
    state, capacity, net, managed = cloud.state, cloud.capacity, cloud.networking, cloud.kubernetes

    def listing(path: str, items: Callable[[Request, Account], list[Json]], key: str = "items") -> Route:
        async def handle(request: Request, account: Account) -> Json:
            return {key: items(request, account)}

        return _route(state, "GET", path, handle)

    def patch(
        path: str, kind: str, model: type[requests.Body], change: Callable[[Record, Any], Json], action: str = ""
    ) -> Route:
        """Route a change to one resource: a PATCH, or a POST to one of its actions."""

        async def handle(request: Request, account: Account) -> Json:
            return change(state.find(kind, request.path_params["id"], account.project), await _body(request, model))

        return _route(state, "POST" if action else "PATCH", path + "/{id}" + action, handle)

    async def versions(request: Request, _: Account) -> Json:
        query = request.query_params
        return managed.versions(query.get("product_name"), query.get("show_deprecated") == "true")

    def organization_quotas(_: Request, account: Account) -> list[Json]:
        return capacity.organization_quotas(account.project)

    async def uses_nfs(_: Request, account: Account) -> Json:
        return {"status": account.project in NFS_PROJECTS}

    async def credentials(request: Request, account: Account) -> Json:
        return managed.credentials(state.find(CLUSTER, request.path_params["id"], account.project))

    routes = [
        _route(state, "GET", f"{KUBERNETES}/versions", versions),
        _route(state, "GET", f"{PROJECT}/storage/nfs/is-using-nfs", uses_nfs),
        _route(state, "POST", KUBERNETES + "/clusters/{id}/get-credentials", credentials),
        patch(f"{KUBERNETES}/nodepools", GROUP, requests.PoolChange, managed.change_pool),
        listing("/organizations/projects", lambda _, account: [_project(account)]),
        listing("/organizations/{organization}/reservations", lambda _, own: capacity.reservations(own.project)),
        listing("/organizations/{organization}/quotas", organization_quotas, key="quotas"),
        listing("/capacities", lambda request, _: capacity.capacities(request.query_params.get("product_name"))),
        listing("/compute/images", lambda *_: _images(IMAGES)),
        listing(f"{PROJECT}/compute/custom-images", lambda *_: _images(CUSTOM_IMAGES)),
        listing(f"{PROJECT}/networking/ib-networks", lambda *_: capacity.fabrics()),
        listing(f"{PROJECT}/quotas", lambda _, account: capacity.quotas(account.project), key="quotas"),
        listing(f"{VMS}/operations", lambda _, account: _running_operations(state, account)),
        patch(VMS, "vm", requests.VmChange, cloud.vms.change),
        patch(VMS, "vm", requests.Attach, cloud.attachments.attach, "/attach-disks"),
        patch(VMS, "vm", requests.Detach, cloud.attachments.detach, "/detach-disks"),
        patch(DISKS, "disk", requests.DiskChange, cloud.storage.change),
    ]
    vpc, partitions = f"{PROJECT}/networking/vpc", f"{PROJECT}/networking/ib-partitions"
    collections: list[tuple[str, str, type[requests.Body], Callable[..., Json], Callable[[Record], Json | None]]] = [
        (VMS, "vm", requests.NewVm, cloud.vms.create, cloud.vms.delete),
        (DISKS, "disk", requests.NewDisk, cloud.storage.create, cloud.storage.delete),
        (partitions, "partition", requests.NewPartition, net.create_partition, net.delete_partition),
        (f"{vpc}-networks", "network", requests.NewNetwork, net.create_network, net.delete_network),
        (f"{vpc}-subnets", "subnet", requests.NewSubnet, net.create_subnet, net.delete_subnet),
        (f"{vpc}-firewall-rules", "firewall-rule", requests.NewRule, net.create_rule, net.delete_rule),
        (f"{KUBERNETES}/clusters", CLUSTER, requests.NewCluster, managed.create_cluster, managed.delete_cluster),
        (f"{KUBERNETES}/nodepools", GROUP, requests.NewPool, managed.create_pool, managed.delete_pool),
    ]
    for collection in collections:
        routes += _collection_routes(state, *collection)
    return Starlette(routes=routes)


def _route(state: State, method: str, path: str, handler: Handler) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            if outage := state.context.outage():
                raise ApiError(*((429, "too_many_requests", "slow down") if outage == "throttle" else SERVER_ERROR))
            account = authenticate(request)
            for key, own in (("project", account.project), ("organization", account.organization)):
                if request.path_params.get(key, own) != own:
                    raise ApiError(*FORBIDDEN)
            if method != "GET" and state.context.has_fault("read-only"):
                raise ApiError(*FORBIDDEN)
            reply = await handler(request, account)
        except ApiError as error:
            return JSONResponse(error.body, error.status)
        except ClientDisconnect:
            return Response(status_code=400)
        return Response() if reply is None else JSONResponse(as_go_json(reply))

    return Route(f"/v1{path}", endpoint, methods=[method])


async def _body(request: Request, model: type[requests.Body]) -> Any:
    try:
        return model.model_validate_json(await request.body())
    except ValidationError as error:
        first = error.errors()[0]
        raise bad_request(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _collection_routes(
    state: State,
    path: str,
    kind: str,
    body_model: type[requests.Body],
    create: Callable[[str, Any], Json],
    delete: Callable[[Record], Json | None],
) -> list[Route]:
    async def list_all(request: Request, account: Account) -> Json:
        cluster = request.query_params.get("cluster_id")
        return {
            "items": [body for body in state.bodies(kind, account.project) if cluster in (None, body.get("cluster_id"))]
        }

    async def post(request: Request, account: Account) -> Json:
        body = await _body(request, body_model)
        reply = create(account.project, body)
        if kind == "vm":
            await state.context.stall_vm_create()
        if state.context.loses_reply(body.name):
            raise ApiError(*SERVER_ERROR)
        return reply

    async def get(request: Request, account: Account) -> Json:
        return dict(state.find(kind, request.path_params["id"], account.project).data["body"])

    async def remove(request: Request, account: Account) -> Json | None:
        record = state.find(kind, request.path_params["id"], account.project)
        if users := state.deletion_lag.recent_users(record.id):
            raise bad_request(f"{record.name} is in use by {users[0]}")
        return delete(record)

    async def operation(request: Request, account: Account) -> Json:
        found = state.operations.all.get(request.path_params["id"])
        if found is None or (found.data["project"], found.data["kind"]) != (account.project, kind):
            raise ApiError(*FORBIDDEN)
        return operation_json(found)

    return [
        _route(state, "GET", path, partial(_page_of_vms, state) if kind == "vm" else list_all),
        _route(state, "POST", path, post),
        _route(state, "GET", path + "/operations/{id}", operation),
        _route(state, "GET", path + "/{id}", get),
        _route(state, "DELETE", path + "/{id}", remove),
    ]


async def _page_of_vms(state: State, request: Request, account: Account) -> Json:
    query = request.query_params
    vms = sorted(state.records("vm", account.project), key=lambda vm: vm.id)
    vms = [vm for vm in vms if vm.id > query.get("next_token", "")]
    if state.context.has_fault("late-listing"):
        vms = [vm for vm in vms if vm.data.get("has_booted")]
    for key, field in (("ids", "id"), ("names", "name")):
        if key in query:
            vms = [vm for vm in vms if getattr(vm, field) in query[key].split(",")]
    if vms and "next_token" not in query:
        return {"items": [], "next_page_token": FIRST_PAGE_TOKEN}
    page = vms[: int(query.get("limit", PAGE_SIZE))]
    return {"items": [vm.data["body"] for vm in page], "next_page_token": page[-1].id if page != vms else ""}


def _running_operations(state: State, account: Account) -> list[Json]:
    running = state.operations.running()
    return [operation_json(op) for op in running if (op.data["project"], op.data["kind"]) == (account.project, "vm")]


def _project(account: Account) -> Json:
    kinds = ("disks", "images", "instances", "snapshots", "vpc_networks")
    return {
        "id": account.project,
        "name": account.project_name,
        "organization_id": account.organization,
        "relation": "admin",
        "resources": {kind: {"count": 0} for kind in kinds},
    }


def _images(names: Iterable[str]) -> list[Json]:
    common = {"locations": LOCATIONS, "description": "", "created_at": timestamp()}
    return [{"id": fixed_id(name), "name": name, "tags": image_tags(name), **common} for name in names]
