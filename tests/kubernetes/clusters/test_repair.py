"""Orders on a node group, as far as the group itself takes them."""

import asyncio
import os
from functools import partial
from unittest import mock
from uuid import uuid4

import pytest

from gpufleet.clouds.errors import ForbiddenError
from gpufleet.clouds.guard import RefusedError
from gpufleet.errors import GpufleetError
from gpufleet.kube.drain import cordon, uncordon
from gpufleet.kube.holds import hold, release, trial_of
from gpufleet.kube.nodes import NODES, group_nodes
from gpufleet.provider.kubernetes.repair.journal import Journal
from gpufleet.provider.kubernetes.repair.node_repair import NodeRepair
from gpufleet.provider.kubernetes.repair.vms import GroupVms
from gpufleet.state.orders import NodeOrder, Orders
from gpufleet_sandbox.faults import parse_fault
from tests.kubernetes.clusters.harness import PODS, SharedCluster, group, in_cluster, until


class Killed(BaseException):
    pass


class Repairs(SharedCluster):
    async def reset(self):
        """Leaves two idle nodes."""
        if "kubeconfig" in self.stack.states:
            async with self.stack.api() as api:
                await api.delete(f"{PODS}/job?gracePeriodSeconds=0")
                for node in await group_nodes(api, "gpu"):
                    await release(api, node)
                    await api.patch(f"{NODES}/{node.name}", {"spec": {"unschedulable": None}})
        await self.up()

    async def up(self, orders=None, **fields):
        groups = {"gpu": group(2, "L40S:1" if self.cloud == "crusoe" else "H100:1")}
        with mock.patch.dict(os.environ, orders.environment() if orders else {}):
            return await self.stack.up(node_groups=groups, **self.fields | {"drain_seconds": 0} | fields)

    async def nodes(self, name="gpu"):
        async with self.stack.api() as api:
            return await group_nodes(api, name)

    def order(self, action, node, *, unattended=False, **fields):
        label = f"{action} {node.boot_id}"
        order = NodeOrder(cluster="train", node=node.name, node_id=node.id, action=action, label=label, **fields)
        return Orders(orders=[order], unattended=unattended)

    async def start_job(self, node):
        container = {"name": "job", "image": "job", "resources": {"limits": {"nvidia.com/gpu": 1}}}
        async with self.stack.api() as api:
            spec = {"nodeName": node.name, "containers": [container]}
            await api.create(PODS, {"metadata": {"name": "job"}, "spec": spec})

    async def booted(self):
        async def have_booted():
            return all(node.boot_id for node in await self.nodes())

        await until(have_booted)
        return await self.nodes()

    async def has_repaired(self, action, bad, other):
        """Returns the node that is in the bad one's place."""
        now = {node.id: node for node in await self.nodes()}
        kept, (new,) = now.pop(other.id), now.values()
        assert (kept.boot_id, kept.cordoned) == (other.boot_id, False)
        assert (new.ready, new.cordoned, bool(trial_of(new))) == (True, True, True)
        assert new.boot_id != bad.boot_id
        assert (new.id == bad.id) == (action == "reboot")
        assert (self.stack.ids(), len(self.stack.left("vm"))) == ({other.id, new.id}, 3)
        last = self.stack.state("gpu").repairs[-1]
        assert (last.node_id, last.new_node_id) == (bad.id, None if action == "reboot" else new.id)
        return new

    @in_cluster
    async def test_an_order_acts_once_on_its_node_and_waits_for_its_job(self):
        for action in self.actions:
            bad, other = await self.booted()
            await self.start_job(bad)
            with pytest.raises(RefusedError, match=r"default/job.*--force"):
                await self.up(self.order(action, bad))
            assert [(node.boot_id, node.cordoned) for node in await self.nodes()] == [
                (node.boot_id, False) for node in (bad, other)
            ]
            assert await self.up(self.order(action, bad, force=True)) == ["gpu"]
            await self.has_repaired(action, bad, other)
            assert await self.up(self.order(action, bad)) == await self.up() == []
            await self.reset()

    @in_cluster
    async def test_holds_and_drains_that_read_the_node_before_each_other_leave_it_as_it_should_be(self):
        async with self.stack.api() as api:
            steps = {"hold": partial(hold, reason="xid"), "release": release, "cordon": cordon, "uncordon": uncordon}

            async def read():
                return (await group_nodes(api, "gpu"))[0]

            for earlier, racing, ending in [
                ([], ["cordon", "hold"], ["uncordon"]),
                ([], ["hold", "cordon"], ["uncordon"]),
                (["cordon"], ["hold", "uncordon"], []),
                (["cordon"], ["uncordon", "hold"], []),
                (["cordon", "hold"], ["uncordon", "hold"], []),
            ]:
                for step in earlier:
                    await steps[step](api, await read())
                stale = await read()
                for step in racing:
                    await steps[step](api, stale)
                for step in ending:
                    await steps[step](api, await read())
                assert (await read()).cordoned, racing
                await release(api, await read())
                assert not (await read()).cordoned, racing

    @pytest.mark.extended
    @pytest.mark.parametrize("repeats_order", [True, False])
    @in_cluster
    async def test_a_kill_at_any_step_is_taken_up(self, repeats_order):
        steps = [(NodeRepair, "_hold"), (GroupVms, "act"), (NodeRepair, "_wait"), (Journal, "added_to")]
        for action in self.actions:
            for step in steps:
                bad, other = await self.booted()
                orders = self.order(action, bad)
                with mock.patch.object(*step, side_effect=Killed), pytest.raises(Killed):
                    await self.up(orders)
                await self.up(orders if repeats_order else None)
                await self.has_repaired(action, bad, other)
                await self.reset()

    @pytest.mark.extended
    @in_cluster
    async def test_a_stopped_node_is_started_while_another_is_down(self):
        bad, other = await self.booted()
        faults = self.stack.world.machines.faults
        await faults.add(parse_fault(f"unreachable:{other.name}"))
        cloud = await self.stack.cloud()
        await cloud.stop(next(vm for vm in await cloud.nodes.list() if vm.id == bad.id), str(uuid4()))

        async def is_down():
            now = {node.id: node for node in await self.nodes()}
            return not now[other.id].ready and (not now[bad.id].ready or now[bad.id].boot_id != bad.boot_id)

        await until(is_down)
        await self.up(self.order("reboot", bad, unattended=True))
        await self.has_repaired("reboot", bad, other)
        await faults.clear(lambda _: True)

    @pytest.mark.extended
    @in_cluster
    async def test_a_system_node_is_given_back_at_once(self):
        (before,) = await self.nodes("system")
        await self.up(self.order(self.actions[-1], before))
        (after,) = await self.nodes("system")
        assert (after.boot_id != before.boot_id, after.cordoned, trial_of(after)) == (True, False, None)


class Replacements(Repairs):
    actions = ("reboot", "replace")

    @pytest.mark.extended
    @in_cluster
    async def test_a_replacement_that_is_out_of_stock_is_waited_for_by_the_next_up(self):
        bad, other = await self.booted()
        self.stack.faults("out-of-stock")
        with pytest.raises(GpufleetError, match="no Ready node has taken the place"):
            await self.up(self.order("replace", bad), timeout_seconds=8)
        assert self.stack.ids() == {bad.id, other.id}
        self.stack.faults()
        await self.up()
        await self.has_repaired("replace", bad, other)

    @pytest.mark.extended
    @in_cluster
    async def test_a_deleted_vm_has_its_replacement_held(self):
        bad, other = await self.booted()
        cloud = await self.stack.cloud()
        await cloud.nodes.delete(next(vm for vm in await cloud.nodes.list() if vm.id == bad.id))

        async def is_refilled():
            return {node.id for node in await self.nodes()} - {bad.id, other.id}

        await until(is_refilled)
        await self.up(self.order("replace", bad, unattended=True))
        await self.has_repaired("replace", bad, other)

    @pytest.mark.extended
    @in_cluster
    async def test_a_delete_that_the_cloud_refuses_is_not_asked_for_again(self):
        bad, other = await self.booted()
        vms = (await self.stack.cloud()).nodes
        with mock.patch.object(vms, "delete", side_effect=ForbiddenError("it is managed")) as delete:
            with pytest.raises(GpufleetError, match="it is managed"):
                await self.up(self.order("replace", bad))
            delete.reset_mock()
            await self.up()
            delete.assert_not_called()
        assert [(node.id, node.cordoned) for node in await self.nodes()] == [(bad.id, True), (other.id, False)]

    @pytest.mark.extended
    @in_cluster
    async def test_protect_refuses_only_an_unattended_replacement(self):
        bad, other = await self.booted()
        with pytest.raises(RefusedError, match="protect"):
            await self.up(self.order("replace", bad, unattended=True), protect=True)
        await self.up(self.order("replace", bad), protect=True)
        await self.has_repaired("replace", bad, other)


class TestNebius(Replacements):
    cloud = "nebius"

    @in_cluster
    async def test_its_own_repair_is_not_raced(self):
        bad, _ = await self.booted()
        faults = self.stack.world.machines.faults
        await faults.add(parse_fault(f"maintenance:{bad.name}"))

        async def is_in_repair():
            return any(node.cloud_repair for node in await self.nodes())

        await until(is_in_repair)
        with pytest.raises(RefusedError, match=r"is repairing .* itself \(NebiusMaintenanceScheduled"):
            await self.up(self.order("replace", bad, unattended=True, force=True))
        await faults.clear(lambda _: True)
        while await is_in_repair():  # noqa: ASYNC110
            await asyncio.sleep(0.1)


@pytest.mark.extended
class TestCrusoe(Replacements):
    cloud = "crusoe"


@pytest.mark.extended
class TestYandex(Repairs):
    cloud, actions = "yandex", ("reboot",)

    @in_cluster
    async def test_a_node_that_cannot_be_replaced_stays_cordoned(self):
        bad, other = await self.booted()
        with pytest.raises(RefusedError, match="cannot remove a chosen node"):
            await self.up(self.order("replace", bad))
        await self.up()
        assert [(node.id, node.cordoned) for node in await self.nodes()] == [(bad.id, True), (other.id, False)]
