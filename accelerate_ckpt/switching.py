"""Replaces `save_state` and `load_state` for the accelerators that are switched on. Others stay stock.

Accelerate's own pre-hooks cannot take over: it still writes the optimizers, and under FSDP runs them too late.
"""

from collections.abc import Callable, Mapping
from typing import Any

import accelerate

from accelerate_ckpt import loaders
from accelerate_ckpt.checkpointer import Checkpointer, checkpointer_of
from accelerate_ckpt.entries import CUSTOM
from sharded_ckpt import startup
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.hosting import switches
from sharded_ckpt.hosting.host import Host
from sharded_ckpt.hosting.patching import wrap
from sharded_ckpt.hosting.versions import require_version
from sharded_ckpt.saving import background

_UNSUPPORTED = ("XLA", "MEGATRON_LM")


def switch_on(accelerator: Any, options: Mapping[str, Any]) -> None:
    if not isinstance(accelerator, accelerate.Accelerator):
        raise CheckpointError(
            f"enable() takes an Accelerator, not a {type(accelerator).__name__}. "
            "For a Trainer, pass trainer.accelerator."
        )
    require_version("accelerate", accelerate.__version__)
    if accelerator.distributed_type.name in _UNSUPPORTED:
        raise CheckpointError(
            f"sharded-ckpt is switched on, but does not support {accelerator.distributed_type.name}. "
            "Use DDP, FSDP, tensor parallelism or DeepSpeed, or switch it off."
        )
    outside = switches.from_accelerate_config() or {}
    accelerator._sharded_ckpt = Checkpointer(Host({**outside, **options}, trusted=CUSTOM))
    for loader in accelerator._dataloaders:
        loaders.track(loader)
    wrap(accelerate.Accelerator, "save_state", _save_state)
    wrap(accelerate.Accelerator, "load_state", _load_state)
    wrap(accelerate.Accelerator, "prepare_data_loader", _prepare_data_loader)
    wrap(accelerate.Accelerator, "end_training", _end_training)
    startup.when_imported("transformers.trainer", "accelerate_ckpt.trainer")


def _save_state(stock: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    ours = checkpointer_of(accelerator)
    return (stock if ours is None else ours.save_state)(accelerator, *args, **kwargs)


def _load_state(stock: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    ours = checkpointer_of(accelerator)
    return (stock if ours is None else ours.load_state)(accelerator, *args, **kwargs)


def _prepare_data_loader(stock: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    loader = stock(accelerator, *args, **kwargs)
    if checkpointer_of(accelerator) is not None:
        loaders.track(loader)
    return loader


def _end_training(stock: Callable[[Any], None], accelerator: Any) -> None:
    try:
        background.settle()
    finally:
        stock(accelerator)
