"""The engine's view of live objects and stored trees, for an integration that takes a host's state apart."""

from sharded_ckpt.adapters.live_state import LiveState, is_live
from sharded_ckpt.adapters.model import Model, frozen_names
from sharded_ckpt.adapters.module import capture as capture_module
from sharded_ckpt.adapters.random_streams import GlobalStreams, packed
from sharded_ckpt.adapters.readiness import require_supported
from sharded_ckpt.adapters.registry import access_to, unwrap
from sharded_ckpt.adapters.restore import Restore
from sharded_ckpt.adapters.tensors import identity, is_dense, is_sharded
from sharded_ckpt.loading.aliases import numbered, with_aliases
from sharded_ckpt.loading.positional import optimizer_by_name
from sharded_ckpt.memory import tensor_of
from sharded_ckpt.state.fingerprints import sample_of
from sharded_ckpt.state.lazy import LazyTensor, without_lazy
from sharded_ckpt.state.stored import StoredTensor
from sharded_ckpt.state.subclasses import is_quantised
from sharded_ckpt.state.tree import (
    RankUnion,
    as_module,
    contains,
    is_module,
    is_optimizer,
    is_random_state,
    map_leaves,
    walk,
)

__all__ = [
    "GlobalStreams",
    "LazyTensor",
    "LiveState",
    "Model",
    "RankUnion",
    "Restore",
    "StoredTensor",
    "access_to",
    "as_module",
    "capture_module",
    "contains",
    "frozen_names",
    "identity",
    "is_dense",
    "is_live",
    "is_module",
    "is_optimizer",
    "is_quantised",
    "is_random_state",
    "is_sharded",
    "map_leaves",
    "numbered",
    "optimizer_by_name",
    "packed",
    "require_supported",
    "sample_of",
    "tensor_of",
    "unwrap",
    "walk",
    "with_aliases",
    "without_lazy",
]
