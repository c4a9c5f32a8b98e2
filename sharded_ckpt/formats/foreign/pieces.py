"""Puts a tensor together from the pieces that another tool's index lists."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch

from sharded_ckpt.planning.boxes import Box, Shape
from sharded_ckpt.state.stored import StoredTensor

T = TypeVar("T")


class StoredPiece(NamedTuple):
    box: Box
    dtype: torch.dtype
    file: str
    address: Hashable


class Assembler:
    """Tensors with equal layouts share them, so that each layout is sent and planned once."""

    def __init__(self) -> None:
        self._shared: dict[Any, Any] = {}
        self._count = 0

    def tensor(self, name: str, pieces: Iterable[StoredPiece], shape: Shape | None = None) -> StoredTensor:
        """With no shape given, the pieces' extent is taken for it. Replicas may repeat a box."""
        listed = list({piece.box: piece for piece in pieces}.values())
        if len({(piece.dtype, len(piece.box.offset), len(piece.box.size)) for piece in listed}) != 1:
            raise ValueError(f"the pieces of {name} are missing, or differ in dtype or dimensions")
        ends = [[start + length for start, length in zip(*piece.box, strict=True)] for piece in listed]
        filled = [piece for piece in listed if piece.box.volume]
        if shape is None:
            shape = tuple(map(max, zip(*ends, strict=True)))
        for piece, end in zip(listed, ends, strict=True):
            if piece.box.volume and any(stop > length for stop, length in zip(end, shape, strict=True)):
                raise ValueError(f"a piece of {name} lies outside it")
        boxes, files = tuple(piece.box for piece in filled), tuple(piece.file for piece in filled)
        self._count += 1
        addresses = [piece.address for piece in filled]
        return StoredTensor("", listed[0].dtype, shape, self._share(boxes), self._share(files), addresses, self._count)

    def _share(self, value: T) -> T:
        shared: T = self._shared.setdefault(value, value)
        return shared
