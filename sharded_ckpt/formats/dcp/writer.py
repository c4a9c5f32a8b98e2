"""`dcp`: a folder for `torch.distributed.checkpoint.load`. Each piece becomes a chunk, so none is gathered."""

import pickle
from collections.abc import Iterator
from typing import Any

import torch

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.base import FileStream, OutputFile, small_file
from sharded_ckpt.formats.contents import Contents
from sharded_ckpt.memory import copy_values
from sharded_ckpt.planning.boxes import Box, whole
from sharded_ckpt.state.stored import AnyTensor, is_tensor, map_stored, stored_tensors
from sharded_ckpt.state.tree import map_leaves

FILES = r"\.metadata|__\d+_\d+\.distcp"
_DATA = "__0_0.distcp"


def lay_out(contents: Contents) -> Iterator[OutputFile]:
    from torch.distributed.checkpoint import metadata  # slow to import, and no reader needs it

    flat, paths = _flattened(contents.tree())
    tensors: list[AnyTensor] = list({id(each): each for each in flat.values() if is_tensor(each)}.values())
    chunks: dict[int, list[tuple[Box, Any]]] = {id(each): [] for each in tensors}
    listed: dict[str, Any] = {}
    places: dict[metadata.MetadataIndex, Any] = {}

    def fill(stream: FileStream) -> None:
        for number, box, data in contents.pieces(tensors):
            # torch.save would write the whole buffer that the piece is a view of.
            chunks[id(tensors[number])].append((box, _append(stream, data.clone())))
        for key, value in flat.items():
            if not is_tensor(value):
                listed[key] = metadata.BytesStorageMetadata()
                places[metadata.MetadataIndex(key)] = _append(stream, _in_memory(value, contents))
                continue
            dtype = contents.dtype_of(value)
            # Tied names share their chunks, and an empty tensor has one all the same.
            own = chunks[id(value)] or [(whole(value.shape), _append(stream, torch.empty(value.shape, dtype=dtype)))]
            boxes = [metadata.ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.size)) for box, _ in own]
            listed[key] = metadata.TensorStorageMetadata(
                metadata.TensorProperties(dtype=dtype), torch.Size(value.shape), boxes
            )
            places.update((metadata.MetadataIndex(key, box.offset), place) for box, place in own)

    yield OutputFile(_DATA, fill)
    yield small_file(".metadata", pickle.dumps(metadata.Metadata(listed, planner_data=paths, storage_data=places)))


def _flattened(tree: dict[Any, Any]) -> tuple[dict[str, Any], Any]:
    """DCP's own flattening decides the keys. It has to see tensors, so it is shown stand-ins that have no memory."""
    from torch.distributed.checkpoint._nested_dict import flatten_state_dict

    stand_ins = {each: torch.empty(0, device="meta") for each in stored_tensors(tree)}
    stored = {id(stand_in): each for each, stand_in in stand_ins.items()}
    shown = map_stored(tree, stand_ins.__getitem__)
    try:
        flat, paths = flatten_state_dict(shown)
    except ValueError as error:
        raise CheckpointError(f"DCP cannot tell two names apart ({error}). Use --entry or --rename.") from None
    return map_leaves(flat, lambda leaf: stored.get(id(leaf), leaf)), paths


def _in_memory(value: Any, contents: Contents) -> Any:
    """DCP pickles a container that it does not flatten, such as a tuple, with the tensors inside it."""
    if not (stored := stored_tensors(value)):
        return value
    made = {each: torch.empty(each.shape, dtype=contents.dtype_of(each)) for each in stored}
    for number, box, data in contents.pieces(stored):
        copy_values(made[stored[number]][box.slices()], data)
    return map_stored(value, made.__getitem__)


def _append(stream: FileStream, value: Any) -> Any:
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    start = stream.position
    stream.torch_save(value)
    return _StorageInfo(_DATA, start, stream.position - start)
