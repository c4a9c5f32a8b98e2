"""The files that torch.save writes, zip or older, as a tree whose tensors stay in the file."""

import io
import math
import struct
import sys
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from sharded_ckpt.formats.foreign.addresses import Raw, Record, tensor_at
from sharded_ckpt.formats.foreign.pickles import Call, Global, Parser, Truncated
from sharded_ckpt.formats.foreign.spans import (
    FREE_BYTES,
    MAX_DEPTH,
    MAX_GROWTH,
    Span,
    Unusable,
    count,
    counts,
    damaged,
    parsing,
)
from sharded_ckpt.formats.stored import StoredTensor
from sharded_ckpt.planning.boxes import span as span_of

_ZIP_MAGIC = b"PK\x03\x04"
_OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_HEADER_THREADS = 8
_FREE_VALUES = 2**18  # beyond a few for each byte of the pickle

_STORAGE_DTYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Untyped": torch.uint8,
    "Bool": torch.bool,
    "ComplexDouble": torch.complex128,
    "ComplexFloat": torch.complex64,
    "QInt8": torch.qint8,
    "QUInt8": torch.quint8,
    "QInt32": torch.qint32,
}
_TENSORS = {f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")}
_PARAMETERS = {"torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"}


class Storage(NamedTuple):
    """Stays in the tree only as an argument of something other than a dense tensor."""

    dtype: torch.dtype
    record: Record
    data: StoredTensor  # its bytes


def is_torch_file(file: Span) -> bool:
    head = file.read(0, min(file.size, 32))
    return head.startswith(_ZIP_MAGIC) or (head.startswith(b"\x80") and _OLD_MAGIC in head)


def parse(file: Span) -> Any:
    """Plain containers and values, stored tensors, and inert nodes for everything else."""
    if not is_torch_file(file):
        raise damaged(file.where, "it does not begin as the files of torch.save do")
    with parsing(file.where):
        root, pickle_size = _parse_zip(file) if file.read(0, 4) == _ZIP_MAGIC else _parse_old(file)
        return _bounded_copy(root, _FREE_VALUES + 4 * pickle_size)


class _TorchParser(Parser):
    def __init__(self, data: bytes, file: Span, record_of: Callable[[str, int], Record]) -> None:
        super().__init__(data)
        self._file = file
        self._record_of = record_of
        self._tensors: dict[Any, StoredTensor] = {}
        self._room = FREE_BYTES + MAX_GROWTH * file.size

    def persistent(self, identifier: Any) -> Storage:
        tag, kind, key, _device, length, *view = identifier
        if tag != "storage" or type(kind) is not Global or type(key) is not str or any(view):
            raise ValueError("its pickle refers to something that is not a storage")
        dtype = _STORAGE_DTYPES[kind.name.removesuffix("Storage")]
        record = self._record_of(key, count(length) * dtype.itemsize)
        data = tensor_at(self._file.name, torch.uint8, (record.size,), Raw(record.start, (1,), record))
        return Storage(dtype, record, data)

    def call(self, callee: Any, args: tuple[Any, ...]) -> Any:
        name = str(callee) if type(callee) is Global else ""
        if name == "torch._tensor._rebuild_from_type_v2" and args[1] == Global("torch", "Tensor"):
            return self.call(args[0], args[2])  # a plain tensor that had Python attributes
        if name in _TENSORS:
            versioned = name.endswith("_v3")
            tensor = self._tensor(args[0], args[6] if versioned else args[0].dtype, *args[1:4])
            # The last argument marks a lazy conjugate or negation, whose bytes are not its values.
            return Call(callee, args) if any(args[7 if versioned else 6 :]) else tensor
        if name == "torch._utils._rebuild_qtensor":
            self._tensor(args[0], args[0].dtype, *args[1:4])
        return super().call(callee, args)

    def _tensor(self, storage: Any, dtype: Any, first: Any, shape: Any, strides: Any) -> StoredTensor:
        first, shape, strides = count(first), counts(shape), counts(strides)
        if type(storage) is not Storage or type(dtype) is not torch.dtype or len(shape) != len(strides):
            raise ValueError("a tensor in it is described wrongly")
        size = math.prod(shape) * dtype.itemsize
        if size and (first + span_of(shape, strides)) * dtype.itemsize > storage.record.size:
            raise ValueError("a tensor in it is larger than its storage")
        address = Raw(storage.record.start + first * dtype.itemsize, strides, storage.record)
        key = (address, dtype, shape)
        if key not in self._tensors or not size:  # equal views are tied weights
            self._room -= size
            self._tensors[key] = tensor_at(self._file.name, dtype, shape, address)
        if self._room < 0:
            raise ValueError(f"its tensors are over {MAX_GROWTH} times as large as the file")
        return self._tensors[key]


class _Seekable(io.RawIOBase):
    """What zipfile needs in order to read a directory."""

    def __init__(self, file: Span) -> None:
        self._file = file
        self._position = 0

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise ValueError("its zip directory points before its start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._file.size - self._position)
        data = self._file.read(self._position, left if size < 0 else min(size, left))
        self._position += len(data)
        return data


def _parse_zip(file: Span) -> tuple[Any, int]:
    try:
        with zipfile.ZipFile(_Seekable(file)) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    except zipfile.BadZipFile as error:
        raise damaged(file.where, "it is truncated, or its zip directory is broken") from error
    if "constants.pkl" in members or "data.pkl" not in members:
        raise Unusable(f"{file.where} is a zip file that torch.save did not write. Save a state_dict with torch.save.")

    def locate(member: zipfile.ZipInfo) -> Record:
        if member.compress_type != zipfile.ZIP_STORED:
            raise Unusable(
                f"{file.where} was compressed after it was saved, so it cannot be read in parts. "
                "Pass it through torch.load and torch.save."
            )
        magic, *lengths = _LOCAL_HEADER.unpack(file.read(member.header_offset, _LOCAL_HEADER.size))
        if magic != _ZIP_MAGIC:
            raise damaged(file.where, f"the header of its record {member.filename} is broken")
        start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
        file.require(start, member.file_size)
        return Record(file.start + start, member.file_size, member.CRC)

    def contents(name: str) -> bytes:
        record = locate(members[name])
        data = file.read(record.start - file.start, record.size)
        if record.crc not in (0, zlib.crc32(data)):
            raise damaged(file.where, f"its record {name} fails its checksum")
        return data

    _require_our_byte_order(file, contents("byteorder").decode() if "byteorder" in members else "little")
    storages = {name.removeprefix("data/"): member for name, member in members.items() if name.startswith("data/")}
    if len(storages) > 4 * _HEADER_THREADS:  # each header is a round trip on a network file system
        with ThreadPoolExecutor(_HEADER_THREADS) as pool:
            records = dict(zip(storages, pool.map(locate, storages.values()), strict=True))
    else:
        records = {key: locate(member) for key, member in storages.items()}

    def record_of(key: str, size: int) -> Record:
        if key not in records or records[key].size < size:
            raise damaged(file.where, f"its record data/{key[:40]} is missing or short")
        return records[key]

    data = contents("data.pkl")
    return _TorchParser(data, file, record_of).parse(), len(data)


def _parse_old(file: Span) -> tuple[Any, int]:
    """Five pickles, then each storage after its length. Nothing says how long the pickles are."""
    sizes: dict[str, int] = {}

    def note(key: str, size: int) -> Record:
        return Record(0, sizes.setdefault(key, size))

    length = 2**16
    while True:
        data = file.read(0, min(length, file.size))
        parser = _TorchParser(data, file, note)
        try:
            _magic, _version, system = (parser.parse() for _ in range(3))
            start = parser.position
            _root, keys = parser.parse(), parser.parse()
            break
        except Truncated:
            if length >= file.size:
                raise
            length *= 2
    _require_our_byte_order(file, "little" if system["little_endian"] else "big")
    records, position = {}, parser.position
    for key in map(str.__str__, keys):
        records[key] = Record(file.start + position + 8, sizes[key])
        position += 8 + sizes[key]
    file.require(0, position)
    return _TorchParser(data[start:], file, lambda key, _: records[key]).parse(), parser.position


def _require_our_byte_order(file: Span, order: str) -> None:
    if order != sys.byteorder:
        raise Unusable(f"{file.where} has another byte order. Pass it through torch.load and torch.save here.")


def _bounded_copy(root: Any, room: int) -> Any:
    """A pickle's containers may be shared or hold themselves. This is a tree, which anyone may walk."""

    def copy(value: Any, depth: int) -> Any:
        nonlocal room
        room -= 1
        if room < 0 or depth > MAX_DEPTH:
            raise ValueError(f"it contains itself, repeats itself without bound, or is nested over {MAX_DEPTH} deep")
        kind = type(value)
        if kind is list or kind is tuple:
            return kind([copy(child, depth + 1) for child in value])
        if kind is dict or kind is OrderedDict:
            mapping = kind((key, copy(child, depth + 1)) for key, child in value.items())
            if hasattr(value, "_metadata"):
                vars(mapping)["_metadata"] = copy(value._metadata, depth + 1)
            return mapping
        if kind is Call and value.name in _PARAMETERS and type(value.args[0]) is StoredTensor:
            return value.args[0]
        return value

    return copy(root, 0)
