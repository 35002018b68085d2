"""Gives the watcher its groups."""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from subprocess import DEVNULL, PIPE
from typing import Any

from gpufleet.cli.pulumi import exported_stack, pulumi_program, selected_stack, stack_option
from gpufleet.cli.selection import select_all
from gpufleet.errors import GpufleetError
from gpufleet.spec.cluster import MAIN_POOL
from gpufleet.spec.task import parse_duration
from gpufleet.state.activity import Activity, read_activity
from gpufleet.state.clusters import NodeGroup, Stack
from gpufleet.state.stack import read_stack
from gpufleet.watch.retest import NEW_NODES_ONLY
from gpufleet.watch.subject import Subject

_EXPORT_SECONDS = 120
_HARDWARE = ("gpus_per_node", "nics_per_node", "nic_gbps")
_SETTINGS = {"timeout": "timeout_seconds", "container_image": "container_image"}


class Subjects:
    """What the options select. It reads one stack again and again, whichever is selected later."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self.stack: str | None = None
        self._exported, self._activity = "", Activity()
        began = time.time()
        self._latest = self._select()
        self.first = [replace(subject, read_at=began) for subject in self._latest] if self.stack else self._latest
        if (given := self.first[0].given_hardware) and sum(
            it.selection.inputs.has_gpus() for it in self.first if it.selection.inputs
        ) > 1:
            raise GpufleetError(f"--{min(given).replace('_', '-')}: there are several GPU groups. Give --cluster too.")

    async def read(self) -> list[Subject]:
        began = time.time()
        if (exported := await self._export()) != self._exported:
            self._exported = exported
            self._latest = self._select()
        return [replace(subject, read_at=began) for subject in self._latest]

    def _select(self) -> list[Subject]:
        options = self._options
        selections = select_all(options, validates=True, find=self._find)
        hardware = {name: options[name] for name in _HARDWARE if options[name] is not None}
        settings = {field: options[flag] for flag, field in _SETTINGS.items() if options[flag]}
        return [Subject(selection, self._activity, math.inf, hardware, settings) for selection in selections]

    def _find(self, only: Sequence[str]) -> tuple[Stack, list[NodeGroup]]:
        """Only the first reading must have what the options name. Later, an update may have taken it away."""
        name, pool, is_first = self._options["cluster"], self._options["pool"], not self.stack
        if is_first:
            self.stack = self._options["stack"] or selected_stack()
            self._exported = exported_stack(self.stack)
        stack, self._activity = read_stack(self._exported), read_activity(self._exported)
        groups = [
            group
            for cluster in stack.clusters
            for group in cluster.groups
            if name in (None, cluster.name, group.name)
            and (pool is None or (cluster.kind == "vm" and pool == (group.inputs.pool or MAIN_POOL)))
        ]
        having = [group for group in groups if not only or any(group.has_nodes([node]) for node in only)]
        if is_first:
            # These raise for a name that the stack does not have, and know of nodes that an autoscaler added.
            unknown = [node for node in only if not any(group.has_nodes([node]) for group in having)]
            having += stack.find_groups(name, unknown, pool) if unknown or not having else []
            self._groups = {group.name for group in having}
        return stack, [group for group in groups if not only or group.name in self._groups]

    async def _export(self) -> str:
        command = ["--non-interactive", "stack", "export", "--show-secrets", *stack_option(self.stack)]
        process = await asyncio.create_subprocess_exec(
            pulumi_program(), *command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE
        )
        try:
            output, errors = await asyncio.wait_for(process.communicate(), _EXPORT_SECONDS)
        except TimeoutError:
            raise GpufleetError(f"`pulumi stack export` gave no answer in {_EXPORT_SECONDS} s.") from None
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        if process.returncode:
            cause = errors.decode(errors="replace").strip().removeprefix("error: ")
            raise GpufleetError(f"`pulumi stack export` failed: {cause}")
        return output.decode()


def retest_seconds(text: str | None, *, repairs: bool) -> float | None:
    if text is None:
        return NEW_NODES_ONLY if repairs else None
    with suppress(ValueError):
        if seconds := parse_duration(text):
            return float(seconds)
    raise GpufleetError("--retest: write how often, such as 12h, 1d or 1w.")
