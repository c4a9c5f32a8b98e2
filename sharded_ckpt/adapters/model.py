"""A module as its author wrote it: the same tree with no wrappers, and what the wrappers knew about its tensors."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from sharded_ckpt.adapters.optimizer_access import OptimizerAccess
from sharded_ckpt.state.shards import Flat, Peers


class ParameterPart(NamedTuple):
    """One named parameter within a tensor that an optimizer updates."""

    parameter: torch.Tensor  # as it appears in the plain model
    flat: Flat | None = None  # None if the optimizer updates the parameter as it is


@dataclass
class Model:
    module: nn.Module
    # Assignments to modules' dicts that turn the wrapped model into the plain one.
    edits: list[tuple[dict[str, Any], str, Any]] = field(default_factory=list)
    # By the id of a tensor that an optimizer updates, where that is not simply a parameter of the plain model.
    parts: dict[int, list[ParameterPart]] = field(default_factory=dict)
    # By `identity`, the ranks that a wrapper keeps a whole tensor equal on.
    replicas: dict[Hashable, Peers] = field(default_factory=dict)
    # What makes the shards the only copy of the parameters, so that a load is not shadowed by a gathered one.
    before_load: list[Callable[[], None]] = field(default_factory=list)
    after_load: list[Callable[[], None]] = field(default_factory=list)
    cannot_load: str = ""  # why a load would not last
    # By the id of an optimizer, where a wrapper knows better than the optimizer itself how to reach its state.
    optimizers: dict[int, OptimizerAccess] = field(default_factory=dict)
    in_engine: set[nn.Module] = field(default_factory=set)  # modules that a DeepSpeed engine has accounted for
    _parameters: dict[nn.Module, dict[str, Any]] = field(default_factory=dict)

    def parameters_of(self, module: nn.Module) -> dict[str, Any]:
        """A submodule's own parameters in the plain model, to be changed."""
        if module not in self._parameters:
            self._parameters[module] = dict(module._parameters.items())
            self.edits.append((vars(module), "_parameters", self._parameters[module]))
        return self._parameters[module]

    def has_changed(self, module: nn.Module) -> bool:
        return module in self._parameters

    def substitute(self, module: nn.Module, name: str, parameter: torch.Tensor) -> None:
        self.parameters_of(module)[name] = parameter
        if name in vars(module):  # FSDP1 leaves views of a freed buffer there, where a hook would find them first
            self.edits.append((vars(module), name, parameter))

    @contextmanager
    def plain(self) -> Iterator[nn.Module]:
        """Within the block, `state_dict`, `load_state_dict` and the user's hooks see the plain model and its names."""
        edits = [(mapping, key, value) for mapping, key, value in self.edits if key in mapping]
        originals = [(mapping, key, mapping[key]) for mapping, key, _ in edits]
        try:
            for mapping, key, value in edits:
                mapping[key] = value
            yield self.module
        finally:
            for mapping, key, value in reversed(originals):
                mapping[key] = value


def frozen_names(model: Model) -> list[str]:
    with model.plain() as module:
        return [name for name, each in module.named_parameters(remove_duplicate=False) if not each.requires_grad]
