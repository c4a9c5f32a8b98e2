"""Follows one loader through its epochs, and starts its next pass at a saved position."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from sharded_ckpt.adapters.loaders import indexed, stream_pass, under_way, worker_streams
from sharded_ckpt.adapters.loaders.kinds import (
    is_torchdatas,
    iterates_as_stock,
    starts_workers_as_stock,
    untracked_class,
)
from sharded_ckpt.adapters.loaders.passes import CountedBatches, PassRecord
from sharded_ckpt.adapters.loaders.position import Leg, Position, States, WorkerStreams, cannot_resume
from sharded_ckpt.adapters.loaders.sampler_state import (
    Generators,
    global_streams_kept,
    integers_of,
    is_epoch,
    is_seed,
    set_integers,
)
from sharded_ckpt.adapters.loaders.samplers import SamplerStack, has_own_state, length_of
from sharded_ckpt.adapters.loaders.streams import StreamView, is_datasets_stream
from sharded_ckpt.adapters.loaders.training_pass import in_training, worth_keeping
from sharded_ckpt.ranks.assembly import global_rank
from sharded_ckpt.state.tree import map_tree


class Mark(NamedTuple):
    """A moment in a loader's life. It is cheap to take, and gives a position later."""

    record: PassRecord | None
    batches: int

    @staticmethod
    def after(record: PassRecord | None, batches: int) -> "Mark":
        """Once that pass had given this many."""
        return Mark(record, 0 if record is None else min(record.start.batches + batches, record.count))


class LoaderTracker:
    def __init__(self, loader: Any) -> None:
        # A cycle would keep a loader's persistent workers alive until the next garbage collection.
        self._loader = weakref.ref(loader) if isinstance(loader, DataLoader) else lambda: loader
        # What a host knows better:
        self.readers: int | None = None  # how many ranks get different data
        self.lookahead = 0  # how many batches it may have taken and not yet trained on
        self.is_prefetched = False  # whether it takes a batch before it trains on the last
        self.unsharded: tuple[Any, int, int] | None = None  # see `StreamView`
        self.on_passes_restored: Callable[[int], None] | None = None  # if it tells the sampler the epoch by counting
        self.heartbeat: Callable[[bool], object] | None = None  # told while a stream is skipped, and when that is done
        self._pending: Position | None = None
        self._must_skip = self._was_met_late = self._is_stream_waiting = False
        self._passes = self._batches_to_skip = 0
        self._records: list[PassRecord] = []
        self._resumed: tuple[Position, PassRecord] | None = None  # until that pass proves to be more than a look
        self._newest_indices: PassRecord | None = None
        self._saved_workers: WorkerStreams | None = None  # until the next iterator has started its own
        self._holds_indices = False
        self._first_integers = integers_of(self._holders(self.view()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of a loader starts untracked

    @property
    def loader(self) -> Any:
        return self._loader()

    def view(self) -> SamplerStack | StreamView:
        loader = self.loader
        readers = self.readers or (dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1)
        is_indexed = iterates_as_stock(loader) and not isinstance(loader.dataset, IterableDataset)
        return SamplerStack(loader, readers) if is_indexed else StreamView(loader, readers, self.unsharded)

    def mark(self, iterator: Any = None) -> Mark:
        """Of one of the loader's iterators. By default, of the one that seems to be trained on."""
        record = iterator.record if isinstance(iterator, CountedBatches) else in_training(self._records)
        return Mark(record, 0 if record is None else record.count)

    @property
    def newest_record(self) -> PassRecord | None:
        return self._records[-1] if self._records else None

    def position(self, mark: Mark | None = None) -> Position:
        """By default, just after the last batch that the loader gave."""
        self._undo_look()
        record, batches = mark or self.mark()
        if self._pending is not None or record is None or (mark is None and record.finished):
            return self.position_between_epochs() if self._pending is None else self._pending
        position, record.was_used_in_earnest = record.position(batches), True
        if record.needs_own_state and position.own_state is None:
            if record is self.newest_record and batches == record.count:
                position.own_state = self.loader.state_dict()
            elif isinstance(self.view(), SamplerStack):
                position.obstacle = "its loader had gone beyond the last batch that was trained on"
        position.generators = Generators(self._holders(self.view())).own_states()
        return position

    def position_between_epochs(self) -> Position:
        if self._pending is not None and not self._pending.in_epoch:
            return self._pending
        view = self.view()
        position = self._new_position(view)
        position.in_epoch, position.generators = False, Generators(self._holders(view)).own_states()
        if (record := self.newest_record) and record.needs_own_state and not is_datasets_stream(view.dataset):
            kept = record.own_states
            position.own_state = kept[-1][1] if kept else self.loader.state_dict()
        if getattr(self.loader, "persistent_workers", False):
            position.workers = worker_streams.streams_of(self.loader._iterator)
        return position

    def position_at_start(self) -> Position:
        return self._new_position(self.view())

    def check(self, saved: Position) -> None:
        """Raise if the epoch cannot go on under this loader. Nothing is changed."""
        view = self.view()
        if not saved.in_epoch or self._is_cut(view, saved):
            return
        if saved.obstacle:
            raise cannot_resume(saved.obstacle)
        if isinstance(view, SamplerStack):
            indexed.require_divisible(view, saved)
        else:
            view.require_divisible(saved)

    def batches_left(self, saved: Position) -> int | None:
        view = self.view()
        if not saved.in_epoch or self._is_cut(view, saved):
            return length_of(self.loader)
        return indexed.batches_left(view, saved) if isinstance(view, SamplerStack) else view.batches_left(saved)

    def restore_epoch(self, saved: Position) -> None:
        """Only the counters that say which epoch it is. The next pass starts at its beginning."""
        view = self.view()
        self._pending, self._resumed, self._records, self._passes = None, None, [], saved.passes
        if self.on_passes_restored is not None:
            self.on_passes_restored(saved.passes)
        epochs = {name: value for name, value in saved.counters.items() if is_epoch(name) or "initial_seed" in name}
        set_integers(self._holders(view), epochs)

    def resume(self, saved: Position, *, must_skip: bool = False) -> None:
        """Start the next pass at a position that `check` has accepted."""
        view = self.view()
        self.restore_epoch(saved)
        if saved.in_epoch and self._is_cut(view, saved):
            return
        is_own = saved.division == view.division and saved.rank == global_rank()
        if saved.division != view.division:
            counters = {name: value for name, value in saved.counters.items() if is_epoch(name) or is_seed(name)}
            saved = msgspec.structs.replace(saved, counters=counters, fetched_ahead=None)
        if saved.workers and not (is_own and len(saved.workers.streams) == getattr(self.loader, "num_workers", 0)):
            saved = msgspec.structs.replace(saved, workers=None)
        if saved.was_met_late and saved.rank == global_rank():
            now = integers_of(view.layers)
            counters = {name: value for name, value in saved.settings.items() if now.get(name) == 0}
            saved = msgspec.structs.replace(saved, counters=counters | saved.counters)
        if not saved.in_epoch:
            set_integers(view.layers, {name: each for name, each in saved.counters.items() if not is_seed(name)})
            if not is_own:
                shared = {} if view.division.split == "unknown" else saved.generators
                saved = msgspec.structs.replace(saved, own_state=None, generators=shared)
            Generators(self._holders(view)).set(saved.generators)
        self._pending, self._must_skip = saved, must_skip
        self._drop_iterator()

    def skip(self, batches: int) -> bool:
        """Have the next pass leave out this many more. False if it is a stream's, and the caller has to."""
        saved = self._pending
        if saved is not None and saved.in_epoch and saved.own_state is not None and not saved.batches:
            return True  # only the loader's own state knows the place, and it skips by itself
        if saved is not None and saved.in_epoch:
            self._pending = msgspec.structs.replace(
                saved.with_batches(saved.batches + batches), own_state=None, fetched_ahead=None
            )
            return True
        if isinstance(self.view(), StreamView):
            return False
        self._batches_to_skip = batches
        self._drop_iterator()
        return True

    def adopt_pass_under_way(self) -> bool:
        """For a loader that was not tracked as its epoch began. False if nothing is iterating over it."""
        self._was_met_late = True
        if (iterator := under_way.iterator_of(self.loader)) is None:
            return False
        view = self.view()
        self._records = [record := PassRecord(self._new_position(view))]
        record.count, self._passes = iterator._num_yielded, 1
        under_way.keep_count(iterator, record)
        if isinstance(view, SamplerStack):
            under_way.learn_order(iterator, record, view)
        record.needs_own_state |= self._needs_own_state(view)
        return True

    def iterate(self, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """In place of the loader's `__iter__`, which is `start`."""
        view, is_second_try = self.view(), self._undo_look()
        saved = self._position_to_start_at(view)
        if isinstance(view, SamplerStack):
            record, inner = self._start_indexed(view, saved, start)
        else:
            record, inner = self._new_record(view, saved), iter(())
            if saved is None:
                with Generators(view.layers).watched(record.start.draws.setdefault("loader", {})):
                    inner = start()
        self._records, self._pending, self._newest_indices = [*worth_keeping(self._records), record], None, None
        record.start.passes, self._passes, self._batches_to_skip = self._passes, self._passes + 1, 0
        self._resumed = None if saved is None or is_second_try or self.lookahead else (saved, record)
        if is_second_try and self.on_passes_restored is not None:
            self.on_passes_restored(self._passes)
        record.expect(self.lookahead)
        record.worker_streams.append((record.count, worker_streams.streams_of(inner)))
        batches = CountedBatches(self.loader, record, inner, None if saved is None else saved.fetched_ahead)
        batches.watches_draws = self.is_prefetched and not getattr(self.loader, "num_workers", 0)
        if saved is not None and saved.batches and saved.division == view.division and not global_rank():
            batches.lacks_worker_streams = saved.workers is None
        if isinstance(view, StreamView) and saved is not None:
            self._is_stream_waiting = True
            batches.before_first = functools.partial(self._resume_stream, view, record, saved, start)
            return batches
        if loaded := getattr(inner, "_num_yielded", 0):  # torchdata has skipped these by its own state
            record.start, record.count, record.skipped = record.start.with_batches(loaded), loaded, 0
        record.needs_own_state |= self._needs_own_state(view)
        record.keep_own_state(self.loader)
        if isinstance(view, StreamView):
            batches.before_first = functools.partial(stream_pass.begin, view, record, inner)
        return batches

    def _start_indexed(
        self, view: SamplerStack, saved: Position | None, start: Callable[[], Iterator[Any]]
    ) -> tuple[PassRecord, Iterator[Any]]:
        generators, drawn = Generators(self._holders(view)), States()
        if saved is None:
            with generators.watched(drawn):
                inner = start()
        else:
            if is_torchdatas(self.loader):
                self.loader.next_iter_state = saved.own_state  # and not what a host or the script has loaded as well
            with global_streams_kept():
                generators.set(drawn := saved.draws.get("loader", {}))
                self._saved_workers = saved.workers
                inner = start()
        record = self._newest_indices or self._new_record(view, None)
        if self._newest_indices is None:  # its workers were at work before the loader was tracked
            under_way.learn_order(inner, record, view)
        record.start.draws["loader"] = drawn
        return record, inner

    def new_iterator(self, stock: Callable[[], Any], *, is_idle: bool = False) -> Any:
        """In place of the loader's `_get_iterator`. The workers of an idle one are given no batch to make."""
        loader, saved, self._saved_workers = self.loader, self._saved_workers, None
        if not starts_workers_as_stock(loader) or not isinstance(self.view(), SamplerStack):
            return stock()
        # torchdata finds the next worker by itself, if it is given its own state.
        is_held = self._holds_indices = saved is not None and getattr(loader, "next_iter_state", None) is None
        try:
            iterator = worker_streams.start_workers(loader, stock, saved)
        finally:
            self._holds_indices = False
        if is_held and not is_idle:
            iterator._sampler_iter.is_held = False
            worker_streams.send_first_tasks(iterator)
        return iterator

    def index_batches(self) -> Iterator[Any]:
        """A loader may ask for these several times as a pass begins, and uses the last."""
        view, saved = self.view(), self._pending if self._pending is not None and self._pending.in_epoch else None
        assert isinstance(view, SamplerStack)
        record = self._newest_indices = self._new_record(view, saved)
        batches = indexed.IndexBatches(view, record, saved)
        batches.is_held = self._holds_indices
        if has_own_state(batches.inner):
            batches.__class__ = indexed.StatefulIndexBatches
        return batches

    def own_state(self, stock: Callable[[], Any]) -> Any:
        """In place of torchdata's `state_dict`, from which stock must be able to resume."""
        if self._pending is not None or self._is_stream_waiting:
            with global_streams_kept():  # it makes an iterator, which we will not use
                state = stock()
            self._drop_iterator()
            return state
        skipped = getattr(self.newest_record, "skipped", 0)  # it did not see these batches
        counts = ("_num_yielded", "_sampler_iter_yielded", "_snapshot_step")
        state = stock()
        return map_tree(state, lambda path, leaf: leaf + skipped if path[-1] in counts else leaf) if skipped else state

    def _undo_look(self) -> bool:
        """A script that takes one batch to look at after a load still gets the rest of the epoch. Only once."""
        if self._resumed is None or not (record := self._resumed[1]).is_a_look or record.is_open:
            return False
        saved, self._resumed = self._resumed[0], None
        if self.on_passes_restored is None and self._has_moved_on(saved):
            return False
        self.resume(saved, must_skip=self._must_skip)
        return True

    def _has_moved_on(self, saved: Position) -> bool:
        now = integers_of(self._holders(self.view()))
        return any(now.get(name, 0) > each for name, each in saved.counters.items() if is_epoch(name))

    def _position_to_start_at(self, view: SamplerStack | StreamView) -> Position | None:
        saved, loader, holders = self._pending, self.loader, self._holders(view)
        old = getattr(loader, "_iterator", None) if isinstance(view, SamplerStack) else None
        if old is not None:
            old._index_sampler = loader._index_sampler
            # Asking torchdata for its state makes the iterator early, and Accelerate then changes the samplers.
            unstarted = getattr(old._sampler_iter, "inner", old._sampler_iter)
            if inspect.isgenerator(unstarted) and inspect.getgeneratorstate(unstarted) == inspect.GEN_CREATED:
                old._sampler_iter = iter(old._index_sampler)
        if saved is None:
            return None
        self._drop_iterator()
        if saved.in_epoch and not self._has_moved_on(saved):
            return saved
        # The epoch had ended, or the script has gone on to the next.
        self._pending = None
        is_persistent = getattr(loader, "persistent_workers", False)
        own_state = None if saved.in_epoch else saved.own_state
        if iterates_as_stock(loader) and (is_persistent or own_state is not None) and saved.passes:
            # This gives datasets their state, and starts workers that the saved run had started long before.
            with global_streams_kept():
                if own_state is not None:
                    loader.load_state_dict(own_state)
                self._saved_workers = saved.workers if is_persistent else None
                stock = functools.partial(untracked_class(loader)._get_iterator, loader)
                iterator = self.new_iterator(stock, is_idle=True)
            loader._iterator = iterator if is_persistent else None
            Generators(holders).set(saved.generators)
        elif saved.in_epoch:
            Generators(holders).set(saved.generators)
        return None

    def _resume_stream(self, view: StreamView, record: PassRecord, saved: Position, start: Any) -> Iterator[Any]:
        self._is_stream_waiting = False
        self._drop_iterator()
        heartbeat, self.heartbeat = self.heartbeat or bool, None
        try:
            batches = stream_pass.resume(view, record, saved, start, must_skip=self._must_skip, heartbeat=heartbeat)
        finally:
            heartbeat(True)
        record.keep_own_state(self.loader)
        return batches

    def _new_position(self, view: SamplerStack | StreamView) -> Position:
        integers, legs = integers_of(self._holders(view)), [Leg(view.division, 0)]
        position = Position(global_rank(), view.part, legs, view.samples_per_step, length_of(self.loader))
        position.passes, position.was_met_late = self._passes, self._was_met_late
        # A DistributedSampler's seed is in the order, and the script's own choice holds for later epochs.
        integers.pop("DistributedSampler.seed", None)
        position.counters = {
            name: value
            for name, value in integers.items()
            if is_epoch(name) or is_seed(name) or value != self._first_integers.get(name, value)
        }
        position.settings = {} if isinstance(view, StreamView) else integers_of(view.own_layers)
        position.order = view.next_order() if isinstance(view, StreamView) else None
        if getattr(self.loader, "num_workers", 0) > 1 and not getattr(self.loader, "in_order", True):
            position.obstacle = "with in_order=False, which samples were trained on is not known"
        return position

    def _new_record(self, view: SamplerStack | StreamView, saved: Position | None) -> PassRecord:
        start = self._new_position(view).with_batches(self._batches_to_skip)
        if saved is not None:
            start.legs, start.order, start.draws = saved.legs_under(view.division), saved.order, dict(saved.draws)
            start.settings |= {name: each for name, each in saved.settings.items() if name.endswith(".batch_size")}
            start.counters, start.checks = saved.counters, saved.checks if start.legs is saved.legs else {}
        return PassRecord(start)

    def _needs_own_state(self, view: SamplerStack | StreamView) -> bool:
        if not is_torchdatas(self.loader):
            return False
        if isinstance(view, StreamView):
            return stream_pass.keeps_its_place(view)
        return any(map(has_own_state, (view.dataset, *view.own_layers)))

    def _holders(self, view: SamplerStack | StreamView) -> list[Any]:
        return view.layers if isinstance(view, StreamView) else [*view.layers, self.loader]

    def _is_cut(self, view: SamplerStack | StreamView, saved: Position) -> bool:
        return isinstance(view, SamplerStack) and indexed.is_cut_by_the_script(view, saved)

    def _drop_iterator(self) -> None:
        if is_torchdatas(self.loader):
            vars(self.loader).update(_initial_iter_for_state_dict=False, next_iter_state=None)
        if iterates_as_stock(self.loader):
            self.loader._iterator = None
