"""The training step of a checkpoint, wherever its framework keeps it."""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.export.opened import Opened
from sharded_ckpt.formats.foreign import names

_KEYS = ("global_step", "global_steps", "step", "steps", "iteration", "iter_num")
_TRAINER_FILE = "trainer_state.json"
_MAX_TRAINER_BYTES = 2**30


class Step(NamedTuple):
    number: int
    found_in: str


def step_of(opened: Opened) -> Step | None:
    """None if the checkpoint does not say, or the part that does cannot be read."""
    with warnings.catch_warnings(action="ignore"):
        for found_in, value in _candidates(opened):
            if (number := _as_count(opened, value)) is not None:
                return Step(number, found_in)
    return None


def _candidates(opened: Opened) -> Iterator[tuple[str, Any]]:
    def entry(key: str) -> Any:
        with suppress(CheckpointError):
            return opened.tree([key]).get(key)
        return None

    entries = opened.source.entries()
    text: Any = entry("trainer_state") if "trainer_state" in entries else None
    if text is None and opened.kind.endswith("folder"):
        text = opened.checkpoint.folders[0].read(_TRAINER_FILE, _MAX_TRAINER_BYTES)
    with suppress(ValueError, TypeError):
        text = json.loads(text)
    yield "trainer_state.global_step", _at(text, "global_step")
    # Accelerate's `step` counts batches towards an accumulation, and its `iteration` counts saves.
    if not {"random", "step", "iteration"} <= set(entries) and opened.kind != "an Accelerate folder":
        yield from ((key, entry(key)) for key in _KEYS if key in entries)
    if "train" in entries:  # OLMo
        yield "train.global_step", _at(entry("train"), "global_step")
    if "state" in entries:  # Composer
        yield "state.timestamp.Timestamp.batch", _at(entry("state"), "timestamp", "Timestamp", "batch")
    optimizer = entry("optimizer")
    yield "optimizer.deepspeed.global_steps", _at(optimizer, "deepspeed", "global_steps")
    if names.is_optimizer(optimizer):
        for name, state in list(optimizer["state"].items())[:1]:
            yield f"optimizer.state.{name}.step", _at(state, "step")
    yield "scheduler.last_epoch", _at(entry("scheduler"), "last_epoch")


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _as_count(opened: Opened, value: Any) -> int | None:
    if names.is_tensor(value) and tuple(value.shape) in ((), (1,)):
        with suppress(CheckpointError):
            value = next(opened.pieces([value], lambda done, total: None)).data.item()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return int(value) if isinstance(value, int | np.integer) and not isinstance(value, bool) else None
