"""A Kubernetes API client that sends and returns plain JSON.

kubernetes-asyncio only reads the kubeconfig and sets up TLS. lightkube and kr8s are no substitute: both close a
command's standard input once it is written, and a pod must see it stay open to know that we are still connected.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from gpufleet.errors import GpufleetError, Unreachable

if TYPE_CHECKING:
    from aiohttp import ClientSession, ClientWebSocketResponse

Object = dict[str, Any]
LONGEST_KUBECONFIG = 1_000_000
_PAGE_SIZE = 500
_HEARTBEAT_SECONDS = 30
_retried = retry(
    retry=retry_if_exception_type(Unreachable), wait=wait_exponential(0.25), stop=stop_after_attempt(4), reraise=True
)


class ApiError(GpufleetError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@asynccontextmanager
async def connect(kubeconfig: str | bytes, folder: Path | None = None) -> AsyncIterator["Api"]:
    """Connects with the text of a kubeconfig, whose relative paths start at `folder`."""
    # These imports and aiohttp's take half a second, and most previews never connect.
    from kubernetes_asyncio.client import Configuration
    from kubernetes_asyncio.client.rest import RESTClientObject
    from kubernetes_asyncio.config import ConfigException, kube_config

    @contextmanager
    def loading() -> Iterator[None]:
        try:
            with _kubeconfig_errors():
                yield
        except ConfigException as error:
            raise GpufleetError(f"kubeconfig: {error}") from None
        finally:
            # The client leaves keys on disk until a clean exit, which the engine does not give a plugin.
            kube_config._cleanup_temp_files()

    async def log_in_again() -> None:
        with loading():
            await loader.load_and_set(configuration)

    configuration = Configuration()
    # No limit, since each running command holds a connection.
    configuration.connection_pool_maxsize = 0
    with loading():
        loader = kube_config.KubeConfigLoader(_parse(kubeconfig), config_base_path=str(folder or ""))
        await loader.load_and_set(configuration)
        client = RESTClientObject(configuration)
    async with client.pool_manager as session:
        yield Api(session, configuration, log_in_again)


def connect_to(kubeconfig: str | Path) -> AbstractAsyncContextManager["Api"]:
    """Connects with a kubeconfig's text, or with its file."""
    if isinstance(kubeconfig, str):
        return connect(kubeconfig)
    try:
        with kubeconfig.open("rb") as file:
            return connect(file.read(LONGEST_KUBECONFIG + 1), folder=kubeconfig.parent)
    except OSError as error:
        raise GpufleetError(f"kubeconfig: cannot read {kubeconfig}: {error.strerror}.") from None


def server_of(kubeconfig: str) -> str:
    with _kubeconfig_errors():
        config = _parse(kubeconfig)
        contexts = {entry["name"]: entry["context"] for entry in config["contexts"]}
        clusters = {entry["name"]: entry["cluster"] for entry in config["clusters"]}
        return str(clusters[contexts[config["current-context"]]["cluster"]]["server"])


def _parse(kubeconfig: str | bytes) -> Object:
    config = yaml.safe_load(kubeconfig) if len(kubeconfig) <= LONGEST_KUBECONFIG else None
    if not isinstance(config, dict) or not config.get("clusters"):
        raise GpufleetError("kubeconfig: expected the text of a kubeconfig, with `clusters`, `users` and `contexts`")
    return config


@contextmanager
def _kubeconfig_errors() -> Iterator[None]:
    try:
        yield
    except (yaml.YAMLError, RecursionError) as error:
        # The parser's message would quote the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        where = f", at line {mark.line + 1}: look for a tab, a stray character or wrong indentation" if mark else ""
        raise GpufleetError(f"kubeconfig: it is not valid YAML{where}") from None
    except (OSError, ValueError) as error:
        raise GpufleetError(f"kubeconfig: {error}") from None
    except (LookupError, TypeError, AttributeError):
        raise GpufleetError("kubeconfig: its current context does not lead to a cluster and a user") from None


class Api:
    """Methods raise Unreachable when the server does not answer, and ApiError when it refuses."""

    def __init__(
        self, session: "ClientSession", configuration: Any, log_in_again: Callable[[], Awaitable[None]]
    ) -> None:
        from aiohttp import ClientTimeout

        self._session, self._configuration, self._log_in_again = session, configuration, log_in_again
        self._timeout = ClientTimeout(total=90, sock_connect=10)
        self.server = str(configuration.host).rstrip("/")

    @_retried
    async def get(self, path: str, **query: str | int) -> Any:
        """Returns None if the object does not exist."""
        return await self._call("GET", path, params=query)

    async def items(
        self, path: str, labels: Mapping[str, str] | None = None, fields: Mapping[str, str] | None = None
    ) -> list[Object]:
        query: dict[str, str | int] = {
            "limit": _PAGE_SIZE,
            "fieldSelector": _selector(fields),
            "labelSelector": _selector(labels),
        }
        found: list[Object] = []
        while page := await self.get(path, **query):
            found += page["items"]
            if not page["metadata"].get("continue"):
                break
            query["continue"] = page["metadata"]["continue"]
        return found

    async def create(self, path: str, body: Object) -> Any:
        return await self._call("POST", path, json=body)

    @_retried
    async def patch(self, path: str, changes: Object) -> Any:
        """Applies a merge patch. Returns None if the object does not exist."""
        return await self._call("PATCH", path, json=changes)

    @_retried
    async def delete(self, path: str, labels: Mapping[str, str] | None = None) -> None:
        await self._call("DELETE", path, params={"labelSelector": _selector(labels)} if labels else None)

    async def execute(self, pod_path: str, command: Sequence[str], *, tty: bool = False) -> "ClientWebSocketResponse":
        """Starts a command in a pod. The first byte of each message is its channel."""
        query = [("stdin", "true"), ("stdout", "true"), ("tty", str(tty).lower())]
        query += [("command", word) for word in command]
        with self._network_errors():
            link: ClientWebSocketResponse = await self._session.ws_connect(
                f"{self.server}{pod_path}/exec",
                params=query,
                protocols=["v4.channel.k8s.io"],
                heartbeat=_HEARTBEAT_SECONDS,
                **self._options(),
            )
        return link

    async def _call(self, method: str, path: str, *, retried: bool = False, **request: Any) -> Any:
        options = self._options() | request
        options["headers"]["Content-Type"] = "application/merge-patch+json" if method == "PATCH" else "application/json"
        with self._network_errors():
            async with self._session.request(method, self.server + path, timeout=self._timeout, **options) as reply:
                is_json = reply.content_type == "application/json"
                body = await (reply.json() if is_json else reply.text(errors="replace"))
        if reply.ok:
            return body
        if reply.status == HTTPStatus.NOT_FOUND and method != "POST":
            return None
        if reply.status == HTTPStatus.UNAUTHORIZED and not retried:
            await self._log_in_again()
            return await self._call(method, path, retried=True, **request)
        reason = body.get("message") if isinstance(body, dict) else body[:200]
        if reply.status >= HTTPStatus.INTERNAL_SERVER_ERROR or (reply.status == 429 and method != "POST"):
            raise Unreachable(f"Kubernetes at {self.server} answered {reply.status}: {reason}")
        raise ApiError(f"Kubernetes at {self.server} refused {method} {path}: {reason}", reply.status)

    def _options(self) -> dict[str, Any]:
        configuration = self._configuration
        token = configuration.api_key.get("BearerToken")
        return {
            "headers": {"Authorization": token} if token else {},
            "proxy": configuration.proxy,
            "server_hostname": configuration.tls_server_name,
        }

    @contextmanager
    def _network_errors(self) -> Iterator[None]:
        import aiohttp

        try:
            yield
        except aiohttp.WSServerHandshakeError as error:
            raise Unreachable(f"Kubernetes refused to run a command in the pod: HTTP {error.status}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unreachable(f"cannot reach Kubernetes at {self.server}: {str(error) or 'it timed out'}") from None


def _selector(labels: Mapping[str, str] | None) -> str:
    return ",".join(f"{key}={value}" for key, value in (labels or {}).items())


async def polls(seconds: float) -> AsyncIterator[float]:
    """Yields the elapsed time: immediately, then at growing intervals, and finally at the deadline."""
    clock = asyncio.get_running_loop().time
    started = clock()
    while True:
        passed = clock() - started
        yield passed
        if passed >= seconds:
            return
        await asyncio.sleep(min(0.2 + passed / 20, 5, seconds - passed))
