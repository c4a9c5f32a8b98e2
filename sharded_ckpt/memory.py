"""Raw access to tensors' bytes, and the buffers that they pass through."""

import ctypes
import functools
import gc
import mmap
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.planning.boxes import Box, Shape, row_major_strides, split, whole
from sharded_ckpt.reporting import warn

# For hints to Linux that Python has no call for. They change only speed, so elsewhere they are skipped.
libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
_MIN_HUGE_BYTES = 4 * 2**20
_MPS_LOCK = threading.Lock()  # Metal aborts if two threads use it at once
INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BITS_OF_SIZE = {size: np.dtype(code) for size, code in {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "V16"}.items()}
DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# Memory to be filled. NumPy slices and copies small boxes several times faster than torch, so it stands in for a raw
# tensor that needs no cast.
Target = torch.Tensor | NDArray[Any]
_Values = TypeVar("_Values", bound=Target)


def dtype_named(name: str) -> torch.dtype:
    if name not in DTYPES:
        raise CheckpointError(f"This torch ({torch.__version__}) has no dtype {name!r}. Upgrade torch.")
    return DTYPES[name]


def is_raw(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory is its values, in row-major order, on the host."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """A raw tensor's memory."""
    memory = _byte_array(tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor  # a thread that was stuck on storage may outlive its caller
    return memoryview(memory).cast("B")


@functools.lru_cache(1024)
def _byte_array(size: int) -> Any:
    return ctypes.c_char * size


def bits_in(
    memory: memoryview, offset: int, shape: Shape, dtype: torch.dtype, strides: Shape | None = None
) -> NDArray[Any]:
    """Elements of this dtype, as opaque bits. `strides` are in elements."""
    size = dtype.itemsize
    return np.ndarray(shape, _BITS_OF_SIZE[size], memory, offset, strides and [each * size for each in strides])


def as_target(tensor: torch.Tensor, shape: Shape, dtype: torch.dtype) -> Target:
    """The quickest way to fill a tensor of this shape with values of this dtype."""
    # Not `tensor.numpy()`, after which FSDP could no longer resize the storage.
    return bits_in(bytes_of(tensor), 0, shape, dtype) if tensor.dtype == dtype and is_raw(tensor) else tensor


def tensor_of(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def view_of(values: _Values, box: Box) -> _Values:
    return values if box.size == values.shape else values[_slices(box)]  # type: ignore[return-value]


_slices = functools.lru_cache(4096)(Box.slices)


def copy_values(target: torch.Tensor, source: torch.Tensor) -> None:
    """Like `copy_`, which has no strided kernel for some dtypes and need not keep a NaN's bits."""
    lazy = target.is_conj() or target.is_neg() or source.is_conj() or source.is_neg()
    if target.dtype == source.dtype and target.itemsize in INTEGER_OF_SIZE and not lazy:
        bits = INTEGER_OF_SIZE[target.itemsize]
        target, source = target.view(bits), source.view(bits)
    with _MPS_LOCK if target.is_mps or source.is_mps else nullcontext():
        target.copy_(source)


def synchronize(tensors: Iterable[torch.Tensor]) -> None:
    """Wait for the devices of these tensors. Our threads do not share the caller's stream."""
    for device in {tensor.device for tensor in tensors if not tensor.is_cpu}:
        torch.get_device_module(device).synchronize(*[] if device.type == "mps" else [device])


def device_setter() -> Callable[[], None]:
    """Gives another thread this one's CUDA device. Threads start on device 0, and setting one opens a context on it."""
    index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return lambda: torch.cuda.set_device(index) if index else None


@contextmanager
def collector_paused() -> Iterator[None]:
    """Planning makes many small objects and no cycles. With thousands of tensors, collecting would double its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class ScratchBuffer:
    """One reused host buffer. It is pinned once it serves a CUDA tensor."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._pinned = False
        self._memory = memoryview(b"")

    def memory(self, size: int) -> memoryview:
        """Bytes, valid until the next call."""
        if size > len(self._memory):
            self.take(size)
        return self._memory[:size]

    def take(self, count: int, dtype: torch.dtype = torch.uint8, *, pinned: bool = False) -> torch.Tensor:
        """A flat tensor, valid until the next call."""
        size = count * dtype.itemsize
        if size > self._buffer.numel() or (pinned and not self._pinned):
            self._pinned |= pinned
            capacity = 1 << max(size - 1, 4095).bit_length()
            try:
                self._buffer = torch.empty(capacity, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)
            except RuntimeError as error:
                self._buffer = torch.empty(capacity, dtype=torch.uint8, device="cpu")
                warn_unpinned(error)
            self._memory = bytes_of(self._buffer)
        return self._buffer[:size].view(dtype)


def warn_unpinned(cause: object) -> None:
    warn(f"Memory could not be pinned ({cause}), so copies to and from the GPU are slower.", once="unpinned")


def prefer_huge_pages(fresh: torch.Tensor) -> None:
    """For memory that is about to be filled for the first time, where faults cost several times what the copy does."""
    if libc is not None and type(fresh) is torch.Tensor and fresh.is_cpu and fresh.nbytes >= _MIN_HUGE_BYTES:
        skip = -fresh.data_ptr() % mmap.PAGESIZE
        length = (fresh.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE
        libc.madvise(ctypes.c_void_p(fresh.data_ptr() + skip), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def host_chunks(tensor: torch.Tensor, scratch: ScratchBuffer, chunk_bytes: int) -> Iterator[memoryview]:
    """A non-empty tensor's bytes in row-major order. Each chunk is valid until the next is asked for."""
    if is_raw(tensor):
        yield bytes_of(tensor)
        return
    for box in split(whole(tensor.shape), row_major_strides(tensor.shape), chunk_bytes // tensor.itemsize):
        staged = scratch.take(box.volume, tensor.dtype, pinned=tensor.is_cuda)
        copy_values(staged.view(box.size), tensor[box.slices()])
        yield bytes_of(staged)


def overlaps_itself(view: torch.Tensor) -> bool:
    strides = view.stride()
    return 0 in strides and any(length > 1 and not stride for length, stride in zip(view.shape, strides, strict=True))
