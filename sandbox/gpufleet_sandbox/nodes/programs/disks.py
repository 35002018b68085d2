"""blkid, resize2fs, mkfs.ext4, mount, umount, mountpoint and findmnt."""

import os
import zlib
from dataclasses import replace

from gpufleet_sandbox.nodes.calls import Call
from gpufleet_sandbox.nodes.errors import ProgramError
from gpufleet_sandbox.nodes.volumes import ROOT_MOUNT, Mount


async def blkid(call: Call) -> int:
    options, devices = call.options("po:s:c:", "probe output= match-tag=", status=4)
    volumes, form = call.guest.volumes, options.last("-o", "--output") or "full"
    if form not in ("full", "value", "export", "device"):
        raise ProgramError(f"blkid: unsupported output format {form}", 4)
    found = False
    for device in devices or [attachment.device for attachment in volumes.attached]:
        attachment = volumes.find(device)
        if options.has("-p", "--probe") and (not attachment or call.account.uid):
            raise ProgramError(
                f"blkid: error: {device}: {'Permission denied' if attachment else 'No such file or directory'}", 2
            )
        if not attachment or not attachment.tags or call.account.uid:
            continue
        found, wanted = True, options.all("-s", "--match-tag")
        tags = {name: value for name, value in attachment.tags.items() if name in wanted or not wanted}
        lines = {
            "full": [f"{device}: " + " ".join(f'{name}="{value}"' for name, value in tags.items())],
            "value": [*tags.values()],
            "export": [f"DEVNAME={device}", *(f"{name}={value}" for name, value in tags.items())],
            "device": [device],
        }
        await call.print(*lines[form])
    return 0 if found else 2


async def resize2fs(call: Call) -> None:
    """Report that there is nothing to do, since a volume is a folder and has no size."""
    _, devices = call.options("fp")
    attachment = call.guest.volumes.find(devices[0]) if devices else None
    if not attachment or not attachment.tags:
        raise ProgramError("resize2fs: Bad magic number in super-block")
    call.require_root("open: Permission denied")
    await call.print("The filesystem is already as long as its device.  Nothing to do!")


async def mkfs_ext4(call: Call) -> None:
    """Format a disk. Like the real program without a terminal, it wipes an existing filesystem without asking."""
    options, devices = call.options("qFvL:m:E:O:b:i:T:")
    if len(devices) != 1:
        raise ProgramError("Usage: mkfs.ext4 [options] device")
    attachment = call.guest.volumes.find(devices[0])
    if not attachment or not attachment.volume.is_disk:
        raise ProgramError(f"The file {devices[0]} does not exist and no size was specified.")
    call.require_root("mkfs.ext4: Permission denied while trying to determine filesystem size")
    if any(mount.source == attachment.device for mount in call.guest.volumes.mounts):
        raise ProgramError(f"{devices[0]} is mounted; will not make a filesystem here!")
    attachment.format(options.last("-L"))
    if not options.has("-q"):
        await call.print(f"Filesystem UUID: {attachment.tags['UUID']}", "Writing superblocks: done")


async def mount(call: Call) -> None:
    options, words = call.options("avt:o:", "all verbose types= options= bind rbind")
    volumes, everything = call.guest.volumes, options.has("-a", "--all")
    if not words and not everything:
        await call.print(
            *(f"{m.source} on {m.target} type {m.fstype} ({m.options})" for m in (ROOT_MOUNT, *volumes.mounts))
        )
        return
    call.require_root("mount: must be superuser to use mount.", 32)
    if everything:
        for entry in volumes.unmounted():
            if volumes.find(entry.source) or "nofail" not in entry.options.split(","):
                volumes.mount(entry)
    elif len(words) == 2 and options.has("--bind", "--rbind"):
        volumes.bind(call.absolute(words[0]), call.absolute(words[1]))
    elif len(words) == 2:
        fstype, flags = options.last("-t", "--types") or "auto", options.last("-o", "--options") or "defaults"
        volumes.mount(Mount(words[0], call.absolute(words[1]), fstype, flags))
    else:
        entries = [
            entry for entry in volumes.fstab() if entry.target == call.absolute(words[0]) or entry.source == words[0]
        ]
        if not entries:
            raise ProgramError(f"mount: {words[0]}: can't find in /etc/fstab.")
        entry = entries[0]
        # With nofail, a missing disk is not an error, and nothing is mounted.
        absent = entry.fstype != "virtiofs" and not entry.fstype.startswith("nfs") and not volumes.find(entry.source)
        if not (absent and "nofail" in entry.options.split(",")):
            volumes.mount(replace(entry, fstype=options.last("-t", "--types") or entry.fstype))


async def umount(call: Call) -> None:
    options, words = call.options("lfvR", "lazy force recursive")
    call.require_root("umount: must be superuser to unmount.", 32)
    volumes = call.guest.volumes
    for word in words:
        if not (found := _matching(call, volumes.mounts, word)):
            raise ProgramError(f"umount: {word}: not mounted.", 32)
        target = found[-1].target
        below = [mount.target for mount in reversed(volumes.mounts) if mount.target.startswith(f"{target}/")]
        if below and not options.has("-l", "--lazy", "-R", "--recursive"):
            raise ProgramError(f"umount: {target}: target is busy.", 32)
        for each in [*below, target]:
            volumes.unmount(each)


async def mountpoint(call: Call) -> int:
    options, words = call.options("q", "quiet")
    if len(words) != 1:
        raise ProgramError("mountpoint: bad usage")
    path, quiet = call.absolute(words[0]), options.has("-q", "--quiet")
    if not call.files.exists(path):
        raise ProgramError("" if quiet else f"mountpoint: {words[0]}: No such file or directory")
    mounted = any(mount.target == path for mount in (ROOT_MOUNT, *call.guest.volumes.mounts))
    if not quiet:
        await call.print(f"{words[0]} is {'a' if mounted else 'not a'} mountpoint")
    return 0 if mounted else 32


async def findmnt(call: Call) -> int:
    options, words = call.options("nrlso:S:T:M:", "noheadings raw list fstab output= source= target= mountpoint=")
    volumes = call.guest.volumes
    mounts = volumes.fstab() if options.has("-s", "--fstab") else _mounts(call)
    for word in [*words, *options.all("-S", "--source", "-M", "--mountpoint")]:
        mounts = _matching(call, mounts, word)
    if inner := options.last("-T", "--target"):
        containing = [m for m in mounts if f"{call.absolute(inner)}/".startswith(f"{m.target.rstrip('/')}/")]
        mounts = sorted(containing, key=lambda mount: len(mount.target))[-1:]
    columns = (options.last("-o", "--output") or "TARGET,SOURCE,FSTYPE,OPTIONS").lower().split(",")
    if unknown := set(columns) - _columns(ROOT_MOUNT).keys():
        raise ProgramError(f"findmnt: unknown column: {unknown.pop().upper()}")
    if mounts and not options.has("-n", "--noheadings"):
        await call.print(" ".join(columns).upper())
    show = _escaped if options.has("-r", "--raw") else str
    await call.print(*(" ".join(show(_columns(mount)[column]) for column in columns) for mount in mounts))
    return 0 if mounts else 1


def _mounts(call: Call) -> list[Mount]:
    """List the caller's mounts. A container has its own root, and the node's volumes that are bound into it."""
    volumes = call.guest.volumes
    if not call.container:
        return [ROOT_MOUNT, *volumes.mounts]
    return [Mount("overlay", "/", "overlay", "rw,relatime")] + [
        Mount(each.device, bind.target, each.tags.get("TYPE", each.volume.kind), "rw" if bind.writable else "ro")
        for bind in call.container.spec.binds
        for each in volumes.attached
        if bind.source.is_relative_to(each.folder)
    ]


def _escaped(text: str) -> str:
    return "".join(chr(byte) if 32 < byte < 127 and byte != 92 else f"\\x{byte:02x}" for byte in os.fsencode(text))


def _columns(mount: Mount) -> dict[str, str]:
    number = f"252:{zlib.crc32(mount.source.encode()) % 2**20}"
    return {"maj:min": number} | {name: getattr(mount, name) for name in ("target", "source", "fstype", "options")}


def _matching(call: Call, mounts: list[Mount], word: str) -> list[Mount]:
    attachment = call.guest.volumes.find(word)
    sources = (word, attachment.device if attachment else word)
    return [mount for mount in mounts if mount.target == call.absolute(word) or mount.source in sources]
