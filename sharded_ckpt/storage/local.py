"""A folder on a mounted file system."""

import errno
import functools
import io
import os
import socket
import stat
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, ParamSpec, TypeVar

from sharded_ckpt.storage import moves
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.local_files import FileReader, FileWriter, opened

_P = ParamSpec("_P")
_R = TypeVar("_R")
_IS_POSIX = hasattr(os, "O_NONBLOCK")
_READ = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)  # a pipe must not keep us waiting
_NEVER_REPLACED = "sharded-"  # starts the names that have a save's ID in them
_NOT_THERE = (FileNotFoundError, NotADirectoryError)


def _again_if_stale(method: Callable[_P, _R]) -> Callable[_P, _R]:
    """NFS says ESTALE of what another host has just deleted or replaced. Looking it up again tells which."""

    @functools.wraps(method)
    def retrying(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        for _ in range(3):
            try:
                return method(*args, **kwargs)
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
        return method(*args, **kwargs)

    return retrying


class LocalFolder(Folder):
    parallel_reads = 4
    is_remote = False

    def __init__(self, path: str) -> None:
        self.path = path.replace(os.sep, "/")
        self._held: dict[str, io.FileIO] = {}

    @_again_if_stale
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
            return f"{machine_id()}:{status.st_dev}:{status.st_ino}"
        return ""

    @_again_if_stale
    def files(self) -> list[str]:
        return [entry.name for entry in self._entries() if entry.is_file()]

    def folders(self) -> list[str]:
        entries = sorted(self._entries(), key=lambda entry: (entry.is_symlink(), entry.name))
        return [entry.name for entry in entries if os.path.isdir(entry)]

    @_again_if_stale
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

    @_again_if_stale
    def read(self, name: str, limit: int) -> bytes | None:
        with self._if_a_file(name), opened(self._current(name), _READ) as descriptor:
            if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                with open(descriptor, "rb", closefd=False) as file:
                    return file.read(min(limit, status.st_size))
        return None

    def hold(self, names: Iterable[str]) -> bool:
        if not _IS_POSIX:  # Windows cannot replace a file that is open
            return True
        self.release()
        weakref.finalize(self, _close_all, self._held)
        wanted = list(names)
        for name in wanted:
            with suppress(OSError):  # the load that follows says what is wrong
                if self.size(name) is not None:
                    self._held[name] = io.FileIO(self._current(name))
        return len(self._held) == len(wanted)

    def release(self) -> None:
        _close_all(self._held)

    def rename(self, name: str, new_name: str) -> None:
        try:
            os.replace(self / name, self / new_name)
        except OSError as error:
            if error.errno == errno.ESTALE:
                raise FileNotFoundError(self / name) from error
            if error.errno not in moves.UNSUPPORTED:
                raise
            moves.move(self / name, self / new_name)

    @_again_if_stale
    def size(self, name: str) -> int | None:
        if name in self._held:
            return os.fstat(self._held[name].fileno()).st_size
        # Opening makes NFS ask the server, where a stat may be answered from its cache.
        with self._if_a_file(name), opened(self._current(name), _READ) as descriptor:
            status = os.fstat(descriptor)
            return status.st_size if stat.S_ISREG(status.st_mode) else None
        return None

    def open(self, name: str) -> FileReader:
        return FileReader(self._current(name), self._held.get(name))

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
        with opened(self / name, os.O_WRONLY | os.O_CREAT):
            pass

    @contextmanager
    def create(self, name: str, memory_budget: int, size: int = 0) -> Iterator[FileWriter]:
        with opened(self / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
            yield (writer := FileWriter(descriptor))
            writer.sync()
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
        with opened(self / name, os.O_RDONLY if _IS_POSIX else os.O_RDWR) as descriptor:
            os.fsync(descriptor)  # whoever copied it there may not have
            if hasattr(os, "posix_fadvise"):  # so that the reads that follow show what is on the disk
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        self.sync()
        return True

    def reserve(self, claim: str, data: bytes) -> None:
        with opened(self / claim, os.O_WRONLY | os.O_TRUNC) as descriptor:
            (writer := FileWriter(descriptor)).write(memoryview(data))
            writer.sync()

    def publish(self, claim: str, name: str, data: bytes) -> None:
        if self.size(claim) != len(data):
            self.reserve(claim, data)
        self.rename(claim, name)
        self.sync()

    @_again_if_stale
    def delete(self, name: str) -> None:
        with suppress(*_NOT_THERE):
            os.unlink(self / name)
        if not name.startswith(_NEVER_REPLACED):
            moves.cancel(self / name)

    @_again_if_stale
    def sync(self) -> None:
        if not _IS_POSIX:  # Windows cannot open a folder
            return
        with opened(self.path, os.O_RDONLY) as descriptor:
            try:
                os.fsync(descriptor)
            except OSError as error:
                # Some network and FUSE file systems have no folder sync; theirs are synchronous already.
                if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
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

    def _current(self, name: str) -> str:
        return self / name if name.startswith(_NEVER_REPLACED) else moves.current(self / name)

    @contextmanager
    def _if_a_file(self, name: str) -> Iterator[None]:
        try:
            yield
        except _NOT_THERE:
            pass
        except PermissionError:
            if _IS_POSIX or not os.path.isdir(self / name):
                raise

    @_again_if_stale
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
def machine_id() -> str:
    """Clones of one image can share their host name and even their inode numbers."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()
