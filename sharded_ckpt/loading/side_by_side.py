"""Recognises the folders of one node-local save that were copied side by side."""

from contextlib import suppress

from sharded_ckpt.formats.native import manifest
from sharded_ckpt.formats.native.file_names import save_files, supplements_in
from sharded_ckpt.formats.native.folder import evidence_in
from sharded_ckpt.storage.base import Folder


def node_folders(parent: Folder) -> list[Folder]:
    """The subfolders, if there are several and all belong to one save; one with a sound manifest comes first.

    Each may be wrapped in a folder of its own, as in `node0/step-100`.
    """
    if parent.kind() != "folder" or evidence_in(parent):
        return []
    found: dict[str, Folder] = {}
    saves: set[str] = set()
    for folder in map(parent.child, parent.folders()):
        with suppress(PermissionError):
            if not evidence_in(folder) and len(inner := folder.folders()) == 1:
                folder = folder.child(inner[0])
            if evidence_in(folder):
                found.setdefault(folder.identity() or folder.path, folder)  # a link is no second disk
                saves.update(_saves_in(folder))
        if len(saves) > 1:
            return []
    for first in found.values() if len(found) > 1 else ():
        if (sound := manifest.read_if_sound(first)) is not None:
            # Where rank 0 saved alone, another node has only its ranks' supplements.
            others = [folder for folder in found.values() if folder is not first]
            belong = all(
                _saves_in(each) or sound.stamp in {part.stamp for part in supplements_in(each)} for each in others
            )
            return [first, *others] if belong else []
    return []


def _saves_in(folder: Folder) -> set[str]:
    head = manifest.peek(folder)
    return {head[1]} if head else {each.save_id for each in save_files(folder.files())}
