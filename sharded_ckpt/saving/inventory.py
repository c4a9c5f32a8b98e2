"""What this rank tells the planner, and what the planner's result says about the save."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable

import msgspec
import numpy as np
import torch
import xxhash

from sharded_ckpt.adapters.flatten import Flattened
from sharded_ckpt.adapters.shards import Peers, Shards
from sharded_ckpt.errors import name_ranks, some
from sharded_ckpt.formats.datafile import host_chunks
from sharded_ckpt.memory import Scratch, dtype_named, tensor_of
from sharded_ckpt.options import Options
from sharded_ckpt.planning.writes import COMMON_HOLDINGS, NO_DATA, Holding, Inventory, Node, Path, WritePlan, dotted
from sharded_ckpt.ranks.team import Team

# Nodes are sent in runs, and only by the first rank that has each run.
_SECTION_NODES = 256
_FINGERPRINT_BYTES = 8


def take_inventory(flat: Flattened, team: Team, options: Options) -> tuple[Inventory, dict[Hashable, list[Node]]]:
    """This rank's inventory, and the sections of nodes that it refers to."""
    bounds = [*flat.entry_starts, len(flat.nodes)]
    runs = [
        flat.nodes[start : min(start + _SECTION_NODES, stop)]
        for first, stop in itertools.pairwise(bounds)
        for start in range(first, stop, _SECTION_NODES)
    ] or [[]]
    sections: dict[Hashable, list[Node]] = {xxhash.xxh3_128_digest(msgspec.msgpack.encode(run)): run for run in runs}

    in_team = functools.cache(functools.partial(_peers_in_team, {rank: n for n, rank in enumerate(team.global_ranks)}))
    holdings = {holding: number for number, holding in enumerate(COMMON_HOLDINGS)}
    # Hashing a thousand peers for each tensor would be slow, and tensors of one mesh share that tuple.
    by_identity: dict[Hashable, tuple[int, bool]] = {}
    holding_of, fingerprints = [NO_DATA] * len(flat.nodes), [0] * len(flat.nodes)
    scratch = Scratch()
    for index, shards in enumerate(flat.shards):
        if shards is None:
            continue
        key = (shards.shape, shards.boxes, id(shards.peers))
        if key not in by_identity:
            peers = in_team(shards.peers)
            by_identity[key] = holdings.setdefault(Holding(shards.boxes, peers), len(holdings)), peers is not None
        holding_of[index], needs_proof = by_identity[key]
        if needs_proof:
            fingerprints[index] = _fingerprint(shards, scratch, team, options)
    arrays = np.array(holding_of, dtype=np.int32), np.array(fingerprints, dtype=np.uint64)
    return Inventory(list(sections), list(holdings), *arrays), sections


def _peers_in_team(team_rank_of: dict[int, int], peers: Peers) -> Peers | None:
    members = tuple(sorted(team_rank_of[rank] for rank in peers if rank in team_rank_of))
    return None if len(members) == len(team_rank_of) or len(team_rank_of) == 1 else members


def _fingerprint(shards: Shards, scratch: Scratch, team: Team, options: Options) -> int:
    """A hash of the content. A tensor that fits is its own fingerprint, so rank 0 can name counters that differ."""
    with torch.inference_mode():
        chunks = (chunk for view in shards.views for chunk in host_chunks(view, scratch, options.chunk_bytes))
        if sum(view.nbytes for view in shards.views) <= _FINGERPRINT_BYTES:
            return int.from_bytes(b"".join(map(bytes, chunks)), "little")
        digest = xxhash.xxh3_64()
        for chunk in chunks:
            digest.update(chunk)
            team.advance()
        return digest.intdigest()


def uneven_steps(plan: WritePlan) -> str | None:
    """A warning if ranks disagree about an optimizer's step count, which means that some of them lost their state."""
    counts: defaultdict[Path, dict[str, list[int]]] = defaultdict(dict)
    rows: defaultdict[Path, list[int]] = defaultdict(list)
    for row, node in enumerate(plan.nodes):
        if node.path[-1] == "step" and node.path[-3:-2] == ("state",) and node.kind in ("tensor", "value"):
            rows[node.path].append(row)
    for path, found in rows.items():
        if len(found) > 1 or len(plan.layouts[plan.layout_of[found[0]]]) > 1:
            for row in found:
                for version in plan.layouts[plan.layout_of[row]]:
                    ranks = [rank for start, stop in version.ranks for rank in range(start, stop)]
                    count = _count(plan.nodes[row], int(plan.fingerprints[row, ranks[0]]))
                    counts[path].setdefault(count, []).extend(ranks)
    if not counts:
        return None
    described = (
        f"{dotted(path)} is {' but '.join(f'{count} on {name_ranks(ranks)}' for count, ranks in found.items())}"
        for path, found in counts.items()
    )
    return (
        f"The ranks disagree about the optimizer's step count: {some(described, 3)}. Each rank's value is saved, but "
        "this usually means that an earlier resume restored the optimizer on only some ranks."
    )


def _count(node: Node, fingerprint: int) -> str:
    if node.value is not None or node.dtype is None or node.shape not in ((), (1,)):
        return (node.value or b"another value").decode()
    data = tensor_of(fingerprint.to_bytes(_FINGERPRINT_BYTES, "little"))
    return f"{data.view(dtype_named(node.dtype))[0].item():.10g}"
