"""SLURM's signal. It finds each rank at another point of a step, so stock's handler runs later, where all agree."""

import importlib
from collections.abc import Callable
from typing import Any

from lightning_ckpt.trainer_strategy import is_on, will_requeue


def on_signal(stock: Callable[..., None], connector: Any, *args: Any) -> None:
    trainer = connector.trainer
    if not is_on(trainer) or trainer.state.fn != "fit" or not will_requeue(trainer):
        stock(connector, *args)  # no weight is changing
        return
    strategy = trainer.strategy
    if strategy._requeue is not None:
        return

    def requeue_if_due(*_: Any) -> None:
        # Gradients are not saved, so the middle of an accumulation is no place for it.
        if (
            strategy._requeue is not requeue
            or strategy._save_point is None
            or (trainer.training and trainer.fit_loop._should_accumulate())
        ):
            return
        if strategy._save_point.is_here(_position(trainer)):
            strategy._requeue()

    def requeue() -> None:
        strategy._requeue = None
        trainer.callbacks.remove(callback)
        stock(connector, *args)

    callbacks = importlib.import_module(
        type(connector).__module__.replace("trainer.connectors.signal_connector", "callbacks")
    )
    callback = callbacks.LambdaCallback(on_train_batch_end=requeue_if_due, on_validation_batch_end=requeue_if_due)
    strategy._requeue = requeue
    if strategy._save_point is not None:
        strategy._save_point.is_here(_position(trainer))
    trainer.callbacks.append(callback)


def _position(trainer: Any) -> tuple[int, int]:
    loop = trainer.fit_loop.epoch_loop
    return loop.batch_progress.total.processed, loop.val_loop.batch_progress.total.processed
