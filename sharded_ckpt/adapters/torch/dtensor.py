"""DTensor, as FSDP2, HSDP and tensor parallelism use it."""

import functools
import weakref
from itertools import product
from math import prod
from typing import Any, NamedTuple

import torch

from sharded_ckpt.adapters.libraries import descends_from
from sharded_ckpt.adapters.torch.sharded_tensor import from_offsets
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.memory import view_of
from sharded_ckpt.planning.boxes import Box, Shape
from sharded_ckpt.state.shards import Peers, Shards, peers_of, require_memory
from sharded_ckpt.state.subclasses import unwrapped

# The global indices that a rank holds along one dimension, in local order.
_Runs = list[range]


class _LocalLayout(NamedTuple):
    shape: Shape
    boxes: tuple[Box, ...]
    local_boxes: tuple[Box, ...]
    local_shape: Shape | None  # None on a rank outside the mesh
    peers: Peers
    is_replica: bool = False


def is_dtensor_class(kind: type) -> bool:
    return descends_from(kind, "torch.distributed.tensor", "DTensor")


def is_dtensor(value: object) -> bool:
    return is_dtensor_class(type(value))


def local_tensor(tensor: Any) -> torch.Tensor:
    local = tensor._local_tensor
    return local.wait() if hasattr(local, "trigger_wait") else local  # type: ignore[no-any-return]


def shards_of(tensor: Any) -> Shards:
    spec, local = tensor._spec, tensor._local_tensor
    if type(local) is not torch.Tensor or local.is_meta:
        local = local_tensor(tensor)
        if hasattr(local, "local_offsets"):
            return _listed_shards(spec, tuple(spec.tensor_meta.shape), local)
        require_memory(local := unwrapped(local))
    layout_of = _layouts.get(id(spec.mesh)) or _layouts_of(spec.mesh)
    shape, boxes, local_boxes, local_shape, peers, is_replica = layout_of(spec.placements, spec.tensor_meta.shape)
    if local.shape != local_shape and (boxes or local.numel()):
        raise CheckpointError(
            f"its local shape is {list(local.shape)}, but {spec.placements} of {list(shape)} gives this rank "
            f"{list(local_shape or [0])}. Pass shape and stride to DTensor.from_local, and split it as "
            "torch.chunk does."
        )
    local = local.detach() if local.requires_grad else local
    views = (local,) if len(boxes) == 1 else tuple([view_of(local, box) for box in local_boxes])
    fields = shape, local.dtype, boxes, views, peers, is_replica
    return tuple.__new__(Shards, fields)  # the usual constructor is a tenth of a small tensor's cost


def boxes_of(tensor: Any) -> tuple[Box, ...]:
    layout: _LocalLayout = _layouts_of(tensor._spec.mesh)(tensor._spec.placements, tensor._spec.tensor_meta.shape)
    return layout.boxes


def _listed_shards(spec: Any, shape: Shape, wrapper: Any) -> Shards:
    """torchrec's placements are only nominal: its local tensor is a list of shards with their offsets."""
    peers = _layouts_of(spec.mesh)((), shape).peers
    if spec.mesh.ndim > 1:
        peers = peers_of(spec.mesh.get_group(-1))  # the replicas are synchronised only now and then
    listed = list(zip(wrapper.local_offsets(), wrapper.local_shards(), strict=False))
    return from_offsets(shape, listed[0][1].dtype if listed else wrapper.dtype, listed, peers)


def allocate_state(parameter: Any, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    """Optimizer state for a DTensor parameter: laid out like it, and replicated along any dimension it reduces."""
    from torch.distributed.tensor import Replicate, empty

    if shape == parameter.shape:
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    aligned = len(shape) == parameter.ndim
    placements = [
        placement
        if aligned and (dim := getattr(placement, "dim", None)) is not None and shape[dim] > 1
        else Replicate()
        for placement in parameter.placements
    ]
    return empty(shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=placements)


def is_sharding_hook(hook: Any) -> bool:
    """FSDP2's load hooks reshard, which its `state_dict` hook has done already, and mend replaced parameters."""
    function = getattr(hook, "hook", hook)
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.fsdp")


_layouts: dict[int, Any] = {}


def _layouts_of(mesh: Any) -> Any:
    """A cache for each mesh. Comparing meshes is slow, so it goes by identity."""
    if id(mesh) not in _layouts:
        peers = tuple(sorted(mesh.mesh.flatten().tolist()))
        coordinate = mesh.get_coordinate()
        _layouts[id(mesh)] = functools.cache(functools.partial(_layout, tuple(mesh.shape), coordinate, peers))
        weakref.finalize(mesh, _layouts.pop, id(mesh))
    return _layouts[id(mesh)]


def _layout(mesh_shape: Shape, coordinate: Shape | None, peers: Peers, placements: Any, shape: Shape) -> _LocalLayout:
    runs = [[range(length)] for length in shape]
    for mesh_dim, placement, stripes in _in_cutting_order(mesh_shape, placements):
        kind = type(placement).__name__
        if kind not in ("Replicate", "Shard", "_StridedShard"):
            raise CheckpointError(
                f"it has the placement {placement}, so no rank holds its final values. "
                "Redistribute it to Shard or Replicate placements first."
            )
        if kind != "Replicate" and coordinate is not None:
            runs[placement.dim] = [
                run
                for stripe in range(stripes)
                for run in _chunk(
                    _chunk(runs[placement.dim], stripes, stripe), mesh_shape[mesh_dim], coordinate[mesh_dim]
                )
            ]
    if coordinate is None:
        return _LocalLayout(tuple(shape), (), (), None, peers)
    boxes, local_boxes = [], []
    for corner in product(*map(_with_local_starts, runs)):
        size = tuple(len(run) for run, _ in corner)
        boxes.append(Box(tuple(run.start for run, _ in corner), size))
        local_boxes.append(Box(tuple(start for _, start in corner), size))
    local_shape = tuple(sum(map(len, each)) for each in runs)
    is_replica = any(each.is_replicate() and size > 1 for each, size in zip(placements, mesh_shape, strict=False))
    return _LocalLayout(tuple(shape), tuple(boxes), tuple(local_boxes), local_shape, peers, is_replica)


def _in_cutting_order(mesh_shape: Shape, placements: Any) -> list[tuple[int, Any, int]]:
    """Each mesh dimension with its placement, and the number of stripes that it cuts separately.

    FSDP2 cuts what tensor parallelism has already cut, and calls that a strided shard. With uneven sizes, striping
    first would give other boxes, so that case is taken in the order in which it happened.
    """
    first: list[tuple[int, Any, int]] = []
    last: list[tuple[int, Any, int]] = []
    for mesh_dim, placement in enumerate(placements):
        stripes = int(getattr(placement, "split_factor", 1))
        later = zip(mesh_shape[mesh_dim + 1 :], placements[mesh_dim + 1 :], strict=False)
        if stripes > 1 and stripes == prod(size for size, each in later if getattr(each, "dim", None) == placement.dim):
            last.insert(0, (mesh_dim, placement, 1))
        else:
            first.append((mesh_dim, placement, stripes))
    return first + last


def _chunk(runs: _Runs, count: int, index: int) -> _Runs:
    """`torch.chunk` of the concatenated runs."""
    length = -(-sum(map(len, runs)) // count)
    start, chosen = index * length, []
    for run in runs:
        chosen.append(run[max(start, 0) : max(start + length, 0)])
        start -= len(run)
    return [run for run in chosen if run]


def _with_local_starts(runs: _Runs) -> list[tuple[range, int]]:
    starts = [sum(map(len, runs[:index])) for index in range(len(runs))]
    return [(run, start) for run, start in zip(runs, starts, strict=True) if run]
