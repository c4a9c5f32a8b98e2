"""Checks every checksum that a checkpoint has, and that every tensor is covered, within the memory budget."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing

from sharded_ckpt.errors import CheckpointError, explain
from sharded_ckpt.formats.foreign.source import ForeignSource
from sharded_ckpt.formats.native import NativeSource
from sharded_ckpt.formats.stored import StoredTensor
from sharded_ckpt.loading.finding import Checkpoint
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import tiles, whole


def damage_in(checkpoint: Checkpoint, options: Options) -> list[str]:
    """A sentence for each thing that is wrong."""
    source, folder = checkpoint.source, checkpoint.folders[0]
    assert isinstance(source, NativeSource | ForeignSource)
    tensors, damage = (list(_all_versions(source)), []) if isinstance(source, NativeSource) else source.inventory()
    covered: dict[object, bool] = {}
    pieces: defaultdict[str, list[tuple[StoredTensor, int]]] = defaultdict(list)
    for tensor in tensors:
        key = (id(tensor.boxes), tensor.shape)
        if key not in covered:
            covered[key] = tiles(tensor.boxes, whole(tensor.shape))
        if not covered[key]:
            damage.append(f"The stored pieces of {tensor.name} overlap or leave a gap.")
        for piece, name in enumerate(tensor.files):
            pieces[name].append((tensor, piece))
    for name, facts in source.files.items():
        if folder.size(name) is None:
            damage.append(f"{folder / name} is missing. It was written by {facts.origin}.")
            continue
        try:
            with closing(source.open(folder, name)) as file:
                for tensor, piece in pieces[name]:
                    file.locate(tensor.address(piece), tensor.boxes[piece], tensor.dtype)
                damage += file.damaged_blocks(options.chunk_bytes)
        except (OSError, CheckpointError) as error:
            damage.append(explain(error))
    return damage


def _all_versions(source: NativeSource) -> Iterator[StoredTensor]:
    for number, entry in enumerate(source.manifest.entries):
        for version in range(len(source.manifest.layouts[entry.layout]) if entry.kind in ("tensor", "blob") else 0):
            yield source.tensor(number, version)
