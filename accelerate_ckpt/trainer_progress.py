"""A Trainer's place in its data and its schedule.

Trainer works out the epoch, the batches to skip and the last step from `global_step` and the present steps per epoch,
which is wrong once those have changed. It is shown the step from which it works out the right ones.
"""

import functools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import msgspec

from accelerate_ckpt import loader_entries
from accelerate_ckpt.loaders import PreparedLoader, SavedLoader, prepared_of
from sharded_ckpt.integration.checkpoints import HostCheckpoints, warn
from sharded_ckpt.integration.data import (
    DATA_POSITION,
    accumulation_for,
    as_built,
    cannot_resume,
    describe_change,
    length_of,
    rescaled,
    shape_of,
)
from sharded_ckpt.integration.patching import preceded, shadowed

PROGRESS = DATA_POSITION

_OTHER_DATA = (
    "The data has changed since the checkpoint was saved, so its place in the epoch no longer applies. Trainer goes on "
    "by its count of steps, which may repeat or skip samples. Set ignore_data_skip=True to begin that epoch afresh."
)


class SavedRun(msgspec.Struct):
    step: int
    last_step: int
    epoch: float
    steps_per_epoch: int
    accumulation: int
    global_batch: int
    schedule_length: int  # not `last_step` after a change of size
    schedule_shape: list[Any]
    loader: SavedLoader | None = None
    epoch_end_is_due: bool = False  # it was saved at an epoch's last step, before the evaluation that follows


class TrainerProgress:
    """Lives for one call of `train`."""

    def __init__(self, trainer: Any, host: HostCheckpoints) -> None:
        self._trainer, self._host = trainer, host
        self._saved: SavedRun | None = None
        self._prepared: PreparedLoader | None = None
        self._steps_per_epoch = self._schedule_length = 0
        self._shown_step: int | None = None
        self._last_step = self._epochs = 0
        self._scheduler_as_built: Any = None
        self._is_shown = False
        self._last_epoch_end = 0  # as a step
        self._uncounted = 0.0  # the part of the resumed epoch that is done, but is less than a step
        self._before_next_epoch: Callable[[], None] | None = None

    def capture(self) -> dict[str, Any]:
        trainer, state = self._trainer, self._trainer.state
        if not self._steps_per_epoch:  # a subclass has a loop of its own
            return {}
        counts = state.global_step, state.max_steps, state.epoch or 0.0, self._steps_per_epoch
        batch = trainer.args.gradient_accumulation_steps, self._global_batch
        schedule = self._schedule_length, shape_of(_inner(trainer.lr_scheduler))
        saved = msgspec.structs.asdict(SavedRun(*counts, *batch, *schedule))
        loader = (
            None if self._prepared is None else msgspec.structs.asdict(self._prepared.saved(is_between_batches=True))
        )
        is_due = loader is not None and not loader["position"]["in_epoch"] and self._last_epoch_end != state.global_step
        return {PROGRESS: saved | {"loader": loader, "epoch_end_is_due": is_due}}

    @contextmanager
    def attached(self, stored: Any, ignore_keys_for_eval: Any) -> Iterator[None]:
        trainer = self._trainer
        self._saved = None if stored is None else msgspec.convert(stored, SavedRun)
        stock = trainer.set_initial_training_values
        with ExitStack() as stack:
            stack.enter_context(
                shadowed(
                    trainer, set_initial_training_values=lambda *args, **kwargs: self._plan(stock, *args, **kwargs)
                )
            )
            stack.enter_context(preceded(trainer.callback_handler, "on_epoch_end", self._note_epoch_end))
            if self._saved is not None:
                stack.enter_context(preceded(trainer.callback_handler, "on_step_end", self._count_the_rest))
                finish = functools.partial(self._finish_saved_epoch, ignore_keys_for_eval)
                stack.enter_context(preceded(trainer.callback_handler, "on_epoch_begin", finish))
                stack.enter_context(preceded(trainer, "_load_callback_state", self._show_step))
            yield

    def set_batch_size(self) -> None:
        """Call before the loader and DeepSpeed's engine are made."""
        trainer, args = self._trainer, self._trainer.args
        if not args.auto_find_batch_size:
            # Older versions go back to the saved size for each device, which at another world size is not the user's.
            trainer._train_batch_size = args.train_batch_size
        if self._saved is None or not self._host.options.keep_batch_size:
            return
        before = args.gradient_accumulation_steps
        now = args.gradient_accumulation_steps = accumulation_for(
            self._saved.global_batch, self._global_batch // before
        )
        if trainer.is_deepspeed_enabled:
            config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
            if isinstance(config.get("train_batch_size"), int):
                config["train_batch_size"] = config["train_batch_size"] // before * now
            config["gradient_accumulation_steps"] = now

    def begin(self, restore_streams: Callable[[], None]) -> list[str]:
        """Call as training begins. Returns what could not carry over."""
        trainer, saved, state = self._trainer, self._saved, self._trainer.state
        if saved is None or not self._is_shown:
            return []
        self._is_shown = False
        state.global_step = trainer._globalstep_last_logged = trainer._initial_global_step = saved.step
        state.max_steps, state.num_train_epochs = self._last_step, self._epochs
        if self._prepared is not None:
            self._prepared.before_next_pass = restore_streams
        self._before_next_epoch = restore_streams if saved.epoch_end_is_due else None
        self._rescale_schedule(saved)
        self._restore_patience()
        change = describe_change(saved.global_batch, self._global_batch)
        return [f"{change}, which keep_batch_size=True would prevent"] * (saved.global_batch != self._global_batch)

    @property
    def _global_batch(self) -> int:
        trainer = self._trainer
        if trainer.accelerator.split_batches:
            return int(trainer._train_batch_size * trainer.args.gradient_accumulation_steps)
        return int(trainer.get_total_train_batch_size(trainer.args))

    def _plan(self, stock: Callable[..., Any], args: Any, dataloader: Any, *more: Any, **kwargs: Any) -> Any:
        """Of stock's values, the first two are the epochs and the steps in each, and the last is the last step."""
        epochs, per_epoch, *others, last_step = stock(args, dataloader, *more, **kwargs)
        is_adapted = getattr(self._trainer, "get_sp_size", lambda: 1)() > 1  # DeepSpeed will wrap the loader
        self._prepared, self._shown_step = None if is_adapted else prepared_of(dataloader), None
        self._steps_per_epoch, self._schedule_length = per_epoch, last_step
        saved = self._saved
        if saved is not None and (place := self._place_in(saved, length_of(dataloader))) is not None:
            epoch, done, left = place
            self._shown_step = epoch * per_epoch + done
            if args.max_steps > 0:
                self._last_step = last_step
                epochs = max(epochs, epoch + 1 + math.ceil((last_step - saved.step - left) / per_epoch))
            else:
                self._last_step = saved.step + max(0, last_step - (epoch + 1) * per_epoch + left)
                if (self._last_step, per_epoch, saved.schedule_length) != (
                    last_step,
                    saved.steps_per_epoch,
                    saved.last_step,
                ):
                    self._schedule_length = self._stretched(saved, self._last_step - saved.step)
            self._epochs, self._scheduler_as_built = epochs, as_built(_inner(self._trainer.lr_scheduler))
        return epochs, per_epoch, *others, self._schedule_length

    def _place_in(self, saved: SavedRun, length: int | None) -> tuple[int, int, int] | None:
        """The epoch, the steps of it that count as done, and the steps that are left. None leaves it all to stock."""
        args, prepared, per_epoch = self._trainer.args, self._prepared, self._steps_per_epoch
        is_wanted = self._host.options.resume_data and not args.ignore_data_skip
        is_unchanged = (saved.global_batch, saved.steps_per_epoch) == (self._global_batch, per_epoch)
        if args.ignore_data_skip and is_unchanged and saved.schedule_length == saved.last_step:
            return None
        if prepared is None or saved.loader is None:
            epoch, fraction = int(saved.epoch), saved.epoch % 1
            if is_wanted and fraction and saved.global_batch != self._global_batch:
                raise cannot_resume(
                    "the Trainer's loader is not one that Accelerate prepared, and cannot be divided again"
                )
            done = round(fraction * per_epoch) * is_wanted
            return None if length is None else (epoch, done, per_epoch - done)
        loader, fault = loader_entries.agreed(prepared, saved.loader, self._host)
        if fault and self._is_given_other_data(saved, prepared.has_another_dataset(loader), is_wanted=is_wanted):
            if self._trainer.is_world_process_zero():
                warn(_OTHER_DATA)
            return None
        prepared.load(loader, fault, is_wanted=is_wanted, is_counted_by_us=True)
        prepared.go_to_position()
        left, accumulation = prepared.batches_left(), args.gradient_accumulation_steps
        if length is None or left is None:
            done = (loader.batches // saved.accumulation) * (is_wanted and not loader.has_ended)
            return loader.epoch, done, per_epoch - done
        done = min((length - left) // accumulation, per_epoch - 1)
        self._uncounted = (length - left - done * accumulation) / length
        return loader.epoch, done, math.ceil(left / accumulation)

    def _is_given_other_data(self, saved: SavedRun, has_another_dataset: bool, *, is_wanted: bool) -> bool:
        """Whether a position that does not fit means new data, which stock allows, and not a resume gone wrong."""
        if saved.step >= saved.last_step and saved.global_batch == self._global_batch:
            return True  # the saved run had finished
        return is_wanted and self._host.decide("compare the data", has_another_dataset, any)

    def _stretched(self, saved: SavedRun, steps_left: int) -> int:
        """The length of a schedule that is as far along as the saved one was, and that ends after these steps."""
        warmup_for, left_before = self._trainer.args.get_warmup_steps, saved.last_step - saved.step
        length, count = saved.schedule_length, saved.schedule_length - left_before
        fixed = warmup_for(length) if warmup_for(length) == warmup_for(1000 * length) else 0
        if left_before <= 0 or count <= fixed:
            return count + steps_left
        return int(fixed + max(1, round((length - fixed) * steps_left / left_before)))

    def _note_epoch_end(self) -> None:
        state = self._trainer.state
        if self._uncounted and self._prepared and not (loader := self._prepared.saved()).position["in_epoch"]:
            state.epoch = float(loader.epoch)
        self._last_epoch_end, self._uncounted = state.global_step, 0.0

    def _count_the_rest(self) -> None:
        if self._uncounted:
            self._trainer.state.epoch = round(self._trainer.state.epoch + self._uncounted, 12)

    def _finish_saved_epoch(self, ignore_keys_for_eval: Any) -> None:
        """Stock goes straight to the next epoch, and a plateau scheduler or early stopping misses an evaluation."""
        trainer, restore_streams, self._before_next_epoch = self._trainer, self._before_next_epoch, None
        if restore_streams is not None:
            restore_streams()
            trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
            epoch, trial = math.ceil(trainer.state.epoch) - 1, trainer._trial
            trainer._maybe_log_save_evaluate(
                None, None, trainer.model_wrapped, trial, epoch, ignore_keys_for_eval, time.time()
            )

    def _restore_patience(self) -> None:
        """Stock restores it only along with every callback's arguments, and only on request."""
        stored = self._trainer.state.stateful_callbacks.get("EarlyStoppingCallback")
        for callback in self._trainer.callback_handler.callbacks if isinstance(stored, dict) else ():
            if type(callback).__name__ == "EarlyStoppingCallback":
                vars(callback).update(stored["attributes"])

    def _show_step(self) -> None:
        state = self._trainer.state
        if self._saved is not None and self._shown_step is not None:
            state.global_step, self._is_shown = self._shown_step, True

    def _rescale_schedule(self, saved: SavedRun) -> None:
        scheduler, length = _inner(self._trainer.lr_scheduler), self._schedule_length
        if (self._last_step, self._steps_per_epoch, saved.schedule_length) == (
            length,
            saved.steps_per_epoch,
            saved.last_step,
        ):
            return
        if getattr(scheduler, "total_num_steps", None) == length:  # one of DeepSpeed's own
            scheduler.last_batch_iteration += length - self._last_step - saved.schedule_length + saved.last_step
        elif scheduler is not None:
            ratios, state = (
                [length / saved.schedule_length, self._steps_per_epoch / saved.steps_per_epoch],
                scheduler.state_dict(),
            )
            is_own = not self._trainer._created_lr_scheduler and self._scheduler_as_built is not None
            changed = rescaled(self._scheduler_as_built if is_own else scheduler, state, ratios, saved.schedule_shape)
            if changed is not state:
                scheduler.load_state_dict(changed)


def _inner(scheduler: Any) -> Any:
    return getattr(scheduler, "scheduler", scheduler)
