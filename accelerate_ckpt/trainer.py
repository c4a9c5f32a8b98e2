"""transformers.Trainer, which never calls `save_state`: it saves and resumes through methods of its own."""

import functools
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

from accelerate_ckpt.checkpointer import checkpointer_of
from accelerate_ckpt.trainer_checkpoints import STATE_FILE, TrainerCheckpoints
from sharded_ckpt.hosting.patching import require_version, shadowed, wrap
from sharded_ckpt.saving import background


def attach(module: ModuleType) -> None:
    wrap(module.Trainer, "train", _train)


def _train(
    stock: Callable[..., Any], trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    checkpointer = checkpointer_of(trainer.accelerator)
    if checkpointer is None:
        return stock(trainer, resume_from_checkpoint, *args, **kwargs)
    require_version("transformers", sys.modules["transformers"].__version__, (5, 27))
    module = sys.modules["transformers.trainer"]
    checkpoints = TrainerCheckpoints(trainer, checkpointer.host)
    wrap(module.Trainer, "_save_checkpoint", _when_training("save"))
    wrap(module.Trainer, "_load_best_model", _when_training("load_best"))
    wrap(module.Trainer, "_finalize_training", _finalize)
    with ExitStack() as stack:
        stack.enter_context(shadowed(trainer, _sharded_ckpt=checkpoints))
        path = checkpoints.open(resume_from_checkpoint) if resume_from_checkpoint else None
        if path is not None and checkpoints.resuming:
            if not checkpoints.everyone_sees_state_file:
                # Stock reads its counters from this file on every rank, so each is shown a copy.
                path = stack.enter_context(tempfile.TemporaryDirectory())
                Path(path, STATE_FILE).write_text(checkpoints.state_text, encoding="utf-8")
            stack.enter_context(shadowed(module, deepspeed_load_checkpoint=_nothing))
            for name, method in (
                ("_load_from_checkpoint", None),
                ("_load_scaler", None),
                ("_load_optimizer_and_scheduler", "restore"),
                ("_load_rng_state", "restore_random"),
            ):
                wrap(module.Trainer, name, _when_resuming(method))
        try:
            return stock(trainer, path, *args, **kwargs)
        finally:
            background.settle()


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


@functools.cache
def _when_training(method: str) -> Callable[..., Any]:
    """Our method in place of a stock one, for a Trainer that is switched on."""

    def replacement(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        checkpoints = vars(trainer).get("_sharded_ckpt")
        bound = functools.partial(stock, trainer, *args, **kwargs)
        return bound() if checkpoints is None else getattr(checkpoints, method)(bound)

    return replacement


@functools.cache
def _when_resuming(method: str | None) -> Callable[..., Any]:
    def replacement(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        checkpoints = vars(trainer).get("_sharded_ckpt")
        if checkpoints is None or not checkpoints.resuming:
            return stock(trainer, *args, **kwargs)
        return None if method is None else getattr(checkpoints, method)()

    return replacement


def _finalize(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    background.settle()  # stock goes on to list and delete checkpoints
    return stock(trainer, *args, **kwargs)
