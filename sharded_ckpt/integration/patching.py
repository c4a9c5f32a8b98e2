"""Reaching into a host library, which offers no hook for most of what we need."""

import functools
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, cast

from sharded_ckpt.integration.versions import attachment_error
from sharded_ckpt.startup import when_imported

__all__ = ["Patch", "PatchTable", "preceded", "shadowed", "version_of", "when_imported"]

_ABSENT = object()


class Patch(NamedTuple):
    """A row of an integration's table: one function of the host, and what we rely on about it."""

    function: str  # such as `Trainer.train`; where versions differ, its names joined by `|`
    parameters: str = ""  # its first ones
    replacement: str = ""  # `module.function` of ours. With none, it is replaced by `shadowed` during one call
    called_by: str = ""  # a class of that module whose methods must call it; for a private method, its own
    in_place: bool = False  # scripts import it by name, perhaps before we attach


@dataclass(frozen=True)
class PatchTable:
    integration: str  # our package, whose `patches.attach` calls `apply`
    host: str
    packages: Sequence[str]  # the host's namespaces
    patches: Mapping[str, Sequence[Patch]]  # by module

    def watch(self) -> None:
        """Attach to each module now, or as soon as it is imported."""
        for name in self._by_module:
            when_imported(name, f"{self.integration}.patches")

    def apply(self, module: ModuleType) -> None:
        """Replace the functions that are as we expect. `check` reports the others."""
        for patch in self._by_module.get(module.__name__, ()):
            if patch.replacement and _fault_in(module, patch) is None:
                name = f"{self.integration}.{patch.replacement}"
                (_redirect if patch.in_place else _wrap)(*_locate(module, patch.function), name)

    def check(self, module: ModuleType | None = None) -> None:
        """Raise if a function is missing or changed, in this module or in any that is imported."""
        for name in filter(sys.modules.get, [module.__name__] if module else self._by_module):
            for patch in self._by_module.get(name, ()):
                if (fault := _fault_in(sys.modules[name], patch)) is not None:
                    function = patch.function.partition("|")[0]
                    raise attachment_error(self.host, version_of(name), f"{name}.{function} {fault}")

    @functools.cached_property
    def _by_module(self) -> dict[str, Sequence[Patch]]:
        return {f"{package}.{module}": rows for package in self.packages for module, rows in self.patches.items()}


def version_of(module_name: str) -> str:
    """Of the library that holds this module. A package that is still being imported may not have set it yet."""
    package = sys.modules[top := module_name.partition(".")[0]]
    if isinstance(version := getattr(package, "__version__", None), str):
        return version
    from importlib import metadata

    return metadata.version(top)


def _locate(module: ModuleType, function: str) -> tuple[Any, str]:
    """The owner and name of the first of these functions that exists; the owner is None if none does."""
    for *path, name in (each.split(".") for each in function.split("|")):
        owner = functools.reduce(lambda found, step: getattr(found, step, None), path, cast(Any, module))
        if callable(getattr(owner, name, None)):
            return owner, name
    return None, ""


def _fault_in(module: ModuleType, patch: Patch) -> str | None:
    owner, name = _locate(module, patch.function)
    if owner is None:
        return "is missing"
    expected, found = patch.parameters.split(), list(inspect.signature(getattr(owner, name)).parameters)
    if found[: len(expected)] != expected:
        return f"takes ({', '.join(found)}), where we expect ({', '.join(expected)})"
    is_private_method = isinstance(owner, type) and name.startswith("_") and not name.endswith("__")
    caller = patch.called_by or (owner.__name__ if is_private_method else "")
    methods = vars(getattr(module, caller, object)).values()
    codes = (getattr(inspect.unwrap(each), "__code__", None) for each in methods if callable(each))
    if caller and not any(code and name in code.co_names for code in codes):
        return f"is no longer called by {caller}"
    return None


@functools.cache
def _imported(name: str) -> Callable[..., Any]:
    """Replacements are named and not imported, so that attaching costs nothing until one is called."""
    return cast(Callable[..., Any], pkgutil.resolve_name(":".join(name.rsplit(".", 1))))


def _wrap(owner: Any, name: str, replacement: str) -> None:
    """The replacement is given the original, and then the caller's arguments."""
    original = getattr(owner, name)
    if getattr(original, "_sharded_ckpt_patch", None) == replacement:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return _imported(replacement)(original, *args, **kwargs)

    vars(wrapper)["_sharded_ckpt_patch"] = replacement
    setattr(owner, name, staticmethod(wrapper) if isinstance(vars(owner).get(name), staticmethod) else wrapper)


def _redirect(module: Any, name: str, replacement: str) -> None:
    """Like `_wrap`, but the function object itself is changed, which reaches every name that refers to it."""
    function = getattr(module, name)
    if getattr(function, "_sharded_ckpt_patch", None) == replacement:
        return
    original = types.FunctionType(function.__code__, function.__globals__, name, function.__defaults__)

    def forward(*args: Any, _ours: Any, _original: Any, **kwargs: Any) -> Any:
        return _ours()(_original, *args, **kwargs)

    function.__code__ = forward.__code__
    function.__kwdefaults__ = {"_ours": functools.partial(_imported, replacement), "_original": original}
    vars(function).update(_sharded_ckpt_patch=replacement, __wrapped__=original)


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
