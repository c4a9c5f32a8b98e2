"""Everything that a load will do, gathered and checked before any of it is done."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

import torch

from sharded_ckpt.adapters.quantised import loading
from sharded_ckpt.adapters.quantised.pieces import local_from, portion_of, shape_and_dtype
from sharded_ckpt.adapters.tensors import Ties, is_dense, shards_of
from sharded_ckpt.errors import CheckpointError, CheckpointMismatchError
from sharded_ckpt.memory import copy_values, overlaps_itself, prefer_huge_pages
from sharded_ckpt.options import Options
from sharded_ckpt.planning.boxes import KeyPath, dotted, whole
from sharded_ckpt.state.shards import Shards, StandIn
from sharded_ckpt.state.stored import AnyTensor, SharedMemory, StoredTensor, ViewOfMemory, Want, map_stored
from sharded_ckpt.state.subclasses import is_quantised
from sharded_ckpt.state.tree import Copies, is_stored_quantised, walk, with_nodes, with_prefix_renamed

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
    requantised: list[str] = field(default_factory=list)
    divided_again: list[str] = field(default_factory=list)  # entries that lose nothing by that
    notes: list[str] = field(default_factory=list)  # anything else that could not carry over
    inexact: list[str] = field(default_factory=list)  # errors that only the values show, unless `strict` is off
    problems: list[str] = field(default_factory=list)  # errors whatever `strict` says
    ran_loading_code: bool = False  # a module's own, which may have changed the module already


class LoadPlan:
    def __init__(
        self,
        options: Options | None = None,
        read_now: Callable[[list[Want]], None] | None = None,
        *,
        is_resized: bool = False,
    ) -> None:
        """`read_now` serves code that needs some values while the load is still being planned."""
        self.findings = Findings()
        self.wants: list[Want] = []
        self.before: list[Callable[[], object]] = []  # run ahead of the reads
        self.after: list[Callable[[], object]] = []  # run in order once the tensors have arrived
        self.copies: Copies = {}
        self.options, self.is_resized = options or Options(), is_resized
        self._prefixes, self._read_now = self.options.rename, read_now
        self._ties: Ties[tuple[KeyPath, AnyTensor]] = Ties()
        self._fresh: dict[tuple[StoredTensor, torch.device], torch.Tensor] = {}
        self._memories: dict[tuple[SharedMemory, torch.device], torch.Tensor] = {}

    def branch(self) -> "LoadPlan":
        """An empty plan with the same findings, to be carried out early or joined to this one."""
        branch = LoadPlan(self.options, self._read_now, is_resized=self.is_resized)
        branch.findings = self.findings
        return branch

    def join(self, branch: "LoadPlan") -> None:
        self.wants += branch.wants
        self.after += branch.after

    def carry_out_now(self) -> None:
        assert self._read_now is not None
        self._read_now(self.wants)
        for action in self.after:
            action()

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
            if is_quantised(live):
                self._fill_quantised(path, live, saved)
                return
            shards = shards_of(live)
        except CheckpointError as error:
            self.problem(path, f"cannot be loaded in place: {error}")
            return
        if not self.fits(path, shards, saved):
            return
        if is_stored_quantised(saved):
            for each in (shards, *getattr(live, "mirrors", ())):
                self.fill_shards(path, each, saved, trained=trained)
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
                self._request(mirror, saved, is_mirror=True)

    def _fill_quantised(self, path: KeyPath, live: torch.Tensor, saved: Any) -> None:
        if self.fits(path, Shards(tuple(live.shape), live.dtype, (), (), ()), saved) and (portion := portion_of(live)):
            loading.fill_local(self, path, local_from(live), [(portion, saved)])

    def fits(self, path: KeyPath, shards: Shards, saved: Any) -> bool:
        if not is_saved_tensor(saved) and not is_stored_quantised(saved):
            self.problem(path, f"is a tensor here, but a {type(saved).__name__} in the checkpoint. Pass None instead.")
        elif (shape := shape_and_dtype(saved)[0]) != shards.shape:
            self.problem(
                path,
                f"has shape {list(shards.shape)} here, but {list(shape)} in the checkpoint. "
                "Build it as it was when saved.",
            )
        elif any(map(overlaps_itself, shards.views)):
            self.problem(path, "is an expanded view, which cannot be written to. Call .clone() on it.")
        else:
            return True
        return False

    def fill_shards(self, path: KeyPath, shards: Shards, saved: Any, *, trained: bool) -> None:
        if is_stored_quantised(saved):
            loading.fill_decoded(self, path, shards, saved)
            return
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
            if not _is_rounding(saved.dtype, shards.dtype):
                self._request_exact_cast(path, shards, saved)
                return
        self._request(shards, saved)

    @for_training
    def fresh(self, saved: AnyTensor, device: torch.device | str = "cpu") -> torch.Tensor:
        """A new whole tensor that the load will fill."""
        if not isinstance(saved, StoredTensor):
            return saved.to(device, copy=True)
        tensor = torch.empty(saved.shape, dtype=saved.dtype, device=device)
        prefer_huge_pages(tensor)
        return self.read_into(tensor, saved)

    def read_into(self, tensor: torch.Tensor, saved: StoredTensor) -> torch.Tensor:
        if saved.borrowed:
            self.findings.borrowed.append(saved.name)
        if tensor.numel():
            self.wants.append(Want(saved, whole(saved.shape), tensor))
        return tensor

    @for_training
    def shared_fresh(self, saved: AnyTensor, device: torch.device | str = "cpu") -> torch.Tensor:
        """Like `fresh`, as `torch.load` would make it: ties, views and Parameters are kept."""
        if not isinstance(saved, StoredTensor):
            return self.fresh(saved, device)
        if (key := (saved, torch.device(device))) not in self._fresh:
            tensor = self.fresh(saved, device) if saved.view is None else self._view(saved, saved.view, key[1])
            if saved.is_parameter:
                tensor = torch.nn.Parameter(tensor, saved.requires_grad)
            elif saved.requires_grad:
                tensor = tensor.detach().requires_grad_()
            self._fresh[key] = tensor
        return self._fresh[key]

    def _view(self, saved: StoredTensor, view: ViewOfMemory, device: torch.device) -> torch.Tensor:
        if (view.memory, device) not in self._memories:
            self._memories[view.memory, device] = torch.zeros(view.memory.size, dtype=torch.uint8, device=device)
        storage, first = self._memories[view.memory, device].untyped_storage(), view.offset // saved.dtype.itemsize
        tensor = torch.empty(0, dtype=saved.dtype, device=device).set_(storage, first, saved.shape, view.strides)
        return self.read_into(tensor, saved)

    def materialize(self, tree: Any) -> Any:
        """A stored tree with new CPU tensors, which stay tied."""
        if found := {path: loading.rebuilt(self, path, each) for path, each in walk(tree, is_stored_quantised)}:
            tree = with_nodes(tree, found)
        return map_stored(tree, self.shared_fresh, self.copies)

    def _request(self, shards: Shards, saved: AnyTensor, *, is_mirror: bool = False) -> None:
        if isinstance(saved, StoredTensor):
            self.wants += map(Want, itertools.repeat(saved), shards.boxes, shards.views, itertools.repeat(is_mirror))
        else:
            self.after.append(lambda: shards.copy_from(saved))

    def _request_exact_cast(self, path: KeyPath, shards: Shards, saved: AnyTensor) -> None:
        as_saved = tuple(torch.empty(view.shape, dtype=saved.dtype, device="cpu") for view in shards.views)
        self._request(shards._replace(dtype=saved.dtype, views=as_saved), saved)

        def convert() -> None:
            for view, values in zip(shards.views, as_saved, strict=True):
                cast = (values if view.is_complex() else values.real).to(view.dtype)
                # Each test misses what the other finds: a sign that wraps back, or an integer too long for a double.
                back = (cast if values.is_complex() else cast.real).to(values.dtype)
                if not torch.equal(back, values) or not torch.equal(
                    cast.to(torch.complex128), values.to(torch.complex128)
                ):
                    raise CheckpointMismatchError(
                        f"{dotted(path)} is {shards.dtype} here, which cannot hold the {saved.dtype} values in the "
                        "checkpoint. Give it the stored dtype, or pass None in its place."
                    )
                view.copy_(cast)

        self.after.append(convert)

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


def _is_rounding(saved: torch.dtype, live: torch.dtype) -> bool:
    """A cast between floating types is what mixed precision is made of. Any other must keep every value."""
    return (
        live.is_complex if saved.is_complex else saved.is_floating_point and (live.is_floating_point or live.is_complex)
    )
