"""A bare loop first shows us its loader at a save, when the epoch is already under way."""

import functools
import gc
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import msgspec
import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from sharded_ckpt.adapters.loaders.passes import PassRecord, digest
from sharded_ckpt.adapters.loaders.sampler_state import Generators
from sharded_ckpt.adapters.loaders.samplers import SamplerStack, has_own_state, length_of


def iterator_of(loader: Any) -> Any:
    """The iterator that the script is using, if there is one. A plain loader keeps no reference to it."""
    if has_own_state(loader) or loader.persistent_workers:
        return None if vars(loader).get("_initial_iter_for_state_dict") else loader._iterator
    top = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    alive = (each for each in gc.get_objects() if issubclass(type(each), _BaseDataLoaderIter))
    own = [each for each in alive if vars(each).get("_index_sampler") is top]
    return max(own, key=lambda each: (each._num_yielded != length_of(each), each._num_yielded), default=None)


def keep_count(iterator: Any, record: PassRecord) -> None:
    record.finished = bool(getattr(iterator, "_finished", False))
    if not hasattr(iterator, "_finished") and iterator._persistent_workers:
        record.finished = not iterator._tasks_outstanding and not any(iterator._workers_status)
    record.iterator, record.was_used_in_earnest = weakref.ref(iterator), True
    iterator.__class__, iterator._sharded_ckpt = _counting(iterator.__class__), record


def learn_order(iterator: Any, record: PassRecord, stack: SamplerStack) -> None:
    """As much as the iterator still shows."""
    order = record.start.order = stack.next_order()
    if order.source == "range":
        return
    indices = _list_behind(iterator._sampler_iter)
    generators = Generators(stack.layers)
    record.start.draws["first"] = now = generators.own_states()
    if indices is not None and len(indices) == order.length and stack.distributor is None:
        if order.source == "shuffle" and stack.source.generator is not None:
            # RandomSampler ends each epoch with a second permutation, of which it uses nothing.
            torch.randperm(len(indices), generator=stack.source.generator)
            record.start.draws["first"] = generators.own_states()
            generators.set(now)
        order.source, order.state = "list", msgspec.msgpack.encode(indices)
    elif record.count == length_of(iterator) and stack.distributor is None:
        order.source, order.state = "list", msgspec.msgpack.encode([*range(order.length or 0)])  # none of it is left
    elif hasattr(iterator, "_finished"):
        record.start.order, record.needs_own_state = None, True
    elif order.source == "sampler" and (upcoming := list(itertools.islice(iterator._sampler_iter, 1))):
        # Only a resume can show whether this sampler repeats itself.
        iterator._sampler_iter = itertools.chain(upcoming, iterator._sampler_iter)
        record.start.checks = {getattr(iterator, "_send_idx", record.count): digest(upcoming[0])}
    else:
        record.start.obstacle = "its shuffle was gone when the loader was first saved, so save once before the loop"


def _list_behind(iterator: Any) -> list[Any] | None:
    """The list of indices, or of batches of them, that a sampler is going through, as most do."""
    if isinstance(iterator, type(iter([]))):
        listed: list[Any] = list(iterator.__reduce__()[1][0])
        is_plain = all(type(each) is int or (type(each) is list and {int} >= set(map(type, each))) for each in listed)
        return listed if listed and is_plain else None
    frame = getattr(iterator, "gi_frame", None)
    names = frame.f_locals if frame is not None else getattr(iterator, "__dict__", {})
    if isinstance(names.get("perm"), list):  # torchdata's RandomSampler
        return _list_behind(iter(names["perm"]))
    inner = names.get("sampler_iter", getattr(iterator, "gi_yieldfrom", None))
    return None if inner is None else _list_behind(inner)


@functools.cache
def _counting(kind: Any) -> type:
    def count(self: Iterator[Any]) -> Any:
        record = vars(self)["_sharded_ckpt"]
        try:
            batch = kind.__next__(self)
        except StopIteration:
            record.finished = True
            raise
        record.note_batch()
        return batch

    return type(kind.__name__, (kind,), {"__next__": count})
