"""Merge what every rank holds into one list of entries, and give each box one writer.

Ranks and entries form a matrix. Entries whose columns are equal are worked out once, so the cost follows the number
of distinct layouts and not ranks times tensors.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from sharded_ckpt.errors import CheckpointMismatchError, name_ranks, rank_ranges
from sharded_ckpt.planning.boxes import Box, KeyPath, Shape, dotted, tiles, whole

RankRanges = tuple[tuple[int, int], ...]

# Every rank reads back every file that holds replicated tensors, so past this many, more writers only slow a load.
MAX_REPLICA_WRITERS = 32


class Node(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One place in the state's tree. Ranks that describe a place with equal nodes share one entry."""

    path: KeyPath
    kind: str
    dtype: str | None = None
    shape: Shape | None = None
    value: bytes | None = None  # JSON


# For each replicated tensor: how many ranks could write it, and which of them does.
ReplicaWriters = Mapping[Node, tuple[int, int]]


class Holding(NamedTuple):
    """A rank's boxes of one tensor, and the ranks that hold that same tensor with it."""

    boxes: tuple[Box, ...]
    peers: tuple[int, ...] | None  # None: all ranks. Empty: no other rank is known to.
    is_replica: bool = False  # a wrapper or a mesh says that other ranks have these very boxes, with these values


# Every inventory's first two holdings. They fill most of the matrix, and are recognised without a lookup.
NO_BOXES, NO_DATA = 0, 1
COMMON_HOLDINGS = (Holding((), None), Holding((), ()))
_ABSENT = -1


class Inventory(NamedTuple):
    """What one rank holds."""

    sections: Sequence[Hashable]  # digests of runs of nodes; most are the same on all ranks
    holdings: Sequence[Holding]
    holding_of: NDArray[np.int32]  # for each of its nodes

    def needing_proof(self) -> NDArray[np.intp]:
        """The nodes with content that may differ from another rank's copy."""
        doubtful = np.array(
            [bool(each.boxes) and (each.peers is not None or each.is_replica) for each in self.holdings]
        )
        return np.flatnonzero(doubtful[self.holding_of])


class Version(NamedTuple):
    """One value of an entry: the ranks that had it, and its boxes with the rank that writes each."""

    ranks: RankRanges
    boxes: tuple[tuple[int, Shape, Shape], ...]


@dataclass
class WritePlan:
    nodes: list[Node]
    layout_of: list[int]
    layouts: list[tuple[Version, ...]]
    rows_of_rank: list[NDArray[np.intp]]  # where each of a rank's nodes is in `nodes`
    writes: list[bytes]  # for each rank, a bit for each of its nodes
    fingerprints: NDArray[np.uint64]  # nodes x ranks
    drifted: list[KeyPath]  # replicas that proved unequal, so that only the lowest rank's are stored


class _Candidate(NamedTuple):
    ranks: RankRanges
    holders: dict[tuple[Box, ...], list[int]]


class Planner:
    """Plans saves of one layout. It reuses its plan while the disks and the ranks whose contents agree are the same."""

    def __init__(
        self, inventories: Sequence[Inventory], sections: Mapping[Hashable, Sequence[Node]], earlier: ReplicaWriters
    ) -> None:
        """A replicated tensor keeps the writer that it had `earlier`, so that its file can be shared."""
        index: dict[Node, int] = {}
        rows_of_section: dict[Hashable, NDArray[np.intp]] = {}
        for digest in dict.fromkeys(digest for inventory in inventories for digest in inventory.sections):
            numbers = [index.setdefault(node, len(index)) for node in sections[digest]]
            rows_of_section[digest] = np.array(numbers, dtype=np.intp)
        self._nodes = list(index)
        self.turns = {node: earlier[node] for node in index if node in earlier} if earlier else {}
        self._holdings = [inventory.holdings for inventory in inventories]
        self._rows_of_rank = [np.concatenate([rows_of_section[d] for d in each.sections]) for each in inventories]
        self._held = np.full((len(index), len(inventories)), _ABSENT, dtype=np.int32)
        self._proved_rows = []
        for rank, (inventory, rows) in enumerate(zip(inventories, self._rows_of_rank, strict=True)):
            self._held[rows, rank] = inventory.holding_of
            self._proved_rows.append(rows[inventory.needing_proof()])
        self._last: tuple[object, WritePlan] | None = None

    def plan(self, fingerprints: Sequence[NDArray[np.uint64]], home: Collection[int]) -> WritePlan:
        """`fingerprints` are each rank's, of the nodes that need proof.

        Of the ranks that hold the same box, those in `home` (rank 0's disk) are preferred.
        """
        matrix = np.zeros(self._held.shape, dtype=np.uint64)
        for rank, (rows, values) in enumerate(zip(self._proved_rows, fingerprints, strict=True)):
            matrix[rows, rank] = values
        labels = {row: _labels(matrix[row]) for row in np.flatnonzero((matrix != matrix[:, :1]).any(axis=1)).tolist()}
        conditions = frozenset(home), {row: each.tobytes() for row, each in labels.items()}
        if self._last is None or self._last[0] != conditions:
            self._last = conditions, self._plan(labels, frozenset(home), matrix)
        return replace(self._last[1], fingerprints=matrix)

    def _plan(
        self, labels: Mapping[int, NDArray[np.intp]], home: frozenset[int], fingerprints: NDArray[np.uint64]
    ) -> WritePlan:
        nodes, layouts = self._nodes, _Layouts(self._holdings, home, self.turns)
        unequal = [row for row, each in labels.items() if layouts.replicas_differ(self._held[row], each)]
        # Some optimizers keep each rank's own state for equal weights. That is no drift, and all of it is stored.
        is_own = all(
            nodes[row].path[-3:-2] == ("state",) and layouts.is_whole(nodes[row], self._held[row]) for row in unequal
        )
        own, drifted = (set(unequal), []) if is_own else (set(), [nodes[row].path for row in unequal])
        layouts.use_first_replica = bool(drifted)
        layout_of = np.zeros(len(nodes), dtype=np.intp)
        # New ones go largest first, which spreads replicas evenly.
        for row in sorted(range(len(nodes)), key=lambda n: (nodes[n] not in self.turns, -prod(nodes[n].shape or ()))):
            layout_of[row] = layouts.choose(nodes[row], self._held[row], labels.get(row), per_rank=row in own)
        writers = np.zeros((len(layouts.distinct), len(self._holdings)), dtype=np.bool_)
        for number, layout in enumerate(layouts.distinct):
            writers[number, [rank for version in layout for rank, _, _ in version.boxes]] = True
        written = [
            np.packbits(writers[layout_of[rows], rank]).tobytes() for rank, rows in enumerate(self._rows_of_rank)
        ]
        return WritePlan(
            nodes, layout_of.tolist(), list(layouts.distinct), self._rows_of_rank, written, fingerprints, drifted
        )


def chosen(bits: bytes) -> list[int]:
    """The numbers of the nodes whose bit is set."""
    return np.flatnonzero(np.unpackbits(np.frombuffer(bits, dtype=np.uint8))).tolist()


class _Layouts:
    """The distinct layouts so far, and how much each replica has been given to write."""

    def __init__(
        self, holdings: Sequence[Sequence[Holding]], home: frozenset[int], turns: dict[Node, tuple[int, int]]
    ) -> None:
        self._turns = turns
        self.distinct: dict[tuple[Version, ...], int] = {}
        self._holdings = holdings
        self._home = home
        self._classes: dict[Hashable, tuple[list[_Candidate], int, dict[int, int]]] = {}
        self._load: dict[int, list[int]] = {}
        self._differ: dict[tuple[bytes, bytes], bool] = {}
        self.use_first_replica = False  # or tensors from replicas that have drifted apart would make up one model

    def replicas_differ(self, held: NDArray[np.int32], labels: NDArray[np.intp]) -> bool:
        if (key := (held.tobytes(), labels.tobytes())) not in self._differ:
            contents = {(holding, labels[rank]) for rank, holding in self._held_by(held) if holding.is_replica}
            self._differ[key] = len(contents) > len({holding for holding, _ in contents})
        return self._differ[key]

    def is_whole(self, node: Node, held: NDArray[np.int32]) -> bool:
        return all(holding.boxes == (whole(node.shape or ()),) for _, holding in self._held_by(held))

    def _held_by(self, held: NDArray[np.int32]) -> list[tuple[int, Holding]]:
        return [(rank, self._holdings[rank][held[rank]]) for rank in np.flatnonzero(held > NO_BOXES).tolist()]

    def choose(self, node: Node, held: NDArray[np.int32], labels: NDArray[np.intp] | None, *, per_rank: bool) -> int:
        key = (node.shape, held.tobytes(), None if labels is None else labels.tobytes(), per_rank)
        if key not in self._classes:
            found = self._candidates(node, held, labels, per_rank=per_rank)
            most = max((len(ranks) for candidate in found for ranks in candidate.holders.values()), default=1)
            self._classes[key] = found, min(most, MAX_REPLICA_WRITERS), {}
        candidates, replicas, layout_of_turn = self._classes[key]
        turn = 0
        if replicas > 1 and node.shape is not None:
            load = self._load.setdefault(replicas, [0] * replicas)
            among, turn = self._turns.get(node, (0, 0))
            if among != replicas:
                turn = load.index(min(load))
                self._turns[node] = replicas, turn
            load[turn] += prod(node.shape)
        if turn not in layout_of_turn:
            layout = tuple(_version(candidate, turn, replicas) for candidate in candidates)
            layout_of_turn[turn] = self.distinct.setdefault(layout, len(self.distinct))
        return layout_of_turn[turn]

    def _candidates(
        self, node: Node, held: NDArray[np.int32], labels: NDArray[np.intp] | None, *, per_rank: bool
    ) -> list[_Candidate]:
        """The different values that the ranks hold under this node."""
        if node.shape is None:
            return [_Candidate(rank_ranges(np.flatnonzero(held != _ABSENT).tolist()), {})]
        groups: defaultdict[Hashable, dict[int, tuple[Box, ...]]] = defaultdict(dict)
        if (held == NO_BOXES).any():
            groups[None] = {}
        holdings = self._held_by(held)
        for rank, (boxes, peers, _) in holdings:
            groups[rank if peers == () or per_rank else peers][rank] = boxes
        are_replicas = any(holding.is_replica for _, holding in holdings)
        # Separate groups share one stored value only where their contents proved equal.
        equal: defaultdict[Hashable, dict[int, tuple[Box, ...]]] = defaultdict(dict)
        for group, members in groups.items():
            contents = ((boxes, 0 if labels is None else labels[rank]) for rank, boxes in members.items() if boxes)
            equal[None if group is None else frozenset(contents)].update(members)
        found = []
        for signature, members in equal.items():
            holders: defaultdict[tuple[Box, ...], list[int]] = defaultdict(list)
            for rank in sorted(members):
                holders[members[rank]].append(rank)
            if not tiles([box for boxes in holders for box in boxes], whole(node.shape)):
                raise CheckpointMismatchError(
                    f"The shards of {dotted(node.path)} on {name_ranks(members or range(len(held)))} do not add up to "
                    f"its shape {list(node.shape)}. Every rank that holds part of it must take part in the save, with "
                    "the same name, dtype and global shape."
                )
            # A sharded tensor is every rank's. A replica that some ranks lack belongs to those that have it.
            is_everyones = signature is None and not (are_replicas and (held == _ABSENT).any())
            ranks = ((0, len(held)),) if is_everyones else rank_ranges(sorted(members))
            preferred = {boxes: [r for r in each if r in self._home] or each for boxes, each in holders.items()}
            if are_replicas and self.use_first_replica:
                preferred = {boxes: each[:1] for boxes, each in holders.items()}
            found.append(_Candidate(ranks, {boxes: each for boxes, each in preferred.items() if boxes}))
        return found


def _version(candidate: _Candidate, turn: int, replicas: int) -> Version:
    # Turns are spread over all the holders, so that the writers sit on different nodes.
    return Version(
        candidate.ranks,
        tuple(
            (ranks[turn * len(ranks) // replicas], *box) for boxes, ranks in candidate.holders.items() for box in boxes
        ),
    )


def _labels(fingerprints: NDArray[np.uint64]) -> NDArray[np.intp]:
    """Name each rank's content by the first rank that has it, which is the same for entries that vary alike."""
    _, first, inverse = np.unique(fingerprints, return_index=True, return_inverse=True)
    return first[inverse]
