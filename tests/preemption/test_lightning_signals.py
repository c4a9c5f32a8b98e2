"""Where in a Lightning run a signal may be answered, with and without `save_on_signal`."""

import os
import signal
import time

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, WeightAveraging
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

import sharded_ckpt
from lightning_ckpt import ShardedCheckpointIO
from tests.preemption.loops import Job, Task, with_lightning
from tests.preemption.test_signals import ON, signal_at
from tests.support import ranks
from tests.support.lightning_runs import trainer_for


def fit(task, layout="ddp", validation=None, callbacks=(), **settings):
    """Whether it was ended."""
    plugins = [ShardedCheckpointIO(**task.job.options)]
    settings |= {"max_steps": task.job.steps, "default_root_dir": task.job.folder, "num_sanity_val_steps": 0}
    trainer = trainer_for(layout, plugins=plugins, callbacks=list(callbacks), **settings)
    try:
        trainer.fit(task, DataLoader(range(12)), validation)
    except SystemExit:
        return True
    return False


class Validating(Task):
    def validation_step(self, _):
        time.sleep(0.05)


def signal_in_validation(step):
    def send(trainer, task, batch, number):
        if (trainer.global_step, number, trainer.global_rank) == (step, 0, 0):
            os.kill(os.getpid(), signal.SIGTERM)

    return LambdaCallback(on_validation_batch_start=send)


@pytest.mark.parametrize("rank", [0, 1])
def test_by_default_sigterm_to_one_rank_stops_all_after_one_step(tmp_path, rank):
    def job():
        stopped = []
        note = LambdaCallback(on_exception=lambda trainer, *_: stopped.append(trainer.received_sigterm))
        saving = ModelCheckpoint(tmp_path, "stopped", save_on_exception=True, every_n_epochs=0)
        task = Task(Job(tmp_path, at_step=signal_at(2, rank, signal.SIGTERM)))
        return fit(task, callbacks=[saving, note]), stopped, list(task.job.losses)

    assert ranks.run(2, job) == [(True, [True], [1, 2, 3])] * 2
    assert sharded_ckpt.read(tmp_path / "stopped.ckpt")["global_step"] == 3


@pytest.mark.parametrize(("batches", "step"), [((6, 6), 3), ((6, 2), 4)])
def test_a_save_comes_within_a_validation_only_if_the_ranks_have_equal_shares(tmp_path, batches, step):
    def job():
        validation = DataLoader(range(batches[int(os.environ["RANK"])]))
        settings = {"val_check_interval": 3, "use_distributed_sampler": False}
        return fit(Validating(Job(tmp_path, options=ON)), "ddp", validation, [signal_in_validation(3)], **settings)

    assert ranks.run(2, job, timeout=40) == [True, True]
    assert [each.name for each in tmp_path.glob("checkpoints/signal*")] == [f"signal-step={step}.ckpt"]


def test_no_save_comes_while_an_average_stands_in_for_the_weights(tmp_path):
    def losses(folder, *more):
        task = Validating(Job(tmp_path / folder, options=ON))
        fit(task, "ddp", DataLoader(range(6)), [WeightAveraging(), *more], val_check_interval=3)
        return task.job.losses

    expected, first, rest = ranks.run(1, lambda: [losses("a"), losses("b", signal_in_validation(3)), losses("b")])[0]
    assert list(first) == [1, 2, 3, 4] and first | rest == expected


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_a_modules_own_accumulation_is_not_cut(tmp_path, is_wrapped):
    class Manual(Task):
        automatic_optimization = False

        def training_step(self, _, number):
            self.manual_backward(self.job.loss(self.net, number))
            if number % 4 == 3:
                (optimizer := self.optimizers(use_pl_optimizer=is_wrapped)).step()
                optimizer.zero_grad()

    def losses(folder, **more):
        fit(task := Manual(Job(tmp_path / folder, steps=-1, options=ON, **more)), max_epochs=1)
        return task.job.losses

    interrupted = {"at_step": signal_at(2, 0, signal.SIGTERM)}
    expected, first, rest = ranks.run(1, lambda: [losses("a"), losses("b", **interrupted), losses("b")])[0]
    assert list(first) == [1, 2, 3, 4] and first | rest == expected


def test_the_run_is_all_versions_only_if_the_logger_numbers_them(tmp_path):
    def first_step(steps, name, version=None):
        logger = CSVLogger(tmp_path, name, version)
        logger.log_hyperparams({"rate": 0.1})
        logger.save()
        saving = [ModelCheckpoint(every_n_train_steps=1)]
        return min(
            with_lightning(Job(tmp_path, steps=steps, options={"auto_resume": True}), logger=logger, callbacks=saving)
        )

    def job():
        os.environ["SLURM_JOB_ID"] = "77"
        numbered = [first_step(2, "a"), first_step(4, "a")]
        return numbered, [first_step(*each) for each in ((2, "b", 1), (4, "b", 2), (4, "b", 1), (2, "b", "trial"))]

    assert ranks.run(1, job) == [([1, 3], [1, 1, 3, 1])]


def test_a_validation_may_swap_weights_after_an_overlapped_save(tmp_path):
    class Swapping(Validating):
        @torch.no_grad()
        def on_validation_start(self):
            for each in self.parameters():
                each.neg_()

        on_validation_end = on_validation_start

    def job():
        saving = [ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)]
        task = Swapping(Job(tmp_path, steps=4, options={"overlap": True}))
        fit(task, "ddp", DataLoader(range(1)), saving, val_check_interval=2)
        return dict(task.state_dict())

    (weights,) = ranks.run(1, job)
    torch.testing.assert_close(dict(sharded_ckpt.read(tmp_path / "step=4.ckpt")["state_dict"]), weights, rtol=0, atol=0)
