"""The files that torch.save writes, zip or older, as a tree whose tensors stay in the file."""

import functools
import io
import itertools
import math
import re
import struct
import sys
import time
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from zlib_ng import zlib_ng

from sharded_ckpt.formats.foreign.addresses import Raw, Record, tensor_at
from sharded_ckpt.formats.foreign.pickles import Call, Global, Parser, Truncated
from sharded_ckpt.formats.foreign.spans import (
    FREE_BYTES,
    MAX_DEPTH,
    MAX_GROWTH,
    Span,
    UnreadableError,
    count,
    counts,
    damaged,
    parsing,
)
from sharded_ckpt.planning.boxes import KeyPath, Shape
from sharded_ckpt.planning.boxes import span as span_of
from sharded_ckpt.state.stored import StoredTensor, as_trainable
from sharded_ckpt.state.tree import is_plain_container, map_tree

_ZIP_MAGIC = b"PK\x03\x04"
_OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_HEADER_THREADS = 8
_SLOW_SECONDS = 1e-4  # for a read that the page cache does not answer
_NEARBY_BYTES = 2048  # after a smaller record, the next header comes with the same read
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

# How torch.save spells the arguments and the call that rebuild a plain tensor, once its memo has passed 256 entries.
_INT, _GET, _PUT = rb"(?:K.|M..|J....)", rb"(?:h.|j....)", rb"r...."
_COUNTS = rb"(?:\)|(%b\x85|%b{2}\x86|%b{3}\x87|\(%b{4,8}t)%b)" % (_INT, _INT, _INT, _INT, _PUT)
_PLAIN_TENSOR = re.compile(
    rb"\(\((%b%b)X(.)\0\0\0([0-9]{1,9})r(....)%b(%b)t%bQ(%b)%b%b[\x88\x89](%b)\)R%bt%bRr(....)"
    % (_GET, _GET, _GET, _INT, _PUT, _INT, _COUNTS, _COUNTS, _GET, _PUT, _PUT),
    re.DOTALL,
)
_REBUILD, _HOOKS = Global("torch._utils", "_rebuild_tensor_v2"), Global("collections", "OrderedDict")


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

    def shortcut(self, position: int) -> int:
        """A plain tensor in one step and not thirty. Nothing refers later to the tuples that this does not memoize."""
        match = _PLAIN_TENSOR.match(self._data, position)
        if match is None or self._stack[-1] != _REBUILD:
            return position
        kind, digits, name, key_slot, length, first, shape, strides, hooks, slot = match.groups(b"")
        if digits[0] != len(name) or self._memo[_numbers(hooks)[0]] != _HOOKS:
            return position
        key = self._memo[int.from_bytes(key_slot, "little")] = name.decode()
        tag, storage_class = _numbers(kind)
        dtype = _storage_dtype(self._memo[tag], self._memo[storage_class])
        record = self._record_of(key, _numbers(length)[0] * dtype.itemsize)
        tensor = self._within(record, dtype, _numbers(first)[0], _numbers(shape), _numbers(strides))
        self._stack[-1] = self._memo[int.from_bytes(slot, "little")] = tensor
        return match.end()

    def persistent(self, identifier: Any) -> Storage:
        tag, kind, key, _device, length, *view = identifier
        if type(key) is not str or any(view):
            raise ValueError("its pickle refers to something that is not a storage")
        dtype = _storage_dtype(tag, kind)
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
        if type(storage) is not Storage or type(dtype) is not torch.dtype:
            raise ValueError("a tensor in it is described wrongly")
        return self._within(storage.record, dtype, count(first), counts(shape), counts(strides))

    def _within(self, record: Record, dtype: torch.dtype, first: int, shape: Shape, strides: Shape) -> StoredTensor:
        if len(shape) != len(strides):
            raise ValueError("a tensor in it is described wrongly")
        size = math.prod(shape) * dtype.itemsize
        if size and (first + span_of(shape, strides)) * dtype.itemsize > record.size:
            raise ValueError("a tensor in it is larger than its storage")
        address = Raw(record.start + first * dtype.itemsize, strides, record)
        key = (address, dtype, shape)
        if key not in self._tensors or not size:  # equal views are tied weights
            self._room -= size
            self._tensors[key] = tensor_at(self._file.name, dtype, shape, address)
        if self._room < 0:
            raise ValueError(f"its tensors are over {MAX_GROWTH} times as large as the file")
        return self._tensors[key]


def _storage_dtype(tag: Any, kind: Any) -> torch.dtype:
    if tag != "storage" or type(kind) is not Global:
        raise ValueError("its pickle refers to something that is not a storage")
    return _STORAGE_DTYPES[kind.name.removesuffix("Storage")]


@functools.lru_cache(1024)
def _numbers(opcodes: bytes) -> Shape:
    """The arguments of the integer and memo opcodes that `_PLAIN_TENSOR` has matched."""
    found = re.findall(b"%b|%b" % (_INT, _GET), opcodes, re.DOTALL)
    return counts([int.from_bytes(each[1:], "little", signed=len(each) == 5) for each in found])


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
        raise UnreadableError(
            f"{file.where} is a zip file that torch.save did not write. Save a state_dict with torch.save."
        )

    def locate(member: zipfile.ZipInfo) -> Record:
        if member.compress_type != zipfile.ZIP_STORED:
            raise UnreadableError(
                f"{file.where} was compressed after it was saved, so it cannot be read in parts. "
                "Pass it through torch.load and torch.save."
            )
        read = file.read if member.file_size < _NEARBY_BYTES else file.read_exactly
        magic, *lengths = _LOCAL_HEADER.unpack(read(member.header_offset, _LOCAL_HEADER.size))
        if magic != _ZIP_MAGIC:
            raise damaged(file.where, f"the header of its record {member.filename} is broken")
        start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
        file.require(start, member.file_size)
        return Record(file.start + start, member.file_size, member.CRC)

    def contents(name: str) -> bytes:
        record = locate(members[name])
        data = file.read(record.start - file.start, record.size)
        if record.crc not in (0, zlib_ng.crc32(data)):
            raise damaged(file.where, f"its record {name} fails its checksum")
        return data

    _require_our_byte_order(file, contents("byteorder").decode() if "byteorder" in members else "little")
    storages = {name.removeprefix("data/"): member for name, member in members.items() if name.startswith("data/")}
    records = dict(zip(storages, _map_round_trips(locate, list(storages.values())), strict=True))

    def record_of(key: str, size: int) -> Record:
        if key not in records or records[key].size < size:
            raise damaged(file.where, f"its record data/{key[:40]} is missing or short")
        return records[key]

    data = contents("data.pkl")
    return _TorchParser(data, file, record_of).parse(), len(data)


def _map_round_trips(locate: Callable[[zipfile.ZipInfo], Record], members: list[zipfile.ZipInfo]) -> list[Record]:
    """Threads hide a network's latency, but would only slow reads from the page cache."""
    records: list[Record] = []
    while len(records) < len(members):
        started = time.monotonic()
        records += map(locate, members[len(records) : len(records) + 4 * _HEADER_THREADS])
        if time.monotonic() - started > 4 * _HEADER_THREADS * _SLOW_SECONDS:
            with ThreadPoolExecutor(_HEADER_THREADS) as pool:
                records += pool.map(locate, members[len(records) : len(records) + 64 * _HEADER_THREADS])
    return records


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
        raise UnreadableError(f"{file.where} has another byte order. Pass it through torch.load and torch.save here.")


def _bounded_copy(root: Any, room: int) -> Any:
    """A pickle's containers may be shared or hold themselves. This is a tree, which anyone may walk."""
    visited, trainable = itertools.count(1), functools.cache(as_trainable)

    def enter(path: KeyPath, node: Any) -> bool:
        if next(visited) > room or len(path) > MAX_DEPTH:
            raise ValueError(f"it contains itself, repeats itself without bound, or is nested over {MAX_DEPTH} deep")
        return is_plain_container(node)

    def as_marked_tensor(path: KeyPath, leaf: Any) -> Any:
        is_parameter = type(leaf) is Call and leaf.name in _PARAMETERS and type(leaf.args[0]) is StoredTensor
        return trainable(leaf.args[0], True, leaf.args[1] is True) if is_parameter else leaf

    return map_tree(root, as_marked_tensor, enter, keys_too=True)


def parse_dict(file: Span) -> dict[Any, Any]:
    tree = parse(file)
    if not isinstance(tree, dict):
        what = f"pickled {tree.name}" if type(tree) is Call else type(tree).__name__.removeprefix("Stored")
        raise UnreadableError(
            f"{file.where} holds a {what} and not a dict, so it has no entries. Load it with torch.load, which needs "
            "weights_only=False for a pickled class, and save a dict such as its state_dict."
        )
    return tree
