"""The one place that decides what a folder of checkpoints holds, on all the disks that the ranks see."""

import dataclasses
import functools
import posixpath
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from sharded_ckpt.errors import CheckpointDamagedError, CheckpointNotFoundError, CheckpointUnfinishedError, some
from sharded_ckpt.formats.foreign.spans import UnreadableError
from sharded_ckpt.formats.native import manifest, single_file
from sharded_ckpt.formats.native.file_names import save_files, supplements_in
from sharded_ckpt.formats.native.folder import Evidence, Status, evidence_in, state_of
from sharded_ckpt.formats.native.source import NativeSource
from sharded_ckpt.formats.registry import FILE_SUFFIXES, FOLDER_MARKER
from sharded_ckpt.loading.opened import OpenCheckpoint
from sharded_ckpt.options import Options
from sharded_ckpt.ranks.assembly import may_look
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.reporting import log
from sharded_ckpt.runs.host_files import HostFiles
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import open_folder

MAX_LEVELS = 3
ITSELF = ""
_STEP_IN_NAME = re.compile(r"(?<![a-z])(?:step|iter(?:ation)?|ep(?:och)?|ba|checkpoint|ckpt)s?[-_=]?([0-9]+)", re.I)


class HostNaming(NamedTuple):
    pattern: str  # of its checkpoints' names; a group in it is the checkpoint's number
    files: HostFiles


@dataclass(frozen=True)
class Listed:
    """A checkpoint, or what looks like one. `scan` goes by file names, and `examine` opens it."""

    name: str  # its path within the folder
    path: str
    state: Status
    saved_at: int = 0  # our manifest's order, or another tool's file time; 0 if unknown
    number: int | None = None  # in its name
    has_only_supplements: bool = False
    # Known once it is examined:
    flaw: str = ""  # in a few words
    problem: str = ""  # in full
    opened: OpenCheckpoint | None = None

    @property
    def is_whole(self) -> bool:
        return self.state in (Status.COMMITTED, Status.FOREIGN)


class _DiskView(NamedTuple):
    evidence: Evidence = Evidence.NOTHING
    is_foreign: bool = False
    is_empty: bool = True
    saved_at: int = 0


def scan(team: Team, path: str, options: Options, naming: HostNaming) -> list[Listed]:
    """All that has one of a host's names, newest first."""

    def views(folder: Folder) -> Iterator[tuple[str, Callable[[], _DiskView]]]:
        for name in filter(re.compile(naming.pattern).fullmatch, (*folder.folders(), *folder.files())):
            yield name, functools.partial(_view, folder.child(name), naming.files.is_whole)

    def listed(name: str, disks: list[_DiskView]) -> Listed:
        state, saved_at = _state_on(disks)
        if state is Status.NONE and all(each.is_empty for each in disks):
            state = Status.UNFINISHED  # the host makes the folder before it calls us
        match = re.fullmatch(naming.pattern, name)
        number = int(match[1]) if match and match.groups() else None
        only_supplements = {each.evidence for each in disks} == {Evidence.SUPPLEMENT}
        return Listed(name, _join(path, name), state, saved_at, number, only_supplements)

    return _newest_first([listed(*each) for each in _gather(team, path, options, views).items()])


def scan_levels(team: Team, path: str, options: Options) -> Iterator[list[Listed]]:
    """Any tool's checkpoints under any name: first the folder itself and its children, and then each deeper level."""
    parents = [ITSELF]

    def views(folder: Folder) -> Iterator[tuple[str, Callable[[], _DiskView]]]:
        for parent in parents:
            inside = folder.child(parent) if parent else folder
            if not parent:
                yield ITSELF, functools.partial(_view, folder, _has_foreign_marker)
            # Deeper down, a folder of tensor files is more likely to be a dataset.
            files = [
                each for each in inside.files() if not parent or each.endswith(".ckpt") or _STEP_IN_NAME.search(each)
            ]
            names = {*inside.folders(), *(each for each in files if each.endswith(FILE_SUFFIXES))}
            ours = {each.name for each in supplements_in(inside)} | {each.name for each in save_files(files)}
            for name in sorted(each for each in names - ours if not each.startswith(".")):
                yield posixpath.join(parent, name), functools.partial(_view, inside.child(name), _has_foreign_marker)

    for _ in range(MAX_LEVELS):
        seen = {name: _state_on(disks) for name, disks in _gather(team, path, options, views).items()}
        found = {name: each for name, each in seen.items() if each[0] is not Status.NONE}
        yield _newest_first([Listed(name, _join(path, name), *each, _step_in(name)) for name, each in found.items()])
        if not (parents := [name for name in seen if name not in found and name != ITSELF]):
            return


def examine(team: Team, listed: Listed, options: Options) -> Listed:
    """Whether it opens and has all its files. No tensor's data is checked. Every rank calls this."""
    try:
        opened = OpenCheckpoint(team, listed.path, options)
    except (CheckpointDamagedError, CheckpointUnfinishedError, CheckpointNotFoundError, UnreadableError) as error:
        state, flaw = listed.state, "incomplete"
        if state is Status.COMMITTED:
            state, flaw = Status.DAMAGED, "damaged manifest"
        elif state is Status.FOREIGN:
            is_damaged = (
                isinstance(error, CheckpointDamagedError) or listed.name.endswith(".ckpt") or _is_numbered_file(listed)
            )
            state, flaw = Status.DAMAGED if is_damaged else Status.NONE, "unreadable"
        return dataclasses.replace(listed, state=state, flaw=flaw, problem=str(error))
    return with_findings(listed, opened)


def with_findings(listed: Listed, opened: OpenCheckpoint) -> Listed:
    is_native = isinstance(opened.source, NativeSource)
    lacking = opened.lacking([name for name, facts in opened.source.files.items() if facts.is_needed])
    flaws = [f"lacks {some(lacking, 2)}"] if lacking else []
    problems = [f"{listed.path} {each}." for each in flaws]
    if not is_native:
        problems += [str(each) for each in opened.source.inventory()[1] if isinstance(each, CheckpointDamagedError)]
    state = Status.DAMAGED if problems else Status.COMMITTED if is_native else Status.FOREIGN
    flaw = ": ".join(["incomplete", *flaws]) if problems else ""
    opened.checkpoint.release()
    return dataclasses.replace(listed, state=state, flaw=flaw, problem=" ".join(problems), opened=opened)


def without_parts(examined: Collection[Listed]) -> list[Listed]:
    """If the folder itself is a checkpoint of several files, those files are not checkpoints of their own."""
    itself = next((each.opened for each in examined if each.name == ITSELF), None)
    parts = {name.partition("/")[0] for name in itself.source.files} if itself else set()
    if len(parts) == 1 and any(each.name in parts for each in examined):
        return [each for each in examined if each.name != ITSELF]
    return [each for each in examined if each.name not in parts]


def is_ours(folder: Folder) -> bool:
    """Whether this one disk shows a folder of ours there, finished or not."""
    return bool(evidence_in(folder))


def _gather(
    team: Team, path: str, options: Options, views: Callable[[Folder], Iterator[tuple[str, Callable[[], _DiskView]]]]
) -> dict[str, list[_DiskView]]:
    """Each name's view from each disk."""
    folder = open_folder(path, options.storage_options) if may_look(team, options) else None
    seen: dict[str, _DiskView] | None = None
    if team.first_on_disk(folder.identity() if folder else None) and folder is not None:
        seen = {}
        for name, view in views(folder):
            try:
                seen[name] = view()
            except PermissionError:
                log.warning("Skipping %s, which this user may not read", folder / name)
            team.advance()

    def merge(reports: list[dict[str, _DiskView] | None]) -> dict[str, list[_DiskView]]:
        disks = [each for each in reports if each is not None]
        names = {name: None for disk in disks for name in disk}
        return {name: list({disk.get(name, _DiskView()) for disk in disks}) for name in names}

    return team.decide(seen, merge)


def _view(place: Folder, is_foreign: Callable[[list[str]], bool]) -> _DiskView:
    if (head := manifest.peek(place)) is not None:
        return _DiskView(Evidence.MANIFEST, saved_at=head[0])
    if (is_file := place.kind() == "file") and (head := single_file.peek(place)) is not None:
        return _DiskView(Evidence.MANIFEST, saved_at=head[0])
    names = [*place.files(), *(f"{name}/" for name in place.folders())]
    if is_file or is_foreign(names):
        return _DiskView(evidence_in(place), is_foreign=True, saved_at=place.modified())
    return _DiskView(evidence_in(place), is_empty=not names)


def _state_on(disks: list[_DiskView]) -> tuple[Status, int]:
    state = state_of([each.evidence for each in disks])
    if state is Status.COMMITTED:
        return state, max(0 if each.is_foreign else each.saved_at for each in disks)
    # A save of ours that was killed leaves the other tool's checkpoint beneath it whole.
    is_foreign = state is not Status.DAMAGED and any(each.is_foreign for each in disks)
    return (Status.FOREIGN if is_foreign else state), max(each.saved_at for each in disks)


def _has_foreign_marker(names: list[str]) -> bool:
    return any(map(FOLDER_MARKER.fullmatch, names))


def _newest_first(found: list[Listed]) -> list[Listed]:
    """Ours go by their recorded order, and the rest by their numbers."""
    ours = [each for each in found if each.state is Status.COMMITTED and each.saved_at]
    ours.sort(key=lambda each: -each.saved_at)
    others = [each for each in found if each.state is not Status.COMMITTED or not each.saved_at]
    others.sort(key=lambda each: (each.number or 0, each.saved_at), reverse=True)

    def is_newer(other: Listed, own: Listed) -> bool:
        # File times do not survive a copy, and a high number may be an older run's, so it takes both.
        is_later = other.state is not Status.FOREIGN or other.saved_at > own.saved_at
        return is_later and (other.number is None or own.number is None or other.number > own.number)

    ordered: list[Listed] = []
    for own in ours:
        ordered += [*(each for each in others if is_newer(each, own)), own]
        others = [each for each in others if not is_newer(each, own)]
    return ordered + others


def _is_numbered_file(listed: Listed) -> bool:
    return listed.number is not None and listed.name.endswith(FILE_SUFFIXES)


def _step_in(name: str) -> int | None:
    numbers = _STEP_IN_NAME.findall(name) or re.findall(r"(?:\A|/)([0-9]+)\Z", name)
    return int(numbers[-1]) if numbers else None


def _join(path: str, name: str) -> str:
    return f"{path.rstrip('/')}/{name}" if name else path


def non_finite_in(path: str, options: Options) -> int:
    """0 unless its manifest says otherwise."""
    place = open_folder(path, options.storage_options)
    with suppress(OSError, CheckpointDamagedError):
        in_file = single_file.read_manifest(place.parent(), place.name) if place.kind() == "file" else None
        record = manifest.read_if_sound(place) if in_file is None else manifest.decode(in_file[0], path)
        return 0 if record is None else record.non_finite
    return 0
