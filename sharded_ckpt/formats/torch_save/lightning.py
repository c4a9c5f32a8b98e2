"""`.ckpt`: one file that stock Lightning resumes from."""

import copy
from collections.abc import Iterator
from typing import Any

from sharded_ckpt.errors import CheckpointError, some
from sharded_ckpt.formats.base import OutputFile
from sharded_ckpt.formats.contents import Contents
from sharded_ckpt.formats.foreign import names
from sharded_ckpt.formats.torch_save.writer import torch_file_of
from sharded_ckpt.reporting import warn
from sharded_ckpt.state.stored import StoredTensor, is_tensor
from sharded_ckpt.state.tree import ENGINE_STATE, is_optimizer, is_random_state, map_leaves, parameter_keys

_VERSION = "pytorch-lightning_version"
_TRAINING = ("state_dict", "optimizer_states", "lr_schedulers")
_DATA_ORDER = ("random", "shuffles", "validation_due")
# Lightning takes the step from `loops`, which it builds from `global_step` for a checkpoint of this version.
_VERSION_BEFORE_LOOPS = "1.5.0"


def lay_out(contents: Contents) -> Iterator[OutputFile]:
    tree = contents.prepared(_lightning_tree(contents))
    if "optimizer_states" in tree:
        _warn_of_unusual_order(tree["optimizer_states"], tree["state_dict"])
        tree["optimizer_states"] = [_by_position(each) for each in tree["optimizer_states"]]
    yield torch_file_of(tree, contents)


def _lightning_tree(contents: Contents) -> dict[Any, Any]:
    origin = contents.origin
    is_lightnings = _VERSION in origin.source.entries()
    if contents.entries:
        chosen = origin.select(contents.entries)
        renamed = {"model": "state_dict", "optimizer": "optimizer_states", "scheduler": "lr_schedulers"}
        tree = {
            renamed.get(key, key): [value] if key in ("optimizer", "scheduler") else value
            for key, value in chosen.items()
        }
        if "state_dict" not in tree and len(tree) == 1 and names.is_weights(*tree.values()):
            tree = {"state_dict": tree.popitem()[1]}
        tree |= origin.tree([_VERSION, "epoch", "global_step", "loops"]) if is_lightnings else {}
    else:
        tree = _without_ours(origin.tree()) if is_lightnings else origin.tree(_TRAINING)
    if "state_dict" not in tree:
        raise CheckpointError(
            "A Lightning checkpoint needs the model's weights. Name them with --entry, from: "
            f"{some(map(str, origin.source.entries()), 16)}."
        )
    if is_lightnings:
        return tree
    step = origin.step()
    warn(
        f"{origin.path} was not saved by a Lightning Trainer, so the export has only {', '.join(tree)} and the step. "
        "A resumed run counts epochs from 0."
    )
    counters = {"epoch": 0, "global_step": step.number if step else 0}
    return {"lr_schedulers": [], **tree, **counters, _VERSION: _VERSION_BEFORE_LOOPS}


def _without_ours(tree: dict[Any, Any]) -> dict[Any, Any]:
    """Stock has no use for the data order that our strategies add, and its default load refuses NumPy's state."""
    has_ours = is_random_state(tree.get("random"))
    return {key: value for key, value in tree.items() if not has_ours or key not in _DATA_ORDER}


def _warn_of_unusual_order(optimizers: list[Any], weights: dict[str, Any]) -> None:
    """FSDP1's flat parameters reorder them, and torch does not check the state that it loads by position."""
    place = {name: index for index, name in enumerate(weights)}
    for group in (group for each in optimizers if is_optimizer(each) for group in each["param_groups"]):
        listed = [name for name in group["params"] if name in place]
        if listed != sorted(listed, key=place.__getitem__):
            warn(
                f"The saved optimizer does not hold its parameters in the model's order, but as {some(listed, 4)}. "
                "Stock Lightning matches by position, so give the resumed optimizer the same order."
            )
            return


def _by_position(optimizer: Any) -> Any:
    """torch's own form. Each group lists its parameters in the order in which the saved optimizer held them."""
    if not is_optimizer(optimizer):
        return optimizer
    positions = {key: position for position, key in enumerate(parameter_keys(optimizer))}
    # A counter that is tied to another would be advanced once for each parameter.
    state = {
        position: map_leaves(dict(held), _untied)
        for key, position in positions.items()
        if (held := names.state_at(optimizer, key))
    }
    groups = [{**group, "params": [positions[key] for key in group["params"]]} for group in optimizer["param_groups"]]
    rest = {key: value for key, value in optimizer.items() if key not in (ENGINE_STATE, "unowned_state")}
    return {**rest, "state": state | optimizer.get("unowned_state", {}), "param_groups": groups}


def _untied(leaf: Any) -> Any:
    if isinstance(leaf, StoredTensor):
        return copy.copy(leaf)
    return leaf.clone() if is_tensor(leaf) else leaf
