"""The files of a checkpoint that a host writes by itself. Nothing else in a folder is ever taken to be the host's."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from sharded_ckpt.formats.native import manifest
from sharded_ckpt.formats.native.file_names import EXTRAS
from sharded_ckpt.formats.native.folder import delete_below
from sharded_ckpt.reporting import warn
from sharded_ckpt.storage.base import Folder

_DCP_FILE = r"\.metadata|__\d+_\d+\.distcp"
_DEEPSPEED_FILE = r"[\w.-]*_(model|optim)_states\.pt"


@dataclass(frozen=True)
class HostFiles:
    """Patterns of paths within a checkpoint's folder."""

    mark: str  # a name that only the host's own save writes
    state: str  # the files that hold its state
    sharded_folders: str  # subfolders in which it has DCP or DeepSpeed write
    required: tuple[str, ...] = ()  # its save is whole once each of these matches a name; by default, the mark
    descriptions: str = ""  # small files that our checkpoints have as well, such as a config

    def is_whole(self, names: Collection[str]) -> bool:
        return all(any(re.fullmatch(pattern, name) for name in names) for pattern in self.required or (self.mark,))

    def state_among(self, names: Collection[str]) -> list[str]:
        """The mark comes first, so that a deletion that is cut short leaves nothing that passes for whole."""
        pattern = f"{self.state}|{re.escape(EXTRAS)}|({self.sharded_folders})/({_DCP_FILE}|{_DEEPSPEED_FILE})"
        found = [name for name in names if re.fullmatch(pattern, name)]
        if any(name.endswith("_states.pt") for name in found):
            found += {"latest", "zero_to_fp32.py"}.intersection(names)
        return sorted(found, key=lambda name: not re.fullmatch(self.mark, name))

    def written_among(self, names: Collection[str]) -> list[str]:
        return [*(name for name in names if re.fullmatch(self.descriptions, name)), *self.state_among(names)]

    def deleter(self, folder: Folder) -> Callable[[], None]:
        """Call before a save, and call the result after its commit. It deletes the host's checkpoint that was there.

        Stock would have overwritten it; left alone, its old weights would be found by `from_pretrained` and by stock.
        """
        if not self._has_mark_in(folder):
            return lambda: None
        before = folder.files_below()

        def delete() -> None:
            now = folder.files_below()  # what a hook has written since stays
            old = self.state_among(before.keys() - _listed_in(folder))
            delete_below(folder, [name for name in old if now.get(name) == before[name]])

        return delete

    def warn_if_saved_over(self, folder: Folder) -> None:
        record = manifest.read_if_sound(folder) if self._has_mark_in(folder) else None
        if record is not None and not record.portable:
            warn(
                f"{folder.path} also holds a stock checkpoint, probably a newer one saved with sharded-ckpt switched "
                "off. Ours is loaded. To load the other, call sharded_ckpt.remove on the folder first."
            )

    def _has_mark_in(self, folder: Folder) -> bool:
        with suppress(OSError):  # the save or load that follows says what is wrong
            names = [] if folder.is_remote else folder.files()
            return any(re.fullmatch(self.mark, name) for name in names)
        return False


def _listed_in(folder: Folder) -> set[str]:
    """The files that our current checkpoint here counts as its own."""
    record = manifest.read_if_sound(folder)
    return set() if record is None else {*record.companions, *(each.name for each in record.stock_files)}
