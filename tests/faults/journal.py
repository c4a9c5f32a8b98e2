"""Records what real ranks ask of their disks, and rebuilds what a crash after any of those calls would leave.

A file's content is safe once the file has been synced, and its name once its folder has been.
"""

import contextlib
import fcntl
import os
import pickle
from pathlib import Path

from sharded_ckpt.storage import local, local_files

RETURNED = "returned"

# Which unsynced changes reach the disk.
CRASHES = {
    "the job is killed": {"write", "create", "link", "mkdir", "replace", "unlink", "rmdir"},
    "the power fails": set(),
    "names outrun their content": {"create", "link", "mkdir", "replace", "unlink", "rmdir"},
    "renames outrun the rest": {"replace"},
    "deletions outrun the rest": {"unlink", "rmdir"},
}


class Recorder:
    """Stands between the storage layer and `os`. A lock puts the calls of all ranks in one order."""

    def __init__(self, file):
        self._file = file
        self._paths = {}

    def __getattr__(self, name):
        return getattr(os, name)

    def __enter__(self):
        local.os = local_files.os = self
        return self

    def __exit__(self, *_):
        local.os = local_files.os = os

    @contextlib.contextmanager
    def noting(self, *call):
        with open(self._file, "ab") as journal:
            fcntl.flock(journal, fcntl.LOCK_EX)
            yield
            pickle.dump(call, journal)

    def open(self, path, flags, mode=0o777):
        with self.noting("create", path) if flags & os.O_CREAT else contextlib.nullcontext():
            descriptor = os.open(path, flags, mode)
        assert not flags & os.O_WRONLY or not os.fstat(descriptor).st_size, "a file is never written twice"
        self._paths[descriptor] = path
        return descriptor

    def write(self, descriptor, data):
        with self.noting("write", self._paths[descriptor], bytes(data)):
            assert os.write(descriptor, data) == len(data)
        return len(data)

    def fsync(self, descriptor):
        with self.noting("fsync", self._paths[descriptor]):
            os.fsync(descriptor)

    def replace(self, source, target):
        with self.noting("replace", source, target):
            os.replace(source, target)

    def link(self, source, target):
        with self.noting("link", target, source):
            os.link(source, target)

    def mkdir(self, path):
        with self.noting("mkdir", path):
            os.mkdir(path)

    def unlink(self, path):
        with self.noting("unlink", path):
            os.unlink(path)

    def rmdir(self, path):
        with self.noting("rmdir", path):
            os.rmdir(path)


def calls_in(file):
    calls = []
    with open(file, "rb") as journal, contextlib.suppress(EOFError):
        while True:
            calls.append(pickle.load(journal))
    return calls


def snapshot(root):
    """Each file's content by path, and None for each folder."""
    return {str(path): path.read_bytes() if path.is_file() else None for path in Path(root).rglob("*")}


def after_crash(start, calls, surviving):
    """The snapshot that these calls leave, if of the unsynced ones only the `surviving` kinds reach the disk."""
    disk = dict(start)
    contents = {}
    last_sync = {call[1]: number for number, call in enumerate(calls) if call[0] == "fsync"}
    for number, (kind, path, *rest) in enumerate(calls):
        synced = last_sync.get(path if kind == "write" else os.path.dirname(path), -1) > number
        if kind == "create":
            contents[path] = bytearray()
        if not synced and kind not in surviving:
            continue
        if kind == "write":
            contents[path] += rest[0]
        elif kind in ("create", "mkdir"):
            disk[path] = contents.get(path)
        elif kind == "link":
            disk[path] = start[rest[0]]
        elif kind == "replace":
            disk.pop(path, None)
            disk[rest[0]] = contents[path]
        elif kind in ("unlink", "rmdir"):
            disk.pop(path, None)
    return {path: data if data is None else bytes(data) for path, data in disk.items()}


def rebuild(disk, root, new_root):
    Path(new_root).mkdir()
    for path, data in sorted(disk.items()):
        target = Path(new_root, Path(path).relative_to(root))
        if target.parent.is_dir():  # a folder whose name was lost takes its files with it
            target.mkdir() if data is None else target.write_bytes(data)
