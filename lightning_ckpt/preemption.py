"""`auto_resume`, `save_on_signal` and the local tier under a Trainer, and the check before it trains."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

from lightning_ckpt.loggers import has_a_version_for_each_launch
from lightning_ckpt.trainer_strategy import REQUEUE_FILE, is_on
from sharded_ckpt import CheckpointError
from sharded_ckpt.integration.checkpoints import REPLACEMENT_SUFFIX, HostCheckpoints, Listed, Status
from sharded_ckpt.integration.patching import shadowed
from sharded_ckpt.integration.recovery import Recovery

_SIGNAL_FILE = r"signal-step=([0-9]+)\.ckpt"
_VERSION = r"version_[0-9]+"


class FitRecovery:
    """Lives for one call of `fit`. It is made before Lightning chooses the callbacks' folders."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        follows_logger = not any(getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks)
        self._has_new_folder = (
            follows_logger and bool(trainer.loggers) and has_a_version_for_each_launch(trainer.logger)
        )
        self.is_training = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A hook may copy the trainer. The copy takes no part in this run."""
        return type(None), ()

    @functools.cached_property
    def recovery(self) -> Recovery:
        first = next(iter(self._folders()), os.path.join(self._trainer.default_root_dir, "checkpoints"))
        if not self._has_new_folder:
            return Recovery(self._host, first)
        if not re.fullmatch(_VERSION, os.path.basename(version := os.path.dirname(first))) and self._folders():
            raise CheckpointError(
                f"The logger may choose another folder than {first} at each launch, where a restart would not find "
                "this run. Pass ModelCheckpoint(dirpath=...)."
            )
        return Recovery(self._host, f"{os.path.dirname(version)}/checkpoints" if self._folders() else first)

    def newest(self) -> str | None:
        host, home = self._host, self.recovery.folder
        folders = [home, *self._folders()]
        if self._has_new_folder and self._folders():
            versions = host.catalogue(parent := os.path.dirname(home), _VERSION)
            folders += [f"{parent}/{each.name}/checkpoints" for each in versions]
        endings = {".ckpt", *(getattr(each, "FILE_EXTENSION", ".ckpt") for each in self._trainer.checkpoint_callbacks)}
        pattern = f".*(?:{'|'.join(map(re.escape, endings))})(?:{re.escape(REPLACEMENT_SUFFIX)})?"
        # A name that has a metric such as val/loss in it makes a subfolder.
        deeper = [each.path for each in host.catalogue(home, ".*") if each.state is Status.NONE]
        found = [each for folder in dict.fromkeys(folders + deeper) for each in host.catalogue(folder, pattern)]
        found += host.catalogue(self._trainer.default_root_dir, rf"{REQUEUE_FILE}|on_exception\.ckpt")
        for each in found:
            if each.state is Status.UNFINISHED:
                host.remove(each.path)  # or `ModelCheckpoint` would find the name taken
        found.sort(key=lambda each: (not each.saved_at, each.saved_at), reverse=True)
        newest = self.recovery.newest(found, _has_training_state)
        return None if newest is None else newest.path

    def at_batch_end(self) -> None:
        points = self._trainer.strategy._safe_points
        if self.is_training and points is not None and points.is_here():
            self.recovery.step(self._trainer.global_step, self.save, self._save_locally, points.position)

    def save(self) -> None:
        name = f"signal-step={self._trainer.global_step}.ckpt"
        self._save_with(self._host.with_options(async_save=False), f"{self.recovery.folder}/{name}")
        self._host.rotate(self.recovery.folder, _SIGNAL_FILE, 1, [name])

    def close(self) -> None:
        if "recovery" in vars(self):
            self.recovery.close()

    @property
    def _host(self) -> HostCheckpoints:
        host: HostCheckpoints = self._trainer.strategy._host
        return host

    def _save_locally(self, host: HostCheckpoints, path: str) -> None:
        with shadowed(self._trainer.strategy, _own_io_does=lambda method: False):
            self._save_with(host, path)

    def _save_with(self, host: HostCheckpoints, path: str) -> None:
        with shadowed(self._trainer.strategy, _host_for_this_save=host, _all_ranks_save=True):
            self._trainer.save_checkpoint(path)

    def _folders(self) -> list[str]:
        return [str(each.dirpath) for each in self._trainer.checkpoint_callbacks if getattr(each, "dirpath", None)]


def is_wanted(trainer: Any) -> bool:
    options, is_tuning = (
        trainer.strategy._host.options,
        any(getattr(each, "_early_exit", False) for each in trainer.callbacks),
    )
    return trainer.state.fn == "fit" and (options.auto_resume or options.saves_by_itself) and not is_tuning


def run_stage(stock: Callable[[Any], Any], trainer: Any) -> Any:
    if not is_on(trainer) or trainer.state.fn != "fit":
        return stock(trainer)
    _check_setup(trainer)
    if (ours := trainer.strategy._recovery) is None or not trainer.strategy._host.options.saves_by_itself:
        return stock(trainer)
    ours.recovery.start()
    with shadowed(ours, is_training=True):
        result = stock(trainer)
    ours.recovery.finish(ours.save)
    return result


def batch_end(stock: Callable[[Any], None], connector: Any) -> None:
    """It follows the hooks of the callbacks and of the module, in training and in validation."""
    stock(connector)
    if is_on(connector.trainer) and (ours := connector.trainer.strategy._recovery) is not None:
        ours.at_batch_end()


def _check_setup(trainer: Any) -> None:
    strategy = trainer.strategy
    saving = [
        each for each in trainer.checkpoint_callbacks if getattr(each, "save_top_k", 0) or getattr(each, "save_last", 0)
    ]
    if strategy._own_io_does("save_checkpoint") or trainer.fast_dev_run:
        return
    for folder in dict.fromkeys(each.dirpath for each in saving if each.dirpath):
        streams = strategy._shards_the_model and strategy._is_portable
        strategy._host.check_setup(folder, all_write=not strategy._is_portable, streams_to_rank_0=streams)


def _has_training_state(listed: Listed) -> bool:
    return listed.opened is not None and "optimizer_states" in listed.opened.source.entries()
