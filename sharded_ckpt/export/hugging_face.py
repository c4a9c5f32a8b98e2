"""`hf`: sharded safetensors with an index, or a PEFT adapter, beside the checkpoint's config and tokenizer."""

import json
import re
from typing import Any

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.export import peft_adapter
from sharded_ckpt.export.contents import Contents
from sharded_ckpt.export.destination import Output
from sharded_ckpt.export.opened import AnyTensor, Opened
from sharded_ckpt.export.safetensors_file import write_files
from sharded_ckpt.memory import DTYPE_NAMES
from sharded_ckpt.notices import warn

LAYOUT = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_model\.safetensors|adapter_config\.json")

_INDEX, _CONFIG = "model.safetensors.index.json", "config.json"
_COMPANION = re.compile(
    r"(\w+_)?config\.json|(tokenizer|vocab|merges|chat_template|special_tokens_map|added_tokens|normalizer)\.[\w.]+"
    r"|[\w.]+\.(model|spm|tiktoken|codes)|(configuration|modeling|tokenization|\w*processing)_\w+\.py"
)
_MAX_COMPANION_BYTES = 2**30

_Weights = dict[str, AnyTensor]


def write(contents: Contents, output: Output) -> None:
    companions, weights = _companions(contents.opened), contents.weights()
    (_write_adapter if peft_adapter.CONFIG in companions else _write_model)(weights, companions, contents, output)


def _write_adapter(weights: _Weights, companions: dict[str, bytes], contents: Contents, output: Output) -> None:
    opened = contents.opened
    config = _parsed(peft_adapter.CONFIG, companions, opened)
    if not any(name.startswith("adapter_model.") for name in opened.source.files):  # else PEFT wrote them
        weights = peft_adapter.as_peft_saves_them(weights, config, opened.path)
    _write_small(companions, output)
    write_files({peft_adapter.WEIGHTS: weights}, contents, output)


def _write_model(weights: _Weights, companions: dict[str, bytes], contents: Contents, output: Output) -> None:
    opened = contents.opened
    if peft_adapter.has_live_names(weights):
        raise CheckpointError(f"{opened.path} has PEFT's layers, but no {peft_adapter.CONFIG}. {peft_adapter.BY_HAND}")
    if _CONFIG not in companions:
        warn(f"{opened.path} has no {_CONFIG}. Add one with config.save_pretrained, or give from_pretrained config=.")
    else:
        config = _parsed(_CONFIG, companions, opened)
        weights = _without_tied_head(weights, config)
        if contents.dtype is not None:
            companions[_CONFIG] = _as_json(_with_dtype(config, DTYPE_NAMES[contents.dtype]))
    shards = _shards(weights, contents)
    files = {f"model-{number:05d}-of-{len(shards):05d}.safetensors": each for number, each in enumerate(shards, 1)}
    write_files(files, contents, output)
    index = {
        "metadata": {"total_size": sum(map(contents.size_of, weights.values()))},
        "weight_map": {name: file for file, shard in files.items() for name in shard},
    }
    _write_small(companions | {_INDEX: _as_json(index)}, output)


def _write_small(files: dict[str, bytes], output: Output) -> None:
    for name, data in files.items():
        with output.create(name) as stream:
            stream.write(data)


def _companions(opened: Opened) -> dict[str, bytes]:
    found: dict[str, bytes] = {}
    for folder in opened.checkpoint.folders:
        for name in filter(_COMPANION.fullmatch, folder.files()):
            if name not in found and (data := folder.read(name, _MAX_COMPANION_BYTES)) is not None:
                found[name] = data
    return found


def _parsed(name: str, companions: dict[str, bytes], opened: Opened) -> dict[str, Any]:
    try:
        return dict(json.loads(companions[name]))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"The {name} of {opened.path} is not a JSON object ({error}). Mend it.") from None


def _without_tied_head(weights: _Weights, config: dict[str, Any]) -> _Weights:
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


def _shards(weights: _Weights, contents: Contents) -> list[_Weights]:
    shards: list[_Weights] = []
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
