"""Finding the newest checkpoint in a folder, and removing one, on every disk that the ranks see."""

import os
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from sharded_ckpt.errors import CheckpointError, some
from sharded_ckpt.formats import manifest
from sharded_ckpt.loading.finding import find_save, may_look
from sharded_ckpt.loading.supplements import is_supplement
from sharded_ckpt.notices import log, warn
from sharded_ckpt.options import Options
from sharded_ckpt.ranks.team import SharedFailure, Team
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.local import LocalFolder
from sharded_ckpt.storage.paths import open_folder

UNKNOWN_ORDER = -1
_ITSELF = ""


class Begun(NamedTuple):
    name: str  # within the folder
    path: str
    order: int  # `UNKNOWN_ORDER` if no disk has a manifest that says
    foreign: bool


def describe(name: str, folder: Folder) -> tuple[int, bool] | None:
    """The order of a checkpoint of ours, and that it is not foreign; None if no save was begun there."""
    if is_supplement(name):
        return None
    if (head := manifest.peek(folder)) is not None:
        return head[0], False
    begun = any(file == manifest.MANIFEST or manifest.save_id_of(file) for file in folder.files())
    return (UNKNOWN_ORDER, False) if begun or any(map(is_supplement, folder.folders())) else None


def begun_in(
    team: Team, path: str, options: Options, recognise: Callable[[str, Folder], tuple[int, bool] | None] = describe
) -> list[Begun]:
    """Every checkpoint that was begun in a folder, whole or not, newest first. The folder itself counts."""
    folder = one_per_disk(team, path, options)
    seen: dict[str, tuple[int, bool]] = {}
    if folder is not None:
        for name in (*folder.folders(), *(() if recognise is describe else folder.files()), _ITSELF):
            child = folder.child(name) if name else folder
            try:
                if (found := recognise(name, child)) is not None:
                    seen[name] = found
            except PermissionError:
                log.warning("Skipping %s, which this user may not read", child.path)
            team.advance()

    def merge(reports: list[dict[str, tuple[int, bool]]]) -> list[Begun]:
        newest: dict[str, tuple[int, bool]] = {}
        for name, found in (item for report in reports for item in report.items()):
            newest[name] = max(found, newest.get(name, found))
        begun = [Begun(name, f"{path.rstrip('/')}/{name}" if name else path, *found) for name, found in newest.items()]
        return sorted(begun, key=lambda each: -each.order)

    return team.decide(seen, merge)


def first_complete(team: Team, begun: list[Begun], options: Options) -> Begun | None:
    """None only if none was begun: a run must not start again from nothing because its checkpoints are broken."""
    skipped: list[str] = []
    # One with no order may be the newest, so it is looked at first, and the user is told if it is skipped.
    for candidate in sorted(begun, key=lambda each: each.order != UNKNOWN_ORDER):
        flaw = None if candidate.foreign else flaw_of(team, candidate.path, options)
        if flaw is None:
            if skipped and team.rank == 0:
                warn(f"The latest complete checkpoint is {candidate.path}. Skipped: {some(skipped, 4)}.")
            return candidate
        skipped.append(f"{candidate.path} ({flaw})")
    if skipped:
        raise SharedFailure(
            f"no checkpoint there is complete: {some(skipped, 4)}. Bring back any disk that is missing, or delete "
            "them to start from scratch."
        )
    return None


def latest(team: Team, path: str, options: Options) -> str | None:
    found = first_complete(team, begun_in(team, path, options), options)
    return None if found is None else found.path


def flaw_of(team: Team, path: str, options: Options) -> str | None:
    """Why a begun checkpoint cannot be loaded; None if its manifest is sound and its files are all there."""
    folder = one_per_disk(team, path, options)
    source = find_save(team, path, [folder] if folder else [])
    if isinstance(source, str):
        has_manifest = folder is not None and folder.size(manifest.MANIFEST) is not None
        return "damaged manifest" if team.decide(has_manifest, any) else "incomplete"
    listed = source.files.keys() & folder.files() if folder else ()
    present = [name for name in listed if folder and folder.size(name) == source.files[name].size]
    lacking = team.decide(present, lambda lists: sorted(set(source.files).difference(*lists)))
    return f"incomplete: lacks {some(lacking, 2)}" if lacking else None


def remove(team: Team, path: str, options: Options, *, foreign_too: bool = False) -> None:
    """With `foreign_too`, a path that holds nothing of ours is deleted whole, as the host that named it would."""
    folder = one_per_disk(team, path, options, everywhere=True, follow_links=False)
    if folder is not None and folder.unlink():
        folder = None
    is_ours = folder is not None and describe(_ITSELF, folder) is not None
    if folder is not None and is_ours:
        _require_known_format(folder)
    elif folder is not None and folder.kind() == "file" and not foreign_too:
        raise CheckpointError(f"{path} is a file and not one of our checkpoints, so it was left alone.")
    ours_anywhere = team.decide(is_ours, any)  # and no disk refused
    if folder is not None and is_ours:
        _withdraw(folder)
    team.barrier()  # no disk has a manifest that promises the files
    if folder is not None and is_ours:
        _delete_files(folder, team.advance)
    elif folder is not None and foreign_too and not ours_anywhere:
        delete_foreign(folder)


def drop_supplements(folder: Folder, unwanted: Callable[[str, int], bool] = lambda stamp, rank: True) -> None:
    """Remove supplements from this one disk."""
    for name in filter(is_supplement, folder.folders()):
        _, stamp, _, rank = name.split("-")
        if unwanted(stamp, int(rank)) and not (child := folder.child(name)).unlink():
            _withdraw(child)
            _delete_files(child, lambda: None)


def abort_uploads(folder: Folder, save_ids: Collection[str | None]) -> None:
    """Free what killed saves were uploading. Call it before deleting their claims, which are the only sign of it."""
    if save_ids:
        with suppress(OSError):  # it takes a permission of its own, and a lifecycle rule does the same
            folder.abort_uploads(lambda name: manifest.save_id_of(name) in save_ids)


def delete_foreign(folder: Folder) -> None:
    if not isinstance(folder, LocalFolder):
        for name in folder.folders():
            delete_foreign(folder.child(name))
        for name in folder.files():
            folder.delete(name)
        if folder.kind() == "file":
            folder.parent().delete(folder.path.rpartition("/")[2])
    elif folder.kind() == "file":
        with suppress(FileNotFoundError):
            os.unlink(folder.path)
    else:
        shutil.rmtree(folder.path, ignore_errors=True)  # another host may be deleting it too


def one_per_disk(
    team: Team, path: str, options: Options, *, everywhere: bool = False, follow_links: bool = True
) -> Folder | None:
    """The folder, on the lowest of the ranks that are known to see the same one."""
    folder = open_folder(path, options.storage_options) if everywhere or may_look(team, options) else None

    def lowest(identities: list[str | None]) -> list[bool]:
        first: dict[str | None, int] = {}
        return [each is not None and (not each or first.setdefault(each, n) == n) for n, each in enumerate(identities)]

    identity = None if folder is None else (folder if follow_links else folder.parent()).identity()
    return folder if team.scatter(identity, lowest) else None


def _withdraw(folder: Folder) -> None:
    # Claims go first, so that a save in progress cannot commit files that are being deleted.
    claims = [name for name in folder.files() if manifest.claimant(name) is not None]
    abort_uploads(folder, set(map(manifest.save_id_of, claims)))
    for name in (*claims, manifest.MANIFEST):
        folder.delete(name)
    with suppress(FileNotFoundError):  # another host on this disk has finished already
        folder.sync()


def _delete_files(folder: Folder, advance: Callable[[], None]) -> None:
    for name in filter(manifest.save_id_of, folder.files()):
        folder.delete(name)
        advance()
    drop_supplements(folder)
    folder.remove_if_empty()


def _require_known_format(folder: Folder) -> None:
    """A newer format may have files that we would not recognise. A damaged checkpoint can be removed."""
    try:
        manifest.decode(manifest.read_bytes(folder) or b"", folder / manifest.MANIFEST)
    except manifest.NewerFormat:
        raise
    except (CheckpointError, FileNotFoundError):
        pass
