"""Reaching into a host library, which offers no hook for most of what we need."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sharded_ckpt.errors import CheckpointError

_ABSENT = object()


def wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Replace a function or method, once. The replacement is given the original, and then the caller's arguments."""
    original = getattr(owner, name, None)
    # A host that lacks the name is of a version that `require_version` refuses, if we are ever switched on.
    if original is None or getattr(original, "_sharded_ckpt_wraps", None) is replacement:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    wrapper._sharded_ckpt_wraps = replacement  # type: ignore[attr-defined]
    setattr(owner, name, staticmethod(wrapper) if isinstance(vars(owner).get(name), staticmethod) else wrapper)


@contextmanager
def shadowed(owner: Any, **attributes: Any) -> Iterator[None]:
    """Give an object or module other attributes for the length of a block."""
    before = {name: vars(owner).get(name, _ABSENT) for name in attributes}
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)


def require_version(package: str, version: str, oldest: tuple[int, int]) -> None:
    """We rely on a host's private parts, so another major version is refused at set-up and not at the first save."""
    found = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if not oldest <= found < (oldest[0] + 1, 0):
        wanted = f"{package}>={oldest[0]}.{oldest[1]},<{oldest[0] + 1}"
        raise CheckpointError(
            f"sharded-ckpt is switched on, but does not support {package} {version}. "
            f"Install '{wanted}', or switch it off."
        )
