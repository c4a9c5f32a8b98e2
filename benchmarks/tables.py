"""Figures as Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

from benchmarks.timing import LIMIT, OURS, SNAPSHOT, Row


class Target(NamedTuple):
    times_faster: float | None = None
    times_limit: float | None = None


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Leaves out columns that are empty."""
    columns = [column for column in zip(header, *lines, strict=True) if any(column[1:])]
    head, *body = (f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
    return "\n".join([head, "|---" * len(columns) + "|", *body])


def spread(values: Sequence[float]) -> str:
    digits = 3 if abs(median(values)) < 1 else 2
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def verdict(target: str, holds: bool) -> str:
    return f"{target}: {'holds' if holds else '**missed**'}"


def beside(ours: Sequence[float], theirs: Sequence[float], target: float | None) -> list[str]:
    """A peer's seconds, and how many times faster we are."""
    if not theirs:
        return ["", ""]
    ratio = median(theirs) / median(ours)
    return [spread(theirs), f"{ratio:.2f}" + (f" ({verdict(f'over {target:g}', ratio > target)})" if target else "")]


def best_of_torch(row: Row) -> list[float]:
    """The seconds of DCP or torch's broadcast, at whichever setting was fastest."""
    peers = [figure["seconds"] for name, figure in row.items() if name not in (OURS, LIMIT, SNAPSHOT)]
    return min(peers, key=median, default=[])


def against_peers(title: str, rows: Mapping[str, Row], targets: Mapping[str, Target]) -> str:
    def line(name: str, row: Row, target: Target) -> list[str]:
        ours = row[OURS]["seconds"]
        snapshot, limit = (row[who]["seconds"] if who in row else [] for who in (SNAPSHOT, LIMIT))
        cells = [name, spread(ours)]
        for theirs, factor in ((best_of_torch(row), target.times_faster), (snapshot, 1)):
            cells += beside(ours, theirs, factor)
        if not limit:
            return [*cells, "", ""]
        ratio, most = median(ours) / median(limit), target.times_limit
        return [
            *cells,
            spread(limit),
            f"{ratio:.2f}" + (f" ({verdict(f'within {most:g}', ratio <= most)})" if most else ""),
        ]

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
    return markdown(header, [line(name, row, targets.get(name, Target())) for name, row in rows.items()])


def peak_memory(results: Mapping[str, Any]) -> str:
    rows = {f"`{case}`: {name}": row for case, result in results.items() for name, row in result["rows"].items()}
    names = [name for name in dict.fromkeys(name for row in rows.values() for name in row) if name != LIMIT]
    lines = [
        [label, *(f"{row[name]['peak_mib']:.0f}" if name in row else "" for name in names)]
        for label, row in rows.items()
    ]
    return markdown(["Peak MiB beyond the state", *names], lines)
