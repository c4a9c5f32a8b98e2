"""Our own format as a `Source`: from the manifest's entries to the tree that one rank should get."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.base import FileFacts, Source, TreeRequest
from sharded_ckpt.formats.native import manifest, values
from sharded_ckpt.formats.native.checked_file import CheckedFile
from sharded_ckpt.formats.native.data_file import path_name
from sharded_ckpt.formats.native.manifest import Entry
from sharded_ckpt.memory import bytes_of, dtype_named
from sharded_ckpt.planning.boxes import Box, KeyPath, dotted
from sharded_ckpt.state.identities import IDENTITIES, restore_identities
from sharded_ckpt.state.stored import StoredTensor
from sharded_ckpt.state.tree import RANDOM_STREAMS, SPECIAL_CONTAINERS, like
from sharded_ckpt.storage.base import Folder


class NativeSource(Source):
    kind = "a sharded-ckpt folder"
    world_size: int

    def __init__(self, data: bytes, where: str) -> None:
        self._data = data
        self.where = where
        self.manifest = manifest.decode(data, where)
        self.world_size, self.step, self.producer = self.manifest.world_size, self.manifest.step, self.manifest.producer
        self.records = {file.name: file for file in self.manifest.files}
        self.files = {
            file.name: FileFacts(file.size, f"rank {file.rank} on host {file.host}") for file in self.manifest.files
        }
        self._file_names = {(file.rank, file.kept): file.name for file in self.manifest.files}
        self._boxes: dict[tuple[int, int, bool], tuple[list[Box], list[str]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeSource, (self._data, self.where)

    def entries(self) -> list[Any]:
        return list(
            dict.fromkeys(
                entry.path[0] for entry in self.manifest.entries if len(entry.path) == 1 and entry.path[0] != IDENTITIES
            )
        )

    def tree(self, view: TreeRequest) -> dict[Any, Any]:
        return _TreeBuilder(self, view).build()

    def inventory(self) -> tuple[list[StoredTensor], list[CheckpointError]]:
        stored = ((n, entry) for n, entry in enumerate(self.manifest.entries) if entry.kind in ("tensor", "blob"))
        return [
            self.tensor(n, each) for n, entry in stored for each in range(len(self.manifest.layouts[entry.layout]))
        ], []

    def open(self, folder: Folder, name: str) -> CheckedFile:
        return CheckedFile(folder, self.records[name])

    def tensor(self, number: int, version: int) -> StoredTensor:
        """One version of the entry with this number, which is a tensor or a blob."""
        entry = self.manifest.entries[number]
        assert entry.dtype is not None and entry.shape is not None
        if (key := (entry.layout, version, entry.kept)) not in self._boxes:
            listed = self.manifest.layouts[entry.layout][version].boxes
            boxes = [Box(offset, size) for _, offset, size in listed]
            self._boxes[key] = boxes, [self._file_names[writer, entry.kept] for writer, _, _ in listed]
        boxes, names = self._boxes[key]
        dtype = dtype_named(entry.dtype)
        order = number - (dtype.itemsize << 32)
        return StoredTensor(dotted(entry.path), dtype, entry.shape, boxes, names, path_name(entry.path), order)


class _TreeBuilder:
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

    def build(self) -> dict[Any, Any]:
        keys = [
            key
            for key in self._children[()]
            if self._view.entries is None or key in self._view.entries or key == IDENTITIES
        ]
        if any(entry.kind == "blob" for entry in self._entries):
            self._read_blobs(set(keys))
        tree = {key: self._node((key,)) for key in keys}
        if IDENTITIES in tree:
            with self._well_formed((IDENTITIES,)):
                restore_identities(tree, tree.pop(IDENTITIES))
        return tree

    def _read_blobs(self, keys: set[str | int]) -> None:
        paths = dict.fromkeys(entry.path for entry in self._entries if entry.kind == "blob" and entry.path[0] in keys)
        chosen = {path: self._choose(path)[:2] for path in paths}
        wanted = {path: each for path, each in chosen.items() if self._entries[each[0]].kind == "blob"}
        stored = [self._tensor(*each, borrowed=False) for each in wanted.values()]
        for path, data in zip(wanted, self._view.read_whole(stored), strict=True):
            self._blobs[path] = bytes(bytes_of(data))

    def _choose(self, path: KeyPath) -> tuple[int, int, bool]:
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

    def _varies(self, numbers: list[int]) -> bool:
        return len(numbers) > 1 or len(self._source.manifest.layouts[self._entries[numbers[0]].layout]) > 1

    def _version_of(self, rank: int, layout: int) -> int | None:
        if (rank, layout) not in self._versions:
            versions = enumerate(self._source.manifest.layouts[layout])
            holding = (number for number, each in versions if any(low <= rank < high for low, high in each.ranks))
            self._versions[rank, layout] = next(holding, None)
        return self._versions[rank, layout]

    def _node(self, path: KeyPath) -> Any:
        if len(numbers := self._at.get(path, [])) == 1:
            entry = self._entries[number := numbers[0]]
            if entry.kind == "tensor" and self._uniform[entry.layout]:  # as nearly all are
                return self._tensors.get((number, 0)) or self._tensors.setdefault(
                    (number, 0), self._source.tensor(number, 0)
                )
        number, version, borrowed = self._choose(path)
        entry = self._entries[number]
        if entry.kind == "tie":
            number, version, borrowed = self._choose(self._tie_target(entry))
            if self._entries[number].kind != "tensor":
                raise manifest.damaged(self._source.where, f"{dotted(path)} is tied to something that is no tensor")
            return self._tensor(number, version, borrowed=borrowed)
        if entry.kind == "tensor":
            return self._tensor(number, version, borrowed=borrowed)
        if entry.kind in ("union", "module"):
            return self._union(entry)
        if borrowed and path[-1] not in (RANDOM_STREAMS, IDENTITIES):
            self._view.borrowed.append(dotted(path))
        value = self._value(path, self._blobs[path] if entry.kind == "blob" else entry.value)
        if entry.kind in ("value", "blob"):
            return value
        with self._well_formed(path):
            if entry.kind == "container":
                if type(value) not in SPECIAL_CONTAINERS:
                    raise TypeError("a container was expected")
                by_key = isinstance(value, dict) and all(map(values.is_path_key, value))
                return like(value, [self._node((*path, step)) for step in (value if by_key else range(len(value)))])
            if entry.kind in ("list", "tuple"):
                items = [self._node((*path, index)) for index in range(value)]
                return items if entry.kind == "list" else tuple(items)
            if len(set(_listed(value))) < len(value):  # repeated at each level, a key would multiply the tree
                raise ValueError("a key is repeated")
            steps = value if all(map(values.is_path_key, value)) else range(len(value))
            pairs = [(key, self._node((*path, step))) for key, step in zip(value, steps, strict=True)]
            return dict(pairs) if entry.kind == "dict" else OrderedDict(pairs)

    def _union(self, entry: Entry) -> dict[Any, Any]:
        children = {key: self._node((*entry.path, key)) for key in self._children[entry.path]}
        if entry.kind == "union":
            return children
        weights = OrderedDict(children)
        # Pipeline stages hold different submodules, each with its own version numbers.
        listed = [self._entries[number] for number in self._at[entry.path] if self._entries[number].kind == "module"]
        with self._well_formed(entry.path):
            for each in listed:
                if (metadata := self._value(entry.path, each.value)) is not None:
                    vars(weights).setdefault("_metadata", OrderedDict()).update(metadata)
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
