"""One rank's part in one save, once the state is captured: meet, agree, write, commit."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import NamedTuple

from sharded_ckpt.errors import count_ranks
from sharded_ckpt.formats.native import manifest
from sharded_ckpt.formats.native.file_names import data_file_name
from sharded_ckpt.memory import collector_paused
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import KeyPath
from sharded_ckpt.planning.copies import Copy, Written, fits_on_one_disk, plan_copies
from sharded_ckpt.ranks.assembly import path_of_rank_0
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.reporting import size_text, warn
from sharded_ckpt.saving.agree import Assignment, InventoryDigest, InventoryReply, KnownPlans, agreed_step
from sharded_ckpt.saving.capture import CapturedState
from sharded_ckpt.saving.clock import Clock
from sharded_ckpt.saving.commit import Commit
from sharded_ckpt.saving.copies import make_copies
from sharded_ckpt.saving.inventory import take_inventory
from sharded_ckpt.saving.rank_files import RankFiles, RankOutcome
from sharded_ckpt.saving.request import SaveRequest
from sharded_ckpt.state.steps import Step
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import as_text, open_folder

# Ends the name of a checkpoint that is about to replace a file or a link.
REPLACEMENT_SUFFIX = ".new"


class _Arrival(NamedTuple):
    path: str
    step: Step | None
    companions: Sequence[str]
    path_is_taken: bool  # by a file or a link that the save may replace
    unclaimed: set[KeyPath]


class Save:
    path: str  # known after `meet`
    files: RankFiles  # known after `agree`

    def __init__(self, team: Team, request: SaveRequest, options: Options, plans: KnownPlans, clock: Clock) -> None:
        self.team, self._request, self._options, self._clock = team, request, options, clock
        self.summary = ""  # for the log, on rank 0
        self._commit: Commit | None = None
        self._own_files: list[str] = []
        self._unclaimed: dict[KeyPath, int] = {}  # with the lowest rank that has each
        self._replaces = False  # a file or a link
        # On rank 0:
        self._assignment = Assignment(plans)
        self._paths: list[str] = []
        self._step: int | None = None
        self._companions: list[str] = []
        self._order = 0

    def meet(self, captured: CapturedState) -> list[str]:
        """Require every rank to be at one step. Returns the distinct paths that they passed, rank 0's first."""
        path, is_taken = as_text(self._request.path), False
        if self._request.replaces_file and not (folder := self._folder_at(path)).is_remote:
            is_taken = os.path.islink(folder.path) or folder.kind() == "file"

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
        if team.rank == 0:
            path_of_rank_0(self._paths)
        if self._unclaimed:
            self._drop_stale_copies(captured)
        inventories = [take_inventory(nodes, team) for nodes in (captured.structure, captured.values)]
        question = team.scatter(InventoryDigest.of(inventories), self._assignment.ask)
        folder = self._folder_at(self.path + REPLACEMENT_SUFFIX if self._replaces else self.path)
        self._commit = Commit(team, folder, question.save_id)
        self._commit.claim()
        self._own_files = [data_file_name(question.save_id, team.rank, kept) for kept in (False, True)]
        home = [rank for rank, disk in enumerate(self._commit.disks) if disk == 0]
        assign = functools.partial(self._assignment.assign, home=home, weights_only=options.weights_only)
        writes = team.scatter(InventoryReply.to(question, inventories, captured.untrusted), assign)
        self.files = RankFiles(team, options, captured, writes)

    def write_and_commit(self) -> None:
        team, commit = self.team, self._commit
        assert commit is not None
        folder, earlier = commit.folder, []
        if commit.leads_disk:
            folder.sync_name()
            newest = self._clock.look_beside(folder, team.advance)
            if team.rank == 0 and self._options.hard_links and not folder.is_remote:
                earlier = self._earlier_paths(newest)
        outcome = self.files.write(folder, commit.save_id, earlier, self._assignment)
        order = self._clock.next() if commit.leads_disk else 0
        commit.may_be_published = team.rank != 0 and not any(commit.disks)
        # No rank is answered until every file is synced.
        copies, chunk_bytes, data = team.scatter((outcome, order), functools.partial(self._conclude, commit.disks))
        if copies:
            self._own_files += [copy.name for copy in copies if copy.receiver == team.rank]
            make_copies(team, folder, copies, chunk_bytes)
        commit.publish_manifest(data, keep_supplements=self._request.on_behalf_of is not None)
        if self._replaces and commit.leads_disk:
            folder = _move_into_place(folder, self._folder_at(self.path))
        team.finish()
        if team.rank == 0:
            self._clock.observe(self._order, folder)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            with self.team.guarded():
                yield
        except BaseException:
            if self._commit is not None:
                self._commit.abandon(self._own_files)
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

    def _earlier_paths(self, newest: Folder | None) -> list[str]:
        """Checkpoints that may have this one's data: the last with this plan, the one here, the newest beside it."""
        known = self._assignment.known
        last, known.last_path = known.last_path, self.path
        beside = newest and os.path.join(os.path.dirname(self.path), os.path.basename(newest.path))
        return [path for path in (last if last and _of_one_run(last, self.path) else None, self.path, beside) if path]

    def _conclude(
        self, disks: list[int], received: list[tuple[RankOutcome, int]]
    ) -> list[tuple[list[Copy], int, bytes]]:
        """On rank 0: each rank's copies to make, their chunk size, and for a disk's leader the manifest."""
        outcomes, self._order = [outcome for outcome, _ in received], max(order for _, order in received)
        data = self._manifest(outcomes)
        written = {
            rank: Written(tuple((file.name, file.size) for file in outcome.files), outcome.has_shards)
            for rank, outcome in enumerate(outcomes)
            if outcome.files
        }
        self._warn_about_disks(disks, written)
        copies: list[list[Copy]] = [[] for _ in outcomes]
        for copy in plan_copies(disks, written, self._options.replicas):
            copies[copy.sender].append(copy)
            copies[copy.receiver].append(copy)
        return [
            (copies[rank], self._options.chunk_bytes, data if disk == rank else b"") for rank, disk in enumerate(disks)
        ]

    def _manifest(self, outcomes: list[RankOutcome]) -> bytes:
        files, ranks = [file for outcome in outcomes for file in outcome.files], count_ranks(self.team.size)
        with collector_paused():
            record = self._assignment.manifest(files, self._order)
        record.step, record.producer, record.companions = self._step, self._request.producer, self._companions
        if self._request.on_behalf_of is not None:
            record.stamp, record.world_size, record.by_name = self._request.on_behalf_of
            ranks = f"rank 0 of {record.world_size}"
        data = manifest.encode(record)
        if self._assignment.is_first_of_its_plan:
            manifest.require_readable(data)
        size = size_text(len(data) + sum(file.size for file in files))
        if shared_bytes := sum(outcome.shared_bytes for outcome in outcomes):
            size += f" ({size_text(shared_bytes)} shared with the checkpoint before)"
        self.summary = f"Saved {self.path}: {size} from {ranks}"
        return data

    def _warn_about_disks(self, disks: list[int], written: Mapping[int, Written]) -> None:
        count, replicas = len(set(disks)), self._options.replicas
        if replicas > count:
            warn(f"replicas={replicas}, but the ranks see only {count} disk(s) at {self.path}.", once="few disks")
        elif replicas == 1 and not fits_on_one_disk(disks, written):
            warn(
                f"{self.path} is on {count} separate disks, and a resume will need all of them. "
                "Pass replicas=2 to survive the loss of one.",
                once="many disks",
            )


def _move_into_place(replacement: Folder, place: Folder) -> Folder:
    with suppress(FileNotFoundError):
        os.unlink(place.path)
    os.rename(replacement.path, place.path)
    place.sync_name()
    return place


def _of_one_run(first: str, second: str) -> bool:
    """As `run/1` and `run/2` are, or `run/1/model` and `run/2/model`. A save elsewhere may be meant as a backup."""
    a, b = PurePath(first), PurePath(second)
    return a.parent == b.parent or (a.name == b.name and a.parent.parent == b.parent.parent)
