"""Lightning's own signals. One finds each rank at another point of a step, so it takes effect where all agree."""

import importlib
import signal
import time
from collections.abc import Callable
from typing import Any

from lightning_ckpt.safe_points import largest_of_ranks
from lightning_ckpt.trainer_strategy import is_on, will_requeue

# A rank's own signal may come just after it has answered a peer's.
_SAME_SIGNAL_SECONDS = 10.0


def on_sigterm(stock: Callable[..., None], connector: Any, number: int, *args: Any) -> None:
    """Stock starts a collective in this handler, which its peers mistake for the one that they are in."""
    trainer = connector.trainer
    if not is_on(trainer) or trainer.state.fn != "fit" or trainer.world_size == 1:
        stock(connector, number, *args)
        return
    strategy = trainer.strategy
    if not strategy._has_sigterm and strategy.launcher is not None:
        strategy.launcher.kill(number)
    strategy._has_sigterm = True


def before_a_batch(stock: Callable[[Any], None], loop: Any) -> None:
    """In place of stock's collective, which passes on only rank 0's SIGTERM."""
    share(loop.trainer) if is_on(loop.trainer) else stock(loop)


def share(trainer: Any) -> None:
    """Every rank now has the signals that any had. After SIGTERM, stock stops them all at the end of the batch."""
    strategy, connector = trainer.strategy, trainer._signal_connector
    has_sigterm = strategy._has_sigterm or connector.received_sigterm
    any_sigterm, any_requeue = largest_of_ranks(trainer, [has_sigterm, strategy._requeue is not None])
    if any_sigterm:
        connector.received_sigterm = True
    if any_requeue:
        connector._slurm_sigusr_handler_fn(signal.SIGUSR1, None)


def on_requeue_signal(stock: Callable[..., None], connector: Any, *args: Any) -> None:
    trainer = connector.trainer
    if not is_on(trainer) or trainer.state.fn != "fit" or not will_requeue(trainer):
        stock(connector, *args)  # no weight is changing
        return
    strategy = trainer.strategy
    if strategy._requeue is not None or time.monotonic() < strategy._requeued_at + _SAME_SIGNAL_SECONDS:
        return

    def requeue_if_due(*_: Any) -> None:
        points = strategy._safe_points
        is_safe = strategy._requeue is requeue and points is not None and points.is_here()
        if is_safe and strategy._save_point.is_here(points.position):
            requeue()

    def requeue() -> None:
        trainer.callbacks.remove(callback)
        try:
            stock(connector, *args)
        finally:
            strategy._requeued_at, strategy._requeue = time.monotonic(), None

    callbacks = importlib.import_module(
        type(connector).__module__.replace("trainer.connectors.signal_connector", "callbacks")
    )
    callback = callbacks.LambdaCallback(on_train_batch_end=requeue_if_due, on_validation_batch_end=requeue_if_due)
    strategy._requeue = requeue
    if strategy._save_point is not None:
        strategy._save_point.is_here(strategy._safe_points.position)
    trainer.callbacks.append(callback)
