"""Bounded access to untrusted bytes, and the errors that the parsers share."""

import functools
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import xxhash

from sharded_ckpt.errors import CheckpointDamagedError, CheckpointError
from sharded_ckpt.planning.boxes import Shape
from sharded_ckpt.storage.base import ByteRange

MAX_INDEX_BYTES = 2**31  # of anything that is parsed whole: a pickle, a header, an index
MAX_DEPTH = 64
MAX_DIMENSIONS = 64

# Views and shared values let a small file describe much more than it holds. No real checkpoint goes beyond this.
MAX_GROWTH, FREE_BYTES = 64, 2**28

_BLOCK_BYTES = 8192
# What a parser runs into when its input does not have the structure that it should.
_MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    NotImplementedError,
    RecursionError,
    TypeError,
    ValueError,
    struct.error,
    zipfile.BadZipFile,
)


class UnreadableError(CheckpointError):
    """Damage, or something that we cannot read."""


class DamagedFileError(UnreadableError, CheckpointDamagedError):
    pass


def damaged(where: str, cause: str) -> DamagedFileError:
    return DamagedFileError(f"{where} is damaged: {cause}. Restore it from a copy, or use another checkpoint.")


@contextmanager
def parsing(where: str) -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise damaged(where, f"it is malformed ({cause[:200]})") from error


def count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError("a size or an offset is out of range")
    return value


def counts(values: Any) -> Shape:
    if not isinstance(values, list | tuple) or len(values) > MAX_DIMENSIONS:
        raise ValueError("a shape is not a short list of sizes")
    return tuple(map(count, values))


def inside(name: Any, where: str) -> str:
    """A file name from an index, which must stay within the checkpoint's folder."""
    if type(name) is not str:
        raise damaged(where, "a file name in it is not text")
    if "\0" in name or not {"", ".", ".."}.isdisjoint(name.replace("\\", "/").split("/")):
        raise damaged(where, f"it names the file {name[:200]!r}, which is not within its folder")
    return name


class InMemory(NamedTuple):
    data: memoryview

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = self.data[offset : offset + len(buffer)]


class Span:
    """A file or a part of one. Small reads share blocks, since each is a request on an object store."""

    def __init__(self, reader: ByteRange, name: str, where: str, size: int) -> None:
        self.name = name  # within the checkpoint's folder
        self.where = where
        self.start = 0  # in the file
        self.size = size

        def fetch(offset: int, length: int) -> bytes:
            data = bytearray(min(length, size - offset))
            reader.read_into(memoryview(data), offset)
            return bytes(data)

        self._fetch = fetch
        self._block = functools.lru_cache(8)(lambda number: fetch(number * _BLOCK_BYTES, _BLOCK_BYTES))

    def require(self, offset: int, length: int) -> None:
        if not 0 <= offset <= offset + length <= self.size:
            raise damaged(self.where, "it is truncated, or an offset in it points past its end")

    def part(self, offset: int, length: int) -> "Span":
        self.require(offset, length)
        part = object.__new__(Span)
        vars(part).update(vars(self), start=self.start + offset, size=length)
        return part

    def read(self, offset: int, length: int) -> bytes:
        self.require(offset, length)
        if length > MAX_INDEX_BYTES:
            raise damaged(self.where, f"it has an index of {length} bytes, and the limit is {MAX_INDEX_BYTES}")
        if length > _BLOCK_BYTES:
            return self._fetch(self.start + offset, length)
        number, skip = divmod(self.start + offset, _BLOCK_BYTES)
        data = self._block(number)[skip : skip + length] if length else b""
        return data if len(data) == length else data + self._block(number + 1)[: length - len(data)]

    def read_exactly(self, offset: int, length: int) -> bytes:
        """These bytes, and not the block around them."""
        self.require(offset, length)
        return self._fetch(self.start + offset, length)

    def whole(self) -> bytes:
        return self.read(0, self.size)

    def fingerprint(self) -> int:
        """Tells two saves' files of one size apart. A zip file ends with its checksums, and other files with data."""
        length = min(self.size, _BLOCK_BYTES // 2)
        samples = [self.read(offset, length) for offset in ((self.size - length) // 2, self.size - length)]
        return xxhash.xxh3_64_intdigest(b"".join(samples))
