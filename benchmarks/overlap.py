"""How much an overlapped save slows the training steps that it overlaps: distilgpt2 under FSDP2."""

from statistics import mean
from typing import Any

import torch.distributed as dist

import sharded_ckpt
from benchmarks import gpt2, tables
from benchmarks.accelerate_job import AccelerateJob
from benchmarks.places import Place
from benchmarks.settings import Settings
from benchmarks.states import RANKS
from benchmarks.timing import from_all_ranks, on_ranks, slowest_seconds

CASES = ("fsdp2",)


def measure(case: str, settings: Settings) -> dict[str, Any]:
    return on_ranks(RANKS, _measure, case, settings)


def _measure(case: str, settings: Settings) -> dict[str, Any]:
    job = AccelerateJob(case, gpt2.distilgpt2(settings.smoke), ours=False)
    state, place = {"model": job.model, "optimizer": job.optimizer.optimizer}, Place(settings.folder / "run")

    def change() -> None:
        gpt2.change(job.tensors())  # a step on so few tokens leaves some moments as they were
        dist.barrier()

    def one_round() -> tuple[dict[str, Any], gpt2.Fingerprint]:
        alone, pending = [slowest_seconds(job.step)], []
        change()
        with place.fresh() as path:
            blocking = slowest_seconds(lambda: sharded_ckpt.save(path, state))
        alone.append(slowest_seconds(job.step))
        change()
        saved = gpt2.fingerprint(job.tensors())
        with place.fresh() as path:
            pause = slowest_seconds(lambda: pending.append(sharded_ckpt.save_async(path, state, overlap=True)))
            overlapped = [slowest_seconds(job.step)]
            while not all(from_all_ranks(pending[0].done())):
                overlapped.append(slowest_seconds(job.step))
            pending[0].wait()
        return {"alone": alone, "blocking": blocking, "pause": pause, "overlapped": overlapped}, saved

    rounds, fingerprints = zip(*(one_round() for _ in range(settings.rounds + 1)), strict=True)
    sharded_ckpt.load(place.latest, state)
    assert gpt2.fingerprint(job.tensors()) == fingerprints[-1], "a background save wrote wrong values"
    return {"rounds": rounds[1:]}


def report(results: dict[str, Any]) -> str:
    def figures(alone: list[float], blocking: float, pause: float, overlapped: list[float]) -> dict[str, float]:
        return {
            "A step alone, s": mean(alone),
            "A step during a background save, s": mean(overlapped),
            "Times as long": mean(overlapped) / mean(alone),
            "Steps overlapped": len(overlapped),
            "The pause, s": pause,
            "Time lost to a background save, with the pause, s": pause + sum(each - mean(alone) for each in overlapped),
            "Time lost to a blocking save, s": blocking,
        }

    rounds = [figures(**each) for each in results["fsdp2"]["rounds"]]
    lines = [[label, tables.spread([each[label] for each in rounds])] for label in rounds[0]]
    return tables.markdown(["distilgpt2 under FSDP2", "Ours"], lines)
