"""What our strategies have in common under Trainer and Fabric."""

from abc import ABC
from typing import Any

from lightning_ckpt.plugin import ShardedCheckpointIO
from sharded_ckpt.integration.checkpoints import HostCheckpoints, PathLike
from sharded_ckpt.integration.state import StoredTensor, contains, is_module


class PathOfAllRanks(str):
    """A path that every rank is removing, as when `ModelCheckpoint` does."""


# An instance can change its class only to one with the same layout, which for Lightning's strategies starts at ABC.
class Checkpointing(ABC):
    _checkpoint_io: Any

    @property
    def checkpoint_io(self) -> Any:
        if self._checkpoint_io is None:
            self._checkpoint_io = ShardedCheckpointIO()
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, plugin: Any) -> None:
        self._checkpoint_io = plugin

    @property
    def _host(self) -> HostCheckpoints:
        host: HostCheckpoints = self.checkpoint_io._host
        return host

    def remove_checkpoint(self, filepath: PathLike) -> None:
        # Stock lets a script call this on some ranks only, and then each caller clears its own disk.
        self._host.alone(not isinstance(filepath, PathOfAllRanks)).remove(filepath)


def is_too_large_to_copy(entry: Any) -> bool:
    """Whether a stored entry is a module's, an optimizer's or sharded, and so is read only when it is used."""

    def is_large(node: Any) -> bool:
        is_sharded = isinstance(node, StoredTensor) and len(node.boxes) > 1
        return is_sharded or is_module(node) or (isinstance(node, dict) and "param_groups" in node)

    return contains(entry, is_large)
