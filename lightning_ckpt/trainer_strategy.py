"""The checkpoint methods of a Trainer's strategy. They are the same whatever the strategy does to the model."""

import functools
import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, cast

from torch import nn

from lightning_ckpt import fit_progress
from lightning_ckpt.fit_resume import FitResume
from lightning_ckpt.hooks_view import ViewOfAResume, ViewOfASave
from lightning_ckpt.plugin import is_on_the_web
from lightning_ckpt.safe_points import SafePoints
from lightning_ckpt.shared_strategy import PATIENCE_SECONDS, Checkpointing, is_too_large_to_copy
from lightning_ckpt.train_loaders import loaders_of
from lightning_ckpt.unfreezing import FrozenParts
from sharded_ckpt import CheckpointError
from sharded_ckpt.integration.checkpoints import HostCheckpoints, PathLike, SavePoint, saver, warn
from sharded_ckpt.integration.data import as_built
from sharded_ckpt.integration.resume import Resume
from sharded_ckpt.integration.state import (
    LiveState,
    Restore,
    access_to,
    as_module,
    contains,
    is_sharded,
    optimizer_by_name,
    unwrap,
    with_aliases,
    without_lazy,
)
from sharded_ckpt.integration.stock import StockFiles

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
    _safe_points: SafePoints | None = None  # if a signal or a timer may ask for a save
    _recovery: Any = None
    _has_sigterm = False  # which the other ranks may not know of yet
    _requeued_at = float("-inf")
    _requeue: Callable[[], None] | None = None  # set from SLURM's signal until its save
    _frozen_parts: FrozenParts | None = None  # outlives `fit`, for a save after it
    _takes_batches_itself = False  # `training_step` is given the iterator
    # Between Lightning's calls that make up one save or one resume.
    _live: LiveState | None = None
    _view: ViewOfASave | None = None
    _resume: Resume | None = None
    _stock_view = ViewOfAResume(str)
    _saving_callback: Any = None
    _streams_before_validation: Any = None  # for a save in the middle of one, which a resume repeats
    # From a resume's start to the end of its first epoch.
    _fit_resume: FitResume | None = None
    _resumes_from: Any = None  # the path, until it is opened

    def _start_run(self, path: Any, weights_only: bool | None) -> None:
        self._resumes_from, self._weights_only, self._exception_was_handled = path, weights_only, False
        self._has_sigterm = False

    @property
    def _handling_exception(self) -> bool:
        """True while Lightning calls the callbacks' `on_exception`, which comes just before the strategy's."""
        trainer = getattr(self.lightning_module, "_trainer", None)
        return trainer is not None and trainer.interrupted and not self._exception_was_handled

    def on_exception(self, exception: BaseException) -> None:
        self._exception_was_handled = True
        super().on_exception(exception)  # type: ignore[misc]

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._saves_as_stock:
            return cast(dict[str, Any], super().lightning_module_state_dict())  # type: ignore[misc]
        live = self._live = LiveState({"state_dict": self.model})
        weights: dict[str, Any] = live.capture()["state_dict"]
        for name in self._frozen_to_leave_out(model := live.models["state_dict",]):
            weights.pop(name, None)
        self._view = None
        if self._is_portable:
            spell, through_model = self._spelling(self.lightning_module, model), self._is_a("FSDP", "ModelParallel")
            self._view = ViewOfASave(live, spell, through_model=through_model)
        return weights if self._view is None else self._view.weights(weights)

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        needs_gathering = hasattr(optimizer, "consolidate_state_dict") and self._own_io_does("save_checkpoint")
        if self._saves_as_stock or needs_gathering:
            return cast(dict[str, Any], super().optimizer_state(optimizer))  # type: ignore[misc]
        live = self._live or LiveState({"state_dict": self.model})
        state: dict[str, Any] = live.capture_object(("optimizer_states",), optimizer)
        return state if self._view is None else self._view.optimizer(optimizer, state)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: Any = None) -> None:
        as_stock = functools.partial(super().save_checkpoint, checkpoint, filepath, storage_options=storage_options)  # type: ignore[misc]
        if self._saves_as_stock:
            as_stock()
            return
        live, view, self._live, self._view = self._live, self._view, None, None
        if view is None and self._is_portable:  # a subclass has its own `lightning_module_state_dict`
            view = ViewOfASave(LiveState({}), str, through_model=False)
        if not self._own_io_does("save_checkpoint"):
            host = self._host_of_all_ranks if contains(checkpoint, is_sharded) else self._host
            self._store(host, view, live.replicas if live else {}, checkpoint, filepath, storage_options)
            return
        # It may go on to copy or upload the file, and stock calls it on rank 0 alone.
        host = self._host.alone().with_options(async_save=False)
        with self._beneath_own_io("save_checkpoint", functools.partial(self._store, host, view, {})):
            as_stock()

    def _store(
        self,
        host: HostCheckpoints,
        view: ViewOfASave | None,
        replicas: Any,
        checkpoint: dict[str, Any],
        path: PathLike,
        storage_options: Any = None,
    ) -> None:
        tree, file = (dict(checkpoint), None) if view is None else view.stored(checkpoint)
        if isinstance(tree.get("state_dict"), Mapping):
            tree["state_dict"] = as_module(tree["state_dict"])  # a hook may have built a new dict
        if "optimizer_states" in tree:
            tree = fit_progress.capture(self._saving_for) | tree
        host = host.with_options(storage_options=storage_options)
        if self._weights_only is False:
            host = host.with_options(weights_only=False)
        if self._handling_exception and self._resume is not None:
            warn(f"{path} was not saved, because the exception interrupted a resume.")
        elif self._handling_exception:
            patience = min(host.options.timeout, PATIENCE_SECONDS)
            try:
                self._save_interrupted(host.with_options(timeout=patience), path, tree, replicas, file)
            except CheckpointError as error:  # the exception that the user sees must be the original one
                warn(f"The checkpoint on exception was not saved. {error}")
        else:
            if re.fullmatch(REQUEUE_FILE, os.path.basename(path)):
                host = host.with_options(async_save=False)  # the job is killed as soon as this returns
            self._save(host, path, tree, replicas, file)

    def _save_interrupted(
        self, host: HostCheckpoints, path: PathLike, tree: dict[str, Any], replicas: Any, file: StockFiles | None
    ) -> None:
        """The job is about to end, and the ranks may have been stopped on either side of an optimizer step."""
        host = host.with_options(async_save=False)
        if contains(tree, is_sharded) or any(hasattr(each, "consolidate_state_dict") for each in self.optimizers):
            host.save_over_stock(path, tree, replicas, stock_files=file)
            return
        # One rank's state is of one step, so as on stock it is rank 0's that is saved.
        own = {key: tree[key] for key in (fit_progress.RANDOM, fit_progress.PROGRESS) if key in tree}
        try:
            host.save_over_stock(path, tree if self._saving_for.is_global_zero else own, {}, stock_files=file)
        except CheckpointError:  # the others did not come, and this rank has it all
            host.alone().save_over_stock(path, tree, {}, stock_files=file)

    def load_checkpoint(self, checkpoint_path: PathLike, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if not is_on_the_web(checkpoint_path) and not self._own_io_does("load_checkpoint"):
            return self._open(checkpoint_path, None, *args, **kwargs)
        with nullcontext() if is_on_the_web(checkpoint_path) else self._beneath_own_io("load_checkpoint", self._open):
            return cast(dict[str, Any], super().load_checkpoint(checkpoint_path, *args, **kwargs))  # type: ignore[misc]

    def _open(self, path: PathLike, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        # Lightning drops `fit(weights_only=...)` for strategies that restore after set-up.
        resume = self._resume = self._resume_from(path, self._weights_only if weights_only is None else weights_only)
        if resume.rank == 0:
            self._host.files.warn_if_saved_over(self._host.folder(path))
        tree = self._as_lightning_checkpoint(resume.tree, path)
        ours = fit_progress.take_entries(tree, self._host)
        starts_a_run, self._resumes_from = bool(self._resumes_from), None  # the Tuner also loads in the middle of one
        if is_too_large_to_copy(tree.get("callbacks")):
            tree["callbacks"] = self._resharded_callbacks(resume, tree["callbacks"])
        module = self.lightning_module
        if ours and starts_a_run and module.trainer.state.fn == "fit":
            self._fit_resume = FitResume(module.trainer, resume.for_hooks(ours, ()), self._host)
        self._stock_view = ViewOfAResume(str if module is None else self._spelling(module, unwrap(self.model)))
        tree = self._stock_view.shown(tree) if resume.is_portable else tree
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
        live, weights = LiveState({"state_dict": self.model}), self._stored_weights(checkpoint)
        frozen = {f"state_dict.{name}" for name in self._frozen_to_leave_out(live.models["state_dict",])}
        self._resume.restore(live, {"state_dict": weights}, strict=strict, left_out=frozen)

    def _stored_weights(self, checkpoint: Mapping[str, Any]) -> Any:
        return self._stock_view.names.plain(without_lazy(checkpoint["state_dict"]))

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
            as_stored = self._stored_weights(checkpoint)
            weights = [plan.rename_keys(("state_dict",), as_stored)]
            # An empty list is how people ask Lightning for fresh optimizers.
            for index, (each, state) in enumerate(zip(self.optimizers, stored, strict=False)):
                access = access_to(each)
                if access is None:
                    restore.plan_object(("optimizer_states", index), each, state)
                    continue
                state = self._stock_view.named(index, state, lambda name: live.names.has(plan.renamed(name)))
                state = optimizer_by_name(state, access, live, [as_stored], self._resume.options.rename)
                restore.plan_optimizer(("optimizer_states", index), access, state, weights)
        if 0 < len(stored) < len(self.optimizers):
            warn(f"The checkpoint has {len(stored)} of the {len(self.optimizers)} optimizers; the rest start afresh.")
        if self._fit_resume is not None:
            self._fit_resume.schedulers_as_built = [as_built(each.scheduler) for each in self.lr_scheduler_configs]
        for index, config in enumerate(self.lr_scheduler_configs[: len(checkpoint.get("lr_schedulers", ()))]):
            states = checkpoint["lr_schedulers"]
            states[index] = restore.in_live_group_order(config.scheduler, states[index])

    def _finish_resume(self) -> None:
        resume, self._resume, self._stock_view = self._resume, None, ViewOfAResume(str)
        if resume is None:
            return
        notes: list[str] = []
        if self._fit_resume is not None and not self._fit_resume.settle_counters():
            self._leave_the_loops_to_stock()
        elif self._fit_resume is not None and resume.is_resized:
            self.lightning_module.trainer.fit_loop.setup_data()
            notes = self._fit_resume.change_of_batch()
        trainer = getattr(self.lightning_module, "_trainer", None)
        if self._fit_resume is None and trainer is not None and trainer.fit_loop._combined_loader_states_to_load:
            # `estimated_stepping_batches` sets the loaders up early, and stock then never gives them their state.
            trainer.fit_loop._combined_loader = None
        resume.finish(notes)

    def _leave_the_loops_to_stock(self) -> None:
        fit_loop = self.lightning_module.trainer.fit_loop
        if self._fit_resume is not None:
            self._fit_resume.close()
        self._fit_resume = None
        if getattr(loaders_of(fit_loop._combined_loader), "is_held", False):
            fit_loop._combined_loader = None

    def on_train_start(self) -> None:
        super().on_train_start()  # type: ignore[misc]
        if will_requeue(trainer := self.lightning_module.trainer) or self._host.options.saves_by_itself:
            self._safe_points = SafePoints(trainer)
        if will_requeue(trainer):
            self._save_point = SavePoint(self._host.given)
        if trainer.checkpoint_callbacks:
            self._require_supported(self.model, self.optimizers)
        self._frozen_parts = FrozenParts(self.lightning_module)
        self._takes_batches_itself = type(trainer.fit_loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher"
        if self._fit_resume is not None and self._fit_resume.is_ready_to_train:
            self._fit_resume.start_training()
        else:  # if there is one, a Tuner's callback has begun a fit of its own
            self._leave_the_loops_to_stock()

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> Any:
        if self._safe_points is not None:
            self._safe_points.start_batch()
        return super().on_train_batch_start(*args, **kwargs)  # type: ignore[misc]

    def on_train_end(self) -> None:
        super().on_train_end()  # type: ignore[misc]
        if self._frozen_parts is not None:
            self._frozen_parts.update({})
        requeue = self._requeue  # of a signal that came too late for the last batch
        if self._save_point is not None and self._host.decide("requeue the job", requeue is not None, all) and requeue:
            requeue()
        self.lightning_module.trainer._signal_connector.received_sigterm |= self._has_sigterm

    def teardown(self) -> None:
        if self._fit_resume is not None:
            self._fit_resume.close()
        if self._safe_points is not None:
            self._safe_points.close()
        self._stock_view, self._safe_points = ViewOfAResume(str), None
        self._resume = self._live = self._view = self._fit_resume = self._save_point = self._requeue = None
        try:
            if not getattr(getattr(self.lightning_module, "_trainer", None), "interrupted", False):
                saver.settle()
                saver.release_memory()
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
