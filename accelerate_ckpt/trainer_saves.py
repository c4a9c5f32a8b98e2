"""A Trainer's saves. Most methods stand in for the Trainer's of the same name, and are given that call as `stock`."""

import dataclasses
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from accelerate_ckpt import peft_weights
from accelerate_ckpt.entries import RANDOM
from accelerate_ckpt.trainer_folder import NAME, STATE_ENTRY, STATE_FILE, StockCall, live_state, plain_model
from sharded_ckpt.integration.checkpoints import HostCheckpoints, saver
from sharded_ckpt.integration.patching import shadowed
from sharded_ckpt.integration.state import GlobalStreams


class TrainerSaves:
    """Lives for one call of `train`."""

    def __init__(self, trainer: Any, host: HostCheckpoints) -> None:
        self._trainer, self._host = trainer, host
        self._folder = ""  # of the newest save
        self._is_saving = False

    def save_checkpoint(self, stock: StockCall, model: Any, trial: Any = None, *args: Any, **kwargs: Any) -> None:
        """Stock does its bookkeeping with its writing held back. What marks the folder as whole follows our commit."""
        trainer, host = self._trainer, self._host
        saver.settle()
        folder = self._folder = os.path.join(
            trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}"
        )
        delete_stock_files = host.files.deleter(host.folder(folder))
        companions = host.watch_companions(folder, marks=trainer.is_world_process_zero())
        held = self._run_without_writing(stock)
        if "state" in held:
            self._write_descriptions(folder)
        text = json.dumps(dataclasses.asdict(trainer.state), indent=2, sort_keys=True) + "\n"
        live = live_state(trainer, () if trainer.args.save_only_model else ("optimizer", "scheduler", "scaler"))
        tree = live.capture()
        for name in peft_weights.left_out_of_a_save(plain_model(trainer), live.models["model",], tree["model"]):
            del tree["model"][name]
        if not trainer.args.save_only_model:
            tree[RANDOM] = GlobalStreams().state_dict()
        if trainer.is_world_process_zero():
            tree[STATE_ENTRY] = text
        host.save(folder, tree, live.replicas, step=trainer.state.global_step, companions=[*companions(), STATE_FILE])
        if "state" in held:
            saver.after_commit(delete_stock_files)
            saver.after_commit(lambda: Path(folder, STATE_FILE).write_text(text, encoding="utf-8"))
        if (limit := trainer.args.save_total_limit) is not None and limit > 0:
            self._rotate(limit, folder, trainer.state.best_model_checkpoint)
        if "push" in held or self._has_callback_on_save():
            saver.settle()  # they are about to copy or upload the folder
        if "push" in held:
            trainer._push_from_checkpoint(folder)

    def save_model(self, stock: StockCall, *args: Any, **kwargs: Any) -> None:
        if not self._is_saving or self._needs_stock_weights():
            stock()

    def save_optimizer_and_scheduler(self, stock: StockCall, *args: Any, **kwargs: Any) -> None:
        if not self._is_saving:
            stock()

    save_scaler = save_rng_state = save_optimizer_and_scheduler

    def sort_checkpoints(self, stock: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
        """Once training has ended under a limit of one, stock deletes every folder listed here but the best."""
        saver.settle()
        state = self._trainer.state
        if not state.log_history or "train_runtime" not in state.log_history[-1]:
            return stock(*args, **kwargs)
        if self._trainer.args.save_total_limit == 1 and state.best_model_checkpoint is not None:
            self._rotate(1, state.best_model_checkpoint)
        return []

    def _rotate(self, limit: int, *protected: str | None) -> None:
        folder = os.path.dirname(self._folder) or self._trainer.args.output_dir
        self._host.rotate(folder, NAME, limit, [os.path.basename(each) for each in protected if each])

    def _run_without_writing(self, stock: StockCall) -> set[str]:
        """Returns which of its last steps stock would have taken on this rank."""
        trainer, held = self._trainer, set()

        def hold(name: str) -> Callable[..., None]:
            return lambda *args, **kwargs: held.add(name)

        self._is_saving = True
        try:
            with (
                shadowed(trainer, _push_from_checkpoint=hold("push"), _rotate_checkpoints=hold("rotate")),
                shadowed(type(trainer.state), save_to_json=hold("state")),
                shadowed(sys.modules["transformers.trainer"], rotate_checkpoints=hold("rotate")),
            ):
                stock()
        finally:
            self._is_saving = False
        return held

    def _needs_stock_weights(self) -> bool:
        """The Hub wants them, an adapter's are small, and a subclass that saves or loads in its own way reads them."""
        trainer, base = self._trainer, sys.modules["transformers.trainer"].Trainer
        methods = ("save_model", "_save", "_load_from_checkpoint", "_load_best_model")
        customised = any(getattr(type(trainer), name) is not getattr(base, name) for name in methods)
        sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        return bool(trainer.args.push_to_hub or customised or (peft_weights.is_peft(trainer.model) and not sharded))

    def _has_callback_on_save(self) -> bool:
        base = sys.modules["transformers.trainer"].TrainerCallback
        return any(type(each).on_save is not base.on_save for each in self._trainer.callback_handler.callbacks)

    def _write_descriptions(self, folder: str) -> None:
        """The small files of a stock checkpoint, for people and for tools."""
        trainer, model = self._trainer, plain_model(self._trainer)
        if peft_weights.is_peft(model):
            configs = [peft_weights.active_config(model)]
        else:
            configs = [getattr(model, "config", None), getattr(model, "generation_config", None)]
        for each in (*configs, trainer.processing_class):
            if hasattr(each, "save_pretrained"):
                each.save_pretrained(folder)
        torch.save(trainer.args, os.path.join(folder, "training_args.bin"))
