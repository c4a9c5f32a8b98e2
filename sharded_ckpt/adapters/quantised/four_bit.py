"""bitsandbytes' 4-bit weights. Their scales are in `state_dict`, but its `load_state_dict` does not take them back."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from sharded_ckpt.adapters.libraries import loaded_class


def four_bit_layers(root: nn.Module) -> dict[str, nn.Module]:
    """By the prefix of the entries that hold each one's scales."""
    if (kind := loaded_class("bitsandbytes.nn.modules", "Linear4bit")) is None:
        return {}
    found = (pair for pair in root.named_modules(remove_duplicate=False) if isinstance(pair[1], kind))
    return {f"{name}.weight.".removeprefix("."): each for name, each in found}


def install_scales(layer: Any, entries: Mapping[str, Any]) -> None:
    kind = sys.modules["bitsandbytes.functional"].QuantState
    layer.quant_state = layer.weight.quant_state = kind.from_dict(dict(entries), device=layer.weight.device)
