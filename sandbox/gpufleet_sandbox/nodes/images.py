"""The container images in the sandbox's registry, which it knows by the last part of their names."""

import re
from dataclasses import replace

from gpufleet_sandbox.nodes.accounts import SYSTEM_PATH
from gpufleet_sandbox.nodes.files import Files
from gpufleet_sandbox.nodes.pytorch import CONDA, ROCM_PYTORCH, PyTorch
from gpufleet_sandbox.nodes.rootfs import AMD_SMI, HPCX, MPI, install_hpcx
from gpufleet_sandbox.nodes.support_files import STUB

_HPCX_VERSION = "2.21"
_WITH_HPCX = {
    "PATH": f"{MPI}/bin:{SYSTEM_PATH}",
    "LD_LIBRARY_PATH": f"{MPI}/lib:{HPCX}/nccl_rdma_sharp_plugin/lib",
    "OPAL_PREFIX": MPI,
}
_FIRST_NGC_WITH_CUDA_13 = "25.08"


def in_registry(image: str) -> bool:
    return repository_name(image) in ("nccl-tests", "torch", "pytorch", "training", "ubuntu", "cuda")


def repository_name(image: str) -> str:
    """Return an image's name without its registry, path, tag or digest."""
    return image.partition("@")[0].rpartition("/")[2].partition(":")[0]


def unpack(image: str, files: Files) -> dict[str, str]:
    """Install what the image has, and return its environment."""
    name, tag = repository_name(image), image.partition("@")[0].rpartition("/")[2].partition(":")[2]
    if name == "torch":
        # CoreWeave builds it on its nccl-tests.
        versions = re.search(r"cuda(\d+\.\d+).*-torch([\d.]+)", tag)
        built = PyTorch(versions[2], versions[1]) if versions else PyTorch()
        replace(built, folder="/usr/local/bin").install(files)
    if name in ("nccl-tests", "torch"):
        install_hpcx(files, _HPCX_VERSION, f"/opt/{'nccl_tests' if 'coreweave' in image else 'nccl-tests'}/build")
        return _WITH_HPCX
    if name == "pytorch" and "nvidia/" in image:
        install_hpcx(files, _HPCX_VERSION, "/usr/local/bin")
        PyTorch(cuda="13.0" if tag >= _FIRST_NGC_WITH_CUDA_13 else "12.8", folder="/usr/local/bin").install(files)
        return _WITH_HPCX
    if name == "pytorch" and "rocm/" in image:
        ROCM_PYTORCH.install(files)
        # PyTorch's .ci/docker/common/install_rocm.sh installs amd-smi-lib.
        files.link(AMD_SMI, STUB)
        return {"PATH": f"{CONDA}:{SYSTEM_PATH}"}
    if name in ("pytorch", "training"):
        cuda = re.search(r"cuda(\d+\.\d+)", tag)
        PyTorch(cuda=cuda[1] if cuda else PyTorch.cuda, verbs_library=name == "training").install(files)
        return {"PATH": f"{CONDA}:{SYSTEM_PATH}"}
    return {}
