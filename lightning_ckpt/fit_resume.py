"""Takes a Trainer's loops to where the saved run was, and lets them finish what that run still had to do.

Lightning guesses at a restart from its counters, and skips validations, epoch ends and scheduler steps. Here the
counters are made those of a run between two batches or two epochs, so that its loops run as if never interrupted.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import msgspec

from lightning_ckpt import batch_size, epoch_metrics
from lightning_ckpt.fit_progress import PROGRESS, RANDOM, SHUFFLES, VALIDATION_DUE, FitProgress, counters_of
from lightning_ckpt.loader_resume import LoaderResume
from lightning_ckpt.train_loaders import TrainLoaders, loaders_of
from sharded_ckpt import CheckpointError
from sharded_ckpt.integration.checkpoints import HostCheckpoints, warn
from sharded_ckpt.integration.data import describe_change, global_streams_kept, set_deepspeed_accumulation
from sharded_ckpt.integration.patching import shadowed
from sharded_ckpt.integration.state import GlobalStreams


class FitResume:
    """Lives from the opening of one of our checkpoints until the end of the first epoch after it."""

    def __init__(self, trainer: Any, entries: dict[str, Any], host: HostCheckpoints) -> None:
        self._trainer, self._entries, self._host = trainer, entries, host
        self.saved = msgspec.convert(entries[PROGRESS], FitProgress) if PROGRESS in entries else None
        self.holds_loaders, self.is_in_epoch, self.is_ready_to_train = True, False, False
        self.schedulers_as_built: list[Any] = []
        self._has_begun = self._has_batches_left = self._has_reported = self._stock_restarts = False
        self._batch_end_is_due, self._validation_is_due = False, bool(entries.get(VALIDATION_DUE))
        self._validated_until = 0  # the count of batches up to which the saved run had validated
        self._totals: epoch_metrics.RestoredTotals | None = None
        self._loaders: LoaderResume | None = None

    @property
    def totals_not_yet_logged(self) -> dict[str, Any]:
        return {} if self._totals is None else self._totals.waiting

    def settle_counters(self) -> bool:
        """Call once Lightning has loaded them. False if a hook has removed or changed them, and so takes over."""
        fit_loop, saved = self._trainer.fit_loop, self.saved
        loop, epochs = fit_loop.epoch_loop, fit_loop.epoch_progress.current
        if not self.holds_loaders:  # this is a later load, by a Tuner's callback
            return False
        if not fit_loop._loaded_from_state_dict or (saved is not None and saved.counters != counters_of(fit_loop)):
            self._restore_streams()
            return False
        batches, self._stock_restarts = loop.batch_progress, fit_loop.restarting
        self.is_in_epoch = epochs.started > epochs.processed or (saved is not None and saved.was_stopped)
        is_at_end = batches.is_last_batch and batches.current.ready == batches.current.processed
        self._has_batches_left = self.is_in_epoch and not is_at_end if saved is None else saved.in_epoch
        self._batch_end_is_due = (
            saved.batch_end_is_due if saved else batches.current.completed < batches.current.processed
        )
        if saved is not None and not self.is_in_epoch and epochs.completed < epochs.processed:
            self._step_plateau_schedulers(saved)
        again = batches.current.processed - saved.batches if saved is not None and saved.in_epoch else 0
        if again:
            self._validated_until = batches.total.processed - self._validation_is_due
            self._batch_end_is_due = self._validation_is_due = False
        _set(batches.total, batches.total.processed - again)
        _set(batches.current, batches.current.processed - again)
        batches.is_last_batch = not self._has_batches_left
        self._set_epoch(epochs.processed - (saved is not None and saved.was_stopped))
        self._restore_streams()
        self.is_ready_to_train = True
        return True

    def change_of_batch(self) -> list[str]:
        """A sentence, if there is a change that has not been reported yet."""
        loaders = loaders_of(self._trainer.fit_loop._combined_loader)
        if self.saved is None or loaders is None or self._has_reported:
            return []
        before, now = self.saved.global_batch, loaders.samples_per_step * self._trainer.accumulate_grad_batches
        self._has_reported = True
        return [f"{describe_change(before, now)}, which keep_batch_size=True would prevent"] * (before != now)

    def start_training(self) -> None:
        """Call after the script's `on_train_start`, by when the loaders are made and the sanity check has run."""
        trainer, fit_loop, saved = self._trainer, self._trainer.fit_loop, self.saved
        if self.is_in_epoch:
            for callback in batch_size.accumulation_schedulers(trainer):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)
        loaders = loaders_of(fit_loop._combined_loader)
        assert loaders is not None
        self._loaders = LoaderResume(fit_loop, loaders, self._host, is_branch=RANDOM not in self._entries)
        self._loaders.load_own_states(self._stock_restarts, self._has_batches_left)
        if saved is None:
            self._loaders.position_from_format_1(self._entries.get(SHUFFLES) or {}, self._has_batches_left)
        else:
            self._start_from(saved, loaders, self._loaders)
        self.holds_loaders = loaders.is_held = self.is_ready_to_train = False
        if self._validation_is_due:
            trainer.validating = True
            fit_loop.epoch_loop.val_loop.setup_data()
            trainer.training = True
        self._restore_streams()

    def _start_from(self, saved: FitProgress, loaders: TrainLoaders, resume: LoaderResume) -> None:
        trainer, fit_loop = self._trainer, self._trainer.fit_loop
        loop, accumulation = fit_loop.epoch_loop, trainer.accumulate_grad_batches
        for note in self.change_of_batch() * trainer.is_global_zero:
            warn(f"Not everything could carry over: {note}.")
        if self._host.options.keep_batch_size:
            set_deepspeed_accumulation(trainer.strategy.model, accumulation)
        batch_size.rescale_schedules(trainer, self.schedulers_as_built, saved, loaders.samples_per_step * accumulation)
        epoch_metrics.restore_values(trainer, saved.metrics)
        trainer.strategy._frozen_parts.restore(saved.unfrozen)
        for callback in trainer.checkpoint_callbacks:
            if callback.state_key in saved.saved_by:
                callback._last_global_step_saved = trainer.global_step
        if trainer.reload_dataloaders_every_n_epochs:
            fit_loop._last_train_dl_reload_epoch = saved.last_reload
        if not batch_size.accumulation_schedulers(trainer):
            _set(loop.batch_progress.total, loop.batch_progress.total.processed * accumulation // saved.accumulation)
        if (done := resume.position(saved)) is None:  # a stopped run goes on with other data, in the next epoch
            self.is_in_epoch = self._has_batches_left = False
            self._set_epoch(fit_loop.epoch_progress.current.processed + 1)
            fit_loop.update_restart_stage()
        elif self.is_in_epoch:
            self._totals = epoch_metrics.RestoredTotals(trainer, saved.totals if done else {})
            self._go_to_batch(done)

    def _go_to_batch(self, done: int) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        if not done and (repeated := loop.batch_progress.current.processed // trainer.accumulate_grad_batches):
            for config in trainer.lr_scheduler_configs:  # OneCycleLR raises if it is stepped beyond its length
                if config.interval == "step" and hasattr(config.scheduler, "total_steps"):
                    config.scheduler.total_steps += repeated
        _set(loop.batch_progress.current, done)
        if self._has_batches_left and done >= trainer.num_training_batches:  # what is left is dropped at this size
            self._has_batches_left, loop.batch_progress.is_last_batch = False, True
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
            self._batch_end_is_due, self._validation_is_due = True, loop._should_check_val_epoch()

    @property
    def keeps_batch_counts(self) -> bool:
        return self.is_in_epoch and not self._has_begun and self.saved is not None

    def start_epoch(self, stock: Callable[[Any, Any], None], fetcher: Any) -> None:
        fit_loop = self._trainer.fit_loop
        loop, self._has_begun = fit_loop.epoch_loop, True
        if not self.is_in_epoch or self._has_batches_left:
            # The first epoch's iterator is made as training is set up, which was before the save.
            with global_streams_kept() if not (self.is_in_epoch or self._trainer.current_epoch) else nullcontext():
                assert self._loaders is not None
                self._loaders.start(fetcher)
        stock(loop, fetcher)
        loop._restarting = loop.val_loop._restarting = False
        if self.is_in_epoch and self._batch_end_is_due:
            self._trainer.strategy._streams_before_validation = GlobalStreams().state_dict()
            with shadowed(loop, _should_check_val_fx=lambda _: self._validation_is_due):
                loop.on_advance_end(fetcher)

    def has_validated_here(self) -> bool:
        """In the middle of an accumulation that is being trained on again."""
        return bool(self._trainer.fit_loop.epoch_loop.batch_progress.total.processed <= self._validated_until)

    def end_epoch(self, stock: Callable[[Any], None]) -> None:
        fit_loop, epoch = self._trainer.fit_loop, self._trainer.fit_loop.epoch_progress.current.processed
        fit_loop._restarting = False  # or Lightning would not step the plateau schedulers
        try:
            with nullcontext() if self._totals is None else self._totals.at_epoch_end():
                stock(fit_loop)
        except Exception as error:
            if not self.is_in_epoch or self._has_batches_left or isinstance(error, CheckpointError | OSError):
                raise
            # A hook may count on something that it collects from each batch, and that no checkpoint holds.
            warn(f"The end of the saved epoch was cut short, since a hook failed with no batch before it: {error!r}")
            fit_loop.epoch_loop._results.reset()
            self.is_in_epoch = False
            self._set_epoch(epoch + 1)

    def close(self) -> None:
        if self._totals is not None:
            self._totals.close()

    def _step_plateau_schedulers(self, saved: FitProgress) -> None:
        """They are stepped just after an epoch's checkpoint."""
        configs, loop = self._trainer.lr_scheduler_configs, self._trainer.fit_loop.epoch_loop
        if all(each.monitor in saved.metrics for each in configs if each.reduce_on_plateau):
            epoch_metrics.restore_values(self._trainer, saved.metrics)
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)

    def _set_epoch(self, epoch: int) -> None:
        fit_loop = self._trainer.fit_loop
        for counts in (fit_loop.epoch_progress.current, fit_loop.epoch_progress.total):
            _set(counts, epoch)
            counts.ready = counts.started = epoch + self.is_in_epoch
        fit_loop._restarting = fit_loop.epoch_loop._restarting = self.is_in_epoch
        fit_loop.epoch_loop.val_loop._restarting = False
        if not self.is_in_epoch:
            fit_loop.epoch_loop.batch_progress.reset_on_run()

    def _restore_streams(self) -> None:
        if RANDOM in self._entries:
            GlobalStreams().load_state_dict(self._entries[RANDOM])


def _set(counts: Any, value: int) -> None:
    counts.ready = counts.started = counts.processed = counts.completed = value
