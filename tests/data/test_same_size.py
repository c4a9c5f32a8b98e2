"""At the same size a resumed run has the batches, rates and losses of one that was never interrupted."""

import itertools
from dataclasses import replace

import pytest

from tests.data.hosts import HOSTS, Leg, with_trainer
from tests.data.loaders import Numbers
from tests.support import ranks

COMMON = ["in-order", "shuffled", "shuffled generator", "shuffled stateful", "shuffled dropping batch-sampler"]
WORKERS = ["shuffled workers", "shuffled persistent", "shuffled stateful workers", "stream workers"]
STREAMS = ["stream", "stream stateful", "datasets stateful", "datasets shuffled stateful"]
LOADERS = {
    "bare": [*COMMON, *WORKERS, *STREAMS, "blocks", "own-sampler", "own-batches"],
    "fabric": ["shuffled", "shuffled stateful"],
    "lightning": [*COMMON, *WORKERS, *STREAMS, "blocks", "own-sampler"],
    "accelerate": [
        *(*COMMON, *WORKERS, *STREAMS, "own-sampler", "shuffled split", "shuffled seedable stateful workers"),
        *("shuffled dispatched", "stream dispatched", "stream stateful dispatched"),
    ],
    "trainer": ["shuffled", "shuffled workers"],
}


@pytest.mark.slow
@pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.long), 2])
@pytest.mark.parametrize("host", HOSTS)
def test_a_resume_from_any_step_is_bit_identical(tmp_path, host, size):
    def compare(kind):
        has_workers, accumulation = "workers" in kind or "persistent" in kind, 1 if host in ("bare", "fabric") else 2
        leg = Leg(
            f"{tmp_path}/{kind}",
            kind,
            6 if "split" in kind else 4 if host == "bare" else 12 // size // accumulation,
            accumulation,
            length=54,
            noise=not has_workers or host != "bare",  # test_worker_streams.py has that one
        )
        whole = HOSTS[host](replace(leg, saves_all=True))
        ends = [each.number for each, following in itertools.pairwise(whole) if each.epoch < following.epoch]
        steps = {1, 2, ends[0] - 1, ends[0], ends[0] + 2} if not has_workers else {1, 2, ends[0]}
        return [step for step in sorted(steps) if HOSTS[host](replace(leg, resume=step)) != whole[step:]]

    for inexact in ranks.run(size, lambda: {kind: compare(kind) for kind in LOADERS[host]}, timeout=400):
        assert {kind: steps for kind, steps in inexact.items() if steps} == {}


@pytest.mark.parametrize("kind", ["stream dispatched", "datasets shuffled"])
def test_a_trainers_stream_resumes_exactly_in_any_pass_over_it(tmp_path, kind):
    def compare():
        leg = Leg(str(tmp_path), kind, 3, 2)
        whole = with_trainer(replace(leg, saves_all=True), max_steps=10)
        assert [each.epoch for each in whole] == [0] * 4 + [1] * 4 + [2] * 2
        return [step for step in (1, 4, 6) if with_trainer(replace(leg, resume=step), max_steps=10) != whole[step:]]

    assert ranks.run(2, compare) == [[], []]


@pytest.mark.parametrize("host", HOSTS)
def test_skipped_samples_are_not_loaded(tmp_path, host):
    def loaded(kind):
        leg = Leg(f"{tmp_path}/{kind}", kind, 4, epochs=1)
        HOSTS[host](replace(leg, steps=7))
        trained = [sample for each in HOSTS[host](replace(leg, resume=7)) for sample in each.samples]
        return len(trained), Numbers.loaded == trained

    kinds = ["shuffled"] if host == "trainer" else ["shuffled", "shuffled stateful", "stream stateful"]
    assert ranks.run(1, lambda: list(map(loaded, kinds))) == [[(20, True)] * len(kinds)]
