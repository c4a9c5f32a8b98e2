"""`.ckpt`: one file that stock Lightning resumes from."""

from collections.abc import Iterator
from typing import Any

from sharded_ckpt.errors import CheckpointError, some
from sharded_ckpt.formats.base import OutputFile
from sharded_ckpt.formats.contents import Contents
from sharded_ckpt.formats.foreign import names
from sharded_ckpt.formats.torch_save.optimizers import by_position, warn_of_unusual_order
from sharded_ckpt.formats.torch_save.writer import torch_file_of
from sharded_ckpt.reporting import warn
from sharded_ckpt.state.tree import DATA_POSITION, is_random_state

_VERSION = "pytorch-lightning_version"
_TRAINING = ("state_dict", "optimizer_states", "lr_schedulers")
_DATA_ORDER = ("random", "shuffles", "validation_due", DATA_POSITION)
# Lightning takes the step from `loops`, which it builds from `global_step` for a checkpoint of this version.
_VERSION_BEFORE_LOOPS = "1.5.0"


def lay_out(contents: Contents) -> Iterator[OutputFile]:
    tree = contents.prepared(_lightning_tree(contents))
    if "optimizer_states" in tree:
        warn_of_unusual_order(tree["optimizer_states"], tree["state_dict"])
        tree["optimizer_states"] = [by_position(each) for each in tree["optimizer_states"]]
    return torch_file_of(tree, contents)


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
