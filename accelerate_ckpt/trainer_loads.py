"""A Trainer's loads. Most methods stand in for the Trainer's of the same name, and are given that call as `stock`."""

import dataclasses
import os
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from accelerate_ckpt import peft_weights
from accelerate_ckpt.entries import RANDOM
from accelerate_ckpt.errors import BadRequestError, MissingCheckpointError
from accelerate_ckpt.trainer_folder import (
    NAME,
    RANDOM_FILES,
    STATE_ENTRY,
    STATE_FILE,
    StockCall,
    live_state,
    plain_model,
)
from sharded_ckpt import CheckpointNotFoundError
from sharded_ckpt.integration.checkpoints import MANIFEST, HostCheckpoints, Status, as_text, saver, warn
from sharded_ckpt.integration.resume import Resume
from sharded_ckpt.integration.state import GlobalStreams

_ADAPTER_CONFIG = "adapter_config.json"
_MAX_STATE_BYTES = 2**30
_ENTRIES = ("model", "optimizer", "scheduler", "scaler", RANDOM, STATE_ENTRY)


class TrainerLoads:
    def __init__(self, trainer: Any, host: HostCheckpoints) -> None:
        self._trainer, self._host = trainer, host
        self._resume: Resume | None = None  # until training begins
        self._shown_path: str | None = None  # the folder that stock believes it is resuming from
        self._resumed_path = ""
        self._streams: Any = None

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
            yield path
            return
        resume = self._resume = self._open(path, _ENTRIES)
        self._resumed_path = path
        folders = resume.checkpoint.folders
        own = folders[0].read(STATE_FILE, _MAX_STATE_BYTES) if folders else None
        if not (text := resume.tree.get(STATE_ENTRY)):
            raise BadRequestError(f"{path} was not saved by a Trainer: it has no {STATE_FILE}. Use sharded_ckpt.load.")
        if resume.rank == 0:
            dataclasses.replace(self._host.files, mark=RANDOM_FILES).warn_if_saved_over(self._host.folder(path))
        with ExitStack() as stack:
            if not self._host.decide(f"load {path}", own == text.encode(), all):
                # Stock reads its counters from this file on every rank, so each is shown a copy.
                path = stack.enter_context(tempfile.TemporaryDirectory())
                Path(path, STATE_FILE).write_text(text, encoding="utf-8")
            self._shown_path, self._streams = path, resume.tree.get(RANDOM)
            yield path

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
        elif self._streams is not None:
            GlobalStreams().load_state_dict(self._streams)

    def load_best_model(self, stock: StockCall) -> None:
        saver.settle()
        path = self._trainer.state.best_model_checkpoint
        if self._is_stock_adapter(path):
            stock()
        else:
            self._load(None, path, "model")

    def keep_batch_size(self) -> None:
        """Older versions go back to the saved size for each device, which at another world size is not the user's."""
        trainer = self._trainer
        if not trainer.args.auto_find_batch_size:
            trainer._train_batch_size = trainer.args.train_batch_size

    def finish_resume(self) -> None:
        """Called once all but the random state has been restored."""
        resume, self._resume, state = self._resume, None, self._trainer.state
        if resume is None:
            return
        if "optimizer" not in resume.tree and resume.rank == 0:
            warn(f"{resume.checkpoint.path} holds only the model, so the optimizer starts afresh.")
        resume.finish()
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

    def _is_being_resumed(self, path: Any) -> bool:
        return self._resume is not None and path == self._shown_path

    def _load(self, stock: StockCall | None, path: Any, *keys: str, model: Any = None) -> None:
        """Load these entries from the folder named. `stock` is left one that this rank sees, and that is not ours."""
        if self._resume is not None and self._is_being_resumed(path):
            self._restore(self._resume, keys, model)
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
            raise MissingCheckpointError(str(error)) from None

    def _restore(self, resume: Resume, keys: Sequence[str], model: Any) -> None:
        trainer, tree = self._trainer, resume.tree
        if "model" in keys:
            live, plain = live_state(trainer, (), model), plain_model(trainer)
            absent = (
                *peft_weights.frozen_base(plain, live.models["model",]),
                *(getattr(plain, "_keys_to_ignore_on_save", None) or ()),
            )
            resume.restore(live, tree, left_out={f"model.{name}" for name in absent})
        if others := [key for key in keys if key not in ("model", RANDOM)]:
            resume.restore(live_state(trainer, [key for key in others if key in tree]), tree, modules=False)
        if RANDOM in keys and RANDOM in tree:
            GlobalStreams().load_state_dict(tree[RANDOM])

    def _is_stock_adapter(self, path: str) -> bool:
        """PEFT renames an adapter's weights as it saves them, so such a folder is left to PEFT."""
        folder, names = self._host.folder(path), set()
        if self._trainer.is_world_process_zero() or self._host.options.read_from != "rank0":
            names = {STATE_FILE}.intersection(folder.files()) | ({MANIFEST} if self._host.is_ours(path) else set())
            # An adapter with a name of its own is in a subfolder.
            if any(each.size(_ADAPTER_CONFIG) for each in (folder, *map(folder.child, folder.folders()))):
                names.add(_ADAPTER_CONFIG)
        return self._host.decide(f"load {path}", names, lambda each: set().union(*each)) == {
            _ADAPTER_CONFIG,
            STATE_FILE,
        }
