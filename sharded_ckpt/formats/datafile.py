"""Our data files: safetensors, whose last tensor is a table with a checksum for each block of the bytes before it."""

import socket
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import torch
import xxhash

from sharded_ckpt.errors import CheckpointError, some
from sharded_ckpt.formats import manifest
from sharded_ckpt.formats.stored import Extent
from sharded_ckpt.memory import Scratch, bytes_of, copy_values, is_raw
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import Box, Shape, row_major_strides, split, whole
from sharded_ckpt.planning.writes import Path
from sharded_ckpt.storage.base import ByteRange, Folder, Writer

BLOCK_SIZE = 2**20
CHECKSUMS = "__checksums__"
MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit

_DIGEST_BYTES = 8
SAFETENSORS_DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}
_ESCAPES = str.maketrans({character: f"%{ord(character):02X}" for character in "%/@#"})


class Piece(NamedTuple):
    path: Path
    offset: Shape
    data: torch.Tensor


class _Listed(msgspec.Struct, gc=False):
    dtype: str
    shape: Shape
    data_offsets: tuple[int, int]


def path_name(path: Path) -> str:
    """A key path as text that no other path shares."""
    name = "/".join(map(str, path))
    if name.count("/") == len(path) - 1 and int not in map(type, path) and not any(map(name.__contains__, "%@#")):
        return name
    return "/".join(key.translate(_ESCAPES) if isinstance(key, str) else f"#{key}" for key in path)


def _piece_name(name: Hashable, offset: Shape) -> str:
    return f"{name}@{','.join(map(str, offset))}"


def host_chunks(tensor: torch.Tensor, scratch: Scratch, chunk_bytes: int) -> Iterator[memoryview]:
    """A non-empty tensor's bytes in row-major order. Each chunk is valid until the next is asked for."""
    if is_raw(tensor):
        yield bytes_of(tensor)
        return
    for box in split(whole(tensor.shape), row_major_strides(tensor.shape), chunk_bytes // tensor.itemsize):
        staged = scratch.take(box.volume, tensor.dtype, pinned=tensor.is_cuda)
        copy_values(staged.view(box.size), tensor[box.slices()])
        yield bytes_of(staged)


def write(
    folder: Folder, save_id: str, rank: int, pieces: Sequence[Piece], options: Options, advance: Callable[[int], None]
) -> manifest.File:
    """Write one rank's boxes, durably."""
    pieces = sorted(pieces, key=lambda piece: -piece.data.itemsize)  # keeps every tensor aligned
    header, covered = _header(pieces)
    name = manifest.data_file_name(save_id, rank)
    scratch = Scratch()
    with folder.create(name, options.memory_budget) as file, torch.inference_mode():
        blocks = _BlockWriter(file, advance)
        blocks.add(memoryview(header))
        for piece in pieces:
            for chunk in host_chunks(piece.data, scratch, options.chunk_bytes):
                blocks.add(chunk)
        table = blocks.finish()
        file.write(memoryview(table))
    checksum = xxhash.xxh3_64_hexdigest(table)
    return manifest.File(name, rank, socket.gethostname(), covered + len(table), BLOCK_SIZE, checksum)


def _listing_of(dtype: torch.dtype, shape: Shape, start: int, end: int) -> _Listed:
    """A dtype that safetensors lacks is listed as its bytes."""
    name = SAFETENSORS_DTYPES.get(dtype)
    return _Listed(name or "U8", shape if name else (*shape, dtype.itemsize), (start, end))


def _header(pieces: Sequence[Piece]) -> tuple[bytes, int]:
    """The header, and how many bytes precede the checksum table."""
    listing: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for path, offset, data in pieces:
        start, end = end, end + data.nbytes
        listing[_piece_name(path_name(path), offset)] = _listing_of(data.dtype, tuple(data.shape), start, end)
    text = msgspec.json.encode(listing)[:-1]
    # The table's size depends on the header's, so the header leaves a fixed room for the table's entry.
    length = -(-(8 + len(text) + 160) // 64) * 64 - 8
    if length > MAX_HEADER_BYTES:
        raise CheckpointError(f"{len(pieces)} tensors are too many for one rank. Stack small tensors into larger ones.")
    covered = 8 + length + end
    table_size = -(-covered // BLOCK_SIZE) * _DIGEST_BYTES
    text += b"," + msgspec.json.encode({CHECKSUMS: _Listed("U8", (table_size,), (end, end + table_size))})[1:]
    return length.to_bytes(8, "little") + text.ljust(length), covered


class _BlockWriter:
    """Hashes each block just before writing it, while it is in the CPU's cache."""

    def __init__(self, file: Writer, advance: Callable[[int], None]) -> None:
        self._file = file
        self._advance = advance
        self._block = memoryview(bytearray(BLOCK_SIZE))
        self._filled = 0
        self._table = bytearray()

    def add(self, data: memoryview) -> None:
        while self._filled + len(data) >= BLOCK_SIZE:
            room = BLOCK_SIZE - self._filled
            if self._filled:
                self._block[self._filled :] = data[:room]
            self._emit(self._block if self._filled else data[:room])
            self._filled, data = 0, data[room:]
        self._block[self._filled : self._filled + len(data)] = data
        self._filled += len(data)

    def finish(self) -> bytes:
        if self._filled:
            self._emit(self._block[: self._filled])
        return bytes(self._table)

    def _emit(self, block: memoryview) -> None:
        self._table += xxhash.xxh3_64_digest(block)
        self._file.write(block)
        self._advance(len(block))


class CheckedFile:
    """An open data file. No byte leaves it unverified."""

    def __init__(self, folder: Folder, record: manifest.File) -> None:
        self.where = folder / record.name
        self.block_size = record.block_size
        table_size = -(-record.size // (record.block_size + _DIGEST_BYTES)) * _DIGEST_BYTES
        self.covered = record.size - table_size
        self._listing: dict[str, _Listed] = {}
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

    def locate(self, address: Hashable, box: Box, dtype: torch.dtype) -> Extent:
        listed = self._listing.get(_piece_name(address, box.offset))
        start = listed.data_offsets[0] if listed else 0
        if listed != _listing_of(dtype, box.size, start, start + box.volume * dtype.itemsize) or start < 0:
            raise manifest.damaged(self.where, f"it does not hold {address} as the manifest describes it")
        return Extent(self._data_start + start, row_major_strides(box.size))

    def window(self, start: int, stop: int) -> "_CheckedWindow":
        if not 0 <= start <= stop <= self.covered:
            raise manifest.damaged(self.where, "its header points outside it")
        first, last = start // self.block_size, -(-stop // self.block_size)
        blocks = self._reader.window(first * self.block_size, min(last * self.block_size, self.covered))
        return _CheckedWindow(self, blocks)

    def close(self) -> None:
        self._reader.close()

    def damaged_blocks(self, chunk_bytes: int) -> Iterator[str]:
        """Read the whole file, and describe each block that fails its checksum."""
        buffer = memoryview(bytearray(max(1, chunk_bytes // self.block_size) * self.block_size))
        for offset in range(0, self.covered, len(buffer)):
            chunk = buffer[: self.covered - offset]
            self._reader.read_into(chunk, offset)
            for start in range(0, len(chunk), self.block_size):
                try:
                    self.check_block((offset + start) // self.block_size, chunk[start : start + self.block_size])
                except CheckpointError as error:
                    yield str(error)

    def check_block(self, number: int, data: memoryview) -> None:
        if xxhash.xxh3_64_digest(data) != self._table[number * _DIGEST_BYTES : (number + 1) * _DIGEST_BYTES]:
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
            listing = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
            listing.pop("__metadata__", None)
            decode = msgspec.json.Decoder(_Listed).decode
            self._listing = {name: decode(listed) for name, listed in listing.items()}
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
