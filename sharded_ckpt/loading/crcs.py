"""Checks the CRCs in another tool's zip files that no single read can check.

A CRC covers a whole storage, and a rank may want only a slice of it. Such storages are dealt among the ranks that can
see them, and each is read once more, before anything live is changed.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from contextlib import closing

import msgspec
import torch
import xxhash

from sharded_ckpt.errors import CheckpointDamagedError
from sharded_ckpt.formats.foreign.addresses import Archived, Raw
from sharded_ckpt.loading.box_reader import Read, Request
from sharded_ckpt.loading.finding import Checkpoint
from sharded_ckpt.planning.boxes import Box
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.storage.base import Folder

_Piece = tuple[str, Hashable, Box, torch.dtype]  # its file, and what `DataFile.locate` takes


def check_crcs(
    team: Team, checkpoint: Checkpoint, reads: Iterable[Read], folder_of: Mapping[str, Folder], chunk_bytes: int
) -> None:
    """Every rank calls this, with what it will read and the files that it can see."""
    wanted = (
        (each.file, each.address, each.stored, each.dtype) for each, _ in reads if _needs_check(each, chunk_bytes)
    )
    pieces = [each for each in dict.fromkeys(wanted) if each not in checkpoint.checked]
    checkpoint.checked.update(pieces)
    # Most ranks want slices of the same storages, so a list is sent by the first rank that has it.
    is_first = team.first_on_disk(xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(pieces, enc_hook=str)))
    mine = team.scatter((pieces if is_first else [], list(folder_of)), _deal)

    def check() -> None:
        with team.working():
            for name, own in mine.items():
                with closing(checkpoint.source.open(folder_of[name], name)) as file:
                    for _, address, box, dtype in own:
                        file.locate(address, box, dtype)
                    for damage in file.damaged_blocks(chunk_bytes, lambda count: team.advance()):
                        raise CheckpointDamagedError(damage)

    if mine:
        team.run([check])
    team.barrier()


def _needs_check(request: Request, chunk_bytes: int) -> bool:
    size, address = request.stored.volume * request.dtype.itemsize, request.address
    is_one_read = request.part.size == request.stored.size and size <= chunk_bytes
    if isinstance(address, Raw) and address.record is not None and address.record.crc:
        return not (is_one_read and size == address.record.size)
    return isinstance(address, Archived) and not is_one_read


def _deal(reports: list[tuple[list[_Piece], list[str]]]) -> list[dict[str, list[_Piece]]]:
    readers: defaultdict[str, list[int]] = defaultdict(list)
    for rank, (_, names) in enumerate(reports):
        for name in names:
            readers[name].append(rank)
    # Views of one storage count once.
    distinct = {(each[0], getattr(each[1], "record", each[1])): each for pieces, _ in reports for each in pieces}
    dealt: list[dict[str, list[_Piece]]] = [{} for _ in reports]
    for number, piece in enumerate(distinct.values()):
        ranks = readers[piece[0]]
        dealt[ranks[number % len(ranks)]].setdefault(piece[0], []).append(piece)
    return dealt
