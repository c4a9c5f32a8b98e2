"""Fills an accelerator's objects from a checkpoint, which Accelerate, Lightning or a bare loop may have saved."""

import re
from collections.abc import Mapping
from typing import Any

from accelerate_ckpt import entries, hooks, schedulers
from accelerate_ckpt.entries import CUSTOM, ITERATION, RANDOM, STEP
from sharded_ckpt import CheckpointMismatchError
from sharded_ckpt.integration.resume import Resume
from sharded_ckpt.integration.state import LiveState, is_random_state, with_aliases

# Entries that a checkpoint may lack.
_OPTIONAL = ("sampler", "dataloader", "scaler", RANDOM)


class StateLoad:
    def __init__(self, accelerator: Any, path: str, given: Mapping[str, Any], skipped: tuple[str, ...]) -> None:
        """Opens the checkpoint. `skipped` start the keys of the entries to leave as they are."""
        self._accelerator, self._path = accelerator, path
        state = entries.shared_entries(accelerator) | entries.own_entries(accelerator)
        self._state = {key: each for key, each in state.items() if not key.startswith(skipped)}
        customs = [key for key in self._state if key.startswith(CUSTOM)]
        others = [key for key in self._state if key not in customs]
        self.resume = Resume(path, given, [*others, STEP, ITERATION], trusted=customs)
        self._tree = with_aliases(self.resume.tree, self._state)
        if not is_random_state(self._tree.get(RANDOM)):
            self._tree.pop(RANDOM, None)  # a bare loop's own entry of that name
        self._from_accelerate = RANDOM in self._tree and STEP in self._tree

    @property
    def iteration(self) -> int | None:
        """The checkpoint's number under automatic naming."""
        return self._tree.get(ITERATION) if self._from_accelerate else None

    def restore(self, *, strict: bool) -> None:
        tree = self._tree
        self._require_custom_objects()
        if self._from_accelerate:
            self._rescale_schedulers()
        taken_over = hooks.run_load_hooks(self._accelerator, tree, self._path, renumbered=ITERATION not in tree)
        wanted = {key: each for key, each in self._state.items() if key in tree or not key.startswith(_OPTIONAL)}
        self.resume.restore(LiveState(wanted), tree, strict=strict, left_out=taken_over)
        if self._from_accelerate:
            self._accelerator.step = tree[STEP]

    def _require_custom_objects(self) -> None:
        stored, registered = self.resume.checkpoint.source.entries(), len(self._accelerator._custom_objects)
        found = sum(re.fullmatch(rf"{CUSTOM}[0-9]+", str(key)) is not None for key in stored)
        if found != registered:
            raise CheckpointMismatchError(
                f"{self._path} holds {found} registered object(s), but {registered} are registered here. "
                "Call register_for_checkpointing with the same objects, in the same order, as the run that saved."
            )

    def _rescale_schedulers(self) -> None:
        tree, processes = self._tree, self._accelerator.num_processes
        ratio = processes / (self.resume.checkpoint.source.world_size or processes)
        for prepared in self._accelerator._schedulers:
            # Scripts often register the scheduler as well, which stores it twice.
            keys = [key for key, each in self._state.items() if each is prepared or each is prepared.scheduler]
            tree |= {key: schedulers.rescaled(prepared, tree[key], ratio) for key in keys if key in tree}
