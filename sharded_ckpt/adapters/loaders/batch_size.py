"""The global batch: how many samples one optimizer step trains on."""

from typing import Any

from sharded_ckpt.adapters.libraries import is_a
from sharded_ckpt.errors import CheckpointMismatchError


def accumulation_for(saved_batch: int, samples_per_step: int) -> int:
    """For `keep_batch_size`."""
    if saved_batch % samples_per_step:
        raise cannot_keep(saved_batch, f"that is no multiple of the {samples_per_step} that the ranks now take at once")
    return saved_batch // samples_per_step


def cannot_keep(saved_batch: int, reason: str) -> CheckpointMismatchError:
    return CheckpointMismatchError(
        f"keep_batch_size cannot keep the saved run's global batch of {saved_batch} samples: {reason}. "
        "Change the batch size or the number of ranks, or leave the option out."
    )


def describe_change(saved_batch: int, batch: int) -> str:
    return f"the global batch was {saved_batch} samples and is now {batch}"


def set_deepspeed_accumulation(model: Any, steps: int) -> None:
    """An engine accumulates by itself. Any other model is left alone."""
    if is_a(model, "deepspeed", "DeepSpeedEngine") and (before := model.gradient_accumulation_steps()) != steps:
        model.set_train_batch_size(model.train_batch_size() // before * steps)
        model.micro_steps = model.global_steps * steps
