"""The weights of a Trainer's checkpoint as `from_pretrained` and PEFT open them, by the host's own saving code."""

import dataclasses
import os
import re
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch

from accelerate_ckpt import peft_weights
from accelerate_ckpt.patches import WEIGHT_WRITERS
from sharded_ckpt.integration.checkpoints import HostCheckpoints
from sharded_ckpt.integration.patching import shadowed
from sharded_ckpt.integration.state import Model, StoredTensor, capture_module, is_dense, is_quantised
from sharded_ckpt.integration.stock import Conversion, TracedTensor, converted_back, traced

Published = dict[str, dict[str, Conversion | torch.Tensor]]  # by file, and by the name in it

_PUBLISHED_FILE = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)")


def can_be_traced(model: Any, weights: Mapping[str, Any]) -> bool:
    """Quantised and offloaded models, and those that transformers shards, are saved from the model itself."""
    has_quantiser = getattr(model, "hf_quantizer", None) is not None and not peft_weights.is_peft(model)
    is_offloaded = not {"cpu", "disk"}.isdisjoint(getattr(model, "hf_device_map", {}).values())
    is_distributed = getattr(getattr(model, "config", None), "distributed_config", None) is not None
    is_ordinary = not (has_quantiser or is_offloaded or is_distributed or _saves_in_its_own_way(model))
    return is_ordinary and all(
        is_dense(each) and (peft_weights.is_peft(model) or not is_quantised(each)) for each in weights.values()
    )


def _saves_in_its_own_way(model: Any) -> bool:
    """Such code may hand a traced tensor's made-up address to a writer that we do not replace."""
    save = getattr(model, "save_pretrained", None)
    homes = (getattr(save, "__module__", ""), getattr(save, "__globals__", {}).get("__name__", ""))
    return save is not None and not all(each.startswith(("transformers.", "peft.")) for each in homes)


def publish(
    save: Callable[[dict[str, Any]], object], folder: str, weights: Mapping[str, Any], spell: Callable[[str], str]
) -> Published:
    """Has the host `save` into the folder. It writes its small files, and its weights' files are only noted."""
    published: Published = {}

    def note(tensors: Mapping[str, Any], filename: Any, metadata: Any = None) -> None:
        published[os.path.relpath(filename, folder)] = {
            name: each.conversion() if isinstance(each, TracedTensor) else each for name, each in tensors.items()
        }

    with ExitStack() as stack:
        for module, function in WEIGHT_WRITERS.items():
            if module in sys.modules:
                stack.enter_context(shadowed(sys.modules[module], **{function: note}))
        save({spell(name): each for name, each in traced(weights).items()})
    return published


def contents_of(published: Published, weights: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {
        file: {name: each.of(weights) if isinstance(each, Conversion) else each for name, each in tensors.items()}
        for file, tensors in published.items()
    }


def names_used(published: Published) -> set[str]:
    conversions = (each for tensors in published.values() for each in tensors.values() if isinstance(each, Conversion))
    return {name for each in conversions for name in (*each.names, *(part.name for part in each.parts or ()))}


def under_live_names(stored: Any, plain: Any, model: Model, host: HostCheckpoints) -> Any:
    """A stock checkpoint's weights, with the host's conversions undone. Every rank calls this."""
    if not isinstance(stored, dict) or not hasattr(plain, "save_pretrained"):
        return stored
    weights = capture_module(model)
    files = {file for each in stored.values() if isinstance(each, StoredTensor) for file in each.files}
    is_adapter = peft_weights.is_peft(plain) and not stored.keys() <= weights.keys()
    if not is_adapter and not any(map(_PUBLISHED_FILE.fullmatch, files)):
        return stored

    def trace(_: object) -> dict[str, Conversion]:
        # If that fails, the stored names are compared with the model's as they are.
        with tempfile.TemporaryDirectory() as folder, suppress(Exception):
            published = publish(lambda each: plain.save_pretrained(folder, state_dict=each), folder, weights, str)
            in_root = (pair for file, tensors in published.items() if "/" not in file for pair in tensors.items())
            return {
                name: dataclasses.replace(each, compute=None) for name, each in in_root if isinstance(each, Conversion)
            }
        return {}

    return (
        converted_back(stored, host.decide("match the stored weights", None, trace))
        if can_be_traced(plain, weights)
        else stored
    )
