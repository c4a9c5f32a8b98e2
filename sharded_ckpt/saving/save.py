"""One save, in two halves: `prepare` needs the live state, and `write` needs only the views that it chose."""

import functools
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import Any

from sharded_ckpt.adapters.flatten import Flattened
from sharded_ckpt.errors import count_ranks
from sharded_ckpt.folders import drop_supplements
from sharded_ckpt.formats import manifest
from sharded_ckpt.formats.clock import clock
from sharded_ckpt.memory import collector_paused, synchronize
from sharded_ckpt.notices import log, size_text, warn
from sharded_ckpt.planning.copies import Copy, Written, fits_on_one_disk, plan_copies
from sharded_ckpt.ranks.assembly import agree_on_path, assemble
from sharded_ckpt.saving import commit
from sharded_ckpt.saving.assignment import Answer, Assignment, Offer
from sharded_ckpt.saving.copies import make_copies
from sharded_ckpt.saving.inventory import take_stock
from sharded_ckpt.saving.rank_files import Outcome, RankFiles
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import PathLike, open_folder

_IN_DOUBT = " The path holds what it held before, or the whole new checkpoint."


class Save:
    def __init__(self, path: PathLike, given: Mapping[str, Any], *, alone: bool = False) -> None:
        self._started = time.monotonic()
        self._typed = path
        self.team, self.options = assemble(f"save {path}", given, alone=alone)
        self.on_behalf_of: tuple[str, int] | None = None  # the stamp and world size of a job whose rank 0 saves alone
        self.logged = True
        self._folder: Folder | None = None
        self._made_folder = False
        self._save_id = ""
        self._disks: list[int] = []
        self._received: list[str] = []  # the files that this rank makes copies of
        self._bound = False  # whether a manifest may come to name this rank's files, which must then stay
        # On rank 0:
        self._assignment = Assignment()
        self._shared_bytes = 0
        self._manifest: manifest.Manifest | None = None

    def prepare(self, flatten: Callable[[], Flattened]) -> None:
        """Agree on who writes what. Storage is first touched once every rank's state has proved storable."""
        team = self.team
        with self.guarded(), collector_paused():
            self.path = agree_on_path(team, self._typed)
            flat = flatten()
            synchronize(view for shards in flat.layout.shards if shards is not None for view in shards.views)
            stocks = [take_stock(listing, team, self.options) for listing in (flat.layout, flat.values)]
            question = team.scatter(Offer.of(stocks), self._assignment.ask)
            self._save_id = question.save_id
            self._folder = open_folder(self.path, self.options.storage_options)
            self._made_folder = self._folder.kind() == "missing"
            self._disks = commit.claim_disks(team, self._folder, self._save_id)
            home = [rank for rank, disk in enumerate(self._disks) if disk == 0]
            assign = functools.partial(self._assignment.assign, home=home, weights_only=self.options.weights_only)
            writes = team.scatter(Answer.to(question, stocks, flat.untrusted), assign)
            self.files = RankFiles(team, self.options, flat, writes)

    def write(self) -> None:
        team, folder = self.team, self._folder
        assert folder is not None
        with self.guarded():
            earlier = []
            if self._leads_disk():
                folder.sync_name()
                newest = clock.look_beside(folder, team.advance)
                if team.rank == 0 and self.options.hard_links and not folder.is_remote:
                    earlier = self._earlier_paths(newest)
            outcome = self.files.write(folder, self._save_id, earlier, self._assignment)
            order = clock.next() if self._leads_disk() else 0
            self._bound = team.rank != 0 and not any(self._disks)
            # No rank is answered until every file is synced.
            copies, chunk_bytes, data = team.scatter((outcome, order), self._conclude)
            if copies:
                self._received = [copy.name for copy in copies if copy.receiver == team.rank]
                make_copies(team, folder, copies, chunk_bytes)
            self._clear_away(folder, self._commit(folder, data))
            team.finish()
        if self._manifest is not None:
            clock.observe(self._manifest.order, folder)
        if self._manifest is not None and self.logged:
            size = size_text(len(data) + sum(file.size for file in self._manifest.files))
            if self._shared_bytes:
                size += f" ({size_text(self._shared_bytes)} shared with the checkpoint before)"
            ranks = count_ranks(team.size) if self.on_behalf_of is None else f"rank 0 of {self.on_behalf_of[1]}"
            log.info("Saved %s: %s from %s in %.2f s", self.path, size, ranks, time.monotonic() - self._started)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            with self.team.guarded():
                yield
        except BaseException:
            if self._folder is not None and not self._bound:
                self._tidy(self._folder)
            raise

    def _leads_disk(self) -> bool:
        return self.team.rank == 0 or self._disks[self.team.rank : self.team.rank + 1] == [self.team.rank]

    def _earlier_paths(self, newest: Folder | None) -> list[str]:
        """Checkpoints that may have this one's data: the last of this layout, the one here, the newest beside it."""
        known = self._assignment.known
        last, known.last_path = known.last_path, self.path
        beside = newest and os.path.join(os.path.dirname(self.path), os.path.basename(newest.path))
        return [path for path in (last if last and _of_one_run(last, self.path) else None, self.path, beside) if path]

    def _tidy(self, folder: Folder) -> None:
        if self._leads_disk():
            commit.discard(folder, self._save_id)
        else:
            with suppress(Exception):
                own = [manifest.data_file_name(self._save_id, self.team.rank, kept) for kept in (False, True)]
                for name in (*own, *self._received):
                    folder.delete(name)
                folder.delete(manifest.claim_name(self._save_id, self.team.rank))
        if self._made_folder:
            folder.remove_if_empty()

    def _commit(self, folder: Folder, data: bytes) -> list[str]:
        """Put the manifest on every disk. Returns the files on this one that it makes obsolete."""
        team, several_disks = self.team, any(self._disks)
        obsolete = commit.reserve(folder, self._save_id, team.rank, data) if self._leads_disk() else []
        if several_disks:
            team.barrier()  # every copy is synced, and every disk had room for the manifest
        team.advance()
        self._bound, team.caveat = True, _IN_DOUBT
        if several_disks:
            team.barrier()  # no rank will delete its files now, whatever goes wrong
        if self._leads_disk():
            try:
                commit.publish(folder, self._save_id, team.rank, data)
            except commit.Refused:
                self._bound, team.caveat = several_disks, ""
                raise
        if several_disks:
            team.barrier()  # every disk has the new manifest, so the old save is no longer needed
        return obsolete

    def _clear_away(self, folder: Folder, obsolete: list[str]) -> None:
        current = not self._leads_disk()
        with self._only_a_warning():
            current = current or commit.shut_out_others(folder, self._save_id)
        if any(self._disks):
            current = self.team.decide(current, all)  # another job may have won on some disks, and need those files
        with self._only_a_warning():
            for name in obsolete if current else ():
                folder.delete(name)
                self.team.advance()
            if current and self._leads_disk() and self.on_behalf_of is None:
                drop_supplements(folder)

    @contextmanager
    def _only_a_warning(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            log.warning("Saved %s, but could not delete the files that it replaced: %s", self.path, error)

    def _conclude(self, received: list[tuple[Outcome, int]]) -> list[tuple[list[Copy], int, bytes]]:
        reports, order = [outcome for outcome, _ in received], max(order for _, order in received)
        files = [file for report in reports for file in report.files]
        self._shared_bytes = sum(report.shared_bytes for report in reports)
        with collector_paused():
            self._manifest = self._assignment.manifest(files, order)
        if self.on_behalf_of is not None:
            self._manifest.stamp, self._manifest.world_size = self.on_behalf_of
        data = manifest.encode(self._manifest)
        written = {
            rank: Written(tuple((file.name, file.size) for file in report.files), report.has_shards)
            for rank, report in enumerate(reports)
            if report.files
        }
        self._warn_about_disks(written)
        copies: list[list[Copy]] = [[] for _ in reports]
        for copy in plan_copies(self._disks, written, self.options.replicas):
            copies[copy.sender].append(copy)
            copies[copy.receiver].append(copy)
        chunk_bytes = self.options.chunk_bytes
        return [(copies[rank], chunk_bytes, data if disk == rank else b"") for rank, disk in enumerate(self._disks)]

    def _warn_about_disks(self, written: Mapping[int, Written]) -> None:
        count, replicas = len(set(self._disks)), self.options.replicas
        if replicas > count:
            warn(f"replicas={replicas}, but the ranks see only {count} disk(s) at {self.path}.", once="few disks")
        elif replicas == 1 and not fits_on_one_disk(self._disks, written):
            warn(
                f"{self.path} is on {count} separate disks, and a resume will need all of them. "
                "Pass replicas=2 to survive the loss of one.",
                once="many disks",
            )


def _of_one_run(first: str, second: str) -> bool:
    """As `run/1` and `run/2` are, or `run/1/model` and `run/2/model`. A save elsewhere may be meant as a backup."""
    a, b = PurePath(first), PurePath(second)
    return a.parent == b.parent or (a.name == b.name and a.parent.parent == b.parent.parent)
