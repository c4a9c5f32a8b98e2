"""The first stage of a save: a state tree as a list of nodes, each with this rank's boxes of it."""

import bisect
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from sharded_ckpt.adapters.quantised.pieces import node_of
from sharded_ckpt.adapters.tensors import Ties, identity, is_dense, is_sharded, shards_of
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.native import values
from sharded_ckpt.formats.native.manifest import MAX_DIMENSIONS
from sharded_ckpt.memory import DTYPE_NAMES, synchronize, tensor_of
from sharded_ckpt.planning.boxes import KeyPath, dotted
from sharded_ckpt.planning.writes import Node
from sharded_ckpt.saving.request import Replicas, SaveRequest
from sharded_ckpt.state.identities import IDENTITIES, record_identities
from sharded_ckpt.state.lazy import LazyTensor
from sharded_ckpt.state.shards import Shards, whole_shards
from sharded_ckpt.state.steps import ACCELERATE, Step, find_step
from sharded_ckpt.state.subclasses import is_quantised
from sharded_ckpt.state.tree import SPECIAL_CONTAINERS, RankUnion, UnclaimedState, is_module, like, walk

# Longer values go in data files: a manifest cannot hold one for each of a thousand ranks.
_MAX_INLINE_BYTES = 512
_KINDS: dict[type, str] = {dict: "dict", OrderedDict: "ordered", list: "list", tuple: "tuple"}
_PLAIN, _HAS_TENSORS, _SPANS_RANKS = range(3)


@dataclass
class NodeList:
    nodes: list[Node] = field(default_factory=list)
    shards: list[Shards | None] = field(default_factory=list)  # for each node
    entry_starts: list[int] = field(default_factory=list)

    def add(self, node: Node, shards: Shards | None = None) -> None:
        self.nodes.append(node)
        self.shards.append(shards)


class CapturedState:
    """Plain values change from save to save, so they are listed apart from the structure, which marks their place."""

    def __init__(self, tree: Mapping[Any, Any], replicas: Replicas) -> None:
        self.structure, self.values = NodeList(), NodeList()
        self.untrusted: dict[str, list[str]] = {}  # values that `weights_only=True` would refuse, with their classes
        self.step: Step | None = None
        self.has_sharded_weights = False  # then the hosts move all that they save to the CPU
        self.unclaimed: set[KeyPath] = set()  # see `UnclaimedState`
        self.tensors: dict[int, torch.Tensor] = {}  # by the number of their node in the structure
        # For a save with stock files:
        self.tree = tree
        self.spanning: dict[int, KeyPath] = {}  # by id, the sharded tensors and unions, and what holds them
        self.blobs: dict[KeyPath, tuple[Any, int]] = {}  # plain values too long for the manifest, with their lengths
        self.dropped: Collection[KeyPath] = ()
        self.replicas = replicas
        self._made: list[Any] = []  # kept, so that their ids are not reused
        self._ties: Ties[KeyPath] = Ties()
        self._encoder = values.Encoder()
        identities = {IDENTITIES: records} if (records := record_identities(tree)) else {}
        for key, value in (*tree.items(), *identities.items()):
            if not values.is_path_key(key):
                raise CheckpointError(f"The state's own keys must be strings or integers, not {key!r}.")
            for listing in (self.structure, self.values):
                listing.entry_starts.append(len(listing.nodes))
            self._add((key,), value)

    def drop(self, paths: Collection[KeyPath]) -> None:
        """Leave out these nodes, and all below them."""
        self.dropped, lengths = paths, set(map(len, paths))
        for listing in (self.structure, self.values) if paths else ():
            kept = [n for n, node in enumerate(listing.nodes) if not any(node.path[:each] in paths for each in lengths)]
            listing.nodes, listing.shards = [listing.nodes[n] for n in kept], [listing.shards[n] for n in kept]
            listing.entry_starts = [bisect.bisect_left(kept, start) for start in listing.entry_starts]

    def views(self) -> Iterator[torch.Tensor]:
        return (view for shards in self.structure.shards if shards is not None for view in shards.views)

    def devices(self) -> dict[str, str]:
        if self.has_sharded_weights:
            return {}
        found: dict[str, str] = {}
        for node, shards in zip(self.structure.nodes, self.structure.shards, strict=True):
            if shards is not None and shards.views and (entry := str(node.path[0])) not in found:
                found[entry] = str(shards.views[0].device)
        return {entry: device for entry, device in found.items() if device != "cpu"}

    def _add(self, path: KeyPath, value: Any) -> None:
        if is_dense(value):
            self._add_tensor(path, value)
            return
        contents = _contents(value, path)
        if contents == _SPANS_RANKS:
            self.spanning[id(value)] = path
        is_dict = isinstance(value, Mapping)
        has_path_keys = is_dict and contents != _PLAIN and values.are_path_keys(value)
        if contents == _SPANS_RANKS and has_path_keys:
            if is_module(value):
                self.has_sharded_weights |= any(map(is_sharded, value.values()))
                self.structure.add(Node(path, "module", value=self._encode(path, vars(value)["_metadata"])))
            else:
                self.structure.add(Node(path, "union"))
                self.unclaimed.update([path] if type(value) is UnclaimedState else ())
        elif contents != _PLAIN and type(value) in SPECIAL_CONTAINERS:
            self.structure.add(Node(path, "container", value=self._encode(path, like(value, [None] * len(value)))))
        elif contents == _SPANS_RANKS or (contents == _HAS_TENSORS and type(value) in _KINDS):
            kind = _KINDS.get(type(value), "dict" if is_dict else "list")
            self.structure.add(Node(path, kind, value=self._encode(path, list(value) if is_dict else len(value))))
        else:
            self._add_value(path, value)
            return
        for key, child in value.items() if has_path_keys else enumerate(value.values() if is_dict else value):
            (self._add_tensor if is_dense(child) else self._add)((*path, key), child)

    def _add_tensor(self, path: KeyPath, tensor: torch.Tensor) -> None:
        if type(tensor) is LazyTensor:  # a hook kept it from a load, as `Optimizer.load_state_dict` keeps `step`
            tensor = tensor.value()
        if torch.nn.parameter.is_lazy(tensor):  # of a module that has never run
            self._add_value(path, tensor)
            return
        try:
            if is_quantised(tensor):
                self._add_quantised(path, tensor)
                return
            shards = shards_of(tensor)
        except CheckpointError as error:
            raise CheckpointError(f"{dotted(path)} cannot be saved: {error}") from None
        if type(tensor) is not torch.Tensor and is_sharded(tensor):
            self.spanning[id(tensor)] = path
        if len(shards.shape) > MAX_DIMENSIONS:
            raise CheckpointError(
                f"{dotted(path)} cannot be saved: it has over {MAX_DIMENSIONS} dimensions. Reshape it."
            )
        if (first := self._ties.first(tensor, shards, path)) is not path:
            self.structure.add(Node(path, "tie", value=self._encode(path, list(first))))
            return
        if not shards.peers and self.replicas and (peers := self.replicas.get(identity(tensor))):
            shards = shards._replace(peers=peers, is_replica=True)
        self.tensors[len(self.structure.nodes)] = tensor
        self.structure.add(Node(path, "tensor", DTYPE_NAMES[shards.dtype], shards.shape), shards)

    def _add_quantised(self, path: KeyPath, tensor: torch.Tensor) -> None:
        self._made.append(node := node_of(tensor))
        if is_sharded(tensor):
            self.spanning[id(tensor)] = path
        self._add(path, node)

    def _add_value(self, path: KeyPath, value: Any) -> None:
        data = self._encode(path, value)
        self.structure.add(Node(path, "value"))
        if len(data) <= _MAX_INLINE_BYTES:
            self.values.add(Node(path, "value", value=data))
        else:
            self.blobs[path] = value, len(data)
            self.values.add(Node(path, "blob", "uint8", (len(data),)), whole_shards(tensor_of(data)))

    def _encode(self, path: KeyPath, value: Any) -> bytes:
        try:
            data = self._encoder.encode(value)
        except CheckpointError as error:
            raise CheckpointError(f"{dotted(path)} cannot be saved: {error}") from error.__cause__
        if self._encoder.untrusted:
            self.untrusted[dotted(path)] = list(self._encoder.untrusted)
            self._encoder.untrusted.clear()
        return data


def capture_state(request: SaveRequest, *, waits_for_devices: bool = True) -> CapturedState:
    tree, replicas = request.capture()
    captured = CapturedState(tree, replicas)
    if waits_for_devices:
        synchronize(captured.views())
    if request.is_portable:
        captured.untrusted = {}  # they are as stock stores them
    elif request.trusted and "weights_only" not in request.given:
        captured.untrusted = {
            name: classes for name, classes in captured.untrusted.items() if not name.startswith(request.trusted)
        }
    if request.step is None:
        captured.step = find_step(tree.get, _number_in, from_accelerate=request.producer == ACCELERATE)
    else:
        captured.step = Step(request.step, "the step")
    return captured


def _number_in(tensor: torch.Tensor) -> object:
    return tensor.item() if type(tensor) is torch.Tensor and not tensor.is_meta else None


def _spans_ranks(node: Any) -> bool:
    return is_sharded(node) or isinstance(node, RankUnion) or is_module(node)


def _contents(value: Any, path: KeyPath) -> int:
    found = _PLAIN
    for _, node in walk(value, lambda node: is_dense(node) or _spans_ranks(node), path):
        if _spans_ranks(node):
            return _SPANS_RANKS
        found = _HAS_TENSORS
    return found
