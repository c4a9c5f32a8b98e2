"""Writes a checkpoint in another tool's format, in one process. Its files appear whole or not at all."""

import os
import re
from collections.abc import Iterable

import xxhash

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.base import OutputFile
from sharded_ckpt.formats.native.file_names import new_save_id, part_name
from sharded_ckpt.formats.registry import Format
from sharded_ckpt.options import Options
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.saving.commit import Commit
from sharded_ckpt.saving.write import write_file
from sharded_ckpt.storage.paths import as_text, open_folder

_HIDDEN = ".sharded-ckpt-export-"


class Export:
    def __init__(self, path: str, target: Format, options: Options, *, force: bool) -> None:
        """Refuses a destination that cannot be written, before the checkpoint is opened."""
        self.path, self._format, self._options = as_text(path), target, options
        self._place = place = open_folder(self.path, options.storage_options)
        self.name = place.name
        kind, wanted = place.kind(), "folder" if target.files else "file"
        if kind not in (wanted, "missing"):
            raise CheckpointError(f"{self.path} is a {kind}, and this export is a {wanted}. Choose another name.")
        if not place.is_remote and place.parent().kind() == "file":
            raise CheckpointError(f"{place.parent().path} is a file, and no folder. Choose another name.")
        if not place.is_remote and kind == "file" and not os.path.isfile(place.path):  # `force` would replace /dev/null
            raise CheckpointError(f"{self.path} is a device or a pipe. Export to an ordinary file.")
        if not force and (
            kind == "file" or place.folders() or any(not each.startswith(_HIDDEN) for each in place.files())
        ):
            raise CheckpointError(f"{self.path} exists. Pass --force to overwrite it, or choose another name.")

    def refuse_to_overwrite(self, sources: list[str]) -> None:
        """`sources` are the files that the export reads."""
        resolve = str if self._place.is_remote else os.path.realpath
        read = {resolve(each) for source in sources for each in (source, source.rpartition("/")[0])}
        clashes = set(self._replaced_files()) & {each.rpartition("/")[2] for each in sources}
        if resolve(self._place.path) in read and (clashes or not self._format.files):
            raise CheckpointError(f"Writing {self.path} would overwrite the checkpoint itself. Choose another name.")

    def write(self, files: Iterable[OutputFile]) -> int:
        """Returns the number of bytes. The last file is what tells a reader that a folder is complete."""
        folder = self._place if self._format.files else self._place.parent()
        team = Team(f"export {self.path}", (0,), self._options.timeout)
        prefix = f"{_HIDDEN}{xxhash.xxh32_hexdigest(os.fsencode(self.name))}-"
        commit = Commit(team, folder, new_save_id(), prefix)
        names: dict[str, str] = {}  # as written, and as published
        size = 0
        try:
            commit.claim()
            commit.shut_out_rivals()
            folder.sync_name()
            # An object store cannot rename, but it shows a file only once all of it has arrived.
            for name in self._replaced_files() if folder.is_remote else ():
                folder.delete(name)
            for number, file in enumerate(files):
                part = file if folder.is_remote else file._replace(name=part_name(commit.save_id, number, prefix))
                size += write_file(folder, part, self._options.memory_budget // 2, team.advance).size
                names[part.name] = file.name
            if folder.is_remote:
                commit.publish_files({}, ())
            else:
                commit.publish_files(names, self._replaced_files())
        except BaseException:
            commit.abandon(names)
            raise
        return size

    def _replaced_files(self) -> list[str]:
        """An earlier export's. Its index comes first, so that it never describes a mixture of two exports."""
        names = [name for name in self._place.files() if re.fullmatch(self._format.files, name)]
        return sorted(names, key=lambda name: not name.endswith((".json", ".metadata")))
