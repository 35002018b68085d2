"""Refuses `--set` in a program that does not read the config that it changes."""

import os

from gpufleet.program.support.args import ArgsError
from gpufleet.program.support.stack_outputs import sees_exports
from gpufleet.project import CONFIG_FILE_VARIABLE

_config_was_read = False


def note_config_read() -> None:
    global _config_was_read
    _config_was_read = True


def refuse_unread_overrides(cluster: str) -> None:
    if CONFIG_FILE_VARIABLE in os.environ and sees_exports() and not _config_was_read:
        raise ArgsError(
            f"{cluster}: --set would be ignored, since the program does not call `read_clusters()`: "
            "change its arguments instead"
        )
