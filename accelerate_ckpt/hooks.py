"""Users' pre-hooks for `save_state` and `load_state`, which may take over a model's saving and loading."""

from typing import Any

from accelerate_ckpt import entries
from sharded_ckpt.integration.state import LiveState, as_module, capture_module, numbered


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
