"""Everything that a load will do, gathered and checked before any of it is done."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

import torch

from sharded_ckpt.adapters.tensors import Ties, is_dense, shards_of
from sharded_ckpt.errors import CheckpointError, CheckpointMismatchError
from sharded_ckpt.memory import copy_values, prefer_huge_pages
from sharded_ckpt.planning.boxes import KeyPath, dotted, whole
from sharded_ckpt.state.shards import Shards, StandIn
from sharded_ckpt.state.stored import AnyTensor, StoredTensor, Want, map_stored
from sharded_ckpt.state.tree import with_prefix_renamed

_P = ParamSpec("_P")
_R = TypeVar("_R")


def is_saved_tensor(value: object) -> bool:
    return isinstance(value, StoredTensor) or is_dense(value)


def for_training(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Leave a caller's inference mode, where new tensors could never be trained and a DTensor cannot be detached."""

    @functools.wraps(function)
    def outside_inference_mode(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not torch.is_inference_mode_enabled():
            return function(*args, **kwargs)
        with torch.inference_mode(False), torch.no_grad():
            return function(*args, **kwargs)

    return outside_inference_mode


@dataclass
class Findings:
    """Where the checkpoint and one rank's live state differ."""

    missing: list[str] = field(default_factory=list)
    # By top-level entry. A name counts only if it is unexpected on every rank that loads the entry.
    unexpected: defaultdict[Hashable, list[str]] = field(default_factory=lambda: defaultdict(list))
    cast: list[str] = field(default_factory=list)
    borrowed: list[str] = field(default_factory=list)  # per-rank values taken from another rank
    notes: list[str] = field(default_factory=list)  # anything else that could not carry over
    problems: list[str] = field(default_factory=list)  # errors whatever `strict` says


class LoadPlan:
    def __init__(self, rename: Mapping[str, str]) -> None:
        self.findings = Findings()
        self.wants: list[Want] = []
        self.before: list[Callable[[], object]] = []  # run ahead of the reads
        self.after: list[Callable[[], object]] = []  # run in order once the tensors have arrived
        self._prefixes = rename
        self._ties: Ties[tuple[KeyPath, AnyTensor]] = Ties()
        self._fresh: dict[StoredTensor, torch.Tensor] = {}

    def renamed(self, name: Any) -> Any:
        return with_prefix_renamed(name, self._prefixes)

    def rename_keys(self, path: KeyPath, stored: Mapping[Any, Any]) -> Mapping[Any, Any]:
        if not self._prefixes:
            return stored
        renamed = {self.renamed(name): value for name, value in stored.items()}
        if len(renamed) < len(stored):
            self.problem(path, "has stored names that `rename` makes equal. Use prefixes that keep them apart.")
        return renamed

    def problem(self, path: KeyPath, text: str) -> None:
        self.findings.problems.append(f"{dotted(path)} {text}")

    def compare_names(self, path: KeyPath, missing: Iterable[Any], unexpected: Iterable[Any]) -> None:
        self.findings.missing += [dotted((*path, name)) for name in missing]
        self.findings.unexpected[path[0]] += [dotted((*path, name)) for name in unexpected]

    def fill(self, path: KeyPath, live: torch.Tensor, saved: Any, *, trained: bool = False) -> None:
        """Load in place. A `trained` tensor, unlike a buffer, cannot make do with another rank's value."""
        try:
            shards = shards_of(live)
        except CheckpointError as error:
            self.problem(path, f"cannot be loaded in place: {error}")
            return
        if not self.fits(path, shards, saved):
            return
        first_path, first_saved = self._ties.first(live, shards, (path, saved))
        if first_path != path:
            if first_saved is not saved:
                self._require_equal(first_path, path, shards, saved)
            return
        self.fill_shards(path, shards, saved, trained=trained)
        for mirror in live.mirrors if isinstance(live, StandIn) else ():
            if mirror.boxes == shards.boxes:
                self.after.append(lambda mirror=mirror: list(map(copy_values, mirror.views, shards.views)))  # type: ignore[misc]
            else:
                self._request(mirror, saved)

    def fits(self, path: KeyPath, shards: Shards, saved: Any) -> bool:
        if not is_saved_tensor(saved):
            self.problem(path, f"is a tensor here, but a {type(saved).__name__} in the checkpoint. Pass None instead.")
        elif tuple(saved.shape) != shards.shape:
            self.problem(
                path,
                f"has shape {list(shards.shape)} here, but {list(saved.shape)} in the checkpoint. "
                "Build it as it was when saved.",
            )
        elif any(map(_overlaps_itself, shards.views)):
            self.problem(path, "is an expanded view, which cannot be written to. Call .clone() on it.")
        else:
            return True
        return False

    def fill_shards(self, path: KeyPath, shards: Shards, saved: AnyTensor, *, trained: bool) -> None:
        if isinstance(saved, StoredTensor) and saved.borrowed:
            if trained:
                self.problem(
                    path,
                    "was different on each rank that saved it (as experts are), so it cannot be shared out among "
                    "other ranks. Resume at the saved world size.",
                )
            self.findings.borrowed.append(dotted(path))
        if saved.dtype != shards.dtype:
            self.findings.cast.append(dotted(path))
        self._request(shards, saved)

    @for_training
    def fresh(self, saved: AnyTensor, device: torch.device | str = "cpu") -> torch.Tensor:
        """A new whole tensor that the load will fill."""
        if not isinstance(saved, StoredTensor):
            return saved.to(device, copy=True)
        if saved.borrowed:
            self.findings.borrowed.append(saved.name)
        tensor = torch.empty(saved.shape, dtype=saved.dtype, device=device)
        prefer_huge_pages(tensor)
        if tensor.numel():
            self.wants.append(Want(saved, whole(saved.shape), tensor))
        return tensor

    def materialize(self, tree: Any) -> Any:
        """A stored tree with new CPU tensors, which stay tied."""
        return map_stored(tree, self._fresh_once)

    def _fresh_once(self, saved: StoredTensor) -> torch.Tensor:
        if saved not in self._fresh:
            self._fresh[saved] = self.fresh(saved)
        return self._fresh[saved]

    def _request(self, shards: Shards, saved: AnyTensor) -> None:
        if isinstance(saved, StoredTensor):
            self.wants += map(Want, itertools.repeat(saved), shards.boxes, shards.views)
        else:
            self.after.append(lambda: shards.copy_from(saved))

    def _require_equal(self, first: KeyPath, second: KeyPath, shards: Shards, saved: AnyTensor) -> None:
        """Two stored tensors can fill one live tensor only if they are equal, which only reading them shows."""
        other = shards._replace(views=tuple(torch.empty_like(view) for view in shards.views))
        self._request(other, saved)

        def compare() -> None:
            for a, b in zip(shards.views, other.views, strict=True):
                if not torch.equal(a.reshape(-1).view(torch.uint8), b.reshape(-1).view(torch.uint8)):
                    raise CheckpointMismatchError(
                        f"{dotted(first)} and {dotted(second)} are one tensor here, but differ in the checkpoint. "
                        "Untie them before loading."
                    )

        self.after.append(compare)


def _overlaps_itself(view: torch.Tensor) -> bool:
    strides = view.stride()
    return 0 in strides and any(length > 1 and not stride for length, stride in zip(view.shape, strides, strict=True))
