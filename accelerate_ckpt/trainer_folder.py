"""What a transformers.Trainer's `checkpoint-N` folder holds."""

import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from sharded_ckpt.integration.checkpoints import PRETRAINED_FILES, HostFiles
from sharded_ckpt.integration.state import LiveState

PRODUCER = "transformers.Trainer"
NAME = r"checkpoint-([0-9]+)"
STATE_FILE, STATE_ENTRY = "trainer_state.json", "trainer_state"

_WEIGHTS = r"(adapter_|pytorch_)?model(-\d+-of-\d+|_fsdp)?\.(safetensors|bin)(\.index\.json)?"
RANDOM_FILES = r"rng_state(_\d+)?\.pth"
STOCK_FILES = HostFiles(
    mark=f"{RANDOM_FILES}|{_WEIGHTS}",
    state=rf"{RANDOM_FILES}|{_WEIGHTS}|optimizer\.(pt|bin)|scheduler\.pt|scaler\.pt",
    sharded_folders=r"pytorch_model_fsdp_0|optimizer_0|global_step\d+",
    required=(re.escape(STATE_FILE), rf"{_WEIGHTS}|optimizer\.pt|pytorch_model_fsdp_0/|global_step\d+/"),
    descriptions=rf"{PRETRAINED_FILES}|trainer_state\.json|training_args\.bin|README\.md|checkpoint-is-incomplete\.txt",
)

StockCall = Callable[[], Any]


def live_state(trainer: Any, keys: Sequence[str], model: Any = None) -> LiveState:
    """The model, and those of the optimizer, scheduler and scaler that are named and exist."""
    others = {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
    model = trainer.model_wrapped if model is None else model
    return LiveState({"model": model} | {key: others[key] for key in keys if others[key] is not None})


def plain_model(trainer: Any) -> Any:
    return trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)


def overrides(trainer: Any, *methods: str) -> bool:
    base = sys.modules["transformers.trainer"].Trainer
    return any(getattr(type(trainer), name) is not getattr(base, name) for name in methods)
