"""Simulates a save of 1,000 sharded tensors on many ranks, and a resume on three quarters as many.

It runs the product's own inventory, planner and manifest in one process. No data moves, and no cluster is involved.
"""

import pickle
import time
import tracemalloc
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.settings import Settings
from benchmarks.tables import markdown, verdict
from sharded_ckpt.adapters.shards import Shards
from sharded_ckpt.formats import manifest
from sharded_ckpt.formats.native import NativeSource
from sharded_ckpt.formats.stored import View, Want
from sharded_ckpt.loading.schedule import plan_reads
from sharded_ckpt.memory import collector_paused
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import Box
from sharded_ckpt.planning.writes import Node, plan_writes
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.saving.inventory import take_inventory
from sharded_ckpt.saving.save import build_manifest

# Twenty shapes, as in a transformer with a few kinds of block. The smallest leave most ranks an empty shard.
SHAPES = [(rows, columns) for rows in (8, 1000, 4096, 14336, 128256) for columns in (1, 128, 1024, 4096)]
TENSORS = 1000
CASES = ("simulated",)


class Costs(NamedTuple):
    commit_seconds: float  # on rank 0, which does the most
    resume_seconds: float  # on one rank
    manifest_bytes: int
    store_bytes: int  # all that the ranks send rank 0 and are sent back, while saving
    elements_planned: int
    elements_wanted: int


def rows_of(shape: tuple[int, int], rank: int, size: int) -> tuple[Box, ...]:
    step = -(-shape[0] // size)
    count = min(step, shape[0] - rank * step)
    return (Box((rank * step, 0), (count, shape[1])),) if count > 0 else ()


def report_of(rank: int, size: int, nodes: list[Node], peers: tuple[int, ...]) -> tuple[Any, Any]:
    """What one rank tells rank 0: the shards of the model, and a random state that differs from every other's."""
    held = [Shards(shape, torch.float32, rows_of(shape, rank, size), (), peers) for shape in SHAPES]
    own = torch.full((5056,), rank, dtype=torch.int16)
    shards = [None, *(held[index % len(SHAPES)] for index in range(TENSORS))]
    shards.append(Shards((5056,), own.dtype, (Box((0,), (5056,)),), (own,), ()))
    flat = SimpleNamespace(nodes=nodes, shards=shards, entry_starts=[0, len(nodes) - 1])
    return take_inventory(flat, Team("simulate", peers, 600), Options())


def simulate(size: int) -> Costs:
    names = [f"layers.{index}.weight" for index in range(TENSORS)]
    nodes = [Node(("model",), "union")]
    nodes += [Node(("model", name), "tensor", "float32", SHAPES[n % len(SHAPES)]) for n, name in enumerate(names)]
    nodes.append(Node(("random",), "tensor", "int16", (5056,)))
    peers = tuple(range(size))
    reports = [report_of(rank, size, nodes, peers) for rank in range(size)]
    messages = [
        pickle.dumps((inventory, sections if rank == 0 else {})) for rank, (inventory, sections) in enumerate(reports)
    ]
    name = manifest.data_file_name
    files = [manifest.File(name("0" * 16, rank), rank, f"node-{rank // 8}", 2**42, 2**20, "0" * 16) for rank in peers]

    with collector_paused():
        started = time.process_time()
        received = [pickle.loads(message) for message in messages]
        plan = plan_writes([inventory for inventory, _ in received], received[0][1], peers)
        answers = [pickle.dumps(writes) for writes in plan.writes]
        data = manifest.encode(build_manifest(plan, files, "0" * 16, 1))
        commit_seconds = time.process_time() - started

        new_size = size * 3 // 4
        boxes = {shape: rows_of(shape, 1, new_size) for shape in SHAPES}
        targets = {shape: torch.empty(each[0].size, device="meta") for shape, each in boxes.items()}
        started = time.process_time()
        tree = NativeSource(data, "simulated").tree(View(["model"], 1, new_size, True, lambda _: []))
        wants = [Want(stored, boxes[stored.shape][0], targets[stored.shape]) for stored in tree["model"].values()]
        reads = plan_reads("simulated", wants)
        resume_seconds = time.process_time() - started

    traffic = sum(map(len, messages + answers)) + sum(len(pickle.dumps(file)) for file in files)
    planned = sum(pending.read[0].part.volume for each in reads.values() for pending in each)
    return Costs(commit_seconds, resume_seconds, len(data), traffic, planned, sum(want.box.volume for want in wants))


def measure(case: str, settings: Settings) -> dict[str, Any]:
    found = {}
    for size in (8, 16) if settings.smoke else (64, 128, 256, 512, 1024):
        runs = [simulate(size) for _ in range(min(settings.rounds, 3))]
        tracemalloc.start()
        simulate(size)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        found[str(size)] = {"runs": runs, "peak_bytes": peak}
    return found


def report(results: dict[str, Any]) -> str:
    lines = []
    for size, each in results["simulated"].items():
        costs = Costs(*np.median(each["runs"], axis=0))
        megabytes = (costs.manifest_bytes / 1e6, costs.store_bytes / 1e6, each["peak_bytes"] / 1e6)
        lines.append([size, *(f"{figure:.2f}" for figure in (costs.commit_seconds, costs.resume_seconds, *megabytes))])
    header = ["Simulated ranks", "Commit, s", "Plan a resume, s", "Manifest, MB", "Through the store, MB"]
    verdicts = (
        verdict("A commit under 2 s", costs.commit_seconds < 2),
        verdict("A resume planned under 2 s", costs.resume_seconds < 2),
        verdict("A manifest under 20 MB", costs.manifest_bytes < 20e6),
    )
    return f"{markdown([*header, 'Peak memory, MB'], lines)}\n\nAt {size} ranks. {'. '.join(verdicts)}."
