"""A checkpoint that is one torch.save file. Two more records hold what stock lacks, and the comment finds them."""

import io
import struct
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

import xxhash

from sharded_ckpt.formats.base import FileStream
from sharded_ckpt.formats.native import manifest
from sharded_ckpt.formats.native.blocks import BLOCK_SIZE, BlockWriter
from sharded_ckpt.formats.native.file_names import EXTRAS
from sharded_ckpt.formats.stock_file import BytesOf, Stretch
from sharded_ckpt.formats.torch_save import archive
from sharded_ckpt.storage.base import Folder

_MAGIC = b"sharded-ckpt"
# The magic, the save's ID and order, where the tail starts, the manifest's start and length, and the file's size.
# The tail is all that follows the blocks with checksums, and it ends with a checksum of its own.
_COMMENT = struct.Struct("<12s16sQQQQQ")
_COMMENT_BYTES = _COMMENT.size + 8
_END_RECORD = struct.Struct("<4s16xH")


class Comment(NamedTuple):
    magic: bytes
    save_id: bytes
    order: int
    tail_start: int
    manifest_start: int
    manifest_bytes: int
    file_bytes: int


def fill(
    stream: FileStream,
    file: archive.TorchFile,
    extras: Sequence[Stretch],
    extra_bytes: int,
    bytes_of: BytesOf,
    describe: Callable[[manifest.StockRecord], manifest.Manifest],
) -> None:
    """`describe` is called once the data is written."""
    blocks, held_back = BlockWriter(stream), io.BytesIO()
    with archive.open_archive(blocks) as records:
        file.write_records(records, bytes_of)
        archive.add_stretches(records, EXTRAS, extra_bytes, extras, bytes_of)
        tail_start = blocks.tell()
        record = describe(manifest.StockRecord("", tail_start, BLOCK_SIZE, blocks.finish(then=held_back), 0))
        start = archive.add_bytes(records, manifest.MANIFEST, data := manifest.encode(record))
        records.comment = bytes(_COMMENT_BYTES)
    blocks.finish()
    manifest.require_readable(data)
    comment = Comment(_MAGIC, record.save_id.encode(), record.order, tail_start, start, len(data), blocks.tell())
    tail = held_back.getvalue()[:-_COMMENT_BYTES] + _COMMENT.pack(*comment)
    stream.write(tail + xxhash.xxh3_64_digest(tail))


def peek(place: Folder) -> tuple[int, str] | None:
    """The order and save ID of the file at this path, unverified; None if it is not one of ours."""
    with suppress(FileNotFoundError, ValueError):
        if (comment := _comment_of(place.parent(), place.name)) is not None:
            return comment.order, comment.save_id.decode()
    return None


def read_manifest(folder: Folder, name: str) -> tuple[bytes, int] | None:
    """With the file's size. None if the file is not one of ours, or another program has rewritten it."""
    if (comment := _comment_of(folder, name)) is None:
        return None
    if not 8 <= (length := comment.file_bytes - comment.tail_start) <= 2 * manifest.MAX_MANIFEST_BYTES:
        raise manifest.damaged(folder / name, "its zip comment points outside it")
    tail = _read(folder, name, comment.tail_start, length)
    if xxhash.xxh3_64_digest(tail[:-8]) != tail[-8:]:
        raise manifest.damaged(folder / name, "its manifest or its zip directory fails its checksum")
    return tail[comment.manifest_start - comment.tail_start :][: comment.manifest_bytes], comment.file_bytes


def _comment_of(folder: Folder, name: str) -> Comment | None:
    if (size := folder.size(name) or 0) < (length := _END_RECORD.size + _COMMENT_BYTES):
        return None
    end = _read(folder, name, size - length, length)
    comment = Comment(*_COMMENT.unpack_from(end, _END_RECORD.size))
    has_our_ending = _END_RECORD.unpack_from(end) == (b"PK\5\6", _COMMENT_BYTES)
    # Either sign will do, so that one flipped bit is found as damage.
    return comment if (comment.magic == _MAGIC or has_our_ending) and comment.file_bytes == size else None


def _read(folder: Folder, name: str, start: int, length: int) -> bytes:
    data = bytearray(length)
    with closing(folder.open(name)) as reader:
        reader.read_into(memoryview(data), start)
    return bytes(data)
