"""Recognises other libraries' objects without importing them. One that is not imported cannot have made anything."""

import sys


def loaded_class(module: str, name: str) -> type | None:
    return getattr(sys.modules.get(module), name, None)


def descends_from(kind: type, module: str, name: str) -> bool:
    base = loaded_class(module, name)
    return base is not None and issubclass(kind, base)


def is_a(value: object, module: str, name: str) -> bool:
    kind = loaded_class(module, name)
    return kind is not None and isinstance(value, kind)
