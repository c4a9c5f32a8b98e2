"""Each kind of failure has a class of its own, the same on every rank."""

import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import sharded_ckpt
from sharded_ckpt import reporting
from tests.storage.states import data_file, flip_bit, loaded_step, never_commit, nodes, on_rank_0, save
from tests.support import ranks
from tests.support.ranks import the_same

FAULTS = {
    "absent": (lambda path: path.rename(path.with_name("elsewhere")), "CheckpointNotFoundError"),
    "emptied": (lambda path: [each.unlink() for each in path.iterdir()], "CheckpointNotFoundError"),
    "never committed": (never_commit, "CheckpointUnfinishedError"),
    "no manifest": (lambda path: (path / "sharded_ckpt.json").unlink(), "CheckpointDamagedError"),
    "short manifest": (lambda path: os.truncate(path / "sharded_ckpt.json", 20), "CheckpointDamagedError"),
    "no shard": (lambda path: data_file(path, 1).unlink(), "CheckpointDamagedError"),
    "flipped bit": (lambda path: flip_bit(data_file(path, 1), -40), "CheckpointDamagedError"),
}


def class_of_error(call, *args, **kwargs):
    with pytest.raises(sharded_ckpt.CheckpointError) as raised:
        call(*args, **kwargs)
    assert isinstance(raised.value, FileNotFoundError) == (raised.type is sharded_ckpt.CheckpointNotFoundError)
    return raised.type.__name__


@pytest.mark.parametrize("read_from", ["auto", "rank0"])
def test_absent_unfinished_and_damaged_checkpoints(tmp_path, read_from):
    def job():
        found = {}
        for name, (harm, _) in FAULTS.items():
            save(tmp_path / name, 1)
            on_rank_0(harm, tmp_path / name)
            found[name] = class_of_error(loaded_step, tmp_path / name, read_from=read_from)
        return found

    expected = {name: kind for name, (_, kind) in FAULTS.items()}
    assert the_same(ranks.run(2, job)) == expected
    for call in (sharded_ckpt.read, sharded_ckpt.verify):
        assert {name: class_of_error(call, tmp_path / name) for name in FAULTS} == expected


def test_a_mismatch_on_one_rank_and_a_rank_that_never_comes(tmp_path):
    def job():
        save("ckpt", 1)
        mismatch = class_of_error(sharded_ckpt.load, "ckpt", {"replicated": torch.ones(5 + dist.get_rank())})
        return mismatch, dist.get_rank() == 0 and class_of_error(save, "ckpt", 2, timeout=1)

    found = ranks.run(2, job, cwds=nodes(tmp_path, *"ab"))
    assert found == [("CheckpointMismatchError", "RankLostError"), ("CheckpointMismatchError", False)]


def replace_files(new, old):
    """What another job's overwrite comes to."""
    obsolete = list(old.glob("*.safetensors"))
    for file in sorted(new.iterdir(), key=lambda file: file.suffix == ".json"):
        file.replace(old / file.name)
    for file in obsolete:
        file.unlink()


@pytest.mark.parametrize("files_are_held", [True, False], ids=["a small job", "a large job"])
def test_a_load_during_an_overwrite_gets_the_old_checkpoint_or_the_new(tmp_path, files_are_held):
    def job():
        from sharded_ckpt.loading import finding, schedule

        finding._MAX_HELD_BY_A_RANK *= files_are_held
        for step in (1, 2, 3):
            save(tmp_path / str(step), step)
        run, overwrites = schedule.Schedule.run, [3, 2]

        def overwritten_first(self):
            if overwrites:
                on_rank_0(replace_files, tmp_path / str(overwrites.pop()), tmp_path / "1")
            run(self)

        schedule.Schedule.run = overwritten_first
        return loaded_step(tmp_path / "1")

    assert the_same(ranks.run(2, job)) == (1 if files_are_held else 3)


def test_a_log_line_is_one_write_so_that_ranks_do_not_mix_their_lines(monkeypatch):
    writes = []
    monkeypatch.setattr("sys.stderr", SimpleNamespace(write=writes.append, flush=lambda: None))
    reporting.print_line("Saved")
    assert [each for each in writes if each] == ["sharded_ckpt: Saved\n"]
