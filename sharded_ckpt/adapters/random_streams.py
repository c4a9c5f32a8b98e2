"""Random number generators. A rank gets its own streams back, and new ranks share streams as the old ones did."""

import functools
import itertools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from sharded_ckpt.formats.native import values
from sharded_ckpt.memory import bytes_of, tensor_of
from sharded_ckpt.ranks.assembly import global_rank
from sharded_ckpt.state.tree import RANDOM_STREAMS, RankUnion


class _Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


class _Streams(ABC):
    """Each generator's stream is stored under its name. After `with_new_ranks`, an integer there is a seed."""

    def state_dict(self) -> dict[str, Any]:
        streams = {name: each.get() for name, each in self._generators(in_use_only=True).items()}
        # A union, so that the streams are an entry of their own, which a load knows by its key.
        return RankUnion({RANDOM_STREAMS: {"rank": global_rank(), **streams}})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        streams = state[RANDOM_STREAMS]
        for name, generator in self._generators(in_use_only=False).items():
            # The streams are another rank's if this one took no part in the save.
            stream = (
                streams.get(name) if streams["rank"] == global_rank() else _seed_from(streams["torch"], global_rank())
            )
            if stream is not None:
                generator.get()  # starts CUDA, which would otherwise apply an earlier seed afterwards
                (generator.seed if type(stream) is int else generator.set)(stream)

    @abstractmethod
    def _generators(self, *, in_use_only: bool) -> dict[str, _Generator]: ...


class GeneratorStream(_Streams):
    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def _generators(self, *, in_use_only: bool) -> dict[str, _Generator]:
        return {"torch": _of_torch(self._generator.get_state, self._generator.set_state, self._generator.manual_seed)}


class GlobalStreams(_Streams):
    """Python's, NumPy's and torch's global generators, and those of the accelerators."""

    def _generators(self, *, in_use_only: bool) -> dict[str, _Generator]:
        generators = {
            "python": _Generator(random.getstate, random.setstate, random.seed),
            "numpy": _Generator(np.random.get_state, np.random.set_state, np.random.seed),
            "torch": _of_torch(torch.get_rng_state, torch.set_rng_state, torch.default_generator.manual_seed),
        }
        if kind := _accelerator():
            device = torch.get_device_module(kind)
            # Asking a device that is not in use would create a context on it.
            if not in_use_only or getattr(device, "is_initialized", lambda: True)():
                for index in range(count) if (count := device.device_count()) > 1 else ():
                    get, set_state = (
                        functools.partial(each, device=index) for each in (device.get_rng_state, device.set_rng_state)
                    )
                    generators[f"{kind}:{index}"] = _of_torch(get, set_state, lambda seed: None)
                # Last, so that a rank's own stream follows it to whichever device is its current one now.
                generators[kind] = _of_torch(
                    device.get_rng_state, device.set_rng_state, lambda seed: device.manual_seed(seed)
                )
        return generators


def with_new_ranks(old: Sequence[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """The streams of `count` ranks, of which the first had these. Each generator's pattern of sharing goes on.

    Ranks may all share a stream, or share it in blocks of neighbours or at a stride, as parallel groups are laid out.
    """
    new: list[dict[str, Any]] = [{} for _ in range(len(old), count)]
    for name in set(old[0]).intersection(*old) - {"rank"}:
        marks = [_seed_from(each[name], 0) for each in old]
        block = math.gcd(*(len(list(run)) for _, run in itertools.groupby(marks)))
        blocks = marks[::block]
        period = next((n for n in range(1, len(blocks)) if blocks[n:] == blocks[:-n]), 0)
        for rank, streams in enumerate(new, len(old)):
            if block == len(old) > 1:
                streams[name] = old[0][name]
            else:
                streams[name] = (
                    old[rank // block % period * block][name] if period else _seed_from(old[0][name], rank // block)
                )
    return [*old, *new]


def _seed_from(stream: Any, number: int) -> int:
    return xxhash.xxh32_intdigest(values.Encoder().encode(stream)) ^ number


def _of_torch(get: Callable[[], Any], set_state: Callable[[Any], object], seed: Callable[[int], object]) -> _Generator:
    return _Generator(lambda: packed(get()), lambda stream: set_state(tensor_of(stream)), seed)


def _accelerator() -> str:
    device = torch.accelerator.current_accelerator(check_available=True)
    return "" if device is None else device.type


def packed(state: torch.Tensor) -> bytes:
    """A generator's state as a plain value, which is never split among ranks. `tensor_of` undoes it."""
    return bytes(bytes_of(state))
