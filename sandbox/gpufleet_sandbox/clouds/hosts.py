"""Chooses the physical host that a VM boots on, in the way that is worst for a repair."""

from collections.abc import Callable
from uuid import uuid4

from gpufleet_sandbox.store import Record, Store


def host_of(vm: Record) -> str:
    return str(vm.data.get("host", vm.id))


def place(store: Store, vm: Record, is_avoided: Callable[[str], bool] = lambda _: False) -> None:
    """Give a VM its own host again, or else the last one that a deleted VM of its node or group had.

    No vendor promises another. Only a host that was reported, or that `is_avoided`, is passed over.
    """
    pool = _record(store, f"hosts of {vm.cloud} {vm.name.rpartition('-')[0] or vm.name}")
    vm_by_host, existing = pool.data, store.table(vm.cloud, "vm")
    own = [host_of(vm)] if "host" in vm.data else []
    free = [host for host in reversed(vm_by_host) if vm_by_host[host] not in existing]
    reported = _record(store, "reported hosts").data
    usable = (host for host in (*own, *free) if host not in reported and not is_avoided(host))
    vm.data["host"] = host = next(usable, None) or f"host-{uuid4().hex[:8]}"
    vm_by_host.pop(host, None)
    vm_by_host[host] = vm.id
    store.put(pool)
    store.put(vm)


def report(store: Store, vm: Record, description: str) -> None:
    reported = _record(store, "reported hosts")
    reported.data[host_of(vm)] = description
    store.put(reported)


def _record(store: Store, key: str) -> Record:
    return store.table("", "hosts").get(key) or Record("", "hosts", key, key, {}, by_user=False)
