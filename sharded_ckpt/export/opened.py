"""A checkpoint in any format, opened by one process to be looked at or converted."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch

from sharded_ckpt.errors import CheckpointError, some
from sharded_ckpt.export.side_by_side import node_folders
from sharded_ckpt.formats.foreign.source import ForeignSource
from sharded_ckpt.formats.native import NativeSource
from sharded_ckpt.formats.stored import StoredTensor, Want, stored_tensors
from sharded_ckpt.loading.aliases import with_aliases
from sharded_ckpt.loading.load import Load
from sharded_ckpt.loading.schedule import Schedule
from sharded_ckpt.loading.verify import Meter
from sharded_ckpt.memory import Scratch
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import Box, row_major_strides, split, whole
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.storage.paths import as_text, open_folder

# Another tool's pickled objects may come with tensors that are in memory already.
AnyTensor = StoredTensor | torch.Tensor

_WIDEST_ELEMENT = 8
_ALIGNMENT = 16


class Piece(NamedTuple):
    number: int  # of its tensor, among those asked for
    box: Box
    data: torch.Tensor


def size_of(tensor: AnyTensor) -> int:
    return prod(tensor.shape) * tensor.dtype.itemsize


class Opened:
    def __init__(self, path: str, options: Options) -> None:
        self.path, self.options = as_text(path), options
        self._team = Team(f"read {path}", (0,), options.timeout)
        self._team.progress.close()  # it would start again with each batch
        nodes = node_folders(open_folder(self.path, options.storage_options))
        self._load = Load(self._team, nodes[0].path if nodes else self.path, options)
        self.checkpoint = self._load.checkpoint
        if nodes:
            self.checkpoint.path, self.checkpoint.folders = self.path, nodes
        assert isinstance(self.checkpoint.source, NativeSource | ForeignSource)
        self.source = self.checkpoint.source
        self.kind = self.source.kind if isinstance(self.source, ForeignSource) else "a sharded-ckpt folder"
        self.size = sum(facts.size or 0 for facts in self.source.files.values())

    def tree(self, entries: Collection[Any] | None = None) -> dict[Any, Any]:
        """As `read` gives it, with the tensors unread. Entries that are not there are left out."""
        tree = self._load.tree(self._team, entries, as_saved=False)
        if entries is None:
            return tree
        return {key: value for key, value in with_aliases(tree, entries).items() if key in entries}

    def select(self, names: Sequence[str]) -> dict[Any, Any]:
        """Entries by name, or parts of them such as `state.model`. With no names, all of them."""
        if not names:
            return self.tree()
        stored = {str(key): key for key in self.source.entries()}
        tree = self.tree([stored.get(key, key) for name in names for key in (name, name.partition(".")[0])])
        return {name: self._part(tree, name, name) for name in names}

    def _part(self, tree: Any, rest: str, name: str) -> Any:
        items = tree.items() if isinstance(tree, Mapping) else enumerate(tree) if isinstance(tree, list | tuple) else ()
        children = {str(key): child for key, child in items}
        if rest in children:
            return children[rest]
        for key, child in children.items():
            if rest.startswith(f"{key}."):
                return self._part(child, rest.removeprefix(f"{key}."), name)
        there = map(str, self.source.entries()) if rest == name else (name.removesuffix(rest) + key for key in children)
        raise CheckpointError(f"{self.path} has no entry {name!r}. Choose among: {some(there, 16) or 'none'}.")

    def per_rank_notes(self, tree: Any) -> list[str]:
        """A sentence on the parts of this tree that stand for every rank's, if there are any."""
        names = [each.name for each in stored_tensors(tree) if each.per_rank]
        if isinstance(self.source, NativeSource):
            record = self.source.manifest
            counts = Counter(each.path for each in record.entries if each.kind in ("value", "blob"))
            for each in record.entries:
                varies = counts[each.path] > 1 or len(record.layouts[each.layout]) > 1
                if varies and each.kind != "tensor" and each.path[0] in tree:
                    names.append(str(each.path[0]))
            if record.stamp is not None and record.world_size > 1:
                names.append("buffers, random streams and loader positions")
        elif "random" in tree and (self.source.world_size or 1) > 1:
            names.append("random")
        listed = some(dict.fromkeys(names))
        return [f"Each rank that saved {self.path} had its own {listed}. Only rank 0's are used."] if names else []

    def lacking(self, names: Collection[str]) -> list[str]:
        """Those of the checkpoint's files that no folder has at their full size."""

        def is_there(name: str) -> bool:
            expected = self.source.files[name].size
            sizes = (folder.size(name) for folder in self.checkpoint.folders)
            return any(size is not None and expected in (None, size) for size in sizes)

        return [name for name in names if not is_there(name)]

    def pieces(self, tensors: Sequence[AnyTensor], meter: Meter) -> Iterator[Piece]:
        """The tensors' values in row-major order. A piece is valid until the next is asked for.

        Where the cuts fall depends only on the shapes and the budget, so two checkpoints' pieces pair up.
        """
        needed = {name: None for each in tensors if isinstance(each, StoredTensor) for name in each.files}
        if lacking := self.lacking(needed):
            raise CheckpointError(
                f"{len(lacking)} of the files of {self.path} are missing or cut short: {some(lacking)}. If it was "
                "saved on node-local disks, copy every node's folder to one place. Otherwise restore them from a copy."
            )
        room = max(4096, self.options.memory_budget // 4)
        done, total, scratch = 0, sum(map(size_of, tensors)), Scratch()
        for batch in _batches(tensors, room):
            buffer = scratch.take(batch[-1][3])
            wants, ready = [], []
            for number, box, start, stop in batch:
                tensor = tensors[number]
                data = buffer[start:stop].view(tensor.dtype).view(box.size)
                if isinstance(tensor, StoredTensor):
                    wants.append(Want(tensor, box, data))
                else:
                    data.copy_(tensor.detach()[box.slices()])
                ready.append(Piece(number, box, data))
            Schedule(self._team, self.checkpoint, self.options, wants).run()
            yield from ready
            done += sum(piece.data.nbytes for piece in ready)
            meter(done, total)


def _batches(tensors: Sequence[AnyTensor], room: int) -> Iterator[list[tuple[int, Box, int, int]]]:
    """Boxes that fit a buffer together: each with its tensor's number, and its first and last byte in the buffer."""
    batch: list[tuple[int, Box, int, int]] = []
    start = 0
    for number, tensor in enumerate(tensors):
        shape = tuple(tensor.shape)
        for box in split(whole(shape), row_major_strides(shape), room // _WIDEST_ELEMENT) if prod(shape) else ():
            size = box.volume * tensor.dtype.itemsize
            if batch and start + size > room:
                yield batch
                batch, start = [], 0
            batch.append((number, box, start, start + size))
            start += -(-size // _ALIGNMENT) * _ALIGNMENT
    if batch:
        yield batch
