"""`auto_resume`, `save_on_signal` and the local tier under a Trainer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate_ckpt.errors import BadRequestError
from accelerate_ckpt.trainer_folder import NAME, overrides
from accelerate_ckpt.trainer_saves import TrainerSaves
from sharded_ckpt.integration.checkpoints import HostCheckpoints
from sharded_ckpt.integration.patching import preceded, shadowed
from sharded_ckpt.integration.recovery import Recovery

_LOADERS = ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_rng_state", "_load_scaler")


class TrainerRecovery:
    """Lives for one call of `train`."""

    def __init__(self, trainer: Any, host: HostCheckpoints, saves: TrainerSaves, trial: Any) -> None:
        if trainer.args.save_only_model:
            raise BadRequestError(
                "auto_resume, save_on_signal and local_dir need the optimizer. Unset save_only_model."
            )
        if host.options.local_dir and (own := [each for each in _LOADERS if overrides(trainer, each)]):
            raise BadRequestError(
                f"{type(trainer).__name__} has its own {own[0]}, and a checkpoint in local_dir would lack the files "
                "that it reads. Leave local_dir out, and lower save_steps."
            )
        self._trainer, self._host, self._saves, self._trial = trainer, host, saves, trial
        self._recovery = Recovery(host, trainer._get_output_dir(trial=trial))
        self._last_step = -1

    def path_for(self, requested: Any) -> Any:
        """What to resume from. A path that the user names wins."""
        options = self._host.options
        is_new = self._trainer.state.global_step == 0  # a second `train` of one Trainer starts again, as on stock
        if not (options.auto_resume and requested is None and is_new) and requested is not True:
            return requested
        found = self._recovery.newest(self._host.catalogue(self._recovery.folder, NAME))
        return found.path if found is not None else None if options.auto_resume else requested

    @contextmanager
    def attached(self) -> Iterator[None]:
        trainer, stock = self._trainer, self._trainer._maybe_log_save_evaluate

        def after_a_step(*args: Any, **kwargs: Any) -> None:
            stock(*args, **kwargs)
            if (step := trainer.state.global_step) != self._last_step:  # it is called again at an epoch's end
                self._last_step = step
                self._recovery.step(step, self._save, self._saves.save_locally)

        if not self._host.options.saves_by_itself:
            yield
            return
        try:
            with (
                shadowed(trainer, _maybe_log_save_evaluate=after_a_step),
                preceded(trainer.callback_handler, "on_train_begin", self._recovery.start),
                preceded(trainer.callback_handler, "on_train_end", lambda: self._recovery.finish(self._save)),
            ):
                yield
        finally:
            self._recovery.close()

    def _save(self) -> None:
        trainer = self._trainer
        # By now the best model may have been loaded in place of the last.
        is_over = trainer.control.should_training_stop and "train_runtime" in (trainer.state.log_history or [{}])[-1]
        if self._saves.last_step != trainer.state.global_step and not (is_over and trainer.args.load_best_model_at_end):
            trainer._save_checkpoint(trainer.model_wrapped, self._trial)
            trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
