"""Checks `allow_from`: that it lets this machine in, and that the cloud will let nobody else in."""

from contextlib import suppress
from ipaddress import IPv4Network

from gpufleet.clouds.context import Context
from gpufleet.clouds.contract import Cloud
from gpufleet.clouds.model import Shortage, Subnet
from gpufleet.errors import GpufleetError
from gpufleet.spec.text import DEPLOYER
from gpufleet.state.placement import PlacementInputs
from gpufleet.targets.own_address import own_address
from gpufleet.targets.temporary_access import covers
from gpufleet.wording import name_list

EVERYONE = "0.0.0.0/0"


async def lockout(allow_from: tuple[str, ...], preview: bool, *, needed: bool, remedy: str = "") -> list[Shortage]:
    """Reports an `allow_from` that shuts this machine out, since the nodes would bill until the deploy timed out."""
    if needed and not {EVERYONE, DEPLOYER} & set(allow_from):
        with suppress(GpufleetError):
            if not covers(allow_from, address := await own_address()):
                message = f"allow_from: it does not let in this machine, which must set the cluster up: add {address}"
                # A preview may run on another machine than the deploy.
                return [Shortage(message=message + remedy, certain=not preview)]
    return []


async def refuse_open_subnet(context: Context, cloud: Cloud, spec: PlacementInputs, subnet: Subnet) -> None:
    vms = (await context.reconciler(cloud, cloud.nodes).list()).by_id if spec.adopted_ids else {}
    allowed = [IPv4Network(source) for source in spec.allow_from if source != DEPLOYER]
    wider = [
        source
        for source in await cloud.open_sources(subnet, [vms[id_] for id_ in spec.adopted_ids if id_ in vms])
        if not any(IPv4Network(source, strict=False).subnet_of(network) for network in allowed)
    ]
    if wider and not spec.cloud.accept_open_subnet:
        without = "" if spec.adopted_ids else "leave `subnet` out to get a closed network, "
        raise GpufleetError(
            f"cloud.subnet: the firewall of {subnet.name} lets in {name_list(wider)}, which `allow_from` does not: "
            f"narrow its rules, {without}or set `cloud.accept_open_subnet: true`"
        )
