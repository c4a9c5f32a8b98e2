"""A module's weights, through its own `state_dict` and `load_state_dict`."""

import copy
import inspect
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from sharded_ckpt.adapters.load_plan import LoadPlan, for_training, is_saved_tensor
from sharded_ckpt.adapters.model import Model
from sharded_ckpt.adapters.tensors import identity, is_dense, is_sharded
from sharded_ckpt.adapters.torch.dtensor import is_sharding_hook
from sharded_ckpt.planning.boxes import KeyPath
from sharded_ckpt.state.shards import StandIn
from sharded_ckpt.state.stored import StoredTensor
from sharded_ckpt.state.tree import as_module, map_leaves

_LOADING_METHODS = ("load_state_dict", "_load_from_state_dict", "set_extra_state")


@for_training
def capture(model: Model) -> OrderedDict[str, Any]:
    with model.plain() as module:
        return as_module(module.state_dict())


@for_training
def restore(model: Model, path: KeyPath, stored: Any, plan: LoadPlan) -> None:
    if not isinstance(stored, Mapping):
        plan.problem(path, f"is a module here, but a {type(stored).__name__} in the checkpoint. Check the key.")
        return
    if model.cannot_load:
        plan.problem(path, model.cannot_load)
    metadata = getattr(stored, "_metadata", None)
    if metadata is not None:
        metadata = {plan.renamed(f"{name}.").removesuffix("."): dict(each) for name, each in metadata.items()}
    stored = plan.rename_keys(path, stored)
    plan.before += map(for_training, model.before_load)
    with model.plain() as module:
        live = {name: _origin(each) for name, each in module.state_dict().items()}
        real = [each for each in (*module.parameters(), *module.buffers()) if _has_shape(each)]
        trained = {identity(each) for each in module.parameters() if _has_shape(each)}
        own_memory = trained | {identity(each) for each in real}
        takes_part = any(map(_has_own_loading, module.modules()))
        # A tied weight is there if any of its names is.
        present = {identity(live[name]) for name in live if name in stored and _has_shape(live[name])}
        absent = [name for name in live if name not in stored]
        missing = [name for name in absent if not (_has_shape(live[name]) and identity(live[name]) in present)]
        used = {id(stored[name]) for name in live if isinstance(stored.get(name), StoredTensor)}
        unexpected = [name for name in stored if name not in live and id(stored[name]) not in used]
        reshaped = {name for name in live if name in stored and _differ_in_shape(live[name], stored[name])}
        mismatched = bool(missing or unexpected or reshaped)
        migrates = mismatched and takes_part and _accepts(module, stored, metadata, absent=set(absent) - set(missing))

    loaded: OrderedDict[str, Any] = OrderedDict()
    for name, saved in stored.items():
        if name not in live and not migrates:
            continue
        target: Any = live.get(name)
        # `state_dict` may have made a copy; then `load_state_dict` carries the values on to the module.
        if _has_shape(target) and not (migrates and name in reshaped) and not name.endswith("_extra_state"):
            plan.fill((*path, name), target, saved, trained=identity(target) in trained)
            takes_part |= identity(target) not in own_memory
            loaded[name] = target
        else:
            takes_part = True
            loaded[name] = _allocate_like(target, saved, (*path, name), plan)
    if not migrates:
        plan.compare_names(path, missing, unexpected)
    vars(loaded)["_metadata"] = metadata

    def finish() -> None:
        # Raw writes do not tell autograd, or caches keyed on it, that the values changed.
        torch.autograd.graph.increment_version([each for each in real if not each.is_inference()])
        if takes_part:
            with model.plain() as module:
                _load_leniently(module, loaded)
        for action in model.after_load:
            action()

    plan.after.append(for_training(finish))


def _allocate_like(live: Any, saved: Any, path: KeyPath, plan: LoadPlan) -> Any:
    if is_sharded(live):
        plan.fill(path, live, saved)
        return live
    return plan.materialize(saved)


def _origin(value: Any) -> Any:
    """A hook's copy of a stand-in could not pass what it is given on to the mirrors."""
    return value.origin if isinstance(value, StandIn) and value.origin is not None else value


def _has_shape(value: Any) -> bool:
    return is_dense(value) and not torch.nn.parameter.is_lazy(value)


def _differ_in_shape(live: Any, saved: Any) -> bool:
    return _has_shape(live) and is_saved_tensor(saved) and tuple(live.shape) != tuple(saved.shape)


def _has_own_loading(module: nn.Module) -> bool:
    hooks = (*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values())
    return not all(map(is_sharding_hook, hooks)) or any(
        name in vars(module) or getattr(type(module), name) is not getattr(nn.Module, name) for name in _LOADING_METHODS
    )


def _load_leniently(module: nn.Module, state_dict: Mapping[str, Any]) -> Any:
    """Names have been checked already, under the user's `strict`."""
    accepted = inspect.signature(module.load_state_dict).parameters
    if "strict" in accepted or any(each.kind is each.VAR_KEYWORD for each in accepted.values()):
        return module.load_state_dict(state_dict, strict=False)
    return module.load_state_dict(state_dict)


def _accepts(module: nn.Module, stored: Mapping[str, Any], metadata: Any, absent: set[str]) -> bool:
    """Whether the module's own loading code migrates these names and shapes. Tried on a copy that has no memory."""

    def placeholder(leaf: Any) -> Any:
        return torch.zeros((), dtype=leaf.dtype).expand(leaf.shape) if isinstance(leaf, StoredTensor) else leaf

    trial = OrderedDict(map_leaves(dict(stored), placeholder))
    vars(trial)["_metadata"] = copy.deepcopy(metadata)
    try:
        with warnings.catch_warnings(action="ignore"):
            result = _load_leniently(_hollow_copy(module), trial)
        return not set(result.missing_keys) - absent and not result.unexpected_keys
    except Exception:
        return False  # the mismatch is reported as it stands


def _hollow_copy(module: nn.Module) -> nn.Module:
    def hollow(tensor: torch.Tensor | None) -> torch.Tensor | None:
        return None if tensor is None else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    clone = object.__new__(type(module))
    vars(clone).update(vars(module))
    vars(clone).update(
        set_extra_state=lambda state: None,  # it would write to attributes that the copy shares
        _parameters={name: hollow(each) for name, each in module._parameters.items()},
        _buffers={name: hollow(each) for name, each in module._buffers.items()},
        _modules={name: None if child is None else _hollow_copy(child) for name, child in module._modules.items()},
    )
    for kind in ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"):
        hooks = vars(module)[kind].items()
        vars(clone)[kind] = {key: _rebound(hook, clone) for key, hook in hooks if not is_sharding_hook(hook)}
    return clone


def _rebound(hook: Any, clone: nn.Module) -> Any:
    """A pre-hook remembers the module that it was registered on."""
    return type(hook)(hook.hook, clone) if getattr(hook, "with_module", False) else hook
