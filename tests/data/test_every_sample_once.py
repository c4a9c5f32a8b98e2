"""Runs are interrupted at random steps, several times, and go on with other ranks and batch sizes."""

import itertools
import os
import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.data.hosts import HOSTS, Leg
from tests.data.loaders import SAMPLES
from tests.support import ranks
from tests.support.versions import older_than

SEEDS = range(12) if os.environ.get("SHARDED_CKPT_SOAK") else [0]
COMMON = [
    "in-order",
    "shuffled",
    "shuffled generator",
    "shuffled stateful",
    "shuffled dropping",
    "batch-sampler shuffled",
]
STREAMS = ["datasets", "datasets shuffled stateful", "datasets workers"]
OWN_BATCHES = [] if older_than("accelerate", "1.16") else ["own-batches"]  # which an older one cannot pad
LOADERS = {
    "bare": [*COMMON, *STREAMS, "shuffled workers", "shuffled stateful persistent"],
    "fabric": ["shuffled", "shuffled stateful", "own-sampler"],
    "lightning": [*COMMON, *STREAMS, "shuffled stateful workers", "own-sampler"],
    "accelerate": [
        *(*COMMON, *STREAMS, "shuffled seedable", "shuffled workers", "own-sampler", *OWN_BATCHES, "shuffled split"),
        *("shuffled dispatched", "stream", "stream dispatched", "datasets stateful dispatched"),
    ],
    "trainer": ["shuffled", "shuffled dropping", "shuffled workers"],
}


def run_legs(host, sizes, jobs):
    """Each job is a list of legs, one for each size. Returns for each job its steps, each as a list by rank."""
    steps = [[] for _ in jobs]
    for number, size in enumerate(sizes):
        legs = [replace(job[number], resume=len(done) or None) for job, done in zip(jobs, steps, strict=True)]
        results = ranks.run(size, lambda legs=legs: list(map(host, legs)), timeout=400)
        for done, by_rank in zip(steps, zip(*results, strict=True), strict=True):
            done += zip(*by_rank, strict=True)
    return steps


def faults_in(steps, leg):
    """Only an epoch's last step may repeat samples, and only a loader that drops some may leave them out."""
    faults = [] if [each[0].number for each in steps] == list(range(1, len(steps) + 1)) else ["the steps jump"]
    epochs = {epoch: list(group) for epoch, group in itertools.groupby(steps, lambda each: each[0].epoch)}
    for epoch, (*earlier, last) in epochs.items():
        counts = Counter(sample for step in earlier for rank in step for sample in rank.samples)
        missing = set(range(leg.length)).difference(counts, *(rank.samples for rank in last))
        if twice := [sample for sample, count in counts.items() if count > 1]:
            faults.append(f"epoch {epoch} repeats {twice}")
        if len(missing) >= (3 * 3 if "dropping" in leg.loader else 1):
            faults.append(f"epoch {epoch} lacks {missing}")
    return faults + ([] if list(epochs) == list(range(leg.epochs)) else [f"the epochs are {list(epochs)}"])


def faults_of_schedule(steps):
    """A linear decay goes down at every step, never by much more than a step's worth, and ends near zero."""
    rates = [each[0].rate / steps[0][0].rate for each in steps]
    drops, longest = [a - b for a, b in itertools.pairwise(rates)], 2 * 3 * 3 * 2 / (3 * SAMPLES)
    is_smooth = all(0 < drop < longest or rate == 0 for drop, rate in zip(drops, rates, strict=False))
    wasted = sum(len(rank.samples) for each in steps for rank in each if not rank.rate) / (3 * SAMPLES)
    return [] if is_smooth and max(rates[-1], wasted) < longest else [f"the rates are {rates}"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("host", HOSTS)
def test_each_epoch_has_each_sample_once(tmp_path, host, seed):
    generator = random.Random(f"{host} {seed}")
    sizes = [*generator.sample([1, 2, 3], 3), generator.choice([2, 3])]

    def job(kind):
        is_stream = "datasets" in kind or "stream" in kind
        length = SAMPLES if is_stream or "own-batches" in kind else generator.randint(SAMPLES, SAMPLES + 9)
        first = Leg(f"{tmp_path}/{kind}", kind, epochs=3, length=length)
        legs = []
        for _ in sizes:
            # Without a length, Accelerate pads each worker's last batch, and a Trainer's stream has no epochs.
            size = 6 if "split" in kind else 2 if is_stream else generator.randint(1, 3)
            accumulation = 1 if host in ("bare", "fabric") else generator.randint(1, 2)
            legs.append(replace(first, batch_size=size, accumulation=accumulation, steps=generator.randint(1, 3)))
        return [*legs[:-1], replace(legs[-1], steps=None)]

    jobs = list(map(job, LOADERS[host]))
    faults = {}
    for (leg, *_), steps in zip(jobs, run_legs(HOSTS[host], sizes, jobs), strict=True):
        has_length = "datasets" not in leg.loader and "stream" not in leg.loader
        faults[leg.loader] = faults_in(steps, leg) + (faults_of_schedule(steps) if has_length else [])
    assert {kind: each for kind, each in faults.items() if each} == {}, sizes
