"""The ways in which another tool's index says where a box lies in a file."""

import functools
from typing import NamedTuple

import msgspec
import torch

from sharded_ckpt.planning.boxes import Box, Shape, row_major_strides, whole
from sharded_ckpt.state.stored import StoredTensor


class Record(msgspec.Struct, frozen=True, order=True, array_like=True, gc=False):
    """A storage in a torch.save file."""

    start: int
    size: int
    crc: int = 0  # 0 if the file has none


class Raw(msgspec.Struct, frozen=True, array_like=True, gc=False):
    offset: int
    strides: Shape
    record: Record | None = None


class Archived(NamedTuple):
    """These bytes are a torch.save file that holds the box alone. It is parsed by the rank that reads it."""

    offset: int
    length: int


class Enclosed(NamedTuple):
    """The box is these bytes, which are a torch.save file."""

    offset: int
    length: int


class InSafetensors(NamedTuple):
    """The file is a safetensors file, and lists the box under this key."""

    key: str


def tensor_at(file: str, dtype: torch.dtype, shape: Shape, address: Raw | Enclosed | int) -> StoredTensor:
    """A tensor that is stored in one piece; row-major, if only an offset is given."""
    if isinstance(address, int):
        address = Raw(address, row_major_strides(shape))
    return StoredTensor("", dtype, shape, _alone(shape), _only(file), (address,), address.offset)


@functools.lru_cache(4096)
def _alone(shape: Shape) -> tuple[Box]:
    """Tensors that share this object are sent and planned once."""
    return (whole(shape),)


@functools.lru_cache(64)
def _only(file: str) -> tuple[str]:
    return (file,)
