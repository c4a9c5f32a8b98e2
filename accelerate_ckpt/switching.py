"""Replaces `save_state` and `load_state` for the accelerators that are switched on. Others stay stock.

Accelerate's own pre-hooks cannot take over: it still writes the optimizers, and under FSDP runs them too late.
"""

from collections.abc import Callable, Mapping
from typing import Any

import accelerate

from accelerate_ckpt import loader_patches
from accelerate_ckpt.patches import ACCELERATOR, TRAINER
from accelerate_ckpt.state_checkpoints import StateCheckpoints, checkpoints_of
from sharded_ckpt import CheckpointError
from sharded_ckpt.integration import switches
from sharded_ckpt.integration.checkpoints import saver
from sharded_ckpt.integration.state import require_supported
from sharded_ckpt.integration.versions import require_version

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
    accelerator._sharded_ckpt = StateCheckpoints({**outside, **options})
    for loader in accelerator._dataloaders:
        loader_patches.follow(accelerator, loader)
    ACCELERATOR.watch()
    TRAINER.watch()


def init(stock: Callable[..., None], accelerator: Any, *args: Any, **kwargs: Any) -> None:
    """Switches on every Accelerator of a script that was launched with the config key or `SHARDED_CKPT`."""
    switched_on = switches.from_accelerate_config() is not None
    stock(accelerator, *args, **kwargs)
    if switched_on:
        switch_on(accelerator, {})


def prepare(stock: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    known = len(accelerator._optimizers)
    prepared = stock(accelerator, *args, **kwargs)
    if (ours := checkpoints_of(accelerator)) is not None and len(accelerator._optimizers) > known:
        require_supported(accelerator._models, accelerator._optimizers)
        if not ours.belongs_to_a_trainer and not known:
            ours.check_setup(accelerator)
    return prepared


def save_state(stock: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    ours = checkpoints_of(accelerator)
    return (stock if ours is None else ours.save_state)(accelerator, *args, **kwargs)


def load_state(stock: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    ours = checkpoints_of(accelerator)
    return (stock if ours is None else ours.load_state)(accelerator, *args, **kwargs)


def end_training(stock: Callable[[Any], None], accelerator: Any) -> None:
    try:
        if (ours := checkpoints_of(accelerator)) is not None:
            ours.end_training(accelerator)
        saver.settle()
        saver.release_memory()
    finally:
        stock(accelerator)
