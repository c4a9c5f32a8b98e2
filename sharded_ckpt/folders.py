"""Finding the newest checkpoint in a folder, and removing one, on every disk that the ranks see."""

from collections.abc import Callable
from typing import NamedTuple

from sharded_ckpt.errors import CheckpointError, some
from sharded_ckpt.formats import manifest
from sharded_ckpt.loading.finding import find_save, may_look
from sharded_ckpt.notices import log, warn
from sharded_ckpt.options import Options
from sharded_ckpt.ranks.team import SharedFailure, Team
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import open_folder

_ITSELF = ""
_UNKNOWN_ORDER = -1


class Begun(NamedTuple):
    name: str  # within the folder
    order: int  # `_UNKNOWN_ORDER` if no disk has a manifest that says


def begun_in(team: Team, path: str, options: Options) -> list[Begun]:
    """Every checkpoint that was begun in a folder, whole or not, newest first. The folder itself counts."""
    folder = _one_per_disk(team, path, options)
    orders: dict[str, int] = {}
    for name in (*folder.folders(), _ITSELF) if folder else ():
        assert folder is not None
        child = folder.child(name) if name else folder
        try:
            if (head := manifest.peek(child)) is not None:
                orders[name] = head[0]
            elif any(file == manifest.MANIFEST or manifest.save_id_of(file) for file in child.files()):
                orders[name] = _UNKNOWN_ORDER
        except PermissionError:
            log.warning("Skipping %s, which this user may not read", child.path)
        team.advance()

    def merge(reports: list[dict[str, int]]) -> list[Begun]:
        newest: dict[str, int] = {}
        for name, order in (item for report in reports for item in report.items()):
            newest[name] = max(order, newest.get(name, order))
        return sorted((Begun(*item) for item in newest.items()), key=lambda each: -each.order)

    return team.decide(orders, merge)


def latest(team: Team, path: str, options: Options, accept: Callable[[str], bool] = lambda _: True) -> str | None:
    begun = [each for each in begun_in(team, path, options) if accept(each.name)]
    # One with no order may be the newest, so it is looked at first, and the user is told if it is skipped.
    begun.sort(key=lambda each: each.order != _UNKNOWN_ORDER)
    skipped: list[str] = []
    for name, _ in begun:
        candidate = f"{path.rstrip('/')}/{name}" if name else path
        flaw = flaw_of(team, candidate, options)
        if flaw is None:
            if skipped and team.rank == 0:
                warn(f"The latest complete checkpoint is {candidate}. Skipped: {some(skipped, 4)}.")
            return candidate
        skipped.append(f"{candidate} ({flaw})")
    if skipped:
        raise SharedFailure(
            f"no checkpoint there is complete: {some(skipped, 4)}. Bring back any disk that is missing, or remove "
            "them with sharded_ckpt.remove to start from scratch."
        )
    return None


def flaw_of(team: Team, path: str, options: Options) -> str | None:
    """Why a begun checkpoint cannot be loaded; None if its manifest is sound and its files are all there."""
    folder = _one_per_disk(team, path, options)
    source = find_save(team, path, [folder] if folder else [])
    if isinstance(source, str):
        return "incomplete" if "is an incomplete checkpoint" in source else "damaged manifest"
    listed = source.files.keys() & folder.files() if folder else ()
    present = [name for name in listed if folder and folder.size(name) == source.files[name].size]
    lacking = team.decide(
        present, lambda lists: sorted(source.files.keys() - {name for each in lists for name in each})
    )
    return f"incomplete: lacks {some(lacking, 2)}" if lacking else None


def remove(team: Team, path: str, options: Options) -> None:
    folder = _one_per_disk(team, path, options, everywhere=True)
    if folder is not None and folder.unlink():
        folder = None
    names = folder.files() if folder else []
    ours = [name for name in names if manifest.save_id_of(name)]
    if folder is not None:
        if manifest.MANIFEST in names:
            _require_known_format(folder)
        elif not ours and folder.kind() == "file":
            raise CheckpointError(f"{path} is a file and not one of our checkpoints, so it was left alone.")
    team.barrier()  # no disk refused
    if folder is not None and (ours or manifest.MANIFEST in names):
        # Claims go first, so that a save in progress cannot commit files that are being deleted.
        for name in (*(name for name in ours if manifest.claimant(name) is not None), manifest.MANIFEST):
            folder.delete(name)
        folder.sync()
    team.barrier()  # no disk has a manifest that promises the files
    if folder is not None and (ours or manifest.MANIFEST in names):
        for name in ours:
            folder.delete(name)
            team.advance()
        folder.remove_if_empty()


def _require_known_format(folder: Folder) -> None:
    """A newer format may have files that we would not recognise. A damaged checkpoint can be removed."""
    try:
        if manifest.peek(folder) is None:
            manifest.decode(manifest.read_bytes(folder) or b"", folder / manifest.MANIFEST)
    except manifest.NewerFormat:
        raise
    except CheckpointError:
        pass


def _one_per_disk(team: Team, path: str, options: Options, *, everywhere: bool = False) -> Folder | None:
    """The folder, on the lowest of the ranks that are known to see the same one."""
    folder = open_folder(path, options.storage_options) if everywhere or may_look(team, options) else None

    def lowest(identities: list[str | None]) -> list[bool]:
        first: dict[str | None, int] = {}
        return [each is not None and (not each or first.setdefault(each, n) == n) for n, each in enumerate(identities)]

    return folder if team.scatter(folder.identity() if folder else None, lowest) else None
