"""Builds the Open MPI command line.

mpirun normally starts its daemons by SSH from node to node. Here its "ssh" is `echo`: it prints each daemon's command,
and the launcher runs that on the right node. So nodes need no keys for each other, and containers no sshd.
"""

import re
import shlex
from collections.abc import Collection, Mapping

from gpufleet.remote.launcher import Job
from gpufleet.remote.mpi.tools import Tools
from gpufleet.remote.nccl_settings import FIND_CONF, NOISE, nccl_exports

_START = "gpufleet-start"
_PEER = "gpufleet-peer-"
_DAEMON_REQUEST = re.compile(rf"{_START} {_PEER}(\d+) (.+)", re.DOTALL)

# A site's MPI settings are made for its own jobs. With ours they clash, or they label or redirect the output.
_UNSET_SITE_SETTINGS = """\
unset "${!OMPI_MCA_@}" "${!PRTE_MCA_@}" OMPIHOME
export OMPI_MCA_mca_base_param_files=none
"""
# mpirun keeps a socket for each node. Before starting a daemon it closes every descriptor up to this limit, one by one,
# and some containers allow a thousand million.
_OPEN_FILES = "ulimit -Sn 65536 2>/dev/null || ulimit -Sn hard\n"
# Open MPI 5's mpirun reads ~/.openmpi all the same, and hands what it finds to every rank.
_HIDE_HOME = f"""\
{FIND_CONF}\
export NCCL_CONF_FILE=$own_conf CUDA_CACHE_PATH=${{CUDA_CACHE_PATH:-$HOME/.nv/ComputeCache}}
export HOME=/nonexistent
"""


def prelude(job: Job, node: str, tools: Tools, env: Mapping[str, str]) -> str:
    """Returns the script that sets up the environment of mpirun or a daemon, which the node's ranks inherit."""
    return _UNSET_SITE_SETTINGS + nccl_exports(env, job.env_on(node)) + tools.prelude


def mpirun_script(job: Job, tools: Tools, interfaces: Collection[str]) -> str:
    """Returns the script for the job's first node. `interfaces` are those that connect the nodes, if known."""
    labels = ["localhost", *(f"{_PEER}{index}" for index in range(1, len(job.nodes)))]
    # These are Open MPI 4's names, which version 5 accepts too.
    parameters = {
        "plm_rsh_agent": f"echo {_START}",
        "plm_rsh_no_tree_spawn": "1",
        "if_base_do_not_resolve": "1",
        # MPI only bootstraps the ranks. Over TCP it is not affected by the faults that NCCL should find.
        "pml": "ob1",
        "btl": "self,tcp",
        "coll": "^hcoll,ucc",
        "osc": "^ucx",
        # Builds normally set these in their settings files, which we do not let MPI read.
        "mca_base_component_show_load_errors": "0",
        "opal_warn_on_missing_libcuda": "0",
    }
    if len(job.nodes) == 1:
        # Not for `oob` as well: Open MPI 5 will not use loopback for that while there is another interface.
        parameters["btl_tcp_if_include"] = "lo"
    elif interfaces:
        parameters |= {f"{layer}_tcp_if_include": ",".join(sorted(interfaces)) for layer in ("oob", "btl")}
    else:
        # Every node's docker0 has the same address.
        parameters |= {f"{layer}_tcp_if_exclude": "lo,docker0" for layer in ("oob", "btl")}
    words = [tools.mpirun.name, "--allow-run-as-root", "--leave-session-attached", "--bind-to", "none"]
    words += ["-np", str(len(labels) * job.ranks_per_node)]
    words += ["-H", ",".join(f"{label}:{job.ranks_per_node}" for label in labels)]
    for name, value in parameters.items():
        words += ["--mca", name, value]
    words += [job.command[0] + tools.suffix, *job.command[1:]]
    return (
        _OPEN_FILES
        + ("" if tools.mpi_version.startswith(("3.", "4.")) else _HIDE_HOME)
        + f"{shlex.join(words)} 2>&1 | grep --line-buffered -avE {shlex.quote(NOISE)}\n"
        + 'exit "${PIPESTATUS[0]}"\n'
    )


def daemon_request(job: Job, line: str) -> tuple[str, str] | None:
    """Returns the node and the command to run there, if this line from mpirun asks for a daemon."""
    found = _DAEMON_REQUEST.match(line)
    if not found or int(found[1]) >= len(job.nodes):
        return None
    return job.nodes[int(found[1])], found[2]
