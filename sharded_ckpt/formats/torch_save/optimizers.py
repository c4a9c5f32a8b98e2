"""An optimizer's state as torch keys it, by position, from ours, which goes by name."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any

import torch

from sharded_ckpt.errors import some
from sharded_ckpt.formats.foreign import names
from sharded_ckpt.reporting import warn
from sharded_ckpt.state.stored import is_tensor
from sharded_ckpt.state.tree import ENGINE_STATE, is_optimizer, parameter_keys


def by_position(optimizer: Any, positions: Mapping[str, Any] | None = None) -> Any:
    """By default the positions count through the groups, as they list their parameters."""
    if not is_optimizer(optimizer) or names.is_positional(optimizer):
        return optimizer
    positions = positions or {key: position for position, key in enumerate(parameter_keys(optimizer))}
    seen: set[int] = set()

    def untied(leaf: Any) -> Any:
        """A counter that is tied to another would be advanced once for each parameter."""
        if not is_tensor(leaf) or len(leaf.shape) or id(leaf) not in seen:
            seen.add(id(leaf))
            return leaf
        return leaf.clone() if isinstance(leaf, torch.Tensor) else copy.copy(leaf)

    state = {
        position: {field: untied(value) for field, value in held.items()}
        for key, position in positions.items()
        if (held := names.state_at(optimizer, key))
    }
    order = {key: number for number, key in enumerate(positions)}
    groups = [
        {**group, "params": [positions[key] for key in sorted(group["params"], key=order.__getitem__)]}
        for group in optimizer["param_groups"]
    ]
    rest = {key: value for key, value in optimizer.items() if key not in (ENGINE_STATE, "unowned_state")}
    return {**rest, "state": state | optimizer.get("unowned_state", {}), "param_groups": groups}


def warn_of_unusual_order(optimizers: list[Any], weights: dict[str, Any]) -> None:
    """FSDP1's flat parameters reorder them, and torch does not check the state that it loads by position."""
    place = {name: index for index, name in enumerate(weights)}
    for group in (group for each in optimizers if is_optimizer(each) for group in each["param_groups"]):
        listed = [name for name in group["params"] if name in place]
        if listed != sorted(listed, key=place.__getitem__):
            warn(
                f"The saved optimizer does not hold its parameters in the model's order, but as {some(listed, 4)}. "
                "A stock resume matches by position, so give the resumed optimizer the same order."
            )
            return


def in_order_of(weights: Mapping[str, Any], optimizer: Any) -> Any:
    """By position, for an optimizer whose groups are known to have been in the model's order."""
    if not is_optimizer(optimizer):
        return optimizer
    place = {name: index for index, name in enumerate(weights)}
    groups = (sorted(each["params"], key=lambda name: place.get(name, 0)) for each in optimizer["param_groups"])
    return by_position(optimizer, {name: position for position, name in enumerate(itertools.chain(*groups))})


def with_trainers_two_groups(tree: dict[Any, Any]) -> dict[Any, Any]:
    """DeepSpeed drops a group with no parameters, as a Trainer's second is with LoRA. Without it, stock has both."""
    optimizer, scheduler = tree.get("optimizer"), tree.get("scheduler")
    if not is_optimizer(optimizer) or ENGINE_STATE not in optimizer or len(groups := optimizer["param_groups"]) != 1:
        return tree
    tree = tree | {"optimizer": {**optimizer, "param_groups": [*groups, {**groups[0], "params": []}]}}
    if isinstance(scheduler, dict):
        tree["scheduler"] = scheduler | {
            key: each * 2 for key, each in scheduler.items() if type(each) is list and len(each) == 1
        }
    return tree
