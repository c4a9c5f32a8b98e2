"""Geometry of boxes: an offset and a size for each dimension of a tensor."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

Shape = tuple[int, ...]
KeyPath = tuple[str | int, ...]  # the keys that lead to a place in the state, which name the tensor there

# `tiles` visits 2**n corners of each box; no real layout cuts a tensor along more dimensions.
MAX_CUT_DIMENSIONS = 8


class Box(NamedTuple):
    offset: Shape
    size: Shape

    @property
    def volume(self) -> int:
        return prod(self.size)

    def relative_to(self, outer: "Box") -> "Box":
        return Box(tuple(a - b for a, b in zip(self.offset, outer.offset, strict=True)), self.size)

    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + length) for start, length in zip(self.offset, self.size, strict=True))


def whole(shape: Sequence[int]) -> Box:
    return Box((0,) * len(shape), tuple(shape))


def intersect(a: Box, b: Box) -> Box | None:
    offset, size = [], []
    for a_start, a_length, b_start, b_length in zip(a.offset, a.size, b.offset, b.size, strict=True):
        start, stop = max(a_start, b_start), min(a_start + a_length, b_start + b_length)
        if stop <= start:
            return None
        offset.append(start)
        size.append(stop - start)
    return Box(tuple(offset), tuple(size))


def tiles(boxes: Sequence[Box], region: Box) -> bool:
    """Whether the boxes hold each element of the region exactly once, and nothing outside it.

    A box is the signed sum of the orthants at its corners, so the corners cancel only in an exact tiling.
    That takes linear time, where comparing boxes pairwise would not.
    """
    boxes = [box for box in boxes if box.volume]
    if not region.volume or len(boxes) <= 1:
        return boxes == ([region] if region.volume else [])
    cut = [
        dim
        for dim, extent in enumerate(zip(region.offset, region.size, strict=True))
        if any((box.offset[dim], box.size[dim]) != extent for box in boxes)
    ]
    if len(cut) > MAX_CUT_DIMENSIONS:
        return False
    signs = [prod(corner) for corner in product((1, -1), repeat=len(cut))]
    corners: Counter[Shape] = Counter()
    for weight, group in ((1, boxes), (-1, [region])):
        for offset, size in group:
            ends = [(offset[dim], offset[dim] + size[dim]) for dim in cut]
            for sign, corner in zip(signs, product(*ends), strict=True):
                corners[corner] += weight * sign
    return not any(corners.values())


@lru_cache(4096)
def row_major_strides(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return tuple(strides)


@lru_cache(4096)
def span(size: Shape, strides: Shape) -> int:
    """How many elements lie between the first and last of a non-empty strided box, both included."""
    return 1 + sum((length - 1) * stride for length, stride in zip(size, strides, strict=True))


def split(box: Box, strides: Shape, limit: int) -> Iterator[Box]:
    """Cut a non-empty box, in storage order, into boxes that neither span nor hold more than `limit` elements."""
    if max(span(box.size, strides), box.volume) <= max(limit, 1):
        yield box
        return
    dim = max((dim for dim, length in enumerate(box.size) if length > 1), key=strides.__getitem__)
    layer = _with(box.size, dim, 1)
    step = max(1, min(limit // prod(layer), (limit - span(layer, strides)) // max(strides[dim], 1) + 1))
    for start in range(0, box.size[dim], step):
        size = _with(box.size, dim, min(step, box.size[dim] - start))
        yield from split(Box(_with(box.offset, dim, box.offset[dim] + start), size), strides, limit)


def flat_range_boxes(shape: Shape, start: int, stop: int) -> list[Box]:
    """The boxes, in order, that make up elements `start:stop` of a flattened tensor. Each is contiguous in it."""
    if start >= stop:
        return []
    if not shape:
        return [Box((), ())]
    row = prod(shape[1:])

    def within(index: int, low: int, high: int) -> list[Box]:
        inner = flat_range_boxes(shape[1:], low - index * row, high - index * row)
        return [Box((index, *box.offset), (1, *box.size)) for box in inner]

    first, last = -(-start // row), stop // row
    if first > last:
        return within(last, start, stop)
    rows = [Box((first, *whole(shape[1:]).offset), (last - first, *shape[1:]))] if last > first else []
    return within(first - 1, start, first * row) + rows + within(last, last * row, stop)


def _with(values: Shape, dim: int, value: int) -> Shape:
    return (*values[:dim], value, *values[dim + 1 :])


def dotted(path: Sequence[object]) -> str:
    return ".".join(map(str, path))
