"""Named tensors within ZeRO's flat partitions, as boxes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from sharded_ckpt.formats.foreign.addresses import Raw
from sharded_ckpt.planning.boxes import Box, Shape, flat_range_boxes, row_major_strides
from sharded_ckpt.state.stored import StoredTensor


class Placement(NamedTuple):
    """Where a parameter is: its elements follow each other from `start`, and each rank has `length` of them in turn."""

    shape: Shape
    start: int
    length: int
    shift: int = 0  # of that stretch within every rank's partition


class _PartitionedBoxes(NamedTuple):
    boxes: list[Box]
    ranks: list[int]
    positions: list[int]  # of each box in its rank's stretch


class _Addresses(Sequence[Raw]):
    """Computed on demand: a thousand ranks and a thousand parameters would make millions."""

    def __init__(self, layout: _PartitionedBoxes, partitions: Sequence[StoredTensor], shift: int) -> None:
        self._layout, self._partitions, self._shift = layout, partitions, shift

    def __len__(self) -> int:
        return len(self._layout.boxes)

    def __getitem__(self, piece: Any) -> Any:
        partition = self._partitions[self._layout.ranks[piece]]
        address = partition.address(0)
        assert isinstance(address, Raw)
        offset = address.offset + (self._shift + self._layout.positions[piece]) * partition.dtype.itemsize
        return Raw(offset, row_major_strides(self._layout.boxes[piece].size), address.record)


def end_to_end(shapes: Sequence[Shape], paddings: Sequence[int], length: int) -> list[Placement]:
    """Stages 1 and 2 flatten a whole group, and cut the result into partitions of this length."""
    placements, start = [], 0
    for shape, padding in zip(shapes, paddings, strict=True):
        placements.append(Placement(shape, start, length))
        start += math.prod(shape) + padding
    return placements


def each_divided(shapes: Sequence[Shape], world_size: int) -> list[Placement]:
    """Stage 3 cuts each parameter by itself, and a rank joins its pieces."""
    placements, shift = [], 0
    for shape in shapes:
        placements.append(Placement(shape, 0, -(-math.prod(shape) // world_size), shift))
        shift += placements[-1].length
    return placements


class Cutter:
    """Shares each layout among the tensors that have it."""

    def __init__(self) -> None:
        self._layouts: dict[tuple[Shape, int, int], _PartitionedBoxes] = {}
        self._files: dict[tuple[int, str], list[str]] = {}

    def cut(
        self, placements: Sequence[Placement], partitions: Sequence[StoredTensor], *, stage: int
    ) -> list[StoredTensor]:
        """The tensors within one flat buffer, of which each rank has a partition."""
        _check(placements, partitions, stage)
        tensors = []
        for number, (shape, start, length, shift) in enumerate(placements):
            layout = self._layout(shape, start, length)
            key = (id(layout), partitions[0].files[0])
            if key not in self._files:
                self._files[key] = [partitions[rank].files[0] for rank in layout.ranks]
            addresses, order = _Addresses(layout, partitions, shift), partitions[0].order + number
            tensors.append(
                StoredTensor("", partitions[0].dtype, shape, layout.boxes, self._files[key], addresses, order)
            )
        return tensors

    def _layout(self, shape: Shape, start: int, length: int) -> _PartitionedBoxes:
        if (shape, start, length) not in self._layouts:
            layout = self._layouts[shape, start, length] = _PartitionedBoxes([], [], [])
            done, total = 0, math.prod(shape)
            while done < total:
                rank, position = divmod(start + done, length)
                for box in flat_range_boxes(shape, done, min(total, done + length - position)):
                    layout.boxes.append(box)
                    layout.ranks.append(rank)
                    layout.positions.append(position)
                    position += box.volume
                    done += box.volume
        return self._layouts[shape, start, length]


def _check(placements: Sequence[Placement], partitions: Sequence[StoredTensor], stage: int) -> None:
    """The partitions must hold the parameters, and no more than alignment explains."""
    last = placements[-1] if placements else Placement((0,), 0, 0)
    for rank, partition in enumerate(partitions):
        address, (size,) = partition.address(0), partition.shape
        if stage == 3:
            least = most = last.shift + last.length
        else:
            most = last.length
            least = max(0, min(most, last.start + math.prod(last.shape) - rank * most))
        dense = isinstance(address, Raw) and (address.strides == (1,) or size <= 1)
        if not dense or partition.dtype != partitions[0].dtype or not least <= size <= most:
            raise ValueError(f"a partition in {partition.files[0]} does not fit the parameters' shapes")
    spare = last.length * len(partitions) - last.start - math.prod(last.shape)
    if stage != 3 and not 0 <= spare <= 2 * len(partitions) + 8 * len(placements):
        raise ValueError("its partitions do not add up to the parameters' shapes")
