"""A host's run of checkpoints in one folder, some of which the host may have written before we were switched on."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sharded_ckpt import folders
from sharded_ckpt.folders import UNKNOWN_ORDER, Begun
from sharded_ckpt.formats.manifest import MANIFEST
from sharded_ckpt.hosting.host import of_rank_0
from sharded_ckpt.options import Options
from sharded_ckpt.ranks.assembly import together
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import as_text


@dataclass(frozen=True)
class Series:
    folder: str
    pattern: str  # of the names; a group in it is the checkpoint's number
    is_stock: Callable[[Folder], bool]  # whether the host itself finished writing this

    def latest(self, given: Mapping[str, Any]) -> Begun | None:
        with together(f"search {self.folder}", given) as (team, options):
            return folders.first_complete(team, self.begun(team, options), options)

    def highest_number(self, given: Mapping[str, Any]) -> int:
        """Among the checkpoints that were committed; -1 if there are none."""
        with together(f"search {self.folder}", given) as (team, options):
            committed = [each for each in self.begun(team, options) if each.order != UNKNOWN_ORDER]
        return max(map(self.number_of, committed), default=-1)

    def rotate(self, keep: int, protected: Collection[str], given: Mapping[str, Any], *, alone: bool = False) -> None:
        """Delete all but `keep` checkpoints, whole folders as the hosts do. Call it after a commit.

        `protected` holds names that stay and count. Rank 0's are used.
        """
        with together(f"rotate {self.folder}", given, alone=alone) as (team, options):
            begun = self.begun(team, options)
            doomed = team.decide(None, lambda _: self._doomed(begun, keep, protected))
            for path in doomed:
                folders.remove(team, path, options)
                folders.remove(team, path, options, foreign_too=True)  # what the host and its hooks wrote there

    def begun(self, team: Team, options: Options) -> list[Begun]:
        """Newest first, as rank 0 spells the folder."""
        path = of_rank_0(team, as_text(self.folder))
        found = folders.begun_in(team, path, options, self._describe)
        if not re.compile(self.pattern).groups:
            return found
        # File times do not survive a copy, and a high number may be an older run's. To be newest, the host's own
        # checkpoint needs both.
        ours = [each for each in found if not each.foreign]
        newest = next((each for each in ours if each.order != UNKNOWN_ORDER), None)
        stock = sorted((each for each in found if each.foreign), key=lambda each: -self.number_of(each))
        later = [
            each
            for each in stock
            if newest is None or (each.order > newest.order and self.number_of(each) > self.number_of(newest))
        ]
        return later + ours + [each for each in stock if each not in later]

    def number_of(self, checkpoint: Begun) -> int:
        match = re.fullmatch(self.pattern, checkpoint.name)
        return int(match[1]) if match else -1

    def _describe(self, name: str, child: Folder) -> tuple[int, bool] | None:
        if not re.fullmatch(self.pattern, name):
            return None
        # A save of ours that was killed leaves the host's checkpoint beneath it whole.
        if child.size(MANIFEST) is not None or not self.is_stock(child):
            return folders.describe(name, child) or (UNKNOWN_ORDER, False)
        with suppress(OSError):
            return os.stat(child.path).st_mtime_ns, True
        return 0, True

    def _doomed(self, begun: list[Begun], keep: int, protected: Collection[str]) -> list[str]:
        committed = [each for each in begun if each.order != UNKNOWN_ORDER]
        kept = sorted(committed, key=lambda each: each.name not in protected)
        kept = kept[: max(keep, sum(each.name in protected for each in kept))]
        # An unfinished one with a higher number may be the next save, which other ranks have started on.
        newest = max((self.number_of(each) for each in kept if each.name in protected), default=-1)
        return [
            each.path for each in begun if each not in kept and (each in committed or self.number_of(each) < newest)
        ]
