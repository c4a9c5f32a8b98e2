"""What carries any loop over an interruption: the newest checkpoint of any tier, signals, and local saves."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Iterator

from sharded_ckpt.formats.native.folder import Status
from sharded_ckpt.integration.checkpoints import HostCheckpoints
from sharded_ckpt.options import Interval, Options
from sharded_ckpt.ranks.assembly import form_team, together
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.reporting import log, show_log
from sharded_ckpt.runs.catalogue import Listed, examine
from sharded_ckpt.runs.latest import first_whole
from sharded_ckpt.runs.tier import open_tier
from sharded_ckpt.runs.triggers import SIGNALS, Triggers
from sharded_ckpt.saving.saver import saver

__all__ = ["Recovery"]

DURABLE, LOCAL = "durable", "local"
_LOCAL_NAME = r"step-([0-9]+)"
_USUAL_LOCAL_INTERVAL = Interval(0, 120)
# How long a local save waits for a durable one that is still being written, before it is left out.
_PATIENCE_SECONDS = 2.0

SaveLocally = Callable[[HostCheckpoints, str], object]


class Recovery:
    """Every rank makes each call."""

    def __init__(self, host: HostCheckpoints, folder: str, every: Interval | None = None) -> None:
        """`folder` is where the run's durable checkpoints go."""
        self.host, self.folder, self._every = host, folder, every
        self._triggers: Triggers | None = None
        self._last_local: object = None
        self._local = ""
        show_log()
        if (options := host.options).local_dir is not None:
            opening = functools.partial(open_tier, durable=folder)
            self._local, disks = saver.run(f"prepare {options.local_dir}", host.given, opening)
            kept = {name: each for name, each in host.given.items() if not name.startswith(("local_", "save_on"))}
            replicas = min(disks, options.replicas if "replicas" in host.given else 2)
            self._local_host = dataclasses.replace(
                host, given=kept | {"portable": False, "async_save": True, "replicas": replicas}
            )

    def newest(self, durable: Iterable[Listed], is_usable: Callable[[Listed], bool] = bool) -> Listed | None:
        """Among these and the local ones. None if the run has to start afresh."""
        local = self.host.catalogue(self._local, _LOCAL_NAME) if self._local else []
        merged = list(durable)
        for each in reversed(local):
            older = (n for n, other in enumerate(merged) if other.is_whole and other.saved_at <= each.saved_at)
            merged.insert(next(older, len(merged)) if each.saved_at else 0, each)

        def candidates(team: Team, options: Options) -> Iterator[Listed]:
            for each in merged:
                found = examine(team, each, options) if each.is_whole and each.opened is None else each
                if found.state is not Status.NONE and (not found.is_whole or is_usable(found)):
                    yield found

        def choose(team: Team, options: Options) -> Listed | None:
            if (found := first_whole(team, candidates(team, options))) is None and team.rank == 0:
                log.info("%s has no checkpoint yet, so the run starts afresh", self.folder)
            return found

        return saver.run(f"search {self.folder}", self.host.given, choose)

    def is_local(self, listed: Listed) -> bool:
        return bool(self._local) and listed.path.startswith(f"{self._local}/")

    def start(self) -> None:
        """From here on, signals wait for the next call of `due`."""
        options = self.host.options
        intervals = {DURABLE: self._every, LOCAL: self._local and (options.local_every or _USUAL_LOCAL_INTERVAL)}
        self._triggers = self._triggers or Triggers(self.host.given, {k: each for k, each in intervals.items() if each})

    def due(self, step: int, position: tuple[int, ...] = ()) -> set[str]:
        """The reasons to save now. `position` tells apart several points within one step."""
        self.start()
        assert self._triggers is not None
        return self._triggers.at(step, position or (step,))

    def step(
        self, step: int, save: Callable[[], object], save_locally: SaveLocally, position: tuple[int, ...] = ()
    ) -> None:
        """For a host, which makes its regular saves by itself."""
        reasons = self.due(step, position)
        if has_signal(reasons):
            save()
        elif LOCAL in reasons and not self._is_held_up():
            self.save_locally(step, save_locally)
        self.served(reasons)

    def save_locally(self, step: int, save: SaveLocally, then: Callable[[str], object] = str) -> None:
        """`then` is given the path once it has committed."""
        save(self._local_host, path := f"{self._local}/step-{step}")
        saver.after_commit(lambda: then(path))
        saver.after_commit(lambda: saver.run(f"rotate {self._local}", self.host.given, self._keep_one(step)))
        self._last_local = saver.in_flight()

    def served(self, reasons: set[str]) -> None:
        if has_signal(reasons):
            saver.settle()
            self.host.decide("finish the save", None, list)  # a launcher ends every rank as soon as one has exited
        if reasons and self._triggers is not None:
            self._triggers.served(reasons)

    def finish(self, save: Callable[[], object]) -> None:
        """When training has ended without an error."""
        if self._triggers is not None and (reasons := self._triggers.signals_at_the_end()):
            save()
            self.served(reasons)

    def close(self) -> None:
        if self._triggers is not None:
            self._triggers.close()
        self._triggers = None

    def _keep_one(self, step: int) -> Callable[[Team, Options], None]:
        def rotate(team: Team, options: Options) -> None:
            self.host.rotate_now(team, options, self._local, _LOCAL_NAME, 1, [f"step-{step}"], all_remains=True)

        return rotate

    def _is_held_up(self) -> bool:
        """Saves go one at a time, so training would stand still until slow storage has taken the last one."""
        pending, deadline = saver.in_flight(), time.monotonic() + _PATIENCE_SECONDS
        durable = None if pending is self._last_local else pending
        while (is_busy := durable is not None and not durable.done()) and time.monotonic() < deadline:
            time.sleep(0.01)
        with together(team := form_team("plan a local save", self.host.given, "-plans"), self.host.given):
            return team.decide(is_busy, any)


def has_signal(reasons: set[str]) -> bool:
    return not reasons.isdisjoint(SIGNALS)
