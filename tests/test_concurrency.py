import asyncio
from contextlib import suppress

from gpufleet.concurrency import cancel_and_wait
from tests.model.loop import in_virtual_time


@in_virtual_time
async def test_a_task_is_cancelled_although_its_own_time_out_is_expiring():
    cleaned = []

    async def poll():
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(10):
                    try:
                        await asyncio.sleep(100)
                    finally:
                        await asyncio.sleep(3)
                        cleaned.append(True)

    task = asyncio.create_task(poll())
    await asyncio.sleep(11)
    await asyncio.wait([asyncio.create_task(cancel_and_wait([task]))], timeout=8)
    assert (task.cancelled(), cleaned) == (True, [True, True])
