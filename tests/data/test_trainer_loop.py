"""A Trainer's evaluations, and what depends on them, are those of the uninterrupted run."""

from dataclasses import replace

import pytest
import transformers

from tests.data.hosts import Leg, with_trainer
from tests.support import ranks
from tests.support.versions import older_than
from tests.with_accelerate.test_trainer import train


def test_a_plateau_schedule_and_early_stopping_resume_from_mid_epoch_and_from_a_last_step(tmp_path):
    def run(resume):
        def subclass(base):
            class Stops(base):
                def __init__(self, *args, callbacks, **kwargs):
                    super().__init__(*args, callbacks=[*callbacks, transformers.EarlyStoppingCallback(3)], **kwargs)

                def evaluation_loop(self, *args, **kwargs):
                    output = super().evaluation_loop(*args, **kwargs)
                    output.metrics["eval_lateness"] = self.state.global_step
                    return output

            return Stops

        def history(trainer):
            kept = ("step", "loss", "learning_rate", "eval_lateness")
            return [[each.get(key) for key in kept] for each in trainer.state.log_history[:-1]]

        settings = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}}
        settings |= {"metric_for_best_model": "lateness", "greater_is_better": False, "eval_strategy": "epoch"}
        return train(
            tmp_path,
            resume=resume,
            subclass=subclass,
            after=history,
            max_steps=40,
            save_steps=2,
            dropout=0.1,
            **settings,
        )

    def job():
        whole = run(None)
        return whole[-1][0], [step for step in (6, 8, 12) if run(tmp_path / f"checkpoint-{step}") != whole]

    assert ranks.run(1, job) == [(16, [])]


def test_a_limit_in_steps_is_reached_though_the_epochs_have_become_longer(tmp_path):
    leg = Leg(str(tmp_path), batch_size=6)
    ranks.run(2, with_trainer, replace(leg, steps=9), max_steps=16)
    (steps,) = ranks.run(1, with_trainer, replace(leg, resume=9), max_steps=16)
    assert [each[:2] for each in steps] == [(step, 2 + (step == 16)) for step in range(10, 17)]


def test_samples_grouped_by_length_go_on_with_the_global_batch_kept(tmp_path):
    grouping = (
        {"group_by_length": True} if older_than("transformers", "5") else {"train_sampling_strategy": "group_by_length"}
    )
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "ours": "keep_batch_size=true"}
    settings = {"max_steps": 4, "save_steps": 2, **sizes, **grouping}
    whole = ranks.run(2, train, tmp_path / "a", **settings)[0]
    resumed = ranks.run(3, train, tmp_path / "b", resume=tmp_path / "a/checkpoint-2", **settings)[0]
    assert resumed == pytest.approx(whole, rel=1e-4)
