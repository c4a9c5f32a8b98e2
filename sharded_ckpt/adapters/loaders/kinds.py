"""Which loaders we can follow."""

from typing import Any

from torch.utils.data import DataLoader

from sharded_ckpt.adapters.libraries import loaded_class
from sharded_ckpt.adapters.loaders.position import cannot_resume
from sharded_ckpt.adapters.loaders.samplers import has_own_state

# These libraries' loaders store one position for all ranks, and divide it again by themselves.
_ELASTIC = ("litdata", "streaming")


def is_loader(value: Any) -> bool:
    """Accelerate's wrapper only claims to be one."""
    return issubclass(type(value), DataLoader)


def untracked_class(loader: Any) -> Any:
    return getattr(type(loader), "_untracked", type(loader))


def iterates_as_stock(loader: Any) -> bool:
    return is_loader(loader) and _has_methods_of(loader, (DataLoader, _stateful_loader()), "__iter__")


def starts_workers_as_stock(loader: Any) -> bool:
    return bool(loader.num_workers) and _has_methods_of(loader, (DataLoader, _stateful_loader()), "_get_iterator")


def is_torchdatas(loader: Any) -> bool:
    return _has_methods_of(loader, (_stateful_loader(),), "state_dict", "load_state_dict")


def keeps_its_own_place(loader: Any) -> bool:
    return has_own_state(loader) and not is_torchdatas(loader)


def require_elastic(loader: Any) -> None:
    """For a loader that `keeps_its_own_place`, at another world size."""
    if not any(kind.__module__.partition(".")[0] in _ELASTIC for kind in type(loader).__mro__):
        raise cannot_resume(f"the state of {type(loader).__name__} cannot be divided among another number of ranks")


def _stateful_loader() -> type | None:
    return loaded_class("torchdata.stateful_dataloader", "StatefulDataLoader")


def _has_methods_of(loader: Any, kinds: tuple[type | None, ...], *names: str) -> bool:
    own = untracked_class(loader)
    return any(all(getattr(own, name, None) is getattr(kind, name) for name in names) for kind in kinds if kind)
