"""One host's options, and its saves, searches and removals, in the order that keeps a checkpoint whole at all times."""

import dataclasses
import functools
import os
import secrets
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

from sharded_ckpt.errors import CheckpointError, RankLostError
from sharded_ckpt.formats.base import small_file
from sharded_ckpt.formats.hugging_face.writer import PRETRAINED_FILES
from sharded_ckpt.formats.native import manifest, single_file
from sharded_ckpt.formats.native.file_names import PREFIX
from sharded_ckpt.formats.native.folder import Status, copy_checkpoint, mark_unfinished
from sharded_ckpt.options import Given, Options, alone, parse_options
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.reporting import show_log, warn
from sharded_ckpt.runs.catalogue import HostNaming, Listed, examine, is_ours, non_finite_in, scan
from sharded_ckpt.runs.host_files import HostFiles
from sharded_ckpt.runs.latest import first_whole
from sharded_ckpt.runs.loader_workers import shield_loader_workers
from sharded_ckpt.runs.probes import require_links, require_writable
from sharded_ckpt.runs.removal import remove_checkpoint, remove_supplements
from sharded_ckpt.runs.retention import last_sound, to_delete
from sharded_ckpt.runs.signals import SavePoint
from sharded_ckpt.saving.pending import PendingSave
from sharded_ckpt.saving.request import Replicas, SaveRequest
from sharded_ckpt.saving.save import REPLACEMENT_SUFFIX
from sharded_ckpt.saving.saver import saver
from sharded_ckpt.saving.supplements import LoneSaver
from sharded_ckpt.saving.write import write_file
from sharded_ckpt.state.steps import ACCELERATE
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import PathLike, as_text, open_folder

__all__ = [
    "ACCELERATE",
    "MANIFEST",
    "PRETRAINED_FILES",
    "REPLACEMENT_SUFFIX",
    "HostCheckpoints",
    "HostFiles",
    "Listed",
    "LoneSaver",
    "PathLike",
    "SavePoint",
    "Status",
    "as_text",
    "saver",
    "warn",
]

MANIFEST = manifest.MANIFEST
T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class HostCheckpoints:
    """Every rank makes each call, unless this was made by `alone`. It holds no more than options, and so it pickles."""

    given: Given
    producer: str
    files: HostFiles
    trusted: str = ""  # starts the keys of the entries that the host unpickles with no allowlist

    def __post_init__(self) -> None:
        if self.options.save_on_signal:
            shield_loader_workers()  # this early, since a host may start them long before its first step

    @property
    def options(self) -> Options:
        return parse_options(self.given)

    def with_options(self, **more: Any) -> Self:
        """The same, with those of these options that are not None."""
        given = {**self.given, **{name: value for name, value in more.items() if value is not None}}
        return dataclasses.replace(self, given=given)

    def alone(self, only_this_rank: bool = True) -> Self:
        return dataclasses.replace(self, given=alone(self.given)) if only_this_rank else self

    def request(self, path: PathLike, tree: Mapping[Any, Any], replicas: Replicas, **details: Any) -> SaveRequest:
        """`details` are further fields of the request."""
        show_log()
        details |= {"in_background": self.options.async_save, "trusted": self.trusted}
        return SaveRequest(path, lambda: (tree, replicas), self.given, self.producer, **details)

    def save(self, path: PathLike, tree: Mapping[Any, Any], replicas: Replicas, **details: Any) -> PendingSave:
        return saver.submit(self.request(path, tree, replicas, **details))

    def save_over_stock(self, path: PathLike, tree: Mapping[Any, Any], replicas: Replicas, **details: Any) -> None:
        """A file, a link or a folder that the host saved there gives way once the new checkpoint is whole."""

        def host_files_in(folder: Folder) -> list[str]:
            return self.files.state_among(folder.files_below())

        delete_stock_files = self.files.deleter(self.folder(path))
        self.save(path, tree, replicas, replaces_file=True, host_files_in=host_files_in, **details)
        if details.get("stock_files") is None:
            saver.after_commit(delete_stock_files)

    def write_beside(self, path: PathLike, name: str, data: bytes) -> None:
        """Once the save in flight has committed, put one of the host's small files into its folder on this disk."""

        def write() -> None:
            place = self.folder(path).child(name)
            folder, part = place.parent(), f".{place.name}.{secrets.token_hex(4)}"
            folder.make()
            write_file(folder, small_file(place.name if folder.is_object_store else part, data), 0, lambda count: None)
            if not folder.is_object_store:
                folder.rename(part, place.name)

        saver.after_commit(write)

    def for_path_of_each_rank(self, path: PathLike) -> Self:
        """If each rank names a checkpoint of its own, each loads that by itself, as on stock."""
        place = self.folder(path)
        if (
            len(self.decide(f"load {path}", as_text(path), lambda paths: set(paths))) == 1
            or self.options.read_from == "rank0"
        ):
            return self
        save = manifest.peek(place) or single_file.peek(place) or (place.kind() == "file" and secrets.token_hex(8))
        return self.alone(self.decide(f"load {path}", save, lambda saves: all(saves) and len(set(saves)) > 1))

    def folder(self, path: PathLike) -> Folder:
        return open_folder(as_text(path), self.options.storage_options)

    def is_ours(self, path: object) -> bool:
        """Whether this process sees one of our checkpoints here, finished or not."""
        is_path = isinstance(path, str | os.PathLike) and not str(path).startswith(("http://", "https://"))
        return is_path and is_ours(self.folder(cast(PathLike, path)))

    def watch_companions(self, path: PathLike, *, marks: bool) -> Callable[[], list[str]]:
        """Call before the host writes into a save's folder. The result lists the files that it has written since.

        The rank that `marks` the folder makes sure that a kill leaves an unfinished save, and not stray files.
        """
        if (folder := self.folder(path)).is_remote:
            return list  # the hosts write only to mounted disks
        folder.make()
        if marks:
            mark_unfinished(folder)
        before = folder.files_below()

        def written() -> list[str]:
            changed = (name for name, time in folder.files_below().items() if before.get(name) != time)
            return [name for name in changed if not name.startswith(PREFIX) and name != MANIFEST]

        return written

    def decide(self, action: str, report: T, decide: Callable[[list[T]], R]) -> R:
        """What rank 0 makes of all ranks' reports."""
        return saver.run(action, self.given, lambda team, _: team.decide(report, decide))

    def catalogue(self, folder: PathLike, pattern: str) -> list[Listed]:
        """All in the folder whose name matches, newest first. A group in the pattern is the checkpoint's number."""
        return saver.run(f"search {folder}", self.given, lambda team, _: self._scan(team, folder, pattern))

    def latest(self, catalogue: Sequence[Listed], *, examined: bool = True) -> Listed | None:
        """Unless it is `examined`, a checkpoint whose manifest is there counts as whole."""

        def choose(team: Team, options: Options) -> Listed | None:
            opened = (
                examine(team, each, options) if examined and each.state is Status.COMMITTED else each
                for each in catalogue
            )
            return first_whole(team, opened)

        return saver.run(f"search {os.path.dirname(catalogue[0].path)}", self.given, choose) if catalogue else None

    def rotate(self, folder: PathLike, pattern: str, limit: int, protected: Collection[str]) -> None:
        """Keep `limit` checkpoints, once the save in flight has committed. Rank 0's `protected` names stay."""
        action = functools.partial(self.rotate_now, folder=folder, pattern=pattern, limit=limit, protected=protected)
        saver.after_commit(lambda: saver.run(f"rotate {folder}", self.given, action))

    def rotate_now(
        self,
        team: Team,
        options: Options,
        folder: PathLike,
        pattern: str,
        limit: int,
        protected: Collection[str],
        *,
        all_remains: bool = False,
    ) -> None:
        """With `all_remains`, whatever is unfinished goes too."""
        catalogue, non_finite = self._scan(team, folder, pattern), _non_finite_counter(options)
        remains = [each for each in catalogue if all_remains and not each.is_whole]
        for each in team.decide(None, lambda _: to_delete(catalogue, limit, protected, non_finite) + remains):
            remove_checkpoint(team, each.path, options, self.files)

    def remove_unless_last_sound(self, path: str, kept: Sequence[str], spared: list[str]) -> None:
        """For a host that chooses by itself. `spared` is what earlier calls have left, and is brought up to date."""

        def remove(team: Team, options: Options) -> None:
            surplus = [each for each in (path, *spared) if each not in kept]
            surplus, sound = team.decide(
                None, lambda _: (surplus, last_sound(surplus, kept, _non_finite_counter(options)))
            )
            spared[:] = [] if sound is None else [sound]
            for each in (each for each in surplus if each != sound):
                remove_checkpoint(team, each, options, self.files)

        saver.after_commit(lambda: saver.run(f"remove {path}", self.given, remove))

    def check_setup(self, folder: PathLike | None, *, all_write: bool, streams_to_rank_0: bool) -> None:
        """Find now what would fail the first save. `folder` is where it will go, if that is known."""
        if folder is not None:
            check = functools.partial(require_writable, path=folder, all_write=all_write)
            saver.run(f"prepare to save in {folder}", self.given, check)
        try:
            saver.run("connect the ranks", self.given, lambda team, _: require_links(team))
        except RankLostError as error:
            if streams_to_rank_0 or self.options.replicas > 1 or self.options.local_dir:
                raise
            warn(f"{error} Until then, a load works only where every rank can see the files.", once="no links")

    def drop_supplements(self, folder: PathLike, pattern: str, rank: int, below: int) -> None:
        """After the commit, delete a rank's own part of checkpoints with low numbers that its disk holds no more of."""

        def drop() -> None:
            for each in self.alone().catalogue(folder, pattern):
                if each.has_only_supplements and (each.number or 0) < below:
                    remove_supplements(self.folder(each.path), rank)

        saver.after_commit(drop)

    def remove(self, path: PathLike) -> None:
        """Remove a checkpoint, ours or the host's own, once the save in flight has committed."""

        def remove(team: Team, options: Options) -> None:
            remove_checkpoint(team, team.from_rank(0, as_text(path)), options, self.files)

        saver.after_commit(lambda: saver.run(f"remove {path}", self.given, remove))

    def link(self, target: PathLike, path: PathLike) -> None:
        """Point `path` at a checkpoint beside it on every disk, once that has committed."""
        own = as_text(path), os.path.relpath(target, os.path.dirname(os.path.abspath(path)))

        def link(team: Team, options: Options) -> None:
            first, relative = team.from_rank(0, own)
            if (place := self.folder(first)).is_remote:
                raise CheckpointError("only a mounted file system has links. Save a copy instead.")
            if team.decide(os.path.isdir(place.path) and not os.path.islink(place.path), any):
                remove_checkpoint(team, first, options, self.files)
            if team.first_on_disk(place.parent().identity()) and place.parent().kind() == "folder":
                if os.path.isdir(place.path) and not os.path.islink(place.path):
                    shutil.move(place.path, aside := f"{place.path}-files-{secrets.token_hex(4)}")
                    warn(f"{first} becomes a link, so the files that were added to it are now in {aside}.")
                _link_or_copy(relative, place)
                place.sync_name()

        saver.after_commit(lambda: saver.run(f"link {path}", self.given, link))

    def _scan(self, team: Team, folder: PathLike, pattern: str) -> list[Listed]:
        # Hosts may spell a path differently on each rank. Only the save or load itself warns of that.
        return scan(team, team.from_rank(0, as_text(folder)), self.options, HostNaming(pattern, self.files))


def _link_or_copy(relative: str, place: Folder) -> None:
    """Like stock, this copies where there are no links, as on a mounted bucket or under Windows."""
    folder, temporary = place.parent(), f".{PREFIX}link-{secrets.token_hex(4)}"
    try:
        os.symlink(relative, folder / temporary)
        os.replace(folder / temporary, place.path)
    except OSError as error:
        folder.delete(temporary)
        warn(f"{place.path} could not be made a link ({error}), so it is a copy.", once="no symlinks")
        if (target := folder.child(relative)).kind() == "file":
            folder.copy(relative, temporary)
            folder.rename(temporary, place.name)
        elif target.kind() == "folder":
            folder.delete(place.name)
            copy_checkpoint(target, place)


def _non_finite_counter(options: Options) -> Callable[[str], int]:
    return functools.cache(functools.partial(non_finite_in, options=options))
