"""The types of node in a state tree, and the one way to walk it.

A tree is dicts, lists and tuples around tensors and plain values. Hosts' hooks and `torch.save` must be able to handle
it, so a module and an optimizer stay ordinary dicts, and `is_module` and `is_optimizer` tell them from the rest.
"""

import functools
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.planning.boxes import KeyPath, dotted

MAX_TREE_DEPTH = 100
# A rank keeps its own value under this key at any world size, so that no two ranks share a random stream.
RANDOM_STREAMS = "__random_streams__"
# A data loader's position. Any rank's is enough to divide the rest of the epoch among other ranks.
DATA_POSITION = "__data_position__"
# Marks the dict that a quantised tensor is stored as.
QUANTISED = "__quantised__"
# The key of an optimizer's entry under which a DeepSpeed engine keeps its counters, loss scale and scheduler.
ENGINE_STATE = "deepspeed"

ModuleState = OrderedDict[str, Any]  # a `state_dict`, with its `_metadata` attribute
OptimizerState = dict[str, Any]  # "state" by parameter, and "param_groups", which list their "params"

Copies = dict[int, tuple[Any, Any]]  # by id: a container, kept so that its id is not reused, and its copy

# Containers with a setting of their own, such as `maxlen`, which `like` carries over.
SPECIAL_CONTAINERS = (deque, defaultdict, Counter)

_SEQUENCES = (list, tuple, deque)
_SCALARS = frozenset({int, float, str, bool, type(None)})


class RankUnion(dict[Any, Any]):
    """A dict whose keys are those of all ranks together, since each rank may know only some of them."""


class UnclaimedState(RankUnion):
    """One parameter's optimizer state, which a load gave to every rank, and which this rank has not changed since."""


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


def merged_groups(by_rank: list[Any]) -> list[dict[str, Any]] | None:
    """The first rank's `param_groups`, with the parameters that only others had, such as experts or later stages.

    None if they had no others.
    """
    if not all(is_optimizer({"state": {}, "param_groups": each}) for each in by_rank):
        return None
    merged = [{**group, "params": list(group["params"])} for group in by_rank[0]]
    known = {name for group in merged for name in group["params"]}
    count = len(known)
    for number, group in (pair for each in by_rank[1:] for pair in enumerate(each)):
        if names := [name for name in group["params"] if type(name) is str and name not in known]:
            known.update(names)
            alike = (
                each
                for each in (*merged[number : number + 1], *merged)
                if each | {"params": ()} == group | {"params": ()}
            )
            if (target := next(alike, None)) is None:
                merged.append(target := group | {"params": []})
            target["params"] += names
    return merged if len(known) > count else None


def is_random_state(node: Any) -> bool:
    return isinstance(node, dict) and RANDOM_STREAMS in node


def is_stored_quantised(node: Any) -> bool:
    return isinstance(node, dict) and QUANTISED in node


def is_branch(node: Any) -> bool:
    """A list of numbers or names counts as one value."""
    return isinstance(node, dict) or (isinstance(node, _SEQUENCES) and not _SCALARS.issuperset(map(type, node)))


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    """A container's keys and children. Anything else has none."""
    return node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, _SEQUENCES) else ()


def node_at(tree: Any, path: KeyPath) -> Any:
    """None if the tree has no such place."""
    for key in path:
        in_list = isinstance(tree, _SEQUENCES) and type(key) is int and 0 <= key < len(tree)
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
            if isinstance(child, (dict, list, tuple, deque)):
                yield from walk(child, wanted, (*path, key))
            elif wanted(child):  # a generator for each tensor would be slow
                yield (*path, key), child


def contains(tree: Any, wanted: Callable[[Any], object]) -> bool:
    return next(walk(tree, wanted), None) is not None


def is_plain_container(node: Any) -> bool:
    """Another subclass, such as a named tuple or a torch.Size, is a value that a copy must keep as it is."""
    return type(node) in (dict, OrderedDict, list, tuple) or type(node) in SPECIAL_CONTAINERS


def like(container: Any, values: Iterable[Any]) -> Any:
    """One of the `SPECIAL_CONTAINERS`, with other values under the same keys."""
    if isinstance(container, deque):
        return deque(values, container.maxlen)
    other = container.copy()
    dict.update(other, zip(container, values, strict=True))
    return other


def map_tree(
    tree: Any,
    convert: Callable[[KeyPath, Any], Any],
    enter: Callable[[KeyPath, Any], object] = lambda path, node: is_plain_container(node),
    *,
    keys_too: bool = False,
    copies: Copies | None = None,
) -> Any:
    """A copy of the containers that `enter` accepts, with `convert` applied to every other node.

    With `keys_too`, that includes dicts' keys and modules' metadata, where a pickle can also hold objects.
    With `copies`, a container that is in several places is copied once, even across calls.
    """
    return _Mapper(convert, enter, keys_too, copies).visit((), tree)


class _Mapper(NamedTuple):
    """Not a closure: one that called itself would keep what `convert` holds until the next garbage collection."""

    convert: Callable[[KeyPath, Any], Any]
    enter: Callable[[KeyPath, Any], object]
    keys_too: bool
    copies: Copies | None

    def visit(self, path: KeyPath, node: Any) -> Any:
        if not self.enter(path, node):
            return self.convert(path, node)
        if self.copies is None:
            return self._copy_of(path, node)
        if id(node) not in self.copies:
            self.copies[id(node)] = node, self._copy_of(path, node)
        return self.copies[id(node)][1]

    def _copy_of(self, path: KeyPath, node: Any) -> Any:
        visit, keys_too = self.visit, self.keys_too
        items = [visit((*path, key), child) for key, child in children(node)]
        if type(node) in SPECIAL_CONTAINERS:
            return like(node, items)
        if not isinstance(node, dict):
            return items if isinstance(node, list) else tuple(items)
        keys = (key if type(key) is str else visit(path, key) for key in node) if keys_too else node
        copy = (OrderedDict if isinstance(node, OrderedDict) else dict)(zip(keys, items, strict=True))
        if is_module(node):
            metadata = vars(node)["_metadata"]
            vars(copy)["_metadata"] = visit((*path, "_metadata"), metadata) if keys_too else metadata
        return copy


def map_leaves(tree: Any, convert: Callable[[Any], Any]) -> Any:
    return map_tree(tree, lambda path, leaf: convert(leaf), copies={})


def with_nodes(tree: Any, replacements: Mapping[KeyPath, Any]) -> Any:
    """The tree with other nodes at these paths. Only the containers that lead to them are copied."""
    above = {path[:length] for path in replacements for length in range(len(path))}
    return map_tree(tree, replacements.get, lambda path, node: path in above)


def with_prefix_renamed(name: Any, rename: Mapping[str, str]) -> Any:
    """A stored name as the live state would spell it. The longest matching prefix wins."""
    matching = [prefix for prefix in rename if isinstance(name, str) and name.startswith(prefix)]
    return rename[longest := max(matching, key=len)] + name.removeprefix(longest) if matching else name


def set_node(tree: Any, path: KeyPath, value: Any) -> None:
    """Change the tree in place. A tuple on the way is replaced by a new one."""
    parent = functools.reduce(operator.getitem, path[:-1], tree)
    if isinstance(parent, tuple):
        items = [value if index == path[-1] else child for index, child in enumerate(parent)]
        set_node(tree, path[:-1], getattr(type(parent), "_make", type(parent))(items))
    else:
        parent[path[-1]] = value
