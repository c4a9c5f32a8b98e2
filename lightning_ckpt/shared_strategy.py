"""What our strategies have in common under Trainer and Fabric."""

from abc import ABC
from typing import Any

from lightning_ckpt.plugin import ShardedCheckpointIO
from sharded_ckpt.formats.stored import StoredTensor
from sharded_ckpt.hosting.host import Host
from sharded_ckpt.storage.paths import PathLike


# An instance can change its class only to one with the same layout, which for Lightning's strategies starts at ABC.
class Checkpointing(ABC):
    _checkpoint_io: Any
    _removes_together = False  # set while `ModelCheckpoint` removes, which it does on every rank

    @property
    def checkpoint_io(self) -> Any:
        if self._checkpoint_io is None:
            self._checkpoint_io = ShardedCheckpointIO()
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, plugin: Any) -> None:
        self._checkpoint_io = plugin

    @property
    def _host(self) -> Host:
        host: Host = self.checkpoint_io._host
        return host

    def remove_checkpoint(self, filepath: PathLike) -> None:
        # Stock lets a script call this on some ranks only, and then each caller clears its own disk.
        self._host.remove(filepath, alone=not self._removes_together)


def is_too_large_to_copy(entry: Any) -> bool:
    """Whether a stored entry is a module's, an optimizer's or sharded, and so is read only when it is used."""
    if isinstance(entry, list):
        return any(map(is_too_large_to_copy, entry))
    if isinstance(entry, StoredTensor):
        return len(entry.boxes) > 1
    if not isinstance(entry, dict):
        return False
    return hasattr(entry, "_metadata") or "param_groups" in entry or any(map(is_too_large_to_copy, entry.values()))
