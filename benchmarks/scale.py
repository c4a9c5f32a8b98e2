"""Simulates a save of 1,000 sharded tensors on many ranks, and a resume on three quarters as many.

It runs the product's own inventory, planner and manifest in one process. No data moves, and no cluster is involved.
"""

import functools
import pickle
import time
import tracemalloc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.settings import Settings
from benchmarks.tables import markdown
from sharded_ckpt.formats.base import TreeRequest
from sharded_ckpt.formats.native import manifest
from sharded_ckpt.formats.native.file_names import data_file_name
from sharded_ckpt.formats.native.source import NativeSource
from sharded_ckpt.loading.schedule import plan_reads
from sharded_ckpt.memory import collector_paused
from sharded_ckpt.planning.boxes import Box
from sharded_ckpt.planning.writes import Node
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.saving.agree import Assignment, InventoryDigest, InventoryReply, KnownPlans
from sharded_ckpt.saving.capture import NodeList
from sharded_ckpt.saving.inventory import RankInventory, take_inventory
from sharded_ckpt.state.shards import Shards
from sharded_ckpt.state.stored import Want

# Twenty shapes, as in a transformer with a few kinds of block. The smallest leave most ranks an empty shard.
SHAPES = [(rows, columns) for rows in (8, 1000, 4096, 14336, 128256) for columns in (1, 128, 1024, 4096)]
TENSORS = 1000
CASES = ("simulated",)


class Costs(NamedTuple):
    commit_seconds: float  # on rank 0, which does the most
    repeat_seconds: float  # a later save of the same layout
    resume_seconds: float  # on one rank
    manifest_bytes: int
    store_bytes: int  # all that the ranks send rank 0 and are sent back, while saving
    repeat_store_bytes: int
    elements_planned: int
    elements_wanted: int


def rows_of(shape: tuple[int, int], rank: int, size: int) -> tuple[Box, ...]:
    step = -(-shape[0] // size)
    count = min(step, shape[0] - rank * step)
    return (Box((rank * step, 0), (count, shape[1])),) if count > 0 else ()


def inventories_of(rank: int, size: int, nodes: list[Node], peers: tuple[int, ...]) -> list[RankInventory]:
    """One rank's state: its shards of the model, a random state that differs from every other's, and a step."""
    held = [Shards(shape, torch.float32, rows_of(shape, rank, size), (), peers) for shape in SHAPES]
    own = torch.full((5056,), rank, dtype=torch.int16)
    shards = [None, *(held[index % len(SHAPES)] for index in range(TENSORS))]
    shards += [Shards((5056,), own.dtype, (Box((0,), (5056,)),), (own,), ()), None]
    layout = NodeList(nodes, shards, [0, len(nodes) - 2, len(nodes) - 1])
    values = NodeList([Node(("step",), "value", value=b"7")], [None], [0])
    return [take_inventory(listing, Team("simulate", peers, 600)) for listing in (layout, values)]


def commit(inventories: list[list[RankInventory]], plans: KnownPlans) -> tuple[float, int, bytes]:
    """Rank 0's seconds, the bytes of the messages that grow with the state, and the manifest."""
    peers, assignment = range(len(inventories)), Assignment(plans)
    seconds, traffic = 0.0, 0

    def scatter(reports: list[Any], decide: Callable[[list[Any]], Sequence[Any]]) -> Sequence[Any]:
        nonlocal seconds, traffic
        messages = [pickle.dumps(report) for report in reports]
        started = time.process_time()
        answers = decide([pickle.loads(message) for message in messages])
        messages += map(pickle.dumps, answers)
        seconds += time.process_time() - started
        traffic += sum(map(len, messages))
        return answers

    questions = scatter([InventoryDigest.of(each) for each in inventories], assignment.ask)
    answers = [InventoryReply.to(question, each, {}) for question, each in zip(questions, inventories, strict=True)]
    scatter(answers, functools.partial(assignment.assign, home=peers, weights_only=True))
    names = [data_file_name(questions[0].save_id, rank) for rank in peers]
    files = [manifest.File(names[rank], rank, f"node-{rank // 8}", 2**42, 2**20, "0" * 16) for rank in peers]
    (data,) = scatter(files, lambda files: [manifest.encode(assignment.manifest(files, 1))])
    return seconds, traffic, data


def simulate(size: int) -> Costs:
    plans: KnownPlans = {}
    names = [f"layers.{index}.weight" for index in range(TENSORS)]
    nodes = [Node(("model",), "union")]
    nodes += [Node(("model", name), "tensor", "float32", SHAPES[n % len(SHAPES)]) for n, name in enumerate(names)]
    nodes += [Node(("random",), "tensor", "int16", (5056,)), Node(("step",), "value")]
    peers = tuple(range(size))
    inventories = [inventories_of(rank, size, nodes, peers) for rank in peers]

    with collector_paused():
        commit_seconds, traffic, data = commit(inventories, plans)
        repeat_seconds, repeat_traffic, _ = commit(inventories, plans)

        new_size = size * 3 // 4
        boxes = {shape: rows_of(shape, 1, new_size) for shape in SHAPES}
        targets = {shape: torch.empty(each[0].size, device="meta") for shape, each in boxes.items()}
        started = time.process_time()
        tree = NativeSource(data, "simulated").tree(TreeRequest(["model"], 1, new_size, True, lambda _: []))
        wants = [Want(stored, boxes[stored.shape][0], targets[stored.shape]) for stored in tree["model"].values()]
        reads = plan_reads("simulated", wants)
        resume_seconds = time.process_time() - started

    planned = sum(request.part.volume for each in reads.values() for _, (request, _) in each)
    wanted = sum(want.box.volume for want in wants)
    return Costs(commit_seconds, repeat_seconds, resume_seconds, len(data), traffic, repeat_traffic, planned, wanted)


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
        seconds = (costs.commit_seconds, costs.repeat_seconds, costs.resume_seconds)
        sizes = (costs.manifest_bytes, costs.store_bytes, costs.repeat_store_bytes, each["peak_bytes"])
        lines.append([size, *(f"{figure:.3f}" for figure in seconds), *(f"{figure / 1e6:.2f}" for figure in sizes)])
    header = ["Simulated ranks", "First commit, s", "Later commits, s", "Plan a resume, s", "Manifest, MB"]
    header += ["Through the store, MB", "Later, MB", "Peak memory, MB"]
    return markdown(header, lines)
