"""A folder on an fsspec file system, such as an object store."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Literal

import fsspec

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.storage.base import Folder, Writer

_SMALLEST_PART = 5 * 2**20  # S3 refuses smaller parts of a multipart upload


class _Window:
    def __init__(self, data: bytes, start: int) -> None:
        self._data = memoryview(data)
        self._start = start

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = self._data[offset - self._start : offset - self._start + len(buffer)]


class _Reader:
    def __init__(self, filesystem: Any, url: str) -> None:
        self._filesystem = filesystem
        self._url = url

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.window(offset, offset + len(buffer)).read_into(buffer, offset)

    def window(self, start: int, stop: int) -> _Window:
        data = self._filesystem.cat_file(self._url, start=start, end=stop) if stop > start else b""
        if len(data) != stop - start:
            raise CheckpointError(f"{self._url} is truncated at byte {start + len(data)}. Restore it from a copy.")
        return _Window(data, start)

    def close(self) -> None:
        pass


class RemoteFolder(Folder):
    parallel_reads = 8

    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        self.path = url
        self._options = storage_options
        try:
            self._filesystem, _ = fsspec.url_to_fs(url, **storage_options)
        except (ImportError, ValueError) as error:
            fix = "pip install 'sharded-ckpt[s3]'" if url.startswith("s3") else "install its fsspec package"
            raise CheckpointError(f"Cannot open {url}: {error}. Check the URL, or {fix}.") from error

    def kind(self) -> Literal["missing", "file", "folder"]:
        info = self._info(self.path)
        return "missing" if info is None else "folder" if info["type"] == "directory" else "file"

    def child(self, name: str) -> "RemoteFolder":
        return RemoteFolder(self / name, self._options)

    def parent(self) -> "RemoteFolder":
        scheme, _, rest = self.path.rpartition("://")
        return RemoteFolder(f"{scheme}://{rest.rsplit('/', 1)[0]}", self._options)

    def identity(self) -> str:
        return self.path

    def files(self) -> list[str]:
        return self._names("file")

    def folders(self) -> list[str]:
        return self._names("directory")

    def size(self, name: str) -> int | None:
        info = self._info(self / name)
        return int(info["size"]) if info is not None and info["type"] == "file" else None

    def open(self, name: str) -> _Reader:
        return _Reader(self._filesystem, self / name)

    def make(self) -> None:
        # Object stores have no folders, and asking s3fs for one would create a mistyped bucket.
        if not getattr(self._filesystem, "async_impl", False):
            self._filesystem.makedirs(self.path, exist_ok=True)

    def touch(self, name: str) -> None:
        self._filesystem.pipe_file(self / name, b"")

    @contextmanager
    def create(self, name: str, memory_budget: int) -> Iterator[Writer]:
        with self._filesystem.open(self / name, "wb", block_size=max(_SMALLEST_PART, memory_budget // 4)) as file:
            yield file

    def publish(self, claim: str, name: str, data: bytes) -> None:
        if self.size(claim) is None:
            raise FileNotFoundError(self / claim)
        self._filesystem.pipe_file(self / name, data)
        self.delete(claim)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._filesystem.rm_file(self / name)

    def sync(self) -> None:
        pass

    def remove_if_empty(self) -> None:
        if not getattr(self._filesystem, "async_impl", False):
            with suppress(OSError):
                self._filesystem.rmdir(self.path)

    def _info(self, url: str) -> dict[str, Any] | None:
        self._filesystem.invalidate_cache()  # other ranks write here too
        try:
            return dict(self._filesystem.info(url))
        except FileNotFoundError:
            return None

    def _names(self, kind: str) -> list[str]:
        if self.kind() != "folder":
            return []
        entries = self._filesystem.ls(self.path, detail=True)
        return sorted(entry["name"].rstrip("/").rpartition("/")[2] for entry in entries if entry["type"] == kind)
