"""The parts of a Trainer's resume that no strategy method reaches."""

import functools
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from lightning_ckpt import preemption
from lightning_ckpt.shared_strategy import package_of
from lightning_ckpt.trainer_strategy import REQUEUE_FILE, is_on
from sharded_ckpt.integration.checkpoints import REPLACEMENT_SUFFIX, HostCheckpoints, Status, warn

# A kill may come between a save's commit and its taking the place of a file.
_OR_ITS_REPLACEMENT = f"(?:{re.escape(REPLACEMENT_SUFFIX)})?"
_NEWEST = "newest"
_NO_LAST = (
    'ckpt_path="last" found no checkpoint. No checkpoint will be loaded. ModelCheckpoint(save_last=True) writes one.'
)


class _Unresolved(str):
    """A `ckpt_path` that depends on what is on disk. Stock has each rank look for itself, before they can talk."""

    requested: str | None
    look_up: Callable[[], Any]  # once the ranks can talk


def parse_ckpt_path(stock: Callable[..., Any], connector: Any, state_fn: Any, ckpt_path: Any, **kwargs: Any) -> Any:
    module = sys.modules[type(connector).__module__]
    automatic = ckpt_path is None and (module.SLURMEnvironment.detect() or _exception_checkpoints(connector.trainer))
    if is_on(trainer := connector.trainer) and preemption.is_wanted(trainer):
        trainer.strategy._recovery = preemption.FitRecovery(trainer)
        # A second `fit` of one Trainer goes on from its live state, as on stock.
        is_new = trainer.global_step == 0 and not connector._user_managed
        if ckpt_path is None and is_new and trainer.strategy._host.options.auto_resume:
            unresolved = _Unresolved("the newest checkpoint")
            unresolved.requested, unresolved.look_up = _NEWEST, functools.cache(trainer.strategy._recovery.newest)
            return unresolved
    if not is_on(connector.trainer) or not (automatic or ckpt_path in ("last", "hpc")):
        return stock(connector, state_fn, ckpt_path, **kwargs)
    unresolved = _Unresolved(ckpt_path or "last")
    unresolved.requested = ckpt_path
    unresolved.look_up = lambda: stock(connector, state_fn, ckpt_path, **kwargs)
    return unresolved


def resume_start(
    stock: Callable[..., None], connector: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any
) -> None:
    if isinstance(checkpoint_path, _Unresolved):
        checkpoint_path = _resolve(connector, checkpoint_path)
    stock(connector, checkpoint_path, *args, **kwargs)


def _resolve(connector: Any, path: _Unresolved) -> Any:
    if path.requested == _NEWEST:
        return path.look_up()
    trainer = connector.trainer
    host: HostCheckpoints = trainer.strategy._host
    on_slurm = sys.modules[type(connector).__module__].SLURMEnvironment.detect()
    if path.requested == "hpc" or (path.requested is None and on_slurm):
        catalogue = host.catalogue(trainer.default_root_dir, f"{REQUEUE_FILE}{_OR_ITS_REPLACEMENT}")
        if (requeued := host.latest(catalogue)) is not None:
            return requeued.path
        if catalogue and not _exception_checkpoints(trainer):
            return None  # stock would choose the save that never finished
    places = [(each.dirpath, re.escape(os.path.basename(each.ckpt_path))) for each in _exception_checkpoints(trainer)]
    if path.requested == "last" or (path.requested is None and places and trainer.state.fn == "fit"):
        places += [place for each in trainer.checkpoint_callbacks for place in _places_of_last(each, trainer)]
        found = _newest(host, places, will_save=trainer.state.fn == "fit")
        if found is None and trainer.is_global_zero:
            warn(_NO_LAST)
        return found
    return path.look_up()  # there is nothing on disk to disagree about


def _places_of_last(callback: Any, trainer: Any) -> list[tuple[Any, str]]:
    """Folders, each with a pattern of names. A subclass may look for its last checkpoints in its own way."""
    if (find := getattr(callback, "_find_last_checkpoints", None)) is None:
        return []
    if getattr(find, "__qualname__", "") == "ModelCheckpoint._find_last_checkpoints" and package_of(find):
        return [(callback.dirpath, f"{callback.CHECKPOINT_NAME_LAST}.*{re.escape(callback.FILE_EXTENSION)}")]
    seen = list(map(os.fspath, find(trainer)))
    paths = trainer.strategy._host.decide("find the last checkpoint", seen, lambda each: sorted(set().union(*each)))
    return [(os.path.dirname(path) or ".", re.escape(os.path.basename(path))) for path in paths]


def _newest(host: HostCheckpoints, places: list[tuple[Any, str]], *, will_save: bool) -> str | None:
    patterns: dict[str, list[str]] = {}
    for folder, pattern in places:
        patterns.setdefault(os.fspath(folder), []).append(pattern + _OR_ITS_REPLACEMENT)
    catalogue = [listed for folder, each in patterns.items() for listed in host.catalogue(folder, "|".join(each))]
    found = host.latest(sorted(catalogue, key=lambda each: (not each.saved_at, each.saved_at), reverse=True))
    for each in catalogue if will_save else ():
        if each.state is Status.UNFINISHED:
            host.remove(each.path)  # or `ModelCheckpoint` would find the name taken, and write `last-v1.ckpt`
    return None if found is None else found.path


def _exception_checkpoints(trainer: Any) -> list[Any]:
    return [
        each for each in trainer.callbacks if "OnExceptionCheckpoint" in (kind.__name__ for kind in type(each).__mro__)
    ]


def resume_end(stock: Callable[[Any], None], connector: Any) -> None:
    if is_on(connector.trainer):
        connector.trainer.strategy._finish_resume()
    stock(connector)


def run(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if is_on(trainer):
        trainer.strategy._start_run(kwargs.get("ckpt_path"), kwargs.get("weights_only"))
    try:
        return stock(trainer, *args, **kwargs)
    finally:
        if is_on(trainer) and (recovery := vars(trainer.strategy).pop("_recovery", None)) is not None:
            recovery.close()


def path_to_resume_from(trainer: Any) -> Any:
    """Before the checkpoint is opened. None if there is none."""
    path = trainer.strategy._resumes_from
    return _resolve(trainer._checkpoint_connector, path) if isinstance(path, _Unresolved) else path
