# shellcheck shell=bash disable=SC2154
# Brings one node to what the spec says, and can be run any number of times. Runs as root, after its variables.
# It follows common.sh, and the workload part also install.sh, mounts.sh and scratch.sh.
state=/var/lib/gpufleet
home=$(getent passwd "$user" | cut -d: -f6)
mkdir -p "$state" /etc/gpufleet

set_up_ssh() {
    install -d -m 700 -o "$user" -g "$user" "$home/.ssh"
    put_block "$home/.ssh/authorized_keys" 600 "$user" "$authorized_keys"
    put "$home/.ssh/id_gpufleet" 600 "$user" "$peer_key"
    put "$home/.ssh/known_hosts_gpufleet" 600 "$user" "$known_hosts"
    put_block "$home/.ssh/config" 600 "$user" "$ssh_config"
    put_block /etc/hosts 644 root "$etc_hosts"
    put /etc/gpufleet/known_hosts 644 root "$known_hosts"
    put /etc/gpufleet/pool 644 root "$pool"$'\n'
    put /etc/gpufleet/hostfile 644 root "$hostfile"
    # RDMA pins its buffers.
    mkdir -p /etc/security/limits.d
    put /etc/security/limits.d/90-gpufleet.conf 644 root $'* - memlock unlimited\nroot - memlock unlimited\n'
}

set_up_nccl() {
    if [[ ! -e $state/nccl.conf.vendor ]]; then
        touch /etc/nccl.conf
        if [[ $is_amd == yes && -f /etc/rccl.conf ]]; then cat /etc/rccl.conf && echo; fi >"$state/nccl.conf.vendor"
        cat /etc/nccl.conf >>"$state/nccl.conf.vendor"
    fi
    # RCCL reads only this name.
    if [[ $is_amd == yes ]]; then ln -sf nccl.conf /etc/rccl.conf; fi
    if [[ -n $topology ]]; then put /etc/gpufleet/topology.xml 644 root "$topology"; fi
    if [[ -n $topology_service && -n $topology ]] && systemctl is-enabled --quiet "$topology_service"; then
        systemctl disable --now "$topology_service"
        touch "$state/disabled-topology-service"
    elif [[ -z $topology && -e $state/disabled-topology-service ]]; then
        systemctl enable "$topology_service"
        rm "$state/disabled-topology-service"
    fi
    local hpcx old_plugin=""
    hpcx=$(grep -soE '[0-9]+\.[0-9]+' /opt/hpcx/VERSION || true)
    if [[ $hpcx =~ ^([0-9]+)\.([0-9]+) ]] && ((BASH_REMATCH[1] * 1000 + 10#${BASH_REMATCH[2]} < 2018)); then
        old_plugin=NCCL_IBEXT_DISABLE=1
    fi
    # The first setting of each name wins: ours, then the vendor's.
    local line merged="" names=" "
    while IFS= read -r line; do
        if [[ $line =~ ^[A-Z][A-Z0-9_]*= && $names != *" ${line%%=*} "* ]]; then
            names+="${line%%=*} "
            merged+=$line$'\n'
        fi
    done <<<"$nccl_conf"$'\n'"$old_plugin"$'\n'"$(<"$state/nccl.conf.vendor")"
    # What the startup script did to the file stays, or a test would see other settings than the next boot gives.
    local applied=$merged
    if [[ -e $state/nccl.conf.ours && -e $state/nccl.conf.applied ]]; then
        if [[ $(<"$state/nccl.conf.ours") == "${merged%$'\n'}" ]]; then
            applied=$(<"$state/nccl.conf.applied")
        else
            applied+=$(grep -vxFf "$state/nccl.conf.ours" "$state/nccl.conf.applied" || true)
        fi
    fi
    record_nccl "${applied%$'\n'}"$'\n'
    put "$state/nccl.conf.ours" 644 root "$merged"
}

record_nccl() {
    put /etc/nccl.conf 644 root "$1"
    put "$state/nccl.conf.applied" 644 root "$1"
}

# The cloud's own boot script runs $state/startup, which is put there only after it has worked once.
run_startup_script() {
    local last=""
    if [[ -e $state/startup ]]; then last=$(<"$state/startup"); fi
    # startup.next is a script that failed or was cut short.
    if [[ $last == "$(printf '%s' "$startup_script")" && ! -e $state/startup.next ]]; then return; fi
    # Only a rollout has checked that the node may be disturbed.
    if [[ $may_disturb == no && -n $startup_script ]] && has_gpu_work; then
        echo "it has not run this startup_script yet, and will when its GPUs are idle." >&2
        exit 1
    fi
    if [[ $has_gpus == yes ]]; then record_nccl "$(<"$state/nccl.conf.ours")"$'\n'; fi
    if [[ -z $startup_script ]]; then
        rm -f "$state/startup" "$state/startup.next"
    else
        # Written first, so that no earlier test covers the node once the script has begun.
        put "$state/script-run" 644 root "$(date +%s%N)"
        put "$state/startup.next" 700 root "$startup_script"
        (umask 077 && : >/var/log/gpufleet-startup.log)
        (cd / && "$state/startup.next" >>/var/log/gpufleet-startup.log 2>&1) || {
            # Its output stays on the node: it may hold secrets.
            echo "startup_script exited with $?. Its output is in /var/log/gpufleet-startup.log on the node." >&2
            exit 1
        }
        if [[ $has_gpus == yes ]]; then record_nccl "$(</etc/nccl.conf)"$'\n'; fi
        mv -f "$state/startup.next" "$state/startup"
    fi
}

if [[ $part == settings ]]; then
    if command -v cloud-init >/dev/null; then cloud-init status --wait >/dev/null || true; fi
    put "$state/set-up-as" 644 root unfinished
    set_up_ssh
    if [[ $has_gpus == yes ]]; then set_up_nccl; fi
else
    unfinished=no
    if [[ -e $state/scratch-at ]]; then one_at_a_time leave_old_scratch; fi
    mount_volumes
    if [[ -n $scratch ]]; then one_at_a_time set_up_scratch; fi
    if [[ $run_script == yes ]]; then run_startup_script; fi
    if [[ $unfinished == no ]]; then put "$state/set-up-as" 644 root "$set_up_as"; fi
    if [[ $has_gpus == yes ]]; then cat /etc/nccl.conf; fi
fi
