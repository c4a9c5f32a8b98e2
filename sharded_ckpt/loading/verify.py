"""Checks every checksum that a checkpoint has, and that every tensor is covered, within the memory budget."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from sharded_ckpt.errors import CheckpointError, Damaged, explain, name_ranks
from sharded_ckpt.formats import manifest
from sharded_ckpt.formats.foreign.addresses import Archived, Enclosed, Raw
from sharded_ckpt.formats.foreign.source import ForeignSource
from sharded_ckpt.formats.native import NativeSource
from sharded_ckpt.formats.stored import StoredTensor
from sharded_ckpt.loading.finding import Checkpoint
from sharded_ckpt.loading.supplements import is_supplement, supplement_name
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import tiles, whole
from sharded_ckpt.storage.base import Folder, Reader

Meter = Callable[[int, int], None]  # is told the bytes done so far, and their total


@dataclass
class Verdict:
    damage: list[str] = field(default_factory=list)  # a sentence for each thing that is wrong
    unchecked: list[str] = field(default_factory=list)  # what could not be read, and may be sound
    notes: list[str] = field(default_factory=list)  # what was not there to check
    files: int = 0
    tensors: int = 0
    without_checksum: int = 0  # of the tensors


class _Part(NamedTuple):
    """The main checkpoint or a supplement, and the folders that hold its files between them."""

    source: NativeSource | ForeignSource
    folders: Sequence[Folder]


def damage_in(checkpoint: Checkpoint, options: Options) -> list[str]:
    verdict = examine(checkpoint, options)
    return verdict.damage + verdict.unchecked


def examine(checkpoint: Checkpoint, options: Options, meter: Meter = lambda done, total: None) -> Verdict:
    """Where several of the checkpoint's folders have a file, each copy is checked."""
    source, verdict = checkpoint.source, Verdict()
    assert isinstance(source, NativeSource | ForeignSource)
    parts = [_Part(source, checkpoint.folders)]
    if isinstance(source, NativeSource):
        if len(checkpoint.folders) > 1:
            _sound_manifest(checkpoint.folders, verdict)
        parts += _supplements(source, checkpoint.folders, verdict)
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
        meter(min(done, total), total)

    for part, found in zip(parts, copies, strict=True):
        pieces = _pieces_by_file(part.source, verdict)
        for name, holders in found.items():
            verdict.files += len(holders)
            if not holders:
                where = part.folders[0] / name if len(part.folders) == 1 else name
                origin = part.source.files[name].origin
                verdict.damage.append(f"{where} is missing." + (f" It was written by {origin}." if origin else ""))
            for folder in holders:
                metered = cast(Folder, _MeteredFolder(folder, advance))
                try:
                    verdict.damage += _damage_in_file(part.source, metered, name, pieces[name], options)
                except OSError as error:
                    verdict.unchecked.append(explain(error))
    return verdict


def _holders(folders: Sequence[Folder], name: str) -> list[Folder]:
    def may_hold(folder: Folder) -> bool:
        try:
            return folder.size(name) is not None
        except OSError:
            return True  # opening it gives the reason

    return list(filter(may_hold, folders))


def _damage_in_file(
    source: NativeSource | ForeignSource,
    folder: Folder,
    name: str,
    pieces: list[tuple[StoredTensor, int]],
    options: Options,
) -> Iterator[str]:
    try:
        with closing(source.open(folder, name)) as file:
            for tensor, piece in pieces:
                try:
                    file.locate(tensor.address(piece), tensor.boxes[piece], tensor.dtype)
                except CheckpointError as error:
                    yield f"{error} (It should hold {tensor.name}.)"
            yield from file.damaged_blocks(options.chunk_bytes)
    except CheckpointError as error:
        yield str(error)


def _pieces_by_file(
    source: NativeSource | ForeignSource, verdict: Verdict
) -> defaultdict[str, list[tuple[StoredTensor, int]]]:
    """On the way, checks that each tensor's pieces cover it."""
    if isinstance(source, NativeSource):
        tensors = list(_all_versions(source))
        verdict.tensors += sum(entry.kind == "tensor" for entry in source.manifest.entries)
    else:
        tensors, unreadable = source.inventory()
        for error in unreadable:
            (verdict.damage if isinstance(error, Damaged) else verdict.unchecked).append(str(error))
        proper = [each for each in tensors if each.boxes and not isinstance(each.address(0), Enclosed)]
        verdict.tensors += len(proper)
        verdict.without_checksum += sum(not _has_crc(each) for each in proper)
    covered: dict[object, bool] = {}
    pieces: defaultdict[str, list[tuple[StoredTensor, int]]] = defaultdict(list)
    for tensor in tensors:
        key = (id(tensor.boxes), tensor.shape)
        if key not in covered:
            covered[key] = tiles(tensor.boxes, whole(tensor.shape))
        if not covered[key]:
            verdict.damage.append(f"The stored pieces of {tensor.name} overlap or leave a gap.")
        for piece, name in enumerate(tensor.files):
            pieces[name].append((tensor, piece))
    return pieces


def _has_crc(tensor: StoredTensor) -> bool:
    def is_checked(address: object) -> bool:
        if isinstance(address, Raw):
            return address.record is not None and bool(address.record.crc)
        return isinstance(address, Archived)

    return all(is_checked(tensor.address(piece)) for piece, box in enumerate(tensor.boxes) if box.volume)


def _all_versions(source: NativeSource) -> Iterator[StoredTensor]:
    for number, entry in enumerate(source.manifest.entries):
        for version in range(len(source.manifest.layouts[entry.layout]) if entry.kind in ("tensor", "blob") else 0):
            yield source.tensor(number, version)


def _supplements(main: NativeSource, folders: Sequence[Folder], verdict: Verdict) -> list[_Part]:
    """A rank without one may not have called the save, which is allowed. Other saves' supplements are ignored."""
    if (stamp := main.manifest.stamp) is None:
        return []
    children: defaultdict[int, list[Folder]] = defaultdict(list)
    for folder in folders:
        for name in filter(is_supplement, folder.folders()):
            if name == supplement_name(stamp, rank := int(name.rpartition("-")[2])):
                children[rank].append(folder.child(name))
    parts = []
    for rank, copies in sorted(children.items()):
        if (source := _sound_manifest(copies, verdict)) is not None:
            parts.append(_Part(source, copies))
        elif not _holders(copies, manifest.MANIFEST):
            verdict.damage.append(f"{copies[0] / manifest.MANIFEST} is missing, so rank {rank}'s own values are lost.")
    if absent := [rank for rank in range(1, main.world_size) if rank not in children]:
        verdict.notes.append(
            f"There are no per-rank values for {name_ranks(absent)}: they took no part in the save, or their folders "
            "are on another disk. A load gives them rank 0's."
        )
    return parts


def _sound_manifest(folders: Sequence[Folder], verdict: Verdict) -> NativeSource | None:
    """One of the folders' manifests. Each damaged copy is listed."""
    source = None
    for folder in folders:
        try:
            if (data := manifest.read_bytes(folder)) is not None:
                source = NativeSource(data, folder / manifest.MANIFEST)
        except (OSError, CheckpointError) as error:
            (verdict.damage if isinstance(error, Damaged) else verdict.unchecked).append(explain(error))
    return source


class _MeteredFolder:
    """Counts the bytes that a format reads, which is the only sign of progress within one large file."""

    def __init__(self, folder: Folder, advance: Callable[[int], None]) -> None:
        self._folder, self._advance = folder, advance

    def __getattr__(self, name: str) -> Any:
        return getattr(self._folder, name)

    def __truediv__(self, name: str) -> str:
        return self._folder / name

    def open(self, name: str) -> Reader:
        return _MeteredReader(self._folder.open(name), self._advance)


class _MeteredReader:
    def __init__(self, reader: Reader, advance: Callable[[int], None]) -> None:
        self._reader, self._advance = reader, advance

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._reader.read_into(buffer, offset)
        self._advance(len(buffer))

    def window(self, start: int, stop: int) -> Any:
        return self._reader.window(start, stop)

    def close(self) -> None:
        self._reader.close()
