"""The copy of the state that a background save writes from."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from operator import attrgetter

import torch

from sharded_ckpt.memory import copy_values, synchronize
from sharded_ckpt.saving import host_memory

_ALIGNMENT = 64
_SPARE_BYTES = 2**20  # encoded values change length from save to save
_DTYPE_AND_SHAPE = attrgetter("dtype", "shape")


class Stage:
    """Its buffer is kept from save to save, since fresh memory costs more than the copying."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._recent_sizes: deque[int] = deque(maxlen=3)  # a job may take turns between its weights and all its state
        self.release()

    def release(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._is_for_gpu = False
        self._shapes: list[tuple[torch.dtype, torch.Size]] = []
        self._views: list[torch.Tensor] = []

    def growth_for(self, sources: Iterable[torch.Tensor]) -> int:
        return max(0, sum(each.nbytes for each in sources) - self._buffer.numel())

    @torch.inference_mode()
    def room_for(self, sources: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """An empty tensor for each."""
        shapes, gpu = (
            list(map(_DTYPE_AND_SHAPE, sources)),
            next((each.device for each in sources if each.is_cuda), None),
        )
        sizes = [each.nbytes for each in sources]
        *starts, size = itertools.accumulate((-(-each // _ALIGNMENT) * _ALIGNMENT for each in sizes), initial=0)
        self._recent_sizes.append(size)
        most = min(4 * size, max(self._recent_sizes) * 5 // 4) + 2 * _SPARE_BYTES
        if not size <= self._buffer.numel() <= most or (gpu is not None) > self._is_for_gpu:
            self.release()  # first: two may not fit
            self._buffer, self._is_for_gpu = host_memory.allocate(size + _SPARE_BYTES, gpu), gpu is not None
        if shapes != self._shapes:
            places = zip(shapes, starts, sizes, strict=True)
            self._views = [self._buffer[at : at + size].view(dtype).view(shape) for (dtype, shape), at, size in places]
            self._shapes = shapes
        return self._views

    @torch.inference_mode()
    def copy(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], *, device_is_idle: bool) -> None:
        """Fill each room from its source. While training goes on, this must not wait for the whole device."""
        plain_views, plain_sources, downloading = [], [], []
        for view, source in pairs:
            if source.is_cpu and source.is_contiguous():
                plain_views.append(view)
                plain_sources.append(source)
            elif source.is_cuda:
                # `capture_state` has waited for the device, so whichever stream produced this tensor has finished.
                with self._stream_on(source.device):
                    view.copy_(source, non_blocking=device_is_idle)
                downloading += [source] * device_is_idle
            else:
                copy_values(view, source)
        if plain_views:
            torch._foreach_copy_(plain_views, plain_sources)
        synchronize(downloading)

    @contextmanager
    def own_streams(self, tensors: Iterable[torch.Tensor]) -> Iterator[None]:
        """Keeps this thread's work off training's stream, where a collective ahead of it may be waiting for it."""
        with ExitStack() as stack:
            for device in {each.device for each in tensors if each.is_cuda}:
                if torch.cuda.is_initialized():
                    torch.cuda.set_device(device)  # or leaving the stream would open a context on device 0
                stack.enter_context(self._stream_on(device))
            yield

    def _stream_on(self, device: torch.device) -> AbstractContextManager[object]:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        return torch.cuda.stream(self._streams[device])
