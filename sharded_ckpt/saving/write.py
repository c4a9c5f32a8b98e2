"""The one writer: it fills a file that a format has laid out, front to back, and makes it durable."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import NamedTuple

from sharded_ckpt.formats.base import FileStream, OutputFile
from sharded_ckpt.storage.base import Folder


class WrittenFile(NamedTuple):
    size: int
    checksum: object  # if its format gives one


def write_file(folder: Folder, file: OutputFile, memory_budget: int, advance: Callable[[int], None]) -> WrittenFile:
    return write_files(folder, [file], memory_budget, advance)[0]


def write_files(
    folder: Folder, files: Iterable[OutputFile], memory_budget: int, advance: Callable[[int], None]
) -> list[WrittenFile]:
    """On a disk they are synced at the end, so that one file's sync does not hold up the next."""
    written = []
    with ExitStack() as unsynced:
        for file in files:
            stream = FileStream(unsynced.enter_context(folder.create(file.name, memory_budget, file.size)), advance)
            checksum = file.fill(stream)
            written.append(WrittenFile(stream.position, checksum))
            if folder.is_remote:  # an open upload holds memory
                unsynced.close()
    return written
