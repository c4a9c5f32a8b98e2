"""Our data files: safetensors, whose last tensor is a table with a checksum for each block of the bytes before it."""

import functools
import math
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import torch
import xxhash

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats import manifest
from sharded_ckpt.memory import Scratch, bytes_of, copy_values, is_raw
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import Box, Shape, row_major_strides, split, whole
from sharded_ckpt.planning.writes import Path
from sharded_ckpt.storage.base import Folder, Writer

BLOCK_SIZE = 2**20
CHECKSUMS = "__checksums__"
MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit

DIGEST_BYTES = 8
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
    node: int | None  # its number in the rank's layout; None for a plain value
    address: str
    box: Box
    data: torch.Tensor


class Listed(msgspec.Struct, gc=False):
    dtype: str
    shape: Shape
    data_offsets: tuple[int, int]


def path_name(path: Path) -> str:
    """A key path as text that no other path shares."""
    try:
        name = "/".join(path)  # type: ignore[arg-type]
        if name.count("/") == len(path) - 1 and "%" not in name and "@" not in name and "#" not in name:
            return name
    except TypeError:
        pass  # a key is an integer
    return "/".join(key.translate(_ESCAPES) if isinstance(key, str) else f"#{key}" for key in path)


@functools.lru_cache(4096)
def piece_suffix(offset: Shape) -> str:
    """What follows the path in a box's name."""
    return f"@{','.join(map(str, offset))}"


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
    folder: Folder,
    save_id: str,
    rank: int,
    kept: bool,
    pieces: Sequence[Piece],
    options: Options,
    advance: Callable[[int], None],
) -> manifest.File:
    """Write one rank's boxes, durably."""
    pieces = sorted(pieces, key=lambda piece: -piece.data.itemsize)  # keeps every tensor aligned
    header, covered = _header(pieces)
    name = manifest.data_file_name(save_id, rank, kept)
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
    return manifest.File(name, rank, socket.gethostname(), covered + len(table), BLOCK_SIZE, checksum, kept)


@functools.lru_cache(4096)
def listed_as(dtype: torch.dtype, shape: Shape) -> tuple[str, Shape, int]:
    """A box's dtype and shape in the header, and its size. A dtype that safetensors lacks is listed as its bytes."""
    name = SAFETENSORS_DTYPES.get(dtype)
    return name or "U8", shape if name else (*shape, dtype.itemsize), math.prod(shape) * dtype.itemsize


def _header(pieces: Sequence[Piece]) -> tuple[bytes, int]:
    """The header, and how many bytes precede the checksum table."""
    listing: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for _, address, box, data in pieces:
        dtype, shape, size = listed_as(data.dtype, box.size)
        start, end = end, end + size
        listing[address + piece_suffix(box.offset)] = Listed(dtype, shape, (start, end))
    text = msgspec.json.encode(listing)[:-1]
    # The table's size depends on the header's, so the header leaves a fixed room for the table's entry.
    length = -(-(8 + len(text) + 160) // 64) * 64 - 8
    if length > MAX_HEADER_BYTES:
        raise CheckpointError(f"{len(pieces)} tensors are too many for one rank. Stack small tensors into larger ones.")
    covered = 8 + length + end
    table_size = -(-covered // BLOCK_SIZE) * DIGEST_BYTES
    text += b"," + msgspec.json.encode({CHECKSUMS: Listed("U8", (table_size,), (end, end + table_size))})[1:]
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
