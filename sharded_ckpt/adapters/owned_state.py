"""Optimizer state that only a parameter's owner keeps, as in distributed Muon.

A load cannot know which rank will own a parameter next, so it gives that state to every rank. Only the owner then
changes its copy. A later save recognises the other copies by their being unchanged, and leaves them out.
"""

import weakref
from collections.abc import Collection, Hashable
from typing import Any

import torch

from sharded_ckpt.adapters.optimizer_access import OptimizerAccess, State
from sharded_ckpt.adapters.tensors import is_dense, shards_of
from sharded_ckpt.memory import ScratchBuffer
from sharded_ckpt.state.fingerprints import fingerprint
from sharded_ckpt.state.stored import StoredTensor
from sharded_ckpt.state.tree import is_branch, walk

# By optimizer and by the id of a parameter: the fingerprint of the state that it was given.
_handed_out: "weakref.WeakKeyDictionary[Any, dict[int, Hashable]]" = weakref.WeakKeyDictionary()


def is_owner_only(stored: State) -> bool:
    return any(type(each) is StoredTensor and each.owner_only and each.shape for each in stored.values())


def remember(access: OptimizerAccess, parameters: Collection[int]) -> None:
    """Call after a load, with the ids of the parameters whose state only some ranks had."""
    _handed_out.pop(access.optimizer, None)
    if parameters:
        pairs = zip((tensor for group in access.tensors() for tensor in group), access.contents().states, strict=True)
        _handed_out[access.optimizer] = {id(each): _summary(state) for each, state in pairs if id(each) in parameters}


def was_handed_out(optimizer: Any) -> bool:
    return bool(_handed_out.get(optimizer))


def is_unclaimed(access: OptimizerAccess, parameter: torch.Tensor, state: State) -> bool:
    given = _handed_out.get(access.optimizer, {})
    if id(parameter) in given and given[id(parameter)] != _summary(state):
        del given[id(parameter)]
    return id(parameter) in given


def _summary(state: State) -> Hashable:
    scratch = ScratchBuffer()
    leaves = walk(dict(state), lambda node: not is_branch(node))
    return tuple(
        fingerprint(shards_of(leaf).views, scratch, quick=True) if is_dense(leaf) else repr(leaf) for _, leaf in leaves
    )
