"""The parts of a Trainer's resume that no strategy method reaches."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import Any

from lightning_ckpt import data_order
from lightning_ckpt.trainer_strategy import STOCK_FILES, TrainerCheckpointing
from sharded_ckpt.folders import Begun
from sharded_ckpt.hosting.patching import shadowed, wrap
from sharded_ckpt.hosting.series import Series
from sharded_ckpt.notices import warn
from sharded_ckpt.storage.base import Folder


def attach(module: ModuleType) -> None:
    name = module.__name__.rpartition(".")[2]
    if name == "checkpoint_connector":
        wrap(module._CheckpointConnector, "_parse_ckpt_path", _parse_ckpt_path)
        wrap(module._CheckpointConnector, "resume_start", _resume_start)
        wrap(module._CheckpointConnector, "resume_end", _resume_end)
    elif name == "trainer":
        wrap(module.Trainer, "_run", _run)
    elif name == "call":
        wrap(module, "_interrupt", _interrupt)
    elif name == "signal_connector":
        wrap(module._SignalConnector, "_slurm_sigusr_handler_fn", _requeue)
    elif name == "training_epoch_loop":
        wrap(module._TrainingEpochLoop, "on_run_start", _start_epoch)
    elif name == "evaluation_loop":
        wrap(module._EvaluationLoop, "increment_progress_to_evaluation_end", _catch_up_on_validation)
        wrap(module._EvaluationLoop, "run", _catch_up_on_validation)
    else:
        wrap(module._FitLoop, "_load_combined_loader_states", _load_loader_states)


def is_on(trainer: Any) -> bool:
    return isinstance(trainer.strategy, TrainerCheckpointing)


class _Unresolved(str):
    """A `ckpt_path` that depends on what is on disk. Stock has each rank look for itself, before they can talk."""

    requested: str | None
    as_stock: Callable[[], Any]


def _parse_ckpt_path(stock: Callable[..., Any], connector: Any, state_fn: Any, ckpt_path: Any, **kwargs: Any) -> Any:
    module = sys.modules[type(connector).__module__]
    automatic = ckpt_path is None and (module.SLURMEnvironment.detect() or _exception_checkpoints(connector.trainer))
    if not is_on(connector.trainer) or not (automatic or ckpt_path in ("last", "hpc")):
        return stock(connector, state_fn, ckpt_path, **kwargs)
    unresolved = _Unresolved(ckpt_path or "last")
    unresolved.requested = ckpt_path
    unresolved.as_stock = lambda: stock(connector, state_fn, ckpt_path, **kwargs)
    return unresolved


def _resume_start(
    stock: Callable[..., None], connector: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any
) -> None:
    if isinstance(checkpoint_path, _Unresolved):
        checkpoint_path = _resolve(connector, checkpoint_path)
    stock(connector, checkpoint_path, *args, **kwargs)


def _resolve(connector: Any, path: _Unresolved) -> Any:
    trainer = connector.trainer
    on_slurm = sys.modules[type(connector).__module__].SLURMEnvironment.detect()
    if path.requested == "hpc" or (path.requested is None and on_slurm):
        found = _newest(trainer, [(trainer.default_root_dir, r"hpc_ckpt_([0-9]+)\.ckpt")])
        if found is not None:
            return found
    places = [(each.dirpath, re.escape(os.path.basename(each.ckpt_path))) for each in _exception_checkpoints(trainer)]
    if path.requested == "last" or (path.requested is None and places and trainer.state.fn == "fit"):
        places += [
            (each.dirpath, f"{each.CHECKPOINT_NAME_LAST}.*{re.escape(each.FILE_EXTENSION)}")
            for each in trainer.checkpoint_callbacks
            if hasattr(each, "_find_last_checkpoints")
        ]
        found = _newest(trainer, places)
        if found is None and trainer.is_global_zero:
            warn('ckpt_path="last" found no checkpoint, so none is loaded. ModelCheckpoint(save_last=True) writes one.')
        return found
    return path.as_stock()  # there is nothing on disk to disagree about


def _newest(trainer: Any, places: list[tuple[Any, str]]) -> str | None:
    patterns: dict[str, list[str]] = {}
    for folder, pattern in places:
        patterns.setdefault(os.fspath(folder), []).append(pattern)
    found: list[Begun] = []
    for folder, each in patterns.items():
        latest = Series(folder, "|".join(each), _is_stock).latest(trainer.strategy._host.given)
        found += [latest] if latest else []
    return max(found, key=lambda each: each.order).path if found else None


def _is_stock(path: Folder) -> bool:
    return path.kind() == "file" or any(re.fullmatch(STOCK_FILES.marker, name) for name in path.files())


def _exception_checkpoints(trainer: Any) -> list[Any]:
    return [
        each for each in trainer.callbacks if "OnExceptionCheckpoint" in (kind.__name__ for kind in type(each).__mro__)
    ]


def _resume_end(stock: Callable[[Any], None], connector: Any) -> None:
    if is_on(connector.trainer):
        connector.trainer.strategy._finish_resume(connector._loaded_checkpoint)
    stock(connector)


def _run(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if is_on(trainer):
        trainer.strategy._weights_only = kwargs.get("weights_only")
    return stock(trainer, *args, **kwargs)


def _interrupt(stock: Callable[..., None], trainer: Any, exception: BaseException) -> None:
    if not is_on(trainer):
        stock(trainer, exception)
        return
    with shadowed(trainer.strategy, _handling_exception=True):
        stock(trainer, exception)


def _order_of(loop: Any) -> data_order.DataOrder | None:
    """Set from a resume until its first batch."""
    return loop.trainer.strategy._data_order if is_on(loop.trainer) else None


def _load_loader_states(stock: Callable[[Any], None], loop: Any) -> None:
    if is_on(loop.trainer):
        data_order.track_shuffles(loop)
    if (order := _order_of(loop)) is not None:
        order.position_loaders(loop)
    stock(loop)


def _start_epoch(stock: Callable[[Any, Any], None], loop: Any, data_fetcher: Any) -> None:
    if (order := _order_of(loop)) is not None:
        order.start_epoch(loop, data_fetcher)
    stock(loop, data_fetcher)


def _catch_up_on_validation(stock: Callable[[Any], Any], loop: Any) -> Any:
    """What a resume does about validation before its first batch, an uninterrupted run would not have done."""
    with nullcontext() if _order_of(loop) is None else data_order.streams_kept():
        return stock(loop)


def _requeue(stock: Callable[..., None], connector: Any, *args: Any) -> None:
    """SLURM's signal. The job is killed as soon as this has saved."""
    with shadowed(connector.trainer.strategy, _handling_signal=True) if is_on(connector.trainer) else nullcontext():
        stock(connector, *args)
