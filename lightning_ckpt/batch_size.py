"""`keep_batch_size`, and what else follows when an epoch has another number of steps than it had."""

import math
from typing import Any

from lightning_ckpt.fit_progress import FitProgress
from lightning_ckpt.train_loaders import TrainLoaders
from sharded_ckpt.integration.data import accumulation_for, cannot_keep, length_of, rescaled


def keep(trainer: Any, loaders: TrainLoaders, saved_batch: int) -> None:
    """Call once the loaders are made, and before Lightning works out its intervals."""
    before, now = trainer.accumulate_grad_batches, accumulation_for(saved_batch, loaders.samples_per_step)
    if before == now:
        return
    if not trainer.lightning_module.automatic_optimization:
        raise cannot_keep(saved_batch, "under manual optimization the script does its own accumulation")
    if accumulation_schedulers(trainer):
        raise cannot_keep(saved_batch, "a GradientAccumulationScheduler sets the accumulation")
    # These count batches, and have to stay the same number of steps.
    for name in ("val_check_interval", "limit_train_batches"):
        if type(batches := getattr(trainer, name)) is int:
            if batches * now % before:
                raise cannot_keep(saved_batch, f"{name}={batches} would be {batches * now / before:g} batches")
            setattr(trainer, name, batches * now // before)
    if type(limit := trainer.limit_train_batches) is int:
        combined = trainer.fit_loop._combined_loader
        combined.limits = [min(limit, length_of(each) or limit) for each in combined.flattened]
    trainer.accumulate_grad_batches = now


def accumulation_schedulers(trainer: Any) -> list[Any]:
    return [each for each in trainer.callbacks if hasattr(each, "going_to_accumulate_grad_batches")]


def rescale_schedules(trainer: Any, built: list[Any], saved: FitProgress, global_batch: int) -> None:
    ratios = [saved.global_batch / global_batch]
    if saved.batches_per_epoch and global_batch != saved.global_batch and trainer.num_training_batches != math.inf:
        steps = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        ratios.insert(0, steps / math.ceil(saved.batches_per_epoch / saved.accumulation))
    for config, each, shape in zip(trainer.lr_scheduler_configs, built, saved.schedules, strict=False):
        state = config.scheduler.state_dict()
        if (changed := rescaled(each, state, ratios, shape)) is not state:
            config.scheduler.load_state_dict(changed)
