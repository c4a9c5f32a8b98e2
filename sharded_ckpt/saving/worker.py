"""The thread on which saves run, one after another.

A signal's handler runs on the main thread, between any two of its instructions. If saves ran there too, a handler that
saves would wait for the very save that it has interrupted. For the same reason, nothing here lets the main thread hold
a lock that the worker needs.
"""

import queue
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from sharded_ckpt.memory import device_setter

T = TypeVar("T")

# How long an interrupted caller waits for its job to tell the other ranks and to delete its files.
_STOP_SECONDS = 5.0


class Latch:
    """An event that is set once. `threading.Event` holds a lock while it checks, which a handler could land inside."""

    def __init__(self) -> None:
        self.is_set = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            self._gate.release()

    def wait(self, seconds: float = -1) -> None:
        while not self.is_set:
            # In slices: a signal that the kernel gives to another thread does not wake this one.
            if self._gate.acquire(timeout=0.1 if seconds < 0 else seconds):
                self._gate.release()
            if seconds >= 0:
                return


class Job(Generic[T]):
    def __init__(self, work: Callable[["Job[T]"], T]) -> None:
        self.interrupted = threading.Event()  # the caller has stopped waiting, as on Ctrl-C
        self.released = Latch()  # the caller may go on
        self.ended = Latch()
        self.is_detached = False
        self.error: BaseException | None = None
        self._work = work
        self._set_device = device_setter()

    def run(self) -> None:
        try:
            self._set_device()
            self.result = self._work(self)
        except BaseException as error:
            self.error = error
        del self._work  # it refers to the live state
        self.ended.set()
        self.released.set()

    def detach(self) -> None:
        """Let the caller go on, and finish in the background."""
        self.is_detached = True
        self.released.set()

    def wait_until_released(self) -> None:
        try:
            self.released.wait()
        except BaseException:
            self.interrupted.set()
            self.ended.wait(_STOP_SECONDS)
            raise


class Worker:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job[Any]] = queue.SimpleQueue()
        self._threads: dict[str, threading.Thread] = {}

    def is_calling(self) -> bool:
        return threading.current_thread() in self._threads.values()

    def start(self, job: Job[T]) -> Job[T]:
        self._jobs.put(job)
        if not self._threads:
            _StoppableThread(self._serve, lambda: self.start(Job(lambda job: self._threads.clear()))).start()
        return job

    def run_next(self) -> None:
        self._jobs.get().run()

    def wait_until_idle(self) -> None:
        if (self._threads or not self._jobs.empty()) and not self.is_calling():
            self.start(Job(lambda job: None)).ended.wait()

    def _serve(self) -> None:
        # A handler may have started a second thread just now. `setdefault` picks one of them in a single step.
        this = threading.current_thread()
        while self._threads.setdefault("the only one", this) is this:
            self.run_next()
            if not self._threads and self._jobs.empty():
                return


class _StoppableThread(threading.Thread):
    """Test suites that look for leaked threads call `stop`. The next save starts another."""

    def __init__(self, serve: Callable[[], None], ask_to_end: Callable[[], object]) -> None:
        super().__init__(target=serve, name="ckpt-save", daemon=True)
        self._ask_to_end = ask_to_end

    def stop(self) -> None:
        self._ask_to_end()
        self.join()
