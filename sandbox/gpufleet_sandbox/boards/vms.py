"""The PCI layouts that clouds show to their VMs. docs/sandbox-nodes.md has the sources."""

from dataclasses import replace
from functools import cache

from gpufleet_sandbox.boards.pci import Layout, Nic, Slot, slot
from gpufleet_sandbox.boards.servers import NVSWITCHES, bridge_ports

_VIRTUAL = "MT4126"


@cache
def flat(gpus: int, nics: int, gbps: int, first_nic: int, *, bridges: bool = False) -> Layout:
    """Build a layout like Crusoe's, with a PCI domain for each socket and the switches hidden."""
    switches = min(gpus, nics) or 1

    def place(number: int, count: int, first_device: int) -> Slot:
        numa, position = divmod(number, (count + 1) // 2)
        return Slot((f"{2 + numa:04x}:00:{first_device + position:02x}.0",), numa, str(number * switches // count))

    front = (
        Nic(f"mlx5_{number}", Slot((f"0001:00:{1 + number:02x}.0",), 0), 100, "bridge")
        if bridges and number < 4
        else Nic(f"mlx5_{number}", slot(f"00:{5 + number:02x}.0", 0), 100, "management", False, _VIRTUAL)
        for number in range(first_nic)
    )
    compute = (Nic(f"mlx5_{first_nic + n}", place(n, nics, 9), gbps, hca_type=_VIRTUAL) for n in range(nics))
    nvswitches = tuple(Slot((f"0001:00:{9 + number:02x}.0",), 0) for number in range(4))
    return Layout(tuple(place(number, gpus, 1) for number in range(gpus)), (*front, *compute), nvswitches)


@cache
def flat_with_pollara() -> Layout:
    """Build Crusoe's MI355X VM, whose eight RoCE ports are AMD's."""
    usual = flat(8, 8, 400, 1)
    front, *compute = usual.nics
    rails = (replace(nic, device=f"ionic_{n}", infiniband=False, hca_type="Pollara") for n, nic in enumerate(compute))
    return Layout(usual.gpus, (front, *rails))


@cache
def emulated_switches(gbps: int, *, bridges: bool) -> Layout:
    """Build a layout like Nebius's, with a switch for each GPU and its NIC. The second socket's NICs come first."""

    def place(number: int, port: int) -> Slot:
        numa, position = divmod(number, 4)
        root = (0x89, 0xA7)[numa]
        upstream = root + 1 + 4 * position
        above = f"{root:02x}:{position:02x}.0 {upstream:02x}:00.0 {upstream + 1:02x}:{port:02x}.0"
        return slot(f"{above} {upstream + 2 + port:02x}:00.0", numa)

    first = 4 if bridges else 0
    compute = (
        Nic(f"mlx5_{first + (n + 4) % 8}", place(n, 0), gbps, hca_type=_VIRTUAL) for n in range(8 if gbps else 0)
    )
    nics = (*(bridge_ports() if bridges else ()), *compute)
    return Layout(tuple(place(number, 1) for number in range(8)), nics, NVSWITCHES, topologyd=True)
