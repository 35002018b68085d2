"""Lets this machine through a cluster's firewall, only while it works on the nodes."""

import asyncio
import re
import secrets
import sys
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from ipaddress import ip_address, ip_network

from gpufleet.clouds.context import Context, WarningsOnly
from gpufleet.clouds.guard import RemovalPolicy, guarded_delete
from gpufleet.clouds.model import CloudObject, RuleRequest, Tags, owned_name
from gpufleet.clouds.ownership import owned
from gpufleet.clouds.reconciler import Reconciler, raise_failures
from gpufleet.clouds.session import Session
from gpufleet.remote.owner import own_mark
from gpufleet.spec.provider import ProviderArgs
from gpufleet.spec.text import DEPLOYER
from gpufleet.state.access import SSH_PORT, Access
from gpufleet.targets.own_address import own_address

ASK_AGAIN_SECONDS = (15, 30, 60)


def is_temporary_rule(rule: CloudObject, cluster: str, token: str) -> bool:
    """Matches the whole name, since the cluster's name may contain any word."""
    return bool(re.fullmatch(owned_name(cluster, "visit", "[0-9a-f]{4}", token=token), rule.name))


def covers(allow_from: tuple[str, ...], address: str) -> bool:
    return any(source != DEPLOYER and ip_address(address) in ip_network(source) for source in allow_from)


@asynccontextmanager
async def temporary_access(
    context: Context, access: Access, *, before_firewall: bool = False, holds_stack_lock: bool = True
) -> AsyncIterator[list[str]]:
    """Opens SSH to this machine for the block, and yields the names of the rules.

    With the stack's lock it also removes the rules of killed runs. Without it, those may belong to a live one.
    """
    sources = [source for source in access.allow_from if source != DEPLOYER and before_firewall]
    if DEPLOYER in access.allow_from and not covers(access.allow_from, address := await own_address()):
        sources.append(f"{address}/32")
    if not (sources and access.nodes):
        yield []
        return

    cloud = await context.cloud(access.site)
    reconciler = context.reconciler(cloud, cloud.rules(access.network))
    # A repair's rule always has the same name, so the one that a kill left is taken over, and removed.
    rules = {
        owned_name(
            access.cluster, "visit", own_mark.get()[:4] or secrets.token_hex(2), token=access.token
        ): RuleRequest(source=source, ports=(SSH_PORT,), targets=access.rule_targets())
        for source in sources
    }
    in_use = context.session.open_temporary_rules

    async def remove_rules() -> None:
        in_use.difference_update(rules)
        await remove_temporary_rules(context, access, None if holds_stack_lock else rules)

    in_use.update(rules)
    try:
        await ensure_beside_deploys(reconciler, rules, access.tags)
        yield list(rules)
    finally:
        await asyncio.shield(remove_rules())


async def ensure_beside_deploys(
    reconciler: Reconciler[CloudObject, RuleRequest], rules: Mapping[str, RuleRequest], tags: Tags
) -> None:
    """A deploy may remove a new rule before any listing has shown it. Asking again finds one that is only slow."""
    for seconds in (*ASK_AGAIN_SECONDS, None):
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                raise_failures(await reconciler.ensure(rules, tags=tags))
                return


async def remove_temporary_rules(context: Context, access: Access, names: Collection[str] | None) -> None:
    """Removes the named rules, or with None all that this process does not use."""
    cloud, in_use = await context.cloud(access.site), context.session.open_temporary_rules
    reconciler = context.reconciler(cloud, cloud.rules(access.network))
    unused = [rule for rule in owned(await reconciler.list(), access.token) if rule.name not in in_use]
    temporary = [rule for rule in unused if is_temporary_rule(rule, access.cluster, access.token)]
    going = [rule for rule in temporary if names is None or rule.name in names]
    raise_failures(
        await guarded_delete(context.messages, reconciler, going, RemovalPolicy(token=access.token, busy=None))
    )


@asynccontextmanager
async def standalone_context(settings: ProviderArgs) -> AsyncIterator[Context]:
    """Gives a process that is not the plugin its own cloud connections."""
    session = Session(settings)
    try:
        yield Context(session, WarningsOnly(lambda text: print(f"warning: {text}", file=sys.stderr)))
    finally:
        await session.close()


@asynccontextmanager
async def temporary_access_from_outside(settings: ProviderArgs, access: Access) -> AsyncIterator[list[str]]:
    async with standalone_context(settings) as context, temporary_access(context, access, holds_stack_lock=False) as it:
        yield it
