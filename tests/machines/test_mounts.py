"""Mounted buckets and NFS, simulated by what their calls refuse."""

import errno
import itertools
import os
import shutil

import pytest
import torch

import sharded_ckpt
from lightning_ckpt import ShardedCheckpointIO
from sharded_ckpt.storage import local_files
from tests.storage.states import loaded_step, save
from tests.support import ranks
from tests.support.lightning_runs import Task, checkpoints_in, trainer_for


def refusal(code):
    def call(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return call


def mount_a_bucket():
    """No rename and no link, and a file ends at its first fsync."""
    os.replace = os.rename = refusal(errno.ENOSYS)
    os.symlink = os.link = refusal(errno.EPERM)
    ended, write, fsync, close = set(), os.write, os.fsync, os.close
    os.fsync = lambda descriptor: ended.add(descriptor) or fsync(descriptor)
    os.close = lambda descriptor: ended.discard(descriptor) or close(descriptor)
    os.write = lambda descriptor, data: (refusal(errno.EBADF) if descriptor in ended else write)(descriptor, data)


def was_killed(calls, action, *args, **kwargs):
    """Runs it in a child, which dies in the middle of its write or deletion with this number."""
    if (child := os.fork()) == 0:
        left, write, unlink = itertools.count(calls, -1), os.write, os.unlink
        os.write = lambda file, data: (
            write(file, data) if next(left) else (write(file, data[: len(data) // 2]), os._exit(9))
        )
        os.unlink = lambda path: unlink(path) if next(left) else os._exit(9)
        try:
            action(*args, **kwargs)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9)
    return status == 9


@pytest.mark.parametrize("portable", [False, True])
def test_without_rename_a_kill_leaves_the_old_or_the_new_checkpoint(tmp_path, portable):
    def job():
        mount_a_bucket()
        save("last.pt", step := 1, portable=portable)
        outcomes = set()
        # Each round starts from what the last kill left.
        for calls in (each // 2 for each in itertools.count()):
            is_over = not was_killed(calls, save, "last.pt", step + 1, portable=portable)
            outcomes.add((found := loaded_step("last.pt")) - step)
            step = found
            if is_over:
                return outcomes, [
                    each for each in os.listdir(".") + ([] if portable else os.listdir("last.pt")) if each[0] == "."
                ]

    assert ranks.run(1, job, init=False, cwds=[tmp_path]) == [({0, 1}, [])]


@pytest.mark.parametrize("portable", [False, True])
def test_lightning_saves_links_and_rotates_on_a_mounted_bucket(tmp_path, portable):
    def job():
        mount_a_bucket()
        local_files._SYNC_EVERY_BYTES = local_files._WRITEBACK_EVERY_BYTES = 2**21
        for epochs, start in ((2, None), (4, "last")):
            (task := Task()).register_buffer("large", torch.ones(2**21))
            saving, plugin = checkpoints_in(tmp_path, save_last="link"), ShardedCheckpointIO(portable=portable)
            trainer_for("single", plugins=[plugin], callbacks=[saving], max_epochs=epochs).fit(task, ckpt_path=start)
        return len(task.losses)

    assert ranks.run(1, job, init=False) == [2]
    assert sharded_ckpt.read(tmp_path / "last.ckpt")["global_step"] == 4
    assert {"last.ckpt", "step=4.ckpt"} <= set(os.listdir(tmp_path)) <= {"last.ckpt", "step=2.ckpt", "step=4.ckpt"}


def test_a_removal_survives_another_host_finishing_at_any_moment(tmp_path, monkeypatch):
    def stale_at(name, left):
        real = getattr(os, name)

        def call(*args):
            if next(left):
                return real(*args)
            monkeypatch.undo()
            shutil.rmtree(tmp_path / "ckpt", ignore_errors=True)
            raise OSError(errno.ESTALE, "Stale file handle")

        return call

    for number in range(45):
        save(tmp_path / "ckpt", 1)
        left = itertools.count(number, -1)
        for name in ("scandir", "unlink", "open", "fsync", "rmdir", "stat"):
            monkeypatch.setattr(os, name, stale_at(name, left))
        sharded_ckpt.remove(tmp_path / "ckpt")
        monkeypatch.undo()
        assert not os.listdir(tmp_path)


def test_a_mount_that_stays_stale_is_no_empty_folder(tmp_path, monkeypatch):
    save(tmp_path / "step-1", 1)
    monkeypatch.setattr(os, "scandir", refusal(errno.ESTALE))
    assert "Stale file handle" in ranks.error_of(sharded_ckpt.latest, tmp_path)


@pytest.mark.parametrize("host", ["bare", "lightning", "accelerate", "trainer"])
def test_a_target_that_cannot_be_written_is_found_before_the_first_step(tmp_path, host):
    from tests.preemption.loops import LOOPS, Job

    def job():
        create = os.open
        os.open = lambda path, flags, *rest: (refusal(errno.EROFS) if flags & os.O_CREAT else create)(
            path, flags, *rest
        )
        return ranks.error_of(LOOPS[host], Job(tmp_path / "run", every=100, at_step=lambda step: 1 / 0))

    assert "Read-only file system" in ranks.the_same(ranks.run(2, job))
