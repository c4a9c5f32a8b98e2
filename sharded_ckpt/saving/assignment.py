"""The ranks agree on who writes what. Rank 0 keeps its planners, so a layout that it knows is not sent again."""

import secrets
from collections import ChainMap
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from sharded_ckpt.errors import CheckpointError, some
from sharded_ckpt.formats import manifest
from sharded_ckpt.notices import warn
from sharded_ckpt.planning.sharing import least_current_share, plan_kept
from sharded_ckpt.planning.writes import Inventory, Node, Path, Planner, Turns, Version, WritePlan
from sharded_ckpt.ranks.team import SharedFailure
from sharded_ckpt.saving.inventory import Stock, uneven_steps


@dataclass
class KnownLayout:
    planner: Planner
    last_path: str | None = None  # where it was last saved on a disk


# A job may take turns between a few layouts, such as its weights alone and its whole state.
_KEPT_LAYOUTS = 3
_known: dict[tuple[bytes, ...], KnownLayout] = {}


class Offer(NamedTuple):
    """A rank's first report. Lists here have one item for the layout and one for the values."""

    layout: bytes
    sections: list[Sequence[Hashable]]

    @staticmethod
    def of(stocks: Sequence[Stock]) -> "Offer":
        return Offer(stocks[0].digest, [stock.inventory.sections for stock in stocks])


class Question(NamedTuple):
    save_id: str
    sections: list[list[Hashable] | None]  # to be sent; None if the inventory is not needed either


class _Described(NamedTuple):
    inventory: Inventory | None
    sections: dict[Hashable, list[Node]]
    fingerprints: NDArray[np.uint64]


class Answer(NamedTuple):
    listings: list[_Described]
    untrusted: dict[str, list[str]]

    @staticmethod
    def to(question: Question, stocks: Sequence[Stock], untrusted: dict[str, list[str]]) -> "Answer":
        listings = [
            _Described(
                None if asked is None else stock.inventory,
                {digest: stock.sections[digest] for digest in asked or ()},
                stock.fingerprints,
            )
            for asked, stock in zip(question.sections, stocks, strict=True)
        ]
        return Answer(listings, untrusted)


class Assignment:
    """Rank 0's side of one save."""

    known: KnownLayout
    layout: WritePlan
    values: WritePlan
    _kept: frozenset[int] = frozenset()  # rows of the layout

    def ask(self, offers: list[Offer]) -> list[Question]:
        """Name the save, and ask for each section from the first rank that has it."""
        self._save_id = secrets.token_hex(8)  # not from `random`: a save must not draw from the user's streams
        self._digests = tuple(offer.layout for offer in offers)
        self._reused = _known.pop(self._digests, None)
        layouts = _first_mentions([offer.sections[0] for offer in offers])
        values = _first_mentions([offer.sections[1] for offer in offers])
        return [
            Question(self._save_id, [None if self._reused else layout, value])
            for layout, value in zip(layouts, values, strict=True)
        ]

    def assign(self, answers: list[Answer], home: Sequence[int], *, weights_only: bool) -> list[tuple[bytes, bytes]]:
        """For each rank, which of its layout's nodes it writes, and which of its values."""
        layouts, values = zip(*(answer.listings for answer in answers), strict=True)
        turns = ChainMap(*(each.planner.turns for each in reversed(_known.values())))
        self.known = _known[self._digests] = self._reused or KnownLayout(_planner_of(layouts, turns))
        for old in list(_known)[:-_KEPT_LAYOUTS]:
            del _known[old]
        try:
            self.layout = self.known.planner.plan([each.fingerprints for each in layouts], home)
            self.values = _planner_of(values, {}).plan([each.fingerprints for each in values], home)
        except CheckpointError as error:
            raise SharedFailure(str(error)) from None
        if message := uneven_steps(self.layout, self.values):
            warn(message)
        untrusted = {name: classes for answer in answers for name, classes in answer.untrusted.items()}
        if untrusted and weights_only:
            listed = some(f"{name} ({', '.join(classes)})" for name, classes in untrusted.items())
            warn(
                f"These values had to be pickled, and loading them will need weights_only=False or "
                f"torch.serialization.add_safe_globals: {listed}. Plain values and tensors need neither."
            )
        return list(zip(self.layout.writes, self.values.writes, strict=True))

    def keep(self, reports: list[tuple[bytes, tuple[int, int]]]) -> list[tuple[bytes, float]]:
        """From the nodes that each rank found unchanged, those for its kept file, with the `least_current_share`."""
        self._kept, bits = plan_kept(self.layout, [unchanged for unchanged, _ in reports])
        share = least_current_share([sizes for _, sizes in reports])
        return [(each, share) for each in bits]

    def manifest(self, files: list[manifest.File], order: int) -> manifest.Manifest:
        distinct: dict[tuple[Version, ...], int] = {}
        values: dict[Path, list[manifest.Entry]] = {}
        for entry in _entries(self.values, distinct, frozenset()):
            values.setdefault(entry.path, []).append(entry)
        entries = []
        for entry in _entries(self.layout, distinct, self._kept):
            if entry.kind == "value":
                entries += values[entry.path]
            else:
                entries.append(entry)
        layouts = [tuple(manifest.Version(*version) for version in layout) for layout in distinct]
        return manifest.Manifest(
            manifest.FORMAT_VERSION, self._save_id, order, [], len(self._digests), files, layouts, entries
        )


def _first_mentions(lists: list[Sequence[Hashable]]) -> list[list[Hashable]]:
    seen: set[Hashable] = set()
    firsts = []
    for each in lists:
        firsts.append([digest for digest in each if digest not in seen])
        seen.update(each)
    return firsts


def _planner_of(listings: Sequence[_Described], turns: Turns) -> Planner:
    sections = {digest: nodes for each in listings for digest, nodes in each.sections.items()}
    return Planner([each.inventory for each in listings if each.inventory is not None], sections, turns)


def _entries(plan: WritePlan, distinct: dict[tuple[Version, ...], int], kept: frozenset[int]) -> list[manifest.Entry]:
    """Adds the plan's layouts to `distinct`."""
    numbers = [distinct.setdefault(layout, len(distinct)) for layout in plan.layouts]
    return [
        manifest.Entry(
            node.path,
            node.kind,  # type: ignore[arg-type]
            numbers[layout],
            node.dtype,
            node.shape,
            manifest.NO_VALUE if node.value is None else msgspec.Raw(node.value),
            row in kept,
        )
        for row, (node, layout) in enumerate(zip(plan.nodes, plan.layout_of, strict=True))
    ]
