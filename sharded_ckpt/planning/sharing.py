"""Which tensors are kept: those that every one of their writers found unchanged since the save before."""

from collections.abc import Collection, Sequence

import numpy as np

from sharded_ckpt.planning.writes import WritePlan, chosen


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
