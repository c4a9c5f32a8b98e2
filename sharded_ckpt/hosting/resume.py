"""A load that a host spreads over several of its own steps, with the user's hooks in between."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from sharded_ckpt.adapters import lazy
from sharded_ckpt.adapters.filling import Filling
from sharded_ckpt.adapters.restore import Restore
from sharded_ckpt.adapters.state import LiveState
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.stored import StoredTensor
from sharded_ckpt.hosting.host import show_log
from sharded_ckpt.loading.load import Load, LoadReport
from sharded_ckpt.loading.positional import for_live_state
from sharded_ckpt.loading.schedule import Schedule
from sharded_ckpt.memory import collector_paused
from sharded_ckpt.ranks.assembly import together
from sharded_ckpt.storage.paths import PathLike


class Resume:
    """Opening it reads the plain values. Every rank makes each call, unless it is opened `alone`."""

    def __init__(
        self,
        path: PathLike,
        given: Mapping[str, Any],
        entries: Collection[Any] | None = None,
        *,
        trusted: Collection[Any] = (),
        alone: bool = False,
    ) -> None:
        """`trusted` are further entries, which the host itself unpickles with no allowlist."""
        self._action, self._given, self._alone = f"load {path}", given, alone
        show_log()
        with together(self._action, given, alone=alone) as (team, self.options):
            self._load = Load(team, path, self.options)
            self.tree = self._load.tree(team, entries, as_saved=not alone)
            if trusted:
                self.tree |= self._load.tree(team, trusted, trusted="weights_only" not in given)
            self.checkpoint = self._load.checkpoint
            seen = {name for folder in self.checkpoint.folders for name in folder.files()}
            self._all_see_all = team.decide(seen >= self.checkpoint.source.files.keys(), all)
        self.rank, self.world_size = team.rank, team.size

    @contextmanager
    def filling(self, *, strict: bool = True, live: bool = True) -> Iterator[Filling]:
        """Plan in the block. On leaving it, the ranks check the plan together and carry it out."""
        with together(self._action, self._given, alone=self._alone) as (team, _), collector_paused():
            filling = Filling(self.options.rename)
            yield filling
            self._load.carry_out(team, filling, strict=strict and self.options.strict, live=live)

    def restore(
        self,
        live: LiveState,
        tree: Mapping[Any, Any],
        *,
        strict: bool = True,
        left_out: Collection[str] = (),
        modules: bool = True,
    ) -> None:
        """`left_out` names entries and weights that the checkpoint is known not to have."""
        with self.filling(strict=strict) as filling:
            named = for_live_state(self.checkpoint.source, dict(tree), live, self.options.rename)
            Restore(live, filling).plan(named, modules=modules)
            filling.findings.missing = [name for name in filling.findings.missing if name not in left_out]

    def for_hooks(self, tree: Mapping[Any, Any], deferred: Collection[Any]) -> dict[Any, Any]:
        """The tree with real tensors, except in the `deferred` entries, which may be too large for one rank."""
        with self.filling(live=False) as filling:
            eager = filling.materialize({key: value for key, value in tree.items() if key not in deferred})
        later = lazy.defer({key: value for key, value in tree.items() if key in deferred}, self._read_for_hook)
        return {key: later[key] if key in deferred else eager[key] for key in tree}

    def finish(self) -> LoadReport:
        return self._load.report(speak=self.rank == 0)

    def _read_for_hook(self, stored: StoredTensor, into: torch.Tensor | None) -> torch.Tensor:
        # A hook may run on some ranks only, so peers take part only where some rank needs them to.
        with together(self._action, self._given, alone=self._alone or self._all_see_all) as (team, _):
            filling = Filling({})
            if into is None:
                into = filling.fresh(stored)
            else:
                filling.fill((stored.name,), into, stored)
            if filling.findings.problems:
                raise CheckpointError(filling.findings.problems[0])
            Schedule(team, self.checkpoint, self.options, filling.wants).run()
            for action in filling.after:
                action()
        return into
