"""`enable_jit_checkpoint`. Stock has each rank save at whichever hook follows its own SIGTERM, even in mid-step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import TrainerCallback

from sharded_ckpt.integration.checkpoints import HostCheckpoints, SavePoint


@contextmanager
def jit_checkpoint_at_one_step(trainer: Any, host: HostCheckpoints) -> Iterator[None]:
    callbacks = trainer.callback_handler.callbacks
    stock = next((each for each in callbacks if getattr(each, "jit_manager", None) is not None), None)
    if stock is None or trainer.args.world_size == 1:
        yield
        return
    ours = callbacks[callbacks.index(stock)] = _SaveAtOneStep(stock, SavePoint(host.given))
    try:
        yield
    finally:
        callbacks[callbacks.index(ours)] = stock


class _SaveAtOneStep(TrainerCallback):
    """Takes the place of stock's callback, and calls it at the end of a step that all ranks agree on."""

    def __init__(self, stock: Any, save_point: SavePoint) -> None:
        self._stock, self._save_point = stock, save_point

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_due(state)  # tells the others early, and is never the point

    on_pre_optimizer_step = on_step_begin

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._is_due(state):
            self._stock.on_step_end(args, state, control, **kwargs)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stock.on_train_end(args, state, control, **kwargs)

    def _is_due(self, state: Any) -> bool:
        return bool(self._stock.jit_manager.is_checkpoint_requested) and self._save_point.is_here((state.global_step,))
