"""Reads boxes from the files that this rank can see, straight into their targets where the layouts allow."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from sharded_ckpt.errors import CheckpointError, explain
from sharded_ckpt.formats.stored import DataFile, Source
from sharded_ckpt.memory import Scratch, bytes_of, copy_values, is_raw, view_of
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import Box, Shape, row_major_strides, span, split
from sharded_ckpt.ranks.team import SharedFailure, Team
from sharded_ckpt.storage.base import Folder

# A longer stretch of unwanted bytes starts a new request.
_MAX_GAP_BYTES = 2**20
_MAX_JOB_BYTES = 32 * 2**20


class Request(NamedTuple):
    """Part of one stored box. It means the same on every rank."""

    file: str
    address: Hashable
    dtype: torch.dtype
    stored: Box
    part: Box  # relative to `stored`


Read = tuple[Request, torch.Tensor]


class Failure(NamedTuple):
    cause: str
    is_damage: bool  # and not an I/O error, which another rank may be spared even on the same disk


class _Segment(NamedTuple):
    start: int
    stop: int
    target: memoryview | torch.Tensor  # a view of bytes where the file's layout is the target's
    dtype: torch.dtype
    strides: Shape


class _OpenFile:
    """Closes once the last job that uses it is done."""

    def __init__(self, name: str, file: DataFile) -> None:
        self.name, self.file = name, file
        weakref.finalize(self, file.close)


class BoxReader:
    """Failures are collected by file and not raised, since another rank may have a good copy."""

    def __init__(self, team: Team, source: Source, folder_of: Mapping[str, Folder], options: Options) -> None:
        self.failures: dict[str, Failure] = {}
        self._team = team
        self._source = source
        self._folder_of = folder_of
        self._options = options
        self._last_opened: _OpenFile | None = None
        self._threads = min(
            max((folder.parallel_reads for folder in folder_of.values()), default=1),
            max(1, options.memory_budget // (16 * 2**20)),
        )
        self._job_bytes = max(options.chunk_bytes, min(_MAX_JOB_BYTES, options.memory_budget // (4 * self._threads)))

    def tasks(self, reads: Mapping[str, Sequence[Read]]) -> list[Callable[[], None]]:
        """Tasks that do these reads between them, each on a thread of its own."""
        jobs, lock = self._jobs(reads), threading.Lock()

        def next_job() -> tuple[_OpenFile, list[_Segment]] | None:
            with lock:
                return next(jobs, None)

        size = sum(target.nbytes for each in reads.values() for _, target in each)
        count = min(self._threads, max(len(reads), -(-size // self._job_bytes)))
        return [lambda: self._work(iter(next_job, None), Scratch(), counted=True)] * count

    def read(self, reads: Mapping[str, Sequence[Read]], scratch: Scratch) -> bool:
        """Do these reads on the calling thread, and say whether all succeeded."""
        self._work(self._jobs(reads), scratch, counted=False)  # whoever is sent these bytes counts them
        return self.failures.keys().isdisjoint(reads)

    def _work(self, jobs: Iterator[tuple[_OpenFile, list[_Segment]]], scratch: Scratch, *, counted: bool) -> None:
        with self._team.working(), torch.inference_mode():
            for opened, segments in jobs:
                if opened.name not in self.failures:
                    with self._noting_failure(opened.name):
                        self._run(opened.file, segments, scratch)
                self._team.advance(sum(segment.target.nbytes for segment in segments) if counted else 0)

    def _run(self, file: DataFile, segments: list[_Segment], scratch: Scratch) -> None:
        window = file.window(segments[0].start, max(segment.stop for segment in segments))
        for start, stop, target, dtype, strides in segments:
            if isinstance(target, memoryview):
                window.read_into(target, start)
            else:
                staged = scratch.take((stop - start) // dtype.itemsize, dtype, pinned=target.is_cuda)
                window.read_into(bytes_of(staged), start)
                copy_values(target, staged.as_strided(target.shape, strides))

    def _jobs(self, reads: Mapping[str, Sequence[Read]]) -> Iterator[tuple[_OpenFile, list[_Segment]]]:
        """Runs of segments that lie close together in one file."""
        for name, each in reads.items():
            segments: list[_Segment] = []
            with self._noting_failure(name):
                if self._last_opened is None or self._last_opened.name != name:
                    self._last_opened = _OpenFile(name, self._source.open(self._folder_of[name], name))
                opened = self._last_opened
                found = [segment for read in each for segment in self._segments(opened.file, *read)]
                segments = sorted(found, key=lambda segment: segment.start)
            job: list[_Segment] = []
            for segment in segments:
                if job and (
                    segment.stop - job[0].start > self._job_bytes or segment.start - job[-1].stop > _MAX_GAP_BYTES
                ):
                    yield opened, job
                    job = []
                job.append(segment)
            if job:
                yield opened, job

    def _segments(self, file: DataFile, request: Request, target: torch.Tensor) -> Iterator[_Segment]:
        dtype, part = request.dtype, request.part
        origin, strides = file.locate(request.address, request.stored, dtype)

        def start_of(box: Box) -> int:
            return origin + dtype.itemsize * sum(map(int.__mul__, box.offset, strides))

        if target.dtype == dtype and is_raw(target) and _is_row_major(part.size, strides):
            start, memory = start_of(part), bytes_of(target)
            for done in range(0, len(memory), self._job_bytes):
                piece = memory[done : done + self._job_bytes]
                yield _Segment(start + done, start + done + len(piece), piece, dtype, strides)
            return
        for box in split(part, strides, self._options.chunk_bytes // dtype.itemsize):
            start = start_of(box)
            stop = start + span(box.size, strides) * dtype.itemsize
            yield _Segment(start, stop, view_of(target, box.relative_to(part)), dtype, strides)

    @contextmanager
    def _noting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except SharedFailure:
            raise
        except (OSError, CheckpointError) as error:
            self.failures.setdefault(name, Failure(explain(error), not isinstance(error, OSError)))


def _is_row_major(size: Shape, strides: Shape) -> bool:
    expected = row_major_strides(size)
    return strides == expected or all(n == 1 or a == b for n, a, b in zip(size, strides, expected, strict=True))
