"""One rank's data files: a kept one for what has not changed since the save before, and one for the rest."""

import socket
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from sharded_ckpt.formats.native import data_file, manifest
from sharded_ckpt.formats.native.blocks import BLOCK_SIZE
from sharded_ckpt.formats.native.data_file import NamedBox, path_name
from sharded_ckpt.formats.native.file_names import data_file_name
from sharded_ckpt.memory import collector_paused
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import KeyPath
from sharded_ckpt.planning.sharing import bits_of
from sharded_ckpt.planning.writes import chosen
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.saving.agree import Assignment
from sharded_ckpt.saving.capture import CapturedState, NodeList
from sharded_ckpt.saving.hard_links import LinkedFile, earlier_files
from sharded_ckpt.saving.write import write_file
from sharded_ckpt.storage.base import Folder


class RankOutcome(NamedTuple):
    files: list[manifest.File]
    has_shards: bool
    shared_bytes: int


class RankFiles:
    def __init__(
        self,
        team: Team,
        options: Options,
        captured: CapturedState,
        writes: tuple[bytes, bytes],
        spared: Collection[KeyPath] | None,
    ) -> None:
        """`writes` has a bit for each node of the structure, and for each of the values.

        The `spared` nodes are in stock files; None stands for all.
        """
        self._team = team
        self._options = options
        self._structure = captured.structure.nodes
        self._chosen: list[tuple[NodeList, list[int]]] = [
            (listing, [node for node in chosen(bits) if not spared or listing.nodes[node].path not in spared])
            for listing, bits in zip((captured.structure, captured.values), writes, strict=True)
            if spared is not None
        ]
        # What this rank writes. A background save puts copies here.
        self.views: list[torch.Tensor] = [
            view
            for listing, nodes in self._chosen
            for node in nodes
            if (shards := listing.shards[node]) is not None
            for view in shards.views
        ]

    def write(self, folder: Folder, save_id: str, earlier: Sequence[str], assignment: Assignment) -> RankOutcome:
        """Every rank calls this. Only rank 0 has an `assignment`, and the paths of `earlier` checkpoints."""
        team = self._team
        with collector_paused():
            pieces, has_shards = self._take_pieces()
        team.expect(sum(piece.data.nbytes for piece in pieces))
        name = data_file_name(save_id, team.rank, kept=True)
        link = LinkedFile(folder, name, self._options, team.advance)
        kept_nodes = self._agree_on_kept(link, pieces, earlier, assignment)
        kept = [piece for piece in pieces if piece.node in kept_nodes]
        changed = [piece for piece in pieces if piece.node not in kept_nodes]

        def write() -> RankOutcome:
            with team.working():
                linked = link.settle(kept)
                shared_bytes = sum(piece.data.nbytes for piece in kept) if linked else 0
                team.advance(shared_bytes)
                files = [
                    self._write_file(folder, save_id, each, kept=is_kept)
                    for is_kept, each in ((False, changed), (True, [] if linked else kept))
                    if each
                ]
            return RankOutcome([*files, linked] if linked else files, has_shards, shared_bytes)

        return team.run([write])[0] if pieces else RankOutcome([], False, 0)

    def _write_file(self, folder: Folder, save_id: str, boxes: list[NamedBox], *, kept: bool) -> manifest.File:
        rank, options = self._team.rank, self._options
        file = data_file.lay_out(data_file_name(save_id, rank, kept), boxes, options.chunk_bytes)
        size, checksum = write_file(folder, file, options.memory_budget, self._team.advance)
        return manifest.File(file.name, rank, socket.gethostname(), size, BLOCK_SIZE, str(checksum), kept)

    def _take_pieces(self) -> tuple[list[NamedBox], bool]:
        """What to write, and whether any of it is a shard. This lets go of the live state."""
        pieces, has_shards, views = [], False, iter(self.views)
        for listing, nodes in self._chosen:
            in_structure = listing.nodes is self._structure
            for node in nodes:
                shards, address = listing.shards[node], path_name(listing.nodes[node].path)
                assert shards is not None
                has_shards |= bool(shards.peers)
                for box in shards.boxes:
                    pieces.append(NamedBox(node if in_structure else None, address, box, next(views)))
        self._chosen, self.views = [], []
        return pieces, has_shards

    def _agree_on_kept(
        self, link: LinkedFile, pieces: list[NamedBox], earlier: Sequence[str], assignment: Assignment
    ) -> set[int]:
        """This rank's nodes that have changed on no rank."""
        team = self._team
        offers = earlier_files(earlier, team.size)
        candidates = team.scatter(None, lambda _: offers or [None] * team.size)
        if candidates is None:
            return set()

        def compare() -> set[int]:
            with team.working():
                return link.compare(candidates, pieces)

        (nodes,) = team.run([compare])
        return set(chosen(team.scatter(bits_of(nodes, len(self._structure)), assignment.keep)))
