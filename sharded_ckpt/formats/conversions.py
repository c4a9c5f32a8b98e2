"""How a tensor that a host stores comes from the model's weights, and how those are found in it again."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sharded_ckpt.errors import CheckpointMismatchError
from sharded_ckpt.formats.foreign.addresses import Raw
from sharded_ckpt.formats.stock_file import Computed, Converted, Slice
from sharded_ckpt.planning.boxes import Box, Shape, row_major_strides
from sharded_ckpt.state.stored import AnyTensor, StoredTensor

Values = Mapping[str, torch.Tensor]


class Part(NamedTuple):
    """A box of one of the weights, and the order of its elements in the result."""

    name: str
    shape: Shape
    box: Box
    strides: Shape


@dataclass(frozen=True)
class Conversion:
    dtype: torch.dtype
    shape: Shape
    parts: Sequence[Part] | None  # end to end; None if it has to be computed
    names: Sequence[str] = ()
    compute: Callable[[Values], torch.Tensor] | None = None

    def of(self, weights: Mapping[str, AnyTensor]) -> Converted:
        if self.parts is not None:
            return Converted(self.dtype, self.shape, [Slice(weights[each.name], *each[2:]) for each in self.parts])
        compute, sources = self.compute, [weights[name] for name in self.names]
        assert compute is not None
        computed = Computed(sources, lambda values: compute(dict(zip(self.names, values, strict=True))))
        return Converted(self.dtype, self.shape, [computed])


def converted_back(stored: Mapping[str, Any], conversions: Mapping[str, Conversion]) -> dict[str, Any]:
    """Weights that the host stored after these conversions, under their names in the model."""
    found: dict[str, list[tuple[Part, StoredTensor, int]]] = {}
    rest = dict(stored)
    for name, conversion in conversions.items():
        if not isinstance(tensor := stored.get(name), StoredTensor) or tensor.shape != conversion.shape:
            continue
        if conversion.parts is None:
            raise CheckpointMismatchError(
                f"{name} was stored after a conversion that cannot be read back in parts. Build the model with "
                "from_pretrained on that folder, and start a new run from it."
            )
        starts = itertools.accumulate((each.box.volume for each in conversion.parts), initial=0)
        for part, start in zip(conversion.parts, starts, strict=False):
            found.setdefault(part.name, []).append((part, tensor, start))
            rest.pop(name, None)
    return rest | {name: _assembled(name, parts) for name, parts in found.items()}


def _assembled(name: str, parts: list[tuple[Part, StoredTensor, int]]) -> StoredTensor:
    part, first, _ = parts[0]
    if (part.box.size, part.strides, part.shape) == (first.shape, row_major_strides(first.shape), first.shape):
        return first
    pieces = {}
    for part, tensor, start in parts:
        raw = tensor.address(0)
        if not isinstance(raw, Raw) or raw.strides != row_major_strides(tensor.shape) or tensor.dtype != first.dtype:
            raise CheckpointMismatchError(
                f"{name} cannot be put together from {tensor.name}. Load it with from_pretrained."
            )
        pieces[part.box] = tensor.files[0], Raw(raw.offset + start * tensor.dtype.itemsize, part.strides, raw.record)
    files, addresses = zip(*pieces.values(), strict=True)
    return StoredTensor(name, first.dtype, part.shape, list(pieces), files, addresses, first.order)
