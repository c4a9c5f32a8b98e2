"""SLURM's signal, which finds each rank at another point."""

import os
import signal

import lightning.pytorch as pl
import pytest
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch.utils.data import DataLoader

import sharded_ckpt
from lightning_ckpt import ShardedCheckpointIO
from tests.storage.states import never_commit
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.lightning_runs import ChecksLayout, Task, task_for, trainer_for
from tests.support.training import by_name, stored_by_name


def slurm_trainer(folder, layout, callbacks=(), **kwargs):
    size, rank = os.environ["WORLD_SIZE"], os.environ["RANK"]
    os.environ.update(SLURM_JOB_ID="1", SLURM_NTASKS=size, SLURM_NTASKS_PER_NODE=size, SLURM_NODEID="0")
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, PATH=f"{folder}:{os.environ['PATH']}")
    plugins = [ShardedCheckpointIO(async_save=True, timeout=30), SLURMEnvironment()]
    callbacks = [*callbacks, ChecksLayout(layout, int(size))]
    return trainer_for(layout, callbacks=callbacks, plugins=plugins, default_root_dir=folder, **kwargs)


class Signalled(pl.Callback):
    """`where` has a hook's name and a step for each rank."""

    def __init__(self, where):
        self.where, self.states = list(where), {}

    def on_before_optimizer_step(self, trainer, *_):
        self.signal(trainer, "before the step")

    def on_train_batch_end(self, trainer, task, *_):
        self.states[trainer.global_step] = by_name(task, trainer.optimizers[0])
        self.signal(trainer, "after the step")

    def on_validation_batch_start(self, trainer, *_):
        self.signal(trainer, "in validation")

    def signal(self, trainer, hook):
        if self.where[trainer.global_rank] == (hook, trainer.global_step):
            self.where[trainer.global_rank] = None
            signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize(
    ("layout", "where", "step"),
    [
        ("ddp", [("before the step", 2), ("after the step", 3)], 4),
        ("fsdp2", [("before the step", 2), ("after the step", 3)], 4),
        ("fsdp2", [("before the step", 0), ("before the step", 2)], 2),  # the later signal starts no second save
        ("ddp", [("after the step", 5), ("in validation", 5)], 5),
        ("ddp", [None, ("before the step", 2)], 4),  # one rank's is enough
        ("ddp", [("after the step", 6), ("after the step", 6)], 6),  # the last
    ],
)
def test_all_ranks_commit_one_step_before_the_job_is_requeued(tmp_path, layout, where, step):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f"#!/bin/sh\ncp -r {tmp_path}/hpc_ckpt_1.ckpt {tmp_path}/as-requeued\n")
    scontrol.chmod(0o755)

    def fit():
        trainer = slurm_trainer(
            tmp_path, layout, [callback := Signalled(where)], max_steps=6, check_val_every_n_epoch=5
        )
        trainer.fit(task_for(layout), val_dataloaders=DataLoader(range(4)))
        return callback.states

    states, _ = ranks.run(2, fit)
    tree = sharded_ckpt.read(tmp_path / "as-requeued")
    # A rank may learn of the other's signal only at the end of the next step.
    assert tree["global_step"] in (step, step + 1) and len(list(tmp_path.glob("hpc_ckpt_*"))) == 1
    assert_identical(stored_by_name(tree["state_dict"], tree["optimizer_states"][0]), states[tree["global_step"]])


def test_a_job_killed_in_its_first_requeue_save_starts_afresh(tmp_path):
    sharded_ckpt.save(tmp_path / "hpc_ckpt_1.ckpt", {"global_step": 9})
    never_commit(tmp_path / "hpc_ckpt_1.ckpt")

    def fit():
        with ranks.our_warnings() as said:
            slurm_trainer(tmp_path, "ddp", max_steps=2).fit(task := Task())
        return len(task.losses), said

    (steps, said), _ = ranks.run(2, fit)
    assert steps == 2 and "starts afresh" in said[0]
