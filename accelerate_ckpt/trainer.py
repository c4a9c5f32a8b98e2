"""transformers.Trainer, which never calls `save_state`: it saves and resumes through methods of its own."""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

from accelerate_ckpt.jit_checkpoint import jit_checkpoint_at_one_step
from accelerate_ckpt.patches import TRAINER
from accelerate_ckpt.state_checkpoints import checkpoints_of
from accelerate_ckpt.state_files import stock_is_unsharded
from accelerate_ckpt.trainer_folder import NAME, PRODUCER, STOCK_FILES, overrides
from accelerate_ckpt.trainer_loads import TrainerLoads
from accelerate_ckpt.trainer_progress import TrainerProgress
from accelerate_ckpt.trainer_recovery import TrainerRecovery
from accelerate_ckpt.trainer_saves import TrainerSaves
from sharded_ckpt.integration import switches
from sharded_ckpt.integration.checkpoints import HostCheckpoints, Status, saver, warn
from sharded_ckpt.integration.patching import preceded, shadowed, version_of
from sharded_ckpt.integration.versions import require_version


def init(stock: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    """Stock refuses to save the optimizer of a model that transformers has sharded as it loaded. We can save it."""
    given = dict(zip(("model", "args"), args, strict=False)) | kwargs
    is_sharded = getattr(given.get("model"), "is_distributed_loading_by_transformers", False) is True
    is_ours = is_sharded and given.get("args") is not None and switches.from_accelerate_config() is not None
    with shadowed(given["args"], save_only_model=True) if is_ours else nullcontext():
        stock(trainer, *args, **kwargs)


def train(
    stock: Callable[..., Any], trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if (host := _host_of(trainer)) is None:
        return stock(trainer, resume_from_checkpoint, *args, **kwargs)
    module = sys.modules["transformers.trainer"]
    progress = TrainerProgress(trainer, host)
    saves, loads = TrainerSaves(trainer, host, progress), TrainerLoads(trainer, host)
    options, recovery = host.options, None
    if trainer.args.save_strategy != "no":
        is_portable = options.is_portable(stock_is_unsharded(trainer.accelerator))
        is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        host.check_setup(trainer.args.output_dir, all_write=not is_portable, streams_to_rank_0=is_sharded)
    if options.auto_resume or options.saves_by_itself:
        recovery = TrainerRecovery(trainer, host, saves, kwargs.get("trial", args[0] if args else None))
        resume_from_checkpoint = recovery.path_for(resume_from_checkpoint)
    with ExitStack() as stack:
        stack.enter_context(nullcontext() if recovery is None else recovery.attached())
        stack.enter_context(shadowed(trainer, _sharded_ckpt=(saves, loads)))
        stack.enter_context(preceded(trainer.callback_handler, "on_train_begin", lambda: loads.finish_resume(progress)))
        stack.enter_context(jit_checkpoint_at_one_step(trainer, host))
        owner, name = (
            (module, "sort_checkpoints") if hasattr(module, "sort_checkpoints") else (trainer, "_sorted_checkpoints")
        )
        stack.enter_context(shadowed(owner, **{name: functools.partial(saves.sort_checkpoints, getattr(owner, name))}))
        if overrides(trainer, "_load_best_model"):
            load_best = functools.partial(loads.around_own_best_loader, trainer._load_best_model)
            stack.enter_context(shadowed(trainer, _load_best_model=load_best))
        path = stack.enter_context(loads.resuming_from(resume_from_checkpoint))
        stack.enter_context(progress.attached(loads.stored_progress, kwargs.get("ignore_keys_for_eval")))
        if loads.is_resuming:
            stack.enter_context(shadowed(module, deepspeed_load_checkpoint=loads.deepspeed_load_checkpoint))
            stack.enter_context(preceded(trainer, "get_train_dataloader", progress.set_batch_size))
        try:
            result = stock(trainer, path, *args, **kwargs)
        except BaseException:
            if (error := saver.collect_error()) is not None:
                warn(str(error))  # the exception that stopped the run is the one to raise
            raise
        saver.settle()
        saver.release_memory()
        return result


def dispatch(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls the method of `TrainerSaves` or `TrainerLoads` of the same name, with the stock call and its arguments.

    The base class is what is patched, so a subclass's overrides still run, and reach ours through `super()`.
    """
    name, bound = stock.__name__.lstrip("_"), functools.partial(stock, trainer, *args, **kwargs)
    saves, loads = vars(trainer).get("_sharded_ckpt", (None, None))
    if loads is None and name.startswith("load") and (host := _host_of(trainer)) is not None:
        loads = TrainerLoads(trainer, host)  # outside `train`
    ours = loads if name.startswith("load") else saves
    return bound() if ours is None else getattr(ours, name)(bound, *args, **kwargs)


def get_last_checkpoint(stock: Callable[[Any], Any], folder: Any) -> Any:
    """Scripts call this on any of their ranks, so each looks at its own disk, as on stock."""
    as_stock, host = stock(folder), HostCheckpoints({}, PRODUCER, STOCK_FILES).alone()
    catalogue = host.catalogue(folder, NAME)
    if all(each.state in (Status.FOREIGN, Status.NONE) for each in catalogue):
        return as_stock
    found = host.latest(catalogue, examined=False)  # this disk may rightly have only some of the files
    return None if found is None else os.path.join(folder, found.name)


def _host_of(trainer: Any) -> HostCheckpoints | None:
    """None if this Trainer is not switched on."""
    if (checkpoints := checkpoints_of(trainer.accelerator)) is None:
        return None
    require_version("transformers", version_of("transformers"))
    TRAINER.check()
    checkpoints.belongs_to_a_trainer = True
    return HostCheckpoints(checkpoints.host.given, PRODUCER, STOCK_FILES)
