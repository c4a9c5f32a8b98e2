"""Where an export goes. Its files appear whole or not at all."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.export.staging import PREFIX, staging
from sharded_ckpt.options import Options
from sharded_ckpt.storage.base import Folder, Writer
from sharded_ckpt.storage.local import LocalFolder
from sharded_ckpt.storage.paths import as_text, open_folder


class Stream:
    """A file being written, in the form that `torch.save` takes."""

    def __init__(self, writer: Writer) -> None:
        self.position = 0
        self._writer = writer
        self._failure: BaseException | None = None

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data).cast("B")
        try:
            if self._failure is None:
                self._writer.write(view)
        except BaseException as error:
            self._failure = error
            raise
        self.position += len(view)
        return len(view)

    def flush(self) -> None:
        pass

    def torch_save(self, value: Any) -> None:
        try:
            torch.save(value, self)  # type: ignore[arg-type]
        except RuntimeError as error:
            raise self._failure or error from None  # torch hides a full disk behind its own error


class Output:
    """The files of one export. The last one made is what tells a reader that a folder is complete."""

    def __init__(self, folder: Folder, options: Options, file_name: str) -> None:
        self.sizes: dict[str, int] = {}
        self._folder, self._options, self._file_name = folder, options, file_name

    @contextmanager
    def create(self, name: str = "") -> Iterator[Stream]:
        """A file in the exported folder; with no name, the exported file itself."""
        name = name or self._file_name
        with self._folder.create(name, self._options.memory_budget // 2) as writer:
            yield (stream := Stream(writer))
        self.sizes[name] = stream.position


class Destination:
    """`layout` is None for one file. For a folder it matches the format's own files, which `force` replaces."""

    def __init__(self, path: str, options: Options, layout: re.Pattern[str] | None, *, force: bool) -> None:
        self.path, self._options, self._layout = as_text(path), options, layout
        self._place = open_folder(self.path, options.storage_options)
        self._name = self._place.path.rpartition("/")[2]
        kind = self._place.kind()
        if kind == ("folder" if layout is None else "file"):
            wanted = "file" if layout is None else "folder"
            raise CheckpointError(f"{self.path} is a {kind}, and this export is a {wanted}. Choose another name.")
        if isinstance(self._place, LocalFolder):
            if self._place.parent().kind() == "file":
                raise CheckpointError(f"{self._place.parent().path} is a file, and no folder. Choose another name.")
            if kind == "file" and not os.path.isfile(self._place.path):  # `force` would replace /dev/null itself
                raise CheckpointError(f"{self.path} is a device or a pipe. Export to an ordinary file.")
        folders = [name for name in self._place.folders() if not name.startswith(PREFIX)]
        if not force and (kind == "file" or self._place.files() or folders):
            raise CheckpointError(f"{self.path} exists. Pass --force to overwrite it, or choose another name.")

    def refuse_to_overwrite(self, sources: list[str]) -> None:
        """`sources` are the files that the export reads."""
        resolve = os.path.realpath if isinstance(self._place, LocalFolder) else str
        read = {resolve(each) for source in sources for each in (source, source.rpartition("/")[0])}
        if resolve(self._place.path) in read and (self._layout is None or self._replaces_any_of(sources)):
            raise CheckpointError(f"Writing {self.path} would overwrite the checkpoint itself. Choose another name.")

    def _replaces_any_of(self, sources: list[str]) -> bool:
        return not set(self._earlier_files()).isdisjoint(each.rpartition("/")[2] for each in sources)

    @contextmanager
    def writing(self) -> Iterator[Output]:
        with self._staged() if isinstance(self._place, LocalFolder) else self._uploaded() as output:
            yield output

    @contextmanager
    def _staged(self) -> Iterator[Output]:
        into_existing = self._place.kind() == "folder"
        home = self._place if into_existing else self._place.parent()
        with staging(home, self._name) as files:
            yield (output := Output(files, self._options, self._name))
            if self._layout is not None and not into_existing:
                os.rename(files.path, self._place.path)
            else:
                self._delete_earlier_files()
                for name in output.sizes:
                    os.replace(files / name, home / name)
            home.sync()

    @contextmanager
    def _uploaded(self) -> Iterator[Output]:
        """An object store cannot rename, but it shows a file only once all of it has arrived."""
        home = self._place.parent() if self._layout is None else self._place
        home.make()
        home.sync_name()
        self._delete_earlier_files()
        output = Output(home, self._options, self._name)
        try:
            yield output
        except BaseException:
            for name in output.sizes:
                with suppress(OSError):
                    home.delete(name)
            raise

    def _earlier_files(self) -> list[str]:
        return [] if self._layout is None else list(filter(self._layout.fullmatch, self._place.files()))

    def _delete_earlier_files(self) -> None:
        # The index goes first, so that it never describes a mixture of two exports.
        for name in sorted(self._earlier_files(), key=lambda name: not name.endswith((".json", ".metadata"))):
            self._place.delete(name)
