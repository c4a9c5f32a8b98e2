"""Which of the passes over a loader is the one being trained on.

Scripts also take one batch to look at, or go through the loader to estimate a loss, in the middle of an epoch.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeVar


class Visit(ABC):
    """What is known of one pass."""

    def __init__(self) -> None:
        self.given, self.last_used = 0, time.monotonic_ns()
        self.finished = self.was_used_in_earnest = False  # trained on, or saved while it was open

    @property
    @abstractmethod
    def is_open(self) -> bool: ...

    @property
    def is_a_look(self) -> bool:
        return self.given <= 1 and not (self.finished or self.was_used_in_earnest)

    def note_batch(self) -> None:
        self.given, self.last_used = self.given + 1, time.monotonic_ns()


V = TypeVar("V", bound=Visit)


def in_training(visits: Sequence[V]) -> V | None:
    """The open pass that was used last, or else the closed one. A look counts only while it is the newest."""
    earnest = [each for each in visits if not each.is_a_look]
    latest = max((each.last_used for each in earnest), default=0)
    looks = [each for each in visits if each.is_a_look and each.is_open and each.last_used > latest]
    return max([*earnest, *looks], key=lambda each: (each.is_open, each.last_used), default=None)


def worth_keeping(visits: Sequence[V]) -> list[V]:
    closed = in_training([each for each in visits if not each.is_open])
    return [each for each in visits if each.is_open or each is closed]
