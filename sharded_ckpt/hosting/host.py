"""One host's options, and its saves, removals and links in the order that keeps a checkpoint whole at all times."""

import logging
import os
import secrets
import sys
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from sharded_ckpt import folders
from sharded_ckpt.adapters.flatten import Flattened
from sharded_ckpt.adapters.shards import Peers
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.notices import log
from sharded_ckpt.options import parse_options
from sharded_ckpt.ranks.assembly import together
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.saving import background
from sharded_ckpt.saving.save import Save
from sharded_ckpt.storage.local import LocalFolder
from sharded_ckpt.storage.paths import PathLike, as_text, open_folder

Replicas = Mapping[Hashable, Peers]
T = TypeVar("T")


class Host:
    def __init__(self, given: Mapping[str, Any], trusted: str = "") -> None:
        """`trusted` starts the keys of the entries that the host unpickles with no allowlist."""
        self.trusted = trusted
        self.given = dict(given)
        self.options = parse_options(given)

    def with_options(self, **more: Any) -> "Host":
        """The same, with those of these options that are not None."""
        return Host(self.given | {name: value for name, value in more.items() if value is not None}, self.trusted)

    def prepare(
        self, path: PathLike, tree: Callable[[], tuple[Mapping[Any, Any], Replicas]], *, alone: bool = False
    ) -> Save:
        show_log()
        saving = Save(path, self.given, alone=alone)

        def flatten() -> Flattened:
            flat = Flattened(*tree())
            if self.trusted and "weights_only" not in self.given:
                flat.untrusted = {
                    name: each for name, each in flat.untrusted.items() if not name.startswith(self.trusted)
                }
            return flat

        saving.prepare(flatten)
        return saving

    def write(self, saving: Save) -> None:
        if self.options.async_save:
            background.start(saving)
        else:
            saving.write()

    def save_over_anything(
        self, path: PathLike, tree: Mapping[Any, Any], replicas: Replicas, *, alone: bool = False
    ) -> None:
        """Save, also where the host has left a file or a link. That is replaced only once the new one is whole."""
        with together(f"save {path}", self.given, alone=alone) as (team, _):
            folder = open_folder(as_text(path), self.options.storage_options)
            taken = isinstance(folder, LocalFolder) and (os.path.islink(folder.path) or folder.kind() == "file")
            first, taken = team.decide((as_text(path), taken), lambda each: (each[0][0], any(t for _, t in each)))
        self.write(self.prepare(f"{first}.new" if taken else path, lambda: (tree, replicas), alone=alone))
        if taken:
            self.then_on_each_disk(first, _move_into_place, alone=alone)

    def remove(self, path: PathLike, *, alone: bool = False) -> None:
        """Remove a checkpoint, ours or the host's own, once the save in flight has committed."""

        def remove() -> None:
            with together(f"remove {path}", self.given, alone=alone) as (team, options):
                folders.remove(team, of_rank_0(team, as_text(path)), options, foreign_too=True)

        background.after_commit(remove)

    def link(self, target: PathLike, path: PathLike) -> None:
        """Point `path` at a checkpoint beside it, once that has committed."""
        relative = os.path.relpath(target, os.path.dirname(os.path.abspath(path)))
        self.then_on_each_disk(path, _replace_with_link, relative)

    def then_on_each_disk(self, path: PathLike, action: Callable[..., None], *args: Any, alone: bool = False) -> None:
        """After the commit, run `action(absolute path, *args)` once on each disk, with rank 0's arguments."""

        def run() -> None:
            with together(f"replace {path}", self.given, alone=alone) as (team, options):
                first, arguments = of_rank_0(team, (as_text(path), args))
                folder = open_folder(first, options.storage_options)
                if not isinstance(folder, LocalFolder):
                    raise CheckpointError("only a mounted file system has links. Save a copy instead.")
                parent = folders.one_per_disk(team, folder.parent().path, options, everywhere=True)
                if parent is not None and parent.kind() == "folder":
                    action(folder.path, *arguments)
                    parent.sync()

        background.after_commit(run)

    def is_ours(self, path: object) -> bool:
        """Whether this process sees one of our checkpoints here, finished or not."""
        if not isinstance(path, str | os.PathLike) or str(path).startswith(("http://", "https://")):
            return False
        folder = open_folder(as_text(path), self.options.storage_options)
        return folders.describe("", folder) is not None


def of_rank_0(team: Team, value: T) -> T:
    """Hosts may spell a path differently on each rank. Only the save or load itself warns of that."""
    return team.decide(value, lambda each: each[0])


def _move_into_place(path: str) -> None:
    # Hosts that share a disk race here, so each step may have been taken already.
    with suppress(FileNotFoundError):
        if os.path.isdir(f"{path}.new"):
            with suppress(FileNotFoundError, IsADirectoryError):
                os.unlink(path)
            os.rename(f"{path}.new", path)


def _replace_with_link(path: str, target: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        folders.delete_foreign(LocalFolder(path))
    temporary = f"{path}.{secrets.token_hex(4)}"
    os.symlink(target, temporary)
    os.replace(temporary, path)


class _Fallback(logging.Handler):
    """Prints our lines unless the application's own logging will."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) == 1 and not (log.propagate and logging.getLogger().handlers):
            print(f"sharded_ckpt: {record.getMessage()}", file=sys.stderr, flush=True)


def show_log() -> None:
    """Under a host, the line for each save and load is shown by default, as the host's own are."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
        log.addHandler(_Fallback())
