"""A module as its author wrote it: the same tree with no wrappers, and what the wrappers knew about its tensors."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from sharded_ckpt.adapters.shards import FlatRange, Peers


class Part(NamedTuple):
    """One named parameter within a tensor that an optimizer updates."""

    parameter: torch.Tensor  # as it appears in the plain model
    flat: FlatRange | None = None  # None if the optimizer updates the parameter as it is


@dataclass
class Model:
    module: nn.Module
    # Assignments to modules' dicts that turn the wrapped model into the plain one.
    edits: list[tuple[dict[str, Any], str, Any]] = field(default_factory=list)
    # By the id of a tensor that an optimizer updates, where that is not simply a parameter of the plain model.
    parts: dict[int, list[Part]] = field(default_factory=dict)
    # By `identity`, the ranks that a wrapper keeps a whole tensor equal on.
    replicas: dict[Hashable, Peers] = field(default_factory=dict)
    # What makes the shards the only copy of the parameters, so that a load is not shadowed by a gathered one.
    before_load: list[Callable[[], None]] = field(default_factory=list)

    @contextmanager
    def plain(self) -> Iterator[nn.Module]:
        """Within the block, `state_dict`, `load_state_dict` and the user's hooks see the plain model and its names."""
        originals = [(mapping, key, mapping[key]) for mapping, key, _ in self.edits]
        try:
            for mapping, key, value in self.edits:
                mapping[key] = value
            yield self.module
        finally:
            for mapping, key, value in reversed(originals):
                mapping[key] = value
