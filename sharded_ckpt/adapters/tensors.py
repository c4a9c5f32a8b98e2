"""Any tensor as `Shards`, or a refusal."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeGuard, TypeVar

import torch

from sharded_ckpt.adapters.torch import dtensor, sharded_tensor
from sharded_ckpt.state.shards import Shards, StandIn, require_memory, whole_shards
from sharded_ckpt.state.subclasses import plain_parts, unwrapped

T = TypeVar("T")


def is_dense(value: object) -> TypeGuard[torch.Tensor]:
    """Whether this is stored as boxes. Sparse, nested and quantized tensors are stored as plain values."""
    if not isinstance(value, torch.Tensor):
        return False
    if _sharded_adapter(type(value)) is not None:
        return True
    return value.layout is torch.strided and not value.is_quantized and not value.is_nested


def is_sharded(value: object) -> bool:
    return isinstance(value, torch.Tensor) and _sharded_adapter(type(value)) is not None


def shards_of(tensor: torch.Tensor) -> Shards:
    if (adapter := _sharded_adapter(type(tensor))) is not None:
        return adapter(tensor)
    require_memory(tensor := unwrapped(tensor))
    return whole_shards(tensor)


@functools.cache
def _sharded_adapter(kind: type) -> Callable[[Any], Shards] | None:
    if issubclass(kind, StandIn):
        return lambda stand_in: stand_in.shards
    if dtensor.is_dtensor_class(kind):
        return dtensor.shards_of
    if sharded_tensor.is_sharded_tensor_class(kind):
        return sharded_tensor.shards_of
    return sharded_tensor.shards_by_protocol if hasattr(kind, "__create_chunk_list__") else None


def identity(tensor: Any) -> Hashable:
    """Equal for tensors that are the same view of the same memory, even on a rank whose shard is empty."""
    if isinstance(tensor, StandIn):
        return id(tensor.shards)
    whole = tensor
    if type(tensor) is not torch.Tensor:
        tensor = dtensor.local_tensor(tensor) if _sharded_adapter(tensor.__class__) is dtensor.shards_of else tensor
        if not has_own_memory(tensor := plain_parts(tensor)[0]):
            return id(whole)
    shape = whole.shape
    memory = tensor.untyped_storage()._cdata, tensor.storage_offset()
    return memory, shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def has_own_memory(tensor: torch.Tensor) -> bool:
    """False for a subclass that only wraps other tensors."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


class Ties(Generic[T]):
    """Remembers a label for each `identity`. That is slow, so it is worked out only for tensors at one address."""

    def __init__(self) -> None:
        # The tensors are kept, so that their addresses are not reused.
        self._at_address: dict[int, tuple[torch.Tensor, T]] = {}
        self._with_identity: dict[Hashable, tuple[torch.Tensor, T]] = {}

    def first(self, tensor: torch.Tensor, shards: Shards, label: T) -> T:
        """The label that this tensor first came with."""
        seen = tensor, label
        earlier = self._at_address.setdefault(shards.views[0].data_ptr() if shards.views else 0, seen)
        if earlier is seen:
            return label
        self._with_identity.setdefault(identity(earlier[0]), earlier)
        return self._with_identity.setdefault(identity(tensor), seen)[1]
