"""Lets training go on while a save still copies the weights and the optimizer's state.

Whatever is known to write those tensors waits for the copy first. Any other write is looked for afterwards.
"""

import copy
import dataclasses
import functools
import json
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sharded_ckpt.adapters.recapture import MAX_CLONED_BYTES, Recapture
from sharded_ckpt.errors import CheckpointError, some
from sharded_ckpt.memory import synchronize
from sharded_ckpt.planning.boxes import KeyPath, dotted
from sharded_ckpt.saving.capture import CapturedState
from sharded_ckpt.saving.request import SaveRequest
from sharded_ckpt.saving.worker import Latch
from sharded_ckpt.state.marks import VERSIONS, Marks
from sharded_ckpt.state.shards import Shards
from sharded_ckpt.state.tree import is_module, is_optimizer, parameter_keys, walk

# They use `.data` in every pass, to move memory about.
_LIBRARIES = ("torch.", "deepspeed.", "sharded_ckpt.")
_DATA: Any = torch._C.TensorBase.data


class LateTensors:
    """The tensors of one save that are copied after its caller has gone on. Made on the caller's thread."""

    def __init__(self, captured: CapturedState, copied_first: Collection[KeyPath]) -> None:
        self.wanted = Latch()  # something is waiting to write them
        self.copied = Latch()
        self._paths: list[KeyPath] = []  # for each of the views
        self._views: list[torch.Tensor] = []
        wholes: list[torch.Tensor] = []
        self.early: list[int] = []  # the other nodes that have data
        trained, listing = set(_trained_paths(captured.tree)), captured.structure
        for number, tensor in captured.tensors.items():
            path, shards = listing.nodes[number].path, listing.shards[number]
            assert shards is not None
            if (path[:-1] in trained or path in trained) and path not in copied_first and not tensor.is_inference():
                for view in shards.views:
                    self._paths.append(path)
                    self._views.append(view)
                    wholes.append(tensor)
            else:
                self.early.append(number)
        self.on_each_device = list({each.device: each for each in self._views}.values())
        self._marks = Marks(self._views, wholes)
        self._before = self._marks.look()

    def early_bytes(self, captured: CapturedState) -> int:
        return sum(view.nbytes for each in self.early for view in cast(Shards, captured.structure.shards[each]).views)

    def clone_the_rest(self, captured: CapturedState) -> bool:
        """If the other tensors are small. The save then needs nothing more of its caller."""
        if self.early_bytes(captured) > MAX_CLONED_BYTES:
            return False
        listed = captured.structure.shards
        rest = {number: shards for number in self.early if (shards := listed[number]) is not None}
        for number, shards in rest.items():
            listed[number] = rest[number] = shards._replace(views=tuple(view.clone() for view in shards.views))
        synchronize(view for each in rest.values() for view in each.views)
        return True

    def includes(self, tensor: torch.Tensor) -> bool:
        """A stock file may take a tensor's whole storage, which is late only if nothing else lies in it."""
        return (tensor.data_ptr(), tensor.nbytes) in self._extents

    @functools.cached_property
    def _extents(self) -> set[tuple[int, int]]:
        return {(each.data_ptr(), each.nbytes) for each in self._views}

    def may_share_memory_with(self, tensor: torch.Tensor) -> bool:
        if type(tensor) is not torch.Tensor:
            return True  # a Parameter, or a class that hides where its values lie
        return torch._C._has_storage(tensor) and tensor.untyped_storage()._cdata in self._storages

    @functools.cached_property
    def _storages(self) -> set[int]:
        return {each.untyped_storage()._cdata for each in self._views}

    def changed(self) -> list[KeyPath]:
        rows = np.flatnonzero((self._marks.look() != self._before).any(1)).tolist()
        return list({self._paths[each]: None for each in rows})

    def suspects(self) -> list[KeyPath]:
        """What raised no version was seen only in a sample, and may have written others of its entry unseen."""
        differs = self._marks.look() != self._before
        entries = {self._paths[row][0] for row in np.flatnonzero(differs.any(1) & ~differs[:, VERSIONS].any(1))}
        return [path for path, row in zip(self._paths, differs, strict=True) if path[0] in entries or row.any()]

    def again(self) -> "LateTensors":
        """The same tensors, for another save."""
        other = copy.copy(self)
        other.wanted, other.copied, other._before = Latch(), Latch(), self._marks.look()
        return other

    def require_unchanged(self) -> None:
        """Call once they are copied."""
        # A write raises a tensor's version only as it ends, so one that is under way gets time for that.
        self.wanted.wait(0.05 + max((each.nbytes for each in self._views), default=0) / 10**9)
        if changed := self.changed():
            raise CheckpointError(
                f"{some(map(dotted, changed), 3)} changed outside an optimizer's step while overlap=True was still "
                "copying, so nothing was saved. Later saves copy such tensors first: save again, or set overlap=False."
            )


class _LastSave(NamedTuple):
    recapture: Recapture
    late: LateTensors
    copied: list[KeyPath]  # the other tensors of its modules
    given: dict[str, Any]


class Overlapping:
    """Lasts from save to save."""

    def __init__(self) -> None:
        self._copying: list[LateTensors] = []
        self._failed: list[LateTensors] = []
        self._copied_first: set[KeyPath] = set()
        self._last: _LastSave | None = None
        self._step_hook: object = None
        self._undo: list[Callable[[], None]] = []

    def begin(self, request: SaveRequest, captured: CapturedState) -> LateTensors:
        self._learn()
        late, state, self._last = LateTensors(captured, self._copied_first), request.state, None
        if state is not None and request.stock_files is None and Recapture.is_possible(state, captured.tree):
            recapture, nodes = Recapture(state, captured.tree, captured.replicas), captured.structure.nodes
            early = {nodes[each].path for each in late.early}
            ties = (each.path for each in nodes if each.kind == "tie" and tuple(json.loads(each.value or b"")) in early)
            copied = list(filter(recapture.covers, (*early, *ties)))
            if all(len(each) == 2 for each in copied) and late.early_bytes(captured) <= MAX_CLONED_BYTES:
                recapture.when_gone(self.forget_last_save)
                self._last = _LastSave(recapture, late, copied, dict(request.given))
        return self._guard(late)

    def begin_like_the_last(self, request: SaveRequest) -> tuple[SaveRequest, LateTensors] | None:
        """If the state holds the same tensors, a request whose capture may run later, on any thread."""
        self._learn()
        if (last := self._last) is None or request.state is None or last.given != request.given:
            return None
        try:
            if (found := last.recapture.again(request.state, last.copied)) is None:
                return None
        except Exception:  # an ordinary capture copies no value, and reports its errors to every rank
            return None
        synchronize(last.late.on_each_device)
        return dataclasses.replace(request, capture=lambda: found, state=None), self._guard(last.late.again())

    def forget_last_save(self) -> None:
        self._last = None

    def _guard(self, late: LateTensors) -> LateTensors:
        self._copying.append(late)
        # It stays: another thread may be going through torch's hooks whenever a copy ends.
        if self._step_hook is None:
            self._step_hook = register_optimizer_step_pre_hook(_disable_dynamo(lambda *args: self._before_step(*args)))
        if not self._undo:
            self._guard_other_writers()
        return late

    def end(self, late: LateTensors, *, failed: bool = False) -> None:
        if late in self._copying:
            self._failed += [late] * failed
            self._copying.remove(late)
            late.copied.set()

    def forget_threads(self) -> None:
        self._copying.clear()

    def wait(self) -> None:
        for late in self._copying[:]:
            late.wanted.set()
            late.copied.wait()
        self._learn()
        while self._undo and not self._copying:
            self._undo.pop()()

    def _learn(self) -> None:
        """Not when the save fails, since a loop that writes many tensors may then be only half way."""
        while self._failed:
            self._copied_first.update(self._failed.pop().suspects())
            self.forget_last_save()

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        # Lightning runs both passes in the closure, which torch's own optimizers call before they write.
        if not (self._copying and callable(closure) and type(optimizer).step.__module__.startswith("torch.optim.")):
            self.wait()
            return None

        def then_wait() -> Any:
            loss = closure()
            self.wait()
            return loss

        return args[:1], kwargs | {"closure": then_wait}

    def _guard_other_writers(self) -> None:
        """A write through `.data` or NumPy raises no version. The other two are common, and need not fail a save."""

        def wait_if_late(tensor: torch.Tensor) -> None:
            is_ours = str(sys._getframe(2).f_globals.get("__name__")).startswith(_LIBRARIES)
            if not is_ours and any(each.may_share_memory_with(tensor) for each in self._copying[:]):
                self.wait()

        def data(tensor: torch.Tensor) -> Any:
            wait_if_late(tensor)
            return _DATA.__get__(tensor)

        def numpy(tensor: torch.Tensor, **kwargs: Any) -> Any:
            wait_if_late(tensor)
            return torch._C.TensorBase.numpy(tensor, **kwargs)

        for name, guarded in {"data": property(data, _DATA.__set__), "numpy": numpy}.items():
            setattr(torch.Tensor, name, guarded)
            self._undo.append(functools.partial(delattr, torch.Tensor, name))
        self._wait_before(torch.nn.Module, "load_state_dict")
        self._wait_before(torch.nn.functional, "_no_grad_embedding_renorm_")  # the forward pass, with `max_norm`

    def _wait_before(self, owner: Any, name: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def waiting(*args: Any, **kwargs: Any) -> Any:
            self.wait()
            return original(*args, **kwargs)

        setattr(owner, name, waiting)
        self._undo.append(functools.partial(setattr, owner, name, original))


def _trained_paths(tree: Any) -> Iterator[KeyPath]:
    """Of each parameter that an optimizer in the state updates, and of the dict with its state."""
    found = dict(walk(tree, lambda node: is_module(node) or is_optimizer(node)))
    names: set[Any] = set()
    for path, node in found.items():
        # A step that is replayed from a CUDA graph runs no hook.
        if not is_module(node) and not any(group.get("capturable") for group in node["param_groups"]):
            names.update(own := parameter_keys(node))
            yield from ((*path, "state", name) for name in own)
    for path, node in found.items():
        prefix = f"{dotted(path)}."  # as an optimizer of several modules names them
        yield from ((*path, name) for name in node if is_module(node) and (name in names or f"{prefix}{name}" in names))
