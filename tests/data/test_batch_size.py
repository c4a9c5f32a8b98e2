"""The global batch is kept on request, and otherwise its change is reported."""

from dataclasses import replace

import pytest

from tests.data.hosts import HOSTS, Leg, with_lightning
from tests.support import ranks
from tests.support.ranks import error_of, our_warnings

KEEP = {"keep_batch_size": True}
ACCUMULATING = ["lightning", "accelerate", "trainer"]


def joined(by_rank):
    """Each step's number, epoch, samples on all ranks, and rate."""
    steps = zip(*by_rank, strict=True)
    return [
        (*each[0][:2], sorted(sample for rank in each for sample in rank.samples), round(each[0].rate, 9))
        for each in steps
    ]


@pytest.mark.parametrize("host", ACCUMULATING)
def test_the_steps_are_those_of_the_uninterrupted_run_at_any_size(tmp_path, host):
    leg = Leg(str(tmp_path), batch_size=2, accumulation=3, length=72, options=KEEP)
    whole = joined(ranks.run(2, HOSTS[host], replace(leg, saves_all=True)))
    grown = joined(ranks.run(3, HOSTS[host], replace(leg, resume=1, steps=2)))
    shrunk = joined(ranks.run(1, HOSTS[host], replace(leg, resume=3)))
    assert (len(whole), grown + shrunk[:1]) == (12, whole[1:4])
    # One process may shuffle a later epoch in another way.
    assert [(*each[:2], len(each[2]), each[3]) for each in shrunk] == [(*each[:2], 12, each[3]) for each in whole[3:]]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp2", "zero2"])
def test_a_strategy_that_loads_late_keeps_the_batch_the_schedule_and_the_validation_interval(tmp_path, layout):
    def fit(leg):
        from tests.data.hosts import Task

        validated = []

        class Validates(Task):
            def configure_model(self):
                if layout == "fsdp2":
                    from torch.distributed.fsdp import fully_shard

                    fully_shard(self.model.net, mesh=self.device_mesh["data_parallel"])

            def val_dataloader(self):
                return [0]

            def validation_step(self, _):
                validated.append(self.global_step)

            def on_before_optimizer_step(self, optimizer):
                if not self.trainer.fit_loop._should_accumulate():
                    super().on_before_optimizer_step(optimizer)

        return with_lightning(leg, Validates, layout, val_check_interval=6), validated

    leg = Leg(str(tmp_path), batch_size=2, accumulation=3, options=KEEP)
    whole, validated = zip(*ranks.run(2, fit, replace(leg, saves_all=True)), strict=True)
    resumed, again = zip(*ranks.run(3, fit, replace(leg, resume=1)), strict=True)
    assert joined(resumed) == joined(whole)[1:]
    assert validated[0] == again[0] == [2, 4, 6, 8]


@pytest.mark.parametrize("host", HOSTS)
def test_a_change_is_reported_once_and_is_an_error_if_it_was_to_be_prevented(tmp_path, host):
    def resume():
        message = error_of(HOSTS[host], replace(leg, resume=2, options=KEEP))
        with our_warnings() as said:
            HOSTS[host](replace(leg, resume=2))
        return message, [each for each in said if "global batch" in each]

    leg = Leg(str(tmp_path), epochs=1)
    ranks.run(2, HOSTS[host], replace(leg, steps=2))
    messages, said = zip(*ranks.run(3, resume), strict=True)
    assert "keep_batch_size cannot keep the saved run's global batch of 4 samples" in ranks.the_same(messages)
    assert list(map(len, said)) == [1, 0, 0]
    assert "the global batch was 4 samples and is now 6" in said[0][0]


@pytest.mark.slow
def test_a_trainer_keeps_the_batch_under_deepspeed(tmp_path):
    from tests.with_accelerate.test_trainer import train

    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "ours": "keep_batch_size=true"}
    whole = ranks.run(2, train, tmp_path / "a", "zero2", **sizes)[0]
    resumed = ranks.run(3, train, tmp_path / "b", "zero2", resume=tmp_path / "a/checkpoint-3", **sizes)[0]
    assert resumed == pytest.approx(whole, rel=1e-4)
