"""Plain values as JSON that keeps their types.

`null`, booleans, numbers, strings and lists stand for themselves. Anything else is an object with one key, its tag.
"""

import argparse
import base64
import datetime
import io
import math
import pathlib
import pickle
import re
import struct
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection
from typing import Any

import msgspec
import numpy as np
import torch

from sharded_ckpt.errors import CheckpointDamagedError, CheckpointError
from sharded_ckpt.memory import DTYPE_NAMES, dtype_named
from sharded_ckpt.state.tree import MAX_TREE_DEPTH

_NUMPY_DTYPE = re.compile(r"[<>|][biufcmMSUV][0-9]+(\[\w+\])?")
_FACTORIES = {factory.__name__: factory for factory in (int, float, str, bool, list, dict, set, tuple)}
_PATHS = {kind.__name__: kind for kind in (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)}


def is_text(value: object) -> bool:
    """Whether JSON can hold this as a string. File names with undecodable bytes contain lone surrogates."""
    return type(value) is str and (value.isascii() or re.search("[\ud800-\udfff]", value) is None)


def is_path_key(key: object) -> bool:
    """Whether a dict's key can be a step in an entry's path."""
    return is_text(key) or (type(key) is int and -(2**63) <= key < 2**63)


def are_path_keys(keys: Collection[Any]) -> bool:
    return (set(map(type, keys)) == {str} and "".join(keys).isascii()) or all(map(is_path_key, keys))


class Encoder:
    """Encodes values, and remembers the classes that `weights_only=True` would refuse to bring back."""

    def __init__(self) -> None:
        self.untrusted: dict[str, None] = {}

    def encode(self, value: object) -> bytes:
        return msgspec.json.encode(self._plain(value, 0))

    def _plain(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if value is None or kind is bool or is_text(value):
            return value
        if (kind is int and -(2**63) <= value < 2**63) or (kind is float and math.isfinite(value)):
            return value
        if depth > MAX_TREE_DEPTH:
            raise CheckpointError(f"it contains itself, or is nested more than {MAX_TREE_DEPTH} deep. Flatten it.")
        if kind is list:
            return [self._plain(child, depth + 1) for child in value]
        if kind is dict and all(map(is_text, value)):
            return {"dict": {key: self._plain(child, depth + 1) for key, child in value.items()}}
        tagged = _take_apart(value)
        if tagged is None:
            return {"pickle": _base64(self._pickle(value))}
        tag, parts = tagged
        encoded = [self._plain(part, depth + 1) for part in parts]
        if kind is set or kind is frozenset:
            encoded.sort(key=msgspec.json.encode)  # equal sets iterate differently in each process
        return {tag: encoded}

    def _pickle(self, value: object) -> bytes:
        buffer = io.BytesIO()
        try:
            torch.save(value, buffer, pickle_module=_PICKLE_WITHOUT_SHARDS)
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(
                f"a {type(value).__name__} cannot be stored ({error}). Leave it out, or give it "
                "state_dict and load_state_dict methods that deal in plain values."
            ) from error
        buffer.seek(0)
        try:
            self.untrusted.update(dict.fromkeys(torch.serialization.get_unsafe_globals_in_checkpoint(buffer)))
        except pickle.UnpicklingError:
            self.untrusted[type(value).__qualname__] = None
        return buffer.getvalue()


def decode(data: bytes | msgspec.Raw, *, weights_only: bool) -> Any:
    def restore(value: Any, depth: int) -> Any:
        if depth > MAX_TREE_DEPTH + 2:
            raise ValueError("nested too deep")
        if type(value) is list:
            return [restore(child, depth + 1) for child in value]
        if type(value) is not dict:
            return value
        ((tag, parts),) = value.items()
        if tag == "dict":
            return {key: restore(child, depth + 1) for key, child in parts.items()}
        if tag == "pickle":
            return _unpickle(base64.b64decode(parts), weights_only)
        return _BUILDERS[tag](*(restore(part, depth + 1) for part in parts))

    try:
        return restore(msgspec.json.decode(data), 0)
    except CheckpointError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RuntimeError, struct.error) as error:
        raise CheckpointDamagedError(f"its stored value is malformed ({error!r}). Use another checkpoint.") from error


def _take_apart(value: Any) -> tuple[str, Any] | None:
    """The tag of a value that has a safe encoding, and the arguments of its builder."""
    kind = type(value)
    if kind in (tuple, set, frozenset, torch.Size):
        return kind.__name__, value
    if kind in (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer):
        return kind.__name__, [value.requires_grad, value.dtype]
    if kind in (dict, Counter) or (kind is OrderedDict and not vars(value)):
        return "pairs" if kind is dict else kind.__name__, _interleaved(value)
    if kind is defaultdict and value.default_factory in (None, *_FACTORIES.values()):
        return "defaultdict", [getattr(value.default_factory, "__name__", None), *_interleaved(value)]
    if isinstance(value, np.generic) or kind is np.ndarray:
        if value.dtype.hasobject or value.dtype.fields is not None or not value.dtype.itemsize:
            return None
        if not _NUMPY_DTYPE.fullmatch(value.dtype.str):
            return None
        shape = list(value.shape) if kind is np.ndarray else None
        return "numpy", [value.dtype.str, shape, _base64(value.tobytes())]
    if kind in (datetime.datetime, datetime.date) and getattr(value, "tzinfo", None) in (None, datetime.UTC):
        return kind.__name__, [value.isoformat()]
    if kind in _PATHS.values():
        return "path", [kind.__name__, str(value)]
    if kind is torch.dtype and value in DTYPE_NAMES:
        return "dtype", [DTYPE_NAMES[value]]
    parts = _PARTS.get(kind)
    return None if parts is None else (kind.__name__, parts(value))


def _interleaved(mapping: Any) -> list[Any]:
    return [part for pair in mapping.items() for part in pair]


def _pairs(*parts: Any) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _numpy(dtype: str, shape: list[int] | None, data: str) -> Any:
    if type(dtype) is not str or not _NUMPY_DTYPE.fullmatch(dtype) or type(shape) not in (list, type(None)):
        raise ValueError("not a plain NumPy array")
    flat = np.frombuffer(bytearray(base64.b64decode(data)), dtype=np.dtype(dtype))
    return flat.reshape(())[()] if shape is None else flat.reshape(shape)


def _unpickle(data: bytes, weights_only: bool) -> Any:
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=weights_only)
    except Exception as error:
        refused = re.search(r"GLOBAL (\S+)", str(error))
        if weights_only and isinstance(error, pickle.UnpicklingError):
            raise CheckpointError(
                f"it holds a pickled {refused[1] if refused else 'object'}, and unpickling can run code. If you trust "
                "the checkpoint, pass weights_only=False, or allow the class with torch.serialization.add_safe_globals."
            ) from error
        raise CheckpointError(f"it cannot be unpickled ({error}). Make its class importable here.") from error


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, torch.Tensor) and type(value) not in (torch.Tensor, torch.nn.Parameter):
            sharded = hasattr(value, "placements") or hasattr(value, "local_shards")
            if sharded:
                raise CheckpointError(
                    "a sharded tensor sits inside an object that has to be pickled, where it could not be resharded. "
                    "Keep it in a plain dict or list, or give the object state_dict and load_state_dict methods."
                )
        return NotImplemented


_PICKLE_WITHOUT_SHARDS = types.SimpleNamespace(__name__="pickle", Pickler=_Pickler)

_PARTS: dict[type, Callable[[Any], list[Any]]] = {
    int: lambda value: [hex(value)],
    float: lambda value: [struct.pack(">d", value).hex()],
    str: lambda value: [_base64(value.encode(errors="surrogatepass"))],
    bytes: lambda value: [_base64(value)],
    bytearray: lambda value: [_base64(value)],
    complex: lambda value: [value.real, value.imag],
    range: lambda value: [value.start, value.stop, value.step],
    slice: lambda value: [value.start, value.stop, value.step],
    deque: lambda value: [value.maxlen, *value],
    datetime.timedelta: lambda value: [value.days, value.seconds, value.microseconds],
    argparse.Namespace: lambda value: _interleaved(vars(value)),
    torch.device: lambda value: [str(value)],
}


def _uninitialized(kind: str, trained: bool, dtype: torch.dtype) -> Any:
    return getattr(torch.nn, f"Uninitialized{kind}")(requires_grad=trained, dtype=dtype)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "UninitializedParameter": lambda trained, dtype: _uninitialized("Parameter", trained, dtype),
    "UninitializedBuffer": lambda trained, dtype: _uninitialized("Buffer", trained, dtype),
    "int": lambda digits: int(digits, 16),
    "float": lambda bits: struct.unpack(">d", bytes.fromhex(bits))[0],
    "str": lambda data: base64.b64decode(data).decode(errors="surrogatepass"),
    "bytes": lambda data: base64.b64decode(data),
    "bytearray": lambda data: bytearray(base64.b64decode(data)),
    "complex": complex,
    "range": range,
    "slice": slice,
    "tuple": lambda *items: items,
    "set": lambda *items: set(items),
    "frozenset": lambda *items: frozenset(items),
    "deque": lambda maxlen, *items: deque(items, maxlen),
    "pairs": _pairs,
    "OrderedDict": lambda *parts: OrderedDict(_pairs(*parts)),
    "Counter": lambda *parts: Counter(_pairs(*parts)),
    "defaultdict": lambda factory, *parts: defaultdict(factory and _FACTORIES[factory], _pairs(*parts)),
    "Namespace": lambda *parts: argparse.Namespace(**_pairs(*parts)),
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "timedelta": datetime.timedelta,
    "path": lambda kind, text: _PATHS[kind](text),
    "numpy": _numpy,
    "Size": lambda *lengths: torch.Size(lengths),
    "dtype": dtype_named,
    "device": lambda name: torch.device(str(name)),
}
