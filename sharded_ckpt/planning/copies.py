"""Which data files are copied to other node-local disks, and to which ranks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Above this, a rank's own state is a shard in all but name, and rank 0's disk is not asked to hold it.
MAX_GATHERED_BYTES = 64 * 2**20


class Written(NamedTuple):
    """One rank's files."""

    sizes: tuple[tuple[str, int], ...]  # by name
    has_shards: bool  # False if they hold only the rank's own values, such as its random state

    @property
    def size(self) -> int:
        return sum(size for _, size in self.sizes)


class Copy(NamedTuple):
    sender: int  # who wrote the file
    receiver: int
    name: str
    size: int


def fits_on_one_disk(disks: Sequence[int], files: Mapping[int, Written]) -> bool:
    """Whether rank 0's disk has everything but some small per-rank state, as after a DDP save."""
    away = [file for rank, file in files.items() if disks[rank] != 0]
    return not any(file.has_shards or file.size > MAX_GATHERED_BYTES for file in away)


def plan_copies(disks: Sequence[int], files: Mapping[int, Written], replicas: int) -> list[Copy]:
    """The copies, in an order that every rank follows so that none can deadlock.

    Each file goes to the next `replicas - 1` disks. If that can make rank 0's disk whole, it goes there as well.
    """
    members: defaultdict[int, list[int]] = defaultdict(list)
    for rank, disk in enumerate(disks):
        members[disk].append(rank)
    ring = sorted(members)
    position = {disk: number for number, disk in enumerate(ring)}
    gather = fits_on_one_disk(disks, files)
    turns: list[tuple[int, Copy]] = []
    for sender, file in files.items():
        here = position[disks[sender]]
        steps = set(range(1, min(replicas, len(ring)))) | ({len(ring) - here} if gather and here else set())
        for step in steps:
            receivers = members[ring[(here + step) % len(ring)]]
            receiver = receivers[members[disks[sender]].index(sender) % len(receivers)]
            turns += [(step, Copy(sender, receiver, name, size)) for name, size in file.sizes]
    return [copy for _, copy in sorted(turns)]
