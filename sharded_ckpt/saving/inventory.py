"""What this rank tells the planner, and what the planner's result says about the save."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import msgspec
import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from sharded_ckpt.errors import CheckpointError, CheckpointMismatchError, name_ranks, shared, some
from sharded_ckpt.memory import ScratchBuffer, dtype_named, tensor_of
from sharded_ckpt.planning.boxes import KeyPath, dotted
from sharded_ckpt.planning.writes import COMMON_HOLDINGS, NO_DATA, Holding, Inventory, Node, Version, WritePlan
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.reporting import warn
from sharded_ckpt.saving.capture import NodeList
from sharded_ckpt.state.fingerprints import fingerprint
from sharded_ckpt.state.shards import Peers, Shards

# Nodes are sent in runs, and only by the first rank that has each run.
_SECTION_NODES = 256
_FINGERPRINT_BYTES = 8


class RankInventory(NamedTuple):
    """One listing, as this rank can describe it to the planner."""

    digest: bytes  # of the inventory, and so of the structure
    inventory: Inventory
    sections: dict[Hashable, list[Node]]  # that the inventory refers to
    fingerprints: NDArray[np.uint64]


def take_inventory(listing: NodeList, team: Team) -> RankInventory:
    bounds = [*listing.entry_starts, len(listing.nodes)]
    runs = [
        listing.nodes[start : min(start + _SECTION_NODES, stop)]
        for first, stop in itertools.pairwise(bounds)
        for start in range(first, stop, _SECTION_NODES)
    ] or [[]]
    sections: dict[Hashable, list[Node]] = {_digest(run): run for run in runs}

    in_team = functools.cache(functools.partial(_peers_in_team, {rank: n for n, rank in enumerate(team.global_ranks)}))
    holdings = {holding: number for number, holding in enumerate(COMMON_HOLDINGS)}
    # Hashing a thousand peers for each tensor would be slow, and tensors of one mesh share that tuple.
    by_identity: dict[Hashable, int] = {}

    def holding_of(shards: Shards) -> int:
        key = (shards.boxes, id(shards.peers), shards.is_replica)
        if (number := by_identity.get(key)) is None:
            is_replica = shards.is_replica and bool(shards.boxes) and len(team.global_ranks) > 1
            holding = Holding(shards.boxes, in_team(shards.peers), is_replica)
            number = by_identity[key] = holdings.setdefault(holding, len(holdings))
        return number

    numbers = [NO_DATA if shards is None else holding_of(shards) for shards in listing.shards]
    inventory = Inventory(list(sections), list(holdings), np.array(numbers, dtype=np.int32))
    scratch = ScratchBuffer()
    with torch.inference_mode():
        doubtful = (listing.shards[index] for index in inventory.needing_proof().tolist())
        fingerprints = [_fingerprint(shards, scratch, team) for shards in doubtful if shards is not None]
    digest = _digest((inventory.sections, inventory.holdings, numbers))
    return RankInventory(digest, inventory, sections, np.array(fingerprints, dtype=np.uint64))


def _digest(value: object) -> bytes:
    return xxhash.xxh3_128_digest(msgspec.msgpack.encode(value))


def _peers_in_team(team_rank_of: dict[int, int], peers: Peers) -> Peers | None:
    members = tuple(sorted(team_rank_of[rank] for rank in peers if rank in team_rank_of))
    return None if len(members) == len(team_rank_of) or len(team_rank_of) == 1 else members


def _fingerprint(shards: Shards, scratch: ScratchBuffer, team: Team) -> int:
    team.advance()
    return fingerprint(shards.views, scratch, quick=shards.is_replica)


def different_steps_error(evidence: str) -> CheckpointError:
    cause = f"the ranks are at different steps: {evidence}. Nothing was saved."
    fix = "Save at the same step on every rank. In a signal's handler, set a flag and save when the ranks agree on it."
    return shared(CheckpointMismatchError(f"{cause} {fix}"))


def check_optimizer_steps(*plans: WritePlan) -> None:
    """Ranks that disagree about an optimizer's step count are at different steps, or some have lost their state."""
    counts: defaultdict[KeyPath, dict[str, list[int]]] = defaultdict(dict)
    versions: defaultdict[KeyPath, list[tuple[WritePlan, int, Version]]] = defaultdict(list)
    for plan in plans:
        for row, node in enumerate(plan.nodes):
            if node.path[-1] == "step" and node.path[-3:-2] == ("state",) and _holds_a_count(node):
                versions[node.path] += [(plan, row, version) for version in plan.layouts[plan.layout_of[row]]]
    for path, found in versions.items():
        for plan, row, version in found if len(found) > 1 else ():
            ranks = [rank for start, stop in version.ranks for rank in range(start, stop)]
            count = _count(plan.nodes[row], int(plan.fingerprints[row, ranks[0]]))
            counts[path].setdefault(count, []).extend(ranks)
    if not counts:
        return
    described = (
        f"{dotted(path)} is {' but '.join(f'{count} on {name_ranks(ranks)}' for count, ranks in found.items())}"
        for path, found in counts.items()
    )
    parameters, structure = {path[:-1] for path in counts}, plans[0]
    for node, layout in zip(structure.nodes, structure.layout_of, strict=True):
        # One version of a tensor stands for all ranks, so it would be pieced together from different steps.
        if node.shape and node.path[:-1] in parameters and len(structure.layouts[layout]) == 1:
            raise different_steps_error(some(described, 3))
    warn(
        f"The ranks disagree about the optimizer's step count: {some(described, 3)}. Each rank's value is saved, but "
        "this usually means that an earlier resume restored the optimizer on only some ranks."
    )


def _holds_a_count(node: Node) -> bool:
    return node.kind == "tensor" or (node.kind == "value" and node.value is not None)


def _count(node: Node, fingerprint: int) -> str:
    if node.value is not None or node.dtype is None or node.shape not in ((), (1,)):
        return (node.value or b"another value").decode()
    data = tensor_of(fingerprint.to_bytes(_FINGERPRINT_BYTES, "little"))
    return f"{data.view(dtype_named(node.dtype))[0].item():.10g}"
