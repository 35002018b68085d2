# shellcheck shell=bash
# The functions of the host script. They only read.

# section NAME COMMAND...
section() {
    echo "@@ $1"
    ("${@:2}")
    printf '\n@@ %s\n' "$?"
}

# Whether the GPUs are AMD's. It goes by the bus, since the driver may take minutes to load.
is_amd() {
    local device class vendor
    [[ ! -e /sys/module/nvidia ]] || return
    for device in /sys/bus/pci/devices/*; do
        read -r class <"$device/class" && [[ $class == 0x0380* || $class == 0x1200* ]] &&
            read -r vendor <"$device/vendor" && [[ $vendor == 0x1002 ]] && return
    done 2>/dev/null
    return 1
}

# As NCCL finds it: in the environment, then in the user's file, then in the system's. The first wins.
nccl_setting() {
    local value=${!1-} file line conf=nccl.conf
    if is_amd; then conf=rccl.conf; fi
    for file in "${NCCL_CONF_FILE:-$HOME/.$conf}" "/etc/$conf"; do
        while [[ -z $value ]] && { IFS= read -r line || [[ -n $line ]]; }; do
            if [[ $line == "$1="* ]]; then value=${line#*=}; fi
        done <"$file"
    done 2>/dev/null
    printf %s "${value%$'\r'}"
}

topology() {
    local file
    file=$(nccl_setting NCCL_TOPO_FILE)
    file=${file:-/var/run/nvidia-topologyd/virtualTopology.xml}
    grep -qs '<system' "$file" && head -c 200000 "$file"
}

# AMD's data-centre GPUs are display controllers (0380) or accelerators (1200).
GPU_CLASSES='^0x(030[02]|0380|1200)'

# For each RDMA device and GPU: its link in sysfs, its NUMA node, and where the link leads.
pci_paths() {
    local link numa
    for link in /sys/class/infiniband/*/device $(grep -lsE "$GPU_CLASSES" /sys/bus/pci/devices/*/class); do
        cd -P "${link%/class}" || continue
        read -r numa <numa_node || numa=-1
        echo "${link%/class} $numa $PWD"
    done 2>/dev/null
}

# The index that NCCL is told to use, and each address of each RoCE port with its version.
roce_addresses() {
    local file address version tables=()
    echo "index $(nccl_setting NCCL_IB_GID_INDEX)"
    for file in /sys/class/infiniband/*/ports/*/link_layer; do
        if read -r version <"$file" && [[ $version == Ethernet ]]; then tables+=("${file%/*}"/gids/*); fi
    done
    ((${#tables[@]})) || return 0
    grep -sHvE '0000:0000:0000:0000$' "${tables[@]}" | while IFS= read -r address; do
        file=${address%%:*}
        read -r version <"${file%/gids/*}/gid_attrs/types/${file##*/}" && echo "$address $version"
    done
} 2>/dev/null

# The state of the daemon that lets NVLink cross nodes. The time of day is left out, so that a watch sees no change.
imex_state() {
    type -P nvidia-imex-ctl >/dev/null || return 127
    timeout --foreground 10 nvidia-imex-ctl -N 2>&1 | grep -vE '^[0-9]+/[0-9]+/|^[^ ]+ - |Legend|^$'
    return "${PIPESTATUS[0]}"
}

# The last line of each kind for each device, so that no number of a job's errors can push another out.
# The kernel's own buffer drops its oldest lines. Then the journal may still have them.
kernel_log() {
    local reader kept
    for reader in dmesg "sudo -n dmesg" "journalctl -kq" "sudo -n journalctl -kq"; do
        # shellcheck disable=SC2086
        kept=$(timeout --foreground 20 $reader 2>/dev/null | LC_ALL=C awk '
            function keep(kind) {
                if (!(kind in last)) order[++kinds] = kind
                last[kind] = $0
            }
            /Linux version / && !booted++ { print "Linux version is logged" }
            match($0, /S?Xid \([^)]*\): [0-9]+|NVRM: .*fallen off the bus/) {
                kind = substr($0, RSTART, RLENGTH) (index($0, " Fatal") > 0)
                if (kind ~ /: (45|74|149).$/ && match($0, /[(]0x[0-9a-f]+(, 0x[0-9a-f]+)*|previous Xid [0-9]+/))
                    kind = kind substr($0, RSTART, RLENGTH)
                keep(kind)
            }
            match($0, /mlx5_core [^ ]+ /) && /health (compromised|recovery succ)|unrecoverable hard|leak of a command|arrived after timeout/ {
                keep(substr($0, RSTART, RLENGTH) ($0 ~ /timeout/))
            }
            match($0, /amdgpu [^ ]+ /) && /hardware error.ERREVENT|GPU reset.[0-9]+. (failed|succeeded)|lost from bus/ {
                keep(substr($0, RSTART, RLENGTH) ($0 ~ /GPU reset/))
            }
            match($0, /I.O error, dev nvme[0-9]+/) { keep(substr($0, RSTART, RLENGTH)) }
            END { for (i = 1; i <= kinds; i++) print last[order[i]]; print "lines read: " NR }')
        echo "$kept"
        if [[ $kept == *"Linux version "* ]]; then break; fi
    done
}

# query OPTION FIELDS. One field that the driver does not know fails the whole query, so it is asked again without it.
query() {
    local fields=,$2, answer status unknown='Field "([^"]+)" is not a valid field'
    while :; do
        answer=$(nvidia-smi "$1=${fields:1:-1}" --format=csv,noheader,nounits 2>&1)
        status=$?
        [[ $answer =~ $unknown && $fields == *",${BASH_REMATCH[1]},"* && $fields == ,*,*, ]] || break
        fields=${fields/",${BASH_REMATCH[1]},"/,}
    done
    printf 'fields: %s\n%s' "${fields:1:-1}" "$answer"
    return "$status"
}

# nvlink_errors COUNTERS. Blackwell prints thousands of lines, so counters at zero are kept for link 0 only.
nvlink_errors() {
    set -o pipefail
    nvidia-smi nvlink -e | sed -E "/^\s*$/d; /^\s*Link [0-9]+: /{/: ($1): /!d; /Link [1-9].*: 0$/d}"
}
