"""A save is stopped after each storage operation in turn, with and without what it had not synced."""

import itertools
import os
import shutil
import threading
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

import sharded_ckpt
from tests.faults import journal
from tests.storage.states import debris, loaded_step, move_to, nodes, on_rank_0, save, state_at
from tests.support import ranks
from tests.support.ranks import error_of, our_warnings, the_same
from tests.support.s3 import Proxy

OLD, NEW, NEXT = 1, 2, 3
USERS_FILE = "sharded-notes.safetensors"


class Case(NamedTuple):
    disks: str  # a letter for each rank
    path: str  # the old checkpoint is at run/old
    replicas: int = 1
    rotate: bool = False
    old_disks: str = ""
    frozen: bool = False  # with a large tensor that does not change, and so is shared by a link


CASES = {
    "new path": Case("aa", "run/new"),
    "overwrite": Case("aa", "run/old"),
    "rotation": Case("aa", "run/new", rotate=True),
    "node-local overwrite": Case("ab", "run/old"),
    "node-local rotation": Case("ab", "run/new", rotate=True),
    "overwrite from more nodes": Case("ab", "run/old", old_disks="aa"),
    "replicas": Case("ab", "run/old", replicas=2),
    "shared overwrite": Case("aa", "run/old", frozen=True),
    "shared rotation": Case("aa", "run/new", rotate=True, frozen=True),
}


def save_step(path, step, case):
    frozen = {"frozen": torch.arange(2**18)} if case.frozen else {}
    sharded_ckpt.save(path, state_at(step) | frozen, replicas=case.replicas, hard_links=case.frozen)


def record(root, case):
    move_to(nodes(root / "disks", *(case.old_disks or case.disks)))
    for step in (0, OLD) if case.frozen else (OLD,):  # the second save sets apart what has not changed
        save_step("run/old", step, case)
    Path("run/old", USERS_FILE).write_text("mine")
    move_to(nodes(root / "disks", *case.disks))
    dist.barrier()
    start = journal.snapshot(root / "disks")
    dist.barrier()
    with journal.Recorder(root / "journal") as recorder:
        save_step(case.path, NEW, case)
        with recorder.noting(journal.RETURNED, ""):
            pass
        if case.rotate:
            sharded_ckpt.remove("run/old")
    dist.barrier()
    calls = journal.calls_in(root / "journal")
    replayed = journal.after_crash(start, calls, journal.CRASHES["the job is killed"])
    assert replayed == journal.snapshot(root / "disks"), "the journal has missed a call"
    assert any(call[0] == "link" for call in calls) == case.frozen
    return start, calls


def crash_everywhere(root, case):
    start, calls = record(root, case)
    outcomes = {}
    for count, (crash, surviving) in itertools.product(range(len(calls) + 1), journal.CRASHES.items()):
        where = f"{crash} after {count} calls, the last being {calls[count - 1][:2]}"
        disk = journal.after_crash(start, calls[:count], surviving)
        if (key := frozenset(disk.items())) not in outcomes:
            wreck = root / f"crash-{len(outcomes)}"
            on_rank_0(journal.rebuild, disk, root / "disks", wreck)
            try:
                outcomes[key] = recover(wreck, case)
            except Exception as error:
                raise AssertionError(where) from error
        returned = any(call[0] == journal.RETURNED for call in calls[:count])
        assert outcomes[key] in ([NEW] if returned else [OLD, NEW]), where
    return list(outcomes.values())


def recover(wreck, case):
    if case.replicas > 1:
        for lost in case.disks:
            move_to(nodes(wreck, *case.disks.replace(lost, "n")))
            assert loaded_step("run/old") in (OLD, NEW)
    move_to(nodes(wreck, *case.disks))
    path = sharded_ckpt.latest("run")
    step = loaded_step(path)
    assert path == (case.path if step == NEW else "run/old")
    if case.frozen:
        sharded_ckpt.load(path, frozen := {"frozen": None})
        assert torch.equal(frozen["frozen"], torch.arange(2**18))
    if path != case.path:
        error_of(loaded_step, case.path)  # or `latest` has passed over a whole checkpoint
    save_step(case.path, NEXT, case)
    if case.rotate:
        sharded_ckpt.remove("run/old")
        assert os.listdir("run/old") == [USERS_FILE]
    users = [USERS_FILE] if case.path == "run/old" and (not case.old_disks or dist.get_rank() == 0) else []
    assert debris(case.path) == users
    return step


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.slow
def test_a_crash_at_any_storage_operation_leaves_the_old_or_the_new(tmp_path, case):
    steps = the_same(ranks.run(len(case.disks), crash_everywhere, tmp_path, case, timeout=500))
    assert steps.count(OLD) > 5 and steps.count(NEW) > 0


@pytest.mark.parametrize("path", ["old", pytest.param("new", marks=pytest.mark.long)])
@pytest.mark.slow
def test_a_crash_at_any_s3_request_leaves_the_old_or_the_new(bucket, path):
    rows = 42_000  # enough for each rank's upload to have two parts

    def cut_off_after(count):
        """Once cut off, a job cannot tidy up either, just as if it had been killed."""
        changes, lock = itertools.count(1), threading.Lock()

        def rule(request):
            with lock:
                rule.cut |= request.method not in ("GET", "HEAD") and next(changes) > count
                return 403 if rule.cut else None

        rule.cut = False
        return rule

    def job():
        direct, steps = {"storage_options": bucket.options}, []
        proxy = Proxy(bucket)
        ports = [proxy.server_port]
        dist.broadcast_object_list(ports)
        doomed = {"storage_options": bucket._replace(port=ports[0]).options, "memory_budget": "16MiB"}
        for count in itertools.count():
            run = f"{bucket.url}/{count}"
            save(f"{run}/old", OLD, **direct)
            proxy.rule = cut_off_after(count)
            dist.barrier()
            try:
                save(f"{run}/{path}", NEW, rows, **doomed)
                returned = True
            except sharded_ckpt.CheckpointError:
                returned = False
            dist.barrier()
            found = sharded_ckpt.latest(run, **direct)
            step = {"step": 0}
            sharded_ckpt.load(found, step, **direct)
            steps.append(loaded_step(found, rows if step["step"] == NEW else 7, **direct))
            assert found == f"{run}/{path if steps[-1] == NEW else 'old'}" and (steps[-1] == NEW or not returned)
            save(f"{run}/{path}", NEXT, **direct)
            assert len(bucket.filesystem.ls(f"{run}/{path}")) == 3 and not bucket.unfinished_uploads(), count
            finished = [not proxy.rule.cut]
            dist.broadcast_object_list(finished)
            if finished[0]:
                return steps

    steps = the_same(ranks.run(2, job, timeout=500))
    assert steps == sorted(steps) and steps.count(OLD) >= 10 and steps.count(NEW) >= 2


def _save_and_lose_the_manifest(path):
    save(path, NEW)
    os.remove(path / "sharded_ckpt.json")


def test_auto_resume_skips_an_incomplete_checkpoint_and_says_so(tmp_path):
    save(tmp_path / "step-1", OLD)
    _save_and_lose_the_manifest(tmp_path / "step-2")
    with our_warnings() as said:
        assert sharded_ckpt.latest(tmp_path) == str(tmp_path / "step-1")
    assert len(said) == 1 and "step-2 (incomplete)" in said[0]


def test_when_the_only_checkpoint_is_incomplete_there_is_no_silent_fresh_start(tmp_path):
    _save_and_lose_the_manifest(tmp_path / "step-2")
    assert "no checkpoint there is complete" in the_same(ranks.run(2, error_of, sharded_ckpt.latest, tmp_path))
    assert "incomplete" in error_of(loaded_step, tmp_path / "step-2")


def test_keeping_the_last_two_on_a_disk_that_several_nodes_share(tmp_path):
    def job():
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        for step in range(1, 6):
            save(tmp_path / f"step-{step}", step)
            sharded_ckpt.remove(tmp_path / f"step-{step - 2}")
            sharded_ckpt.remove(tmp_path / f"step-{step - 2}")
            assert loaded_step(sharded_ckpt.latest(tmp_path)) == step

    ranks.run(3, job)
    assert sorted(os.listdir(tmp_path)) == ["step-4", "step-5"]


def test_remove_deletes_nothing_from_a_folder_that_is_no_checkpoint(tmp_path):
    save(tmp_path / "run" / "step-1", OLD)
    (tmp_path / "empty").mkdir()
    shutil.copy(__file__, tmp_path / "run" / "model.safetensors")
    start = journal.snapshot(tmp_path)
    for name in ("run", "empty", "missing", "."):
        sharded_ckpt.remove(tmp_path / name)
    assert "left alone" in error_of(sharded_ckpt.remove, tmp_path / "run" / "model.safetensors")
    assert journal.snapshot(tmp_path) == start
