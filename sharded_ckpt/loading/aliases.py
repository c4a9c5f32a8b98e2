"""Lightning's names for what a bare loop and Accelerate call `model`, `optimizer` and `scheduler`."""

import re
from collections.abc import Collection
from typing import Any

_LISTS = {"optimizer": "optimizer_states", "scheduler": "lr_schedulers"}
_NUMBERED = re.compile(r"(optimizer|scheduler)(?:_([1-9][0-9]*))?")
# Accelerate's key for the second optimizer is `optimizer_1`, and so on.
_MAX_NUMBERED = 64


def numbered(name: str, index: int) -> str:
    return f"{name}_{index}" if index else name


def stored_names(wanted: Collection[Any]) -> set[Any]:
    """The top-level keys that could supply the wanted ones."""
    names = set(wanted)
    if names & {"model", "state_dict"}:
        names |= {"model", "state_dict"}
    for single, listed in _LISTS.items():
        if listed in wanted:
            names.update(numbered(single, index) for index in range(_MAX_NUMBERED))
    return names | {_LISTS[match[1]] for key in wanted if (match := _NUMBERED.fullmatch(str(key)))}


def with_aliases(tree: dict[Any, Any], wanted: Collection[Any]) -> dict[Any, Any]:
    """Supply wanted entries that the checkpoint has under the other framework's name."""
    tree = dict(tree)
    for key, other in (("model", "state_dict"), ("state_dict", "model")):
        if key in wanted and key not in tree and other in tree and other not in wanted:
            tree[key] = tree.pop(other)
    for single, listed in _LISTS.items():
        if listed in wanted and listed not in tree and single in tree and single not in wanted:
            keys = (numbered(single, index) for index in range(_MAX_NUMBERED))
            tree[listed] = [tree.pop(key) for key in keys if key in tree]
        elif listed not in wanted and single not in tree and isinstance(tree.get(listed), list):
            tree.update((numbered(single, index), each) for index, each in enumerate(tree.pop(listed)))
    return tree
