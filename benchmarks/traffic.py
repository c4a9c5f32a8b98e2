"""Store calls, messages and file opens of simulated ranks: threads that run the real code over a store in memory."""

import functools
import queue
import sys
import threading
import types
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import tables
from benchmarks.settings import Settings
from sharded_ckpt.api import request_for
from sharded_ckpt.loading.load import Load
from sharded_ckpt.planning.boxes import Box
from sharded_ckpt.ranks import assembly, channel, store_team
from sharded_ckpt.saving.saver import Saver
from sharded_ckpt.state.shards import Shards, StandIn
from sharded_ckpt.storage import local, local_files
from tests.support import ranks

CASES = ("simulated",)
CALLS, MESSAGES, OPENS = "Store calls", "Messages", "File opens"
_counts: list[str] = []


class _Store:
    """The part of a c10d store that we use. One lock stands for its one server."""

    def __init__(self, prefix: str = "", shared: Any = None) -> None:
        self._prefix = prefix
        self._values, self._set, self._lock = self._shared = shared or (
            {},
            defaultdict(threading.Event),
            threading.Lock(),
        )

    def clone(self) -> "_Store":
        return self

    def below(self, prefix: str) -> "_Store":
        return _Store(f"{self._prefix}{prefix}/", self._shared)

    def _change(self, key: str, change: Any) -> Any:
        # A heartbeat goes by the clock, and threads that share two cores make that meaningless.
        if not key.endswith(("/progress", "/moved", "/expected", "/left", "tickets", "answered", "/joined")):
            _counts.append(CALLS)
        with self._lock:
            value = self._values[self._prefix + key] = change(self._values.get(self._prefix + key))
            self._set[self._prefix + key].set()
        return value

    def set(self, key: str, value: bytes) -> None:
        self._change(key, lambda old: value)

    def add(self, key: str, amount: int) -> int:
        return int(self._change(key, lambda old: (old or 0) + amount))

    def append(self, key: str, text: str) -> None:
        self._change(key, lambda old: (old or b"") + text.encode())

    def compare_set(self, key: str, expected: str, value: bytes) -> bytes:
        return bytes(self._change(key, lambda old: old or value))

    def check(self, keys: list[str]) -> bool:
        _counts.extend([CALLS] * (not keys[0].endswith(("/verdict", "/roll call", "/excuse"))))
        return self._prefix + keys[0] in self._values

    def wait(self, keys: list[str], timeout: object) -> None:
        _counts.append(CALLS)
        with self._lock:
            event = self._set[self._prefix + keys[0]]
        event.wait()

    def multi_get(self, keys: list[str]) -> list[bytes]:
        _counts.append(CALLS)
        return [self._values[self._prefix + each] for each in keys]

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def delete_key(self, key: str) -> None:
        _counts.append(CALLS)


class _Link:
    """In place of a gloo group of two."""

    def __init__(self, wires: dict[str, queue.SimpleQueue[torch.Tensor]], store: _Store, *_: object) -> None:
        self._wire = wires.setdefault(store._prefix, queue.SimpleQueue())

    def send(self, tensors: list[torch.Tensor], *_: int) -> Any:
        _counts.append(MESSAGES)
        self._wire.put(tensors[0].clone())
        return types.SimpleNamespace(wait=lambda: None)

    def recv(self, tensors: list[torch.Tensor], *_: int) -> Any:
        return types.SimpleNamespace(wait=lambda: tensors[0].copy_(self._wire.get()))


class _Group:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, self.allreduce = lambda: rank, lambda: size, None


def simulate(size: int, folder: Path) -> dict[str, dict[str, int]]:
    """For a process of its own. Each rank has 4 rows of 8 tensors, and all of a ninth."""
    store, peers, stand_ins = _Store(), tuple(range(size)), vars(dist)
    stand_ins.update(get_process_group_ranks=lambda group: peers, ProcessGroupGloo=functools.partial(_Link, {}))
    vars(dist.distributed_c10d).update(_get_process_group_store=lambda group: store)
    vars(channel).update(_c10d=types.SimpleNamespace(PrefixStore=lambda prefix, each: each.below(prefix)))
    vars(store_team).update(_WARN_AFTER_SECONDS=3600)
    sys.setswitchinterval(10)  # or thousands of threads do nothing but ask for the GIL
    for owner, name in ((local, "opened"), (local_files.FileReader, "__init__")):
        setattr(owner, name, _counted(getattr(owner, name)))
    groups = [_Group(rank, size) for rank in peers]

    def state_of(rank: int, scale: int) -> dict[str, Any]:
        def rows() -> StandIn:
            own = torch.full((4, 16), float(rank * scale))
            return StandIn(Shards((4 * size, 16), own.dtype, (Box((4 * rank, 0), (4, 16)),), (own,), peers))

        return {"model": {str(each): rows() for each in range(8)}, "replicated": torch.full((64,), scale)}

    def save(rank: int) -> None:
        Saver().submit(request_for(folder, state_of(rank, 1), {"process_group": groups[rank]}))

    def load(read_from: str, rank: int) -> None:
        given, state = {"process_group": groups[rank], "read_from": read_from}, state_of(rank, 0)
        with assembly.together(team := assembly.form_team("load", given), given) as options:
            (loading := Load(team, folder, options)).into(team, state)
        loading.finish(speak=False)
        assert state["model"]["7"].local_shards()[0].mean() == rank and state["replicated"].all()

    loads = {f"Load, `{each}`": functools.partial(load, each) for each in ("auto", "once", "rank0")}
    found = {}
    for name, operation in {"Save": save, **loads}.items():
        _counts.clear()
        with ThreadPoolExecutor(size) as threads:
            list(threads.map(operation, peers))
        found[name] = {kind: Counter(_counts)[kind] for kind in (CALLS, MESSAGES, OPENS)}
    return found


def _counted(function: Any) -> Any:
    def opening(*args: Any) -> Any:
        _counts.append(OPENS)
        return function(*args)

    return opening


def measure(case: str, settings: Settings) -> dict[str, Any]:
    sizes = (2, 4) if settings.smoke else (8, 64, 1024)
    return {str(n): ranks.run(1, simulate, n, settings.folder / str(n), init=False, timeout=3000)[0] for n in sizes}


def report(results: dict[str, Any]) -> str:
    by_size = results["simulated"]
    lines = [
        [
            name,
            *(" / ".join(f"{each[name][kind] / int(size):.1f}" for size, each in by_size.items()) for kind in counts),
        ]
        for name, counts in next(iter(by_size.values())).items()
    ]
    return tables.markdown([f"For each of {' / '.join(by_size)} simulated ranks", CALLS, MESSAGES, OPENS], lines)
