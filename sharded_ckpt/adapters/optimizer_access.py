"""How to get at an optimizer's state and put it back. Sharded optimizers override parts of this."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from sharded_ckpt.adapters.libraries import is_a
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.state.shards import Peers
from sharded_ckpt.state.tree import ENGINE_STATE, node_at

State = dict[Any, Any]

# DeepSpeed's kernels take the step count as an int, where torch's take a tensor.
_COUNT_IN_INTEGERS = "deepspeed.ops."


class OptimizerContents(NamedTuple):
    groups: list[dict[str, Any]]  # hyperparameters
    states: list[State]  # for each tensor, group after group
    extra: dict[str, Any]  # whatever else the optimizer keeps


class FusedTable(NamedTuple):
    """An embedding table whose optimizer runs inside its kernel. Only the ranks with a shard of it know of it."""

    tensor: torch.Tensor
    state: State
    group: dict[str, Any]
    kernel: Any


class OptimizerAccess:
    """A `torch.optim` optimizer, through its own `state_dict` and `load_state_dict` so that their hooks run."""

    shared_among: Peers = ()  # the ranks, if each parameter's state is on just one of them

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def groups(self) -> list[dict[str, Any]]:
        return list(self.optimizer.param_groups)

    def require_supported(self) -> None:
        """Raise if this optimizer's state, once it has some, could not be saved."""

    def fused_tables(self) -> list[FusedTable]:
        return []

    def tensors(self) -> list[list[torch.Tensor]]:
        """What each group updates."""
        return [list(group["params"]) for group in self.optimizer.param_groups]

    def keeps_state_for(self, tensor: torch.Tensor) -> bool:
        return True

    def contents(self) -> OptimizerContents:
        packed = dict(self.optimizer.state_dict())
        groups, state = packed.pop("param_groups", None), dict(packed.pop("state", {}))
        sizes = [len(tensors) for tensors in self.tensors()]
        if groups is None or [len(group["params"]) for group in groups] != sizes:
            raise CheckpointError(
                f"the state_dict of {type(self.optimizer).__name__} does not list its param_groups as torch.optim "
                "does, so its state cannot be matched to parameter names. Pass the optimizer that it wraps."
            )
        by_group = [[state.pop(key, None) or {} for key in group["params"]] for group in groups]
        if is_a(self.optimizer, "deepspeed.ops.adam.fused_adam", "FusedAdam"):
            by_group = [_with_true_steps(each) for each in by_group]
        states = [each for group in by_group for each in group]
        if state:
            packed["unowned_state"] = state
        return OptimizerContents([hyperparameters(group) for group in groups], states, packed)

    def adopt_engine_state(self, stored: Mapping[str, Any], order: Sequence[int | None], notes: list[str]) -> Any:
        """The part of a stored `ENGINE_STATE` that `install` can use, with a note on any loss that matters."""
        if "loss_scale" in stored:
            notes.append(f"DeepSpeed's dynamic loss scale, {stored['loss_scale']['cur_scale']:g}, has no place here")
        return {}

    @property
    def scheduler(self) -> Any:
        """One that the optimizer's owner steps by itself."""
        return None

    def lost_schedule(self, stored: Any) -> list[str]:
        """A note if only one side of a load has such a scheduler. For a state that has no entry for one."""
        saved, live = node_at(stored, (ENGINE_STATE, "lr_scheduler")), self.scheduler
        if (saved is None) == (live is None):
            return []
        name = type(live).__name__ if saved is None else saved["class"]
        return [f"the engine's own {name} has no counterpart, so give the scheduler its own entry in both states"]

    def install(self, contents: OptimizerContents) -> None:
        tensors = self.tensors()
        numbers = iter(range(len(contents.states)))
        groups = [
            {**group, "params": [next(numbers) for _ in members]}
            for group, members in zip(contents.groups, tensors, strict=True)
        ]
        extra = {key: value for key, value in contents.extra.items() if key != ENGINE_STATE}
        state = {number: each for number, each in enumerate(contents.states) if each} | extra.pop("unowned_state", {})
        with _same_containers(self.optimizer):
            self.optimizer.load_state_dict({"state": state, "param_groups": groups, **extra})
        in_integers = any(kind.__module__.startswith(_COUNT_IN_INTEGERS) for kind in type(self.optimizer).__mro__)
        for tensor, given in zip((tensor for members in tensors for tensor in members), contents.states, strict=True):
            installed = self.optimizer.state.get(tensor, {})
            _undo_casts(installed, given)
            if in_integers and "step" in installed:
                installed["step"] = int(installed["step"])


def hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


@contextmanager
def _same_containers(optimizer: Any) -> Iterator[None]:
    """torch replaces the groups and the state, and a wrapper that holds the old ones would then set a dead rate."""
    state, listed = optimizer.state, optimizer.param_groups
    groups = list(listed)
    yield
    new_state, new_list = optimizer.state, optimizer.param_groups
    for held, loaded in (*zip(groups, new_list, strict=True), (state, new_state)):
        if held is not loaded:
            held.clear()
            held.update(loaded)
    listed[:] = groups
    # A wrapper such as Lookahead has just given the new ones to the optimizer inside it too.
    for each in _with_inner_optimizers(optimizer, []):
        for key, held, loaded in (("state", state, new_state), ("param_groups", listed, new_list)):
            if vars(each).get(key) is loaded:
                vars(each)[key] = held


def _with_inner_optimizers(optimizer: Any, found: list[Any]) -> list[Any]:
    found.append(optimizer)
    for inner in vars(optimizer).values():
        if isinstance(inner, torch.optim.Optimizer) and all(inner is not each for each in found):
            _with_inner_optimizers(inner, found)
    return found


def _with_true_steps(group: list[State]) -> list[State]:
    """DeepSpeed's FusedAdam advances only the count of a group's last parameter, and applies it to all of them."""
    step = max((state["step"] for state in group if state), default=0)
    return [{**state, "step": step} if state else state for state in group]


def _undo_casts(installed: State, given: State) -> None:
    """torch casts all state but `step` to the parameter's dtype, which would round fp32 moments of bf16 weights."""
    for key, value in given.items():
        cast = installed.get(key)
        if key != "step" and torch.is_tensor(value) and torch.is_tensor(cast) and cast.dtype != value.dtype:
            installed[key] = value.to(cast.device)
