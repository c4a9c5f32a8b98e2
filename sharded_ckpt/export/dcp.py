"""`dcp`: a folder for `torch.distributed.checkpoint.load`. Each piece becomes a chunk, so none is gathered."""

import pickle
import re
from typing import Any

import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.filesystem import _StorageInfo

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.export.contents import Contents
from sharded_ckpt.export.destination import Output, Stream
from sharded_ckpt.export.opened import AnyTensor
from sharded_ckpt.formats.foreign import names
from sharded_ckpt.formats.stored import map_leaves, stored_tensors
from sharded_ckpt.planning.boxes import Box, whole

LAYOUT = re.compile(r"\.metadata|__\d+_\d+\.distcp")

_DATA = "__0_0.distcp"


def write(contents: Contents, output: Output) -> None:
    flat, paths = _flattened(contents.tree())
    tensors: list[AnyTensor] = list({id(each): each for each in flat.values() if names.is_tensor(each)}.values())
    chunks: dict[int, list[tuple[Box, _StorageInfo]]] = {id(each): [] for each in tensors}
    listed: dict[str, Any] = {}
    places: dict[metadata.MetadataIndex, _StorageInfo] = {}
    with output.create(_DATA) as stream:
        for number, box, data in contents.pieces(tensors):
            # torch.save would write the whole buffer that the piece is a view of.
            chunks[id(tensors[number])].append((box, _append(stream, data.clone())))
        for key, value in flat.items():
            if not names.is_tensor(value):
                listed[key] = metadata.BytesStorageMetadata()
                places[metadata.MetadataIndex(key)] = _append(
                    stream, contents.in_memory(value) if stored_tensors(value) else value
                )
                continue
            dtype = contents.dtype_of(value)
            # Tied names share their chunks, and an empty tensor has one all the same.
            own = chunks[id(value)] or [(whole(value.shape), _append(stream, torch.empty(value.shape, dtype=dtype)))]
            boxes = [metadata.ChunkStorageMetadata(torch.Size(box.offset), torch.Size(box.size)) for box, _ in own]
            listed[key] = metadata.TensorStorageMetadata(
                metadata.TensorProperties(dtype=dtype), torch.Size(value.shape), boxes
            )
            places.update((metadata.MetadataIndex(key, box.offset), place) for box, place in own)
    with output.create(".metadata") as stream:
        stream.write(pickle.dumps(metadata.Metadata(listed, planner_data=paths, storage_data=places)))


def _flattened(tree: dict[Any, Any]) -> tuple[dict[str, Any], Any]:
    """DCP's own flattening decides the keys. It has to see tensors, so it is shown stand-ins that have no memory."""
    stand_ins = {each: torch.empty(0, device="meta") for each in stored_tensors(tree)}
    stored = {id(stand_in): each for each, stand_in in stand_ins.items()}
    shown = map_leaves(tree, lambda leaf: stand_ins.get(leaf, leaf) if names.is_tensor(leaf) else leaf)
    try:
        flat, paths = flatten_state_dict(shown)
    except ValueError as error:
        raise CheckpointError(f"DCP cannot tell two names apart ({error}). Use --entry or --rename.") from None
    return map_leaves(flat, lambda leaf: stored.get(id(leaf), leaf)), paths


def _append(stream: Stream, value: Any) -> _StorageInfo:
    start = stream.position
    stream.torch_save(value)
    return _StorageInfo(_DATA, start, stream.position - start)
