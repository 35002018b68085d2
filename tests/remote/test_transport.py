import asyncio

import pytest

from gpufleet.errors import Unreachable
from gpufleet.remote.transport import collect, failure_reason

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("printed", "ending", "reason"),
    [
        ("docker_said permission denied\n", "never", "it timed out"),
        ("", "never", "a gave no answer in 0.01 s"),
        ("first\n", "lost", "the connection broke"),
        ("first\nno such file\n", 2, "no such file"),
        ("", 2, "it exited with status 2"),
    ],
)
async def test_a_scripts_last_line_is_the_cause_only_if_it_ended(printed, ending, reason):
    async def run(on_line):
        for line in printed.splitlines(keepends=True):
            on_line(line)
        if ending == "lost":
            raise Unreachable("the connection broke")
        return await asyncio.Future() if ending == "never" else ending

    assert failure_reason(await collect("a", run, 0.01)) == reason
