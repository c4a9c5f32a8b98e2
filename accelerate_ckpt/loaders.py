"""A prepared data loader's position: its epoch, the shuffle of that epoch, and a stateful loader's own state."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import RandomSampler

from sharded_ckpt.integration.state import packed, tensor_of


class _ReplayableSampler(RandomSampler):
    """Shuffles exactly as `RandomSampler` does, and remembers the random state that the shuffle came from."""

    drawn_from: torch.Tensor | None = None
    replay: torch.Tensor | None = None

    def __iter__(self) -> Iterator[int]:
        generator = self.generator or torch.default_generator
        now, replay, self.replay = generator.get_state(), self.replay, None
        self.drawn_from = now if replay is None else replay
        generator.set_state(self.drawn_from)
        indices = super().__iter__()
        first = list(itertools.islice(indices, 1))
        if replay is not None and self.generator is None:
            generator.set_state(now)  # the saved run had taken this seed from the global stream already
        yield from first
        yield from indices


def track(loader: Any) -> None:
    sampler = _sampler_of(loader)
    if type(sampler) is RandomSampler:
        sampler.__class__ = _ReplayableSampler
    if type(loader).__name__ == "DataLoaderShard":
        loader.adjust_state_dict_for_prefetch = _leave_as_it_is


def _leave_as_it_is() -> None:
    """An older Accelerate sets a sharded loader's state back by one batch for each other process, and repeats them."""


def skip_in_the_same_epoch(stock: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
    """An older `skip_first_batches` forgets the epoch, and so shuffles as in the first."""
    skipping = stock(loader, *args, **kwargs)
    if hasattr(loader, "iteration"):
        skipping.iteration = loader.iteration
    return skipping


class Position:
    """Where a loader is among its epochs. Stock leaves this out, and a resumed run then shuffles differently."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._sampler = _sampler_of(loader)

    def state_dict(self) -> dict[str, Any]:
        loader, sampler = self._loader, self._sampler
        running = any(each is loader for each in loader.gradient_state.dataloader_references)
        at_end = running and loader.end_of_dataloader
        state = {"epoch": getattr(loader, "iteration", 0) + at_end, "seed": getattr(sampler, "initial_seed", None)}
        if isinstance(sampler, _ReplayableSampler):
            if running and not at_end and sampler.drawn_from is not None:
                state["shuffle"] = packed(sampler.drawn_from)
            elif sampler.generator is not None:
                state["generator"] = packed(sampler.generator.get_state())
        return state

    def load_state_dict(self, state: Any) -> None:
        if not isinstance(state, dict):  # stock stores the sampler itself
            state = {"epoch": getattr(state, "epoch", 0), "seed": getattr(state, "initial_seed", None)}
        sampler = self._sampler
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(state.get("epoch", 0))
        if state.get("seed") is not None and hasattr(sampler, "initial_seed"):
            sampler.initial_seed = state["seed"]
        if isinstance(sampler, _ReplayableSampler):
            sampler.replay = tensor_of(state["shuffle"]) if "shuffle" in state else None
            if "generator" in state and sampler.generator is not None:
                sampler.generator.set_state(tensor_of(state["generator"]))


class StatefulLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def state_dict(self) -> Any:
        return self._loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._loader.load_state_dict(state)
        # Making the iterator draws a seed, which the saved run had drawn. Now, ahead of the random state, it is free.
        self._loader.base_dataloader.state_dict()
        self._loader.dl_state_dict = state


def _sampler_of(loader: Any) -> Any:
    """The sampler under Accelerate's layers of batch samplers."""
    sampler: Any = (
        loader.sampler
        if hasattr(getattr(loader, "sampler", None), "batch_size")
        else getattr(loader, "batch_sampler", None)
    )
    while hasattr(sampler, "batch_sampler"):
        sampler = sampler.batch_sampler
    return getattr(sampler, "sampler", getattr(loader, "sampler", None))
