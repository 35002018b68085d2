"""The model of a machine's PCI bus: where its GPUs, NICs and NVSwitches are."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

Role = Literal["compute", "storage", "management", "bridge", "unused"]
"""A bridge port manages the NVSwitches of a Blackwell board, and reaches no other node. An unused port has no cable."""


@dataclass(frozen=True)
class Slot:
    """A PCI function."""

    path: tuple[str, ...]
    """The addresses of the bridges above it, as the kernel sees them, and then its own."""
    numa: int
    switch: str | None = None
    """The PCIe switch that it is really behind, which a VM may hide."""

    @property
    def address(self) -> str:
        return self.path[-1]


def slot(path: str, numa: int) -> Slot:
    """Parse addresses in domain 0, root port first. A switch takes two: its upstream and a downstream port."""
    addresses = tuple(f"0000:{address}" for address in path.split())
    return Slot(addresses, numa, addresses[1] if len(addresses) > 2 else None)


@dataclass(frozen=True)
class Nic:
    """An RDMA device with one port."""

    device: str
    slot: Slot
    gbps: int
    role: Role = "compute"
    infiniband: bool = True
    hca_type: str = "MT4129"

    @property
    def virtual(self) -> bool:
        """Whether it is an SR-IOV function, which has no PCIe link or product data of its own."""
        return self.hca_type == "MT4126" or self.pollara

    @property
    def pollara(self) -> bool:
        """AMD's, whose driver is `ionic`."""
        return self.hca_type == "Pollara"

    @property
    def efa(self) -> bool:
        return self.hca_type == "EFA"

    @property
    def roce(self) -> bool:
        return not (self.infiniband or self.efa)


@dataclass(frozen=True, eq=False)
class Layout:
    """The PCI devices of one machine. Layouts compare by identity, so that they are cheap cache keys."""

    gpus: tuple[Slot, ...]
    nics: tuple[Nic, ...] = ()
    nvswitches: tuple[Slot, ...] = ()
    """Used only with GPUs whose NVSwitches show on the PCI bus."""
    topologyd: bool = False
    """Whether nvidia-topologyd describes the layout to NCCL at each boot."""

    @cached_property
    def compute(self) -> tuple[Nic, ...]:
        """The compute NICs in the order of their GPUs, which is how faults count them."""
        return tuple(nic for nic in self.nics if nic.role == "compute")
