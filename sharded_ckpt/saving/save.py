"""One rank's part in one save, once the state is captured: meet, agree, write, commit."""

import functools
import math
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from sharded_ckpt.errors import count_ranks
from sharded_ckpt.formats.native import manifest, single_file
from sharded_ckpt.memory import collector_paused
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import KeyPath
from sharded_ckpt.ranks.assembly import path_of_rank_0
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.reporting import size_text, warn
from sharded_ckpt.saving import host_memory
from sharded_ckpt.saving.agree import Assignment, InventoryDigest, InventoryReply, KnownPlans, agreed_step
from sharded_ckpt.saving.capture import CapturedState
from sharded_ckpt.saving.clock import Clock
from sharded_ckpt.saving.inventory import take_inventory
from sharded_ckpt.saving.rank_files import RankFiles
from sharded_ckpt.saving.request import SaveRequest
from sharded_ckpt.saving.stage import Stage
from sharded_ckpt.saving.stock_writer import StockWriter
from sharded_ckpt.state.fingerprints import count_non_finite
from sharded_ckpt.state.steps import Step
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.local import machine_id
from sharded_ckpt.storage.paths import as_text, open_folder

# Ends the name of a checkpoint that is about to replace a file or a link.
REPLACEMENT_SUFFIX = ".new"
_USABLE_SHARE = 0.9  # of the free memory


class _Arrival(NamedTuple):
    path: str
    step: Step | None
    companions: Sequence[str]
    path_is_taken: bool  # by a file or a link that the save may replace
    unclaimed: set[KeyPath]


class Save(ABC):
    path: str  # known after `meet`
    _files: RankFiles  # known after `agree`
    _save_id: str

    def __init__(self, team: Team, request: SaveRequest, options: Options, plans: KnownPlans, clock: Clock) -> None:
        self.team, self._request, self._options, self._clock = team, request, options, clock
        self.summary = ""  # for the log, on rank 0
        self._stock: StockWriter | None = None
        self._unclaimed: dict[KeyPath, int] = {}  # with the lowest rank that has each
        self._replaces = False  # a file or a link
        # On rank 0:
        self._assignment = Assignment(plans)
        self._paths: list[str] = []
        self._step: int | None = None
        self._non_finite = 0
        self._companions: list[str] = []
        self._devices: dict[str, str] = {}

    def meet(self, captured: CapturedState) -> list[str]:
        """Require every rank to be at one step. Returns the distinct paths that they passed, rank 0's first."""
        path, is_taken = as_text(self._request.path), False
        place, replaces_any = self._folder_at(path), self._request.replaces_file
        if not self._request.is_portable and (self.team.rank == 0 or (replaces_any and not place.is_remote)):
            is_taken = place.kind() == "file" and (replaces_any or single_file.peek(place) is not None)
            is_taken |= replaces_any and os.path.islink(place.path)

        def compare(arrivals: list[_Arrival]) -> tuple[list[str], bool, dict[KeyPath, int]]:
            self._paths = [each.path for each in arrivals]
            self._step = agreed_step([each.step for each in arrivals])
            self._companions = sorted({name for each in arrivals for name in each.companions})
            first_holders = {
                path: rank for rank, each in reversed(list(enumerate(arrivals))) for path in each.unclaimed
            }
            return list(dict.fromkeys(self._paths)), any(each.path_is_taken for each in arrivals), first_holders

        paths, self._replaces, self._unclaimed = self.team.decide(
            _Arrival(path, captured.step, self._request.companions, is_taken, captured.unclaimed), compare
        )
        self.path = paths[0]
        return paths

    def agree(self, captured: CapturedState) -> None:
        """Decide who writes what. Storage is first touched once every rank's state has proved storable."""
        team, options = self.team, self._options
        if team.rank == 0 and not (self._request.replaces_file and self._request.is_portable):  # as on stock
            path_of_rank_0(self._paths)
        if self._unclaimed:
            self._drop_stale_copies(captured)
        inventories = [take_inventory(nodes, team) for nodes in (captured.structure, captured.values)]
        question = team.scatter(InventoryDigest.of(inventories), self._assignment.ask)
        self._save_id = question.save_id
        home = self._prepare_place()
        assign = functools.partial(self._assignment.assign, home=home, weights_only=options.weights_only)
        writes = team.scatter(InventoryReply.to(question, inventories, captured.untrusted), assign)
        if self._request.stock_files is not None:
            self._stock = StockWriter(team, options, self._request.stock_files, captured, self._assignment)
        self._files = RankFiles(team, options, captured, writes, self._stock.spared if self._stock else ())
        self._devices = captured.devices() if team.rank == 0 else {}

    def fits_in_memory(self, stage: Stage) -> bool:
        """Whether every machine has room for the copies of all its ranks."""
        growth = stage.growth_for(self._views())
        own = machine_id(), growth, host_memory.available_bytes() if growth else math.inf
        lacking = self.team.decide(own, _lacking_bytes)
        if lacking and self.team.rank == 0:
            warn(f"A copy of the state lacks {size_text(lacking)} of memory, so it is saved in the foreground.")
        return not lacking

    def stage(self, stage: Stage) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Go on with rooms in the stage. Returns each with the live tensor that it must be filled from."""
        sources = self._views()
        rooms = stage.room_for(sources)
        room_of = dict(zip(map(id, sources), rooms, strict=True))
        self._files.views = [room_of[id(each)] for each in self._files.views]
        if self._stock is not None:
            self._stock.views = [room_of[id(each)] for each in self._stock.views]
        return list(zip(rooms, sources, strict=True))

    def count_non_finite(self) -> None:
        if self._request.counts_non_finite:
            self._non_finite = self.team.decide(count_non_finite(self._views()), sum)

    def _views(self) -> list[torch.Tensor]:
        views = self._files.views
        return (
            views if self._stock is None else list({id(each): each for each in (*views, *self._stock.views)}.values())
        )

    @abstractmethod
    def write_and_commit(self) -> None: ...

    @abstractmethod
    def _prepare_place(self) -> list[int]:
        """Returns the ranks that are preferred as the writers of replicated tensors."""

    @abstractmethod
    def _abandon(self) -> None: ...

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            with self.team.guarded():
                yield
        except BaseException:
            self._abandon()
            raise

    def _drop_stale_copies(self, captured: CapturedState) -> None:
        """Of optimizer state that a load gave to every rank, keep the copy that has changed since, or else any one."""
        changed = {node.path for node in captured.structure.nodes if node.path in self._unclaimed} - captured.unclaimed
        claimed = self.team.decide(changed, lambda each: set().union(*each))
        captured.drop(
            {path for path in captured.unclaimed if path in claimed or self._unclaimed[path] != self.team.rank}
        )

    def _folder_at(self, path: str) -> Folder:
        return open_folder(path, self._options.storage_options)

    def _manifest(
        self, files: list[manifest.File], stock_files: list[manifest.StockRecord], order: int
    ) -> manifest.Manifest:
        with collector_paused():
            record = self._assignment.manifest(files, order)
            if self._stock is not None and stock_files:
                record.stock_files, record.requires = stock_files, [manifest.STOCK_FILES]
                self._stock.layout.add_places(record)
        record.step, record.producer, record.companions = self._step, self._request.producer, self._companions
        record.portable, record.devices, record.non_finite = self._request.is_portable, self._devices, self._non_finite
        if self._request.on_behalf_of is not None:
            record.stamp, record.world_size, record.by_name = self._request.on_behalf_of
        return record

    def _summarise(self, size: int, shared_bytes: int = 0) -> None:
        behalf = self._request.on_behalf_of
        ranks = count_ranks(self.team.size) if behalf is None else f"rank 0 of {behalf[1]}"
        shared = f" ({size_text(shared_bytes)} shared with the checkpoint before)" if shared_bytes else ""
        self.summary = f"Saved {self.path}: {size_text(size)}{shared} from {ranks}"


def _lacking_bytes(reports: list[tuple[str, int, float]]) -> int:
    needed, free = Counter[str](), dict[str, float]()
    for machine, growth, available in reports:
        needed[machine] += growth
        free[machine] = min(available, free.get(machine, math.inf))
    return int(max(0, *(needed[each] - _USABLE_SHARE * free[each] for each in needed)))
