"""What a transformers.Trainer's `checkpoint-N` folder holds, and how it comes back."""

import dataclasses
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from accelerate_ckpt.checkpointer import BadRequest
from accelerate_ckpt.entries import RANDOM, keyed
from sharded_ckpt.adapters import module, optimizer
from sharded_ckpt.adapters.random_streams import GlobalStreams
from sharded_ckpt.adapters.state import LiveState
from sharded_ckpt.folders import describe
from sharded_ckpt.hosting.host import Host
from sharded_ckpt.hosting.patching import shadowed
from sharded_ckpt.hosting.resume import Resume
from sharded_ckpt.hosting.series import Series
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


class TrainerCheckpoints:
    """Lives for one call of `train`."""

    def __init__(self, trainer: Any, host: Host) -> None:
        self._trainer = trainer
        self._host = host
        self._path = ""
        self._random: Any = None
        self.resuming = False
        self.state_text = ""
        self.everyone_sees_state_file = False

    def save(self, stock: Callable[[], None]) -> None:
        """Stock does its bookkeeping with its writing held back. What it would write follows our commit."""
        trainer = self._trainer
        held: dict[str, Any] = {}
        background.settle()

        def hold(name: str) -> Callable[..., None]:
            return lambda *args, **kwargs: held.update({name: (args, kwargs)})

        def make_folder(folder: str, **kwargs: Any) -> None:
            held["folder"] = folder
            os.makedirs(folder, exist_ok=True)

        writers = {name: hold(name) for name in ("_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")}
        with (
            shadowed(trainer, save_model=make_folder, _push_from_checkpoint=hold("push"), **writers),
            shadowed(type(trainer.state), save_to_json=hold("state")),
            shadowed(sys.modules["transformers.trainer"], rotate_checkpoints=hold("rotate")),
        ):
            stock()
        folder = held["folder"]
        text = (
            json.dumps(dataclasses.asdict(trainer.state), indent=2, sort_keys=True) + "\n" if "state" in held else None
        )
        live = LiveState(self._entries(with_optimizer=not trainer.args.save_only_model))
        tree = live.capture()
        if self._is_peft():
            frozen = self._frozen_base(live, tree["model"])
            for name in frozen:
                del tree["model"][name]
        if not trainer.args.save_only_model:
            tree[RANDOM] = GlobalStreams().state_dict()
        if trainer.is_world_process_zero():
            tree[_STATE] = text
        self._host.write(self._host.prepare(folder, lambda: (tree, live.replicas)))
        if self._needs_stock_weights():
            trainer.save_model(folder, _internal_call=True)
        best, limit = trainer.state.best_model_checkpoint, trainer.args.save_total_limit
        if text is not None:
            background.after_commit(lambda: self._write_companions(folder, text))
        if "push" in held:
            background.settle()
            trainer._push_from_checkpoint(folder)
        if limit is not None and limit > 0:
            protected = [os.path.basename(each) for each in (folder, best) if each]
            background.after_commit(lambda: _series(os.path.dirname(folder)).rotate(limit, protected, self._host.given))

    def open(self, requested: Any) -> str:
        """The folder to resume from, the same on every rank."""
        if requested is True:
            found = _series(self._trainer.args.output_dir).latest(self._host.given)
            if found is None:
                raise BadRequest(f"No valid checkpoint found in output directory ({self._trainer.args.output_dir})")
            requested = found.path
        with together(f"load {requested}", self._host.given) as (team, options):
            path = self._path = team.decide(as_text(requested), lambda paths: paths[0])
            folder = open_folder(path, options.storage_options) if may_look(team, options) else None
            data = folder.read(STATE_FILE, _MAX_STATE_BYTES) if folder else None
            ours = folder is not None and describe("", folder) is not None
            adapter = folder is not None and folder.size(_ADAPTER_CONFIG) is not None
            ours, adapter, self.everyone_sees_state_file = team.decide(
                (ours, adapter, data is not None),
                lambda each: (any(a for a, _, _ in each), any(b for _, b, _ in each), all(c for _, _, c in each)),
            )
            holder = team.decide(data is not None, lambda each: each.index(True) if any(each) else 0)
            data = team.decide(data if team.rank == holder else None, lambda each: each[holder])
        # PEFT renames an adapter's weights as it saves them, so a stock adapter folder is left to PEFT.
        self.resuming = ours or not adapter
        stored = Resume(path, self._host.given, [_STATE]).tree.get(_STATE) if self.resuming else ""
        self.state_text = stored or (data or b"").decode()
        self.everyone_sees_state_file &= data == self.state_text.encode()
        if not self.state_text:
            raise BadRequest(
                f"{path} was not saved by a Trainer: it has no {STATE_FILE}. Load it with sharded_ckpt.load."
            )
        return path

    def restore(self) -> None:
        """Called once the model is wrapped and the optimizer is made."""
        trainer = self._trainer
        state = self._entries(with_optimizer=True)
        resume = Resume(self._path, self._host.given, [*state, RANDOM])
        absent = [key for key in state if key != "model" and key not in resume.tree]
        if "optimizer" in absent and resume.rank == 0:
            warn(f"{self._path} holds only the model, so the optimizer and the schedule start afresh.")
        self._load(resume, {key: each for key, each in state.items() if key not in absent})
        self._random = resume.tree.get(RANDOM)
        # Stock forgets the best checkpoint on a rank that cannot see it.
        best = trainer.state.best_model_checkpoint
        with together(f"load {self._path}", self._host.given) as (team, _):
            trainer.state.best_model_checkpoint = team.decide(best, lambda each: next(filter(None, each), None))

    def restore_random(self) -> None:
        if self._random is not None:
            GlobalStreams().load_state_dict(self._random)

    def load_best(self, stock: Callable[[], None]) -> None:
        path = self._trainer.state.best_model_checkpoint
        folder = open_folder(path, self._host.options.storage_options)
        with together(f"load {path}", self._host.given) as (team, _):
            stock_adapter = team.decide(describe("", folder) is None and folder.size(_ADAPTER_CONFIG) is not None, any)
        if stock_adapter:
            stock()
        else:
            self._load(Resume(path, self._host.given, ["model"]), self._entries(with_optimizer=False))

    def _load(self, resume: Resume, state: dict[str, Any]) -> None:
        live = LiveState(state)
        left_out = set()
        if self._is_peft():
            left_out = {f"model.{name}" for name in self._frozen_base(live, module.capture(live.models["model",]))}
        left_out |= {f"model.{name}" for name in getattr(self._trainer.model, "_keys_to_ignore_on_save", None) or ()}
        resume.restore(live, resume.tree, left_out=left_out)
        resume.finish()

    def _entries(self, *, with_optimizer: bool) -> dict[str, Any]:
        trainer = self._trainer
        entries = {"model": trainer.model_wrapped}
        if with_optimizer:
            entries |= keyed("optimizer", [trainer.optimizer]) | keyed("scheduler", [trainer.lr_scheduler])
            entries |= keyed("scaler", [trainer.accelerator.scaler])
        return entries

    def _is_peft(self) -> bool:
        return hasattr(self._trainer.model, "peft_config")

    def _frozen_base(self, live: LiveState, weights: dict[str, Any]) -> list[str]:
        """As on stock, a PEFT checkpoint leaves out the base model's weights, which the script loads anyway."""
        adapters = set(self._trainer.model.peft_config)
        access = optimizer.access_to(self._trainer.optimizer)
        groups = optimizer.named_groups(live.through_wrapper(access), live.names) if access else []
        trained = {name for group in groups for _, parts in group for part in parts for name in part.names}
        with live.models["model",].plain() as model:
            parameters = [name for name, _ in model.named_parameters(remove_duplicate=False)]
        return [
            name
            for name in parameters
            if name in weights and name not in trained and adapters.isdisjoint(name.split("."))
        ]

    def _needs_stock_weights(self) -> bool:
        """The Hub wants them, an adapter's are small, and a subclass that saves in its own way reads them back."""
        trainer, stock = self._trainer, sys.modules["transformers.trainer"].Trainer
        customised = any(getattr(type(trainer), name) is not getattr(stock, name) for name in ("save_model", "_save"))
        sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        return bool(trainer.args.push_to_hub or customised or (self._is_peft() and not sharded))

    def _write_companions(self, folder: str, state_text: str) -> None:
        """The small files of a stock checkpoint, for people and for tools."""
        trainer = self._trainer
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        if self._is_peft():
            configs = [model.peft_config[model.active_adapter]]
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
    return folder.size(STATE_FILE) is not None
