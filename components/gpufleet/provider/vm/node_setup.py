"""Applies over SSH all that can change on a live node: keys, users, the hostfile, nccl.conf, mounts, the script."""

import asyncio
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from gpufleet.catalog.bandwidth import is_amd
from gpufleet.errors import Unreachable
from gpufleet.findings.model import Finding
from gpufleet.provider.shared.scripts import shell_files, shell_variables, warnings_in
from gpufleet.provider.shared.users import users_script
from gpufleet.provider.vm.imex import set_up_imex
from gpufleet.provider.vm.mounts import leaving_sources, mount_functions, mount_variables
from gpufleet.remote.ssh.host import SshHost
from gpufleet.spec.cluster import MAIN_POOL
from gpufleet.spec.machine import MachineType
from gpufleet.spec.nccl import NcclSpec
from gpufleet.spec.node_controls import Timeouts
from gpufleet.spec.traits import cloud_traits
from gpufleet.state.access import GPU_PROCESSES, LOGINS_AT_ONCE, Access, RunningNode
from gpufleet.state.base import digest
from gpufleet.state.install import InstallSettings
from gpufleet.state.setup import CUSTOM_TOPOLOGY, SetupSettings
from gpufleet.state.volume import Volume
from gpufleet.targets.install import error_summary
from gpufleet.wording import grouped, name_list

if TYPE_CHECKING:
    from gpufleet.remote.ssh.pool import SshPool

KNOWN_NODE_SECONDS = 60
"""The longest wait for a node that has answered before."""
NOT_SET_UP = "not-set-up"
SET_UP_AS = "/var/lib/gpufleet/set-up-as"
"""Holds the digest of the settings that the node was last set up with."""
READ_BACK_SECONDS = 5
SPARE_SECONDS = 10


@dataclass(frozen=True)
class SetupResult:
    nccl_envs: dict[str | None, dict[str, str]]
    """What the nodes' nccl.conf holds, by pool."""
    problems: list[Finding]
    warnings: Sequence[str] = ()
    with_old_keys: Collection[str] = ()
    """The nodes whose keys and users were not brought up to date."""


def shell_file(name: str) -> str:
    return shell_files(f"vm/{name}")


def boot_script(power_off_at: int | None) -> str:
    """Returns the script for the VM's user data. That cannot change, so it only calls what setup installs."""
    lines = ["#!/bin/bash"]
    if power_off_at:
        lines += [f"left=$((({power_off_at} - $(date +%s) + 59) / 60))", 'shutdown -h "+$((left > 0 ? left : 0))"']
    startup = "/var/lib/gpufleet/startup"
    lines += [f"[ -x {startup} ] || exit 0", "mount -a", f"exec {startup} >>/var/log/gpufleet-startup.log 2>&1", ""]
    return "\n".join(lines)


def hostfile(access: Access, gpus: int) -> str:
    """Lists the main pool's nodes, in the order of their ranks."""
    return "".join(f"{node.private_ip} slots={gpus or 1}\n" for node in access.in_service() if node.pool is None)


class Logins:
    """Limits concurrent logins, so that a node's short time-out is not spent waiting behind a thousand others."""

    def __init__(self, timeouts: Timeouts, spares: Collection[str] = ()) -> None:
        self._seconds = min(timeouts.ssh_seconds, KNOWN_NODE_SECONDS)
        self._slots = asyncio.Semaphore(LOGINS_AT_ONCE)
        self._spares, self._has_way_in = spares, False

    async def wait_for(self, pool: "SshPool", host: SshHost) -> None:
        """A spare is given up early if another node has answered, which shows that the firewall lets us in."""
        async with self._slots:
            if host.name in self._spares and self._seconds > SPARE_SECONDS:
                try:
                    await pool.wait_until_reachable(host, SPARE_SECONDS)
                    return
                except Unreachable:
                    if self._has_way_in:
                        raise
            await pool.wait_until_reachable(host, self._seconds)
            self._has_way_in = True


def unreachable(name: str, error: object) -> Finding:
    message = f"it could not be reached over SSH, so it is not set up: {error}"
    return Finding.of(NOT_SET_UP, message, node=name, variant="unreachable")


class _Kind(NamedTuple):
    """Nodes of one kind get the same scripts."""

    pool: str | None
    has_other_type: bool

    @classmethod
    def of(cls, node: RunningNode) -> "_Kind":
        return cls(node.pool, node.has_other_type)


@dataclass(frozen=True)
class NodeSetup:
    access: Access
    settings: SetupSettings
    machine: MachineType
    volumes: Sequence[Volume]
    timeouts: Timeouts
    installer: InstallSettings
    machines: Mapping[str, MachineType] = field(default_factory=dict)
    """The types of the pools beside the main one."""

    async def run(self, pool: "SshPool", skip: Collection[str] = (), may_disturb: Collection[str] = ()) -> SetupResult:
        """Sets up every node but those in `skip`. A busy node runs the startup script only if in `may_disturb`."""
        scripts, digests = {kind: self._scripts(kind) for kind in self._kinds()}, self._digests()
        users = users_script(
            self.settings.users, self.settings.peer_private_key, self._ssh_config("/etc/gpufleet/known_hosts")
        )
        seconds, sending = self.timeouts.setup_seconds, asyncio.Semaphore(LOGINS_AT_ONCE)
        script = self.settings.script_digest(self.access.token)
        nodes = {node.name: node for node in self.access.nodes if node.name not in skip}
        nccl_envs: dict[str | None, dict[str, str]] = {kind.pool: {} for kind in scripts}
        warned: dict[str, list[str]] = {}
        with_old_keys = {node.name for node in self.access.nodes}
        logins = Logins(self.timeouts, self.access.spare_names)

        async def set_up(host: SshHost) -> Finding | None:
            node = nodes[host.name]
            settings, workload = scripts[_Kind.of(node)]
            own = mount_variables(node, self.volumes) + shell_variables(
                leaving=leaving_sources(node, self.volumes),
                # A rollout decides when a node gets a new script.
                run_script=node.script == script,
                may_install=self.installer.was_created(node.name) and not node.quarantined,
                is_adopted=not self.installer.was_created(node.name),
                may_disturb=node.name in may_disturb,
            )
            try:
                await logins.wait_for(pool, host)
                # The settings list every node, so sending them all at once would take quadratic memory.
                async with sending:
                    done = await pool.run(host, settings + users, timeout=seconds, root=True)
                output = done.stdout
                if not done.status:
                    with_old_keys.discard(node.name)
                if not (done.status or node.awaits_rebuild):
                    # After a warning, the next `up` tries again.
                    own += shell_variables(set_up_as="unfinished" if warnings_in(output) else digests[node.name])
                    done = await pool.run(host, own + workload, timeout=seconds, root=True)
                    output += done.stdout
            except Unreachable as error:
                return unreachable(host.name, error)
            for warning in warnings_in(output):
                warned.setdefault(warning, []).append(host.name)
            if done.status:
                return Finding.of(NOT_SET_UP, f"setting it up failed: {error_summary(done.stderr)}", node=host.name)
            nccl_envs[node.pool].update(re.findall(r"^(\w+)=(.*)$", output, re.MULTILINE))
            return None

        # A quarantined node must still lose a withdrawn key, but it may be dead, so its failure is not reported.
        hosts = [host for host in self.access.hosts(direct=True) if host.name in nodes and host.host_key]
        findings = await asyncio.gather(*map(set_up, hosts))
        findings += await self._set_up_racks(pool, [host for host in hosts if host.name not in with_old_keys])
        return SetupResult(
            {name: dict(sorted(env.items())) for name, env in nccl_envs.items()},
            [finding for finding in findings if finding and not nodes[str(finding.node)].quarantined],
            [f"{name_list(sorted(names))}: {warning}" for warning, names in warned.items()],
            with_old_keys,
        )

    async def has_drifted(self, pool: "SshPool") -> bool:
        """Returns whether a node has other settings than state says, as after an older state is restored."""
        digests, slots = self._digests(), asyncio.Semaphore(LOGINS_AT_ONCE)
        nodes = (node for node in self.access.nodes if not node.quarantined)
        serving = {node.name for node in nodes if node.host_key and not node.awaits_rebuild}

        async def differs(host: SshHost) -> bool:
            try:
                async with slots:
                    await pool.wait_until_reachable(host, READ_BACK_SECONDS)
                    done = await pool.run(host, f"cat {SET_UP_AS}", timeout=KNOWN_NODE_SECONDS)
            except Unreachable:
                return False
            return not done.status and not done.stdout.endswith(digests[host.name])

        hosts = [host for host in self.access.hosts(direct=True) if host.name in serving]
        return any(await asyncio.gather(*map(differs, hosts)))

    async def _set_up_racks(self, pool: "SshPool", hosts: Sequence[SshHost]) -> list[Finding]:
        failures: dict[str, str] = {}
        for kind, rack in grouped(self.access.nodes, _Kind.of).items():
            if (machine := self._machine_of(kind)) and machine.rack_nodes:
                names = {node.name for node in rack}
                failures |= await set_up_imex(pool, rack, [it for it in hosts if it.name in names], self.timeouts)
        return [Finding.of(NOT_SET_UP, f"setting it up failed: {why}", node=node) for node, why in failures.items()]

    def _kinds(self) -> set[_Kind]:
        return {*map(_Kind.of, self.access.nodes)}

    def _machine_of(self, kind: _Kind) -> MachineType | None:
        """Returns None if the spec no longer has the type. Such nodes keep their NCCL settings until they go."""
        return None if kind.has_other_type else self.machines.get(kind.pool) if kind.pool else self.machine

    def _scripts(self, kind: _Kind) -> tuple[str, str]:
        """Returns two scripts: the settings, and then the mounts and the startup script."""
        settings, machine, steps = self.settings, self._machine_of(kind), shell_file("setup.sh")
        gpu = machine.gpu if machine and machine.gpus else ""
        both = shell_variables(pool=kind.pool or MAIN_POOL, has_gpus=bool(gpu), is_amd=is_amd(gpu))
        workload = shell_variables(
            part="workload",
            user=self.access.user,
            startup_script=settings.startup_script or "",
            gpu_processes=GPU_PROCESSES,
            has_users=bool(settings.users),
            scratch=settings.scratch or "",
            local_disks=str(machine.local_disks if machine else 0),
            local_disk_ids=cloud_traits(self.access.site.cloud).local_disk_ids,
        )
        return (
            both + self._settings_variables(kind) + shell_files("shared/common.sh") + steps,
            both + workload + mount_functions(self.timeouts) + shell_file("scratch.sh") + steps,
        )

    def _digests(self) -> dict[str, str]:
        # Left out when unset, so that nodes which an earlier release set up still match.
        extras = [each for each in (sorted(self.settings.users.items()), self.settings.scratch) if each]
        shared = {kind: digest(self._settings_variables(kind), *extras) for kind in self._kinds()}
        return {
            node.name: digest(shared[_Kind.of(node)], node.script, mount_variables(node, self.volumes))
            for node in self.access.nodes
        }

    def _settings_variables(self, kind: _Kind) -> str:
        access, settings, machine = self.access, self.settings, self._machine_of(kind)
        own = settings.nccl if kind.pool is None else NcclSpec()
        custom = {"NCCL_TOPO_FILE": CUSTOM_TOPOLOGY} if own.topology else {}
        nccl = machine.nccl_env | custom | own.env if machine and machine.gpus else {}
        return shell_variables(
            part="settings",
            user=access.user,
            authorized_keys="\n".join([settings.peer_public_key, *settings.ssh_keys]),
            peer_key=settings.peer_private_key,
            known_hosts="".join(
                f"{node.name},{node.private_ip} {node.host_key}\n" for node in access.nodes if node.host_key
            ),
            ssh_config=self._ssh_config("~/.ssh/known_hosts_gpufleet"),
            etc_hosts="\n".join(f"{node.private_ip} {node.name}" for node in access.nodes),
            hostfile=hostfile(access, self.machine.gpus),
            nccl_conf="\n".join(f"{name}={value}" for name, value in nccl.items()),
            topology=str(own.topology or ""),
            topology_service=cloud_traits(access.site.cloud).topology_service or "",
        )

    def _ssh_config(self, known_hosts: str) -> str:
        addresses = " ".join(node.private_ip for node in self.access.nodes)
        return (
            f"Host {self.access.cluster}-* {addresses}\n  IdentityFile ~/.ssh/id_gpufleet\n"
            f"  UserKnownHostsFile {known_hosts}\n  StrictHostKeyChecking accept-new\n"
            # Yandex Cloud drops a connection that is idle for 180 s, as mpirun's are during a job.
            "  ServerAliveInterval 30\n  ServerAliveCountMax 10"
        )
