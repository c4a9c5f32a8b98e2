"""The user's `state`: which of its leaves are live objects, and each of them as a plain tree."""

import functools
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from sharded_ckpt.adapters import module, optimizer
from sharded_ckpt.adapters.flatten import too_deep
from sharded_ckpt.adapters.model import Model
from sharded_ckpt.adapters.optimizer_access import OptimizerAccess
from sharded_ckpt.adapters.parameters import ParameterNames
from sharded_ckpt.adapters.random_streams import GeneratorStream
from sharded_ckpt.adapters.shards import Peers
from sharded_ckpt.adapters.tensors import is_dense
from sharded_ckpt.adapters.wrappers import unwrap
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.manifest import MAX_PATH_LENGTH
from sharded_ckpt.planning.writes import Path, dotted


def stateful(value: Any) -> Any:
    """The object whose `state_dict` and `load_state_dict` stand for this value; None if there is none."""
    if isinstance(value, torch.Generator):
        return GeneratorStream(value)
    if isinstance(value, type | torch.Tensor):
        return None
    has_both = callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))
    return value if has_both else None


def children(value: Any) -> list[tuple[Any, Any]] | None:
    """A container's keys and children; None for anything else."""
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else None


def live_leaves(value: Any, path: Path, *, tensors: bool = True) -> Iterator[tuple[Path, Any]]:
    """The stateful objects at or under this place, and the `tensors`."""
    if (tensors and is_dense(value)) or stateful(value) is not None:
        yield path, value
    elif (items := children(value)) is not None:
        if len(path) >= MAX_PATH_LENGTH:
            raise too_deep(path)
        for key, child in items:
            if isinstance(child, torch.Tensor):  # most are, and a generator for each would be slow
                if tensors and is_dense(child):
                    yield (*path, key), child
            elif type(child) not in (int, float, str):
                yield from live_leaves(child, (*path, key), tensors=tensors)


class LiveState:
    def __init__(self, state: Mapping[Any, Any]) -> None:
        if not isinstance(state, Mapping):
            raise CheckpointError(f"The state must be a dict such as {{'model': model}}, not a {type(state).__name__}.")
        self.state = state
        self.objects = dict(live_leaves(dict(state), (), tensors=False))
        self.models: dict[Path, Model] = {}
        self.replicas: dict[Hashable, Peers] = {}
        for path, leaf in self.objects.items():
            if isinstance(leaf, nn.Module):
                self.models[path] = unwrap(leaf)
                self.replicas |= self.models[path].replicas
        self._names: ParameterNames | None = None

    @functools.cached_property
    def leaves(self) -> dict[Path, Any]:
        return dict(live_leaves(dict(self.state), ()))

    @property
    def names(self) -> ParameterNames:
        if self._names is None:
            loose = {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, torch.Tensor)}
            self._names = ParameterNames(self.models, loose)
        return self._names

    def through_wrapper(self, access: OptimizerAccess) -> OptimizerAccess:
        """The way to an optimizer's state, if a module in the state, such as a DeepSpeed engine, has taken it over."""
        key = id(access.optimizer)
        return next((model.optimizers[key] for model in self.models.values() if key in model.optimizers), access)

    def capture(self) -> dict[Any, Any]:
        """The state with each live object replaced by its contents. Tensors are not copied."""
        # Modules come first: their `state_dict` puts FSDP2's sharded parameters back in place.
        weights = {path: module.capture(model) for path, model in self.models.items()}
        holders = {path[:length] for path in self.objects for length in range(len(path))}

        def convert(path: Path, value: Any) -> Any:
            if path in self.objects:
                return weights[path] if path in weights else self.capture_object(path, value)
            if path not in holders:
                return value
            items = [(key, convert((*path, key), child)) for key, child in children(value) or ()]
            if isinstance(value, dict):
                return OrderedDict(items) if isinstance(value, OrderedDict) else dict(items)
            return (tuple if isinstance(value, tuple) else list)(child for _, child in items)

        return {key: convert((key,), value) for key, value in self.state.items()}

    def capture_object(self, path: Path, value: Any) -> Any:
        access = optimizer.access_to(value)
        if access is None:
            return stateful(value).state_dict()
        try:
            return optimizer.capture(self.through_wrapper(access), self.names, self.replicas)
        except CheckpointError as error:
            raise CheckpointError(f"{dotted(path)} cannot be saved: {error}") from None
