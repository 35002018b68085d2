"""Writes a new Pulumi project that uses gpufleet. No file that it writes names the project's own path."""

import json
import os
import re
import sys
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from jinja2 import Environment, PackageLoader, StrictUndefined

from gpufleet.errors import GpufleetError
from gpufleet.spec.traits import cloud_traits

LAUNCHER = "plugins/pulumi-resource-gpufleet"
IGNORED = (".venv", ".gpufleet-sandbox/", "__pycache__/")
# Pulumi would read config keys under these names as a provider's or its own.
_RESERVED = ("gpufleet", "pulumi", "kubernetes", "command")


def project_name(folder: Path, asked: str | None) -> str:
    if asked is None:
        name = re.sub(r"[^a-z0-9_.]+", "-", folder.resolve().name.lower()).strip("-.")[:100]
        return name if name and name not in _RESERVED else "gpu-clusters"
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}", asked):
        raise GpufleetError("--name: use up to 100 letters, digits, dashes, dots and _, such as gpu-clusters.")
    if asked in _RESERVED:
        raise GpufleetError(f"--name: Pulumi reserves the config keys of {asked} for a plugin. Try gpu-clusters.")
    return asked


def write_project(folder: Path, project: str, cloud: str) -> list[str]:
    """Returns the names of the files that it wrote or added to. It overwrites none."""
    files = _render(project, cloud)
    if taken := [name for name in (*files, "Pulumi.yml") if os.path.lexists(folder / name)]:
        raise GpufleetError(
            f"{folder.resolve()} already has {', '.join(taken)}, so nothing was written. Give another folder. To use "
            "gpufleet in an existing project, add `plugins: {providers: [{name: gpufleet, path: .venv/bin}]}` to "
            "its Pulumi.yaml."
        )
    (folder / LAUNCHER).parent.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8", newline="\n")
    (folder / LAUNCHER).chmod(0o755)
    _add_lines(folder / ".gitignore", {re.escape(line) + r"\s*$": line for line in IGNORED})
    _add_lines(folder / "requirements.txt", {r"gpufleet(?![\w-])": requirement(folder)})
    # Without one, Pulumi makes a virtualenv from requirements.txt.
    if sys.prefix != sys.base_prefix and not os.path.lexists(folder / ".venv"):
        (folder / ".venv").symlink_to(sys.prefix)
    return [*files, "requirements.txt", ".gitignore"]


def requirement(folder: Path) -> str:
    """Returns the requirements.txt line that installs this same gpufleet."""
    installed = distribution("gpufleet")
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if not origin:
        return f"gpufleet[sandbox]=={installed.version}"
    url = urlsplit(origin["url"])
    if vcs := origin.get("vcs_info"):
        return f"gpufleet[sandbox] @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    if url.scheme == "file" and (path := Path(url2pathname(url.path))).is_relative_to(folder.resolve()):
        return f"./{path.relative_to(folder.resolve())}[sandbox]"
    return f"gpufleet[sandbox] @ {origin['url']}"


def _render(project: str, cloud: str) -> dict[str, str]:
    loader = PackageLoader("gpufleet.cli", "project_template")
    templates = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    sources = {
        "Pulumi.yaml": "Pulumi.yaml",
        "__main__.py": "__main__.py",
        "Pulumi.sandbox.yaml": "stack.yaml",
        "Pulumi.dev.yaml": "stack.yaml",
        LAUNCHER: "plugin.sh",
    }
    values = {"project": project, "cloud": cloud, "gpu": cloud_traits(cloud).example_gpu}
    return {
        name: templates.get_template(f"{source}.jinja").render(values, sandbox="sandbox" in name)
        for name, source in sources.items()
    }


def _add_lines(file: Path, lines: dict[str, str]) -> None:
    """Appends each line whose pattern does not match the file yet."""
    text = file.read_bytes() if file.exists() else b""
    missing = [line for pattern, line in lines.items() if not re.search(f"(?im)^{pattern}".encode(), text)]
    gap = b"\n" if missing and text and not text.endswith(b"\n") else b""
    file.write_bytes(text + gap + "".join(f"{line}\n" for line in missing).encode())
