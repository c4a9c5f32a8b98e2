"""What stock's checkpoint lacks for an exact resume: how far `fit` had come, and the random streams."""

import os
from typing import Any

import msgspec

from lightning_ckpt import epoch_metrics
from lightning_ckpt.train_loaders import LoadersAt, loaders_of
from sharded_ckpt.integration.checkpoints import HostCheckpoints, warn
from sharded_ckpt.integration.data import DATA_POSITION, Position, shape_of
from sharded_ckpt.integration.state import GlobalStreams, is_random_state

RANDOM, PROGRESS, VALIDATION_DUE = "random", DATA_POSITION, "validation_due"
SHUFFLES = "shuffles"  # of format 1: by loader, its generator at the epoch's start and at the save
_SEED, _SEED_VARIABLE = "seed", "PL_GLOBAL_SEED"


class FitProgress(msgspec.Struct):
    counters: tuple[int, int]  # Lightning's own epochs and batches, to notice a hook that resets them
    accumulation: int
    global_batch: int
    batches_per_epoch: int | None
    batches: int  # of this epoch, up to the last optimizer step
    in_epoch: bool  # some of its batches are left
    was_stopped: bool  # by a limit or a callback, after which Lightning counts the epoch as done
    batch_end_is_due: bool  # validation and the like come after a batch's checkpoint
    positions: list[dict[str, Any]]
    cycled: list[bool]
    prefetch_streams: dict[str, Any]
    last_reload: float
    saved_by: list[str]  # the callbacks that have saved at this step
    schedules: list[Any]
    unfrozen: dict[str, bool]
    metrics: dict[str, Any]
    totals: dict[str, Any]

    def loader_positions(self) -> list[Position]:
        return list(map(Position.from_stored, self.positions))


def capture(trainer: Any) -> dict[str, Any]:
    streams, fit_loop = GlobalStreams().state_dict(), trainer.fit_loop
    batches = fit_loop.epoch_loop.batch_progress.current
    at_batch_end = trainer.training and batches.completed < batches.processed
    in_validation = trainer.validating and trainer.state.fn == "fit"
    due = (at_batch_end and _validation_follows(fit_loop.epoch_loop)) or (
        in_validation and trainer.lightning_module._current_fx_name != "on_validation_end"
    )
    if due and in_validation and trainer.strategy._streams_before_validation is not None:
        streams = trainer.strategy._streams_before_validation
    if trainer.is_global_zero:
        streams[_SEED] = os.environ.get(_SEED_VARIABLE)
    entries = {RANDOM: streams, VALIDATION_DUE: due}
    if loaders_of(fit_loop._combined_loader) is not None:
        entries[PROGRESS] = msgspec.structs.asdict(_progress_of(trainer, at_batch_end or in_validation))
    return entries


def _progress_of(trainer: Any, batch_end_is_due: bool) -> FitProgress:
    fit_loop, strategy = trainer.fit_loop, trainer.strategy
    loop, epochs, loaders = fit_loop.epoch_loop, fit_loop.epoch_progress.current, loaders_of(fit_loop._combined_loader)
    assert loaders is not None
    if loaders.is_held and isinstance(resumed := loaders.resumed_progress, FitProgress):  # nothing has happened since
        return msgspec.structs.replace(resumed, counters=counters_of(fit_loop), was_stopped=False)
    batches, accumulation = loop.batch_progress.current, trainer.accumulate_grad_batches
    is_at_end = loop._num_ready_batches_reached() and batches.ready == batches.processed
    has_limit = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
    was_stopped = epochs.started <= epochs.processed and has_limit and batches.processed > 0 and not is_at_end
    in_epoch = was_stopped or (epochs.started > epochs.processed and not is_at_end)
    if not in_epoch:
        at = LoadersAt(batches.processed, [each.position_between_epochs() for each in loaders.trackers], [], {})
    elif strategy._takes_batches_itself:
        at = loaders.after(None)._replace(batches=batches.processed)
    else:
        # Gradients are not saved, so the batches since the last step have to be trained on again.
        unapplied = getattr(strategy.model, "micro_steps", batches.processed) % accumulation
        at = loaders.after(batches.processed if any(loaders.has_own_place) else max(0, batches.processed - unapplied))
    if strategy._frozen_parts is not None and trainer.state.fn == "fit" and trainer.state.status == "running":
        strategy._frozen_parts.update(loop.val_loop._module_mode.mode if trainer.validating else {})
    waiting = {} if strategy._fit_resume is None else strategy._fit_resume.totals_not_yet_logged
    has_totals = epochs.started > epochs.processed or was_stopped
    return FitProgress(
        counters=counters_of(fit_loop),
        accumulation=accumulation,
        global_batch=loaders.samples_per_step * accumulation,
        batches_per_epoch=None if fit_loop.max_batches == float("inf") else int(fit_loop.max_batches),
        batches=at.batches,
        in_epoch=in_epoch,
        was_stopped=was_stopped,
        batch_end_is_due=batch_end_is_due,
        positions=[each.stored() for each in at.positions],
        cycled=at.cycled,
        prefetch_streams=at.prefetch_streams,
        last_reload=float(fit_loop._last_train_dl_reload_epoch),
        saved_by=[each.state_key for each in trainer.checkpoint_callbacks if _has_saved(each, trainer)],
        schedules=[shape_of(each.scheduler) for each in trainer.lr_scheduler_configs],
        unfrozen={} if strategy._frozen_parts is None else strategy._frozen_parts.changes,
        metrics=epoch_metrics.latest_values(trainer),
        totals=waiting | epoch_metrics.running_totals(trainer) if has_totals else {},
    )


def counters_of(fit_loop: Any) -> tuple[int, int]:
    return fit_loop.epoch_progress.current.processed, fit_loop.epoch_loop.batch_progress.total.ready


def take_entries(checkpoint: dict[str, Any], host: HostCheckpoints) -> dict[str, Any]:
    """Removes ours. A run that `seed_everything` gave another seed is a branch, with no streams."""
    keys = (RANDOM, PROGRESS, SHUFFLES, VALIDATION_DUE) if is_random_state(checkpoint.get(RANDOM)) else ()
    entries = {key: checkpoint.pop(key) for key in keys if key in checkpoint}

    def is_branch(reports: list[tuple[str | None, str | None]]) -> bool:
        if (now := reports[0][0]) in (None, then := reports[0][1]):
            return False
        warn(f"The seed is {now}, and was {then} in the saved run, so the saved random streams are not restored.")
        return True

    seed = os.environ.get(_SEED_VARIABLE)
    if host.decide("compare seeds", (seed, entries.get(RANDOM, {}).get(_SEED, seed)), is_branch):
        return {key: entries[key] for key in (PROGRESS, VALIDATION_DUE) if key in entries and PROGRESS in entries}
    return entries


def _has_saved(callback: Any, trainer: Any) -> bool:
    is_saving = callback is trainer.strategy._saving_callback
    return is_saving or getattr(callback, "_last_global_step_saved", None) == trainer.global_step


def _validation_follows(loop: Any) -> bool:
    # Validation by the clock is not repeatable anyway.
    by_time = getattr(loop.trainer, "_val_check_time_interval", None) is not None
    return not by_time and bool(loop._should_check_val_fx(loop.trainer.fit_loop._data_fetcher))
