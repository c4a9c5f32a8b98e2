"""The steps of Lightning's training loops that a resume takes part in."""

import sys
from collections.abc import Callable
from typing import Any

from lightning_ckpt import batch_size, signals
from lightning_ckpt.fit_progress import PROGRESS
from lightning_ckpt.fit_resume import FitResume
from lightning_ckpt.resuming import path_to_resume_from
from lightning_ckpt.train_loaders import TrainLoaders
from lightning_ckpt.trainer_strategy import is_on
from sharded_ckpt.integration.checkpoints import saver
from sharded_ckpt.integration.state import GlobalStreams


def _resume_of(loop: Any) -> FitResume | None:
    return loop.trainer.strategy._fit_resume if is_on(loop.trainer) else None


def loaders_made(stock: Callable[[Any], None], fit_loop: Any) -> None:
    """Lightning is about to start on them."""
    if not is_on(trainer := fit_loop.trainer):
        stock(fit_loop)
        return
    loaders, resume = TrainLoaders(fit_loop), _resume_of(fit_loop)
    if trainer.strategy._host.options.keep_batch_size and (saved_batch := _saved_batch(trainer, resume)):
        batch_size.keep(trainer, loaders, saved_batch)
    if resume is not None:
        loaders.is_held, loaders.resumed_progress = resume.holds_loaders, resume.saved
        return
    if fit_loop.restarting and fit_loop._combined_loader_states_to_load:
        for loader in fit_loop._combined_loader.flattened:
            # Stock starts a stateful loader before it tells the sampler the epoch.
            sys.modules[type(fit_loop).__module__]._set_sampler_epoch(loader, fit_loop.epoch_progress.current.processed)
    stock(fit_loop)


def _saved_batch(trainer: Any, resume: FitResume | None) -> int | None:
    if resume is not None:
        return resume.saved.global_batch if resume.saved is not None and resume.holds_loaders else None
    # A sharded strategy opens its checkpoint after `configure_optimizers`, which may ask how many steps there will be.
    if not (path := path_to_resume_from(trainer)):
        return None
    opened = trainer.strategy._resume_from(path, trainer.strategy._weights_only, [PROGRESS])
    opened.checkpoint.release()
    batch: int | None = opened.tree.get(PROGRESS, {}).get("global_batch")
    return batch


def reset_counts(stock: Callable[[Any], None], loop: Any) -> None:
    if (resume := _resume_of(loop)) is None or not resume.keeps_batch_counts:
        stock(loop)


def start_epoch(stock: Callable[[Any, Any], None], loop: Any, data_fetcher: Any) -> None:
    if is_on(loop.trainer) and loop.trainer.strategy._frozen_parts is not None:
        loop.trainer.strategy._frozen_parts.update(
            {}
        )  # for a save after an exception, which cannot trust what it finds
    if (resume := _resume_of(loop)) is None:
        stock(loop, data_fetcher)
    else:
        resume.start_epoch(stock, data_fetcher)


def validates_now(stock: Callable[..., bool], loop: Any, *args: Any, **kwargs: Any) -> bool:
    is_due = ((resume := _resume_of(loop)) is None or not resume.has_validated_here()) and stock(loop, *args, **kwargs)
    if is_due and is_on(loop.trainer) and not loop.trainer.validating:
        loop.trainer.strategy._streams_before_validation = GlobalStreams().state_dict()
    return is_due


def start_validation(stock: Callable[[Any], None], loop: Any) -> None:
    saver.wait_until_copied()  # its hooks may swap weights
    if is_on(trainer := loop.trainer) and trainer.validating and trainer.strategy._safe_points is not None:
        trainer.strategy._safe_points.start_validation(lambda: stock(loop))
    else:
        stock(loop)


def end_epoch(stock: Callable[[Any], None], fit_loop: Any) -> None:
    if is_on(fit_loop.trainer):
        signals.share(fit_loop.trainer)  # there may be no next batch
    if (resume := _resume_of(fit_loop)) is None:
        stock(fit_loop)
    else:
        resume.end_epoch(stock)
        fit_loop.trainer.strategy._fit_resume = None
