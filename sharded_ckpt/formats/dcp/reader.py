"""torch.distributed.checkpoint's folders: .distcp files with pickled metadata, or sharded safetensors."""

import functools
import re
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import msgspec
import torch

from sharded_ckpt.formats.base import FileFacts
from sharded_ckpt.formats.foreign import safetensors_file
from sharded_ckpt.formats.foreign.addresses import Archived, InSafetensors
from sharded_ckpt.formats.foreign.finder import FileFinder
from sharded_ckpt.formats.foreign.objects import Builder
from sharded_ckpt.formats.foreign.pickles import Parser
from sharded_ckpt.formats.foreign.pieces import Assembler, StoredPiece
from sharded_ckpt.formats.foreign.source import Embedded, ForeignSource, keyed_source, weights_source
from sharded_ckpt.formats.foreign.spans import (
    MAX_DEPTH,
    DamagedFileError,
    Span,
    UnreadableError,
    count,
    counts,
    inside,
    parsing,
)
from sharded_ckpt.formats.foreign.torch_file import parse_dict
from sharded_ckpt.planning.boxes import Box

_METADATA = ".metadata"
_LIGHTNING_METADATA = "meta.pt"
_SAFETENSORS_SHARD = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")
_MAX_LIST_GAP = 256
MARKER = rf"\.metadata|.*\.distcp|{_SAFETENSORS_SHARD.pattern}"


class _ParsedMetadata(NamedTuple):
    tree: dict[str, Any]
    sizes: dict[str, int]  # that each data file has at least


def describe(finder: FileFinder) -> ForeignSource | None:
    present = finder.listing().files
    if shards := list(filter(_SAFETENSORS_SHARD.fullmatch, present)):
        source = weights_source("a DCP safetensors folder", _read_shards(finder, shards))
        source.lacks_shapes = True
        return source
    if _METADATA not in present and not any(name.endswith(".distcp") for name in present):
        return None
    tree = read_tree(finder, "")
    if _LIGHTNING_METADATA in present:
        tree = _with_lightning_metadata(tree, finder.read(_LIGHTNING_METADATA, parse_dict))
    source = keyed_source("a DCP folder", tree)
    source.flattened = True
    return source


def read_tree(finder: FileFinder, prefix: str) -> dict[str, Any]:
    if finder.find([prefix + _METADATA], shards=True):
        raise DamagedFileError(
            f"{finder.where(prefix)} is an incomplete checkpoint: no rank can see its {_METADATA}, which DCP writes "
            "last, and not at all with use_collectives=False. Bring back the disk that has it, or use an earlier one."
        )
    index = finder.read(prefix + _METADATA, functools.partial(_parse_metadata, prefix, finder))
    finder.find(index.sizes, shards=True)
    # A missing or short file fails only a load that needs it, and `verify` lists them all.
    for name, size in index.sizes.items():
        facts = finder.files.get(name, FileFacts(origin="DCP"))
        finder.files[name] = facts if size <= (facts.size or 0) else facts._replace(size=size)
    return index.tree


def _parse_metadata(prefix: str, finder: FileFinder, file: Span) -> _ParsedMetadata:
    """DCP's classes are never built: their fields are read from the inert nodes."""
    parser = Parser(file.whole(), finder.team.advance)
    metadata = parser.parse()
    if finder.weights_only:
        unknown = [each for each in parser.globals if not each.module.startswith("torch.distributed.")]
        Builder(weights_only=True).check(unknown, file.where)
    places: dict[tuple[str, Hashable], tuple[str, int, int]] = {}
    sizes: defaultdict[str, int] = defaultdict(int)
    full_name = functools.cache(lambda name: prefix + inside(name, file.where))
    for index, info in metadata.state["storage_data"].items():
        if info.state.get("transform_descriptors"):
            raise UnreadableError(
                f"{file.where} lists compressed or otherwise transformed data, which cannot be read in parts. "
                "Load it with DCP and save it again without extensions."
            )
        name = full_name(str.__str__(info.state["relative_path"]))
        offset, length, corner = count(info.state["offset"]), count(info.state["length"]), index.state.get("offset")
        places[str.__str__(index.state["fqn"]), None if corner is None else counts(corner)] = name, offset, length
        sizes[name] = max(sizes[name], offset + length)

    tree: dict[str, Any] = {}
    assembler, paths = Assembler(), metadata.state.get("planner_data")
    for key, item in metadata.state["state_dict_metadata"].items():
        if item.name.endswith("BytesStorageMetadata"):
            value: Any = Embedded.at(*places[key, None])
        else:
            dtype, pieces = _dtype_of(item.state["properties"].state), []
            for chunk in item.state["chunks"]:
                box = Box(counts(chunk.state["offsets"]), counts(chunk.state["sizes"]))
                name, offset, length = places[key, box.offset] if box.volume else ("", 0, 0)
                size = box.volume * dtype.itemsize
                if size > length:
                    raise ValueError(f"a piece of {key} is larger than its bytes")
                # A torch.save file is longer than its tensor. Only the safetensors serialization records the bare size.
                address = InSafetensors(key) if size == length else Archived(offset, length)
                pieces.append(StoredPiece(box, dtype, name, address))
            value = assembler.tensor(key, pieces, counts(item.state["size"]))
        _place(tree, paths.get(key, (key,)) if isinstance(paths, dict) else (key,), value)
        finder.team.advance()
    return _ParsedMetadata(_with_lists(tree), dict(sizes))


def _dtype_of(properties: Any) -> torch.dtype:
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if not isinstance(dtype, torch.dtype):
        raise ValueError("a tensor in it has an unknown dtype")
    return dtype


def _place(tree: dict[Any, Any], path: Any, value: Any) -> None:
    if not 0 < len(path) <= MAX_DEPTH or type(path[0]) is not str or not {str, int} >= set(map(type, path)):
        raise ValueError("a key path in it is too deep, or is not text and numbers")
    for step in path[:-1]:
        tree = tree.setdefault(step, {})
    if tree.setdefault(path[-1], value) is not value:
        raise ValueError("two of its values have one key path")


def _with_lists(tree: Any) -> Any:
    """In a key path, a number is a place in a list. DCP records nothing for an empty dict."""
    if type(tree) is not dict:
        return tree
    children = {key: _with_lists(child) for key, child in tree.items()}
    if "param_groups" in children:
        children.setdefault("state", {})
    if int not in map(type, children):
        return children
    if not 0 <= min(children) <= max(children) < len(children) + _MAX_LIST_GAP:
        raise ValueError("a list in it lacks most of its items")
    return [children.get(index, {}) for index in range(max(children) + 1)]


def _with_lightning_metadata(tree: dict[str, Any], rest: dict[Any, Any]) -> dict[str, Any]:
    """Trainer's strategies rename the weights and optimizers. Fabric's keep the user's keys."""
    if "pytorch-lightning_version" in rest:
        if "model" in tree:
            tree["state_dict"] = tree.pop("model")
        while (key := f"optimizer_{len(tree.get('optimizer_states', ()))}") in tree:
            tree.setdefault("optimizer_states", []).append(tree.pop(key))
    return {**rest, **tree}


def _read_shards(finder: FileFinder, files: list[str]) -> dict[str, Any]:
    """Each file gives its pieces' offsets, and nothing gives the whole shape."""
    pieces: defaultdict[str, list[StoredPiece]] = defaultdict(list)
    for listed in finder.read_all(files, _parse_shard, shards=True):
        for key, piece in listed.items():
            pieces[key].append(piece)
    assembler = Assembler()
    with parsing(finder.where()):
        return {key: assembler.tensor(key, each) for key, each in pieces.items()}


def _parse_shard(file: Span) -> dict[str, StoredPiece]:
    tensors, metadata = safetensors_file.parse(file)
    placed = msgspec.json.decode(metadata["DCP_SHARDING_INFO"])
    return {
        key: StoredPiece(
            Box(counts(placed[key]["saved_offsets"]), tensor.shape), tensor.dtype, file.name, tensor.address(0)
        )
        for key, tensor in tensors.items()
    }
