"""The owner of this process's saves: their queue, plans, buffers and clock. A request goes in, a handle comes out."""

import atexit
import concurrent.futures.thread  # noqa: F401  (see `_wait_at_shutdown`)
import ctypes
import functools
import itertools
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar, cast

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.base import Source
from sharded_ckpt.formats.native.source import NativeSource
from sharded_ckpt.memory import collector_paused, synchronize
from sharded_ckpt.options import Given, Options, as_switch
from sharded_ckpt.ranks.assembly import begin, form_team, together
from sharded_ckpt.ranks.channel import excuse_this_rank
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.reporting import log, print_line, warn
from sharded_ckpt.saving.agree import KnownPlans
from sharded_ckpt.saving.capture import CapturedState, capture_state
from sharded_ckpt.saving.clock import Clock
from sharded_ckpt.saving.file_save import FileSave
from sharded_ckpt.saving.folder_save import FolderSave
from sharded_ckpt.saving.overlap import LateTensors, Overlapping
from sharded_ckpt.saving.pending import PendingSave
from sharded_ckpt.saving.request import SaveRequest
from sharded_ckpt.saving.save import Save
from sharded_ckpt.saving.stage import Stage
from sharded_ckpt.saving.worker import Job, Worker
from sharded_ckpt.storage.paths import as_text

T = TypeVar("T")

# When ranks pass different paths, how long each waits to see whether a signal's handler is about to save here too.
_SIGNAL_SKEW_SECONDS = 0.5


class Saver:
    def __init__(self) -> None:
        self.clock = Clock()
        self._overlap = Overlapping()
        self._staged_nodes = -1  # how many the last background save had, if there was room for it
        self._plans: KnownPlans = {}
        self.forget_threads()

    def forget_threads(self) -> None:
        """A forked child has none of its parent's."""
        self._worker, self._stage = Worker(), Stage()
        self._overlap.forget_threads()
        self._unsettled: list[PendingSave] = []  # background saves whose outcome no call has looked at
        self._calls: list[tuple[int, SaveRequest]] = []  # now inside `submit`, by thread: more than one after a signal
        self._loading_threads: list[int] = []

    def submit(self, request: SaveRequest) -> PendingSave:
        """Every rank calls this. It returns once the save has committed, or for a background save once it is staged."""
        started, call = time.monotonic(), (threading.get_ident(), request)
        if call[0] in self._loading_threads:
            cause = f"{request.path} was not saved, because the call interrupted a load. Save once the load has ended."
            excuse_this_rank(cause)
            raise CheckpointError(cause)
        self._calls.append(call)
        try:
            with collector_paused():
                captured: list[CapturedState | BaseException] = []
                request, late, is_free = self._capture(request, captured)
                job: Job[str] = Job(
                    functools.partial(self._save, request, captured, late, self._take_unsettled(), started)
                )
                if is_free:
                    job.detach()
                self._start(job).wait_until_released()
        finally:
            self._calls.remove(call)
        pending = PendingSave(self._worker, job)
        if job.is_detached:
            self._unsettled.append(pending)
        elif job.error is not None:
            raise job.error
        else:
            # Not on the worker: a signal may have landed while this thread held the log's lock.
            _log(job.result, started)
        return pending

    def after_commit(self, action: Callable[[], object]) -> None:
        """Run an action once the save in flight has committed, and never if it fails; at once if there is none."""
        if self._unsettled and not self._worker.is_calling():
            self._unsettled[-1].on_commit(action)
        else:
            action()

    def in_flight(self) -> PendingSave | None:
        """The last background save, until a call has looked at its outcome."""
        return self._unsettled[-1] if self._unsettled else None

    def settle(self) -> None:
        """Wait for the save in flight, and raise its error, which perhaps only this rank has."""
        if any(thread == threading.get_ident() for thread, _ in self._calls):
            return  # in a signal's handler: the save that it interrupted may be waiting for the one that it will make
        if (error := self.collect_error()) is not None:
            excuse_this_rank(f"an earlier background save failed. {error}")
            raise error

    def collect_error(self) -> CheckpointError | None:
        """Wait for the save in flight, and hand over its error unless that has been raised already."""
        self.wait_until_idle()
        return _first_error(self._take_unsettled())

    def wait_until_copied(self) -> None:
        """After this, an overlapped save no longer reads the live state."""
        self._overlap.wait()

    def wait_until_idle(self) -> None:
        self._worker.wait_until_idle()

    def release_memory(self) -> None:
        """Give back the buffer of background saves, once training has ended."""
        self.wait_until_idle()
        self._stage.release()
        self._overlap.forget_last_save()
        self._staged_nodes = -1

    def run(self, action: str, given: Given, operation: Callable[[Team, Options], T]) -> T:
        """An operation of all ranks that touches no live state, in its turn among the saves."""
        earlier = self._take_unsettled()

        def work(job: Job[T]) -> T:
            team = form_team(action, given)
            team.interrupted = job.interrupted
            with together(team, given, _first_error(earlier)) as options:
                return operation(team, options)

        self._start(job := Job(work)).wait_until_released()
        if job.error is not None:
            raise job.error
        return job.result

    @contextmanager
    def reading(self, action: str, given: Given) -> Iterator[tuple[Team, Options]]:
        """An operation on the caller's own thread, once the save in flight has ended."""
        earlier = self.collect_error()
        with together(team := form_team(action, given), given, earlier) as options:
            yield team, options

    @contextmanager
    def loading(self, action: str, given: Given) -> Iterator[tuple[Team, Options]]:
        """Like `reading`. The live state is partly overwritten meanwhile, so a signal's handler may not save it."""
        self.wait_until_idle()
        self._overlap.forget_last_save()
        self._loading_threads.append(thread := threading.get_ident())
        try:
            with self.reading(action, given) as operation:
                yield operation
        finally:
            self._loading_threads.remove(thread)

    def follow(self, loaded: Source) -> None:
        """Later saves count as newer than this checkpoint, whatever the wall clock says."""
        if isinstance(loaded, NativeSource):
            self.clock.observe(loaded.manifest.order)

    def _start(self, job: Job[T]) -> Job[T]:
        if not self._worker.is_calling():
            return self._worker.start(job)
        job.run()
        return job

    def _take_unsettled(self) -> list[PendingSave]:
        if self._worker.is_calling():
            return []
        taken, self._unsettled = self._unsettled, []
        return taken

    def _capture(
        self, request: SaveRequest, captured: list[CapturedState | BaseException]
    ) -> tuple[SaveRequest, LateTensors | None, bool]:
        """Fills `captured`, unless that can be left to the worker. The flag says that the caller may go on at once."""
        overlaps = request.in_background and as_switch(request.given.get("overlap"))
        if overlaps and self._staged_nodes >= 0 and (quick := self._overlap.begin_like_the_last(request)) is not None:
            return *quick, True
        captured.append(state := _captured_or_error(request))
        if not overlaps or isinstance(state, BaseException):
            return request, None, False
        late = None
        try:
            late = self._overlap.begin(request, state)
            # Stock files are laid out from the live tree, and a new state may turn out not to fit in memory.
            is_known = request.stock_files is None and len(state.tensors) == self._staged_nodes
            return request, late, is_known and late.clone_the_rest(state)
        except BaseException as error:
            captured[0] = error
            return request, late, False

    def _save(
        self,
        request: SaveRequest,
        captured: list[CapturedState | BaseException],
        late: LateTensors | None,
        earlier: list[PendingSave],
        started: float,
        job: Job[str],
    ) -> str:
        """Returns a line for the log. A background save empties `captured`, to let go of the live state."""
        try:
            with collector_paused(), self._stage.own_streams(late.on_each_device if late else ()):
                captured[:] = captured or [_captured_or_error(request, waits_for_devices=False)]
            save = self._meet(request, captured[0], earlier, job)
            with save.guarded():
                with collector_paused():
                    if request.in_background:
                        self._agree_and_copy(save, captured, late, job)
                    else:
                        save.agree(cast(CapturedState, captured[0]))
                save.count_non_finite()
                save.write_and_commit()
        finally:
            if late is not None:
                self._overlap.end(late)
        summary = "" if request.is_supplement else save.summary
        if job.is_detached:
            _log(summary, started)
        return summary

    def _agree_and_copy(
        self, save: Save, captured: list[CapturedState | BaseException], late: LateTensors | None, job: Job[str]
    ) -> None:
        state = cast(CapturedState, captured[0])
        with self._stage.own_streams(state.views()):
            save.agree(state)
            self._copy(save, captured, late, job)
        if not job.is_detached:
            synchronize(state.views())  # there is no copy, and the threads that write are on other streams

    def _copy(
        self, save: Save, captured: list[CapturedState | BaseException], late: LateTensors | None, job: Job[str]
    ) -> None:
        """Lets the caller go on as early as it can, unless there is no room for a copy."""
        self._staged_nodes = -1
        if not save.fits_in_memory(self._stage) and not job.is_detached:
            return
        try:
            pairs = save.stage(self._stage)
        except OSError as error:
            if job.is_detached:
                raise
            warn(f"There is no memory for a copy of the state ({error}), so it is saved in the foreground.")
            return
        self._staged_nodes = len(cast(CapturedState, captured.pop()).tensors)
        first = (each for each in pairs if late is None or not late.includes(each[1]))
        self._stage.copy(first, device_is_idle=not job.is_detached)
        save.team.progress.on_terminal = False  # training's own progress bar is there
        job.detach()
        if late is not None:
            self._stage.copy((each for each in pairs if late.includes(each[1])), device_is_idle=False)
            try:
                late.require_unchanged()
            except CheckpointError:
                self._overlap.end(late, failed=True)
                raise
            self._overlap.end(late)

    def _meet(
        self, request: SaveRequest, captured: CapturedState | BaseException, earlier: list[PendingSave], job: Job[str]
    ) -> Save:
        """A signal may find one rank inside a save and another not yet there. The handlers' saves then go first."""
        while True:
            team = form_team(f"save {request.path}", request.given)
            team.interrupted = job.interrupted
            timeout = team.timeout
            if request.patience is not None and team.rank == 0:
                team.timeout = min(timeout, request.patience)
            kind = FileSave if request.stock_files and request.stock_files.is_one_file else FolderSave
            save = kind(team, request, begin(team, request.given, _first_error(earlier)), self._plans, self.clock)
            with save.guarded():
                if isinstance(captured, BaseException):
                    raise captured
                paths, team.timeout = save.meet(captured), timeout
                if len(paths) == 1:
                    return save
                time.sleep(_SIGNAL_SKEW_SECONDS)
                interrupted_here = self._path_of_handler_within(request) in paths
                if not team.decide(interrupted_here, any):
                    return save
                team.finish()
            if interrupted_here:
                self._worker.run_next()

    def _path_of_handler_within(self, request: SaveRequest) -> str | None:
        for (thread, outer), (inner_thread, inner) in itertools.pairwise(self._calls[:]):
            if outer is request and thread == inner_thread and str(inner.path) != str(request.path):
                return as_text(inner.path)
        return None


def _captured_or_error(request: SaveRequest, *, waits_for_devices: bool = True) -> CapturedState | BaseException:
    """Perhaps only this rank's state cannot be saved, so the error is raised where the other ranks hear of it."""
    try:
        return capture_state(request, waits_for_devices=waits_for_devices)
    except BaseException as error:
        return error


def _first_error(saves: list[PendingSave]) -> CheckpointError | None:
    return next(filter(None, [each.take_error() for each in saves]), None)


def _log(summary: str, started: float) -> None:
    if summary:
        log.info("%s in %.2f s", summary, time.monotonic() - started)


saver = Saver()


@atexit.register
def _settle_at_exit() -> None:
    if (error := saver.collect_error()) is None:
        return
    with suppress(OSError, ValueError):  # the stream may be closed
        print_line(f"a background save failed. {error}")
    if multiprocessing.parent_process() is not None:
        raise SystemExit(1)
    if sys.platform != "linux":
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)
    # Python ignores what an exit handler raises. C's handlers run once Python has run its own and closed its files.
    process = ctypes.CDLL(None)
    process.__cxa_atexit(process._exit, ctypes.c_void_p(1), None)


def _wait_at_shutdown() -> None:
    """Runs before thread pools, which object stores' clients use, start to refuse work: theirs was registered first."""
    saver.wait_until_idle()
    if multiprocessing.parent_process() is not None:
        _settle_at_exit()  # such a process may end without running its `atexit` functions


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=saver.forget_threads)
with suppress(RuntimeError):  # imported during shutdown
    threading._register_atexit(_wait_at_shutdown)  # type: ignore[attr-defined]
