# shellcheck shell=bash disable=SC2154
# Functions that mount and unmount disks and filesystems. They follow common.sh and install.sh.
state=/var/lib/gpufleet
units=/etc/systemd/system

# need PROGRAM PACKAGE
need() {
    if [[ $may_install == yes ]]; then install_package "$@"; fi
    has "$1" || give_up "its mounts need $1, and nothing is installed on an adopted node: install $2 there"
}

is_blank() {
    local status=0
    blkid -p "$1" >/dev/null || status=$?
    ((status == 2)) && cmp -s -n 1048576 "$1" /dev/zero
}

# Prints the filesystem's type. A disk with anything at all on it is never formatted.
format_if_blank() {
    for _ in {1..100}; do [[ -e $1 ]] || sleep 0.2; done
    if is_blank "$1"; then mkfs.ext4 -q "$1" >&2; fi
    blkid -p -o value -s TYPE "$1" | grep . || {
        echo "$1 is missing, or holds data that is no filesystem. It was left as it is." >&2
        return 1
    }
}

has_gpu_work() {
    [[ $(bash -c "$gpu_processes" 2>/dev/null) =~ (^|$'\n')[0-9]+($|$'\n') ]]
}

# Between two checkpoints a job has no file open. Only a rollout has checked that the node may be disturbed.
refuse_if_busy() {
    if [[ $may_disturb == no ]] && mountpoint -q "$1" && has_gpu_work; then
        give_up "$1 stays mounted while a job uses the GPUs"
    fi
}

# Before a mount on the folder. A job that works in it would go on without its files.
check_what_is_hidden() {
    if mountpoint -q "$1" || [[ ! -d $1 || -z $(find "$1/" ! -type d -print -quit) ]]; then return; fi
    if [[ $may_disturb == no ]] && has_gpu_work; then
        give_up "a mount on $1 would hide the files that are there, so it waits until no job uses the GPUs"
    fi
    warn "the mount on $1 hides the files that were there. They still take room on the disk below."
}

# refuse_other_mount SOURCE TARGET: with another mount there, the volume's data would go somewhere else.
refuse_other_mount() {
    mountpoint -q "$2" || return 0
    # An NFS export is the same on each of its servers.
    [[ -n $(findmnt -rno TARGET -S "$1" -M "$2") || $(findmnt -rno SOURCE -M "$2") == *":${1#*:}"* ]] ||
        give_up "something else is mounted on $2: unmount it, or give the volume another \`mount\`"
}

has_containers() {
    grep -qs '^containerd-shim' /proc/[0-9]*/comm || [[ -e /run/docker.pid && -n $(docker ps -q) ]]
}

# pids_using FOLDER [DEVICE]: prints the processes that have something open in it, and those of containers that have
# the device mounted. umount would succeed in spite of a container, which would go on writing to it.
pids_using() {
    local path process
    path=$(realpath "$1")
    for process in $({
        find /proc/[0-9]*/{cwd,exe,fd} -maxdepth 1 \( -lname "$path" -o -lname "$path/*" \)
        grep -lF " $path/" /proc/[0-9]*/maps
    } 2>/dev/null | cut -d/ -f1-3); do
        # In a container, the same path may be another folder.
        if [[ $process/root -ef / ]] || grep -qs "^[0-9 ]* ${2:-none} " "$process/mountinfo"; then
            echo "${process##*/}"
        fi
    done
    # A mount with no propagation tag before the dash is one that our umount does not reach.
    { grep -slE "^[0-9]+ [0-9]+ ${2:-none} [^ ]+ [^ ]+ [^ ]+ - " /proc/[0-9]*/mountinfo || true; } |
        while IFS=/ read -r _ _ process _; do
            [[ /proc/$process/root -ef / ]] || echo "$process"
        done
}

# refuse_if_used FOLDER [DEVICE]
refuse_if_used() {
    local pid name names=""
    for pid in $(pids_using "$@" | sort -un | head -n 4); do
        if { read -r name <"/proc/$pid/comm"; } 2>/dev/null; then names+=", $name (pid $pid)"; fi
    done
    [[ -z $names ]] || give_up "$1 is in use by ${names#, }"
}

refuse_if_any_used() {
    local target below
    for target; do
        mountpoint -q "$target" || continue
        refuse_if_used "$target" "$(findmnt -rno MAJ:MIN -M "$target" | tail -n 1)"
        for below in $(findmnt -rno TARGET); do
            if [[ $below == "$target"/* && " $* " != *" $below "* ]]; then
                give_up "$target is in use by the mount on $below"
            fi
        done
    done
}

unmount() {
    local target
    while read -r target; do
        if [[ -n $(findmnt -rno TARGET -M "$target") ]]; then umount "$target"; fi
    done < <(printf '%s\n' "$@" | sort -ru | grep .)
}

# systemd keeps a unit for each line that /etc/fstab had, and with it would unmount the next disk at the same place.
# A reload takes the GPUs from running containers, so then it has to wait.
forget_old_mounts() { has_containers || systemctl daemon-reload; }

# Before the volumes in `leaving` are detached. It changes nothing while one of them is in use.
unmount_volumes() {
    local source places=() fstab
    for source in "${leaving[@]}"; do
        mapfile -t -O "${#places[@]}" places < <(
            findmnt -rno TARGET -S "$source" || true
            # An NFS export may have been mounted from another of its servers.
            findmnt -srno TARGET -S "$source"
        )
    done
    refuse_if_any_used "${places[@]}"
    if [[ $check_only == yes ]]; then return; fi
    # If the detach never happens, Setup sees this and mounts them again.
    mkdir -p "$state"
    put "$state/set-up-as" 644 root unfinished
    unmount "${places[@]}"
    for source in "${leaving[@]}"; do
        [[ -z $(findmnt -rno TARGET -S "$source") ]] || give_up "$source is still mounted, below another mount"
    done
    fstab=$(awk -v gone=" ${leaving[*]} ${places[*]} " \
        '/^#/ || !NF || !(index(gone, " " $1 " ") || index(gone, " " $2 " "))' /etc/fstab)
    put /etc/fstab 644 root "$fstab"$'\n'
    forget_old_mounts
}

# is_from_another_cluster SOURCE TARGET: an adopted VM may have been another cluster's, whose volumes it still uses.
is_from_another_cluster() {
    [[ $is_adopted == yes && " ${sources[*]} ${leaving[*]} " != *" $1 "* && " ${sources[*]} " != *":${1#*:} "* ]] &&
        [[ $1 != /dev/* || -e $1 ]] && mountpoint -q "$2"
}

# Unmounts what has moved or is gone. Sets `kept` to the lines of volumes that wait to be detached, or are not ours.
unmount_stale() {
    local source target rest index stale=()
    kept=""
    while read -r source target rest; do
        for index in "${!sources[@]}"; do
            # An NFS export is the same on each of its servers.
            if [[ ${sources[index]#*:} == "${source#*:}" && ${targets[index]} == "$target" ]]; then continue 2; fi
        done
        if [[ " ${leaving[*]} " == *" $source "* && " ${targets[*]} " != *" $target "* ]] ||
            is_from_another_cluster "$source" "$target"; then
            kept+="$source $target $rest"$'\n'
        else
            refuse_if_busy "$target"
            stale+=("$target")
        fi
    done < <(sed -n '/^# BEGIN gpufleet$/,/^# END gpufleet$/{/^[^#]/p}' /etc/fstab)
    refuse_if_any_used "${stale[@]}"
    unmount "${stale[@]}"
    has_stale=${#stale[@]}
}

mount_volumes() {
    local index fstab="" kept has_stale
    for index in "${!sources[@]}"; do
        if [[ ${fstypes[index]} == nfs ]]; then need mount.nfs nfs-common; fi
        if [[ ${fstypes[index]} == ext4 ]]; then
            need mkfs.ext4 e2fsprogs
            fstypes[index]=$(format_if_blank "${sources[index]}")
        fi
        # Only VAST's own driver knows these. The kernel's works without them, more slowly.
        if ! command -v vastnfs-ctl >/dev/null; then options[index]=${options[index]%%,spread_reads*}; fi
        fstab+="${sources[index]} ${targets[index]} ${fstypes[index]} ${options[index]},nofail 0 0"$'\n'
    done
    unmount_stale
    for index in "${!sources[@]}"; do
        refuse_other_mount "${sources[index]}" "${targets[index]}"
        check_what_is_hidden "${targets[index]}"
    done
    fstab+=$kept
    put_block /etc/fstab 644 root "${fstab%$'\n'}"
    if ((has_stale)); then forget_old_mounts; fi
    for index in "${!sources[@]}"; do
        mkdir -p "${targets[index]}"
        mountpoint -q "${targets[index]}" || mount "${targets[index]}"
        # With nofail, mount succeeds on a missing disk, and data would fill the boot disk.
        mountpoint -q "${targets[index]}" || { echo "${sources[index]} did not mount" >&2 && return 1; }
        if [[ ${fstypes[index]} == ext4 ]]; then resize2fs "${sources[index]}" >/dev/null; fi
        if [[ -z $(find "${targets[index]}/" -mindepth 1 -maxdepth 1 ! -name lost+found -print -quit) ]]; then
            chown "$user:" "${targets[index]}" || true
            # Below /var it is a service's, such as Docker's, whose files lead to root.
            if [[ $has_users == yes && ${targets[index]} != /var/* ]]; then chmod 1777 "${targets[index]}" || true; fi
        fi
    done
}

# add_unit NAME COMMAND SETTINGS: not with `systemctl enable`, whose reload takes the GPUs from running containers.
add_unit() {
    put "$units/$1.service" 644 root "[Unit]
Description=$1
$3

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=$2
"
    ln -sfn "$units/$1.service" "$units/multi-user.target.wants/$1.service"
}
