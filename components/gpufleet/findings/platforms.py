"""Fits a finding's words to hardware other than NVIDIA GPUs on InfiniBand."""

import re
from collections.abc import Collection
from typing import Literal, get_args

from gpufleet.findings.codes import codes, remedy_of
from gpufleet.findings.model import Finding

Platform = Literal["job", "rack", "efa", "tcpxo", "roce", "amd"]
"""Each is also the name of a remedy's variant in codes.toml, and the first that has one wins. `job` is a job's log."""

_WORDS: dict[Platform, dict[str, str]] = {
    "amd": {
        "nvidia-smi -L": "amd-smi list",
        "nvidia-smi": "amd-smi",
        "NVIDIA driver": "amdgpu driver",
        "nccl.conf": "rccl.conf",
        "nccl-tests": "rccl-tests",
        "NVLink": "XGMI link",
        "CUDA": "HIP",
    },
    "efa": {"ibstat": "fi_info -p efa", "InfiniBand or RoCE": "EFA", "InfiniBand": "EFA"},
    "roce": {"InfiniBand peer": "RoCE peer", "InfiniBand transfer": "RoCE transfer", "not InfiniBand": "not RoCE"},
    "tcpxo": {"not InfiniBand": "not TCPXO"},
}


def for_platforms(finding: Finding, platforms: Collection[Platform]) -> Finding:
    message, remedy = finding.message, finding.remedy
    for platform in filter(platforms.__contains__, get_args(Platform)):
        if platform in codes()[finding.code].variants and remedy == remedy_of(finding.code):
            remedy = remedy_of(finding.code, platform)
        message, remedy = reworded(message, platform), reworded(remedy, platform)
    return finding.model_copy(update={"message": message, "remedy": remedy}) if platforms else finding


def reworded(text: str, platform: Platform) -> str:
    """Replaces whole words only, so a host name that holds one stays as it is."""
    words = _WORDS.get(platform)
    return re.sub(rf"(?<![\w./-])({'|'.join(words)})(?![-/])", lambda found: words[found[1]], text) if words else text
