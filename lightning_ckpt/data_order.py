"""Makes a resumed Trainer draw the batches and random numbers that an uninterrupted one would."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from sharded_ckpt.adapters.random_streams import GlobalStreams
from sharded_ckpt.formats.manifest import RANDOM_STREAMS
from sharded_ckpt.hosting.patching import wrap
from sharded_ckpt.memory import bytes_of, tensor_of

RANDOM, SHUFFLES = "random", "shuffles"


def capture(fit_loop: Any) -> dict[str, Any]:
    """The entries that stock's checkpoint lacks."""
    shuffles = {
        index: (_packed(getattr(wrapper, "_drawn_from", None)), _packed(_generator_in(wrapper).get_state()))
        for index, wrapper in _wrapped_samplers(fit_loop).items()
    }
    return {RANDOM: GlobalStreams().state_dict(), **({SHUFFLES: shuffles} if shuffles else {})}


class DataOrder:
    """Lives from the end of a resume until its first batch."""

    def __init__(self, checkpoint: dict[str, Any], fit_loop: Any) -> None:
        streams = checkpoint.get(RANDOM)
        self._streams = streams if isinstance(streams, dict) and RANDOM_STREAMS in streams else None
        self._shuffles = checkpoint.get(SHUFFLES) or {}
        epochs = fit_loop.epoch_progress.current
        self._between_epochs = fit_loop.epoch_loop.batch_progress.is_last_batch or epochs.processed == epochs.started
        self._epoch = epochs.started - (not self._between_epochs)
        self._restore_streams()
        if fit_loop._combined_loader_states_to_load:
            # `estimated_stepping_batches` sets the loaders up early, and stock then never gives them their state.
            fit_loop._combined_loader = None

    def position_loaders(self, fit_loop: Any, stock: Callable[[], None]) -> None:
        """Called once the loaders are made, and before the Trainer starts on them."""
        loaders, states = fit_loop._combined_loader.flattened, fit_loop._combined_loader_states_to_load
        for loader in loaders:
            # Stock starts a stateful loader before it tells the sampler the epoch.
            sys.modules[type(fit_loop).__module__]._set_sampler_epoch(loader, self._epoch)
        streams = GlobalStreams().state_dict()
        if self._between_epochs and states and all("_iterator_finished" in state for state in states):
            _run_out(fit_loop)
        else:
            stock()
        for index, wrapper in _wrapped_samplers(fit_loop).items():
            at_epoch_start, now = self._shuffles.get(index, (None, None))
            wrapper._replay = self._epoch, now if self._between_epochs else at_epoch_start
        GlobalStreams().load_state_dict(streams)
        if not fit_loop.trainer.reload_dataloaders_every_n_epochs:
            self._restore_streams()  # making a loader may draw a seed, as the saved run did long ago

    def start_training(self) -> None:
        if not self._between_epochs:
            self._restore_streams()  # making the iterator drew a seed, which the saved run had drawn already

    def _restore_streams(self) -> None:
        if self._streams is not None:
            GlobalStreams().load_state_dict(self._streams)


def track_shuffles(fit_loop: Any) -> None:
    for wrapper in _wrapped_samplers(fit_loop).values():
        wrap(type(wrapper), "__iter__", _draw_shuffle)


def _run_out(fit_loop: Any) -> None:
    """torchdata applies a state to its next iterator. After an epoch's last batch, that one would be an empty epoch."""
    fit_loop._combined_loader._load_state_dicts(fit_loop._combined_loader_states_to_load)
    fit_loop._combined_loader_states_to_load = []
    for loader in fit_loop._combined_loader.flattened:
        if hasattr(loader, "_initial_iter_for_state_dict"):
            loader.state_dict()
            loader._initial_iter_for_state_dict = False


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


def _draw_shuffle(stock: Callable[[Any], Any], wrapper: Any) -> Any:
    if (generator := _generator_in(wrapper)) is not None:
        epoch, state = getattr(wrapper, "_replay", (None, None))
        if epoch == wrapper.epoch and state is not None:  # torchdata draws the resumed epoch's shuffle twice
            generator.set_state(tensor_of(state))
        wrapper._drawn_from = generator.get_state()
    return stock(wrapper)


def _packed(state: torch.Tensor | None) -> bytes | None:
    return None if state is None else bytes(bytes_of(state))
