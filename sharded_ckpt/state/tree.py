"""The types of node in a state tree, and the one way to walk it.

A tree is dicts, lists and tuples around tensors and plain values. Hosts' hooks and `torch.save` must be able to handle
it, so a module and an optimizer stay ordinary dicts, and `is_module` and `is_optimizer` tell them from the rest.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.planning.boxes import KeyPath, dotted

MAX_TREE_DEPTH = 100
# A rank keeps its own value under this key at any world size, so that no two ranks share a random stream.
RANDOM_STREAMS = "__random_streams__"
# The key of an optimizer's entry under which a DeepSpeed engine keeps its counters, loss scale and scheduler.
ENGINE_STATE = "deepspeed"

ModuleState = OrderedDict[str, Any]  # a `state_dict`, with its `_metadata` attribute
OptimizerState = dict[str, Any]  # "state" by parameter, and "param_groups", which list their "params"

_SCALARS = frozenset({int, float, str, bool, type(None)})


class RankUnion(dict[Any, Any]):
    """A dict whose keys are those of all ranks together, since each rank may know only some of them."""


@dataclass
class PerRank:
    """Each saving rank's own value."""

    values: dict[int, Any]
    streams: bool = False  # random streams stay with their rank at any world size


def as_module(state_dict: Mapping[str, Any]) -> ModuleState:
    weights = OrderedDict(state_dict)
    vars(weights)["_metadata"] = getattr(state_dict, "_metadata", None)
    return weights


def is_module(node: Any) -> TypeGuard[ModuleState]:
    return type(node) is OrderedDict and hasattr(node, "_metadata")


def is_optimizer(node: Any) -> TypeGuard[OptimizerState]:
    if not isinstance(node, dict) or not isinstance(node.get("state"), dict):
        return False
    groups = node.get("param_groups")
    return isinstance(groups, list) and all(
        isinstance(group, dict)
        and isinstance(group.get("params"), list)
        and all(type(key) in (int, str) for key in group["params"])
        for group in groups
    )


def parameter_keys(optimizer: Mapping[str, Any]) -> list[Any]:
    """An optimizer's parameters, group after group: their names, or in another tool's file their positions."""
    return [key for group in optimizer["param_groups"] for key in group["params"]]


def is_random_state(node: Any) -> bool:
    return isinstance(node, dict) and RANDOM_STREAMS in node


def is_branch(node: Any) -> bool:
    """A list of numbers or names counts as one value."""
    return isinstance(node, dict) or (isinstance(node, list | tuple) and not _SCALARS.issuperset(map(type, node)))


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    """A container's keys and children. Anything else has none."""
    return node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list | tuple) else ()


def node_at(tree: Any, path: KeyPath) -> Any:
    """None if the tree has no such place."""
    for key in path:
        in_list = isinstance(tree, list | tuple) and type(key) is int and 0 <= key < len(tree)
        tree = tree[key] if in_list else tree.get(key) if isinstance(tree, dict) else None
    return tree


def walk(tree: Any, wanted: Callable[[Any], object], path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """The outermost nodes that are `wanted`, with their paths."""
    if wanted(tree):
        yield path, tree
    elif is_branch(tree):
        if len(path) >= MAX_TREE_DEPTH:
            name = dotted(path[:4])
            raise CheckpointError(f"{name} contains itself, or is nested more than {MAX_TREE_DEPTH} deep. Flatten it.")
        for key, child in children(tree):
            if isinstance(child, (dict, list, tuple)):
                yield from walk(child, wanted, (*path, key))
            elif wanted(child):  # a generator for each tensor would be slow
                yield (*path, key), child


def contains(tree: Any, wanted: Callable[[Any], object]) -> bool:
    return next(walk(tree, wanted), None) is not None


def is_plain_container(node: Any) -> bool:
    """A subclass, such as a Counter or a torch.Size, is a value that a copy must keep as it is."""
    return type(node) in (dict, OrderedDict, list, tuple)


def map_tree(
    tree: Any,
    convert: Callable[[KeyPath, Any], Any],
    enter: Callable[[KeyPath, Any], object] = lambda path, node: is_plain_container(node),
    *,
    keys_too: bool = False,
) -> Any:
    """A copy of the containers that `enter` accepts, with `convert` applied to every other node.

    With `keys_too`, that includes dicts' keys and modules' metadata, where a pickle can also hold objects.
    """

    def visit(path: KeyPath, node: Any) -> Any:
        if not enter(path, node):
            return convert(path, node)
        if not isinstance(node, dict):
            items = [visit((*path, index), child) for index, child in enumerate(node)]
            return items if isinstance(node, list) else tuple(items)
        copy: dict[Any, Any] = OrderedDict() if isinstance(node, OrderedDict) else {}
        for key, child in node.items():
            copy[visit(path, key) if keys_too and type(key) is not str else key] = visit((*path, key), child)
        if is_module(node):
            metadata = vars(node)["_metadata"]
            vars(copy)["_metadata"] = visit((*path, "_metadata"), metadata) if keys_too else metadata
        return copy

    return visit((), tree)


def map_leaves(tree: Any, convert: Callable[[Any], Any]) -> Any:
    return map_tree(tree, lambda path, leaf: convert(leaf))


def with_nodes(tree: Any, replacements: Mapping[KeyPath, Any]) -> Any:
    """The tree with other nodes at these paths. Only the containers that lead to them are copied."""
    above = {path[:length] for path in replacements for length in range(len(path))}
    return map_tree(tree, replacements.get, lambda path, node: path in above)


def with_prefix_renamed(name: Any, rename: Mapping[str, str]) -> Any:
    """A stored name as the live state would spell it. The longest matching prefix wins."""
    matching = [prefix for prefix in rename if isinstance(name, str) and name.startswith(prefix)]
    return rename[longest := max(matching, key=len)] + name.removeprefix(longest) if matching else name
