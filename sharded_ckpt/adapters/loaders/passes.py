"""One pass over a loader: what it has handed out, and the iterator that keeps count."""

import copy
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import torch
import xxhash

from sharded_ckpt.adapters.loaders.position import Position, States, WorkerStreams
from sharded_ckpt.adapters.loaders.sampler_state import Generators, global_states
from sharded_ckpt.adapters.loaders.training_pass import Visit
from sharded_ckpt.adapters.loaders.worker_streams import streams_of
from sharded_ckpt.memory import bytes_of
from sharded_ckpt.reporting import warn
from sharded_ckpt.state.tree import MAX_TREE_DEPTH

_RECENT_BATCHES = 256  # more than workers fetch ahead
_OTHER_AUGMENTATIONS = (
    "The loader's workers draw random numbers, and the checkpoint does not have their streams. The samples are right, "
    "but their augmentations differ from an uninterrupted run's. Keep num_workers as it was, and in your own loop "
    "use sharded_ckpt.Checkpointer, or save once before the loop."
)


class PassRecord(Visit):
    """Outlives the iterator, whose workers must end when the script drops it."""

    def __init__(self, start: Position) -> None:
        super().__init__()
        self.iterator: Callable[[], object] = lambda: None  # a weak reference
        self.start, self.count, self.skipped = start, start.batches, 0
        self.needs_own_state = False
        self.indices: deque[tuple[int, Any]] = deque(maxlen=_RECENT_BATCHES)
        self.expect(0)

    @property
    def is_open(self) -> bool:
        return not self.finished and self.iterator() is not None

    def note_batch(self) -> None:
        super().note_batch()
        self.count += 1

    def expect(self, lookahead: int) -> None:
        """Call before the first batch, with how many a host may have taken and not yet trained on."""
        self.lookahead, self.indices = lookahead, deque(self.indices, lookahead + _RECENT_BATCHES)
        self.own_states: deque[tuple[int | None, Any]] = deque(maxlen=lookahead + 2)  # None: at the end
        self.fetch_draws: deque[tuple[int, States]] = deque(maxlen=lookahead + 1)
        self.worker_streams: deque[tuple[int, WorkerStreams | None]] = deque(maxlen=lookahead + 2)

    def position(self, count: int) -> Position:
        """As it was after this many batches."""
        checks = {number: each for number, each in self.start.checks.items() if number == 0}
        checks |= {number: digest(batch) for number, batch in self.indices if number == count - 1}
        drawn = dict(self.fetch_draws).get(count)
        return msgspec.structs.replace(
            self.start.with_batches(count),
            checks=checks,
            workers=dict(self.worker_streams).get(count),
            own_state=dict(self.own_states).get(count),
            fetched_ahead=(self.count - count, drawn) if drawn and self.count > count else None,
        )

    def keep_own_state(self, loader: Any) -> None:
        if self.needs_own_state and self.lookahead:
            self.own_states.append((None if self.finished else self.count, copy.deepcopy(loader.state_dict())))


class CountedBatches(Iterator[Any]):
    def __init__(
        self, loader: Any, record: PassRecord, batches: Iterator[Any], fetched_ahead: tuple[int, States] | None = None
    ) -> None:
        self._loader, self.record, self._batches = loader, record, batches
        self._as_made, record.iterator = batches, weakref.ref(self)
        self._refetches, self._refetch_streams = fetched_ahead or (0, States())
        self.watches_draws = False
        self.lacks_worker_streams = False  # which matters only if its workers turn out to draw
        self.before_first: Callable[[], Iterator[Any]] | None = None  # gives the batches in place of the above

    def __next__(self) -> Any:
        record = self.record
        if self.before_first is not None:
            start, self.before_first = self.before_first, None
            self._batches = start()
        try:
            batch = self._fetch() if self.watches_draws else next(self._batches)
        except StopIteration:
            record.finished = True
            record.keep_own_state(self._loader)
            raise
        record.note_batch()
        record.worker_streams.append((record.count, streams := streams_of(self._batches)))
        if self.lacks_worker_streams and streams is not None:
            self.lacks_worker_streams = False
            warn(_OTHER_AUGMENTATIONS)
        record.keep_own_state(self._loader)
        return batch

    def _fetch(self) -> Any:
        """A dataset that draws random numbers does so a step early when its host fetches ahead."""
        generators, drawn = Generators(), States()
        with generators.replayed(self._refetch_streams if self._refetches > 0 else {}):
            with generators.watched(drawn):
                batch = next(self._batches)
            if self._refetches > 0:
                self._refetches, self._refetch_streams = self._refetches - 1, global_states()
        self.record.fetch_draws.append((self.record.count, drawn))
        return batch

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._as_made, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # as Lightning pickles a loader's own iterator


def digest(batch: Any) -> int:
    """Of indices or of data. An object that is neither a container nor a plain value counts by its class alone."""
    hasher = xxhash.xxh32()

    def add(node: Any, depth: int) -> None:
        if isinstance(node, torch.Tensor):
            with suppress(Exception):  # it may have no plain memory
                hasher.update(bytes_of(node.detach().cpu().contiguous().reshape(-1)))
        elif isinstance(node, np.ndarray | np.generic):
            add(node.item() if not node.ndim else node.tolist() if node.dtype.hasobject else node.tobytes(), depth)
        elif isinstance(node, Mapping | list | tuple | range) and depth < MAX_TREE_DEPTH:
            for child in node.values() if isinstance(node, Mapping) else node:
                add(child, depth + 1)
        else:
            text = ascii(node) if isinstance(node, int | float | str | bytes) else type(node).__name__
            hasher.update(f"{text},".encode())

    add(batch, 0)
    return hasher.intdigest()
