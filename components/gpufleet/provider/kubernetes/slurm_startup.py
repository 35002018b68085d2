"""Records whether Soperator's Slurm has started and has its users, and succeeds either way. A gate fails the deploy."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

from gpufleet.errors import GpufleetError
from gpufleet.findings.model import Finding, Validation, verdict_of
from gpufleet.findings.unfinished import UPDATE_FAILED, update_failed
from gpufleet.kube.api import Api, connect
from gpufleet.provider.kubernetes.kubeconfig import READ_SECONDS
from gpufleet.provider.kubernetes.removal_guard import pending_removal_of
from gpufleet.provider.kubernetes.repair.trials import Trials, drain_workers, give_back, read_trials
from gpufleet.provider.protocol.resource import Changes, Resource
from gpufleet.provider.removal_guard import PendingRemoval
from gpufleet.remote.ssh.host import SshHost
from gpufleet.state.node_group import NodeAddress
from gpufleet.state.orders import read_orders
from gpufleet.state.slurm_startup import StartupInputs, StartupState

if TYPE_CHECKING:
    from gpufleet.provider.kubernetes.slurm_users import JailUsers

_NO_ADDRESS = "No system node has an address to log in at: run `pulumi up --refresh`."
_NO_GPUS = "Slurm was not waited for, since the nodes' GPUs have not passed their test."


class Startup(Resource[StartupInputs, StartupState]):
    secret_outputs = ("kubeconfig", "private_key", "users_secret")
    retests = True
    repair_inputs = ("workers", "system_nodes", "gpus")
    takes_orders = True
    undiffed_inputs = ("kubeconfig", "seconds", "live")

    async def diff(self, old: StartupState, new: StartupInputs) -> Changes:
        if edited := self.edited(old, new) or ([] if old.report.verdict == "pass" else ["report"]):
            return Changes().update(edited)
        if new.live and any(trial.worker for _, trial in await read_trials(new.kubeconfig)):
            return Changes().update(["workers"])
        if new.live and old.host_key and not read_orders().unattended:
            # The validation reports a login node that does not answer.
            with suppress(GpufleetError, TimeoutError):
                async with asyncio.timeout(READ_SECONDS), _jail_users(new, old.address, old.host_key) as users:
                    if not await users.are_current():
                        return Changes().update(["users"])
        return Changes()

    async def apply(self, old: StartupState | None, new: StartupInputs) -> StartupState:
        from gpufleet.remote.ssh.pool import SshPool
        from gpufleet.targets.soperator import WorkerWatch, not_started

        address = login_address(new.system_nodes, old.address if old else None, private=new.private)
        if not address and not old:
            raise GpufleetError(_NO_ADDRESS)
        host_key, placement = (old.host_key, old.placement) if old else (None, ())
        if address and host_key and old and old.users and old.users != new.users:
            # The end of someone's access does not wait for the workers. A failure is reported below.
            with suppress(GpufleetError):
                await self._set_up_users(new, address, host_key)
        trials = [(node, it) for node, it in await read_trials(new.kubeconfig) if it.worker and it.is_verified]
        # Another node that is bad does not hold up a repair. The validation reports it.
        repaired = [node.name for node, _ in trials if read_orders().orders]
        if address and (new.gpus in ("pass", "skipped") or repaired):
            async with connect(new.kubeconfig) as api, SshPool() as pool:
                sizes = {group: len(ids) for group, ids in new.workers.items()}
                login = _login(new, address)
                watch = WorkerWatch(api, pool, login, sizes, by_topology=new.by_topology, only_on=repaired)
                findings = await watch.wait(new.seconds, self.context.messages.progress)
                findings = findings or await _hold_workers(api, trials)
            host_key, placement = watch.host_key or host_key, watch.placement
        else:
            findings = [not_started(_NO_GPUS if address else _NO_ADDRESS)]
        # Whatever the workers' state, since someone's access may be ending, or an earlier run failed to end it.
        had_users = old and (old.users or any(found.code == UPDATE_FAILED for found in old.report.findings))
        if address and host_key and (new.users or had_users or not findings):
            try:
                await self._set_up_users(new, address, host_key)
            except GpufleetError as error:
                findings.append(update_failed(error))
        report = Validation(verdict=verdict_of(findings), findings=tuple(findings))
        address = address or (old.address if old else "")
        return StartupState.model_construct(
            **dict(new), address=address, host_key=host_key, placement=placement, report=report
        )

    async def _set_up_users(self, new: StartupInputs, address: str, host_key: str) -> None:
        async with _jail_users(new, address, host_key) as users:
            await users.set_up(self.context.messages)

    async def pending_removal(self, old: StartupState) -> PendingRemoval | None:
        return await pending_removal_of(old.kubeconfig, None, {id_: id_ for ids in old.workers.values() for id_ in ids})


@asynccontextmanager
async def _jail_users(new: StartupInputs, address: str, host_key: str) -> AsyncIterator["JailUsers"]:
    # A preview needs no SSH, which is slow to import.
    from gpufleet.provider.kubernetes.slurm_users import JailUsers
    from gpufleet.remote.ssh.pool import SshPool

    async with SshPool() as pool:
        yield JailUsers(pool, _login(new, address, host_key), new)


def _login(new: StartupInputs, address: str, host_key: str | None = None) -> SshHost:
    return login_host(new.port, new.private_key, address, host_key)


def login_host(port: int, private_key: str, address: str, host_key: str | None) -> SshHost:
    return SshHost(name="login", address=address, port=port, user="root", private_key=private_key, host_key=host_key)


def login_address(system_nodes: Sequence[NodeAddress], earlier: str | None = None, *, private: bool) -> str | None:
    """Picks a system node's address, and keeps it for as long as that node exists."""
    addresses = sorted(filter(None, (node.private_ip if private else node.public_ip for node in system_nodes)))
    return earlier if earlier in addresses else next(iter(addresses), None)


async def _hold_workers(api: Api, trials: Trials) -> list[Finding]:
    """Drains the repaired workers, which Soperator has undrained. Those without GPUs are not tested, and go back."""
    try:
        for node, trial in trials:
            await drain_workers(api, node.group, [trial])
        await give_back(api, [(node, trial) for node, trial in trials if not node.has_gpus])
    except GpufleetError as error:
        return [update_failed(error)]
    return []
