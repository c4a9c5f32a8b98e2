"""A Trainer's training loaders: where each was after the batches that have been trained on."""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

from lightning_ckpt.shared_strategy import Checkpointing
from sharded_ckpt.integration.data import (
    Generators,
    LoaderTracker,
    Mark,
    Position,
    is_loader,
    keeps_its_own_place,
    length_of,
    track,
)
from sharded_ckpt.integration.patching import shadowed

_ATTRIBUTE = "_sharded_ckpt"


def loaders_of(combined: Any) -> "TrainLoaders | None":
    found: TrainLoaders | None = getattr(combined, _ATTRIBUTE, None)
    return found


class _Fetch(NamedTuple):
    number: int  # of batches of the epoch that had been fetched
    marks: list[Mark]
    cycled: list[bool]
    drawn: dict[str, Any]  # the global streams that it drew from, as they were before


class LoadersAt(NamedTuple):
    batches: int
    positions: list[Position]
    cycled: list[bool]  # which loaders have run out and started again
    prefetch_streams: dict[str, Any]  # under which the next batch was fetched, if it has been


class TrainLoaders:
    """Kept on Lightning's `CombinedLoader`."""

    def __init__(self, fit_loop: Any) -> None:
        trainer, combined = fit_loop.trainer, fit_loop._combined_loader
        self._batch_progress = fit_loop.epoch_loop.batch_progress
        self._accumulation: Callable[[], int] = lambda: int(trainer.accumulate_grad_batches)
        self.is_held = False  # a resume has yet to position them, and until then they give nothing
        self.resumed_progress: object = None
        self.has_own_place = list(map(keeps_its_own_place, combined.flattened))
        self.trackers = [
            LoaderTracker(each) if is_own else track(each)
            for each, is_own in zip(combined.flattened, self.has_own_place, strict=True)
        ]
        for tracker in self.trackers:
            tracker.readers = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        self._marks: deque[_Fetch] = deque()
        self._is_prefetched = any(length_of(each) is None for each in combined.flattened)
        setattr(combined, _ATTRIBUTE, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    @property
    def samples_per_step(self) -> int:
        return sum(each.view().samples_per_step for each in self.trackers)

    def start(self, stock: Callable[[Any], Any], combined: Any) -> Any:
        lookahead = self._accumulation() + 1  # Lightning fetches one batch ahead where it knows no length
        for tracker in self.trackers:
            tracker.lookahead = lookahead
        stand_ins = [
            _Iterable(each, None if self.is_held else tracker)
            if self.is_held or not (is_own or is_loader(each))
            else each
            for each, tracker, is_own in zip(combined.flattened, self.trackers, self.has_own_place, strict=True)
        ]
        with shadowed(combined, _flattened=stand_ins):
            result = stock(combined)
        self._marks = deque(maxlen=lookahead + 1)
        self._note(combined, self._batch_progress.current.ready, {})
        return result

    def fetch(self, stock: Callable[[Any], Any], combined: Any) -> Any:
        drawn: dict[str, Any] = {}
        with Generators().watched(drawn) if self._is_prefetched else nullcontext():
            batch = stock(combined)
        self._note(combined, self._marks[-1].number + 1, drawn)
        return batch

    def _note(self, combined: Any, number: int, drawn: dict[str, Any]) -> None:
        cycled = list(getattr(combined._iterator, "_consumed", ()))
        marks = list(map(LoaderTracker.mark, self.trackers, combined._iterator.iterators))
        self._marks.append(_Fetch(number, marks, cycled, drawn))

    def after(self, batches: int | None) -> LoadersAt:
        """After that many of the epoch's batches, or as near as is known. By default, after the last."""
        if not self._marks:
            return LoadersAt(batches or 0, [each.position() for each in self.trackers], [], {})
        found = self._marks[-1] if batches is None else min(self._marks, key=lambda each: abs(each.number - batches))
        positions = [each.position(mark) for each, mark in zip(self.trackers, found.marks, strict=True)]
        for each in positions:
            each.fetched_ahead = None  # it is replayed for all of them together, since one may start again in it
        drawn = next((each.drawn for each in self._marks if each.number == found.number + 1), {})
        return LoadersAt(found.number, positions, found.cycled, drawn)


class _Iterable:
    """Stands in for a list, a generator or the like. Without a tracker it is empty, but has the length."""

    def __init__(self, iterable: Any, tracker: LoaderTracker | None) -> None:
        self._iterable, self._tracker = iterable, tracker

    def __iter__(self) -> Iterator[Any]:
        return iter(()) if self._tracker is None else self._tracker.iterate(lambda: iter(self._iterable))

    def __len__(self) -> int:
        return len(self._iterable)


def start(stock: Callable[[Any], Any], combined: Any) -> Any:
    return stock(combined) if (loaders := loaders_of(combined)) is None else loaders.start(stock, combined)


def fetch(stock: Callable[[Any], Any], combined: Any) -> Any:
    return stock(combined) if (loaders := loaders_of(combined)) is None else loaders.fetch(stock, combined)


def track_fabrics(stock: Callable[..., Any], fabric: Any, *args: Any, **kwargs: Any) -> Any:
    """Fabric's wrapper counts the epochs, and is taken off before a state reaches the strategy."""
    result = stock(fabric, *args, **kwargs)
    for wrapper in result if isinstance(result, list) else [result]:
        if isinstance(fabric.strategy, Checkpointing) and not keeps_its_own_place(wrapper._dataloader):
            tracker = track(wrapper._dataloader)
            tracker.readers = (getattr(fabric.strategy, "distributed_sampler_kwargs", None) or {}).get(
                "num_replicas", 1
            )
            tracker.on_passes_restored = functools.partial(_set_passes, weakref.ref(wrapper))
    return result


def _set_passes(wrapper: Callable[[], Any], passes: int) -> None:
    if (alive := wrapper()) is not None:
        alive._num_iter_calls = passes
