"""A pass over a map-style dataset, seen from between the loader and its samplers. Skipping there loads nothing."""

import copy
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from sharded_ckpt.adapters.loaders.passes import PassRecord, digest
from sharded_ckpt.adapters.loaders.position import Position, cannot_resume, items_in
from sharded_ckpt.adapters.loaders.sampler_state import Generators, integers_of, set_integers
from sharded_ckpt.adapters.loaders.samplers import SamplerStack, has_own_state, length_of, places_of
from sharded_ckpt.ranks.assembly import global_rank

_ANOTHER_ORDER = "its sampler does not give the same order again, so seed it, or keep its generator as an attribute"


def require_divisible(stack: SamplerStack, saved: Position) -> None:
    order, name = saved.order, type(stack.source).__name__
    if order is not None and (saved.rank == global_rank() or saved.division != stack.division):
        now = stack.next_order().dataset_length
        if order.dataset_length != now:
            raise cannot_resume(f"the dataset had {order.dataset_length} samples, and now has {now}")
    if saved.division == stack.division:
        return
    if "unknown" in (saved.division.split, stack.division.split):
        raise cannot_resume(f"the ranks or the batch size have changed, and how {name} shares the data out is unknown")
    if saved.own_state is not None or order is None or order.length is None:
        raise cannot_resume(f"the state of {name} or of its dataset cannot be divided among other ranks or batches")
    if order.source == "sampler" and (stack.source is None or length_of(stack.source) != order.length):
        raise cannot_resume(f"the sampler gave {order.length} items for each epoch, and now gives another number")


def is_cut_by_the_script(stack: SamplerStack, saved: Position) -> bool:
    """Whether the script has made a dataset of just the samples that are left."""
    before = None if saved.order is None else saved.order.dataset_length
    return before is not None and length_of(stack.dataset) == before - items_in(saved.legs) != before


def batches_left(stack: SamplerStack, saved: Position) -> int | None:
    *earlier, leg = saved.legs_under(stack.division)
    if saved.order is None or saved.order.length is None or not earlier:
        length = length_of(stack.top)
    else:
        length = length_of(stack.batches_from(iter(()), saved.order.length, items_in(earlier)))
    return None if length is None else max(0, length - leg.batches)


class IndexBatches(Iterator[Any]):
    """A loader makes this iterator, draws its workers' seed and only then asks for a batch. Samplers draw at either."""

    def __init__(self, stack: SamplerStack, record: PassRecord, saved: Position | None) -> None:
        self._stack, self._record, self._saved = stack, record, saved
        self._generators, self._number, self.has_begun = Generators(stack.layers), 0, False
        self._is_positioned_by_the_script = saved is not None and _may_position_itself(stack, saved)
        self._to_skip = record.start.batches
        self.inner: Any = None
        self.is_held = False  # it seems empty, so that workers start with no task
        if saved is None:
            record.start.order = stack.next_order()
            with self._generators.watched(record.start.draws.setdefault("sampler", {})):
                self.inner = iter(stack.top)
            return
        order = saved.order
        is_as_saved = order is None or (order.made_by == stack.next_order().made_by and order.source != "list")
        set_integers(stack.layers, saved.counters)
        if saved.own_state is not None or (len(record.start.legs) == 1 and is_as_saved):
            with self._generators.replayed(saved.draws.get("sampler", {})):
                self.inner = iter(stack.top)

    def __next__(self) -> Any:
        if self.is_held:
            raise StopIteration
        if not self.has_begun:
            self.has_begun = True
            self._batches = self._begin() if self._saved is None else self._resume(self._saved)
        return self._noted(next(self._batches))

    def _noted(self, batch: Any) -> Any:
        if self._number == 0 and not self._record.needs_own_state:
            self._record.start.checks = {0: digest(batch)}
        self._record.indices.append((self._number, copy.copy(batch)))
        self._number += 1
        return batch

    def _begin(self) -> Iterator[Any]:
        start = self._record.start
        if start.order is not None and start.order.source == "shuffle":
            start.order = self._stack.next_order()
        start.draws["first"] = self._generators.own_states()
        with self._generators.watched(start.draws["first"]):
            first = list(itertools.islice(self.inner, 1))
        batches, self._record.skipped = itertools.chain(first, self.inner), self._to_skip
        deque(map(self._noted, itertools.islice(batches, self._to_skip)), maxlen=0)
        return batches

    def _resume(self, saved: Position) -> Iterator[Any]:
        record, drawn = self._record, saved.draws.get("first", {})
        is_same_leg = len(saved.legs) == len(record.start.legs)
        # A loader that goes on from its own state never makes the batches that were checked.
        checks = saved.checks if is_same_leg and saved.rank == global_rank() and saved.own_state is None else {}
        skip = record.skipped = 0 if saved.own_state is not None else self._to_skip
        with self._generators.replayed(drawn if self.inner is not None else drawn | saved.draws.get("sampler", {})):
            batches = self.inner if self.inner is not None else self._from_order(saved, is_verified=is_same_leg)
            # A check beyond the skipped batches is of an iterator that was under way when we first saw it.
            head = itertools.islice(batches, max([skip, 1, *(number + 1 for number in checks)]))
            unskipped = []
            for number, batch in enumerate(head):
                if number in checks and digest(batch) != checks[number]:
                    if number or not self._is_positioned_by_the_script:
                        raise cannot_resume(_ANOTHER_ORDER)
                    record.start, record.count, record.skipped = record.start.with_batches(0), 0, 0
                    record.start.checks = {}
                    return itertools.chain([batch], batches)
                self._noted(batch) if number < skip else unskipped.append(batch)
        return itertools.chain(unskipped, batches)

    def _from_order(self, saved: Position, *, is_verified: bool) -> Iterator[Any]:
        assert saved.order is not None
        # A sampler that groups samples by length is told the batch size, and its order depends on that.
        source = [self._stack.source] * (self._stack.batcher is not None)
        now = integers_of(source)
        set_integers(source, {name: each for name, each in saved.settings.items() if name.endswith(".batch_size")})
        indices, length = self._stack.indices(saved.order), saved.order.length or 0
        set_integers(source, {name: each for name, each in now.items() if name.endswith(".batch_size")})
        start = items_in(self._record.start.legs[:-1])
        if not is_verified:
            indices = _verified(indices, saved, length)
        batches: Iterator[Any] = iter(self._stack.batches_from(indices, length, start))
        return batches


class StatefulIndexBatches(IndexBatches):
    """torchdata stores the state of a sampler's iterator if it has one, and so that must show through."""

    def state_dict(self) -> Any:
        return self.inner.state_dict() if has_own_state(self.inner) else None

    def load_state_dict(self, state: Any) -> None:
        self._record.needs_own_state = True  # the batches that it skips pass us by
        with self._generators.replayed({} if self._saved is None else self._saved.draws.get("sampler", {})):
            self.inner.load_state_dict(state)


def _verified(indices: Iterator[Any], saved: Position, length: int) -> Iterator[Any]:
    """The same indices, if those that the saving rank had a digest of are where they were."""
    start, wanted = items_in(saved.legs[:-1]), {}
    for number, expected in saved.checks.items():
        places = places_of(saved.division, saved.part, number)
        if start + places[-1] < length:  # or it was padded
            wanted[start + places[-1]] = places, expected
    recent: list[Any] = []
    for place, index in enumerate(indices):
        if wanted:
            recent = recent if (place - start) % saved.division.items_per_step else []
            recent.append(index)
        if place in wanted:
            places, expected = wanted.pop(place)
            if digest([recent[each % saved.division.items_per_step] for each in places]) != expected:
                raise cannot_resume(_ANOTHER_ORDER)
        yield index


def _may_position_itself(stack: SamplerStack, saved: Position) -> bool:
    """Whether a sampler can be given its state by the script, or has a number that has grown by what was trained on."""
    if any(map(has_own_state, stack.layers)):
        return True
    parts, samples = saved.division.parts, saved.batches * saved.samples_per_step
    amounts = {saved.batches, saved.batches * parts, samples, samples // parts}
    before = saved.counters | saved.settings
    return any(value - before.get(name, value) in amounts for name, value in integers_of(stack.own_layers).items())
