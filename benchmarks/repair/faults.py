"""The incidents that are drawn, and how each ought to end."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    label: str
    text: str
    """For the sandbox, with `{}` for the node."""
    kills_gpu: bool = False
    """If not, a job on the node must be waited for."""
    person: str = ""
    """Words of the reason with which it must be handed over."""

    @property
    def name(self) -> str:
        return self.text.partition(":")[0]


CURED_BY_REBOOT = (
    Fault("Xid 79, until a reboot", "xid:{},code=79,until=reboot", kills_gpu=True),
    Fault("ECC errors, until a reboot", "ecc-errors:{},until=reboot", kills_gpu=True),
    Fault("Lost GPU, until a reboot", "lost-gpu:{},until=reboot", kills_gpu=True),
    Fault("NVLinks down, until a reboot", "bad-nvlink:{},until=reboot"),
    Fault("Port down, until a reboot", "dead-port:{},until=reboot"),
    Fault("Preempted", "preempted:{}"),
)
CURED_BY_NEW_VM = (
    Fault("GPU off the bus, until a new VM", "missing-gpu:{},on=host", kills_gpu=True),
    Fault("Worn-out memory, until a new VM", "lifetime-ecc:{},on=host"),
    Fault("Port errors, until a new VM", "link-errors:{},on=host"),
)
DELETED = Fault("Deleted in the console", "deleted:{}")
"""Only for VM clusters, since a node group makes a new VM by itself."""
WORN_OUT = CURED_BY_NEW_VM[1]
OVER_THE_LIMIT = Fault("Over the daily limit", WORN_OUT.text, person="within a day is used up")
REPLACEMENT_FAILS = Fault("The replacement fails too", "lifetime-ecc:{}", person="replacement fails too")
HARMLESS = ("job-xids:{},for=5", "xid:{},code=63,for=5", "clock-change:{},for=5")
"""These strike a healthy node beside an incident."""


def draw(rng: random.Random, count: int, kind: str, *, may_replace: bool) -> list[Fault]:
    own = [DELETED] if kind == "vm" else []
    return rng.sample([*CURED_BY_REBOOT, *(CURED_BY_NEW_VM if may_replace else ()), *own], count)
