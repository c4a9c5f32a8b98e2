"""A folder on a mounted file system."""

import ctypes
import errno
import functools
import io
import os
import socket
import stat
import threading
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from sharded_ckpt.errors import CheckpointDamagedError
from sharded_ckpt.memory import libc
from sharded_ckpt.storage.base import Folder

# One sync of a huge file would look like a stalled rank, so it is synced along the way.
_SYNC_EVERY_BYTES = 2 * 2**30
_WRITEBACK_EVERY_BYTES = 16 * 2**20
_EARLY_SYNC_BYTES = 64 * 2**20
_SYNC_FILE_RANGE_WRITE = 2
_NOT_THERE = (FileNotFoundError, NotADirectoryError)


class _Reader:
    def __init__(self, path: str, held: io.FileIO | None = None) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY) if held is None else os.dup(held.fileno())

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with _naming(self._path):
            while len(buffer):
                count = os.preadv(self._descriptor, [buffer], offset)
                if count == 0:
                    raise CheckpointDamagedError(f"{self._path} is truncated at byte {offset}. Restore it from a copy.")
                buffer, offset = buffer[count:], offset + count

    def window(self, start: int, stop: int) -> "_Reader":
        return self

    def close(self) -> None:
        os.close(self._descriptor)


class _Writer:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._written = self._flushing = self._synced = self._syncing = 0
        self._early_sync: Future[None] | None = None

    def write(self, data: memoryview) -> None:
        self._written += len(data)
        while len(data):
            if not (count := os.write(self._descriptor, data)):
                raise OSError(errno.EIO, "A write stored nothing")
            data = data[count:]
        if self._written - self._synced >= _SYNC_EVERY_BYTES:
            self.sync()
        elif self._written - self._flushing >= _WRITEBACK_EVERY_BYTES:
            # Whole pages: one that is on its way to the disk would hold up the next write.
            stop = self._written // 2**21 * 2**21
            _start_writeback(self._descriptor, self._flushing, stop - self._flushing)
            self._flushing = stop
            if stop - self._syncing >= _EARLY_SYNC_BYTES and (self._early_sync is None or self._early_sync.done()):
                self._sync_early()

    def sync(self) -> None:
        self.join()
        os.fsync(self._descriptor)
        self._flushing = self._synced = self._syncing = self._written

    def join(self) -> None:
        """The system reports a failed write to one sync only, so no sync's error may be lost."""
        early, self._early_sync = self._early_sync, None
        if early is not None:
            early.result()

    def _sync_early(self) -> None:
        """Empties the device's own cache while more is written, which shortens the last sync."""
        self.join()
        outcome: Future[None] = Future()
        self._early_sync, self._syncing = outcome, self._written

        def sync() -> None:
            try:
                os.fsync(self._descriptor)
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=sync, name="ckpt-sync", daemon=True).start()


class LocalFolder(Folder):
    parallel_reads = 4
    is_remote = False

    def __init__(self, path: str) -> None:
        self.path = path
        self._held: dict[str, io.FileIO] = {}

    def kind(self) -> Literal["missing", "file", "folder"]:
        try:
            return "folder" if stat.S_ISDIR(os.stat(self.path).st_mode) else "file"
        except _NOT_THERE:
            return "missing"

    def child(self, name: str) -> "LocalFolder":
        return LocalFolder(self / name)

    def parent(self) -> "LocalFolder":
        return LocalFolder(os.path.dirname(self.path))

    def identity(self) -> str:
        with suppress(OSError):
            status = os.stat(self.path)
            return f"{_machine()}:{status.st_dev}:{status.st_ino}"
        return ""

    def files(self) -> list[str]:
        return [entry.name for entry in self._entries() if entry.is_file()]

    def folders(self) -> list[str]:
        entries = sorted(self._entries(), key=lambda entry: (entry.is_symlink(), entry.name))
        return [entry.name for entry in entries if os.path.isdir(entry)]

    def files_below(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for entry in self._entries():
            if entry.is_dir(follow_symlinks=False):
                with suppress(PermissionError):
                    found |= {
                        f"{entry.name}/{name}": each for name, each in self.child(entry.name).files_below().items()
                    }
            else:
                with suppress(*_NOT_THERE):
                    found[entry.name] = entry.stat(follow_symlinks=False).st_mtime_ns
        return found

    def modified(self) -> int:
        with suppress(OSError):
            return os.stat(self.path).st_mtime_ns
        return 0

    def read(self, name: str, limit: int) -> bytes | None:
        with suppress(*_NOT_THERE), _opened(self / name, os.O_RDONLY | os.O_NONBLOCK) as descriptor:
            if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                with open(descriptor, "rb", closefd=False) as file:
                    return file.read(min(limit, status.st_size))
        return None

    def hold(self, names: Iterable[str]) -> bool:
        self.release()
        weakref.finalize(self, _close_all, self._held)
        wanted = list(names)
        for name in wanted:
            with suppress(OSError):  # the load that follows says what is wrong
                if self.size(name) is not None:
                    self._held[name] = io.FileIO(self / name)
        return len(self._held) == len(wanted)

    def release(self) -> None:
        _close_all(self._held)

    def rename(self, name: str, new_name: str) -> None:
        os.replace(self / name, self / new_name)

    def size(self, name: str) -> int | None:
        if name in self._held:
            return os.fstat(self._held[name].fileno()).st_size
        try:
            # Opening makes NFS ask the server, where a stat may be answered from its cache.
            with _opened(self / name, os.O_RDONLY | os.O_NONBLOCK) as descriptor:
                status = os.fstat(descriptor)
        except _NOT_THERE:
            return None
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def open(self, name: str) -> _Reader:
        return _Reader(self / name, self._held.get(name))

    def make(self) -> None:
        if self.kind() == "missing" and os.path.islink(self.path):
            LocalFolder(os.path.realpath(self.path))._make_durably()
            return
        if self.parent().kind() == "missing":
            self.parent()._make_durably()
        if self.kind() == "missing":
            with suppress(FileExistsError):
                os.mkdir(self.path)

    def _make_durably(self) -> None:
        self.make()
        self.sync_name()

    def sync_name(self) -> None:
        try:
            self.parent().sync()
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):  # above a mount point, or not ours to list
                raise

    def touch(self, name: str) -> None:
        with _opened(self / name, os.O_WRONLY | os.O_CREAT):
            pass

    @contextmanager
    def create(self, name: str, memory_budget: int) -> Iterator[_Writer]:
        with _opened(self / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
            writer = _Writer(descriptor)
            try:
                yield writer
                writer.sync()
            finally:
                with suppress(OSError):  # the descriptor must outlive a sync that is using it
                    writer.join()
        self.sync()

    def link(self, target: str, name: str) -> bool:
        self.touch(name)
        as_if_written = _permissions(self / name)
        self.delete(name)
        try:
            if _permissions(target) != as_if_written:
                return False
            os.link(os.path.realpath(target), self / name)
        except OSError:  # no hard links here, another device, too many links, or it has just been removed
            return False
        with _opened(self / name, os.O_RDONLY) as descriptor:
            os.fsync(descriptor)  # whoever copied it there may not have
            if hasattr(os, "posix_fadvise"):  # so that the reads that follow show what is on the disk
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        self.sync()
        return True

    def reserve(self, claim: str, data: bytes) -> None:
        with _opened(self / claim, os.O_WRONLY | os.O_TRUNC) as descriptor:
            (writer := _Writer(descriptor)).write(memoryview(data))
            writer.sync()

    def publish(self, claim: str, name: str, data: bytes) -> None:
        if self.size(claim) != len(data):
            self.reserve(claim, data)
        self.rename(claim, name)
        self.sync()

    def delete(self, name: str) -> None:
        with suppress(*_NOT_THERE):
            os.unlink(self / name)

    def sync(self) -> None:
        with _opened(self.path, os.O_RDONLY) as descriptor:
            try:
                os.fsync(descriptor)
            except OSError as error:
                # Some network and FUSE file systems have no folder sync; theirs are synchronous already.
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                    raise

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)

    def unlink(self) -> bool:
        if not os.path.islink(self.path):
            return False
        with suppress(FileNotFoundError):
            os.unlink(self.path)
        return True

    def _entries(self) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(self.path) as entries:
                return list(entries)
        except _NOT_THERE:
            return []


def _close_all(files: dict[str, io.FileIO]) -> None:
    while files:
        files.popitem()[1].close()


def _permissions(path: str) -> tuple[int, int, int]:
    status = os.stat(path)
    return status.st_uid, status.st_gid, status.st_mode


@functools.cache
def _machine() -> str:
    """Clones of one image can share their host name and even their inode numbers."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


@contextmanager
def _naming(path: str) -> Iterator[None]:
    """Errors from calls on a descriptor do not say which file it was."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or path
        raise


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    with _naming(path):
        descriptor = os.open(path, flags, 0o666)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def _start_writeback(descriptor: int, offset: int, length: int) -> None:
    """Have the disk start on these bytes now, while more are being copied, and not only at the fsync."""
    if libc is not None and hasattr(libc, "sync_file_range"):
        libc.sync_file_range(descriptor, ctypes.c_int64(offset), ctypes.c_int64(length), _SYNC_FILE_RANGE_WRITE)
