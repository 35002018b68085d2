"""Refuses a change that NVIDIA's operator would carry out by stopping the GPU pods of busy nodes."""

from collections.abc import Sequence

from gpufleet.clouds.guard import RemovalPolicy, check_removal
from gpufleet.clouds.model import CloudObject
from gpufleet.kube.api import Api
from gpufleet.kube.drain import evictable_pods
from gpufleet.kube.nodes import KubeNode
from gpufleet.provider.removal_guard import FORCE, is_forced
from gpufleet.remote.slurm.soperator import jobs_by_node


async def refuse_to_end_jobs(api: Api, nodes: Sequence[KubeNode], change: str, code: str) -> None:
    """`change` is the subject of the refusal's sentence, and `code` lets the change through."""
    vms = [CloudObject(id=node.name, name=node.name) for node in nodes]

    async def busy(names: Sequence[str]) -> list[str]:
        return list(await jobs_by_node(api, await evictable_pods(api, set(names)), with_services=False))

    remedy = f"{change} would end their jobs. Run `pulumi up` later, or end them with {FORCE}={code}."
    policy = RemovalPolicy(token="", ids=[vm.id for vm in vms], busy=None if is_forced(code) else busy, remedy=remedy)
    await check_removal(vms, policy, destroys=False)
