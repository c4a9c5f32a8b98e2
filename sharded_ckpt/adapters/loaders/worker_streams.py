"""The random streams of a loader's worker processes, from which augmentations draw.

A worker runs ahead of training, so each batch carries its worker's streams as they were just after it was made.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from torch.utils.data import get_worker_info

from sharded_ckpt.adapters.loaders.position import States, WorkerStreams
from sharded_ckpt.adapters.loaders.sampler_state import Generators, global_states


class _StampedBatch(NamedTuple):
    """A named tuple, because the thread that pins batches looks inside those."""

    batch: Any
    worker: int
    streams: bytes


class _InWorker:
    """Each worker has its own copy. It stands in for the loader's `worker_init_fn` and `collate_fn`."""

    def __init__(self, loader: Any, saved: list[bytes]) -> None:
        self._initialise, self._collate, self._saved = loader.worker_init_fn, loader.collate_fn, saved
        self._as_seeded = States()

    def initialise(self, worker: int) -> None:
        if self._initialise is not None:
            self._initialise(worker)
        self._as_seeded = global_states()
        if self._saved[worker]:
            Generators().set(msgspec.msgpack.decode(self._saved[worker]))

    def collate(self, samples: Any) -> _StampedBatch:
        batch, worker = self._collate(samples), get_worker_info()
        assert worker is not None
        used = {name: state for name, state in global_states().items() if state != self._as_seeded[name]}
        return _StampedBatch(batch, worker.id, msgspec.msgpack.encode(used) if used else b"")


def start_workers(loader: Any, make_iterator: Callable[[], Any], saved: WorkerStreams | None) -> Any:
    """An iterator whose workers go on from these streams, and from which `streams_of` reads them."""
    streams = [b""] * loader.num_workers if saved is None else saved.streams
    hooks, attributes = _InWorker(loader, streams), vars(loader)
    own = {name: attributes[name] for name in ("worker_init_fn", "collate_fn")}
    attributes.update(worker_init_fn=hooks.initialise, collate_fn=hooks.collate)
    try:
        iterator = make_iterator()
    finally:
        attributes.update(own)
    iterator.__class__ = _unstamping(iterator.__class__)
    iterator._worker_streams = WorkerStreams(0 if saved is None else saved.next_worker, streams)
    return iterator


def send_first_tasks(iterator: Any) -> None:
    """For an iterator that was given no indices as it started. The saved run's next worker gets the first batch."""
    for _ in range(iterator._worker_streams.next_worker):
        next(iterator._worker_queue_idx_cycle)
    for _ in range(iterator._prefetch_factor * iterator._num_workers):
        iterator._try_put_index()


def streams_of(iterator: Any) -> WorkerStreams | None:
    """Just after the last batch that it gave. None if its workers have drawn nothing, or were started without us."""
    found: WorkerStreams | None = getattr(iterator, "_worker_streams", None)
    return found if found is not None and any(found.streams) else None


@functools.cache
def _unstamping(kind: Any) -> type:
    def next_data(self: Any) -> Any:
        stamped, streams = kind._next_data(self), list(self._worker_streams.streams)
        streams[stamped.worker] = stamped.streams
        self._worker_streams = WorkerStreams((stamped.worker + 1) % len(streams), streams)
        return stamped.batch

    def reset(self: Any, *args: Any, **kwargs: Any) -> None:
        kind._reset(self, *args, **kwargs)
        self._worker_streams = WorkerStreams(0, self._worker_streams.streams)

    return type(kind.__name__, (kind,), {"_next_data": next_data, "_reset": reset})
