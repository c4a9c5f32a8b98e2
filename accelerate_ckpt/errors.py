"""Errors that are also of the class that stock raises, since scripts catch that."""

from collections.abc import Iterator
from contextlib import contextmanager

from sharded_ckpt import CheckpointError, CheckpointNotFoundError


class BadRequestError(CheckpointError, ValueError):
    pass


class MissingCheckpointError(CheckpointNotFoundError, ValueError):
    """Scripts start afresh on this, so a damaged checkpoint never raises it."""


@contextmanager
def absence_as_on_stock() -> Iterator[None]:
    try:
        yield
    except CheckpointNotFoundError as error:
        raise MissingCheckpointError(str(error)) from None
