"""Discovers what a node has for running work: GPUs, MPI and nccl-tests, NCCL's settings, and Docker."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from gpufleet.remote.containers.problems import NO_DOCKER, NO_TOOLKIT, PODMAN_WITHOUT_CDI, Problem, daemon_problem
from gpufleet.remote.mpi.tools import FIND_TOOLS, Tools
from gpufleet.remote.nccl_settings import FIND_CONF, IS_AMD

AMD = "AMD"
GPUS_AND_TOOLS = f"""\
{FIND_TOOLS}\
timeout 20 nvidia-smi --query-gpu=index,name --format=csv,noheader 2>/dev/null | sed -n 's/^[0-9]*, /gpu /p'
if {IS_AMD}; then
  # A container cannot read the properties of a GPU that it was not given.
  grep -hs '^simd_count [1-9]' /sys/class/kfd/kfd/topology/nodes/*/properties | sed 's/.*/gpu {AMD}/'
fi
"""
"""The part of the discovery that also runs inside a container."""

_DOCKER = """\
has_docker() {
  if ! facts=$(timeout 20 "$@" info 2>&1); then
    grep -v '^sudo: ' <<<"$facts" | grep -iE 'error|cannot|denied|failed' | sed 's/^/docker_said /'
    return 1
  fi
  echo "docker $*"
  sed -En 's/^ *(Storage Driver|graphDriverName): /storage /p' <<<"$facts"
  cdi=$(grep -ls nvidia.com/gpu /etc/cdi/* /var/run/cdi/*)
  if [[ $facts == *buildahVersion* ]]; then
    # podman took --gpus and ignored it until version 5.
    access=${cdi:+cdi}
    echo "podman yes"
  elif [ -x "$(type -P nvidia-container-runtime-hook)" ] || grep -q '^ *Runtimes:.* nvidia' <<<"$facts"; then
    access=hook
  elif [[ $facts == *"CDI spec directories"* ]]; then
    access=${cdi:+cdi}
  fi
  echo "gpu_access ${access:-none}"
}
access=""
if [ -x "$(type -P docker)" ]; then echo "docker_said "; has_docker docker || has_docker sudo -n docker; fi
if [ -d /dev/infiniband ]; then echo infiniband yes; fi
if [ -d /dev/nvidia-caps-imex-channels ]; then echo imex yes; fi
"""

_SETTINGS = """\
if [ -f "$own_conf" ]; then echo "variable NCCL_CONF_FILE=$own_conf"; fi
for name in "${!NCCL_@}" "${!RCCL_@}"; do
  if [[ ${!name} != *$'\\n'* ]]; then echo "variable $name=${!name}"; fi
done
for file in "/etc/$conf" "$own_conf" /var/run/nvidia-topologyd/virtualTopology.xml; do
  if [ -f "$file" ]; then echo "file $file"; fi
done
{ grep -hs '' "/etc/$conf" "$own_conf"; env; } | while IFS='=' read -r name value; do
  if [[ $name == NCCL_* && -f ${value%$'\\r'} ]]; then echo "names $name=${value%$'\\r'}"; fi
done
"""

_ADDRESS = """\
if [ -z "$address" ]; then read -r _ _ address _ <<<"${SSH_CONNECTION-}"; fi
if [[ $address == *[!0-9.]* ]]; then
  # Debian gives a node's own name the address 127.0.1.1.
  read -r number _ < <(getent ahostsv4 "$address" 2>/dev/null | grep -v '^127\\.0\\.1\\.1 ')
  address=${number:-$address}
fi
echo "address $address"
PATH=$PATH:/usr/sbin:/sbin ip -o -4 addr 2>/dev/null | while read -r _ name _ network _; do
  if [ "${network%/*}" = "$address" ]; then echo "interface $name"; fi
done
"""

# These say where the node's own NCCL is installed, or where it writes, and would be wrong inside a container.
_HOST_ONLY = re.compile(r"NCCL_(VERSION|HOME|ROOT\w*|\w*DIR|(DEBUG|\w*DUMP)_FILE)")
_INPUT_FILE = re.compile(r"NCCL_(?!DEBUG_)\w+(?<!_DUMP)_FILE")


def nccl_input_files(env: Mapping[str, str]) -> list[str]:
    """Lists the files that these settings make NCCL read, which a container must be given."""
    paths = (path for name, path in env.items() if _INPUT_FILE.fullmatch(name) and path.startswith("/"))
    return list(dict.fromkeys(paths))


def discovery_script(address: str | None, nccl_env: Mapping[str, str] | None) -> str:
    """Returns the script whose output `read` parses. It also looks for the files that `nccl_env` names."""
    named = {name: value for name, value in (nccl_env or {}).items() if nccl_input_files({name: value})}
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in named.items())
    return f"address={shlex.quote(address or '')}\n{exports}{GPUS_AND_TOOLS}{_DOCKER}{FIND_CONF}{_SETTINGS}{_ADDRESS}"


@dataclass(frozen=True)
class NodeSoftware:
    tools: Tools | None
    lacks: str
    """Why no usable MPI and nccl-tests were found."""
    gpus: tuple[str, ...]
    docker: str | None
    """The command, which may need sudo."""
    docker_problem: Problem | None
    """Why it cannot run a container that has the node's GPUs."""
    cdi: bool
    """Whether a container gets the GPUs as CDI devices, and not by --gpus."""
    slow_storage: bool
    infiniband: bool
    settings_files: tuple[str, ...]
    """The files that NCCL reads."""
    variables: Mapping[str, str]
    """NCCL's variables in the node's environment."""
    address: str | None
    interface: str | None
    imex: bool = False
    """Whether it has the channels through which NVLink crosses nodes."""

    @classmethod
    def read(cls, text: str) -> Self:
        lines = re.findall(r"^(\w+) (.*)", text, re.MULTILINE)
        found = dict(lines)

        def every(wanted: str) -> list[str]:
            return [value for key, value in lines if key == wanted]

        def pairs(wanted: str) -> list[tuple[str, str]]:
            return [line.partition("=")[::2] for line in every(wanted)]

        files = [*every("file"), *(file for pair in pairs("names") for file in nccl_input_files(dict([pair])))]
        return cls(
            tools=Tools.read(found),
            lacks=found.get("lacks", "no nccl-tests was found"),
            gpus=tuple(every("gpu")),
            docker=found.get("docker"),
            docker_problem=_docker_problem(found, every("docker_said")),
            cdi=found.get("gpu_access") == "cdi",
            slow_storage=found.get("storage") == "vfs",
            infiniband="infiniband" in found,
            # A colon cannot be written in a mount.
            settings_files=tuple(file for file in dict.fromkeys(files) if re.fullmatch("/[^:]+", file)),
            variables={name: value for name, value in pairs("variable") if not _HOST_ONLY.fullmatch(name)},
            address=found.get("address") or None,
            interface=found.get("interface"),
            imex="imex" in found,
        )


def _docker_problem(found: Mapping[str, str], errors: list[str]) -> Problem | None:
    if "docker" not in found:
        return daemon_problem("\n".join(errors)) if errors else NO_DOCKER
    if found.get("gpu", AMD) != AMD and found.get("gpu_access") == "none":
        return PODMAN_WITHOUT_CDI if "podman" in found else NO_TOOLKIT
    return None
