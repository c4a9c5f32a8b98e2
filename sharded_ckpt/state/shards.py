"""This rank's part of a tensor, whichever library laid it out."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.memory import copy_values
from sharded_ckpt.planning.boxes import Box, Shape, flat_range_boxes, whole

Peers = tuple[int, ...]


class Shards(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    boxes: tuple[Box, ...]  # none is empty
    views: tuple[torch.Tensor, ...]  # of the live memory, one for each box
    peers: Peers  # the global ranks known to hold this same tensor between them; empty if nothing is known
    is_replica: bool = False  # some of the peers should have these very boxes too, which a save checks

    def copy_from(self, source: torch.Tensor) -> None:
        """Take this rank's boxes from a whole tensor."""
        for box, view in zip(self.boxes, self.views, strict=True):
            copy_values(view, source.detach()[box.slices()])


def whole_shards(tensor: torch.Tensor, peers: Peers = ()) -> Shards:
    shape = tuple(tensor.shape)
    if not tensor.numel():
        return Shards(shape, tensor.dtype, (), (), peers)
    return Shards(
        shape, tensor.dtype, (whole(shape),), (tensor.detach() if tensor.requires_grad else tensor,), peers, bool(peers)
    )


def require_memory(tensor: torch.Tensor) -> None:
    kind = type(tensor)
    if kind is not torch.Tensor:
        if torch.nn.parameter.is_lazy(tensor):
            raise CheckpointError("it belongs to a lazy module that has no shape yet. Run one forward pass first.")
        if getattr(tensor, "ds_tensor", None) is not None or getattr(tensor, "_fsdp_flattened", False):
            raise CheckpointError(
                "it is one rank's piece of a parameter that FSDP or ZeRO-3 has flattened. Pass the wrapped model."
            )
        if not issubclass(kind, torch.nn.Parameter) or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise CheckpointError(
                f"it is a {kind.__name__}, a tensor subclass whose memory layout we do not know. "
                "Give it __tensor_flatten__, or have state_dict return plain tensors for it."
            )
    if tensor.is_meta:
        raise CheckpointError("it is on the meta device and has no memory. Call module.to_empty(device=...) first.")


_peers: "weakref.WeakKeyDictionary[Any, Peers]" = weakref.WeakKeyDictionary()


def peers_of(group: Any) -> Peers:
    """A process group's ranks; all ranks for None. Always the same tuple, which saves comparing a thousand ranks."""
    if not dist.is_initialized():
        return ()
    group = dist.group.WORLD if group is None else group
    if group not in _peers:
        _peers[group] = tuple(sorted(dist.get_process_group_ranks(group)))
    return _peers[group]


class FlatRange(NamedTuple):
    """Elements `start:stop` of a flattened parameter, which lie at `offset` in a rank's flat buffer."""

    shape: Shape
    start: int
    stop: int
    offset: int
    peers: Peers
    dimension_order: Shape | None = None  # outermost first, if it was not flattened in row-major order
    is_replica: bool = False

    @property
    def span(self) -> range:
        return range(self.offset, self.offset + self.stop - self.start)

    def cut(self, flat: torch.Tensor) -> Shards:
        order = self.dimension_order or tuple(range(len(self.shape)))
        back = [order.index(dim) for dim in range(len(order))]
        boxes, views = [], []
        flat, position = flat.detach(), self.offset
        for box in flat_range_boxes(tuple(self.shape[dim] for dim in order), self.start, self.stop):
            boxes.append(Box(tuple(box.offset[dim] for dim in back), tuple(box.size[dim] for dim in back)))
            views.append(flat[position : position + box.volume].view(box.size).permute(back))
            position += box.volume
        return Shards(self.shape, flat.dtype, tuple(boxes), tuple(views), self.peers, self.is_replica)


class FlatBoxes(NamedTuple):
    """Boxes of a parameter that lie end to end in a rank's buffer."""

    shape: Shape
    boxes: tuple[Box, ...]
    peers: Peers

    @property
    def span(self) -> range:
        return range(sum(box.volume for box in self.boxes))

    def cut(self, flat: torch.Tensor) -> Shards:
        pieces = flat.detach().view(-1).split([box.volume for box in self.boxes]) if self.boxes else ()
        views = tuple(piece.view(box.size) for piece, box in zip(pieces, self.boxes, strict=True))
        return Shards(self.shape, flat.dtype, self.boxes, views, self.peers)


Flat = FlatRange | FlatBoxes


def zero_around(flat: torch.Tensor, filled: Sequence[Flat]) -> None:
    """Clear the rest of a buffer. Clearing all of it first would add a pass over the memory to every load."""
    elements, position = flat.detach().view(-1), 0
    for start, stop in sorted((part.span.start, part.span.stop) for part in filled if part.span):
        if position < start:
            elements[position:start].zero_()
        position = max(position, stop)
    elements[position:].zero_()


class StandIn(torch.Tensor):
    """Looks like a whole parameter that exists only in shards, so that `state_dict` and its hooks run with no gather.

    `mirrors` are other copies of the same values that a load must also fill, such as bf16 weights beside fp32 masters.
    A clone or a cast keeps its `origin`, which a load fills in its place.
    """

    shards: Shards
    mirrors: Sequence[Shards]
    origin: "StandIn | None"

    @staticmethod
    def __new__(cls, shards: Shards, mirrors: Sequence[Shards] = (), origin: "StandIn | None" = None) -> "StandIn":
        with torch.inference_mode(False):  # `detach` could not make an inference tensor a view of a normal one
            stand_in = torch.Tensor._make_wrapper_subclass(
                cls, shards.shape, dtype=shards.dtype, device=torch.device("cpu")
            )
        stand_in.shards, stand_in.mirrors, stand_in.origin = shards, mirrors, origin
        return stand_in

    @staticmethod
    def for_parameter(original: torch.Tensor, shards: Shards, mirrors: Sequence[Shards] = ()) -> "StandIn":
        """A state_dict override may ask whether it is a Parameter, or whether it is frozen."""
        stand_in = StandIn(shards, mirrors)
        stand_in.requires_grad = original.requires_grad
        vars(stand_in)["_is_param"] = True
        return stand_in

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandIn(shape={list(self.shape)}, dtype={self.dtype})"

    def local_shards(self) -> tuple[torch.Tensor, ...]:
        return self.shards.views

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        aten, target = torch.ops.aten, args[0]
        if func in (aten.detach.default, aten.alias.default):
            return StandIn(target.shards, target.mirrors, target.origin)
        if func in (aten.clone.default, aten._to_copy.default):
            dtype = (kwargs or {}).get("dtype") or target.dtype
            views = tuple(view.to(dtype, copy=True) for view in target.shards.views)
            origin = target if target.origin is None else target.origin
            return StandIn(target.shards._replace(dtype=dtype, views=views), (), origin)
        if func is aten.copy_.default and isinstance(target, StandIn):
            source = args[1]
            if not isinstance(source, StandIn):
                for shards in (target.shards, *target.mirrors):
                    shards.copy_from(source)
                return target
            if (source if source.origin is None else source.origin).shards is target.shards:
                return target
        raise CheckpointError(
            f"a state_dict hook called {func} on a parameter that exists only in shards. Hooks may drop, rename, "
            "clone or cast such a parameter; compute anything else outside the checkpoint."
        )
