"""Runs tasks concurrently, and lets each clean up when it is cancelled."""

import asyncio
import contextlib
from collections.abc import Awaitable, Collection, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


async def cancel_and_wait(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancels the tasks and waits for them to clean up, even if the caller is cancelled meanwhile."""
    tasks = list(tasks)
    try:
        await _cancel_until_done(tasks)
    except asyncio.CancelledError:
        with contextlib.suppress(asyncio.CancelledError):
            await _cancel_until_done(tasks)
        raise


async def _cancel_until_done(tasks: Collection[asyncio.Task[Any]]) -> None:
    """A task whose own time-out is expiring counts as cancelled, and then goes on. So it is looked at again."""
    while pending := [task for task in tasks if not task.done()]:
        for task in pending:
            if not task.cancelling():
                task.cancel()
        await asyncio.wait(pending, timeout=1)
    for task in tasks:
        # Or asyncio would log it.
        if not task.cancelled():
            task.exception()


async def run_concurrently(work: Iterable[Awaitable[T]]) -> list[T]:
    """Returns the results in order. Unlike `gather`, it lets every task end before an error or cancellation goes on."""
    tasks = [asyncio.ensure_future(item) for item in work]
    if not tasks:
        return []
    try:
        await asyncio.wait(tasks)
    finally:
        await cancel_and_wait(tasks)
    return [task.result() for task in tasks]
