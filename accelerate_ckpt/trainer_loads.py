"""A Trainer's loads. Most methods stand in for the Trainer's of the same name, and are given that call as `stock`."""

import dataclasses
import json
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from accelerate_ckpt import peft_weights
from accelerate_ckpt.entries import RANDOM
from accelerate_ckpt.errors import BadRequestError, MissingCheckpointError
from accelerate_ckpt.published_weights import under_live_names
from accelerate_ckpt.trainer_folder import (
    NAME,
    RANDOM_FILES,
    STATE_ENTRY,
    STATE_FILE,
    StockCall,
    live_state,
    overrides,
    plain_model,
)
from accelerate_ckpt.trainer_progress import PROGRESS, TrainerProgress
from sharded_ckpt import CheckpointNotFoundError
from sharded_ckpt.integration.checkpoints import HostCheckpoints, Status, as_text, saver, warn
from sharded_ckpt.integration.patching import shadowed
from sharded_ckpt.integration.resume import Resume
from sharded_ckpt.integration.state import GlobalStreams
from sharded_ckpt.integration.whole_files import on_every_disk

_ADAPTER_CONFIG = "adapter_config.json"
_TRAINING_FILES = r"optimizer\.(pt|bin)|(global_step\d+|optimizer_0)/.*"
_MAX_STATE_BYTES = 2**30
_ENTRIES = ("model", "optimizer", "scheduler", "scaler", RANDOM, STATE_ENTRY, PROGRESS)


class TrainerLoads:
    def __init__(self, trainer: Any, host: HostCheckpoints) -> None:
        self._trainer, self._host = trainer, host
        self._resume: Resume | None = None  # until training begins
        self._shown_path: str | None = None  # the folder that stock believes it is resuming from
        self._resumed_path = self._left_to_stock = ""
        self._best_paths = "", ""  # as a subclass is shown it, and as it was saved
        self._streams: Any = None
        self._has_restored_streams = False
        self.stored_progress: Any = None

    @property
    def is_resuming(self) -> bool:
        return self._resume is not None

    @contextmanager
    def resuming_from(self, requested: Any) -> Iterator[str | None]:
        """Opens the checkpoint, and gives the `resume_from_checkpoint` to pass on to stock."""
        path = self._latest() if requested is True else requested
        if not path:
            yield None
            return
        path = self._host.decide(f"load {path}", as_text(path), lambda paths: paths[0])
        if self._is_stock_adapter(path):
            with on_every_disk(path, self._host.given, "") as path:
                self._left_to_stock = path
                yield path
            return
        resume = self._resume = self._open(path, _ENTRIES)
        self._resumed_path = path
        folders = resume.checkpoint.folders
        own = folders[0].read(STATE_FILE, _MAX_STATE_BYTES) if folders else None
        # People edit that file, to change an interval or forget the best checkpoint.
        if not (
            text := self._host.decide(f"load {path}", own if resume.rank == 0 else None, _if_json)
            or resume.tree.get(STATE_ENTRY, "").encode()
        ):
            raise BadRequestError(f"{path} was not saved by a Trainer: it has no {STATE_FILE}. Use sharded_ckpt.load.")
        if resume.rank == 0:
            dataclasses.replace(self._host.files, mark=RANDOM_FILES).warn_if_saved_over(self._host.folder(path))
        with ExitStack() as stack:
            if not self._host.decide(f"load {path}", own == text, all):
                # Stock reads its counters from this file on every rank, so each is shown a folder that has it.
                shown = stack.enter_context(tempfile.TemporaryDirectory())
                Path(shown, STATE_FILE).write_bytes(text)
                if overrides(
                    self._trainer, "_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_rng_state"
                ):
                    unwanted = "" if overrides(self._trainer, "_load_optimizer_and_scheduler") else _TRAINING_FILES
                    whole = Path(stack.enter_context(on_every_disk(path, self._host.given, unwanted))).absolute()
                    for each in (each for each in whole.iterdir() if each.name != STATE_FILE):
                        Path(shown, each.name).symlink_to(each)
                path = shown
            self._shown_path, self._streams = path, resume.tree.get(RANDOM)
            stored = resume.for_hooks({PROGRESS: resume.tree.get(PROGRESS)}, ())[PROGRESS]
            # A user who has edited the step in that file has chosen another place.
            self.stored_progress = stored if stored and stored["step"] == json.loads(text).get("global_step") else None
            yield path

    def around_own_best_loader(self, load: Callable[[], None]) -> None:
        """A subclass that reads the best checkpoint by itself is shown the folder on every rank."""
        state = self._trainer.state
        saver.settle()
        with on_every_disk(state.best_model_checkpoint, self._host.given, _TRAINING_FILES) as path:
            self._best_paths = path, state.best_model_checkpoint
            with shadowed(state, best_model_checkpoint=path):
                load()

    def load_from_checkpoint(self, stock: StockCall, resume_from_checkpoint: Any, model: Any = None) -> None:
        self._load(stock, resume_from_checkpoint, "model", model=model)

    def deepspeed_load_checkpoint(self, engine: Any, checkpoint_path: Any, **kwargs: Any) -> None:
        self._load(None, checkpoint_path, "model", "optimizer", "scheduler")

    def load_optimizer_and_scheduler(self, stock: StockCall, checkpoint: Any) -> None:
        if not (self._trainer.is_deepspeed_enabled and self._is_being_resumed(checkpoint)):
            self._load(stock, checkpoint, "optimizer", "scheduler")

    def load_scaler(self, stock: StockCall, checkpoint: Any) -> None:
        self._load(stock, checkpoint, "scaler")

    def load_rng_state(self, stock: StockCall, checkpoint: Any) -> None:
        """Stock calls this once it has skipped to the saved batch, after training has begun."""
        if checkpoint is None or checkpoint != self._shown_path:
            self._load(stock, checkpoint, RANDOM)
        else:
            self._restore_streams()

    def _restore_streams(self) -> None:
        """Once: with a position nothing is fetched to be skipped, and so they are restored before the first fetch."""
        if self._streams is not None and not self._has_restored_streams:
            GlobalStreams().load_state_dict(self._streams)
        self._has_restored_streams = True

    def load_best_model(self, stock: StockCall) -> None:
        saver.settle()
        path = self._real(self._trainer.state.best_model_checkpoint)
        trainer = self._trainer
        is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        if self._is_stock_adapter(path):
            stock()
        elif overrides(trainer, "save_model", "_save") and not is_sharded:
            # It may have saved other weights than those it trains, such as their moving average.
            stock() if overrides(trainer, "_load_best_model") else self.around_own_best_loader(stock)
        else:
            self._load(None, path, "model")

    def finish_resume(self, progress: TrainerProgress) -> None:
        """Called once all but the random state has been restored."""
        resume, self._resume, state = self._resume, None, self._trainer.state
        notes, self._has_restored_streams = progress.begin(self._restore_streams), False
        if resume is None:
            return
        if "optimizer" not in resume.tree and resume.rank == 0:
            warn(f"{resume.checkpoint.path} holds only the model, so the optimizer starts afresh.")
        resume.finish(notes)
        # Stock forgets the best checkpoint on a rank that cannot see it.
        state.best_model_checkpoint = self._host.decide(
            "find the best checkpoint", state.best_model_checkpoint, lambda each: next(filter(None, each), None)
        )

    def _latest(self) -> str | None:
        """None if the run's first save never committed, and it has to start afresh."""
        folder = self._trainer.args.output_dir
        catalogue = self._host.catalogue(folder, NAME)
        if (found := self._host.latest(catalogue)) is None and all(
            each.state is not Status.UNFINISHED for each in catalogue
        ):
            raise MissingCheckpointError(f"No valid checkpoint found in output directory ({folder})")
        return None if found is None else found.path

    def _real(self, path: Any) -> Any:
        return self._best_paths[1] if path == self._best_paths[0] else path

    def _is_being_resumed(self, path: Any) -> bool:
        return self._resume is not None and path == self._shown_path

    def _load(self, stock: StockCall | None, path: Any, *keys: str, model: Any = None) -> None:
        """Load these entries from the folder named. `stock` is left one that this rank sees, and that is not ours."""
        if stock is not None and path == self._left_to_stock:
            stock()
        elif self._resume is not None and self._is_being_resumed(path):
            self._restore(self._resume, keys, model)
        elif self._real(path) != path:
            self._load(None, self._real(path), *keys, model=model)
        elif path is not None and path == self._shown_path != self._resumed_path:  # `auto_find_batch_size` tries again
            self._load(None, self._resumed_path, *keys, model=model)
        elif stock is not None and (path is None or (os.path.isdir(path) and not self._host.is_ours(path))):
            stock()
        else:
            self._restore(resume := self._open(path, {"model", *keys}), keys, model)
            resume.finish()

    def _open(self, path: Any, keys: Collection[str]) -> Resume:
        try:
            return Resume(path, self._host.given, keys)
        except CheckpointNotFoundError as error:
            raise MissingCheckpointError(f"Can't find a valid checkpoint at {path}. {error}") from None

    def _restore(self, resume: Resume, keys: Sequence[str], model: Any) -> None:
        trainer, tree = self._trainer, resume.tree
        if "model" in keys:
            live, plain = live_state(trainer, (), model), plain_model(trainer)
            absent = (
                *peft_weights.frozen_base(plain, live.models["model",]),
                *(getattr(plain, "_keys_to_ignore_on_save", None) or ()),
            )
            if resume.is_foreign and "model" in tree:
                tree = tree | {"model": under_live_names(tree["model"], plain, live.models["model",], self._host)}
            resume.restore(live, tree, left_out={f"model.{name}" for name in absent})
        if others := [key for key in keys if key not in ("model", RANDOM)]:
            resume.restore(live_state(trainer, [key for key in others if key in tree]), tree, modules=False)
        if RANDOM in keys and RANDOM in tree:
            GlobalStreams().load_state_dict(tree[RANDOM])

    def _is_stock_adapter(self, path: str) -> bool:
        """An unsharded model's adapters are left to PEFT, which also loads those that the model does not have yet."""
        trainer, folder, names = self._trainer, self._host.folder(path), set()
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            return False
        if trainer.is_world_process_zero() or self._host.options.read_from != "rank0":
            listed = [*folder.files(), *folder.folders()]
            names = {STATE_FILE}.intersection(listed)
            if self._host.is_ours(path) or any(
                name.startswith(("global_step", "pytorch_model_fsdp")) for name in listed
            ):
                names.add("state that only we can read here")
            # An adapter with a name of its own is in a subfolder.
            if any(each.size(_ADAPTER_CONFIG) for each in (folder, *map(folder.child, folder.folders()))):
                names.add(_ADAPTER_CONFIG)
        return self._host.decide(f"load {path}", names, lambda each: set().union(*each)) == {
            _ADAPTER_CONFIG,
            STATE_FILE,
        }


def _if_json(texts: list[bytes | None]) -> bytes | None:
    """Rank 0's, unless it is missing or cut short."""
    with suppress(ValueError):
        json.loads(texts[0] or b"")
        return texts[0]
    return None
