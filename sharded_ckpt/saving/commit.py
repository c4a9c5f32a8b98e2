"""The steps that keep a path wholly old or wholly new, even when two jobs save to it at once.

A save starts by creating a claim, and commits by renaming that claim to be the manifest. To clear away other saves'
files it lists them, commits, deletes their claims, and then checks that it is still the checkpoint on every disk: after
that, none of them can become it. S3 cannot rename, so there a save commits only if nobody has since it began.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.folders import abort_uploads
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


def discard(folder: Folder, save_id: str) -> None:
    """Delete what a failed save left on this disk. What cannot be deleted now goes at the next save."""
    with suppress(Exception):
        ours = [name for name in folder.files() if manifest.save_id_of(name) == save_id]
        for name in sorted(ours, key=lambda name: manifest.claimant(name) is None):
            folder.delete(name)
