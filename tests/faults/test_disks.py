"""Disks that are full, read-only or failing, and two jobs on one path."""

import ctypes
import errno
import itertools
import os
import resource
import tempfile
import time
import types
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
import torch
import torch.distributed as dist

import sharded_ckpt
from sharded_ckpt.saving import commit
from sharded_ckpt.saving.request import SaveRequest
from sharded_ckpt.saving.saver import Saver
from sharded_ckpt.storage import local, local_files, remote
from tests.faults.journal import snapshot
from tests.storage.states import before, debris, loaded_step, nodes, on_rank_0, save
from tests.support import ranks
from tests.support.ranks import error_of, the_same

NOBODY = 65534


class FailingCall:
    """`os`, except that its call with this number among those that change the disk gives an I/O error."""

    def __init__(self, number):
        self.left = number
        self.failed = None

    def __getattr__(self, name):
        def call(*args):
            self.left -= 1
            if self.left == -1:
                self.failed = name
                raise OSError(errno.EIO, "Input/output error")
            return getattr(os, name)(*args)

        return call if name in ("write", "fsync", "replace", "mkdir") else getattr(os, name)


@pytest.mark.parametrize(("disks", "victim"), [("aa", 0), ("aa", 1), ("ab", 1)])
def test_an_io_error_in_any_call_is_every_ranks_error(tmp_path, disks, victim):
    def job():
        outcomes = []
        for number in itertools.count():
            save("ckpt", 1, replicas=2)
            local.os = local_files.os = FailingCall(number) if dist.get_rank() == victim else os
            try:
                save("ckpt", 2, replicas=2)
                assert dist.get_rank() != victim or local.os.failed is None, "an error was swallowed"
                return outcomes
            except sharded_ckpt.CheckpointError as error:
                local.os, local_files.os, message = os, os, str(error)
            assert f"on rank {victim}" in message and "Input/output error" in message
            outcomes.append(loaded_step("ckpt"))
            if "or the whole new checkpoint" not in message:
                assert outcomes[-1] == 1
                assert not debris("ckpt"), message
            dist.barrier()

    outcomes = the_same(ranks.run(2, job, cwds=nodes(tmp_path, *disks)))
    assert outcomes.count(1) >= 4 and outcomes.count(2) <= 2, "only the rename and its sync can fail in doubt"


def test_a_full_disk(tmp_path):
    def job():
        save(tmp_path, 1)
        start = snapshot(tmp_path)
        if dist.get_rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1_500_000, -1))  # a short write first, as on a full disk
        message = error_of(save, tmp_path, 2, 20_000)
        assert loaded_step(tmp_path) == 1 and snapshot(tmp_path) == start
        return message

    message = the_same(ranks.run(2, job))
    assert "on rank 1" in message and "rank-00001.safetensors" in message and "has space" in message


def test_a_first_save_that_fails_leaves_nothing_for_latest_to_trip_on(tmp_path):
    def job():
        if dist.get_rank() == 0:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, -1))
        error_of(save, "run/ckpt", 1, 20_000)
        return sharded_ckpt.latest("run")

    assert ranks.run(3, job, cwds=nodes(tmp_path, *"abb")) == [None] * 3


def test_a_read_only_folder(tmp_path):
    def job():
        os.umask(0o022)
        save("ckpt", 1)
        assert loaded_step("ckpt") == 1
        on_rank_0(os.chmod, "ckpt", 0o555)
        os.chdir("/")
        if os.geteuid() == 0:  # to whom nothing is read-only
            os.seteuid(NOBODY)
        return error_of(save, f"{folder}/ckpt", 2), loaded_step(f"{folder}/ckpt")

    with tempfile.TemporaryDirectory() as folder:  # pytest's own is closed to other users
        os.chmod(folder, 0o755)
        message, step = the_same(ranks.run(2, job, cwds=[folder] * 2))
    assert "Permission denied" in message and folder in message and step == 1


def test_writes_that_store_only_a_part_are_continued_and_those_that_store_nothing_fail(tmp_path):
    class Short:
        most = 100

        def __getattr__(self, name):
            return getattr(os, name)

        def write(self, descriptor, data):
            return os.write(descriptor, data[: self.most])

    def job():
        local_files.os = Short()
        save(tmp_path, 1)
        local_files.os.most = 0
        return error_of(save, tmp_path, 2), loaded_step(tmp_path)

    message, step = the_same(ranks.run(2, job))
    assert "stored nothing" in message and step == 1


def test_no_temporary_folder_is_needed(tmp_path):
    def job():
        tempfile.tempdir = os.environ["TMPDIR"] = str(tmp_path / "absent")
        save(tmp_path / "ckpt", 1, 20_000)
        return loaded_step(tmp_path / "ckpt", 20_000, read_from="rank0")

    assert ranks.run(2, job) == [1, 1] and os.listdir(tmp_path) == ["ckpt"]


def two_jobs(job, cwds):
    with ThreadPoolExecutor(2) as pool:
        return [the_same(each) for each in pool.map(lambda name: ranks.run(len(cwds), job, name, cwds=cwds), (1, 2))]


def wait_for(*files):
    while not all(file.exists() for file in files):
        time.sleep(0.002)


@pytest.mark.parametrize("disks", ["aa", "ab"])
def test_two_jobs_that_save_to_one_path_never_mix(tmp_path, disks):
    rounds = range(12)

    def job(name):
        saved = []
        for number in rounds:
            (tmp_path / f"{name}-{number}").touch()
            wait_for(tmp_path / f"1-{number}", tmp_path / f"2-{number}")
            try:
                save(f"ckpt-{number}", name)
                saved.append(True)
            except sharded_ckpt.CheckpointError as error:
                assert "another job" in str(error)
                saved.append(False)
        return saved

    first, second = two_jobs(job, nodes(tmp_path, *disks))
    steps = ranks.run(2, lambda: [loaded_step(f"ckpt-{number}") for number in rounds], cwds=nodes(tmp_path, *disks))
    assert set(the_same(steps)) <= {1, 2} and all(map(max, first, second))


def test_a_store_without_conditional_writes_keeps_the_files_of_a_job_that_may_yet_commit(tmp_path):
    def job():
        url, put = f"memory://{tmp_path.name}/ckpt", remote.RemoteFolder._put

        def after_the_other_job(folder, name, data):
            if data:  # the manifest, whose claim this job has just found
                remote.RemoteFolder._put = put
                other = Saver().submit(SaveRequest(url, lambda: ({"w": torch.zeros(3)}, {}), {}, "test"))
                assert other.done()
            put(folder, name, data)

        remote.RemoteFolder._put = after_the_other_job
        sharded_ckpt.save(url, {"w": torch.ones(3)})
        assert sharded_ckpt.read(url)["w"].tolist() == [1, 1, 1]
        sharded_ckpt.save(url, {"w": torch.ones(3)})
        return len(fsspec.filesystem("memory").ls(url))

    assert ranks.run(1, job) == [2]


def test_two_jobs_that_each_win_on_one_disk_keep_each_others_files(tmp_path):
    def job(name):
        rank, publish = dist.get_rank(), local.LocalFolder.publish

        def crossed(*args):
            (tmp_path / f"ready-{name}-{rank}").touch()
            wait_for(tmp_path / f"ready-{3 - name}-{rank}")
            if rank == name - 1:
                wait_for(tmp_path / f"published-{3 - name}-{rank}")
            publish(*args)
            (tmp_path / f"published-{name}-{rank}").touch()
            wait_for(*(tmp_path / f"published-{job}-{disk}" for job in (1, 2) for disk in (0, 1)))

        def once_both_have_written(*_):
            (tmp_path / f"written-{name}-{rank}").touch()
            wait_for(tmp_path / f"written-{3 - name}-{rank}")

        local.LocalFolder.publish = crossed
        before(commit.Commit, "publish_manifest", once_both_have_written)
        save("ckpt", name)

    two_jobs(job, nodes(tmp_path, *"ab"))
    assert the_same(ranks.run(2, loaded_step, "ckpt", cwds=nodes(tmp_path, *"ab"))) in (1, 2)


def test_an_error_that_only_an_early_writeback_is_told_of_fails_the_save(tmp_path, monkeypatch):
    def failing(*arguments):
        ctypes.set_errno(errno.EIO)
        return -1

    monkeypatch.setattr(local_files, "libc", types.SimpleNamespace(sync_file_range=failing))
    assert "Input/output error" in error_of(sharded_ckpt.save, tmp_path / "ckpt", {"w": torch.ones(5 * 2**20)})
    assert not os.listdir(tmp_path)
