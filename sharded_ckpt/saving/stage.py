"""The copy of the state that a background save writes from."""

from collections.abc import Sequence
from operator import attrgetter

import torch

from sharded_ckpt.memory import copy_values, prefer_huge_pages, synchronize

_ALIGNMENT = 64
_DTYPE_AND_SHAPE, _IS_CUDA = attrgetter("dtype", "shape"), attrgetter("is_cuda")


class Stage:
    """Its buffer is kept from save to save, since fresh memory costs more than the copying."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._pinned = False
        self._shapes: list[tuple[torch.dtype, torch.Size]] = []
        self._views: list[torch.Tensor] = []
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    @torch.inference_mode()
    def copy(self, sources: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self._lay_out(list(map(_DTYPE_AND_SHAPE, sources)), pinned=any(map(_IS_CUDA, sources)))
        plain_views, plain_sources, others = [], [], []
        for view, source in zip(self._views, sources, strict=True):
            if source.is_cpu and source.is_contiguous():
                plain_views.append(view)
                plain_sources.append(source)
            elif source.is_cuda:
                self._start_download(view, source)
                others.append(source)
            else:
                copy_values(view, source)
                others.append(source)
        if plain_views:
            torch._foreach_copy_(plain_views, plain_sources)
        synchronize(others)
        return self._views

    def _start_download(self, view: torch.Tensor, source: torch.Tensor) -> None:
        # `capture_state` has waited for the device, so whichever stream produced this tensor has finished.
        if source.device not in self._streams:
            self._streams[source.device] = torch.cuda.Stream(source.device)
        with torch.cuda.stream(self._streams[source.device]):
            view.copy_(source, non_blocking=True)

    def _lay_out(self, shapes: list[tuple[torch.dtype, torch.Size]], *, pinned: bool) -> None:
        if shapes == self._shapes and pinned <= self._pinned:
            return
        sizes = [shape.numel() * dtype.itemsize for dtype, shape in shapes]
        starts = [0]
        for size in sizes:
            starts.append(starts[-1] + -(-size // _ALIGNMENT) * _ALIGNMENT)
        self._shapes, self._views = [], []
        if starts[-1] > self._buffer.numel() or pinned > self._pinned:
            self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")  # let go first: two may not fit
            # Encoded values change length from save to save; a little room keeps the buffer.
            self._buffer = torch.empty(starts[-1] + 2**20, dtype=torch.uint8, device="cpu", pin_memory=pinned)
            self._pinned = pinned
            if not pinned:
                prefer_huge_pages(self._buffer)
        self._views = [
            self._buffer[start : start + size].view(dtype).view(shape)
            for (dtype, shape), start, size in zip(shapes, starts, sizes, strict=False)
        ]
        self._shapes = shapes
