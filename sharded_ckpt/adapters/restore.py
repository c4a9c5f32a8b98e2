"""Pairs the live state with a stored tree, and hands each pair to its adapter."""

import functools
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from typing import Any

import torch

from sharded_ckpt.adapters import module, scheduler
from sharded_ckpt.adapters.live_state import LiveState, stateful
from sharded_ckpt.adapters.load_plan import LoadPlan, is_saved_tensor
from sharded_ckpt.adapters.loaders.entry import SCHEDULES, has_position
from sharded_ckpt.adapters.loaders.kinds import is_loader, keeps_its_own_place
from sharded_ckpt.adapters.loaders.restore import plan_position, takes_its_own_state
from sharded_ckpt.adapters.loaders.samplers import has_own_state
from sharded_ckpt.adapters.optimizer_access import OptimizerAccess
from sharded_ckpt.adapters.optimizer_restore import OptimizerRestore
from sharded_ckpt.adapters.registry import access_to
from sharded_ckpt.adapters.schedule_length import rescaled
from sharded_ckpt.adapters.tensors import is_dense, is_sharded
from sharded_ckpt.adapters.torchrec.moves import follow_tables
from sharded_ckpt.planning.boxes import KeyPath, dotted
from sharded_ckpt.state.stored import stored_tensors
from sharded_ckpt.state.tree import (
    DATA_POSITION,
    children,
    contains,
    is_optimizer,
    is_plain_container,
    is_stored_quantised,
    map_tree,
    node_at,
    set_node,
    walk,
)

_MIN_BYTES_FROM_HOST = 2**16


class Restore:
    """Adds to a `LoadPlan` all that it takes to bring a live state to a stored one."""

    def __init__(self, live: LiveState, plan: LoadPlan) -> None:
        self._live = live
        self._plan = plan
        self._holders = {
            path[:length] for path in {leaf[:-1] for leaf in live.leaves} for length in range(len(path) + 1)
        }
        self._stored_objects: dict[KeyPath, Any] = {}
        # By the id of an optimizer's first group: the stored group that each live one continues.
        self._group_orders: dict[int, list[int | None]] = {}

    def add(self, tree: Mapping[Any, Any], *, modules: bool = True) -> None:
        """Without `modules`, they have been loaded already and only lend their names to the optimizers."""
        state = self._live.state
        for key in state:
            self._plan.findings.unexpected[key] = []
            if key in tree:
                self._pair((key,), state, tree[key])
            else:
                self._plan.findings.missing.append(str(key))
        # Modules, then the optimizers that are named after them, then the schedulers that follow those.
        others = dict(self._stored_objects)
        weights = []
        for path, model in self._live.models.items():
            if path in others:
                stored = others.pop(path)
                if modules:
                    module.restore(model, path, stored, self._plan)
                if isinstance(stored, Mapping):
                    named = self._plan.rename_keys(path, stored)
                    # An optimizer that spans several modules knows their parameters by these longer names.
                    weights += [named, {dotted((*path, name)): each for name, each in named.items()}]
        accesses = {path: each for path in others if (each := access_to(self._live.objects[path]))}
        entries = (
            follow_tables(accesses, {path: others.pop(path) for path in accesses}, self._live.names, self._plan)
            if accesses
            else {}
        )
        for path, access in accesses.items():
            self.plan_optimizer(path, access, entries[path], weights)
            if not any(self._schedules(each, access) for each in others):
                self._plan.findings.notes += self._live.through_wrapper(access).lost_schedule(entries[path])
        ratios, shapes = self._plan_loaders(others)
        for path, stored in others.items():
            each = self._live.objects[path]
            self.plan_object(path, each, rescaled(each, stored, ratios, shapes.get(dotted(path))))

    def _plan_loaders(self, stored_objects: dict[KeyPath, Any]) -> tuple[list[float], dict[str, Any]]:
        """Takes out those that need no more. Returns how their lengths have changed, and the stored schedules."""
        ratios: list[float] = []
        shapes: dict[str, Any] = {}
        for path, stored in list(stored_objects.items()):
            if not is_loader(loader := self._live.objects[path]):
                continue
            if has_position(stored) and not keeps_its_own_place(loader):
                ratios.append(plan_position(path, loader, stored, self._plan))
                shapes |= stored[DATA_POSITION].get(SCHEDULES, {})
            elif not has_own_state(loader):
                self._plan.findings.notes.append(f"{dotted(path)} has no stored position, and begins its epoch afresh")
            elif takes_its_own_state(path, loader, self._plan):
                continue
            del stored_objects[path]
        return ratios, shapes

    def plan_object(self, path: KeyPath, value: Any, stored: Any) -> None:
        """Anything with `state_dict` and `load_state_dict`."""
        target = stateful(value)
        # Asked only for its tensors' layouts, since a new object's `state_dict` may fail or start work.
        live = target.state_dict() if contains(stored, is_saved_tensor) and not is_loader(value) else None
        if _holds_optimizer_state(stored) and _hides_a_new_sharded_optimizer(target):
            self._plan.problem(
                path,
                "holds a sharded optimizer that has no state yet, so its own state_dict cannot show how the stored "
                "state is to be sharded. Put the optimizer itself in the state, beside its model.",
            )
            return
        if isinstance(target, torch.optim.Optimizer) and any(each.borrowed for each in stored_tensors(stored)):
            self._plan.problem(
                path, "has a state_dict of its own kind, which differed on each rank. Resume at the saved world size."
            )
        devices: dict[KeyPath, torch.device] = {}
        loaded = self._rebuild(path, live, self.in_live_group_order(target, stored), devices)
        self._plan.after.append(functools.partial(_load_from_host, target, loaded, devices))

    def plan_optimizer(self, path: KeyPath, access: Any, stored: Any, weights: list[Mapping[str, Any]]) -> None:
        access = self._live.through_wrapper(access)
        order = OptimizerRestore(path, weights, self._plan).add(access, self._live.names, stored)
        groups = access.groups()
        if groups and len(groups) == len(access.optimizer.param_groups):
            self._group_orders[id(groups[0])] = order

    def in_live_group_order(self, target: Any, stored: Any) -> Any:
        """A scheduler's stored state, arranged as its optimizer's groups are now."""
        groups = getattr(scheduler.optimizer_of(target), "param_groups", None)
        return scheduler.follow_groups(stored, self._group_orders.get(id(groups[0]), [])) if groups else stored

    def _schedules(self, path: KeyPath, access: OptimizerAccess) -> bool:
        """Whether the object at this path is a scheduler of this optimizer."""
        theirs = getattr(scheduler.optimizer_of(self._live.objects[path]), "param_groups", None) or ()
        return not {id(group) for group in theirs}.isdisjoint(map(id, self._live.through_wrapper(access).groups()))

    def _pair(self, path: KeyPath, parent: Any, stored: Any) -> None:
        plan, live = self._plan, parent[path[-1]]
        if path in self._live.objects:
            self._stored_objects[path] = stored
        elif path in self._live.leaves:
            plan.fill(path, live, stored, trained=isinstance(live, torch.nn.Parameter))
        elif path in self._holders:
            self._pair_children(path, live, stored)
        else:
            self._replace(path, plan.materialize(stored))

    def _pair_children(self, path: KeyPath, live: Any, stored: Any) -> None:
        if not isinstance(stored, dict | list | tuple) or isinstance(live, dict) != isinstance(stored, dict):
            kind = "tensor" if is_saved_tensor(stored) else type(stored).__name__
            self._plan.problem(path, f"is a {type(live).__name__} here, but a {kind} in the checkpoint. Check the key.")
            return
        saved, keys = dict(children(stored)), dict(children(live))
        if not keys.keys() <= saved.keys():  # `rename` is for names, not for the keys that lead to a module
            saved = dict(self._plan.rename_keys(path, saved))
        self._plan.compare_names(path, [k for k in keys if k not in saved], [k for k in saved if k not in keys])
        for key in keys:
            if key in saved:
                self._pair((*path, key), live, saved[key])

    def _replace(self, path: KeyPath, value: Any) -> None:
        if not isinstance(self._live.state, MutableMapping):
            self._plan.problem(path, "is a plain value, which is replaced in the state. Pass a mutable dict.")
        self._plan.after.append(lambda: set_node(self._live.state, path, value))

    def _rebuild(self, root: KeyPath, live: Any, stored: Any, devices: dict[KeyPath, torch.device]) -> Any:
        """The argument for an object's `load_state_dict`: the stored structure, on the live tensors' layout.

        Large tensors stay on the host, and their `devices` are noted.
        """

        def place(path: KeyPath, saved: Any) -> Any:
            if is_stored_quantised(saved) and is_sharded(target := node_at(live, path)):
                self._plan.fill((*root, *path), target, saved)
                return target
            if not is_saved_tensor(saved) or not is_dense(target := node_at(live, path)):
                return self._plan.materialize(saved)
            # A plain tensor is not filled in place: the object may clear its own first, or share it with a model.
            if not is_sharded(target):
                if not (target.is_meta or target.is_cpu) and target.nbytes >= _MIN_BYTES_FROM_HOST:
                    devices[path] = target.device
                return self._plan.shared_fresh(saved, "cpu" if target.is_meta or path in devices else target.device)
            self._plan.fill((*root, *path), target, saved)
            return target

        def enter(path: KeyPath, node: Any) -> bool:
            return is_plain_container(node) and not is_stored_quantised(node)

        return map_tree(stored, place, enter, copies=self._plan.copies)


def _load_from_host(target: Any, loaded: Any, devices: Mapping[KeyPath, torch.device]) -> None:
    """An object that copies the values in needs no second copy on its device. Any other is then given one."""
    if devices:
        with suppress(RuntimeError):  # it computes with them; any other error comes again below
            target.load_state_dict(loaded)
            held = target.state_dict()
            if all(getattr(node_at(held, path), "device", device) == device for path, device in devices.items()):
                return
        for path, device in devices.items():
            tensor = node_at(loaded, path)
            tensor.data = tensor.data.to(device)
    target.load_state_dict(loaded)


def _holds_optimizer_state(stored: Any) -> bool:
    return any(contains(each["state"], is_saved_tensor) for _, each in walk(stored, is_optimizer))


def _hides_a_new_sharded_optimizer(holder: Any) -> bool:
    attributes = getattr(holder, "__dict__", {}).values()
    held = [each for value in attributes for _, each in (*children(value), (None, value))]
    return any(
        not each.state and any(is_sharded(tensor) for group in each.param_groups for tensor in group["params"])
        for each in held
        if isinstance(each, torch.optim.Optimizer)
    )
