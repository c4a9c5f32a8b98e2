"""Gives a stock strategy our checkpointing when its Trainer or Fabric is switched on.

A `CheckpointIO` alone cannot do the job: sharded strategies never call one, and DDP calls it on rank 0 only.
"""

import functools
import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

from lightning_ckpt.fabric_strategy import FabricCheckpointing
from lightning_ckpt.plugin import ShardedCheckpointIO, with_default_trust
from lightning_ckpt.shared_strategy import Checkpointing, has_its_own, innermost, is_async, package_of
from lightning_ckpt.trainer_strategy import TrainerCheckpointing
from sharded_ckpt import CheckpointError
from sharded_ckpt.integration import switches
from sharded_ckpt.integration.versions import attachment_error, require_version

_SUPPORTED = ("SingleDevice", "DDP", "DataParallel", "FSDP", "ModelParallel", "DeepSpeed")


def check_config(stock: Callable[..., None], connector: Any, *, strategy: Any, **kwargs: Any) -> None:
    """`lightning_ckpt.strategies` has to pick one namespace, and the Trainer may be of the other."""
    package = package_of(type(connector))
    if hasattr(strategy, "_arguments") and package_of(_stock_class(type(strategy))) != package:
        twin = getattr(importlib.import_module(f"{package}.strategies"), _stock_class(type(strategy)).__name__)
        if type(strategy).__module__ == "lightning_ckpt.strategies":
            strategy = checkpointing_class(twin)(*strategy._arguments[0], **strategy._arguments[1])
    stock(connector, strategy=strategy, **kwargs)


def init_strategy(stock: Callable[[Any], None], connector: Any) -> None:
    strategy = connector.strategy
    given = connector.checkpoint_io or getattr(strategy, "_checkpoint_io", None)
    plugin = _plugin_for(given, isinstance(strategy, Checkpointing))
    if plugin is not None:
        version = sys.modules[package_of(type(connector))].__version__
        require_version("lightning", version)
        plugin._host = with_default_trust(plugin._host, version)
        if not isinstance(strategy, Checkpointing):
            strategy.__class__ = checkpointing_class(strategy.__class__)
        _require_overridden_methods(type(strategy), version)
        strategy._plugin, strategy._checkpoint_io = plugin, given or plugin
        connector.checkpoint_io = strategy._checkpoint_io
    stock(connector)


def _require_overridden_methods(kind: type, version: str) -> None:
    """If Lightning renamed one, it would run its own in place of ours."""
    stock = _stock_class(kind)
    ours = TrainerCheckpointing if issubclass(kind, TrainerCheckpointing) else FabricCheckpointing
    for name in (*vars(ours), *vars(Checkpointing)):
        if (
            not name.startswith("_")
            and not hasattr(stock, name)
            and (name, ours) != ("remove_checkpoint", FabricCheckpointing)
        ):
            raise attachment_error("lightning", version, f"{stock.__module__}.{stock.__name__}.{name} is missing")


def _plugin_for(given: Any, is_our_strategy: bool) -> ShardedCheckpointIO | None:
    """None if we are not switched on."""
    inner = innermost(given)
    if not (isinstance(inner, ShardedCheckpointIO) or is_our_strategy or switches.from_environment() is not None):
        return None
    plugin = inner if isinstance(inner, ShardedCheckpointIO) else ShardedCheckpointIO()
    if is_async(given):
        plugin._host = plugin._host.with_options(async_save=True)
    if plugin._host.options.portable is False and has_its_own(given, "save_checkpoint"):
        raise CheckpointError(
            f"portable=False asks for a sharded folder, but the checkpoint plugin {type(inner).__name__} writes the "
            "checkpoints in its own way. Remove that plugin, or that option."
        )
    return plugin


@functools.cache
def checkpointing_class(kind: type) -> type:
    """The strategy with our methods just above the stock ones, so that a user's own overrides still run first."""
    stock = _stock_class(kind)
    if kind is not stock:
        bases: tuple[type, ...] = (kind, checkpointing_class(stock))
    else:
        bases = (FabricCheckpointing if "fabric" in package_of(stock) else TrainerCheckpointing, stock)
    made = types.new_class(kind.__name__, bases)
    made.__module__ = kind.__module__
    made.__reduce_ex__ = lambda self, protocol: (_revive, (kind,), self.__getstate__())  # type: ignore[assignment, misc]
    return made


def _revive(kind: type) -> object:
    """`ddp_spawn` pickles the strategy, whose class no module holds."""
    return object.__new__(checkpointing_class(kind))


def _stock_class(kind: type) -> type:
    stock = next(base for base in kind.__mro__ if package_of(base) and not issubclass(base, Checkpointing))
    if stock.__name__.removesuffix("Strategy") not in _SUPPORTED:
        raise CheckpointError(
            f"sharded-ckpt is switched on, but does not support {kind.__name__}. Use a single device, or the DDP, "
            "FSDP, ModelParallel or DeepSpeed strategy, or switch it off."
        )
    return stock
