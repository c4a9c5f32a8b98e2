"""A host's own state files, in a folder that has held both its checkpoints and ours."""

import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from sharded_ckpt.formats.manifest import MANIFEST
from sharded_ckpt.notices import warn
from sharded_ckpt.storage.paths import PathLike


@dataclass(frozen=True)
class StockFiles:
    marker: str  # pattern of a name that only the host's own save writes
    state: str  # pattern of the names that such a save overwrites

    def deleter(self, path: PathLike) -> Callable[[], None]:
        """Call before a save, and call the result after its commit. It deletes the host's checkpoint that was there.

        Stock would have overwritten it; left alone, its old weights would be found by `from_pretrained` and by stock.
        """
        times = _modification_times(path)
        if not any(re.fullmatch(self.marker, name) for name in times):
            return lambda: None
        folder = os.path.abspath(os.path.expanduser(path))

        def delete() -> None:
            now = _modification_times(folder)  # what a hook has written since stays
            for name in sorted(times, key=lambda name: not re.fullmatch(self.marker, name)):
                if re.fullmatch(f"{self.marker}|{self.state}", name) and now.get(name) == times[name]:
                    shutil.rmtree(os.path.join(folder, name), ignore_errors=True)
                    with suppress(FileNotFoundError):
                        os.unlink(os.path.join(folder, name))

        return delete

    def warn_if_saved_over(self, path: PathLike) -> None:
        names = _modification_times(path)
        if MANIFEST in names and any(re.fullmatch(self.marker, name) for name in names):
            warn(
                f"{path} also holds a stock checkpoint, probably a newer one saved with sharded-ckpt switched off. "
                "Ours is loaded. To load the other, call sharded_ckpt.remove on the folder first."
            )


def _modification_times(path: PathLike) -> dict[str, int]:
    """Empty for a URL: the hosts write only to mounted disks."""
    with suppress(OSError), os.scandir(os.path.expanduser(path)) as entries:
        return {entry.name: entry.stat(follow_symlinks=False).st_mtime_ns for entry in entries}
    return {}
