"""Streams, which can be read only from their start. At another size, each rank reads on in some old ranks' streams."""

import copy
import dataclasses
import itertools
import math
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils import worker as torch_worker

from sharded_ckpt.adapters.libraries import is_a
from sharded_ckpt.adapters.loaders.passes import digest
from sharded_ckpt.adapters.loaders.position import Division, Leg, Order, Position, Split, cannot_resume
from sharded_ckpt.adapters.loaders.sampler_state import global_streams_kept
from sharded_ckpt.adapters.loaders.samplers import length_of

_DATASETS = "datasets.iterable_dataset"
Batches = Iterator[list[Any]]


def is_datasets_stream(dataset: Any) -> bool:
    return is_a(dataset, _DATASETS, "IterableDataset")


class StreamView:
    def __init__(self, loader: Any, readers: int, unsharded: tuple[Any, int, int] | None) -> None:
        """`unsharded` is what a host called `shard` on, with the number of parts and this rank's."""
        dataset: Any = getattr(loader, "dataset", None)
        self.loader, self.dataset, self.whole, self.part, self.layers = loader, dataset, dataset, 0, [dataset]
        parts, nodes = readers, self.dataset._distributed if is_datasets_stream(self.dataset) else None
        split: Split = "whole" if readers == 1 else "unknown"
        if is_a(self.dataset, "accelerate.data_loader", "IterableDatasetShard"):
            split, parts, self.part = "slices", self.dataset.num_processes, self.dataset.process_index
            self.whole = self.dataset = self.dataset.dataset
            self.layers.append(self.dataset)
        elif unsharded is not None and nodes is None:
            split, (self.whole, parts, self.part) = "shards", unsharded
        elif unsharded is None and nodes is not None:
            split, parts, self.part = "nodes", nodes.world_size, nodes.rank
        self.is_divisible = isinstance(self.dataset, IterableDataset) and loader.batch_sampler is not None
        if not isinstance(self.dataset, IterableDataset):
            self.layers = [getattr(getattr(loader, "batch_sampler", None), "sampler", None)]
        self.layers.append(loader)
        size, drops = getattr(loader, "batch_size", None) or 1, getattr(loader, "drop_last", False)
        self.division = Division(split, parts, size, drops, getattr(loader, "num_workers", 0))
        self.samples_per_step = self.division.items_per_step

    def next_order(self) -> Order | None:
        """A `datasets` stream is known by its shards and the seeds of its shuffles."""
        if not is_datasets_stream(self.whole):
            return None
        stages = _stages_of(self.whole._ex_iterable)
        seeds = [each.generator.bit_generator.state for each in stages if getattr(each, "generator", None) is not None]
        return Order("sampler", f"datasets({digest(seeds)})", None, self.whole._ex_iterable.num_shards)

    @property
    def forgets_samples(self) -> bool:
        """The state of a `datasets` stream leaves out what is in its shuffle buffer."""
        return is_datasets_stream(self.dataset) and any(
            hasattr(each, "buffer_size") for each in _stages_of(self.dataset._ex_iterable)
        )

    def require_divisible(self, saved: Position) -> None:
        if saved.division == self.division and len(saved.legs) == 1:
            return
        name = type(self.loader if self.dataset is None else self.dataset).__name__
        if "unknown" in (saved.division.split, self.division.split) or not (
            self.is_divisible or (isinstance(self.dataset, IterableDataset) and saved.division.batch_size == 1)
        ):
            raise cannot_resume(f"the ranks, workers or batch size have changed, and {name} cannot be divided again")
        if saved.order != self.next_order():
            raise cannot_resume("the stream has other shards than it had, or a shuffle with another seed or none")
        if saved.order is None and len(saved.legs) == 1 and 0 in saved.checks:
            division = saved.division
            with global_streams_kept():
                first = next(_round_robin(self.rest(saved.with_batches(0).legs).of_old_rank(0, 0)), [])
                own = first[saved.part * division.batch_size :][: division.batch_size]
                if not own or digest(self.collate(own)) != saved.checks[0]:
                    raise cannot_resume(f"{name} does not give the same samples again, so it cannot be divided again")

    def batches_left(self, saved: Position) -> int | None:
        if (length := length_of(self.loader)) is None:
            return None
        done = sum(leg.batches * leg.division.items_per_step for leg in saved.legs)
        return max(0, length - done // self.division.items_per_step)

    def rest(self, legs: list[Leg]) -> "RestOfStream":
        return RestOfStream(self.whole, legs, self.part, getattr(self.dataset, "epoch", 0))

    def collate(self, samples: list[Any]) -> Any:
        return self.loader.collate_fn(samples if self.is_divisible else samples[0])


@dataclasses.dataclass
class RestOfStream(IterableDataset[list[Any]]):
    """One rank's batches in the last of an epoch's legs, each as a list of samples."""

    whole: Any
    legs: list[Leg]
    part: int
    epoch: int

    def __iter__(self) -> Batches:
        return self._of_worker(len(self.legs) - 1, self.part, getattr(get_worker_info(), "id", 0))

    def of_old_rank(self, leg: int, part: int) -> list[Batches]:
        """For each of its workers, the batches that were not trained on in that leg."""
        workers = [self._of_worker(leg, part, each) for each in range(self.legs[leg].division.workers or 1)]
        deque(itertools.islice(_round_robin(workers), self.legs[leg].batches), maxlen=0)
        return workers

    def _of_worker(self, leg: int, part: int, worker: int) -> Batches:
        division = self._division(leg)
        if leg == 0:
            yield from _dealt(self._from_start(part, worker), division, 1, 0)
            return
        # The fewest new ranks that can share some old ranks' streams evenly form a group, and all read those.
        old = self._division(leg - 1)
        groups = math.gcd(old.parts, division.parts)
        group, seat = divmod(part, seats := division.parts // groups)
        old_parts = range(group * old.parts // groups, (group + 1) * old.parts // groups)
        sources = list(itertools.product(old_parts, range(old.workers or 1)))[worker :: division.workers or 1]
        rests = {each: self.of_old_rank(leg - 1, each) for each in dict(sources)}
        samples = itertools.chain.from_iterable(_round_robin([rests[each][number] for each, number in sources]))
        yield from _dealt(samples, division, seats, seat)

    def _division(self, leg: int) -> Division:
        division = self.legs[leg].division
        if leg == 0 and division.split == "slices":  # the ranks cut up the batches of one stream
            return Division("whole", 1, division.items_per_step, division.drop_last, division.workers)
        return division

    def _from_start(self, part: int, worker: int) -> Iterator[Any]:
        division, dataset = self._division(0), copy.copy(self.whole)
        if is_datasets_stream(dataset):
            dataset = copy.deepcopy(dataset)  # its stages keep their place in themselves
            nodes, dataset._distributed, dataset._starting_state_dict = dataset._distributed, None, None
            if division.split == "shards":
                dataset = dataset.shard(division.parts, part)
            elif division.split == "nodes":
                nodes = nodes or sys.modules[_DATASETS].DistributedConfig(0, 1)
                dataset._distributed = dataclasses.replace(nodes, rank=part, world_size=division.parts)
            dataset.set_epoch(self.epoch)
        # A dataset takes its worker's share by asking torch, as it begins.
        info = torch_worker.WorkerInfo(id=worker, num_workers=division.workers, seed=0, dataset=dataset)
        real, torch_worker._worker_info = torch_worker._worker_info, info if division.workers else None
        try:
            first = list(itertools.islice(samples := iter(dataset), 1))
        finally:
            torch_worker._worker_info = real
        return itertools.chain(first, samples)


def _dealt(samples: Iterator[Any], division: Division, seats: int, seat: int) -> Batches:
    """One seat's batches. Every seat gets as many, or some ranks would wait for ever, so the last may be smaller."""
    size = seats * division.batch_size
    current = list(itertools.islice(samples, size))
    while current and not (division.drop_last and len(current) < size):
        following = list(itertools.islice(samples, size))
        if 0 < len(following) < seats and not division.drop_last:
            # Too few are left for each seat to get one: the last two rounds share, or with batches of one, repeat.
            lent = current[len(following) - seats :]
            current, following = current[: -len(lent)] if division.batch_size > 1 else current, lent + following
        yield current[seat::seats] or [current[seat % len(current)]]
        current = following


def _round_robin(sources: Iterable[Batches]) -> Batches:
    """In the order in which a loader takes batches from its workers."""
    waiting = deque(sources)
    while waiting:
        if (batch := next(source := waiting.popleft(), None)) is not None:
            waiting.append(source)
            yield batch


def _stages_of(stage: Any) -> list[Any]:
    inner = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", ())
    return [stage, *itertools.chain.from_iterable(map(_stages_of, inner))]
