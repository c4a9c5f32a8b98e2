"""What our strategies have in common under Trainer and Fabric."""

import functools
from abc import ABC
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from lightning_ckpt.plugin import ShardedCheckpointIO, trusting
from sharded_ckpt import CheckpointNotFoundError, RankLostError
from sharded_ckpt.integration.checkpoints import HostCheckpoints, PathLike, saver, warn
from sharded_ckpt.integration.patching import shadowed
from sharded_ckpt.integration.resume import Resume
from sharded_ckpt.integration.state import (
    Model,
    StoredTensor,
    contains,
    frozen_names,
    is_module,
    is_sharded,
    require_supported,
)
from sharded_ckpt.integration.stock import StockFiles, stock_spelling

# Rank 0 waits this long for ranks that a script may have left out, and after an exception for ranks that may be stuck.
PATIENCE_SECONDS = 15.0


class PathOfAllRanks(str):
    """A path that every rank is removing, as when `ModelCheckpoint` does."""

    kept: list[str]  # the callback's others, newest first
    spared: list[str]  # of its earlier removals


# An instance can change its class only to one with the same layout, which for Lightning's strategies starts at ABC.
class Checkpointing(ABC):
    _checkpoint_io: Any
    _plugin: ShardedCheckpointIO | None = None  # has our options, while `checkpoint_io` is another library's
    # The Trainer or Fabric, within its `save_checkpoint` or `save`. Other callers get stock's methods.
    _saving_for: Any = None
    _host_for_this_save: HostCheckpoints | None = None
    _all_ranks_save = False  # known of `ModelCheckpoint`, and not of a script's own call

    @property
    def checkpoint_io(self) -> Any:
        if self._checkpoint_io is None:
            self._checkpoint_io = ShardedCheckpointIO()
        elif is_async(self._checkpoint_io) and not self._shards_the_model:
            return super().checkpoint_io  # type: ignore[misc]  # which completes the wrapper
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, plugin: Any) -> None:
        if isinstance(self._checkpoint_io, ShardedCheckpointIO):
            self._plugin = self._checkpoint_io
        self._checkpoint_io = plugin

    @property
    def _host_of_all_ranks(self) -> HostCheckpoints:
        if self._host_for_this_save is not None:
            return self._host_for_this_save
        if isinstance(self.checkpoint_io, ShardedCheckpointIO):
            return self.checkpoint_io._host
        self._plugin = self._plugin or ShardedCheckpointIO()
        return self._plugin._host

    @property
    def _host(self) -> HostCheckpoints:
        """A strategy for one process has nothing to do with a process group that another has left behind."""
        host = self._host_of_all_ranks
        return host.alone(self._is_a("SingleDevice", "DataParallel") and "process_group" not in host.given)

    @property
    def _shards_the_model(self) -> bool:
        return self._is_a("FSDP", "ModelParallel", "DeepSpeed")

    @property
    def _stock_writes_a_file(self) -> bool:
        is_sharded = getattr(self, "_state_dict_type", "") == "sharded" or getattr(
            self, "_save_distributed_checkpoint", False
        )
        return not (is_sharded or self._is_a("DeepSpeed"))

    @property
    def _is_portable(self) -> bool:
        return self._own_io_does("save_checkpoint") or self._host.options.is_portable(self._stock_writes_a_file)

    @property
    def _saves_as_stock(self) -> bool:
        return self._saving_for is None or (self._shards_the_model and self._own_io_does("save_checkpoint"))

    def _is_a(self, *kinds: str) -> bool:
        return any(each.__name__.removesuffix("Strategy") in kinds for each in type(self).__mro__ if package_of(each))

    def _own_io_does(self, method: str) -> bool:
        """Whether stock would call code in another library's `CheckpointIO` for this."""
        is_called = not self._shards_the_model if method == "load_checkpoint" else self._stock_writes_a_file
        return is_called and has_its_own(self.checkpoint_io, method)

    def _beneath_own_io(self, method: str, ours: Callable[..., Any]) -> AbstractContextManager[None]:
        """Within the block, that library's call of `super()` reaches us."""
        base = next((each for each in type(self.checkpoint_io).__mro__ if each.__name__ == "TorchCheckpointIO"), None)
        return nullcontext() if base is None else shadowed(base, **{method: staticmethod(ours)})

    def _resume_from(self, path: PathLike, weights_only: bool | None, entries: list[str] | None = None) -> Resume:
        host = self._host if self._shards_the_model else self._host.for_path_of_each_rank(path)
        try:
            return Resume(path, trusting(host, weights_only), entries)
        except CheckpointNotFoundError as error:
            raise CheckpointNotFoundError(f"Checkpoint file not found: {path}. {error}") from None  # as stock begins

    def _save(
        self, host: HostCheckpoints, path: PathLike, tree: Mapping[str, Any], replicas: Any, file: StockFiles | None
    ) -> None:
        if file is None or self._shards_the_model or self._all_ranks_save or contains(tree, is_sharded):
            host.save_over_stock(path, tree, replicas, stock_files=file, counts_non_finite=self._all_ranks_save)
            return
        try:
            host.save_over_stock(path, tree, replicas, stock_files=file, patience=PATIENCE_SECONDS)
        except RankLostError as error:
            if "did not arrive" not in str(error):
                raise
            if self.is_global_zero:  # type: ignore[attr-defined]
                warn(f"Not every rank saved {path} in time, so it has only rank 0's buffers and random streams.")
                host.alone().save_over_stock(path, tree, {}, stock_files=file)

    def _require_supported(self, module: nn.Module, optimizers: list[Any]) -> None:
        if not self._own_io_does("save_checkpoint"):
            require_supported([module], optimizers)

    def _frozen_to_leave_out(self, model: Model) -> list[str]:
        if not getattr(self, "exclude_frozen_parameters", False):
            return []
        return frozen_names(model)

    def _spelling(self, root: nn.Module, model: Model) -> Callable[[str], str]:
        """From our names for a module's weights to stock's."""
        if self._is_a("ModelParallel"):
            return str
        while (
            isinstance(root, nn.DataParallel | nn.parallel.DistributedDataParallel)
            or type(root).__name__ == "DeepSpeedEngine"
        ):
            root = root.module  # type: ignore[assignment]
        return stock_spelling(root, model)

    def remove_checkpoint(self, filepath: PathLike) -> None:
        if self._own_io_does("remove_checkpoint"):
            saver.after_commit(functools.partial(super().remove_checkpoint, str(filepath)))  # type: ignore[misc]
        elif isinstance(filepath, PathOfAllRanks):
            self._host.remove_unless_last_sound(str(filepath), filepath.kept, filepath.spared)
        else:  # stock lets a script call this on some ranks only, and then each caller clears its own disk
            self._host.alone().remove(filepath)


def save_with_ours(stock: Callable[..., None], host: Any, *args: Any, **kwargs: Any) -> None:
    """`Trainer.save_checkpoint` and `Fabric.save`."""
    with shadowed(host.strategy, _saving_for=host) if isinstance(host.strategy, Checkpointing) else nullcontext():
        stock(host, *args, **kwargs)


def has_its_own(plugin: Any, method: str) -> bool:
    if (plugin := innermost(plugin)) is None:
        return False
    is_stock = getattr(getattr(plugin, method), "__qualname__", "") == f"TorchCheckpointIO.{method}"
    return not is_stock and not isinstance(plugin, ShardedCheckpointIO)


def is_async(plugin: Any) -> bool:
    return type(plugin).__name__ == "AsyncCheckpointIO"


def innermost(plugin: Any) -> Any:
    """We take the place of stock's wrapper that saves on a thread."""
    return innermost(plugin.checkpoint_io) if is_async(plugin) else plugin


def package_of(kind: type | Callable[..., Any]) -> str:
    packages = ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric")
    return next((package for package in packages if kind.__module__.startswith(f"{package}.")), "")


def is_too_large_to_copy(entry: Any) -> bool:
    """Whether a stored entry is a module's, an optimizer's or sharded, and so is read only when it is used."""

    def is_large(node: Any) -> bool:
        is_sharded = isinstance(node, StoredTensor) and (len(node.boxes) > 1 or node.was_sharded)
        return is_sharded or is_module(node) or (isinstance(node, dict) and "param_groups" in node)

    return contains(entry, is_large)
