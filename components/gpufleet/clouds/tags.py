"""Changes the tags of objects that exist. Labels that others added are kept."""

import asyncio
from collections.abc import Collection as Keys
from collections.abc import Iterable, Sequence
from typing import Any

from gpufleet.clouds.context import Context
from gpufleet.clouds.contract import Cloud, Collection, Item
from gpufleet.clouds.model import CloudObject, Tags
from gpufleet.clouds.ownership import owned
from gpufleet.clouds.poller import Listing
from gpufleet.clouds.reconciler import Failures, has_tags
from gpufleet.spec.tags import merged
from gpufleet.wording import by_cause

WAIT_SECONDS = 300


def with_same_edit(present: Tags, before: Tags, after: Tags) -> dict[str, str]:
    """Returns the tags of a part, such as a boot disk, once its owner's have gone from `before` to `after`."""
    changed = {key: value for key, value in after.items() if before.get(key) != value}
    return merged(present, changed, before.keys() - after.keys())


async def retag(
    context: Context,
    cloud: Cloud,
    collection: Collection[Item, Any],
    items: Iterable[Item],
    tags: Tags,
    dropped: Keys[str] = (),
) -> bool:
    """Gives freshly listed items the tags, and takes the dropped keys off. Returns whether all now have them.

    A failure is only a warning: an object that is stuck must not block the update that would repair it.
    """
    failures: Failures = {}
    for each, listed in await _with_parts(collection, [*items] if tags or dropped else []):
        failures |= await context.reconciler(cloud, each, WAIT_SECONDS).retag(listed, tags, dropped)
    if failures:
        context.messages.warn(f"tags: these are not changed yet, and the next `up` tries again:\n{by_cause(failures)}")
    return not failures


async def all_tagged(collection: Collection[Item, Any], items: Sequence[Item], tags: Tags) -> bool:
    return all(has_tags(item, tags) for _, listed in await _with_parts(collection, items) for item in listed)


async def owned_objects(
    cloud: Cloud, token: str, *, kubernetes: bool, racks: bool
) -> list[tuple[Collection[Any, Any], list[CloudObject]]]:
    """Lists everything that a cluster has created, by collection."""

    async def of(collection: Collection[Any, Any]) -> tuple[Collection[Any, Any], list[CloudObject]]:
        return collection, owned(Listing(await collection.list()), token)

    collections = [*cloud.network_collections, cloud.partitions, cloud.disks, cloud.filesystems]
    if kubernetes:
        service = cloud.kubernetes
        _, planes = await of(service.control_planes)
        collections += [*service.identities, service.control_planes, *(service.groups(plane.id) for plane in planes)]
    else:
        collections += filter(None, [cloud.addresses, cloud.racks if racks else None, cloud.nodes])
    return await asyncio.gather(*map(of, collections))


async def _with_parts(
    collection: Collection[Item, Any], items: Sequence[Item]
) -> list[tuple[Collection[Any, Any], Sequence[CloudObject]]]:
    parts = await collection.parts(items) if items else None
    return [parts, (collection, items)] if parts else [(collection, items)]
