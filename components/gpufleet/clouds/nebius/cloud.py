"""A connection to one Nebius project."""

from collections.abc import Sequence
from typing import Self

from nebius.api.nebius.iam.v2 import GetProjectRequest, Project, ProjectServiceClient

from gpufleet.clouds.contract import Cloud, Collection, NetworkPart, Poll
from gpufleet.clouds.errors import CloudError, ForbiddenError, NotFoundError
from gpufleet.clouds.model import CloudObject, Demand, Disk, Fabric, Network, Node, Purchase, RuleRequest, Stock, Subnet
from gpufleet.clouds.nebius import hosts, storage, vms
from gpufleet.clouds.nebius.api import Api
from gpufleet.clouds.nebius.capacity import Capacity
from gpufleet.clouds.nebius.credentials import PROJECT_ENV, find_login
from gpufleet.clouds.nebius.quotas import read_quotas
from gpufleet.clouds.nebius.vpc import Vpc, addresses
from gpufleet.clouds.quota import QuotaReport
from gpufleet.clouds.reading import require
from gpufleet.spec.machine import MachineType
from gpufleet.spec.provider import ProviderArgs
from gpufleet.spec.traits import cloud_traits


class Nebius(Cloud):
    traits = cloud_traits("nebius")

    nodes: vms.Vms
    disks: storage.Volumes
    filesystems: storage.Volumes

    def __init__(self, api: Api, project: Project) -> None:
        # A project belongs to one region, so requests never name a location.
        self.project, self._region = project.metadata.id, project.spec.region
        require("Nebius's project", id=self.project, region=self._region)
        self.api = api
        self.vpc = Vpc(api, self.project, self._region)
        self._capacity = Capacity(api, project)
        self.nodes = vms.Vms(api, self.project)
        self.partitions = vms.gpu_clusters(api, self.project)
        self.racks = vms.nvl_groups(api, self.project)
        self.disks = storage.disks(api, self.project, self._region)
        self.filesystems = storage.filesystems(api, self.project, self._region)
        self.addresses = addresses(api, self.project)
        self.network_collections = [self.vpc.networks, self.vpc.subnets, self.vpc.groups, self.vpc.rules]

    @classmethod
    async def connect(cls, project: str | None, settings: ProviderArgs) -> Self:
        login = await find_login(settings)
        project = project or login.project
        if "project-" not in project:
            raise CloudError(
                f"cloud.project: give the Nebius project's id, like project-e00abc, here, in {PROJECT_ENV} or as the "
                f"profile's parent-id{f' (not {project!r})' if project else ''}. The project decides the region"
            )
        api = Api(login)
        try:
            return cls(api, await api.get(ProjectServiceClient(api.sdk).get, GetProjectRequest(id=project)))
        except BaseException as error:
            await api.close()
            if isinstance(error, ForbiddenError | NotFoundError):
                raise CloudError(
                    f"the Nebius credentials from {login.source} cannot see project {project!r}: "
                    "use an account that is an editor of it"
                ) from None
            raise

    async def close(self) -> None:
        await self.api.close()

    async def start(self, node: Node, key: str) -> Poll:
        return await self.nodes.change("Start", key, id=node.id)

    async def stop(self, node: Node, key: str) -> Poll:
        return await self.nodes.change("Stop", key, id=node.id)

    async def report_bad_host(self, node: Node, reason: str) -> None:
        await hosts.set_unhealthy(self.api, node, reason)

    async def set_security_group(self, node: Node, group: str, key: str) -> None:
        await self.nodes.set_security_group(node, group, key)

    async def attach(self, node: Node, volumes: Sequence[Disk], key: str) -> None:
        await self.nodes.attach(node, volumes, key)

    async def detach(self, node: Node, volume_ids: Sequence[str], key: str) -> None:
        await self.nodes.detach(node, volume_ids, key)

    async def check_service_account(self, account: str) -> None:
        # Imported here, so that other clusters' previews do not load the package.
        from nebius.api.nebius.iam.v1 import GetServiceAccountRequest, ServiceAccountServiceClient

        remedy = "`nebius iam service-account list` shows the ids, which look like serviceaccount-e00abc"
        if not account.startswith("serviceaccount-"):
            raise CloudError(f"service_account: {account!r} is not an id: {remedy}")
        try:
            await self.api.get(ServiceAccountServiceClient(self.api.sdk).get, GetServiceAccountRequest(id=account))
        except NotFoundError:
            raise CloudError(f"service_account: Nebius has no {account!r}: {remedy}") from None
        except ForbiddenError:
            # Reading an account and using it are separate permissions.
            return

    async def grow(self, disk: Disk, size_gib: int, key: str) -> Poll:
        volumes = self.filesystems if disk.fstype == "virtiofs" else self.disks
        volume = await volumes.get(disk.id)
        require(f"Nebius's volume {disk.id}", spec=volume.HasField("spec"))
        volume.spec.size_gibibytes = size_gib
        return await volumes.update(volume, key)

    async def fabrics(self) -> list[Fabric]:
        return await self._capacity.fabrics()

    async def stock(self, machine: MachineType, purchase: Purchase) -> list[Stock]:
        return await self._capacity.stock(machine, purchase)

    async def quotas(self, demands: Sequence[Demand]) -> QuotaReport:
        return await read_quotas(self.api, self._capacity, demands)

    async def image(self, reference: str, location: str) -> str:
        return await storage.pin_image(self.api, self.project, self._region, reference)

    async def subnet(self, subnet_id: str) -> Subnet:
        return await self.vpc.subnet(subnet_id)

    def network_parts(self, location: str, existing: Subnet | None) -> list[list[NetworkPart]]:
        return self.vpc.parts(existing)

    def rules(self, network: Network) -> Collection[CloudObject, RuleRequest]:
        assert network.security_group
        return self.vpc.inbound_rules(network.security_group)
