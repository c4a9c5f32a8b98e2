"""What a transformers.Trainer's `checkpoint-N` folder holds, and how it comes back.

Most methods stand in for the Trainer's of the same name, and are given that call as `stock`.
"""

import dataclasses
import functools
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from accelerate_ckpt import peft_weights
from accelerate_ckpt.checkpointer import BadRequest
from accelerate_ckpt.entries import RANDOM
from sharded_ckpt.adapters.random_streams import GlobalStreams
from sharded_ckpt.adapters.state import LiveState
from sharded_ckpt.formats.manifest import MANIFEST
from sharded_ckpt.hosting.host import Host, of_rank_0
from sharded_ckpt.hosting.patching import shadowed
from sharded_ckpt.hosting.resume import Resume
from sharded_ckpt.hosting.series import Series
from sharded_ckpt.hosting.stock_files import StockFiles
from sharded_ckpt.loading.finding import may_look
from sharded_ckpt.notices import warn
from sharded_ckpt.ranks.assembly import together
from sharded_ckpt.saving import background
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import as_text, open_folder

STATE_FILE = "trainer_state.json"
_STATE = "trainer_state"
_ADAPTER_CONFIG = "adapter_config.json"
_MAX_STATE_BYTES = 2**30
_STOCK_WEIGHTS = (
    r"(adapter_|pytorch_)?model(-\d+-of-\d+|_fsdp)?\.(safetensors|bin)(\.index\.json)?"
    r"|pytorch_model_fsdp_0|global_step\d+"
)
_STOCK_REST = r"optimizer(\.pt|\.bin|_0)|scheduler\.pt|scaler\.pt|latest|zero_to_fp32\.py"
_STOCK_RANDOM = r"rng_state(_\d+)?\.pth"

Stock = functools.partial[Any]


class TrainerCheckpoints:
    """Lives for one call of `train`."""

    def __init__(self, trainer: Any, host: Host) -> None:
        self._trainer = trainer
        self._host = host
        self._saving = False
        self._resume: Resume | None = None
        self.state_text = ""
        self.everyone_sees_state_file = False

    @property
    def resuming(self) -> bool:
        return self._resume is not None

    def save_checkpoint(self, stock: Stock) -> None:
        """Stock does its bookkeeping with its writing held back. What it would write follows our commit."""
        trainer, held = self._trainer, set()
        background.settle()
        trial = stock.keywords.get("trial", stock.args[2] if len(stock.args) > 2 else None)
        folder = os.path.join(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")
        delete_stock_files = StockFiles(f"{_STOCK_RANDOM}|{_STOCK_WEIGHTS}", _STOCK_REST).deleter(folder)
        os.makedirs(folder, exist_ok=True)

        def hold(name: str) -> Callable[..., None]:
            return lambda *args, **kwargs: held.add(name)

        with (
            shadowed(self, _saving=True),
            shadowed(trainer, _push_from_checkpoint=hold("push"), _rotate_checkpoints=hold("rotate")),
            shadowed(type(trainer.state), save_to_json=hold("state")),
            shadowed(sys.modules["transformers.trainer"], rotate_checkpoints=hold("rotate")),
        ):
            stock()
        text = json.dumps(dataclasses.asdict(trainer.state), indent=2, sort_keys=True) + "\n"
        live = self._live(() if trainer.args.save_only_model else ("optimizer", "scheduler", "scaler"))
        tree = live.capture()
        for name in peft_weights.left_out_of_a_save(self._plain_model(), live.models["model",], tree["model"]):
            del tree["model"][name]
        if not trainer.args.save_only_model:
            tree[RANDOM] = GlobalStreams().state_dict()
        if trainer.is_world_process_zero():
            tree[_STATE] = text
        self._host.write(self._host.prepare(folder, lambda: (tree, live.replicas)))
        if "state" in held:
            background.after_commit(delete_stock_files)
            background.after_commit(lambda: self._write_companions(folder, text))
        if (limit := trainer.args.save_total_limit) is not None and limit > 0:
            protected = [os.path.basename(each) for each in (folder, trainer.state.best_model_checkpoint) if each]
            background.after_commit(lambda: _series(os.path.dirname(folder)).rotate(limit, protected, self._host.given))
        if "push" in held or self._has_callback_on_save():
            background.settle()  # they are about to copy or upload the folder
        if "push" in held:
            trainer._push_from_checkpoint(folder)

    def save_model(self, stock: Stock) -> None:
        if not self._saving or self._needs_stock_weights():
            stock()

    def save_optimizer_and_scheduler(self, stock: Stock) -> None:
        if not self._saving:
            stock()

    save_scaler = save_rng_state = save_optimizer_and_scheduler

    def open(self, requested: Any) -> str:
        """The folder to resume from, the same on every rank."""
        if requested is True:
            found = _series(self._trainer.args.output_dir).latest(self._host.given)
            if found is None:
                raise BadRequest(f"No valid checkpoint found in output directory ({self._trainer.args.output_dir})")
            requested = found.path
        with together(f"load {requested}", self._host.given) as (team, options):
            path = of_rank_0(team, as_text(requested))
            folder = open_folder(path, options.storage_options) if may_look(team, options) else None
            data = folder.read(STATE_FILE, _MAX_STATE_BYTES) if folder else None
            seen = team.decide(data is not None, list)
            holder = seen.index(True) if any(seen) else 0
            data = team.decide(data if team.rank == holder else None, lambda each: each[holder])
        if self._is_stock_adapter(path):
            return path
        self._resume = Resume(path, self._host.given, ["model", "optimizer", "scheduler", "scaler", RANDOM, _STATE])
        self.state_text = self._resume.tree.get(_STATE) or (data or b"").decode()
        self.everyone_sees_state_file = all(seen) and data == self.state_text.encode()
        if not self.state_text:
            raise BadRequest(f"{path} was not saved by a Trainer: it has no {STATE_FILE}. Use sharded_ckpt.load.")
        if team.rank == 0:
            StockFiles(_STOCK_RANDOM, _STOCK_REST).warn_if_saved_over(path)
        return path

    def load_from_checkpoint(self, stock: Stock) -> None:
        if self._resume is None:
            stock()
        else:
            self._restore_model(self._resume)

    def deepspeed_load_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        assert self._resume is not None
        self._restore_model(self._resume)
        self._restore(self._resume, "optimizer", "scheduler")

    def load_optimizer_and_scheduler(self, stock: Stock) -> None:
        if self._resume is None:
            stock()
        elif not self._trainer.is_deepspeed_enabled:
            self._restore(self._resume, "optimizer", "scheduler")

    def load_scaler(self, stock: Stock) -> None:
        if self._resume is None:
            stock()
        else:
            self._restore(self._resume, "scaler")

    def keep_batch_size(self) -> None:
        """Older versions go back to the saved size for each device, which at another world size is not the user's."""
        trainer = self._trainer
        if not trainer.args.auto_find_batch_size:
            trainer._train_batch_size = trainer.args.train_batch_size

    def finish_resume(self) -> None:
        """Called once all but the random state has been restored."""
        state = self._trainer.state
        if self._resume is not None:
            if "optimizer" not in self._resume.tree and self._resume.rank == 0:
                warn(f"{self._resume.checkpoint.path} holds only the model, so the optimizer starts afresh.")
            self._resume.finish()
            # Stock forgets the best checkpoint on a rank that cannot see it.
            with together("find the best checkpoint", self._host.given) as (team, _):
                state.best_model_checkpoint = team.decide(
                    state.best_model_checkpoint, lambda each: next(filter(None, each), None)
                )

    def load_rng_state(self, stock: Stock) -> None:
        if self._resume is None:
            stock()
        elif RANDOM in self._resume.tree:
            GlobalStreams().load_state_dict(self._resume.tree[RANDOM])

    def load_best_model(self, stock: Stock) -> None:
        background.settle()
        path = self._trainer.state.best_model_checkpoint
        if self._is_stock_adapter(path):
            stock()
        else:
            self._restore_model(best := Resume(path, self._host.given, ["model"]))
            best.finish()

    def _is_stock_adapter(self, path: str) -> bool:
        """PEFT renames an adapter's weights as it saves them, so such a folder is left to PEFT."""
        with together(f"load {path}", self._host.given) as (team, options):
            names = open_folder(path, options.storage_options).files() if may_look(team, options) else []
            seen = team.decide(
                {MANIFEST, _ADAPTER_CONFIG, STATE_FILE}.intersection(names), lambda each: set().union(*each)
            )
        return seen == {_ADAPTER_CONFIG, STATE_FILE}

    def _restore_model(self, resume: Resume) -> None:
        live, model = self._live(()), self._plain_model()
        absent = (
            *peft_weights.frozen_base(model, live.models["model",]),
            *(getattr(model, "_keys_to_ignore_on_save", None) or ()),
        )
        resume.restore(live, resume.tree, left_out={f"model.{name}" for name in absent})

    def _restore(self, resume: Resume, *keys: str) -> None:
        resume.restore(self._live([key for key in keys if key in resume.tree]), resume.tree, modules=False)

    def _live(self, keys: Sequence[str]) -> LiveState:
        trainer = self._trainer
        others = {
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
        }
        return LiveState(
            {"model": trainer.model_wrapped} | {key: others[key] for key in keys if others[key] is not None}
        )

    def _plain_model(self) -> Any:
        return self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)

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

    def _write_companions(self, folder: str, state_text: str) -> None:
        """The small files of a stock checkpoint, for people and for tools."""
        trainer, model = self._trainer, self._plain_model()
        if peft_weights.is_peft(model):
            configs = [peft_weights.active_config(model)]
        else:
            configs = [getattr(model, "config", None), getattr(model, "generation_config", None)]
        for each in (*configs, trainer.processing_class):
            if hasattr(each, "save_pretrained"):
                each.save_pretrained(folder)
        torch.save(trainer.args, os.path.join(folder, "training_args.bin"))
        Path(folder, STATE_FILE).write_text(state_text, encoding="utf-8")


def _series(folder: str) -> Series:
    return Series(folder, r"checkpoint-([0-9]+)", _is_stock)


def _is_stock(folder: Folder) -> bool:
    names = [*folder.files(), *folder.folders()]
    return STATE_FILE in names and any(re.fullmatch(_STOCK_WEIGHTS, name) for name in names)
