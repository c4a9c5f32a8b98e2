"""A load that a host spreads over several of its own steps, with the user's hooks in between."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from sharded_ckpt.adapters.live_state import LiveState
from sharded_ckpt.adapters.load_plan import LoadPlan
from sharded_ckpt.adapters.restore import Restore
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.native import single_file
from sharded_ckpt.formats.native.source import NativeSource
from sharded_ckpt.loading.load import Load, LoadReport
from sharded_ckpt.loading.overwrites import retry_if_overwritten
from sharded_ckpt.loading.positional import for_live_state
from sharded_ckpt.loading.schedule import Schedule
from sharded_ckpt.memory import collector_paused
from sharded_ckpt.options import Given, alone
from sharded_ckpt.reporting import show_log
from sharded_ckpt.saving.saver import saver
from sharded_ckpt.state.lazy import as_lazy
from sharded_ckpt.state.stored import StoredTensor
from sharded_ckpt.storage.paths import PathLike


class Resume:
    """Opening it reads the plain values. Every rank makes each call, unless the options say `THIS_RANK_ONLY`."""

    def __init__(
        self,
        path: PathLike,
        given: Given,
        entries: Collection[Any] | None = None,
        *,
        trusted: Collection[Any] = (),
        as_saved: bool = True,
    ) -> None:
        """`trusted` are further entries, which the host itself unpickles with no allowlist.

        Without `as_saved`, the tree is as `read` gives it.
        """
        self._action, self._given, self._as_saved = f"load {path}", given, as_saved
        show_log()
        retry_if_overwritten(path, given, lambda: self._open(path, entries, trusted))

    def __reduce__(self) -> tuple[Any, ...]:
        """A hook may copy the host's trainer in mid-resume. The copy takes no part in it."""
        return type(None), ()

    def _open(self, path: PathLike, entries: Collection[Any] | None, trusted: Collection[Any]) -> None:
        with saver.loading(self._action, self._given) as (team, self.options):
            self._load = Load(team, path, self.options)
            self.checkpoint = self._load.checkpoint
            saver.follow(source := self.checkpoint.source)
            record = source.manifest if isinstance(source, NativeSource) else None
            self.is_foreign, self.is_portable = record is None, record is not None and record.portable
            self.is_portable_file = isinstance(source, NativeSource) and source.is_one_file
            self.devices = record.devices if record else {}
            self.tree = self._load.tree(team, entries, as_saved=self._as_saved)
            if trusted:
                self.tree |= self._load.tree(team, trusted, trusted="weights_only" not in self._given)
            seen = {name for folder in self.checkpoint.folders for name in folder.files()}
            needed = {name for name, facts in self.checkpoint.source.files.items() if facts.is_needed}
            self._all_see_all = team.decide(seen >= needed and self._sees_this_save(), all)
        self.rank, self.world_size = team.rank, team.size

    def _sees_this_save(self) -> bool:
        """Another disk may hold an older file of the same name."""
        source = self.checkpoint.source
        if not isinstance(source, NativeSource) or not source.is_one_file:
            return True
        places = (folder.child(source.stock_names[0]) for folder in self.checkpoint.folders)
        return (source.manifest.order, source.manifest.save_id) in map(single_file.peek, places)

    @contextmanager
    def planning(self, *, strict: bool = True, live: bool = True) -> Iterator[LoadPlan]:
        """Plan in the block. On leaving it, the ranks check the plan together and carry it out."""
        with saver.loading(self._action, self._given) as (team, _), collector_paused():
            plan = self._load.new_plan(team, strict=strict)
            yield plan
            self._load.carry_out(team, plan, live=live)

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
        with self.planning(strict=strict) as plan:
            named = for_live_state(self.checkpoint.source, dict(tree), live, self.options.rename)
            Restore(live, plan).add(named, modules=modules)
            plan.findings.missing = [name for name in plan.findings.missing if name not in left_out]

    def stock_tree(self, entries: Collection[Any]) -> dict[Any, Any]:
        """These entries of a portable file, with stock's keys."""
        with saver.reading(self._action, self._given) as (team, _):
            return self._load.stock_tree(team, entries)

    def for_hooks(self, tree: Mapping[Any, Any], deferred: Collection[Any]) -> dict[Any, Any]:
        """The tree with real tensors, except in the `deferred` entries, which may be too large for one rank."""
        with self.planning(live=False) as plan:
            eager = plan.materialize({key: value for key, value in tree.items() if key not in deferred})
        later = as_lazy({key: value for key, value in tree.items() if key in deferred}, self._read_for_hook)
        return {key: later[key] if key in deferred else eager[key] for key in tree}

    @property
    def is_resized(self) -> bool:
        return self.checkpoint.source.world_size not in (None, self.world_size)

    def finish(self, notes: Collection[str] = ()) -> LoadReport:
        """`notes` are the host's own on what could not carry over."""
        return self._load.finish(speak=self.rank == 0, more_notes=notes)

    def _read_for_hook(self, stored: StoredTensor, into: torch.Tensor | None) -> torch.Tensor:
        # A hook may run on some ranks only, so peers take part only where some rank needs them to.
        with saver.reading(self._action, alone(self._given) if self._all_see_all else self._given) as (team, _):
            plan = LoadPlan()
            if into is None:
                into = plan.fresh(stored)
            else:
                plan.fill((stored.name,), into, stored)
            if plan.findings.problems:
                raise CheckpointError(plan.findings.problems[0])
            Schedule(team, self.checkpoint, self.options, plan.wants).run()
            for action in plan.after:
                action()
        return into
