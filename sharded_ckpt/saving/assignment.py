"""The ranks agree on who writes what. Rank 0 keeps its planners, so a layout that it knows is not sent again."""

import secrets
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from sharded_ckpt.errors import CheckpointError, some
from sharded_ckpt.formats import manifest
from sharded_ckpt.notices import warn
from sharded_ckpt.planning.sharing import plan_kept
from sharded_ckpt.planning.writes import Inventory, Node, Path, Planner, Version, WritePlan
from sharded_ckpt.ranks.team import SharedFailure
from sharded_ckpt.saving.inventory import Stock, uneven_steps

# A job may take turns between two layouts, such as its weights alone and its whole state.
_KEPT_PLANNERS = 2
_planners: dict[tuple[bytes, ...], Planner] = {}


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

    layout: WritePlan
    values: WritePlan
    _kept: frozenset[int] = frozenset()  # rows of the layout

    def ask(self, offers: list[Offer]) -> list[Question]:
        """Name the save, and ask for each section from the first rank that has it."""
        self._save_id = secrets.token_hex(8)  # not from `random`: a save must not draw from the user's streams
        self._digests = tuple(offer.layout for offer in offers)
        self._known = _planners.pop(self._digests, None)
        layouts = _first_mentions([offer.sections[0] for offer in offers])
        values = _first_mentions([offer.sections[1] for offer in offers])
        return [
            Question(self._save_id, [None if self._known else layout, value])
            for layout, value in zip(layouts, values, strict=True)
        ]

    def assign(self, answers: list[Answer], home: Sequence[int], *, weights_only: bool) -> list[tuple[bytes, bytes]]:
        """For each rank, which of its layout's nodes it writes, and which of its values."""
        layouts, values = zip(*(answer.listings for answer in answers), strict=True)
        planner = _planners[self._digests] = self._known or _planner_of(layouts)
        for old in list(_planners)[:-_KEPT_PLANNERS]:
            del _planners[old]
        try:
            self.layout = planner.plan([each.fingerprints for each in layouts], home)
            self.values = _planner_of(values).plan([each.fingerprints for each in values], home)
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

    def keep(self, unchanged: list[bytes]) -> list[bytes]:
        """From the nodes that each rank found unchanged, those that it puts in its kept file."""
        self._kept, bits = plan_kept(self.layout, unchanged)
        return bits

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


def _planner_of(listings: Sequence[_Described]) -> Planner:
    sections = {digest: nodes for each in listings for digest, nodes in each.sections.items()}
    return Planner([each.inventory for each in listings if each.inventory is not None], sections)


def _entries(plan: WritePlan, distinct: dict[tuple[Version, ...], int], kept: frozenset[int]) -> list[manifest.Entry]:
    """Adds the plan's layouts to `distinct`."""
    numbers = [distinct.setdefault(layout, len(distinct)) for layout in plan.layouts]
    return [
        manifest.Entry(
            path,
            kind,  # type: ignore[arg-type]
            numbers[layout],
            dtype,
            shape,
            manifest.NO_VALUE if value is None else msgspec.Raw(value),
            row in kept,
        )
        for row, ((path, kind, dtype, shape, value), layout) in enumerate(zip(plan.nodes, plan.layout_of, strict=True))
    ]
