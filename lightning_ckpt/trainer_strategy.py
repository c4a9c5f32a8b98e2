"""The checkpoint methods of a Trainer's strategy. They are the same whatever the strategy does to the model."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from lightning_ckpt import data_order
from lightning_ckpt.plugin import trusting
from lightning_ckpt.shared_strategy import Checkpointing, is_too_large_to_copy
from sharded_ckpt import CheckpointError
from sharded_ckpt.integration.checkpoints import HostCheckpoints, PathLike, SavePoint, saver, warn
from sharded_ckpt.integration.resume import Resume
from sharded_ckpt.integration.state import (
    LiveState,
    Restore,
    access_to,
    as_module,
    contains,
    is_sharded,
    optimizer_by_name,
    with_aliases,
    without_lazy,
)

# After an exception the other ranks may be stuck in a collective, and the user is waiting to see the error.
_TIMEOUT_AFTER_EXCEPTION = 15.0
REQUEUE_FILE = r"hpc_ckpt_([0-9]+)\.ckpt"


class TrainerCheckpointing(Checkpointing):
    model: nn.Module
    lightning_module: Any
    optimizers: list[Any]
    lr_scheduler_configs: list[Any]

    # For one call of `fit`, `validate`, `test` or `predict`.
    _weights_only: bool | None = None
    _exception_was_handled = False
    _save_point: SavePoint | None = None
    _requeue: Callable[[], None] | None = None  # set from SLURM's signal until its save
    # Between Lightning's calls that make up one save or one resume.
    _live: LiveState | None = None
    _resume: Resume | None = None
    _data_order: data_order.DataOrder | None = None

    def _start_run(self, weights_only: bool | None) -> None:
        self._weights_only, self._exception_was_handled = weights_only, False

    @property
    def _handling_exception(self) -> bool:
        """True while Lightning calls the callbacks' `on_exception`, which comes just before the strategy's."""
        trainer = getattr(self.lightning_module, "_trainer", None)
        return trainer is not None and trainer.interrupted and not self._exception_was_handled

    def on_exception(self, exception: BaseException) -> None:
        self._exception_was_handled = True
        super().on_exception(exception)  # type: ignore[misc]

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._live = LiveState({"state_dict": self.model})
        weights: dict[str, Any] = self._live.capture()["state_dict"]
        return weights

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        live = self._live or LiveState({"state_dict": self.model})
        state: dict[str, Any] = live.capture_object(("optimizer_states",), optimizer)
        return state

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: Any = None) -> None:
        replicas, self._live = self._live.replicas if self._live else {}, None
        tree = dict(checkpoint)
        if isinstance(tree.get("state_dict"), Mapping):
            tree["state_dict"] = as_module(tree["state_dict"])  # a hook may have built a new dict
        if "optimizer_states" in tree:
            tree = data_order.capture(self.lightning_module.trainer.fit_loop) | tree
        host = self._host.with_options(storage_options=storage_options)
        if self._weights_only is False:
            host = host.with_options(weights_only=False)
        if self._handling_exception and self._resume is not None:
            warn(f"{filepath} was not saved, because the exception interrupted a resume.")
        elif self._handling_exception:
            patience = min(host.options.timeout, _TIMEOUT_AFTER_EXCEPTION)
            try:
                self._save_interrupted(host.with_options(timeout=patience), filepath, tree, replicas)
            except CheckpointError as error:  # the exception that the user sees must be the original one
                warn(f"The checkpoint on exception was not saved. {error}")
        else:
            if re.fullmatch(REQUEUE_FILE, os.path.basename(filepath)):
                host = host.with_options(async_save=False)  # the job is killed as soon as this returns
            host.save_over_stock(filepath, tree, replicas)

    def _save_interrupted(self, host: HostCheckpoints, path: PathLike, tree: dict[str, Any], replicas: Any) -> None:
        """The job is about to end, and the ranks may have been stopped on either side of an optimizer step."""
        host = host.with_options(async_save=False)
        if contains(tree, is_sharded) or any(hasattr(each, "consolidate_state_dict") for each in self.optimizers):
            host.save(path, tree, replicas, replaces_file=True)
            return
        # One rank's state is of one step, so as on stock it is rank 0's that is saved.
        own = {key: tree[key] for key in (data_order.RANDOM, data_order.SHUFFLES) if key in tree}
        try:
            host.save(path, tree if self.lightning_module.trainer.is_global_zero else own, {}, replaces_file=True)
        except CheckpointError:  # the others did not come, and this rank has it all
            host.alone().save(path, tree, {}, replaces_file=True)

    def load_checkpoint(self, checkpoint_path: PathLike, weights_only: bool | None = None) -> dict[str, Any]:
        # Lightning drops `fit(weights_only=...)` for strategies that restore after set-up.
        given = trusting(self._host, self._weights_only if weights_only is None else weights_only)
        resume = self._resume = Resume(checkpoint_path, given)
        if resume.rank == 0:
            self._host.files.warn_if_saved_over(self._host.folder(checkpoint_path))
        tree = self._as_lightning_checkpoint(resume.tree, checkpoint_path)
        if is_too_large_to_copy(tree.get("callbacks")):
            tree["callbacks"] = self._resharded_callbacks(resume, tree["callbacks"])
        deferred = [key for key, entry in tree.items() if key == "state_dict" or is_too_large_to_copy(entry)]
        return resume.for_hooks(tree, deferred)

    def _as_lightning_checkpoint(self, tree: dict[Any, Any], path: PathLike) -> dict[str, Any]:
        """A bare loop's or Accelerate's checkpoint brings its weights, optimizers and schedulers."""
        if "pytorch-lightning_version" in tree:
            return dict(tree)
        tree = with_aliases(tree, ("state_dict", "optimizer_states", "lr_schedulers"))
        if "state_dict" not in tree:
            raise CheckpointError(f"{path} has no `state_dict` or `model` entry, only {list(tree)}. Check the path.")
        package = next(base for base in type(self.lightning_module).__mro__ if base.__name__ == "LightningModule")
        version = sys.modules[package.__module__.removesuffix(".core.module")].__version__
        return {"lr_schedulers": [], **tree, "pytorch-lightning_version": version}

    def _resharded_callbacks(self, resume: Resume, stored: dict[str, Any]) -> dict[str, Any]:
        """A callback that keeps sharded tensors gets them back sharded as its own are now."""
        callbacks = self.lightning_module.trainer.callbacks
        receivers = {
            each.state_key: _Receiver(each) for each in callbacks if is_too_large_to_copy(stored.get(each.state_key))
        }
        resume.restore(LiveState(receivers), stored)
        return stored | {key: receiver.state for key, receiver in receivers.items()}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._resume is None:
            super().load_model_state_dict(checkpoint, strict=strict)  # type: ignore[misc]
            return
        weights = {"state_dict": without_lazy(checkpoint["state_dict"])}
        self._resume.restore(LiveState({"state_dict": self.model}), weights, strict=strict)

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def load_optimizer_state_dict(self, checkpoint: dict[str, Any]) -> None:
        if self._resume is None:
            super().load_optimizer_state_dict(checkpoint)  # type: ignore[misc]
            return
        stored = without_lazy(checkpoint["optimizer_states"])
        with self._resume.planning() as plan:
            live = LiveState({"state_dict": self.model})
            restore = Restore(live, plan)
            as_stored = without_lazy(checkpoint["state_dict"])
            weights = [plan.rename_keys(("state_dict",), as_stored)]
            # An empty list is how people ask Lightning for fresh optimizers.
            for index, (each, state) in enumerate(zip(self.optimizers, stored, strict=False)):
                access = access_to(each)
                if access is None:
                    restore.plan_object(("optimizer_states", index), each, state)
                    continue
                state = optimizer_by_name(state, access, live, [as_stored], self._resume.options.rename)
                restore.plan_optimizer(("optimizer_states", index), access, state, weights)
        if 0 < len(stored) < len(self.optimizers):
            warn(f"The checkpoint has {len(stored)} of the {len(self.optimizers)} optimizers; the rest start afresh.")
        for index, config in enumerate(self.lr_scheduler_configs[: len(checkpoint.get("lr_schedulers", ()))]):
            states = checkpoint["lr_schedulers"]
            states[index] = restore.in_live_group_order(config.scheduler, states[index])

    def _finish_resume(self, checkpoint: dict[str, Any]) -> None:
        resume, self._resume = self._resume, None
        if resume is None:
            return
        trainer = self.lightning_module.trainer
        if trainer.state.fn == "fit":
            self._data_order = data_order.DataOrder(checkpoint, trainer.fit_loop)
        resume.finish()

    def on_train_start(self) -> None:
        super().on_train_start()  # type: ignore[misc]
        if will_requeue(trainer := self.lightning_module.trainer):
            self._save_point = SavePoint(self._host.given)
        if self._data_order is not None:
            self._data_order.start_training(trainer.fit_loop)

    def on_train_end(self) -> None:
        super().on_train_end()  # type: ignore[misc]
        requeue = self._requeue  # of a signal that came too late for the last batch
        if self._save_point is not None and self._host.decide("requeue the job", requeue is not None, all) and requeue:
            requeue()

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        super().on_train_batch_start(*args, **kwargs)  # type: ignore[misc]
        self._data_order = None

    def teardown(self) -> None:
        self._resume = self._live = self._data_order = self._save_point = self._requeue = None
        try:
            if self.lightning_module is None or not self.lightning_module.trainer.interrupted:
                saver.settle()
            elif (error := saver.collect_error()) is not None:
                warn(str(error))  # the exception that stopped the run is the one to raise
        finally:
            super().teardown()  # type: ignore[misc]

    # While an exception is handled, the other ranks may never join a collective.

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self._handling_exception:
            super().barrier(*args, **kwargs)  # type: ignore[misc]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision if self._handling_exception else bool(super().reduce_boolean_decision(decision, all))  # type: ignore[misc]


def is_on(trainer: Any) -> bool:
    return isinstance(trainer.strategy, TrainerCheckpointing)


def will_requeue(trainer: Any) -> bool:
    return bool(getattr(trainer._accelerator_connector.cluster_environment, "auto_requeue", False))


class _Receiver:
    """Lends a callback's layout to a load, and leaves it to Lightning to hand the callback its state."""

    def __init__(self, callback: Any) -> None:
        self.state_dict = callback.state_dict
        self.state: Any = None

    def load_state_dict(self, state: Any) -> None:
        self.state = state
