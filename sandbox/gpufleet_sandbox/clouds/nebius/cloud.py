"""Assembles the simulated Nebius from its services."""

from gpufleet_sandbox.clouds.nebius import images, kubernetes, vpc
from gpufleet_sandbox.clouds.nebius.accounts import PROJECTS
from gpufleet_sandbox.clouds.nebius.addresses import Addresses
from gpufleet_sandbox.clouds.nebius.attachments import Attachments
from gpufleet_sandbox.clouds.nebius.capacity import Capacity
from gpufleet_sandbox.clouds.nebius.gpu_clusters import GpuClusters
from gpufleet_sandbox.clouds.nebius.maintenance import Maintenance
from gpufleet_sandbox.clouds.nebius.nvl_groups import NvlGroups
from gpufleet_sandbox.clouds.nebius.quotas import Quotas
from gpufleet_sandbox.clouds.nebius.state import State
from gpufleet_sandbox.clouds.nebius.storage import Disks, Filesystems
from gpufleet_sandbox.clouds.nebius.vms import Vms
from gpufleet_sandbox.context import CloudContext


class Nebius:
    """Each service registers its methods and actions with the shared state."""

    def __init__(self, context: CloudContext) -> None:
        state = self.state = State(context)
        quotas = Quotas(state)
        images.add_methods(state)
        for service in (vpc.Networks, vpc.Subnets, vpc.Groups, Addresses, GpuClusters, NvlGroups, Filesystems):
            service(state, quotas)
        attachments = Attachments(state, Disks(state, quotas))
        self.vms = Vms(state, quotas, Capacity(state, quotas), vpc.Rules(state, quotas), attachments)
        Maintenance(state, self.vms)
        self.managed = kubernetes.GroupController(state, self.vms)
        kubernetes.Clusters(state, quotas, self.managed)
        kubernetes.NodeGroups(state, quotas, self.managed)
        if not state.table("network"):
            for project in PROJECTS:
                vpc.add_defaults(state, project)
