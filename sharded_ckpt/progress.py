"""What rank 0 shows while a long save or load moves its bytes."""

import sys
import threading
import time
from contextlib import suppress

from sharded_ckpt.notices import log, size_text

QUIET_SECONDS = 3.0
LOG_EVERY_SECONDS = 10.0
_REDRAW_EVERY_SECONDS = 0.2
_BAR_WIDTH = 20


class Progress:
    """One line that is redrawn on a terminal, or else plain lines in the log. A short operation shows nothing."""

    def __init__(self, action: str) -> None:
        self._action = action
        self._started = time.monotonic()
        self._due = self._started + QUIET_SECONDS
        self._lock = threading.Lock()
        self._drawn = self._closed = False
        self.on_terminal = _is_terminal()

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def show(self, done: int, total: int) -> None:
        with self._lock:
            if self._closed or not total or not self.is_due():
                return
            now, done = time.monotonic(), min(done, total)
            figures = f"{100 * done // total}%, {size_text(done)} of {size_text(total)}, {now - self._started:.0f} s"
            if self.on_terminal:
                bar = ("#" * (_BAR_WIDTH * done // total)).ljust(_BAR_WIDTH, "-")
                # Without the path, so that it fits one row: a wrapped line cannot be redrawn.
                _draw(f"Checkpoint {self._action.split()[0]} [{bar}] {figures}")
                self._drawn = True
            else:
                log.info("Working to %s: %s", self._action, figures)
            self._due = now + (_REDRAW_EVERY_SECONDS if self.on_terminal else LOG_EVERY_SECONDS)

    def close(self) -> None:
        with self._lock:
            if self._drawn and not self._closed:
                _draw("")
            self._closed = True


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # replaced or closed
        return False


def _draw(line: str) -> None:
    with suppress(OSError, ValueError):  # a terminal that went away is no reason to lose a checkpoint
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
