"""The one writer: it fills a file that a format has laid out, front to back, and makes it durable."""

from collections.abc import Callable
from typing import NamedTuple

from sharded_ckpt.formats.base import FileStream, OutputFile
from sharded_ckpt.storage.base import Folder


class WrittenFile(NamedTuple):
    size: int
    checksum: object  # if its format gives one


def write_file(folder: Folder, file: OutputFile, memory_budget: int, advance: Callable[[int], None]) -> WrittenFile:
    with folder.create(file.name, memory_budget) as sink:
        checksum = file.fill(stream := FileStream(sink, advance))
    return WrittenFile(stream.position, checksum)
