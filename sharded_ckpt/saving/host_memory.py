"""The host memory of a background save: how much is free, and a buffer that can be pinned and given back."""

import ctypes
import functools
import math
import mmap
import os
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

from sharded_ckpt.memory import libc, prefer_huge_pages, warn_unpinned

_MADV_WIPEONFORK = 18
_PINNED_FOR_ALL_DEVICES = 1
# For cgroups version 2 and 1: the folder, the limit, the usage, and the part of it that is only the page cache.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", r"^(?:in)?active_file (\d+)"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", r"^total_(?:in)?active_file (\d+)"),
)


def available_bytes() -> float:
    """What this process may still take, on its machine and in its container or job. Infinite if Linux does not say."""
    room = [math.inf]
    with suppress(OSError):
        room += [int(each) * 1024 for each in re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())]
    for folder, limit, usage, cache in _limited_cgroups():
        with suppress(OSError, ValueError):
            cached = sum(map(int, re.findall(cache, (folder / "memory.stat").read_text(), re.MULTILINE)))
            room.append(int((folder / limit).read_text()) - int((folder / usage).read_text()) + cached)
    return min(room)


@functools.cache
def _limited_cgroups() -> list[tuple[Path, str, str, str]]:
    """SLURM sets its limit on a group above the process's own."""
    with suppress(OSError):
        paths = re.findall(r"^\d+:(?:memory)?:(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
        levels = {str(level) for path in map(Path, paths) for level in (path, *path.parents)}
        found = [(Path(each[0] + level), *each[1:]) for each in _CGROUPS for level in levels]
        return [each for each in found if (each[0] / each[1]).exists()]
    return []


def allocate(size: int, pinned_for: torch.device | None) -> torch.Tensor:
    """Bytes that go back to the system with their last view. torch's pinned blocks are rounded up and kept."""
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    owner = (ctypes.c_char * size).from_buffer(pages)
    buffer = torch.frombuffer(owner, dtype=torch.uint8)
    prefer_huge_pages(buffer)
    if libc is not None:  # or forking a loader's worker would copy every pinned page
        libc.madvise(ctypes.c_void_p(buffer.data_ptr()), ctypes.c_size_t(size), _MADV_WIPEONFORK)
    if pinned_for is not None:
        try:
            # CUDA keeps a failure for the thread's next kernel to raise, so this gets a thread of its own.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(_pin, buffer, pinned_for).result()
            weakref.finalize(owner, _unpin, pages, buffer.data_ptr(), os.getpid()).atexit = False
        except Exception as error:
            warn_unpinned(error)
    return buffer


def _pin(buffer: torch.Tensor, device: torch.device) -> None:
    torch.cuda.set_device(device)
    if error := int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, _PINNED_FOR_ALL_DEVICES)):
        raise RuntimeError(f"CUDA error {error} for {buffer.nbytes} bytes")


def _unpin(pages: mmap.mmap, address: int, owner_pid: int) -> None:
    """`pages` are still mapped during this call."""
    if os.getpid() == owner_pid:
        torch.cuda.cudart().cudaHostUnregister(address)
