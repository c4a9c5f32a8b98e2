"""Finds the checkpoint at a path, whichever ranks can see it, and tells every rank about it."""

import posixpath
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from sharded_ckpt.errors import (
    CheckpointDamagedError,
    CheckpointError,
    CheckpointNotFoundError,
    CheckpointUnfinishedError,
    explain,
    public_class,
    shared,
    some,
)
from sharded_ckpt.formats.base import Source
from sharded_ckpt.formats.foreign import torch_file
from sharded_ckpt.formats.foreign.finder import FileFinder
from sharded_ckpt.formats.foreign.spans import UnreadableError
from sharded_ckpt.formats.hugging_face.reader import WEIGHTS_FILES
from sharded_ckpt.formats.native import manifest, single_file
from sharded_ckpt.formats.native.file_names import EXTRAS, PREFIX
from sharded_ckpt.formats.native.folder import Evidence, Status, evidence_in, state_of
from sharded_ckpt.formats.native.source import NativeSource
from sharded_ckpt.formats.native.stock_files import waiting_parts, was_rewritten
from sharded_ckpt.formats.registry import describe_foreign
from sharded_ckpt.options import Options
from sharded_ckpt.ranks.assembly import agree_on_path, may_look
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.reporting import warn
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import PathLike, as_text, open_folder

# A small job holds a checkpoint's files open, so that another job's overwrite cannot take them in mid-load.
_MAX_HELD_BY_A_RANK, _MAX_HELD_BY_ALL = 256, 1024


@dataclass
class Checkpoint:
    path: str
    source: Source
    folders: Sequence[Folder]  # where this rank may look for its files
    checked: set[Hashable] = field(default_factory=set)  # by `check_crcs`

    def release(self) -> None:
        for folder in self.folders:
            folder.release()


class _Sighting(NamedTuple):
    """What one rank sees at the path."""

    save: tuple[int, str] | None = None  # order and ID
    error: CheckpointError | None = None  # why its manifest cannot be read
    kind: str = "missing"
    evidence: Evidence | None = None  # None if this rank may not look
    stock_names: Sequence[str] = ()


class _Absence(NamedTuple):
    """Why the path holds no save of ours."""

    error: CheckpointError
    kind: str | None = None  # "file" or "folder", if it may be another tool's checkpoint


class _Choice(NamedTuple):
    saves: list[tuple[int, str]]  # newest first
    holders: list[int]  # of each save's manifest
    everyone_has_it: bool


def find(team: Team, path: PathLike, options: Options) -> Checkpoint:
    agreed = agree_on_path(team, path)
    paths = dict.fromkeys([agreed, as_text(path)]) if may_look(team, options) else {}
    folders = [open_folder(each, options.storage_options) for each in paths]
    found = _find_ours(team, agreed, folders)
    if isinstance(found, NativeSource):
        return _with_pickles(team, agreed, found, folders, options)
    is_lost = isinstance(found.error, CheckpointDamagedError)  # stock files beside ours are no substitute for them
    foreign = None if is_lost or found.kind is None else _find_foreign(team, agreed, folders, found.kind, options)
    is_unfinished = isinstance(found.error, CheckpointUnfinishedError)
    # The ranks' random states are written beside a save of ours, and are no checkpoint by themselves.
    if foreign is None or (is_unfinished and set(foreign.source.entries()) <= {"random", "step"}):
        raise shared(found.error)
    if is_unfinished and team.rank == 0:
        warn(f"A save to {agreed} stopped before it was complete, so the other tool's checkpoint there is used.")
    return foreign


def _with_pickles(team: Team, path: str, source: NativeSource, places: list[Folder], options: Options) -> Checkpoint:
    folders = [each.parent() for each in places] if source.is_one_file else places
    if source.is_one_file and folders:
        folders[0].hold(source.files)
    entries = source.manifest.entries if source.manifest.stock_files else ()
    if numbers := sorted({each.pickled.file for each in entries if each.pickled}):
        root = posixpath.dirname(path) if source.is_one_file else path
        finder = FileFinder(team, root, folders[0] if folders else None, weights_only=options.weights_only)
        names = [source.stock_names[each] for each in numbers]
        source.pickles = dict(zip(numbers, finder.read_all(names, torch_file.parse), strict=True))
    return Checkpoint(path, source, folders)


def _find_foreign(team: Team, path: str, folders: Sequence[Folder], kind: str, options: Options) -> Checkpoint | None:
    def attempt(folder: Folder | None) -> Checkpoint | None:
        root, name = path, None
        if kind == "file":
            root, name = posixpath.split(path)
            if folder := folder and folder.parent():
                folder.hold([name])
        source = describe_foreign(FileFinder(team, root, folder, weights_only=options.weights_only), name)
        return None if source is None else Checkpoint(path, source, [folder] if folder else [])

    try:
        return attempt(folders[0] if folders else None)
    except UnreadableError as error:
        failure = shared(error)
    # Nothing marks another tool's files as one save's, so the ranks' own paths are only a last resort.
    if kind == "folder" and team.decide(len(folders) > 1, any):
        with suppress(UnreadableError):
            if (checkpoint := attempt(folders[-1] if folders else None)) is not None:
                return checkpoint
    raise failure


def _find_ours(team: Team, path: str, folders: Sequence[Folder]) -> NativeSource | _Absence:
    source, sighting = _look(folders[0], team.size) if folders else (None, _Sighting())
    choice = team.decide(sighting, lambda sightings: _choose(path, sightings))
    if isinstance(choice, _Absence):
        return choice
    holder = choice.holders[0]
    if len(choice.saves) > 1:
        needed = list(source.records) if source is not None and team.rank in choice.holders else None
        present = [name for folder in folders for name in folder.files()]
        holder = team.decide((needed, present), lambda reports: _newest_whole(path, choice.holders, reports))
    described = source if choice.everyone_has_it else team.from_rank(holder, source)
    assert described is not None
    if described.manifest.portable and not described.is_one_file:
        rewritten = team.from_rank(holder, _rewritten_files(folders[0], described) if team.rank == holder else None)
        if rewritten is None:
            return _find_ours(team, path, folders)
        if rewritten:
            if team.rank == 0:
                warn(f"{some(rewritten)} in {path} changed after the save, so the folder is read as the host's own.")
            return _Absence(absence_error(path, Status.NONE, "folder"), "folder")
    return described


def _rewritten_files(folder: Folder, source: NativeSource) -> list[str] | None:
    """None if it is another of our saves that has replaced them."""
    record = source.manifest
    pairs = zip(source.stock_names, record.stock_files, strict=True)
    found = [name for name, each in pairs if each.name != EXTRAS and was_rewritten(folder, name, each, record.save_id)]
    # The weights may also have been saved again under another name, as shards or as a pickle.
    present, listed = set(folder.files()), {*source.stock_names, *record.companions}
    if any(name.endswith(".safetensors") and folder.size(name) is None for name in source.stock_names):
        found += sorted(present.intersection(WEIGHTS_FILES) - listed)
    return None if found and manifest.peek(folder) not in (None, (record.order, record.save_id)) else found


def _look(folder: Folder, team_size: int) -> tuple[NativeSource | None, _Sighting]:
    try:
        while (data := manifest.read_bytes(folder)) is not None:
            source = NativeSource(data, folder / manifest.MANIFEST)
            if source.stock_names and (waiting := waiting_parts(folder, source.manifest.save_id)):
                source = NativeSource(data, source.where, waiting=waiting)
            save, count = (source.manifest.order, source.manifest.save_id), len(source.files)
            too_many = count > min(_MAX_HELD_BY_A_RANK, _MAX_HELD_BY_ALL // team_size)
            if too_many or folder.hold(source.files) or _is_unchanged(folder, data, source):
                return source, _Sighting(save, stock_names=source.stock_names)
        if (kind := folder.kind()) == "file" and (found := single_file.read_manifest(folder.parent(), folder.name)):
            source = NativeSource(found[0], folder.path, (folder.name, found[1]))
            return source, _Sighting((source.manifest.order, source.manifest.save_id), stock_names=source.stock_names)
        return None, _Sighting(kind=kind, evidence=evidence_in(folder) & ~Evidence.MANIFEST)
    except manifest.NewerFormatError as error:
        raise shared(error) from None
    except (OSError, CheckpointError) as error:
        return None, _Sighting(error=public_class(error)(explain(error)))


def _is_unchanged(folder: Folder, data: bytes, source: NativeSource) -> bool:
    """Whether a file that is not here is really missing, and was not replaced or renamed just now."""
    was_waiting = {name for name in source.stock_names if name.startswith(PREFIX)}
    return manifest.read_bytes(folder) == data and (
        not was_waiting or was_waiting == waiting_parts(folder, source.manifest.save_id)
    )


def _choose(path: str, sightings: list[_Sighting]) -> _Choice | _Absence:
    holder_of: dict[tuple[int, str], int] = {}
    for rank, sighting in enumerate(sightings):
        if sighting.save is not None:
            holder_of.setdefault(sighting.save, rank)
    errors = (type(each.error)(f"{each.error} (Seen from rank {n}.)") for n, each in enumerate(sightings) if each.error)
    error = next(errors, None)
    if holder_of and sightings[0].kind != "file":  # stock reads rank 0's file, whatever is left on another disk
        if error:
            warn(f"Using another rank's copy of the manifest. {error}")
        saves = sorted(holder_of, reverse=True)
        is_unanimous = all(each == sightings[0] for each in sightings)
        return _Choice(saves, [holder_of[save] for save in saves], is_unanimous)
    if error:
        return _Absence(error)
    kind = next((each.kind for each in sightings if each.kind != "missing"), None)
    return _Absence(
        absence_error(path, state_of([each.evidence for each in sightings if each.evidence is not None]), kind), kind
    )


def absence_error(path: str, state: Status, kind: str | None) -> CheckpointError:
    if state is Status.UNFINISHED:
        return CheckpointUnfinishedError(
            f"{path} is an incomplete checkpoint: its save stopped before {manifest.MANIFEST} was written. "
            "Resume from an earlier one, which sharded_ckpt.latest(folder) finds."
        )
    if state is Status.DAMAGED:
        return CheckpointDamagedError(
            f"{path} is an incomplete checkpoint: its {manifest.MANIFEST} is missing. Bring back the disk that has it, "
            "restore it from a copy, or resume from an earlier one, which sharded_ckpt.latest(folder) finds."
        )
    if kind:
        return CheckpointNotFoundError(
            f"{path} is not a checkpoint: it has no {manifest.MANIFEST}, nor the files of another tool that we read. "
            "If it is a folder of checkpoints, pass sharded_ckpt.latest(folder)."
        )
    return CheckpointNotFoundError(f"{path} does not exist. Check the path, and that its storage is mounted.")


def _newest_whole(path: str, holders: list[int], reports: list[tuple[list[str] | None, list[str]]]) -> int:
    """Disks disagree after a kill in mid-commit, or when a node comes back with an old save."""
    present = {name for _, names in reports for name in names}
    lacking = [sorted(set(reports[holder][0] or ()) - present) for holder in holders]
    chosen = next((number for number, names in enumerate(lacking) if not names), 0)
    if chosen:
        warn(f"The newest save at {path} lacks {some(lacking[0])}, so an older one that is whole is used.")
    return holders[chosen]
