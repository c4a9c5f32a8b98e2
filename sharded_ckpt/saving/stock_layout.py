"""Rank 0's plan for a save's stock files: what they hold, and which entries therefore need no other copy."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch

from sharded_ckpt.adapters.tensors import is_sharded
from sharded_ckpt.formats.base import TreeRequest
from sharded_ckpt.formats.native import manifest
from sharded_ckpt.formats.native.source import NativeSource, TreeBuilder
from sharded_ckpt.formats.native.values import is_path_key
from sharded_ckpt.formats.safetensors import file_for
from sharded_ckpt.formats.stock_file import Slice, Stretch, stretches_of
from sharded_ckpt.memory import dtype_named, overlaps_itself
from sharded_ckpt.planning.boxes import Box, KeyPath, Shape, dotted, row_major_strides, tiles, whole
from sharded_ckpt.planning.gathering import Wanted
from sharded_ckpt.saving.capture import CapturedState
from sharded_ckpt.saving.request import StockFiles
from sharded_ckpt.state.lazy import LazyTensor
from sharded_ckpt.state.stored import StoredTensor
from sharded_ckpt.state.tree import (
    Copies,
    RankUnion,
    contains,
    is_branch,
    is_module,
    is_plain_container,
    map_tree,
    node_at,
    walk,
)

# A shorter plain value is repeated in our own data, which spares a load the parsing of a pickle.
_MAX_REPEATED_BYTES = 2**16

_Key = tuple[int, int]  # an entry's number, and one of its versions


class _OnTheRanks(NativeSource):
    """The checkpoint that is about to be written, whose tensors are still in the ranks' memory."""

    def __init__(self, record: manifest.Manifest) -> None:
        self.where = "the state"
        self._describe(record)
        self.keys: dict[StoredTensor, _Key] = {}
        self._holdings: dict[tuple[int, int], tuple[list[Box], list[int]]] = {}

    def tensor(self, number: int, version: int) -> StoredTensor:
        entry = self.manifest.entries[number]
        assert entry.dtype is not None and entry.shape is not None
        boxes, _ = self.holdings(entry, version)
        tensor = StoredTensor(dotted(entry.path), dtype_named(entry.dtype), entry.shape, boxes, (), "")
        self.keys[tensor] = number, version
        return tensor

    def holdings(self, entry: manifest.Entry, version: int) -> tuple[list[Box], list[int]]:
        if (key := (entry.layout, version)) not in self._holdings:
            listed = self.manifest.layouts[entry.layout][version].boxes
            self._holdings[key] = [Box(offset, size) for _, offset, size in listed], [rank for rank, _, _ in listed]
        return self._holdings[key]


class StockLayout:
    def __init__(self, wanted: StockFiles, captured: CapturedState, record: manifest.Manifest) -> None:
        self._source, self._entries = _OnTheRanks(record), record.entries
        self._builder = TreeBuilder(self._source, TreeRequest(None, 0, record.world_size, False, lambda _: []))
        contents, mark = wanted.contents(self._whole_tree(captured)), record.save_id.encode()
        on_cpu = captured.has_sharded_weights
        self.files = [file_for(name, content, mark, on_cpu=on_cpu) for name, content in contents.items()]
        # For each version that a stock file holds: the file's number, and each box with its offset in a stretch.
        self._placed: dict[_Key, tuple[int, list[tuple[Stretch, int, Box, Shape]]]] = {}
        self._pickled: dict[_Key, tuple[int, KeyPath]] = {}
        self._place_tensors(captured)
        self._place_values(captured, contents)
        self.extras: list[Stretch] = (
            list(self._place_the_rest(0 if wanted.is_one_file else len(self.files))) if wanted.is_portable else []
        )

    def wanted(self, stored: StoredTensor, box: Box) -> Wanted:
        number, version = self._key_of(stored)
        entry = self._entries[number]
        return Wanted(entry.path, stored.dtype.itemsize, *self._source.holdings(entry, version), box)

    def spared_paths(self) -> list[set[KeyPath]]:
        """For each rank, the nodes that its data file can do without."""
        spared: list[set[KeyPath]] = [set() for _ in range(self._source.world_size)]
        for number, version in (*self._placed, *self._pickled):
            for rank in self._source.holdings(self._entries[number], version)[1]:
                spared[rank].add(self._entries[number].path)
        return spared

    def add_places(self, record: manifest.Manifest) -> None:
        """Call once the files are written."""
        places: defaultdict[int, list[manifest.Place]] = defaultdict(list)
        for (number, version), (file, boxes) in self._placed.items():
            for stretch, skip, box, strides in boxes:
                place = manifest.Place(version, file, stretch.start + skip)
                if box.size != record.entries[number].shape:
                    place.strides, place.offset, place.size = strides, *box
                elif strides != row_major_strides(box.size):
                    place.strides = strides
                places[number].append(place)
        for number, each in places.items():
            record.entries[number].places = tuple(each)
        for (number, version), (file, path) in self._pickled.items():
            record.entries[number].pickled = manifest.PickledPlace(version, file, path)

    def _key_of(self, stored: StoredTensor) -> _Key:
        """A copy of a stored tensor, such as an untied counter, still has the same name and boxes."""
        keys = self._source.keys
        return keys.get(stored) or next(
            key for each, key in keys.items() if each.name == stored.name and each.boxes is stored.boxes
        )

    def _whole_tree(self, captured: CapturedState) -> dict[Any, Any]:
        """Rank 0's own tree, with stored tensors for the sharded ones, and the keys that only other ranks have."""
        copies: Copies = {}

        def enter(path: KeyPath, node: Any) -> bool:
            is_ordinary = is_plain_container(node) or isinstance(node, RankUnion)
            return not path or (
                id(node) in captured.spanning and (is_ordinary or (is_branch(node) and contains(node, is_sharded)))
            )

        def convert(path: KeyPath, leaf: Any) -> Any:
            if type(leaf) is LazyTensor:
                return leaf.value()
            return self._builder.node(captured.spanning[id(leaf)]) if is_sharded(leaf) else leaf

        tree = map_tree(dict(captured.tree), convert, enter, copies=copies)
        above_blobs = {
            each.path[:n] for each in self._entries if each.kind == "blob" for n in range(len(each.path) + 1)
        }
        for original, copy in copies.values():
            if (isinstance(original, RankUnion) or is_module(original)) and (
                path := captured.spanning.get(id(original))
            ):
                for key in self._builder.keys_at(path):
                    is_elsewhere = key not in copy or (*path, key) in captured.dropped
                    if is_elsewhere and (*path, key) not in above_blobs:
                        copy[key] = self._builder.node((*path, key))
        return dict(tree)

    def _place_tensors(self, captured: CapturedState) -> None:
        slices: defaultdict[Hashable, defaultdict[int, list[Stretch]]] = defaultdict(lambda: defaultdict(list))
        storages: dict[int, tuple[int, Stretch]] = {}
        for number, file in enumerate(self.files):
            for stretch in file.stretches:
                if isinstance(stretch.content, Slice) and stretch.dtype == (source := stretch.content.source).dtype:
                    if isinstance(source, StoredTensor):
                        slices[self._key_of(source)][number].append(stretch)
                    elif stretch.is_storage:
                        storages.setdefault(source.untyped_storage()._cdata, (number, stretch))
                    else:
                        slices[_memory_of(source)][number].append(stretch)
        for key in self._source.keys.values():
            self._place_slices(key, slices.get(key, {}))
        for node, shards in zip(captured.structure.nodes, captured.structure.shards, strict=True):
            if shards is None or shards.boxes != (box := whole(shards.shape),):
                continue
            key, (view,) = self._builder.choose(node.path)[:2], shards.views
            self._place_slices(key, slices.get(_memory_of(view), {}) if slices else {})
            is_plain = not (view.is_conj() or view.is_neg() or overlaps_itself(view))
            if key not in self._placed and is_plain and (found := storages.get(view.untyped_storage()._cdata)):
                skip = int(view.storage_offset()) * view.itemsize
                self._placed[key] = found[0], [(found[1], skip, box, view.stride())]

    def _place_slices(self, key: _Key, by_file: Mapping[int, list[Stretch]]) -> None:
        for number, stretches in by_file.items():
            parts = {
                each.content.box: (each, 0, *each.content[1:]) for each in stretches if isinstance(each.content, Slice)
            }
            if key not in self._placed and tiles(list(parts), whole(self._entries[key[0]].shape or ())):
                self._placed[key] = number, list(parts.values())

    def _place_values(self, captured: CapturedState, contents: Mapping[str, Any]) -> None:
        large = {id(value): path for path, (value, size) in captured.blobs.items() if size > _MAX_REPEATED_BYTES}
        for number, content in enumerate(contents.values() if large else ()):
            for path, value in walk(content, lambda node: id(node) in large):
                # The parser of pickles follows only plain containers and plain keys.
                above = (node_at(content, path[:length]) for length in range(len(path)))
                if all(map(is_path_key, path)) and all(
                    type(each) in (dict, OrderedDict, list, tuple) for each in above
                ):
                    self._pickled.setdefault(self._builder.choose(large[id(value)])[:2], (number, path))

    def _place_the_rest(self, file: int) -> Iterator[Stretch]:
        for number, entry in enumerate(self._entries):
            versions = self._source.manifest.layouts[entry.layout] if entry.kind in ("tensor", "blob") else ()
            for key in ((number, version) for version in range(len(versions))):
                if key not in self._placed and key not in self._pickled:
                    tensor = self._source.tensor(*key)
                    for stretch in stretches_of(tensor, tensor.dtype):
                        self._place_slices(key, {file: [stretch]})
                        yield stretch


def _memory_of(tensor: torch.Tensor) -> Hashable:
    return (
        tensor.data_ptr(),
        tensor.device,
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.is_conj(),
        tensor.is_neg(),
    )
