"""Where contenders save, and what is done to their files outside the timing. Every rank makes each call."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec
import torch.distributed as dist


class Place:
    """A folder that each save gets a fresh path in. The save before stays until it is done, as in training."""

    def __init__(
        self, folder: Path | str, storage_options: dict[str, Any] | None = None, trash: Path | None = None
    ) -> None:
        """`trash` is where a server keeps what was deleted."""
        self.folder, self.trash, self.count = folder, trash, 0
        self.filesystem = fsspec.url_to_fs(str(folder), **storage_options or {})[0]

    @property
    def latest(self) -> str:
        return f"{self.folder}/step-{self.count}"

    @contextmanager
    def fresh(self) -> Iterator[str]:
        previous = self.latest
        self.count += 1
        yield self.latest
        self._delete(previous)

    def clear(self) -> None:
        self._delete(str(self.folder))

    def _delete(self, path: str) -> None:
        dist.barrier()
        if dist.get_rank() == 0:
            self.filesystem.invalidate_cache()
            if self.filesystem.exists(path):
                self.filesystem.rm(path, recursive=True)
            for each in self.trash.glob("*") if self.trash else ():
                shutil.rmtree(each, ignore_errors=True)
            os.sync()  # the next contender must not wait for these writes
        dist.barrier()


def files_in(path: Path | str) -> list[Path]:
    return [each for each in (Path(path), *sorted(Path(path).rglob("*"))) if each.is_file()]


def _own_share(path: str) -> list[Path]:
    dist.barrier()
    return files_in(path)[dist.get_rank() :: dist.get_world_size()]


def sync(path: str) -> None:
    """Makes another tool's save durable. The ranks share the files."""
    for each in _own_share(path):
        with open(each, "rb") as file:
            os.fsync(file.fileno())


def evict(path: str) -> None:
    for each in _own_share(path):
        with open(each, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(path: str) -> None:
    scratch = bytearray(2**20)
    for each in _own_share(path):
        with open(each, "rb", buffering=0) as file:
            while file.readinto(scratch):
                pass
