"""Saves that finish on a thread of their own. One is in flight at a time, and its failure cannot go unseen."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Sequence

import torch

from sharded_ckpt.errors import CheckpointError, explain
from sharded_ckpt.formats.datafile import Piece
from sharded_ckpt.memory import collector_paused, copy_values, synchronize
from sharded_ckpt.saving.save import Save

_ALIGNMENT = 64


class PendingSave:
    """A save whose state has been copied, and is being written."""

    def __init__(self, write: Callable[[], None]) -> None:
        self._error: BaseException | None = None
        self._reported = False
        self._lock = threading.Lock()
        self._follow_ups: list[Callable[[], object]] | None = [write]
        # Not a daemon, so that the interpreter waits for it.
        self._thread = threading.Thread(target=self._run, name="ckpt-save", daemon=False)
        self._thread.start()

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Return once the checkpoint is durable, or raise the save's error."""
        self._thread.join()
        if self._error is not None:
            self._reported = True
            if isinstance(self._error, CheckpointError):
                raise self._error
            raise CheckpointError(f"A step after a background save failed: {explain(self._error)}") from self._error

    def _follow_with(self, action: Callable[[], object]) -> bool:
        with self._lock:
            if self._follow_ups is not None:
                self._follow_ups.append(action)
            return self._follow_ups is not None

    def _run(self) -> None:
        while True:
            with self._lock:
                if self._error is not None or not self._follow_ups:
                    self._follow_ups = None
                    return
                action = self._follow_ups.pop(0)
            try:
                action()
            except BaseException as error:
                self._error = error


class _Stage:
    """The copy that a background save writes from. It is kept, since fresh memory costs more than the copying."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._pinned = False
        self._shapes: list[tuple[torch.dtype, torch.Size]] = []
        self._views: list[torch.Tensor] = []
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    @torch.inference_mode()
    def copy(self, pieces: Sequence[Piece]) -> list[Piece]:
        sources = [piece.data for piece in pieces]
        on_gpu = any(source.is_cuda for source in sources)
        self._lay_out([(source.dtype, source.shape) for source in sources], pinned=on_gpu)
        for view, source in zip(self._views, sources, strict=True):
            if source.is_cuda:
                self._start_download(view, source)
            elif source.is_contiguous():
                view.copy_(source)
            else:
                copy_values(view, source)
        synchronize(sources)
        return [Piece(piece.path, piece.offset, view) for piece, view in zip(pieces, self._views, strict=True)]

    def _start_download(self, view: torch.Tensor, source: torch.Tensor) -> None:
        # `Save.prepare` has waited for the device, so whichever stream produced this tensor has finished.
        if source.device not in self._streams:
            self._streams[source.device] = torch.cuda.Stream(source.device)
        with torch.cuda.stream(self._streams[source.device]):
            view.copy_(source, non_blocking=True)

    def _lay_out(self, shapes: list[tuple[torch.dtype, torch.Size]], *, pinned: bool) -> None:
        if shapes == self._shapes and pinned <= self._pinned:
            return
        sizes = [shape.numel() * dtype.itemsize for dtype, shape in shapes]
        starts = [0]
        for size in sizes:
            starts.append(starts[-1] + -(-size // _ALIGNMENT) * _ALIGNMENT)
        self._shapes, self._views = [], []
        if starts[-1] > self._buffer.numel() or pinned > self._pinned:
            self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")  # let go first: two may not fit
            # Encoded values change length from save to save; a little room keeps the buffer.
            self._buffer = torch.empty(starts[-1] + 2**20, dtype=torch.uint8, device="cpu", pin_memory=pinned)
            self._pinned = pinned
        self._views = [
            self._buffer[start : start + size].view(dtype).view(shape)
            for (dtype, shape), start, size in zip(shapes, starts, sizes, strict=False)
        ]
        self._shapes = shapes


_stage = _Stage()
_in_flight: PendingSave | None = None


def start(save: Save) -> PendingSave:
    """Copy a prepared save's pieces, and write them in the background."""
    global _in_flight
    with save.guarded(), collector_paused():
        save.pieces = _stage.copy(save.pieces)
    _in_flight = PendingSave(save.write)
    return _in_flight


def settle() -> None:
    """Wait for the save in flight, and raise its error unless that has been raised already."""
    global _in_flight
    pending = _in_flight
    if pending is not None and threading.current_thread() is not pending._thread:
        pending._thread.join()
        _in_flight = None
        if not pending._reported:
            pending.wait()


def after_commit(action: Callable[[], object]) -> None:
    """Run an action once the save in flight has committed, without waiting for it; at once if there is none."""
    if _in_flight is None or not _in_flight._follow_with(action):
        settle()
        action()


@atexit.register
def _settle_at_exit() -> None:
    try:
        settle()
    except CheckpointError as error:
        print(f"sharded_ckpt: a background save failed. {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)  # an exception here would be printed, and the status would still be 0


def _forget_in_child() -> None:
    global _in_flight
    _in_flight = None


os.register_at_fork(after_in_child=_forget_in_child)
