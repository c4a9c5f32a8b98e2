"""Bad input gives every rank one error that names the cause and the fix, and changes nothing."""

import json
import shutil
import threading

import pytest
import torch
import torch.distributed as dist

import sharded_ckpt
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.training import Net, adamw, by_name, train, wrap


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    root = tmp_path_factory.mktemp("paths")
    model = Net()
    optimizer = adamw(model.parameters())
    train(model, optimizer, None, range(1))
    sharded_ckpt.save(root / "good", {"model": model, "optimizer": optimizer, "step": 1})
    for name in ("incomplete", "newer", "featured", "lacking"):
        shutil.copytree(root / "good", root / name)
    (root / "incomplete/sharded_ckpt.json").unlink()
    next((root / "lacking").glob("*.safetensors")).unlink()
    manifest = json.loads((root / "good/sharded_ckpt.json").read_text())
    (root / "newer/sharded_ckpt.json").write_text(json.dumps(manifest | {"format_version": 99}))
    (root / "featured/sharded_ckpt.json").write_text(json.dumps(manifest | {"requires": ["compression"]}))
    (root / "other").mkdir()
    (root / "other/notes.txt").write_text("not a checkpoint")
    return root


def with_extra_buffer(model):
    model.register_buffer("extra", torch.ones(1))


def without_scale(model):
    del model.scale


def with_wider_scale_on_rank_1(model):
    if dist.get_rank() == 1:
        model.scale = torch.ones(9)


LOADS = {
    "no such path": ("nowhere", None, {}, ["nowhere does not exist", "Check the path"]),
    "not a checkpoint": ("other", None, {}, ["is not a checkpoint", "latest"]),
    "incomplete": ("incomplete", None, {}, ["incomplete checkpoint", "earlier one"]),
    "a data file is gone": ("lacking", None, {}, ["rank-00000.safetensors", "written by rank 0"]),
    "newer version": ("newer", None, {}, ["format version 99", "Upgrade"]),
    "unknown feature": ("featured", None, {}, ["compression", "Upgrade"]),
    "missing name": ("good", with_extra_buffer, {}, ["Missing from the checkpoint: model.extra", "strict=False"]),
    "unexpected name": ("good", without_scale, {}, ["Unexpected in the checkpoint: model.scale", "rename="]),
    "wrong shape on one rank": (
        "good",
        with_wider_scale_on_rank_1,
        {"strict": False},
        ["model.scale has shape [9] here, but [6]", "rank 1"],
    ),
    "unknown option": ("good", None, {"memory_budegt": 1}, ["Did you mean 'memory_budget'"]),
    "bad option": ("good", None, {"read_from": "rank1"}, ["read_from must be 'auto', 'rank0' or 'once'"]),
}


def test_a_bad_load_raises_the_same_error_on_every_rank_and_changes_nothing(paths):
    def attempt(name, change, options):
        model = wrap(Net(seed=1), "fsdp2")
        state = {"model": model, "optimizer": adamw(model.parameters()), "step": 0}
        if change:
            change(model)
        before = by_name(model, state["optimizer"])
        error = ranks.error_of(sharded_ckpt.load, paths / name, state, **options)
        assert_identical(by_name(model, state["optimizer"]), before)
        assert state["step"] == 0
        return error

    errors = ranks.the_same(ranks.run(3, lambda: {case: attempt(*LOADS[case][:3]) for case in LOADS}))
    for case, (*_, phrases) in LOADS.items():
        assert all(phrase in errors[case] for phrase in phrases), f"{case}: {errors[case]}"


def test_a_bad_save_on_one_rank_raises_on_all_and_keeps_the_old_checkpoint(tmp_path):
    def attempts():
        sharded_ckpt.save(tmp_path / "ckpt", {"step": 1})
        loop = []
        loop.append(loop)
        bad = dist.get_rank() == 1
        return [
            ranks.error_of(
                sharded_ckpt.save,
                path if bad else tmp_path / "ckpt",
                state if bad else {"step": 2},
                **options if bad else {},
            )
            for path, state, options in (
                (tmp_path / "ckpt", {"step": 2}, {"timeuot": 1}),
                (tmp_path / "ckpt", {"lock": threading.Lock()}, {}),
                (tmp_path / "ckpt", {"loop": loop}, {}),
                (tmp_path / "ckpt", Net(), {}),
                (None, {"step": 2}, {}),
            )
        ]

    errors = ranks.the_same(ranks.run(2, attempts))
    causes = [
        "Did you mean 'timeout'",
        "lock cannot be saved",
        "contains itself",
        "must be a dict",
        "must be a string or a Path",
    ]
    for error, cause in zip(errors, causes, strict=True):
        assert cause in error
        assert "rank 1" in error
    assert sharded_ckpt.read(tmp_path / "ckpt") == {"step": 1}


def test_a_load_fills_only_the_entries_that_it_is_given(paths):
    model = Net(seed=1)
    report = sharded_ckpt.load(paths / "good", {"model": model})
    assert (report.missing, report.unexpected) == ([], [])
    assert_identical(dict(model.state_dict()), dict(sharded_ckpt.read(paths / "good")["model"]))
    with pytest.raises(
        sharded_ckpt.CheckpointError, match=r"Missing from the checkpoint: ema\..*entries are model, optimizer, step"
    ):
        sharded_ckpt.load(paths / "good", {"ema": model})
