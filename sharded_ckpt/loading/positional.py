"""Gives another tool's state the names that only the live objects can settle.

torch keys an optimizer's state by position, DDP may have left its prefix on the names, and DCP turns keys into text.
"""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from sharded_ckpt.adapters.libraries import is_a
from sharded_ckpt.adapters.live_state import LiveState, stateful
from sharded_ckpt.adapters.optimizer import named_groups
from sharded_ckpt.adapters.optimizer_access import OptimizerAccess
from sharded_ckpt.adapters.registry import access_to
from sharded_ckpt.errors import CheckpointError, CheckpointMismatchError
from sharded_ckpt.formats.base import Source
from sharded_ckpt.formats.foreign import names
from sharded_ckpt.formats.foreign.source import ForeignSource
from sharded_ckpt.planning.boxes import Shape, dotted
from sharded_ckpt.state.stored import is_tensor
from sharded_ckpt.state.tree import (
    ENGINE_STATE,
    contains,
    is_branch,
    is_optimizer,
    node_at,
    parameter_keys,
    with_nodes,
    with_prefix_renamed,
)

Group = Sequence[tuple[str, Shape | None]]

_DDP_PREFIX = "module."
_SMALLEST_ADDRESS = 2**24  # old versions of torch keyed a parameter by its id()


def for_live_state(source: Source, tree: dict[Any, Any], live: LiveState, rename: Mapping[str, str]) -> dict[Any, Any]:
    """A stored tree as `Restore.add` needs it. Ours is so already, unless it was given torch's own dicts."""
    is_foreign = isinstance(source, ForeignSource)
    optimizers = (path for path, each in live.objects.items() if path not in live.models and access_to(each))
    if not is_foreign and not any(names.is_positional(node_at(tree, path)) for path in optimizers):
        return tree
    weights = []
    for path, model in live.models.items():
        if isinstance(stored := node_at(tree, path), dict):
            with model.plain() as module:
                weights.append(_without_prefix(names.plainly_named(stored), _names_in(module), rename))
            tree = with_nodes(tree, {path: weights[-1]})
    for path, value in live.objects.items():
        if path in live.models or (stored := node_at(tree, path)) is None:
            continue
        if (access := access_to(value)) is not None:
            try:
                tree = with_nodes(tree, {path: optimizer_by_name(stored, access, live, weights, rename)})
            except CheckpointError as error:
                raise type(error)(f"{dotted(path)}: {error} Nothing was changed.") from None
        elif isinstance(source, ForeignSource) and source.flattened:
            tree = with_nodes(tree, {path: _unflattened(stored, stateful(value).state_dict())})
    return tree


def optimizer_by_name(
    stored: Any,
    access: OptimizerAccess,
    live: LiveState,
    weights: Sequence[Mapping[str, Any]] = (),
    rename: Mapping[str, str] | None = None,
) -> Any:
    """One stored optimizer as `Restore.plan_optimizer` needs it. Ours comes back as it is.

    `weights` are the checkpoint's modules as they are stored, and `rename` is the option that the load will apply.
    """
    if not is_optimizer(stored):
        return stored
    rename = rename or {}
    stored = _with_scheduler_class(names.plainly_named(stored), live)
    if not names.is_positional(stored) and not _all_prefixed(parameter_keys(stored)):
        return stored
    access = live.through_wrapper(access)
    sole_weights = weights[0] if len(weights) == 1 else {}
    if names.is_positional(stored) and is_a(access.optimizer, "torchrec.optim.keyed", "KeyedOptimizer"):
        if (by_weights := names.names_from_weights(stored, sole_weights)) is None:
            raise _unsettled("torchrec's order follows its sharding plan, and the stored weights leave a choice")
        return names.with_names(stored, by_weights)
    groups = _given_order(access, live, parameter_keys(stored))
    if not names.is_positional(stored):
        return _without_prefix(stored, [name for group in groups for name, _ in group], rename)
    groups = [[(_before_rename(name, rename), shape) for name, shape in group] for group in groups]
    _require_distinct_groups(stored, groups, access.optimizer.param_groups)
    _require_same_order(groups, sole_weights, live, rename)
    return name_positions(stored, groups, sole_weights)


def name_positions(
    stored: Mapping[str, Any], live_groups: Sequence[Group], stored_weights: Mapping[str, Any]
) -> dict[str, Any]:
    """Key an optimizer by name, through the order in which the live one was given its parameters.

    If the live groups do not fit by shape, the stored weights' shapes are used, provided that they leave no choice.
    """
    saved_groups = stored["param_groups"]
    fitting = [[_match(stored, saved, group) for group in live_groups] for saved in saved_groups]
    if len(saved_groups) == len(live_groups) and all(row[n] is not None for n, row in enumerate(fitting)):
        chosen = [row[number] or {} for number, row in enumerate(fitting)]
    else:
        # The groups are in another order, which is no guess if each fits only one.
        options = [[match for match in row if match is not None] for row in fitting]
        chosen = [each[0] for each in options] if all(len(each) == 1 for each in options) else []
    found = {key: name for match in chosen for key, name in match.items()}
    if chosen and len(set(found.values())) == len(found):
        return names.with_names(stored, found)
    if by_weights := names.names_from_weights(stored, stored_weights):
        return names.with_names(stored, by_weights)
    raise _unsettled(_difference(stored, live_groups))


def _match(stored: Mapping[str, Any], saved: Mapping[str, Any], group: Group) -> dict[Any, str] | None:
    keys = saved["params"]
    if len(keys) > len(group):  # frozen parameters, which have no state, and which the live optimizer leaves out
        keys = [key for key in keys if names.state_at(stored, key)]
    if len(keys) != len(group):
        return None
    pairs = list(zip(keys, group, strict=True))
    fit = all(names.fits(names.state_at(stored, key), shape) for key, (_, shape) in pairs)
    return {key: name for key, (name, _) in pairs} if fit else None


def _difference(stored: Mapping[str, Any], live_groups: Sequence[Group]) -> str:
    sizes = [len(group["params"]) for group in stored["param_groups"]]
    if sizes == list(map(len, live_groups)):
        for key, (name, shape) in zip(parameter_keys(stored), (each for g in live_groups for each in g), strict=True):
            if not names.fits(state := names.state_at(stored, key), shape):
                shapes = {field: list(value.shape) for field, value in state.items() if is_tensor(value)}
                return (
                    f"position {key} holds {shapes}, where the live optimizer has {name} with shape {list(shape or ())}"
                )
    return f"its groups have {sizes} parameters, and the live ones {list(map(len, live_groups))}"


def _unsettled(cause: str) -> CheckpointError:
    return CheckpointMismatchError(
        f"the stored optimizer state is keyed by position, and cannot be matched to names: {cause}. Give the optimizer "
        "the same parameters, groups and order as when it was saved, or leave it out of the load."
    )


def _require_distinct_groups(stored: Mapping[str, Any], groups: Sequence[Group], settings: Sequence[Any]) -> None:
    """Groups with equal shapes may have changed places, which only their settings would show."""
    saved = stored["param_groups"]
    if len(saved) != len(groups):
        return
    for a, b in itertools.combinations(range(len(saved)), 2):
        kept = _agreement(saved[a], settings[a]) + _agreement(saved[b], settings[b])
        swapped = _agreement(saved[a], settings[b]) + _agreement(saved[b], settings[a])
        trials = ((a, a), (b, b), (a, b), (b, a))
        if swapped > kept and all(_match(stored, saved[old], groups[new]) for old, new in trials):
            raise _unsettled(f"groups {a} and {b} have equal shapes, and each has the other's settings")


def _require_same_order(
    groups: Sequence[Group], weights: Mapping[str, Any], live: LiveState, rename: Mapping[str, str]
) -> None:
    """If two layers of one shape have changed places in the model, their positions may have changed too."""
    if not getattr(weights, "_metadata", None) or len(live.models) != 1:  # only a state_dict keeps the model's order
        return
    with next(iter(live.models.values())).plain() as module:
        now = {_before_rename(name, rename): place for place, name in enumerate(module.state_dict())}
    then = {name: place for place, name in enumerate(weights)}
    for group in groups:
        for shape in {shape for _, shape in group}:
            alike = sorted(
                (name for name, each in group if each == shape and name in now and name in then), key=now.__getitem__
            )
            for first, second in itertools.pairwise(alike):
                if then[first] > then[second]:
                    raise _unsettled(f"{first} and {second} have equal shapes, and have changed places in the model")


def _agreement(saved: Mapping[str, Any], live: Mapping[str, Any]) -> int:
    """How many settings are equal. The rate counts as it was before any schedule."""
    a, b = ({**group, "lr": group.get("initial_lr", group.get("lr")), "initial_lr": None} for group in (saved, live))
    return sum(a[key] == b.get(key) for key in a if isinstance(a[key], float | int | str))


def _given_order(
    access: OptimizerAccess, live: LiveState, stored_keys: list[Any] | None
) -> list[list[tuple[str, Shape | None]]]:
    """Each live group's parameters, in the order that an optimizer of the unwrapped model would have them."""
    named = named_groups(access, live.names)
    groups = [[part for _, parts in group for part in parts] for group in named]
    # FSDP1 flattens by wrapped unit, and its optimizer can only have been given the whole model.
    flattened = any(is_a(tensor, "torch.distributed.fsdp", "FlatParameter") for group in named for tensor, _ in group)
    if flattened or _counts_through_model(stored_keys or []):
        order: dict[int, int] = {}
        for model in live.models.values():
            with model.plain() as module:
                order |= {id(each): number for number, each in enumerate(module.parameters(), len(order))}
        groups = [sorted(group, key=lambda part: order.get(id(part.parameter), len(order))) for group in groups]
    elif (engine := _engine_in(live)) is not None and getattr(engine.optimizer, "round_robin_gradients", False):
        groups = [_undealt(group, engine.seq_dp_world_size) for group in groups]
    if stored_keys is not None and sum(map(len, groups)) > len(stored_keys):
        groups = [[part for part in group if part.parameter.requires_grad] for group in groups]
    return [[(part.names[0], _shape_of(part.parameter)) for part in group] for group in groups]


def positions_of(access: OptimizerAccess, live: LiveState, *, through_model: bool = False) -> dict[str, int]:
    """The number by which torch keys each parameter's state. Lightning's sharded strategies count `through_model`."""
    groups = _given_order(live.through_wrapper(access), live, None)
    listed = [name for group in groups for name, _ in group]
    if through_model and len(live.models) == 1:
        with next(iter(live.models.values())).plain() as module:
            places = {name: place for place, (name, _) in enumerate(module.named_parameters())}
        if places.keys() >= set(listed):
            return {name: places[name] for name in sorted(listed, key=places.__getitem__)}
    return {name: position for position, name in enumerate(listed)}


def _shape_of(parameter: Any) -> Shape | None:
    return None if nn.parameter.is_lazy(parameter) else tuple(parameter.shape)


def _counts_through_model(keys: list[Any]) -> bool:
    """torch numbers parameters group by group. Lightning's sharded strategies use their place in the model instead."""
    return keys != list(range(len(keys))) and all(type(key) is int and key < _SMALLEST_ADDRESS for key in keys)


def _undealt(dealt: list[Any], ranks: int) -> list[Any]:
    """ZeRO's round_robin_gradients deals a group's parameters out among the ranks."""
    places = sorted(range(len(dealt)), key=lambda place: place % ranks)
    return [part for _, part in sorted(zip(places, dealt, strict=True), key=lambda pair: pair[0])]


def _engine_in(live: LiveState) -> Any:
    modules = (each for path in live.models for each in live.objects[path].modules())
    return next((each for each in modules if is_a(each, "deepspeed.runtime.engine", "DeepSpeedEngine")), None)


def _with_scheduler_class(stored: Any, live: LiveState) -> Any:
    """DeepSpeed does not record its scheduler's class, so a live one with the same fields is taken to be of it."""
    saved = node_at(stored, (ENGINE_STATE, "lr_scheduler"))
    if not isinstance(saved, dict) or saved.get("class") is not None:
        return stored
    scheduler: Any = getattr(_engine_in(live), "lr_scheduler", None)
    fields = [
        {key for key in state if not key.startswith("_") and key != "verbose"}
        for state in (saved["state"], scheduler.state_dict() if hasattr(scheduler, "state_dict") else {})
    ]
    kind = type(scheduler).__name__ if fields[0] == fields[1] else "scheduler with other fields"
    return with_nodes(stored, {(ENGINE_STATE, "lr_scheduler"): {**saved, "class": kind}})


def _names_in(module: nn.Module) -> list[str]:
    return [name for name, _ in (*module.named_parameters(), *module.named_buffers())]


def _all_prefixed(keys: Sequence[Any]) -> bool:
    return bool(keys) and all(isinstance(key, str) and key.startswith(_DDP_PREFIX) for key in keys)


def _without_prefix(stored: Any, live_names: Sequence[str], rename: Mapping[str, str]) -> Any:
    """`module.` is DDP's, and not a submodule of the user's, if it starts every name and the live names have none."""
    keys = parameter_keys(stored) if is_optimizer(stored) else list(stored)
    if not _all_prefixed(keys) or any(prefix.startswith(_DDP_PREFIX[:-1]) for prefix in rename):
        return stored
    live = set(live_names)
    kept, cut = (
        {with_prefix_renamed(key.removeprefix(each), rename) for key in keys} & live for each in ("", _DDP_PREFIX)
    )
    return names.respelled(stored, lambda name: name.removeprefix(_DDP_PREFIX)) if len(cut) > len(kept) else stored


def _before_rename(name: str, rename: Mapping[str, str]) -> str:
    """The stored spelling that `rename` turns into this live name."""
    spellings = [stored + name.removeprefix(live) for stored, live in rename.items() if name.startswith(live)]
    return next((each for each in spellings if with_prefix_renamed(each, rename) == name), name)


def _unflattened(stored: Any, live: Any) -> Any:
    """Put back, from an object's live state, what DCP loses: keys' types, dicts' types and empty dicts."""
    if isinstance(live, list) and isinstance(stored, list):
        lost = live[len(stored) :] if all(map(_is_hollow, live[len(stored) :])) else []
        return [*map(_unflattened, stored, live), *stored[len(live) :], *lost]
    if not isinstance(live, dict) or not isinstance(stored, dict):
        return stored
    typed = {str(key): key for key in live}
    rebuilt = {key: value for key, value in live.items() if _is_hollow(value)}
    rebuilt |= {typed.get(key, key): _unflattened(value, live.get(typed.get(key))) for key, value in stored.items()}
    return Counter(rebuilt) if isinstance(live, Counter) else rebuilt


def _is_hollow(value: Any) -> bool:
    """Whether it holds nothing but empty dicts."""
    return not contains(value, lambda node: not isinstance(node, dict) and not (type(node) is list and is_branch(node)))
