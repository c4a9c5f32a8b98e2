"""How long training stands still for a background save: in the call, and again when the optimizer is about to step."""

import dataclasses
import functools
import importlib.util
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

import sharded_ckpt
from benchmarks import tables
from benchmarks.contenders import DCP, Dcp, Wait
from benchmarks.places import Place
from benchmarks.settings import Settings
from benchmarks.states import CASES, RANKS, State, shapes_of
from benchmarks.timing import OURS, Sample, from_all_ranks, on_ranks, take_turns, timed

__all__ = ["CASES", "measure", "report"]

AT_ONCE, META = "ours, without `overlap`", "`torch_checkpointing`"
META_CAPTURING = f"{META}, with `state_dict()`"
_IDLE_SECONDS = 1.5  # as the host would while a GPU runs the passes


class _Optimizer(torch.optim.Optimizer):
    """Its step takes no time, so that all that is timed is waiting."""

    def step(self, closure: Any = None) -> Any:
        pass


def as_training_state(state: State) -> dict[str, Any]:
    """A third of the tensors are a model's weights, and the rest are their two moments."""
    tensors, model = list(state.tensors.values()), nn.Module()
    count = len(tensors) // 3
    for number, each in enumerate(tensors[:count]):
        model.register_parameter(f"weight_{number}", nn.Parameter(each))
    optimizer = _Optimizer(model.parameters(), {"lr": 0.1})
    for parameter, first, second in zip(model.parameters(), tensors[count:], tensors[2 * count :], strict=False):
        optimizer.state[parameter] = {"exp_avg": first, "exp_avg_sq": second}
    return {"model": model, "optimizer": optimizer}


def measure(case: str, settings: Settings) -> dict[str, Any]:
    # On a RAM disk, since no stall waits for the write.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        return on_ranks(RANKS, _measure, case, dataclasses.replace(settings, folder=Path(folder)))


def _measure(case: str, settings: Settings) -> dict[str, Any]:
    state = State(shapes_of(case, settings.smoke), dim=0)
    live, versions, manager = as_training_state(state), {}, None

    def state_dicts() -> dict[str, Any]:
        return {name: each.state_dict() for name, each in live.items()}

    contenders: dict[str, tuple[Callable[[str], Wait], Callable[[], AbstractContextManager[Any]]]] = {
        OURS: (lambda path: sharded_ckpt.save_async(path, live, overlap=True).wait, nullcontext),
        AT_ONCE: (lambda path: sharded_ckpt.save_async(path, live).wait, nullcontext),
    }
    if settings.peers:
        contenders[DCP] = functools.partial(Dcp(1).start_save, state=state), nullcontext
    if settings.peers and importlib.util.find_spec("torch_checkpointing"):
        manager, kept = importlib.import_module("torch_checkpointing").CheckpointManager(), state_dicts()
        contenders[META] = lambda path: manager.save(path, kept).result, manager.lock
        contenders[META_CAPTURING] = lambda path: manager.save(path, state_dicts()).result, manager.lock
    places = {name: Place(settings.folder / str(number)) for number, name in enumerate(contenders)}

    def turn(name: str, is_warm_up: bool) -> Sample:
        (start, lock), waits, seconds = contenders[name], [], []

        def save_and_step() -> None:
            started = time.perf_counter()
            waits.append(start(path))
            seconds.append(time.perf_counter() - started)
            time.sleep(0.01 if settings.smoke else _IDLE_SECONDS)
            started = time.perf_counter()
            with lock():
                live["optimizer"].step()
                seconds.append(time.perf_counter() - started)
                state.change()  # spoils a save that does not have its copy yet

        versions[name] = state.version
        with places[name].fresh() as path:
            sample = timed(save_and_step, trim=is_warm_up)
            waits.pop()()
        if name != OURS:
            places[name].clear()
        return sample._replace(seconds=max(from_all_ranks(sum(seconds))))

    row = take_turns({name: functools.partial(turn, name) for name in contenders}, settings.rounds)
    if manager is not None:
        manager.close()
    sharded_ckpt.load(places[OURS].latest, live)
    state.check(versions[OURS], "an overlapped save")
    return {"row": row}


def report(results: dict[str, Any]) -> str:
    rows = {case: result["row"] for case, result in results.items()}
    names = dict.fromkeys(name for row in rows.values() for name in row)

    def cells(row: dict[str, Any], name: str) -> list[str]:
        return tables.beside(row[OURS]["seconds"], row[name]["seconds"] if name in row else [])

    header = [cell for case in rows for cell in (f"`{case}`, s", "Times ours")]
    lines = [[name, *(cell for row in rows.values() for cell in cells(row, name))] for name in names]
    return tables.markdown(["Training stands still", *header], lines)
