"""A save whose checkpoint is a folder, which its manifest commits."""

import functools
import os
from collections.abc import Mapping
from pathlib import PurePath
from typing import cast

from sharded_ckpt.formats.base import FileStream, OutputFile
from sharded_ckpt.formats.native import manifest
from sharded_ckpt.formats.native.blocks import BLOCK_SIZE, BlockWriter
from sharded_ckpt.formats.native.file_names import EXTRAS, data_file_name, part_name
from sharded_ckpt.formats.native.folder import copy_checkpoint, delete_below, delete_withdrawn, withdraw
from sharded_ckpt.formats.stock_file import BytesOf, Output, StockFile, Stretch, write_stretches
from sharded_ckpt.planning.copies import Copy, Written, fits_on_one_disk, plan_copies
from sharded_ckpt.reporting import warn
from sharded_ckpt.saving.commit import Commit
from sharded_ckpt.saving.copies import make_copies
from sharded_ckpt.saving.rank_files import RankOutcome
from sharded_ckpt.saving.save import REPLACEMENT_SUFFIX, Save
from sharded_ckpt.saving.stock_writer import size_of_stretches
from sharded_ckpt.saving.write import write_files
from sharded_ckpt.storage import moves
from sharded_ckpt.storage.base import Folder


class FolderSave(Save):
    _commit: Commit | None = None
    _own_files: tuple[str, ...] = ()
    _order = 0  # on rank 0

    def write_and_commit(self) -> None:
        team, commit = self.team, self._commit
        assert commit is not None
        folder, earlier = commit.folder, []
        if commit.leads_disk:
            folder.sync_name()
            newest = self._clock.look_beside(folder, team.advance, siblings=not self._request.is_supplement)
            if team.rank == 0 and self._options.hard_links and not folder.is_remote:
                earlier = self._earlier_paths(newest)
        outcome = self._files.write(folder, commit.save_id, earlier, self._assignment)
        stock_files = self._write_stock_files(folder)
        order = self._clock.next() if commit.leads_disk else 0
        commit.may_be_published = team.rank != 0 and not any(commit.disks)
        # No rank is answered until every file is synced.
        conclude = functools.partial(self._conclude, commit.disks, stock_files)
        copies, chunk_bytes, data, stock_names = team.scatter((outcome, order), conclude)
        if copies:
            self._own_files += tuple(copy.name for copy in copies if copy.receiver == team.rank)
            make_copies(team, folder, copies, chunk_bytes)
        commit.publish_manifest(data, stock_names, keep_supplements=self._request.on_behalf_of is not None)
        if self._replaces and commit.leads_disk:
            folder = _move_into_place(folder, self._folder_at(self.path))
        team.finish()
        if team.rank == 0:
            self._clock.observe(self._order, folder)

    def _prepare_place(self) -> list[int]:
        folder = self._folder_at(self.path + REPLACEMENT_SUFFIX if self._replaces else self.path)
        self._commit = Commit(self.team, folder, self._save_id)
        self._commit.claim()
        self._own_files = tuple(data_file_name(self._save_id, self.team.rank, kept) for kept in (False, True))
        return [0] if self._request.is_portable else [rank for rank, disk in enumerate(self._commit.disks) if disk == 0]

    def _abandon(self) -> None:
        if self._commit is not None:
            self._commit.abandon(self._own_files)

    def _write_stock_files(self, folder: Folder) -> dict[str, manifest.StockRecord]:
        """Returns them by the names that they have until the commit, on rank 0."""
        stock, records = self._stock, dict[str, manifest.StockRecord]()
        if stock is None:
            return records

        def write(bytes_of: BytesOf) -> None:
            files = [
                *stock.layout.files,
                *([_Extras(stock.layout.extras, self._save_id)] if stock.layout.extras else []),
            ]
            # A rename in a bucket is a copy, which is needed only to keep an earlier checkpoint whole.
            is_direct = folder.is_object_store and {manifest.MANIFEST, *(each.name for each in files)}.isdisjoint(
                folder.files()
            )
            names = [each.name if is_direct else part_name(self._save_id, number) for number, each in enumerate(files)]
            self._own_files += tuple(names)
            fills = (functools.partial(_fill_with_checksums, each, bytes_of) for each in files)
            outputs = map(OutputFile, names, fills, (size_of_stretches(each.stretches) for each in files))
            written = write_files(folder, outputs, self._options.memory_budget // 2, self.team.advance)
            for name, file, (size, table) in zip(names, files, written, strict=True):
                records[name] = manifest.StockRecord(file.name, size, BLOCK_SIZE, cast(bytes, table), file.mark_start)

        stock.run(write)
        return records

    def _earlier_paths(self, newest: Folder | None) -> list[str]:
        """Checkpoints that may have this one's data: the last with this plan, the one here, the newest beside it."""
        known = self._assignment.known
        last, known.last_path = known.last_path, self.path
        beside = newest and os.path.join(os.path.dirname(self.path), os.path.basename(newest.path))
        return [path for path in (last if last and _of_one_run(last, self.path) else None, self.path, beside) if path]

    def _conclude(
        self, disks: list[int], stock_files: dict[str, manifest.StockRecord], received: list[tuple[RankOutcome, int]]
    ) -> list[tuple[list[Copy], int, bytes, list[str]]]:
        """On rank 0: each rank's copies to make, their chunk size, a disk leader's manifest, the stock files."""
        outcomes, self._order = [outcome for outcome, _ in received], max(order for _, order in received)
        files = [file for outcome in outcomes for file in outcome.files]
        data = manifest.encode(self._manifest(files, list(stock_files.values()), self._order))
        if self._assignment.is_first_of_its_plan or stock_files:
            manifest.require_readable(data)
        sizes = [[(file.name, file.size) for file in outcome.files] for outcome in outcomes]
        sizes[0] += [(name, each.size) for name, each in stock_files.items()]
        written = {rank: Written(tuple(each), outcomes[rank].has_shards) for rank, each in enumerate(sizes) if each}
        self._summarise(
            len(data) + sum(each.size for each in written.values()), sum(each.shared_bytes for each in outcomes)
        )
        self._warn_about_disks(disks, written)
        planned = plan_copies(disks, written, self._options.durable_replicas)
        if self._request.stock_files is not None and self._request.stock_files.on_every_disk:
            made = {(disks[copy.receiver], copy.name) for copy in planned} | {(0, name) for name in stock_files}
            pairs = ((disk, name) for disk in sorted(set(disks)) for name in stock_files)
            planned += [Copy(0, disk, name, stock_files[name].size) for disk, name in pairs if (disk, name) not in made]
        copies: list[list[Copy]] = [[] for _ in outcomes]
        for copy in planned:
            copies[copy.sender].append(copy)
            copies[copy.receiver].append(copy)
        names = [each.name for each in stock_files.values()]
        return [
            (copies[rank], self._options.chunk_bytes, data if disk == rank else b"", names)
            for rank, disk in enumerate(disks)
        ]

    def _warn_about_disks(self, disks: list[int], written: Mapping[int, Written]) -> None:
        count, replicas = len(set(disks)), self._options.durable_replicas
        if replicas > count:
            warn(f"replicas={replicas}, but the ranks see only {count} disk(s) at {self.path}.", once="few disks")
        elif replicas == 1 and not fits_on_one_disk(disks, written):
            warn(
                f"{self.path} is on {count} separate disks, and a resume will need all of them. "
                "Pass replicas=2 to survive the loss of one.",
                once="many disks",
            )


class _Extras(StockFile):
    def __init__(self, stretches: list[Stretch], save_id: str) -> None:
        self.name, self.stretches, self._mark = EXTRAS, stretches, save_id.encode()

    def fill(self, output: Output, bytes_of: BytesOf) -> None:
        write_stretches(self.stretches, output.write(self._mark), output.write, bytes_of)


def _fill_with_checksums(file: StockFile, bytes_of: BytesOf, stream: FileStream) -> bytes:
    file.fill(blocks := BlockWriter(stream), bytes_of)
    return blocks.finish()


def _move_into_place(replacement: Folder, place: Folder) -> Folder:
    place.parent().delete(place.name)
    if not place.is_remote:
        try:
            os.rename(replacement.path, place.path)
            place.sync_name()
            return place
        except OSError as error:
            if error.errno not in moves.UNSUPPORTED:
                raise
    copy_checkpoint(replacement, place)
    withdraw(replacement)
    delete_below(replacement, list(place.files_below()))
    delete_withdrawn(replacement)
    return place


def _of_one_run(first: str, second: str) -> bool:
    """As `run/1` and `run/2` are, or `run/1/model` and `run/2/model`. A save elsewhere may be meant as a backup."""
    a, b = PurePath(first), PurePath(second)
    return a.parent == b.parent or (a.name == b.name and a.parent.parent == b.parent.parent)
