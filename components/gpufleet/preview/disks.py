"""What a preview does to data disks and shared filesystems."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pydantic import TypeAdapter

from gpufleet.clouds.model import Disk
from gpufleet.preview.model import Impact
from gpufleet.preview.steps import Children, Step
from gpufleet.state import tokens
from gpufleet.state.deployed_cost import Storage, deleted_holders, holder_and_volume
from gpufleet.state.volume import EVERY_NODE, Volume
from gpufleet.wording import counted

_DISKS = TypeAdapter(dict[str, Disk])
_VOLUMES = TypeAdapter(list[Volume])


def read_disks(
    cluster: str, children: Children, node_set: Mapping[str, Any], nodes: Collection[str], impact: Impact
) -> tuple[Storage, Storage]:
    """Returns the storage before and after. `node_set` is the old state of the cluster's VMs, if it has any."""
    before, after = Storage(), Storage()
    _add_left_disks(children, node_set, before, after)
    for step in children.all(tokens.DISK_SET):
        sizes = _existing_gib(step, node_set)
        shared = EVERY_NODE in (*sizes, *step.shown("holders"))
        what = f"{step.shown('name')} {'filesystem' if shared else 'disk'}"
        wanted = set() if step.op == "delete" else {EVERY_NODE} if shared else set(nodes)
        # Volumes that the user brings bill already.
        brought = {holder: step.shown("size_gib") for holder in wanted if holder in (step.shown("existing") or ())}
        before.add(brought | sizes, step.shown("type"))
        unwanted = [holder for holder in sizes if step.deletes or holder not in wanted]
        # A delete goes by the `keep` that is in the state, not by the one in the same edit.
        if step.old.get("keep") if step.deletes else step.shown("keep"):
            if freed := [holder for holder in unwanted if step.deletes or holder in step.old["holders"]]:
                text = f"keeps {counted(len(freed), what)} that no node will use, billing until you delete them"
                impact.note("disks", cluster, text)
        else:
            impact.lose("delete", what, [cluster if holder == EVERY_NODE else holder for holder in unwanted])
            sizes = {holder: gib for holder, gib in sizes.items() if holder not in unwanted}
        after.add(
            sizes | {holder: max(sizes.get(holder, 0), step.shown("size_gib")) for holder in wanted}, step.shown("type")
        )
        if step.op == "create" and isinstance(existing := step.new.get("existing"), dict) and existing:
            impact.note("disks", cluster, f"mounts {counted(len(existing), f'existing {what}')}")
        if step.op == "update":
            for text in _edits(step.old, step.new, what):
                impact.note("disks", cluster, text)
        impact.explained.add(step.urn)
    return before, after


def _add_left_disks(children: Children, node_set: Mapping[str, Any], before: Storage, after: Storage) -> None:
    """Counts the disks of volumes that were taken out earlier, except where this edit's volumes count them."""
    sets = [step for step in children.all(tokens.DISK_SET) if step.new]
    brought = {id_ for step in sets for id_ in (step.shown("existing") or {}).values()}
    for disk in map(Disk.model_validate, node_set.get("left_disks", ())):
        holder, volume = holder_and_volume(disk)
        if disk.id not in brought:
            before.add({holder: disk.size_gib}, disk.type)
            if not any(step.shown("name") == volume for step in sets):
                after.add({holder: disk.size_gib}, disk.type)


def _existing_gib(step: Step, node_set: Mapping[str, Any]) -> dict[str, int]:
    """Leaves out disks that the node set deleted along with their node, which the disk set still lists."""
    nodes = [*node_set.get("members", ()), *node_set.get("names", ())]
    volumes = _VOLUMES.validate_python(node_set.get("volumes", []))
    deleted = {volume.disks[holder].id for volume in volumes for holder in deleted_holders(volume, nodes)}
    disks = _DISKS.validate_python(step.old.get("disks", {}))
    return {holder: disk.size_gib for holder, disk in disks.items() if disk.id not in deleted}


def _edits(old: Mapping[str, Any], new: Mapping[str, Any], what: str) -> Iterator[str]:
    if new["size_gib"] > old["size_gib"]:
        yield f"grows each {what} from {old['size_gib']:,} to {new['size_gib']:,} GiB"
    if old["keep"] and not new["keep"]:
        yield f"stops keeping each {what}: it will be deleted with its node or cluster"
