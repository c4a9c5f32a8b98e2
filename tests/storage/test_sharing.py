"""Unchanged data is shared with the checkpoint before by hard links, and only ever when its bytes are the same."""

import errno
import functools
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

import sharded_ckpt
from tests.storage.states import debris, flip_bit, move_to, nodes
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.ranks import error_of, our_warnings

save, save_async = (functools.partial(each, hard_links=True) for each in (sharded_ckpt.save, sharded_ckpt.save_async))


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(512, 512).requires_grad_(False)
        self.down, self.up = nn.Linear(512, 2, bias=False), nn.Linear(2, 512, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def weights(step, seed=0):
    """A base that is larger than several blocks, between tensors that change."""
    base = torch.rand(3, 500, 500, generator=torch.Generator().manual_seed(seed))
    return {
        "before": torch.full((7,), step),
        **{f"base{number}": each.clone() for number, each in enumerate(base)},
        "after": torch.full((900,), step, dtype=torch.int16),
        "step": step,
    }


def settle(path, state_at=weights):
    """Leave step 0 at the path, with what does not change in files of its own, which later saves can link to."""
    for step in (9, 0):
        save(path, state_at(step))


def kept_file(path):
    return next(Path(path).glob("*-kept.safetensors"))


def inodes(path):
    return {file.stat().st_ino: file.stat().st_size for file in Path(path).iterdir()}


def new_share(path, earlier):
    """Of the bytes at this path, the share that is in none of the earlier inodes."""
    now = inodes(path)
    return sum(size for inode, size in now.items() if inode not in earlier) / sum(now.values())


def check(path, expected):
    sharded_ckpt.verify(path)
    assert_identical(sharded_ckpt.read(path), expected)
    assert debris(path) == []


@pytest.mark.parametrize(("layout", "background"), [("ddp", False), ("fsdp2", False), ("fsdp2", True)])
def test_with_99_percent_frozen_later_saves_write_under_5_percent(tmp_path, layout, background):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(*(Adapted() for _ in range(4)))
        model = DistributedDataParallel(model) if layout == "ddp" else fully_shard(model)
        assert isinstance(model, DistributedDataParallel if layout == "ddp" else FSDPModule)
        trained = [each for each in model.parameters() if each.requires_grad]
        assert sum(each.numel() for each in trained) < 0.01 * sum(each.numel() for each in model.parameters())
        return {"optimizer": torch.optim.AdamW(trained), "model": model}

    def step(state, number):
        loss = state["model"](torch.full((2, 512), number / 10)).square().mean()
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return loss.item()

    def train():
        state = build(0)
        for number in range(4):  # the first save has no optimizer state yet
            if background:
                save_async(tmp_path / str(number), state).wait()
            else:
                save(tmp_path / str(number), state)
            loss = step(state, number)
        return dist.get_world_size(), [loss, step(state, 4), step(state, 5)]

    def resume():
        state = build(1)
        sharded_ckpt.load(tmp_path / "3", state)
        return dist.get_world_size(), [step(state, number) for number in (3, 4, 5)]

    size, losses = ranks.run(2, train)[0]
    for number in (2, 3):
        assert new_share(tmp_path / str(number), inodes(tmp_path / "1")) < 0.05
    for number in (0, 1, 2):
        sharded_ckpt.remove(tmp_path / str(number))
    assert (size, ranks.run(3, resume)[0]) == (2, (3, pytest.approx(losses, rel=1e-5)))


def test_each_checkpoint_is_whole_without_the_others(tmp_path):
    settle(tmp_path / "run/0")
    for step in (1, 2):
        ranks.run(1, save, tmp_path / "run" / str(step), weights(step))  # each in a new process
    assert new_share(tmp_path / "run/2", inodes(tmp_path / "run/0")) < 0.01
    shutil.copytree(tmp_path / "run/1", tmp_path / "away")
    sharded_ckpt.remove(tmp_path / "run/1")
    assert sorted(os.listdir(tmp_path / "run")) == ["0", "2"]
    check(tmp_path / "run/0", weights(0))
    shutil.rmtree(tmp_path / "run/0")
    check(tmp_path / "run/2", weights(2))
    shutil.rmtree(tmp_path / "run")
    check(tmp_path / "away", weights(1))


def test_saving_over_a_checkpoint_shares_with_it(tmp_path):
    settle(tmp_path / "last")
    os.link(kept_file(tmp_path / "last"), tmp_path / "first")
    for step in (1, 2):
        save(tmp_path / "last", weights(step))
        assert new_share(tmp_path / "last", {(tmp_path / "first").stat().st_ino}) < 0.01
        check(tmp_path / "last", weights(step))


@pytest.mark.parametrize(
    "paths",
    [
        ["actor-0", "critic-0", "actor-1"],
        ["actor", "loader", "actor"],
        ["0/actor", "0/critic", "1/actor"],
    ],
)
def test_another_state_may_be_saved_in_between(tmp_path, paths):
    first, between, second = (tmp_path / path for path in paths)
    settle(first)
    os.link(kept_file(first), tmp_path / "first")
    save(between, {"other": torch.rand(2**19)})
    save(second, weights(1))
    assert new_share(second, {(tmp_path / "first").stat().st_ino}) < 0.01
    check(second, weights(1))


@pytest.mark.parametrize(("size", "first_has_moments"), [(3, False), (12, True)])
def test_replicas_are_shared_however_the_trained_tensors_fall_among_the_writers(tmp_path, size, first_has_moments):
    def state_at(step):
        frozen = {str(number): torch.full((2500,), number) for number in range(198)}
        names = ["head", "exp_avg", "exp_avg_sq"] if step or first_has_moments else ["head"]
        return frozen | {name: torch.full((5000,), step + number) for number, name in enumerate(names)}

    ranks.run(size, lambda: [save(tmp_path / str(step), state_at(step)) for step in range(3)])
    assert len(inodes(tmp_path / "0")) == size + 1
    assert new_share(tmp_path / "2", inodes(tmp_path / "1")) < 0.05
    check(tmp_path / "2", state_at(2))


def test_a_link_leaves_the_earlier_files_time_and_needs_its_usual_mode(tmp_path):
    settle(tmp_path / "0")
    old = kept_file(tmp_path / "0")
    os.utime(old, (0, 0))
    save(tmp_path / "1", weights(1))
    assert old.stat().st_nlink == 2 and old.stat().st_mtime == 0
    old.chmod(0o777)
    save(tmp_path / "2", weights(2))
    assert new_share(tmp_path / "2", inodes(tmp_path / "1")) == 1
    check(tmp_path / "2", weights(2))


def test_a_save_to_another_place_is_independent(tmp_path):
    settle(tmp_path / "run/0")
    save(tmp_path / "backup/first", weights(0))
    assert new_share(tmp_path / "backup/first", inodes(tmp_path / "run/0")) == 1


def test_checkpoints_are_independent_by_default(tmp_path):
    for step in range(3):
        sharded_ckpt.save(tmp_path / str(step), weights(step))
    assert {file.stat().st_nlink for file in tmp_path.glob("*/*")} == {1}


@pytest.mark.parametrize("position", [0, 1234, 249_999])
@pytest.mark.parametrize("strided", [False, True])
def test_one_changed_bit_in_a_frozen_weight_is_saved(tmp_path, position, strided):
    def state_at(step):
        return weights(step) | ({"base1": weights(0)["base1"].t()} if strided else {})

    settle(tmp_path / "0", state_at)
    save(tmp_path / "1", state_at(1))
    assert new_share(tmp_path / "1", inodes(tmp_path / "0")) < 0.01
    state = state_at(2)
    state["base1"].view(torch.int32)[divmod(position, 500)] ^= 1
    save(tmp_path / "2", state)
    check(tmp_path / "2", state)
    check(tmp_path / "1", state_at(1))


def test_a_partly_frozen_state_is_shared_from_its_third_save(tmp_path):
    def state_at(step):
        return weights(step) | {"base0": weights(step, seed=step)["base0"], "base2": weights(step, seed=step)["base2"]}

    for step in range(3):
        save(tmp_path / str(step), state_at(step))
        check(tmp_path / str(step), state_at(step))
    assert new_share(tmp_path / "1", inodes(tmp_path / "0")) == 1
    assert new_share(tmp_path / "2", inodes(tmp_path / "1")) == pytest.approx(2 / 3, abs=0.01)


# The header, two kept tensors, and the checksums.
@pytest.mark.parametrize("position", [20, 1_500_000, -1000, -1])
def test_damage_is_never_inherited(tmp_path, position):
    def state_at(step):
        return weights(step) | {"big": torch.zeros(6 * 2**20)}

    settle(tmp_path / "0", state_at)
    flip_bit(kept_file(tmp_path / "0"), position)
    with our_warnings() as said:
        save(tmp_path / "1", state_at(1))
    assert len(said) == 1 and f"{tmp_path / '0'}/sharded-" in said[0] and "is damaged" in said[0]
    assert new_share(tmp_path / "1", inodes(tmp_path / "0")) == 1
    check(tmp_path / "1", state_at(1))


@pytest.mark.parametrize("harm", [os.remove, lambda file: os.truncate(file, 100)], ids=["missing", "truncated"])
@pytest.mark.parametrize("pattern", ["*-kept.safetensors", "*.json"])
@pytest.mark.filterwarnings("ignore:This save shares nothing")
def test_a_broken_checkpoint_beside_it_does_not_fail_a_save(tmp_path, harm, pattern):
    settle(tmp_path / "0")
    harm(next((tmp_path / "0").glob(pattern)))
    save(tmp_path / "1", weights(1))
    check(tmp_path / "1", weights(1))


@pytest.mark.parametrize("erased", [{}, {"token": torch.zeros(33, dtype=torch.uint8)}], ids=["left out", "zeroed"])
def test_an_erased_value_does_not_come_along(tmp_path, erased):
    secret = b"a token that was saved by mistake"
    settle(tmp_path / "last", lambda step: weights(step) | {"token": torch.tensor(list(secret), dtype=torch.uint8)})
    save(tmp_path / "last", weights(1) | erased)
    assert not any(secret in file.read_bytes() for file in (tmp_path / "last").iterdir())
    check(tmp_path / "last", weights(1) | erased)


@pytest.mark.parametrize("refusing", [{0, 1}, {1}])
def test_without_hard_links_it_writes_as_usual(tmp_path, refusing):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    def job():
        if dist.get_rank() in refusing:
            os.link = refuse
        for step in range(3):
            save(tmp_path / str(step), weights(step))

    ranks.run(2, job)
    assert (new_share(tmp_path / "2", inodes(tmp_path / "1")) == 1) == (0 in refusing)
    check(tmp_path / "2", weights(2))


def test_node_local_replicas_include_the_shared_files(tmp_path):
    def job():
        move_to(nodes(tmp_path, "a", "b"))
        for step in (9, 0, 1):
            save(f"run/{step}", weights(step, seed=dist.get_rank()), replicas=2)
        assert 0.4 < new_share("run/1", inodes("run/0")) < 0.6
        move_to(nodes(tmp_path, "b", "new"))
        state = weights(0, seed=5)
        sharded_ckpt.load("run/1", state)
        assert_identical(state, weights(1, seed=dist.get_rank()))

    ranks.run(2, job)


def test_a_failed_save_leaves_no_link_and_harms_nothing(tmp_path):
    def job():
        settle(tmp_path / "0")

        def full(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        if dist.get_rank() == 0:
            sharded_ckpt.storage.local.LocalFolder.reserve = full
        return error_of(save, tmp_path / "1", weights(1))

    assert all("No space" in message for message in ranks.run(2, job))
    assert os.listdir(tmp_path) == ["0"]
    check(tmp_path / "0", weights(0))
