"""Small trials of the storage and the network, for the check at set-up and for `doctor`."""

import secrets
import time
import weakref
from contextlib import closing

import torch

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.options import Options
from sharded_ckpt.ranks.link import Link
from sharded_ckpt.ranks.store_team import StoreTeam
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import PathLike, as_text, open_folder

_CONNECT_SECONDS = 20.0
_connected: "weakref.WeakSet[object]" = weakref.WeakSet()


def nearest_existing(folder: Folder) -> Folder:
    while not folder.is_remote and folder.kind() == "missing":
        folder = folder.parent()
    return folder


def require_writable(team: Team, options: Options, path: PathLike, *, all_write: bool) -> None:
    """It makes no folder, since stock makes none until it saves."""
    folder = nearest_existing(open_folder(team.from_rank(0, as_text(path)), options.storage_options))
    if not team.first_on_disk(folder.identity() if all_write or team.rank == 0 else None):
        return
    if folder.kind() == "file":
        raise CheckpointError(f"{folder.path} is a file, and checkpoints need a folder. Choose another path.")
    name = f".sharded-ckpt-probe-{secrets.token_hex(8)}"
    folder.make()
    try:
        with folder.create(name, 0) as file:
            file.write(memoryview(b"\n"))
    finally:
        if folder.size(name) is not None:
            folder.discard(name)


def require_links(team: Team) -> None:
    if isinstance(team, StoreTeam) and not team.decide(team.channel in _connected, all):
        team.timeout = min(team.timeout, _CONNECT_SECONDS)  # every rank is here by now
        pass_round_the_ring(team, 1)
        _connected.add(team.channel)


def pass_round_the_ring(team: Team, size: int) -> float:
    """Each rank sends this many bytes to the next. Returns how long that took once it was connected."""

    def move(sender: int) -> float:
        with closing(Link(team, "ring", sender % team.size, (sender + 1) % team.size)) as link:
            link.move(torch.zeros(1, dtype=torch.uint8, device="cpu"))
            message, started = torch.zeros(size, dtype=torch.uint8, device="cpu"), time.monotonic()
            link.move(message)
            return time.monotonic() - started

    return max(team.run([lambda: move(team.rank), lambda: move(team.rank - 1)]))
