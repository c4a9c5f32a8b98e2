"""The layers of samplers under a loader, and an epoch's order as it is before they share it out."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from sharded_ckpt.adapters.libraries import is_a, loaded_class
from sharded_ckpt.adapters.loaders.position import Division, Order, Split
from sharded_ckpt.adapters.loaders.sampler_state import Generators
from sharded_ckpt.adapters.random_streams import packed
from sharded_ckpt.memory import tensor_of

_TORCHDATA = "torchdata.stateful_dataloader.sampler"
_SEEDABLE = "accelerate.data_loader", "SeedableRandomSampler"


def length_of(items: Any) -> int | None:
    """Stock may never ask, so whatever a `__len__` raises or draws must not show."""
    with suppress(Exception), Generators(_layers_of(items)).kept():
        return len(items)
    return None


class SamplerStack:
    """From the top, each optional: Accelerate's dealer of batches, a batch sampler, a DistributedSampler, a source."""

    def __init__(self, loader: Any, readers: int) -> None:
        """`readers` is the number of ranks that should each get other data."""
        self.top = node = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.dataset, self._readers = loader.dataset, readers
        self.dealer = self.batcher = self.distributor = None
        if is_a(node, "accelerate.data_loader", "BatchSamplerShard") and node.num_processes > 1:
            self.dealer, node = node, node.batch_sampler
        # A batch sampler of the script's own may keep its sampler's order. The digests of its batches will tell.
        may_keep_order = self.dealer is None and _distributes(getattr(node, "sampler", None))
        if _is_plain_batcher(node) or (may_keep_order and type(getattr(node, "batch_size", None)) is int):
            self.batcher, node = node, node.sampler
        if self.dealer is None and _distributes(node):
            self.distributor, node = node, _below(node)
        self.source = node

    @property
    def layers(self) -> list[Any]:
        return _layers_of(self.top)

    @property
    def own_layers(self) -> list[Any]:
        """Those of the script's own making."""
        standard = ("torch.", "torchdata.", "accelerate.", "lightning.", "lightning_fabric.", "builtins")
        return [each for each in self.layers if not type(each).__module__.startswith(standard)]

    @property
    def division(self) -> Division:
        size, drops = (
            (1, False)
            if self.batcher is None
            else (self.batcher.batch_size, bool(getattr(self.batcher, "drop_last", False)))
        )
        if self.dealer is not None:
            parts = self.dealer.num_processes
            split: Split = "batches" if not self.dealer.split_batches else "slices" if self.batcher else "unknown"
            return Division(split, parts, size // parts if split == "slices" else size, drops)
        if self.distributor is not None and self.distributor.num_replicas > 1:
            return Division("stride", self.distributor.num_replicas, size, drops)
        if self._readers == 1 or self.distributor is not None or self._source_kind == "range":
            return Division("whole", 1, size, drops)
        return Division("unknown", self._readers, size, drops)

    @property
    def part(self) -> int:
        return int(getattr(self.dealer, "process_index", getattr(self.distributor, "rank", 0)))

    @property
    def samples_per_step(self) -> int:
        division, own_size = self.division, getattr(self.source, "batch_size", None)
        return division.items_per_step * (own_size if self.batcher is None and type(own_size) is int else 1)

    def next_order(self) -> Order:
        """Call just before the source draws."""
        source, distributor, dataset_length = self.source, self.distributor, length_of(self.dataset)
        made_by = f"{type(source).__name__}, {type(distributor).__name__}({getattr(distributor, 'seed', '')})"
        order = Order(
            self._source_kind, made_by, dataset_length if source is None else length_of(source), dataset_length
        )
        if distributor is not None and distributor.shuffle:
            order.seed = distributor.seed + distributor.epoch
        if order.source == "shuffle":
            order.state, order.replacement = packed(_next_generator(source).get_state()), source.replacement
            order.dataset_length = len(source.data_source)
        return order

    def indices(self, order: Order) -> Iterator[Any]:
        """The whole epoch's. The live sampler's generator ends up where the saved one would have."""
        items: Iterable[Any] = range(order.length or 0) if order.source == "range" else self.source
        own = self.source.generator if self._source_kind == "shuffle" else None
        if order.source == "shuffle":
            generator = (own or torch.Generator()).set_state(tensor_of(order.state or b""))
            items = RandomSampler(range(order.dataset_length or 0), order.replacement, order.length, generator)
        elif order.source == "list":
            items = msgspec.msgpack.decode(order.state or b"")
        if order.seed is None:
            return iter(items)
        listed = list(items)
        permutation = torch.randperm(len(listed), generator=torch.Generator().manual_seed(order.seed))
        return (listed[place] for place in permutation.tolist())

    def batches_from(self, indices: Iterator[Any], length: int, start: int) -> Any:
        """This rank's batches of the items from `start` on, padded or cut as the script's own samplers do."""
        rest: Any = _Lazy(itertools.islice(indices, start, None), max(0, length - start))
        if self.distributor is not None:
            parts, drops = self.distributor.num_replicas, self.distributor.drop_last
            count = len(rest) // parts if drops else -(-len(rest) // parts)
            rest = _Lazy(_strided(indices, start, self.part, parts, count), count)
        for layer, attribute in ((self.batcher, "sampler"), (self.dealer, "batch_sampler")):
            if layer is not None:
                setattr(layer := copy.copy(layer), attribute, rest)
                rest = layer
        return rest

    @property
    def _source_kind(self) -> Any:
        if self.source is None or _iterates_as(self.source, SequentialSampler):
            return "range"
        return "shuffle" if _iterates_as(self.source, RandomSampler, loaded_class(*_SEEDABLE)) else "sampler"


def places_of(division: Division, part: int, batch: int) -> range:
    """Where in a leg's share of the order the items of one rank's batch are."""
    first, size = batch * division.items_per_step, division.batch_size
    if division.split == "stride":
        return range(first + part, first + division.items_per_step, division.parts)
    return range(first + part * size, first + (part + 1) * size)


def has_own_state(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


@dataclass
class _Lazy(Sized):
    items: Iterator[Any]
    length: int

    def __iter__(self) -> Iterator[Any]:
        return self.items

    def __len__(self) -> int:
        return self.length


def _strided(indices: Iterator[Any], start: int, part: int, parts: int, count: int) -> Iterator[Any]:
    order = list(indices)
    yield from (order[(start + part + step * parts) % len(order)] for step in range(count))


def _next_generator(sampler: Any) -> torch.Generator:
    if is_a(sampler, *_SEEDABLE):
        return torch.Generator().manual_seed(sampler.initial_seed + sampler.epoch)
    if isinstance(sampler.generator, torch.Generator):
        return sampler.generator
    stream = torch.Generator().set_state(torch.get_rng_state())
    return stream.manual_seed(int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=stream)))


def _iterates_as(sampler: Any, *kinds: Any) -> bool:
    return any(getattr(type(sampler), "__iter__", None) is kind.__iter__ for kind in kinds if kind is not None)


def _is_plain_batcher(sampler: Any) -> bool:
    return _iterates_as(sampler, BatchSampler, loaded_class(_TORCHDATA, "BatchSampler"))


def _distributes(sampler: Any) -> bool:
    wrappers = (
        loaded_class(f"{package}.utilities.distributed", "DistributedSamplerWrapper")
        for package in ("lightning.fabric", "lightning_fabric")
    )
    return _iterates_as(sampler, DistributedSampler, loaded_class(_TORCHDATA, "StatefulDistributedSampler"), *wrappers)


def _below(sampler: Any) -> Any:
    """Lightning distributes a sampler of the script's by wrapping it as a dataset."""
    wrapped = getattr(sampler, "dataset", None)
    if type(wrapped).__name__ == "_DatasetSamplerWrapper":
        return vars(wrapped)["_sampler"]
    inner = getattr(sampler, "batch_sampler", None)
    return getattr(sampler, "sampler", None) if inner is None else inner


def _layers_of(node: Any) -> list[Any]:
    found: list[Any] = []
    while node is not None and all(node is not each for each in found):
        found.append(node)
        node = _below(node)
    return found
