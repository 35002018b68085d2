"""nvidia-smi, amd-smi, nvidia-imex-ctl, mknod and ibstat."""

from dataclasses import replace

from gpufleet_sandbox import fabric
from gpufleet_sandbox.fabric.host import FIRMWARE, port_guids
from gpufleet_sandbox.fabric.imex import imex_status
from gpufleet_sandbox.nodes import imex
from gpufleet_sandbox.nodes.calls import Call
from gpufleet_sandbox.nodes.errors import ProgramError
from gpufleet_sandbox.nodes.rootfs import IMEX_CHANNELS


async def nvidia_smi(call: Call) -> int:
    guest = call.guest
    while (host := guest.refresh_hardware()).hung_driver:
        await guest.hardware.next_change.wait()
    status, text = fabric.nvidia_smi(host, call.args, guest.gpu_tests, guest.clock_readings)
    if any("_reasons." in word for word in call.args):
        guest.clock_readings += 1
    await call.write(text)
    return status


async def amd_smi(call: Call) -> int:
    while (host := call.guest.refresh_hardware()).hung_driver:
        await call.guest.hardware.next_change.wait()
    if call.guest.refused_queries < call.guest.machine.image.refused_queries:
        call.guest.refused_queries += 1
        raise ProgramError("ERROR:root:Unable to get devices, driver not initialized (amdgpu not found in modules)")
    status, text = fabric.amd_smi(host, call.args)
    await call.write(text)
    return status


async def imex_ctl(call: Call) -> int:
    if list(call.args) != ["-N"]:
        raise ProgramError("nvidia-imex-ctl: the sandbox models only -N", 2)
    own, rack = call.network.fabric().rack_of(call.guest.id)
    if not has_imex_list(call):
        rack[own] = (rack[own][0], replace(rack[own][1], imex=False))
    status, text = imex_status(own, rack)
    await call.write(text)
    return status


def has_imex_list(call: Call) -> bool:
    return call.guest.has_imex_list(address for address, _ in call.network.fabric().rack_of(call.guest.id)[1])


async def mknod(call: Call) -> None:
    _, words = call.options("m:", "mode=")
    if words != [f"{IMEX_CHANNELS}/channel0", "c", imex.CHANNEL_MAJOR, "0"]:
        raise ProgramError("mknod: the sandbox models only IMEX's first channel")
    call.require_root(f"mknod: {words[0]}: Operation not permitted")
    call.files.write(words[0], "")


async def ibstat(call: Call) -> None:
    options, names = call.options("l", "list_of_cas")
    ports = [port for port in call.guest.refresh_hardware().ports if port.device in names[:1] or not names]
    if names and not ports:
        raise ProgramError(f"ibpanic: main: '{names[0]}' IB device can't be found", 255)
    guids = port_guids(call.guest.node)
    for port in ports:
        if options.has("-l", "--list_of_cas"):
            await call.print(port.device)
            continue
        await call.print(
            f"CA '{port.device}'\n\tCA type: {port.nic.hca_type}\n\tNumber of ports: 1",
            f"\tFirmware version: {FIRMWARE}\n\tPort 1:",
            f"\t\tState: {'Active' if port.active else 'Down'}",
            f"\t\tPhysical state: {port.physical_state.split()[1]}",
            f"\t\tRate: {port.rate.split()[0]}",
            f"\t\tPort GUID: 0x{guids[port.position]}",
            f"\t\tLink layer: {'InfiniBand' if port.infiniband else 'Ethernet'}",
        )
