"""A prepared data loader's position. Accelerate fetches ahead, so its batches are counted as the script gets them."""

import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import msgspec

from sharded_ckpt import CheckpointMismatchError
from sharded_ckpt.integration.data import (
    DATA_POSITION,
    Generators,
    Mark,
    Position,
    Visit,
    global_states,
    in_training,
    length_of,
    track,
    worth_keeping,
)

_ATTRIBUTE = "_sharded_ckpt"


@dataclass
class Training:
    """What an accelerator's `backward` has shown of the script."""

    backward_calls: int = 0
    calls_at_step: int = 0  # of those, how many an optimizer's step has followed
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
    batches_in_all: int = 0  # of every epoch


def prepared_of(loader: Any) -> "PreparedLoader | None":
    found: PreparedLoader | None = getattr(loader, "__dict__", {}).get(_ATTRIBUTE)
    return found


class _Pass(Visit):
    def __init__(self, epoch: int, earlier: int, backward_calls: int) -> None:
        """`earlier` are the epoch's batches that it skips."""
        super().__init__()
        self.epoch, self.earlier, self.is_running, self.is_at_last_batch = epoch, earlier, True, False
        self.calls_at_start = self.calls_at_last_batch = backward_calls
        self.record: Any = None

    @property
    def is_open(self) -> bool:
        return self.is_running


@dataclass
class _Loaded:
    """From a load until the next pass."""

    saved: SavedLoader
    position: Position
    fault: str
    is_wanted: bool
    is_counted_by_us: bool  # `skip_first_batches` then skips no more than the position does
    backward_calls: int
    is_positioned: bool = False
    was_looked_at: bool = False

    @property
    def goes_on(self) -> bool:
        return self.position.in_epoch and self.is_wanted


class PreparedLoader:
    def __init__(self, loader: Any, training: Training, accumulation: Callable[[], int]) -> None:
        self._loader, self._training, self._accumulation = weakref.ref(loader), training, accumulation
        self.tracker = track(loader.base_dataloader)
        self.tracker.is_prefetched, self.is_dispatched = True, type(loader).__name__ == "DataLoaderDispatcher"
        top = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        # Accelerate leaves a map-style loader as it is only if every rank is to get the same batches.
        if self.is_dispatched or (type(top).__name__ != "BatchSamplerShard" and loader._dataset_kind == 0):
            self.tracker.readers = 1
        is_joined = self.is_dispatched and not loader.split_batches and not loader.submesh_tp
        self._per_step = loader.state.num_processes if is_joined else 1  # of the underlying loader's batches
        self._reads = not self.is_dispatched or loader.state.is_main_process
        self._was_resized = self._was_trained_on = False
        self._batches_in_all = 0
        self._passes: list[_Pass] = []
        self._loaded: _Loaded | None = None
        self.on_positioned: Callable[[], None] = lambda: None
        self.before_next_pass: Callable[[], None] = lambda: None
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
        if self._loaded is not None:
            return self._loaded.saved
        epoch, batches, has_ended, mark = self.loader.iteration, 0, False, None
        if (now := in_training(self._passes)) is not None and not now.finished:
            is_trained_on = self._training.backward_calls > now.calls_at_last_batch
            self._was_trained_on, now.was_used_in_earnest = self._was_trained_on or is_trained_on, True
            is_last_done = is_between_batches or is_trained_on or not (self._was_trained_on and now.given)
            done, has_ended = now.given - (not is_last_done), now.is_at_last_batch and is_last_done
            epoch, batches = epoch + 1 if has_ended else now.epoch, now.earlier + done
            unapplied = min(unapplied, done)
            mark = None if has_ended else Mark.after(now.record, (done - unapplied) * self._per_step)
        return SavedLoader(
            epoch=epoch,
            batches=batches,
            unapplied=0 if mark is None else unapplied,
            has_ended=has_ended,
            was_trained_on=self._was_trained_on,
            was_resized=self._was_resized,
            samples_per_step=self.samples_per_step,
            length=length_of(self.loader),
            position=(self.tracker.position_between_epochs() if mark is None else self.tracker.position(mark)).stored(),
            batches_in_all=self._batches_in_all,
        )

    def fault_in(self, saved: SavedLoader) -> str:
        """Why the epoch cannot go on, if it cannot."""
        try:
            self.tracker.check(Position.from_stored(saved.position))
        except CheckpointMismatchError as error:
            return str(error)
        return ""

    def has_another_dataset(self, saved: SavedLoader) -> bool:
        """On another number of ranks, another length may only mean that the script has cut the same data anew."""
        position, view = Position.from_stored(saved.position), self.tracker.view()
        if position.order is None or position.division.parts != view.division.parts:
            return False
        return position.order.dataset_length != length_of(view.dataset)

    def load(self, saved: SavedLoader, fault: str, *, is_wanted: bool, is_counted_by_us: bool = False) -> None:
        """The position waits for `go_to_position`, unless it is between two epochs."""
        position, calls = Position.from_stored(saved.position), self._training.backward_calls
        is_divided_again = position.division != self.tracker.view().division
        self._was_resized = saved.was_resized or is_divided_again or saved.samples_per_step != self.samples_per_step
        self._go_back_to(_Loaded(saved, position, fault, is_wanted, is_counted_by_us, calls))

    def _go_back_to(self, loaded: _Loaded) -> None:
        self._loaded, self._passes, saved = loaded, [], loaded.saved
        self._was_trained_on, self._batches_in_all = saved.was_trained_on, saved.batches_in_all
        (self.tracker.restore_epoch if loaded.position.in_epoch else self.tracker.resume)(loaded.position)
        self.loader.set_epoch(saved.epoch)
        was_positioned, loaded.is_positioned = loaded.is_positioned, False
        if was_positioned:
            self.go_to_position()

    def batches_left(self) -> int | None:
        if self._loaded is None or not self._loaded.goes_on:
            return length_of(self.loader)
        if (left := self.tracker.batches_left(self._loaded.position)) is None:
            return None
        return left // self._per_step if self.loader._drop_last else -(-left // self._per_step)

    def go_to_position(self) -> None:
        if (loaded := self._loaded) is None or not loaded.goes_on or loaded.is_positioned:
            return
        if loaded.fault:
            raise CheckpointMismatchError(loaded.fault)
        loaded.is_positioned = True
        self.on_positioned()
        # A rank that does not read still makes an iterator, which as a resumed one draws no seed.
        position = loaded.position if self._reads else self.tracker.position_at_start()
        self.tracker.resume(position, must_skip=not self.loader.use_stateful_dataloader)

    def further_batches(self, asked: int) -> int:
        """How many of the batches that a script asks to skip are not behind the position already."""
        if (loaded := self._loaded) is None:
            return asked
        if loaded.is_counted_by_us:
            return 0
        if (saved := loaded.saved).has_ended and asked == saved.batches:  # the script finishes the saved epoch first
            return sys.maxsize
        if self._was_resized or not loaded.is_wanted:
            return 0
        further = asked - saved.batches * (not saved.has_ended)
        # Without `accelerator.backward` we cannot see whether the last batch was trained on, and the script can.
        return further if further == -1 and not saved.was_trained_on else max(0, further)

    def epoch_that_the_script_means(self, asked: int) -> tuple[int, int] | None:
        """With the saved epoch, if it has divided its count of batches by the loader's new length and got another."""
        loaded, length = self._loaded, length_of(self.loader)
        if loaded is None or loaded.is_counted_by_us or not self._was_resized or not length:
            return None
        epoch, batches = divmod(loaded.saved.batches_in_all, length)
        return (epoch, loaded.saved.epoch) if batches == asked and epoch != loaded.saved.epoch else None

    def iterate(self, stock: Callable[[Any], Iterator[Any]], further: int = 0) -> Generator[Any, None, None]:
        loaded, streams, by_hand = self._loaded, global_states(), None
        if (
            loaded
            and loaded.goes_on
            and loaded.saved.was_trained_on
            and not (loaded.is_positioned or loaded.fault or further)
        ):
            # A script may skip by hand. It shows that by training on none of the batches that it had before.
            by_hand = loaded.saved.batches - loaded.saved.unapplied
        with closing(self._pass(stock, further)) as batches:
            for number, batch in enumerate(batches, 1):
                yield batch
                if number == by_hand and loaded and self._training.backward_calls == loaded.backward_calls:
                    break
            else:
                return
        assert loaded is not None
        Generators().set(streams)
        self._go_back_to(loaded)
        self.go_to_position()
        yield from self._pass(stock, 0)

    def _pass(self, stock: Callable[[Any], Iterator[Any]], further: int) -> Generator[Any, None, None]:
        loader, tracker, loaded, training = self.loader, self.tracker, self._loaded, self._training
        is_resumed = loaded is not None and loaded.is_positioned
        is_empty = is_resumed and self.batches_left() == 0
        earlier = loaded.saved.batches - loaded.saved.unapplied if loaded and is_resumed else 0
        own = _Pass(loader.iteration, earlier, training.backward_calls)
        self._loaded, self._passes = None, [*worth_keeping(self._passes), own]
        tracker.lookahead = (self._accumulation() + 2) * self._per_step
        before, self.before_next_pass = self.before_next_pass, lambda: None
        before()
        if further and tracker.skip(further * self._per_step):
            own.earlier += further
        elif further:
            loader.skip_batches = own.given = further
        try:
            if is_empty:
                tracker.restore_epoch(tracker.position())
            elif is_resumed and self.is_dispatched and loader._dataset_kind != 0:
                self._wait_for_rank_0()
            for batch in () if is_empty else stock(loader):
                own.note_batch()
                own.record = own.record or tracker.newest_record
                # A second pass that has run to its end leaves the loader's own flag set.
                own.is_at_last_batch = loader.end_of_dataloader and (own.record.finished or not self._reads)
                own.calls_at_last_batch, self._batches_in_all = training.backward_calls, self._batches_in_all + 1
                self._was_trained_on |= training.backward_calls > own.calls_at_start
                yield batch
            own.finished, loader.iteration = True, max(loader.iteration, own.epoch + 1)
        finally:
            own.was_used_in_earnest |= training.backward_calls > own.calls_at_start
            own.is_running, loader.skip_batches = False, 0
            if loaded is not None and own.is_a_look and not loaded.was_looked_at and self._passes == [own]:
                loaded.was_looked_at, self.before_next_pass = True, before
                self._go_back_to(loaded)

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
