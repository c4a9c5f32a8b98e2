"""Which tensors are kept: those that every one of their writers found unchanged since the save before."""

from collections.abc import Collection, Sequence

import numpy as np

from sharded_ckpt.planning.writes import WritePlan, chosen

# The rest of a linked file is old values, which every later checkpoint would carry along.
_CURRENT_SHARE_OF_ALL, _CURRENT_SHARE_OF_ONE = 0.9, 0.5


def least_current_share(files: Sequence[tuple[int, int]]) -> float:
    """How much of a file must be unchanged for it to be linked, given each rank's unchanged and linked bytes.

    The few ranks that write the trained tensors may keep more old values, if the checkpoint as a whole keeps few.
    """
    lenient = [(unchanged, size) for unchanged, size in files if unchanged >= _CURRENT_SHARE_OF_ONE * size]
    is_few = sum(unchanged for unchanged, _ in lenient) >= _CURRENT_SHARE_OF_ALL * sum(size for _, size in lenient)
    return _CURRENT_SHARE_OF_ONE if is_few else _CURRENT_SHARE_OF_ALL


def bits_of(numbers: Collection[int], length: int) -> bytes:
    marks = np.zeros(length, dtype=np.bool_)
    marks[list(numbers)] = True
    return np.packbits(marks).tobytes()


def plan_kept(plan: WritePlan, unchanged: Sequence[bytes]) -> tuple[frozenset[int], list[bytes]]:
    """From a bit for each of each rank's nodes: the rows that are kept, and their bits for each rank."""
    seen, changed = np.zeros((2, len(plan.nodes)), dtype=np.bool_)
    for rows, written, same in zip(plan.rows_of_rank, plan.writes, unchanged, strict=True):
        seen[rows[chosen(same)]] = True
        changed[rows[chosen((np.frombuffer(written, np.uint8) & ~np.frombuffer(same, np.uint8)).tobytes())]] = True
    kept = seen & ~changed
    return frozenset(np.flatnonzero(kept).tolist()), [np.packbits(kept[rows]).tobytes() for rows in plan.rows_of_rank]
