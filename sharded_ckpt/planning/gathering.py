"""How boxes reach rank 0 in the order in which it writes them: in batches of bounded size, up a tree of the ranks."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from sharded_ckpt.planning.boxes import Box, KeyPath, intersect

ALIGNMENT = 16
_MAX_CHILDREN = 16
# Every rank sends something this often, so that its connection does not time out while others' boxes are written.
_KEEP_ALIVE_BATCHES = 64
# So little is quicker through the store than over connections that have to be made first.
_MAX_STORE_BYTES_OF_A_RANK = 2**20


class Wanted(NamedTuple):
    """A box of a tensor whose own boxes lie on the ranks."""

    path: KeyPath
    itemsize: int
    held: Sequence[Box]
    holders: Sequence[int]
    box: Box


class Share(NamedTuple):
    """Part of one of a rank's boxes."""

    path: KeyPath
    number: int  # of the box, among those that the rank has of this tensor
    part: Box  # relative to it
    start: int  # in the rank's message


class Message(NamedTuple):
    """A rank's own shares of one batch, followed by its children's messages."""

    shares: list[Share]
    own_bytes: int
    children: list[tuple[int, int]]  # rank and bytes


class Duty(NamedTuple):
    parent: int
    messages: list[Message]
    through_store: bool


Arrival = list[tuple[int, Box]]  # of a wanted box: where each part starts in rank 0's message, and what it fills


def plan_gather(
    wanted: Iterable[Wanted], world_size: int, batch_bytes: int, store_bytes: int
) -> tuple[list[Duty], list[list[Arrival]]]:
    """Each rank's duty, and for each of rank 0's messages the boxes that it brings."""
    batches = [_Batch(each) for each in _batches(wanted, batch_bytes)]
    totals: Counter[int] = Counter()
    for batch in batches:
        totals.update(batch.sizes)
    del totals[0]
    through_store = totals.total() <= store_bytes and max(totals.values(), default=0) <= _MAX_STORE_BYTES_OF_A_RANK
    parents = [0] * world_size if through_store else _parents(world_size)
    duties, arrivals = [Duty(parent, [], through_store) for parent in parents], []
    for number, batch in enumerate(batches):
        if not through_store and number % _KEEP_ALIVE_BATCHES == 0:
            batch.sizes.update(dict.fromkeys(totals, ALIGNMENT))
        below: defaultdict[int, Counter[int]] = defaultdict(Counter)
        # A subtree is a range of ranks, so the shares reach rank 0 in the order of the ranks.
        starts, position = {}, 0
        for rank, size in sorted(batch.sizes.items()):
            starts[rank], position = position, position + size
            while rank:
                below[parents[rank]][rank] += size
                rank = parents[rank]
        for rank in {*batch.sizes, *below}:
            duties[rank].messages.append(Message(batch.shares[rank], batch.sizes[rank], sorted(below[rank].items())))
        arrivals.append([[(starts[rank] + start, box) for rank, start, box in parts] for parts in batch.parts])
    return duties, arrivals


class _Batch:
    def __init__(self, wanted: list[Wanted]) -> None:
        self.shares: defaultdict[int, list[Share]] = defaultdict(list)
        self.sizes: Counter[int] = Counter()
        self.parts: list[list[tuple[int, int, Box]]] = []
        found: dict[Hashable, list[tuple[int, int, Box, Box]]] = {}
        for path, itemsize, held, holders, box in wanted:
            if (key := (id(held), id(holders), box)) not in found:
                found[key] = list(_overlaps(held, holders, box))
            self.parts.append([])
            for rank, number, source, target in found[key]:
                self.shares[rank].append(Share(path, number, source, self.sizes[rank]))
                self.parts[-1].append((rank, self.sizes[rank], target))
                self.sizes[rank] += -(-source.volume * itemsize // ALIGNMENT) * ALIGNMENT


def _overlaps(held: Sequence[Box], holders: Sequence[int], wanted: Box) -> Iterator[tuple[int, int, Box, Box]]:
    counts: Counter[int] = Counter()
    for box, rank in zip(held, holders, strict=True):
        if (common := intersect(box, wanted)) is not None:
            yield rank, counts[rank], common.relative_to(box), common.relative_to(wanted)
        counts[rank] += 1


def _batches(wanted: Iterable[Wanted], batch_bytes: int) -> Iterator[list[Wanted]]:
    batch: list[Wanted] = []
    room = batch_bytes
    for each in wanted:
        if (size := each.box.volume * each.itemsize) > room and batch:
            yield batch
            batch, room = [], batch_bytes
        batch.append(each)
        room -= size
    if batch:
        yield batch


def _parents(world_size: int) -> list[int]:
    parents, subtrees = [0] * world_size, [range(world_size)]
    while subtrees:
        ranks = subtrees.pop()
        step = -(-(len(ranks) - 1) // _MAX_CHILDREN)
        for child in ranks[1::step] if step else ():
            parents[child] = ranks.start
            subtrees.append(range(child, min(child + step, ranks.stop)))
    return parents
