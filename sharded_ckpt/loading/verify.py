"""Checks every checksum that a checkpoint has, and that every tensor is covered, within the memory budget."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from sharded_ckpt.errors import CheckpointDamagedError, CheckpointError, explain, name_ranks
from sharded_ckpt.formats.base import Source
from sharded_ckpt.formats.foreign.addresses import Archived, Enclosed, Raw
from sharded_ckpt.formats.foreign.source import SHAPES_UNKNOWN, ForeignSource
from sharded_ckpt.formats.native import manifest
from sharded_ckpt.formats.native.file_names import supplements_in
from sharded_ckpt.formats.native.source import NativeSource
from sharded_ckpt.loading.finding import Checkpoint
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import tiles, whole
from sharded_ckpt.reporting import Progress
from sharded_ckpt.state.stored import StoredTensor
from sharded_ckpt.storage.base import Folder


@dataclass
class VerifyReport:
    damage: list[str] = field(default_factory=list)  # a sentence for each thing that is wrong
    unchecked: list[str] = field(default_factory=list)  # what could not be read, and may be sound
    notes: list[str] = field(default_factory=list)  # what was not there to check
    files: int = 0
    tensors: int = 0
    without_checksum: int = 0  # of the tensors


class _FileSet(NamedTuple):
    """The main checkpoint or a supplement, and the folders that hold its files between them."""

    source: Source
    folders: Sequence[Folder]


def verify_files(checkpoint: Checkpoint, options: Options, progress: Progress | None = None) -> VerifyReport:
    """Where several of the checkpoint's folders have a file, each copy is checked."""
    source, report = checkpoint.source, VerifyReport()
    parts = [_FileSet(source, checkpoint.folders)]
    if isinstance(source, NativeSource):
        if len(checkpoint.folders) > 1:
            _sound_manifest(checkpoint.folders, report)
        parts += _supplements(source, checkpoint.folders, report)
    elif isinstance(source, ForeignSource) and source.lacks_shapes:
        report.notes.append(SHAPES_UNKNOWN)
    copies = [{name: _holders(part.folders, name) for name in part.source.files} for part in parts]
    total = sum(
        (part.source.files[name].size or 0) * len(holders)
        for part, found in zip(parts, copies, strict=True)
        for name, holders in found.items()
    )
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress is not None:
            progress.show(done, total)

    for part, found in zip(parts, copies, strict=True):
        pieces = _pieces_by_file(part.source, report)
        for name, holders in found.items():
            report.files += len(holders)
            if not holders and part.source.files[name].is_needed:
                where = part.folders[0] / name if len(part.folders) == 1 else name
                origin = part.source.files[name].origin
                report.damage.append(f"{where} is missing." + (f" It was written by {origin}." if origin else ""))
            for folder in holders:
                try:
                    report.damage += _damage_in_file(part.source, folder, name, pieces[name], options, advance)
                except OSError as error:
                    report.unchecked.append(explain(error))
    advance(total - done)  # headers and checksums were read without being counted
    return report


def _holders(folders: Sequence[Folder], name: str) -> list[Folder]:
    def may_hold(folder: Folder) -> bool:
        try:
            return folder.size(name) is not None
        except OSError:
            return True  # opening it gives the reason

    return list(filter(may_hold, folders))


def _damage_in_file(
    source: Source,
    folder: Folder,
    name: str,
    pieces: list[tuple[StoredTensor, int]],
    options: Options,
    advance: Callable[[int], None],
) -> Iterator[str]:
    try:
        with closing(source.open(folder, name)) as file:
            for tensor, piece in pieces:
                try:
                    file.locate(tensor.address(piece), tensor.boxes[piece], tensor.dtype)
                except CheckpointError as error:
                    yield f"{error} (It should hold {tensor.name}.)"
            yield from file.damaged_blocks(options.chunk_bytes, advance)
    except CheckpointError as error:
        yield str(error)


def _pieces_by_file(source: Source, report: VerifyReport) -> defaultdict[str, list[tuple[StoredTensor, int]]]:
    """On the way, checks that each tensor's pieces cover it."""
    tensors, unreadable = source.inventory()
    for error in unreadable:
        (report.damage if isinstance(error, CheckpointDamagedError) else report.unchecked).append(str(error))
    if isinstance(source, NativeSource):
        report.tensors += sum(entry.kind == "tensor" for entry in source.manifest.entries)
    else:
        proper = [each for each in tensors if each.boxes and not isinstance(each.address(0), Enclosed)]
        report.tensors += len(proper)
        report.without_checksum += sum(not _has_crc(each) for each in proper)
    covered: dict[object, bool] = {}
    pieces: defaultdict[str, list[tuple[StoredTensor, int]]] = defaultdict(list)
    for tensor in tensors:
        key = (id(tensor.boxes), tensor.shape)
        if key not in covered:
            covered[key] = tiles(tensor.boxes, whole(tensor.shape))
        if not covered[key]:
            report.damage.append(f"The stored pieces of {tensor.name} overlap or leave a gap.")
        for piece, name in enumerate(tensor.files):
            pieces[name].append((tensor, piece))
    return pieces


def _has_crc(tensor: StoredTensor) -> bool:
    def is_checked(address: object) -> bool:
        if isinstance(address, Raw):
            return address.record is not None and bool(address.record.crc)
        return isinstance(address, Archived)

    return all(is_checked(tensor.address(piece)) for piece, box in enumerate(tensor.boxes) if box.volume)


def _supplements(main: NativeSource, folders: Sequence[Folder], report: VerifyReport) -> list[_FileSet]:
    """A rank without one may not have called the save, which is allowed. Other saves' supplements are ignored."""
    if (stamp := main.manifest.stamp) is None:
        return []
    children: defaultdict[int, list[Folder]] = defaultdict(list)
    for folder in folders:
        for each in supplements_in(folder):
            if each.stamp == stamp:
                children[each.rank].append(folder.child(each.name))
    parts = []
    for rank, copies in sorted(children.items()):
        if (source := _sound_manifest(copies, report)) is not None:
            parts.append(_FileSet(source, copies))
        elif not _holders(copies, manifest.MANIFEST):
            report.damage.append(f"{copies[0] / manifest.MANIFEST} is missing, so rank {rank}'s own values are lost.")
    if absent := [rank for rank in range(1, main.world_size) if rank not in children]:
        report.notes.append(
            f"There are no per-rank values for {name_ranks(absent)}: they took no part in the save, or their folders "
            "are on another disk. A load gives them rank 0's."
        )
    return parts


def _sound_manifest(folders: Sequence[Folder], report: VerifyReport) -> NativeSource | None:
    """One of the folders' manifests. Each damaged copy is listed."""
    source = None
    for folder in folders:
        try:
            if (data := manifest.read_bytes(folder)) is not None:
                source = NativeSource(data, folder / manifest.MANIFEST)
        except (OSError, CheckpointError) as error:
            (report.damage if isinstance(error, CheckpointDamagedError) else report.unchecked).append(explain(error))
    return source
