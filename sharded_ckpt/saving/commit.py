"""The steps that keep a path wholly old or wholly new, even when two jobs save to it at once.

A save starts by creating a claim, and commits by renaming that claim to be the manifest. To clear away other saves'
files it lists them, commits, deletes their claims, and then checks that it is still the checkpoint on every disk: after
that, none of them can become it. S3 cannot rename, so there a save commits only if nobody has since it began.
"""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats import manifest
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.storage.base import Folder

# Above any real clock. A manifest that claims more is damaged, and must not use up the numbers.
_MAX_CREDIBLE_ORDER = 2**63 - 2**40


def claim_disks(team: Team, folder: Folder, save_id: str) -> list[int]:
    """Claim the folder on every disk, and return each rank's disk, named by its lowest rank.

    Ranks share a disk if they see each other's claims. Those names are new, so no cached miss can hide them.
    """
    if folder.kind() == "file":
        raise CheckpointError(
            f"{folder.path} is a file, and a checkpoint is a folder. Move it, or choose another path."
        )
    folder.make()
    if team.rank == 0:
        folder.watch(manifest.MANIFEST)
        folder.touch(manifest.claim_name(save_id, 0))
    team.barrier()  # rank 0's claim exists
    at_home = team.rank == 0 or folder.size(manifest.claim_name(save_id, 0)) is not None
    if not at_home:
        folder.watch(manifest.MANIFEST)
        folder.touch(manifest.claim_name(save_id, team.rank))
    if team.decide(at_home, all):  # otherwise every other disk's claims now exist
        return [0] * team.size
    claims = [] if at_home else [name for name in folder.files() if manifest.save_id_of(name) == save_id]
    leader = 0 if at_home else min([team.rank, *(rank for name in claims if (rank := manifest.claimant(name)))])
    return team.decide(leader, _settled)


def _settled(leaders: list[int]) -> list[int]:
    """A stale listing can make a rank follow one that follows another."""
    for rank, leader in enumerate(leaders):
        leaders[rank] = leaders[leader]
    return leaders


class Refused(CheckpointError):
    """Another job came between, so this save has not been committed on this disk and never can be."""


def reserve(folder: Folder, save_id: str, rank: int, data: bytes) -> list[str]:
    """Make ready to publish, and return the data files of other saves that are here now."""
    with _claim_needed(folder):
        folder.reserve(manifest.claim_name(save_id, rank), data)
    others = (name for name in folder.files() if manifest.save_id_of(name) not in (None, save_id))
    return [name for name in others if manifest.claimant(name) is None]


def publish(folder: Folder, save_id: str, rank: int, data: bytes) -> None:
    with _claim_needed(folder):
        folder.publish(manifest.claim_name(save_id, rank), manifest.MANIFEST, data)


@contextmanager
def _claim_needed(folder: Folder) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise Refused(
            f"another job saved to {folder.path}, or removed it, while this save was writing. "
            "Give each job a path of its own."
        ) from None


def shut_out_others(folder: Folder, save_id: str) -> bool:
    """Delete every claim, and say whether this save is still the checkpoint here."""
    claims = [name for name in folder.files() if manifest.claimant(name) is not None]
    abort_uploads(folder, {manifest.save_id_of(name) for name in claims} - {save_id})
    for name in claims:
        folder.delete(name)
    current = manifest.peek(folder)
    return current is not None and current[1] == save_id


def abort_uploads(folder: Folder, save_ids: Collection[str | None]) -> None:
    """Free what killed saves were uploading. Call it before deleting their claims, which are the only sign of it."""
    if save_ids:
        with suppress(OSError):  # it takes a permission of its own, and a lifecycle rule does the same
            folder.abort_uploads(lambda name: manifest.save_id_of(name) in save_ids)


def discard(folder: Folder, save_id: str) -> None:
    """Delete what a failed save left on this disk. What cannot be deleted now goes at the next save."""
    with suppress(Exception):
        ours = [name for name in folder.files() if manifest.save_id_of(name) == save_id]
        for name in sorted(ours, key=lambda name: manifest.claimant(name) is None):
            folder.delete(name)


class Clock:
    """Gives each save a number above that of every checkpoint it could be compared with.

    The wall clock orders unrelated folders. It may be set back or differ between hosts, so the number is also raised
    above the checkpoints beside this one and those that this process has saved or loaded.
    """

    def __init__(self) -> None:
        self._newest = 0
        self._orders: dict[str, int] = {}  # by path, as they were when last seen

    def observe(self, order: int, folder: Folder | None = None) -> None:
        if order < _MAX_CREDIBLE_ORDER:
            self._newest = max(self._newest, order)
            if folder is not None:
                self._orders[folder.path] = order

    def look_beside(self, folder: Folder, advance: Callable[[], None] = lambda: None) -> Folder | None:
        """Observe the checkpoints at and beside a folder, and return the newest."""
        siblings = []
        with suppress(OSError):
            parent = folder.parent()
            siblings = [parent.child(name) for name in parent.folders() if parent / name != folder.path]
        self._orders.pop(folder.path, None)
        for each in (folder, *siblings):
            if each.path not in self._orders:
                advance()
                with suppress(OSError, CheckpointError):
                    if (head := manifest.peek(each)) is not None:
                        self.observe(head[0], each)
        known = [each for each in (folder, *siblings) if each.path in self._orders]
        return max(known, key=lambda each: self._orders[each.path], default=None)

    def next(self) -> int:
        return max(time.time_ns(), self._newest + 1)


clock = Clock()
