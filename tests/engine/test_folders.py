"""Overwriting, `latest` and `remove`."""

import os
import shutil
import time

import pytest
import torch
import torch.distributed as dist

import sharded_ckpt
from sharded_ckpt.storage.local import LocalFolder
from tests.support import ranks


def save(path, step):
    sharded_ckpt.save(path, {"step": step, "w": torch.full((3,), step)})


def test_the_old_checkpoint_is_whole_until_the_new_one_commits(tmp_path, monkeypatch):
    save(tmp_path, 1)
    (tmp_path / "notes.safetensors").write_text("the user's own")
    publish, seen = LocalFolder.publish, []

    def watched(*args):
        sharded_ckpt.verify(tmp_path)
        seen.append((sharded_ckpt.read(tmp_path)["w"][0].item(), len(list(tmp_path.glob("sharded-*.safetensors")))))
        publish(*args)

    monkeypatch.setattr(LocalFolder, "publish", watched)
    save(tmp_path, 2)
    assert seen == [(1, 2)]
    assert sharded_ckpt.read(tmp_path)["step"] == 2
    assert len(list(tmp_path.iterdir())) == 3
    sharded_ckpt.remove(tmp_path)
    sharded_ckpt.remove(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.safetensors"]


def test_latest_goes_by_the_order_of_saving_not_by_names_file_times_or_the_clock(tmp_path):
    assert sharded_ckpt.latest(tmp_path / "never made") is None
    assert sharded_ckpt.latest(tmp_path) is None

    def save_in_a_new_process(name, clock):
        time.time_ns = lambda: clock
        save(tmp_path / name, 0)

    ranks.run(1, save_in_a_new_process, "step-900", 4 * 10**18)
    ranks.run(1, save_in_a_new_process, "step-100", 10**18)  # after a rollback, on a host whose clock is behind
    for path in (tmp_path / "step-100", *(tmp_path / "step-100").iterdir()):
        os.utime(path, (0, 0))
    assert ranks.run(2, sharded_ckpt.latest, tmp_path) == [str(tmp_path / "step-100")] * 2


def test_latest_skips_an_incomplete_checkpoint_and_never_hides_that_all_are(tmp_path):
    for step in (1, 2, 3):
        save(tmp_path / str(step), step)
    (tmp_path / "3/sharded_ckpt.json").unlink()
    next((tmp_path / "2").glob("*.safetensors")).unlink()
    with pytest.warns(UserWarning, match=r"Skipped: .*3 \(incomplete\), .*2 \(incomplete: lacks"):
        assert sharded_ckpt.latest(tmp_path) == str(tmp_path / "1")
    shutil.rmtree(tmp_path / "1")
    with pytest.raises(sharded_ckpt.CheckpointError, match="no checkpoint there is complete"):
        sharded_ckpt.latest(tmp_path)
    for name in "23":
        sharded_ckpt.remove(tmp_path / name)
    assert sharded_ckpt.latest(tmp_path) is None


def test_removing_a_link_leaves_its_target(tmp_path):
    save(tmp_path / "real", 1)
    (tmp_path / "link").symlink_to("real")
    ranks.run(2, sharded_ckpt.remove, tmp_path / "link")
    assert [path.name for path in tmp_path.iterdir()] == ["real"]
    sharded_ckpt.verify(tmp_path / "real")


def test_a_process_group_saves_without_the_other_ranks(tmp_path):
    def run():
        group, rank = dist.new_group([1, 2]), dist.get_rank()
        if rank == 0:
            return None
        sharded_ckpt.save(tmp_path, {"mine": rank}, process_group=group)
        state = {"mine": None}
        return sharded_ckpt.load(tmp_path, state, process_group=group).saved_world_size, state

    assert ranks.run(3, run) == [None, (2, {"mine": 1}), (2, {"mine": 2})]
