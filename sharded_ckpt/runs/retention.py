"""What a host's limit on its checkpoints deletes: a pure function of the catalogue."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence

from sharded_ckpt.formats.native.folder import Status
from sharded_ckpt.runs.catalogue import Listed


def to_delete(
    catalogue: Sequence[Listed],
    limit: int,
    protected: Collection[str],
    non_finite: Callable[[str], int] = lambda path: 0,
) -> list[Listed]:
    """`catalogue` is newest first. The `protected` names stay, and count towards the limit.

    Only whole checkpoints fill the limit. The remains of one go when the host itself, which counts every folder, would
    have deleted them. A folder that holds no checkpoint is the user's.
    """
    whole = sorted((each for each in catalogue if each.is_whole), key=lambda each: each.name not in protected)
    surplus = [each for each in whole[limit:] if each.name not in protected]
    sound = last_sound(
        [each.path for each in surplus], [each.path for each in whole if each not in surplus], non_finite
    )
    # An unfinished save with a higher number may be the next one, which other ranks have started on.
    newest = max((each.number or 0 for each in whole if each.name in protected), default=0)
    by_number = sorted(catalogue, key=lambda each: (each.name not in protected, -(each.number or 0)))
    remains = [
        each
        for each in by_number[limit:]
        if each.state in (Status.UNFINISHED, Status.DAMAGED)
        and each.name not in protected
        and (each.number or 0) < newest
    ]
    return [each for each in surplus if each.path != sound] + remains


def last_sound(surplus: Sequence[str], kept: Iterable[str], non_finite: Callable[[str], int]) -> str | None:
    """The path to spare, if the run has diverged since. `surplus` is newest first.

    It goes by the fewest values that are not finite, since a model may always have some, as in an attention mask.
    """
    fewest = math.inf
    for path in kept if surplus else ():
        if (fewest := min(fewest, non_finite(path))) == 0:
            return None
    best = min(surplus, key=non_finite, default=None)
    return best if best is not None and non_finite(best) < fewest < math.inf else None
