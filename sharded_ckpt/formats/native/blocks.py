"""Files with a checksum for each block: a stream that makes the table, and a reader that no byte leaves unchecked."""

from collections.abc import Callable, Iterator

import numpy as np
import xxhash

from sharded_ckpt.errors import CheckpointError, some
from sharded_ckpt.formats.native import manifest
from sharded_ckpt.formats.stock_file import Output
from sharded_ckpt.storage.base import ByteRange, OpenFile

BLOCK_SIZE = 2**20
DIGEST_BYTES = 8


class BlockWriter:
    """Hashes each block just before writing it, while it is in the CPU's cache."""

    def __init__(self, file: Output) -> None:
        self._file = file
        self._block = memoryview(bytearray(BLOCK_SIZE))
        self._filled = self._position = 0
        self._table = bytearray()

    def write(self, data: bytes | memoryview) -> int:
        view, count = memoryview(data), len(data)
        while self._filled + len(view) >= BLOCK_SIZE:
            room = BLOCK_SIZE - self._filled
            if self._filled:
                self._block[self._filled :] = view[:room]
            self._emit(self._block if self._filled else view[:room])
            self._filled, view = 0, view[room:]
        self._block[self._filled : self._filled + len(view)] = view
        self._filled += len(view)
        self._position += count
        return count

    def tell(self) -> int:
        return self._position

    def flush(self) -> None:
        pass

    def finish(self, then: Output | None = None) -> bytes:
        """Returns the table. What is written from now on goes to `then`, once `finish` is called again."""
        if self._filled:
            self._emit(self._block[: self._filled])
        table, self._filled, self._file = bytes(self._table), 0, then or self._file
        return table

    def _emit(self, block: memoryview) -> None:
        self._table += xxhash.xxh3_64_digest(block)
        self._file.write(block)


class BlockReader:
    """Of a file's first `covered` bytes."""

    has_blocks = True

    def __init__(self, reader: OpenFile, where: str, covered: int, block_size: int, table: bytes | memoryview) -> None:
        self.where, self.covered, self.block_size = where, covered, block_size
        self._reader, self._table = reader, table
        self.edge = -1, memoryview(b"")  # the last block that was wanted only in part, with its number

    def window(self, start: int, stop: int) -> "_CheckedWindow":
        if not 0 <= start <= stop <= self.covered:
            raise manifest.damaged(self.where, "its header points outside it")
        first, last, edge = start // self.block_size, -(-stop // self.block_size), self.edge
        begin, end = (first + (edge[0] == first)) * self.block_size, min(last * self.block_size, self.covered)
        return _CheckedWindow(self, self._reader.window(min(begin, end), end), edge)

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
            start, stop = number * self.block_size, number * self.block_size + len(data)
            held = f" (they hold {some(found)})" if (found := self._tensors_between(start, stop)) else ""
            raise manifest.damaged(self.where, f"bytes {start} to {stop} fail their checksum{held}")

    def _tensors_between(self, start: int, stop: int) -> list[str]:
        return []


class _CheckedWindow:
    """Whole blocks go straight to the caller's memory. The block at an edge is kept for the next read."""

    def __init__(self, file: BlockReader, blocks: ByteRange, edge: tuple[int, memoryview]) -> None:
        """`blocks` lack the first one if it is the `edge`."""
        self._file, self._blocks, self._first_edge, self._edge = file, blocks, edge, edge

    def read_into(self, buffer: memoryview, offset: int) -> None:
        size = self._file.block_size
        while len(buffer):
            number, skip = divmod(offset, size)
            length = min(size, self._file.covered - number * size)
            count = min(len(buffer), length - skip)
            if number == self._first_edge[0]:
                buffer[:count] = self._first_edge[1][skip : skip + count]
            elif count == length:
                self._read_block(number, buffer[:count])
            else:
                if number != self._edge[0]:
                    # A new one each time, since another thread's window may still have the last.
                    self._read_block(number, block := np.empty(length, np.uint8).data)
                    self._edge = self._file.edge = number, block
                buffer[:count] = self._edge[1][skip : skip + count]
            buffer, offset = buffer[count:], offset + count

    def _read_block(self, number: int, into: memoryview) -> None:
        self._blocks.read_into(into, number * self._file.block_size)
        self._file.check_block(number, into)
