"""The order of saves, which file times cannot be trusted to give."""

import time
from collections.abc import Callable
from contextlib import suppress

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.native import manifest, single_file
from sharded_ckpt.formats.registry import FILE_SUFFIXES
from sharded_ckpt.storage.base import Folder

# Above any real clock. A manifest that claims more is damaged, and must not use up the numbers.
_MAX_CREDIBLE_ORDER = 2**63 - 2**40


class Clock:
    """Gives each save a number above that of every checkpoint it could be compared with.

    The wall clock orders unrelated folders. It may be set back or differ between hosts, so the number is also raised
    above the checkpoints beside this one and those that this process has saved or loaded.
    """

    def __init__(self) -> None:
        self._newest = 0
        self._orders: dict[str, int] = {}  # by path, as they were when last seen

    def observe(self, order: int, folder: Folder | None = None) -> None:
        if order < _MAX_CREDIBLE_ORDER:
            self._newest = max(self._newest, order)
            if folder is not None:
                self._orders[folder.path] = order

    def look_beside(
        self, folder: Folder, advance: Callable[[], None] = lambda: None, *, siblings: bool = True
    ) -> Folder | None:
        """Observe the checkpoints at and beside a folder, and return the newest."""
        others = []
        with suppress(OSError):
            parent = folder.parent()
            names = (
                [*parent.folders(), *(each for each in parent.files() if each.endswith(FILE_SUFFIXES))]
                if siblings
                else []
            )
            others = [parent.child(name) for name in names if parent / name != folder.path]
        self._orders.pop(folder.path, None)
        for each in (folder, *others):
            if each.path not in self._orders:
                advance()
                with suppress(OSError, CheckpointError):
                    if (head := manifest.peek(each) or single_file.peek(each)) is not None:
                        self.observe(head[0], each)
        known = [each for each in (folder, *others) if each.path in self._orders]
        return max(known, key=lambda each: self._orders[each.path], default=None)

    def next(self) -> int:
        return max(time.time_ns(), self._newest + 1)
