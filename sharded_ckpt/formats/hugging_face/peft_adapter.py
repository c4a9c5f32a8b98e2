"""A PEFT model's weights under the names that PEFT saves, which leave out the adapter's own name."""

import re
from typing import Any

from sharded_ckpt.errors import CheckpointError, some
from sharded_ckpt.state.stored import AnyTensor

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BY_HAND = "Call sharded_ckpt.load(path, {'model': peft_model}, strict=False), and then its save_pretrained."

# Other methods rename, prune or compute what they save, which takes the live model.
_METHODS = ("LORA", "IA3", "LOHA", "LOKR")
_IN_A_LAYER = re.compile(
    r"(?P<head>.*\.(?:(?:lora|ia3|hada|lokr)_\w+|trainable_tokens_delta))\.(?P<adapter>[^.]+)(?P<tail>\.\w+)?"
)
_IN_A_COPY = re.compile(r"(?P<head>.*)\.modules_to_save\.(?P<adapter>[^.]+)(?P<tail>\..+)")
_COPIES_OF_THE_BASE = re.compile(r".*\.(original_module|trainable_tokens_original|token_adapter\.base_layer)\..*")
_WRAPPER = "base_model.model."


def has_live_names(weights: dict[str, AnyTensor]) -> bool:
    return any(map(_adapter_in, weights))


def as_peft_saves_them(weights: dict[str, AnyTensor], config: dict[str, Any], path: str) -> dict[str, AnyTensor]:
    adapters = sorted({match["adapter"] for match in map(_adapter_in, weights) if match})
    if (method := config.get("peft_type")) not in _METHODS or len(adapters) != 1:
        held = f"a PEFT adapter of type {method}" if method not in _METHODS else f"the adapters [{some(adapters)}]"
        raise CheckpointError(f"{path} holds {held}, and this export takes one of {', '.join(_METHODS)}. {BY_HAND}")
    # A model that was given its adapter in place has no PeftModel around it.
    prefix = "" if all(name.startswith(_WRAPPER) for name in weights) else _WRAPPER
    return {prefix + _saved(name): each for name, each in weights.items() if not _COPIES_OF_THE_BASE.fullmatch(name)}


def _adapter_in(name: str) -> re.Match[str] | None:
    match = _IN_A_COPY.fullmatch(name) or _IN_A_LAYER.fullmatch(name)
    return match if match and match["adapter"] not in ("weight", "bias") else None


def _saved(name: str) -> str:
    if (match := _adapter_in(name)) is None:
        return name
    head = match["head"]
    return head if head.endswith(".lora_magnitude_vector") else head + (match["tail"] or "")
