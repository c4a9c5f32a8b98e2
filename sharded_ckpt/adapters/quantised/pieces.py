"""A quantised tensor as it is stored: a piece for each rank's part, since a scale covers elements of one part only."""

import importlib
import math
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import torch

from sharded_ckpt.adapters.torch import dtensor
from sharded_ckpt.errors import CheckpointDamagedError, CheckpointError
from sharded_ckpt.formats.native import values
from sharded_ckpt.planning.boxes import Box, Shape, flat_range_boxes, row_major_strides, tiles, whole
from sharded_ckpt.state.shards import Flat, FlatRange
from sharded_ckpt.state.stored import is_tensor
from sharded_ckpt.state.subclasses import local_of, parts_of
from sharded_ckpt.state.tree import QUANTISED, RankUnion, is_stored_quantised

VALUES, CODES, SCALE, TABLE = "values", "codes", "scale", "qmap"


class Portion(NamedTuple):
    """Elements `start:stop` of a box, in row-major order, which are at `at` in a rank's own tensor."""

    box: Box
    start: int
    stop: int
    at: int = 0

    @property
    def length(self) -> int:
        return self.stop - self.start

    def boxes(self) -> list[Box]:
        inner = flat_range_boxes(self.box.size, self.start, self.stop)
        return [Box(tuple(map(sum, zip(each.offset, self.box.offset, strict=True))), each.size) for each in inner]

    def within(self, shape: Shape) -> "Portion":
        """The same elements as a portion of the whole tensor, if they are whole rows."""
        if self.box.size[1:] != shape[1:] or not shape:
            return self
        first = self.box.offset[0] * row_major_strides(shape)[0]
        return Portion(whole(shape), first + self.start, first + self.stop, self.at)


class Encoding(msgspec.Struct, frozen=True):
    kind: str = ""  # the class. With none, the values are as they are
    unit: int = 0  # how many elements are encoded apart from all others; 0 if that is not known
    is_blockwise: bool = False  # a code for each element, a scale for each unit, and perhaps a table of the codes
    per_code: int = 1  # elements, of which the first is in the high bits
    settings: str = ""  # as text, to be compared


class Local(NamedTuple):
    """One rank's own tensor."""

    encoding: Encoding
    parts: dict[str, torch.Tensor]
    shape: Shape
    tensor: Any = None  # if the parts make up a subclass

    @property
    def length(self) -> int:
        return math.prod(self.shape)


class About(msgspec.Struct):
    portion: tuple[tuple[Shape, Shape], int, int, int]
    encoding: Encoding
    local_shape: Shape
    first: int = 0  # the place in the rank's own tensor at which the stored parts begin
    attributes: Any = None  # for `__tensor_unflatten__`, in a list; None if they cannot be stored without a pickle


class QuantisedPiece(NamedTuple):
    portion: Portion
    about: About
    parts: Mapping[str, Any]


def local_from(tensor: torch.Tensor) -> Local:
    tensor = local_of(tensor.detach())
    shape, parts = tuple(tensor.shape), parts_of(tensor)
    if not parts:
        return Local(Encoding(unit=1), {VALUES: tensor}, shape)
    kind, unit = f"{type(tensor).__module__}:{type(tensor).__qualname__}", getattr(tensor, "block_size", None)
    if type(unit) is int and parts.keys() - {TABLE} == {CODES, SCALE}:
        return Local(Encoding(kind, unit, True, tensor.numel() // parts[CODES].numel()), parts, shape, tensor)
    is_by_row = len(shape) > 1 and all(each.shape[:1] == shape[:1] and not parts_of(each) for each in parts.values())
    settings = repr(tensor.__tensor_flatten__()[1])  # type: ignore[attr-defined]
    return Local(Encoding(kind, math.prod(shape[1:]) * is_by_row, settings=settings), parts, shape, tensor)


def portion_of(tensor: torch.Tensor) -> Portion | None:
    """None if this rank has nothing of it."""
    boxes = dtensor.boxes_of(tensor) if dtensor.is_dtensor(tensor) else [whole(tensor.shape)] * bool(tensor.numel())
    if len(boxes) > 1:
        raise CheckpointError("it is quantised, and sharded in stripes. Shard it along one dimension at a time.")
    return Portion(boxes[0], 0, boxes[0].volume) if boxes else None


def portion_in_buffer(flat: Flat) -> Portion | None:
    if not isinstance(flat, FlatRange) or flat.dimension_order not in (None, tuple(range(len(flat.shape)))):
        raise CheckpointError("its quantised state is not in row-major order. Use a contiguous parameter, or AdamW.")
    return Portion(whole(flat.shape), flat.start, flat.stop, flat.offset) if flat.span else None


def node_of(tensor: torch.Tensor) -> RankUnion:
    return stored_node(tuple(tensor.shape), tensor.dtype, local_from(tensor), portion_of(tensor))


def stored_node(shape: Shape, dtype: torch.dtype, local: Local, portion: Portion | None) -> RankUnion:
    """Each rank gives its own piece, and the checkpoint has them all."""
    node = RankUnion({QUANTISED: {"shape": shape, "dtype": dtype}})
    if portion is None:
        return node
    about, parts = About(((*portion.box,), *portion[1:]), local.encoding, local.shape), local.parts
    if portion.length < local.length:  # a flat buffer, whose blocks may reach into the neighbouring parameters
        if not (unit := local.encoding.unit):
            raise CheckpointError(f"{local.encoding.kind} cannot be cut up by parameter. Use FSDP2 or DDP with it.")
        about.first, stop = portion.at // unit * unit, -(-(portion.at + portion.length) // unit) * unit
        parts = {
            name: each.view(-1)[units_of(local.encoding, local.length, name, each.numel(), about.first, stop)]
            for name, each in parts.items()
        }
    elif local.tensor is not None:
        attributes = [local.tensor.__tensor_flatten__()[1]]
        with suppress(CheckpointError):
            about.attributes = None if b'{"pickle":' in values.Encoder().encode(attributes) else attributes
    described = msgspec.structs.asdict(about) | {"encoding": msgspec.structs.asdict(about.encoding)}
    name = f"{'x'.join(map(str, portion.box.offset))}+{portion.start}"
    node[name] = RankUnion(about=described, parts=RankUnion(parts))
    return node


def units_of(encoding: Encoding, length: int, part: str, size: int, start: int, stop: int) -> slice:
    """Where in a part, of `size` items, the elements `start:stop` are. `start` is at the beginning of a unit."""
    if not encoding.is_blockwise:
        return slice(start * size // length, min(size, stop * size // length))
    per_item = {CODES: encoding.per_code, SCALE: encoding.unit}.get(part)
    return slice(0, size) if per_item is None else slice(start // per_item, min(size, -(-stop // per_item)))


def shape_and_dtype(saved: Any) -> tuple[Shape, torch.dtype]:
    if is_tensor(saved):
        return tuple(saved.shape), saved.dtype
    return tuple(saved[QUANTISED]["shape"]), saved[QUANTISED]["dtype"]


def pieces_of(saved: Any) -> list[QuantisedPiece]:
    """An ordinary tensor is one piece."""
    shape = shape_and_dtype(saved)[0]
    if not is_stored_quantised(saved):
        portion = Portion(whole(shape), 0, math.prod(shape))
        return [
            QuantisedPiece(portion, About(((*portion.box,), *portion[1:]), Encoding(unit=1), shape), {VALUES: saved})
        ]
    try:
        listed = [
            (msgspec.convert(each["about"], About), each["parts"]) for key, each in saved.items() if key != QUANTISED
        ]
    except (msgspec.ValidationError, KeyError, TypeError) as error:
        raise CheckpointDamagedError(f"A quantised tensor's description is malformed: {error}.") from None
    pieces = [QuantisedPiece(Portion(Box(*each.portion[0]), *each.portion[1:]), each, parts) for each, parts in listed]
    if not tiles([box for each in pieces for box in each.portion.boxes()], whole(shape)):
        raise CheckpointDamagedError(f"The pieces of a quantised tensor do not add up to its shape {list(shape)}.")
    return pieces


def class_named(kind: str) -> Any:
    """None unless the program has it already, or it is torchao's: a checkpoint must not choose what is imported."""
    module, _, name = kind.partition(":")
    if module.startswith("torchao."):
        with suppress(ImportError):
            importlib.import_module(module)
    found = getattr(sys.modules.get(module), name, None)
    return (
        found
        if isinstance(found, type) and issubclass(found, torch.Tensor) and hasattr(found, "__tensor_unflatten__")
        else None
    )
