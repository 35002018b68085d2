"""Which nodes an edit takes, and what it does about their work."""

import asyncio
import os
import re
from unittest import mock

import pytest

from gpufleet.clouds.guard import RefusedError
from gpufleet.provider.removal_guard import FORCE
from tests.kubernetes.clusters.harness import PODS, SharedCluster, group, in_cluster, nodes, until

NODES = "/api/v1/nodes"


class Edits(SharedCluster):
    async def reset(self):
        """Leaves two idle nodes."""
        if "kubeconfig" in self.stack.states:
            async with self.stack.api() as api:
                await api.delete(f"{PODS}/job?gracePeriodSeconds=0")
        await self.up(2)

    @pytest.fixture(autouse=True)
    def _connect(self, _reset):
        connection = self.stack.api()
        self.api = self.runner.run(connection.__aenter__())
        yield
        self.runner.run(connection.__aexit__(None, None, None))

    async def up(self, count, **fields):
        groups = {"gpu": group(count, "H100:1" if self.stack.cloud_name != "crusoe" else "L40S:1")} if count else {}
        groups["spare"] = group(0)
        return await self.stack.up(node_groups=groups, **self.fields | {"drain_seconds": 0} | fields)

    def oldest_first(self):
        names = {node.id: node.name for node in self.stack.state("gpu").nodes}
        # Crusoe's pool goes on listing a deleted VM for a while.
        existing = {row["id"] for row in self.stack.left("vm")}
        return [names[vm] for vm in self.stack.stored("node-group", "train-gpu").data["nodes"] if vm in existing]

    async def cordoned(self):
        return {node["metadata"]["name"] for node in await nodes(self.stack) if node["spec"].get("unschedulable")}

    async def start_job(self, node):
        container = {"name": "job", "image": "job", "resources": {"limits": {"nvidia.com/gpu": 1}}}
        await self.api.create(
            PODS, {"metadata": {"name": "job"}, "spec": {"nodeName": node, "containers": [container]}}
        )

    async def is_refused(self, edit, says="default/job"):
        """Returns the code."""
        before, cordoned = self.stack.left(), await self.cordoned()
        with pytest.raises(RefusedError, match=says) as refusal:
            await edit
        assert (self.stack.left(), await self.cordoned()) == (before, cordoned)
        assert "deletionTimestamp" not in (await self.api.get(f"{PODS}/job"))["metadata"]
        return re.search(rf"{FORCE}=(\w+)", str(refusal.value))[1]

    @in_cluster
    async def test_it_takes_the_cordoned_and_the_failed_first(self):
        await self.up(4)
        self.stack.warnings.clear()
        *_, failed, cordoned = self.oldest_first()
        await self.api.patch(f"{NODES}/{cordoned}", {"spec": {"unschedulable": True}})
        await self.api.patch(f"{NODES}/{failed}", {"metadata": {"annotations": {"gpufleet/failed": "[]"}}})
        before = set(self.oldest_first())
        await self.up(2)
        gone = before - set(self.oldest_first())
        assert gone == {failed, cordoned} or (self.stack.cloud_name == "nebius" and gone > {failed, cordoned})
        assert all(name in "".join(self.stack.warnings[1:]) for name in gone)
        assert (len(self.stack.left("vm")), await self.cordoned()) == (3, set())
        assert not await self.api.items("/api/v1/pods", labels={"gpufleet/occupies": "gpu"})

    @in_cluster
    async def test_it_refuses_all_that_would_end_a_job(self):
        busy, _ = self.oldest_first()
        await self.start_job(busy)
        await self.api.patch(f"{NODES}/{busy}", {"spec": {"unschedulable": True}})
        await self.is_refused(self.up(1))
        await self.api.patch(f"{NODES}/{busy}", {"spec": {"unschedulable": None}})
        await self.is_refused(self.up(0))
        self.stack.faults("out-of-stock")
        await self.up(2)
        self.stack.faults()
        await self.is_refused(self.stack.take_out("gpu"), "no longer has cluster train")
        if self.stack.cloud_name != "crusoe":
            following = f"1.{int(self.fields['version'][2:]) + 1}"
            await self.is_refused(self.up(2, version=following, confirm=f"upgrade-{following}"))
            await self.stack.refresh()
            assert self.stack.state("plane").seen.version == self.fields["version"]

    @in_cluster
    async def test_it_spares_the_busy_node_or_waits_for_it(self):
        busy, _ = self.oldest_first()
        await self.start_job(busy)
        if self.stack.cloud_name != "nebius":
            await self.up(1)
            assert self.oldest_first() == [busy]
            return
        await self.is_refused(self.up(1), "the whole group must be idle")
        shrinking = asyncio.create_task(self.up(1, drain_seconds=60))

        async def waits():
            return len(await self.cordoned()) == 2

        await until(waits)
        assert len(self.stack.left("vm")) == 3
        await self.api.delete(f"{PODS}/job")
        await shrinking
        assert (len(self.stack.left("vm")), await self.cordoned()) == (2, set())

    @in_cluster
    async def test_it_removes_a_busy_group_with_its_code_and_gives_it_back_on_an_undo(self):
        await self.up(1)
        await self.start_job(*self.oldest_first())
        code = await self.is_refused(self.up(0))
        with mock.patch.dict(os.environ, {FORCE: code}):
            await self.up(0)
            assert await self.cordoned()
            await self.up(1)
            assert not await self.cordoned()
            await self.up(0)
            await self.stack.take_out("gpu")
        assert len(self.stack.left("vm")) == 1


class TestYandex(Edits):
    cloud = "yandex"


@pytest.mark.extended
class TestCrusoe(Edits):
    cloud = "crusoe"


@pytest.mark.extended
class TestNebius(Edits):
    cloud = "nebius"
