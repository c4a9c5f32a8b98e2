"""How a signal or a timer on one rank becomes a save of all ranks at one step. An ordinary step only takes a lock.

Each rank has a thread that watches a log in the store, since its main thread may be inside a collective. Once the log
has a line, every rank adds the last position that it has passed, and passes no other until all have. They then save at
the first position after the highest.
"""

import atexit
import json
import math
import os
import queue
import signal
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from operator import methodcaller
from typing import Any

from sharded_ckpt.errors import CheckpointError, RankLostError
from sharded_ckpt.formats.native.file_names import new_save_id
from sharded_ckpt.options import Given, Interval, parse_options
from sharded_ckpt.ranks.assembly import group_of
from sharded_ckpt.ranks.channel import channel_of
from sharded_ckpt.reporting import warn
from sharded_ckpt.saving.saver import saver

SIGNALS = ("SIGUSR1", "SIGTERM")
_Position = tuple[float, ...]  # grows as training goes on, alike on every rank
_LOOKS_PER_SECOND = 2000  # of all ranks together


class Triggers:
    def __init__(self, given: Given, intervals: Mapping[str, Interval]) -> None:
        """Every rank calls this. `at` gives the names of the signals and of the `intervals` that are due."""
        options, self._given, self._intervals = parse_options(given), given, intervals
        self._timeout, self._pid = options.timeout, os.getpid()
        self._last_steps: dict[str, int] = {}
        self._last_times = dict.fromkeys(intervals, time.monotonic())
        self._reasons: set[str] = set()  # this rank's own, until the save
        self._position: _Position = ()
        self._agreement: Future[tuple[_Position, set[str]]] | None = None  # from this rank's line until the save
        self._lock, self._wake = threading.Lock(), queue.SimpleQueue[bool]()
        self._has_ended = False  # on every rank
        self._earlier_handlers: dict[str, Any] = {}
        if options.save_on_signal:
            self._take_signals()
        group, self._watcher = group_of(given), None
        self._rank, self._size = (0, 1) if group is None else (group.rank(), group.size())
        if group is not None and (options.save_on_signal or any(each.seconds for each in intervals.values())):
            # A restarted job may find the log of its last life in the store.
            self._name = saver.run("prepare for signals", given, lambda team, _: team.from_rank(0, new_save_id()))
            self._channel, self._round = channel_of(group), 0
            self._watcher = threading.Thread(target=self._watch, name="ckpt-triggers", daemon=True)
            self._watcher.start()
            atexit.register(self.close)

    def at(self, step: int, position: _Position) -> set[str]:
        """Call at each point where a save is possible, and call `served` after the save."""
        due = set()
        for name, (steps, seconds) in self._intervals.items():
            if steps and step // steps > self._last_steps.get(name, step - 1) // steps:
                due.add(name)
            if seconds and self._rank == 0 and time.monotonic() - self._last_times[name] >= seconds:
                self._reasons.add(name)
            self._last_steps[name] = step
        if self._watcher is None:
            return due | self._reasons
        with self._lock:
            if self._agreement is None and not self._reasons:
                self._position = position
                return due
            agreement = self._agreement = self._agreement or Future()
        self._wake.put(True)
        try:
            highest, reasons = agreement.result(self._timeout)
        except TimeoutError:
            raise RankLostError("Not every rank answered the request for a save. See their logs.") from None
        if position <= highest:
            return due
        with self._lock:
            self._position, self._agreement = position, None
            self._reasons -= reasons
        return due | reasons

    def signals_at_the_end(self) -> set[str]:
        """Those that came too late for the last step. Every rank calls this."""
        own, self._has_ended = self._reasons.intersection(SIGNALS), True
        if self._watcher is None:
            return own
        return saver.run(
            "finish training", self._given, lambda team, _: team.decide(own, lambda each: set().union(*each))
        )

    def served(self, reasons: set[str]) -> None:
        """Runs the handlers that were there before ours, as if every rank had had the signal. SIGTERM ends the job."""
        self._reasons -= reasons
        self._last_times.update((name, time.monotonic()) for name in reasons & self._intervals.keys())
        for name in (name for name in SIGNALS if name in reasons):
            if callable(handler := self._earlier_handlers.get(name)):
                handler(getattr(signal, name), None)
        if "SIGTERM" in reasons:
            self._has_ended = True
            raise SystemExit(128 + signal.SIGTERM)

    def close(self) -> None:
        while self._earlier_handlers:
            name, handler = self._earlier_handlers.popitem()
            if signal.getsignal(number := getattr(signal, name)) == self._on_signal:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._watcher is not None:
            atexit.unregister(self.close)
            self._wake.put(False)
            self._watcher.join(1)
            self._watcher, self._timeout = None, min(self._timeout, 5)
            if not self._has_ended:
                with suppress(CheckpointError):
                    self._add_line((math.inf,))  # so that a slower rank does not wait for this one

    def _take_signals(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            warn("save_on_signal is off, because only the main thread can handle signals. Train on that thread.")
            return
        for name in (name for name in SIGNALS if hasattr(signal, name)):
            self._earlier_handlers[name] = signal.signal(getattr(signal, name), self._on_signal)

    def _on_signal(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:  # a forked child, which its parent must still be able to end
            if number == signal.SIGTERM:
                os._exit(128 + number)
            return
        if number == signal.SIGTERM and hasattr(signal, "SIGCHLD"):
            # A loader's workers that could not be shielded die too, and torch would then raise in mid-step.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._reasons.add(signal.Signals(number).name)
        self._wake.put(True)

    def _watch(self) -> None:
        agreement = None
        try:
            while self._pause(max(0.05, self._size / _LOOKS_PER_SECOND)):
                if agreement is not None and agreement is self._agreement:
                    continue  # the save is still to come
                if self._agreement or self._reasons or self._ask(methodcaller("check", [self._key("log")])):
                    with self._lock:
                        agreement = self._agreement = self._agreement or Future()
                    self._add_line(self._position)
                    if (agreed := self._agreed()) is None:
                        return
                    self._round += 1
                    agreement.set_result(agreed)
        except CheckpointError as error:
            with self._lock:
                self._agreement = Future() if self._agreement is None or self._agreement.done() else self._agreement
                self._agreement.set_exception(error)

    def _agreed(self) -> tuple[_Position, set[str]] | None:
        """None if this was closed meanwhile."""
        while self._ask(methodcaller("add", self._key("lines"), 0)) < self._size:
            if not self._pause(max(0.005, self._size / _LOOKS_PER_SECOND / 4)):
                return None
        lines = list(map(json.loads, self._ask(methodcaller("get", self._key("log"))).splitlines()))
        return max(tuple(position) for position, _ in lines), {name for _, reasons in lines for name in reasons}

    def _add_line(self, position: _Position) -> None:
        self._ask(methodcaller("append", self._key("log"), json.dumps([position, list(self._reasons)]) + "\n"))
        self._ask(methodcaller("add", self._key("lines"), 1))

    def _pause(self, seconds: float) -> bool:
        """False once this is closed."""
        with suppress(queue.Empty):
            return self._wake.get(timeout=seconds)
        return True

    def _key(self, name: str) -> str:
        return f"triggers/{self._name}/{self._round}/{name}"

    def _ask(self, request: Any) -> Any:
        return self._channel.call(request, self._timeout)
