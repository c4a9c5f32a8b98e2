"""The hidden folder in which an export is written, until it is whole."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import xxhash

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.storage.base import Folder

PREFIX = ".sharded-ckpt-export-"

_LOCK = "lock"


@contextmanager
def staging(home: Folder, name: str) -> Iterator[Folder]:
    """An empty folder under `home` for the export called `name`. What a killed export of that name left is deleted.

    Other names' folders are left alone: on some cluster file systems, a lock is not seen from another node.
    """
    prefix = f"{PREFIX}{xxhash.xxh32_hexdigest(os.fsencode(name))}-"
    for earlier in (home / each for each in home.folders() if each.startswith(prefix)):
        with suppress(FileNotFoundError, PermissionError), _locked(earlier, name):
            _discard(earlier)
    own = home.child(prefix + secrets.token_hex(4))
    try:
        (files := own.child("files")).make()
        with _locked(own.path, name):
            yield files
    finally:
        shutil.rmtree(own.path, ignore_errors=True)


@contextmanager
def _locked(folder: str, name: str) -> Iterator[None]:
    """The kernel drops the lock however its holder ends."""
    with open(os.path.join(folder, _LOCK), "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"Another export is writing {name}. Wait for it, or choose another name.") from None
        except OSError:
            pass  # this file system has no locks, so the later of two exports makes the earlier one fail
        yield


def _discard(folder: str) -> None:
    """Renamed first, so that an export whose lock went unseen cannot publish a folder that is half deleted."""
    os.rename(folder, doomed := f"{folder}-old")
    shutil.rmtree(doomed, ignore_errors=True)
