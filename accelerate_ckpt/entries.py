"""An accelerator's live objects under the keys that they have in a checkpoint."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from sharded_ckpt.integration.state import GlobalStreams, is_sharded, numbered

RANDOM, STEP, ITERATION, CUSTOM, PACE = "random", "step", "iteration", "custom_", "pace"
HOOK_FILES = "hook_files"


def keyed(name: str, objects: Iterable[Any]) -> dict[str, Any]:
    return {numbered(name, index): each for index, each in enumerate(objects) if each is not None}


def shared_entries(accelerator: Any) -> dict[str, Any]:
    """What is the same on every rank, or sharded among them."""
    return keyed("model", accelerator._models) | keyed("optimizer", accelerator._optimizers)


def own_entries(accelerator: Any) -> dict[str, Any]:
    """What may differ between ranks, in the order of restoring: the random state last, since others draw from it."""
    return {
        **keyed("scheduler", accelerator._schedulers),
        **keyed("scaler", [accelerator.scaler]),
        **{f"{CUSTOM}{index}": each for index, each in enumerate(accelerator._custom_objects)},
        RANDOM: GlobalStreams(),
    }


def is_replicated(accelerator: Any) -> bool:
    """Whether Accelerate runs plain DDP, where rank 0 holds every weight and all optimizer state."""
    if not accelerator.distributed_type.name.startswith("MULTI_") or accelerator.num_processes == 1:
        return False
    if any(hasattr(each.optimizer, "consolidate_state_dict") for each in accelerator._optimizers):
        return False
    return not any(
        getattr(model, "_ddp_params_and_buffers_to_ignore", None) or any(map(is_sharded, model.parameters()))
        for model in accelerator._models
    )


def trained_tensors(accelerator: Any) -> Iterator[torch.Tensor]:
    """A few tensors that every step changes, and changes alike on every rank."""
    for model in accelerator._models:
        trained = [each for each in model.parameters() if each.requires_grad]
        yield from trained[:: max(1, len(trained) // 8)]
