"""The steps that keep a path wholly old or wholly new, even when two jobs save to it at once.

A save starts by creating a claim, and commits by renaming that claim to be the manifest. Whoever clears away another
save's files deletes its claims first, and then looks at the manifest: after that, the other save either is the
checkpoint or never can be.
"""

import time
from contextlib import suppress

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats import manifest
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.storage.base import Folder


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
        folder.touch(manifest.claim_name(save_id, 0))
    team.barrier()  # rank 0's claim exists
    at_home = team.rank == 0 or folder.size(manifest.claim_name(save_id, 0)) is not None
    if not at_home:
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


def publish(folder: Folder, save_id: str, rank: int, data: bytes) -> None:
    try:
        folder.publish(manifest.claim_name(save_id, rank), manifest.MANIFEST, data)
    except FileNotFoundError:
        raise CheckpointError(
            f"another job saved to {folder.path}, or removed it, while this save was writing. "
            "Give each job a path of its own."
        ) from None


def clear_debris(folder: Folder) -> None:
    """Delete every file of ours that the committed checkpoint does not need."""
    data_files = [name for name in folder.files() if manifest.save_id_of(name) and manifest.claimant(name) is None]
    # Listed second, so that a save whose data we saw cannot have a claim that we did not see.
    for name in folder.files():
        if manifest.claimant(name) is not None:
            folder.delete(name)
    if (current := manifest.peek(folder)) is not None:
        for name in data_files:
            if manifest.save_id_of(name) != current[1]:
                folder.delete(name)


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
        self._looked_at: set[str] = set()

    def observe(self, order: int) -> None:
        self._newest = max(self._newest, order)

    def next_beside(self, folder: Folder) -> int:
        siblings = []
        with suppress(OSError):
            parent = folder.parent()
            siblings = [parent.child(name) for name in parent.folders() if parent / name not in self._looked_at]
        for each in (folder, *siblings):
            with suppress(OSError, CheckpointError):
                if (head := manifest.peek(each)) is not None:
                    self.observe(head[0])
                    self._looked_at.add(each.path)
        return min(max(time.time_ns(), self._newest + 1), 2**63 - 1)


clock = Clock()
