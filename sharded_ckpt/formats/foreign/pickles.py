"""Parses a pickle without importing or calling anything. What it would have called stays as inert nodes.

Python's own unpickler would allocate whatever a length field asks for, and could not keep an unknown class from failing
the whole file.
"""

import _compat_pickle
import functools
import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from sharded_ckpt.formats.foreign.spans import MAX_DIMENSIONS
from sharded_ckpt.memory import DTYPES

_MAX_KEY_PARTS = 1000
_MEMOIZE, _BINGET, _BININT1, _LONG_BINPUT = pickle.MEMOIZE + pickle.BINGET + pickle.BININT1 + pickle.LONG_BINPUT


@dataclass(frozen=True, slots=True)
class Global:
    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, slots=True, repr=False)
class Call:
    """An object that has not been made."""

    callee: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None = None  # None for a call, and a dict for `__new__`
    state: Any = None
    items: list[Any] | None = None  # to append
    pairs: list[Any] | None = None  # keys and values in turn, to set

    @property
    def name(self) -> str:
        return str(self.callee) if type(self.callee) is Global else ""


class Truncated(ValueError):
    pass


class Parser:
    """Subclasses give meaning to persistent IDs, and may turn calls that they know into values."""

    def __init__(self, data: bytes, advance: Callable[[], None] = lambda: None) -> None:
        self.position = 0
        self.globals: set[Global] = set()
        self._data = data
        self._advance = advance
        self._latin1 = functools.cache(lambda text: text.encode("latin1"))  # one copy, however often it is asked for
        self._stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def parse(self) -> Any:
        """The next pickle in the data."""
        self._stack, self._marked, self._memo = [], [], {}
        data, memo, position = self._data, self._memo, self.position
        while True:
            for _ in range(2**20):
                if position >= len(data):
                    raise Truncated("its pickle ends early")
                code = data[position]
                position += 1
                # Most of a large pickle is these few opcodes, so they skip the table.
                if code == _MEMOIZE:
                    memo[len(memo)] = self._stack[-1]
                elif code == _BINGET and position < len(data):
                    self._stack.append(memo[data[position]])
                    position = self.shortcut(position + 1)
                elif code == _BININT1 and position < len(data):
                    self._stack.append(data[position])
                    position += 1
                elif code == _LONG_BINPUT and position + 4 <= len(data):
                    memo[int.from_bytes(data[position : position + 4], "little")] = self._stack[-1]
                    position += 4
                elif code in _STEPS:
                    self.position = position
                    _STEPS[code](self)
                    position = self.position
                elif code == pickle.STOP[0]:
                    self.position = position
                    return self._stack.pop()
                else:
                    raise ValueError(f"its pickle has the unknown opcode {code}")
            self._advance()

    def shortcut(self, position: int) -> int:
        """Called after each BINGET. A subclass may carry out a run of opcodes that it knows, and return its end."""
        return position

    def persistent(self, identifier: Any) -> Any:
        raise ValueError("its pickle refers to data outside it")

    def call(self, callee: Any, args: tuple[Any, ...]) -> Any:
        node = Call(callee, args)
        name = node.name
        if name == "collections.OrderedDict" and not args:
            return OrderedDict()
        if name == "collections.OrderedDict" and len(args) == 1 and type(args[0]) is list:  # as Python 2 wrote it
            return OrderedDict((_key(key), value) for key, value in args[0])
        if name == "torch.Size" and len(args[0]) <= MAX_DIMENSIONS:
            return torch.Size(args[0])
        if name == "_codecs.encode" and len(args) == 2 and args[1] == "latin1":  # how protocol 2 spells bytes
            return self._latin1(str.__str__(args[0]))
        return node

    def _take(self, length: int) -> bytes:
        data = self._data[self.position : self.position + length]
        if len(data) < length:
            raise Truncated("its pickle ends early")
        self.position += length
        return data

    def _number(self, width: int) -> int:
        return int.from_bytes(self._take(width), "little")

    def _line(self) -> str:
        end = self._data.find(b"\n", self.position)
        if end < 0:
            raise Truncated("its pickle ends early")
        return self._take(end + 1 - self.position)[:-1].decode()

    def _pop(self, number: int) -> list[Any]:
        if len(self._stack) < number:
            raise ValueError("its pickle pops from an empty stack")
        values = self._stack[-number:]
        del self._stack[-number:]
        return values

    def _mark(self) -> None:
        self._marked.append(self._stack)
        self._stack = []

    def _pop_marked(self) -> list[Any]:
        values, self._stack = self._stack, self._marked.pop()
        return values

    def _push_marked(self, convert: Callable[[list[Any]], Any]) -> None:
        value = convert(self._pop_marked())
        self._stack.append(value)

    def _remember(self, key: int) -> None:
        self._memo[key] = self._stack[-1]

    def _global(self, module: Any, name: Any) -> None:
        if type(module) is not str or type(name) is not str:
            raise ValueError("its pickle names a class with something other than text")
        # Protocol 2 writes Python 2's names.
        module, name = _compat_pickle.NAME_MAPPING.get((module, name), (module, name))
        module = _compat_pickle.IMPORT_MAPPING.get(module, module)
        if module == "torch" and name in DTYPES:
            self._stack.append(DTYPES[name])
        else:
            self._stack.append(Global(module, name))
            self.globals.add(self._stack[-1])

    def _reduce(self, callee: Any, args: Any, kwargs: Any = None) -> None:
        if type(args) is not tuple:
            raise ValueError("its pickle has a call with no arguments")
        self._stack.append(self.call(callee, args) if kwargs is None else Call(callee, args, kwargs))

    def _build(self) -> None:
        state = self._stack.pop()
        target = self._stack[-1]
        if type(target) is Call:
            target.state = state
        elif type(target) is not OrderedDict:
            raise ValueError("its pickle sets the state of a plain value")
        elif "_metadata" in state:
            vars(target)["_metadata"] = state["_metadata"]

    def _append(self, items: list[Any]) -> None:
        target = self._stack[-1]
        if type(target) is Call:
            target.items = target.items or []
            target = target.items
        list.extend(target, items)

    def _set(self, pairs: list[Any]) -> None:
        target = self._stack[-1]
        if type(target) is Call:
            target.pairs = target.pairs or []
            target.pairs += pairs
        elif isinstance(target, dict):
            target.update(zip(map(_key, pairs[::2]), pairs[1::2], strict=True))
        else:
            raise ValueError("its pickle sets an item of something that has none")

    def _add(self, items: list[Any]) -> None:
        self._stack[-1].args[0].extend(items)


def _key(key: Any) -> Any:
    """Hashing a tuple visits all of it with no guard, so a deep or self-repeating one could crash or hang us."""
    parts = [key] if type(key) is tuple else []
    for part in parts:
        parts += part if type(part) is tuple else ()
        if len(parts) > _MAX_KEY_PARTS:
            raise ValueError("its pickle has an enormous key")
    return key


def _sized(width: int, convert: Callable[[bytes], Any]) -> Callable[[Parser], None]:
    return lambda parser: parser._stack.append(convert(parser._take(parser._number(width))))


def _text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def _signed(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _collection(name: str, items: list[Any]) -> Call:
    return Call(Global("builtins", name), (items,))


_OPCODES: dict[bytes, Callable[[Parser], object]] = {
    pickle.PROTO: lambda p: p._take(1),
    pickle.FRAME: lambda p: p._take(8),
    pickle.MARK: Parser._mark,
    pickle.POP: lambda p: p._stack.pop(),
    pickle.POP_MARK: Parser._pop_marked,
    pickle.NONE: lambda p: p._stack.append(None),
    pickle.NEWTRUE: lambda p: p._stack.append(True),
    pickle.NEWFALSE: lambda p: p._stack.append(False),
    pickle.BININT: lambda p: p._stack.append(_signed(p._take(4))),
    pickle.BININT1: lambda p: p._stack.append(p._number(1)),
    pickle.BININT2: lambda p: p._stack.append(p._number(2)),
    pickle.LONG1: _sized(1, _signed),
    pickle.LONG4: _sized(4, _signed),
    pickle.BINFLOAT: lambda p: p._stack.append(struct.unpack(">d", p._take(8))[0]),
    pickle.SHORT_BINUNICODE: _sized(1, _text),
    pickle.BINUNICODE: _sized(4, _text),
    pickle.BINUNICODE8: _sized(8, _text),
    pickle.SHORT_BINSTRING: _sized(1, _text),
    pickle.BINSTRING: _sized(4, _text),
    pickle.SHORT_BINBYTES: _sized(1, bytes),
    pickle.BINBYTES: _sized(4, bytes),
    pickle.BINBYTES8: _sized(8, bytes),
    pickle.BYTEARRAY8: _sized(8, bytearray),
    pickle.EMPTY_TUPLE: lambda p: p._stack.append(()),
    pickle.TUPLE1: lambda p: p._stack.append(tuple(p._pop(1))),
    pickle.TUPLE2: lambda p: p._stack.append(tuple(p._pop(2))),
    pickle.TUPLE3: lambda p: p._stack.append(tuple(p._pop(3))),
    pickle.TUPLE: lambda p: p._push_marked(tuple),
    pickle.EMPTY_LIST: lambda p: p._stack.append([]),
    pickle.APPEND: lambda p: p._append(p._pop(1)),
    pickle.APPENDS: lambda p: p._append(p._pop_marked()),
    pickle.EMPTY_DICT: lambda p: p._stack.append({}),
    pickle.SETITEM: lambda p: p._set(p._pop(2)),
    pickle.SETITEMS: lambda p: p._set(p._pop_marked()),
    pickle.EMPTY_SET: lambda p: p._stack.append(_collection("set", [])),
    pickle.ADDITEMS: lambda p: p._add(p._pop_marked()),
    pickle.FROZENSET: lambda p: p._push_marked(functools.partial(_collection, "frozenset")),
    pickle.BINPUT: lambda p: p._remember(p._number(1)),
    pickle.LONG_BINPUT: lambda p: p._remember(p._number(4)),
    pickle.BINGET: lambda p: p._stack.append(p._memo[p._number(1)]),
    pickle.LONG_BINGET: lambda p: p._stack.append(p._memo[p._number(4)]),
    pickle.GLOBAL: lambda p: p._global(p._line(), p._line()),
    pickle.STACK_GLOBAL: lambda p: p._global(*p._pop(2)),
    pickle.REDUCE: lambda p: p._reduce(*p._pop(2)),
    pickle.NEWOBJ: lambda p: p._reduce(*[*p._pop(2), {}]),
    pickle.NEWOBJ_EX: lambda p: p._reduce(*p._pop(3)),
    pickle.BUILD: Parser._build,
    pickle.BINPERSID: lambda p: p._stack.append(p.persistent(p._stack.pop())),
}
_STEPS = {code[0]: step for code, step in _OPCODES.items()}
