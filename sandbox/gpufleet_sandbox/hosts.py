"""SSH hosts that no cloud owns, for `--hosts`."""

from collections.abc import Sequence
from ipaddress import IPv4Address
from pathlib import Path

import asyncssh

from gpufleet_sandbox.boards.profiles import RACK_NODES
from gpufleet_sandbox.nodes.machine import Board, Machine
from gpufleet_sandbox.nodes.software import Image

_IMAGE = Image(hpcx="2.21", interface="eno3", pytorch=True, fio=True, dcgm="3.3.9")
_AMD_IMAGE = Image(hpcx="2.21", interface="eno3", pytorch=True, fio=True, toolkit=False)
_USER = "ubuntu"
_FIRST_PUBLIC, _FIRST_PRIVATE = IPv4Address("127.63.0.1"), IPv4Address("10.200.0.1")


def describe_hosts(folder: Path, boards: Sequence[Board]) -> list[Machine]:
    """Build a Machine for each board, and write their hostfile and the key that logs in to them."""
    folder.mkdir(exist_ok=True)
    if not (key := folder / "key").exists():
        key.touch(0o600)
        asyncssh.generate_private_key("ssh-ed25519").write_private_key(key)
    public_key = asyncssh.read_private_key(key).export_public_key().decode()
    hosts = [
        Machine(
            id=f"host-{number}",
            name=f"host-{number}",
            hostname=f"host-{number}",
            board=board,
            image=_AMD_IMAGE if board.model.amd else _IMAGE,
            network="hosts",
            private_ip=str(_FIRST_PRIVATE + number),
            public_ip=str(_FIRST_PUBLIC + number),
            partition="hosts",
            admits=lambda source, port: True,
            may_reach=lambda destination, port: True,
            user=_USER,
            ssh_key=public_key,
            rack=number // RACK_NODES,
        )
        for number, board in enumerate(boards)
    ]
    (folder / "hostfile").write_text("".join(f"{host.name}\n" for host in hosts))
    return hosts


def note_board(folder: Path, host: Machine) -> bool:
    """Record the host's board, and return whether the last run gave it another."""
    file, board = folder / f"{host.id}.board", repr(host.board)
    is_other = file.exists() and file.read_text() != board
    file.write_text(board)
    return is_other


def ssh_config(folder: Path, hosts: Sequence[Machine]) -> str:
    """Build the hosts' SSH config.

    Addresses go into one included file for each last digit, because clients parse their whole config for every
    connection.
    """
    text = f'Host host-*\n    User {_USER}\n    IdentityFile "{folder / "key"}"\n    StrictHostKeyChecking accept-new\n'
    for digit in range(min(10, len(hosts))):
        addresses = folder / f"addresses-{digit}"
        addresses.write_text("".join(f"Host {host.name}\n    HostName {host.public_ip}\n" for host in hosts[digit::10]))
        text += f'Host host-*{digit}\n    Include "{addresses}"\n'
    return text
