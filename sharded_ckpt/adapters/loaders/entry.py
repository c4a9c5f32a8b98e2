"""A loader as an entry of a bare loop's or Fabric's state."""

from typing import Any

from sharded_ckpt.adapters.loaders.kinds import is_torchdatas, iterates_as_stock
from sharded_ckpt.adapters.loaders.tracking import track, tracker_of
from sharded_ckpt.ranks.assembly import global_rank
from sharded_ckpt.reporting import warn
from sharded_ckpt.state.tree import DATA_POSITION

SCHEDULES = "schedules"  # beside a position's fields: the shape of each schedule in the state


def has_position(stored: Any) -> bool:
    return isinstance(stored, dict) and DATA_POSITION in stored


class LoaderEntry:
    """It is stored as a stateful loader's own state, if it has one, with our position under one more key."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def state_dict(self) -> dict[str, Any]:
        is_new, tracker = tracker_of(self.loader) is None, track(self.loader)
        is_under_way = is_new and iterates_as_stock(self.loader) and tracker.adopt_pass_under_way()
        position = tracker.position()
        if is_new and global_rank() == 0:
            if position.obstacle:
                warn(f"This epoch's data cannot be resumed from the checkpoint: {position.obstacle}.")
            elif not is_under_way and not is_torchdatas(self.loader):
                warn(
                    "A DataLoader that is first saved outside its loop is stored as between two epochs. "
                    "If the script left the loop in mid-epoch, save inside it."
                )
        return (self.loader.state_dict() if is_torchdatas(self.loader) else {}) | {DATA_POSITION: position.stored()}

    def load_state_dict(self, state: Any) -> None:
        """Of a checkpoint that has no position."""
        track(self.loader)
        self.loader.load_state_dict(state)
