"""A loader's position, as plain data. docs/format.md describes the fields."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from sharded_ckpt.errors import CheckpointDamagedError, CheckpointMismatchError

# How ranks share the data out. `stride`: DistributedSampler's way. `batches`, `slices`: Accelerate deals whole batches,
# or cuts each one up. `shards`, `nodes`: a `datasets` stream's `shard` and `split_dataset_by_node`.
Split = Literal["whole", "stride", "batches", "slices", "shards", "nodes", "unknown"]
States = dict[str, Any]  # of random number generators, by name


class Division(msgspec.Struct, frozen=True):
    split: Split
    parts: int
    batch_size: int  # on one rank; 1 where a sampler makes its own batches
    drop_last: bool = False
    workers: int = 0  # of a stream, whose order depends on them

    @property
    def items_per_step(self) -> int:
        return self.parts * self.batch_size


class Leg(msgspec.Struct, frozen=True):
    """A stretch of an epoch under one division."""

    division: Division
    batches: int  # that each rank has trained on


class Order(msgspec.Struct):
    """How to make the epoch's indices again, as they are before they are shared out."""

    source: Literal["range", "shuffle", "list", "sampler"]
    made_by: str
    length: int | None
    dataset_length: int | None
    state: bytes | None = None  # the generator of a `shuffle`, or a `list` in MessagePack
    replacement: bool = False
    seed: int | None = None  # of a DistributedSampler's permutation on top


class WorkerStreams(msgspec.Struct, frozen=True):
    next_worker: int  # to be given a batch
    streams: list[bytes]  # for each worker, the global generators that it has drawn from, in MessagePack


class Position(msgspec.Struct):
    rank: int
    part: int
    legs: list[Leg]
    samples_per_step: int  # on all ranks together
    length: int | None  # of a whole epoch, in batches
    in_epoch: bool = True
    passes: int = 0  # over the loader, before this one
    was_met_late: bool = False  # its samplers may have been counting before we first saw them
    counters: dict[str, int] = {}  # samplers' and datasets' own, such as `epoch`
    settings: dict[str, int] = {}  # the other integers of the script's own samplers
    generators: States = {}  # as they were at the save
    draws: dict[str, States] = {}  # as they were before each stage of the epoch's start drew from them
    order: Order | None = None
    checks: dict[int, int] = {}  # by a batch's number in the last leg, its digest
    fetched_ahead: tuple[int, States] | None = None  # how many batches, and the global streams before that
    workers: WorkerStreams | None = None
    own_state: Any = None  # a StatefulDataLoader's, where it knows more than we do
    obstacle: str = ""  # why the epoch cannot go on

    @property
    def division(self) -> Division:
        return self.legs[-1].division

    @property
    def batches(self) -> int:
        return self.legs[-1].batches

    def legs_under(self, division: Division) -> list[Leg]:
        return self.legs if division == self.division else [*self.legs, Leg(division, 0)]

    def with_batches(self, batches: int) -> "Position":
        return msgspec.structs.replace(self, legs=[*self.legs[:-1], Leg(self.division, batches)])

    def stored(self) -> dict[str, Any]:
        fields = msgspec.to_builtins(msgspec.structs.replace(self, own_state=None), builtin_types=(bytes,))
        return {**fields, "own_state": self.own_state}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Position":
        try:
            return msgspec.convert(stored, cls)
        except msgspec.ValidationError as error:
            raise CheckpointDamagedError(f"A data loader's position is malformed: {error}.") from None


def items_in(legs: list[Leg]) -> int:
    return sum(leg.batches * leg.division.items_per_step for leg in legs)


def cannot_resume(reason: str) -> CheckpointMismatchError:
    return CheckpointMismatchError(
        f"The checkpoint was saved in mid-epoch, and its data cannot go on from there: {reason}. Resume with the "
        "ranks, batch size and data that it was saved with, or begin that epoch afresh with our option "
        "resume_data=False. Lightning, Accelerate and Trainer also take it as SHARDED_CKPT=resume_data=false."
    )
