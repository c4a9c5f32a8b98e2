"""Carries boxes from a rank that can see their files to ranks that cannot, a bounded message at a time."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from math import prod
from typing import Any, cast

import msgspec
import torch

from sharded_ckpt.loading.box_reader import BoxReader, Read, Request
from sharded_ckpt.memory import ScratchBuffer, Target, bits_in, bytes_of, copy_values, view_of
from sharded_ckpt.planning.boxes import row_major_strides, split
from sharded_ckpt.planning.reads import Stream
from sharded_ckpt.ranks.link import Link
from sharded_ckpt.ranks.store_team import StoreTeam
from sharded_ckpt.ranks.team import Team

# A message is a header, whose first byte says whether the server could read the rest, and then aligned boxes.
_ALIGNMENT = 16


def pack(reads: Sequence[Read], message_bytes: int) -> list[list[Read]]:
    """Group reads into messages, cutting those that are too large for one."""
    messages: list[list[Read]] = []
    room = 0
    for read in reads:
        for piece in [read] if _room_for(read[0]) <= message_bytes else _cut(*read, message_bytes):
            if (size := _room_for(piece[0])) > room:
                messages.append([])
                room = message_bytes
            messages[-1].append(piece)
            room -= size
    return messages


def _cut(request: Request, target: Target, limit: int) -> Iterator[Read]:
    part = request.part
    for box in split(part, row_major_strides(part.size), limit // request.dtype.itemsize):
        yield msgspec.structs.replace(request, part=box), view_of(target, box.relative_to(part))


def ask(team: StoreTeam, stream: Stream, name: str, messages: list[list[Read]]) -> None:
    """Tell the server what the stream's clients want. They all want the same, so the first speaks for them."""
    if stream.clients[0] == team.rank:
        team.post(f"{name}/{stream.number}", requests_of(messages))


def requests_of(messages: list[list[Read]]) -> list[list[Request]]:
    return [[request for request, _ in message] for message in messages]


def serve(team: StoreTeam, streams: Sequence[Stream], name: str, reader: BoxReader) -> None:
    buffers, scratch = (ScratchBuffer(), ScratchBuffer()), ScratchBuffer()
    for stream in streams:
        messages = cast(list[list[Request]], team.receive(f"{name}/{stream.number}"))
        with closing(Link(team, f"{name}/{stream.number}/serve", team.rank, stream.clients[0])) as link:
            sending = None
            for number, requests in enumerate(messages):
                # One buffer is read into while the other is on the wire.
                starts = _starts(requests)
                message = buffers[number % 2].take(starts[-1])
                memory = bytes_of(message)
                reads: defaultdict[str, list[Read]] = defaultdict(list)
                for request, start in zip(requests, starts, strict=False):
                    reads[request.file].append((request, bits_in(memory, start, request.part.size, request.dtype)))
                memory[0] = reader.read(reads, scratch)
                if sending is not None:
                    link.finish(sending)
                sending = link.start(message)
            link.finish(sending)


def receive(team: Team, streams: Sequence[tuple[Stream, list[list[Read]]]], name: str) -> set[str]:
    """Receive, pass on and unpack. Returns the files that did not arrive whole."""
    failed: set[str] = set()
    buffers = ScratchBuffer(), ScratchBuffer()
    for stream, messages in streams:
        with ExitStack() as links, torch.inference_mode():

            def connect(role: str, sender: int, receiver: int, number: int = stream.number) -> Link:
                return links.enter_context(closing(Link(team, f"{name}/{number}/{role}", sender, receiver)))

            # Children first: the server must not start until the whole tree is listening.
            children = [connect("relay", team.rank, child) for child in stream.children(team.rank)]
            parent = connect(
                "serve" if stream.clients[0] == team.rank else "relay", stream.parent(team.rank), team.rank
            )
            for reads, message in _arrivals(parent, messages, buffers):
                relays = [(child, child.start(message)) for child in children]
                # This also keeps a failed load from writing to live state any longer.
                team.advance(sum(target.nbytes for _, target in reads))
                if bytes_of(message)[0]:
                    _unpack(message, reads)
                else:
                    failed.update(request.file for request, _ in reads)
                for child, relay in relays:
                    child.finish(relay)
    return failed


def _arrivals(
    link: Link, messages: list[list[Read]], buffers: tuple[ScratchBuffer, ScratchBuffer]
) -> Iterator[tuple[list[Read], torch.Tensor]]:
    """Each message, while the next is already on its way into the other buffer."""

    def listen(number: int) -> tuple[torch.Tensor, Any]:
        pinned = any(isinstance(target, torch.Tensor) and target.is_cuda for _, target in messages[number])
        message = buffers[number % 2].take(_starts(request for request, _ in messages[number])[-1], pinned=pinned)
        return message, link.start(message)

    upcoming = listen(0)
    for number, reads in enumerate(messages):
        message, transfer = upcoming
        link.finish(transfer)
        if number + 1 < len(messages):
            upcoming = listen(number + 1)
        yield reads, message


def _unpack(message: torch.Tensor, reads: list[Read]) -> None:
    memory, starts = bytes_of(message), _starts(request for request, _ in reads)
    for (request, target), start in zip(reads, starts, strict=False):
        size, dtype = request.part.size, request.dtype
        if isinstance(target, torch.Tensor):
            copy_values(target, message[start : start + prod(size) * dtype.itemsize].view(dtype).view(size))
        else:
            target[...] = bits_in(memory, start, size, dtype)


def _starts(requests: Iterable[Request]) -> list[int]:
    """Where each box lies in a message, and then the message's length."""
    return list(itertools.accumulate(map(_room_for, requests), initial=_ALIGNMENT))


def _room_for(request: Request) -> int:
    return -(-prod(request.part.size) * request.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
