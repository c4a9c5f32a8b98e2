"""Three saves with hard links on, with 99% of the weights frozen: GPT-2 small's shapes, with adapters."""

from functools import partial
from statistics import median
from typing import Any

from torch import nn

import sharded_ckpt
from benchmarks import tables
from benchmarks.places import Place, files_in
from benchmarks.settings import Settings
from benchmarks.states import RANKS, State, gpt2_shapes
from benchmarks.timing import on_ranks, timed

CASES = ("adapters",)


def measure(case: str, settings: Settings) -> dict[str, Any]:
    return on_ranks(RANKS, _measure, settings)


def _measure(settings: Settings) -> dict[str, Any]:
    shapes = {f"layer_{n}": shape for n, shape in enumerate(gpt2_shapes(settings.smoke))}
    base = State(shapes, dim=0)
    # One beside each weight, so that what changes is spread through the state.
    sizes = {f"{name}_adapter": (max(RANKS, each.numel() // 99),) for name, each in base.tensors.items()}
    adapters = State(sizes, dim=0)
    model = nn.Module()
    for name, tensor in sorted((base.tensors | adapters.tensors).items()):
        model.register_parameter(name, nn.Parameter(tensor, requires_grad=name in sizes))
    state = {"model": model}

    def save_to(place: Place) -> dict[str, float]:
        adapters.change()
        known = {each.stat().st_ino for each in files_in(place.folder)}
        with place.fresh() as path:
            seconds = timed(partial(sharded_ckpt.save, path, state, hard_links=True)).seconds
            files = {each.stat().st_ino: each.stat().st_size for each in files_in(path)}
        return {"seconds": seconds, "bytes": sum(size for inode, size in files.items() if inode not in known)}

    def one_round(place: Place) -> list[dict[str, float]]:
        base.change()
        saves = [save_to(place) for _ in range(3)]
        versions = {each: each.version for each in (base, adapters)}
        for each in versions:
            each.wipe()
        sharded_ckpt.load(place.latest, state)  # the earlier saves are gone by now
        for each, version in versions.items():
            each.check(version, "The third save")
        place.clear()
        return saves

    rounds = [one_round(Place(settings.folder / f"run-{number}")) for number in range(settings.rounds + 1)]
    return dict(zip(("First save", "Second save", "Third save"), zip(*rounds[1:], strict=True), strict=True))


def report(results: dict[str, Any]) -> str:
    saves = results["adapters"]
    written = {name: median(each["bytes"] for each in rounds) for name, rounds in saves.items()}
    first, *later = written.values()
    shares = ["", *(f"{each / first:.1%}" for each in later)]
    lines = [
        [name, tables.spread([each["seconds"] for each in rounds]), f"{written[name] / 1e6:.1f}", share]
        for (name, rounds), share in zip(saves.items(), shares, strict=True)
    ]
    return tables.markdown(["99% frozen", "Seconds", "MB in new files", "Of the first"], lines)
