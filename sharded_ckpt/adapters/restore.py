"""Pairs the live state with a stored tree, and hands each pair to its adapter."""

import functools
import operator
from collections import OrderedDict
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from sharded_ckpt.adapters import module, optimizer, scheduler
from sharded_ckpt.adapters.deepspeed_optimizer import lost_schedule
from sharded_ckpt.adapters.filling import Filling, is_saved_tensor
from sharded_ckpt.adapters.optimizer_access import OptimizerAccess
from sharded_ckpt.adapters.optimizer_restore import OptimizerRestore
from sharded_ckpt.adapters.state import LiveState, children, stateful
from sharded_ckpt.adapters.tensors import is_dense, is_sharded
from sharded_ckpt.adapters.torchrec_optimizer import KeyedAccess
from sharded_ckpt.formats.stored import map_leaves
from sharded_ckpt.planning.writes import Path, dotted


class Restore:
    def __init__(self, live: LiveState, filling: Filling) -> None:
        self._live = live
        self._filling = filling
        self._holders = {
            path[:length] for path in {leaf[:-1] for leaf in live.leaves} for length in range(len(path) + 1)
        }
        self._stored_objects: dict[Path, Any] = {}
        # By the id of an optimizer's first group: the stored group that each live one continues.
        self._group_orders: dict[int, list[int | None]] = {}

    def plan(self, tree: Mapping[Any, Any], *, modules: bool = True) -> None:
        """Without `modules`, they have been loaded already and only lend their names to the optimizers."""
        state = self._live.state
        for key in state:
            self._filling.findings.unexpected[key] = []
            if key in tree:
                self._pair((key,), state, tree[key])
            else:
                self._filling.findings.missing.append(str(key))
        # Modules, then the optimizers that are named after them, then the schedulers that follow those.
        others = dict(self._stored_objects)
        weights = []
        for path, model in self._live.models.items():
            if path in others:
                stored = others.pop(path)
                if modules:
                    module.restore(model, path, stored, self._filling)
                if isinstance(stored, Mapping):
                    named = self._filling.rename_keys(path, stored)
                    # An optimizer that spans several modules knows their parameters by these longer names.
                    weights += [named, {dotted((*path, name)): each for name, each in named.items()}]
        accesses = {path: each for path in others if (each := optimizer.access_to(self._live.objects[path]))}
        entries = {path: others.pop(path) for path in accesses}
        if any(isinstance(each, KeyedAccess) for each in accesses.values()):
            entries = self._follow_tables(accesses, entries)
        for path, access in accesses.items():
            self.plan_optimizer(path, access, entries[path], weights)
            if not any(self._schedules(each, access) for each in others):
                self._filling.findings.notes += lost_schedule(self._live.through_wrapper(access), entries[path])
        for path, stored in others.items():
            target = stateful(self._live.objects[path])
            # Asked only for its tensors' layouts, since a new object's `state_dict` may fail or start work.
            live = target.state_dict() if _has_tensors(stored) else None
            if _holds_optimizer_state(stored) and _hides_a_new_sharded_optimizer(target):
                self._filling.problem(
                    path,
                    "holds a sharded optimizer that has no state yet, so its own state_dict cannot show how the stored "
                    "state is to be sharded. Put the optimizer itself in the state, beside its model.",
                )
                continue
            loaded = self._rebuild(path, live, self.in_live_group_order(target, stored))
            self._filling.after.append(functools.partial(target.load_state_dict, loaded))

    def plan_optimizer(self, path: Path, access: Any, stored: Any, weights: list[Mapping[str, Any]]) -> None:
        access = self._live.through_wrapper(access)
        order = OptimizerRestore(path, weights, self._filling).plan(access, self._live.names, stored)
        groups = access.groups()
        if groups and len(groups) == len(access.optimizer.param_groups):
            self._group_orders[id(groups[0])] = order

    def in_live_group_order(self, target: Any, stored: Any) -> Any:
        """A scheduler's stored state, arranged as its optimizer's groups are now."""
        groups = getattr(scheduler.optimizer_of(target), "param_groups", None)
        return scheduler.follow_groups(stored, self._group_orders.get(id(groups[0]), [])) if groups else stored

    def _schedules(self, path: Path, access: OptimizerAccess) -> bool:
        """Whether the object at this path is a scheduler of this optimizer."""
        theirs = getattr(scheduler.optimizer_of(self._live.objects[path]), "param_groups", None) or ()
        return not {id(group) for group in theirs}.isdisjoint(map(id, self._live.through_wrapper(access).groups()))

    def _follow_tables(self, accesses: Mapping[Path, OptimizerAccess], entries: dict[Path, Any]) -> dict[Path, Any]:
        """A table that becomes replicated, or stops being, moves between the fused optimizer and the dense one."""
        if not all(isinstance(each, Mapping) and {"state", "param_groups"} <= each.keys() for each in entries.values()):
            return entries
        owned = {path: optimizer.updated_names(access, self._live.names) for path, access in accesses.items()}
        states = {path: dict(entry["state"]) for path, entry in entries.items()}
        for source, entry in entries.items():
            for name in dict.fromkeys(
                [*entry["state"], *(n for group in entry["param_groups"] for n in group["params"])]
            ):
                owners = [path for path in entries if self._filling.renamed(name) in owned[path]]
                if owners and source not in owners:
                    states[owners[0]].setdefault(name, states[source].pop(name, {}))
        return {path: {**entry, "state": states[path]} for path, entry in entries.items()}

    def _pair(self, path: Path, parent: Any, stored: Any) -> None:
        filling, live = self._filling, parent[path[-1]]
        if path in self._live.objects:
            self._stored_objects[path] = stored
        elif path in self._live.leaves:
            filling.fill(path, live, stored, trained=isinstance(live, torch.nn.Parameter))
        elif path in self._holders:
            self._pair_children(path, live, stored)
        else:
            self._replace(path, filling.materialize(stored))

    def _pair_children(self, path: Path, live: Any, stored: Any) -> None:
        items = children(stored)
        if items is None or isinstance(live, dict) != isinstance(stored, dict):
            kind = "tensor" if is_saved_tensor(stored) else type(stored).__name__
            self._filling.problem(
                path, f"is a {type(live).__name__} here, but a {kind} in the checkpoint. Check the key."
            )
            return
        saved, keys = dict(items), dict(children(live) or ())
        if not keys.keys() <= saved.keys():  # `rename` is for names, not for the keys that lead to a module
            saved = dict(self._filling.rename_keys(path, saved))
        self._filling.compare_names(path, [k for k in keys if k not in saved], [k for k in saved if k not in keys])
        for key in keys:
            if key in saved:
                self._pair((*path, key), live, saved[key])

    def _replace(self, path: Path, value: Any) -> None:
        if not isinstance(self._live.state, MutableMapping):
            self._filling.problem(path, "is a plain value, which is replaced in the state. Pass a mutable dict.")
        self._filling.after.append(lambda: _assign(self._live.state, path, value))

    def _rebuild(self, path: Path, live: Any, stored: Any) -> Any:
        """The argument for an object's `load_state_dict`: the stored structure, on the live tensors' layout."""
        if is_saved_tensor(stored) and is_dense(live):
            # A plain tensor is not filled in place: the object may clear its own first, or share it with a model.
            if is_sharded(live):
                self._filling.fill(path, live, stored)
                return live
            return self._filling.fresh(stored, "cpu" if live.is_meta else live.device)
        counterparts = dict(children(live) or ())
        if type(stored) not in (dict, OrderedDict, list, tuple) or not counterparts:
            return self._filling.materialize(stored)
        items = [(k, self._rebuild((*path, k), counterparts.get(k), child)) for k, child in children(stored) or ()]
        if not isinstance(stored, dict):
            return type(stored)(child for _, child in items)
        rebuilt = stored.copy()
        rebuilt.update(items)
        if isinstance(stored, OrderedDict):
            vars(rebuilt).update(vars(stored))
        return rebuilt


def _has_tensors(stored: Any) -> bool:
    found: list[bool] = []
    map_leaves(stored, lambda leaf: found.append(is_saved_tensor(leaf)))
    return any(found)


def _holds_optimizer_state(stored: Any) -> bool:
    if isinstance(stored, Mapping) and {"state", "param_groups"} <= stored.keys():
        return _has_tensors(stored["state"])
    return any(_holds_optimizer_state(child) for _, child in children(stored) or ())


def _hides_a_new_sharded_optimizer(holder: Any) -> bool:
    attributes = getattr(holder, "__dict__", {}).values()
    held = [each for value in attributes for _, each in children(value) or [(None, value)]]
    return any(
        not each.state and any(is_sharded(tensor) for group in each.param_groups for tensor in group["params"])
        for each in held
        if isinstance(each, torch.optim.Optimizer)
    )


def _assign(root: Any, path: Path, value: Any) -> None:
    parent = functools.reduce(operator.getitem, path[:-1], root)
    if isinstance(parent, tuple):
        items = [value if index == path[-1] else child for index, child in enumerate(parent)]
        _assign(root, path[:-1], getattr(type(parent), "_make", type(parent))(items))
    else:
        parent[path[-1]] = value
