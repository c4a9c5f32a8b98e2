"""Times contenders in turns, on real ranks."""

import ctypes
import gc
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypedDict, TypeVar

import torch.distributed as dist

from benchmarks.memory import reset_peak_mib, status_mib
from tests.support import ranks

OURS, LIMIT, SNAPSHOT = "ours", "limit", "torchsnapshot"
PATIENCE = timedelta(hours=1)
T = TypeVar("T")

# Entering a trial prepares it and gives the call to time. Leaving it checks the outcome and cleans up.
Trial = Callable[[], AbstractContextManager[Callable[[], object]]]


class Figure(TypedDict):
    seconds: list[float]  # the slower rank's, in each counted round
    peak_mib: float  # the largest rise on any rank in the warm-up round, when buffers that are kept are first made
    read_bytes: list[int]  # by rank, in the last round, through read calls: not mmap, and not gloo's recv
    disk_bytes: list[int]  # the same, from the device


Row = dict[str, Figure]  # by contender


def on_ranks(count: int, function: Callable[..., T], *args: Any) -> T:
    """Rank 0's result from new processes."""
    return ranks.run(count, _joined, function, *args, init=False, timeout=PATIENCE.total_seconds())[0]


def _joined(function: Callable[..., T], *args: Any) -> T:
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", timeout=PATIENCE)
    return function(*args)


def from_all_ranks(value: T) -> list[T]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def turns(names: list[str], rounds: int) -> list[tuple[int, str]]:
    """Round 0 is the warm-up. The order rotates, so that no contender always follows the same mess."""
    return [(number, names[(number + n) % len(names)]) for number in range(rounds + 1) for n in range(len(names))]


def interleave(trials: Mapping[str, Trial], rounds: int) -> Row:
    row: Row = {name: Figure(seconds=[], peak_mib=0, read_bytes=[], disk_bytes=[]) for name in trials}
    for number, name in turns(list(trials), rounds):
        with trials[name]() as call:
            seconds, peak, read, disk = zip(*from_all_ranks(_measure(call, trim=number == 0)), strict=True)
        if number == 0:
            row[name]["peak_mib"] = max(peak)
        else:
            row[name]["seconds"].append(max(seconds))
            row[name].update(read_bytes=list(read), disk_bytes=list(disk))
    return row


def _measure(call: Callable[[], object], trim: bool) -> tuple[float, float, int, int]:
    gc.collect()  # nobody pays for another's garbage
    if trim:
        ctypes.CDLL(None).malloc_trim(0)  # or memory that another freed would hide this call's
    resident = reset_peak_mib()
    dist.barrier()
    before, started = _io_counters(), time.perf_counter()
    call()
    seconds, after = time.perf_counter() - started, _io_counters()
    read, disk = (after[name] - before[name] for name in ("rchar:", "read_bytes:"))
    return seconds, status_mib("VmHWM") - resident, read, disk


def _io_counters() -> dict[str, int]:
    return {name: int(count) for name, count in map(str.split, Path("/proc/self/io").read_text().splitlines())}
