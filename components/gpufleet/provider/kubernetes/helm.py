"""Lets `pulumi up` resume after it was killed during a Helm install or upgrade.

Helm refuses to install over a pending or deployed release, even one that never reached Pulumi's state, but it does
take over a failed one. So `prepare` marks such a release as failed, and `confirm` annotates one that Pulumi recorded.

An unfinished revision does not carry our description yet. So the number that our revision will get is first saved in a
ConfigMap, and an unfinished revision with any other number is someone else's.
"""

import base64
import gzip
import json
from contextlib import suppress

from gpufleet.clouds.context import Context
from gpufleet.errors import GpufleetError, Unreachable
from gpufleet.kube.api import Api, ApiError, Object, connect
from gpufleet.kube.nodes import list_nodes
from gpufleet.provider.kubernetes.gpus.job_guard import refuse_to_end_jobs
from gpufleet.provider.kubernetes.kubeconfig import CONFIG_MAPS
from gpufleet.state.base import approval_code, digest
from gpufleet.state.functions import ReleaseArguments, ReleaseResult

RECORDED = "gpufleet/recorded"
WAS_DEPLOYED = "gpufleet/was-deployed"
BEGUN = "gpufleet/begun"
"""Marks an unfinished revision as ours, even after the ConfigMap has moved on to the next number."""


class Revision:
    """The Secret in which Helm keeps one revision of a release."""

    def __init__(self, api: Api, secret: Object, our_description: str) -> None:
        self._api = api
        self._path = "/api/v1/namespaces/{namespace}/secrets/{name}".format(**secret["metadata"])
        self._release = json.loads(gzip.decompress(base64.b64decode(base64.b64decode(secret["data"]["release"]))))
        self._values: Object = self._release.get("config") or {}
        self.annotations: dict[str, str] = secret["metadata"].get("annotations", {})
        self.number = int(secret["metadata"]["labels"]["version"])
        self.status: str = self._release["info"]["status"]
        self.has_our_description: bool = self._release["info"].get("description") == our_description

    @property
    def is_unrecorded(self) -> bool:
        """Whether Helm has finished this revision of ours without Pulumi having confirmed it."""
        finished = self.status == "deployed" or WAS_DEPLOYED in self.annotations
        return finished and self.has_our_description and RECORDED not in self.annotations

    def is_as_wanted(self, arguments: ReleaseArguments) -> bool:
        return self.status == "deployed" and self._has_version(arguments) and self._values == _values(arguments)

    def has_another_driver(self, arguments: ReleaseArguments) -> bool:
        """Returns whether the GPU Operator would load the driver again. A new chart's driver manager makes it, too."""
        driver = self._values.get("driver") or {}
        is_same = self._has_version(arguments) and driver == _values(arguments).get("driver")
        return bool(driver.get("enabled")) and not is_same

    def _has_version(self, arguments: ReleaseArguments) -> bool:
        version: str = self._release.get("chart", {}).get("metadata", {}).get("version", "")
        return (arguments.get("version") or version).removeprefix("v") == version.removeprefix("v")

    async def edit(self, status: str, annotations: dict[str, str | None]) -> None:
        self._release["info"]["status"] = status
        packed = base64.b64encode(base64.b64encode(gzip.compress(json.dumps(self._release).encode()))).decode()
        metadata = {"labels": {"status": status}, "annotations": annotations}
        await self._api.patch(self._path, {"metadata": metadata, "data": {"release": packed}})


def _values(arguments: ReleaseArguments) -> Object:
    return arguments.get("values") or {}


async def list_revisions(api: Api, arguments: ReleaseArguments) -> list[Revision]:
    """Lists the revisions of a release, oldest first."""
    labels = {"owner": "helm", "name": arguments["name"]}
    secrets = await api.items(f"/api/v1/namespaces/{arguments['namespace']}/secrets", labels=labels)
    return sorted((Revision(api, secret, arguments["description"]) for secret in secrets), key=lambda r: r.number)


async def prepare(context: Context, arguments: ReleaseArguments) -> ReleaseResult:
    # If the API is down or refuses, Helm itself says so.
    with suppress(ApiError, Unreachable):
        async with connect(arguments["kubeconfig"]) as api:
            await _prepare(context, api, arguments)
    return {"description": arguments["description"]}


async def _prepare(context: Context, api: Api, arguments: ReleaseArguments) -> None:
    release, config_map = "{namespace}/{name}".format(**arguments), _config_map_name(arguments)
    revisions, saved = await list_revisions(api, arguments), await api.get(f"{CONFIG_MAPS}/{config_map}")
    saved_number = saved["data"]["revision"] if saved else None
    ours = [each for each in revisions if each.has_our_description or str(each.number) == saved_number]
    is_installed = any(each.status != "uninstalled" for each in revisions)
    latest = revisions[-1] if revisions else None
    if latest and is_installed and not (ours or any(BEGUN in each.annotations for each in revisions)):
        if latest.status == "deployed":
            return
        raise GpufleetError(
            f"the Helm release {release} is {latest.status}, and this stack has no record of it, so it is left alone. "
            "If nobody needs it, run `helm uninstall`, and then `pulumi up` again."
        )
    running = [each for each in revisions if each.status == "deployed" or WAS_DEPLOYED in each.annotations]
    if running and running[-1].has_another_driver(arguments):
        driver = json.dumps(_values(arguments).get("driver"), sort_keys=True)
        code = approval_code("driver", release, arguments.get("version"), driver)
        await refuse_to_end_jobs(api, await list_nodes(api), "A new driver, or chart of the GPU Operator,", code)
    if not (latest and latest.is_as_wanted(arguments)):
        # A chart can change every node's driver, and if Helm then fails, no verdict follows.
        await context.session.withdraw_passes()
    if latest and latest.is_unrecorded:
        await latest.edit("failed", {WAS_DEPLOYED: "true"})
    elif latest and latest.status != "deployed" and latest in ours:
        await latest.edit("failed" if latest.status.startswith("pending") else latest.status, {BEGUN: "true"})
    elif latest and latest.status.startswith("pending"):
        context.messages.warn(
            f"the Helm release {release} is {latest.status}, which this stack did not begin, so it is left alone. "
            "If nobody is working on it, run `helm rollback`."
        )
        return
    data = {"data": {"revision": str(latest.number + 1 if latest else 1)}}
    if not await api.patch(f"{CONFIG_MAPS}/{config_map}", data):
        await api.create(CONFIG_MAPS, {"metadata": {"name": config_map}} | data)


async def confirm(context: Context, arguments: ReleaseArguments) -> ReleaseResult:
    """Marks the latest revision as recorded. If `prepare` had marked it failed needlessly, that is undone."""
    with suppress(GpufleetError):
        async with connect(arguments["kubeconfig"]) as api:
            if (revisions := await list_revisions(api, arguments)) and revisions[-1].is_unrecorded:
                await revisions[-1].edit("deployed", {RECORDED: "true", WAS_DEPLOYED: None})
            await api.delete(f"{CONFIG_MAPS}/{_config_map_name(arguments)}")
    return {"description": arguments["description"]}


def _config_map_name(arguments: ReleaseArguments) -> str:
    return f"gpufleet-helm-{digest(arguments['namespace'], arguments['name'], arguments['description'])}"
