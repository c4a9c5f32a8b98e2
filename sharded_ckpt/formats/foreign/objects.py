"""Makes the objects that a pickle describes: those on the allowlist, or any if the user trusts the checkpoint."""

import collections
import datetime
import functools
import importlib
import pathlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.foreign.pickles import Call, Global
from sharded_ckpt.formats.foreign.spans import FREE_BYTES, MAX_GROWTH
from sharded_ckpt.formats.foreign.torch_file import Storage
from sharded_ckpt.state.stored import StoredTensor

# Hashing a tuple visits every tuple within it, however often it repeats.
_MAX_NESTED_TUPLES = 20_000
_SHARDS = ("DTensor", "ShardedTensor")


def nodes_within(root: Any, seen: dict[int, Any] | None = None) -> Iterator[Any]:
    """Everything that a node leads to, once, and not what earlier walks have `seen`. Objects may form cycles."""
    seen, waiting = {} if seen is None else seen, [root]
    while waiting:
        node = waiting.pop()
        if id(node) in seen or type(node) in (int, float, str):
            continue
        seen[id(node)] = node
        yield node
        if type(node) is Call:
            waiting += [node.callee, node.args, node.kwargs, node.state, node.items, node.pairs]
        elif isinstance(node, dict):
            waiting += [*node, *node.values(), getattr(node, "_metadata", None)]
        elif isinstance(node, list | tuple):
            waiting += node


class Builder:
    def __init__(self, *, weights_only: bool) -> None:
        self.tensors: dict[StoredTensor, torch.Tensor] = {}  # the caller reads those within objects into this
        self._weights_only = weights_only
        self._built: dict[int, tuple[Any, Any]] = {}  # each node is kept, so that its id is not reused
        self._tuples_within: dict[int, int] = {}
        self._checked: dict[int, Any] = {}
        self._room = FREE_BYTES

    def check(self, node: Any, name: str) -> list[StoredTensor]:
        """Refuse what cannot be built, before anything is read. Returns the tensors that building needs."""
        nodes = list(nodes_within(node, self._checked))
        named = sorted({each for each in nodes if type(each) is Global}, key=str)
        if any(each.name in _SHARDS and each.module.startswith("torch.") for each in named):
            raise CheckpointError(
                f"{name} is one rank's shard, pickled by torch.save, and the other ranks' cannot be found from it. "
                "Load it with the code that saved it, and save it again with sharded_ckpt.save."
            )
        refused = [str(each) for each in named if self._weights_only and str(each) not in self._allowed]
        if refused:
            raise CheckpointError(
                f"{name} holds a pickled {', '.join(refused[:8])}, and unpickling can run code. If you trust the "
                "checkpoint, pass weights_only=False, or allow the class with torch.serialization.add_safe_globals."
            )
        self._room += MAX_GROWTH * sum(map(sys.getsizeof, nodes))
        return [each for each in nodes if type(each) is StoredTensor]

    def build(self, node: Any, name: str) -> Any:
        try:
            built = self._build(node)
            torch._utils._validate_loaded_sparse_tensors()
        except Exception as error:
            fix = "Make its class importable here" if isinstance(error, ImportError) else "Use another checkpoint"
            raise CheckpointError(
                f"{name} cannot be unpickled ({type(error).__name__}: {error}). {fix}, or leave it out of the load."
            ) from error
        return built

    @functools.cached_property
    def _allowed(self) -> dict[str, Any]:
        added: list[Any] = torch.serialization.get_safe_globals()
        pairs = [each if isinstance(each, tuple) else (each, _name_of(each)) for each in added]
        return {name: value for value, name in pairs} | _ALLOWED

    def _build(self, node: Any) -> Any:
        if id(node) in self._built:
            return self._built[id(node)][1]
        kind = type(node)
        if kind is Global:
            return self._allowed[str(node)] if self._weights_only else _imported(node)
        if kind is StoredTensor:
            return self.tensors[node]
        if kind is Storage:
            # Through NumPy it cannot be resized, whatever shape the pickle claims for it.
            data = torch.from_numpy(self.tensors[node.data].numpy()).untyped_storage()
            return torch.storage.TypedStorage(wrap_storage=data, dtype=node.dtype, _internal=True)
        if kind is Call:
            return self._call(node)
        if kind is tuple:
            return self._tuple(node)
        if kind is list:
            items = self._keep(node, [])
            items.extend(map(self._build, node))
            return items
        if kind is dict or kind is OrderedDict:
            mapping = self._keep(node, kind())
            mapping.update((self._build(key), self._build(value)) for key, value in node.items())
            if hasattr(node, "_metadata"):
                vars(mapping)["_metadata"] = self._build(node._metadata)
            return mapping
        return node

    def _keep(self, node: Any, value: Any) -> Any:
        return self._built.setdefault(id(node), (node, value))[1]

    def _tuple(self, node: tuple[Any, ...]) -> Any:
        value = self._keep(node, tuple(map(self._build, node)))
        self._tuples_within[id(value)] = 1 + sum(self._tuples_within.get(id(child), 0) for child in value)
        if self._weights_only and self._tuples_within[id(value)] > _MAX_NESTED_TUPLES:
            raise ValueError("its tuples nest without bound")
        return value

    def _call(self, node: Call) -> Any:
        if self._weights_only and type(node.callee) is not Global:
            raise ValueError("it calls something that has no name")
        callee, args = self._build(node.callee), self._build(node.args)
        made = callee(*args) if node.kwargs is None else callee.__new__(callee, *args, **self._build(node.kwargs))
        if self._weights_only and callable(made) and type(made) is not callee:
            raise ValueError(f"{node.name} gave something that could be called or altered")
        # Kept before it is filled, since its contents may lead back to it.
        value = self._keep(node, made)
        for item in node.items or ():
            value.append(self._build(item))
        pairs = node.pairs or []
        for key, item in zip(pairs[::2], pairs[1::2], strict=True):
            value[self._build(key)] = self._build(item)
        if node.state is not None:
            state = self._build(node.state)
            if self._weights_only and isinstance(value, np.ndarray | np.dtype):
                _check_numpy_state(value, state)
            _set_state(value, state)
        if self._weights_only:
            self._room -= value.nbytes if isinstance(value, np.ndarray | np.generic) else sys.getsizeof(value)
            if self._room < 0:
                raise ValueError("it copies its values without bound")
        return value


def _set_state(value: Any, state: Any) -> None:
    if hasattr(value, "__setstate__"):
        value.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(value).update(attributes)
    for name, each in (slots or {}).items():
        setattr(value, name, each)


def _imported(node: Global) -> Any:
    try:
        return functools.reduce(getattr, node.name.split("."), importlib.import_module(node.module))
    except (ImportError, AttributeError) as error:
        raise ImportError(f"{node} cannot be imported") from error


def _name_of(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}"


def _from_bytes(kind: type) -> Callable[..., Any]:
    """Given a number instead, these would allocate that much."""
    return lambda data=b"": kind(memoryview(data))


def _numpy_dtype(code: Any, *_flags: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(str.__str__(code), copy=True)
    if dtype.kind not in "biufcSU":
        raise ValueError(f"NumPy's dtype {code[:20]} needs weights_only=False")
    return dtype


def _check_numpy_state(value: Any, state: Any) -> None:
    """NumPy trusts these. Fields or flags in a dtype would have it follow raw bytes as pointers."""
    if isinstance(value, np.dtype):
        sound = state[1] in ("<", ">", "|") and state[2:] == value.__reduce__()[2][2:]
    else:
        sound = type(state[4]) is bytes and len(state[4]) == np.prod(state[1], dtype=object) * state[2].itemsize
    if not sound:
        raise ValueError("a NumPy value in it is not plain numbers or text")


def _numpy_array(data: Any, dtype: Any, shape: Any, order: Any = "C") -> Any:
    return np.frombuffer(bytearray(memoryview(data)), dtype).reshape(shape, order=order)


_NUMPY: Mapping[str, Any] = {
    "multiarray._reconstruct": lambda *_: np.empty(0, np.uint8),
    "multiarray.scalar": lambda dtype, data: _numpy_array(data, dtype, ())[()],
    "numeric._frombuffer": _numpy_array,
}
_REBUILDERS = (
    "tensor_v2",
    "tensor_v3",
    "parameter",
    "parameter_with_state",
    "qtensor",
    "sparse_tensor",
    "nested_tensor",
    "meta_tensor_no_storage",
    "wrapper_subclass",
)
_TORCH_CONSTANTS = (torch.qscheme, torch.dtype)
_VALUE_TYPES = (
    *(bool, int, float, complex, list, dict, set, frozenset, slice),
    *(OrderedDict, collections.Counter, collections.defaultdict, collections.deque),
    *(datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(torch.device, torch.Size, torch.nn.Parameter, torch.serialization._get_layout),
    torch._tensor._rebuild_from_type_v2,
)
# torch's allowlist without its constructors that allocate by number, and value types that run none of the file's code.
_ALLOWED: dict[str, Any] = {
    **{_name_of(kind): kind for kind in _VALUE_TYPES},
    **{f"torch._utils._rebuild_{name}": getattr(torch._utils, f"_rebuild_{name}") for name in _REBUILDERS},
    **{str(value): value for value in vars(torch).values() if type(value) in _TORCH_CONSTANTS},
    **{f"{module}.PosixPath": pathlib.PosixPath for module in ("pathlib", "pathlib._local")},
    **{f"numpy.{core}.{name}": value for core in ("core", "_core") for name, value in _NUMPY.items()},
    "numpy.ndarray": None,  # only ever an argument of `_reconstruct`
    "numpy.dtype": _numpy_dtype,
    "builtins.bytes": _from_bytes(bytes),
    "builtins.bytearray": _from_bytes(bytearray),
}
