"""All that the commands print. A checkpoint chooses its own names, so no text is ever taken as markup or an escape."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import IO, Any, NamedTuple

Report = dict[str, Any]
_STATUS_AFTER_SIGPIPE = 141

# The engine's messages name its Python arguments and its ranks.
_COMMAND_TERMS = {
    "pass weights_only=False, or allow the class with torch.serialization.add_safe_globals": (
        "pass --trust to diff or export. Or leave that value out, by naming the others with --entry"
    ),
    "pass sharded_ckpt.latest(folder)": "list them with `sharded-ckpt ls`, and name one",
    "which sharded_ckpt.latest(folder) finds": "which `sharded-ckpt ls` finds",
    "no rank can see": "cannot find",
    " (Seen from rank 0.)": "",
    " (Read by rank 0.)": "",
}


class Line(NamedTuple):
    text: str
    style: str = ""


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def in_command_terms(message: str) -> str:
    for engine, command in _COMMAND_TERMS.items():
        message = message.replace(engine, command)
    return message


def brief(value: Any, limit: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def table(header: Sequence[str], rows: Iterable[Sequence[str]], right: Sequence[str] = ()) -> list[Line]:
    """One line for each row, never wrapped or cut, so that it can be searched. `right` names columns of numbers."""
    cells = [list(header), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    align = [str.rjust if name in right else str.ljust for name in header]
    lines = ["  ".join(align[n](cell, widths[n]) for n, cell in enumerate(row)).rstrip() for row in cells]
    return [Line(lines[0], "bold"), *map(Line, lines[1:])]


def show(report: Report, render: Callable[[Report], Iterable[Line]], as_json: bool) -> None:
    if as_json:
        print_json(report)
    else:
        say(render(report))


def print_json(report: Report) -> None:
    _write(json.dumps(_finite(report), indent=2) + "\n", sys.stdout)


def say(lines: Iterable[Line], *, stderr: bool = False) -> None:
    from rich.console import Console  # not for `--help`
    from rich.style import Style

    console = Console(stderr=stderr)
    coloured = console.color_system is not None and not console.no_color
    texts = ((printable(line.text), line.style if coloured else "") for line in lines)
    _write("".join(f"{Style.parse(style).render(text) if style else text}\n" for text, style in texts), console.file)


def _write(text: str, stream: IO[str]) -> None:
    try:
        stream.write(text)
        stream.flush()
    except BrokenPipeError:
        # As after `| head`. Python's own status, 1, would report damage, and its flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(_STATUS_AFTER_SIGPIPE)


def note(message: str) -> None:
    say([Line(f"Note: {in_command_terms(message)}", "yellow")], stderr=True)


def error(message: str) -> None:
    say([Line(f"Error: {message}", "red")], stderr=True)


def _finite(value: Any) -> Any:
    """JSON has no numbers for NaN and infinity."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
