"""An open file of another tool's, for the read schedule."""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import torch
from zlib_ng import zlib_ng

from sharded_ckpt.formats.base import Extent, FileFacts
from sharded_ckpt.formats.foreign import safetensors_file, torch_file
from sharded_ckpt.formats.foreign.addresses import Archived, Enclosed, InSafetensors, Raw, Record
from sharded_ckpt.formats.foreign.objects import nodes_within
from sharded_ckpt.formats.foreign.spans import DamagedFileError, Span, UnreadableError, damaged
from sharded_ckpt.planning.boxes import Box, span
from sharded_ckpt.state.stored import StoredTensor
from sharded_ckpt.storage.base import ByteRange, Folder


class ForeignFile:
    has_blocks = False

    def __init__(self, folder: Folder, name: str, facts: FileFacts) -> None:
        size = folder.size(name) or 0
        self._reader = folder.open(name)
        self._file = Span(self._reader, name, folder / name, size)
        self._records: dict[int, Record] = {}  # those with a checksum that hold a located box, by their start
        self._begun: dict[int, tuple[Record, int]] = {}  # with the checksum so far, by where the next read must start
        self._checked: set[Record] = set()
        self._enclosed: dict[Enclosed, Span] = {}
        self._found: dict[Hashable, object] = {}
        try:
            if facts.size not in (None, size):
                raise damaged(folder / name, f"it has {size} bytes, not {facts.size}")
            if facts.fingerprint is not None and facts.fingerprint != self._file.fingerprint():
                raise DamagedFileError(
                    f"{folder / name} is left from another save, or changed during the load. Remove it."
                )
        except BaseException:
            self._reader.close()
            raise

    def locate(self, address: Hashable, box: Box, dtype: torch.dtype) -> Extent:
        if isinstance(address, Enclosed):
            self._enclosed[address] = self._file.part(*address)
            return Extent(address.offset, (1,))
        raw = address if isinstance(address, Raw) else self._look_up(address, box, dtype)
        if box.volume:
            self._file.require(raw.offset, span(box.size, raw.strides) * dtype.itemsize)
        if raw.record is not None and raw.record.crc:
            self._records[raw.record.start] = raw.record
        return Extent(raw.offset, raw.strides)

    def window(self, start: int, stop: int) -> "_CrcWindow":
        return _CrcWindow(self._reader.window(start, stop), self._records, self._begun, self._checked, self._file.where)

    def close(self) -> None:
        self._reader.close()

    def damaged_blocks(self, chunk_bytes: int, advance: Callable[[int], None]) -> Iterator[str]:
        """Read each record that holds a located box, and describe those that fail their checksum."""
        for file in self._enclosed.values():
            for node in nodes_within(torch_file.parse(file)):
                if isinstance(node, StoredTensor):
                    self.locate(node.address(0), node.boxes[0], node.dtype)
        buffer = memoryview(bytearray(chunk_bytes))
        for record in sorted(set(self._records.values()) - self._checked):
            crc = 0
            for done in range(0, record.size, chunk_bytes):
                chunk = buffer[: record.size - done]
                self._reader.read_into(chunk, record.start + done)
                crc = zlib_ng.crc32(chunk, crc)
                advance(len(chunk))
            if crc != record.crc:
                yield str(_failed(self._file.where, record))

    def _look_up(self, address: Hashable, box: Box, dtype: torch.dtype) -> Raw:
        if isinstance(address, InSafetensors):
            found: object = self._listing.get(address.key)
        else:
            assert isinstance(address, Archived)
            if address not in self._found:
                self._found[address] = torch_file.parse(self._file.part(*address))
            found = self._found[address]
        if not isinstance(found, StoredTensor) or (found.dtype, found.shape) != (dtype, box.size):
            raise damaged(self._file.where, "it does not hold a tensor that its index describes")
        raw = found.address(0)
        assert isinstance(raw, Raw)
        return raw

    @functools.cached_property
    def _listing(self) -> dict[str, StoredTensor]:
        return safetensors_file.parse(self._file).tensors


class _CrcWindow(NamedTuple):
    """A zip checksum covers a whole storage, so it is checked by reads that go through one from start to end."""

    data: ByteRange
    records: dict[int, Record]
    begun: dict[int, tuple[Record, int]]
    checked: set[Record]
    where: str

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.data.read_into(buffer, offset)
        record, crc = self.begun.pop(offset, (self.records.get(offset), 0))
        if record is None:
            return
        crc, stop = zlib_ng.crc32(buffer, crc), offset + len(buffer)
        if stop < record.start + record.size:
            self.begun[stop] = record, crc
        elif stop == record.start + record.size:
            if crc != record.crc:
                raise _failed(self.where, record)
            self.checked.add(record)


def _failed(where: str, record: Record) -> UnreadableError:
    return damaged(where, f"bytes {record.start} to {record.start + record.size} fail their checksum")
