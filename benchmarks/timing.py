"""Times contenders in turns, on real ranks."""

import ctypes
import gc
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypedDict, TypeVar

import torch.distributed as dist
from torch.utils import serialization

from benchmarks.process import io_counters, reset_peak_mib, status_mib
from tests.support import ranks

OURS, LIMIT, SNAPSHOT = "ours", "limit", "torchsnapshot"
PATIENCE = timedelta(hours=1)
T = TypeVar("T")

Call = Callable[[], object]
# Entering a trial prepares it and gives the call to time. Leaving it checks the outcome and cleans up.
Trial = Callable[[], AbstractContextManager[Call]]


class Sample(NamedTuple):
    seconds: float  # the slower rank's
    peak_mib: float  # the largest rise on any rank
    read_bytes: list[int]  # by rank, through read calls, which leaves out mmap and gloo's sockets
    disk_bytes: list[int]  # by rank, from the device


class Figure(TypedDict):
    seconds: list[float]  # of each counted round
    peak_mib: float  # in the warm-up round, when buffers that are kept are first made
    read_bytes: list[int]  # in the last round
    disk_bytes: list[int]


Row = dict[str, Figure]  # by contender


def on_ranks(count: int, function: Callable[..., T], *args: Any) -> T:
    """Rank 0's result from new processes."""
    return ranks.run(count, _joined, function, *args, init=False, timeout=PATIENCE.total_seconds())[0]


def _joined(function: Callable[..., T], *args: Any) -> T:
    warnings.simplefilter("ignore")
    # Speeds up every peer that uses torch.save. `set_crc32_options` would not reach their threads.
    serialization.config._config["save.compute_crc32"].default = False
    dist.init_process_group("gloo", timeout=PATIENCE)
    return function(*args)


def from_all_ranks(value: T) -> list[T]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def take_turns(turns: Mapping[str, Callable[[bool], Sample]], rounds: int) -> Row:
    """Each turn is told whether it is the warm-up. The order rotates, so that no contender always goes first."""
    names = list(turns)
    samples: dict[str, list[Sample]] = {name: [] for name in names}
    for number in range(rounds + 1):
        for name in (names[(number + n) % len(names)] for n in range(len(names))):
            samples[name].append(turns[name](number == 0))
    return {
        name: Figure(
            seconds=[each.seconds for each in counted],
            peak_mib=warm_up.peak_mib,
            read_bytes=counted[-1].read_bytes,
            disk_bytes=counted[-1].disk_bytes,
        )
        for name, (warm_up, *counted) in samples.items()
    }


def interleave(trials: Mapping[str, Trial], rounds: int) -> Row:
    def turn(trial: Trial, warm_up: bool) -> Sample:
        with trial() as call:
            return timed(call, trim=warm_up)

    return take_turns({name: partial(turn, trial) for name, trial in trials.items()}, rounds)


def timed(call: Call, trim: bool = False) -> Sample:
    """Every rank makes this call."""
    gc.collect()  # nobody pays for another's garbage
    if trim:
        ctypes.CDLL(None).malloc_trim(0)  # or memory that another freed would hide this call's
    resident = reset_peak_mib()
    dist.barrier()
    before, started = io_counters(), time.perf_counter()
    call()
    seconds, after = time.perf_counter() - started, io_counters()
    own = seconds, status_mib("VmHWM") - resident, *(after[name] - before[name] for name in ("rchar:", "read_bytes:"))
    times, peaks, read, disk = zip(*from_all_ranks(own), strict=True)
    return Sample(max(times), max(peaks), list(read), list(disk))


def slowest_seconds(call: Call) -> float:
    """Like `timed`, but does nothing between calls that would give a background save time to itself."""
    started = time.perf_counter()
    call()
    return max(from_all_ranks(time.perf_counter() - started))
