"""A checkpoint's files for code that opens them by itself."""

import io
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import IO, Any, cast

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.base import DataFile
from sharded_ckpt.formats.native import single_file
from sharded_ckpt.formats.native.blocks import BLOCK_SIZE
from sharded_ckpt.formats.native.file_names import PREFIX
from sharded_ckpt.formats.native.source import NativeSource
from sharded_ckpt.options import Given
from sharded_ckpt.planning.copies import Copy
from sharded_ckpt.ranks.assembly import may_look
from sharded_ckpt.saving.copies import make_copies
from sharded_ckpt.saving.saver import saver
from sharded_ckpt.storage.base import Folder, OpenFile
from sharded_ckpt.storage.local import LocalFolder
from sharded_ckpt.storage.paths import open_folder

__all__ = ["on_every_disk", "verified_file"]


class _VerifiedBytes(io.RawIOBase):
    def __init__(self, file: DataFile, plain: OpenFile, covered: int, size: int) -> None:
        """What follows the `covered` bytes was checked with the manifest."""
        self.failure: CheckpointError | None = None
        self._file, self._plain, self._covered, self._size = file, plain, covered, size
        self._position, self._window, self._range = 0, file.window(0, 0), range(0)

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        start, stop = self._position, min(self._position + len(view), max(self._position, self._covered))
        try:
            if start < stop:
                if start not in self._range or stop - 1 not in self._range:
                    self._range = range(start, min(self._covered, max(stop, start + 4 * BLOCK_SIZE)))
                    self._window = self._file.window(self._range.start, self._range.stop)
                self._window.read_into(view[: stop - start], start)
            self._plain.read_into(view[stop - start :], stop)
        except CheckpointError as error:
            self.failure = error
            raise
        self._position += len(view)
        return len(view)


@contextmanager
def verified_file(place: Folder) -> Iterator[IO[bytes] | None]:
    """A portable file for `torch.load`, which checks nothing itself. None if the path holds anything else."""
    if place.kind() != "file" or (found := single_file.read_manifest(folder := place.parent(), place.name)) is None:
        yield None
        return
    source = NativeSource(found[0], place.path, (place.name, found[1]))
    with closing(source.open(folder, place.name)) as file, closing(folder.open(place.name)) as plain:
        reader = _VerifiedBytes(file, plain, source.manifest.stock_files[0].size, found[1])
        try:
            yield cast(IO[bytes], reader)
        finally:
            if reader.failure is not None:
                raise reader.failure from None  # torch hides it behind an error of its own


@contextmanager
def on_every_disk(path: str, given: Given, unwanted: str) -> Iterator[str]:
    """The folder's path, or on a rank that cannot see all of it, that of a temporary copy. Every rank calls this.

    The copy lacks our own files, and those whose names match `unwanted`.
    """
    with ExitStack() as stack:
        with saver.reading(f"copy {path}", given) as (team, options):
            folder, own = open_folder(path, options.storage_options), {}
            if may_look(team, options):
                names = (each for each in folder.files_below() if not each.startswith((PREFIX, "sharded_ckpt.")))
                own = {name: folder.size(name) or 0 for name in names if not re.fullmatch(unwanted, name)}
            sender, sizes = team.decide(own, lambda each: max(enumerate(each), key=lambda pair: sum(pair[1].values())))
            lacks_some = not sizes.items() <= own.items()
            # The ranks of one machine share a copy.
            machine = LocalFolder(tempfile.gettempdir()).identity() if lacks_some else None
            copy = stack.enter_context(tempfile.TemporaryDirectory()) if team.first_on_disk(machine) else None
            made = team.decide((machine, copy), lambda each: {rank: pair for rank, pair in enumerate(each) if pair[1]})
            if copy is not None:
                for name in sizes:
                    LocalFolder(copy).child(name).parent().make()
            copies = (Copy(sender, rank, *each) for rank in made for each in sizes.items())
            mine = [each for each in copies if team.rank in (each.sender, each.receiver)]
            chunk_bytes = team.from_rank(0, options.chunk_bytes)
            make_copies(team, folder if copy is None else LocalFolder(copy), mine, chunk_bytes)
        yield str(dict(made.values())[machine]) if lacks_some else path
