"""How to get at an optimizer's state and put it back. Sharded optimizers override parts of this."""

from typing import Any, NamedTuple

import torch

from sharded_ckpt.errors import CheckpointError

State = dict[Any, Any]


class Contents(NamedTuple):
    groups: list[dict[str, Any]]  # hyperparameters
    states: list[State]  # for each tensor, group after group
    extra: dict[str, Any]  # whatever else the optimizer keeps


class OptimizerAccess:
    """A `torch.optim` optimizer, through its own `state_dict` and `load_state_dict` so that their hooks run."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def tensors(self) -> list[list[torch.Tensor]]:
        """What each group updates."""
        return [list(group["params"]) for group in self.optimizer.param_groups]

    def keeps_state_for(self, tensor: torch.Tensor) -> bool:
        return True

    def contents(self) -> Contents:
        packed = dict(self.optimizer.state_dict())
        groups, state = packed.pop("param_groups", None), dict(packed.pop("state", {}))
        sizes = [len(tensors) for tensors in self.tensors()]
        if groups is None or [len(group["params"]) for group in groups] != sizes:
            raise CheckpointError(
                f"the state_dict of {type(self.optimizer).__name__} does not list its param_groups as torch.optim "
                "does, so its state cannot be matched to parameter names. Pass the optimizer that it wraps."
            )
        states = [state.pop(key, None) or {} for group in groups for key in group["params"]]
        if state:
            packed["unowned_state"] = state
        return Contents([hyperparameters(group) for group in groups], states, packed)

    def install(self, contents: Contents) -> None:
        tensors = self.tensors()
        numbers = iter(range(len(contents.states)))
        groups = [
            {**group, "params": [next(numbers) for _ in members]}
            for group, members in zip(contents.groups, tensors, strict=True)
        ]
        extra = dict(contents.extra)
        state = {number: each for number, each in enumerate(contents.states) if each} | extra.pop("unowned_state", {})
        self.optimizer.load_state_dict({"state": state, "param_groups": groups, **extra})
        for tensor, given in zip((tensor for members in tensors for tensor in members), contents.states, strict=True):
            _undo_casts(self.optimizer.state.get(tensor, {}), given)


def hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _undo_casts(installed: State, given: State) -> None:
    """torch casts all state but `step` to the parameter's dtype, which would round fp32 moments of bf16 weights."""
    for key, value in given.items():
        cast = installed.get(key)
        if key != "step" and torch.is_tensor(value) and torch.is_tensor(cast) and cast.dtype != value.dtype:
            installed[key] = value.to(cast.device)
