"""Paths as people type them."""

import os
import re
from collections.abc import Mapping
from typing import Any

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.local import LocalFolder

PathLike = str | os.PathLike[str]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]*://")


def as_text(path: PathLike) -> str:
    """The path as it was typed, to be resolved by each rank for itself."""
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise CheckpointError(f"The path must be a string or a Path, not {type(path).__name__}.") from None
    if not text or "\0" in text:
        raise CheckpointError(f"{text!r} is not a path. Name the checkpoint's folder.")
    return text.rstrip("/") or "/"


def open_folder(path: str, storage_options: Mapping[str, Any]) -> Folder:
    path = path.removeprefix("file://")
    if _URL.match(path):
        from sharded_ckpt.storage.remote import RemoteFolder  # fsspec takes a while to import

        return RemoteFolder(path, storage_options)
    # Absolute, so that a background save survives a change of directory. Not normalised: `link/..` has a meaning.
    return LocalFolder(os.path.join(os.getcwd(), os.path.expanduser(path)))
