"""transformers.Trainer, which never calls `save_state`: it saves and resumes through methods of its own."""

import functools
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

from accelerate_ckpt import loaders
from accelerate_ckpt.checkpointer import checkpointer_of
from accelerate_ckpt.trainer_checkpoints import STATE_FILE, TrainerCheckpoints
from sharded_ckpt.hosting.patching import preceded, shadowed, wrap
from sharded_ckpt.hosting.versions import require_version
from sharded_ckpt.saving import background

_REPLACED = (
    *("_save_checkpoint", "save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state"),
    *("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler", "_load_rng_state"),
    "_load_best_model",
)


def attach(module: ModuleType) -> None:
    wrap(module.Trainer, "train", _train)


def _train(
    stock: Callable[..., Any], trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    checkpointer = checkpointer_of(trainer.accelerator)
    if checkpointer is None:
        return stock(trainer, resume_from_checkpoint, *args, **kwargs)
    require_version("transformers", sys.modules["transformers"].__version__)
    module = sys.modules["transformers.trainer"]
    checkpoints = TrainerCheckpoints(trainer, checkpointer.host)
    # On the base class, so that a subclass's overrides still run, and reach these through `super()`.
    for name in _REPLACED:
        wrap(module.Trainer, name, _dispatcher(name))
    with ExitStack() as stack:
        stack.enter_context(shadowed(trainer, _sharded_ckpt=checkpoints))
        stack.enter_context(preceded(trainer.callback_handler, "on_train_begin", checkpoints.finish_resume))
        # As training ends, stock lists its checkpoints and deletes some.
        if hasattr(module, "sort_checkpoints"):
            stack.enter_context(preceded(module, "sort_checkpoints", background.settle))
        else:
            stack.enter_context(preceded(trainer, "_sorted_checkpoints", background.settle))
        path = checkpoints.open(resume_from_checkpoint) if resume_from_checkpoint else None
        if path is not None and checkpoints.resuming:
            if not checkpoints.everyone_sees_state_file:
                # Stock reads its counters from this file on every rank, so each is shown a copy.
                path = stack.enter_context(tempfile.TemporaryDirectory())
                Path(path, STATE_FILE).write_text(checkpoints.state_text, encoding="utf-8")
            stack.enter_context(shadowed(module, deepspeed_load_checkpoint=checkpoints.deepspeed_load_checkpoint))
            skip = functools.partial(loaders.skip_in_the_same_epoch, module.skip_first_batches)
            stack.enter_context(shadowed(module, skip_first_batches=skip))
            stack.enter_context(preceded(trainer, "get_train_dataloader", checkpoints.keep_batch_size))
        try:
            return stock(trainer, path, *args, **kwargs)
        finally:
            background.settle()


@functools.cache
def _dispatcher(name: str) -> Callable[..., Any]:
    """Calls the method of `TrainerCheckpoints` with this name, which is given the stock call, bound."""

    def replacement(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        checkpoints = vars(trainer).get("_sharded_ckpt")
        bound = functools.partial(stock, trainer, *args, **kwargs)
        return bound() if checkpoints is None else getattr(checkpoints, name.lstrip("_"))(bound)

    return replacement
