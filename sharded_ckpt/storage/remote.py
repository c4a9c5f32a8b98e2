"""A folder on an fsspec file system, such as an object store."""

import errno
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Literal, Self, cast

import fsspec

from sharded_ckpt.errors import CheckpointDamagedError, CheckpointError
from sharded_ckpt.storage.base import ByteSink, Folder

SMALLEST_PART = 5 * 2**20  # object stores refuse smaller parts of a multipart upload

_COPY_SECONDS = 3600
_RANGE_BYTES = 8 * 2**20  # a longer read is several requests at once


def filesystem_of(url: str, storage_options: Mapping[str, Any]) -> Any:
    try:
        return fsspec.url_to_fs(url, **storage_options)[0]
    except (ImportError, ValueError) as error:
        fix = "pip install 'sharded-ckpt[s3]'" if url.startswith("s3") else "install its fsspec package"
        raise CheckpointError(f"Cannot open {url}: {error}. Check the URL, or {fix}.") from error


def _joined(parts: list[bytes | Exception]) -> bytes:
    for each in parts:
        if isinstance(each, Exception):
            raise each
    return b"".join(cast(list[bytes], parts))


class _FetchedRange:
    def __init__(self, data: bytes, start: int) -> None:
        self._data = memoryview(data)
        self._start = start

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = self._data[offset - self._start : offset - self._start + len(buffer)]


class _RemoteReader:
    def __init__(self, fetch: Callable[[int, int], bytes], url: str) -> None:
        self._fetch = fetch
        self._url = url

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.window(offset, offset + len(buffer)).read_into(buffer, offset)

    def window(self, start: int, stop: int) -> _FetchedRange:
        data = self._fetch(start, stop) if stop > start else b""
        if len(data) > stop - start:
            raise CheckpointError(f"The server of {self._url} does not give parts of a file. Download it first.")
        if len(data) < stop - start:
            raise CheckpointDamagedError(
                f"{self._url} is truncated at byte {start + len(data)}. Restore it from a copy."
            )
        return _FetchedRange(data, start)

    def close(self) -> None:
        pass


class RemoteFolder(Folder):
    """Retrying is left to the file system's own client, which knows which of its errors pass."""

    parallel_reads = 8
    is_remote = True

    def __init__(self, url: str, filesystem: Any) -> None:
        self.path = url
        self._filesystem = filesystem
        self.is_object_store = bool(filesystem.async_impl)
        self.publishes_late = True

    def kind(self) -> Literal["missing", "file", "folder"]:
        info = self._info(self.path)
        return "missing" if info is None else "folder" if info["type"] == "directory" else "file"

    def child(self, name: str) -> Self:
        return type(self)(self / name, self._filesystem)

    def parent(self) -> Self:
        scheme, _, rest = self.path.rpartition("://")
        return type(self)(f"{scheme}://{rest.rsplit('/', 1)[0]}", self._filesystem)

    def identity(self) -> str:
        return self.path

    def files(self) -> list[str]:
        return self._names("file")

    def folders(self) -> list[str]:
        return self._names("directory")

    def files_below(self) -> dict[str, int]:
        below = {f"{name}/{file}": 0 for name in self.folders() for file in self.child(name).files_below()}
        return dict.fromkeys(self.files(), 0) | below

    def modified(self) -> int:
        with suppress(OSError):
            # An object store's folder has no time of its own.
            url = self / min(self.files_below(), default="") if self.kind() == "folder" else self.path
            return int(self._call(self._filesystem.modified, url, url).timestamp() * 10**9)
        return 0

    def read(self, name: str, limit: int) -> bytes | None:
        if not (size := self.size(name)):
            return None if size is None else b""
        # To the limit and not to that size, since a longer file may have replaced it by now.
        with suppress(FileNotFoundError):
            return bytes(self._call(self._filesystem.cat_file, self / name, self / name, start=0, end=limit))
        return None

    def size(self, name: str) -> int | None:
        info = self._info(self / name)
        return int(info["size"]) if info is not None and info["type"] == "file" else None

    def sizes(self) -> Mapping[str, int]:
        self._filesystem.invalidate_cache()
        with suppress(OSError):  # a role may be allowed to read and not to list
            entries = self._call(self._filesystem.ls, self.path, self.path, detail=True)
            return {each["name"].rpartition("/")[2]: int(each["size"]) for each in entries if each["type"] == "file"}
        return {}

    def open(self, name: str) -> _RemoteReader:
        url = self / name

        def fetch(start: int, stop: int) -> bytes:
            if stop - start <= 2 * _RANGE_BYTES:
                return bytes(self._call(self._filesystem.cat_file, url, url, start=start, end=stop))
            starts = list(range(start, stop, _RANGE_BYTES))
            ranges = [url] * len(starts), starts, [*starts[1:], stop]
            parts = self._call(self._filesystem.cat_ranges, url, *ranges)
            return self._call(_joined, url, parts)  # type: ignore[no-any-return]

        return _RemoteReader(fetch, url)

    def make(self) -> None:
        # Object stores have no folders, and asking s3fs for one would create a mistyped bucket.
        if not self.is_object_store:
            self._call(self._filesystem.makedirs, self.path, self.path, exist_ok=True)

    def touch(self, name: str) -> None:
        self._put(name, b"")

    @contextmanager
    def create(self, name: str, memory_budget: int, size: int = 0) -> Iterator[ByteSink]:
        file = self._filesystem.open(self / name, "wb", block_size=max(SMALLEST_PART, memory_budget // 4))
        try:
            yield file
        except BaseException:
            with suppress(Exception):  # closing it would publish what has been written so far
                file.discard()
                file.closed = True
            raise
        self._call(file.close, self / name)

    def publish(self, claim: str, name: str, data: bytes) -> None:
        if self.size(claim) is None:
            raise FileNotFoundError(self / claim)
        if self.is_object_store:
            self._put(name, data)
            self.discard(claim)
        else:
            self._put(claim, data)
            self._call(self._filesystem.mv, self / name, self / claim, self / name)

    def rename(self, name: str, new_name: str) -> None:
        self.copy(name, new_name)  # not `mv`, which would take brackets in a name for a pattern
        self.discard(name)

    def copy(self, name: str, new_name: str) -> None:
        self._call(self._filesystem.cp_file, self / new_name, self / name, self / new_name)
        # Azure's client only starts the copy, and the blob is empty until that ends.
        deadline = time.monotonic() + _COPY_SECONDS
        while "abfs" in self._filesystem.protocol and self.size(new_name) == 0 != self.size(name):
            if time.monotonic() > deadline:
                raise TimeoutError(errno.ETIMEDOUT, "A copy did not finish", self / new_name)
            time.sleep(0.2)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._call(self._filesystem.rm_file, self / name, self / name)

    def sync(self) -> None:
        pass

    def remove_if_empty(self) -> None:
        if not self.is_object_store:
            with suppress(OSError):
                self._call(self._filesystem.rmdir, self.path, self.path)

    def _put(self, name: str, data: bytes) -> None:
        self._call(self._filesystem.pipe_file, self / name, self / name, data)

    def _info(self, url: str) -> dict[str, Any] | None:
        self._filesystem.invalidate_cache()  # other ranks write here too
        try:
            return dict(self._call(self._filesystem.info, url, url))
        except FileNotFoundError:
            return None

    def _names(self, kind: str) -> list[str]:
        if self.kind() != "folder":
            return []
        try:
            entries = self._call(self._filesystem.ls, self.path, self.path, detail=True)
        except FileNotFoundError:  # an object store's folder goes with its last file
            return []
        return sorted(entry["name"].rstrip("/").rpartition("/")[2] for entry in entries if entry["type"] == kind)

    @staticmethod
    def _call(function: Callable[..., Any], about: str, /, *args: Any, **kwargs: Any) -> Any:
        """Whatever a client raises becomes an OSError that names the file, so that another rank may be asked."""
        try:
            return function(*args, **kwargs)
        except OSError as error:
            raise (type(error) if type(error).__module__ == "builtins" else OSError)(
                error.errno or errno.EIO, error.strerror or str(error), about
            ) from error
        except Exception as error:
            raise OSError(errno.EIO, f"{type(error).__name__}: {error}", about) from error
