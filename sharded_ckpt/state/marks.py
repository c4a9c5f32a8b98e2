"""Cheap signs that tensors have been written. Looking costs no Python for each tensor, since there may be thousands."""

import ctypes
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

VERSIONS = slice(1, 3)  # their columns in what `look` returns
_SAMPLE_BYTES = 16
_VERSION = attrgetter("_version")


class Marks:
    def __init__(self, views: Sequence[torch.Tensor], wholes: Sequence[torch.Tensor]) -> None:
        """`wholes` are what each view is a part of, whose version may be counted apart."""
        self._views, self._wholes = views, wholes
        self._addresses = np.array(list(map(torch.Tensor.data_ptr, views)), np.int64)
        sizes = np.array([each.nbytes if each.is_contiguous() else each.itemsize for each in views], np.int64)
        sizes = sizes.clip(max=_SAMPLE_BYTES)
        self._within = np.minimum(np.arange(_SAMPLE_BYTES), sizes[:, None] - 1)
        self._on_host = np.array([each.is_cpu for each in views], np.bool_)
        self._on_devices: dict[torch.device, dict[int, torch.Tensor]] = {}
        for number in np.flatnonzero(~self._on_host).tolist():
            first = views[number].as_strided((int(sizes[number]) // views[number].itemsize,), (1,))
            self._on_devices.setdefault(first.device, {})[number] = first.view(torch.uint8)
        self._sizes = sizes

    def look(self) -> NDArray[np.int64]:
        """A row for each view: its address, both versions, and its first bytes, which show a write through an alias."""
        addresses = np.array(list(map(torch.Tensor.data_ptr, self._views)), np.int64)
        samples = np.zeros(self._within.shape, np.uint8)
        if (readable := self._on_host & (addresses == self._addresses)).any():
            places = addresses[readable, None] + self._within[readable]
            low, high = int(places.min()), int(places.max())
            memory: Any = (ctypes.c_char * (high - low + 1)).from_address(low)
            samples[readable] = np.frombuffer(memory, np.uint8)[places - low]
        for firsts in self._on_devices.values():
            numbers = list(firsts)
            starts = np.cumsum(self._sizes[numbers]) - self._sizes[numbers]
            samples[numbers] = torch.cat(list(firsts.values())).cpu().numpy()[starts[:, None] + self._within[numbers]]
        versions = (np.array(list(map(_VERSION, each)), np.int64) for each in (self._wholes, self._views))
        return np.column_stack([addresses, *versions, samples.view(np.int64)])
