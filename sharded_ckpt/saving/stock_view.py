"""A state as stock shows and stores it: optimizers by position, and names with the parts that some wrappers add."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from sharded_ckpt.adapters.live_state import LiveState
from sharded_ckpt.adapters.model import Model
from sharded_ckpt.adapters.optimizer_access import OptimizerAccess
from sharded_ckpt.adapters.registry import access_to
from sharded_ckpt.formats.foreign import names
from sharded_ckpt.formats.torch_save.optimizers import by_position
from sharded_ckpt.loading.positional import positions_of
from sharded_ckpt.planning.boxes import KeyPath
from sharded_ckpt.state.tree import ENGINE_STATE, RankUnion, is_optimizer, node_at, parameter_keys, with_nodes

# These wrappers take their own part out of a `state_dict`'s names.
_SILENT_PARTS = frozenset({"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"})


class StockOptimizer:
    """Converts one live optimizer's state between our keys and stock's."""

    def __init__(self, access: OptimizerAccess, keys: Mapping[str, Any]) -> None:
        """`keys` are stock's, by our names."""
        self._keys = keys
        self._param_names = [group.get("param_names") for group in access.groups()]

    def shown(self, state: Any) -> Any:
        if isinstance(state, dict) and "param_groups" not in state and isinstance(state.get("state"), dict):
            # Fabric's `filter` has left the groups out.
            return {**state, "state": {self._keys.get(name, name): dict(each) for name, each in state["state"].items()}}
        if not is_optimizer(state) or not self._keys.keys() >= set(parameter_keys(state)):
            return state
        shown = by_position(state, self._keys)
        for group, listed in zip(shown["param_groups"], self._param_names, strict=False):
            group |= {"param_names": listed} if listed and len(listed) == len(group["params"]) else {}
        return shown

    def named(self, shown: Any, original: Mapping[str, Any]) -> Any:
        """After hooks have seen it. If they made something else of it, that is what is stored."""
        inverse = {key: name for name, key in self._keys.items()}
        if not is_optimizer(shown) or not inverse.keys() >= set(parameter_keys(shown)):
            return shown
        named = names.with_names(shown, {key: inverse[key] for key in parameter_keys(shown)})
        kinds = {name: type(each) for name, each in original["state"].items()}
        state = RankUnion({name: kinds.get(name, RankUnion)(each) for name, each in named["state"].items()})
        return RankUnion({**named, "state": state, **{key: original[key] for key in original.keys() & {ENGINE_STATE}}})


def stock_optimizers(live: LiveState, *, by_name: Callable[[str], str] | None = None) -> dict[KeyPath, StockOptimizer]:
    """For each optimizer in the state. FSDP's own functions key them `by_name`, and all others by position."""
    found = {}
    for path, value in live.objects.items():
        if (access := access_to(value)) is not None:
            access = live.through_wrapper(access)
            positions = positions_of(access, live)
            found[path] = StockOptimizer(access, {name: by_name(name) for name in positions} if by_name else positions)
    return found


def with_stock_optimizers(tree: dict[Any, Any], optimizers: Mapping[KeyPath, StockOptimizer]) -> dict[Any, Any]:
    shown = {path: each.shown(state) for path, each in optimizers.items() if (state := node_at(tree, path)) is not None}
    return dict(with_nodes(tree, shown)) if shown else tree


def stock_spelling(root: nn.Module, model: Model) -> Callable[[str], str]:
    """From one of our names to the one in `root.state_dict()`, where a compiled part adds `_orig_mod`."""
    spelt: defaultdict[nn.Module, list[str]] = defaultdict(list)
    for path, module in root.named_modules(remove_duplicate=False):
        spelt[module].append(".".join(part for part in path.split(".") if part not in _SILENT_PARTS))
    with model.plain() as plain:
        prefixes = {
            path: spelt[each].pop(0) for path, each in plain.named_modules(remove_duplicate=False) if spelt[each]
        }
    if all(ours == theirs for ours, theirs in prefixes.items()):
        return str

    def spell(name: str) -> str:
        head, tail = name, list[str]()
        while head and (head not in prefixes or not tail):
            head, _, last = head.rpartition(".")
            tail.insert(0, last)
        return ".".join(filter(None, (prefixes.get(head, ""), *tail))) + "." * name.endswith(".")

    return spell
