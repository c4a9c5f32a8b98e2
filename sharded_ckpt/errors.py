"""The exceptions we raise, and the wording that messages share."""

from collections.abc import Iterable
from itertools import groupby


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved, loaded, read or removed. The message gives the cause and the fix."""


class Damaged(CheckpointError):
    """The checkpoint is there but broken or incomplete, as opposed to a wrong path or something we do not read."""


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


def name_ranks(ranks: Iterable[int]) -> str:
    """Give `rank 3` or `ranks 0-2, 7`."""
    ordered = sorted(set(ranks))
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    spans = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return f"rank{'s' if len(ordered) > 1 else ''} {some(spans, 16)}"
