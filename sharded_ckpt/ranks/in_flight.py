"""The one background save that may be in flight, what waits for it, and how its failure comes to be seen."""

import atexit
import concurrent.futures.thread  # noqa: F401  (see `_wait_at_shutdown`)
import logging
import multiprocessing
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from sharded_ckpt.errors import CheckpointError, explain
from sharded_ckpt.ranks.channel import excuse_this_rank


class PendingSave:
    """A save whose state has been copied, and is being written."""

    def __init__(self, write: Callable[[], None]) -> None:
        self._error: BaseException | None = None
        self._reported = False
        self._committed = False
        self._lock = threading.Lock()
        self._steps: deque[Callable[[], object]] = deque([write])
        self._start()

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Return once the checkpoint is durable, or raise the save's error."""
        self._thread.join()
        if self._error is not None:
            self._reported = True
            if isinstance(self._error, CheckpointError):
                raise self._error
            raise CheckpointError(f"A step after a background save failed: {explain(self._error)}") from self._error

    def _start(self) -> None:
        self._running = True
        # Not a daemon, so that the interpreter waits for it.
        self._thread = threading.Thread(target=self._run, name="ckpt-save", daemon=False)
        self._thread.start()

    def _follow_with(self, action: Callable[[], object]) -> None:
        with self._lock:
            self._steps.append(action)
            if self._running:
                return
        self._start()
        self._thread.join()

    def _run(self) -> None:
        while True:
            with self._lock:
                # Only the save's own failure, which all ranks share, cancels later steps: they may involve every rank.
                if not self._steps or (self._error is not None and not self._committed):
                    self._steps.clear()
                    self._running = False
                    return
                step = self._steps.popleft()
            try:
                step()
                self._committed = True
            except BaseException as error:
                if self._error is None or self._reported:
                    self._error, self._reported = error, False


_pending: PendingSave | None = None


def launch(write: Callable[[], None]) -> PendingSave:
    global _pending
    _pending = PendingSave(write)
    return _pending


def collect() -> CheckpointError | None:
    """Wait for the save in flight, and hand over its error unless that has been raised already."""
    global _pending
    pending = _pending
    if pending is None or threading.current_thread() is pending._thread:
        return None
    pending._thread.join()
    _pending = None
    try:
        if not pending._reported:
            pending.wait()
    except CheckpointError as error:
        return error
    return None


def settle() -> None:
    """Wait for the save in flight, and raise its error, which perhaps only this rank has."""
    if (error := collect()) is not None:
        excuse_this_rank(str(error))
        raise error


def after_commit(action: Callable[[], object]) -> None:
    """Run an action once the save in flight has committed, and never if it fails; at once if there is none.

    Errors are kept for the next call, since ranks differ in whether their save has ended by now.
    """
    if _pending is None:
        action()
    else:
        _pending._follow_with(action)


@atexit.register
def _settle_at_exit() -> None:
    if (error := collect()) is not None:
        with suppress(OSError, ValueError):  # the streams may be closed
            print(f"sharded_ckpt: a background save failed. {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
        logging.shutdown()
        os._exit(1)  # an exception here would be printed, and the status would still be 0


def _wait_at_shutdown() -> None:
    """Runs before thread pools, which object stores' clients use, start to refuse work: theirs was registered first."""
    if multiprocessing.parent_process() is not None:
        _settle_at_exit()  # such a process may end without running its `atexit` functions
    elif _pending is not None:
        _pending._thread.join()


def _forget_in_child() -> None:
    global _pending
    _pending = None


os.register_at_fork(after_in_child=_forget_in_child)
with suppress(RuntimeError):  # imported during shutdown
    threading._register_atexit(_wait_at_shutdown)  # type: ignore[attr-defined]
