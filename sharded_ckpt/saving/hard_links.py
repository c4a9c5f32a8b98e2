"""Shares a data file with the checkpoint before, by a hard link, when all that it holds is unchanged.

Only bytes decide. The file is linked first and then read in full through its new name, so what a checkpoint inherits is
what was checked, whatever becomes of the earlier checkpoint meanwhile.
"""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

import msgspec
import torch

from sharded_ckpt.errors import CheckpointDamagedError, explain
from sharded_ckpt.formats.native import manifest
from sharded_ckpt.formats.native.checked_file import CheckedFile
from sharded_ckpt.formats.native.data_file import NamedBox
from sharded_ckpt.memory import ScratchBuffer, bytes_of, host_chunks, is_raw
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import flat_range_boxes
from sharded_ckpt.reporting import log, warn
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import open_folder

_MIN_CHECKPOINT_BYTES = 2**20
# A few samples settle the usual case, in which training has changed everything.
_SAMPLES, _MIN_EQUAL_SAMPLES, _SAMPLE_BYTES = 32, 4, 4096


class EarlierFile(NamedTuple):
    path: str  # of its checkpoint, as typed, for each rank to resolve
    file: manifest.File


def earlier_files(paths: Iterable[str], size: int) -> list[list[EarlierFile]] | None:
    """What each rank of this many wrote to these checkpoints; None if they are not worth comparing with."""
    of_rank: list[list[EarlierFile]] = [[] for _ in range(size)]
    for path in {open_folder(path, {}).identity(): path for path in paths}.values():
        files = manifest.read_files(open_folder(path, {}))
        for file in files if sum(file.size for file in files) >= _MIN_CHECKPOINT_BYTES else ():
            if file.rank < size:
                of_rank[file.rank].append(EarlierFile(path, file))
    return of_rank if any(of_rank) else None


class LinkedFile:
    """One rank's try at using an earlier file as its kept file."""

    def __init__(self, folder: Folder, name: str, options: Options, advance: Callable[[], None]) -> None:
        self._folder = folder
        self._name = name
        self._chunk_bytes = options.chunk_bytes
        self._advance = advance
        self._scratch = ScratchBuffer()
        self._target = ""
        self._record: manifest.File | None = None  # while the link exists
        self._checked: set[int] = set()

    @torch.inference_mode()
    def compare(self, candidates: Sequence[EarlierFile], pieces: Sequence[NamedBox]) -> set[int]:
        """Link the likeliest of the files, and return the nodes whose pieces it holds unchanged."""
        pieces = [piece for piece in pieces if piece.node is not None]
        best, most = None, _MIN_EQUAL_SAMPLES - 1
        for path, file in candidates if pieces else ():
            with self._giving_up_on_a_fault():
                folder = open_folder(path, {})
                if folder.size(file.name) is not None and (equal := self._equal_samples(folder, file, pieces)) > most:
                    best, most, self._target = file, equal, folder / file.name
        with self._giving_up_on_a_fault():
            if best is not None and self._folder.link(self._target, self._name):
                self._record = msgspec.structs.replace(best, name=self._name, kept=True)
                return self._unchanged(self._record, pieces)
        return set()

    def settle(self, kept: Sequence[NamedBox]) -> manifest.File | None:
        """Keep the link for these pieces and return its record, or remove it."""
        if self._record is not None:
            with self._giving_up_on_a_fault(), closing(CheckedFile(self._folder, self._record)) as file:
                # A value that has been erased or left out since must not come along unseen.
                if kept and sum(piece.data.nbytes for piece in kept) == file.data_bytes:
                    blocks = _Blocks(file, self._checked, self._advance)
                    for number in sorted(set(range(-(-file.covered // file.block_size))) - self._checked):
                        blocks.read(number)
                    return self._record
            self._folder.delete(self._name)
        return None

    def _equal_samples(self, folder: Folder, record: manifest.File, pieces: Sequence[NamedBox]) -> int:
        ends = list(itertools.accumulate(piece.data.nbytes for piece in pieces))
        equal = 0
        with closing(CheckedFile(folder, record)) as file:
            for position in (ends[-1] * (2 * number + 1) // (2 * _SAMPLES) for number in range(_SAMPLES)):
                index = bisect.bisect_right(ends, position)
                piece = pieces[index]
                if (start := file.find(piece.address, piece.box, piece.data.dtype)) is not None:
                    equal += self._sample_is_equal(file, start, piece, position - ends[index] + piece.data.nbytes)
                self._advance()
        return equal

    def _sample_is_equal(self, file: CheckedFile, start: int, piece: NamedBox, position: int) -> bool:
        data, size = piece.data, piece.data.itemsize
        first = position // size
        if is_raw(data):
            sample = bytes_of(data)[first * size :][:_SAMPLE_BYTES]
        else:
            box = flat_range_boxes(piece.box.size, first, min(data.numel(), first + _SAMPLE_BYTES // size))[0]
            sample = next(host_chunks(data[box.slices()], self._scratch, _SAMPLE_BYTES))
        return file.seems_to_hold(sample, start + first * size)

    def _unchanged(self, record: manifest.File, pieces: Sequence[NamedBox]) -> set[int]:
        with closing(CheckedFile(self._folder, record)) as file:
            starts = [file.find(piece.address, piece.box, piece.data.dtype) for piece in pieces]
            changed = {piece.node for piece, start in zip(pieces, starts, strict=True) if start is None}
            blocks = _Blocks(file, self._checked, self._advance)
            for start, index in sorted((start, index) for index, start in enumerate(starts) if start is not None):
                piece = pieces[index]
                size = piece.data.nbytes
                spared = size > file.block_size and not self._sample_is_equal(file, start, piece, size // 2)
                if spared or not blocks.hold(host_chunks(piece.data, self._scratch, self._chunk_bytes), start):
                    changed.add(piece.node)
        return {piece.node for piece in pieces if piece.node is not None} - changed

    @contextmanager
    def _giving_up_on_a_fault(self) -> Iterator[None]:
        try:
            yield
        except (OSError, CheckpointDamagedError) as error:
            if isinstance(error, CheckpointDamagedError):
                cause = str(error).replace(self._folder / self._name, self._target)
                warn(f"This save shares nothing with a damaged file of an earlier checkpoint. {cause}")
            else:
                log.debug("Sharing nothing with the checkpoint before: %s", explain(error))
            self._record = None
            self._folder.delete(self._name)


class _Blocks:
    """A file's blocks, one at a time. Each is checked as it is read."""

    def __init__(self, file: CheckedFile, checked: set[int], advance: Callable[[], None]) -> None:
        self._file, self._checked, self._advance = file, checked, advance
        self._block = bytearray(file.block_size)
        self._number = -1

    def read(self, number: int) -> None:
        if number != self._number:
            self._file.read_block(number, memoryview(self._block))
            self._number = number
            self._checked.add(number)
            self._advance()

    def hold(self, chunks: Iterable[memoryview], offset: int) -> bool:
        for chunk in chunks:
            while len(chunk):
                number, skip = divmod(offset, len(self._block))
                self.read(number)
                part = chunk[: len(self._block) - skip]
                if not self._block.startswith(part, skip):
                    return False
                chunk, offset = chunk[len(part) :], offset + len(part)
        return True
