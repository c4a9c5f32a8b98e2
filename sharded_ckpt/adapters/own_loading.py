"""Runs a module's own `load_state_dict`, hooks and overrides included, without holding a second copy of its weights.

It is given tensors whose memory has never been touched. Copying one into a parameter only plans a read into that
parameter. Any other use of a stored tensor, or of a parameter that is still to be filled, reads the values first.
"""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from sharded_ckpt.adapters.load_plan import LoadPlan
from sharded_ckpt.adapters.tensors import is_dense, is_sharded, shards_of
from sharded_ckpt.errors import CheckpointError, explain
from sharded_ckpt.planning.boxes import KeyPath, row_major_strides
from sharded_ckpt.state.lazy import METADATA_METHODS
from sharded_ckpt.state.stored import StoredTensor, map_stored, size_of

_NEEDS_NO_VALUES = METADATA_METHODS | {"__get__", "__set__", "detach", "stride", "requires_grad_"}


class Incompatible(NamedTuple):
    missing: list[str]
    unexpected: list[str]


class _StrictProbe(int):
    """Passed as `strict`. To torch alone it is false, so that torch leaves the names to us.

    Torch never asks if an override passes on `strict=False` in its place, which is how a module makes itself lenient.
    """

    was_asked = False

    def __bool__(self) -> bool:
        if sys._getframe(1).f_globals.get("__name__") != nn.Module.__module__:
            return self != 0
        self.was_asked = True
        return False


def run_own_loading(
    module: nn.Module,
    path: KeyPath,
    stored: Mapping[str, Any],
    metadata: Any,
    sharded: Mapping[str, Any],
    plan: LoadPlan,
) -> Incompatible:
    """`sharded` are entries that the module's `state_dict` makes, and that it expects to get back in their layout."""
    reads, strict = _DeferredReads(module, path, plan), _StrictProbe(plan.options.strict)
    state_dict = OrderedDict(map_stored({name: sharded.get(name, each) for name, each in stored.items()}, reads.unread))
    vars(state_dict)["_metadata"] = metadata
    for name, target in sharded.items():
        reads.fill(target, stored[name], name)
    found: list[Any] = []
    last_hook = module.register_load_state_dict_post_hook(lambda _, keys: found.append(keys))
    try:
        with reads:
            result = call_load_state_dict(module, state_dict, strict)
    except Exception as error:
        if reads.failure is not None:
            raise reads.failure from None
        plan.problem(path, f"was refused by its own load_state_dict ({explain(error)}).")
        return Incompatible([], [])
    finally:
        last_hook.remove()
    del state_dict
    reads.finish()
    keys = result if hasattr(result, "missing_keys") else found[-1] if found else None
    return Incompatible(keys.missing_keys, keys.unexpected_keys) if keys and strict.was_asked else Incompatible([], [])


def call_load_state_dict(module: nn.Module, state_dict: Mapping[str, Any], strict: Any) -> Any:
    accepted = inspect.signature(module.load_state_dict).parameters
    if "strict" in accepted or any(each.kind is each.VAR_KEYWORD for each in accepted.values()):
        return module.load_state_dict(state_dict, strict=strict)
    return module.load_state_dict(state_dict)


class _DeferredReads(TorchFunctionMode):
    def __init__(self, module: nn.Module, path: KeyPath, plan: LoadPlan) -> None:
        self.failure: CheckpointError | None = None
        self._path, self._plan, self._branch = path, plan, plan.branch()
        self._names = {id(each): name for name, each in (*module.named_parameters(), *module.named_buffers())}
        self._unread: dict[int, tuple[StoredTensor, StorageWeakRef]] = {}  # by their memory
        self._unfilled: set[int] = set()  # the memory of live tensors that `_branch` will fill

    def unread(self, stored: StoredTensor) -> torch.Tensor:
        memory = torch.UntypedStorage(size_of(stored), device="cpu")  # `torch.empty` may be set to fill what it makes
        self._unread[memory._cdata] = stored, StorageWeakRef(memory)
        return _tensor_on(memory, stored)

    def fill(self, target: torch.Tensor, stored: Any, name: str) -> None:
        self._branch.fill((*self._path, name), target, stored, trained=isinstance(target, nn.Parameter))
        self._unfilled.update(_memories_of(target))

    def finish(self) -> None:
        """Leave the planned reads to the load, with those of any stored tensor that the module has kept."""
        if self.failure is not None:
            raise self.failure
        self._request(list(self._unread))
        self._plan.join(self._branch)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _NEEDS_NO_VALUES:
            return func(*args, **kwargs)
        is_copy = name == "copy_" and len(args) > 1 and is_dense(args[1]) and args[0].shape == args[1].shape
        if is_copy and (stored := self._stored_as(args[1])) and self._unread.keys().isdisjoint(_memories_of(args[0])):
            self.fill(args[0], stored, self._names.get(id(args[0]), stored.name.removeprefix(f"{self._path[0]}.")))
            return args[0]
        self._bring_up_to_date({each for leaf in tree_leaves((args, kwargs)) for each in _memories_of(leaf)})
        if is_copy and is_sharded(args[0]) and not is_sharded(args[1]):
            for shards in (shards_of(args[0]), *getattr(args[0], "mirrors", ())):
                shards.copy_from(args[1])
            return args[0]
        return func(*args, **kwargs)

    def _stored_as(self, tensor: torch.Tensor) -> StoredTensor | None:
        """If this is one of the unread tensors, and not some other view of its memory."""
        if type(tensor) is not torch.Tensor or (entry := self._unread.get(tensor.untyped_storage()._cdata)) is None:
            return None
        return (
            entry[0]
            if tensor.is_contiguous() and (tensor.shape, tensor.dtype) == (entry[0].shape, entry[0].dtype)
            else None
        )

    def _bring_up_to_date(self, memories: set[int]) -> None:
        if memories.isdisjoint(self._unread) and memories.isdisjoint(self._unfilled):
            return
        self._request([each for each in memories if each in self._unread])
        branch, self._branch = self._branch, self._plan.branch()
        self._plan.findings.ran_loading_code |= bool(self._unfilled)
        self._unfilled = set()
        try:
            branch.carry_out_now()
        except CheckpointError as error:  # torch would turn it into a message of its own
            self.failure = self.failure or error
            raise

    def _request(self, memories: list[int]) -> None:
        for stored, reference in map(self._unread.pop, memories):
            if (memory := torch.UntypedStorage._new_with_weak_ptr(reference.cdata)) is not None:
                self._branch.read_into(_tensor_on(memory, stored), stored)


def _tensor_on(memory: torch.UntypedStorage, stored: StoredTensor) -> torch.Tensor:
    return torch.empty(0, dtype=stored.dtype, device="cpu").set_(
        memory, 0, stored.shape, row_major_strides(stored.shape)
    )


def _memories_of(value: Any) -> list[int]:
    with suppress(CheckpointError):  # it has none
        if is_dense(value):
            return [each.untyped_storage()._cdata for each in shards_of(value).views]
    return []
