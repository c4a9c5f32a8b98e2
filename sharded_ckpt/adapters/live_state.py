"""The user's `state`: which of its leaves are live objects, and each of them as a plain tree."""

import functools
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import nn

from sharded_ckpt.adapters import module, optimizer
from sharded_ckpt.adapters.loaders.entry import SCHEDULES, LoaderEntry, has_position
from sharded_ckpt.adapters.loaders.kinds import is_loader, keeps_its_own_place
from sharded_ckpt.adapters.model import Model
from sharded_ckpt.adapters.optimizer_access import OptimizerAccess
from sharded_ckpt.adapters.parameters import ParameterNames
from sharded_ckpt.adapters.random_streams import GeneratorStream
from sharded_ckpt.adapters.registry import access_to, unwrap
from sharded_ckpt.adapters.schedule_length import shape_of
from sharded_ckpt.adapters.tensors import is_dense
from sharded_ckpt.adapters.torch import pipelining
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.planning.boxes import KeyPath, dotted
from sharded_ckpt.state.shards import Peers
from sharded_ckpt.state.tree import DATA_POSITION, walk, with_nodes


def stateful(value: Any) -> Any:
    """The object whose `state_dict` and `load_state_dict` stand for this value; None if there is none."""
    if isinstance(value, (torch.Tensor, type)):
        return None
    if isinstance(value, torch.Generator):
        return GeneratorStream(value)
    if is_loader(value) and not keeps_its_own_place(value):
        return LoaderEntry(value)
    if (stages := pipelining.model_in(value)) is not None:
        return stages
    has_both = callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))
    return value if has_both else None


def is_live(node: Any) -> bool:
    """Whether a load fills this in place."""
    return is_dense(node) or stateful(node) is not None


def _find(state: Mapping[Any, Any], wanted: Callable[[Any], bool]) -> dict[KeyPath, Any]:
    """A deque is a buffer whose length changes, so a load replaces it whole."""
    found = walk(dict(state), lambda node: isinstance(node, deque) or wanted(node))
    return {path: node for path, node in found if not isinstance(node, deque) or wanted(node)}


class LiveState:
    def __init__(self, state: Mapping[Any, Any]) -> None:
        if not isinstance(state, Mapping):
            raise CheckpointError(f"The state must be a dict such as {{'model': model}}, not a {type(state).__name__}.")
        self.state = state
        self.objects = _find(state, lambda node: stateful(node) is not None)
        self.models: dict[KeyPath, Model] = {}
        self.replicas: dict[Hashable, Peers] = {}
        for path, leaf in self.objects.items():
            if isinstance(found := stateful(leaf), nn.Module):
                self.models[path] = unwrap(found)
                self.replicas |= self.models[path].replicas

    @functools.cached_property
    def leaves(self) -> dict[KeyPath, Any]:
        return _find(self.state, is_live)

    @functools.cached_property
    def names(self) -> ParameterNames:
        loose = {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, torch.Tensor)}
        return ParameterNames(self.models, loose)

    def through_wrapper(self, access: OptimizerAccess) -> OptimizerAccess:
        """The way to an optimizer's state, if a module in the state, such as a DeepSpeed engine, has taken it over."""
        key = id(access.optimizer)
        return next((model.optimizers[key] for model in self.models.values() if key in model.optimizers), access)

    def capture(self) -> dict[Any, Any]:
        """The state with each live object replaced by its contents. Tensors are not copied."""
        # Modules come first: their `state_dict` puts FSDP2's sharded parameters back in place.
        nodes: dict[KeyPath, Any] = {path: module.capture(model) for path, model in self.models.items()}
        nodes |= {path: self.capture_object(path, each) for path, each in self.objects.items() if path not in nodes}
        # Where a loader's length may change, so may a schedule's, and the old one is needed to see that.
        if positions := [node[DATA_POSITION] for node in nodes.values() if has_position(node)]:
            positions[0][SCHEDULES] = {
                dotted(path): shape for path, each in self.objects.items() if (shape := shape_of(each))
            }
        return dict(with_nodes(dict(self.state), nodes))

    def capture_object(self, path: KeyPath, value: Any) -> Any:
        access = access_to(value)
        if access is None:
            return stateful(value).state_dict()
        try:
            return optimizer.capture(self.through_wrapper(access), self.names, self.replicas)
        except CheckpointError as error:
            raise CheckpointError(f"{dotted(path)} cannot be saved: {error}") from None
