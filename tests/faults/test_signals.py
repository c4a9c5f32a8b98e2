"""Saves from a signal's handler, which runs between any two instructions of the program."""

import contextlib
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import sharded_ckpt
from sharded_ckpt import CheckpointMismatchError
from sharded_ckpt.runs.signals import SavePoint
from sharded_ckpt.saving import saver as saving
from sharded_ckpt.storage import local
from tests.engine.test_resume import start
from tests.storage.states import before, debris, loaded_step, save, state_at
from tests.support import ranks
from tests.support.ranks import error_of, the_same
from tests.support.training import train

QUICK = {"timeout": 20}


def on_signal(action):
    signal.signal(signal.SIGUSR2, lambda *_: action())


def send_signal(*_):
    signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR2)


def once(action):
    todo = [action]
    return lambda *_: todo and todo.pop()()


@pytest.mark.parametrize("inside", [0, 1])
@pytest.mark.parametrize("exits", [False, True], ids=["trains on", "exits"])
def test_a_signal_that_finds_one_rank_inside_a_save_and_one_outside(tmp_path, inside, exits):
    def job():
        state, started = state_at(1), time.monotonic()

        def handle():
            saving.saver.settle()  # as the integrations do
            sharded_ckpt.save(tmp_path / "preempted", state | {"from": "the handler"}, **QUICK)
            if exits:
                raise SystemExit

        on_signal(handle)
        with pytest.raises(SystemExit) if exits else contextlib.nullcontext():
            if dist.get_rank() == inside:
                threading.Timer(0.5, send_signal).start()
            else:
                time.sleep(0.5)
                signal.raise_signal(signal.SIGUSR2)
            sharded_ckpt.save(tmp_path / "periodic", state | {"from": "the loop"}, **QUICK)
        return time.monotonic() - started

    assert max(ranks.run(2, job)) < 10
    saved = {path.name: sharded_ckpt.read(path)["from"] for path in tmp_path.iterdir()}
    assert saved == {"preempted": "the handler"} | ({} if exits else {"periodic": "the loop"})


@pytest.mark.parametrize("call", ["save", "save_async"])
def test_a_handler_saves_while_the_save_that_it_interrupted_is_writing(tmp_path, call):
    def job():
        handled = []
        on_signal(lambda: handled.append(save(tmp_path / "preempted", 2, **QUICK)))
        before(local.FileWriter, "write", once(lambda: (send_signal(), time.sleep(0.3))))
        getattr(sharded_ckpt, call)(tmp_path / "periodic", state_at(1), **QUICK)
        while not handled:
            time.sleep(0.01)
        return loaded_step(tmp_path / "periodic"), loaded_step(tmp_path / "preempted")

    assert the_same(ranks.run(2, job)) == (1, 2)


def test_a_handler_may_not_save_a_state_that_is_half_loaded(tmp_path):
    def job():
        save(tmp_path / "old", 1)
        errors = []
        on_signal(lambda: errors.append(error_of(save, tmp_path / "mixed", 1, **QUICK)))
        before(local.FileReader, "read_into", once(lambda: (send_signal(), time.sleep(0.5))))
        assert loaded_step(tmp_path / "old") == 1
        save(tmp_path / "new", 2, **QUICK)
        return errors

    assert all("interrupted a load" in error for (error,) in ranks.run(2, job))
    assert sorted(os.listdir(tmp_path)) == ["new", "old"]


def test_ctrl_c_on_one_rank_stops_the_save_on_all_and_keeps_the_old_checkpoint(tmp_path):
    def job():
        save(tmp_path, 1)
        if dist.get_rank() == 0:
            return error_of(save, tmp_path, 2, **QUICK)
        signal.signal(signal.SIGUSR2, signal.default_int_handler)
        before(local.FileWriter, "write", once(lambda: (send_signal(), time.sleep(0.5))))
        with pytest.raises(KeyboardInterrupt):
            save(tmp_path, 2, **QUICK)

    assert "on rank 1" in (message := ranks.run(2, job)[0]) and "interrupted" in message
    assert sharded_ckpt.read(tmp_path)["step"] == 1 and not debris(tmp_path)


def test_ranks_that_give_different_steps_commit_nothing(tmp_path):
    def job():
        save(tmp_path / "old", 1)
        messages = []
        for name in ("old", "new"):
            with pytest.raises(CheckpointMismatchError) as raised:
                save(tmp_path / name, 7 + dist.get_rank())
            messages.append(str(raised.value))
        return messages, loaded_step(tmp_path / "old")

    messages, step = the_same(ranks.run(2, job))
    assert all("step is 7 on rank 0, 8 on rank 1" in each for each in messages)
    assert step == 1 and os.listdir(tmp_path) == ["old"]


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_an_optimizer_step_that_only_one_rank_has_taken_commits_nothing(tmp_path, layout):
    def job():
        state = start(layout, 0, 2)
        train(state["model"], state["optimizer"], state["scheduler"], range(2))
        for parameter in state["model"].parameters():
            parameter.grad = torch.ones_like(parameter)
        if dist.get_rank() == 1:
            state["optimizer"].step()
        return error_of(sharded_ckpt.save, tmp_path / "ckpt", {"net": state["model"], "adam": state["optimizer"]})

    assert "different steps" in the_same(ranks.run(2, job)) and not os.listdir(tmp_path)


@pytest.mark.parametrize("signalled_at", [(0, 0, 0), (1, 9, 4), (7, 2, 2)])
def test_ranks_choose_one_save_point_without_waiting_for_each_other(signalled_at):
    def job():
        point, first = SavePoint({}), signalled_at[dist.get_rank()]
        for step in range(20):
            dist.barrier()  # as training's own collectives do
            if step >= first and point.is_here((step,)):
                return step

    assert the_same(ranks.run(3, job)) == max(signalled_at) + 1
