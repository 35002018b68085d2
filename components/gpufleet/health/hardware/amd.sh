# shellcheck shell=bash
# What the host script asks on a node with AMD GPUs. They only read.

PATH=$PATH:/opt/rocm/bin

# by_vendor FUNCTION COMMAND...: the function on AMD's GPUs, and otherwise the command.
by_vendor() {
    if is_amd; then "$1"; else "${@:2}"; fi
}

# amd_json COMMAND... One line, after the command's name.
amd_json() {
    local answer status
    answer=$(amd-smi "$@" --json 2>&1)
    status=$?
    echo "amd-smi $1: $(tr -s ' \n' ' ' <<<"$answer")"
    return "$status"
}

amd_gpus() {
    amd_json list && amd_json static --asic --bus --driver && amd_json metric --pcie --ecc --ecc-blocks
}

amd_links() {
    amd_json topology --access --link-type
}

# Monitoring agents open every GPU too, but take none of its memory.
amd_processes() {
    local pid name
    for pid in $(grep -ls '^[1-9]' /sys/class/kfd/kfd/proc/*/vram_* | cut -d/ -f7 | uniq); do
        name=
        read -r -d '' name <"/proc/$pid/cmdline"
        echo "$pid, $name"
    done 2>/dev/null
}
