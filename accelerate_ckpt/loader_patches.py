"""Accelerate's functions that make, iterate over and skip in a loader."""

import importlib.util
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from accelerate import PartialState

from accelerate_ckpt.loaders import PreparedLoader, prepared_of
from accelerate_ckpt.state_checkpoints import checkpoints_of
from sharded_ckpt.integration.checkpoints import warn
from sharded_ckpt.integration.data import track
from sharded_ckpt.integration.patching import shadowed


def follow(accelerator: Any, loader: Any) -> PreparedLoader | None:
    checkpoints, owner = checkpoints_of(accelerator), weakref.ref(accelerator)
    if checkpoints is None or type(loader).__name__ not in ("DataLoaderShard", "DataLoaderDispatcher"):
        return None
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
    else:
        yield from prepared.iterate(stock, vars(loader).pop("_further_batches", 0))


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
        checkpoints.training.uses_accumulate |= accelerator.step > 0
    return stock(accelerator, *args, **kwargs)
