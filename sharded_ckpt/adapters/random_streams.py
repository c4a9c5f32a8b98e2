"""Random number generators. A rank gets its own stream back, and a new rank gets one that no other has."""

import random
from typing import Any

import numpy as np
import torch
import xxhash

from sharded_ckpt.memory import bytes_of, tensor_of
from sharded_ckpt.ranks.assembly import global_rank
from sharded_ckpt.state.tree import RANDOM_STREAMS, RankUnion


class _Streams:
    def state_dict(self) -> dict[str, Any]:
        # A union, so that the streams are an entry of their own, which a load knows by its key.
        return RankUnion({RANDOM_STREAMS: {"rank": global_rank(), **self._get()}})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        streams = state[RANDOM_STREAMS]
        if streams["rank"] == global_rank():
            self._set(streams)
        else:
            self._seed(xxhash.xxh32_intdigest(streams["torch"]) ^ global_rank())

    def _get(self) -> dict[str, Any]:
        raise NotImplementedError

    def _set(self, streams: dict[str, Any]) -> None:
        raise NotImplementedError

    def _seed(self, seed: int) -> None:
        raise NotImplementedError


class GeneratorStream(_Streams):
    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def _get(self) -> dict[str, Any]:
        return {"torch": packed(self._generator.get_state())}

    def _set(self, streams: dict[str, Any]) -> None:
        self._generator.set_state(tensor_of(streams["torch"]))

    def _seed(self, seed: int) -> None:
        self._generator.manual_seed(seed)


class GlobalStreams(_Streams):
    """Python's, NumPy's and torch's global generators, and that of this rank's accelerator."""

    def _get(self) -> dict[str, Any]:
        streams = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": packed(torch.get_rng_state())}
        kind = _accelerator()
        # Asking a device that is not in use would create a context on it.
        if kind and getattr(torch.get_device_module(kind), "is_initialized", lambda: True)():
            streams[kind] = packed(torch.get_device_module(kind).get_rng_state())
        return streams

    def _set(self, streams: dict[str, Any]) -> None:
        random.setstate(streams["python"])
        np.random.set_state(streams["numpy"])
        torch.set_rng_state(tensor_of(streams["torch"]))
        if (kind := _accelerator()) in streams:
            torch.get_device_module(kind).set_rng_state(tensor_of(streams[kind]))

    def _seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)


def _accelerator() -> str:
    device = torch.accelerator.current_accelerator(check_available=True)
    return "" if device is None else device.type


def packed(state: torch.Tensor) -> bytes:
    """A generator's state as a plain value, which is never split among ranks. `tensor_of` undoes it."""
    return bytes(bytes_of(state))
