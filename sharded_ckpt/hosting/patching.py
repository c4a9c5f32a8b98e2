"""Reaching into a host library, which offers no hook for most of what we need."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_ABSENT = object()


def wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Replace a function or method, once. The replacement is given the original, and then the caller's arguments."""
    original = getattr(owner, name, None)
    # A host may lack the name in some versions. Where that matters, `require_version` refuses them.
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


def preceded(owner: Any, name: str, action: Callable[[], object]) -> AbstractContextManager[None]:
    """For the length of a block, run `action` before each call of an object's method or a module's function."""
    original = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        action()
        return original(*args, **kwargs)

    return shadowed(owner, **{name: call})
