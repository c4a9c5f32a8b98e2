"""Sends data files to ranks on other node-local disks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing

import torch

from sharded_ckpt.memory import ScratchBuffer, bytes_of
from sharded_ckpt.planning.copies import Copy
from sharded_ckpt.ranks.link import Link
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.storage.base import Folder


def make_copies(team: Team, folder: Folder, copies: Sequence[Copy], chunk_bytes: int) -> None:
    """Carry out this rank's part. `chunk_bytes` must be the same on all ranks."""

    def link_for(copy: Copy) -> Link:
        return Link(team, f"copy/{copy.name}", copy.sender, copy.receiver)

    def chunks(copy: Copy, scratch: ScratchBuffer) -> Iterator[tuple[int, torch.Tensor]]:
        for offset in range(0, copy.size, chunk_bytes):
            chunk = scratch.take(min(chunk_bytes, copy.size - offset))
            yield offset, chunk
            team.advance(chunk.numel() if copy.receiver == team.rank else 0)

    def send() -> None:
        scratch = ScratchBuffer()
        for copy in copies:
            if copy.sender == team.rank:
                with closing(link_for(copy)) as link, closing(folder.open(copy.name)) as file:
                    for offset, chunk in chunks(copy, scratch):
                        with team.working():
                            file.read_into(bytes_of(chunk), offset)
                        link.move(chunk)

    def receive() -> None:
        scratch = ScratchBuffer()
        for copy in copies:
            if copy.receiver == team.rank:
                name = copy.name
                with closing(link_for(copy)) as link, ExitStack() as stack:
                    # It is there already if two ranks were wrongly thought to have separate disks.
                    file = (
                        stack.enter_context(folder.create(name, chunk_bytes, copy.size))
                        if folder.size(name) is None
                        else None
                    )
                    for _, chunk in chunks(copy, scratch):
                        link.move(chunk)
                        with team.working():
                            if file is not None:
                                file.write(bytes_of(chunk))
                    with team.working():
                        stack.close()

    team.expect(sum(copy.size for copy in copies if copy.receiver == team.rank))
    team.run([send, receive])
