"""One save, in two halves: `prepare` needs the live state, and `write` needs only the pieces that it chose."""

import secrets
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from sharded_ckpt.adapters.flatten import Flattened
from sharded_ckpt.errors import CheckpointError, count_ranks, some
from sharded_ckpt.folders import drop_supplements
from sharded_ckpt.formats import datafile, manifest
from sharded_ckpt.formats.datafile import Piece
from sharded_ckpt.memory import collector_paused, synchronize
from sharded_ckpt.notices import log, size_text, warn
from sharded_ckpt.planning.copies import Copy, Written, fits_on_one_disk, plan_copies
from sharded_ckpt.planning.writes import Inventory, Node, WritePlan, plan_writes
from sharded_ckpt.ranks.assembly import agree_on_path, assemble
from sharded_ckpt.ranks.team import SharedFailure
from sharded_ckpt.saving import commit
from sharded_ckpt.saving.copies import make_copies
from sharded_ckpt.saving.inventory import take_inventory, uneven_steps
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import PathLike, open_folder

_IN_DOUBT = " The path holds what it held before, or the whole new checkpoint."


class _Report(NamedTuple):
    file: manifest.File | None
    has_shards: bool
    order: int


class Save:
    def __init__(self, path: PathLike, given: Mapping[str, Any], *, alone: bool = False) -> None:
        self._started = time.monotonic()
        self._typed = path
        self.team, self.options = assemble(f"save {path}", given, alone=alone)
        self.pieces: list[Piece] = []
        self.on_behalf_of: tuple[str, int] | None = None  # the stamp and world size of a job whose rank 0 saves alone
        self.logged = True
        self._has_shards = False
        self._folder: Folder | None = None
        self._made_folder = False
        self._save_id = ""
        self._disks: list[int] = []
        self._received: list[int] = []  # the ranks whose files this one makes copies of
        self._bound = False  # whether a manifest may come to name this rank's files, which must then stay
        self._plan: WritePlan | None = None  # on rank 0
        self._manifest: manifest.Manifest | None = None  # on rank 0

    def prepare(self, flatten: Callable[[], Flattened]) -> None:
        """Agree on who writes what. Storage is first touched once every rank's state has proved storable."""
        team = self.team
        with self.guarded(), collector_paused():
            self.path = agree_on_path(team, self._typed)
            flat = flatten()
            synchronize(view for shards in flat.shards if shards is not None for view in shards.views)
            inventory, sections = take_inventory(flat, team, self.options)
            self._save_id, asked = team.scatter(inventory.sections, _begin)
            self._folder = open_folder(self.path, self.options.storage_options)
            self._made_folder = self._folder.kind() == "missing"
            self._disks = commit.claim_disks(team, self._folder, self._save_id)
            report = inventory, {digest: sections[digest] for digest in asked}, flat.untrusted
            for index in np.flatnonzero(team.scatter(report, self._assign)).tolist():
                shards = flat.shards[index]
                assert shards is not None
                path = flat.nodes[index].path
                self._has_shards |= bool(shards.peers)
                self.pieces += [
                    Piece(path, box.offset, view) for box, view in zip(shards.boxes, shards.views, strict=True)
                ]

    def write(self) -> None:
        team, folder = self.team, self._folder
        assert folder is not None
        with self.guarded():
            team.expect(sum(piece.data.nbytes for piece in self.pieces))
            (file,) = team.run([self._write_file]) if self.pieces else (None,)
            self.pieces = []
            order = commit.clock.next_beside(folder, team.advance) if self._leads_disk() else 0
            self._bound = team.rank != 0 and not any(self._disks)
            # No rank is answered until every file is synced.
            copies, chunk_bytes, data = team.scatter(_Report(file, self._has_shards, order), self._conclude)
            if copies:
                self._received = [copy.sender for copy in copies if copy.receiver == team.rank]
                make_copies(team, folder, self._save_id, copies, chunk_bytes)
            self._clear_away(folder, self._commit(folder, data))
            team.finish()
        if self._manifest is not None:
            commit.clock.observe(self._manifest.order)
        if self._manifest is not None and self.logged:
            size = size_text(len(data) + sum(file.size for file in self._manifest.files))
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

    def _tidy(self, folder: Folder) -> None:
        if self._leads_disk():
            commit.discard(folder, self._save_id)
        else:
            with suppress(Exception):
                for rank in (self.team.rank, *self._received):
                    folder.delete(manifest.data_file_name(self._save_id, rank))
                folder.delete(manifest.claim_name(self._save_id, self.team.rank))
        if self._made_folder:
            folder.remove_if_empty()

    def _write_file(self) -> manifest.File:
        assert self._folder is not None
        with self.team.working():
            return datafile.write(
                self._folder, self._save_id, self.team.rank, self.pieces, self.options, self.team.advance
            )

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

    def _assign(
        self, reports: list[tuple[Inventory, dict[Hashable, list[Node]], dict[str, list[str]]]]
    ) -> list[NDArray[np.bool_]]:
        sections = {digest: nodes for _, each, _ in reports for digest, nodes in each.items()}
        home = [rank for rank, disk in enumerate(self._disks) if disk == 0]
        try:
            self._plan = plan_writes([inventory for inventory, _, _ in reports], sections, home)
        except CheckpointError as error:
            raise SharedFailure(str(error)) from None
        if message := uneven_steps(self._plan):
            warn(message)
        untrusted = {name: classes for _, _, each in reports for name, classes in each.items()}
        if untrusted and self.options.weights_only:
            listed = some(f"{name} ({', '.join(classes)})" for name, classes in untrusted.items())
            warn(
                f"These values had to be pickled, and loading them will need weights_only=False or "
                f"torch.serialization.add_safe_globals: {listed}. Plain values and tensors need neither."
            )
        return self._plan.writes

    def _conclude(self, reports: list[_Report]) -> list[tuple[list[Copy], int, bytes]]:
        assert self._plan is not None
        files = [report.file for report in reports if report.file is not None]
        order = max(report.order for report in reports)
        self._manifest = build_manifest(self._plan, files, self._save_id, order)
        if self.on_behalf_of is not None:
            self._manifest.stamp, self._manifest.world_size = self.on_behalf_of
        data = manifest.encode(self._manifest)
        written = {file.rank: Written(file.size, reports[file.rank].has_shards) for file in files}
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


def _begin(sections_of_rank: list[Any]) -> list[tuple[str, list[Hashable]]]:
    """Name the save, and ask for each section from the first rank that has it."""
    save_id = secrets.token_hex(8)  # not from `random`: a save must not draw from the user's streams
    seen: set[Hashable] = set()
    answers = []
    for digests in sections_of_rank:
        answers.append((save_id, [digest for digest in digests if digest not in seen]))
        seen.update(digests)
    return answers


def build_manifest(plan: WritePlan, files: list[manifest.File], save_id: str, order: int) -> manifest.Manifest:
    entries = [
        manifest.Entry(path, kind, layout, dtype, shape, *(() if value is None else (msgspec.Raw(value),)))  # type: ignore[arg-type]
        for (path, kind, dtype, shape, value), layout in zip(plan.nodes, plan.layout_of, strict=True)
    ]
    layouts = [tuple(manifest.Version(*version) for version in layout) for layout in plan.layouts]
    return manifest.Manifest(manifest.FORMAT_VERSION, save_id, order, [], len(plan.writes), files, layouts, entries)
