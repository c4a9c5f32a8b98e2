"""torchsnapshot's folders: a manifest of each rank's tree, and a file or a byte range for each tensor."""

import base64
import functools
import struct
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

import msgspec
import xxhash

from sharded_ckpt.formats.foreign.addresses import Archived, Raw
from sharded_ckpt.formats.foreign.finder import FileFinder
from sharded_ckpt.formats.foreign.pieces import Assembler, StoredPiece
from sharded_ckpt.formats.foreign.source import Embedded, ForeignSource, UnreadableEntry
from sharded_ckpt.formats.foreign.spans import MAX_DEPTH, Span, UnreadableError, count, counts, damaged, inside, parsing
from sharded_ckpt.memory import DTYPES
from sharded_ckpt.planning.boxes import Box, row_major_strides, whole
from sharded_ckpt.state.tree import PerRank

_METADATA = ".snapshot_metadata"
_SHARDED = ("ShardedTensor", "DTensor")
_HASH_CHUNK_BYTES = 4 * 2**20
_PRIMITIVES: dict[str, Callable[[str], Any]] = {
    "int": int,
    "str": str.__str__,
    "bool": {"True": True, "False": False}.__getitem__,
    "bytes": base64.b64decode,
    "float": lambda text: struct.unpack("<d", base64.b64decode(text))[0],
}

_ManifestItem = dict[str, Any]
Steps = tuple[str, ...]


class _Metadata(msgspec.Struct):
    world_size: int
    manifest: dict[str, _ManifestItem]


def describe(finder: FileFinder) -> ForeignSource | None:
    if _METADATA not in finder.listing().files:
        return None
    metadata = finder.read(_METADATA, _parse_metadata)
    with parsing(finder.where(_METADATA)):
        contents = _Snapshot(finder, metadata).contents()
    return ForeignSource("a torchsnapshot folder", contents, world_size=metadata.world_size)


def _parse_metadata(file: Span) -> _Metadata:
    data = file.whole()
    if data.startswith(b"version:"):
        raise UnreadableError(
            f"{file.where} is YAML, from before torchsnapshot 0.1. Restore it, and take it again with 0.1."
        )
    return msgspec.json.decode(data, type=_Metadata)


class _Snapshot:
    """All ranks' trees as one, since a rank lists a sharded tensor only if it holds some of it."""

    def __init__(self, finder: FileFinder, metadata: _Metadata) -> None:
        self._finder = finder
        self._world_size = metadata.world_size
        self._assembler = Assembler()
        self._versions: defaultdict[Steps, dict[int, _ManifestItem]] = defaultdict(dict)
        self._children: defaultdict[Steps, dict[str, None]] = defaultdict(dict)
        for key, entry in metadata.manifest.items():
            rank, *steps = key.split("/")
            if not 0 < len(steps) <= MAX_DEPTH or not 0 <= int(rank) < metadata.world_size:
                raise ValueError("a key in it is too deep, or belongs to no rank")
            path = tuple(map(unquote, steps))
            self._versions[path][int(rank)] = entry
            self._children[path[:-1]][path[-1]] = None
        stored = [each for entry in metadata.manifest.values() for each in _stored_in(entry)]
        finder.require((inside(each["location"], finder.where(_METADATA)) for each in stored), shards=True)
        self._digests: dict[tuple[str, int, int], int] = {}

    def contents(self) -> dict[Any, Any]:
        if self._finder.team.size != self._world_size:
            self._hash_unreplicated()
        return {key: self._node((key,)) for key in self._children[()]}

    def _hash_unreplicated(self) -> None:
        """Each rank saves its own copy of what the user did not call replicated. Equal copies suit any world size."""
        ranges: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        for versions in self._versions.values():
            for entry in versions.values() if len(versions) > 1 else ():
                for each in _stored_in(entry) if entry["type"] not in _SHARDED else ():
                    name, offset, length = self._range(each)
                    ranges[name].append((offset, length))
        digest = functools.partial(_digests, ranges, self._finder.team.advance)
        for found in self._finder.read_all(list(ranges), digest):
            self._digests |= found

    def _node(self, path: Steps) -> Any:
        versions = dict(sorted(self._versions[path].items()))
        first = next(iter(versions.values()))
        present = self._children[path]
        if first["type"] == "list":
            return [self._node((*path, step)) for step in sorted(present, key=int)]
        if first["type"] in ("dict", "OrderedDict"):
            listed = (key for entry in versions.values() for key in entry.get("keys", ()) if type(key) in (str, int))
            keys = {str(key): key for key in listed}
            pairs = [(key, self._node((*path, step))) for step, key in keys.items() if step in present]
            return OrderedDict(pairs) if first["type"] == "OrderedDict" else dict(pairs)
        if first["type"] in _SHARDED:
            shards = [shard for entry in versions.values() for shard in entry["shards"]]
            return self._tensor(path, shards, None)
        values = {rank: self._leaf(path, entry) for rank, entry in versions.items()}
        return next(iter(values.values())) if self._is_replicated(versions) else PerRank(values)

    def _is_replicated(self, versions: dict[int, _ManifestItem]) -> bool:
        if len(versions) == 1:
            return self._world_size == 1 or bool(next(iter(versions.values())).get("replicated"))
        if all(entry.get("replicated") for entry in versions.values()):
            return True
        signatures = []
        for entry in versions.values():
            ranges = [self._range(each) for each in _stored_in(entry)]
            described = [entry.get(key) for key in ("type", "dtype", "shape", "serialized_value")]
            signatures.append((described, [self._digests.get(each, each) for each in ranges]))
        return all(signature == signatures[0] for signature in signatures)

    def _leaf(self, path: Steps, entry: _ManifestItem) -> Any:
        kind = entry["type"]
        if kind in _PRIMITIVES:
            return _PRIMITIVES[kind](entry["serialized_value"])
        if kind == "object":
            return Embedded.at(*self._range(entry))
        if kind not in ("Tensor", "ChunkedTensor"):
            return UnreadableEntry(
                f"torchsnapshot stored it as a {kind!s:.40}, which we cannot read. Leave it out of the load."
            )
        shape = counts(entry["shape"])
        alone = {"offsets": whole(shape).offset, "sizes": shape, "tensor": entry}
        return self._tensor(path, entry["chunks"] if kind == "ChunkedTensor" else [alone], shape)

    def _tensor(self, path: Steps, shards: list[_ManifestItem], shape: tuple[int, ...] | None) -> Any:
        pieces = []
        for shard in shards:
            entry, box = shard["tensor"], Box(counts(shard["offsets"]), counts(shard["sizes"]))
            dtype = DTYPES.get(entry["dtype"].removeprefix("torch."))
            if dtype is None or entry["serializer"] not in ("buffer_protocol", "torch_save"):
                return UnreadableEntry(
                    "it is quantized, or serialized in a way that we cannot read. Leave it out of the load."
                )
            name, offset, length = self._range(entry)
            raw, size = entry["serializer"] == "buffer_protocol", box.volume * dtype.itemsize
            if size > length or (raw and size != length):
                raise damaged(self._finder.where(name), f"its size does not fit {'.'.join(path)}")
            address = Raw(offset, row_major_strides(box.size)) if raw else Archived(offset, length)
            pieces.append(StoredPiece(box, dtype, name, address))
        return self._assembler.tensor(".".join(path), pieces, shape)

    def _range(self, entry: _ManifestItem) -> tuple[str, int, int]:
        name = entry["location"]
        size = self._finder.files[name].size or 0
        start, stop = map(count, entry.get("byte_range") or (0, size))
        if not start <= stop <= size:
            raise damaged(self._finder.where(name), "it is shorter than the snapshot's manifest says")
        return name, start, stop - start


def _stored_in(entry: _ManifestItem) -> Iterator[_ManifestItem]:
    """The entries, this one or within it, that name a file."""
    if "location" in entry:
        yield entry
    for shard in (*entry.get("shards", ()), *entry.get("chunks", ())):
        yield shard["tensor"]


def _digests(
    ranges: dict[str, list[tuple[int, int]]], advance: Callable[[], None], file: Span
) -> dict[tuple[str, int, int], int]:
    found = {}
    for offset, length in ranges[file.name]:
        digest = xxhash.xxh3_128()
        for done in range(0, length, _HASH_CHUNK_BYTES):
            digest.update(file.read(offset + done, min(_HASH_CHUNK_BYTES, length - done)))
            advance()
        found[file.name, offset, length] = digest.intdigest()
    return found
