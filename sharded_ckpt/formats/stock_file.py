"""A file in a format that stock tools open, laid out before any of its tensors is at hand."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from sharded_ckpt.planning.boxes import Box, Shape, row_major_strides, whole
from sharded_ckpt.state.stored import AnyTensor


class Slice(NamedTuple):
    """A box of a tensor. Its `strides` leave no gaps, and give the order of its elements in the file."""

    source: AnyTensor
    box: Box
    strides: Shape


class Computed(NamedTuple):
    """Values that can only be worked out from whole tensors."""

    sources: Sequence[AnyTensor]
    compute: Callable[[Sequence[torch.Tensor]], torch.Tensor]


@dataclass(frozen=True)
class Converted:
    """A tensor that a host makes of others as it saves them. Its elements are those of its parts, end to end."""

    dtype: torch.dtype
    shape: Shape
    parts: Sequence[Slice | Computed]


@dataclass(eq=False, slots=True)
class Stretch:
    """Consecutive bytes of a file."""

    content: Slice | Computed
    dtype: torch.dtype
    is_storage: bool = False  # the content is the bytes of a torch storage, which several tensors may view
    start: int = 0  # known once it is written


class Output(Protocol):
    def write(self, data: bytes | memoryview, /) -> int: ...
    def tell(self) -> int: ...
    def flush(self) -> None: ...


BytesOf = Callable[[Stretch], Iterable[memoryview]]  # asked for each of a file's stretches, in order


class StockFile(ABC):
    name: str
    stretches: list[Stretch]
    mark_start = 0  # where the file has the ID of the save that wrote it; known once it is written

    @abstractmethod
    def fill(self, output: Output, bytes_of: BytesOf) -> None: ...


def all_of(tensor: AnyTensor) -> Slice:
    return Slice(tensor, whole(tensor.shape), row_major_strides(tuple(tensor.shape)))


def stretches_of(tensor: AnyTensor | Converted, dtype: torch.dtype) -> list[Stretch]:
    """For its elements in row-major order."""
    if 0 in tensor.shape:
        return []
    parts = tensor.parts if isinstance(tensor, Converted) else [all_of(tensor)]
    return [Stretch(part, dtype) for part in parts]


def write_stretches(
    stretches: Iterable[Stretch], start: int, write: Callable[[memoryview], int], bytes_of: BytesOf
) -> None:
    for stretch in stretches:
        stretch.start = start
        start += sum(map(write, bytes_of(stretch)))
