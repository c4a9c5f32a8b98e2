"""One load: the stored tree, the ranks' joint check of it against the live state, and the plan."""

import dataclasses
import functools
import posixpath
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sharded_ckpt.adapters.live_state import LiveState
from sharded_ckpt.adapters.load_plan import Findings, LoadPlan
from sharded_ckpt.adapters.random_streams import with_new_ranks
from sharded_ckpt.adapters.restore import Restore
from sharded_ckpt.errors import CheckpointMismatchError, count_ranks, name_ranks, shared, some
from sharded_ckpt.formats.base import TreeRequest
from sharded_ckpt.formats.foreign import torch_file
from sharded_ckpt.formats.foreign.finder import FileFinder
from sharded_ckpt.formats.foreign.source import ValueResolver
from sharded_ckpt.formats.native.source import NativeSource
from sharded_ckpt.loading.aliases import stored_names, with_aliases
from sharded_ckpt.loading.finding import Checkpoint, find
from sharded_ckpt.loading.positional import for_live_state
from sharded_ckpt.loading.schedule import Schedule, read_whole
from sharded_ckpt.loading.supplements import Supplemented
from sharded_ckpt.memory import collector_paused
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import KeyPath
from sharded_ckpt.ranks.assembly import global_rank
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.reporting import log, size_text, warn
from sharded_ckpt.state.stored import Want
from sharded_ckpt.state.tree import RANDOM_STREAMS, is_random_state, walk
from sharded_ckpt.storage.paths import PathLike

_OWN_CODE_RAN = "A module's own loading code has run, and may have changed it."
_MODIFIED = " Live state has been partly overwritten: do not train on until a load succeeds."


@dataclass(frozen=True)
class LoadReport:
    """What a load did, on all ranks together. Names start with their top-level entry."""

    missing: list[str]  # in the state but not in the checkpoint; left as they were
    unexpected: list[str]  # in the checkpoint but not in the state
    cast: list[str]  # converted to the live dtype
    not_carried: list[str]  # sentences on what could not carry over
    saved_world_size: int | None  # None if another tool's checkpoint does not say
    bytes: int  # put into tensors
    seconds: float


class Load:
    """A found checkpoint. Each step takes a team, since a host may spread the steps over several operations."""

    def __init__(self, team: Team, path: PathLike, options: Options) -> None:
        self._started = time.monotonic()
        self._options = options
        self._world_size = team.size
        self._bytes = self._read_early = 0
        self._borrowed: list[str] = []
        self._findings = Findings()
        with collector_paused():
            self.checkpoint: Checkpoint = find(team, path, options)

    def tree(
        self, team: Team, entries: Collection[Any] | None, *, as_saved: bool = True, trusted: bool = False
    ) -> dict[Any, Any]:
        """The stored tree with its tensors unread. Without `as_saved`, per-rank values are rank 0's."""
        source = self.checkpoint.source
        if as_saved and isinstance(source, NativeSource) and source.manifest.stamp is not None:
            self.checkpoint.source = Supplemented(team, self.checkpoint, source, team.rank)
        whole = functools.partial(read_whole, team, self.checkpoint, self._options)
        wanted = None if entries is None else stored_names(entries)
        view = TreeRequest(
            wanted, team.rank, team.size if as_saved else None, self._options.weights_only and not trusted, whole
        )
        with collector_paused():
            tree = self.checkpoint.source.tree(view)
        self._borrowed += view.borrowed
        if as_saved and team.size > (source.world_size or team.size):
            _give_new_ranks_streams(team, tree, source.world_size or 0)
        if as_saved:
            self._findings.notes += self._what_ranks_lose(tree)
        return tree

    def stock_tree(self, team: Team, entries: Collection[Any]) -> dict[Any, Any]:
        """These entries of a portable file as `torch.load` would give them, with the tensors unread."""
        (name,), folders = self.checkpoint.source.files, self.checkpoint.folders
        finder = FileFinder(
            team, posixpath.dirname(self.checkpoint.path), folders[0] if folders else None, weights_only=True
        )
        inert = finder.read(name, torch_file.parse_dict)
        whole = functools.partial(read_whole, team, self.checkpoint, self._options)
        view = TreeRequest(entries, team.rank, team.size, self._options.weights_only, whole)
        return ValueResolver(view, None).settle({key: inert[key] for key in entries if key in inert})

    def _what_ranks_lose(self, tree: Mapping[Any, Any]) -> list[str]:
        source, notes = self.checkpoint.source, []
        has_streams = any(map(is_random_state, tree.values()))
        resized = source.world_size not in (None, self._world_size)
        if has_streams and resized:
            notes.append(
                "the random streams cannot go on as they were at another world size: "
                "a rank keeps its own if it had one, and new ranks share streams as the old ones did"
            )
        if has_streams and isinstance(source, Supplemented):
            if resized:
                notes.append("every rank gets rank 0's buffers and custom objects")
            if source.ranks_without:
                notes.append(
                    f"{name_ranks(source.ranks_without)} did not take part in the save, and get rank 0's buffers and "
                    "custom objects, and new random streams"
                )
        return notes

    def into(self, team: Team, state: Mapping[Any, Any]) -> None:
        with collector_paused():
            live, plan = LiveState(state), self.new_plan(team)
            tree = with_aliases(self.tree(team, list(state)), state)
            Restore(live, plan).add(for_live_state(self.checkpoint.source, tree, live, self._options.rename))
            self.carry_out(team, plan)

    def new_plan(self, team: Team, *, strict: bool = True) -> LoadPlan:
        def read_now(wants: list[Want]) -> None:
            team.decide(True, any)  # `carry_out` answers this on a rank that has finished planning
            team.caveat = _MODIFIED
            Schedule(team, self.checkpoint, self._options, wants).run()
            team.caveat = ""
            self._read_early += sum(want.target.nbytes for want in wants)

        options = self._options if strict else dataclasses.replace(self._options, strict=False)
        return LoadPlan(options, read_now, is_resized=self.checkpoint.source.world_size not in (None, team.size))

    def carry_out(self, team: Team, plan: LoadPlan, *, live: bool = True) -> None:
        """Check on all ranks, and only then change anything."""
        while team.decide(False, any):
            Schedule(team, self.checkpoint, self._options, []).run()
        findings, strict = plan.findings, plan.options.strict
        divided = tuple(f"{name}." for name in findings.divided_again)
        findings.borrowed = [name for name in findings.borrowed + self._borrowed if not f"{name}.".startswith(divided)]
        self._borrowed = []
        checked = team.decide(findings, lambda each: self._check(each, strict=strict))
        schedules = self._schedules(team, plan.wants)
        team.caveat = _MODIFIED if live else ""
        for action in plan.before:
            action()
        for schedule in schedules:
            schedule.run()
        for action in plan.after:
            action()
        size, self._read_early = sum(want.target.nbytes for want in plan.wants) + self._read_early, 0
        own = findings.notes, findings.inexact, findings.requantised, size
        notes, size = team.decide(own, functools.partial(_outcome, strict=strict))
        self._bytes += size
        self._findings.missing += checked.missing
        self._findings.unexpected[None] += checked.unexpected[None]
        self._findings.cast += checked.cast
        self._findings.borrowed += checked.borrowed
        self._findings.notes += notes

    def _schedules(self, team: Team, wants: list[Want]) -> list[Schedule]:
        mirrors = [each for each in wants if each.is_mirror]
        if self._options.read_from == "rank0" or not team.decide(bool(mirrors), any):
            return [Schedule(team, self.checkpoint, self._options, wants)]
        return [
            Schedule(team, self.checkpoint, self._options, [each for each in wants if not each.is_mirror]),
            Schedule(team, self.checkpoint, dataclasses.replace(self._options, read_from="once"), mirrors),
        ]

    def finish(self, *, speak: bool, more_notes: Collection[str] = ()) -> LoadReport:
        self.checkpoint.release()
        findings, path, saved = self._findings, self.checkpoint.path, self.checkpoint.source.world_size
        notes = [*findings.notes, *more_notes]
        if findings.borrowed:
            notes.insert(
                0,
                f"each of the {saved} ranks that saved had its own {some(_merged([findings.borrowed]))}, "
                "and the lowest rank's is used in place of the others'",
            )
        seconds = time.monotonic() - self._started
        if speak:
            if notes:
                warn(f"Not everything in {path} could carry over: {'; '.join(notes)}.")
            change = f", world size {saved} -> {self._world_size}" if saved not in (None, self._world_size) else ""
            casts = f", {len(findings.cast)} tensors cast to the live dtype" if findings.cast else ""
            size = f"{size_text(self._bytes)} into {count_ranks(self._world_size)}"
            log.info("Loaded %s: %s in %.2f s%s%s", path, size, seconds, change, casts)
        return LoadReport(
            findings.missing, findings.unexpected[None], findings.cast, notes, saved, self._bytes, seconds
        )

    def _check(self, reports: list[Findings], *, strict: bool) -> Findings:
        joint = Findings(
            missing=_merged(each.missing for each in reports),
            cast=_merged(each.cast for each in reports),
            borrowed=_merged(each.borrowed for each in reports),
        )
        for entry in _merged(each.unexpected for each in reports):
            first, *others = [each.unexpected[entry] for each in reports if entry in each.unexpected]
            everywhere = set(first).intersection(*others)
            joint.unexpected[None] += [name for name in first if name in everywhere]
        causes = []
        if strict and (joint.missing or joint.unexpected[None]):
            causes.append(self._mismatch(joint, [rank for rank, each in enumerate(reports) if each.missing]))
        if problems := _merged(each.problems for each in reports):
            ranks = [rank for rank, each in enumerate(reports) if each.problems]
            more = f" There are {len(problems) - 4} more like these." if len(problems) > 4 else ""
            causes.append(f"{' '.join(problems[:4])}{more}{_only_on(ranks, len(reports))}")
        if causes:
            outcome = _OWN_CODE_RAN if any(each.ran_loading_code for each in reports) else "Nothing was changed."
            raise shared(CheckpointMismatchError(" ".join([*causes, outcome])))
        return joint

    def _mismatch(self, joint: Findings, lacking: list[int]) -> str:
        text = "the names do not match."
        if joint.missing:
            text += f" Missing from the checkpoint: {some(joint.missing)}.{_only_on(lacking, self._world_size)}"
        if joint.unexpected[None]:
            text += f" Unexpected in the checkpoint: {some(joint.unexpected[None])}."
        return (
            f"{text} Its entries are {some(map(str, self.checkpoint.source.entries()), 16)}. If a prefix changed, pass "
            "rename={'stored.': 'live.'}; to load only what matches, pass strict=False."
        )


def _outcome(reports: list[tuple[list[str], list[str], list[str], int]], *, strict: bool) -> tuple[list[str], int]:
    notes, inexact, requantised, sizes = zip(*reports, strict=True)
    if strict and any(inexact):
        fix = "Give them optimizer groups of their own, resume under DDP or FSDP2, or accept that with strict=False."
        raise shared(CheckpointMismatchError(f"{_merged(inexact)[0]}. {fix}"))
    rounded = (
        [f"{some(names)} had to be requantised, which rounds them once more"] if (names := _merged(requantised)) else []
    )
    return _merged([*notes, *inexact, rounded]), sum(sizes)


def _give_new_ranks_streams(team: Team, tree: dict[Any, Any], saved_size: int) -> None:
    holders = dict(walk(tree, is_random_state))
    own = {
        path: each[RANDOM_STREAMS] for path, each in holders.items() if each[RANDOM_STREAMS]["rank"] == global_rank()
    }

    def deal(reports: list[dict[KeyPath, Any]]) -> list[dict[KeyPath, Any]]:
        old = reports[:saved_size]
        dealt = {
            path: with_new_ranks([each[path] for each in old], team.size) for path in set(old[0]).intersection(*old)
        }
        return [{path: each[rank] for path, each in dealt.items() if rank >= saved_size} for rank in range(team.size)]

    for path, streams in team.scatter(own if team.rank < saved_size else {}, deal).items():
        if path in holders:
            holders[path][RANDOM_STREAMS] = streams | {"rank": global_rank()}


def _merged(lists: Iterable[Iterable[Any]]) -> list[Any]:
    return list(dict.fromkeys(item for each in lists for item in each))


def _only_on(ranks: list[int], world_size: int) -> str:
    return f" (On {name_ranks(ranks)}.)" if len(ranks) < world_size else ""
