"""Carries boxes from the one rank that reads a file to the ranks that want them, a bounded round at a time."""

import functools
import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from typing import Any, NamedTuple, cast

import msgspec
import numpy as np
import torch

from sharded_ckpt.loading.box_reader import BoxReader, Read, Request
from sharded_ckpt.memory import ScratchBuffer, Target, bits_in, bytes_of, copy_values, view_of
from sharded_ckpt.planning.boxes import Box, Shape, intersect, row_major_strides, split, whole
from sharded_ckpt.planning.reads import Stream
from sharded_ckpt.ranks.link import Link
from sharded_ckpt.ranks.store_team import StoreTeam

_ALIGNMENT = 16
# A part of this size is a message of its own, which can go from and to live memory with no copy.
_OWN_MESSAGE_BYTES = 2**18

# Where a part lies in its file: its tensor's order, and the first element of its unit. All ranks cut a stored box into
# the same units, so that the server can read each once, whichever parts of it they want.
_Place = tuple[int, Shape]
_Memory = dict[int, memoryview]  # of each part of a round, by its number


class WantedParts:
    """What one rank wants of one file, in parts that are each within a unit."""

    def __init__(self, reads: Iterable[tuple[int, Read]], unit_bytes: int) -> None:
        self.places: dict[Request, _Place] = {}
        self.targets: defaultdict[Request, list[Target]] = defaultdict(list)
        for order, (request, target) in reads:
            units = _units(request.stored.size, unit_bytes // request.dtype.itemsize)
            for unit in units:
                if len(units) == 1:
                    part, view = request, target
                elif (box := intersect(unit, request.part)) is not None:
                    part, view = (
                        msgspec.structs.replace(request, part=box),
                        view_of(target, box.relative_to(request.part)),
                    )
                else:
                    continue
                self.places[part] = order, unit.offset
                self.targets[part].append(view)


class Relay:
    """One rank's work in one stream. Its parts are numbered: first its own, and then those that only others want."""

    def __init__(self, team: StoreTeam, stream: Stream, name: str, wanted: Sequence[WantedParts]) -> None:
        self._team, self._stream, self._name = team, stream, f"{name}/{stream.number}"
        places = {part: place for each in wanted for part, place in each.places.items()}
        self._targets = [targets for each in wanted for targets in each.targets.values()]
        numbers, self._places = dict(zip(places, itertools.count())), list(places.values())
        # For each child, its own number of each of our parts that it wants.
        self._wanted_by: dict[int, dict[int, int]] = {}
        for child in stream.children:
            theirs: Any = list(places.items()) if stream.knows_children else team.receive(f"{self._name}/wants/{child}")
            self._wanted_by[child] = {}
            for their_number, (part, place) in enumerate(theirs):
                if (number := numbers.setdefault(part, len(numbers))) == len(self._places):
                    self._places.append(place)
                self._wanted_by[child][number] = their_number
        self._parts = list(numbers)
        self._sizes = [each.part.volume * each.dtype.itemsize for each in self._parts]
        if stream.parent is not None and not stream.parent_knows:
            team.post(f"{self._name}/wants/{team.rank}", list(zip(self._parts, self._places, strict=True)))

    def serve(self, reader: BoxReader, round_bytes: int) -> None:
        buffers, scratches = (ScratchBuffer(), ScratchBuffer()), (ScratchBuffer(), ScratchBuffer())
        rounds = self._in_rounds(round_bytes)
        with ExitStack() as stack:
            send = self._connect_children([[each for unit in units for each in unit] for units in rounds], stack)
            for number, units in enumerate(rounds):
                parts = [each for unit in units for each in unit]
                memory, elsewhere = self._memory_for(parts, buffers[number % 2], min_direct_bytes=0)
                self._read(units, memory, reader, *scratches)
                self._deliver(parts, memory, elsewhere)
                send(number, memory)
            send(len(rounds), {})
        reader.finish_checks()

    def receive(self) -> None:
        """The next round is on its way, and the last one is still being passed on, while this one is unpacked."""
        team, parent, buffers = self._team, cast(int, self._stream.parent), [ScratchBuffer() for _ in range(3)]
        rounds = cast(list[list[int]], team.receive(f"{self._name}/rounds/{team.rank}"))
        with ExitStack() as stack:
            send = self._connect_children(rounds, stack)
            link = stack.enter_context(closing(Link(team, self._name, parent, team.rank)))

            def listen(number: int) -> tuple[_Memory, set[int], list[Any]]:
                small, large = self._by_size(rounds[number])
                buffer = buffers[number % (3 if self._wanted_by else 2)]
                memory, elsewhere = self._memory_for(small + large, buffer, min_direct_bytes=_OWN_MESSAGE_BYTES)
                packed = [buffer.memory(self._starts(small)[-1])] if small else []
                messages = (*packed, *(memory[each] for each in large))
                return memory, elsewhere, [link.start(_as_tensor(each)) for each in messages]

            upcoming = listen(0)
            for number, parts in enumerate(rounds):
                memory, elsewhere, transfers = upcoming
                for each in transfers:
                    link.finish(each)
                if number + 1 < len(rounds):
                    upcoming = listen(number + 1)
                send(number, memory)
                self._deliver(parts, memory, elsewhere)
            send(len(rounds), {})

    def _in_rounds(self, round_bytes: int) -> list[list[list[int]]]:
        """The parts of each unit of each round, as they lie in the files."""
        units: defaultdict[Hashable, list[int]] = defaultdict(list)
        for number, (part, (order, offset)) in enumerate(zip(self._parts, self._places, strict=True)):
            units[part.file, order, part.stored.offset, offset, part.address, part.stored.size, part.dtype].append(
                number
            )
        rounds: list[list[list[int]]] = []
        room = 0
        for _, unit in sorted(units.items(), key=lambda item: cast(tuple[Any, ...], item[0])[:4]):
            if (size := sum(self._sizes[each] for each in unit)) > room:
                rounds.append([])
                room = round_bytes
            rounds[-1].append(unit)
            room -= size
        return rounds

    def _connect_children(self, rounds: list[list[int]], stack: ExitStack) -> Callable[[int, _Memory], None]:
        """Returns what waits for the round before, and then starts to send this one."""
        team, sending = self._team, list[Future[None]]()
        shares = {child: [[n for n in parts if n in own] for parts in rounds] for child, own in self._wanted_by.items()}
        for child, own in self._wanted_by.items():
            team.post(f"{self._name}/rounds/{child}", [[own[n] for n in parts] for parts in shares[child] if parts])
        links = {child: stack.enter_context(closing(Link(team, self._name, team.rank, child))) for child in shares}
        buffers = {child: ScratchBuffer() for child in shares}

        def transfer(number: int, memory: _Memory) -> None:
            transfers = []
            for child, link in links.items():
                small, large = self._by_size(shares[child][number])
                *starts, size = self._starts(small)
                packed = buffers[child].memory(size)
                for each, start in zip(small, starts, strict=True):
                    packed[start : start + self._sizes[each]] = memory[each]
                messages = [packed] * bool(small) + [memory[each] for each in large]
                transfers += [(link, link.start(_as_tensor(each))) for each in messages]
            for link, each in transfers:
                link.finish(each)

        def send(number: int, memory: _Memory) -> None:
            while sending:
                sending.pop().result()
            if links and number < len(rounds):  # gloo copies to the socket on the thread that calls it
                sending.append(_in_background(functools.partial(transfer, number, memory)))

        return send

    def _memory_for(
        self, parts: list[int], buffer: ScratchBuffer, *, min_direct_bytes: int
    ) -> tuple[_Memory, set[int]]:
        """A part's own target where that will do, and else the buffer. Also returns those that are in the buffer."""
        memory, targets = _Memory(), self._targets
        for each in parts:
            if each < len(targets) and self._sizes[each] >= min_direct_bytes:
                target = targets[each][0]
                if isinstance(target, np.ndarray) and target.flags.c_contiguous:
                    memory[each] = target.reshape(-1).view(np.uint8).data
        buffered = [each for each in parts if each not in memory]
        *starts, size = self._starts(buffered)
        is_for_gpu = any(getattr(targets[each][0], "is_cuda", False) for each in buffered if each < len(targets))
        room = bytes_of(buffer.take(size, pinned=is_for_gpu))
        memory.update((each, room[at : at + self._sizes[each]]) for each, at in zip(buffered, starts, strict=True))
        return memory, set(buffered)

    def _read(
        self, units: list[list[int]], memory: _Memory, reader: BoxReader, rows: ScratchBuffer, scratch: ScratchBuffer
    ) -> None:
        """A failure is left for the ranks' verdict, since every rank below is waiting for its messages."""
        reads: defaultdict[str, list[Read]] = defaultdict(list)
        covered, start = [], 0
        for unit in units:
            first, boxes = self._parts[unit[0]], tuple([self._parts[each].part for each in unit])
            if (cover := _cover(boxes, first.dtype.itemsize) if len(unit) > 1 else None) is None:
                reads[first.file] += [
                    (self._parts[n], bits_in(memory[n], 0, box.size, first.dtype))
                    for n, box in zip(unit, boxes, strict=True)
                ]
            else:
                covered.append((unit, first, cover, start))
                start += cover.room
        room = rows.memory(start)
        for _, first, cover, start in covered:
            request = Request(first.file, first.address, first.dtype, first.stored, cover.box)
            reads[first.file].append((request, bits_in(room, start, cover.box.size, first.dtype)))
        reader.read(reads, scratch)
        for unit, first, cover, start in covered:
            for number, (box, skip) in zip(unit, cover.cuts, strict=True):
                if skip is None:
                    values = view_of(bits_in(room, start, cover.box.size, first.dtype), box)
                    bits_in(memory[number], 0, box.size, first.dtype)[...] = values
                else:
                    memory[number][:] = room[start + skip : start + skip + self._sizes[number]]

    def _deliver(self, parts: list[int], memory: _Memory, buffered: set[int]) -> None:
        own = [each for each in parts if each < len(self._targets)]
        # This also keeps a failed load from writing to live state any longer.
        self._team.advance(sum(target.nbytes for each in own for target in self._targets[each]))
        for each in own:
            size, dtype = self._parts[each].part.size, self._parts[each].dtype
            for target in self._targets[each][each not in buffered :]:
                if isinstance(target, torch.Tensor):
                    copy_values(target, _as_tensor(memory[each]).view(dtype).view(size))
                else:
                    target[...] = bits_in(memory[each], 0, size, dtype)

    def _by_size(self, parts: list[int]) -> tuple[list[int], list[int]]:
        small = [each for each in parts if self._sizes[each] < _OWN_MESSAGE_BYTES]
        return small, [each for each in parts if self._sizes[each] >= _OWN_MESSAGE_BYTES]

    def _starts(self, parts: list[int]) -> list[int]:
        """Where each lies when they are packed, and then the whole length."""
        return list(
            itertools.accumulate((-(-self._sizes[each] // _ALIGNMENT) * _ALIGNMENT for each in parts), initial=0)
        )


@torch.inference_mode()
def run(
    team: StoreTeam,
    streams: Iterable[Stream],
    name: str,
    wanted: Mapping[str, WantedParts],
    reader: BoxReader,
    round_bytes: int,
) -> None:
    for stream in streams:
        relay = Relay(team, stream, name, [wanted[each] for each in stream.files])
        relay.serve(reader, round_bytes) if stream.parent is None else relay.receive()


@functools.lru_cache(256)
def _units(shape: Shape, elements: int) -> list[Box]:
    return list(split(whole(shape), row_major_strides(shape), elements))


class _Cover(NamedTuple):
    """One read for several parts of a unit."""

    box: Box
    room: int
    cuts: list[tuple[Box, int | None]]  # each part within the box, and its first byte if its bytes are consecutive


@functools.lru_cache(1024)
def _cover(boxes: tuple[Box, ...], itemsize: int) -> _Cover | None:
    """None if they are large and lie one after another, so that each is best read straight to its place."""
    low = tuple(map(min, *(each.offset for each in boxes)))
    high = map(max, *(map(int.__add__, each.offset, each.size) for each in boxes))
    box = Box(low, tuple(map(int.__sub__, high, low)))
    row_bytes, size = math.prod(box.size[1:]) * itemsize, box.volume * itemsize
    cuts = [
        (inner := each.relative_to(box), sum(inner.offset[:1]) * row_bytes if each.size[1:] == box.size[1:] else None)
        for each in boxes
    ]
    is_apart = all(skip is not None for _, skip in cuts) and sum(each.volume for each in boxes) <= box.volume
    return None if is_apart and size >= _OWN_MESSAGE_BYTES else _Cover(box, -(-size // _ALIGNMENT) * _ALIGNMENT, cuts)


def _in_background(task: Callable[[], None]) -> Future[None]:
    """Not on a pool, whose thread would keep the process from exiting if a peer had stopped."""
    outcome: Future[None] = Future()

    def work() -> None:
        try:
            task()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, name="ckpt-send", daemon=True).start()
    return outcome


def _as_tensor(memory: memoryview) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)
