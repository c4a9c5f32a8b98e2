"""Deletes a checkpoint from every disk. Only files that a save is known to have written are deleted."""

from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.formats.native import manifest, single_file
from sharded_ckpt.formats.native.file_names import EXTRAS, supplements_in
from sharded_ckpt.formats.native.folder import delete_below, delete_supplements, delete_withdrawn, withdraw
from sharded_ckpt.formats.native.stock_files import was_rewritten
from sharded_ckpt.options import Options
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.runs.catalogue import is_ours
from sharded_ckpt.runs.host_files import HostFiles
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import open_folder


def remove_checkpoint(team: Team, path: str, options: Options, host: HostFiles | None = None) -> None:
    """With `host`, the files that it wrote go too, and so does a checkpoint that it saved there by itself."""
    folder = open_folder(path, options.storage_options)
    acts = team.first_on_disk(folder.parent().identity()) and not folder.unlink()
    if acts and folder.kind() == "file":
        if host is None and single_file.peek(folder) is None:
            raise CheckpointError(f"{path} is a file and not one of our checkpoints, so it was left alone.")
        folder.parent().delete(folder.name)
        acts = False
    has_ours = acts and is_ours(folder)
    recorded = team.decide(_recorded_companions(folder) if has_ours else None, _joined)  # and no disk has refused
    record = manifest.read_if_sound(folder) if has_ours else None
    if has_ours:
        withdraw(folder)
    team.barrier()  # no disk has a manifest that promises the files
    if record is not None:
        delete_below(folder, _stock_files(folder, record, is_the_hosts=host is not None))
    if acts and host is not None:
        # A rank that watched its hooks write may have seen rank 0's stock files arrive meanwhile.
        stock_files = {each.name for each in record.stock_files} if record is not None else set()
        names = folder.files_below()
        delete_below(
            folder,
            host.written_among(names)
            if recorded is None
            else [each for each in recorded if each in names and each not in stock_files],
        )
    if has_ours or (acts and host is not None):
        delete_withdrawn(folder, team.advance)


def remove_supplements(folder: Folder, rank: int) -> None:
    """From this one disk, with the files that the rank's hooks wrote."""
    own = [manifest.read_if_sound(folder.child(each.name)) for each in supplements_in(folder) if each.rank == rank]
    written = {name for each in own if each is not None for name in each.companions}
    delete_below(folder, [name for name in folder.files_below() if name in written])
    delete_supplements(folder, lambda each: each.rank == rank)
    folder.remove_if_empty()


def _stock_files(folder: Folder, record: manifest.Manifest, *, is_the_hosts: bool) -> list[str]:
    """A file that someone has rewritten is theirs. If all are, the host has saved over our checkpoint."""
    listed = [each for each in reversed(record.stock_files) if each.name]
    rewritten = {each.name for each in listed if was_rewritten(folder, each.name, each, record.save_id)} - {EXTRAS}
    is_saved_over = is_the_hosts and len(rewritten) > 1 and rewritten >= {each.name for each in listed} - {EXTRAS}
    return [each.name for each in listed if is_saved_over or each.name not in rewritten]


def _recorded_companions(folder: Folder) -> list[str] | None:
    """None if no manifest lists them. A newer format is refused, since it may have files that we do not recognise."""
    main = manifest.read_if_sound(folder)
    if main is None or main.producer is None:
        return None
    supplements = (manifest.read_if_sound(folder.child(each.name)) for each in supplements_in(folder))
    return [name for each in (main, *supplements) if each is not None for name in each.companions]


def _joined(lists: list[list[str] | None]) -> list[str] | None:
    known = [each for each in lists if each is not None]
    return sorted({name for each in known for name in each}) if known else None
