"""Finds the checkpoint at a path, whichever ranks can see it, and tells every rank about it."""

import posixpath
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from sharded_ckpt.errors import CheckpointError, Damaged, explain, some
from sharded_ckpt.formats import manifest
from sharded_ckpt.formats.foreign import detect
from sharded_ckpt.formats.foreign.spans import Unusable
from sharded_ckpt.formats.foreign.survey import Survey
from sharded_ckpt.formats.native import NativeSource
from sharded_ckpt.formats.stored import Source
from sharded_ckpt.notices import warn
from sharded_ckpt.options import Options
from sharded_ckpt.ranks.assembly import agree_on_path
from sharded_ckpt.ranks.team import SharedDamage, SharedFailure, Team
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import PathLike, as_text, open_folder


@dataclass
class Checkpoint:
    path: str
    source: Source
    folders: Sequence[Folder]  # where this rank may look for its files


class _Sighting(NamedTuple):
    """What one rank sees at the path."""

    save: tuple[int, str] | None = None  # order and ID
    damage: str = ""
    kind: str = "missing"
    begun: bool = False


class _Choice(NamedTuple):
    saves: list[tuple[int, str]]  # newest first
    holders: list[int]  # of each save's manifest
    everyone_has_it: bool


class _Absence(NamedTuple):
    """Why the path holds no save of ours."""

    problem: str
    kind: str | None = None  # "file" or "folder", if it may be another tool's checkpoint
    begun: bool = False


def may_look(team: Team, options: Options) -> bool:
    return team.rank == 0 or options.read_from != "rank0"


def find(team: Team, path: PathLike, options: Options) -> Checkpoint:
    agreed = agree_on_path(team, path)
    paths = dict.fromkeys([agreed, as_text(path)]) if may_look(team, options) else {}
    folders = [open_folder(each, options.storage_options) for each in paths]
    found = _find_ours(team, agreed, folders)
    if isinstance(found, NativeSource):
        return Checkpoint(agreed, found, folders)
    foreign = None if found.kind is None else _find_foreign(team, agreed, folders, found.kind, options)
    if foreign is None:
        raise (SharedDamage if found.begun else SharedFailure)(found.problem)
    if found.begun and team.rank == 0:
        warn(f"A save to {agreed} stopped before it was complete, so the other tool's checkpoint there is used.")
    return foreign


def find_save(team: Team, path: str, folders: Sequence[Folder]) -> NativeSource | str:
    """The save at this path, the same on every rank, or the reason why there is none."""
    found = _find_ours(team, path, folders)
    return found if isinstance(found, NativeSource) else found.problem


def _find_foreign(team: Team, path: str, folders: Sequence[Folder], kind: str, options: Options) -> Checkpoint | None:
    def attempt(folder: Folder | None) -> Checkpoint | None:
        root, name = path, None
        if kind == "file":
            root, name = posixpath.split(path)
            folder = folder and folder.parent()
        source = detect.describe(Survey(team, root, folder, weights_only=options.weights_only), name)
        return None if source is None else Checkpoint(path, source, [folder] if folder else [])

    try:
        return attempt(folders[0] if folders else None)
    except Unusable as error:
        failure = (SharedDamage if isinstance(error, Damaged) else SharedFailure)(str(error))
    # Nothing marks another tool's files as one save's, so the ranks' own paths are only a last resort.
    if kind == "folder" and team.decide(len(folders) > 1, any):
        with suppress(Unusable):
            if (checkpoint := attempt(folders[-1] if folders else None)) is not None:
                return checkpoint
    raise failure


def _find_ours(team: Team, path: str, folders: Sequence[Folder]) -> NativeSource | _Absence:
    source, sighting = _look(folders[0]) if folders else (None, _Sighting())
    choice = team.decide(sighting, lambda sightings: _choose(path, sightings))
    if isinstance(choice, _Absence):
        return choice
    if choice.everyone_has_it:
        assert source is not None
        return source
    holder = choice.holders[0]
    if len(choice.saves) > 1:
        needed = list(source.files) if source is not None and team.rank in choice.holders else None
        present = [name for folder in folders for name in folder.files()]
        holder = team.decide((needed, present), lambda reports: _newest_whole(path, choice.holders, reports))
    shared = team.decide(source if team.rank == holder else None, lambda sources: sources[holder])
    assert shared is not None
    return shared


def _look(folder: Folder) -> tuple[NativeSource | None, _Sighting]:
    try:
        data = manifest.read_bytes(folder)
        if data is None:
            return None, _Sighting(kind=folder.kind(), begun=any(map(manifest.save_id_of, folder.files())))
        source = NativeSource(data, folder / manifest.MANIFEST)
    except manifest.NewerFormat as error:
        raise SharedFailure(str(error)) from None
    except (OSError, CheckpointError) as error:
        return None, _Sighting(damage=explain(error), begun=isinstance(error, Damaged))
    return source, _Sighting((source.manifest.order, source.manifest.save_id))


def _choose(path: str, sightings: list[_Sighting]) -> _Choice | _Absence:
    holder_of: dict[tuple[int, str], int] = {}
    for rank, sighting in enumerate(sightings):
        if sighting.save is not None:
            holder_of.setdefault(sighting.save, rank)
    damage = next((f"{each.damage} (Seen from rank {rank}.)" for rank, each in enumerate(sightings) if each.damage), "")
    if holder_of:
        if damage:
            warn(f"Using another rank's copy of the manifest. {damage}")
        saves = sorted(holder_of, reverse=True)
        return _Choice(saves, [holder_of[save] for save in saves], all(each.save == saves[0] for each in sightings))
    begun = any(each.begun for each in sightings)
    if damage:
        return _Absence(damage, begun=begun)
    kind = next((each.kind for each in sightings if each.kind != "missing"), None)
    if begun:
        problem = (
            f"{path} is an incomplete checkpoint: its save stopped before {manifest.MANIFEST} was written. "
            "Resume from an earlier one, which sharded_ckpt.latest(folder) finds."
        )
    elif kind:
        problem = (
            f"{path} is not a checkpoint: it has no {manifest.MANIFEST}, nor the files of another tool that we read. "
            "If it is a folder of checkpoints, pass sharded_ckpt.latest(folder)."
        )
    else:
        problem = f"{path} does not exist. Check the path, and that its storage is mounted."
    return _Absence(problem, kind, begun)


def _newest_whole(path: str, holders: list[int], reports: list[tuple[list[str] | None, list[str]]]) -> int:
    """Disks disagree after a kill in mid-commit, or when a node comes back with an old save."""
    present = {name for _, names in reports for name in names}
    lacking = [sorted(set(reports[holder][0] or ()) - present) for holder in holders]
    chosen = next((number for number, names in enumerate(lacking) if not names), 0)
    if chosen:
        warn(f"The newest save at {path} lacks {some(lacking[0])}, so an older one that is whole is used.")
    return holders[chosen]
