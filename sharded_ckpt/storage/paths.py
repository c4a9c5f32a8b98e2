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
_LOCAL_SCHEME = re.compile(r"\A(?:file|local):(?://(?:localhost(?=/))?|(?=/))")
_SQUASHED_URL = re.compile(r"(s3a?|gs|gcs|az|abfss?|adl|hdfs|oci|oss|hf):(/(?!/)|/*\Z)")


def as_text(path: PathLike) -> str:
    """The path as it was typed, to be resolved by each rank for itself."""
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise CheckpointError(f"The path must be a string or a Path, not {type(path).__name__}.") from None
    if not text or "\0" in text:
        raise CheckpointError(f"{text!r} is not a path. Name the checkpoint's folder.")
    if match := _SQUASHED_URL.match(text):
        raise CheckpointError(
            f"{text!r} is not a whole URL. Pass a string such as '{match[1]}://bucket/folder'; a Path drops one slash."
        )
    return (text if _URL.match(text) else text.replace(os.sep, "/")).rstrip("/") or "/"


def open_folder(path: str, storage_options: Mapping[str, Any]) -> Folder:
    path = _LOCAL_SCHEME.sub("", path)
    if _URL.match(path):
        # fsspec takes a while to import.
        from sharded_ckpt.storage.remote import RemoteFolder, filesystem_of
        from sharded_ckpt.storage.s3 import S3Folder

        filesystem = filesystem_of(path, storage_options)
        return (S3Folder if "s3a" in filesystem.protocol else RemoteFolder)(path, filesystem)
    path = os.path.expanduser(path)
    # Absolute, so that a background save survives a change of directory. Not normalised: `link/..` has a meaning.
    return LocalFolder(path if os.path.isabs(path) else os.path.join(os.getcwd(), path))
