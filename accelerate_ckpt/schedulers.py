"""Keeps the learning rate where it was when the number of processes changes.

Accelerate steps a scheduler once for each process, so many scripts multiply its horizon by the number of processes.
Then the stored count must be scaled as well; with any other horizon it is right as it is. The live scheduler shows
which case this is.
"""

import math
from typing import Any

_HORIZONS = ("T_max", "T_0", "total_iters", "total_steps", "step_size", "_milestones", "total_size")
_WITH_HORIZON = (*_HORIZONS, "milestones", "_schedule_phases")
_COUNTS = ("last_epoch", "T_cur", "T_i")


def rescaled(prepared: Any, stored: Any, ratio: float) -> Any:
    """The stored state for a run with `ratio` times the processes."""
    per_process = getattr(prepared, "step_with_optimizer", False) and not getattr(prepared, "split_batches", True)
    if ratio == 1 or not per_process or not isinstance(stored, dict):
        return stored
    live = prepared.scheduler
    return _scale(live, stored, ratio) if _horizon_is_scaled(live, stored, ratio) else stored


def _horizon_is_scaled(live: Any, stored: dict[str, Any], ratio: float) -> bool:
    if hasattr(live, "lr_lambdas") and "_last_lr" in stored:

        def error(count: int) -> float:
            rates = zip(stored["base_lrs"], live.lr_lambdas, stored["_last_lr"], strict=False)
            return float(sum(abs(base * factor(count) - rate) for base, factor, rate in rates))

        return error(round(stored["last_epoch"] * ratio)) < error(stored["last_epoch"])
    for name in (*_HORIZONS, "milestones"):
        now, then = _largest(getattr(live, name, None)), _largest(stored.get(name))
        if now != then and now and then and math.isclose(now, then * ratio, abs_tol=max(1, ratio)):
            return True
    inner = zip(getattr(live, "_schedulers", ()), stored.get("_schedulers", ()), strict=False)
    return any(_horizon_is_scaled(scheduler, state, ratio) for scheduler, state in inner)


def _scale(live: Any, stored: dict[str, Any], ratio: float) -> dict[str, Any]:
    state = stored | {name: getattr(live, name) for name in _WITH_HORIZON if name in stored and hasattr(live, name)}
    state |= {name: round(stored[name] * ratio) for name in _COUNTS if stored.get(name, 0) > 0}
    if "_step_count" in stored:
        state["_step_count"] = round((stored["_step_count"] - 1) * ratio) + 1
    if "_schedulers" in stored:
        inner = zip(live._schedulers, stored["_schedulers"], strict=True)
        state["_schedulers"] = [_scale(scheduler, each, ratio) for scheduler, each in inner]
    return state


def _largest(horizon: Any) -> float | None:
    if isinstance(horizon, list | dict):
        return max(horizon, default=None)
    return horizon if isinstance(horizon, int | float) else None
