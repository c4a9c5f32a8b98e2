"""A connection to a process group's store that no call can block for ever."""

import functools
import json
import os
import pickle
import queue
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import timedelta
from operator import methodcaller
from typing import Any, TypeVar

import torch.distributed as dist

from sharded_ckpt.errors import CheckpointError, RankLostError, shared
from sharded_ckpt.ranks import addresses

T = TypeVar("T")
_Call = tuple[Callable[[Any], Any], Future[Any]]

_c10d: Any = dist  # some builds of torch have no PrefixStore to import
_PREFIX = "sharded_ckpt"
_PART_BYTES = 4 * 2**20  # TCPStore refuses values above 8 MiB
_KEYS_PER_CALL = 512
_EXCUSE_SECONDS = 10.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05
_FOR_EVER = timedelta(days=20)
WITHDRAWN = b"-"


class Channel:
    """Our keys in one group's store. It outlives single operations, and numbers them alike on every rank.

    A store call outlasts its timeout when the store's host is stopped, so calls run on a thread that the caller can
    walk away from. They use their own connection, and never hold up the training group's.
    """

    def __init__(self, group: dist.ProcessGroup, prefix: str) -> None:
        self._prefix = prefix
        self.rank = group.rank()
        self.global_ranks = tuple(dist.get_process_group_ranks(group))
        self.session: str | None = None
        self.operations = 0
        self.excused_from = 0  # an operation before which this rank raised an error of its own
        # On rank 0 this reference keeps the server alive for a save that outlasts `destroy_process_group`.
        self._group_store: Any = dist.distributed_c10d._get_process_group_store(group)
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._greeters: list[_Greeter] = []
        self._idle_connections: list[Any] = []
        threading.Thread(
            target=_serve, args=(self._group_store, prefix, self._calls, self._greeters), name="ckpt-store", daemon=True
        ).start()
        weakref.finalize(self, self._calls.put, None).atexit = False

    def call(self, request: Callable[[Any], T], timeout: float) -> T:
        future: Future[T] = Future()
        self._calls.put((request, future))
        try:
            return future.result(timeout)
        except (TimeoutError, RuntimeError) as error:
            future.cancel()
            raise _lost(error) from error

    def open_session(self, timeout: float) -> None:
        """On rank 0: choose a prefix for our keys. A restarted job may find the keys of its last life in the store."""
        greeter = _Greeter(uuid.uuid4().hex[:16], len(self.global_ranks) - 1)
        self._greeters.append(greeter)
        self.call(lambda store: None, timeout)
        self.session = greeter.session

    def ask_for_session(self, timeout: float) -> str:
        """On another rank: the key of the answer. It has a new number, which no earlier life can have answered."""
        return f"welcome/{self.call(methodcaller('add', 'tickets', 1), timeout)}"

    def join_session(self, session: str, timeout: float) -> None:
        self.call(methodcaller("add", f"{session}/joined", 1), timeout)
        self.session = session

    def when_set(self, key: str) -> Future[bytes]:
        """A key's value, once it has one. Whoever stops waiting must set it to `WITHDRAWN`, which ends the thread."""
        value: Future[bytes] = Future()

        def wait() -> None:
            try:
                with self.private_store("") as store:
                    store.wait([key], _FOR_EVER)
                    found = store.get(key)
                value.set_result(found)
            except Exception as error:
                value.set_exception(_lost(error))

        threading.Thread(target=wait, name="ckpt-wait", daemon=True).start()
        return value

    @functools.cached_property
    def address(self) -> str | None:
        """This rank's, on the network of the store. None if the user has chosen an interface."""
        return None if os.environ.get("GLOO_SOCKET_IFNAME") else addresses.towards_store(self._group_store)

    @contextmanager
    def private_store(self, prefix: str) -> Iterator[Any]:
        """A connection of its own, for a caller that blocks on it.

        Connections are reused: the store looks up each new client's host name, and serves nobody until DNS answers.
        """
        try:
            connection = self._idle_connections.pop()
        except IndexError:
            connection = self._group_store.clone()
        yield _c10d.PrefixStore(f"{self._prefix}/{prefix}".rstrip("/"), connection)
        self._idle_connections.append(connection)  # not after an error, when an answer may still be on its way


_channels: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, Channel]]" = weakref.WeakKeyDictionary()


def channel_of(group: dist.ProcessGroup, lane: str = "") -> Channel:
    """Operations in different lanes may run at the same time."""
    lanes = _channels.setdefault(group, {})
    if lane not in lanes:
        lanes[lane] = Channel(group, _PREFIX + lane)
    return lanes[lane]


def excuse_this_rank(cause: str) -> None:
    """Tell the others why this rank may not come to their next operation, so that they need not wait for it."""
    for channel in [each[""] for each in _channels.values() if "" in each and each[""].session is not None]:
        channel.excused_from = channel.operations + 1
        key, text = f"{channel.session}/{channel.excused_from}/excuse", json.dumps([channel.rank, cause])
        with suppress(RankLostError):
            channel.call(methodcaller("set", key, text), _EXCUSE_SECONDS)


def put(store: Any, messages: dict[str, bytes]) -> list[str]:
    """Store messages of any size, and return the keys that they took."""
    values = {}
    for key, message in messages.items():
        extra = range(_PART_BYTES, len(message), _PART_BYTES)
        values.update({f"{key}#{number}": message[start : start + _PART_BYTES] for number, start in enumerate(extra)})
        # Last, so that whoever sees this key finds the rest.
        values[key] = len(extra).to_bytes(4, "little") + message[:_PART_BYTES]
    for key, value in values.items():
        store.set(key, value)
    return list(values)


def get(store: Any, keys: Sequence[str]) -> list[bytes]:
    """Messages that are known to be there."""
    heads = [
        head
        for start in range(0, len(keys), _KEYS_PER_CALL)
        for head in store.multi_get(list(keys[start : start + _KEYS_PER_CALL]))
    ]
    return [completed(store, key, head) for key, head in zip(keys, heads, strict=True)]


def completed(store: Any, key: str, head: bytes) -> bytes:
    """The message whose key has this value."""
    return head[4:] + b"".join(store.get(f"{key}#{number}") for number in range(int.from_bytes(head[:4], "little")))


class _Greeter:
    """Rank 0's answer to each rank that asks for the session."""

    def __init__(self, session: str, expected: int) -> None:
        self.session, self._expected = session, expected

    def greet(self, store: Any) -> bool:
        """Returns whether a rank is still to come."""
        if (asked := store.add("tickets", 0)) > (answered := store.add("answered", 0)):
            put(store, {f"welcome/{each + 1}": pickle.dumps(self.session) for each in range(answered, asked)})
            store.add("answered", asked - answered)
        return bool(store.add(f"{self.session}/joined", 0) < self._expected)


def _serve(group_store: Any, prefix: str, calls: queue.SimpleQueue[_Call | None], greeters: list[_Greeter]) -> None:
    store, pause = None, _SHORTEST_PAUSE
    while True:
        try:
            # A thread that is inside a store call as Python exits aborts the process.
            call = calls.get(timeout=pause if greeters and threading.main_thread().is_alive() else None)
        except queue.Empty:
            call, pause = (lambda store: None, Future()), min(1.1 * pause, _LONGEST_PAUSE)
        if call is None:
            return
        request, future = call
        if future.set_running_or_notify_cancel():
            try:
                store = store or _c10d.PrefixStore(prefix, group_store.clone())
                future.set_result(request(store))
            except Exception as error:
                future.set_exception(error)
        del call, request, future  # they refer to the channel, which must be free to go
        try:
            if greeters and not greeters[-1].greet(store):
                greeters.clear()
        except Exception:  # the next call reports that the store is lost
            greeters.clear()


def _lost(error: BaseException) -> CheckpointError:
    if "pure virtual" in str(error) or "not implemented" in str(error).lower():
        return shared(
            CheckpointError(
                "the process group has no store that the ranks could agree through, as with the MPI backend. Call "
                "init_process_group with the gloo or nccl backend, which also work under mpirun."
            )
        )
    cause = "Lost contact with the process group's store, which rank 0 or its launcher hosts."
    return shared(RankLostError(f"{cause} Check that rank 0 is still running, and see its log."))
