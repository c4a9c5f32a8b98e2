"""A connection to a process group's store that no call can block for ever."""

import json
import queue
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from operator import methodcaller
from typing import Any, TypeVar

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from sharded_ckpt.errors import RankLostError, shared

T = TypeVar("T")
_Call = tuple[Callable[[Any], Any], Future[Any]]

_PREFIX = "sharded_ckpt"
_PART_BYTES = 4 * 2**20  # TCPStore refuses values above 8 MiB
_KEYS_PER_CALL = 512
_EXCUSE_SECONDS = 10.0


class Channel:
    """Our keys in one group's store. It outlives single operations, and numbers them alike on every rank.

    A store call outlasts its timeout when the store's host is stopped, so calls run on a thread that the caller can
    walk away from. They use their own connection, and never hold up the training group's.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank = group.rank()
        self.global_ranks = tuple(dist.get_process_group_ranks(group))
        self.session: str | None = None
        self.operations = 0
        self.excused_from = 0  # an operation before which this rank raised an error of its own
        # On rank 0 this reference keeps the server alive for a save that outlasts `destroy_process_group`.
        self._group_store: Any = dist.distributed_c10d._get_process_group_store(group)
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._stale_sessions: set[bytes] = set()
        self._idle_connections: list[Store] = []
        threading.Thread(target=_serve, args=(self._group_store, self._calls), name="ckpt-store", daemon=True).start()
        weakref.finalize(self, self._calls.put, None).atexit = False

    def call(self, request: Callable[[Any], T], timeout: float) -> T:
        future: Future[T] = Future()
        self._calls.put((request, future))
        try:
            return future.result(timeout)
        except (TimeoutError, RuntimeError) as error:
            future.cancel()
            cause = "Lost contact with the process group's store, which rank 0 or its launcher hosts."
            raise shared(RankLostError(f"{cause} Check that rank 0 is still running, and see its log.")) from error

    def join_session(self, timeout: float) -> bool:
        """Try to agree on a prefix for our keys. A restarted job may find the keys of its last life in the store."""
        if self.session is None:
            self.session = self.call(self._offer_session if self.rank == 0 else self._accept_session, timeout)
        return self.session is not None

    @contextmanager
    def private_store(self, prefix: str) -> Iterator[Store]:
        """A connection of its own, for a caller that blocks on it.

        Connections are reused: the store looks up each new client's host name, and serves nobody until DNS answers.
        """
        try:
            connection = self._idle_connections.pop()
        except IndexError:
            connection = self._group_store.clone()
        yield PrefixStore(f"{_PREFIX}/{prefix}", connection)
        self._idle_connections.append(connection)  # not after an error, when an answer may still be on its way

    def _offer_session(self, store: Any) -> str | None:
        session = uuid.uuid4().hex[:16]
        store.set("session", session)
        return session

    def _accept_session(self, store: Any) -> str | None:
        session = store.get("session") if store.check(["session"]) else None
        if session is None or session in self._stale_sessions:
            return None
        if store.add(f"{session.decode()}/joined/{self.rank}", 1) > 1:
            self._stale_sessions.add(session)
            return None
        return str(session.decode())


_channels: "weakref.WeakKeyDictionary[dist.ProcessGroup, Channel]" = weakref.WeakKeyDictionary()


def channel_of(group: dist.ProcessGroup) -> Channel:
    if group not in _channels:
        _channels[group] = Channel(group)
    return _channels[group]


def excuse_this_rank(cause: str) -> None:
    """Tell the others why this rank may not come to their next operation, so that they need not wait for it."""
    for channel in [each for each in _channels.values() if each.session is not None]:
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
    return [
        head[4:] + b"".join(store.get(f"{key}#{number}") for number in range(int.from_bytes(head[:4], "little")))
        for key, head in zip(keys, heads, strict=True)
    ]


def _serve(group_store: Any, calls: queue.SimpleQueue[_Call | None]) -> None:
    store = None
    while (call := calls.get()) is not None:
        request, future = call
        if future.set_running_or_notify_cancel():
            try:
                store = store or PrefixStore(_PREFIX, group_store.clone())
                future.set_result(request(store))
            except Exception as error:
                future.set_exception(error)
        del call, request, future  # they refer to the channel, which must be free to go
