"""What `dcgmi diag -j` prints, in the layouts of DCGM 3.3 and 4. The numbers are those of its dcgm_errors.h."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpufleet_sandbox.fabric.model import Fabric

TESTS = {"memory": ("Hardware", "GPU Memory"), "pcie": ("Integration", "PCIe")}
"""Each with its category, and its name in DCGM 3."""
ERROR_FOUND, ISOLATE, ALREADY_RUNNING, KILLED = 226, 205, 217, 203
_SOFTWARE_TESTS = ("Denylist", "NVML Library", "CUDA Main Library", "Persistence Mode", "Page Retirement/Row Remap")
_ISOLATE_SEVERITY = 2


@dataclass(frozen=True)
class _Result:
    status: str = "Pass"
    error: Mapping[str, Any] = field(default_factory=dict)
    info: str = ""


def hangs(fabric: Fabric, node: str, test: str) -> bool:
    return fabric.host(node).hung_driver or (test == "pcie" and bool(fabric.faults(node, "hung-dcgm")))


def runtime_error(version: str, status: int, text: str) -> str:
    message = f"Error: Unable to complete diagnostic for entities *,cpu:*. Return: ({status - 256}) : {text}\n"
    return _styled({_title(version): {"runtime_error": message, "version": version}})


def diag_report(fabric: Fabric, node: str, test: str, version: str, *, in_use: bool = False) -> tuple[int, str]:
    """Return the exit status and the output. The software tests run before any other."""
    gpus = [gpu.index for gpu in fabric.host(node).gpus]
    software = {gpu: _software(fabric, node, gpu) for gpu in gpus}
    results = {gpu: _hardware(fabric, node, gpu, test, in_use=in_use) for gpu in gpus}
    category, old_name = TESTS[test]
    if version.startswith("3."):
        deployment = [_old_software(name, software) for name in _SOFTWARE_TESTS]
        entry = {"name": old_name, "results": [_old_result(gpu, each, "warning") for gpu, each in results.items()]}
        about: dict[str, Any] = {"version": version}
    else:
        deployment, entry = [_new_test("software", software)], _new_test(test, results)
        about = {"metadata": {"version": version}}
    categories = [{"category": "Deployment", "tests": deployment}, {"category": category, "tests": [entry]}]
    severities = [each.error["error_severity"] for each in (*software.values(), *results.values()) if each.error]
    status = ISOLATE if _ISOLATE_SEVERITY in severities else ERROR_FOUND if severities else 0
    return status, _styled({_title(version): {"test_categories": categories}} | about)


def _software(fabric: Fabric, node: str, gpu: int) -> _Result:
    if fabric.faults(node, "no-persistence"):
        return _failure(29, 5, 8, f"Persistence mode for GPU {gpu} is disabled.")
    return _Result()


def _hardware(fabric: Fabric, node: str, gpu: int, test: str, *, in_use: bool) -> _Result:
    host = fabric.host(node)

    def has(*kinds: str) -> bool:
        slots = fabric.nodes[node].board.gpus
        return any(fault.index % slots == host.gpus[gpu].slot for fault in fabric.faults(node, *kinds))

    # DCGM skips what its table of models does not allow. The cards without NVLink stand for those.
    if test == "memory" and not host.model.nvlinks:
        return _Result("Skip", info="The Memory test is skipped for this GPU.")
    if test == "memory" and (in_use or host.gpus[gpu].busy):
        return _failure(56, 4, 8, f"Couldn't allocate at least 75.0% of GPU memory on GPU {gpu}")
    if test == "memory" and has("bad-gpu-memory"):
        return _failure(58, 2, 10, f"A memory mismatch was detected on GPU {gpu}.")
    if test == "pcie" and has("slow-host-link"):
        return _failure(30, 4, 13, f"Bandwidth of GPU {gpu} in direction Host to GPU is under the minimum.")
    return _Result()


def _failure(code: int, severity: int, category: int, text: str) -> _Result:
    """DCGM prints `Fail` for its warnings too."""
    return _Result("Fail", {"error_category": category, "error_id": code, "error_severity": severity, "text": text})


def _warnings(results: list[_Result], key: str) -> dict[str, Any]:
    errors = [{key if name == "text" else name: value for name, value in each.error.items()} for each in results]
    return {"warnings": list(filter(None, errors))} if any(errors) else {}


def _old_result(gpu: int, result: _Result, key: str) -> dict[str, Any]:
    info = {"info": result.info} if result.info else {}
    return {"gpu_id": str(gpu), "status": result.status} | info | _warnings([result], key)


def _old_software(name: str, software: Mapping[int, _Result]) -> dict[str, Any]:
    """It has one result for all GPUs, and another key for the text."""
    failed = [(gpu, each) for gpu, each in software.items() if each.error and name == "Persistence Mode"]
    return {"name": name, "results": [_old_result(*failed[0], "warnings") if failed else {"status": "Pass"}]}


def _new_test(name: str, results: Mapping[int, _Result]) -> dict[str, Any]:
    entries = [
        {"entity_group": "GPU", "entity_group_id": 1, "entity_id": gpu, "status": each.status}
        | ({"info": [each.info]} if each.info else {})
        | _warnings([each], "warning")
        for gpu, each in results.items()
    ]
    overall = min((each.status for each in results.values()), default="Skip")
    summary = {"status": overall} | _warnings(list(results.values()), "warning")
    return {"name": name, "results": entries, "test_summary": summary}


def _title(version: str) -> str:
    return "DCGM GPU Diagnostic" if version.startswith("3.") else "DCGM Diagnostic"


def _styled(report: Mapping[str, Any]) -> str:
    return json.dumps(report, indent="\t", separators=(",", " : "), sort_keys=True) + "\n"
