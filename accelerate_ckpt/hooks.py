"""Users' pre-hooks for `save_state` and `load_state`, which may take over a model's saving and loading."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from accelerate_ckpt import entries
from sharded_ckpt import CheckpointDamagedError
from sharded_ckpt.integration.resume import Resume
from sharded_ckpt.integration.state import LiveState, RankUnion, as_module, capture_module, numbered


def capture_after_save_hooks(accelerator: Any, live: LiveState, path: str) -> dict[str, Any]:
    """A hook may edit the list of weights, and takes over the saving of any that it removes."""
    hooks = list(accelerator._save_model_state_pre_hook.values())
    if not hooks:
        return live.capture()
    keys = [] if _is_sharding(accelerator) else list(entries.keyed("model", accelerator._models))
    offered = {key: capture_module(live.models[key,]) for key in keys}
    weights = list(offered.values())
    for hook in hooks:
        hook(accelerator._models, weights, path)
    # Each keeps its model's key, since hooks often remove weights on the main process only.
    key_of = {id(each): key for key, each in offered.items()}
    free = iter([key for key in keys if id(offered[key]) not in map(id, weights)])
    kept = {key_of.get(id(each)) or next(free, f"model_{n}"): each for n, each in enumerate(weights)}
    rest = {key: each for key, each in live.capture().items() if key not in keys}
    return {key: as_module(each) for key, each in kept.items()} | rest


def capture_with_hooks_files(accelerator: Any, live: LiveState) -> dict[str, Any]:
    """For the local tier, which replicates and deletes only what is in the tree."""
    with tempfile.TemporaryDirectory() as folder:
        tree = capture_after_save_hooks(accelerator, live, folder)
        paths = (each for each in Path(folder).rglob("*") if each.is_file())
        files = {each.relative_to(folder).as_posix(): torch.from_numpy(np.fromfile(each, np.uint8)) for each in paths}
    return tree | {entries.HOOK_FILES: RankUnion(files)}


@contextmanager
def folder_for_load_hooks(resume: Resume, path: str) -> Iterator[str]:
    """The checkpoint's own, unless the hooks' files are in its tree."""
    if entries.HOOK_FILES not in resume.checkpoint.source.entries():
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        for name, stored in resume.tree[entries.HOOK_FILES].items():
            if not (file := Path(folder, name)).resolve().is_relative_to(Path(folder).resolve()):
                raise CheckpointDamagedError(f"{path} is damaged: its file {name!r} is not within it.")
            file.parent.mkdir(parents=True, exist_ok=True)
            resume.for_hooks({name: stored}, ())[name].numpy().tofile(file)
        yield folder


def run_load_hooks(accelerator: Any, tree: dict[str, Any], path: str, *, renumbered: bool) -> list[str]:
    """Returns the keys of the models whose loading a hook took over. Stock stores the others `renumbered`."""
    offered = {} if _is_sharding(accelerator) else entries.keyed("model", accelerator._models)
    models = list(offered.values())
    for hook in accelerator._load_model_state_pre_hook.values():
        hook(models, path)
    kept = [key for key, model in offered.items() if any(model is each for each in models)]
    stored = {key: tree.pop(key) for key in offered if key in tree}
    for index, key in enumerate(kept):
        if (source := numbered("model", index) if renumbered else key) in stored:
            tree[key] = stored[source]
    return [key for key in offered if key not in kept]


def _is_sharding(accelerator: Any) -> bool:
    """Then stock gives hooks no weights and no models."""
    return accelerator.distributed_type.name in ("FSDP", "DEEPSPEED")
