"""Errors that are also of the class that stock raises, since scripts catch that."""

from sharded_ckpt import CheckpointError, CheckpointNotFoundError


class BadRequestError(CheckpointError, ValueError):
    pass


class MissingCheckpointError(CheckpointNotFoundError, ValueError):
    """Scripts start afresh on this, so a damaged checkpoint never raises it."""
