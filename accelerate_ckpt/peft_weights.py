"""Which weights a PEFT model's checkpoint leaves out. As on stock, the script is expected to load the base model."""

from typing import Any

import torch

from sharded_ckpt.integration.state import Model


def is_peft(model: Any) -> bool:
    return hasattr(model, "peft_config")


def active_config(model: Any) -> Any:
    adapters = model.active_adapters  # a method after transformers' `add_adapter`, and a list on a PeftModel
    return model.peft_config[(adapters() if callable(adapters) else adapters)[0]]


def frozen_base(model: Any, unwrapped: Model) -> list[str]:
    if not is_peft(model):
        return []
    with unwrapped.plain() as module:
        return [
            name
            for name, parameter in module.named_parameters(remove_duplicate=False)
            if not parameter.requires_grad and set(model.peft_config).isdisjoint(name.split("."))
        ]


def left_out_of_a_save(model: Any, unwrapped: Model, weights: dict[str, Any]) -> list[str]:
    """The frozen base, except what PEFT itself would keep of it, such as embeddings that were resized."""
    frozen = [name for name in frozen_base(model, unwrapped) if name in weights]
    if not frozen:
        return []
    from peft import get_peft_model_state_dict

    hollow = {name: torch.empty(each.shape, device="meta") for name, each in weights.items() if torch.is_tensor(each)}
    with unwrapped.plain():
        kept = {name for each in model.peft_config for name in get_peft_model_state_dict(model, dict(hollow), each)}
    return [name for name in frozen if name not in kept]
