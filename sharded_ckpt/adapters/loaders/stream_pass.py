"""A pass over a stream, or over any iterable whose samplers we cannot see."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from sharded_ckpt.adapters.loaders.passes import PassRecord, digest
from sharded_ckpt.adapters.loaders.position import Position, cannot_resume
from sharded_ckpt.adapters.loaders.sampler_state import Generators, global_streams_kept, set_integers
from sharded_ckpt.adapters.loaders.streams import StreamView, is_datasets_stream
from sharded_ckpt.ranks.assembly import global_rank
from sharded_ckpt.reporting import log, warn
from sharded_ckpt.state.tree import contains

_BATCHES_PER_HEARTBEAT = 16
Start = Callable[[], Iterator[Any]]  # the loader's own `__iter__`


def begin(stream: StreamView, record: PassRecord, batches: Iterator[Any]) -> Iterator[Any]:
    """Takes the first batch, whose digest will show whether a resumed stream starts over."""
    generators, start = Generators(stream.layers), record.start
    start.draws["first"] = generators.own_states()
    with generators.watched(start.draws["first"]):
        first = list(itertools.islice(batches, 1))
    start.checks = {0: digest(first[0])} if first and not record.count else {}
    return itertools.chain(first, batches)


def resume(
    stream: StreamView,
    record: PassRecord,
    saved: Position,
    start: Start,
    *,
    must_skip: bool,
    heartbeat: Callable[[bool], object],
) -> Iterator[Any]:
    """Unless the script `must_skip`, a stream that does not start over is taken to have kept its own place."""
    generators, is_divided = Generators(stream.layers), len(record.start.legs) > 1
    set_integers(stream.layers, saved.counters)
    with global_streams_kept():
        generators.set(saved.draws.get("loader", {}))
        if saved.own_state is not None and not is_divided and saved.rank == global_rank():
            stream.loader.load_state_dict(saved.own_state)
            record.needs_own_state, batches = True, start()
            record.count = saved.batches or vars(batches)["_num_yielded"]  # format 1 has only the latter
            record.start = record.start.with_batches(record.count)
            return _forgetting_start(stream, batches)
        batches = _start_on_the_rest(stream, record, start) if is_divided else start()
        generators.set(saved.draws.get("first", {}))
        if global_rank() == 0 and (record.count or is_divided):
            log.info("Reading the stream again up to where it was saved.")
        for number in range(record.count):
            if not (batch := list(itertools.islice(batches, 1))):
                raise cannot_resume(f"the stream ends after {number} batches, and {record.count} were trained on")
            is_checked = number == 0 and not (is_divided or must_skip) and saved.rank == global_rank()
            if is_checked and saved.checks.get(0) not in (None, first := digest(batch[0])):
                warn("The stream does not begin as it did in the saved run, so none of it is skipped.")
                record.start, record.count = record.start.with_batches(0), 0
                record.start.checks = {0: first}
                return itertools.chain(batch, batches)
            if number % _BATCHES_PER_HEARTBEAT == 0:
                heartbeat(False)
    return batches


def keeps_its_place(stream: StreamView) -> bool:
    """Whether a StatefulDataLoader's state, which it must have begun to keep, says exactly where the stream is."""

    def is_dataset_state(node: Any) -> bool:
        return isinstance(node, dict) and any(
            node.get(key) is not None for key in ("dataset_state", "dataset_iter_state")
        )

    if not isinstance(stream.dataset, IterableDataset):
        return True
    return not stream.forgets_samples and contains(stream.loader.state_dict(), is_dataset_state)


def _start_on_the_rest(stream: StreamView, record: PassRecord, start: Start) -> Iterator[Any]:
    """The loader's own workers and settings, on a dataset that gives whole batches."""
    attributes = vars(stream.loader)
    collate = attributes["collate_fn"] if stream.is_divisible else _CollateOne(attributes["collate_fn"])
    others = {"dataset": stream.rest(record.start.legs), "batch_sampler": None, "collate_fn": collate}
    others |= {"_iterator": None, "_initial_iter_for_state_dict": False}
    before = {name: attributes[name] for name in ("dataset", "batch_sampler", "collate_fn")}
    attributes |= others
    try:
        return start()
    finally:
        attributes |= before | {"_iterator": None if stream.loader.persistent_workers else attributes["_iterator"]}


class _CollateOne:
    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: list[Any]) -> Any:
        return self._collate(samples[0])


def _forgetting_start(stream: StreamView, batches: Iterator[Any]) -> Iterator[Any]:
    """A `datasets` stream would begin each later epoch at the loaded state too, unless it is told the epoch."""
    try:
        yield from batches
    finally:
        if is_datasets_stream(stream.dataset):
            stream.dataset._starting_state_dict = None
