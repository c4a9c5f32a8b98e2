"""A prepared data loader's position. Accelerate fetches ahead, so its batches are counted as the script gets them."""

import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from sharded_ckpt import CheckpointMismatchError
from sharded_ckpt.integration.data import DATA_POSITION, Generators, Position, global_states, length_of, track

_ATTRIBUTE = "_sharded_ckpt"


@dataclass
class Training:
    """What an accelerator's `backward` has shown of the script."""

    backward_calls: int = 0
    uses_accumulate: bool = False


class SavedLoader(msgspec.Struct):
    epoch: int
    batches: int  # that the script had got in this epoch
    unapplied: int  # the last of those, whose gradients were still being accumulated
    has_ended: bool
    was_trained_on: bool
    was_resized: bool  # now or before, so that the script's own count of batches means nothing
    samples_per_step: int
    length: int | None
    position: dict[str, Any]


def prepared_of(loader: Any) -> "PreparedLoader | None":
    found: PreparedLoader | None = getattr(loader, "__dict__", {}).get(_ATTRIBUTE)
    return found


class PreparedLoader:
    def __init__(self, loader: Any, training: Training, accumulation: Callable[[], int]) -> None:
        self._loader, self._training, self._accumulation = weakref.ref(loader), training, accumulation
        self.tracker, self.is_dispatched = (
            track(loader.base_dataloader),
            type(loader).__name__ == "DataLoaderDispatcher",
        )
        top = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        # Accelerate leaves a map-style loader as it is only if every rank is to get the same batches.
        if self.is_dispatched or (type(top).__name__ != "BatchSamplerShard" and loader._dataset_kind == 0):
            self.tracker.readers = 1
        is_joined = self.is_dispatched and not loader.split_batches and not loader.submesh_tp
        self._per_step = loader.state.num_processes if is_joined else 1  # of the underlying loader's batches
        self._reads = not self.is_dispatched or loader.state.is_main_process
        self._is_running = self._was_resized = self._was_trained_on = self._is_counted_by_us = False
        self._earlier = self._given = self._calls_at_start = self._calls_at_load = self._calls_at_last_batch = 0
        self._saved: SavedLoader | None = None  # from a load until the next pass
        self._position: Position | None = None
        self._is_positioned, self._is_wanted, self._fault = False, True, ""
        self.on_positioned: Callable[[], None] = lambda: None
        self.before_next_pass: Callable[[], None] = lambda: None
        self.tracker.is_prefetched = True
        if not self.is_dispatched:
            loader.adjust_state_dict_for_prefetch = _leave_as_it_is
        vars(loader)[_ATTRIBUTE] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    @property
    def loader(self) -> Any:
        return self._loader()

    @property
    def samples_per_step(self) -> int:
        return self.tracker.view().samples_per_step * self._per_step

    def saved(self, unapplied: int = 0, *, is_between_batches: bool = False) -> SavedLoader:
        """Unless the caller knows better, a batch that has had no backward pass yet is not done."""
        if self._saved is not None:
            return self._saved
        loader, calls = self.loader, self._training.backward_calls
        was_trained_on = self._was_trained_on or (self._is_running and calls > self._calls_at_start)
        is_last_done = is_between_batches or not (was_trained_on and self._given) or calls > self._calls_at_last_batch
        done, has_ended = (
            self._given - (not is_last_done),
            self._is_running and loader.end_of_dataloader and is_last_done,
        )
        if self._is_running and not has_ended:
            unapplied = min(unapplied, done)
            position = self.tracker.position(self.tracker.mark_after((done - unapplied) * self._per_step))
        else:
            unapplied, position = 0, self.tracker.position_between_epochs()
        return SavedLoader(
            epoch=loader.iteration + has_ended,
            batches=(self._earlier + done) * self._is_running,
            unapplied=unapplied,
            has_ended=has_ended,
            was_trained_on=was_trained_on,
            was_resized=self._was_resized,
            samples_per_step=self.samples_per_step,
            length=length_of(loader),
            position=position.stored(),
        )

    def fault_in(self, saved: SavedLoader) -> str:
        """Why the epoch cannot go on, if it cannot."""
        try:
            self.tracker.check(Position.from_stored(saved.position))
        except CheckpointMismatchError as error:
            return str(error)
        return ""

    def load(self, saved: SavedLoader, fault: str, *, is_wanted: bool, is_counted_by_us: bool = False) -> None:
        """The position waits for `go_to_position`, unless it is between two epochs.

        If the batches to skip are `counted_by_us`, `skip_first_batches` skips no more than the position does.
        """
        position = Position.from_stored(saved.position)
        self._saved, self._position, self._fault, self._is_wanted = saved, position, fault, is_wanted
        self._is_running = self._is_positioned = False
        self._is_counted_by_us = is_counted_by_us
        self._was_trained_on, self._calls_at_load = saved.was_trained_on, self._training.backward_calls
        is_divided_again = position.division != self.tracker.view().division
        self._was_resized = saved.was_resized or is_divided_again or saved.samples_per_step != self.samples_per_step
        (self.tracker.resume if not position.in_epoch else self.tracker.restore_epoch)(position)
        self.loader.set_epoch(saved.epoch)

    def batches_left(self) -> int | None:
        """Between a load and the next pass."""
        if self._saved is None or self._position is None or not self._position.in_epoch or not self._is_wanted:
            return length_of(self.loader)
        if (left := self.tracker.batches_left(self._position)) is None:
            return None
        return left // self._per_step if self.loader._drop_last else -(-left // self._per_step)

    def go_to_position(self) -> None:
        if (
            self._saved is None
            or self._position is None
            or not self._position.in_epoch
            or not self._is_wanted
            or self._is_positioned
        ):
            return
        if self._fault:
            raise CheckpointMismatchError(self._fault)
        self._is_positioned = True
        self.on_positioned()
        # A rank that does not read still makes an iterator, which as a resumed one draws no seed.
        position = self._position if self._reads else self.tracker.position_at_start()
        self.tracker.resume(position, must_skip=not self.loader.use_stateful_dataloader)

    def further_batches(self, asked: int) -> int:
        """How many of the batches that a script asks to skip are not behind the position already."""
        if (saved := self._saved) is None:
            return asked
        if self._is_counted_by_us:
            return 0
        if saved.has_ended and asked == saved.batches:  # the script finishes the saved epoch first
            return sys.maxsize
        if self._was_resized or not self._is_wanted:
            return 0
        further = asked - saved.batches * (not saved.has_ended)
        # Without `accelerator.backward` we cannot see whether the last batch was trained on, and the script can.
        return further if further == -1 and not saved.was_trained_on else max(0, further)

    def iterate(self, stock: Callable[[Any], Iterator[Any]], further: int = 0) -> Iterator[Any]:
        saved, streams = self._saved, global_states()
        # A script may skip by hand. It shows that by training on none of the batches that it had before.
        is_waiting = saved is not None and saved.was_trained_on and not (self._is_positioned or self._fault or further)
        by_hand = saved.batches - saved.unapplied if saved is not None and is_waiting and not saved.has_ended else None
        for batch in self._pass(stock, further):
            yield batch
            if self._given == by_hand and self._training.backward_calls == self._calls_at_load and self._is_wanted:
                break
        else:
            return
        Generators().set(streams)
        self._saved = saved
        self.go_to_position()
        yield from self._pass(stock, 0)

    def _pass(self, stock: Callable[[Any], Iterator[Any]], further: int) -> Iterator[Any]:
        loader, tracker, epoch = self.loader, self.tracker, self.loader.iteration
        is_resumed, self._is_positioned = self._is_positioned and self._saved is not None, False
        is_empty = is_resumed and self.batches_left() == 0
        self._earlier = self._saved.batches - self._saved.unapplied if is_resumed and self._saved else 0
        self._saved, self._given, self._calls_at_start, self._is_running = None, 0, self._training.backward_calls, True
        tracker.lookahead = (self._accumulation() + 2) * self._per_step
        before, self.before_next_pass = self.before_next_pass, lambda: None
        before()
        if further and tracker.skip(further * self._per_step):
            self._earlier += further
        elif further:
            loader.skip_batches = self._given = further
        try:
            if is_empty:
                tracker.restore_epoch(tracker.position())
            elif is_resumed and self.is_dispatched and loader._dataset_kind != 0:
                self._wait_for_rank_0()
            for batch in () if is_empty else stock(loader):
                self._given, self._calls_at_last_batch = self._given + 1, self._training.backward_calls
                yield batch
        finally:
            loader.skip_batches = 0
        self._was_trained_on |= self._training.backward_calls > self._calls_at_start
        self._is_running, loader.iteration = False, epoch + 1

    def _wait_for_rank_0(self) -> None:
        """It alone reads the stream up to the position, which may take longer than a collective may wait."""
        broadcast = sys.modules["accelerate.data_loader"].broadcast_object_list
        if self._reads:
            self.tracker.heartbeat = lambda is_done: broadcast([is_done])
        else:
            while not broadcast([None])[0]:
                pass


def stored(saved: SavedLoader) -> dict[str, Any]:
    return {DATA_POSITION: msgspec.structs.asdict(saved)}


def saved_in(entry: Any) -> SavedLoader | None:
    has_position = isinstance(entry, dict) and DATA_POSITION in entry
    return msgspec.convert(entry[DATA_POSITION], SavedLoader) if has_position else None


def _leave_as_it_is() -> None:
    """An older Accelerate sets a sharded loader's state back by one batch for each other process, and repeats them."""
