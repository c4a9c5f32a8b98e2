"""Sharded, reshardable checkpoints for Accelerate and transformers.Trainer: `enable(accelerator)`."""

# `accelerate launch` imports this package to read its config file, so nothing heavy is imported until it is used.
import importlib.util
from typing import Any

from sharded_ckpt.integration.patching import when_imported

__all__ = ["enable", "step"]

if importlib.util.find_spec("accelerate") is None:
    raise ImportError("accelerate_ckpt needs Accelerate. Install it with: pip install 'sharded-ckpt[accelerate]'")

# Scripts look for their last checkpoint before they have an accelerator to switch on.
when_imported("transformers.trainer_utils", "accelerate_ckpt.patches")


def enable(accelerator: Any, **options: Any) -> None:
    """Route this accelerator's `save_state` and `load_state` through `sharded_ckpt`.

    Options that are not given come from the config file, then from `SHARDED_CKPT`, then from docs/engine.md.
    """
    from accelerate_ckpt.switching import switch_on

    switch_on(accelerator, options)


def step(accelerator: Any) -> None:
    """The point at which `save_on_signal` and `local_dir` may save, for a loop that has no prepared loader."""
    from accelerate_ckpt.state_checkpoints import checkpoints_of

    if (ours := checkpoints_of(accelerator)) is not None:
        ours.is_stepped_by_the_script = True
        ours.step(accelerator)
