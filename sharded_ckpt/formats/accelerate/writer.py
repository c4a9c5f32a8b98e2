"""`accelerate`: the files that `load_state` opens."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.base import OutputFile
from sharded_ckpt.formats.contents import Contents
from sharded_ckpt.formats.foreign import names
from sharded_ckpt.formats.safetensors import file_for
from sharded_ckpt.formats.torch_save.optimizers import by_position, warn_of_unusual_order
from sharded_ckpt.memory import tensor_of
from sharded_ckpt.state.stored import is_tensor
from sharded_ckpt.state.tree import RANDOM_STREAMS, is_random_state

FILES = (
    r"model(_\d+)?\.safetensors|(optimizer|scheduler|dl_state_dict)(_\d+)?\.bin|scaler\.pt"
    r"|(random_states|custom_checkpoint)_\d+\.pkl"
)

_ENTRY = re.compile(r"(model|optimizer|scheduler|scaler|dataloader|custom)(_[0-9]+)?")
_FILE_OF = {
    "optimizer": "optimizer{}.bin",
    "scheduler": "scheduler{}.bin",
    "scaler": "scaler.pt",
    "dataloader": "dl_state_dict{}.bin",
    "custom": "custom_checkpoint{}.pkl",
}
SAFETENSORS_MODEL, PICKLED_MODEL, FSDP_MODEL = "model{}.safetensors", "pytorch_model{}.bin", "pytorch_model_fsdp{}.bin"


def state_files(tree: Mapping[Any, Any], model_file: str = SAFETENSORS_MODEL) -> dict[str, Any]:
    """What each file holds. The models come last, and are numbered without those that a hook saved by itself."""
    files, models = {}, []
    for match in filter(None, (_ENTRY.fullmatch(key) for key in tree if isinstance(key, str))):
        if match[1] == "model":
            models.append(tree[match[0]])
        else:
            files[_FILE_OF[match[1]].format(match[2] or "")] = tree[match[0]]
    for number, weights in enumerate(models):
        name = model_file.format(f"_{number}" if number else "")
        files[name] = without_ties(weights) if model_file == SAFETENSORS_MODEL else weights
    return files


def without_ties(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Each tensor under its first name."""

    def key_of(tensor: Any) -> object:
        is_live = isinstance(tensor, torch.Tensor) and tensor.numel()
        return (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()) if is_live else id(tensor)

    first = {key_of(each): name for name, each in reversed(list(weights.items())) if is_tensor(each)}
    return {name: each for name, each in weights.items() if is_tensor(each) and first[key_of(each)] == name}


def accelerates_random_state(streams: Mapping[str, Any], step: int, devices: int) -> dict[str, Any]:
    """A rank's `random_states` file, from its global streams."""
    states = trainers_random_state(streams, devices)
    named = {"python": "random_state", "numpy": "numpy_random_seed", "cpu": "torch_manual_seed"}
    return {"step": step} | {named.get(kind, f"torch_{kind}_manual_seed"): each for kind, each in states.items()}


def trainers_random_state(streams: Mapping[str, Any], devices: int | None) -> dict[str, Any]:
    """A rank's `rng_state` file. Stock sets each of the node's `devices`, of which the rank uses one."""
    own = streams[RANDOM_STREAMS]
    states = {"python": own["python"], "numpy": own["numpy"], "cpu": tensor_of(own["torch"])}
    for kind in own.keys() - {"rank", "python", "numpy", "torch"}:
        states[kind] = tensor_of(own[kind]) if devices is None or kind == "mps" else [tensor_of(own[kind])] * devices
    return states


def lay_out(contents: Contents) -> Iterator[OutputFile]:
    origin = contents.origin
    stored = [key for key in origin.source.entries() if _ENTRY.fullmatch(str(key))]
    tree = (
        origin.select(contents.entries)
        if contents.entries
        else origin.tree({*stored, "model", "optimizer", "scheduler"})
    )
    tree = contents.prepared(tree)
    if not any(map(names.is_weights, tree.values())):
        raise CheckpointError(f"{origin.path} has no entry called model. Export it as .pt, and load that yourself.")
    warn_of_unusual_order(list(tree.values()), tree.get("model", {}))
    files = state_files({key: by_position(each) for key, each in tree.items()})
    for rank, own in enumerate(origin.trees_of_ranks(["random", "step"])):
        if is_random_state(own.get("random")):
            files[f"random_states_{rank}.pkl"] = accelerates_random_state(own["random"], own.get("step", 0), rank + 1)
    return contents.filled([file_for(name, each, dtype_of=contents.dtype_of) for name, each in files.items()])
