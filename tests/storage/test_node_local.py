"""One path that is a different disk on each node, or on rank 0's alone."""

import errno
import itertools
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import sharded_ckpt
from sharded_ckpt.planning.copies import Written, plan_copies
from sharded_ckpt.ranks.link import Link
from sharded_ckpt.storage import local
from tests.engine.test_resume import assert_resumed, load_and_train, train_and_save
from tests.storage.states import (
    before,
    data_file,
    debris,
    flip_bit,
    loaded_step,
    move_to,
    nodes,
    on_rank_0,
    save,
    state_at,
)
from tests.support import ranks
from tests.support.ranks import error_of, our_warnings, the_same

ROWS = 20_000  # 5 MB: several checksum blocks in each file


def test_only_rank_0_touches_storage_when_told_to(tmp_path):
    def job():
        save(tmp_path / "ckpt", 1, ROWS)
        opened = []
        before(local.LocalFolder, "__init__", lambda _, path: opened.append(path))
        path = sharded_ckpt.latest(tmp_path, read_from="rank0")
        return loaded_step(path, ROWS, read_from="rank0", memory_budget="1MiB"), bool(opened)

    assert ranks.run(3, job) == [(1, True), (1, False), (1, False)]


def test_rank_0_is_found_to_be_the_only_one_with_the_files(tmp_path):
    save(tmp_path / "a" / "run" / "ckpt", 1, ROWS)
    steps = ranks.run(3, lambda: loaded_step(sharded_ckpt.latest("run"), ROWS), cwds=nodes(tmp_path, *"abc"))
    assert steps == [1] * 3


@pytest.mark.parametrize("later", ["bbaa", "ba", "cba"])
def test_training_resumes_from_two_machines_whatever_the_launcher_says(tmp_path, later):
    saved, *_ = ranks.run(4, train_and_save, "ckpt", "fsdp2", 4, cwds=nodes(tmp_path, *"aabb"))
    assert [len(list(tmp_path.glob(f"{node}/ckpt/*.safetensors"))) for node in "ab"] == [2, 2]
    size, env = len(later), {"LOCAL_WORLD_SIZE": None, "LOCAL_RANK": "0"}
    results = ranks.run(size, load_and_train, "ckpt", "fsdp2", size, cwds=nodes(tmp_path, *later), env=env)
    assert_resumed(results, saved, 4)


def test_nodes_come_back_in_any_order(tmp_path):
    def job():
        with our_warnings() as said:
            save("ckpt", 1)
            save("ckpt", 2)
        for order in itertools.permutations("abc"):
            move_to(nodes(tmp_path, *order))
            assert loaded_step("ckpt") == 2
        return said, debris("ckpt")

    results = ranks.run(3, job, cwds=nodes(tmp_path, *"abc"))
    ((warning,), _), *others = results
    assert "3 separate disks" in warning and "replicas=2" in warning
    assert others == [([], [])] * 2


def test_what_a_rank_wrote_itself_stays_off_the_network(tmp_path):
    def job():
        sent = []
        before(Link, "start", lambda _, message: sent.append(message.numel()))
        state = {key: state_at(1, ROWS)[key] for key in ("sharded", "own", "step")}
        sharded_ckpt.save("ckpt", state)
        sharded_ckpt.load("ckpt", state)
        unchanged = sum(sent)
        move_to(nodes(tmp_path, *"ba"))
        sharded_ckpt.load("ckpt", state)
        return unchanged, sum(sent) > ROWS * 64 * 4

    assert ranks.run(2, job, cwds=nodes(tmp_path, *"ab")) == [(0, True)] * 2


def test_replicated_state_is_whole_on_rank_0s_disk(tmp_path):
    def job():
        sharded_ckpt.save("ckpt", {"weights": torch.arange(9), "own": torch.tensor(dist.get_rank())})

    ranks.run(3, job, cwds=nodes(tmp_path, *"abc"))
    sharded_ckpt.verify(tmp_path / "a" / "ckpt")
    assert sharded_ckpt.read(tmp_path / "a" / "ckpt")["weights"].tolist() == list(range(9))


def test_latest_and_remove_agree_across_disks(tmp_path):
    def job():
        assert sharded_ckpt.latest("run") is None
        save("run/z", 1)
        save("run/y", 2)
        move_to(nodes(tmp_path, "new", "b", "a"))
        found = [sharded_ckpt.latest("run")]
        for path in ("run/y", "run/y", "run/z"):
            sharded_ckpt.remove(path)
            found.append(sharded_ckpt.latest("run"))
        return found

    assert the_same(ranks.run(3, job, cwds=nodes(tmp_path, *"aab"))) == ["run/y", "run/z", "run/z", None]
    assert not list(tmp_path.glob("*/run/*"))


def test_a_node_that_comes_back_with_an_old_save_is_outvoted(tmp_path):
    def job():
        save("ckpt", 1, replicas=2)
        move_to(nodes(tmp_path, *"acc"))
        save("ckpt", 2)
        move_to(nodes(tmp_path, *"bca"))
        return loaded_step("ckpt")

    assert ranks.run(3, job, cwds=nodes(tmp_path, *"abb")) == [2] * 3


def test_a_lost_node_gives_every_rank_one_error_that_names_its_files(tmp_path):
    def job():
        save("run/ckpt", 1)
        move_to(nodes(tmp_path, "a", "new", "c"))
        state = state_at(0)
        message = error_of(sharded_ckpt.load, "run/ckpt", {key: state[key] for key in ("replicated", "sharded")})
        assert not state["replicated"].any()
        return message, error_of(sharded_ckpt.latest, "run")

    message, from_latest = the_same(ranks.run(3, job, cwds=nodes(tmp_path, *"abc")))
    lost = data_file(tmp_path / "b/run/ckpt", 1).name
    assert f"{lost} (written by rank 1 on host {socket.gethostname()})" in message and "replicas=2" in message
    assert lost in from_latest


def test_with_replicas_any_one_disk_may_be_lost(tmp_path):
    def job():
        with our_warnings() as said:
            save("run/ckpt", 1, ROWS, replicas=2, memory_budget="1MiB")
        for lost in "abc":
            move_to(nodes(tmp_path, *"aabc".replace(lost, "n")))
            assert loaded_step(sharded_ckpt.latest("run"), ROWS) == 1
        return said

    assert ranks.run(4, job, cwds=nodes(tmp_path, *"aabc")) == [[]] * 4
    assert len(list(tmp_path.glob("*/run/ckpt/*.safetensors"))) == 8
    assert ranks.run(2, loaded_step, "run/ckpt", ROWS, cwds=nodes(tmp_path, *"cb")) == [1, 1]


def test_copies_reach_distinct_disks_at_a_thousand_ranks():
    disks = [rank // 8 * 8 for rank in range(1020)]  # the last node is short of ranks
    holders = [{disk} for disk in disks]
    copies = plan_copies(disks, dict.fromkeys(range(1020), Written((("file", 10**9),), True)), 3)
    for copy in copies:
        holders[copy.sender].add(disks[copy.receiver])
    assert len(copies) == 2 * 1020 and {len(each) for each in holders} == {3}


def test_replicas_on_a_shared_disk_warn(tmp_path):
    def job():
        with our_warnings() as said:
            save(tmp_path, 1, replicas=2)
        return said

    said, _ = ranks.run(2, job)
    assert len(said) == 1 and "only 1 disk" in said[0]


def _truncate(file):
    os.truncate(file, 1000)


DAMAGE = {
    "data": lambda folder: flip_bit(data_file(folder, 0), 1_500_000),
    "header": lambda folder: flip_bit(data_file(folder, 0), 20),
    "checksums": lambda folder: flip_bit(data_file(folder, 0), -1),
    "length": lambda folder: _truncate(data_file(folder, 0)),
    "manifest": lambda folder: flip_bit(folder / "sharded_ckpt.json", 200),
}


def test_a_corrupt_copy_is_read_from_the_other(tmp_path):
    def job():
        for name, damage in DAMAGE.items():
            move_to(nodes(tmp_path, *"aab"))
            save(name, 1, ROWS, replicas=2)
            on_rank_0(damage, tmp_path / "a" / name)
            for order in ("aab", "nab"):
                move_to(nodes(tmp_path, *order))
                assert loaded_step(name, ROWS) == 1, name
        on_rank_0(DAMAGE["data"], tmp_path / "b" / "data")
        return error_of(loaded_step, "data", ROWS)

    message = the_same(ranks.run(3, job))
    assert data_file(tmp_path / "a" / "data", 0).name in message and "hold sharded" in message


def test_a_read_that_fails_on_one_rank_is_tried_from_another(tmp_path):
    def fail(*_):
        raise OSError(errno.ESTALE, "Stale file handle")

    def job():
        save(tmp_path, 1)
        if dist.get_rank() == 1:
            before(local.FileReader, "window", fail)
        return loaded_step(tmp_path)

    assert ranks.run(2, job) == [1, 1]


def test_ranks_that_wrongly_think_their_disks_are_separate_still_save(tmp_path):
    def job():
        save(tmp_path, 1)
        size = local.LocalFolder.size
        # As when NFS answers from a stale cache.
        local.LocalFolder.size = lambda self, name: (
            None if name.endswith("claim-0") and dist.get_rank() else size(self, name)
        )
        with our_warnings() as said:
            save(tmp_path, 2, replicas=3)
        return loaded_step(tmp_path), debris(tmp_path), any("only 2 disk" in each for each in said)

    assert ranks.run(2, job) == [(2, [], True), (2, [], False)]


def test_files_may_be_gathered_on_one_disk_by_hand(tmp_path):
    ranks.run(2, save, "ckpt", 1, cwds=nodes(tmp_path, *"ab"))
    assert "written by rank 1" in error_of(sharded_ckpt.verify, tmp_path / "a/ckpt")
    shutil.copytree(tmp_path / "b/ckpt", tmp_path / "a/ckpt", dirs_exist_ok=True)
    assert loaded_step(tmp_path / "a/ckpt") == 1


def test_the_recipe_loses_a_node_and_resumes(tmp_path):
    command = [sys.executable, ranks.ROOT / "examples" / "node_local.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
    assert "Resumed run/step-4 on 2 ranks" in result.stdout
    assert "match those of a run that lost nothing" in result.stdout
