"""A module's weights, through its own `state_dict` and `load_state_dict`."""

import functools
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn

from sharded_ckpt.adapters.load_plan import LoadPlan, for_training, is_saved_tensor
from sharded_ckpt.adapters.model import Model
from sharded_ckpt.adapters.own_loading import Incompatible, call_load_state_dict, run_own_loading
from sharded_ckpt.adapters.quantised.four_bit import four_bit_layers, install_scales
from sharded_ckpt.adapters.tensors import identity, is_dense, is_sharded, shards_of
from sharded_ckpt.adapters.torch.dtensor import is_sharding_hook
from sharded_ckpt.planning.boxes import KeyPath
from sharded_ckpt.state.shards import StandIn
from sharded_ckpt.state.stored import StoredTensor
from sharded_ckpt.state.subclasses import is_quantised
from sharded_ckpt.state.tree import as_module, is_stored_quantised

_LOADING_METHODS = ("load_state_dict", "_load_from_state_dict")
_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")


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
    with model.plain() as module:
        live = {name: _origin(each) for name, each in module.state_dict().items()}
        parameters = {identity(each) for each in module.parameters() if _has_shape(each)}
        own_memory = parameters | {identity(each) for each in module.buffers() if _has_shape(each)}
        layers = four_bit_layers(module)
        loaders = [each for submodule in module.modules() for each in _loading_code_of(submodule)]
    # A lazy module that had never run when it was saved has nothing to load.
    unshaped = {name for name, each in stored.items() if torch.nn.parameter.is_lazy(each)}
    stored = {name: each for name, each in stored.items() if name not in unshaped} if unshaped else stored
    for prefix, layer in layers.items():
        if scales := {name.removeprefix(prefix): each for name, each in stored.items() if name.startswith(prefix)}:
            live, stored = (
                {name: each for name, each in side.items() if not name.startswith(prefix)} for side in (live, stored)
            )
            plan.after.append(functools.partial(install_scales, layer, plan.materialize(scales)))
    fits = live.keys() == stored.keys() and not any(_differ_in_shape(live[name], stored[name]) for name in live)
    is_users = any(not str(getattr(each, "__module__", "")).startswith("torch.") for each in loaders)
    # torch's own code, such as BatchNorm's, does nothing but copy unless it has names or shapes to migrate.
    if not model.cannot_load and (is_users or (loaders and not fits)):
        plan.findings.ran_loading_code |= is_users or any(name.endswith("_extra_state") for name in stored)
        made = {name: each for name, each in live.items() if is_sharded(each) and identity(each) not in own_memory}
        made |= {
            name: each for name, each in live.items() if is_quantised(each) or is_stored_quantised(stored.get(name))
        }
        missing, unexpected = _through_own_code(model, path, stored, metadata, made, plan)
    else:
        plan.before += map(for_training, model.before_load)
        missing, unexpected = (
            [name for name in live if name not in stored],
            [name for name in stored if name not in live],
        )
        loaded = _fill_by_name(live, stored, path, parameters, plan)
        # `state_dict` may have made copies, from which `load_state_dict` carries the values on to the module.
        has_extra_state = any(name.endswith("_extra_state") for name in loaded)
        if (
            loaders
            or has_extra_state
            or not all(_has_shape(each) and identity(each) in own_memory for each in loaded.values())
        ):
            vars(loaded)["_metadata"] = metadata
            plan.after.append(functools.partial(_load_filled, model, loaded))
    # A tied weight is there if any of its names is.
    present = {identity(live[name]) for name in live.keys() - missing if _has_shape(live[name])} if missing else ()
    missing = [name for name in missing if not (_has_shape(live.get(name)) and identity(live[name]) in present)]
    missing = [name for name in missing if name not in unshaped]
    used = {id(stored[name]) for name in live if isinstance(stored.get(name), StoredTensor)}
    plan.compare_names(path, missing, [name for name in unexpected if id(stored.get(name)) not in used])
    plan.after.append(functools.partial(_finish, model))


def _fill_by_name(
    live: Mapping[str, Any], stored: Mapping[str, Any], path: KeyPath, parameters: set[Hashable], plan: LoadPlan
) -> OrderedDict[str, Any]:
    loaded: OrderedDict[str, Any] = OrderedDict()
    for name in (name for name in stored if name in live):
        if is_sharded(target := live[name]) or (_has_shape(target) and not name.endswith("_extra_state")):
            plan.fill((*path, name), target, stored[name], trained=identity(target) in parameters)
            loaded[name] = target
        else:
            loaded[name] = plan.materialize(stored[name])
    return loaded


def _through_own_code(
    model: Model, path: KeyPath, stored: Mapping[str, Any], metadata: Any, made: Mapping[str, Any], plan: LoadPlan
) -> Incompatible:
    for action in model.before_load:
        action()
    known_problems = len(plan.findings.problems)
    with model.plain() as module:
        # FSDP2's hooks mend parameters that a load has replaced, and would make us read each at once.
        for each, kind in itertools.product(module.modules(), _HOOKS):
            if any(map(is_sharding_hook, (hooks := vars(each)[kind]).values())):
                others = OrderedDict((key, hook) for key, hook in hooks.items() if not is_sharding_hook(hook))
                model.edits.append((vars(each), kind, others))
    with model.plain() as module:
        made = {name: each for name, each in made.items() if name in stored}
        incompatible = run_own_loading(module, path, stored, metadata, made, plan)
        refusals = plan.findings.problems[known_problems:]
        live = module.state_dict() if refusals else {}
    # A changed shape is the usual cause, which we can put more plainly than torch does.
    if reshaped := [name for name in live if _has_shape(live[name]) and _differ_in_shape(live[name], stored.get(name))]:
        del plan.findings.problems[known_problems:]
        for name in reshaped:
            plan.fits((*path, name), shards_of(live[name]), stored[name])
    return incompatible


@for_training
def _load_filled(model: Model, loaded: Mapping[str, Any]) -> None:
    with model.plain() as module:
        call_load_state_dict(module, loaded, strict=False)


@for_training
def _finish(model: Model) -> None:
    with model.plain() as module:
        tensors = [each for each in (*module.parameters(), *module.buffers()) if _has_shape(each)]
    # Raw writes do not tell autograd, or caches keyed on it, that the values changed.
    torch.autograd.graph.increment_version([each for each in tensors if not each.is_inference()])
    for action in model.after_load:
        action()


def _origin(value: Any) -> Any:
    """A hook's copy of a stand-in could not pass what it is given on to the mirrors."""
    return value.origin if isinstance(value, StandIn) and value.origin is not None else value


def _has_shape(value: Any) -> bool:
    return is_dense(value) and not torch.nn.parameter.is_lazy(value)


def _differ_in_shape(live: Any, saved: Any) -> bool:
    """A lazy module's parameter has none yet."""
    return (
        is_dense(live) and is_saved_tensor(saved) and not (_has_shape(live) and tuple(live.shape) == tuple(saved.shape))
    )


def _loading_code_of(module: nn.Module) -> list[Any]:
    """Its load hooks, and its overrides of the methods that load."""
    hooks = [getattr(each, "hook", each) for kind in _HOOKS for each in vars(module)[kind].values()]
    overrides = [
        getattr(module, name)
        for name in _LOADING_METHODS
        if name in vars(module) or getattr(type(module), name) is not getattr(nn.Module, name)
    ]
    return [each for each in hooks if not is_sharding_hook(each)] + overrides
