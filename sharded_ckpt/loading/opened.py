"""A checkpoint in any format, opened to be looked at or converted, and not loaded into live objects."""

import dataclasses
import functools
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress
from math import prod
from typing import Any

from sharded_ckpt.adapters.load_plan import LoadPlan
from sharded_ckpt.adapters.quantised.loading import fill_decoded, is_decodable, rebuilt
from sharded_ckpt.adapters.quantised.pieces import pieces_of, shape_and_dtype
from sharded_ckpt.errors import CheckpointDamagedError, CheckpointError, some
from sharded_ckpt.formats.base import TreeRequest
from sharded_ckpt.formats.contents import Piece
from sharded_ckpt.formats.foreign import safetensors_file
from sharded_ckpt.formats.foreign.spans import Span
from sharded_ckpt.formats.native.source import NativeSource
from sharded_ckpt.formats.safetensors_header import MAX_HEADER_BYTES
from sharded_ckpt.loading.aliases import with_aliases
from sharded_ckpt.loading.load import Load
from sharded_ckpt.loading.schedule import Schedule, read_whole
from sharded_ckpt.loading.side_by_side import node_folders
from sharded_ckpt.loading.supplements import Supplemented
from sharded_ckpt.memory import ScratchBuffer
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import Box, KeyPath, dotted, row_major_strides, split, whole
from sharded_ckpt.ranks.team import Team
from sharded_ckpt.reporting import Progress
from sharded_ckpt.state.shards import Shards
from sharded_ckpt.state.steps import Step, find_step
from sharded_ckpt.state.stored import AnyTensor, StoredTensor, Want, size_of, stored_tensors
from sharded_ckpt.state.tree import children, is_stored_quantised, walk, with_nodes
from sharded_ckpt.storage.base import Folder
from sharded_ckpt.storage.paths import as_text, open_folder

_WIDEST_ELEMENT = 8
_ALIGNMENT = 16


class OpenCheckpoint:
    def __init__(self, team: Team, path: str, options: Options, nodes: Sequence[Folder] = ()) -> None:
        self.path, self.options, self._team = path, options, team
        self._load = Load(team, nodes[0].path if nodes else path, options)
        self.checkpoint = self._load.checkpoint
        if nodes:
            self.checkpoint.path, self.checkpoint.folders = path, nodes
        self.source = self.checkpoint.source
        self.saved_at = self.source.manifest.order if isinstance(self.source, NativeSource) else 0
        self.size = sum(facts.size or 0 for facts in self.source.files.values())

    def step(self) -> Step | None:
        """None if the checkpoint does not say, or the part that does cannot be read."""
        if self.source.step is not None:
            return Step(self.source.step, "manifest")

        @functools.cache
        def entry(key: str) -> Any:
            with suppress(CheckpointError):
                return self.tree([key]).get(key)

        def item(tensor: AnyTensor) -> Any:
            with suppress(CheckpointError):
                return next(self.pieces([tensor])).data.item()

        ours_from_accelerate = {"random", "step", "iteration"} <= set(self.source.entries())
        with warnings.catch_warnings(action="ignore"):
            return find_step(entry, item, from_accelerate=ours_from_accelerate or "Accelerate" in self.source.kind)

    def files_beside(self, pattern: str) -> dict[str, bytes]:
        """The contents of the small files in the checkpoint's folder whose names match."""
        places = {name: folder for folder in reversed(self.checkpoint.folders) for name in folder.files()}
        if isinstance(self.source, NativeSource):  # such as the configs of adapters, in their subfolders
            below = (name for name in self.source.manifest.companions if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name))
            places |= {name: each for name in below for each in self.checkpoint.folders if each.size(name) is not None}
        return {name: each.read(name, 2**30) or b"" for name, each in places.items() if re.fullmatch(pattern, name)}

    def tree(self, entries: Collection[Any] | None = None) -> dict[Any, Any]:
        """As `read` gives it, with the tensors unread. Entries that are not there are left out."""
        tree = self._load.tree(self._team, entries, as_saved=False)
        if entries is None:
            return tree
        return {key: value for key, value in with_aliases(tree, entries).items() if key in entries}

    def trees_of_ranks(self, entries: Collection[Any]) -> Iterator[dict[Any, Any]]:
        """The plain values that each rank would get at the saved world size."""
        for rank in range(size := self.source.world_size or 1):
            source = self.source
            if isinstance(source, NativeSource) and source.manifest.stamp is not None:
                source = Supplemented(self._team, self.checkpoint, source, rank)
            checkpoint = dataclasses.replace(self.checkpoint, source=source)
            whole = functools.partial(read_whole, self._team, checkpoint, self.options)
            yield source.tree(TreeRequest(entries, rank, size, self.options.weights_only, whole))

    def stock_weights(self) -> dict[str, dict[str, StoredTensor]]:
        """The tensors in each safetensors file that our save wrote for the host, under the host's names."""
        source, found = self.source, {}
        if isinstance(source, NativeSource):
            for name, record in zip(source.stock_names, source.manifest.stock_files, strict=True):
                folder = next((each for each in self.checkpoint.folders if each.size(name) is not None), None)
                if record.name.endswith(".safetensors") and folder is not None:
                    with closing(source.open(folder, name)) as file:
                        header = Span(
                            file.window(0, min(record.size, MAX_HEADER_BYTES + 8)), name, folder / name, record.size
                        )
                        found[record.name] = safetensors_file.parse(header).tensors
        return found

    def select(self, names: Sequence[str]) -> dict[Any, Any]:
        """Entries by name, or parts of them such as `state.model`. With no names, all of them."""
        if not names:
            return self.tree()
        stored = {str(key): key for key in self.source.entries()}
        tree = self.tree([stored.get(key, key) for name in names for key in (name, name.partition(".")[0])])
        return {name: self._part(tree, name, name) for name in names}

    def _part(self, tree: Any, rest: str, name: str) -> Any:
        below = {str(key): child for key, child in children(tree)}
        if rest in below:
            return below[rest]
        for key, child in below.items():
            if rest.startswith(f"{key}."):
                return self._part(child, rest.removeprefix(f"{key}."), name)
        there = map(str, self.source.entries()) if rest == name else (name.removesuffix(rest) + key for key in below)
        raise CheckpointError(f"{self.path} has no entry {name!r}. Choose among: {some(there, 16) or 'none'}.")

    def with_quantised_whole(self, tree: dict[Any, Any], *, decoded: bool) -> dict[Any, Any]:
        """No other format has our pieces. One piece is read as its class, and several are decoded on demand."""
        plan, found = self._load.new_plan(self._team), dict[KeyPath, AnyTensor]()
        for path, node in walk(tree, is_stored_quantised):
            if is_decodable(node) and (decoded or len(pieces_of(node)) > 1):
                (shape, dtype), files = (
                    shape_and_dtype(node),
                    [name for each in stored_tensors(node) for name in each.files],
                )
                found[path] = StoredTensor(dotted(path), dtype, shape, (), files, "", decoded_from=node)
            elif not decoded:
                found[path] = rebuilt(plan, path, node)
        if plan.wants:
            self._load.carry_out(self._team, plan, live=False)
        return with_nodes(tree, found) if found else tree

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
        """Those of the checkpoint's files that no rank finds at their full size."""
        folders = self.checkpoint.folders
        looks = self._team.first_on_disk(folders[0].identity() if folders else None)

        def is_in(folder: Folder, name: str) -> bool:
            self._team.advance()
            return (size := folder.size(name)) is not None and self.source.files[name].size in (None, size)

        present = set()
        for folder in folders if looks else ():
            listed = set(folder.files())  # a node's own disk has few of them
            present |= {name for name in names if (name in listed or "/" in name) and is_in(folder, name)}
        return self._team.decide(present, lambda each: sorted(set(names).difference(*each)))

    def pieces(self, tensors: Sequence[AnyTensor], progress: Progress | None = None) -> Iterator[Piece]:
        """The tensors' values in row-major order. A piece is valid until the next is asked for.

        Where the cuts fall depends only on the shapes and the budget, so two checkpoints' pieces pair up.
        """
        needed = {name: None for each in tensors if isinstance(each, StoredTensor) for name in each.files}
        if lacking := self.lacking(needed):
            raise CheckpointDamagedError(
                f"{len(lacking)} of the files of {self.path} are missing or cut short: {some(lacking)}. If it was "
                "saved on node-local disks, copy every node's folder to one place. Otherwise restore them from a copy."
            )
        room = max(4096, self.options.memory_budget // 4)
        done, total, scratch = 0, sum(map(size_of, tensors)), ScratchBuffer()
        for batch in _batches(tensors, room):
            buffer = scratch.take(batch[-1][3])
            plan, ready = LoadPlan(), []
            for number, box, start, stop in batch:
                tensor = tensors[number]
                data = buffer[start:stop].view(tensor.dtype).view(box.size)
                if isinstance(tensor, StoredTensor) and tensor.decoded_from is not None:
                    shards = Shards(tensor.shape, tensor.dtype, (box,), (data,), ())
                    fill_decoded(plan, (tensor.name,), shards, tensor.decoded_from)
                elif isinstance(tensor, StoredTensor):
                    plan.wants.append(Want(tensor, box, data))
                else:
                    data.copy_(tensor.detach()[box.slices()])
                ready.append(Piece(number, box, data))
            Schedule(self._team, self.checkpoint, self.options, plan.wants).run()
            for decode in plan.after:
                decode()
            yield from ready
            done += sum(piece.data.nbytes for piece in ready)
            if progress is not None:
                progress.show(done, total)


def open_in_one_process(path: str, options: Options) -> OpenCheckpoint:
    """The path may also be a folder that holds the node folders of one save."""
    team = Team(f"read {path}", (0,), options.timeout)
    team.progress.close()  # it would start again with each batch
    path = as_text(path)
    return OpenCheckpoint(team, path, options, node_folders(open_folder(path, options.storage_options)))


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
