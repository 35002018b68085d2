"""The interface for running bash on named nodes, whether over SSH, in pods, through Slurm or locally."""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Protocol

from gpufleet.concurrency import cancel_and_wait
from gpufleet.errors import Unreachable
from gpufleet.remote.kill_on_disconnect import kill_on_disconnect
from gpufleet.remote.launcher import Output

OnLine = Callable[[str], None]
Lines = AsyncIterable[str]
"""Input for a running script. Each line ends in a newline, and none is empty."""


@dataclass(frozen=True)
class Node:
    id: str | None = None
    """The VM's id in its cloud."""
    address: str | None = None
    """Where the other nodes reach it, if that is known."""


class Transport(Protocol):
    @property
    def nodes(self) -> Mapping[str, Node]:
        """By name, in the cluster's order."""

    async def stream(self, node: str, script: str, on_line: OnLine, lines: Lines | None = None) -> int:
        """Runs the script and returns its status. Raises Unreachable if the node is lost.

        `lines` go to the script's descriptor 3 as they come. Cancelling the call, or losing the connection, closes it.
        A cancelled call then waits briefly for the script to clean up.
        """

    async def attach(self, node: str, command: Sequence[str]) -> int:
        """Runs a command on the user's own terminal, and returns its status."""


Routes = Mapping[str, tuple[Transport, str]]
"""For each name, the transport and its own name for the node."""


class Routed:
    """Combines the nodes of several transports into one transport, under new names."""

    def __init__(self, routes: Routes) -> None:
        self._routes = routes
        self.nodes = {name: transport.nodes[node] for name, (transport, node) in routes.items()}

    async def stream(self, node: str, script: str, on_line: OnLine, lines: Lines | None = None) -> int:
        transport, name = self._routes[node]
        return await transport.stream(name, script, on_line, lines)

    async def attach(self, node: str, command: Sequence[str]) -> int:
        transport, name = self._routes[node]
        return await transport.attach(name, command)


def with_routes(transport: Transport, more: Routes) -> Transport:
    return Routed({**{name: (transport, name) for name in transport.nodes}, **more})


@asynccontextmanager
async def sending(lines: Lines | None, send: Callable[[str], Awaitable[object] | None]) -> AsyncIterator[None]:
    """Sends the lines for as long as the block runs. The reader of the output is the one to report a lost script."""

    async def send_all(lines: Lines) -> None:
        async for line in lines:
            if sent := send(line):
                await sent

    senders = [asyncio.create_task(send_all(lines))] if lines else []
    try:
        yield
    finally:
        await cancel_and_wait(senders)


async def execute(transport: Transport, node: str, script: str, timeout: float) -> Output:
    output = await collect(
        node, lambda on_line: transport.stream(node, kill_on_disconnect(script, timeout), on_line), timeout
    )
    return replace(output, command=script)


async def collect(node: str, run: Callable[[OnLine], Awaitable[int]], timeout: float) -> Output:
    lines: list[str] = []
    started = time.monotonic()
    try:
        async with asyncio.timeout(timeout):
            status = await run(lines.append)
    except Unreachable as error:
        return Output("".join(lines), None, lost={node: str(error)})
    except TimeoutError:
        return Output("".join(lines), None, lost={} if lines else {node: f"{node} gave no answer in {timeout:g} s"})
    return Output("".join(lines), status, time.monotonic() - started)


def failure_reason(output: Output) -> str:
    if output.lost or output.status is None:
        # The last line of a script that was stopped is only how far it had come.
        return next(iter(output.lost.values()), "it timed out")
    return output.text.strip().rpartition("\n")[2] or f"it exited with status {output.status}"
