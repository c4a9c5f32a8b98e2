"""The global batch and the schedules, when `load_state` meets another number of processes or another batch size.

Accelerate steps a scheduler once for each process, so many scripts multiply its length by the number of processes.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

from accelerate_ckpt.loaders import PreparedLoader, SavedLoader, Training
from sharded_ckpt.integration.data import (
    accumulation_for,
    cannot_keep,
    describe_change,
    length_of,
    rescaled,
    set_deepspeed_accumulation,
    shape_of,
)
from sharded_ckpt.integration.patching import shadowed

_STEPS = "_steps_per_update"  # on a prepared scheduler whose pace we keep


def capture(accelerator: Any, training: Training) -> dict[str, Any]:
    schedulers = [
        {"shape": shape_of(getattr(each, "scheduler", each)), "steps": getattr(each, _STEPS, accelerator.num_processes)}
        for each in accelerator._schedulers
    ]
    accumulation = accelerator.gradient_accumulation_steps
    return {"accumulation": accumulation, "uses_accumulate": training.uses_accumulate, "schedulers": schedulers}


class Pace:
    """Made before anything is changed, since `keep_batch_size` may be impossible."""

    def __init__(
        self,
        accelerator: Any,
        saved: Mapping[str, Any],
        saved_processes: int,
        loader: tuple[PreparedLoader, SavedLoader] | None,
        *,
        keeps_batch: bool,
    ) -> None:
        self._accelerator, self._saved, self._saved_processes = accelerator, saved, saved_processes
        self._accumulation = own = accelerator.gradient_accumulation_steps
        before = saved.get("accumulation", own)
        # With no loader to ask, each process is taken to have the batch size that it had.
        self._batch_before = before * (saved_processes if loader is None else loader[1].samples_per_step)
        samples_per_step = accelerator.num_processes if loader is None else loader[0].samples_per_step
        self._keeps_batch = keeps_batch and bool(saved)
        if self._keeps_batch:
            self._accumulation = accumulation_for(self._batch_before, samples_per_step)
            if self._accumulation != own and not saved["uses_accumulate"]:
                raise cannot_keep(self._batch_before, "the script does not train inside `accelerator.accumulate`")
        batch = samples_per_step * self._accumulation
        is_news = loader is not None and batch != self._batch_before
        self.notes = [
            f"{describe_change(self._batch_before, batch)}, which keep_batch_size=True would prevent"
        ] * is_news
        self._step_ratios = [self._batch_before / batch]
        if is_news and loader is not None and loader[1].length and (length := length_of(loader[0].loader)):
            self._step_ratios.insert(0, math.ceil(length / self._accumulation) / math.ceil(loader[1].length / before))
        self._paced: list[tuple[Any, int]] = []

    def rescaled(self, index: int, stored: Any) -> Any:
        accelerator, prepared = self._accelerator, self._accelerator._schedulers[index]
        saved, live = dict(enumerate(self._saved.get("schedulers", ()))).get(index, {}), prepared.scheduler
        steps, shape = saved.get("steps", self._saved_processes), saved.get("shape")
        is_per_process = getattr(prepared, "step_with_optimizer", False) and not getattr(
            prepared, "split_batches", True
        )
        more = accelerator.num_processes / steps if is_per_process else 1
        ratios = [more, *(each * factor for each in self._step_ratios if self._saved for factor in (1, more))]
        state = rescaled(live, stored, ratios, shape)
        if self._keeps_batch and state is stored and more != 1:
            self._paced.append((prepared, steps))
        shorter = self._accumulation / accelerator.gradient_accumulation_steps
        if shape and not is_per_process and rescaled(live, stored, [shorter], shape) is not stored:
            raise cannot_keep(
                self._batch_before, "the schedule's length was worked out from the script's own accumulation"
            )
        return state

    def apply(self) -> None:
        accelerator = self._accelerator
        for prepared, steps in self._paced:
            vars(prepared).update({_STEPS: steps, "step": functools.partial(_step_as_before, prepared, steps)})
        if self._accumulation != self._saved.get("accumulation", self._accumulation) and self._keeps_batch:
            accelerator.step = 0
        if self._accumulation == accelerator.gradient_accumulation_steps:
            return
        accelerator.gradient_accumulation_steps = self._accumulation
        for model in accelerator._models:
            set_deepspeed_accumulation(model, self._accumulation)


def _step_as_before(prepared: Any, steps: int, *args: Any, **kwargs: Any) -> None:
    """The schedule has the length that it had, so each update advances it as far as it did."""
    with shadowed(prepared, split_batches=True):
        for _ in range(steps if prepared.gradient_state.sync_gradients else 1):
            if prepared.scheduler._step_count <= getattr(prepared.scheduler, "total_steps", math.inf):
                type(prepared).step(prepared, *args, **kwargs)
