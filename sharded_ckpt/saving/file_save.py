"""A save whose checkpoint is one file. Rank 0 writes it under a hidden name, and a rename commits it."""

import functools
import os
import secrets
import shutil
import time
from contextlib import suppress
from typing import cast

import xxhash

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.base import OutputFile
from sharded_ckpt.formats.native import manifest, single_file
from sharded_ckpt.formats.native.folder import delete_below, delete_withdrawn, evidence_in, withdraw
from sharded_ckpt.formats.stock_file import BytesOf
from sharded_ckpt.formats.torch_save.archive import TorchFile
from sharded_ckpt.reporting import warn
from sharded_ckpt.saving.commit import IN_DOUBT
from sharded_ckpt.saving.save import REPLACEMENT_SUFFIX, Save
from sharded_ckpt.saving.stock_writer import size_of_stretches
from sharded_ckpt.saving.write import write_file
from sharded_ckpt.storage.base import Folder

_HIDDEN = ".sharded-ckpt-part-"
# A part that has not grown for this long was left by a killed job, whatever checkpoint it was for.
_ABANDONED_AFTER_NANOSECONDS = 24 * 3600 * 10**9


class FileSave(Save):
    _part: str | None = None  # on rank 0, once it may exist

    def write_and_commit(self) -> None:
        assert self._stock is not None
        self._stock.run(self._write)
        self.team.finish()

    def _prepare_place(self) -> list[int]:
        if self.team.rank == 0:
            place = self._folder_at(self.path)
            if (
                self._is_folder(place)
                and not (evidence_in(place) or self._request.host_files_in(place))
                and place.files_below()
            ):
                raise CheckpointError(
                    f"{self.path} is a folder with no checkpoint in it, and this one is a file. Choose another path."
                )
            if place.kind() == "file" and not place.is_remote and not os.path.isfile(place.path):
                raise CheckpointError(f"{self.path} is a device or a pipe. Save to an ordinary file.")
            place.parent().make()
        return [0]

    def _abandon(self) -> None:
        if self._part is not None:
            with suppress(Exception):
                self._folder_at(self.path).parent().delete(self._part)

    def _write(self, bytes_of: BytesOf) -> None:
        assert self._stock is not None
        place, layout = self._folder_at(self.path), self._stock.layout
        folder, before = place.parent(), single_file.peek(place)
        folder.sync_name()
        self._clock.look_beside(place, self.team.advance)
        order, replaces_folder = self._clock.next(), self._is_folder(place)
        # Until the folder is gone, the new checkpoint is whole under a name that a search for the last one finds.
        name = place.name + REPLACEMENT_SUFFIX if replaces_folder else place.name
        prefix = f"{_HIDDEN}{xxhash.xxh32_hexdigest(os.fsencode(place.name))}-"
        self._part = None if folder.is_object_store else prefix + self._save_id
        fill = functools.partial(
            single_file.fill,
            file=cast(TorchFile, layout.files[0]),
            extras=layout.extras,
            extra_bytes=size_of_stretches(layout.extras),
            bytes_of=bytes_of,
            describe=lambda record: self._manifest([], [record], order),
        )
        size = size_of_stretches([*layout.files[0].stretches, *layout.extras])
        size, _ = write_file(
            folder, OutputFile(self._part or name, fill, size), self._options.memory_budget // 2, self.team.advance
        )
        if self._part is not None:
            self._publish(folder, self._part, name, prefix, before)
        if replaces_folder:
            self._clear_folder(place)
            folder.rename(name, place.name)
            folder.sync()
        self._clock.observe(order, place)
        self._summarise(size)

    def _publish(self, folder: Folder, part: str, name: str, prefix: str, before: object) -> None:
        """As on stock, two jobs may save to one path at once. One whose part the other deletes counts as earlier."""
        others = [each for each in folder.files() if each.startswith(_HIDDEN) and each != part]
        self.team.advance()
        self.team.caveat = IN_DOUBT
        try:
            folder.rename(part, name)
        except FileNotFoundError:
            if single_file.peek(folder.child(name)) in (None, before):
                raise
            return
        folder.sync()
        with suppress(OSError):
            for each in others:
                if (
                    each.startswith(prefix)
                    or 0 < folder.child(each).modified() < time.time_ns() - _ABANDONED_AFTER_NANOSECONDS
                ):
                    folder.delete(each)

    def _clear_folder(self, place: Folder) -> None:
        record = manifest.read_if_sound(place)
        listed = [each.name for each in record.stock_files] if record else []
        withdraw(place)
        delete_below(place, [*listed, *self._request.host_files_in(place)])
        delete_withdrawn(place)
        if not place.is_remote and place.kind() == "folder":
            shutil.move(place.path, aside := f"{place.path}-files-{secrets.token_hex(4)}")
            warn(f"{self.path} becomes a file, so the files that were added to it are now in {aside}.")

    @staticmethod
    def _is_folder(place: Folder) -> bool:
        return place.kind() == "folder" and not os.path.islink(place.path)
