"""Finds out what a host's own saving code makes of a model's weights, by running it on tensors that have no data.

Most conversions only rename, cut, transpose or join. Their results are boxes of the weights, which can be written
from the shards and read back in place. Any other is recorded, and carried out when its file is written.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from sharded_ckpt.adapters.tensors import identity
from sharded_ckpt.formats.conversions import Conversion, Part, Values
from sharded_ckpt.planning.boxes import Box, Shape, row_major_strides, whole
from sharded_ckpt.state.shards import StandIn

_aten = torch.ops.aten
_COPIES = (_aten.clone.default, _aten._to_copy.default)
_ADDRESS_BITS = 48
_addresses = itertools.count(1)


class _View(NamedTuple):
    name: str
    shape: Shape
    view: torch.Tensor  # on the meta device, of the weight in row-major order


class _Memory(NamedTuple):
    """What the hosts ask of a storage to find tied weights."""

    address: int
    size: int

    def data_ptr(self) -> int:
        return self.address

    def nbytes(self) -> int:
        return self.size


class TracedTensor(torch.Tensor):
    layout_only: torch.Tensor  # on the meta device
    address: int
    views: list[_View] | None  # whose elements, end to end, are this tensor's
    sources: tuple[str, ...]
    compute: Callable[[Values], torch.Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls, meta: torch.Tensor, address: int, views: list[_View] | None, sources: tuple[str, ...], compute: Any
    ) -> "TracedTensor":
        with torch.inference_mode(False):
            traced = torch.Tensor._make_wrapper_subclass(
                cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=torch.device("cpu")
            )
        vars(traced).update(layout_only=meta, address=address, views=views, sources=sources, compute=compute)
        return traced

    def conversion(self) -> Conversion:
        parts = None if self.views is None else [_as_part(each) for each in self.views if each.view.numel()]
        if parts is None or None in parts:
            return Conversion(self.dtype, tuple(self.shape), None, self.sources, self.compute)
        return Conversion(self.dtype, tuple(self.shape), list(filter(None, parts)))

    def untyped_storage(self) -> Any:
        return _Memory(self.address << _ADDRESS_BITS, self.layout_only.untyped_storage().nbytes())

    def data_ptr(self) -> int:
        return (self.address << _ADDRESS_BITS) + int(self.storage_offset()) * self.itemsize

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise NotImplementedError("it pickles the weights")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TracedTensor({', '.join(self.sources)}, shape={list(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable:
            raise NotImplementedError(f"it changes a weight in place, with {func}")
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "device"}
        traced = [each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)]

        def call(convert: Callable[[TracedTensor], torch.Tensor]) -> Any:
            positional, named = tree_map_only(cls, convert, (args, kwargs))
            return func(*positional, **named)

        result = call(lambda each: each.layout_only)
        is_one = isinstance(result, torch.Tensor)
        outputs = [result] if is_one else list(result)
        views = _views_after(func, args, kwargs, call) if outputs and outputs[0].dtype == traced[0].dtype else None
        sources = tuple(dict.fromkeys(name for each in traced for name in each.sources))

        def output(number: int) -> TracedTensor:
            def compute(values: Values) -> Any:
                computed = call(lambda each: each.compute(values))
                return computed if is_one else computed[number]

            address = traced[0].address if func.is_view else next(_addresses)
            return cls(outputs[number], address, views[number] if views else None, sources, compute)

        return output(0) if is_one else list(map(output, range(len(outputs))))


def traced(weights: Mapping[str, torch.Tensor]) -> dict[str, TracedTensor]:
    """Ties stay. Where the weights are masters, the host sees the dtype that the model computes with."""
    made: dict[Hashable, TracedTensor] = {}

    def source(name: str, tensor: torch.Tensor) -> TracedTensor:
        dtype = tensor.mirrors[0].dtype if isinstance(tensor, StandIn) and tensor.mirrors else tensor.dtype
        with torch.inference_mode(False):
            meta = torch.empty(tensor.shape, dtype=dtype, device="meta")
        views = [_View(name, tuple(meta.shape), meta)]
        return TracedTensor(meta, next(_addresses), views, (name,), lambda values: values[name].to(dtype))

    return {
        name: made[key] if (key := identity(each)) in made else made.setdefault(key, source(name, each))
        for name, each in weights.items()
    }


def _views_after(func: Any, args: Any, kwargs: Any, call: Callable[..., Any]) -> list[list[_View]] | None:
    """For each output, if it still only arranges the weights' elements."""
    if func is _aten.cat.default and (args[1] if len(args) > 1 else kwargs.get("dim", 0)) == 0:
        joined = [getattr(each, "views", None) if each.dtype == args[0][0].dtype else None for each in args[0]]
        return None if None in joined else [[view for each in joined for view in each or ()]]
    if (views := getattr(args[0], "views", None)) is None or func in _COPIES:
        return None if views is None else [views]
    if len(views) > 1 or func is _aten.as_strided.default or not (func.is_view or func is _aten._unsafe_view.default):
        return None
    try:
        result = call(lambda each: views[0].view)
    except RuntimeError:  # only a copy can have that shape
        return None
    return [[views[0]._replace(view=each)] for each in ([result] if isinstance(result, torch.Tensor) else result)]


def _as_part(found: _View) -> Part | None:
    """None if the view is no box, as when it takes every other row."""
    name, shape, view = found
    strides = row_major_strides(shape)
    if view.is_contiguous() and view.numel() == math.prod(shape):
        return Part(name, shape, whole(shape), strides)
    offset = tuple(int(view.storage_offset()) // stride % length for stride, length in zip(strides, shape, strict=True))
    size, order = [1] * len(shape), [1] * len(shape)
    dims = {stride: dim for dim, stride in enumerate(strides) if shape[dim] > 1}
    for length, stride, in_result in zip(view.shape, view.stride(), row_major_strides(tuple(view.shape)), strict=True):
        if length > 1:
            if (dim := dims.pop(stride, None)) is None or offset[dim] + length > shape[dim]:
                return None
            size[dim], order[dim] = length, in_result
    return Part(name, shape, Box(offset, tuple(size)), tuple(order))
