"""Open files on a mounted file system, through calls that Linux, macOS and Windows all have or can do without."""

import ctypes
import errno
import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from sharded_ckpt.errors import CheckpointDamagedError
from sharded_ckpt.memory import libc

# One sync of a huge file would look like a stalled rank, so the writer waits for the disk along the way.
_SYNC_EVERY_BYTES = 2 * 2**30
_WRITEBACK_EVERY_BYTES = 16 * 2**20
_START_WRITEBACK, _FINISH_WRITEBACK = 2, 7
_BINARY = getattr(os, "O_BINARY", 0)


class FileReader:
    def __init__(self, path: str, held: io.FileIO | None = None) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY | _BINARY) if held is None else os.dup(held.fileno())
        self._position_lock = threading.Lock()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with _naming(self._path):
            while len(buffer):
                if not (count := self._read_some(buffer, offset)):
                    raise CheckpointDamagedError(f"{self._path} is truncated at byte {offset}. Restore it from a copy.")
                buffer, offset = buffer[count:], offset + count

    def window(self, start: int, stop: int) -> "FileReader":
        return self

    def close(self) -> None:
        os.close(self._descriptor)

    def _read_some(self, buffer: memoryview, offset: int) -> int | None:
        if hasattr(os, "preadv"):
            return os.preadv(self._descriptor, [buffer], offset)
        with self._position_lock, io.FileIO(self._descriptor, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer)


class FileWriter:
    """Only the last call is an fsync, since a mounted bucket takes that for the end of the file."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._written = self._started = self._finished = 0

    def write(self, data: memoryview) -> None:
        self._written += len(data)
        while len(data):
            if not (count := os.write(self._descriptor, data)):
                raise OSError(errno.EIO, "A write stored nothing")
            data = data[count:]
        # Whole pages: one that is on its way to the disk would hold up the next write.
        if (stop := self._written // 2**21 * 2**21) - self._started >= _WRITEBACK_EVERY_BYTES:
            self._write_back(self._started, stop, _START_WRITEBACK)
            self._started = stop
            if stop - self._finished >= _SYNC_EVERY_BYTES:
                self._write_back(self._finished, stop, _FINISH_WRITEBACK)
                self._finished = stop

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def _write_back(self, start: int, stop: int, flags: int) -> None:
        """Have the disk work while more is copied. A failure that is reported here is not reported to the fsync."""
        if libc is not None and hasattr(libc, "sync_file_range"):
            failed = libc.sync_file_range(self._descriptor, ctypes.c_int64(start), ctypes.c_int64(stop - start), flags)
            if failed and (code := ctypes.get_errno()) in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
                raise OSError(code, os.strerror(code))


@contextmanager
def opened(path: str, flags: int) -> Iterator[int]:
    with _naming(path):
        descriptor = os.open(path, flags | _BINARY, 0o666)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


@contextmanager
def _naming(path: str) -> Iterator[None]:
    """Errors from calls on a descriptor do not say which file it was."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or path
        raise
