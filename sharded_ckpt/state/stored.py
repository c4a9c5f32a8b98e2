"""Tensors that a checkpoint holds, and that have not been read."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import msgspec
import torch

from sharded_ckpt.planning.boxes import Box, Shape
from sharded_ckpt.state.tree import Copies, map_tree, walk


@dataclass(eq=False)
class SharedMemory:
    size: int  # in bytes


class ViewOfMemory(NamedTuple):
    """Where a tensor lay in memory that others overlapped."""

    memory: SharedMemory
    offset: int  # in bytes
    strides: Shape


class StoredTensor(msgspec.Struct, eq=False):
    """A tensor in a checkpoint, as disjoint boxes in files. Tied names lead to the same object."""

    name: str
    dtype: torch.dtype
    shape: Shape
    boxes: Sequence[Box]  # tensors with one layout share this object, so that they are planned once
    files: Sequence[str]  # for each box
    addresses: str | Sequence[Hashable]  # what `DataFile.locate` takes: one for all boxes, or one for each
    order: int = 0  # sorts tensors as they lie in a file
    per_rank: bool = False  # the ranks that saved had different values here
    borrowed: bool = False  # and this is another rank's, because the loading rank has none of its own
    elsewhere: bool = False  # at the saved world size, only other ranks had it
    owner_only: bool = False  # it has one value, which only some of the ranks that saved had
    was_sharded: bool = False  # though a stock file holds it in one piece
    decoded_from: Any = None  # the pieces of a quantised tensor. It then has no boxes, and only the commands read it
    # What a new tensor for it must be, beyond its values:
    is_parameter: bool = False
    requires_grad: bool = False
    view: "ViewOfMemory | None" = None

    def address(self, piece: int) -> Hashable:
        return self.addresses if isinstance(self.addresses, str) else self.addresses[piece]


# A pickle or a host's hook may have put a checkpoint's tensor in memory already.
AnyTensor = StoredTensor | torch.Tensor


class Want(NamedTuple):
    """One box of a stored tensor, and the live memory of that shape that should receive it."""

    stored: StoredTensor
    box: Box
    target: torch.Tensor
    is_mirror: bool = False  # a copy that every rank keeps of what they shard, and which is best read once for all


def stored_tensors(tree: Any) -> list[StoredTensor]:
    """Each of a tree's stored tensors, once."""
    return list(dict.fromkeys(leaf for _, leaf in walk(tree, lambda node: type(node) is StoredTensor)))


def is_tensor(value: Any) -> bool:
    return isinstance(value, StoredTensor | torch.Tensor)


def map_stored(tree: Any, convert: Callable[[StoredTensor], Any], copies: Copies | None = None) -> Any:
    """A copy of the tree with each stored tensor converted once, so that tied names stay tied."""
    once = functools.cache(convert)
    return map_tree(
        tree,
        lambda path, leaf: once(leaf) if type(leaf) is StoredTensor else leaf,
        copies={} if copies is None else copies,
    )


def size_of(tensor: AnyTensor) -> int:
    return prod(tensor.shape) * tensor.dtype.itemsize


def as_trainable(stored: StoredTensor, is_parameter: bool, requires_grad: bool) -> StoredTensor:
    """Another object, since a tensor that is tied to this one may be its `detach()`."""
    return msgspec.structs.replace(stored, is_parameter=is_parameter, requires_grad=requires_grad)
