"""Lightning's strategies with sharded checkpoints built in. They take the stock arguments.

Options come from a `ShardedCheckpointIO` plugin, if there is one, and otherwise from `SHARDED_CKPT`.
"""

import functools
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from lightning_ckpt.trainer_strategy import TrainerCheckpointing

if TYPE_CHECKING or (
    importlib.util.find_spec("lightning") and ("lightning" in sys.modules or "pytorch_lightning" not in sys.modules)
):
    from lightning.pytorch import strategies as stock
else:
    from pytorch_lightning import strategies as stock

__all__ = ["DDPStrategy", "DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy"]


class _Rebuildable(TrainerCheckpointing):
    """Keeps its arguments, so that it can be made again for Fabric or for Lightning's other namespace."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    if not TYPE_CHECKING:

        def __init_subclass__(cls, **kwargs: Any) -> None:
            super().__init_subclass__(**kwargs)
            if cls.__module__ == __name__:
                stock_init = cls.__init__

                @functools.wraps(stock_init)
                def remember(self: Any, *args: Any, **kwargs: Any) -> None:
                    self._arguments = args, kwargs
                    stock_init(self, *args, **kwargs)

                cls.__init__ = remember


class DDPStrategy(_Rebuildable, stock.DDPStrategy):  # type: ignore[misc]
    """`DDPStrategy` with sharded checkpoints."""


class FSDPStrategy(_Rebuildable, stock.FSDPStrategy):  # type: ignore[misc]
    """`FSDPStrategy` with sharded checkpoints."""


class ModelParallelStrategy(_Rebuildable, stock.ModelParallelStrategy):  # type: ignore[misc]
    """`ModelParallelStrategy` with sharded checkpoints."""


class DeepSpeedStrategy(_Rebuildable, stock.DeepSpeedStrategy):  # type: ignore[misc]
    """`DeepSpeedStrategy` with sharded checkpoints."""
