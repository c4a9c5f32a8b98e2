"""Reads boxes from the files that this rank can see, straight into their targets where the layouts allow."""

import functools
import operator
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import msgspec
import numpy as np
import torch

from sharded_ckpt.errors import CheckpointDamagedError, CheckpointError, explain
from sharded_ckpt.formats.base import DataFile, Source
from sharded_ckpt.memory import ScratchBuffer, Target, bits_in, bytes_of, copy_values, view_of
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import Box, Shape, row_major_strides, span, split
from sharded_ckpt.ranks.team import AbortedError, Team
from sharded_ckpt.storage.base import Folder

# A longer stretch of unwanted bytes starts a new request.
_MAX_GAP_BYTES = 2**20
_MAX_JOB_BYTES = 64 * 2**20
_USUAL_RANKS_ON_A_HOST = 8


class Request(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Part of one stored box. It means the same on every rank."""

    file: str
    address: Hashable
    dtype: torch.dtype
    stored: Box
    part: Box  # relative to `stored`


Read = tuple[Request, Target]


class _Segment(msgspec.Struct, gc=False):
    start: int
    stop: int
    target: memoryview | Target  # a view of bytes where the file's layout is the target's
    dtype: torch.dtype
    strides: Shape


class _SharedDataFile:
    """Closes once the last job that uses it is done."""

    def __init__(self, name: str, file: DataFile) -> None:
        self.name, self.file = name, file
        weakref.finalize(self, file.close)


class BoxReader:
    """Failures are collected by file and not raised, since another rank may have a good copy.

    One that is not damage is an I/O error, which another rank may be spared even on the same disk.
    """

    def __init__(self, team: Team, source: Source, folder_of: Mapping[str, Folder], options: Options) -> None:
        self.failures: dict[str, CheckpointError] = {}
        self._team = team
        self._source = source
        self._folder_of = folder_of
        self._chunk_bytes = options.chunk_bytes
        self._last_opened: _SharedDataFile | None = None
        self._threads = min(
            max((folder.parallel_reads for folder in folder_of.values()), default=1),
            max(1, options.memory_budget // (16 * 2**20)),
        )
        self.is_remote = any(folder.is_remote for folder in folder_of.values())
        shares = 4 * self._threads if self.is_remote else 1
        most = max(options.chunk_bytes, min(_MAX_JOB_BYTES, options.memory_budget // shares))
        # A power of two, so that jobs can end where blocks do, and no block is read by two of them.
        self._job_bytes = 1 << (most.bit_length() - 1)

    def tasks(self, reads: Mapping[str, Sequence[Read]]) -> list[Callable[[], None]]:
        """Tasks that do these reads between them, each on a thread of its own."""
        jobs, lock = self._jobs(reads), threading.Lock()

        def next_job() -> tuple[_SharedDataFile, list[_Segment]] | None:
            with lock:
                return next(jobs, None)

        size = sum(target.nbytes for each in reads.values() for _, target in each)
        count = min(self._threads, max(len(reads), -(-size // self._job_bytes)))
        wanted = threading.Event()

        def watched_jobs() -> Iterator[tuple[_SharedDataFile, list[_Segment]]]:
            started, busy = time.monotonic(), time.thread_time()
            for job in iter(next_job, None):
                yield job
                if time.monotonic() - started > 2 * (time.thread_time() - busy):
                    wanted.set()

        def lead() -> None:
            try:
                self._work(watched_jobs(), ScratchBuffer(), counted=True)
            finally:
                wanted.set()

        def stand_by() -> None:
            wanted.wait()
            self._work(iter(next_job, None), ScratchBuffer(), counted=True)

        # More threads than cores only slow reads from the page cache, so the rest join once storage keeps one waiting.
        leading = min(count, self._threads if self.is_remote else _cores_for_a_rank(self._team.size))
        return [lead] * leading + [stand_by] * (count - leading)

    def read(self, reads: Mapping[str, Sequence[Read]], scratch: ScratchBuffer) -> None:
        """Do these reads on the calling thread. Call `finish_checks` after the last."""
        for name, each in reads.items():
            if self._last_opened is not None and self._last_opened.name != name:
                self.finish_checks()
            self._work(self._jobs({name: each}), scratch, counted=False)  # whoever is sent these bytes counts them

    def finish_checks(self) -> None:
        """Another tool's checksum may cover more than was read of the last file."""
        opened, self._last_opened = self._last_opened, None
        if opened is not None and not opened.file.has_blocks and opened.name not in self.failures:
            with self._team.working(), self._noting_failure(opened.name):
                for damage in opened.file.damaged_blocks(self._chunk_bytes, lambda count: self._team.advance()):
                    raise CheckpointDamagedError(damage)

    def _work(
        self, jobs: Iterator[tuple[_SharedDataFile, list[_Segment]]], scratch: ScratchBuffer, *, counted: bool
    ) -> None:
        with self._team.working(), torch.inference_mode():
            for opened, segments in jobs:
                if opened.name not in self.failures:
                    with self._noting_failure(opened.name):
                        self._run(opened.file, segments, scratch)
                self._team.advance(sum(segment.target.nbytes for segment in segments) if counted else 0)

    def _run(self, file: DataFile, segments: list[_Segment], scratch: ScratchBuffer) -> None:
        window = file.window(segments[0].start, max(map(operator.attrgetter("stop"), segments)))
        for start, stop, target, dtype, strides in map(msgspec.structs.astuple, segments):
            if isinstance(target, memoryview):
                window.read_into(target, start)
            elif isinstance(target, np.ndarray):
                memory = scratch.memory(stop - start)
                window.read_into(memory, start)
                target[...] = bits_in(memory, 0, target.shape, dtype, strides)
            else:
                staged = scratch.take((stop - start) // dtype.itemsize, dtype, pinned=target.is_cuda)
                window.read_into(bytes_of(staged), start)
                copy_values(target, staged.as_strided(target.shape, strides))

    def _jobs(self, reads: Mapping[str, Sequence[Read]]) -> Iterator[tuple[_SharedDataFile, list[_Segment]]]:
        """Runs of segments that lie close together in one file."""
        for name, each in reads.items():
            segments: list[_Segment] = []
            with self._noting_failure(name):
                if self._last_opened is None or self._last_opened.name != name:
                    self._last_opened = _SharedDataFile(name, self._source.open(self._folder_of[name], name))
                opened = self._last_opened
                segments = sorted(self._segments(opened.file, each), key=operator.attrgetter("start"))
            job: list[_Segment] = []
            end = 0
            for segment in segments:
                if job and (segment.stop > end or segment.start - job[-1].stop > _MAX_GAP_BYTES):
                    yield opened, job
                    job = []
                if not job:
                    end = segment.start + self._job_bytes
                    end -= end % self._job_bytes if opened.file.has_blocks else 0
                job.append(segment)
            if job:
                yield opened, job

    def _segments(self, file: DataFile, reads: Sequence[Read]) -> Iterator[_Segment]:
        for request, target in reads:
            dtype, part = request.dtype, request.part
            origin, strides = file.locate(request.address, request.stored, dtype)
            start, stop, is_row_major = _stretch(part, strides, dtype.itemsize)
            if is_row_major and isinstance(target, np.ndarray) and target.flags.c_contiguous:
                memory = target.reshape(-1).view(np.uint8).data
                at = origin + start
                while len(memory):
                    piece = memory[: self._job_bytes - (at % self._job_bytes if file.has_blocks else 0)]
                    yield _Segment(at, at + len(piece), piece, dtype, strides)
                    at, memory = at + len(piece), memory[len(piece) :]
            elif max(stop - start, target.nbytes) <= self._chunk_bytes:
                yield _Segment(origin + start, origin + stop, target, dtype, strides)
            else:
                for box in split(part, strides, self._chunk_bytes // dtype.itemsize):
                    start, stop, _ = _stretch(box, strides, dtype.itemsize)
                    yield _Segment(
                        origin + start, origin + stop, view_of(target, box.relative_to(part)), dtype, strides
                    )

    @contextmanager
    def _noting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except AbortedError:
            raise
        except (OSError, CheckpointError) as error:
            self.failures.setdefault(
                name, (CheckpointError if isinstance(error, OSError) else CheckpointDamagedError)(explain(error))
            )


def _cores_for_a_rank(world_size: int) -> int:
    """A guess, for speed only."""
    return max(1, (os.cpu_count() or 1) // min(world_size, _USUAL_RANKS_ON_A_HOST))


@functools.lru_cache(4096)
def _stretch(box: Box, strides: Shape, itemsize: int) -> tuple[int, int, bool]:
    """A box's first and last bytes within its stored one, and whether all between are its own, in row-major order."""
    start = itemsize * sum(map(int.__mul__, box.offset, strides))
    in_order = all(n == 1 or a == b for n, a, b in zip(box.size, strides, row_major_strides(box.size), strict=True))
    return start, start + itemsize * span(box.size, strides), in_order
