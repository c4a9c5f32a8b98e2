"""Tensor subclasses that say what they are made of, through torch's flatten protocol."""

from typing import Any

import torch

_DTENSOR_PART = "_local_tensor"


def parts_of(tensor: Any) -> dict[str, torch.Tensor]:
    """Empty for an ordinary tensor."""
    if type(tensor) is torch.Tensor or not hasattr(tensor, "__tensor_flatten__"):
        return {}
    parts = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    return {name: each for name, each in parts.items() if isinstance(each, torch.Tensor)}


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The values of a subclass that only changes how they are used, as fp8 all-gather weights do. Or else itself."""
    parts = [] if hasattr(tensor, _DTENSOR_PART) else list(parts_of(tensor).values())
    is_a_wrapper = len(parts) == 1 and (parts[0].shape, parts[0].dtype) == (tensor.shape, tensor.dtype)
    return unwrapped(parts[0]) if is_a_wrapper else tensor


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return unwrapped(getattr(tensor, _DTENSOR_PART, tensor))


def is_quantised(tensor: Any) -> bool:
    """Alone or inside a DTensor."""
    local = getattr(tensor, _DTENSOR_PART, tensor)
    if type(local) is torch.Tensor or not hasattr(local, "__tensor_flatten__"):
        return False
    # torchrec's list of shards, a collective's result and a nested tensor also flatten.
    is_other = hasattr(local, "__create_chunk_list__") or hasattr(local, "trigger_wait") or local.is_nested
    return not is_other and bool(parts_of(unwrapped(local)))


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    return [each for part in parts_of(tensor).values() for each in plain_parts(part)] or [tensor]
