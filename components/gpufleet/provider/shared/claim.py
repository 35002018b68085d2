"""Claims record ownership before anything is created, so a destroy straight after a killed create leaks nothing."""

from collections.abc import Iterable
from contextlib import suppress

from gpufleet.clouds.contract import Cloud
from gpufleet.clouds.errors import CloudError
from gpufleet.clouds.guard import RemovalPolicy, describe, guarded_delete
from gpufleet.clouds.model import Disk, Site
from gpufleet.clouds.ownership import REMOVED_FROM_PROGRAM, delete_owned, new_token, owned
from gpufleet.clouds.reconciler import raise_failures
from gpufleet.clouds.tags import all_tagged, owned_objects, retag
from gpufleet.errors import GpufleetError
from gpufleet.provider.protocol.resource import Changes, Resource
from gpufleet.provider.removal_guard import FORCE, is_forced
from gpufleet.provider.shared.disk_set import list_disks, report_kept
from gpufleet.spec.node_controls import Timeouts
from gpufleet.spec.traits import cloud_traits
from gpufleet.state.base import UNKNOWN_FIELDS, approval_code, digest
from gpufleet.state.claim import ClaimInputs, ClaimState, NodeClaimInputs, NodeClaimState
from gpufleet.wording import name_list


class Claim(Resource[ClaimInputs, ClaimState]):
    """Generates the token. It is created first and deleted last, when it deletes what is left other than nodes.

    It also changes the tags of everything that has the token. So other resources only give tags to what they create,
    and an edit of the tags updates none of them.
    """

    stable_outputs = ("site", "token")
    undiffed_inputs = ("displaces", "volumes", "kubernetes")
    repair_inputs = ()

    async def diff(self, old: ClaimState, new: ClaimInputs) -> Changes:
        self.context.session.cluster_tokens.add(old.token)
        moved = new.cloud != old.cloud or new.project not in (None, old.project)
        if moved and await self._site(new) != old.site:
            raise GpufleetError(f"cloud: this is in {old.site.cloud} project {old.site.project}, and cannot move")
        if new.volumes is not None:
            # Only a warning, so a cloud that does not answer stops nothing.
            with suppress(CloudError):
                await self._warn_of_orphans(old, new.volumes)
        self._warn_if_no_tags(new)
        changes = await super().diff(old, new)
        if old.dropped_tags or (new.volumes is not None and not changes.paths and await self._tags_drifted(old, new)):
            changes.update(["tags"])
        return changes

    async def preview(self, old: ClaimState | None, new: ClaimInputs) -> ClaimState | None:
        if old:
            return None
        _refuse_to_displace(new)
        self._warn_if_no_tags(new)
        return ClaimState.model_construct(**UNKNOWN_FIELDS, site=await self._site(new))

    async def apply(self, old: ClaimState | None, new: ClaimInputs) -> ClaimState:
        if old:
            suffixes = _suffixes(set(new.discarded_volumes) - set(old.discarded_volumes), old.token)
            discarding = [disk for disk in await self._disks(old) if disk.name.endswith(suffixes)] if suffixes else []
            once_kept = tuple(sorted({*old.once_kept, *(disk.id for disk in discarding)}))
            self._warn_of_old_node_tags(old, new)
            dropped = tuple(sorted({*old.tags, *old.dropped_tags} - {*new.tags}))
            return await self._retag(
                ClaimState.model_construct(
                    **dict(new), site=old.site, token=old.token, once_kept=once_kept, dropped_tags=dropped
                )
            )
        _refuse_to_displace(new)
        self._warn_if_no_tags(new)
        return ClaimState.model_construct(**dict(new), site=await self._site(new), token=new_token(), once_kept=())

    async def delete(self, old: ClaimState) -> None:
        cloud = await self.context.cloud(old.site)
        discarded, session = _suffixes(old.discarded_volumes, old.token), self.context.session
        for collection in (cloud.disks, cloud.filesystems):
            reconciler = self.context.reconciler(cloud, collection)
            disks = owned(await reconciler.list(), old.token)
            kept = {*old.once_kept, *session.reported_disks, *session.declared_disks}
            kept |= {disk.id for disk in disks if not disk.name.endswith(discarded)}
            report_kept(self.context, [disk for disk in disks if disk.id in kept - session.declared_disks])
            policy = RemovalPolicy(
                token=old.token, busy=None, kept=kept, reason="" if session.is_destroy else REMOVED_FROM_PROGRAM
            )
            unwanted = [disk for disk in disks if disk.id not in kept]
            raise_failures(await guarded_delete(self.context.messages, reconciler, unwanted, policy))
        racks = cloud.racks if old.racks else None
        for other in filter(None, (cloud.addresses, racks, cloud.partitions, *reversed(cloud.network_collections))):
            await delete_owned(self.context, cloud, other, old.token)

    async def _retag(self, state: ClaimState) -> ClaimState:
        if (state.tags or state.dropped_tags) and _takes_tags(state):
            # If this is cancelled and the edit is then undone, the keys that it added must be known as ours.
            self.context.partial_state = lambda: state
            cloud = await self.context.cloud(state.site)
            found = await owned_objects(cloud, state.token, kubernetes=state.kubernetes, racks=state.racks)
            done = [
                await retag(self.context, cloud, collection, items, state.tags, state.dropped_tags)
                for collection, items in found
            ]
            if not all(done):
                return state
        return state.model_copy(update={"dropped_tags": ()})

    async def _tags_drifted(self, old: ClaimState, new: ClaimInputs) -> bool:
        """Whether a killed run, or someone in the console, has left an object without the tags."""
        if new.tags and _takes_tags(new):
            with suppress(CloudError):
                cloud = await self.context.cloud(old.site)
                found = await owned_objects(cloud, old.token, kubernetes=new.kubernetes, racks=new.racks)
                return not all([await all_tagged(collection, items, new.tags) for collection, items in found])
        return False

    def _warn_if_no_tags(self, new: ClaimInputs) -> None:
        if new.tags and not _takes_tags(new):
            self.context.messages.warn(f"tags: {cloud_traits(new.cloud).title} has no tags, so they are left out")

    def _warn_of_old_node_tags(self, old: ClaimState, new: ClaimInputs) -> None:
        traits = cloud_traits(new.cloud).kubernetes
        if new.kubernetes and new.tags != old.tags and _takes_tags(new) and traits and not traits.retags_nodes:
            self.context.messages.warn("tags: the VMs of existing node groups keep their old tags")

    async def _warn_of_orphans(self, old: ClaimState, volumes: Iterable[str]) -> None:
        suffixes = _suffixes(volumes, old.token)
        if disks := [disk for disk in await self._disks(old) if not disk.name.endswith(suffixes)]:
            self.context.messages.warn(
                f"the spec does not have the volume that made {describe(disks)}. Unless `existing` attaches them, "
                "or this deploy says that it deletes them, they are kept, and still billing."
            )

    async def _disks(self, old: ClaimState) -> list[Disk]:
        return await list_disks(await self.context.cloud(old.site), old.token)

    async def _site(self, new: ClaimInputs) -> Site:
        return Site(cloud=new.cloud, project=(await self.context.session.cloud(new.cloud, new.project)).project)


def _takes_tags(claim: ClaimInputs) -> bool:
    return cloud_traits(claim.cloud).tag_key is not None


def _suffixes(volumes: Iterable[str], token: str) -> tuple[str, ...]:
    return tuple(f"-{name}-{token}" for name in volumes)


def _refuse_to_displace(new: ClaimInputs) -> None:
    code = approval_code("displace", new.displaces)
    if new.displaces and not is_forced(code):
        raise GpufleetError(
            f"this deploy adds a cluster and drops {name_list(new.displaces)}, as a mistyped name would, so it is "
            "refused. The dropped nodes would be destroyed, and their disks with `keep: false`. Nothing has been "
            "bought. Put the name back; or add the new cluster first, and remove the old one in a later deploy; or "
            f"run with {FORCE}={code}."
        )


class NodeClaim(Resource[NodeClaimInputs, NodeClaimState]):
    """Deletes leftover nodes and firewall rules, before the network, partition and disks that they use.

    Its revision is written before the node set acts. So if an update is killed and its edit is then undone, the node
    set still runs, and finds the VMs that it had asked for.
    """

    undiffed_inputs = ("live",)
    repair_inputs = ()

    async def diff(self, old: NodeClaimState, new: NodeClaimInputs) -> Changes:
        # State of format 1 has no `on_nodes`. A real run records it, and that is no edit.
        unrecorded = new.live and old.on_nodes is None and new.on_nodes is not None
        return Changes().update(["on_nodes"] if unrecorded else self.edited(old, new))

    async def preview(self, old: NodeClaimState | None, new: NodeClaimInputs) -> NodeClaimState:
        return await self.apply(old, new)

    async def apply(self, old: NodeClaimState | None, new: NodeClaimInputs) -> NodeClaimState:
        revision = old.revision if old else 0
        if not old or self.edited(old, new):
            revision += 1
        given = (old.given if old else {}) | {digest(id_): revision for id_ in (new.on_nodes or {}).get("gives", ())}
        return self.state_model.model_construct(**dict(new), revision=revision, given=given)

    def edited(self, old: NodeClaimState, new: NodeClaimInputs) -> list[str]:
        return [name for name in super().edited(old, new) if name != "on_nodes" or old.on_nodes is not None]

    async def delete(self, old: NodeClaimState) -> None:
        cloud = await self.context.cloud(old.site)
        adopted = await _unrecorded_adoptions(cloud, old) if self.context.session.is_destroy else []
        await delete_owned(
            self.context, cloud, cloud.nodes, old.token, adopted, Timeouts().cloud_seconds, REMOVED_FROM_PROGRAM
        )
        await delete_owned(self.context, cloud, cloud.rules(old.network), old.token)


async def _unrecorded_adoptions(cloud: Cloud, claim: NodeClaimState) -> list[str]:
    """Returns the ids of the VMs that a killed update had adopted, and that would keep the security group in use.

    Being listed under `adopt` is not enough, since the adoption may have been refused. The group shows that it was not.
    """
    listed, group = (claim.on_nodes or {}).get("adopt", {}).values(), claim.network.security_group
    return (
        [vm.id for vm in await cloud.nodes.list() if vm.id in listed and group in vm.security_groups] if listed else []
    )
