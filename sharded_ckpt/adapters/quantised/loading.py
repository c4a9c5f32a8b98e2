"""Plans the load of a quantised tensor, or into one. Codes are moved where they can be, and otherwise decoded."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import torch

from sharded_ckpt.adapters.quantised.pieces import (
    CODES,
    SCALE,
    TABLE,
    VALUES,
    Encoding,
    Local,
    Portion,
    QuantisedPiece,
    class_named,
    pieces_of,
    shape_and_dtype,
    units_of,
)
from sharded_ckpt.planning.boxes import Box, KeyPath, dotted, intersect, row_major_strides, span, whole
from sharded_ckpt.state.shards import FlatRange, Shards

Member = tuple[Portion, Any]  # a part of a rank's tensor, and the stored tensor that it is a part of
_Decode = Callable[[Sequence[torch.Tensor]], None]  # fills a view for each box, once the reads are done
_encoders: dict[type, bool] = {}


class Planning(Protocol):
    """What is needed of a `LoadPlan`."""

    findings: Any
    after: list[Callable[[], object]]

    def problem(self, path: KeyPath, text: str) -> None: ...
    def fill(self, path: KeyPath, live: torch.Tensor, saved: Any, *, trained: bool = False) -> None: ...
    def fill_shards(self, path: KeyPath, shards: Shards, saved: Any, *, trained: bool) -> None: ...
    def materialize(self, tree: Any) -> Any: ...


def fill_decoded(plan: Planning, path: KeyPath, shards: Shards, saved: Any) -> None:
    plan.after.append(functools.partial(_decoder(plan, path, shards.boxes, saved), shards.views))


def fill_local(plan: Planning, path: KeyPath, local: Local, members: Sequence[Member]) -> None:
    if not members:
        return
    if not local.encoding.kind:
        for portion, saved in members:
            views = _views(local.parts[VALUES], portion)
            shards = Shards(shape_and_dtype(saved)[0], views[0].dtype, tuple(portion.boxes()), tuple(views), ())
            plan.fill_shards(path, shards, saved, trained=True)
    elif not (_move_whole(plan, path, local, members) or _move_units(plan, path, local, members)):
        if local.tensor is not None and not local.encoding.is_blockwise and not _can_encode(local.tensor):
            fix = "Load into the model as it was saved, and quantise it afterwards."
            plan.problem(path, f"is a {local.encoding.kind}, which cannot take values that it did not encode. {fix}")
        decoders = [(portion, _decoder(plan, path, portion.boxes(), saved)) for portion, saved in members]

        def requantise() -> None:
            dense = torch.zeros(local.shape, dtype=torch.float32, device="cpu")
            for portion, decode in decoders:
                decode(_views(dense, portion))
            _encode(local, dense)

        plan.after.append(torch.no_grad()(requantise))
        plan.findings.requantised.append(dotted(path))


def rebuilt(plan: Planning, path: KeyPath, saved: Any) -> torch.Tensor:
    """A new CPU tensor: of the stored class if it is in one piece and we have that class, and otherwise decoded."""
    shape, dtype = shape_and_dtype(saved)
    if len(pieces := pieces_of(saved)) == 1 and (tensor := _unflattened(plan, pieces[0])) is not None:
        return tensor
    dense = torch.empty(shape, dtype=dtype, device="cpu")
    plan.after.append(functools.partial(_decoder(plan, path, [whole(shape)], saved), [dense]))
    return dense


def is_decodable(saved: Any) -> bool:
    return all(map(_has_a_decoder, pieces_of(saved)))


def _has_a_decoder(piece: QuantisedPiece) -> bool:
    encoding = piece.about.encoding
    if not encoding.kind or encoding.is_blockwise:
        return True
    kind = None if piece.about.attributes is None else class_named(encoding.kind)
    return kind is not None and kind.dequantize is not torch.Tensor.dequantize


def _move_whole(plan: Planning, path: KeyPath, local: Local, members: Sequence[Member]) -> bool:
    """If this very tensor was saved."""
    portion, saved = members[0]
    for piece in pieces_of(saved) if portion.length == local.length else ():
        is_same = (piece.portion, piece.about.encoding, piece.about.local_shape) == (
            portion,
            local.encoding,
            local.shape,
        )
        if is_same and piece.parts.keys() == local.parts.keys():
            for name, part in local.parts.items():
                plan.fill((*path, name), part, piece.parts[name], trained=True)
            return True
    return False


def _move_units(plan: Planning, path: KeyPath, local: Local, members: Sequence[Member]) -> bool:
    """If the buffer is laid out as it was, or each of its blocks or rows is one of the stored ones."""
    unit, moves, as_it_was, is_aligned = local.encoding.unit, [], True, True
    for portion, saved in members if unit else ():
        own = portion.within(shape := shape_and_dtype(saved)[0])
        for piece in pieces_of(saved):
            theirs, saved_length = piece.portion.within(shape), math.prod(piece.about.local_shape)
            start, stop = max(own.start, theirs.start), min(own.stop, theirs.stop)
            if intersect(own.box, theirs.box) is None or (own.box == theirs.box and start >= stop):
                continue
            if own.box != theirs.box or piece.about.encoding != local.encoding:
                return False
            target, source, count = own.at + start - own.start, theirs.at + start - theirs.start, stop - start
            ends_both = (target + count, source + count) == (local.length, saved_length)
            as_it_was &= own == theirs and saved_length == local.length
            is_aligned &= not (target % unit or source % unit) and (count % unit == 0 or ends_both)
            moves.append((piece, source - source % unit, target - target % unit, count + source % unit))
    if not moves or not (as_it_was or is_aligned):
        return False
    for piece, source, target, count in moves:
        for name, part in local.parts.items():
            into = units_of(local.encoding, local.length, name, part.numel(), target, target + -(-count // unit) * unit)
            _read(
                plan, (*path, name), piece.parts[name], _items(piece, name, source, source).start, part.view(-1)[into]
            )
    return True


def _decoder(plan: Planning, path: KeyPath, boxes: Sequence[Box], saved: Any) -> _Decode:
    """Plans the reads of just those units that hold these boxes."""
    jobs = []
    for piece in pieces_of(saved):
        pairs = ((number, intersect(box, each)) for number, box in enumerate(boxes) for each in piece.portion.boxes())
        if not (overlaps := [(number, each) for number, each in pairs if each is not None]):
            continue
        box, strides = piece.portion.box, row_major_strides(piece.portion.box.size)
        shift = piece.portion.at - piece.portion.start
        starts = [shift + sum(map(int.__mul__, each.relative_to(box).offset, strides)) for _, each in overlaps]
        stop = max(start + span(each.size, strides) for start, (_, each) in zip(starts, overlaps, strict=True))
        jobs.append((*_values_of(plan, path, piece, min(starts), stop), strides, starts, overlaps))

    @torch.no_grad()
    def decode(views: Sequence[torch.Tensor]) -> None:
        while jobs:
            first, values, strides, starts, overlaps = jobs.pop()
            flat = values().contiguous().view(-1)
            for start, (number, each) in zip(starts, overlaps, strict=True):
                source = flat.as_strided(each.size, strides, flat.storage_offset() + start - first)
                views[number][each.relative_to(boxes[number]).slices()].copy_(source)

    return decode


def _values_of(
    plan: Planning, path: KeyPath, piece: QuantisedPiece, start: int, stop: int
) -> tuple[int, Callable[[], torch.Tensor]]:
    """At least these elements of the tensor that the piece is of, and the place of the first."""
    encoding = piece.about.encoding
    if encoding.kind and not encoding.is_blockwise:
        tensor = _unflattened(plan, piece)
        if not _has_a_decoder(piece):
            plan.problem(
                path, f"is a {encoding.kind}, which loads only into that class and layout. Build it as it was."
            )
        return 0, lambda: cast(torch.Tensor, tensor).dequantize()
    start, parts = start - start % encoding.unit, {}
    for name, stored in piece.parts.items():
        items = _items(piece, name, start, -(-stop // encoding.unit) * encoding.unit)
        parts[name] = torch.empty(items.stop - items.start, dtype=stored.dtype, device="cpu")
        _read(plan, (*path, name), stored, items.start, parts[name])
    return start, lambda: _decode_blocks(encoding, parts) if encoding.kind else parts[VALUES]


def _items(piece: QuantisedPiece, name: str, start: int, stop: int) -> slice:
    encoding, first, size = piece.about.encoding, piece.about.first, math.prod(piece.parts[name].shape)
    length = math.prod(piece.about.local_shape) if encoding.kind else size
    return units_of(encoding, length, name, size, start - first, stop - first)


def _read(plan: Planning, path: KeyPath, stored: Any, start: int, into: torch.Tensor) -> None:
    shards = FlatRange(tuple(stored.shape), start, start + into.numel(), 0, ()).cut(into)
    plan.fill_shards(path, shards, stored, trained=True)


def _unflattened(plan: Planning, piece: QuantisedPiece) -> torch.Tensor | None:
    about = piece.about
    if about.attributes is None or (kind := class_named(about.encoding.kind)) is None:
        return None
    parts, strides = plan.materialize(dict(piece.parts)), row_major_strides(about.local_shape)
    tensor: torch.Tensor = kind.__tensor_unflatten__(parts, about.attributes[0], about.local_shape, strides)
    return tensor


def _decode_blocks(encoding: Encoding, parts: dict[str, torch.Tensor]) -> torch.Tensor:
    codes = parts[CODES]
    if encoding.per_code == 2:
        codes = torch.stack([codes >> 4, codes & 15], dim=-1).view(-1)
    values = parts[TABLE][codes.int()] if TABLE in parts else codes.float()
    return values * parts[SCALE].repeat_interleave(encoding.unit)[: len(values)]


def _can_encode(tensor: torch.Tensor) -> bool:
    """Some classes copy only from their own kind. One is tried for each class."""
    if type(tensor) not in _encoders:
        try:
            tensor.detach().clone().copy_(torch.zeros(tensor.shape, dtype=torch.float32, device=tensor.device))
            _encoders[type(tensor)] = True
        except Exception:
            _encoders[type(tensor)] = False
    return _encoders[type(tensor)]


def _encode(local: Local, dense: torch.Tensor) -> None:
    if local.tensor is not None:
        local.tensor.copy_(dense.to(local.tensor.device))
        return
    unit, table = local.encoding.unit, local.parts[TABLE].cpu()
    blocks = torch.nn.functional.pad(dense.view(-1), (0, -local.length % unit)).view(-1, unit)
    scale = blocks.abs().amax(1)
    codes = torch.bucketize(blocks / scale.clamp(min=1e-38)[:, None], (table[1:] + table[:-1]) / 2, out_int32=True)
    local.parts[CODES].view(-1).copy_(codes.view(-1)[: local.length])
    local.parts[SCALE].copy_(scale)


def _views(local: torch.Tensor, portion: Portion) -> list[torch.Tensor]:
    if portion.length == local.numel() and local.shape == portion.box.size:
        return [local]
    return list(FlatRange(portion.box.size, portion.start, portion.stop, portion.at, ()).cut(local.view(-1)).views)
