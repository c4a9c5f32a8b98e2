"""Fills an accelerator's objects from a checkpoint, which Accelerate, Lightning or a bare loop may have saved."""

import re
from contextlib import suppress
from typing import Any

from accelerate_ckpt import entries, hooks, loader_entries
from accelerate_ckpt.entries import CUSTOM, HOOK_FILES, ITERATION, PACE, RANDOM, STEP
from accelerate_ckpt.loaders import Training
from accelerate_ckpt.pace import Pace
from sharded_ckpt import CheckpointMismatchError, CheckpointNotFoundError
from sharded_ckpt.integration.checkpoints import HostCheckpoints
from sharded_ckpt.integration.resume import Resume
from sharded_ckpt.integration.state import LiveState, is_random_state, numbered, with_aliases
from sharded_ckpt.integration.stock import PICKLED_MODEL, SAFETENSORS_MODEL

# Entries that a checkpoint may lack.
_OPTIONAL = ("scaler", RANDOM)


class StateLoad:
    def __init__(self, accelerator: Any, path: str, host: HostCheckpoints, skipped: tuple[str, ...]) -> None:
        """Opens the checkpoint. `skipped` start the keys of the entries to leave as they are."""
        self._accelerator, self._path, self._host = accelerator, path, host
        self.notes: list[str] = []
        state = entries.shared_entries(accelerator) | entries.own_entries(accelerator)
        self._state = {key: each for key, each in state.items() if not key.startswith(skipped)}
        customs = [key for key in self._state if key.startswith(CUSTOM)]
        others = [key for key in self._state if key not in customs]
        self.resume = Resume(
            path,
            host.given,
            [*others, *loader_entries.keys_of(accelerator), STEP, ITERATION, PACE, HOOK_FILES],
            trusted=customs,
        )
        self._tree = with_aliases(self.resume.tree, self._state)
        if not is_random_state(self._tree.get(RANDOM)):
            self._tree.pop(RANDOM, None)  # a bare loop's own entry of that name
        self._from_accelerate = RANDOM in self._tree and STEP in self._tree

    @property
    def iteration(self) -> int | None:
        """The checkpoint's number under automatic naming."""
        return self._tree.get(ITERATION) if self._from_accelerate else None

    def restore(self, training: Training, *, strict: bool) -> None:
        accelerator, tree = self._accelerator, self._tree
        self._require_custom_objects()
        keys = [key for key in loader_entries.keys_of(accelerator) if key in self.resume.checkpoint.source.entries()]
        positions = self.resume.for_hooks({key: tree[key] for key in keys if key in tree}, ()) if keys else {}
        loaders, saved = (
            loader_entries.LoaderLoad(accelerator, positions, self._host),
            tree.get(PACE, {}) if self._from_accelerate else {},
        )
        processes = self.resume.checkpoint.source.world_size or accelerator.num_processes
        pace = Pace(accelerator, saved, processes, loaders.trained_on, keeps_batch=self._host.options.keep_batch_size)
        for index, prepared in enumerate(accelerator._schedulers if self._from_accelerate else ()):
            # Scripts often register the scheduler as well, which stores it twice.
            keys = [key for key, each in self._state.items() if each is prepared or each is prepared.scheduler]
            tree |= {key: pace.rescaled(index, tree[key]) for key in keys if key in tree}
        with hooks.folder_for_load_hooks(self.resume, self._path) as folder:
            taken_over = hooks.run_load_hooks(accelerator, tree, folder, renumbered=ITERATION not in tree)
            models = [key for key in entries.keyed("model", accelerator._models) if key not in taken_over]
            taken_over += self._load_what_hooks_wrote(folder, models, strict=strict)
        wanted = {key: each for key, each in self._state.items() if key in tree or not key.startswith(_OPTIONAL)}
        self.resume.restore(LiveState(wanted), tree, strict=strict, left_out=taken_over)
        if self._from_accelerate:
            accelerator.step = tree[STEP]
        loaders.restore()
        pace.apply()
        training.uses_accumulate |= saved.get("uses_accumulate", False)
        self.notes = pace.notes

    def _load_what_hooks_wrote(self, folder: str, models: list[str], *, strict: bool) -> list[str]:
        """A hook that takes over a model's saving may write the file that stock would load. Returns those models."""
        loaded = []
        for index, key in enumerate(models if self._from_accelerate else ()):
            for pattern in () if key in self.resume.checkpoint.source.entries() else (SAFETENSORS_MODEL, PICKLED_MODEL):
                with suppress(CheckpointNotFoundError):
                    file = Resume(f"{folder}/{pattern.format(numbered('', index))}", self._host.given, ["model"])
                    file.restore(LiveState({"model": self._state[key]}), file.tree, strict=strict)
                    file.finish()
                    loaded.append(key)
                    self._tree.pop(key, None)  # some ranks have its buffers
                    break
        return loaded

    def _require_custom_objects(self) -> None:
        stored, registered = self.resume.checkpoint.source.entries(), len(self._accelerator._custom_objects)
        found = sum(re.fullmatch(rf"{CUSTOM}[0-9]+", str(key)) is not None for key in stored)
        if found != registered:
            raise CheckpointMismatchError(
                f"{self._path} holds {found} registered object(s), but {registered} are registered here. "
                "Call register_for_checkpointing with the same objects, in the same order, as the run that saved."
            )
