"""Accelerate's functions that make, iterate over and skip in a loader."""

import functools
import importlib.util
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import Any

from accelerate import PartialState

from accelerate_ckpt.loaders import PreparedLoader, Training, prepared_of
from accelerate_ckpt.state_checkpoints import checkpoints_of
from sharded_ckpt.integration.checkpoints import warn
from sharded_ckpt.integration.data import track
from sharded_ckpt.integration.patching import shadowed

_trainings: "weakref.WeakKeyDictionary[Any, Training]" = weakref.WeakKeyDictionary()  # by optimizer


class _Owner(weakref.ref[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a loader has no accelerator."""
        return functools.partial, (type(None),)


def follow(accelerator: Any, loader: Any) -> PreparedLoader | None:
    checkpoints, owner = checkpoints_of(accelerator), weakref.ref(accelerator)
    if checkpoints is None or type(loader).__name__ not in ("DataLoaderShard", "DataLoaderDispatcher"):
        return None
    vars(loader)["_sharded_ckpt_owner"] = _Owner(accelerator)
    return prepared_of(loader) or PreparedLoader(
        loader, checkpoints.training, lambda: getattr(owner(), "gradient_accumulation_steps", 1)
    )


def prepare(stock: Callable[..., Any], accelerator: Any, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
    if checkpoints_of(accelerator) is None:
        return stock(accelerator, data_loader, *args, **kwargs)
    dataset: Any = getattr(data_loader, "dataset", None)
    shards = []

    def shard(num_shards: int, index: int) -> Any:
        shards.append((dataset, num_shards, index))
        return type(dataset).shard(dataset, num_shards=num_shards, index=index)

    def state_dict(loader: Any) -> Any:
        """Accelerate asks for it at once, which starts the first epoch's workers."""
        track(loader)
        return own_state_dict(loader)

    with ExitStack() as stack:
        if hasattr(dataset, "_ex_iterable"):  # a `datasets` stream
            stack.enter_context(shadowed(dataset, shard=shard))
        if accelerator.use_stateful_dataloader and importlib.util.find_spec("torchdata"):
            kind = importlib.import_module("torchdata.stateful_dataloader").StatefulDataLoader
            own_state_dict = kind.state_dict
            stack.enter_context(shadowed(kind, state_dict=state_dict))
        loader = stock(accelerator, data_loader, *args, **kwargs)
    if (prepared := follow(accelerator, loader)) is not None and prepared.tracker.unsharded is None:
        prepared.tracker.unsharded = next(iter(shards), None)
        if not shards and loader._dataset_kind != 0:
            prepared.tracker.readers = 1  # unless it is wrapped to be shared out, every rank is to get all of it
    return loader


def iterate(stock: Callable[[Any], Iterator[Any]], loader: Any) -> Iterator[Any]:
    if (prepared := prepared_of(loader)) is None:
        yield from stock(loader)
        return
    with closing(prepared.iterate(stock, vars(loader).pop("_further_batches", 0))) as batches:
        owner = vars(loader).get("_sharded_ckpt_owner", lambda: None)
        for batch in batches:
            calls = _backward_calls(owner())
            yield batch
            if _backward_calls(owner()) != calls:
                _between_batches(owner())


def _backward_calls(accelerator: Any) -> int:
    ours = None if accelerator is None else checkpoints_of(accelerator)
    return 0 if ours is None else ours.training.backward_calls


def _between_batches(accelerator: Any) -> None:
    """The script has trained on a batch and asks for the next. If no gradient is left over, a save may happen here."""
    ours = checkpoints_of(accelerator)
    if ours is None or ours.belongs_to_a_trainer or ours.is_stepped_by_the_script:
        return
    is_deepspeed = accelerator.distributed_type.name == "DEEPSPEED"  # which steps inside `backward`
    has_stepped = (
        accelerator.sync_gradients if is_deepspeed else ours.training.calls_at_step == ours.training.backward_calls
    )
    if has_stepped and threading.current_thread() is threading.main_thread():
        ours.step(accelerator)


def skip_first_batches(stock: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
    if (prepared := prepared_of(dataloader)) is None:
        return stock(dataloader, num_batches)
    prepared.go_to_position()
    if (epochs := prepared.epoch_that_the_script_means(num_batches)) and PartialState().is_main_process:
        warn(
            f"The script seems to divide its steps by the loader's new length, which gives epoch {epochs[0]}, but the "
            f"run was saved in epoch {epochs[1]}. It will train for another number of epochs. Store the epoch instead."
        )
    return RestOfEpoch(dataloader, prepared, num_batches)


class RestOfEpoch:
    """Stock makes a second loader, whose batches no later save would know of. This is a view of the first."""

    def __init__(self, loader: Any, prepared: PreparedLoader, asked: int) -> None:
        self._loader, self._prepared, self._asked = loader, prepared, asked
        left = prepared.batches_left()
        self._length = None if left is None else max(0, left - prepared.further_batches(asked))

    def __iter__(self) -> Iterator[Any]:
        if (further := self._prepared.further_batches(self._asked)) != sys.maxsize:
            vars(self._loader)["_further_batches"] = further
            yield from self._loader

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError(f"object of type {type(self._loader.dataset).__name__!r} has no len()")
        return self._length

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._loader.__class__


def backward(stock: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    if (checkpoints := checkpoints_of(accelerator)) is not None:
        checkpoints.training.backward_calls += 1
        for each in accelerator._optimizers:
            _trainings[each] = checkpoints.training
        checkpoints.training.uses_accumulate |= accelerator.step > 0
    return stock(accelerator, *args, **kwargs)


def optimizer_step(stock: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    result = stock(optimizer, *args, **kwargs)
    if (training := _trainings.get(optimizer)) is not None and optimizer.gradient_state.sync_gradients:
        training.calls_at_step = training.backward_calls
    return result
