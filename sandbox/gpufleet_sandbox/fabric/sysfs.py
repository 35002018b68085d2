"""A node's /sys: its PCI tree, its RDMA devices and its driver's modules."""

from dataclasses import dataclass, field

from gpufleet_sandbox.boards.pci import Nic, Slot
from gpufleet_sandbox.fabric.host import LOST, Host, Port

_GIGATRANSFERS = {1: 2.5, 2: 5.0, 3: 8.0, 4: 16.0, 5: 32.0, 6: 64.0}
_NVIDIA, _MELLANOX, _BROADCOM, _AMD, _AMAZON = "0x10de", "0x15b3", "0x1000", "0x1002", "0x1d0f"
TRAINING_PID = 7300
FIRST_KFD_NODE = 2
"""The CPUs come before the GPUs."""
_PENSANDO = "0x1dd8"
_ADAPTERS = {
    "MT4123": ("ConnectX-6 VPI adapter card", "0x101b", 4),
    "MT4125": ("ConnectX-6 Dx EN adapter card", "0x101d", 4),
    "MT4126": ("", "0x101e", 5),
    "MT4129": ("NVIDIA ConnectX-7 adapter card", "0x1021", 5),
    "Pollara": ("", "0x1003", 5),
    "EFA": ("", "0xefa1", 5),
    "MT41692": ("NVIDIA BlueField-3 DPU", "0xa2dc", 5),
}


@dataclass
class Tree:
    """Files and links, keyed by their path under /sys."""

    files: dict[str, str] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    """Each target is also a path under /sys."""
    root_only: dict[str, bytes] = field(default_factory=dict)
    gids: dict[str, int] = field(default_factory=dict)
    """The files that differ between identical nodes, each with the position of its NIC."""


def sysfs_tree(host: Host) -> Tree:
    tree = Tree()
    tree.files["class/dmi/id/product_name"] = f"{host.product_name}\n"
    if host.gpus:
        tree.files[f"module/{'amdgpu' if host.model.amd else 'nvidia'}/version"] = f"{host.driver}\n"
    if host.peermem and not host.model.amd:
        tree.files["module/nvidia_peermem/version"] = f"{host.driver}\n"
    generation, present = host.model.pcie_generation, {gpu.slot: gpu for gpu in host.gpus}
    for number, place in enumerate(host.layout.gpus):
        gpu = present.get(number)
        # A device that is off the bus stays listed, and its registers read as all ones.
        link = (gpu.pcie_width, host.model.link_generation(busy=gpu.busy)) if gpu and gpu.error != LOST else (63, 0)
        kind = {"class": "0x120000", "vendor": _AMD} if host.model.amd else {"class": "0x030200", "vendor": _NVIDIA}
        _add(tree, place, kind | _link(*link, generation))
    if host.model.amd:
        tree.files |= _kfd(host)
    for place in host.nvswitches:
        _add(tree, place, {"class": "0x068000", "vendor": _NVIDIA})
    for port in host.ports:
        _add_port(tree, port)
    return tree


def _kfd(host: Host) -> dict[str, str]:
    """Return the files of AMD's compute driver. A monitoring agent has every GPU open, with no memory."""
    files = {f"topology/nodes/{node}/properties": "cpu_cores_count 112\nsimd_count 0" for node in range(FIRST_KFD_NODE)}
    for gpu in host.gpus:
        location = int(gpu.address[5:7], 16) << 8
        properties = f"cpu_cores_count 0\nsimd_count 1216\nlocation_id {location}\ndomain 0"
        files[f"topology/nodes/{FIRST_KFD_NODE + gpu.index}/properties"] = properties
        files[f"proc/2140/vram_{4000 + gpu.slot}"] = "0"
        if gpu.busy:
            files[f"proc/{TRAINING_PID + gpu.index}/vram_{4000 + gpu.slot}"] = str(150 * 2**30)
    return {f"class/kfd/kfd/{name}": f"{text}\n" for name, text in files.items()}


def _link(width: int, generation: int, best: int) -> dict[str, str]:
    def speed(number: int) -> str:
        return f"{_GIGATRANSFERS[number]} GT/s PCIe" if number else "Unknown"

    return {
        "current_link_width": str(width),
        "max_link_width": "16",
        "current_link_speed": speed(generation),
        "max_link_speed": speed(best),
    }


def _add(tree: Tree, place: Slot, values: dict[str, str]) -> str:
    """Add a PCI device and the bridges above it, and return the device's folder."""
    folder = f"devices/pci{place.path[0].rpartition(':')[0]}"
    for address in place.path:
        folder += f"/{address}"
        own = values if address == place.address else {"class": "0x060400", "vendor": _BROADCOM}
        tree.files |= {f"{folder}/{name}": f"{text}\n" for name, text in (own | {"numa_node": place.numa}).items()}
        tree.links[f"bus/pci/devices/{address}"] = folder
    return folder


def _add_port(tree: Tree, port: Port) -> None:
    nic = port.nic
    _, device_id, generation = _ADAPTERS[nic.hca_type]
    link = _link(0, 0, generation) if nic.virtual else _link(port.pcie_width, generation, generation)
    identity = {"class": "0x020700" if nic.infiniband else "0x020000", "device": device_id}
    vendor = _AMAZON if nic.efa else _PENSANDO if nic.pollara else _MELLANOX
    function = _add(tree, nic.slot, identity | {"vendor": vendor} | link)
    tree.files |= {f"{function}/{name}": f"{value}\n" for name, value in port.interface_files().items()}
    if not (nic.virtual or nic.efa):
        tree.root_only[f"{function}/vpd"] = _product_data(nic)
    folder = f"{function}/infiniband/{port.device}"
    tree.links |= {f"class/infiniband/{port.device}": folder, f"{folder}/device": function}
    tree.files |= {f"{folder}/{name}": text for name, text in port.files()}
    tree.gids[f"{folder}/ports/1/gids/0"] = port.position


def _product_data(nic: Nic) -> bytes:
    """Build a NIC's VPD: a name, then fields with two-letter keys. Only two of the four bridge functions get SW_MNG."""
    name = _ADAPTERS[nic.hca_type][0].encode()
    fields = {b"SN": b"MT0000000000", b"VA": b"MLX:MN=MLNX:CSKU=V2:UUID=V3:PCI=V0"}
    if nic.role == "bridge" and nic.device in ("mlx5_0", "mlx5_1"):
        fields[b"VA"] += b":SMDL=SW_MNG"
    body = b"".join(key + bytes([len(value)]) + value for key, value in fields.items())
    return b"\x82%b%b\x90%b%b\x78" % (len(name).to_bytes(2, "little"), name, len(body).to_bytes(2, "little"), body)
