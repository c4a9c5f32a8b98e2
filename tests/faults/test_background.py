"""Saves that finish while training goes on."""

import gc
import os
import resource
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import sharded_ckpt
from sharded_ckpt.ranks.store_team import StoreTeam
from sharded_ckpt.saving import saver as saving
from sharded_ckpt.storage import local
from tests.engine.test_resume import assert_resumed, load_and_train, start
from tests.storage.states import before, loaded_step, nodes, save, state_at
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.ranks import error_of, the_same
from tests.support.training import by_name, train


def slow_disk():
    """No data is written until the event that this returns is set."""
    gate = threading.Event()
    before(local.FileWriter, "write", lambda *_: gate.wait())
    return gate


def full_disk_on(rank):
    if dist.get_rank() == rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, -1))


def test_the_checkpoint_is_of_one_step_while_training_runs_its_collectives(tmp_path):
    def job():
        state = start("fsdp2", 0, 2) | {"step": 3, "seen": [1, 2], "long": list(range(999))}
        arguments = state["model"], state["optimizer"], state["scheduler"]
        train(*arguments, range(3))
        saved, gate = by_name(*arguments[:2]), slow_disk()
        collectives = dist.group.WORLD._get_sequence_number_for_group()
        pending = sharded_ckpt.save_async("ckpt", state, replicas=2)
        assert dist.group.WORLD._get_sequence_number_for_group() == collectives
        state["seen"].append(3)
        state["long"].clear()
        train(*arguments, range(3, 5))
        assert not pending.done()
        gate.set()
        done = torch.tensor(0)
        while not done:  # copies travel between the ranks meanwhile
            train(*arguments, [5])
            dist.all_reduce(done.fill_(pending.done()), dist.ReduceOp.MIN)
        pending.wait()
        return saved

    saved, _ = ranks.run(2, job, cwds=nodes(tmp_path, *"ab"))
    assert_resumed([load_and_train(tmp_path / "b/ckpt", "plain", 1)], saved, 2)
    tree = sharded_ckpt.read(tmp_path / "a/ckpt")
    assert (tree["seen"], tree["long"]) == ([1, 2], list(range(999)))


def test_a_default_group_that_carries_no_cpu_tensors_will_do(tmp_path):
    def job():
        dist.init_process_group("cuda:gloo")  # like NCCL, it serves only CUDA tensors
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(1))
        sharded_ckpt.save_async("ckpt", {"own": torch.tensor(dist.get_rank()), "same": torch.arange(5)}, replicas=2)
        state = {"own": torch.tensor(-1), "same": torch.zeros(5, dtype=torch.int64)}
        sharded_ckpt.load("ckpt", state, read_from="rank0")
        return state["own"].item(), state["same"].sum().item()

    assert ranks.run(2, job, init=False, cwds=nodes(tmp_path, *"ab")) == [(0, 10), (1, 10)]


def test_every_call_waits_for_the_save_in_flight(tmp_path):
    def job():
        gate = slow_disk()

        def during_a_save(step, call):
            gate.clear()
            pending = sharded_ckpt.save_async(tmp_path / "ckpt", state_at(step))
            threading.Timer(0.2, gate.set).start()
            result = call()
            assert pending.done()
            return result

        assert during_a_save(1, lambda: sharded_ckpt.latest(tmp_path)) == str(tmp_path / "ckpt")
        assert during_a_save(2, lambda: loaded_step(tmp_path / "ckpt")) == 2
        during_a_save(3, lambda: sharded_ckpt.save_async(tmp_path / "other", state_at(4))).wait()
        assert (loaded_step(tmp_path / "ckpt"), loaded_step(tmp_path / "other")) == (3, 4)
        during_a_save(5, lambda: sharded_ckpt.remove(tmp_path / "ckpt"))

    ranks.run(2, job)
    assert os.listdir(tmp_path) == ["other"]


def test_an_old_checkpoint_goes_only_once_the_new_one_has_committed(tmp_path):
    def job():
        save(tmp_path / "1", 1)
        gate = slow_disk()
        sharded_ckpt.save_async(tmp_path / "2", state_at(2))
        saving.saver.after_commit(lambda: sharded_ckpt.remove(tmp_path / "1"))
        time.sleep(0.3)
        assert len(os.listdir(tmp_path / "1")) == 3
        dist.barrier()
        gate.set()
        full_disk_on(1)
        pending = sharded_ckpt.save_async(tmp_path / "3", state_at(3, 20_000))
        while dist.get_rank() == 0 and not pending.done():  # one rank asks before the failure, and one after it
            time.sleep(0.01)
        saving.saver.after_commit(lambda: sharded_ckpt.remove(tmp_path / "2"))
        error_of(pending.wait)
        return sharded_ckpt.latest(tmp_path)

    assert the_same(ranks.run(2, job)) == str(tmp_path / "2") and not (tmp_path / "1").exists()


@pytest.mark.parametrize("waits", [(), (0,)], ids=["nobody has waited", "rank 0 alone has waited"])
def test_a_failure_is_raised_on_every_rank_at_the_next_call_and_only_once(tmp_path, waits):
    def job():
        full_disk_on(1)
        pending = sharded_ckpt.save_async(tmp_path / "big", state_at(1, 20_000))
        if dist.get_rank() in waits:
            assert "File too large" in error_of(pending.wait)
        message = error_of(save, tmp_path / "small", 2)
        save(tmp_path / "small", 3)
        return message, loaded_step(tmp_path / "small")

    message, step = the_same(ranks.run(2, job))
    assert "an earlier background save failed" in message and "big on rank 1" in message and step == 3


@pytest.mark.parametrize("settles", [False, True])
def test_a_later_step_that_fails_on_one_rank_does_not_strand_the_others(tmp_path, settles):
    def next_call():
        if settles:
            saving.saver.settle()
        save(tmp_path, 2)

    def job():
        sharded_ckpt.save_async(tmp_path, state_at(1))
        if dist.get_rank() == 1:
            saving.saver.after_commit(lambda: os.symlink("ckpt", tmp_path / "absent" / "last"))
        message = error_of(next_call)
        dist.barrier()
        save(tmp_path, 3)
        return message, loaded_step(tmp_path)

    for message, step in ranks.run(3, job):  # well within the default timeout
        assert "A step after a background save failed: FileNotFoundError" in message and step == 3


EXITING = """
import multiprocessing, resource, sys, time, torch, sharded_ckpt
from sharded_ckpt.saving import rank_files

def main():
    write = rank_files.write_file
    rank_files.write_file = lambda *args: (time.sleep(0.5), write(*args))[1]  # so that the exit comes first
    {prelude}
    sharded_ckpt.save_async({path!r}, {{"weights": torch.arange(3_000_000)}}, **{options!r})

if {in_child}:
    child = multiprocessing.get_context("fork").Process(target=main)
    child.start()
    child.join()
    sys.exit(child.exitcode)
main()
"""


def exit_during_a_save(path, prelude="", in_child=False, **options):
    script = EXITING.format(path=str(path), prelude=prelude, in_child=in_child, options=options)
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("in_child", [False, True], ids=["script", "multiprocessing"])
def test_a_failure_at_exit_gives_a_non_zero_status(tmp_path, in_child):
    result = exit_during_a_save(tmp_path, "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, -1))", in_child)
    assert result.returncode == 1 and "a background save failed" in result.stderr and "too large" in result.stderr


def test_a_failure_at_exit_lets_exit_handlers_run_and_files_flush(tmp_path):
    prelude = (
        f"import atexit; global log; log = open({str(tmp_path / 'log')!r}, 'w'); log.write('loss 0.1');"
        "atexit.register(log.write, ', handler ran'); resource.setrlimit(resource.RLIMIT_FSIZE, (1000, -1))"
    )
    assert exit_during_a_save(tmp_path / "ckpt", prelude).returncode == 1
    assert (tmp_path / "log").read_text() == "loss 0.1, handler ran"


def test_the_exit_waits_for_a_save_to_s3(bucket):
    # A host name is resolved on a thread pool, which Python shuts down before it waits for other threads.
    options = bucket.options | {"endpoint_url": f"http://localhost:{bucket.port}"}
    result = exit_during_a_save(f"{bucket.url}/ckpt", storage_options=options)
    assert result.returncode == 0, result.stderr
    stored = sharded_ckpt.read(f"{bucket.url}/ckpt", storage_options=bucket.options)
    assert torch.equal(stored["weights"], torch.arange(3_000_000))


def test_a_save_outlasts_the_process_group(tmp_path):
    def job():
        gate = slow_disk()
        pending = sharded_ckpt.save_async("ckpt", {"own": torch.tensor(dist.get_rank())}, replicas=2)
        dist.destroy_process_group()
        gc.collect()
        gate.set()
        pending.wait()

    ranks.run(2, job, cwds=nodes(tmp_path, *"ab"))
    sharded_ckpt.verify(tmp_path / "b/ckpt")


@pytest.mark.long
def test_500_saves_leave_memory_threads_files_and_the_store_flat(tmp_path):
    def usage():
        saving.saver.settle()
        dist.barrier()
        time.sleep(0.5)  # for threads that are on their way out
        keys, process = dist.group.WORLD.get_group_store().num_keys(), psutil.Process()
        dist.barrier()
        return process.memory_info().rss, process.num_threads(), process.num_fds(), keys

    def job():
        state, buffers, measured = state_at(1, 2000), set(), []
        before(StoreTeam, "finish", lambda _: buffers.add(saving.saver._stage._buffer.data_ptr()))
        for count in (50, 450):
            for number in range(count):
                # Every tenth is on separate disks, and so opens links for its copies.
                sharded_ckpt.save_async(tmp_path / "shared" if number % 10 else "ckpt", state, replicas=2)
            measured.append(usage())
        return *measured, len(buffers), loaded_step("ckpt", 2000)

    for early, late, buffers, step in ranks.run(2, job, cwds=nodes(tmp_path, *"ab"), timeout=500):
        # Two threads may come to wait at the same moment only later on, which takes one more connection to the store.
        assert late[0] - early[0] < 8 * 2**20 and late[2] - early[2] <= 3 and late[1::2] == early[1::2], (early, late)
        assert (buffers, step) == (1, 1)


@pytest.mark.cuda
def test_cuda_tensors_are_staged_in_pinned_memory_after_the_work_that_makes_them(tmp_path):
    def job():
        weights, pointers = torch.zeros(2048, 2048, device="cuda"), set()
        for step in (1, 2):
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(10**9)
                weights.fill_(step)
                sharded_ckpt.save_async(tmp_path, {"weights": weights, "strided": weights.T[::2]})
                weights.fill_(-1)
            assert saving.saver._stage._buffer.is_pinned()
            pointers.add(saving.saver._stage._buffer.data_ptr())
            assert all((tensor == step).all() for tensor in sharded_ckpt.read(tmp_path).values())
        return len(pointers)

    assert ranks.run(1, job) == [1]


@pytest.mark.cuda
@pytest.mark.parametrize("read_from", ["auto", "rank0"])
def test_cuda_tensors_load_within_a_small_budget_under_nccl(tmp_path, read_from):
    def job():
        torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
        dist.init_process_group("nccl")  # no collective runs, so two ranks may share a GPU
        saved = torch.arange(2**22, device="cuda").view(2048, 2048)
        sharded_ckpt.save(tmp_path, {"weights": saved}, memory_budget="1MiB")
        live = torch.zeros_like(saved).T
        sharded_ckpt.load(tmp_path, {"weights": live}, memory_budget="1MiB", read_from=read_from)
        assert_identical(live, saved)

    ranks.run(2, job, init=False)
