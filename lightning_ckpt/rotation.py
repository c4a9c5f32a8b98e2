"""`ModelCheckpoint`: its removals, links and reports wait for the commit, and all ranks follow rank 0's choices."""

import copy
import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_ckpt.shared_strategy import PathOfAllRanks
from lightning_ckpt.trainer_strategy import is_on
from sharded_ckpt.integration.checkpoints import saver
from sharded_ckpt.integration.patching import shadowed


def save(stock: Callable[..., None], callback: Any, trainer: Any, filepath: str) -> None:
    if not is_on(trainer):
        stock(callback, trainer, filepath)
        return

    # A logger may upload the checkpoint, so it is told after the commit, and of the callback as it is now.
    def later(report: Callable[[Any], None], _: Any) -> None:
        now = copy.copy(callback)
        now.best_k_models = dict(callback.best_k_models)
        saver.after_commit(lambda: report(now))

    with ExitStack() as stack:
        stack.enter_context(shadowed(trainer.strategy, _all_ranks_save=True, _saving_callback=callback))
        for logger in trainer.loggers if trainer.strategy._host.options.async_save else ():
            stack.enter_context(
                shadowed(logger, after_save_checkpoint=functools.partial(later, logger.after_save_checkpoint))
            )
        stock(callback, trainer, filepath)


def file_exists(stock: Callable[..., bool], callback: Any, filepath: str, trainer: Any) -> bool:
    if is_on(trainer):
        saver.settle()  # a file that is still being written has taken its name too
    return stock(callback, filepath, trainer)


def link(stock: Callable[..., None], trainer: Any, filepath: str, linkpath: str) -> None:
    if not is_on(trainer):
        stock(trainer, filepath, linkpath)
    elif os.path.abspath(filepath) != os.path.abspath(linkpath) and not trainer.strategy._handling_exception:
        trainer.strategy._host.link(filepath, linkpath)


def should_remove(stock: Callable[..., bool], callback: Any, trainer: Any, previous: str, current: str) -> bool:
    """Ranks disagree when a name or a ranking comes from a metric that is not synchronised."""
    decision = stock(callback, trainer, previous, current)
    if not is_on(trainer):
        return decision
    if "://" in previous:  # stock spares the checkpoint resumed from, and other runs' folders, only on a disk
        is_in_this_run = previous.startswith(f"{str(callback.dirpath).rstrip('/')}/")
        decision = decision and is_in_this_run and previous != str(trainer.ckpt_path).rstrip("/")
    # After an exception there is no knowing that the new checkpoint was written.
    return not trainer.strategy._handling_exception and bool(trainer.strategy.broadcast(decision))


def remove(stock: Callable[..., None], callback: Any, trainer: Any, filepath: str) -> None:
    if is_on(trainer):
        last, newest = callback.last_model_path, callback._last_checkpoint_saved
        if callback.save_last == "link" and last and newest and last != filepath:
            callback._link_checkpoint(trainer, newest, last)  # stock moves it afterwards, and a kill leaves it dangling
        filepath = PathOfAllRanks(filepath)
        filepath.kept = [each for each in (newest, last, *callback.best_k_models) if each and each != filepath]
        filepath.spared = vars(callback).setdefault("_sharded_ckpt_spared", [])
    stock(callback, trainer, filepath)
