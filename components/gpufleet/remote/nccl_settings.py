"""The environment of every rank of a test, whether MPI or the worker starts it."""

import shlex
from collections.abc import Mapping

# Beyond this a debug log runs to many megabytes, and the pairs have already shown each node's transport.
MAX_NODES_WITH_DEBUG = 16
DEBUG = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,ENV"}

_PARSEABLE_OUTPUT = {
    # Each is set, since nccl.conf fills in what is not. With an empty name NCCL opens no file and keeps to standard
    # output, whereas it would open /dev/stdout anew, with truncation.
    "NCCL_DEBUG_FILE": "",
    "NCCL_DEBUG_TIMESTAMP_LEVELS": "WARN",
    "NCCL_DEBUG_TIMESTAMP_FORMAT": "[%F %T] ",
    "NCCL_TESTS_DEVICE": "-1",
    "NCCL_TESTS_MIN_BW": "-1",
}

# With no limit, glibc gives each thread a small stack, which NCCL overruns as it starts on GB200.
_LIMIT_STACK = 'if [ "$(ulimit -s)" = unlimited ]; then ulimit -Ss 8192; fi\n'

# Most of a debug log, and no use for diagnosis. Anchored, so a line that starts with part of a result row stays.
NOISE = r"^[^ ]+ \[[0-9]+\] NCCL INFO (Channel .* via (P2P|SHM)|Channel [0-9]+/[0-9]+ : +[0-9 ]+$|Trees |Ring [0-9])"

IS_AMD = "[ -e /dev/kfd ] && [ ! -e /sys/module/nvidia ]"
FIND_CONF = f"""\
conf=nccl.conf
if {IS_AMD}; then conf=rccl.conf; fi
own_conf=${{NCCL_CONF_FILE:-$HOME/.$conf}}
"""
"""Sets the name of the settings file that the node's library reads in /etc, and the path of the user's own."""

# Without AWS's plugin, NCCL would take TCP there.
PLUGIN_FOLDERS = """\
plugin_folders() {
  local folder found=""
  for folder in /opt/amazon/ofi-nccl/lib{,64,/*-linux-gnu} /opt/aws-ofi-nccl/lib; do
    if compgen -G "$folder/libnccl-net*.so" >/dev/null; then found+=${found:+:}$folder; fi
  done
  echo "$found"
}
"""
USE_PLUGINS = f"""\
{PLUGIN_FOLDERS}\
plugins=$(plugin_folders)
if [ -n "$plugins" ]; then export LD_LIBRARY_PATH=${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}$plugins; fi
"""


def nccl_exports(env: Mapping[str, str], overrides: Mapping[str, str]) -> str:
    """Returns the script that sets the user's variables, then those that a verdict needs, then `overrides`."""
    given = {name: value for name, value in env.items() if not name.startswith("NCCL_TESTS_")}
    variables = {**given, **_PARSEABLE_OUTPUT, **overrides}
    exports = (f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    return _LIMIT_STACK + 'unset "${!NCCL_TESTS_@}" {CUDA,HIP}_VISIBLE_DEVICES\n' + "".join(exports)
