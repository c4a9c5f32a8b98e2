"""Plain names for another tool's weights and optimizer state, as far as the files alone settle them."""

import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from sharded_ckpt.errors import CheckpointError, some
from sharded_ckpt.planning.boxes import Shape
from sharded_ckpt.state.stored import is_tensor
from sharded_ckpt.state.tree import is_optimizer, parameter_keys, walk, with_nodes, with_prefix_renamed

# Wrappers' attributes that nobody would name a submodule after. DDP's `module` is not one of them.
_WRAPPER_PARTS = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"})
_NEVER_TRAINED = ("running_mean", "running_var")


def is_weights(value: Any) -> bool:
    """Whether this could be a module's state_dict."""
    if type(value) not in (dict, OrderedDict) or not value or any(type(name) is not str for name in value):
        return False
    return hasattr(value, "_metadata") or all(
        is_tensor(each) or name.endswith("_extra_state") for name, each in value.items()
    )


def is_positional(value: Any) -> bool:
    return is_optimizer(value) and int in map(type, parameter_keys(value))


def state_at(optimizer: Mapping[str, Any], key: Any) -> Mapping[Any, Any]:
    """DCP turns a position into text where it is a dict's key."""
    state = optimizer["state"].get(key) or optimizer["state"].get(str(key))
    return state if isinstance(state, Mapping) else {}


def with_names(optimizer: Mapping[str, Any], names: Mapping[Any, str]) -> dict[str, Any]:
    """Rekey an optimizer. Parameters that `names` leaves out are dropped; state that is no parameter's is set aside."""
    listed = {spelling for key in parameter_keys(optimizer) for spelling in (key, str(key))}
    unowned = {key: state for key, state in optimizer["state"].items() if key not in listed}
    groups = [
        {key: value for key, value in group.items() if key != "param_names"}
        | {"params": [names[key] for key in group["params"] if key in names]}
        for group in optimizer["param_groups"]
    ]
    state = {name: state for key, name in names.items() if (state := state_at(optimizer, key))}
    return {**optimizer, "state": state, "param_groups": groups, **({"unowned_state": unowned} if unowned else {})}


def respelled(value: Any, spell: Callable[[str], str]) -> Any:
    """Weights or an optimizer under other names. Unchanged if that would make two names equal."""
    if is_optimizer(value):
        old = [key for key in (*parameter_keys(value), *value["state"]) if type(key) is str]
    else:
        old = [key for key in value if type(key) is str] if type(value) in (dict, OrderedDict) else []
    new = {name: spell(name) for name in old}
    if all(name == spelled for name, spelled in new.items()) or len(set(new.values())) < len(new):
        return value
    if is_optimizer(value):
        state = {new.get(key, key): each for key, each in value["state"].items()}
        groups = [{**each, "params": [new.get(key, key) for key in each["params"]]} for each in value["param_groups"]]
        return {**value, "state": state, "param_groups": groups}
    weights = type(value)((new.get(name, name), each) for name, each in value.items())
    if isinstance(metadata := getattr(value, "_metadata", None), dict):
        # A wrapper's entry comes before that of the module inside it, which so replaces it.
        vars(weights)["_metadata"] = OrderedDict((spell(f"{name}.")[:-1], each) for name, each in metadata.items())
    return weights


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)


def plainly_named(value: Any) -> Any:
    """One module's weights or one optimizer, with no wrapper's parts, and by name if the optimizer lists names."""
    if is_positional(value):
        listed = [group.get("param_names") for group in value["param_groups"]]
        names = [name for each in listed if isinstance(each, list) for name in each if type(name) is str]
        if len(set(names)) == len(names) == len(parameter_keys(value)):
            value = with_names(value, dict(zip(parameter_keys(value), names, strict=True)))
    return respelled(value, without_wrappers)


def fits(state: Mapping[Any, Any], shape: Shape | None) -> bool:
    """Whether this could be the optimizer state of a parameter with this shape, or of a lazy one that has none."""
    shapes = {tuple(value.shape) for key, value in state.items() if is_tensor(value) and key != "step"}
    # LBFGS keeps the state of all its parameters with the first.
    if shape is None or shape in shapes or not shapes or "func_evals" in state:
        return True
    if shapes == {()}:  # a scalar's, unless the optimizer keeps nothing for each element
        return not any(word in str(key) for key in state for word in ("avg", "momentum", "sum"))
    if len(shape) < 2 or not any("row" in str(key) for key in state):
        return False
    *rest, rows, columns = shape  # Adafactor's factors, with or without the dimension that was averaged away
    return {(*rest, rows, 1), (*rest, 1, columns)} <= shapes or {(*rest, rows), (*rest, columns)} <= shapes


def names_from_weights(optimizer: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[Any, str] | None:
    """Each position's name, if its state's shapes fit only one parameter. Their order is not recorded."""
    first_names = {id(tensor): name for name, tensor in reversed(list(weights.items()))}
    by_shape: defaultdict[Shape, list[str]] = defaultdict(list)
    for name, tensor in weights.items():
        if is_tensor(tensor) and first_names[id(tensor)] == name and _may_be_trained(name, tensor.dtype):
            by_shape[tuple(tensor.shape)].append(name)
    names: dict[Any, str] = {}
    for key in parameter_keys(optimizer):
        fitting = [name for shape, each in by_shape.items() if fits(state_at(optimizer, key), shape) for name in each]
        if len(fitting) != 1:
            return None
        names[key] = fitting[0]
    return names if len(set(names.values())) == len(names) else None


def _may_be_trained(name: str, dtype: torch.dtype) -> bool:
    return (dtype.is_floating_point or dtype.is_complex) and not name.endswith(_NEVER_TRAINED)


def _is_entry(node: Any) -> bool:
    return is_optimizer(node) or (is_weights(node) and not any(map(is_optimizer, node.values())))


def map_entries(tree: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert everything in a tree that looks like weights or an optimizer."""
    return with_nodes(tree, {path: convert(entry) for path, entry in walk(tree, _is_entry)})


def entries_within(tree: Any) -> list[Any]:
    return [entry for _, entry in walk(tree, _is_entry)]


def with_prefixes_renamed(tree: dict[Any, Any], prefixes: Mapping[str, str]) -> dict[Any, Any]:
    """The commands' `--rename`, applied to every module and optimizer of a tree."""
    if not prefixes:
        return tree
    spell = functools.partial(with_prefix_renamed, rename=prefixes)
    seen: list[str] = []

    def rename(entry: Any) -> Any:
        old = dict.fromkeys(parameter_keys(entry) if is_optimizer(entry) else entry)
        seen.extend(map(str, old))
        if len(set(map(spell, old))) < len(old):
            raise CheckpointError("--rename makes two names equal. Use prefixes that keep them apart.")
        return respelled(entry, spell)

    result: dict[Any, Any] = map_entries(tree, rename)
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in seen):
            raise CheckpointError(f"--rename: no name starts with {prefix!r}. The names are {some(seen, 4)}.")
    return result
