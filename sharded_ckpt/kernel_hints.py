"""Hints to Linux for which Python has no call. They change only speed, so elsewhere, or if refused, they do nothing."""

import ctypes
import mmap
import sys

import torch

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_SYNC_FILE_RANGE_WRITE = 2
_MIN_HUGE_BYTES = 4 * 2**20


def start_writeback(descriptor: int, offset: int, length: int) -> None:
    """Have the disk start on these bytes now, while more are being copied, and not only at the fsync."""
    if _libc is not None and hasattr(_libc, "sync_file_range"):
        _libc.sync_file_range(descriptor, ctypes.c_int64(offset), ctypes.c_int64(length), _SYNC_FILE_RANGE_WRITE)


def prefer_huge_pages(fresh: torch.Tensor) -> None:
    """For memory that is about to be filled for the first time, where faults cost several times what the copy does."""
    if _libc is not None and type(fresh) is torch.Tensor and fresh.is_cpu and fresh.nbytes >= _MIN_HUGE_BYTES:
        skip = -fresh.data_ptr() % mmap.PAGESIZE
        length = (fresh.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(fresh.data_ptr() + skip), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
