"""Keeps a learning-rate schedule where it was when a run's length in steps changes.

Scripts often work a schedule's length out from the number of ranks or of batches. The stored count must then be scaled
as well; with a fixed length it is right as it is. Comparing the live schedule with the stored one shows which it is.
"""

import bisect
import copy
import math
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

_LENGTHS = ("T_max", "T_0", "total_iters", "total_steps", "step_size", "total_size", "milestones")
_WITH_LENGTH = (*_LENGTHS, "_milestones", "_schedule_phases")
_COUNTS = ("last_epoch", "T_cur", "T_i")
Shape = list[tuple[int, float]]  # a LambdaLR's factor at some counts. Its state leaves the function out


def shape_of(scheduler: Any) -> Shape:
    shape: Shape = []
    if (factor := _factor_of(scheduler)) is not None:
        for count in sorted({round(max(1, scheduler.last_epoch) * 2 ** (step / 3)) for step in range(-9, 31)}):
            with suppress(Exception):  # the script's function may be defined only up to the run's end
                shape.append((count, factor(count)))
    return shape


def rescaled(live: Any, stored: Any, ratios: Collection[float], shape: Shape | None = None) -> Any:
    """The stored state, for a live scheduler whose length may have changed by one of the `ratios`."""
    ratios = [each for each in ratios if each != 1]
    if not ratios or not isinstance(stored, dict) or not isinstance(stored.get("last_epoch", 0), int):
        return stored
    if "_schedulers" in stored and len(stored["_schedulers"]) == len(getattr(live, "_schedulers", ())):
        return _rescaled_stages(live, stored, ratios)
    if _factor_of(live) is not None and "_last_lr" in stored:
        count = _matching_count(live, stored, ratios, shape or [])
        return stored if count == stored["last_epoch"] else _at_count(stored, count)
    for name in _LENGTHS:
        if (ratio := _ratio_among(ratios, getattr(live, name, None), stored.get(name))) != 1:
            state = stored | {each: getattr(live, each) for each in _WITH_LENGTH if each in stored}
            state |= {each: round(stored[each] * ratio) for each in _COUNTS if stored.get(each, 0) > 0}
            return _at_count(state | {"last_epoch": stored["last_epoch"]}, state["last_epoch"])
    return stored


def _rescaled_stages(live: Any, stored: dict[str, Any], ratios: list[float]) -> dict[str, Any]:
    """SequentialLR or ChainedScheduler. A warm-up of fixed length may come before a decay that is scaled."""
    pairs = zip(live._schedulers, stored["_schedulers"], strict=True)
    state = stored | {"_schedulers": [rescaled(each, own, ratios) for each, own in pairs]}
    if "_milestones" not in stored:
        return state
    before, count = stored["_milestones"], stored["last_epoch"]
    ratio, stage = _ratio_among(ratios, live._milestones, before), bisect.bisect_right(before, count)
    now = state["_milestones"] = before if ratio == 1 else live._milestones
    within = state["_schedulers"][stage].get("last_epoch", 0)
    if within == stored["_schedulers"][stage].get("last_epoch", 0):
        within = round((count - [0, *before][stage]) * ratio)
    # SequentialLR starts a stage only on reaching its milestone exactly.
    return state | {"last_epoch": min([[0, *now][stage] + within, *(each - 1 for each in now[stage:])])}


def _matching_count(live: Any, stored: dict[str, Any], ratios: list[float], shape: Shape) -> int:
    count, factor = stored["last_epoch"], _factor_of(live)
    assert factor is not None
    base, rate = stored["base_lrs"][0], stored["_last_lr"][0]

    def error(at: float, expected: float) -> float:
        with suppress(Exception):
            return abs(factor(round(at)) - expected) if at >= 0 else math.inf
        return 1.0

    def misfit(ratio: float) -> float:
        return sum(error(at * ratio, expected) for at, expected in [(count, now), *shape])

    now = rate / base if base else 0.0
    is_on_a_slope_that_fits = error(count, now) < 1e-12 < error(count + 1, now) and error(count - 1, now) > 1e-12
    if is_on_a_slope_that_fits or misfit(best := min(ratios, key=misfit)) >= misfit(1):
        return int(count)
    # A fixed warm-up leaves the two schedules not quite in proportion, so go to where the rate is the same.
    count = round(count * best)
    for step in (1, -1):
        while error(count + step, now) < error(count, now):
            count += step
    return int(count)


def _at_count(state: dict[str, Any], count: int) -> dict[str, Any]:
    steps = {"_step_count": state["_step_count"] + count - state["last_epoch"]} if "_step_count" in state else {}
    return state | {"last_epoch": count} | steps


def _ratio_among(ratios: list[float], now: Any, before: Any) -> float:
    """The ratio of two lengths, if it is nearer to one of these than to 1. Otherwise the script has changed it."""
    now, before = (max(each, default=0) if isinstance(each, list | dict) else each for each in (now, before))
    if not all(isinstance(each, int | float) and each > 0 for each in (now, before)):
        return 1.0
    change = math.log(now / before)
    return now / before if any(abs(change - math.log(each)) < abs(change) for each in ratios) else 1.0


def _factor_of(scheduler: Any) -> Callable[[int], float] | None:
    functions = getattr(scheduler, "lr_lambdas", None)
    is_lambda_lr = any(kind.__name__ == "LambdaLR" for kind in type(scheduler).__mro__)
    return (lambda count: float(functions[0](count))) if functions and is_lambda_lr else None


def as_built(scheduler: Any) -> Any:
    """A copy that keeps the lengths which the script gave it, and which a load overwrites."""
    kept = copy.copy(scheduler)
    if hasattr(kept, "_schedulers"):
        kept._schedulers = list(map(as_built, kept._schedulers))
    return kept
