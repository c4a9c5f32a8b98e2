"""What `torch.save` keeps beyond values: which containers are one object, which tensors overlap, which are Parameters.

A save stores every place's value in full, and lists these facts under one more entry. Modules' and optimizers' tensors
are loaded in place, and need none.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.memory import overlaps_itself
from sharded_ckpt.planning.boxes import KeyPath, dotted, span
from sharded_ckpt.state.stored import SharedMemory, StoredTensor, ViewOfMemory, as_trainable, size_of
from sharded_ckpt.state.tree import MAX_TREE_DEPTH, RankUnion, children, is_branch, is_module, node_at, set_node

IDENTITIES = "__identities__"

_MUTABLE = (list, dict, set, deque, bytearray, np.ndarray)
_ALIGNMENT = 16
# Views of a few columns span a whole matrix, which a load has to allocate.
_MAX_GROWTH, _FREE_BYTES = 64, 2**28


def record_identities(tree: Mapping[Any, Any]) -> dict[str, list[Any]]:
    first_paths: dict[int, KeyPath] = {}
    found: defaultdict[str, list[Any]] = defaultdict(list)
    by_storage: defaultdict[int, list[tuple[KeyPath, torch.Tensor]]] = defaultdict(list)

    def visit(path: KeyPath, node: Any) -> None:
        if type(node) in (torch.Tensor, torch.nn.Parameter):
            if node.requires_grad or type(node) is not torch.Tensor:
                found["trainable"].append([path, type(node) is torch.nn.Parameter, node.requires_grad])
            if _can_be_a_view(node):
                by_storage[node.untyped_storage()._cdata].append((path, node))
        elif isinstance(node, RankUnion) or is_module(node) or len(path) >= MAX_TREE_DEPTH:
            return
        elif isinstance(node, _MUTABLE) and (first := first_paths.setdefault(id(node), path)) is not path:
            found["same"].append([path, first])
        elif is_branch(node):
            for key, child in children(node):
                visit((*path, key), child)

    visit((), dict(tree))
    for group in (each for tensors in by_storage.values() if len(tensors) > 1 for each in _overlapping(tensors)):
        start = min(_bounds(tensor)[0] for _, tensor in group) // _ALIGNMENT * _ALIGNMENT
        size = max(_bounds(tensor)[1] for _, tensor in group) - start
        if size > _FREE_BYTES + _MAX_GROWTH * sum(tensor.nbytes for _, tensor in group):
            raise CheckpointError(f"{dotted(group[0][0])} and others are thin views of one large tensor. Clone them.")
        found["views"].append([size, [[path, _bounds(each)[0] - start, each.stride()] for path, each in group]])
    return dict(found)


def restore_identities(tree: dict[Any, Any], found: Mapping[str, list[Any]]) -> None:
    """Mark the stored tensors, and join the containers. Records about entries that are not being loaded are skipped."""
    trainable = functools.cache(as_trainable)
    for path, is_parameter, requires_grad in found.get("trainable", ()):
        if type(stored := node_at(tree, path)) is StoredTensor:
            set_node(tree, path, trainable(stored, is_parameter is True, requires_grad is True))
    for size, members in found.get("views", ()):
        views = [(node_at(tree, path), offset, tuple(strides)) for path, offset, strides in members]
        views, memory = [each for each in views if type(each[0]) is StoredTensor], SharedMemory(size)
        if len(views) > 1 and size <= _FREE_BYTES + _MAX_GROWTH * sum(size_of(stored) for stored, _, _ in views):
            for stored, offset, strides in views:
                if min(offset, *strides, 0) < 0 or offset + span(stored.shape, strides) * stored.dtype.itemsize > size:
                    raise ValueError("a view lies outside its memory")
                stored.view = ViewOfMemory(memory, offset, strides)
    for path, first in found.get("same", ()):
        copy, original = node_at(tree, path), node_at(tree, first)
        # Equal sizes, so that a malformed record cannot make the tree any larger than it is stored.
        if original is not None and type(copy) is type(original) and _count(copy) == _count(original):
            set_node(tree, path, original)


def _can_be_a_view(tensor: torch.Tensor) -> bool:
    is_plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    return is_plain and tensor.numel() > 0 and not (tensor.is_conj() or tensor.is_neg() or overlaps_itself(tensor))


def _bounds(tensor: torch.Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start, start + span(tuple(tensor.shape), tensor.stride()) * tensor.itemsize


def _overlapping(tensors: list[tuple[KeyPath, torch.Tensor]]) -> Iterator[list[tuple[KeyPath, torch.Tensor]]]:
    """Groups whose memory overlaps, unless they are all the same view, which is stored as a tie."""
    groups: list[list[tuple[KeyPath, torch.Tensor]]] = []
    end = 0
    for path, tensor in sorted(tensors, key=lambda pair: _bounds(pair[1])):
        if not groups or _bounds(tensor)[0] >= end:
            groups.append([])
        groups[-1].append((path, tensor))
        end = max(end, _bounds(tensor)[1])
    return (group for group in groups if len({_likeness(tensor) for _, tensor in group}) > 1)


def _likeness(tensor: torch.Tensor) -> Hashable:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, type(tensor), tensor.requires_grad


def _count(node: Any) -> int:
    return 1 + sum(_count(child) for _, child in children(node))
