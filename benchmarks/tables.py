"""Figures as Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import median
from typing import Any

from benchmarks.timing import LIMIT, OURS, SNAPSHOT, Row


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Leaves out columns that are empty."""
    columns = [column for column in zip(header, *lines, strict=True) if any(column[1:])]
    head, *body = (f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
    return "\n".join([head, "|---" * len(columns) + "|", *body])


def spread(values: Sequence[float]) -> str:
    digits = 3 if abs(median(values)) < 1 else 2
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def beside(ours: Sequence[float], theirs: Sequence[float]) -> list[str]:
    """A peer's seconds, and their ratio to ours."""
    if not theirs:
        return ["", ""]
    return [spread(theirs), f"{median(theirs) / median(ours):.2f}"]


def best_of_torch(row: Row) -> list[float]:
    """The seconds of DCP or torch's broadcast, at whichever setting was fastest."""
    peers = [figure["seconds"] for name, figure in row.items() if name not in (OURS, LIMIT, SNAPSHOT)]
    return min(peers, key=median, default=[])


def against_peers(title: str, rows: Mapping[str, Row]) -> str:
    def line(name: str, row: Row) -> list[str]:
        ours = row[OURS]["seconds"]
        snapshot, limit = (row[who]["seconds"] if who in row else [] for who in (SNAPSHOT, LIMIT))
        against_limit = [spread(limit), f"{median(ours) / median(limit):.2f}"] if limit else ["", ""]
        return [name, spread(ours), *beside(ours, best_of_torch(row)), *beside(ours, snapshot), *against_limit]

    header = [
        title,
        "Ours, s",
        "DCP, s",
        "Times faster",
        "torchsnapshot, s",
        "Times faster",
        "Limit, s",
        "Times the limit",
    ]
    return markdown(header, [line(name, row) for name, row in rows.items()])


def peak_memory(results: Mapping[str, Any]) -> str:
    rows = {f"`{case}`: {name}": row for case, result in results.items() for name, row in result["rows"].items()}
    names = [name for name in dict.fromkeys(name for row in rows.values() for name in row) if name != LIMIT]
    lines = [
        [label, *(f"{row[name]['peak_mib']:.0f}" if name in row else "" for name in names)]
        for label, row in rows.items()
    ]
    return markdown(["Peak MiB beyond the state", *names], lines)
