"""The ranks agree on who writes what. Rank 0 keeps its planners, so a structure that it knows is not sent again."""

from collections import ChainMap, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from sharded_ckpt.errors import CheckpointError, name_ranks, shared, some
from sharded_ckpt.formats.native import manifest
from sharded_ckpt.formats.native.file_names import new_save_id
from sharded_ckpt.planning.boxes import KeyPath, dotted
from sharded_ckpt.planning.sharing import plan_kept
from sharded_ckpt.planning.writes import Inventory, Node, Planner, ReplicaWriters, Version, WritePlan
from sharded_ckpt.reporting import warn
from sharded_ckpt.saving.inventory import RankInventory, check_optimizer_steps, different_steps_error
from sharded_ckpt.state.steps import Step


@dataclass
class KnownPlan:
    planner: Planner
    last_path: str | None = None  # where it was last saved on a disk


KnownPlans = dict[tuple[bytes, ...], KnownPlan]  # by the ranks' digests, oldest first
# A job may take turns between a few states, such as its weights alone and all of it.
_MAX_KNOWN_PLANS = 3


class InventoryDigest(NamedTuple):
    """A rank's first report. Lists here have one item for the structure and one for the values."""

    structure: bytes
    sections: list[Sequence[Hashable]]

    @staticmethod
    def of(inventories: Sequence[RankInventory]) -> "InventoryDigest":
        return InventoryDigest(inventories[0].digest, [each.inventory.sections for each in inventories])


class InventoryRequest(NamedTuple):
    save_id: str
    sections: list[list[Hashable] | None]  # to be sent; None if the inventory is not needed either


class _Described(NamedTuple):
    inventory: Inventory | None
    sections: dict[Hashable, list[Node]]
    fingerprints: NDArray[np.uint64]


class InventoryReply(NamedTuple):
    listings: list[_Described]
    untrusted: dict[str, list[str]]

    @staticmethod
    def to(
        question: InventoryRequest, inventories: Sequence[RankInventory], untrusted: dict[str, list[str]]
    ) -> "InventoryReply":
        listings = [
            _Described(
                None if asked is None else each.inventory,
                {digest: each.sections[digest] for digest in asked or ()},
                each.fingerprints,
            )
            for asked, each in zip(question.sections, inventories, strict=True)
        ]
        return InventoryReply(listings, untrusted)


class Assignment:
    """Rank 0's side of one save."""

    known: KnownPlan
    structure: WritePlan
    values: WritePlan
    _kept: frozenset[int] = frozenset()  # rows of the structure

    def __init__(self, plans: KnownPlans) -> None:
        self._plans = plans

    def ask(self, offers: list[InventoryDigest]) -> list[InventoryRequest]:
        """Name the save, and ask for each section from the first rank that has it."""
        self._save_id = new_save_id()
        self._digests = tuple(offer.structure for offer in offers)
        self._reused = self._plans.pop(self._digests, None)
        structures = _first_mentions([offer.sections[0] for offer in offers])
        values = _first_mentions([offer.sections[1] for offer in offers])
        return [
            InventoryRequest(self._save_id, [None if self._reused else structure, value])
            for structure, value in zip(structures, values, strict=True)
        ]

    def assign(
        self, answers: list[InventoryReply], home: Sequence[int], *, weights_only: bool
    ) -> list[tuple[bytes, bytes]]:
        """For each rank, which of its structure's nodes it writes, and which of its values."""
        structures, values = zip(*(answer.listings for answer in answers), strict=True)
        turns = ChainMap(*(each.planner.turns for each in reversed(self._plans.values())))
        self.known = self._plans[self._digests] = self._reused or KnownPlan(_planner_of(structures, turns))
        for old in list(self._plans)[:-_MAX_KNOWN_PLANS]:
            del self._plans[old]
        try:
            self.structure = self.known.planner.plan([each.fingerprints for each in structures], home)
            self.values = _planner_of(values, {}).plan([each.fingerprints for each in values], home)
        except CheckpointError as error:
            raise shared(error) from None
        check_optimizer_steps(self.structure, self.values)
        if drifted := self.structure.drifted:
            warn(
                f"Ranks that should have equal copies of {some(map(dotted, drifted), 3)} do not, as after local steps "
                "under no_sync. The lowest rank's copy of every replicated tensor is saved, and the others are not."
            )
        untrusted = {name: classes for answer in answers for name, classes in answer.untrusted.items()}
        if untrusted and weights_only:
            listed = some(f"{name} ({', '.join(classes)})" for name, classes in untrusted.items())
            warn(
                f"These values had to be pickled, and loading them will need weights_only=False or "
                f"torch.serialization.add_safe_globals: {listed}. Plain values and tensors need neither."
            )
        return list(zip(self.structure.writes, self.values.writes, strict=True))

    def keep(self, unchanged: list[bytes]) -> list[bytes]:
        """From the nodes that each rank found unchanged, those for its kept file."""
        self._kept, bits = plan_kept(self.structure, unchanged)
        return bits

    @property
    def is_first_of_its_plan(self) -> bool:
        return self._reused is None

    def manifest(self, files: list[manifest.File], order: int) -> manifest.Manifest:
        distinct: dict[tuple[Version, ...], int] = {}
        values: dict[KeyPath, list[manifest.Entry]] = {}
        for entry in _entries(self.values, distinct, frozenset()):
            values.setdefault(entry.path, []).append(entry)
        entries = []
        for entry in _entries(self.structure, distinct, self._kept):
            if entry.kind == "value":
                entries += values[entry.path]
            else:
                entries.append(entry)
        layouts = [tuple(manifest.ManifestVersion(*version) for version in layout) for layout in distinct]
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


def _planner_of(listings: Sequence[_Described], turns: ReplicaWriters) -> Planner:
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


def agreed_step(steps: Sequence[Step | None]) -> int | None:
    """The step to record. A checkpoint is of one step, so ranks that are at different ones commit nothing."""
    if (first := next(filter(None, steps), None)) is None:
        return None
    ranks_at: defaultdict[int, list[int]] = defaultdict(list)
    for rank, step in enumerate(steps):
        if step is not None and step.is_global and step.found_in == first.found_in:
            ranks_at[step.number].append(rank)
    if len(ranks_at) > 1:
        found = some((f"{number} on {name_ranks(ranks)}" for number, ranks in ranks_at.items()), 4)
        raise different_steps_error(f"{first.found_in} is {found}")
    return first.number
