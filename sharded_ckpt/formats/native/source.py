"""Our own format as a `Source`: from the manifest's entries to the tree that one rank should get."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.base import DataFile, FileFacts, Source, TreeRequest
from sharded_ckpt.formats.foreign.addresses import Raw, tensor_at
from sharded_ckpt.formats.foreign.source import ValueResolver
from sharded_ckpt.formats.native import manifest, values
from sharded_ckpt.formats.native.checked_file import CheckedFile
from sharded_ckpt.formats.native.data_file import path_name
from sharded_ckpt.formats.native.file_names import part_name
from sharded_ckpt.formats.native.manifest import Entry
from sharded_ckpt.formats.native.stock_files import CheckedStockFile
from sharded_ckpt.memory import bytes_of, dtype_named
from sharded_ckpt.planning.boxes import Box, KeyPath, Shape, dotted, row_major_strides
from sharded_ckpt.state.identities import IDENTITIES, restore_identities
from sharded_ckpt.state.stored import StoredTensor
from sharded_ckpt.state.tree import DATA_POSITION, RANDOM_STREAMS, SPECIAL_CONTAINERS, like, merged_groups, node_at
from sharded_ckpt.storage.base import Folder

_GROUPS = "param_groups"


class NativeSource(Source):
    kind = "a sharded-ckpt folder"
    world_size: int

    def __init__(
        self, data: bytes, where: str, itself: tuple[str, int] | None = None, waiting: frozenset[str] = frozenset()
    ) -> None:
        """`itself` is the name and size of a checkpoint that is one file.

        `waiting` are the stock files that a save has committed, and not yet given their proper names.
        """
        self._arguments = data, where, itself, waiting
        self.where, self.is_one_file = where, itself is not None
        self._describe(manifest.decode(data, where))
        stock_files = self.manifest.stock_files
        if [not each.name for each in stock_files].count(True) != self.is_one_file:
            raise manifest.damaged(where, "it does not list the file that holds it")
        if itself is not None:
            self.kind = "a torch.save file with a sharded-ckpt manifest"
        parts = (part_name(self.manifest.save_id, number) for number in range(len(stock_files)))
        self.stock_names = [
            itself[0] if itself else part if part in waiting else each.name
            for part, each in zip(parts, stock_files, strict=True)
        ]
        entries = self.manifest.entries if stock_files else ()
        needed = {place.file for each in entries for place in (*each.places, each.pickled) if place}
        self.files = dict(self.files) | {
            name: FileFacts(itself[1] if itself else each.size, "rank 0", is_needed=bool(itself) or number in needed)
            for number, (name, each) in enumerate(zip(self.stock_names, stock_files, strict=True))
        }

    def _describe(self, record: manifest.Manifest) -> None:
        self.manifest = record
        self.world_size, self.step, self.producer = record.world_size, record.step, record.producer
        self.records = {file.name: file for file in record.files}
        self.files = {file.name: FileFacts(file.size, f"rank {file.rank} on host {file.host}") for file in record.files}
        self.pickles: dict[int, Any] = {}  # the parsed stock files that hold plain values, which `find` supplies
        self._file_names = {(file.rank, file.kept): file.name for file in record.files}
        self._boxes: dict[tuple[int, int, bool], tuple[list[Box], list[str]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeSource, self._arguments

    def entries(self) -> list[Any]:
        return list(
            dict.fromkeys(
                entry.path[0] for entry in self.manifest.entries if len(entry.path) == 1 and entry.path[0] != IDENTITIES
            )
        )

    def tree(self, view: TreeRequest) -> dict[Any, Any]:
        return TreeBuilder(self, view).build()

    def inventory(self) -> tuple[list[StoredTensor], list[CheckpointError]]:
        stored = ((n, entry) for n, entry in enumerate(self.manifest.entries) if entry.kind in ("tensor", "blob"))
        versions = ((n, entry, each) for n, entry in stored for each in range(len(self.manifest.layouts[entry.layout])))
        return [self.tensor(n, each) for n, entry, each in versions if not _is_pickled(entry, each)], []

    def open(self, folder: Folder, name: str) -> DataFile:
        if name in self.records:
            return CheckedFile(folder, self.records[name])
        record = self.manifest.stock_files[self.stock_names.index(name)]
        if (size := folder.size(name)) != self.files[name].size:
            raise manifest.damaged(folder / name, f"it has {size or 0} bytes, not {self.files[name].size}")
        return CheckedStockFile(folder, name, record, lambda: self.inventory()[0])

    def tensor(self, number: int, version: int) -> StoredTensor:
        """One version of the entry with this number, which is a tensor or a blob."""
        entry = self.manifest.entries[number]
        assert entry.dtype is not None and entry.shape is not None
        if entry.places and (places := [each for each in entry.places if each.version == version]):
            tensor = self._placed(entry, dtype_named(entry.dtype), entry.shape, places)
            tensor.was_sharded = len(self.manifest.layouts[entry.layout][version].boxes) > 1
            return tensor
        if (key := (entry.layout, version, entry.kept)) not in self._boxes:
            listed = self.manifest.layouts[entry.layout][version].boxes
            boxes = [Box(offset, size) for _, offset, size in listed]
            self._boxes[key] = boxes, [self._file_names[writer, entry.kept] for writer, _, _ in listed]
        boxes, names = self._boxes[key]
        dtype = dtype_named(entry.dtype)
        order = number - (dtype.itemsize << 32)
        return StoredTensor(dotted(entry.path), dtype, entry.shape, boxes, names, path_name(entry.path), order)

    def _placed(self, entry: Entry, dtype: torch.dtype, shape: Shape, places: list[manifest.Place]) -> StoredTensor:
        boxes = [Box(each.offset or (0,) * len(shape), each.size or shape) for each in places]
        addresses = [
            Raw(each.start, each.strides or row_major_strides(box.size))
            for each, box in zip(places, boxes, strict=True)
        ]
        tensor = tensor_at(self.stock_names[places[0].file], dtype, shape, addresses[0])
        tensor.name = dotted(entry.path)
        if boxes != list(tensor.boxes):
            tensor.boxes, tensor.addresses = boxes, addresses
            tensor.files = [self.stock_names[each.file] for each in places]
        return tensor


def _is_pickled(entry: Entry, version: int) -> bool:
    return entry.pickled is not None and entry.pickled.version == version


class TreeBuilder:
    """A rank gets its own version of each entry at the saved world size, and otherwise the lowest rank's."""

    def __init__(self, source: NativeSource, view: TreeRequest) -> None:
        self._source = source
        self._view = view
        self._entries = source.manifest.entries
        self._same_size = view.world_size == source.world_size
        self._at: defaultdict[KeyPath, list[int]] = defaultdict(list)
        self._children: defaultdict[KeyPath, dict[str | int, None]] = defaultdict(dict)
        for number, entry in enumerate(self._entries):
            self._at[entry.path].append(number)
            self._children[entry.path[:-1]][entry.path[-1]] = None
        # Layouts with one version, which every rank had.
        everyone = [((0, source.world_size),)]
        self._uniform = [[each.ranks for each in layout] == everyone for layout in source.manifest.layouts]
        self._versions: dict[tuple[int, int], int | None] = {}
        self._tensors: dict[tuple[int, int], StoredTensor] = {}
        self._blobs: dict[KeyPath, bytes] = {}
        self._unpickled: dict[KeyPath, Any] = {}
        self._group_blobs: dict[tuple[int, int], bytes] = {}  # every version of groups that differ between ranks

    def build(self) -> dict[Any, Any]:
        keys = [
            key
            for key in self._children[()]
            if self._view.entries is None or key in self._view.entries or key == IDENTITIES
        ]
        if any(entry.kind == "blob" for entry in self._entries):
            self._read_blobs(set(keys))
        tree = {key: self.node((key,)) for key in keys}
        if IDENTITIES in tree:
            with self._well_formed((IDENTITIES,)):
                restore_identities(tree, tree.pop(IDENTITIES))
        return tree

    def keys_at(self, path: KeyPath) -> list[str | int]:
        return list(self._children.get(path, ()))

    def _read_blobs(self, keys: set[str | int]) -> None:
        paths = dict.fromkeys(entry.path for entry in self._entries if entry.kind == "blob" and entry.path[0] in keys)
        chosen = {path: self.choose(path)[:2] for path in paths}
        wanted = {path: each for path, each in chosen.items() if self._entries[each[0]].kind == "blob"}
        pickled = {
            path: self._entries[n].pickled for path, (n, each) in wanted.items() if _is_pickled(self._entries[n], each)
        }
        stored = {path: self._tensor(*each, borrowed=False) for path, each in wanted.items() if path not in pickled}
        varied = (self._versions_at(path) for path in paths if path[-1] == _GROUPS and self._varies(self._at[path]))
        groups = [
            each
            for versions in varied
            for each in versions
            if self._entries[each[0]].kind == "blob" and not _is_pickled(self._entries[each[0]], each[1])
        ]
        read = self._view.read_whole([*stored.values(), *(self._tensor(*each, borrowed=False) for each in groups)])
        data = [bytes(bytes_of(each)) for each in read]
        self._blobs, self._group_blobs = (
            dict(zip(stored, data, strict=False)),
            dict(zip(groups, data[len(stored) :], strict=True)),
        )
        if self._source.pickles:
            inert = {
                dotted(path): node_at(self._source.pickles[each.file], each.path)
                for path, each in pickled.items()
                if each
            }
            self._unpickled = dict(zip(pickled, ValueResolver(self._view, None).settle(inert).values(), strict=True))

    def choose(self, path: KeyPath) -> tuple[int, int, bool]:
        """The entry and version for this rank, and whether it stands in for a value that was each rank's own."""
        numbers = self._at.get(path)
        if not numbers:
            raise manifest.damaged(self._source.where, f"it has no entry for {dotted(path)}")
        merged = len(numbers) > 1 and any(self._entries[number].kind in ("union", "module") for number in numbers)
        if merged and not self._same_size:
            # A rank with no shard of anything in a dict saved it as an empty one.
            numbers = [number for number in numbers if bytes(self._entries[number].value) != b'{"dict":{}}']
        if not self._varies(numbers):
            return numbers[0], 0, False
        keeps_rank = self._same_size or path[-1] == RANDOM_STREAMS
        for rank in (self._view.rank, 0) if keeps_rank else (0,):
            for number in numbers:
                if (version := self._version_of(rank, self._entries[number].layout)) is not None:
                    own = self._same_size and rank == self._view.rank
                    return number, version, not own
        return numbers[0], 0, True

    def _versions_at(self, path: KeyPath) -> list[tuple[int, int]]:
        layouts = self._source.manifest.layouts
        numbers = (each for each in self._at[path] if self._entries[each].kind in ("value", "blob"))
        return [
            (number, version) for number in numbers for version in range(len(layouts[self._entries[number].layout]))
        ]

    def _listed_groups(self, path: KeyPath, number: int, version: int) -> Any:
        entry = self._entries[number]
        data = self._group_blobs.get((number, version)) if entry.kind == "blob" else entry.value
        return None if data is None else self._value(path, data)

    def _varies(self, numbers: list[int]) -> bool:
        return len(numbers) > 1 or len(self._source.manifest.layouts[self._entries[numbers[0]].layout]) > 1

    def _version_of(self, rank: int, layout: int) -> int | None:
        if (rank, layout) not in self._versions:
            versions = enumerate(self._source.manifest.layouts[layout])
            holding = (number for number, each in versions if any(low <= rank < high for low, high in each.ranks))
            self._versions[rank, layout] = next(holding, None)
        return self._versions[rank, layout]

    def node(self, path: KeyPath) -> Any:
        if len(numbers := self._at.get(path, [])) == 1:
            entry = self._entries[number := numbers[0]]
            if entry.kind == "tensor" and self._uniform[entry.layout]:  # as nearly all are
                return self._tensors.get((number, 0)) or self._tensors.setdefault(
                    (number, 0), self._source.tensor(number, 0)
                )
        number, version, borrowed = self.choose(path)
        entry = self._entries[number]
        if entry.kind == "tie":
            number, version, borrowed = self.choose(self._tie_target(entry))
            if self._entries[number].kind != "tensor":
                raise manifest.damaged(self._source.where, f"{dotted(path)} is tied to something that is no tensor")
            return self._tensor(number, version, borrowed=borrowed)
        if entry.kind == "tensor":
            return self._tensor(number, version, borrowed=borrowed)
        if entry.kind in ("union", "module"):
            return self._union(entry)
        if path[-1] == _GROUPS and entry.kind in ("value", "blob") and len(versions := self._versions_at(path)) > 1:
            listed = [
                self._listed_groups(path, *each)
                for each in sorted(versions, key=lambda each: each != (number, version))
            ]
            if (merged := merged_groups(listed)) is not None:
                return merged
        if borrowed and path[-1] not in (RANDOM_STREAMS, IDENTITIES) and DATA_POSITION not in path:
            self._view.borrowed.append(dotted(path))
        if path in self._unpickled:
            return self._unpickled[path]
        value = self._value(path, self._blobs[path] if entry.kind == "blob" else entry.value)
        if entry.kind in ("value", "blob"):
            return value
        with self._well_formed(path):
            if entry.kind == "container":
                if type(value) not in SPECIAL_CONTAINERS:
                    raise TypeError("a container was expected")
                by_key = isinstance(value, dict) and all(map(values.is_path_key, value))
                return like(value, [self.node((*path, step)) for step in (value if by_key else range(len(value)))])
            if entry.kind in ("list", "tuple"):
                items = [self.node((*path, index)) for index in range(value)]
                return items if entry.kind == "list" else tuple(items)
            if len(set(_listed(value))) < len(value):  # repeated at each level, a key would multiply the tree
                raise ValueError("a key is repeated")
            steps = value if all(map(values.is_path_key, value)) else range(len(value))
            pairs = [(key, self.node((*path, step))) for key, step in zip(value, steps, strict=True)]
            return dict(pairs) if entry.kind == "dict" else OrderedDict(pairs)

    def _union(self, entry: Entry) -> dict[Any, Any]:
        children = {key: self.node((*entry.path, key)) for key in self._children[entry.path]}
        if entry.kind == "union":
            return children
        weights = OrderedDict(children)
        # Pipeline stages hold different submodules, each with its own version numbers.
        listed = [self._entries[number] for number in self._at[entry.path] if self._entries[number].kind == "module"]
        with self._well_formed(entry.path):
            for each in listed:
                if (metadata := self._value(entry.path, each.value)) is not None:
                    vars(weights).setdefault("_metadata", OrderedDict()).update(metadata)
        vars(weights).setdefault("_metadata", None)
        return weights

    def _tensor(self, number: int, version: int, *, borrowed: bool) -> StoredTensor:
        if (number, version) not in self._tensors:
            tensor = self._tensors[number, version] = self._source.tensor(number, version)
            tensor.per_rank = self._varies(self._at[self._entries[number].path])
            tensor.borrowed = borrowed
            layout = self._entries[number].layout
            tensor.owner_only = not tensor.per_rank and not self._uniform[layout]
            tensor.elsewhere = self._same_size and self._version_of(self._view.rank, layout) != version
        return self._tensors[number, version]

    def _tie_target(self, entry: Entry) -> KeyPath:
        with self._well_formed(entry.path):
            target = tuple(_listed(self._value(entry.path, entry.value)))
            hash(target)
        return target

    def _value(self, path: KeyPath, data: Any) -> Any:
        try:
            return values.decode(data, weights_only=self._view.weights_only)
        except CheckpointError as error:
            raise type(error)(f"{dotted(path)} cannot be restored: {error}") from error.__cause__

    @contextmanager
    def _well_formed(self, path: KeyPath) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, OverflowError, AttributeError, LookupError) as error:
            raise manifest.damaged(self._source.where, f"the entry for {dotted(path)} is malformed") from error


def _listed(value: Any) -> list[Any]:
    """A stored `range` iterates as well, but at any length."""
    if type(value) is not list:
        raise TypeError("a list was expected")
    return value
