"""Which stored boxes fill a wanted one, and who sends them to ranks that cannot see their file."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from sharded_ckpt.planning.boxes import Box, intersect, tiles


class Overlap(NamedTuple):
    piece: int  # index of the stored box
    source: Box  # relative to the stored box
    target: Box  # relative to the wanted box


class Stream(NamedTuple):
    """One list of boxes, read once by `server` and relayed down a binary tree of the ranks that want it."""

    number: int
    server: int
    digest: Hashable
    clients: tuple[int, ...]

    def parent(self, client: int) -> int:
        index = self.clients.index(client)
        return self.server if index == 0 else self.clients[(index - 1) // 2]

    def children(self, client: int) -> tuple[int, ...]:
        index = self.clients.index(client)
        return self.clients[2 * index + 1 : 2 * index + 3]


def overlaps(stored: Sequence[Box], wanted: Box) -> list[Overlap] | None:
    """The parts of the stored boxes that fill `wanted`; None unless they fill each element exactly once."""
    found = [(piece, common) for piece, box in enumerate(stored) if (common := intersect(box, wanted)) is not None]
    if not tiles([common for _, common in found], wanted):
        return None
    return [Overlap(piece, common.relative_to(stored[piece]), common.relative_to(wanted)) for piece, common in found]


def choose_servers(holders: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """Give each file to the least busy of the ranks that can see it."""
    load: Counter[int] = Counter()
    servers = {}
    for file in sorted(holders, key=lambda file: (len(holders[file]), file)):
        servers[file] = min(holders[file], key=load.__getitem__)
        load[servers[file]] += 1
    return servers


def plan_streams(asked: Sequence[Sequence[tuple[int, Hashable]]]) -> list[list[Stream]]:
    """From each rank's (server, digest of the boxes asked of it), give each rank its streams in running order.

    All ranks follow one order, so the first unfinished stream can always run and none can deadlock. Sorting by
    the distance from server to client lets different servers work at the same time.
    """
    world_size = len(asked)
    clients: defaultdict[tuple[int, Hashable], list[int]] = defaultdict(list)
    for rank, requests in enumerate(asked):
        for request in requests:
            clients[request].append(rank)
    ordered = sorted(clients.items(), key=lambda item: (item[1][0] - item[0][0]) % world_size)
    streams: list[list[Stream]] = [[] for _ in asked]
    for number, ((server, digest), ranks) in enumerate(ordered):
        stream = Stream(number, server, digest, tuple(ranks))
        for rank in {server, *ranks}:
            streams[rank].append(stream)
    return streams
