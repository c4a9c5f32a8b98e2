"""The ends of batches at which every rank can make a save that the script did not ask for."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from sharded_ckpt.integration.state import sample_of


class SafePoints:
    """Lives while one call of `fit` trains."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = weakref.proxy(trainer)
        self._validation_has_some = False
        self._own_steps = 0  # of optimizers that the module took from under Lightning
        self._steps_before_batch = self._steps()
        own = [] if trainer.lightning_module.automatic_optimization else trainer.optimizers
        self._hooks = [
            each.register_step_post_hook(self._count) for each in own if hasattr(each, "_optimizer_step_post_hooks")
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        """A hook may copy the trainer. The copy takes no part in this run."""
        return type(None), ()

    @property
    def position(self) -> tuple[int, int]:
        """It grows, and at a safe point is the same on every rank."""
        loop = self._trainer.fit_loop.epoch_loop
        validated = loop.val_loop.batch_progress.current.processed if self._trainer.validating else 0
        return loop.batch_progress.total.processed, validated

    def is_here(self) -> bool:
        """Call at the end of a batch. Gradients are not saved, so the middle of an accumulation is none."""
        trainer = self._trainer
        if not (trainer.training or (trainer.validating and self._validation_has_some)):
            return False
        if trainer.lightning_module.automatic_optimization:
            return not trainer.fit_loop._should_accumulate()
        return not trainer.optimizers or self._steps() != self._steps_before_batch

    def start_batch(self) -> None:
        self._steps_before_batch = self._steps()

    def start_validation(self, call_hooks: Callable[[], None]) -> None:
        """It has none if a hook swaps in other weights, such as an average, or if ranks have unequal shares."""
        trainer = self._trainer
        before = sample_of(trainer.lightning_module.parameters())
        call_hooks()
        is_swapped = sample_of(trainer.lightning_module.parameters()) != before
        count = float(sum(trainer.num_val_batches))
        most, least, any_swapped = largest_of_ranks(trainer, [count, -count, is_swapped])
        self._validation_has_some = not any_swapped and (trainer.world_size == 1 or most == -least < float("inf"))

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _steps(self) -> tuple[int, int]:
        return self._trainer.global_step, self._own_steps

    def _count(self, *_: object) -> None:
        self._own_steps += 1


def largest_of_ranks(trainer: Any, values: list[float]) -> list[float]:
    if trainer.world_size == 1 or not torch.distributed.is_initialized():
        return values
    tensor = torch.tensor(values, dtype=torch.float32, device=trainer.strategy.root_device)
    torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX)
    return tensor.tolist()
