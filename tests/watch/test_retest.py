"""`--once` says which tests under load are missing."""

from types import SimpleNamespace

import pytest

from gpufleet.errors import Unreachable
from gpufleet.findings.model import Finding, Validation
from gpufleet.state.activity import Activity
from gpufleet.watch import retest
from gpufleet.watch.last_tests import never_tested
from gpufleet.watch.once import result_of
from tests.watch.model import Vm, Watched

pytestmark = pytest.mark.anyio


class IdleFeed:
    wanted = False

    async def idle(self, names):
        return names

    async def is_wanted(self, names):
        if isinstance(self.wanted, Exception):
            raise self.wanted
        return self.wanted


async def result(watched, monkeypatch, *findings, wanted=False):
    async def validate(*_, **__):
        report = SimpleNamespace(nodes=[], nodes_with=lambda _: [])
        return SimpleNamespace(validation=Validation(verdict="inconclusive", findings=findings), report=report)

    monkeypatch.setattr(retest, "validate_selection", validate)
    monkeypatch.setattr(retest, "decide", lambda *_: SimpleNamespace(failures={}))
    feed = IdleFeed()
    feed.wanted = wanted
    retester = retest.Retester(SimpleNamespace(group=watched.group, feed=feed), watched.history, 1, all_at_once=True)
    await retester.test_due()
    watched.group.untested = retester.missed()
    found = result_of([watched.group.view()])
    return found.verdict, [it.message for it in found.findings]


async def test_an_update_that_does_not_end(monkeypatch):
    watched = Watched(3).run(30)
    watched.activity = Activity(watched.now, has_pending=True)
    assert await result(watched.run(80), monkeypatch) == ("inconclusive", ["n0, n1, n2: an update is under way"])


async def test_a_target_that_stops_answering(monkeypatch):
    verdict, [message] = await result(Watched(3).run(30), monkeypatch, wanted=Unreachable("the API is down"))
    assert (verdict, message.endswith(": the API is down")) == ("inconclusive", True)


@pytest.mark.parametrize(("code", "verdict"), [("no-test-tools", "inconclusive"), ("gpus-busy", "pass")])
async def test_a_test_without_a_result(monkeypatch, code, verdict):
    assert (await result(Watched(3).run(30), monkeypatch, Finding.of(code, node="n1")))[0] == verdict


async def test_a_job_that_takes_the_nodes_is_no_doubt(monkeypatch):
    assert await result(Watched(3).run(30), monkeypatch, wanted=True) == ("pass", [])


def test_a_node_that_its_group_has_made_is_pointed_out_until_it_is_tested():
    watched = Watched(2).deploy(proven=["n0", "n1"], ago=60)
    watched.vms["n2"] = Vm("n2")
    assert [found.node for found in never_tested(watched.run(30).group, watched.history)] == ["n2"]
    watched.history.set_results(watched.group.name, {"n2": ("id-n2", [])})
    assert never_tested(watched.group, watched.history) == []
