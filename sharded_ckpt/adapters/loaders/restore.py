"""Plans the load of the loaders in a bare loop's or Fabric's state."""

import functools
from collections.abc import Mapping
from typing import Any

from sharded_ckpt.adapters.load_plan import LoadPlan
from sharded_ckpt.adapters.loaders.batch_size import cannot_keep, describe_change
from sharded_ckpt.adapters.loaders.kinds import keeps_its_own_place, require_elastic
from sharded_ckpt.adapters.loaders.position import Position
from sharded_ckpt.adapters.loaders.samplers import length_of
from sharded_ckpt.adapters.loaders.tracking import track
from sharded_ckpt.errors import CheckpointMismatchError
from sharded_ckpt.planning.boxes import KeyPath, dotted
from sharded_ckpt.state.tree import DATA_POSITION


def plan_position(path: KeyPath, loader: Any, stored: Mapping[str, Any], plan: LoadPlan) -> float:
    """Returns by what factor the number of batches in an epoch has changed."""
    tracker, options = track(loader), plan.options
    saved = Position.from_stored(plan.materialize(stored[DATA_POSITION]))
    plan.findings.divided_again.append(dotted(path))
    before, now = saved.samples_per_step, tracker.view().samples_per_step
    try:
        if before != now and options.keep_batch_size:
            raise cannot_keep(before, f"the ranks now take {now} at once, and the script does its own accumulation")
        if options.resume_data:
            tracker.check(saved)
    except CheckpointMismatchError as error:
        plan.problem(path, f"cannot be loaded. {error}")
    if before != now:
        plan.findings.notes.append(f"before any accumulation, {describe_change(before, now)}")
    is_wanted = options.resume_data or not saved.in_epoch
    plan.after.append(functools.partial(tracker.resume if is_wanted else tracker.restore_epoch, saved))
    length = length_of(loader)
    return length / saved.length if before != now and length and saved.length else 1.0


def takes_its_own_state(path: KeyPath, loader: Any, plan: LoadPlan) -> bool:
    """For a stored state with no position."""
    if plan.options.resume_data and keeps_its_own_place(loader) and plan.is_resized:
        try:
            require_elastic(loader)
        except CheckpointMismatchError as error:
            plan.problem(path, f"cannot be loaded. {error}")
    return plan.options.resume_data
