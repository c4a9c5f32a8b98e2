"""`hf`: sharded safetensors with an index, or a PEFT adapter, beside the checkpoint's config and tokenizer."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.base import OutputFile, small_file
from sharded_ckpt.formats.contents import Contents, Origin
from sharded_ckpt.formats.hugging_face import peft_adapter
from sharded_ckpt.formats.safetensors import lay_out_shards
from sharded_ckpt.memory import DTYPE_NAMES
from sharded_ckpt.reporting import warn
from sharded_ckpt.state.stored import AnyTensor

FILES = r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_model\.safetensors|adapter_config\.json"

_INDEX, _CONFIG = "model.safetensors.index.json", "config.json"
# The config, the tokenizer and custom code, which `save_pretrained` puts beside the weights.
PRETRAINED_FILES = (
    r"(\w+_)?config\.json|(tokenizer|vocab|merges|chat_template|special_tokens_map|added_tokens|normalizer)\.[\w.]+"
    r"|[\w.]+\.(model|spm|tiktoken|codes)|(configuration|modeling|tokenization|\w*processing)_\w+\.py"
)


def lay_out(contents: Contents) -> Iterator[OutputFile]:
    origin, weights = contents.origin, contents.weights()
    companions = origin.files_beside(PRETRAINED_FILES)
    if peft_adapter.CONFIG not in companions:
        yield from _lay_out_model(weights, companions, contents)
        return
    config = _parsed(peft_adapter.CONFIG, companions, origin)
    if not any(name.startswith("adapter_model.") for name in origin.source.files):  # else PEFT wrote them
        weights = peft_adapter.as_peft_saves_them(weights, config, origin.path)
    yield from itertools.starmap(small_file, companions.items())
    yield from lay_out_shards({peft_adapter.WEIGHTS: weights}, contents)


def _lay_out_model(
    weights: dict[str, AnyTensor], companions: dict[str, bytes], contents: Contents
) -> Iterator[OutputFile]:
    origin = contents.origin
    if peft_adapter.has_live_names(weights):
        raise CheckpointError(f"{origin.path} has PEFT's layers, but no {peft_adapter.CONFIG}. {peft_adapter.BY_HAND}")
    if _CONFIG not in companions:
        warn(f"{origin.path} has no {_CONFIG}. Add one with config.save_pretrained, or give from_pretrained config=.")
    else:
        config = _parsed(_CONFIG, companions, origin)
        weights = _without_tied_head(weights, config)
        if contents.dtype is not None:
            companions[_CONFIG] = _as_json(_with_dtype(config, DTYPE_NAMES[contents.dtype]))
    shards = _shards(weights, contents)
    files = {f"model-{number:05d}-of-{len(shards):05d}.safetensors": each for number, each in enumerate(shards, 1)}
    yield from lay_out_shards(files, contents)
    index = {
        "metadata": {"total_size": sum(map(contents.size_of, weights.values()))},
        "weight_map": {name: file for file, shard in files.items() for name in shard},
    }
    yield from itertools.starmap(small_file, (companions | {_INDEX: _as_json(index)}).items())


def _parsed(name: str, companions: dict[str, bytes], origin: Origin) -> dict[str, Any]:
    try:
        return dict(json.loads(companions[name]))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"The {name} of {origin.path} is not a JSON object ({error}). Mend it.") from None


def _without_tied_head(weights: dict[str, AnyTensor], config: dict[str, Any]) -> dict[str, AnyTensor]:
    """Only a tie that the config declares is made again on loading. Any other is written under each of its names."""
    head = weights.get("lm_head.weight")
    if config.get("tie_word_embeddings") is not True or sum(each is head for each in weights.values()) < 2:
        return weights
    return {name: each for name, each in weights.items() if name != "lm_head.weight"}


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """`from_pretrained` casts the weights to the dtype that the config names."""

    def changed(key: str, value: Any) -> Any:
        if key.endswith("_config") and isinstance(value, dict) and "model_type" in value:
            return _with_dtype(value, dtype)
        return dtype if key == "torch_dtype" else value

    return {key: changed(key, value) for key, value in config.items()} | {"dtype": dtype}


def _shards(weights: dict[str, AnyTensor], contents: Contents) -> list[dict[str, AnyTensor]]:
    shards: list[dict[str, AnyTensor]] = []
    room = 0
    for name, tensor in weights.items():
        if not shards or contents.size_of(tensor) > room:
            shards.append({})
            room = contents.shard_bytes
        shards[-1][name] = tensor
        room -= contents.size_of(tensor)
    return shards


def _as_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
