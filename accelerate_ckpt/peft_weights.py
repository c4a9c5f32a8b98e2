"""Which weights a PEFT model's checkpoint leaves out. As on stock, the script is expected to load the base model."""

from typing import Any

import torch

from sharded_ckpt.integration.state import Model, frozen_names


def is_peft(model: Any) -> bool:
    return hasattr(model, "peft_config")


def frozen_base(model: Any, unwrapped: Model) -> list[str]:
    adapters = set(getattr(model, "peft_config", ()))
    return [name for name in frozen_names(unwrapped) if adapters.isdisjoint(name.split("."))] if is_peft(model) else []


def left_out_of_a_save(model: Any, unwrapped: Model, weights: dict[str, Any]) -> list[str]:
    """The frozen base, except what PEFT itself would keep of it, such as embeddings that were resized."""
    frozen = [name for name in frozen_base(model, unwrapped) if name in weights]
    if not frozen:
        return []
    from peft import get_peft_model_state_dict

    hollow = {name: torch.empty(each.shape, device="meta") for name, each in weights.items() if torch.is_tensor(each)}
    # A learnt prompt keeps nothing of the base, and PEFT would run its encoder on parameters that may be in shards.
    adapters = [name for name, config in model.peft_config.items() if not config.is_prompt_learning]
    with unwrapped.plain():
        kept = {name for each in adapters for name in get_peft_model_state_dict(model, dict(hollow), each)}
    return [name for name in frozen if name not in kept]
