"""Any tensor as `Shards`, or a refusal."""

from collections.abc import Hashable
from typing import Any, TypeGuard

import torch

from sharded_ckpt.adapters import dtensor
from sharded_ckpt.adapters.shards import Shards, StandIn, require_memory, whole_shards


def is_dense(value: object) -> TypeGuard[torch.Tensor]:
    """Whether this is stored as boxes. Sparse, nested and quantized tensors are stored as plain values."""
    if not isinstance(value, torch.Tensor):
        return False
    return is_sharded(value) or (value.layout is torch.strided and not value.is_quantized and not value.is_nested)


def is_sharded(value: object) -> bool:
    return type(value) is not torch.Tensor and (dtensor.is_dtensor(value) or isinstance(value, StandIn))


def shards_of(tensor: torch.Tensor) -> Shards:
    if isinstance(tensor, StandIn):
        return tensor.shards
    if dtensor.is_dtensor(tensor):
        require_memory(dtensor.local_tensor(tensor))
        return dtensor.shards_of(tensor)
    require_memory(tensor)
    return whole_shards(tensor)


def identity(tensor: Any) -> Hashable:
    """Equal for tensors that are the same view of the same memory, even on a rank whose shard is empty."""
    if isinstance(tensor, StandIn):
        return id(tensor.shards)
    shape = tensor.shape
    if type(tensor) is not torch.Tensor and dtensor.is_dtensor(tensor):
        tensor = dtensor.local_tensor(tensor)
    memory = tensor.untyped_storage()._cdata, tensor.storage_offset()
    return memory, shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
