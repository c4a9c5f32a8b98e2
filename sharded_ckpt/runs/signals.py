"""How ranks that a signal reaches at different moments choose one point at which to save, without waiting.

A rank that waited in its handler would never see a peer that is inside a collective, where no handler can run. So each
signalled rank only adds its position to a log in the store, at each point where it could save, and trains on. Once the
log has every rank, none is past the highest position in it, and all save at the first point after that.
"""

import json
from typing import Any

from sharded_ckpt.formats.native.file_names import new_save_id
from sharded_ckpt.options import Given, parse_options
from sharded_ckpt.ranks.assembly import group_of
from sharded_ckpt.ranks.channel import channel_of
from sharded_ckpt.saving.saver import saver

Position = tuple[int, ...]  # grows as training goes on, alike on every rank


class SavePoint:
    def __init__(self, given: Given) -> None:
        """Every rank calls this, before training starts."""
        self._group, self._timeout = group_of(given), parse_options(given).timeout
        # A restarted job may find the log of its last life in the store.
        self._name = saver.run("prepare for signals", given, lambda team, _: team.from_rank(0, new_save_id()))
        self._signals = 0
        self._own_log: list[tuple[int, Position]] = []

    def is_here(self, position: Position) -> bool:
        """Call only once this rank has been signalled. The first call is never the point."""
        waited_for = set(range(1 if self._group is None else self._group.size()))
        highest: Position = ()
        for rank, reported in self._log_with(position):
            highest = max(highest, reported)
            waited_for.discard(rank)
            if not waited_for:
                break
        if waited_for or position <= highest:
            return False
        self._signals += 1
        self._own_log = []
        return True

    def _log_with(self, position: Position) -> list[tuple[int, Position]]:
        if self._group is None:
            self._own_log.append((0, position))
            return self._own_log
        key, line = f"signals/{self._name}/{self._signals}", json.dumps([self._group.rank(), position])

        def append(store: Any) -> bytes:
            store.append(key, f"{line}\n")
            return bytes(store.get(key))

        lines = channel_of(self._group).call(append, self._timeout).splitlines()
        return [(rank, tuple(reported)) for rank, reported in map(json.loads, lines)]
