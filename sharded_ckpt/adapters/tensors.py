"""Any tensor as `Shards`, or a refusal."""

from collections.abc import Hashable
from typing import Any, TypeGuard

import torch

from sharded_ckpt.adapters import dtensor
from sharded_ckpt.adapters.shards import Shards, StandIn, whole_shards
from sharded_ckpt.errors import CheckpointError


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
        _require_memory(dtensor.local_tensor(tensor))
        return dtensor.shards_of(tensor)
    _require_memory(tensor)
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


def _require_memory(tensor: torch.Tensor) -> None:
    kind = type(tensor)
    if kind is not torch.Tensor:
        if torch.nn.parameter.is_lazy(tensor):
            raise CheckpointError("it belongs to a lazy module that has no shape yet. Run one forward pass first.")
        if not issubclass(kind, torch.nn.Parameter) or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise CheckpointError(
                f"it is a {kind.__name__}, a tensor subclass whose memory layout we do not know. "
                "Have state_dict return plain tensors for it."
            )
    if tensor.is_meta:
        raise CheckpointError("it is on the meta device and has no memory. Call module.to_empty(device=...) first.")
