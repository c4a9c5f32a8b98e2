"""A gloo connection between two ranks.

Links are made only between ranks that exchange data, so nothing grows with the square of the world size and the
default group may be NCCL alone.
"""

import time
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from sharded_ckpt.errors import CheckpointError, RankLostError
from sharded_ckpt.ranks import addresses
from sharded_ckpt.ranks.store_team import StoreTeam
from sharded_ckpt.ranks.team import Team


class Link:
    """Both ends must know the size of every message: gloo aborts on a long one and accepts a short one."""

    def __init__(self, team: Team, name: str, sender: int, receiver: int) -> None:
        assert isinstance(team, StoreTeam)
        self._team, self._sending = team, team.rank == sender
        self._peer = receiver if self._sending else sender
        name = f"link/{name}/{sender}-{receiver}"
        # Meeting through the store first means that gloo's timeout never runs while a peer is busy elsewhere.
        team.post(f"{name}/here/{team.rank}", team.channel.address)
        address = addresses.offered(team.channel.address, cast(str | None, team.receive(f"{name}/here/{self._peer}")))
        end = int(not self._sending)
        team.forget_later([f"{name}/0/{end}", f"{name}/0/rank_{end}"])
        # Longer than the team's, so that the team names a stalled rank before gloo gives up on its neighbour.
        timeout = timedelta(seconds=2 * team.timeout)
        try:
            with team.private_store(name) as store:
                self._group: Any = dist.ProcessGroupGloo(
                    store, end, 2, timeout if address is None else _bound_to(address, timeout)
                )
        except RuntimeError as error:
            team.require_store()
            raise RankLostError(
                f"cannot connect to rank {self._peer} ({error}). "
                "Set GLOO_SOCKET_IFNAME to a network interface on which the ranks reach each other."
            ) from error

    def start(self, message: torch.Tensor) -> Any:
        """Begin to send or receive. The message must be left alone until `finish`."""
        try:
            return self._group.send([message], 1, 0) if self._sending else self._group.recv([message], 0, 0)
        except RuntimeError as error:
            raise self._lost(error) from error

    def finish(self, transfer: Any) -> None:
        try:
            transfer.wait()
        except RuntimeError as error:
            raise self._lost(error) from error

    def move(self, message: torch.Tensor) -> None:
        self.finish(self.start(message))

    def close(self) -> None:
        """Hang up, which also frees a peer that is waiting for us."""
        self._group = None

    def _lost(self, error: RuntimeError) -> CheckpointError:
        time.sleep(0.5)  # a peer that hung up because of an error of its own has the better explanation
        self._team.require_store()
        return RankLostError(f"lost the connection to rank {self._peer} ({error}). See that rank's log.")


def _bound_to(address: str, timeout: timedelta) -> Any:
    options: Any = cast(Any, dist.ProcessGroupGloo)._Options()
    options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(hostname=address)], timeout
    return options
