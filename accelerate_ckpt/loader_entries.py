"""The loaders' entries in `save_state`'s checkpoint."""

from collections.abc import Mapping
from typing import Any

from accelerate_ckpt.loaders import PreparedLoader, SavedLoader, prepared_of, saved_in, stored
from sharded_ckpt import CheckpointMismatchError
from sharded_ckpt.integration.checkpoints import HostCheckpoints
from sharded_ckpt.integration.data import resume_format_1
from sharded_ckpt.integration.state import numbered

POSITION, OWN_STATE = "sampler", "dataloader"


def capture(accelerator: Any) -> dict[str, Any]:
    """Gradients are not saved, so the batches since the last step do not count as trained on."""
    unapplied = 0 if accelerator.sync_gradients else accelerator.step % accelerator.gradient_accumulation_steps
    entries = {}
    for index, prepared in _prepared(accelerator).items():
        entries[numbered(POSITION, index)] = stored(prepared.saved(unapplied))
        if prepared.loader.use_stateful_dataloader:
            entries[numbered(OWN_STATE, index)] = prepared.loader.state_dict()
    return entries


def keys_of(accelerator: Any) -> list[str]:
    return [numbered(name, index) for index in _prepared(accelerator) for name in (POSITION, OWN_STATE)]


def agreed(prepared: PreparedLoader, saved: SavedLoader, host: HostCheckpoints) -> tuple[SavedLoader, str]:
    """The position for this rank, and why any rank cannot go on from it."""
    if prepared.is_dispatched:
        saved = host.decide("resume the data", saved, lambda each: each[0])
    return saved, host.decide("resume the data", prepared.fault_in(saved), max)


class LoaderLoad:
    def __init__(self, accelerator: Any, entries: Mapping[str, Any], host: HostCheckpoints) -> None:
        """Raises before anything is changed, if a stateful loader cannot go on."""
        self._accelerator, self._entries, self._is_wanted = accelerator, entries, host.options.resume_data
        self._prepared = _prepared(accelerator)
        self._saved = {
            index: agreed(each, saved, host)
            for index, each in self._prepared.items()
            if (saved := saved_in(entries.get(numbered(POSITION, index)))) is not None
        }
        for index, (_, fault) in self._saved.items():
            if fault and self._is_wanted and self._prepared[index].loader.use_stateful_dataloader:
                raise CheckpointMismatchError(f"{fault} Nothing was changed.")

    @property
    def trained_on(self) -> tuple[PreparedLoader, SavedLoader] | None:
        index = max(self._saved, key=lambda each: self._saved[each][0].was_trained_on, default=None)
        return None if index is None else (self._prepared[index], self._saved[index][0])

    def restore(self) -> None:
        for index, prepared in self._prepared.items():
            own_state = (
                self._entries.get(numbered(OWN_STATE, index)) if prepared.loader.use_stateful_dataloader else None
            )
            if own_state is not None:
                prepared.loader.dl_state_dict = own_state
            if index not in self._saved:
                self._restore_without_position(prepared, self._entries.get(numbered(POSITION, index)), own_state)
                continue
            saved, fault = self._saved[index]
            prepared.load(saved, fault, is_wanted=self._is_wanted)
            prepared.on_positioned = self._begin_accumulation if saved.unapplied else lambda: None
            if prepared.loader.use_stateful_dataloader:
                prepared.go_to_position()

    def _begin_accumulation(self) -> None:
        self._accelerator.step = 0

    def _restore_without_position(self, prepared: PreparedLoader, entry: Any, own_state: Any) -> None:
        """Format 1 has the epoch and its shuffle. Stock has at most the sampler itself."""
        if entry is not None and not isinstance(entry, dict):
            entry = {"epoch": getattr(entry, "epoch", 0), "seed": getattr(entry, "initial_seed", None)}
        if entry is not None:
            prepared.loader.set_epoch(entry.get("epoch", 0))
            for sampler in prepared.tracker.view().layers if entry.get("seed") is not None else ():
                if hasattr(sampler, "initial_seed"):
                    sampler.initial_seed = entry["seed"]
        entry = entry or {}
        in_epoch = "shuffle" in entry or (own_state is not None and not own_state.get("_iterator_finished"))
        shuffle = entry.get("shuffle", entry.get("generator"))
        if (shuffle is not None or own_state is not None) and (self._is_wanted or not in_epoch):
            resume_format_1(prepared.tracker, own_state, shuffle, in_epoch=in_epoch)


def _prepared(accelerator: Any) -> dict[int, PreparedLoader]:
    return {index: found for index, each in enumerate(accelerator._dataloaders) if (found := prepared_of(each))}
