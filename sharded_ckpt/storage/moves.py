"""Replaces a file where there is no rename, as on a mounted bucket.

The new contents are copied over the old. Until that copy is whole, a note beside it sends our readers to the source.
"""

import errno
import os
import shutil
from contextlib import suppress

import xxhash

from sharded_ckpt.storage.local_files import FileWriter, opened

UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EPERM, errno.EXDEV)
_NOTE = ".sharded-ckpt-moving-"
_CHUNK_BYTES = 4 * 2**20


def current(path: str) -> str:
    """The file that has the whole contents of this one."""
    move = _read(note) if os.access(note := _note_for(path), os.F_OK) else None
    return path if move is None else move[0]


def move(source: str, target: str) -> None:
    folder = os.path.dirname(target)
    for name in os.listdir(folder):  # a killed job's note may be all that makes a file whole
        if name.startswith(_NOTE):
            _finish(os.path.join(folder, name))
    os.stat(source)
    with opened(_note_for(target), os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as descriptor:
        text = f"{os.path.relpath(source, folder)}\0{os.path.basename(target)}\0"
        (writer := FileWriter(descriptor)).write(memoryview(os.fsencode(text)))
        writer.sync()
    _finish(_note_for(target))


def cancel(target: str) -> None:
    if os.access(note := _note_for(target), os.F_OK):
        with suppress(FileNotFoundError):
            os.unlink(note)


def _finish(note: str) -> None:
    if (found := _read(note)) is not None:
        with open(found[0], "rb") as source, opened(found[1], os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as descriptor:
            writer = FileWriter(descriptor)
            shutil.copyfileobj(source, writer, _CHUNK_BYTES)  # type: ignore[misc]
            writer.sync()
    for each in (note, *(found or ())[:1]):
        with suppress(FileNotFoundError):
            os.unlink(each)


def _read(note: str) -> tuple[str, str] | None:
    """The source and the target. None if the note was cut short, or its move is over."""
    with suppress(FileNotFoundError, ValueError), open(note, "rb") as file:
        *names, _ = os.fsdecode(file.read(2**14)).split("\0")
        source, target = (os.path.join(os.path.dirname(note), each) for each in names)
        # A note from someone else's checkpoint must not lead to other files of the user's.
        is_ours = _note_for(target) == note and ("sharded-" in os.path.basename(source) or source == f"{target}.new")
        return (source, target) if is_ours and os.path.isfile(source) else None
    return None


def _note_for(target: str) -> str:
    folder, name = os.path.split(target)
    return os.path.join(folder, _NOTE + xxhash.xxh64_hexdigest(os.fsencode(name)))
