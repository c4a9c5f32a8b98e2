"""What every format offers the load: a tree whose tensors are not read yet, and a way to their bytes."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import msgspec
import torch

from sharded_ckpt.planning.boxes import Box, Shape
from sharded_ckpt.storage.base import ByteRange, Folder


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

    def address(self, piece: int) -> Hashable:
        return self.addresses if isinstance(self.addresses, str) else self.addresses[piece]


class Want(NamedTuple):
    """One box of a stored tensor, and the live memory of that shape that should receive it."""

    stored: StoredTensor
    box: Box
    target: torch.Tensor


class Extent(NamedTuple):
    offset: int  # of a box's first element, in bytes from the start of the file
    strides: Shape  # in elements


class DataFile(Protocol):
    """An open file of boxes. Several threads may use it at once."""

    has_blocks: bool  # whether a read takes in whole blocks around it, for their checksums

    def locate(self, address: Hashable, box: Box, dtype: torch.dtype) -> Extent: ...

    def window(self, start: int, stop: int) -> ByteRange:
        """One thread's way to read within these bytes, verified if the format has checksums."""

    def close(self) -> None: ...


class FileFacts(NamedTuple):
    size: int | None = None
    origin: str = ""  # who wrote it, for the message when it is lost
    fingerprint: int | None = None  # tells it from another save's file of the same name and size


ReadWhole = Callable[[Sequence[StoredTensor]], list[torch.Tensor]]


@dataclass
class View:
    """Whose part of the checkpoint is wanted, and how to get the values that lie in data files."""

    entries: Collection[Any] | None  # top-level keys; None for all
    rank: int
    world_size: int | None  # None for `read`, which is given rank 0's values
    weights_only: bool
    read_whole: ReadWhole  # every rank calls it, or none does
    borrowed: list[str] = field(default_factory=list)  # filled with the plain values taken from another rank


class Source(ABC):
    """A checkpoint in any format. It pickles, so a rank that can see it can describe it to the rest."""

    world_size: int | None = None
    files: Mapping[str, FileFacts]

    @abstractmethod
    def entries(self) -> list[Any]:
        """The top-level keys."""

    @abstractmethod
    def tree(self, view: View) -> dict[Any, Any]: ...

    @abstractmethod
    def open(self, folder: Folder, name: str) -> DataFile: ...


def map_leaves(tree: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy of nested dicts, lists and tuples, with `convert` applied to everything else."""
    kind = type(tree)
    if kind is list or kind is tuple:
        return kind([map_leaves(child, convert) for child in tree])
    if kind is dict or kind is OrderedDict:
        copy = kind((key, map_leaves(child, convert)) for key, child in tree.items())
        if kind is OrderedDict:
            vars(copy).update(vars(tree))  # a module's `_metadata`
        return copy
    return convert(tree)


def stored_tensors(tree: Any) -> list[StoredTensor]:
    """Each of a tree's stored tensors, once."""
    found: dict[StoredTensor, None] = {}
    map_leaves(tree, lambda leaf: found.setdefault(leaf) if isinstance(leaf, StoredTensor) else None)
    return list(found)
