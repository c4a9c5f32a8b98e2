"""A signal to one rank saves one step on all, and the same command goes on from it."""

import contextlib
import functools
import os
import signal
import subprocess
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import accelerate_ckpt
import sharded_ckpt
from sharded_ckpt.ranks.channel import Channel
from tests.preemption.loops import LOOPS, Job, bare, with_accelerate, with_lightning
from tests.storage.states import before
from tests.support import ranks
from tests.support.accelerate_runs import accelerator_for

ON = {"auto_resume": True, "save_on_signal": True}
ALL = LOOPS | {"accelerate with no loader": functools.partial(with_accelerate, has_loader=False)}


def signal_at(when, rank, number):
    """The rank's peers are inside a collective meanwhile."""

    def at_step(step):
        if (step, dist.get_rank()) == (when, rank):
            time.sleep(0.1)
            os.kill(os.getpid(), number)
            time.sleep(0.3)

    return at_step


def until_exit(loop, job):
    try:
        loop(job)
    except SystemExit as ending:
        return ending.code, job.losses
    return 0, job.losses


@pytest.mark.slow
@pytest.mark.parametrize("host", ALL)
def test_sigterm_to_one_rank_saves_and_exits_and_a_restart_goes_on(tmp_path, host):
    def first():
        expected = ALL[host](Job(tmp_path / "whole", options={"auto_resume": True}))
        return expected, *until_exit(
            ALL[host], Job(tmp_path / "run", options=ON, at_step=signal_at(4, 1, signal.SIGTERM))
        )

    expected, status, before_it = ranks.the_same(ranks.run(2, first))
    after_it = ranks.run(3, ALL[host], Job(tmp_path / "run", options=ON))[0]
    assert (status, list(before_it), list(after_it)) == (143, [1, 2, 3, 4], [5, 6, 7, 8])
    assert before_it | after_it == pytest.approx(expected, rel=1e-4)


def test_sigusr1_saves_and_trains_on_and_the_scripts_handler_runs_afterwards(tmp_path):
    def job():
        seen = []
        signal.signal(signal.SIGUSR1, handler := lambda *_: seen.append(sorted(os.listdir(tmp_path))))
        losses = bare(Job(tmp_path, options=ON, at_step=signal_at(3, 0, signal.SIGUSR1)))
        assert signal.getsignal(signal.SIGUSR1) is handler and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        return seen, len(losses)

    assert ranks.run(3, job) == [([["step-3"]], 8)] * 3


def test_a_signal_after_the_last_step_is_still_answered(tmp_path):
    def job():
        with pytest.raises(SystemExit), sharded_ckpt.Checkpointer(tmp_path, save_on_signal=True) as checkpoints:
            checkpoints.step(1, {"step": 0})
            dist.barrier()
            signal_at(1, 1, signal.SIGTERM)(1)

    ranks.run(2, job)
    assert sharded_ckpt.read(tmp_path / "step-1")["step"] == 1


def test_lightnings_requeue_still_runs_though_one_rank_had_the_signal(tmp_path):
    def job():
        from lightning.pytorch.trainer.connectors import accelerator_connector, signal_connector

        requeued, environment = [], signal_connector.SLURMEnvironment
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        os.environ.update(
            SLURM_JOB_ID="7",
            SLURM_NTASKS_PER_NODE="2",
            SLURM_NTASKS="2",
            SLURM_NODEID="0",
            SLURM_PROCID=(rank := os.environ["RANK"]),
            SLURM_LOCALID=rank,
        )
        environment.main_address, accelerator_connector.TorchElasticEnvironment.detect = "127.0.0.1", lambda: False
        signal_connector.call = lambda command: requeued.append(command) or 0
        with_lightning(Job(tmp_path, options=ON, at_step=signal_at(2, 1, signal.SIGUSR1)))
        return requeued

    assert ranks.run(2, job) == [[["scontrol", "requeue", "7"]], []]
    assert sorted(os.listdir(tmp_path)) == ["hpc_ckpt_1.ckpt", "signal-step=2.ckpt"]


def test_an_ordinary_step_calls_no_collective_and_no_store(tmp_path):
    def job():
        with sharded_ckpt.Checkpointer(tmp_path, every="1h", save_on_signal=True) as checkpoints:
            calls, collectives = [], dist.group.WORLD._get_sequence_number_for_group()
            before(Channel, "call", lambda *_: calls.append(threading.current_thread().name))
            assert not any(checkpoints.step(step, {}) for step in range(1, 2000))
            assert set(calls) <= {"ckpt-triggers"} and dist.group.WORLD._get_sequence_number_for_group() == collectives

    ranks.run(2, job)


def test_an_interval_in_time_is_agreed_between_ranks_that_drift(tmp_path):
    def job():
        with sharded_ckpt.Checkpointer(tmp_path, every="0.2s") as checkpoints:
            saved = []
            for step in range(1, 60):
                time.sleep(0.02 * ((step + dist.get_rank()) % 3))
                dist.barrier()
                saved += [step] * checkpoints.step(step, {"step": 0})
        return saved

    saved = ranks.the_same(ranks.run(3, job))
    assert 3 <= len(saved) <= 40 and sorted(os.listdir(tmp_path)) == sorted(f"step-{each}" for each in saved)


@pytest.mark.parametrize(
    ("number", "kind", "start"),
    [
        (signal.SIGTERM, DataLoader, "fork"),
        (signal.SIGUSR1, DataLoader, "spawn"),
        (signal.SIGTERM, StatefulDataLoader, "fork"),
    ],
)
def test_a_loaders_workers_outlive_a_signal_to_the_whole_job(tmp_path, number, kind, start):
    def job():
        with sharded_ckpt.Checkpointer(tmp_path, save_on_signal=True) as checkpoints:
            batches = iter(kind(range(100), num_workers=2, multiprocessing_context=start))
            next(batches), next(batches)
            workers = batches._workers
            subprocess.run(
                ["sh", "-c", f"kill -{number:d} {os.getpid()} {workers[0].pid} {workers[1].pid}"], check=True
            )
            assert [int(next(batches)) for _ in range(20)] == list(range(2, 22))
            with contextlib.suppress(SystemExit):
                checkpoints.step(1, {"step": 0})
            workers[0].terminate()  # as multiprocessing does at exit
            workers[0].join(10)
            return workers[0].exitcode

    assert ranks.run(1, job) == [0] and os.listdir(tmp_path) == ["step-1"]


def test_a_signals_save_is_whole_though_the_script_saves_on_rank_0_alone(tmp_path):
    def job():
        from accelerate import Accelerator

        accelerate_ckpt.enable(accelerator_for("ddp"))
        stock, run = Accelerator.save_state, Job(tmp_path, every=2, options=ON, at_step=signal_at(3, 1, signal.SIGTERM))
        Accelerator.save_state = functools.wraps(stock)(
            lambda self: (dist.get_rank(), len(run.losses)) == (1, 2) or stock(self)
        )
        return until_exit(with_accelerate, run)[0]

    assert ranks.run(2, job) == [143, 143]
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["checkpoint_0", "checkpoint_1"]
    assert len(list(tmp_path.glob("checkpoints/checkpoint_1/random_states_*"))) == 2


def test_weights_that_were_loaded_after_the_last_step_are_not_saved_as_that_step(tmp_path):
    def job():
        model = torch.nn.Linear(2, 2)
        with pytest.raises(SystemExit), sharded_ckpt.Checkpointer(tmp_path, save_on_signal=True) as checkpoints:
            checkpoints.step(1, {"model": model})
            model.load_state_dict(torch.nn.Linear(2, 2).state_dict())
            signal.raise_signal(signal.SIGTERM)

    ranks.run(1, job)
    assert os.listdir(tmp_path) == []
