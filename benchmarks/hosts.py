"""Saving and resuming distilgpt2 through the integrations, beside stock Lightning and stock Accelerate."""

import multiprocessing
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from benchmarks import gpt2, tables
from benchmarks.accelerate_job import AccelerateJob
from benchmarks.lightning_job import LightningJob
from benchmarks.places import Place, sync, warm
from benchmarks.settings import Settings
from benchmarks.states import RANKS
from benchmarks.timing import OURS, Call, Row, Sample, from_all_ranks, interleave, on_ranks, take_turns, timed
from sharded_ckpt.formats.native import single_file
from sharded_ckpt.storage.local import LocalFolder

Job = LightningJob | AccelerateJob
CASES: dict[str, Callable[..., Job]] = {
    "lightning-ddp": partial(LightningJob, "ddp"),
    "lightning-model-parallel": partial(LightningJob, "fsdp2"),
    "lightning-model-parallel-file": partial(LightningJob, "fsdp2", one_file=True),
    "accelerate-ddp": partial(AccelerateJob, "ddp"),
    "accelerate-fsdp2": partial(AccelerateJob, "fsdp2"),
    "accelerate-zero3": partial(AccelerateJob, "zero3"),
}
SAVE, RESUME, GROW = "save", "resume", "resume on 3 ranks"
STOCK = "stock"
_WORKERS = ((1, 1), (2, 2), (4, 2))  # to extract and to merge; the last is DeepSpeed's default


class Saved(NamedTuple):
    path: str
    fingerprint: gpt2.Fingerprint


def measure(case: str, settings: Settings) -> dict[str, Any]:
    result, saved = on_ranks(RANKS, _saves, case, settings)

    def resume(name: str, ranks: int, warm_up: bool) -> Sample:
        return on_ranks(ranks, _resume, partial(CASES[case], ours=name == OURS), saved[name], settings)

    result["rows"][RESUME] = take_turns({name: partial(resume, name, RANKS) for name in saved}, settings.rounds)
    if case == "accelerate-zero3":
        turns: dict[str, Callable[[bool], Sample]] = {OURS: partial(resume, OURS, 3)}
        if settings.peers:
            turns[STOCK] = partial(_convert_and_resume, saved[STOCK], settings, result)
        result["rows"][GROW] = take_turns(turns, settings.rounds)
    return result


def _saves(case: str, settings: Settings) -> tuple[dict[str, Any], dict[str, Saved]]:
    names = [OURS, STOCK] if settings.peers else [OURS]
    jobs = {name: CASES[case](gpt2.distilgpt2(settings.smoke), ours=name == OURS) for name in names}
    places = {name: Place(settings.folder / name) for name in names}
    rows: dict[str, Row] = {}
    saved, unsynced = {}, []

    def save_and_sync(path: str) -> None:
        started = time.perf_counter()
        jobs[STOCK].save(path)
        unsynced.append(time.perf_counter() - started)
        sync(path)

    @contextmanager
    def saving(name: str) -> Iterator[Call]:
        gpt2.change(jobs[name].tensors())
        with places[name].fresh() as path:
            yield partial(jobs[name].save if name == OURS else save_and_sync, path)
        dist.barrier()
        is_ours = Path(path, "sharded_ckpt.json").exists() or single_file.peek(LocalFolder(path)) is not None
        assert is_ours == (name == OURS)

    def race() -> None:
        rows[SAVE] = interleave({name: partial(saving, name) for name in names}, settings.rounds)
        saved.update({name: Saved(places[name].latest, gpt2.fingerprint(jobs[name].tensors())) for name in names})

    action = race
    for job in jobs.values():  # nested, so that the race finds every job in mid-training
        action = partial(job.step_then, action)
    action()
    slowest = [max(each) for each in zip(*from_all_ranks(unsynced[1:]), strict=True)]
    return {"rows": rows, "unsynced_seconds": slowest}, saved


def _resume(make_job: Callable[..., Job], saved: Saved, settings: Settings) -> Sample:
    """In new processes with a new model and optimizer, as after a restart."""
    job = make_job(gpt2.distilgpt2(settings.smoke, blank=True))
    warm(saved.path)
    sample = timed(partial(job.resume, saved.path), trim=True)
    assert gpt2.fingerprint(job.tensors()) == saved.fingerprint, f"wrong values from {saved.path}"
    return sample


def _convert_and_resume(saved: Saved, settings: Settings, result: dict[str, Any], warm_up: bool) -> Sample:
    """The warm-up round finds the best number of workers."""
    converted = saved._replace(path=str(settings.folder / "universal"))
    choices = _WORKERS if warm_up else [result["workers"]]
    seconds, result["workers"] = min(
        (on_ranks(1, _convert, saved.path, converted.path, each), each) for each in choices
    )
    make_job = partial(CASES["accelerate-zero3"], ours=False, universal=True)
    sample = on_ranks(3, _resume, make_job, converted, settings)
    return sample._replace(seconds=seconds + sample.seconds)


def _convert(source: str, destination: str, workers: tuple[int, int]) -> float:
    """Leaves out the converter's start-up, and does not sync its files."""
    from deepspeed.checkpoint import ds_to_universal

    multiprocessing.set_start_method("fork", force=True)  # as when it is a program; a rank inherits another method
    shutil.rmtree(destination, ignore_errors=True)
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("pytorch_model"))
    sys.argv[1:] = [f"--input_folder={source}/pytorch_model", f"--output_folder={destination}/pytorch_model"]
    sys.argv += [f"--num_extract_workers={workers[0]}", f"--num_merge_workers={workers[1]}"]
    warm(source)
    seconds = timed(partial(ds_to_universal.main, ds_to_universal.parse_arguments())).seconds
    sync(destination)  # so that it is not written back during a load
    return seconds


def report(results: dict[str, Any]) -> str:
    lines = []
    for case, result in results.items():
        for name, row in result["rows"].items():
            ours, stock = row[OURS]["seconds"], row[STOCK]["seconds"] if STOCK in row else []
            cells = [f"`{case}`: {name}", tables.spread(ours)]
            for theirs in (result["unsynced_seconds"], stock) if name == SAVE else (stock, []):
                cells += tables.beside(ours, theirs)
            lines.append(cells)
    header = ["distilgpt2", "Ours, s", "Stock, s", "Times faster", "Stock and a sync, s", "Times faster"]
    notes = [
        "Stock on 3 ranks includes `ds_to_universal --num_extract_workers {} --num_merge_workers {}`.".format(
            *each["workers"]
        )
        for each in results.values()
        if "workers" in each
    ]
    return "\n\n".join([tables.markdown(header, lines), *notes, tables.peak_memory(results)])
