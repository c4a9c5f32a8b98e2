"""The exceptions we raise, and the wording that messages share."""

from collections.abc import Iterable
from typing import TypeVar


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved, loaded, read or removed. The message gives the cause and the fix."""

    is_shared = False


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """The path does not exist, or holds no checkpoint."""


class CheckpointUnfinishedError(CheckpointError):
    """A save to the path began and never committed."""


class CheckpointDamagedError(CheckpointError):
    """The checkpoint was committed, but a file of it is missing or wrong."""


class CheckpointMismatchError(CheckpointError):
    """The checkpoint does not fit the live state, or the ranks are not at the same step or call."""


class RankLostError(CheckpointError):
    """A rank died, stopped, never arrived or cannot be reached."""


ERROR_CLASSES = (
    CheckpointNotFoundError,
    CheckpointUnfinishedError,
    CheckpointDamagedError,
    CheckpointMismatchError,
    RankLostError,
    CheckpointError,
)
_Error = TypeVar("_Error", bound=CheckpointError)


def public_class(error: BaseException) -> type[CheckpointError]:
    """The class under which every rank raises this error."""
    return next((kind for kind in ERROR_CLASSES if isinstance(error, kind)), CheckpointError)


def shared(error: _Error) -> _Error:
    """Mark an error as no single rank's fault, so that its message does not name the rank that raised it."""
    error.is_shared = True
    return error


def explain(error: BaseException) -> str:
    """Describe any exception in a sentence that makes sense on another rank."""
    if isinstance(error, CheckpointError):
        return str(error)
    cause = f"{type(error).__name__}: {error}"
    if isinstance(error, OSError):
        return f"{cause}. Check that the storage is reachable and has space, and that this user may use it."
    return cause


def some(names: Iterable[str], limit: int = 8) -> str:
    """List the first few names and count the rest."""
    names = list(names)
    shown = ", ".join(names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def count_ranks(count: int) -> str:
    return f"{count} rank{'s' if count > 1 else ''}"


def rank_ranges(ranks: Iterable[int]) -> tuple[tuple[int, int], ...]:
    """Ascending ranks as `[start, stop)` ranges."""
    ranges: list[tuple[int, int]] = []
    for rank in ranks:
        start = ranges.pop()[0] if ranges and ranges[-1][1] == rank else rank
        ranges.append((start, rank + 1))
    return tuple(ranges)


def name_ranks(ranks: Iterable[int]) -> str:
    """Give `rank 3` or `ranks 0-2, 7`."""
    ordered = sorted(set(ranks))
    spans = [str(start) if stop == start + 1 else f"{start}-{stop - 1}" for start, stop in rank_ranges(ordered)]
    return f"rank{'s' if len(ordered) > 1 else ''} {some(spans, 16)}"
