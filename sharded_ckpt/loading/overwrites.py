"""A load that meets another job's overwrite of its checkpoint starts again, and gets the new one."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from sharded_ckpt.errors import (
    CheckpointDamagedError,
    CheckpointError,
    CheckpointNotFoundError,
    CheckpointUnfinishedError,
)
from sharded_ckpt.formats.native import manifest, single_file
from sharded_ckpt.options import Given, parse_options
from sharded_ckpt.ranks.assembly import form_team, group_of, together
from sharded_ckpt.storage.paths import PathLike, as_text, open_folder

_MAX_ATTEMPTS = 20
T = TypeVar("T")


def retry_if_overwritten(path: PathLike, given: Given, load: Callable[[], T]) -> T:
    """Every rank calls this. `load` must raise the same error on all of them."""
    for _ in range(_MAX_ATTEMPTS - 1):
        version = _version_at(path, given)
        try:
            return load()
        except (CheckpointDamagedError, CheckpointNotFoundError, CheckpointUnfinishedError):
            with together(team := form_team(f"load {path}", given), given):
                overwritten = team.decide(_version_at(path, given) != version, any)
            if not overwritten:
                raise
    return load()


def _version_at(path: PathLike, given: Given) -> object:
    """As rank 0 sees it. A bad path or option is left for the load to report."""
    with suppress(CheckpointError, OSError):
        if (group := group_of(given)) is None or group.rank() == 0:
            folder = open_folder(as_text(path), parse_options(given).storage_options)
            return manifest.peek(folder) or (folder.kind() == "file" and (single_file.peek(folder), folder.modified()))
    return None
