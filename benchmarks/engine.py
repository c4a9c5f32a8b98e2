"""The engine on a local disk, beside DCP, torchsnapshot and the limit."""

import dataclasses
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import serialization

from benchmarks import tables
from benchmarks.contenders import (
    DCP,
    DCP_THREADED,
    Bare,
    Ours,
    Torchsnapshot,
    bare_broadcast,
    load_with_torch_broadcast,
    peers,
)
from benchmarks.places import Place, evict, warm
from benchmarks.settings import Settings
from benchmarks.states import CASES, RANKS, Shapes, State, shapes_of, whole_tensors
from benchmarks.timing import LIMIT, OURS, SNAPSHOT, Call, Row, Trial, from_all_ranks, interleave, on_ranks
from benchmarks.trials import Entrant, restoring

__all__ = ["CASES", "measure", "report"]

SAVE, WARM, COLD = "Durable save", "Load, warm cache", "Load, cold cache"
ONCE = "Load, rows to columns, `once`"
COLUMNS, RANK0 = "Load, rows to columns", "`torch.save` file through rank 0"
BROADCAST = "torch's broadcast"

_REPORT_ORDER = (SAVE, WARM, COLUMNS, ONCE, RANK0, COLD)
# On `many` the peers are bound by Python, so these would take minutes to repeat what the other rows show.
_LEFT_OUT_OF_MANY = {(SAVE, DCP_THREADED), (COLD, DCP), (COLD, SNAPSHOT), (COLUMNS, SNAPSHOT)}


def measure(case: str, settings: Settings) -> dict[str, Any]:
    return on_ranks(RANKS, _measure, case, settings)


def _measure(case: str, settings: Settings) -> dict[str, Any]:
    shapes, rows = shapes_of(case, settings.smoke), {}
    state = State(shapes, dim=0)
    entrants = {
        name: Entrant(contender, Place(settings.folder / name))
        for name, contender in ({OURS: Ours(), LIMIT: Bare(state)} | (peers() if settings.peers else {})).items()
    }

    def race(row: str, trial: Callable[..., AbstractContextManager[Call]], *args: Any) -> None:
        names = [name for name in entrants if case != "many" or (row, name) not in _LEFT_OUT_OF_MANY]
        rounds = settings.heavy_rounds if (case, row) == ("large", SAVE) else settings.rounds
        rows[row] = interleave({name: partial(trial, entrants[name], *args) for name in names}, rounds)

    def retire(names: Iterable[str]) -> None:
        for name in [name for name in entrants if name in names]:
            entrants.pop(name).place.clear()

    race(SAVE, Entrant.saving, state)
    retire([DCP_THREADED])  # its threads only write
    race(COLD, Entrant.loading, state, evict)
    race(WARM, Entrant.loading, state, warm)

    retire([LIMIT])
    columns = State(shapes, dim=1)
    if SNAPSHOT in entrants and case != "many":
        entrants[SNAPSHOT].contender = Torchsnapshot(resharding=True)
        with entrants[SNAPSHOT].saving(state) as save:
            save()
    entrants[ONCE] = dataclasses.replace(entrants[OURS], contender=Ours(read_from="once"))
    race(COLUMNS, Entrant.loading, columns, warm)
    once = rows[COLUMNS].pop(ONCE)
    rows[ONCE] = rows[COLUMNS] | {OURS: once}
    retire(list(entrants))

    rows[RANK0] = _through_rank0(shapes, state, settings)
    needed = {
        row: from_all_ranks((columns if row in (COLUMNS, ONCE) else state).nbytes)
        for row in (WARM, COLUMNS, ONCE, RANK0, COLD)
    }
    return {"rows": {row: rows[row] for row in _REPORT_ORDER}, "needed_bytes": needed, "tensors": len(shapes)}


def _through_rank0(shapes: Shapes, state: State, settings: Settings) -> Row:
    path = str(settings.folder / "whole.pt")
    if dist.get_rank() == 0:
        with serialization.config.patch({"save.compute_crc32": True}):  # as users' files have
            torch.save({"model": dict(whole_tensors(shapes))}, path)
    evict(path)  # so that it is not written back during a load
    warm(path)
    loads = {OURS: Ours(read_from="rank0").load} | ({BROADCAST: load_with_torch_broadcast} if settings.peers else {})
    trials: dict[str, Trial] = {name: partial(restoring, load, path, state, 0) for name, load in loads.items()}
    own, *relayed = (torch.ones(each, dtype=torch.uint8) for each in (min(from_all_ranks(state.nbytes)), *[2**21] * 3))
    trials[LIMIT] = lambda: nullcontext(partial(bare_broadcast, path, own, relayed))
    return interleave(trials, settings.rounds)


def report(results: dict[str, Any]) -> str:
    parts = [tables.against_peers(f"`{case}`", result["rows"]) for case, result in results.items()]
    return "\n\n".join([*parts, _bytes_read(results), tables.peak_memory(results)])


def _bytes_read(results: dict[str, Any]) -> str:
    def cell(result: dict[str, Any], row: str) -> str:
        read, needed = (
            result["rows"][row][OURS]["disk_bytes" if row == COLD else "read_bytes"],
            result["needed_bytes"][row],
        )
        if sum(read) < sum(needed):
            return "not all counted"  # mapped, or on a file system with no device
        by_rank = " / ".join(f"{got / need:.2f}" for got, need in zip(read, needed, strict=True))
        return f"{by_rank} ({sum(read) / sum(needed):.2f})"

    lines = [[row, *(cell(result, row) for result in results.values())] for row in (WARM, COLUMNS, ONCE, RANK0, COLD)]
    return tables.markdown(
        ["Bytes read over bytes needed, by rank (in all)", *(f"`{case}`" for case in results)], lines
    )
