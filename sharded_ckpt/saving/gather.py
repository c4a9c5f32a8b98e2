"""Carries the ranks' boxes to rank 0, a bounded message at a time, while it writes them."""

from collections import deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

import torch

from sharded_ckpt.memory import ScratchBuffer, bytes_of, copy_values, view_of
from sharded_ckpt.planning.boxes import KeyPath
from sharded_ckpt.planning.gathering import Arrival, Duty, Share
from sharded_ckpt.ranks.link import Link
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.state.shards import Shards


class Gather:
    def __init__(self, team: Team, duty: Duty, held: Mapping[KeyPath, Shards]) -> None:
        """Every rank makes one."""
        self._team, self._duty = team, duty
        boxes = {(share.path, share.number): None for message in duty.messages for share in message.shares}
        self._numbers = {box: number for number, box in enumerate(boxes)}
        # What this rank sends. A background save puts copies here.
        self.views = [held[path].views[number] for path, number in boxes]
        self._posted: list[deque[bytes]] = []
        if duty.through_store:
            own = [] if team.rank == 0 else [bytes(bytes_of(each)) for each in self._messages()]
            team.scatter(own, self._keep_posted)
            self.views = self.views if team.rank == 0 else []

    def send(self) -> None:
        """The part of a rank other than 0."""
        if self._duty.through_store or not self._duty.messages:
            return
        with ExitStack() as stack:
            messages = stack.enter_context(closing(self._messages()))
            link = None
            for message in messages:
                link = link or stack.enter_context(
                    closing(Link(self._team, "gather", self._team.rank, self._duty.parent))
                )
                link.move(message)
                self._team.advance()

    def receive(self, arrivals: Sequence[Sequence[Arrival]]) -> Generator[tuple[torch.Tensor, Arrival], None, None]:
        """On rank 0: for each wanted box in turn, a message that holds it, and where its parts are."""
        with closing(self._messages()) as messages:
            for message, brought in zip(messages, arrivals, strict=True):
                yield from ((message, each) for each in brought)

    def _keep_posted(self, reports: list[list[bytes]]) -> list[None]:
        self._posted = list(map(deque, reports))
        return [None] * len(reports)

    def _messages(self) -> Generator[torch.Tensor, None, None]:
        """Each is valid until the next is asked for. The one after it is already on its way into the other buffer."""
        team, planned, buffers = self._team, self._duty.messages, (ScratchBuffer(), ScratchBuffer())
        with ExitStack() as stack:
            children = (
                [] if self._duty.through_store else sorted({rank for each in planned for rank, _ in each.children})
            )
            links = {rank: stack.enter_context(closing(Link(team, "gather", rank, team.rank))) for rank in children}

            def listen(number: int) -> tuple[torch.Tensor, list[tuple[Link, Any]]]:
                sizes = [planned[number].own_bytes, *(size for _, size in planned[number].children)]
                message, transfers = buffers[number % 2].take(sum(sizes)), []
                for (rank, _), room in zip(planned[number].children, message.split(sizes)[1:], strict=True):
                    if rank in links:
                        transfers.append((links[rank], links[rank].start(room)))
                    else:
                        bytes_of(room)[:] = self._posted[rank].popleft()
                return message, transfers

            upcoming = listen(0) if planned else None
            for number, each in enumerate(planned):
                assert upcoming is not None
                message, transfers = upcoming
                self._pack(each.shares, message)
                for link, transfer in transfers:
                    link.finish(transfer)
                upcoming = listen(number + 1) if number + 1 < len(planned) else None
                yield message

    @torch.inference_mode()
    def _pack(self, shares: Sequence[Share], message: torch.Tensor) -> None:
        for path, number, part, start in shares:
            view = view_of(self.views[self._numbers[path, number]], part)
            copy_values(message[start : start + view.nbytes].view(view.dtype).view(part.size), view)
