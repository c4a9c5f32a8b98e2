"""What decides a sampler's or a stream's next epoch: random number generators, and counters such as `epoch`."""

import random
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch

from sharded_ckpt.adapters.loaders.position import States
from sharded_ckpt.adapters.random_streams import packed
from sharded_ckpt.memory import tensor_of

_GLOBAL = {"python": random, "numpy": np.random, "torch": torch.default_generator}
_KINDS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_EPOCH = re.compile(r".*\._?(current_)?epoch")
_SEED = re.compile(r".*\._?(initial_|base_)?seed")


class Generators:
    """The global ones, and those that these objects hold. A name is the holder's class and its attribute."""

    def __init__(self, holders: Sequence[Any] = ()) -> None:
        self._own = {name: value for name, (_, value) in _attributes(holders).items() if type(value) in _KINDS}
        self._all: dict[str, Any] = _GLOBAL | self._own

    def own_states(self) -> States:
        return {name: _state_of(each) for name, each in self._own.items()}

    def set(self, states: States) -> None:
        for name in states.keys() & self._all.keys():
            _set_state(self._all[name], states[name])

    def kept(self) -> AbstractContextManager[None]:
        """Whatever the block draws is undone."""
        return self._put_back({name: _state_of(each) for name, each in self._all.items()})

    @contextmanager
    def watched(self, drawn: States) -> Iterator[None]:
        """Adds to `drawn` the earlier state of each generator that the block draws from."""
        before = {name: _state_of(each) for name, each in self._all.items()}
        yield
        drawn |= {name: state for name, state in before.items() if _state_of(self._all[name]) != state}

    @contextmanager
    def replayed(self, drawn: States) -> Iterator[None]:
        """The block draws as the watched one did. The global streams, which have moved on since, are put back."""
        with self._put_back({name: _state_of(_GLOBAL[name]) for name in drawn.keys() & _GLOBAL.keys()}):
            self.set(drawn)
            yield

    @contextmanager
    def _put_back(self, states: States) -> Iterator[None]:
        try:
            yield
        finally:
            self.set(states)


def global_states() -> States:
    return {name: _state_of(each) for name, each in _GLOBAL.items()}


def global_streams_kept() -> AbstractContextManager[None]:
    return Generators().kept()


def integers_of(holders: Sequence[Any]) -> dict[str, int]:
    return {name: value for name, (_, value) in _attributes(holders).items() if type(value) is int}


def set_integers(holders: Sequence[Any], values: Mapping[str, int]) -> None:
    for name, (holder, value) in _attributes(holders).items():
        if values.get(name, value) is not value:
            attribute = name.partition(".")[2]
            if attribute in vars(holder):
                setattr(holder, attribute, values[name])
            else:
                holder.set_epoch(values[name])


def is_epoch(name: str) -> bool:
    return _EPOCH.fullmatch(name) is not None


def is_seed(name: str) -> bool:
    return _SEED.fullmatch(name) is not None


def _attributes(holders: Sequence[Any]) -> dict[str, tuple[Any, Any]]:
    found: dict[str, tuple[Any, Any]] = {}
    for holder in holders:
        attributes = dict(getattr(holder, "__dict__", {}))
        if hasattr(holder, "set_epoch") and isinstance(getattr(type(holder), "epoch", None), property):
            attributes["epoch"] = holder.epoch  # as in a `datasets` stream
        found |= {f"{type(holder).__name__}.{name}": (holder, value) for name, value in attributes.items()}
    return found


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return packed(generator.get_state())
    if hasattr(generator, "getstate"):
        return generator.getstate()
    is_new = isinstance(generator, np.random.Generator)
    return _without_arrays(generator.bit_generator.state if is_new else generator.get_state(legacy=False))


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(tensor_of(state))
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _without_arrays(state: Any) -> Any:
    """`torch.load` refuses NumPy's arrays by default."""
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
