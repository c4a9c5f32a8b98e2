"""What cannot go on exactly is an error on every rank, and `resume_data=False` begins the epoch afresh."""

import random
from dataclasses import replace

import pytest
from torch.utils.data import DataLoader, Sampler

import sharded_ckpt
from tests.data.hosts import HOSTS, Leg, with_trainer
from tests.data.loaders import SAMPLES, make_loader
from tests.support import ranks
from tests.support.ranks import error_of, our_warnings

AFRESH = {"resume_data": False}


def samples_in(by_rank):
    return sorted(sample for steps in by_rank for step in steps for sample in step.samples)


@pytest.mark.parametrize("host", ["bare", "lightning"])
def test_a_sampler_that_shares_the_data_out_in_its_own_way_cannot_be_divided_again(tmp_path, host):
    leg = Leg(str(tmp_path), "blocks", epochs=1)
    ranks.run(2, HOSTS[host], replace(leg, saves_all=True))

    def resume():
        refusal = error_of(HOSTS[host], replace(leg, resume=3))
        return refusal, HOSTS[host](replace(leg, resume=3, options=AFRESH))

    messages, steps = zip(*ranks.run(3, resume), strict=True)
    assert all(word in ranks.the_same(messages) for word in ("BlocksByRank", "resume_data=False"))
    assert samples_in(steps) == list(range(SAMPLES))
    assert steps[0][0].number == 4


@pytest.mark.parametrize("host", HOSTS)
def test_another_dataset_is_refused_in_mid_epoch_only(tmp_path, host):
    def job():
        leg = Leg(str(tmp_path), batch_size=8)
        HOSTS[host](replace(leg, saves_all=True))
        longer = replace(leg, length=56)
        if host != "trainer":
            assert "had 48 samples, and now has 56" in error_of(HOSTS[host], replace(longer, resume=2))
        afresh = HOSTS[host](replace(longer, resume=2, options=AFRESH))
        assert samples_in([[each for each in afresh if each.epoch == 0]]) == list(range(56))
        if host not in ("bare", "fabric"):  # where a save at the last batch comes before the loop's end
            assert samples_in([HOSTS[host](replace(longer, resume=6))]) == list(range(56))

    ranks.run(1, job)


@pytest.mark.parametrize("change", [{"length": 56}, {"length": 40, "batch_size": 2, "accumulation": 3}])
def test_a_trainer_goes_on_with_another_dataset_as_stock_does_unless_the_ranks_changed_too(tmp_path, change):
    leg = Leg(str(tmp_path), batch_size=4)
    other = replace(leg, resume=2, **change)

    def job():
        with_trainer(replace(leg, steps=2))
        with our_warnings() as said:
            steps = with_trainer(other)
        return steps, with_trainer(other, is_stock=True), said

    by_rank = ranks.run(2, job)
    for ours, stock, _ in by_rank:
        assert ours[0].number == 3
        assert [each._replace(epoch=0) for each in ours] == [each._replace(epoch=0) for each in stock]
    assert ["data has changed" in each for *_, said in by_rank for each in said] == [True]
    assert "had 48 samples" in ranks.the_same(ranks.run(3, error_of, with_trainer, other))


def test_a_trainer_that_had_finished_goes_on_with_other_data_on_other_ranks(tmp_path):
    leg = Leg(str(tmp_path), batch_size=4, saves_all=True)
    ranks.run(2, lambda: with_trainer(leg, max_steps=2))

    def go_on():
        with our_warnings() as said:
            steps = with_trainer(replace(leg, resume=2, length=56, batch_size=8), max_steps=4)
        return [each.number for each in steps], said

    ((steps, said),) = ranks.run(1, go_on)
    assert steps == [3, 4] and sum("data has changed" in each for each in said) == 1


def saved_after(path, loader, batches):
    sharded_ckpt.save(path, {"loader": loader})
    iterator = iter(loader)
    seen = [next(iterator) for _ in range(batches)]
    sharded_ckpt.save(path, {"loader": loader})
    return seen


def test_a_sampler_that_does_not_repeat_itself_is_an_error(tmp_path):
    class Unseeded(Sampler):
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(SAMPLES), SAMPLES))

    saved_after(tmp_path, DataLoader(range(SAMPLES), 8, sampler=Unseeded()), 2)
    sharded_ckpt.load(tmp_path, {"loader": (loader := DataLoader(range(SAMPLES), 8, sampler=Unseeded()))})
    assert "does not give the same order again" in error_of(list, loader)


def test_workers_that_deliver_in_any_order_are_an_error(tmp_path):
    def job():
        make_loader("workers")
        saved_after(tmp_path, DataLoader(range(SAMPLES), 8, num_workers=2, in_order=False), 2)
        return error_of(sharded_ckpt.load, tmp_path, {"loader": DataLoader(range(SAMPLES), 8)})

    assert "in_order=False" in ranks.run(1, job)[0]


def test_a_stream_of_each_ranks_own_and_a_loader_with_its_own_state_cannot_be_divided_again(tmp_path):
    class Counting(DataLoader):
        def state_dict(self):
            return {"batches": 2}

        def load_state_dict(self, state):
            raise AssertionError

    makers = {"stream": lambda: make_loader("stream"), "own": lambda: Counting(range(SAMPLES))}

    def resume():
        for name, make in makers.items():
            assert "resume_data=False" in error_of(sharded_ckpt.load, tmp_path / name, {"loader": make()})
            sharded_ckpt.load(tmp_path / name, {"loader": (loader := make())}, **AFRESH)
            assert len(list(loader)) in (SAMPLES, SAMPLES // 2)

    ranks.run(2, lambda: [saved_after(tmp_path / name, make(), 2) for name, make in makers.items()])
    ranks.run(1, resume)
