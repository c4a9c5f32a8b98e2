"""Learning-rate schedulers, whose state lists one value for each of their optimizer's groups."""

from collections.abc import Sequence
from typing import Any

_PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")


def optimizer_of(scheduler: Any) -> Any:
    return getattr(getattr(scheduler, "scheduler", scheduler), "optimizer", None)


def follow_groups(state: Any, order: Sequence[int | None]) -> Any:
    """Rearrange a scheduler's stored state for groups that are now listed in another order."""
    numbers = [number for number in order if number is not None]
    if not isinstance(state, dict) or not numbers or len(numbers) < len(order):
        return state
    state = dict(state)
    for key in _PER_GROUP:
        if isinstance(state.get(key), list) and len(state[key]) > max(numbers):
            state[key] = [state[key][number] for number in numbers]
    if isinstance(state.get("_schedulers"), list):
        state["_schedulers"] = [follow_groups(inner, order) for inner in state["_schedulers"]]
    return state
