"""`allow_from` holds on adopted VMs, and a visit takes away no rule but its own."""

import asyncio
import time

import pytest

from gpufleet.clouds.model import CloudObject, RuleRequest
from gpufleet.clouds.reconciler import raise_failures
from gpufleet.targets.temporary_access import ensure_beside_deploys, is_temporary_rule
from tests.clouds.project import make, project
from tests.support.console import reconciler

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("name", ["nebius", "yandex"])
async def test_a_running_vm_changes_its_security_group_and_nothing_else(name, tmp_path):
    async with project(name, tmp_path) as here:
        await here.prepare()
        cloud, vm = here.cloud, await here.node("theirs")
        [part] = cloud.network_parts(here.location, here.subnet)[0]
        group = (await make(part.collection, "group-t1", part.request({}))).id
        assert vm.security_groups == (here.network.security_group,)
        ask = lambda vm, key: cloud.set_security_group(vm, group, key)  # noqa: E731
        raise_failures(await reconciler(cloud.nodes).change("", [vm], ask, lambda vm: vm.security_groups == (group,)))
        assert await cloud.nodes.list() == [vm.model_copy(update={"security_groups": (group,)})]


async def test_on_crusoe_a_rule_for_one_vm_counts_once_that_vm_is_adopted(tmp_path):
    async with project("crusoe", tmp_path) as here:
        await here.prepare()
        cloud, vm = here.cloud, await here.node("theirs")
        rule = RuleRequest(source="0.0.0.0/0", ports=(22,), targets=(f"{vm.private_ip}/32",))
        await make(cloud.rules(here.network), "open", rule)
        assert await cloud.open_sources(here.subnet) == []
        assert await cloud.open_sources(here.subnet, [vm]) == ["0.0.0.0/0"]


@pytest.mark.parametrize("name", ["crusoe", "nebius", "yandex"])
async def test_a_visit_s_rule_is_made_again_if_a_deploy_removes_it_unseen(name, tmp_path, monkeypatch):
    async with project(name, tmp_path) as here:
        await here.prepare()
        rules, deploy, made = here.cloud.rules(here.network), here.cloud.rules(here.network), []
        request = RuleRequest(source="192.0.2.1/32", ports=(22,), targets=(here.network.cidr,))

        async def create_and_lose(*arguments):
            rules.create = deploy.create
            made.append(await make(deploy, "visit", request))
            raise_failures(await reconciler(deploy).change("", made, lambda rule, _: deploy.delete(rule), None))
            monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: time.monotonic() + 20)

        rules.create = create_and_lose
        await ensure_beside_deploys(reconciler(rules), {"visit": request}, {})
        assert [rule.id != made[0].id for rule in await rules.list() if rule.name == "visit"] == [True]


@pytest.mark.parametrize("cluster", ["visit", "a-visit", "a-visit-beef"])
def test_a_cluster_s_name_makes_no_rule_a_temporary_one(cluster):
    roles = ["internal", "egress", "allow-0123abcd", "visit-00ff"]
    found = [
        role for role in roles if is_temporary_rule(CloudObject(id="", name=f"{cluster}-{role}-t0"), cluster, "t0")
    ]
    assert found == ["visit-00ff"]
