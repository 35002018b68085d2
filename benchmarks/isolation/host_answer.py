"""What the host script would print on a node of the fabric model, without running bash."""

import json
import re
from dataclasses import replace
from functools import lru_cache

from gpufleet.health.hardware.smi import GPU_FIELDS, REMAP_FIELDS
from gpufleet_sandbox.fabric import Host, amd_smi, nvidia_smi
from gpufleet_sandbox.fabric.sysfs import sysfs_tree

UPTIME_SECONDS = 3600
Sections = dict[str, tuple[int, str]]


def host_answer(host: Host, hostname: str, reading: int, imex: tuple[int, str] = (127, "")) -> str:
    """`reading` is how often the node has been asked before."""
    alike = replace(host, gpus=tuple(replace(gpu, uuid=f"GPU-{gpu.index:06}") for gpu in host.gpus))
    return printed({"hostname": (0, hostname), "imex": imex}) + _answer(alike, reading)


@lru_cache
def _answer(host: Host, reading: int) -> str:
    """Without their serial numbers, most nodes are alike."""
    log = [line for _, line in host.kernel_log if host.kernel_log_readable]
    sections: Sections = {
        "simulated": (0, ""),
        "uptime": (0, f"{UPTIME_SECONDS}.0"),
        "memlock": (0, host.memlock),
        "hca": (0, ""),
        "topology": (1, ""),
        "machine": (0, host.product_name),
        **_sysfs(host),
        "kernel": (0, "\n".join([*log, f"lines read: {len(log)}"])),
    }
    if host.hung_driver:
        return f"{printed(sections)}@@ gpus\n"
    if host.model.amd:
        return printed(sections | _amd_sections(host))
    sections |= {
        "gpus": _query(host, "--query-gpu", list(GPU_FIELDS), reading),
        "processes": nvidia_smi(host, ["--query-compute-apps=pid,process_name", "--format=csv,noheader"]),
        "remapped": _query(host, "--query-remapped-rows", list(REMAP_FIELDS), reading),
        "nvlink": nvidia_smi(host, ["nvlink", "--status"]),
    }
    status, errors = nvidia_smi(host, ["nvlink", "-e"])
    return printed(sections | {"nvlink-errors": (status, re.sub(r".*Link [1-9].*: 0\n", "", errors))})


def printed(sections: Sections) -> str:
    return "".join(f"@@ {name}\n{body}\n@@ {status}\n" for name, (status, body) in sections.items())


def _sysfs(host: Host) -> Sections:
    tree = sysfs_tree(host)
    places = {f"bus/pci/devices/{gpu.address}": tree.links[f"bus/pci/devices/{gpu.address}"] for gpu in host.gpus}
    files = host.sysfs()
    for port in host.ports:
        link = f"class/infiniband/{port.device}"
        folder = places[f"{link}/device"] = tree.links[f"{tree.links[link]}/device"]
        for name in ("vendor", "current_link_width", "current_link_speed", *port.interface_files()):
            files[f"{link}/device/{name}"] = tree.files[f"{folder}/{name}"]
    paths = (f"/sys/{link} {tree.files[f'{to}/numa_node'].strip()} /sys/{to}\n" for link, to in places.items())
    versions = {path: files.get(path.replace("gids", "gid_attrs/types")) for path in files if "/gids/" in path}
    gids = (f"/sys/{path}:{files[path].strip()} {version}" for path, version in versions.items() if version)
    ports = (f"/sys/{path}:{text}" for path, text in files.items() if "/gid" not in path)
    index = f"index {1 if any(port.nic.pollara for port in host.ports) else 3}\n"
    return {"pci": (0, "".join(paths)), "ports": (0, "".join(ports)), "roce": (0, "".join([index, *gids]))}


def _amd_sections(host: Host) -> Sections:
    def answers(*commands: str) -> tuple[int, str]:
        asked = {line.split()[0]: amd_smi(host, [*line.split(), "--json"])[1] for line in commands}
        return 0, "\n".join(f"amd-smi {command}: {json.dumps(json.loads(text))}" for command, text in asked.items())

    return {
        "gpus": answers("list", "static --asic --bus --driver", "metric --pcie --ecc --ecc-blocks"),
        "processes": (0, "\n".join(f"{7300 + gpu.index}, python3" for gpu in host.gpus if gpu.busy)),
        "remapped": (0, ""),
        "nvlink": answers("topology --access --link-type"),
        "nvlink-errors": (0, ""),
    }


def _query(host: Host, option: str, fields: list[str], reading: int) -> tuple[int, str]:
    status, text = nvidia_smi(host, [f"{option}={','.join(fields)}", "--format=csv,noheader,nounits"], reading=reading)
    if unknown := re.match('Field "(.*)"', text):
        return _query(host, option, [field for field in fields if field != unknown[1]], reading)
    return status, f"fields: {','.join(fields)}\n{text}"
