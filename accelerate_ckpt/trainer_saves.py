"""A Trainer's saves. Most methods stand in for the Trainer's of the same name, and are given that call as `stock`."""

import dataclasses
import inspect
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from accelerate_ckpt.trainer_files import TrainerFiles
from accelerate_ckpt.trainer_folder import NAME, STATE_ENTRY, STATE_FILE, StockCall, overrides
from accelerate_ckpt.trainer_progress import TrainerProgress
from sharded_ckpt.integration.checkpoints import HostCheckpoints, saver
from sharded_ckpt.integration.patching import shadowed


class TrainerSaves:
    """Lives for one call of `train`."""

    def __init__(self, trainer: Any, host: HostCheckpoints, progress: TrainerProgress) -> None:
        self._trainer, self._host, self._progress = trainer, host, progress
        self._folder = ""  # of the newest save
        self.last_step = -1
        self._files: TrainerFiles | None = None  # while stock's `_save_checkpoint` runs

    def save_checkpoint(self, stock: StockCall, model: Any, trial: Any = None, *args: Any, **kwargs: Any) -> None:
        """Stock does its bookkeeping with its writing held back. What marks the folder as whole follows our commit."""
        trainer, host = self._trainer, self._host
        saver.settle()
        self.last_step = trainer.state.global_step
        folder = self._folder = os.path.join(
            trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}"
        )
        delete_stock_files = host.files.deleter(host.folder(folder))
        written = host.watch_companions(folder, marks=trainer.is_world_process_zero())
        files = self._files = TrainerFiles(trainer, host, folder)
        held = self._run_without_writing(stock)
        tree, text = self._capture(files)
        last_files = files.warning_for_stock() | {STATE_FILE: text.encode()}
        details = {"step": trainer.state.global_step, "companions": [*written(), *last_files]}
        details["counts_non_finite"] = bool(trainer.args.save_total_limit)
        host.save(folder, tree, files.live.replicas, stock_files=files.stock_files(), **details)
        if "state" in held:
            saver.after_commit(delete_stock_files)
            for name, data in last_files.items():
                host.write_beside(folder, name, data)
        if (limit := trainer.args.save_total_limit) is not None and limit > 0:
            self._rotate(limit, folder, trainer.state.best_model_checkpoint)
        if "push" in held or self._has_callback_on_save() or overrides(trainer, "_save_checkpoint"):
            saver.settle()  # they are about to copy or upload the folder
        if "push" in held:
            trainer._push_from_checkpoint(folder)

    def save_locally(self, host: HostCheckpoints, path: str) -> None:
        """Only what a resume needs, and none of the files that other tools open."""
        trainer = self._trainer
        stock = inspect.unwrap(sys.modules["transformers.trainer"].Trainer._save_checkpoint)
        writers = ("save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
        with shadowed(trainer, **dict.fromkeys(writers, lambda *args, **kwargs: None)):
            self._run_without_writing(lambda: stock(trainer, trainer.model_wrapped, None))
        tree, _ = self._capture(files := TrainerFiles(trainer, host, path))
        host.save(path, tree, files.live.replicas, step=trainer.state.global_step, counts_non_finite=True)

    def save_model(self, stock: StockCall, *args: Any, **kwargs: Any) -> None:
        if self._files is None or not self._files.publish_weights():
            stock()

    def save_optimizer_and_scheduler(self, stock: StockCall, *args: Any, **kwargs: Any) -> None:
        # A subclass may go on to read the files. Ours take their place at the commit.
        trainer = self._trainer
        is_awaited = overrides(trainer, "_save_optimizer_and_scheduler") and not trainer.is_fsdp_enabled
        if self._files is None or (is_awaited and self._files.is_portable and not trainer.is_deepspeed_enabled):
            stock()

    def save_scaler(self, stock: StockCall, *args: Any, **kwargs: Any) -> None:
        if self._files is None:
            stock()

    def save_rng_state(self, stock: StockCall, *args: Any, **kwargs: Any) -> None:
        if self._files is None or self._files.is_portable:
            stock()

    def sort_checkpoints(self, stock: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
        """Once training has ended under a limit of one, stock deletes every folder listed here but the best."""
        saver.settle()
        state = self._trainer.state
        if not state.log_history or "train_runtime" not in state.log_history[-1]:
            return stock(*args, **kwargs)
        if self._trainer.args.save_total_limit == 1 and state.best_model_checkpoint is not None:
            self._rotate(1, state.best_model_checkpoint)
        return []

    def _capture(self, files: TrainerFiles) -> tuple[dict[str, Any], str]:
        """With the text of stock's state file."""
        text = json.dumps(dataclasses.asdict(self._trainer.state), indent=2, sort_keys=True) + "\n"
        own = {STATE_ENTRY: text} if self._trainer.is_world_process_zero() else {}
        return files.capture() | self._progress.capture() | own, text

    def _rotate(self, limit: int, *protected: str | None) -> None:
        folder = os.path.dirname(self._folder) or self._trainer.args.output_dir
        self._host.rotate(folder, NAME, limit, [os.path.basename(each) for each in protected if each])

    def _run_without_writing(self, stock: StockCall) -> set[str]:
        """Returns which of its last steps stock would have taken on this rank."""
        trainer, held = self._trainer, set()

        def hold(name: str) -> Callable[..., None]:
            return lambda *args, **kwargs: held.add(name)

        try:
            with (
                shadowed(trainer, _push_from_checkpoint=hold("push"), _rotate_checkpoints=hold("rotate")),
                shadowed(type(trainer.state), save_to_json=hold("state")),
                shadowed(sys.modules["transformers.trainer"], rotate_checkpoints=hold("rotate")),
            ):
                stock()
        finally:
            self._files = None
        return held

    def _has_callback_on_save(self) -> bool:
        base = sys.modules["transformers.trainer"].TrainerCallback
        return any(type(each).on_save is not base.on_save for each in self._trainer.callback_handler.callbacks)
