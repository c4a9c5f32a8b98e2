"""torchrec's keyed optimizers: any nesting of fused ones, wrapped torch ones, and wrappers such as warm-up."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sharded_ckpt.adapters.libraries import is_a
from sharded_ckpt.adapters.optimizer_access import FusedTable, OptimizerAccess, OptimizerContents

KEYED = "torchrec.optim.keyed"
_WRAPPER_STATE = "wrapper_state"


class KeyedAccess(OptimizerAccess):
    """The groups are those of the wrapped torch optimizers. Fused ones have other groups on each rank."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._dense: list[OptimizerAccess] = []
        self._wrappers: list[Any] = []
        self._tables: list[FusedTable] = []
        self._visit(optimizer)

    def _visit(self, optimizer: Any) -> None:
        if is_a(optimizer, KEYED, "CombinedOptimizer"):
            for _, each in optimizer.optimizers:
                self._visit(each)
        elif is_a(optimizer, KEYED, "OptimizerWrapper"):
            self._wrappers.append(optimizer)
            self._visit(optimizer._optimizer)
        elif is_a(optimizer, KEYED, "KeyedOptimizerWrapper"):
            self._dense.append(OptimizerAccess(optimizer._optimizer))
        else:
            kernel = getattr(optimizer, "_emb_module", None)
            for group in optimizer.param_groups:
                self._tables += [
                    FusedTable(tensor, optimizer.state.get(tensor, {}), group, kernel) for tensor in group["params"]
                ]

    def tensors(self) -> list[list[torch.Tensor]]:
        return [group for each in self._dense for group in each.tensors()]

    def groups(self) -> list[dict[str, Any]]:
        return [group for each in self._dense for group in each.groups()]

    def fused_tables(self) -> list[FusedTable]:
        return self._tables

    def contents(self) -> OptimizerContents:
        with self._wrapper_state_aside() as own:
            parts = [each.contents() for each in self._dense]
        extra = {key: value for part in parts for key, value in part.extra.items()}
        return OptimizerContents(
            [group for part in parts for group in part.groups],
            [state for part in parts for state in part.states],
            extra | {_WRAPPER_STATE: own} if own else extra,
        )

    def install(self, contents: OptimizerContents) -> None:
        extra = dict(contents.extra)
        own = extra.pop(_WRAPPER_STATE, {})
        groups, states = iter(contents.groups), iter(contents.states)
        with self._wrapper_state_aside():
            for each in self._dense:
                tensors = each.tensors()
                each.install(
                    OptimizerContents(
                        [next(groups) for _ in tensors], [next(states) for g in tensors for _ in g], extra
                    )
                )
        for wrapper, key, placeholder in self._placeholders():
            wrapper.state.pop(placeholder, None)
            if own.get(key):
                wrapper.state[placeholder] = own[key]
        self.optimizer.post_load_state_dict()

    def _placeholders(self) -> list[tuple[Any, str, torch.Tensor]]:
        """A wrapper keeps its own state under an empty parameter that is in no group."""
        found = []
        for wrapper in self._wrappers:
            updated = {id(tensor) for group in wrapper.param_groups for tensor in group["params"]}
            found += [(wrapper, key, tensor) for key, tensor in wrapper.params.items() if id(tensor) not in updated]
        return found

    @contextmanager
    def _wrapper_state_aside(self) -> Iterator[dict[str, Any]]:
        """It may lie in a torch optimizer's own dict, whose state_dict would fail on it."""
        taken = [(wrapper, key, each, wrapper.state.pop(each, None)) for wrapper, key, each in self._placeholders()]
        own: dict[str, Any] = {}
        for _, key, _, state in taken:
            own[key] = own.get(key) or state or {}
        try:
            yield own
        finally:
            for wrapper, _, placeholder, state in taken:
                if state is not None:
                    wrapper.state[placeholder] = state
