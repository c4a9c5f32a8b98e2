"""A table's optimizer state across sharding plans, and between a fused kernel and a torch optimizer.

A kernel calls its first moment `<table>.momentum1`, and keeps row-wise state as a vector with one copy for each
column shard. torch's optimizers have their own names, and keep row-wise state as one column.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from sharded_ckpt.adapters.load_plan import LoadPlan, is_saved_tensor
from sharded_ckpt.adapters.optimizer_access import FusedTable, State
from sharded_ckpt.adapters.tensors import is_dense, shards_of
from sharded_ckpt.errors import some
from sharded_ckpt.planning.boxes import Box, KeyPath, dotted
from sharded_ckpt.state.shards import Shards
from sharded_ckpt.state.tree import RankUnion

# The key of an optimizer's entry that holds each fused table's learning rate.
TABLE_RATES = "table_lr"
_FIRST_MOMENT = "momentum1"
_FIRST_MOMENT_IN_TORCH = {"lr_decay": "sum", "betas": "exp_avg", "momentum": "momentum_buffer"}  # by hyperparameter


def capture(table: FusedTable) -> RankUnion:
    state = RankUnion(_moments(table))
    if state and hasattr(table.kernel, "iter"):  # Adam's bias correction needs it, and torchrec leaves it out
        state["step"] = torch.tensor(float(table.kernel.iter))
    return state


def restore(path: KeyPath, table: FusedTable, rows: int, saved: Mapping[Any, Any], plan: LoadPlan) -> None:
    """Fill a kernel's state in place."""
    live = _moments(table)
    stored = {_common_name(key): value for key, value in saved.items() if key != "step"}
    if not stored:  # a torch optimizer had not stepped yet
        plan.before += [view.zero_ for each in live.values() if is_dense(each) for view in shards_of(each).views]
    elif stored.keys() != set(map(_common_name, live)):
        plan.problem(
            path, f"has the state {some(map(str, live))} here, but {some(map(str, saved))} in the checkpoint. {_SAME}"
        )
        return
    for key, value in live.items() if stored else ():
        each = stored[_common_name(key)]
        if not is_dense(value):
            plan.after.append(_setter(table.state, key, plan.materialize(each)))
        elif len((shards := shards_of(value)).shape) == 1 and is_saved_tensor(each) and each.shape != shards.shape:
            _fill_rowwise((*path, key), shards, each, rows, plan)
        else:
            plan.fill((*path, key), value, each, trained=True)
    if live and hasattr(table.kernel, "iter"):
        step = plan.materialize(saved.get("step", 0))
        plan.after.append(lambda: _set_step(table.kernel, int(step)))


def set_rate(table: FusedTable, rate: Any) -> None:
    table.group["lr"] = rate
    if table.kernel is not None:  # it applies the rate during the backward pass, before any call to `step`
        table.kernel.set_learning_rate(float(rate))


def is_from_a_kernel(saved: Mapping[Any, Any]) -> bool:
    return any(isinstance(key, str) and key.endswith(f".{_FIRST_MOMENT}") for key in saved)


def for_torch(
    path: KeyPath, parameter: torch.Tensor, saved: Mapping[Any, Any], current: State, group: State, plan: LoadPlan
) -> tuple[State, State]:
    """A kernel's state for a torch optimizer: what has been loaded in place, and the rest under torch's names."""
    first = next((name for setting, name in _FIRST_MOMENT_IN_TORCH.items() if setting in group), "")
    renamed = {first if (name := _common_name(key)) == _FIRST_MOMENT else name: each for key, each in saved.items()}
    if not first or ("exp_avg_sq" in renamed) != (first == "exp_avg"):
        plan.problem(path, f"was saved by another kind of optimizer, with {some(map(str, saved))}. {_SAME}")
        return {}, {}
    placed = {}
    for key, each in list(renamed.items()):
        if is_saved_tensor(each) and len(each.shape) == 1:
            del renamed[key]
            if is_dense(live := current.get(key)) and live.shape == (parameter.shape[0], 1):
                placed[key] = live
                _fill_rowwise((*path, key), _as_vector(shards_of(live)), each, parameter.shape[0], plan)
            else:
                plan.problem((*path, key), f"has one value for each row in the checkpoint, but not here. {_SAME}")
    return placed, renamed


_SAME = "Use the same kind of optimizer for this table, or leave the optimizer out of the load."


def _moments(table: FusedTable) -> State:
    """Without the kernel's step count, which some optimizers list once for each shard."""
    return {key: value for key, value in table.state.items() if not str(key).endswith(".iter")}


def _common_name(key: Any) -> str:
    name = str(key).rpartition(".")[2]
    return _FIRST_MOMENT if name in _FIRST_MOMENT_IN_TORCH.values() else name


def _setter(state: State, key: Any, value: Any) -> Callable[[], None]:
    return lambda: state.update({key: value})


def _set_step(kernel: Any, step: int) -> None:
    kernel.set_optimizer_step(step)
    if hasattr(kernel, "iter_cpu"):  # follows `iter` only until the first forward pass
        kernel.iter_cpu.fill_(step)


def _as_vector(column: Shards) -> Shards:
    boxes = tuple(Box(box.offset[:1], box.size[:1]) for box in column.boxes)
    return column._replace(shape=column.shape[:1], boxes=boxes, views=tuple(view[:, 0] for view in column.views))


def _fill_rowwise(path: KeyPath, live: Shards, saved: Any, rows: int, plan: LoadPlan) -> None:
    """Each live copy gets the mean of the stored ones: a mean square over all columns is the mean of the shards'."""
    shape = tuple(saved.shape)
    copies = shape[0] // rows if shape else 0
    if not copies or shape not in ((copies * rows,), (rows, 1)):
        plan.problem(path, f"has one value for each row here, but shape {list(shape)} in the checkpoint. {_SAME}")
        return
    if copies * rows != live.shape[0]:
        plan.findings.notes.append(
            f"{dotted(path)} had a copy for each of {copies} column shard(s) and now has {live.shape[0] // rows}, "
            "which start from the mean of the old ones"
        )
    column = (1,) * (len(shape) - 1)
    for box, view in zip(live.boxes, live.views, strict=True):
        pieces = view[None] if copies == 1 else view.new_empty((copies, *box.size))
        starts = [copy * rows + box.offset[0] % rows for copy in range(copies)]
        boxes = tuple(Box((start, 0)[: len(shape)], (*box.size, *column)) for start in starts)
        views = tuple(piece.view(*box.size, *column) for piece in pieces)
        plan.fill_shards(path, Shards(shape, live.dtype, boxes, views, live.peers), saved, trained=True)
        if copies > 1:
            plan.after.append(_averager(view, pieces))


def _averager(target: torch.Tensor, pieces: torch.Tensor) -> Callable[[], object]:
    return lambda: target.copy_(pieces.mean(0))
