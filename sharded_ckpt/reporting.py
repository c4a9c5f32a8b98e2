"""What the user is told: a log line for each operation, warnings and progress. Only rank 0 reports."""

import functools
import itertools
import logging
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rich import filesize

log = logging.getLogger("sharded_ckpt")
size_text = filesize.decimal

QUIET_SECONDS = 3.0
LOG_EVERY_SECONDS = 10.0
_REDRAW_EVERY_SECONDS = 0.2


def warn(message: str, *, once: str = "") -> None:
    """Warn; with `once`, only the first time in this process for that topic."""
    if not once or next(_times_warned(once)) == 0:
        warnings.warn(message, stacklevel=2)


@functools.cache
def _times_warned(topic: str) -> Iterator[int]:
    return itertools.count()


class _FallbackHandler(logging.Handler):
    """Prints our lines unless the application's own logging will."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) == 1 and not (log.propagate and logging.getLogger().handlers):
            print_line(record.getMessage())


def print_line(message: str) -> None:
    """Write the line and its end at once. Launchers leave output unbuffered, and the ranks share one stream."""
    print(f"sharded_ckpt: {message}\n", end="", file=sys.stderr, flush=True)


def show_log() -> None:
    """Under a host, the line for each save and load is shown by default, as the host's own are."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
        log.addHandler(_FallbackHandler())


class Progress:
    """A bar on a terminal, or else plain lines in the log. Unless it starts `at_once`, a short task shows nothing."""

    def __init__(self, action: str, *, at_once: bool = False) -> None:
        self._action = action
        self._started = time.monotonic()
        self._due = self._started + (0 if at_once else QUIET_SECONDS)
        self._lock = threading.Lock()
        self._bar: Any = None
        self._closed = self.on_terminal = False
        with suppress(AttributeError, ValueError):  # the stream was replaced or closed
            self.on_terminal = sys.stderr.isatty()

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def show(self, done: int, total: int) -> None:
        with self._lock, suppress(OSError, ValueError):  # a terminal that went away must not fail a save
            if self._closed or not total or not (self.is_due() or (self._bar and done >= total)):
                return
            now, done = time.monotonic(), min(done, total)
            self._due = now + (_REDRAW_EVERY_SECONDS if self.on_terminal else LOG_EVERY_SECONDS)
            if self.on_terminal:
                self._bar = self._bar or _start_bar(f"Checkpoint {self._action.split()[0]}")
                self._bar.update(self._bar.task_ids[0], completed=done, total=total, refresh=True)
            else:
                figures = 100 * done // total, size_text(done), size_text(total), now - self._started
                log.info("Working to %s: %d%%, %s of %s, %.0f s", self._action, *figures)

    def close(self) -> None:
        with self._lock, suppress(OSError, ValueError):
            self._closed = True
            if self._bar:
                self._bar.stop()


def _start_bar(label: str) -> Any:
    from rich import console, progress

    columns = label, progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    leave_streams_alone: dict[str, Any] = {"redirect_stdout": False, "redirect_stderr": False, "auto_refresh": False}
    bar = progress.Progress(*columns, console=console.Console(stderr=True), transient=True, **leave_streams_alone)
    bar.add_task(label)
    bar.start()
    return bar
