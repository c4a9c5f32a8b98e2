"""What our files show about a folder on one disk, and the safe order in which to delete them."""

import enum
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import PurePosixPath

from sharded_ckpt.formats.native import manifest
from sharded_ckpt.formats.native.file_names import (
    PREFIX,
    SaveFile,
    Supplement,
    claim_name,
    new_save_id,
    save_files,
    supplements_in,
)
from sharded_ckpt.storage.base import Folder


class Status(enum.StrEnum):
    """What a path holds."""

    COMMITTED = "committed"
    UNFINISHED = "unfinished"
    DAMAGED = "damaged"
    FOREIGN = "another tool's"
    NONE = "no checkpoint"


class Evidence(enum.Flag):
    NOTHING = 0
    MANIFEST = enum.auto()
    CLAIM = enum.auto()
    DATA = enum.auto()
    SUPPLEMENT = enum.auto()


def evidence_in(folder: Folder) -> Evidence:
    if folder.size(manifest.MANIFEST) is not None:
        return Evidence.MANIFEST
    found = Evidence.SUPPLEMENT if supplements_in(folder) else Evidence.NOTHING
    for file in save_files(names := folder.files()):
        found |= Evidence.DATA if file.claimant is None else Evidence.CLAIM
    return Evidence.MANIFEST if manifest.MANIFEST in names else found  # a save may have committed just now


def state_of(disks: Sequence[Evidence]) -> Status:
    """As far as our own files' names tell. A committed checkpoint may still prove damaged when it is opened."""
    anywhere = functools.reduce(operator.or_, disks, Evidence.NOTHING)
    if Evidence.MANIFEST in anywhere:
        return Status.COMMITTED
    # A claim stays until it becomes the manifest, so data with neither has lost its manifest. Supplements alone mean
    # that rank 0 never began to save, unless some disk lacks them and may have replaced rank 0's.
    if Evidence.CLAIM in anywhere or set(disks) == {Evidence.SUPPLEMENT}:
        return Status.UNFINISHED
    return Status.DAMAGED if anywhere else Status.NONE


def mark_unfinished(folder: Folder) -> None:
    """Leave a claim that belongs to no save. The next commit or removal deletes it."""
    folder.touch(claim_name(new_save_id(), 0))


def delete_claims(folder: Folder, prefix: str = PREFIX, *, own: str = "", keep_own: bool = False) -> None:
    """After this, no save that is in progress can commit here."""
    claims = [each for each in save_files(folder.files(), prefix) if each.claimant is not None]
    if abandoned := {each.save_id for each in claims} - {own}:
        # First, since a claim is the only sign of a killed save's uploads. This takes a permission of its own.
        with suppress(OSError):
            folder.abort_uploads(lambda name: any(each.save_id in abandoned for each in save_files([name], prefix)))
    for each in claims:
        if not (keep_own and each.save_id == own):
            folder.delete(each.name)


def delete_files(folder: Folder, files: Iterable[SaveFile], advance: Callable[[], None] = lambda: None) -> None:
    """Claims go last, so that what a kill leaves still counts as unfinished."""
    for each in sorted(files, key=lambda each: each.claimant is not None):
        folder.delete(each.name)
        advance()


def withdraw(folder: Folder) -> None:
    """Turn a checkpoint back into an unfinished save, whose files may then be deleted in any order."""
    earlier = [each for each in save_files(folder.files()) if each.claimant is not None]
    mark = new_save_id()
    with suppress(OSError):  # the disk may be full, which is often why a checkpoint is removed
        folder.touch(claim_name(mark, 0))
    if earlier:
        delete_claims(folder, own=mark, keep_own=True)
    folder.delete(manifest.MANIFEST)
    with suppress(FileNotFoundError):  # another host on this disk has finished already
        folder.sync()


def delete_withdrawn(folder: Folder, advance: Callable[[], None] = lambda: None) -> None:
    delete_supplements(folder)
    delete_files(folder, save_files(folder.files()), advance)
    folder.remove_if_empty()


def delete_supplements(folder: Folder, unwanted: Callable[[Supplement], bool] = lambda each: True) -> None:
    for each in filter(unwanted, supplements_in(folder)):
        if not (child := folder.child(each.name)).unlink():
            withdraw(child)
            delete_withdrawn(child)


def delete_below(folder: Folder, names: Sequence[str]) -> None:
    """Delete files by their relative paths, and the subfolders that this empties."""
    for name in names:
        folder.delete(name)
    for subfolder in sorted({str(each) for name in names for each in PurePosixPath(name).parents[:-1]}, reverse=True):
        folder.child(subfolder).remove_if_empty()


def copy_checkpoint(source: Folder, target: Folder) -> None:
    """To an unused path beside it, which holds an unfinished save until the copy is whole."""
    target.make()
    target.touch(claim := claim_name(new_save_id(), 0))
    for name in sorted(source.files_below().keys() - {manifest.MANIFEST}):
        target.child(name).parent().make()
        target.parent().copy(f"{source.name}/{name}", f"{target.name}/{name}")
    if (data := manifest.read_bytes(source)) is None:  # this disk has only some ranks' own values
        target.delete(claim)
    else:
        target.publish(claim, manifest.MANIFEST, data)
