"""`hf`: sharded safetensors with an index, or a PEFT adapter, beside the checkpoint's config and tokenizer."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.accelerate.writer import trainers_random_state
from sharded_ckpt.formats.base import OutputFile, small_file
from sharded_ckpt.formats.contents import Contents, Origin
from sharded_ckpt.formats.hugging_face import peft_adapter
from sharded_ckpt.formats.safetensors import SafetensorsFile, Weights
from sharded_ckpt.formats.torch_save.archive import TorchFile
from sharded_ckpt.formats.torch_save.optimizers import in_order_of, with_trainers_two_groups
from sharded_ckpt.memory import DTYPE_NAMES
from sharded_ckpt.reporting import warn
from sharded_ckpt.state.stored import AnyTensor

FILES = r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_model\.safetensors|adapter_config\.json"
FILES += r"|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth|trainer_state\.json"

_INDEX, _CONFIG, _TRAINER_STATE = "model.safetensors.index.json", "config.json", "trainer_state.json"
# The config, the tokenizer and custom code, which `save_pretrained` puts beside the weights.
PRETRAINED_FILES = (
    r"(\w+_)?config\.json|(tokenizer|vocab|merges|chat_template|special_tokens_map|added_tokens|normalizer)\.[\w.]+"
    r"|[\w.]+\.(model|spm|tiktoken|codes)|(configuration|modeling|tokenization|\w*processing)_\w+\.py"
)


def lay_out(contents: Contents) -> Iterator[OutputFile]:
    origin = contents.origin
    companions = origin.files_beside(PRETRAINED_FILES)
    if any(b'"auto_map"' in text for name, text in companions.items() if name.endswith("config.json")):
        companions |= origin.files_beside(r"\w+\.py")  # custom code
    is_whole_run = not contents.entries and contents.dtype is None and not contents.rename
    if is_whole_run and (state := origin.tree(["trainer_state"]).get("trainer_state")):
        yield from _lay_out_training_state(contents)
        companions |= origin.files_beside(r"training_args\.bin") | {_TRAINER_STATE: state.encode()}
    # A Trainer's save has these under the names that the host publishes, which it may have converted.
    published = (
        origin.stock_weights()
        if "trainer_state" in origin.source.entries() and list(contents.entries) in ([], ["model"])
        else {}
    )
    if adapters := {name: each for name, each in published.items() if name.endswith(peft_adapter.WEIGHTS)}:
        companions |= origin.files_beside(f"[^/]+/{re.escape(peft_adapter.CONFIG)}")
        yield from itertools.starmap(small_file, companions.items())
        yield from _safetensors(contents.prepared(adapters), contents)
        return
    merged = {name: tensor for each in published.values() for name, tensor in each.items()}
    weights = contents.prepared({"model": merged})["model"] if merged else contents.weights()
    if peft_adapter.CONFIG not in companions:
        yield from _lay_out_model(weights, companions, contents)
        return
    config = _parsed(peft_adapter.CONFIG, companions, origin)
    if not any(name.startswith("adapter_model.") for name in origin.source.files):  # else PEFT wrote them
        weights = peft_adapter.as_peft_saves_them(weights, config, origin.path)
    yield from itertools.starmap(small_file, companions.items())
    yield from _safetensors({peft_adapter.WEIGHTS: weights}, contents)


def _lay_out_training_state(contents: Contents) -> Iterator[OutputFile]:
    """What a stock Trainer resumes from."""
    origin = contents.origin
    tree = with_trainers_two_groups(origin.tree(["model", "optimizer", "scheduler", "scaler"]))
    if "optimizer" in tree:
        tree["optimizer"] = in_order_of(tree.get("model", {}), tree["optimizer"])
    files = {f"{key}.pt": each for key, each in tree.items() if key != "model"}
    is_distributed = (origin.source.world_size or 1) > 1
    for rank, own in enumerate(origin.trees_of_ranks(["random"])):
        if own:
            name = f"rng_state_{rank}.pth" if is_distributed else "rng_state.pth"
            files[name] = trainers_random_state(own["random"], rank + 1 if is_distributed else None)
    return contents.filled([TorchFile(name, each) for name, each in files.items()])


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
    yield from _safetensors(files, contents)
    index = {
        "metadata": {"total_size": sum(map(contents.size_of, weights.values()))},
        "weight_map": {name: file for file, shard in files.items() for name in shard},
    }
    yield from itertools.starmap(small_file, (companions | {_INDEX: _as_json(index)}).items())


def _safetensors(files: Mapping[str, Weights], contents: Contents) -> Iterator[OutputFile]:
    return contents.filled([SafetensorsFile(name, each, dtype_of=contents.dtype_of) for name, each in files.items()])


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
