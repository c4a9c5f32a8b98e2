"""What one of a Trainer's saves stores, and which of stock's files it writes."""

import inspect
import sys
from typing import Any

from accelerate_ckpt import peft_weights, published_weights, state_files
from accelerate_ckpt.entries import RANDOM
from accelerate_ckpt.trainer_folder import live_state, overrides, plain_model
from sharded_ckpt.integration.checkpoints import HostCheckpoints, warn
from sharded_ckpt.integration.state import GlobalStreams, capture_module
from sharded_ckpt.integration.stock import (
    FSDP_MODEL,
    StockFiles,
    respelled,
    stock_optimizers,
    with_stock_optimizers,
    with_trainers_two_groups,
)

# Stock resumes a folder that has no optimizer with a fresh one, silently. A subfolder of this name makes it raise.
_WARNING_FILE = "optimizer_is_sharded/README.txt"
_WARNING = b"""\
This checkpoint's optimizer state is in sharded-ckpt's files. To resume without that package, first run:
sharded-ckpt export THIS_CHECKPOINT NEW_FOLDER --format hf
"""


class TrainerFiles:
    def __init__(self, trainer: Any, host: HostCheckpoints, folder: str) -> None:
        self._trainer, self._host, self._folder = trainer, host, folder
        self.is_portable = host.options.is_portable(state_files.stock_is_unsharded(trainer.accelerator))
        self.live = live_state(trainer, () if trainer.args.save_only_model else ("optimizer", "scheduler", "scaler"))
        self._model, self._plain = self.live.models["model",], plain_model(trainer)
        self._spell = state_files.spelling_of(trainer.accelerator, self._plain, self._model)
        self._published: published_weights.Published = {}  # on the ranks that save
        self._used: set[str] = set()  # the weights that those files are made of

    def publish_weights(self) -> bool:
        """False if the host has to write them by itself. Every rank calls this."""
        trainer = self._trainer
        weights, failure = capture_module(self._model), ""
        # A subclass that saves in its own way may go on to read the files.
        is_customised = overrides(trainer, "save_model", "_save")
        is_pickled = not getattr(trainer.args, "save_safetensors", True)
        if is_customised or is_pickled or not published_weights.can_be_traced(self._plain, weights):
            return False
        try:
            if trainer.args.should_save:
                self._published = published_weights.publish(
                    lambda each: trainer._save(self._folder, state_dict=each), self._folder, weights, self._spell
                )
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        used = published_weights.names_used(self._published) if peft_weights.is_peft(self._plain) else set()
        failure, self._used = self._host.decide(
            f"lay out {self._folder}",
            (failure, used),
            lambda each: (max(each, key=lambda pair: pair[0])[0], each[0][1]),
        )
        if failure:
            self._published = {}
            warn(
                f"transformers writes this model's weights by itself, which takes more time and space ({failure}).",
                once="untraced",
            )
        return not failure

    def capture(self) -> dict[str, Any]:
        tree: dict[str, Any] = self.live.capture()
        for name in set(peft_weights.left_out_of_a_save(self._plain, self._model, tree["model"])) - self._used:
            del tree["model"][name]
        if not self._trainer.args.save_only_model:
            tree[RANDOM] = GlobalStreams().state_dict()
        return tree

    def warning_for_stock(self) -> dict[str, bytes]:
        return {} if self.is_portable or self._trainer.args.save_only_model else {_WARNING_FILE: _WARNING}

    def stock_files(self) -> StockFiles:
        accelerator, spell, published = self._trainer.accelerator, self._spell, self._published
        is_fsdp = self.is_portable and state_files.uses_fsdp_files(accelerator)
        optimizers = stock_optimizers(self.live, by_name=spell if is_fsdp else None) if self.is_portable else {}
        names = {"scheduler": "scheduler.pt"}
        if self.is_portable:
            names |= {"optimizer": "optimizer.bin" if is_fsdp else "optimizer.pt", "scaler": "scaler.pt"}

        def contents(tree: dict[Any, Any]) -> dict[str, Any]:
            shown = with_stock_optimizers(with_trainers_two_groups(tree) if self.is_portable else tree, optimizers)
            files = {name: shown[key] for key, name in names.items() if key in shown}
            weights = published_weights.contents_of(published, tree["model"])
            if is_fsdp and "optimizer" in tree:
                adapter = weights.get("adapter_model.safetensors") if _fsdp_file_has_pefts_names(accelerator) else None
                weights = weights | {FSDP_MODEL.format(""): adapter or respelled(tree["model"], spell)}
            return files | weights

        return StockFiles(contents, self.is_portable, on_every_disk=self._trainer.args.save_on_each_node)


def _fsdp_file_has_pefts_names(accelerator: Any) -> bool:
    """Under FSDP2, a newer Accelerate stores an adapter under the model's own names instead."""
    gather = sys.modules["accelerate.utils.fsdp_utils"]._get_model_state_dict
    return not (accelerator.is_fsdp2 and "ignore_frozen_params" in inspect.getsource(gather))
