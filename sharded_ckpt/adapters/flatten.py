"""A tree of plain values and tensors as a list of nodes, each with this rank's boxes of it."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from sharded_ckpt.adapters.lazy import LazyTensor
from sharded_ckpt.adapters.shards import Peers, Shards, whole_shards
from sharded_ckpt.adapters.tensors import Ties, identity, is_dense, is_sharded, shards_of
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats import values
from sharded_ckpt.formats.manifest import MAX_PATH_LENGTH
from sharded_ckpt.memory import DTYPE_NAMES, tensor_of
from sharded_ckpt.planning.writes import Node, Path, dotted

# Longer values go in data files: a manifest cannot hold one for each of a thousand ranks.
_MAX_INLINE_BYTES = 512
_KINDS: dict[type, str] = {dict: "dict", OrderedDict: "ordered", list: "list", tuple: "tuple"}
_PLAIN, _HAS_TENSORS, _SPANS_RANKS = range(3)


class Union(dict[Any, Any]):
    """A dict whose keys are those of all ranks together, since each rank may know only some of them."""


@dataclass
class Listing:
    nodes: list[Node] = field(default_factory=list)
    shards: list[Shards | None] = field(default_factory=list)  # for each node
    entry_starts: list[int] = field(default_factory=list)

    def add(self, node: Node, shards: Shards | None = None) -> None:
        self.nodes.append(node)
        self.shards.append(shards)


class Flattened:
    """Plain values change from save to save, so they are listed apart from the layout, which only marks their place."""

    def __init__(self, tree: Mapping[Any, Any], replicas: Mapping[Hashable, Peers]) -> None:
        self.layout, self.values = Listing(), Listing()
        self.untrusted: dict[str, list[str]] = {}  # values that `weights_only=True` would refuse, with their classes
        self._replicas = replicas
        self._ties: Ties[Path] = Ties()
        self._encoder = values.Encoder()
        for key, value in tree.items():
            if not values.is_path_key(key):
                raise CheckpointError(f"The state's own keys must be strings or integers, not {key!r}.")
            for listing in (self.layout, self.values):
                listing.entry_starts.append(len(listing.nodes))
            self._add((key,), value)

    def _add(self, path: Path, value: Any) -> None:
        if is_dense(value):
            self._add_tensor(path, value)
            return
        contents = _contents(value, path, len(path))
        is_dict = isinstance(value, Mapping)
        has_path_keys = is_dict and contents != _PLAIN and values.are_path_keys(value)
        if contents == _SPANS_RANKS and has_path_keys:
            if _is_weights(value):
                self.layout.add(Node(path, "module", value=self._encode(path, value._metadata)))
            else:
                self.layout.add(Node(path, "union"))
        elif contents == _SPANS_RANKS or (contents == _HAS_TENSORS and type(value) in _KINDS):
            kind = _KINDS.get(type(value), "dict" if is_dict else "list")
            self.layout.add(Node(path, kind, value=self._encode(path, list(value) if is_dict else len(value))))
        else:
            self._add_value(path, value)
            return
        for key, child in value.items() if has_path_keys else enumerate(value.values() if is_dict else value):
            (self._add_tensor if is_dense(child) else self._add)((*path, key), child)

    def _add_tensor(self, path: Path, tensor: torch.Tensor) -> None:
        if type(tensor) is LazyTensor:  # a hook kept it from a load, as `Optimizer.load_state_dict` keeps `step`
            tensor = tensor.value()
        try:
            shards = shards_of(tensor)
        except CheckpointError as error:
            raise CheckpointError(f"{dotted(path)} cannot be saved: {error}") from None
        if (first := self._ties.first(tensor, shards, path)) is not path:
            self.layout.add(Node(path, "tie", value=self._encode(path, list(first))))
            return
        if not shards.peers and self._replicas and (peers := self._replicas.get(identity(tensor))):
            shards = shards._replace(peers=peers)
        self.layout.add(Node(path, "tensor", DTYPE_NAMES[shards.dtype], shards.shape), shards)

    def _add_value(self, path: Path, value: Any) -> None:
        data = self._encode(path, value)
        self.layout.add(Node(path, "value"))
        if len(data) <= _MAX_INLINE_BYTES:
            self.values.add(Node(path, "value", value=data))
        else:
            self.values.add(Node(path, "blob", "uint8", (len(data),)), whole_shards(tensor_of(data)))

    def _encode(self, path: Path, value: Any) -> bytes:
        try:
            data = self._encoder.encode(value)
        except CheckpointError as error:
            raise CheckpointError(f"{dotted(path)} cannot be saved: {error}") from error.__cause__
        if self._encoder.untrusted:
            self.untrusted[dotted(path)] = list(self._encoder.untrusted)
            self._encoder.untrusted.clear()
        return data


def _is_weights(value: Any) -> bool:
    return type(value) is OrderedDict and hasattr(value, "_metadata")


def _contents(value: Any, path: Path, depth: int) -> int:
    if isinstance(value, torch.Tensor):
        return _SPANS_RANKS if is_sharded(value) else _HAS_TENSORS if is_dense(value) else _PLAIN
    if not isinstance(value, dict | list | tuple):
        return _PLAIN
    if type(value) is Union or _is_weights(value):
        return _SPANS_RANKS
    if depth >= MAX_PATH_LENGTH:
        raise too_deep(path)
    found = _PLAIN
    for child in value.values() if isinstance(value, dict) else value:
        if type(child) not in (int, float, str):
            found = max(found, _contents(child, path, depth + 1))
            if found == _SPANS_RANKS:
                break
    return found


def too_deep(path: Path) -> CheckpointError:
    return CheckpointError(
        f"{dotted(path[:4])} contains itself, or is nested more than {MAX_PATH_LENGTH} deep. Flatten it."
    )
