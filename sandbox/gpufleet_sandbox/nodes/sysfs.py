"""Writes the nodes' /sys. Identical nodes share one copy, because it has hundreds of files."""

import os
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpufleet_sandbox.fabric.sysfs import Tree
from gpufleet_sandbox.nodes.files import remove_tree
from gpufleet_sandbox.nodes.jail import PRIVATE, private_folder
from gpufleet_sandbox.nodes.support_files import SANDBOX_DIR

GIDS = f"{SANDBOX_DIR}/gids"
"""Each node's own folder, which the shared /sys has links into."""


class SysfsFolders:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: dict[object, Path] = {}
        # Faults last for one run of the sandbox.
        remove_tree(folder)

    def folder_for(self, tree: Tree, *, private: bool) -> Path:
        """Return a folder that contains `tree`. A `private` one is not shared, and may be updated."""
        key = object() if private else tuple(tree.files.items())
        if key not in self._written:
            self._written[key] = self._folder / str(len(self._written))
            _write(self._written[key], tree)
        return self._written[key]


def write_gids(folder: Path, guids: Sequence[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for position, guid in enumerate(guids):
        (folder / str(position)).write_text(f"fe80:0000:0000:0000:{':'.join(textwrap.wrap(guid, 4))}\n")


def update(folder: Path, previous: Tree, tree: Tree) -> None:
    for name in previous.gids.keys() - tree.gids.keys():
        (folder / name).unlink()
        with suppress(OSError):
            (folder / name).parent.rmdir()
    for name, _ in (previous.links.items() - tree.links.items()) | (previous.files.items() - tree.files.items()):
        if name not in tree.files:
            (folder / name).unlink()
            with suppress(OSError):
                os.removedirs((folder / name).parent)
    for name, text in tree.files.items() - previous.files.items():
        # A reader must never find it half written.
        (temporary := folder.with_suffix(".draft")).write_text(text)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        temporary.replace(folder / name)
    if (previous.links, previous.root_only) != (tree.links, tree.root_only):
        for name in previous.root_only:
            (folder / name).unlink()
        remove_tree(folder / ".private")
        links, gids = tree.links.items() - previous.links.items(), tree.gids.items() - previous.gids.items()
        _write(folder, Tree({}, dict(links), tree.root_only, dict(gids)))


def _write(folder: Path, tree: Tree) -> None:
    private = {root: private_folder(root=root).removeprefix("/sys/") for root in (True, False)}
    parents = {name.rpartition("/")[0] for name in (*tree.files, *tree.links, *tree.gids)}
    for parent in sorted({"class/infiniband", "bus/pci/devices", *private.values(), *parents}):
        (folder / parent).mkdir(parents=True, exist_ok=True)
    for name, text in tree.files.items():
        (folder / name).write_text(text)
    for name, target in tree.links.items():
        above, _, last = target.rpartition("/")
        # As the kernel spells it, ending in the target's own name.
        (folder / name).symlink_to(f"{os.path.relpath(above, name.rpartition('/')[0])}/{last}")
    for name, position in tree.gids.items():
        (folder / name).symlink_to(f"{GIDS}/{position}")
    for number, (name, content) in enumerate(tree.root_only.items()):
        (folder / name).symlink_to(f"{PRIVATE}/{number}")
        (folder / private[True] / str(number)).write_bytes(content)
        (folder / private[False] / str(number)).touch(0)
