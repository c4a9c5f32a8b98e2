"""Format 1 has no position: only a stateful loader's own state, and the generator of the epoch's shuffle."""

from typing import Any

from sharded_ckpt.adapters.loaders.sampler_state import Generators
from sharded_ckpt.adapters.loaders.samplers import SamplerStack
from sharded_ckpt.adapters.loaders.tracker import LoaderTracker


def resume_format_1(tracker: LoaderTracker, own_state: Any, shuffle: bytes | None, *, in_epoch: bool) -> None:
    position, view = tracker.position_at_start(), tracker.view()
    names = [name for name in Generators(view.layers).own_states() if name.endswith("Sampler.generator")]
    position.generators = dict.fromkeys(names if shuffle is not None else (), shuffle)
    if isinstance(view, SamplerStack) and view.next_order().source == "shuffle" and shuffle is not None:
        position.draws = {"first": position.generators or {"torch": shuffle}}
    else:
        position.draws = {"sampler": position.generators}
    position.in_epoch, position.own_state, position.counters, position.passes = in_epoch, own_state, {}, 1
    tracker.resume(position)
