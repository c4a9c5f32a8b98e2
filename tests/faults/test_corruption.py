"""Damage to stored files is always caught, and the error says where it is."""

import os
import random
import shutil

import pytest
import torch

import sharded_ckpt
from sharded_ckpt.formats.native.manifest import MANIFEST
from tests.storage.states import data_file, flip_bit, loaded_step, save, state_at
from tests.support import ranks
from tests.support.ranks import error_of, our_warnings, the_same

ROWS = 20_000


def test_a_flipped_bit_in_any_byte_of_any_file_is_caught(tmp_path):
    sharded_ckpt.save(tmp_path, {"weights": torch.arange(3), "step": 7})
    chance = random.Random(0)
    for file in tmp_path.iterdir():
        sound = file.read_bytes()
        for position in range(len(sound)):
            damaged = bytearray(sound)
            damaged[position] ^= 1 << chance.randrange(8)
            file.write_bytes(damaged)
            assert file.name in error_of(sharded_ckpt.read, tmp_path), position
        file.write_bytes(sound)
    assert sharded_ckpt.read(tmp_path)["step"] == 7


def _swap(first, second):
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])


def _from_another_save(folder):
    shutil.copy(data_file(folder.parent / "another", 1), data_file(folder, 1))


# What is done, what the error must say besides the file's name, and whether it is found before live state changes.
DAMAGE = {
    "flipped": (lambda folder: flip_bit(data_file(folder, 1), 1_500_000), "they hold sharded", False),
    "truncated": (lambda folder: os.truncate(data_file(folder, 1), 2**20), "truncated", True),
    "emptied": (lambda folder: os.truncate(data_file(folder, 1), 0), "truncated", True),
    "missing": (lambda folder: data_file(folder, 1).unlink(), "written by rank 1", True),
    "swapped": (lambda folder: _swap(data_file(folder, 0), data_file(folder, 1)), "replaced", True),
    "from another save": (_from_another_save, "checksums are not those", False),
}


def test_damaged_data_gives_every_rank_one_error_that_names_the_file(tmp_path):
    ranks.run(2, lambda: [save(tmp_path / name, step, ROWS) for step, name in enumerate(("sound", "another"), 1)])
    for name, (damage, _, _) in DAMAGE.items():
        damage(shutil.copytree(tmp_path / "sound", tmp_path / name))

    def job():
        outcomes = {}
        for name in DAMAGE:
            for read_from in ("auto", "rank0"):
                state = {key: state_at(0, ROWS)[key] for key in ("sharded", "replicated")}
                outcomes[name, read_from] = error_of(sharded_ckpt.load, tmp_path / name, state, read_from=read_from)
                assert "Live state" in outcomes[name, read_from] or not state["replicated"].any()
        return outcomes, loaded_step(tmp_path / "sound", ROWS)

    outcomes, step = the_same(ranks.run(3, job))
    file = data_file(tmp_path / "sound", 1).name
    for (name, _), message in outcomes.items():
        _, cause, is_found_early = DAMAGE[name]
        assert file in message and cause in message, message
        assert is_found_early != ("Live state has been partly overwritten" in message), message
        assert file in error_of(sharded_ckpt.verify, tmp_path / name)
    assert step == 1


@pytest.mark.parametrize("length", [0, 10, 200])
def test_a_damaged_manifest_is_an_error_that_latest_steps_over(tmp_path, length):
    save(tmp_path / "old", 1)
    save(tmp_path / "new", 2)
    os.truncate(tmp_path / "new" / MANIFEST, length)
    assert f"{MANIFEST} is damaged" in error_of(loaded_step, tmp_path / "new")
    with our_warnings() as said:
        assert sharded_ckpt.latest(tmp_path) == str(tmp_path / "old")
    assert "damaged manifest" in said[0]
    save(tmp_path / "new", 3)
    assert loaded_step(sharded_ckpt.latest(tmp_path)) == 3


def test_a_damaged_order_does_not_confuse_later_saves(tmp_path):
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged" / MANIFEST).write_text(f'{{"format_version":2,"save_id":"{"0" * 16}","order":{"9" * 19},')
    for step in (1, 2):
        save(tmp_path / str(step), step)
    with our_warnings():
        assert loaded_step(sharded_ckpt.latest(tmp_path)) == 2
