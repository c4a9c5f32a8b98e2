"""Our data files: safetensors, whose last tensor is a table with a checksum for each block of the bytes before it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import torch
import xxhash

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.base import FileStream, OutputFile
from sharded_ckpt.formats.native.blocks import BLOCK_SIZE, DIGEST_BYTES, BlockWriter
from sharded_ckpt.formats.safetensors_header import MAX_HEADER_BYTES, HeaderEntry, encode_header, framed
from sharded_ckpt.memory import ScratchBuffer, host_chunks
from sharded_ckpt.planning.boxes import Box, KeyPath, Shape

CHECKSUMS = "__checksums__"

_ESCAPES = str.maketrans({character: f"%{ord(character):02X}" for character in "%/@#"})


class NamedBox(NamedTuple):
    node: int | None  # its number in the rank's structure; None for a plain value
    address: str
    box: Box
    data: torch.Tensor


def path_name(path: KeyPath) -> str:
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


def lay_out(name: str, boxes: Sequence[NamedBox], chunk_bytes: int) -> OutputFile:
    """One rank's boxes as a data file. Filling it returns the checksum that the manifest records."""

    @torch.inference_mode()
    def fill(stream: FileStream) -> str:
        ordered = sorted(boxes, key=lambda each: -each.data.itemsize)  # keeps every tensor aligned
        blocks, scratch = BlockWriter(stream), ScratchBuffer()
        blocks.write(_header(ordered))
        for each in ordered:
            for chunk in host_chunks(each.data, scratch, chunk_bytes):
                blocks.write(chunk)
        stream.write(table := blocks.finish())
        return xxhash.xxh3_64_hexdigest(table)

    return OutputFile(name, fill, sum(each.data.nbytes for each in boxes))


def _header(boxes: Sequence[NamedBox]) -> bytes:
    text, end = encode_header((name + piece_suffix(box.offset), data.dtype, box.size) for _, name, box, data in boxes)
    # The table's size depends on the header's, so the header leaves a fixed room for the table's entry.
    length = -(-(8 + len(text) + 160) // 64) * 64 - 8
    if length > MAX_HEADER_BYTES:
        raise CheckpointError(f"{len(boxes)} tensors are too many for one rank. Stack small tensors into larger ones.")
    table_size = -(-(8 + length + end) // BLOCK_SIZE) * DIGEST_BYTES
    table = msgspec.json.encode({CHECKSUMS: HeaderEntry("U8", (table_size,), (end, end + table_size))})
    return framed(text[:-1] + b"," + table[1:], length)
