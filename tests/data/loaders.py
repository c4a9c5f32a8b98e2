"""Ordinary loaders over the numbers below `SAMPLES`, so that a batch says which samples it holds."""

import random

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    get_worker_info,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support.training import rank_and_size
from tests.support.versions import older_than

SAMPLES = 48


class Numbers:
    """Notes what is loaded. With `noise`, it draws random numbers as an augmentation would."""

    loaded = []  # noqa: RUF012

    def __init__(self, length=SAMPLES, noise=False):
        self.length, self.noise = length, noise

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index)
        drawn = torch.rand(()).item() + random.random() + (np.random.rand() if get_worker_info() else 0)
        return {"x": float(index) + self.noise * drawn / 4}


class OwnSampler(Sampler):
    """Knows nothing of ranks, and counts its epochs by itself."""

    def __init__(self, length):
        self.length, self.passes = length, 0

    def __len__(self):
        return self.length

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(self.length), self.length))


class OwnBatches:
    """Batches of two to four samples."""

    def __init__(self, length):
        self.length, self.generator = length, random.Random(0)

    def __len__(self):
        return self.length // 3

    def __iter__(self):
        order = self.generator.sample(range(self.length), self.length)
        return iter(
            [batch for at in range(0, self.length, 6) for batch in (order[at : at + 2], order[at + 2 : at + 6])]
        )


class BlocksByRank(Sampler):
    """Shares the data out in a way of its own."""

    def __init__(self, length):
        rank, size = rank_and_size()
        self.indices = range(rank * length // size, (rank + 1) * length // size)

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        return iter(self.indices)


class Stream(IterableDataset):
    """All of the numbers, shared out among workers."""

    def __iter__(self):
        worker = get_worker_info()
        numbers = range(SAMPLES) if worker is None else range(worker.id, SAMPLES, worker.num_workers)
        return ({"x": float(each)} for each in numbers)


class StatefulStream(IterableDataset):
    def __init__(self):
        self.next = 0

    def __iter__(self):
        while self.next < SAMPLES:
            self.next += 1
            Numbers.loaded.append(self.next - 1)
            yield {"x": float(self.next - 1)}
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def _rows(shards):
    for shard in shards:
        yield from ({"x": float(each)} for each in range(shard * SAMPLES // 12, (shard + 1) * SAMPLES // 12))


def datasets_stream(shuffled=False, by_node=False):
    import datasets
    from datasets.distributed import split_dataset_by_node

    datasets.config.HF_DATASETS_CACHE = "cache"
    stream = datasets.IterableDataset.from_generator(_rows, gen_kwargs={"shards": list(range(12))})
    one_at_a_time = {} if older_than("datasets", "5") else {"max_buffer_input_shards": 1}
    stream = stream.shuffle(seed=1, buffer_size=6, **one_at_a_time) if shuffled else stream
    return split_dataset_by_node(stream, *rank_and_size()) if by_node else stream


def make_loader(kind, batch_size=2, *, distributes=False, length=SAMPLES, noise=False):
    """`kind` is words. With `distributes`, the script shares the data out, and otherwise its host does."""
    torch.multiprocessing.set_start_method("fork", force=True)  # for the workers
    words = set(kind.split())
    settings = {"num_workers": 2 * bool(words & {"workers", "persistent"}), "persistent_workers": "persistent" in words}
    make = StatefulDataLoader if "stateful" in words else DataLoader
    if "datasets" in words:
        return make(datasets_stream("shuffled" in words, distributes), batch_size=batch_size, **settings)
    if "stream" in words:
        return make(StatefulStream() if "stateful" in words else Stream(), batch_size=batch_size, **settings)
    data, sampler = Numbers(length, noise), None
    if "own-batches" in words:
        return make(data, batch_sampler=OwnBatches(length), **settings)
    if "blocks" in words or "own-sampler" in words:
        sampler = (BlocksByRank if "blocks" in words else OwnSampler)(length)
    elif distributes and rank_and_size()[1] > 1:
        sampler = DistributedSampler(data, shuffle="shuffled" in words, drop_last="dropping" in words)
    settings["generator"] = torch.Generator().manual_seed(5) if "generator" in words else None
    if "batch-sampler" in words:
        batches = BatchSampler(sampler or RandomSampler(data), batch_size, "dropping" in words)
        return make(data, batch_sampler=batches, **settings)
    shuffle = sampler is None and "shuffled" in words
    return make(
        data, batch_size=batch_size, shuffle=shuffle, sampler=sampler, drop_last="dropping" in words, **settings
    )
