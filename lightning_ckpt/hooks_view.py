"""A Trainer's portable checkpoint as its hooks and `torch.load` see it, and as we store it, under plain names."""

from collections.abc import Callable, Mapping
from typing import Any

from sharded_ckpt.integration.state import LiveState, access_to, as_module, contains, is_optimizer, is_sharded
from sharded_ckpt.integration.stock import (
    StockFiles,
    StockOptimizer,
    by_position,
    parameter_keys,
    positions_of,
    respelled,
    with_names,
    without_wrappers,
)

WEIGHTS, OPTIMIZERS = "state_dict", "optimizer_states"


class StockNames:
    def __init__(self, spell: Callable[[str], str]) -> None:
        self._spell = spell
        self._ours: dict[str, str] = {}

    def shown(self, weights: Any) -> Any:
        if self._spell is str or not isinstance(weights, Mapping):
            return weights
        self._ours |= {self._spell(name): name for name in weights}
        return respelled(weights, self._spell)

    def plain(self, weights: Any) -> Any:
        return respelled(weights, lambda name: self._ours.get(name) or without_wrappers(name))


class ViewOfASave:
    """Lives from Lightning's first request for state until the save is made."""

    def __init__(self, live: LiveState, spell: Callable[[str], str], *, through_model: bool) -> None:
        self._live, self._names, self._through_model = live, StockNames(spell), through_model
        self._optimizers: list[tuple[StockOptimizer | None, Any]] = []

    def weights(self, ours: Any) -> Any:
        return self._names.shown(ours)

    def optimizer(self, optimizer: Any, ours: Any) -> Any:
        view = None
        if (access := access_to(optimizer)) is not None:
            positions = positions_of(access, self._live, through_model=self._through_model)
            view = StockOptimizer(self._live.through_wrapper(access), positions)
        self._optimizers.append((view, ours))
        return ours if view is None else view.shown(ours)

    def stored(self, checkpoint: Mapping[str, Any]) -> tuple[dict[str, Any], StockFiles]:
        """From the checkpoint as the hooks have left it: our tree, and the file."""
        tree, shown = dict(checkpoint), checkpoint.get(OPTIMIZERS)
        if isinstance(tree.get(WEIGHTS), Mapping):
            tree[WEIGHTS] = self._names.plain(as_module(tree[WEIGHTS]))
        if isinstance(shown, list) and len(shown) == len(self._optimizers):
            tree[OPTIMIZERS] = [
                each if view is None else view.named(each, ours)
                for each, (view, ours) in zip(shown, self._optimizers, strict=True)
            ]

        def content(whole: dict[str, Any]) -> dict[str, Any]:
            needs_others = [key for key in checkpoint if contains(tree[key], is_sharded)]
            made = dict(checkpoint) | {key: whole[key] for key in needs_others}
            if WEIGHTS in needs_others:
                made[WEIGHTS] = self._names.shown(whole[WEIGHTS])
            if tree.get(OPTIMIZERS) is not shown:
                views = (view for view, _ in self._optimizers)
                made[OPTIMIZERS] = [
                    each if view is None else view.shown(each)
                    for each, view in zip(whole[OPTIMIZERS], views, strict=True)
                ]
            return made

        return tree, StockFiles.one_file(content)


class ViewOfAResume:
    def __init__(self, spell: Callable[[str], str]) -> None:
        self.names = StockNames(spell)
        self._optimizers: list[Any] = []

    def shown(self, tree: dict[str, Any]) -> dict[str, Any]:
        shown = tree | {WEIGHTS: self.names.shown(tree[WEIGHTS])} if WEIGHTS in tree else dict(tree)
        if isinstance(tree.get(OPTIMIZERS), list):
            self._optimizers = tree[OPTIMIZERS]
            shown[OPTIMIZERS] = list(map(by_position, self._optimizers))
        return shown

    def named(self, index: int, shown: Any, is_live_name: Callable[[str], bool]) -> Any:
        """If a hook has renumbered the state or renamed the weights, the positions decide, as they do on stock."""
        stored = self._optimizers[index] if index < len(self._optimizers) else None
        if not is_optimizer(stored) or not is_optimizer(shown):
            return shown
        keys, sizes = parameter_keys(stored), [len(each["params"]) for each in stored["param_groups"]]
        is_as_shown = parameter_keys(shown) == list(range(len(keys))) and sizes == [
            len(each["params"]) for each in shown["param_groups"]
        ]
        if not is_as_shown or not all(isinstance(key, str) and is_live_name(key) for key in keys):
            return shown
        return {**stored, **with_names(shown, dict(enumerate(keys)))}
