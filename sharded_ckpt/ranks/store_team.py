"""A team of several ranks, which agree through the c10d store and never use the training group.

The first verdict written to the store, success included, is everyone's. A rank that makes progress says so on a
shared counter. When that stands still for `timeout`, a waiting rank calls the roll and names those that are not
waiting too.
"""

import json
import pickle
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeVar

import torch.distributed as dist

from sharded_ckpt.errors import (
    ERROR_CLASSES,
    CheckpointError,
    CheckpointMismatchError,
    RankLostError,
    name_ranks,
    shared,
)
from sharded_ckpt.ranks import channel as wire
from sharded_ckpt.ranks.team import AbortedError, Team, Verdict

T = TypeVar("T")
R = TypeVar("R")

_SUCCESS = "ok"
_WARN_AFTER_SECONDS = 30.0
# Rank 0 may host the store, so it stays up to this long for the others to hear the verdict.
_LINGER_SECONDS = 10.0


class StoreTeam(Team):
    def __init__(self, action: str, group: dist.ProcessGroup, timeout: float, lane: str = "") -> None:
        self.channel = wire.channel_of(group, lane)
        super().__init__(action, self.channel.global_ranks, timeout)
        self.rank, self.size = self.channel.rank, len(self.global_ranks)
        self._collectives = _collectives_run(group)
        self._prefix: str | None = None
        self._rounds = 0
        self._own_keys: list[str] = []
        self._steps = 0
        self._waiting = False
        self._last_progress = time.monotonic()
        self._warned = False
        self._store_lost = False
        self._tick = min(timeout / 20, 0.05 * max(1, self.size // 32))
        self._roll_call_seconds = min(timeout / 4, 1 + 3 * self._tick)
        self._done = threading.Event()
        self._monitor = threading.Thread(target=self._keep_watch, name="ckpt-monitor", daemon=True)

    def begin(self) -> None:
        if (channel := self.channel).session is None and self.rank == 0:
            channel.open_session(self.timeout)
        elif channel.session is None:
            channel.join_session(self._message_at(channel.ask_for_session(self.timeout), main=True), self.timeout)
        while True:
            self.channel.operations += 1
            self._prefix = f"{self.channel.session}/{self.channel.operations}"
            if not self._skipped_by_this_rank():
                break
        self._sign("arrived")
        self._last_progress = time.monotonic()
        self._monitor.start()

    def scatter(self, report: T, decide: Callable[[list[T]], Sequence[R]]) -> R:
        answers = self._gather(report, decide)
        if answers is not None:
            self._post({f"{self._rounds}/answer/{rank}": answers[rank] for rank in range(1, self.size)})
            return answers[0]
        answer: R = self._receive(f"{self._rounds}/answer/{self.rank}", main=True)
        return answer

    def decide(self, report: T, decide: Callable[[list[T]], R]) -> R:
        answers = self._gather(report, lambda reports: [decide(reports)])
        if answers is not None:
            self.post(f"{self._rounds}/answer", answers[0])
            return answers[0]
        answer: R = self._receive(f"{self._rounds}/answer", main=True)
        return answer

    def post(self, key: str, message: object) -> None:
        self._post({key: message})

    def receive(self, key: str) -> object:
        return self._receive(key, main=False)

    def advance(self, count: int = 0) -> None:
        self._steps += 1
        super().advance(count)

    def private_store(self, name: str) -> AbstractContextManager[Any]:
        return self.channel.private_store(self._key(name))

    def require_store(self) -> None:
        """Call before blaming a peer: when the store's host dies, connections between other ranks fail too."""
        self._has("verdict")

    def forget_later(self, keys: Sequence[str]) -> None:
        self._own_keys.extend(self._key(key) for key in keys)

    def finish(self) -> None:
        if self._gather(None, lambda _: [None]) is not None:
            verdict = self._propose(_SUCCESS)
        else:
            verdict = self._value_of(self._key("verdict"), withdraws=False).decode()
        self.progress.close()
        if (failure := _failure_in(verdict)) is not None:
            self._failure = failure
            raise AbortedError(failure.message)
        with suppress(CheckpointError):  # the operation has succeeded, whatever becomes of the store
            self._stop_monitor()
            if self.rank != 0:
                self._delete(self._own_keys)
            if self._say_goodbye(min(self.timeout, _LINGER_SECONDS)):
                counters = [f"{number + 1}/reports" for number in range(self._rounds)]
                self.forget_later([*counters, "verdict", "arrived", "progress", "moved", "expected", "left"])
                self.forget_later(["roll call", "waiting", "excuse"])
                self._delete(self._own_keys)

    def _gather(self, report: T, decide: Callable[[list[T]], Sequence[R]]) -> Sequence[R] | None:
        self._rounds += 1
        self.advance()
        counter = f"{self._rounds}/reports"
        verb = self.action.split()[0]
        if self.rank != 0:
            self.post(f"{counter}/{self.rank}", (verb, report))
            if self._add(counter, 1) == self.size - 1:
                self.post(f"{counter}/all", None)
            return None
        self._receive(f"{counter}/all", main=True)
        keys = [self._key(f"{counter}/{rank}") for rank in range(1, self.size)]
        received = [pickle.loads(message) for message in self._call(lambda store: wire.get(store, keys))]
        if astray := {rank: other for rank, (other, _) in enumerate(received, 1) if other != verb}:
            cause = f"{name_ranks(astray)} asked to {next(iter(astray.values()))} instead."
            fix = "Every rank must make the same checkpoint calls in the same order."
            raise shared(CheckpointMismatchError(f"{cause} {fix}"))
        return decide([report, *(each for _, each in received)])

    def _post(self, messages: dict[str, Any]) -> None:
        encoded = {self._key(key): pickle.dumps(value, pickle.HIGHEST_PROTOCOL) for key, value in messages.items()}
        self._own_keys.extend(self._call(lambda store: wire.put(store, encoded)))
        self._steps += 1

    def _receive(self, key: str, *, main: bool) -> Any:
        return self._message_at(self._key(key), main=main)

    def _message_at(self, key: str, *, main: bool) -> Any:
        head = self._value_of(key, main=main)
        return pickle.loads(self._call(lambda store: wire.completed(store, key, head)) if any(head[:4]) else head[4:])

    def _value_of(self, key: str, *, main: bool = True, withdraws: bool = True) -> bytes:
        """The store wakes this rank when the key is set. Only the `main` thread looks out for a stall meanwhile."""
        value, changed = self.channel.when_set(key), threading.Event()
        value.add_done_callback(lambda _: changed.set())

        def is_set() -> bool:
            changed.clear()
            if value.done() and (error := value.exception()) is not None:
                self._store_lost = True
                raise error
            return (
                value.done() and value.result() != wire.WITHDRAWN
            )  # the verdict of the rank that withdrew will follow

        try:
            self._wait(is_set, changed, main=main)
        finally:
            if withdraws and not value.done() and not self._store_lost:
                with suppress(CheckpointError, TimeoutError):
                    self._call(lambda store: store.compare_set(key, "", wire.WITHDRAWN))
                    value.result(self._roll_call_seconds)
        return value.result()

    def _wait(self, ready: Callable[[], bool], changed: threading.Event, *, main: bool = True) -> None:
        started = time.monotonic()
        if main:
            self._waiting = True
        try:
            while not ready():
                self._stop_if_failed()
                if main:
                    self._check_for_stall(started)
                changed.wait(self._tick)
        finally:
            if main:
                self._waiting = False

    def _watch(self, finished: Callable[[], bool], changed: threading.Event) -> None:
        self._wait(finished, changed)

    def _check_for_stall(self, waiting_since: float) -> None:
        quiet = time.monotonic() - max(waiting_since, self._last_progress)
        if quiet > min(_WARN_AFTER_SECONDS, self.timeout / 2) and not self._warned:
            self._warned = True
            absent = self._without("arrived")
            # The lowest rank that is present warns. Before there is a session, nobody knows who that is.
            if absent and (self._prefix is None or absent[: self.rank] == list(range(self.rank))):
                warnings.warn(
                    f"Still waiting for {name_ranks(absent)} to {self.action}. Every rank must make this call; "
                    f"it fails after timeout={self.timeout:g} s.",
                    stacklevel=2,
                )
        if self._working and quiet > 2 * self.timeout:  # a rank that was only waiting would have spoken by now
            raise CheckpointError(
                f"storage has not answered for {quiet:.0f} s. Check its mount, and raise timeout if it is only slow."
            )
        if not self._working and quiet > self.timeout - self._roll_call_seconds:
            raise shared(RankLostError(self._name_the_stalled()))

    def _name_the_stalled(self) -> str:
        limit = f"within timeout={self.timeout:g} s"
        if absent := self._without("arrived"):
            self._abandon()
            return f"{name_ranks(absent)} did not arrive {limit}. Every rank must make this call; see their logs."
        self._call(lambda store: store.set(self._key("roll call"), "1"))
        time.sleep(self._roll_call_seconds)
        if silent := [rank for rank in self._without("waiting") if rank != self.rank]:
            return (
                f"{name_ranks(silent)} made no progress {limit}: dead, stopped or stuck on storage. "
                "See their logs, and raise timeout if they are only slow."
            )
        return (
            f"no data moved between the ranks {limit}. "
            "Set GLOO_SOCKET_IFNAME to a network interface on which they reach each other."
        )

    def _without(self, mark: str) -> list[int]:
        if self._prefix is None:
            return [0]  # which has not opened a session
        signed = set(map(int, self._text(mark).split())) if self._has(mark) else set()
        return [rank for rank in range(self.size) if rank not in signed]

    def _sign(self, mark: str) -> None:
        """One list for all ranks, so that a thousand of them can each read it in one call."""
        self._call(lambda store: store.append(self._key(mark), f"{self.rank} "))

    def _keep_watch(self) -> None:
        steps = progress = 0
        told = {"moved": 0, "expected": 0}
        answered_roll = False
        try:
            while not self._done.wait(self._tick):
                moved, steps = self._steps != steps, self._steps
                if (now := self._add("progress", int(moved))) != progress:
                    progress, self._last_progress = now, time.monotonic()
                if self._has("verdict"):
                    self._failure = _failure_in(self._text("verdict")) or self._failure
                    return
                if self._waiting and not self._working and not answered_roll and self._has("roll call"):
                    answered_roll = True
                    self._sign("waiting")
                self._heed_excuse()
                self._share_progress(told)
        except CheckpointError as error:
            self._failure = self._failure or self._describe(error)

    def _heed_excuse(self) -> None:
        # A rank that raised too has already been told.
        if self._rounds <= 1 and self.channel.excused_from != self.channel.operations and self._has("excuse"):
            rank, cause = json.loads(self._text("excuse"))
            if rank in self._without("arrived"):
                self._abandon()
                self._fail(shared(CheckpointError(f"on rank {rank}, {cause}")))

    def _share_progress(self, told: dict[str, int]) -> None:
        for name, count in (("expected", self.bytes_expected), ("moved", self.bytes_moved)):
            if count != told[name]:
                self._add(name, count - told[name])
                told[name] = count
        if self.rank == 0 and self.progress.is_due():
            self.progress.show(self._add("moved", 0), self._add("expected", 0))

    def _abandon(self) -> None:
        """Leave word for absent ranks of which operation they missed."""
        if self._prefix is not None:
            self._set("abandoned", json.dumps([self.action, self._collectives]))

    def _skipped_by_this_rank(self) -> bool:
        """Whether the others gave up on this operation without us, and we have since come for a different one.

        A rank that is merely late must get their error, or its state would be saved with theirs of a later step.
        """
        if not self._has("abandoned"):
            return False
        action, collectives = json.loads(self._text("abandoned"))
        return bool(action != self.action or self._collectives > collectives)

    def _agree_on(self, failure: Verdict) -> Verdict:
        if self._prefix is not None and not self._store_lost:
            with suppress(CheckpointError):
                return _failure_in(self._propose(f"{ERROR_CLASSES.index(failure.kind)} {failure.message}")) or failure
        return failure

    def _propose(self, verdict: str) -> str:
        """Returns the first verdict that any rank proposed."""
        text = verdict.encode(errors="backslashreplace")
        return str(self._call(lambda store: store.compare_set(self._key("verdict"), "", text)).decode())

    def _leave(self, *, interrupted: bool) -> None:
        if self._prefix is None or self._store_lost:
            self._done.set()
            return
        with suppress(CheckpointError):
            self._stop_monitor()
            stalled = self._has("abandoned") or time.monotonic() - self._last_progress > self.timeout / 2
            self._say_goodbye(self._roll_call_seconds if interrupted or stalled else min(self.timeout, _LINGER_SECONDS))

    def _say_goodbye(self, patience: float) -> bool:
        """Count this rank out. Rank 0 waits for the rest, and answers whether they all left."""
        left = self._add("left", 1)
        started = time.monotonic()
        while self.rank == 0 and left < self.size and (waited := time.monotonic() - started) < patience:
            time.sleep(min(0.05, max(waited / 8, 0.0001)))
            left = self._add("left", 0)
        return self.rank == 0 and left == self.size

    def _stop_monitor(self) -> None:
        self._done.set()
        if self._monitor.is_alive():
            self._monitor.join(self._roll_call_seconds)

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}"

    def _call(self, request: Callable[[Any], T]) -> T:
        try:
            return self.channel.call(request, self.timeout)
        except RankLostError:
            self._store_lost = True
            raise

    def _has(self, name: str) -> bool:
        return bool(self._call(lambda store: store.check([self._key(name)])))

    def _text(self, name: str) -> str:
        return str(self._call(lambda store: store.get(self._key(name))).decode())

    def _set(self, name: str, text: str) -> None:
        self.forget_later([name])
        self._call(lambda store: store.set(self._key(name), text.encode(errors="backslashreplace")))

    def _add(self, name: str, amount: int) -> int:
        return int(self._call(lambda store: store.add(self._key(name), amount)))

    def _delete(self, keys: Sequence[str]) -> None:
        self._call(lambda store: [store.delete_key(key) for key in keys])


def _failure_in(verdict: str) -> Verdict | None:
    number, _, message = verdict.partition(" ")
    return None if verdict == _SUCCESS else Verdict(ERROR_CLASSES[int(number)], message)


def _collectives_run(group: Any) -> int:
    """How far training has come, as far as the backend says."""
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return 0
