"""The handle of a save."""

from collections.abc import Callable
from typing import Any

from sharded_ckpt.errors import CheckpointError, explain
from sharded_ckpt.saving.worker import Job, Worker


class PendingSave:
    """A save whose state has been copied. What must follow its commit joins it, and fails as part of it."""

    def __init__(self, worker: Worker, save: Job[Any]) -> None:
        self._worker, self._save = worker, save
        self._steps = [save]
        self._raised: list[Job[Any]] = []

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return self._steps[-1].ended.is_set

    def wait(self) -> None:
        """Return once the checkpoint is durable, or raise the save's error."""
        self._steps[-1].ended.wait()
        if (error := self.take_error() or self._error_of(self._steps)) is not None:
            raise error

    def on_commit(self, action: Callable[[], object]) -> None:
        """Run an action once the save has committed, and never if it fails.

        Its error is kept for the next call, since ranks differ in whether their save has ended by now. It cancels no
        later action, which may involve every rank.
        """
        was_done = self.done()
        self._steps.append(self._worker.start(Job(lambda job: self._save.error or action())))
        if was_done:
            self._steps[-1].ended.wait()

    def take_error(self) -> CheckpointError | None:
        """The error so far, unless it has been handed over already."""
        new = [step for step in self._steps if step.ended.is_set and step not in self._raised]
        self._raised += new
        return self._error_of(new)

    def _error_of(self, steps: list[Job[Any]]) -> CheckpointError | None:
        error = next((step.error for step in steps if step.error is not None), None)
        if error is None or isinstance(error, CheckpointError):
            return error
        failure = CheckpointError(f"A step after a background save failed: {explain(error)}")
        failure.__cause__ = error
        return failure
