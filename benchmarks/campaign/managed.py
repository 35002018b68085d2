"""What happens to a Kubernetes or Slurm cluster."""

from collections.abc import Callable
from typing import Any

from benchmarks.campaign import vms
from benchmarks.campaign.life import INTERRUPTIONS, Life
from benchmarks.project import GPUS, spec_of

VERSIONS = {"nebius": ("1.34", "1.35"), "yandex": ("1.33", "1.34")}
"""Crusoe's control planes are upgraded by its support."""


def groups(life: Life, nodes: int) -> dict[str, Any]:
    return {"node_groups": {"gpu": {"nodes": nodes, "resources": {"gpu": GPUS[life.cloud]}}}}


def create(life: Life) -> None:
    life.spec = spec_of(life.kind, life.cloud, 2)
    if life.cloud in VERSIONS:
        life.spec["version"] = VERSIONS[life.cloud][0]
    if not life.run("create", life.rng.choice(INTERRUPTIONS)).succeeded:
        life.run("retry", expect="success")


def grow_and_shrink(life: Life) -> None:
    life.promises.any_may_go = 1
    vms.edit(life, "grow", groups(life, 3))
    if life.spec["node_groups"]["gpu"]["nodes"] == 3:
        life.promises.any_may_go = 1
        vms.edit(life, "shrink", groups(life, 2))


def bad_hardware(life: Life) -> None:
    _, _, fault = vms.break_node(life, vms.SEEN_BY_TESTS)
    vms.retest(life)
    life.run("up", fault, expect="failure")
    life.promises.bad.clear()
    life.run("repair", expect="success")


def deleted_in_console(life: Life) -> None:
    """The cloud puts a new VM in its place, which no test covers."""
    _, id_ = vms.some_node(life)
    life.promises.may_go.add(id_)
    if not life.run("up", f"deleted:{id_}").succeeded:
        life.run("up --refresh", f"deleted:{id_}", "--refresh", expect="success")


def upgrade(life: Life) -> None:
    if life.cloud not in VERSIONS:
        return
    version = VERSIONS[life.cloud][1]
    life.promises.any_may_go = len(life.project.vms())
    life.spec = life.spec | {"version": version, "confirm": f"upgrade-{version}"}
    if not life.run("upgrade", life.rng.choice(INTERRUPTIONS)).succeeded:
        life.run("retry", expect="success")


EPISODES: tuple[Callable[[Life], None], ...] = (grow_and_shrink, bad_hardware, upgrade, deleted_in_console)
