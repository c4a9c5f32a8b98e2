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
    """A rank's place in a binary tree. Its root reads some files once, and each passes on what those below want."""

    number: int
    files: tuple[str, ...]  # that this rank itself wants from it
    parent: int | None
    children: tuple[int, ...]
    # Where all want the same, a rank need not tell its parent what.
    parent_knows: bool
    knows_children: bool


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


def plan_streams(asked: Sequence[Mapping[str, Hashable]], servers: Mapping[str, int]) -> list[list[Stream]]:
    """From each rank's files, with a digest of what it wants of each, give each rank its streams in running order.

    All ranks follow one order, so the first unfinished stream can always run and none can deadlock. Sorting by
    the distance from server to client lets different servers work at the same time.
    """
    clients: defaultdict[str, list[int]] = defaultdict(list)
    for rank, files in enumerate(asked):
        for name in files:
            clients[name].append(rank)
    trees: defaultdict[tuple[int, tuple[int, ...]], list[str]] = defaultdict(list)
    for name in sorted(clients):
        trees[servers[name], tuple(clients[name])].append(name)
    streams: list[list[Stream]] = [[] for _ in asked]
    ordered = sorted(trees.items(), key=lambda item: (item[0][1][0] - item[0][0]) % len(asked))
    for number, ((server, wanting), names) in enumerate(ordered):
        ranks = [server, *(rank for rank in wanting if rank != server)]
        is_alike = all(len({asked[rank][name] for rank in wanting}) == 1 for name in names)
        wants = [server in wanting, *[True] * (len(ranks) - 1)]
        for place, rank in enumerate(ranks):
            above, below = (place - 1) // 2, tuple(ranks[2 * place + 1 : 2 * place + 3])
            knowledge = is_alike and wants[above], is_alike and wants[place]
            streams[rank].append(
                Stream(number, tuple(names) * wants[place], ranks[above] if place else None, below, *knowledge)
            )
    return streams
