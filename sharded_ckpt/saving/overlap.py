"""Lets training go on while a save still copies the weights and the optimizer's state.

Whatever is known to write those tensors waits for the copy first. Any other write is looked for afterwards.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sharded_ckpt.errors import CheckpointError, some
from sharded_ckpt.memory import synchronize
from sharded_ckpt.planning.boxes import KeyPath, dotted
from sharded_ckpt.saving.capture import CapturedState
from sharded_ckpt.saving.worker import Latch
from sharded_ckpt.state.tree import is_module, is_optimizer, parameter_keys, walk

_MAX_CLONED_BYTES = 16 * 2**20
_SAMPLE_BYTES = 32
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
        self._wholes: list[torch.Tensor] = []
        self._early: list[int] = []  # the other nodes that have data
        trained, listing = set(_trained_paths(captured.tree)), captured.structure
        for number, tensor in captured.tensors.items():
            path, shards = listing.nodes[number].path, listing.shards[number]
            assert shards is not None
            if (path[:-1] in trained or path in trained) and path not in copied_first and not tensor.is_inference():
                for view in shards.views:
                    self._paths.append(path)
                    self._views.append(view)
                    self._wholes.append(tensor)
            else:
                self._early.append(number)
        self._marks = self._look()

    def clone_the_rest(self, captured: CapturedState) -> bool:
        """If the other tensors are small. The save then needs nothing more of its caller."""
        listed = captured.structure.shards
        rest = {number: shards for number in self._early if (shards := listed[number]) is not None}
        if sum(view.nbytes for each in rest.values() for view in each.views) > _MAX_CLONED_BYTES:
            return False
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

    def changed(self) -> list[KeyPath]:
        marks = zip(self._paths, self._marks, self._look(), strict=True)
        return list({path: None for path, before, now in marks if before != now})

    def require_unchanged(self) -> None:
        """Call once they are copied."""
        # A write raises a tensor's version only as it ends, so one that is under way gets time for that.
        self.wanted.wait(0.05 + max((each.nbytes for each in self._views), default=0) / 10**9)
        if changed := self.changed():
            raise CheckpointError(
                f"{some(map(dotted, changed), 3)} changed outside an optimizer's step while overlap=True was still "
                "copying, so nothing was saved. Later saves copy such tensors first: save again, or set overlap=False."
            )

    def _look(self) -> list[tuple[int, int, bytes]]:
        """A write through an older alias raises no version, so some values are compared too."""
        versions = ([each._version for each in tensors] for tensors in (self._wholes, self._views))
        return list(zip(*versions, _samples(self._views), strict=True))


class Overlapping:
    """Lasts from save to save."""

    def __init__(self) -> None:
        self._copying: list[LateTensors] = []
        self._failed: list[LateTensors] = []
        self._copied_first: set[KeyPath] = set()
        self._step_hook: object = None
        self._undo: list[Callable[[], None]] = []

    def begin(self, captured: CapturedState) -> LateTensors:
        self._learn()
        self._copying.append(late := LateTensors(captured, self._copied_first))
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
            self._copied_first.update(self._failed.pop().changed())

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
        """A write through `.data` raises no version, and an embedding with `max_norm` writes in its forward pass."""

        def data(tensor: torch.Tensor) -> Any:
            if not str(sys._getframe(1).f_globals.get("__name__")).startswith(_LIBRARIES):
                self.wait()
            return _DATA.__get__(tensor)

        dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
        for kind in filter(None, (torch.nn.Parameter, dtensor)):
            kind.data = property(data, _DATA.__set__)
            self._undo.append(functools.partial(delattr, kind, "data"))
        functions, name = vars(torch.nn.functional), "_no_grad_embedding_renorm_"
        renorm = functions[name]

        def waiting_renorm(*args: Any) -> Any:
            self.wait()
            return renorm(*args)

        functions[name] = waiting_renorm
        self._undo.append(functools.partial(functions.__setitem__, name, renorm))


def _trained_paths(tree: Any) -> Iterator[KeyPath]:
    """Of each parameter that an optimizer in the state updates, and of the dict with its state."""
    found = dict(walk(tree, lambda node: is_module(node) or is_optimizer(node)))
    names: set[Any] = set()
    for path, node in found.items():
        if not is_module(node):
            names.update(own := parameter_keys(node))
            yield from ((*path, "state", name) for name in own)
    for path, node in found.items():
        prefix = f"{dotted(path)}."  # as an optimizer of several modules names them
        yield from ((*path, name) for name in node if is_module(node) and (name in names or f"{prefix}{name}" in names))


def _samples(views: Sequence[torch.Tensor]) -> list[bytes]:
    """The first bytes of each."""
    samples, on_devices = [], dict[torch.device, dict[int, torch.Tensor]]()
    for number, view in enumerate(views):
        size = min(_SAMPLE_BYTES, view.nbytes) if view.is_contiguous() else view.itemsize
        samples.append(ctypes.string_at(view.data_ptr(), size) if view.is_cpu else b"")
        if not view.is_cpu:
            first = view.as_strided((size // view.itemsize,), (1,))
            on_devices.setdefault(view.device, {})[number] = first.view(torch.uint8)
    for firsts in on_devices.values():
        data, start = torch.cat(list(firsts.values())).cpu().numpy().tobytes(), 0
        for number, each in firsts.items():
            samples[number], start = data[start : start + len(each)], start + len(each)
    return samples
