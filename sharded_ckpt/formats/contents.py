"""What a format is asked to lay out: the chosen entries, under their new names and in their new dtype."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, cast

import torch

from sharded_ckpt.errors import CheckpointError, some
from sharded_ckpt.formats.base import OutputFile, Source
from sharded_ckpt.formats.foreign import names
from sharded_ckpt.formats.stock_file import Slice, StockFile, Stretch
from sharded_ckpt.memory import bytes_of
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import Box
from sharded_ckpt.reporting import Progress, warn
from sharded_ckpt.state.steps import Step
from sharded_ckpt.state.stored import AnyTensor, StoredTensor, is_tensor, stored_tensors
from sharded_ckpt.state.tree import is_optimizer


class Piece(NamedTuple):
    number: int  # of its tensor, among those asked for
    box: Box
    data: torch.Tensor


class Origin(Protocol):
    """Where the contents come from. `OpenCheckpoint` describes each member."""

    path: str
    options: Options
    source: Source

    def tree(self, entries: Collection[Any] | None = None) -> dict[Any, Any]: ...
    def select(self, names: Sequence[str]) -> dict[Any, Any]: ...
    def trees_of_ranks(self, entries: Collection[Any]) -> Iterator[dict[Any, Any]]: ...
    def stock_weights(self) -> dict[str, dict[str, StoredTensor]]: ...
    def step(self) -> Step | None: ...
    def per_rank_notes(self, tree: Any) -> list[str]: ...
    def with_quantised_whole(self, tree: dict[Any, Any], *, decoded: bool) -> dict[Any, Any]: ...
    def files_beside(self, pattern: str) -> dict[str, bytes]: ...
    def pieces(self, tensors: Sequence[AnyTensor], progress: Progress | None = None) -> Iterator[Piece]: ...


@dataclass
class Contents:
    origin: Origin
    name: str  # of the file or folder to be written
    entries: Sequence[str]
    dtype: torch.dtype | None
    rename: Mapping[str, str]
    shard_bytes: int
    progress: Progress
    _cast: dict[int, AnyTensor] = field(default_factory=dict)  # the tensors that `dtype` applies to, by id

    def tree(self) -> dict[Any, Any]:
        return self.prepared(self.origin.select(self.entries))

    def weights(self) -> dict[str, AnyTensor]:
        """One module's tensors by name."""
        if len(self.entries) > 1:
            raise CheckpointError("This format holds one model's weights. Pass --entry once.")
        chosen = self.origin.select(self.entries) if self.entries else self._the_model()
        ((entry, weights),) = self.prepared(chosen, keeps_classes=False).items()
        if not isinstance(weights, Mapping) or not any(map(is_tensor, weights.values())):
            raise CheckpointError(
                f"{entry} is not a model's weights, which is all that this format holds. Export it as .pt, or choose "
                "another --entry."
            )
        if left_out := [str(name) for name, each in weights.items() if not is_tensor(each)]:
            warn(f"This format holds only tensors, so it leaves out {some(left_out)}. A .pt export keeps them.")
        return {str(name): each for name, each in weights.items() if is_tensor(each)}

    def _the_model(self) -> dict[Any, Any]:
        if found := self.origin.tree(["model"]):
            return found
        tree = self.origin.tree()
        if names.is_weights(tree):
            return {"model": tree}
        modules = {key: value for key, value in tree.items() if names.is_weights(value)}
        if len(modules) != 1:
            raise CheckpointError(
                f"{self.origin.path} has no entry called model. Name the weights with --entry, from: "
                f"{some(map(str, modules or tree), 16)}."
            )
        return modules

    def prepared(self, tree: dict[Any, Any], *, keeps_classes: bool = True) -> dict[Any, Any]:
        for note in self.origin.per_rank_notes(tree):
            warn(note)
        tree = self.origin.with_quantised_whole(tree, decoded=not keeps_classes)
        if self.dtype is not None:
            self._choose_casts(tree)
        return names.with_prefixes_renamed(tree, self.rename)

    def _choose_casts(self, tree: dict[Any, Any]) -> None:
        """Optimizers and lone scalars are spared: 16 bits would round a step count, and flush small moments to zero."""
        tensors = [each for each in stored_tensors(tree) if each.shape]
        spared: set[StoredTensor] = set()
        for entry in names.entries_within(tree):
            if is_optimizer(entry):
                spared.update(stored_tensors(entry))
            else:
                tensors += filter(is_tensor, entry.values())
        floats = (each for each in tensors if each.dtype.is_floating_point and each.dtype.itemsize > 1)
        self._cast = {id(each): each for each in floats if each not in spared}
        if not self._cast:
            warn("--dtype changed nothing: it applies to floating-point weights, and not to optimizer state.")

    def dtype_of(self, tensor: AnyTensor) -> torch.dtype:
        return self.dtype if self.dtype is not None and id(tensor) in self._cast else tensor.dtype

    def size_of(self, tensor: AnyTensor) -> int:
        return torch.Size(tensor.shape).numel() * self.dtype_of(tensor).itemsize

    def pieces(self, tensors: Sequence[AnyTensor]) -> Iterator[Piece]:
        overflowed: dict[str, None] = {}
        for piece in self.origin.pieces(tensors, self.progress):
            tensor = tensors[piece.number]
            data = piece.data.to(self.dtype_of(tensor))
            if data is not piece.data and _infinities(data) > 0 and _infinities(data) > _infinities(piece.data):
                overflowed[getattr(tensor, "name", "a tensor")] = None
            yield piece._replace(data=data)
        if overflowed:
            warn(f"Values in {some(overflowed)} are too large for {self.dtype}, and became infinite.")

    def filled(self, files: Sequence[StockFile]) -> Iterator[OutputFile]:
        """Files whose stretches are whole tensors, with the means to read those."""
        slices = (cast(Slice, stretch.content) for file in files for stretch in file.stretches)
        pieces = self.pieces([each.source for each in slices])

        def bytes_in(stretch: Stretch) -> Iterator[memoryview]:
            left = cast(Slice, stretch.content).box.volume
            while left:
                yield bytes_of((piece := next(pieces)).data)
                left -= piece.box.volume

        for file in files:
            yield OutputFile(file.name, functools.partial(file.fill, bytes_of=bytes_in))
        next(pieces, None)  # lets it report what the casts changed


def _infinities(data: torch.Tensor) -> int:
    low, high = data.aminmax()
    return 0 if low.isfinite() and high.isfinite() else int(data.isinf().count_nonzero())
