"""What the user is told: one log line for each operation, and warnings. Only rank 0 speaks."""

import logging
import warnings

log = logging.getLogger("sharded_ckpt")

_said: set[str] = set()


def warn(message: str, *, once: str = "") -> None:
    """Warn; with `once`, only the first time in this process for that topic."""
    if once not in _said:
        warnings.warn(message, stacklevel=2)
    if once:
        _said.add(once)


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"
