import subprocess

import pytest

from gpufleet.remote.nccl_settings import nccl_exports


@pytest.mark.parametrize(("before", "after"), [("unlimited", "8192"), ("16384", "16384")])
def test_a_rank_never_has_an_unlimited_stack(before, after):
    script = f"ulimit -Ss {before} || exit 77\n{nccl_exports({}, {})}ulimit -s"
    done = subprocess.run(["bash", "-c", script], text=True, capture_output=True, check=False)
    if done.returncode == 77:
        pytest.skip("the hard limit is lower")
    assert done.stdout == f"{after}\n"
