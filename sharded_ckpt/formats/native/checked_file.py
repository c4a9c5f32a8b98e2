"""Reads one of our data files, checking each block against its checksum."""

from collections.abc import Hashable

import torch
import xxhash

from sharded_ckpt.formats.base import Extent
from sharded_ckpt.formats.native import manifest
from sharded_ckpt.formats.native.blocks import DIGEST_BYTES, BlockReader
from sharded_ckpt.formats.native.data_file import CHECKSUMS, piece_suffix
from sharded_ckpt.formats.safetensors_header import MAX_HEADER_BYTES, HeaderEntry, decode_header, listed_as
from sharded_ckpt.planning.boxes import Box, row_major_strides
from sharded_ckpt.storage.base import Folder


class CheckedFile(BlockReader):
    """An open data file. No byte leaves it unverified."""

    def __init__(self, folder: Folder, record: manifest.File) -> None:
        table_size = -(-record.size // (record.block_size + DIGEST_BYTES)) * DIGEST_BYTES
        where, covered = folder / record.name, record.size - table_size
        self._listing: dict[str, HeaderEntry] = {}
        self._data_start = 0
        # In a bucket this would be one more request, and a short file fails the next read too.
        if (size := record.size if folder.is_remote else folder.size(record.name)) != record.size or covered < 8:
            raise manifest.damaged(where, f"it has {size or 0} bytes, not {record.size}")
        table = memoryview(bytearray(table_size))
        super().__init__(folder.open(record.name), where, covered, record.block_size, table)
        try:
            self._reader.read_into(table, covered)
            if xxhash.xxh3_64_hexdigest(table) != record.checksum:
                raise manifest.damaged(where, "its checksums are not those that the manifest records")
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

    def _tensors_between(self, start: int, stop: int) -> list[str]:
        start, stop = start - self._data_start, stop - self._data_start
        return [
            name.rpartition("@")[0].replace("/", ".")
            for name, listed in self._listing.items()
            if listed.data_offsets[0] < stop and start < listed.data_offsets[1] and name != CHECKSUMS
        ]

    def _read_header(self) -> None:
        """Its blocks are read once, and the last is kept for the tensors that follow."""
        self._reader.read_into(memoryview(head := bytearray(min(self.block_size, self.covered))), 0)
        length = int.from_bytes(head[:8], "little")
        if length > min(MAX_HEADER_BYTES, self.covered - 8):
            raise manifest.damaged(self.where, "its header is longer than the file")
        self._data_start = 8 + length
        count = -(-self._data_start // self.block_size)
        if rest := bytearray(min(count * self.block_size, self.covered) - len(head)):
            self._reader.read_into(memoryview(rest), len(head))
            head += rest
        # Parsed before it is verified only so that a damaged first block can be reported with its tensors' names.
        try:
            self._listing, _ = decode_header(memoryview(head)[8 : self._data_start])
        except (ValueError, RecursionError) as error:
            raise manifest.damaged(self.where, f"its header does not parse ({error})") from error
        for number in range(count):
            self.check_block(number, block := memoryview(head)[number * self.block_size :][: self.block_size])
            self.edge = number, block
