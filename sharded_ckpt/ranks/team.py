"""The ranks that take part in one operation, and the single verdict that they reach."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from sharded_ckpt.errors import CheckpointError, explain, public_class
from sharded_ckpt.memory import device_setter
from sharded_ckpt.reporting import Progress

T = TypeVar("T")
R = TypeVar("R")

# How long a failed operation waits for its threads, one of which may be stuck on a dead peer or a dead disk.
_STOP_SECONDS = 2.0
_PROGRESS_TICK_SECONDS = 0.2


class AbortedError(CheckpointError):
    """Raised on a rank whose operation has failed already, here or elsewhere, to make it stop."""


class Verdict(NamedTuple):
    """The error that every rank raises."""

    kind: type[CheckpointError]
    message: str


class Team:
    """A team of one. `StoreTeam` adds the other ranks."""

    rank = 0
    size = 1

    def __init__(self, action: str, global_ranks: tuple[int, ...], timeout: float) -> None:
        self.action = action
        self.global_ranks = global_ranks
        self.timeout = timeout
        self.bytes_moved = 0
        self.bytes_expected = 0
        self.progress = Progress(action)
        self.caveat = ""  # added to any error from here on
        self.interrupted = threading.Event()  # set when the caller stops waiting, as on Ctrl-C
        self._failure: Verdict | None = None
        self._lock = threading.Lock()
        self._working = 0

    def scatter(self, report: T, decide: Callable[[list[T]], Sequence[R]]) -> R:
        """Send rank 0 a report. It decides from all of them, and sends each rank its own answer."""
        return decide([report])[0]

    def decide(self, report: T, decide: Callable[[list[T]], R]) -> R:
        """Like `scatter`, with one answer for all."""
        return decide([report])

    def barrier(self) -> None:
        self.decide(None, lambda _: None)

    def from_rank(self, rank: int, value: T) -> T:
        """That rank's value, on every rank."""
        return self.decide([value] * (self.rank == rank), lambda reports: reports[rank][0])

    def first_on_disk(self, identity: str | None) -> bool:
        """Whether this is the lowest of the ranks that gave this `Folder.identity`. A rank that gave None is not."""

        def lowest(identities: list[str | None]) -> list[bool]:
            first: dict[str, int] = {}
            return [
                each is not None and (not each or first.setdefault(each, n) == n) for n, each in enumerate(identities)
            ]

        return self.scatter(identity, lowest)

    def expect(self, count: int) -> None:
        """Announce bytes that this rank is about to `advance` through."""
        self.bytes_expected += count

    def advance(self, count: int = 0) -> None:
        """Note progress, which keeps the other ranks waiting, and stop here if the operation has failed."""
        with self._lock:
            self.bytes_moved += count
        self._stop_if_failed()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Mark a thread as busy with storage, so that a stall is blamed on this rank and not on its peers."""
        with self._lock:
            self._working += 1
        try:
            yield
        finally:
            with self._lock:
                self._working -= 1

    def run(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """Run tasks on threads of their own while this one watches for failure, here or on another rank."""
        futures: list[Future[T]] = [Future() for _ in tasks]
        changed, set_device = threading.Event(), device_setter()

        def work(task: Callable[[], T], future: Future[T]) -> None:
            try:
                set_device()
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
            changed.set()

        def finished() -> bool:
            changed.clear()
            return len([future.result() for future in futures if future.done()]) == len(futures)

        threads = [
            threading.Thread(target=work, args=pair, name="ckpt-io", daemon=True)
            for pair in zip(tasks, futures, strict=True)
        ]
        for thread in threads:
            thread.start()
        try:
            self._watch(finished, changed)
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            deadline = time.monotonic() + _STOP_SECONDS
            for thread in threads:
                thread.join(max(0.0, deadline - time.monotonic()))
        return [future.result() for future in futures]

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Turn whatever goes wrong in the block, on any rank, into the same error on every rank."""
        try:
            yield
        except BaseException as error:
            self.progress.close()
            kind, message = self._fail(error)
            self._leave(interrupted=self.interrupted.is_set() or not isinstance(error, Exception))
            if not isinstance(error, Exception):
                raise
            raise kind(message) from (error.__cause__ if isinstance(error, CheckpointError) else error)

    def begin(self) -> None:
        """Call first, within `guarded`."""

    def finish(self) -> None:
        """Call last, within `guarded`. It returns on every rank or on none."""
        self.progress.close()

    def _watch(self, finished: Callable[[], bool], changed: threading.Event) -> None:
        while not finished():
            self._stop_if_failed()
            changed.wait(_PROGRESS_TICK_SECONDS)
            self.progress.show(self.bytes_moved, self.bytes_expected)

    def _stop_if_failed(self) -> None:
        if self._failure is not None:
            raise AbortedError(self._failure.message)
        if self.interrupted.is_set():
            raise AbortedError("the call was interrupted, by Ctrl-C or by a signal's handler.")

    def _fail(self, error: BaseException) -> Verdict:
        if self._failure is None:
            self._failure = self._agree_on(self._describe(error))
        return self._failure

    def _describe(self, error: BaseException) -> Verdict:
        where = ""
        if self.size > 1 and not getattr(error, "is_shared", False):
            where = f" on rank {self.rank} (host {socket.gethostname()}, pid {os.getpid()})"
        return Verdict(public_class(error), f"Could not {self.action}{where}: {explain(error)}{self.caveat}")

    def _agree_on(self, failure: Verdict) -> Verdict:
        return failure

    def _leave(self, *, interrupted: bool) -> None:
        pass
