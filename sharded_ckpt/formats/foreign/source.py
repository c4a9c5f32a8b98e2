"""The source that every foreign format makes: a tree, some of whose values are settled only when they are wanted."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec.structs import astuple, replace
from zlib_ng import zlib_ng

from sharded_ckpt.errors import CheckpointDamagedError, CheckpointError, some
from sharded_ckpt.formats.base import FileFacts, Source, TreeRequest
from sharded_ckpt.formats.foreign import names, torch_file
from sharded_ckpt.formats.foreign.addresses import Enclosed, Raw, tensor_at
from sharded_ckpt.formats.foreign.foreign_file import ForeignFile
from sharded_ckpt.formats.foreign.objects import Builder, nodes_within
from sharded_ckpt.formats.foreign.pickles import Call, Global
from sharded_ckpt.formats.foreign.spans import InMemory, Span, UnreadableError, damaged, parsing
from sharded_ckpt.memory import bytes_of
from sharded_ckpt.planning.boxes import KeyPath, dotted, span
from sharded_ckpt.reporting import warn
from sharded_ckpt.state.stored import StoredTensor
from sharded_ckpt.state.tree import PerRank, map_tree
from sharded_ckpt.storage.base import Folder

SHAPES_UNKNOWN = (
    "These files record neither the tensors' whole shapes nor the number of ranks, so tensors come out short if the "
    "last rank's file is missing. Check the number of files, or load into a model, which checks every shape."
)
_INERT = (Call, Global, torch_file.Storage)
_MODULES_AND_OPTIMIZERS = ("model", "state_dict", "optimizer")


@dataclass(eq=False)
class Embedded:
    """A small torch.save file within a data file, which each rank that wants it fetches and parses."""

    data: StoredTensor  # its bytes
    convert: Callable[[Any], Any] | None = None

    @classmethod
    def at(cls, file: str, offset: int, length: int, convert: Callable[[Any], Any] | None = None) -> "Embedded":
        return cls(tensor_at(file, torch.uint8, (length,), Enclosed(offset, length)), convert)

    def parse(self, data: torch.Tensor) -> tuple[Any, dict[StoredTensor, torch.Tensor]]:
        """The inert value, and the tensors within it."""
        memory, name = bytes_of(data), self.data.files[0]
        value = torch_file.parse(Span(InMemory(memory), name, name, len(memory)))
        tensors = {}
        for stored in (node for node in nodes_within(value) if type(node) is StoredTensor):
            address = stored.address(0)
            assert isinstance(address, Raw) and address.record is not None
            start, size, crc = astuple(address.record)
            if crc not in (0, zlib_ng.crc32(memory[start : start + size])):
                raise damaged(name, "a value in it fails its checksum")
            tensor = tensors[stored] = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
            if tensor.numel():
                stop = address.offset + span(stored.shape, address.strides) * tensor.itemsize
                flat = data[address.offset : stop].clone().view(stored.dtype)
                tensor.copy_(flat.as_strided(stored.shape, address.strides))
        return value, tensors


@dataclass
class UnreadableEntry:
    """An entry that cannot be read, which is an error only for a load that wants it."""

    reason: str
    is_damage: bool = False

    def error(self, path: KeyPath) -> CheckpointError:
        return (CheckpointDamagedError if self.is_damage else CheckpointError)(
            f"{dotted(path)} cannot be read: {self.reason}"
        )


def or_unreadable(describe: Callable[..., Any], *args: Any) -> Any:
    try:
        return describe(*args)
    except UnreadableError as error:
        return UnreadableEntry(str(error), isinstance(error, CheckpointDamagedError))


@dataclass
class ForeignSource(Source):
    kind: str
    contents: dict[Any, Any]
    offered: dict[Any, Any] = field(default_factory=dict)  # other names for parts of it, given only when asked for
    world_size: int | None = None
    files: Mapping[str, FileFacts] = field(default_factory=dict)
    flattened: bool = False  # the format turns dicts' keys into text, and drops empty dicts
    lacks_shapes: bool = False  # so only a live tensor can show that a last piece is missing

    def entries(self) -> list[Any]:
        return list(self.contents)

    def open(self, folder: Folder, name: str) -> ForeignFile:
        return ForeignFile(folder, name, self.files[name])

    def tree(self, view: TreeRequest) -> dict[Any, Any]:
        wanted = self.contents
        if view.entries is not None:
            wanted = {key: value for key, value in (self.offered | self.contents).items() if key in view.entries}
        tree = ValueResolver(view, self.world_size).settle(wanted)
        for key, value in tree.items():
            # Another object may hold a wrapped module's state_dict, and expect it back as it was.
            if view.world_size is None or str(key).startswith(_MODULES_AND_OPTIMIZERS):
                tree[key] = names.map_entries(value, names.plainly_named)
        if self.lacks_shapes and view.world_size is None:
            warn(SHAPES_UNKNOWN)
        return _named_by_shape(tree) if view.world_size is None else tree

    def inventory(self) -> tuple[list[StoredTensor], list[CheckpointError]]:
        tensors: dict[StoredTensor, None] = {}
        reasons: list[CheckpointError] = []
        seen: dict[int, Any] = {}

        def visit(path: KeyPath, value: Any) -> None:
            if type(value) is UnreadableEntry:
                reasons.append(value.error(path))
            for each in value.values.values() if type(value) is PerRank else ():
                visit(path, each)
            for node in nodes_within(value.data if type(value) is Embedded else value, seen):
                if type(node) is StoredTensor:
                    node.name = node.name or dotted(path)
                    tensors[node] = None

        map_tree(self.contents, visit, keys_too=True)
        return list(tensors), reasons


def weights_source(kind: str, weights: Any) -> ForeignSource:
    return ForeignSource(kind, {"model": weights}, offered=weights)


def keyed_source(kind: str, tree: dict[Any, Any]) -> ForeignSource:
    """A dict keeps its own keys, unless it is clearly a module's state_dict. Either reading can be asked for."""
    if not names.is_weights(tree) or "model" in tree:
        return ForeignSource(kind, tree)
    if hasattr(tree, "_metadata") or any("." in name or name == "weight" for name in tree):
        return weights_source(kind, tree)
    return ForeignSource(kind, tree, offered={"model": tree})


def _named_by_shape(tree: dict[Any, Any]) -> dict[Any, Any]:
    """With no live optimizer to ask, positions are matched to the checkpoint's own weights."""
    modules = [each for value in tree.values() for each in names.entries_within(value) if names.is_weights(each)]
    unsettled = []

    def name(key: Any, value: Any) -> Any:
        if not names.is_positional(value):
            return value
        matches = [match for weights in modules if (match := names.names_from_weights(value, weights))]
        if matches and all(match == matches[0] for match in matches):
            return names.with_names(value, matches[0])
        unsettled.append(str(key))
        return value

    tree = {key: names.map_entries(value, functools.partial(name, key)) for key, value in tree.items()}
    if unsettled:
        warn(
            f"The optimizer state in {some(dict.fromkeys(unsettled))} stays keyed by position: the checkpoint does "
            "not show which parameter is which. sharded_ckpt.load matches it through the live optimizer's order."
        )
    return tree


class ValueResolver:
    """Picks this rank's values, fetches in one round what must be in memory, and builds the objects."""

    def __init__(self, view: TreeRequest, saved_world_size: int | None) -> None:
        self._view = view
        self._same_size = view.world_size == saved_world_size
        self._builder = Builder(weights_only=view.weights_only)
        self._needed: dict[StoredTensor, None] = {}

    def settle(self, entries: dict[Any, Any]) -> dict[Any, Any]:
        picked = map_tree(entries, self._pick, keys_too=True)
        needed = list(self._needed)
        self._builder.tensors.update(zip(needed, self._view.read_whole(needed), strict=True))
        return dict(map_tree(picked, self._finish, keys_too=True))

    def _pick(self, path: KeyPath, value: Any) -> Any:
        if type(value) is UnreadableEntry:
            raise value.error(path)
        if type(value) is PerRank:
            return self._pick(path, self._own(value, dotted(path)))
        if type(value) is StoredTensor:
            value.name = value.name or dotted(path)
        elif type(value) is Embedded:
            self._needed[self._pick(path, value.data)] = None
        elif type(value) in _INERT:
            self._needed.update((self._pick(path, each), None) for each in self._builder.check(value, dotted(path)))
        return value

    def _own(self, choices: PerRank, name: str) -> Any:
        rank = self._view.rank
        own = rank in choices.values and (self._same_size or choices.streams)
        value = choices.values[rank if own else min(choices.values)]
        if type(value) is StoredTensor:
            return replace(value, per_rank=True, borrowed=not own)
        if not own and not choices.streams:
            self._view.borrowed.append(name)
        return value

    def _finish(self, path: KeyPath, value: Any) -> Any:
        if type(value) is not Embedded:
            return self._builder.build(value, dotted(path)) if type(value) in _INERT else value
        inert, tensors = value.parse(self._builder.tensors[value.data])
        self._builder.check(inert, dotted(path))
        self._builder.tensors.update(tensors)
        built = self._builder.build(inert, dotted(path))
        with parsing(value.data.files[0]):
            return value.convert(built) if value.convert else built
