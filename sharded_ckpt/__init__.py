"""Sharded checkpoints that resume on any number of ranks, exactly or with the same error on every rank."""

# Python imports this package at every start (see `startup`), so nothing is imported until it is used.
TYPE_CHECKING = False

__all__ = [
    "CheckpointDamagedError",
    "CheckpointError",
    "CheckpointMismatchError",
    "CheckpointNotFoundError",
    "CheckpointUnfinishedError",
    "Checkpointer",
    "RankLostError",
    "latest",
    "load",
    "read",
    "remove",
    "save",
    "save_async",
    "verify",
]

if TYPE_CHECKING:
    from sharded_ckpt.api import latest, load, read, remove, save, save_async, verify
    from sharded_ckpt.checkpointer import Checkpointer
    from sharded_ckpt.errors import (
        CheckpointDamagedError,
        CheckpointError,
        CheckpointMismatchError,
        CheckpointNotFoundError,
        CheckpointUnfinishedError,
        RankLostError,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        module = "errors" if name.endswith("Error") else "checkpointer" if name == "Checkpointer" else "api"
        return getattr(import_module(f"sharded_ckpt.{module}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
