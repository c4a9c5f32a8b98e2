"""Paths as people type them."""

import os
from pathlib import Path

import pytest
import torch.distributed as dist

import sharded_ckpt
from tests.storage.states import debris, loaded_step, save, state_at
from tests.support import ranks
from tests.support.ranks import error_of, our_warnings, the_same

NAMES = ["a b", "epoch=1-loss=0.5.ckpt", "[x]*?{y}", "50%20#:@", "a::b", "line\nbreak", "-é雪", "\udcff", "x" * 255]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.mark.parametrize(
    "typed",
    ["a/b", "./a//b/", "a/b/.", "~/a/b", "{}/a/b/", "file://{}/a/b", "file://localhost{}/a/b", "file:{}/a/b"],
)
@pytest.mark.parametrize("kind", [str, Path])
def test_spellings_of_one_folder(tmp_path, typed, kind):
    path = kind(typed.format(tmp_path))
    if "localhost" in typed and kind is Path:
        path = kind(tmp_path.as_uri()) / "a" / "b"
    save(path, 1)
    assert os.listdir(tmp_path) == ["a"] and loaded_step(tmp_path / "a" / "b") == 1
    assert loaded_step(sharded_ckpt.latest(path)) == 1
    sharded_ckpt.remove(path)
    assert not list(tmp_path.glob("a/b/*"))


def test_any_character_that_a_file_name_may_hold(tmp_path):
    def job():
        for step, name in enumerate(NAMES):
            assert "does not exist" in error_of(loaded_step, f"run/{name}")
            save(f"run/{name}", step)
            assert sharded_ckpt.latest("run") == f"run/{name}"
            assert loaded_step(f"file://{tmp_path}/run/{name}") == step

    ranks.run(2, job, cwds=[tmp_path] * 2)
    assert sorted(os.listdir("run")) == sorted(NAMES)


def test_links_are_followed_but_removed_alone():
    os.symlink("scratch/real", "link")
    save("link", 1)  # it dangles until now
    save("link", 2)
    assert loaded_step("scratch/real") == 2 and not debris("link")
    save("link/../beside", 3)
    assert loaded_step("scratch/beside") == 3
    sharded_ckpt.remove("link/")
    assert not os.path.lexists("link") and loaded_step("scratch/real") == 2


def test_an_absolute_path_needs_no_working_directory(tmp_path):
    os.mkdir("gone")
    os.chdir("gone")
    os.rmdir(tmp_path / "gone")
    save(tmp_path / "ckpt", 1)
    assert loaded_step(tmp_path / "ckpt") == 1


def test_rank_0s_path_wins(tmp_path):
    def job():
        with our_warnings() as said:
            save(tmp_path / f"rank-{dist.get_rank()}", 1)
        return said

    (warning,), _ = ranks.run(2, job)
    assert "rank 1 passed another path" in warning and os.listdir(tmp_path) == ["rank-0"]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("", "is not a path"),
        (None, "must be a string or a Path"),
        ("a\0b", "is not a path"),
        (Path("s3://bucket/run"), "a Path drops one slash"),
        ("s3://", "not a whole URL"),
        ("nonsense://bucket/run", "Check the URL"),
        ("file", "is a file"),
        ("file/ckpt", "Not a directory"),
        ("x" * 256, "too long"),
    ],
)
def test_what_is_no_place_for_a_checkpoint_is_refused(path, cause):
    Path("file").write_text("mine")
    assert cause in error_of(save, path, 1)
    assert os.listdir() == ["file"] and Path("file").read_text() == "mine"


def test_one_ranks_bad_path_is_every_ranks_error(tmp_path):
    def job():
        return error_of(sharded_ckpt.save, None if dist.get_rank() else tmp_path, state_at(1))

    assert "on rank 1" in the_same(ranks.run(2, job))


def test_another_fsspec_file_system(tmp_path):
    folder = f"memory://{tmp_path.name}"
    save(f"{folder}/ckpt", 1)
    save(f"{folder}/ckpt", 2)
    assert loaded_step(sharded_ckpt.latest(folder)) == 2
    sharded_ckpt.remove(f"{folder}/ckpt")
    assert sharded_ckpt.latest(folder) is None
