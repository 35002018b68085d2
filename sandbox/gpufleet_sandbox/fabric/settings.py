"""How NCCL interprets its variables."""

from collections.abc import Callable, Mapping

from gpufleet_sandbox.boards.topology import DEFAULT_FILE
from gpufleet_sandbox.fabric.host import Host, Node
from gpufleet_sandbox.fabric.runs import Settings


def nccl_variables(conf: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Merge nccl.conf under the environment. As in NCCL, nothing is trimmed or unquoted, and the first value wins."""
    variables = dict(environment)
    for line in conf.split("\n"):
        key, equals, value = line.partition("=")
        if equals and not key.startswith("#"):
            variables.setdefault(key, value)
    return variables


def uses_ring(variables: Mapping[str, str]) -> bool:
    return variables.get("NCCL_ALGO", "").lower() == "ring" or variables.get("NCCL_NVLS_ENABLE") == "0"


def uses_pxn(variables: Mapping[str, str]) -> bool | None:
    return variables["NCCL_PXN_DISABLE"] == "0" if "NCCL_PXN_DISABLE" in variables else None


def read_settings(
    node: Node,
    host: Host,
    variables: Mapping[str, str],
    *,
    read: Callable[[str], str | None],
    hpcx: str | None,
    verbs: bool,
    memlock: str,
) -> Settings:
    """Interpret one rank's variables.

    `read` opens a file as the rank would, and `verbs` is whether it sees RDMA devices.
    """
    logged = ("NCCL_SOCKET_IFNAME", "NCCL_TOPO_FILE", "NCCL_ALGO", "NCCL_MNNVL_ENABLE")
    notes = [f"{name} set by environment to {variables[name]}" for name in logged if name in variables]
    if "NCCL_IB_HCA" in variables:
        notes.append(f"NCCL_IB_HCA set to {variables['NCCL_IB_HCA']}")
    topology_file = variables.get("NCCL_TOPO_FILE")
    topology = read(topology_file or DEFAULT_FILE)
    if topology_file and topology is None:
        notes.append(f"Could not open XML topology file {topology_file} : No such file or directory")

    hides_pcie = node.board.topology_file is not None
    plugin = hpcx is not None and variables.get("NCCL_IBEXT_DISABLE") != "1"
    plugin = plugin and variables.get("NCCL_NET_PLUGIN") != "none" and variables.get("NCCL_NET", "").upper() != "IB"
    old_plugin = plugin and hpcx is not None and tuple(map(int, hpcx.split(".")[:2])) < (2, 18)
    network = variables.get("NCCL_NET", "").lower()
    rdma = verbs and variables.get("NCCL_IB_DISABLE") != "1" and network != "socket"
    devices = tuple(port.device for port in host.ports if _matches_list(port.device, variables.get("NCCL_IB_HCA", "")))
    gdr_off = variables.get("NCCL_NET_GDR_LEVEL", "").upper() in ("0", "LOC")
    interfaces = variables.get("NCCL_SOCKET_IFNAME", "")
    return Settings(
        devices=devices if rdma else (),
        gpudirect=not gdr_off,
        topology=topology or "",
        merged_nics=hides_pcie and not host.model.amd and (old_plugin or variables.get("NCCL_IB_MERGE_VFS") != "0"),
        plugin=plugin,
        memlock=memlock == "unlimited",
        interface_found=_matches_list(node.interface, interfaces),
        sockets_allowed=network in ("", "socket"),
        notes=tuple(notes),
        rack_nvlink=variables.get("NCCL_MNNVL_ENABLE") != "0",
        gid_index=int(index) if (index := variables.get("NCCL_IB_GID_INDEX", "")).isdecimal() else None,
        pxn=uses_pxn(variables),
    )


def _matches_list(name: str, selection: str) -> bool:
    """Match a name against an NCCL list.

    A leading `^` excludes. Entries are prefixes unless the list starts with `=`, so `mlx5_1` also matches `mlx5_10`.
    """
    exclude, selection = selection.startswith("^"), selection.removeprefix("^")
    exact, selection = selection.startswith("="), selection.removeprefix("=")
    entries = [entry.partition(":") for entry in selection.split(",") if entry]
    found = any(
        (name == prefix if exact else name.startswith(prefix)) and port in ("", "1") for prefix, _, port in entries
    )
    return not entries or found != exclude
