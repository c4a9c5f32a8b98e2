"""Attaches a tracker to a loader, by giving the loader a subclass that goes through it."""

import copyreg
import functools
import operator
from collections.abc import Iterator
from typing import Any

from sharded_ckpt.adapters.loaders.kinds import is_loader, is_torchdatas, untracked_class
from sharded_ckpt.adapters.loaders.samplers import SamplerStack, has_own_state
from sharded_ckpt.adapters.loaders.tracker import LoaderTracker

_TRACKER = "_sharded_ckpt_tracker"


def tracker_of(loader: Any) -> LoaderTracker | None:
    found: LoaderTracker | None = getattr(loader, "__dict__", {}).get(_TRACKER)
    return found if found is not None and found.loader is loader else None  # a shallow copy has the original's


def track(loader: Any) -> LoaderTracker:
    """An iterable that is no DataLoader is left as it is, and its host must call the tracker's `iterate`."""
    tracker = tracker_of(loader) or LoaderTracker(loader)
    if is_loader(loader):
        loader.__class__, vars(loader)[_TRACKER] = _tracked_class(untracked_class(loader)), tracker
    return tracker


class _TrackedSampler:
    def __init__(self, tracker: LoaderTracker, sampler: Any) -> None:
        self._tracker, self._sampler = tracker, sampler

    def __iter__(self) -> Iterator[Any]:
        return self._tracker.index_batches()

    def __len__(self) -> int:
        return len(self._sampler)


class _TrackedStatefulSampler(_TrackedSampler):
    def state_dict(self) -> Any:
        return self._sampler.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._sampler.load_state_dict(state)


@functools.cache
def _tracked_class(kind: Any) -> type:
    def iterate(self: Any) -> Any:
        start = functools.partial(kind.__iter__, self)
        return start() if (tracker := tracker_of(self)) is None else tracker.iterate(start)

    def index_sampler(self: Any) -> Any:
        sampler, tracker = kind._index_sampler.fget(self), tracker_of(self)
        if tracker is None or not isinstance(tracker.view(), SamplerStack):
            return sampler
        return (_TrackedStatefulSampler if has_own_state(sampler) else _TrackedSampler)(tracker, sampler)

    def get_iterator(self: Any) -> Any:
        stock, tracker = functools.partial(kind._get_iterator, self), tracker_of(self)
        return stock() if tracker is None else tracker.new_iterator(stock)

    def state_dict(self: Any) -> Any:
        stock, tracker = functools.partial(kind.state_dict, self), tracker_of(self)
        return stock() if tracker is None or not is_torchdatas(self) else tracker.own_state(stock)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        state = self.__getstate__()
        return _blank, (kind,), {name: value for name, value in state.items() if name != _TRACKER}

    methods = {"__iter__": iterate, "_index_sampler": property(index_sampler), "__reduce_ex__": reduce}
    methods |= {"_get_iterator": get_iterator}
    methods |= {"state_dict": state_dict} if has_own_state(kind) else {}
    names = {"_untracked": kind, "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    # A metaclass is how a class is pickled as another, which Accelerate's loaders need.
    copyreg.pickle(metaclass := type("Tracked", (type(kind),), {}), lambda _: (operator.getitem, ((kind,), 0)))
    made: type = metaclass(kind.__name__, (kind,), methods | names)
    return made


def _blank(kind: type) -> object:
    return object.__new__(kind)
