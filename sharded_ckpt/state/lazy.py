"""Stored tensors that a host's hooks can handle like any other. They are read only if a hook uses their values."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from sharded_ckpt.state.stored import StoredTensor, map_stored
from sharded_ckpt.state.tree import map_leaves

METADATA_METHODS = frozenset(
    {"size", "dim", "numel", "nelement", "element_size", "is_floating_point", "is_complex", "__len__", "__hash__"}
)
_PROPERTIES_WITH_VALUES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})


TensorReader = Callable[[StoredTensor, torch.Tensor | None], torch.Tensor]  # fills the given tensor, or a new one


class LazyTensor(torch.Tensor):
    stored: StoredTensor
    reader: TensorReader
    loaded: torch.Tensor | None

    @staticmethod
    def __new__(cls, stored: StoredTensor, reader: TensorReader) -> "LazyTensor":
        lazy = torch.Tensor._make_wrapper_subclass(cls, stored.shape, dtype=stored.dtype, device=torch.device("cpu"))
        lazy.stored, lazy.reader, lazy.loaded = stored, reader, None
        return lazy

    def value(self) -> torch.Tensor:
        """Kept, since a hook may change it in place."""
        if self.loaded is None:
            self.loaded = self.reader(self.stored, None)
        return self.loaded

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({self.stored.name}, shape={list(self.stored.shape)}, dtype={self.stored.dtype})"

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_property = name == "__get__" and func.__self__.__name__ not in _PROPERTIES_WITH_VALUES  # type: ignore[attr-defined]
        if is_property or name in METADATA_METHODS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if (
            name == "copy_"
            and not isinstance(args[0], cls)
            and args[1].loaded is None
            and args[0].shape == args[1].shape
        ):
            return args[1].reader(args[1].stored, args[0])  # a sharded target reads only its own part
        if name == "__deepcopy__":
            return args[0].value().clone()
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.value, (args, kwargs or {}))
        return func(*args, **kwargs)


def as_lazy(tree: Any, reader: TensorReader) -> Any:
    """A stored tree with lazy tensors, which stay tied."""
    return map_stored(tree, lambda stored: LazyTensor(stored, reader))


def without_lazy(tree: Any) -> Any:
    """The tree as hooks have left it, with each lazy tensor as its stored one unless it has been read."""

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, LazyTensor):
            return leaf
        return leaf.stored if leaf.loaded is None else leaf.loaded

    return map_leaves(tree, convert)
