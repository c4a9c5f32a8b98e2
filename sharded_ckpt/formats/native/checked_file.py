"""Reads one of our data files, checking each block against its checksum."""

from collections.abc import Callable, Hashable, Iterator

import torch
import xxhash

from sharded_ckpt.errors import CheckpointError, some
from sharded_ckpt.formats.base import Extent
from sharded_ckpt.formats.native import manifest
from sharded_ckpt.formats.native.data_file import CHECKSUMS, DIGEST_BYTES, piece_suffix
from sharded_ckpt.formats.safetensors_header import MAX_HEADER_BYTES, HeaderEntry, decode_header, listed_as
from sharded_ckpt.planning.boxes import Box, row_major_strides
from sharded_ckpt.storage.base import ByteRange, Folder


class CheckedFile:
    """An open data file. No byte leaves it unverified."""

    has_blocks = True

    def __init__(self, folder: Folder, record: manifest.File) -> None:
        self.where = folder / record.name
        self.block_size = record.block_size
        table_size = -(-record.size // (record.block_size + DIGEST_BYTES)) * DIGEST_BYTES
        self.covered = record.size - table_size
        self._listing: dict[str, HeaderEntry] = {}
        self._data_start = 0
        if (size := folder.size(record.name)) != record.size or self.covered < 8:
            raise manifest.damaged(self.where, f"it has {size or 0} bytes, not {record.size}")
        self._reader = folder.open(record.name)
        try:
            self._table = memoryview(bytearray(table_size))
            self._reader.read_into(self._table, self.covered)
            if xxhash.xxh3_64_hexdigest(self._table) != record.checksum:
                raise manifest.damaged(self.where, "its checksums are not those that the manifest records")
            self._read_header()
        except BaseException:
            self._reader.close()
            raise

    @property
    def data_bytes(self) -> int:
        return self.covered - self._data_start

    def find(self, address: Hashable, box: Box, dtype: torch.dtype) -> int | None:
        """Where a box starts; None if the file does not hold it with this dtype and size."""
        if (listed := self._listing.get(f"{address}{piece_suffix(box.offset)}")) is None:
            return None
        start, stop = listed.data_offsets
        fits = (listed.dtype, listed.shape, stop - start) == listed_as(dtype, box.size)
        return self._data_start + start if fits and 0 <= start <= stop <= self.data_bytes else None

    def locate(self, address: Hashable, box: Box, dtype: torch.dtype) -> Extent:
        if (start := self.find(address, box, dtype)) is None:
            raise manifest.damaged(self.where, f"it does not hold {address} as the manifest describes it")
        return Extent(start, row_major_strides(box.size))

    def seems_to_hold(self, sample: memoryview, offset: int) -> bool:
        """Whether these bytes are there, with no checksum. It costs much less than a block."""
        stored = bytearray(len(sample))
        self._reader.read_into(memoryview(stored), offset)
        return stored == sample

    def read_block(self, number: int, into: memoryview) -> None:
        """Fills the start of a buffer, which may be longer than the last block."""
        into = into[: self.covered - number * self.block_size]
        self._reader.read_into(into, number * self.block_size)
        self.check_block(number, into)

    def window(self, start: int, stop: int) -> "_CheckedWindow":
        if not 0 <= start <= stop <= self.covered:
            raise manifest.damaged(self.where, "its header points outside it")
        first, last = start // self.block_size, -(-stop // self.block_size)
        blocks = self._reader.window(first * self.block_size, min(last * self.block_size, self.covered))
        return _CheckedWindow(self, blocks)

    def close(self) -> None:
        self._reader.close()

    def damaged_blocks(self, chunk_bytes: int, advance: Callable[[int], None]) -> Iterator[str]:
        buffer = memoryview(bytearray(max(1, chunk_bytes // self.block_size) * self.block_size))
        for offset in range(0, self.covered, len(buffer)):
            chunk = buffer[: self.covered - offset]
            self._reader.read_into(chunk, offset)
            advance(len(chunk))
            for start in range(0, len(chunk), self.block_size):
                try:
                    self.check_block((offset + start) // self.block_size, chunk[start : start + self.block_size])
                except CheckpointError as error:
                    yield str(error)

    def check_block(self, number: int, data: memoryview) -> None:
        if xxhash.xxh3_64_digest(data) != self._table[number * DIGEST_BYTES : (number + 1) * DIGEST_BYTES]:
            start = number * self.block_size
            cause = f"bytes {start} to {start + len(data)} fail their checksum"
            raise manifest.damaged(self.where, cause + self._contents(start, start + len(data)))

    def _contents(self, start: int, stop: int) -> str:
        start, stop = start - self._data_start, stop - self._data_start
        names = [
            name.rpartition("@")[0].replace("/", ".")
            for name, listed in self._listing.items()
            if listed.data_offsets[0] < stop and start < listed.data_offsets[1] and name != CHECKSUMS
        ]
        return f" (they hold {some(names)})" if names else ""

    def _read_header(self) -> None:
        prefix = memoryview(bytearray(8))
        self._reader.read_into(prefix, 0)
        length = int.from_bytes(prefix, "little")
        if length > min(MAX_HEADER_BYTES, self.covered - 8):
            raise manifest.damaged(self.where, "its header is longer than the file")
        text = memoryview(bytearray(length))
        self._reader.read_into(text, 8)
        self._data_start = 8 + length
        # Parsed before it is verified only so that a damaged first block can be reported with its tensors' names.
        try:
            self._listing, _ = decode_header(text)
        except (ValueError, RecursionError) as error:
            raise manifest.damaged(self.where, f"its header does not parse ({error})") from error
        verified = memoryview(bytearray(self._data_start))
        self.window(0, self._data_start).read_into(verified, 0)
        if verified[8:] != text:
            raise manifest.damaged(self.where, "its header changed while it was being read")


class _CheckedWindow:
    """Whole blocks go straight to the caller's memory. The block at an edge is kept for the next read."""

    def __init__(self, file: CheckedFile, blocks: ByteRange) -> None:
        self._file = file
        self._blocks = blocks
        self._kept = memoryview(b"")
        self._kept_number = -1

    def read_into(self, buffer: memoryview, offset: int) -> None:
        size = self._file.block_size
        while len(buffer):
            number, skip = divmod(offset, size)
            length = min(size, self._file.covered - number * size)
            count = min(len(buffer), length - skip)
            if count == length:
                self._read_block(number, buffer[:count])
            else:
                if number != self._kept_number:
                    self._kept = self._kept or memoryview(bytearray(min(size, self._file.covered)))
                    self._kept_number = -1
                    self._read_block(number, self._kept[:length])
                    self._kept_number = number
                buffer[:count] = self._kept[skip : skip + count]
            buffer, offset = buffer[count:], offset + count

    def _read_block(self, number: int, into: memoryview) -> None:
        self._blocks.read_into(into, number * self._file.block_size)
        self._file.check_block(number, into)
