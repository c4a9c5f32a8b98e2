"""Any tensor as `Shards`, or a refusal."""

from collections.abc import Hashable
from typing import Any, TypeGuard

import torch

from sharded_ckpt.adapters import dtensor, sharded_tensor
from sharded_ckpt.adapters.shards import Shards, StandIn, require_memory, whole_shards


def is_dense(value: object) -> TypeGuard[torch.Tensor]:
    """Whether this is stored as boxes. Sparse, nested and quantized tensors are stored as plain values."""
    if not isinstance(value, torch.Tensor):
        return False
    return is_sharded(value) or (value.layout is torch.strided and not value.is_quantized and not value.is_nested)


def is_sharded(value: object) -> bool:
    if type(value) is torch.Tensor:
        return False
    return dtensor.is_dtensor(value) or isinstance(value, StandIn) or sharded_tensor.is_sharded_tensor(value)


def shards_of(tensor: torch.Tensor) -> Shards:
    if isinstance(tensor, StandIn):
        return tensor.shards
    if dtensor.is_dtensor(tensor):
        return dtensor.shards_of(tensor)
    if is_sharded(tensor):
        return sharded_tensor.shards_of(tensor)
    require_memory(tensor)
    return whole_shards(tensor)


def identity(tensor: Any) -> Hashable:
    """Equal for tensors that are the same view of the same memory, even on a rank whose shard is empty."""
    if isinstance(tensor, StandIn):
        return id(tensor.shards)
    whole = tensor
    if type(tensor) is not torch.Tensor:
        tensor = dtensor.local_tensor(tensor) if dtensor.is_dtensor(tensor) else tensor
        if not has_own_memory(tensor):
            return id(whole)
    shape = whole.shape
    memory = tensor.untyped_storage()._cdata, tensor.storage_offset()
    return memory, shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def has_own_memory(tensor: torch.Tensor) -> bool:
    """False for a subclass that only wraps other tensors."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
