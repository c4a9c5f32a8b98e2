"""The training step of a state that does not come with one, from wherever its framework keeps the count."""

import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from sharded_ckpt.planning.boxes import KeyPath, dotted
from sharded_ckpt.state.stored import is_tensor
from sharded_ckpt.state.tree import ENGINE_STATE, children, node_at

ACCELERATE = "Accelerate"  # as a producer
_KEYS = ("global_step", "global_steps", "step", "steps", "iteration", "iter_num")
_NESTED = (
    ("train", "global_step"),  # OLMo
    ("state", "timestamp", "Timestamp", "batch"),  # Composer
    ("optimizer", ENGINE_STATE, "global_steps"),
)


class Step(NamedTuple):
    number: int
    found_in: str
    is_global: bool = True  # one parameter's own count may rightly differ between ranks


def find_step(entry: Callable[[str], Any], item: Callable[[Any], Any], *, from_accelerate: bool) -> Step | None:
    """`entry` gives a top-level entry or None, and `item` gives the number in a tensor of one element."""
    for path, value in _candidates(entry, from_accelerate):
        if is_tensor(value) and tuple(value.shape) in ((), (1,)):
            value = item(value)
        is_count = isinstance(value, int | np.integer) or (isinstance(value, float) and value.is_integer())
        if is_count and not isinstance(value, bool) and 0 <= value < 2**63:
            return Step(int(value), dotted(path), path[:2] != ("optimizer", "state"))
    return None


def _candidates(entry: Callable[[str], Any], from_accelerate: bool) -> Iterator[tuple[KeyPath, Any]]:
    with suppress(ValueError, TypeError):
        yield ("trainer_state", "global_step"), node_at(json.loads(entry("trainer_state")), ("global_step",))
    # Accelerate's `step` counts batches towards an accumulation, and its `iteration` counts saves.
    yield from (((key,), entry(key)) for key in _KEYS if not from_accelerate)
    yield from ((path, node_at(entry(path[0]), path[1:])) for path in _NESTED)
    for name, state in itertools.islice(children(node_at(entry("optimizer"), ("state",))), 1):
        yield ("optimizer", "state", name, "step"), node_at(state, ("step",))
    yield ("scheduler", "last_epoch"), node_at(entry("scheduler"), ("last_epoch",))
