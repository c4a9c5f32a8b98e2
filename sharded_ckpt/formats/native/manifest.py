"""`sharded_ckpt.json`: its schema, its encoding and its checks. See docs/format.md."""

import math
import operator
import re
from collections import Counter
from contextlib import suppress
from typing import Annotated, Literal

import msgspec
import xxhash

from sharded_ckpt.errors import CheckpointDamagedError, CheckpointError
from sharded_ckpt.formats.native.file_names import PREFIX, data_file_name
from sharded_ckpt.memory import DTYPES
from sharded_ckpt.planning.boxes import dotted
from sharded_ckpt.state.tree import MAX_TREE_DEPTH
from sharded_ckpt.storage.base import Folder

MANIFEST = "sharded_ckpt.json"
FORMAT_VERSION = 2
STOCK_FILES = "stock_files"
KNOWN_FEATURES = frozenset({STOCK_FILES})

MAX_MANIFEST_BYTES = 2**28
MAX_DIMENSIONS = 64

_SEAL = b',"checksum":"%s"}\n'
_SEAL_LENGTH = len(_SEAL % bytes(16))
_HEAD = re.compile(rb'\{"format_version":[0-9]+,"save_id":"([0-9a-f]{16})","order":([0-9]{1,19}),')

_LIKENESS = operator.attrgetter("kind", "layout", "dtype", "shape", "kept")
_MAX_GROWTH, _FREE_BYTES = 64, 2**28  # views let a stock file describe more than it holds

NO_VALUE = msgspec.Raw()

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Counts = Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_DIMENSIONS)]
Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
Kind = Literal["tensor", "tie", "value", "blob", "dict", "ordered", "list", "tuple", "container", "union", "module"]


class NewerFormatError(CheckpointError):
    pass


class File(msgspec.Struct, omit_defaults=True, gc=False):
    name: str
    rank: Count
    host: str
    size: Count
    block_size: Annotated[int, msgspec.Meta(ge=4096, le=2**26)]
    checksum: Digest  # of the file's table of block checksums
    kept: bool = False  # it holds the rank's boxes of the entries that are marked so


class ManifestVersion(msgspec.Struct, array_like=True, gc=False):
    ranks: tuple[tuple[Count, Count], ...]
    boxes: tuple[tuple[Count, Counts, Counts], ...]  # writer, offset, size


class StockRecord(msgspec.Struct, gc=False):
    """A file that stock tools open, or the one that holds what those lack."""

    name: str  # empty if it is the checkpoint itself, and holds this manifest after its first `size` bytes
    size: Count
    block_size: Annotated[int, msgspec.Meta(ge=4096, le=2**26)]
    checksums: bytes
    mark_start: Count  # where it has the save's ID


class Place(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """Where a box of an entry lies in a stock file. By default it is the whole tensor, in row-major order."""

    version: Count
    file: Count
    start: Count
    strides: Counts | None = None
    offset: Counts | None = None
    size: Counts | None = None


class PickledPlace(msgspec.Struct, array_like=True, gc=False):
    """Where a plain value is in the pickle of a stock file."""

    version: Count
    file: Count
    path: Annotated[tuple[str | int, ...], msgspec.Meta(max_length=MAX_TREE_DEPTH)]


class Entry(msgspec.Struct, omit_defaults=True, gc=False):
    path: Annotated[tuple[str | int, ...], msgspec.Meta(min_length=1, max_length=MAX_TREE_DEPTH)]
    kind: Kind
    layout: Count
    dtype: str | None = None
    shape: Counts | None = None
    value: msgspec.Raw = NO_VALUE
    kept: bool = False  # it had not changed since the save before
    # The versions that these name are in stock files, and not in their writers' data files.
    places: tuple[Place, ...] = ()
    pickled: PickledPlace | None = None


class Manifest(msgspec.Struct, omit_defaults=True):
    format_version: int
    save_id: Digest
    order: Count
    requires: list[str]
    world_size: Annotated[int, msgspec.Meta(ge=1, le=2**24)]
    files: list[File]
    layouts: list[Annotated[tuple[ManifestVersion, ...], msgspec.Meta(min_length=1)]]
    entries: list[Entry]
    stamp: Digest | None = None  # set if rank 0 saved alone, and the other ranks may have added supplements
    step: Count | None = None
    producer: str | None = None
    by_name: list[str] = []  # optimizers whose state the supplements add to, parameter by parameter
    companions: list[str] = []  # files that a host or its hooks wrote beside ours as part of this save
    stock_files: list[StockRecord] = []
    portable: bool = False  # the stock files are a whole checkpoint of the host's
    non_finite: Count = 0  # NaNs and infinities among its values, if a rotation had them counted
    devices: dict[str, str] = {}  # of each top-level entry's first tensor, unless on the CPU or weights are sharded


class _Preamble(msgspec.Struct):
    """The fields that every future version keeps."""

    format_version: int
    requires: list[str] = []


def encode(manifest: Manifest) -> bytes:
    body = msgspec.json.encode(manifest)[:-1]
    if len(body) + _SEAL_LENGTH > MAX_MANIFEST_BYTES:
        raise CheckpointError(
            f"its manifest would be larger than {MAX_MANIFEST_BYTES} bytes, and could not be loaded. "
            "Stack small tensors, and values that differ between ranks, into larger tensors."
        )
    return body + _SEAL % xxhash.xxh3_64_hexdigest(body).encode()


def decode(data: bytes, where: str) -> Manifest:
    """Parse and check a manifest. The version comes first, since a newer one may be sealed differently."""
    try:
        preamble = msgspec.json.decode(data, type=_Preamble)
        unknown = sorted(set(preamble.requires) - KNOWN_FEATURES)
        if preamble.format_version > FORMAT_VERSION or unknown:
            needs = f"the features {unknown}" if unknown else f"format version {preamble.format_version}"
            raise NewerFormatError(
                f"{where} was written by a newer sharded-ckpt: it needs {needs}, and this one reads format versions up "
                f"to {FORMAT_VERSION}. Upgrade with `pip install --upgrade sharded-ckpt`."
            )
        _check_seal(data)
        manifest = msgspec.json.decode(data, type=Manifest)
        _check_contents(manifest)
    except (ValueError, RecursionError) as error:
        raise damaged(where, str(error)) from error
    return manifest


def require_readable(data: bytes) -> None:
    try:
        _check_contents(msgspec.json.decode(data, type=Manifest))
    except ValueError as error:
        raise CheckpointError(f"its manifest could not be read back ({error}). Leave that value out.") from error


class _FileList(msgspec.Struct):
    save_id: Digest
    files: list[File]


def read_files(folder: Folder) -> list[File]:
    """Only the data files, which is much quicker. None are listed if the manifest is not a sound one of our version."""
    with suppress(OSError, CheckpointError, ValueError, RecursionError):
        if msgspec.json.decode(data := read_bytes(folder) or b"", type=_Preamble) == _Preamble(FORMAT_VERSION):
            _check_seal(data)
            listed = msgspec.json.decode(data, type=_FileList)
            _check_names(listed.files, listed.save_id)
            return listed.files
    return []


def damaged(where: str, cause: str) -> CheckpointDamagedError:
    return CheckpointDamagedError(f"{where} is damaged: {cause}. Restore it from a copy, or use an earlier checkpoint.")


def read_bytes(folder: Folder) -> bytes | None:
    if len((data := folder.read(MANIFEST, MAX_MANIFEST_BYTES + 1)) or b"") > MAX_MANIFEST_BYTES:
        raise damaged(folder / MANIFEST, f"it is larger than {MAX_MANIFEST_BYTES} bytes")
    return data


def read_if_sound(folder: Folder) -> Manifest | None:
    """None if it is absent or damaged. One of a newer format is an error, since we would misjudge its files."""
    with suppress(OSError, CheckpointDamagedError):
        return decode(read_bytes(folder) or b"", folder / MANIFEST)
    return None


def peek(folder: Folder) -> tuple[int, str] | None:
    """A checkpoint's order and save ID from the first bytes of its manifest, unverified; None if it has none."""
    match = _HEAD.match(folder.read(MANIFEST, 128) or b"")
    return (int(match[2]), match[1].decode()) if match else None


def _check_seal(data: bytes) -> None:
    if data[-_SEAL_LENGTH:] != _SEAL % xxhash.xxh3_64_hexdigest(memoryview(data)[:-_SEAL_LENGTH]).encode():
        raise ValueError("its checksum does not match")


def _check_names(files: list[File], save_id: str) -> None:
    for file in files:
        if file.name != data_file_name(save_id, file.rank, file.kept):
            raise ValueError(f"{file.name!r} is not the name of one of its data files")
    if len({file.name for file in files}) < len(files):
        raise ValueError("it lists a file twice")


def _check_contents(manifest: Manifest) -> None:
    """No tensor is larger than its boxes, nor they than their files, so a load allocates no more than is stored."""
    if manifest.format_version < 1:
        raise ValueError(f"there is no format version {manifest.format_version}")
    _check_names(manifest.files, manifest.save_id)
    files = {(file.rank, file.kept): file for file in manifest.files}
    boxes_of = [[box for version in layout for box in version.boxes] for layout in manifest.layouts]
    dimensions = [{len(counts) for _, offset, size in boxes for counts in (offset, size)} for boxes in boxes_of]
    volumes = [{sum(math.prod(size) for _, _, size in each.boxes) for each in layout} for layout in manifest.layouts]
    bytes_per_element: Counter[tuple[int, bool]] = Counter()
    # Most entries are like many others, and are checked once.
    for likeness, count in Counter(map(_LIKENESS, manifest.entries)).items():
        kind, layout, dtype, shape, kept = likeness
        if layout >= len(manifest.layouts):
            raise ValueError(f"{_first_like(manifest, likeness)} refers to a layout that it does not list")
        if kind not in ("tensor", "blob"):
            continue
        if dtype is None or shape is None or dimensions[layout] - {len(shape)}:
            raise ValueError(f"{_first_like(manifest, likeness)} has no dtype, or a shape that does not fit its boxes")
        if volumes[layout] != {math.prod(shape)}:
            raise ValueError(f"the stored pieces of {_first_like(manifest, likeness)} overlap or leave a gap")
        bytes_per_element[layout, kept] += count * (DTYPES[dtype].itemsize if dtype in DTYPES else 1)
    claimed: Counter[tuple[int, bool]] = Counter()
    for (layout, kept), weight in bytes_per_element.items():
        for writer, _, size in boxes_of[layout]:
            claimed[writer, kept] += weight * math.prod(size)
    claimed -= _check_stock_files(manifest)
    for key, size_of_boxes in claimed.items():
        if key not in files:
            raise ValueError("a box lies in a file that it does not list")
        if size_of_boxes > files[key].size:
            raise ValueError(f"its tensors are larger than their file, {files[key].name}")


def _check_stock_files(manifest: Manifest) -> Counter[tuple[int, bool]]:
    """Returns the bytes that each data file is spared."""
    for file in manifest.stock_files:
        is_inside = {"", ".", ".."}.isdisjoint(re.split(r"[/\\]", file.name)) and not re.search("\0|::", file.name)
        if not (is_inside or (not file.name and len(manifest.stock_files) == 1)) or file.name.startswith(
            (PREFIX, MANIFEST)
        ):
            raise ValueError(f"{file.name!r} is not the name of a file of its own")
        if len(file.checksums) != -(-file.size // file.block_size) * 8:
            raise ValueError(f"the checksums of {file.name!r} do not fit its size")
    spared: Counter[tuple[int, bool]] = Counter()
    for entry in (each for each in manifest.entries if each.places or each.pickled):
        layout, shape = manifest.layouts[entry.layout], entry.shape or ()
        places: list[Place | PickledPlace] = [*entry.places, *([entry.pickled] if entry.pickled else [])]
        if entry.kind != "blob" and (entry.pickled or entry.kind != "tensor"):
            raise ValueError(f"{dotted(entry.path)} has no data to place")
        if any(each.version >= len(layout) or each.file >= len(manifest.stock_files) for each in places):
            raise ValueError(f"{dotted(entry.path)} refers to a version or a file that it does not list")
        if any(
            counts is not None and len(counts) != len(shape)
            for each in entry.places
            for counts in (each.strides, each.offset, each.size)
        ):
            raise ValueError(f"a place of {dotted(entry.path)} does not fit its shape")
        itemsize = DTYPES[entry.dtype].itemsize if entry.dtype in DTYPES else 1
        for version in {each.version for each in places}:
            for writer, _, size in layout[version].boxes:
                spared[writer, entry.kept] += itemsize * math.prod(size)
    if spared.total() > _FREE_BYTES + _MAX_GROWTH * sum(file.size for file in manifest.stock_files):
        raise ValueError("its tensors are far larger than its files")
    return spared


def _first_like(manifest: Manifest, likeness: object) -> str:
    return dotted(next(entry.path for entry in manifest.entries if _LIKENESS(entry) == likeness))
