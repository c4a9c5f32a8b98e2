"""Tensors that list their own local shards: ShardedTensor, and the DTensors that torchrec makes in its place."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from sharded_ckpt.adapters.libraries import descends_from
from sharded_ckpt.adapters.model import Model
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.planning.boxes import Box, Shape
from sharded_ckpt.state.shards import Peers, Shards, StandIn, peers_of, require_memory


def is_sharded_tensor_class(kind: type) -> bool:
    return descends_from(kind, "torch.distributed._shard.sharded_tensor.api", "ShardedTensorBase")


def expose(root: nn.Module, modules: Iterable[nn.Module], model: Model) -> None:
    """Stand-ins for a module's own ShardedTensors, which `load_state_dict` takes only if a rank has one shard."""
    stand_ins: dict[int, StandIn] = {}
    for module in modules:
        for mapping in (module._parameters, module._buffers):
            for name, tensor in mapping.items():
                if tensor is not None and type(tensor) is not nn.Parameter and is_sharded_tensor_class(type(tensor)):
                    if id(tensor) not in stand_ins:
                        stand_ins[id(tensor)] = StandIn.for_parameter(tensor, shards_of(tensor))
                    model.edits.append((mapping, name, stand_ins[id(tensor)]))


def shards_of(tensor: Any) -> Shards:
    metadata = tensor.metadata()
    listed = [(shard.metadata.shard_offsets, shard.tensor) for shard in tensor.local_shards()]
    for shard in tensor.local_shards():
        if list(shard.tensor.shape) != list(shard.metadata.shard_sizes):
            raise CheckpointError(
                f"it has a shard of shape {list(shard.tensor.shape)} whose metadata says "
                f"{shard.metadata.shard_sizes}, as a quantised table does. Keep it in a floating-point dtype."
            )
    peers = peers_of(getattr(tensor, "_process_group", None))
    return from_offsets(tuple(metadata.size), metadata.tensor_properties.dtype, listed, peers)


def shards_by_protocol(tensor: Any) -> Shards:
    """A subclass that states its boxes as it would to torch.distributed.checkpoint."""
    from torch.distributed.checkpoint.metadata import MetadataIndex

    chunks = enumerate(tensor.__create_chunk_list__())
    listed = [(each.offsets, tensor.__get_tensor_shard__(MetadataIndex("", each.offsets, n))) for n, each in chunks]
    return from_offsets(tuple(tensor.shape), tensor.dtype, listed, peers_of(None))


def from_offsets(
    shape: Shape, dtype: torch.dtype, listed: Iterable[tuple[Sequence[int], torch.Tensor]], peers: Peers
) -> Shards:
    boxes, views = [], []
    for offset, local in listed:
        require_memory(local)
        if local.numel():
            boxes.append(Box(tuple(offset), tuple(local.shape)))
            views.append(local.detach())
    return Shards(shape, dtype, tuple(boxes), tuple(views), peers)
