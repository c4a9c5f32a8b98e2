"""One rank's part in writing a save's stock files. Rank 0 writes them, and the others send it their boxes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

import torch

from sharded_ckpt.formats.stock_file import BytesOf, Computed, Slice, Stretch, all_of
from sharded_ckpt.memory import ScratchBuffer, bits_in, bytes_of, copy_values, host_chunks, is_raw, synchronize, view_of
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import Box, KeyPath, split
from sharded_ckpt.planning.gathering import Arrival, Duty, plan_gather
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.saving.agree import Assignment
from sharded_ckpt.saving.capture import CapturedState
from sharded_ckpt.saving.gather import Gather
from sharded_ckpt.saving.request import StockFiles
from sharded_ckpt.saving.stock_layout import StockLayout
from sharded_ckpt.state.stored import AnyTensor, StoredTensor

_WRITE_BYTES = 16 * 2**20  # at once, so that the disk is not idle while a large tensor's CRC is worked out


class StockWriter:
    layout: StockLayout  # on rank 0

    def __init__(
        self, team: Team, options: Options, wanted: StockFiles, captured: CapturedState, assignment: Assignment
    ) -> None:
        """Every rank makes one."""
        self._team, self._options = team, options
        self._stretches: list[Stretch] = []
        self._arrivals: list[list[Arrival]] = []

        def plan(_: object) -> list[tuple[Duty, set[KeyPath] | None]]:
            layout = self.layout = StockLayout(wanted, captured, assignment.manifest([], 0))
            self._stretches = [*(each for file in layout.files for each in file.stretches), *layout.extras]
            boxes = (layout.wanted(*each) for stretch in self._stretches for each in self._remote_boxes(stretch))
            duties, self._arrivals = plan_gather(boxes, team.size, 2 * options.chunk_bytes, options.memory_budget // 4)
            spared: Sequence[set[KeyPath] | None] = [None] * team.size if wanted.is_portable else layout.spared_paths()
            return list(zip(duties, spared, strict=True))

        # The nodes that this rank's data file can do without; None for all.
        duty, self.spared = team.scatter(None, plan)
        listings = captured.structure, captured.values
        held = {
            node.path: each
            for listing in listings
            for node, each in zip(listing.nodes, listing.shards, strict=True)
            if each
        }
        self._gather = Gather(team, duty, held)
        sources = (source for stretch in self._stretches for source in _sources_of(stretch))
        self._local = {id(each): each for each in sources if isinstance(each, torch.Tensor)}
        synchronize(self._local.values())

    @property
    def views(self) -> list[torch.Tensor]:
        """What this rank writes or sends. A background save puts copies here."""
        return [*self._local.values(), *self._gather.views]

    @views.setter
    def views(self, copies: list[torch.Tensor]) -> None:
        self._local, self._gather.views = dict(zip(self._local, copies, strict=False)), copies[len(self._local) :]

    def run(self, write: Callable[[BytesOf], object]) -> None:
        """Every rank calls this. On rank 0, `write` fills the files in their order, and then the extras."""
        team = self._team

        def on_rank_0() -> None:
            scratch = ScratchBuffer()
            with team.working(), torch.inference_mode(), closing(self._gather.receive(self._arrivals)) as arriving:
                write(lambda stretch: self._bytes_of(stretch, arriving, scratch))

        team.expect(size_of_stretches(self._stretches))
        team.run([on_rank_0 if team.rank == 0 else self._gather.send])

    def _remote_boxes(self, stretch: Stretch) -> Iterator[tuple[StoredTensor, Box]]:
        for part in _slices_of(stretch):
            if isinstance(part.source, StoredTensor):
                yield from ((part.source, box) for box in self._cut(part))

    def _cut(self, part: Slice) -> Iterator[Box]:
        """In the file's order."""
        return split(part.box, part.strides, self._options.chunk_bytes // part.source.dtype.itemsize)

    def _bytes_of(
        self, stretch: Stretch, arriving: Iterator[tuple[torch.Tensor, Arrival]], scratch: ScratchBuffer
    ) -> Iterator[memoryview]:
        content = stretch.content
        if isinstance(content, Computed):
            wholes = [torch.empty(each.shape, dtype=each.dtype, device="cpu") for each in content.sources]
            for tensor, part in zip((each for each in wholes if each.numel()), _slices_of(stretch), strict=True):
                for box, values in self._pieces(part, arriving, scratch):
                    copy_values(tensor[box.slices()], values)
            pieces: Iterator[torch.Tensor] = iter([content.compute(wholes)])
        elif (local := self._as_it_lies(content, stretch.dtype)) is not None:
            pieces = iter([local])
        else:
            order = sorted(range(len(content.strides)), key=lambda dim: -content.strides[dim])
            pieces = (values.permute(order) for _, values in self._pieces(content, arriving, scratch))
        for piece in pieces:
            for chunk in host_chunks(piece.to(stretch.dtype), scratch, self._options.chunk_bytes):
                yield from (chunk[start : start + _WRITE_BYTES] for start in range(0, len(chunk), _WRITE_BYTES))

    def _as_it_lies(self, part: Slice, dtype: torch.dtype) -> torch.Tensor | None:
        """A local tensor whose memory can be written with no copy."""
        local = self._local.get(id(part.source))
        fits = (
            local is not None
            and is_raw(local)
            and (part.box.size, part.strides, dtype) == (local.shape, local.stride(), local.dtype)
        )
        return local if fits else None

    def _pieces(
        self, part: Slice, arriving: Iterator[tuple[torch.Tensor, Arrival]], scratch: ScratchBuffer
    ) -> Iterator[tuple[Box, torch.Tensor]]:
        """On the host, laid out as in the file. Each is valid until the next is asked for."""
        source, dtype = part.source, part.source.dtype
        for box in self._cut(part):
            is_on_gpu = isinstance(source, torch.Tensor) and self._local[id(source)].is_cuda
            flat = scratch.take(box.volume, dtype, pinned=is_on_gpu)
            values = flat.as_strided(box.size, part.strides)
            if isinstance(source, torch.Tensor):
                copy_values(values, self._local[id(source)][box.slices()])
            else:
                message, arrival = next(arriving)
                memory, target = bytes_of(message), bits_in(bytes_of(flat), 0, box.size, dtype, part.strides)
                for start, filled in arrival:
                    view_of(target, filled)[...] = bits_in(memory, start, filled.size, dtype)
            yield box, values


def size_of_stretches(stretches: Sequence[Stretch]) -> int:
    return sum(part.box.volume * each.dtype.itemsize for each in stretches for part in _slices_of(each))


def _sources_of(stretch: Stretch) -> Sequence[AnyTensor]:
    return stretch.content.sources if isinstance(stretch.content, Computed) else [stretch.content.source]


def _slices_of(stretch: Stretch) -> list[Slice]:
    if isinstance(stretch.content, Slice):
        return [stretch.content]
    return [all_of(each) for each in stretch.content.sources if 0 not in each.shape]
