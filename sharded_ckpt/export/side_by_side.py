"""Recognises the folders of one node-local save that were copied side by side."""

from contextlib import suppress

from sharded_ckpt import folders
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats import manifest
from sharded_ckpt.loading.supplements import is_supplement, supplement_name
from sharded_ckpt.storage.base import Folder


def node_folders(parent: Folder) -> list[Folder]:
    """The subfolders, if there are several and all belong to one save; one with a sound manifest comes first.

    Each may be wrapped in a folder of its own, as in `node0/step-100`.
    """
    if parent.kind() != "folder" or folders.describe("", parent) is not None:
        return []
    found: dict[str, Folder] = {}
    saves: set[str] = set()
    for name in parent.folders():
        with suppress(PermissionError):
            if (folder := _checkpoint_in(parent.child(name))) is not None:
                found.setdefault(folder.identity() or folder.path, folder)  # a link is no second disk
                saves.update(_saves_in(folder))
        if len(saves) > 1:
            return []
    for first in found.values() if len(found) > 1 else ():
        with suppress(CheckpointError):
            stamp = manifest.decode(manifest.read_bytes(first) or b"", first.path).stamp
            others = [folder for folder in found.values() if folder is not first]
            return [first, *others] if all(_saves_in(each) or _supplements(each, stamp) for each in others) else []
    return []


def _checkpoint_in(folder: Folder) -> Folder | None:
    if folders.describe("", folder) is not None:
        return folder
    names = folder.folders()
    if len(names) == 1 and not is_supplement(names[0]) and folders.describe("", folder.child(names[0])) is not None:
        return folder.child(names[0])
    return None


def _saves_in(folder: Folder) -> set[str]:
    if (head := manifest.peek(folder)) is not None:
        return {head[1]}
    return set(filter(None, map(manifest.save_id_of, folder.files())))


def _supplements(folder: Folder, stamp: str | None) -> bool:
    """Where rank 0 saved alone, another node has only its ranks' own values."""
    prefix = supplement_name(stamp or "", 0).removesuffix("0")
    return any(name.startswith(prefix) for name in folder.folders())
