"""Makes a resumed Trainer draw the batches and random numbers that an uninterrupted one would."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from sharded_ckpt.integration.checkpoints import HostCheckpoints, warn
from sharded_ckpt.integration.state import GlobalStreams, is_random_state, packed, tensor_of

RANDOM, SHUFFLES, VALIDATION_DUE = "random", "shuffles", "validation_due"
_SEED, _SEED_VARIABLE = "seed", "PL_GLOBAL_SEED"


def capture(fit_loop: Any) -> dict[str, Any]:
    """The entries that stock's checkpoint lacks."""
    shuffles = {
        index: (getattr(wrapper, "_drawn_from", None), packed(_generator_in(wrapper).get_state()))
        for index, wrapper in _wrapped_samplers(fit_loop).items()
    }
    loop, batches = fit_loop.epoch_loop, fit_loop.epoch_loop.batch_progress.current
    at_batch_end = fit_loop.trainer.training and batches.completed < batches.processed
    due = at_batch_end and _validation_follows(loop)
    streams = GlobalStreams().state_dict()
    if fit_loop.trainer.is_global_zero:
        streams[_SEED] = os.environ.get(_SEED_VARIABLE)
    return {RANDOM: streams, VALIDATION_DUE: due, **({SHUFFLES: shuffles} if shuffles else {})}


def take_entries(checkpoint: dict[str, Any], host: HostCheckpoints) -> dict[str, Any]:
    """Removes ours from a checkpoint. A run that `seed_everything` gave another seed is a branch, and gets none."""
    is_ours = is_random_state(checkpoint.get(RANDOM))
    entries = {key: checkpoint.pop(key) for key in (RANDOM, SHUFFLES, VALIDATION_DUE) if is_ours and key in checkpoint}

    def is_branch(reports: list[tuple[str | None, str | None]]) -> bool:
        if (now := reports[0][0]) in (None, then := reports[0][1]):
            return False
        warn(f"The seed is {now}, and was {then} in the saved run, so the saved random streams are not restored.")
        return True

    seed = os.environ.get(_SEED_VARIABLE)
    return {} if host.decide("compare seeds", (seed, entries.get(RANDOM, {}).get(_SEED, seed)), is_branch) else entries


def _validation_follows(loop: Any) -> bool:
    # Validation by the clock is not repeatable anyway.
    by_time = getattr(loop.trainer, "_val_check_time_interval", None) is not None
    return not by_time and bool(loop._should_check_val_fx(loop.trainer.fit_loop._data_fetcher))


class DataOrder:
    """Lives from the end of a resume until its first batch."""

    def __init__(self, checkpoint: dict[str, Any], fit_loop: Any) -> None:
        streams = checkpoint.get(RANDOM)
        self._streams = streams if is_random_state(streams) else None
        self._shuffles = checkpoint.get(SHUFFLES) or {}
        epochs = fit_loop.epoch_progress.current
        self._between_epochs = fit_loop.epoch_loop.batch_progress.is_last_batch or epochs.processed == epochs.started
        self._epoch = epochs.started - (not self._between_epochs)
        self._validation_due = bool(checkpoint.get(VALIDATION_DUE))
        self._needs_fresh_iterator = self._between_epochs
        self._restore_streams()
        if fit_loop._combined_loader_states_to_load:
            # `estimated_stepping_batches` sets the loaders up early, and stock then never gives them their state.
            fit_loop._combined_loader = None

    def position_loaders(self, fit_loop: Any) -> None:
        """Called once the loaders are made, and before the Trainer starts on them."""
        for loader in fit_loop._combined_loader.flattened:
            # Stock starts a stateful loader before it tells the sampler the epoch.
            sys.modules[type(fit_loop).__module__]._set_sampler_epoch(loader, self._epoch)
        for index, wrapper in _wrapped_samplers(fit_loop).items():
            at_epoch_start, now = self._shuffles.get(index, (None, None))
            wrapper._replay = self._epoch, now if self._between_epochs else at_epoch_start
        # Between epochs stock drops the loaders' states, but torchdata's holds the generator of the next shuffle.
        states = fit_loop._combined_loader_states_to_load
        if self._streams is not None and states and all("_iterator_finished" in state for state in states):
            fit_loop._combined_loader._load_state_dicts(states)
            fit_loop._combined_loader_states_to_load = []

    def start_training(self, fit_loop: Any) -> None:
        """Making the loaders and their iterators drew seeds, which the saved run had drawn long before."""
        if self._validation_due:
            fit_loop.trainer.validating = True
            fit_loop.epoch_loop.val_loop.setup_data()
            fit_loop.trainer.training = True
        self._restore_streams()
        validation = fit_loop.epoch_loop.val_loop._combined_loader
        # Lightning skips a validation that was due after the save. Each of its loaders would have drawn a seed.
        for loader in validation.flattened if self._validation_due and validation is not None else ():
            if isinstance(loader, DataLoader) and not loader.persistent_workers:
                torch.empty((), dtype=torch.int64).random_(generator=loader.generator)

    def start_epoch(self, epoch_loop: Any, fetcher: Any) -> None:
        """Between epochs, the iterator that Lightning made as it set up is the saved epoch's, and has run out."""
        if self._needs_fresh_iterator and not epoch_loop.batch_progress.current.ready:
            self._needs_fresh_iterator = False
            trainer = epoch_loop.trainer
            stock_makes_one = (
                trainer.current_epoch > 0 and not trainer.fit_loop.is_resuming and not epoch_loop.restarting
            )
            if self._streams is not None and not stock_makes_one:
                iter(fetcher)

    def _restore_streams(self) -> None:
        if self._streams is not None:
            GlobalStreams().load_state_dict(self._streams)


@contextmanager
def streams_kept() -> Iterator[None]:
    streams = GlobalStreams().state_dict()
    yield
    GlobalStreams().load_state_dict(streams)


def _wrapped_samplers(fit_loop: Any) -> dict[int, Any]:
    """Where Lightning has wrapped a sampler with a generator to distribute it, which hides the sampler's state."""
    loaders = () if fit_loop._combined_loader is None else fit_loop._combined_loader.flattened
    batchers = (
        loader if getattr(loader, "batch_sampler", None) is None else loader.batch_sampler for loader in loaders
    )
    wrappers = (getattr(each, "sampler", None) for each in batchers)
    return {index: wrapper for index, wrapper in enumerate(wrappers) if _generator_in(wrapper) is not None}


def _generator_in(wrapper: Any) -> Any:
    generator = getattr(getattr(getattr(wrapper, "dataset", None), "_sampler", None), "generator", None)
    return generator if isinstance(generator, torch.Generator) else None


def draw_shuffle(stock: Callable[[Any], Any], wrapper: Any) -> Any:
    if (generator := _generator_in(wrapper)) is not None:
        epoch, state = getattr(wrapper, "_replay", (None, None))
        if epoch == wrapper.epoch and state is not None:  # torchdata draws the resumed epoch's shuffle twice
            generator.set_state(tensor_of(state))
        wrapper._drawn_from = packed(generator.get_state())
    return stock(wrapper)
