"""Checkpoints of every released format open, whole, and resume. These tests may be added to, but never loosened."""

import json
from pathlib import Path

import pytest
import torch.distributed as dist
from safetensors.torch import load_file

import accelerate_ckpt
import sharded_ckpt
from lightning_ckpt import ShardedCheckpointIO
from sharded_ckpt.formats.native.manifest import FORMAT_VERSION
from tests.compatibility.make_fixtures import SAVED_AT, WORLD_SIZE, WRITERS, Own, half_frozen, own_value, plain_values
from tests.support import ranks
from tests.support.accelerate_runs import Remembers, Run, next_draws
from tests.support.compare import assert_identical
from tests.support.lightning_runs import task_for, trainer_for
from tests.support.training import Net, adamw, by_name, schedule, stored_by_name, train, uninterrupted_losses, wrap

pytestmark = pytest.mark.parametrize(
    "root",
    [Path(__file__).parent / f"format-{version}" for version in range(1, FORMAT_VERSION + 1)],
    ids=lambda path: path.name,
)


def skip_if_newer(root, name):
    if (root.name, name) == ("format-1", "engine-portable"):
        pytest.skip("it has no stock files")


def expected(root, name):
    return load_file(root / f"{name}.expected.safetensors")


@pytest.mark.parametrize("name", WRITERS)
def test_reads_whole(root, name):
    skip_if_newer(root, name)
    sharded_ckpt.verify(root / name)
    tree = sharded_ckpt.read(root / name)
    entries = (
        (tree["state_dict"], *tree["optimizer_states"]) if name == "lightning" else (tree["model"], tree["optimizer"])
    )
    assert_identical(stored_by_name(*entries), expected(root, name))


def test_reads_kept_files(root):
    assert len(list((root / "kept").glob("*-kept.safetensors"))) == WORLD_SIZE
    sharded_ckpt.verify(root / "kept")
    assert_identical(sharded_ckpt.read(root / "kept"), half_frozen(2))


def test_reads_views_shared_lists_and_parameters(root):
    if root.name == "format-1":
        pytest.skip("it records none of these")
    tree = sharded_ckpt.read(root / "identities")
    tree["tail"].zero_()
    assert tree["buffer"].tolist() == [0, 1, 2, 3, 0, 0] and tree["logs"][0] is tree["logs"][1]
    assert tree["alpha"].requires_grad and tree["replay"][0].tolist() == [0, 1, 2]


def resume_engine(path):
    model = wrap(Net(seed=1), "fsdp2")
    optimizer = adamw(model.parameters())
    state = {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer), "own": None, "values": None}
    sharded_ckpt.load(path, state)
    assert_identical(state["values"], plain_values())
    return (
        by_name(model, optimizer),
        state["own"],
        None,
        train(model, optimizer, state["scheduler"], range(SAVED_AT, 7)),
    )


def resume_lightning(path):
    def fit(steps):
        task, own = task_for("fsdp2", seed=1), Own()
        trainer = trainer_for("fsdp2", plugins=[ShardedCheckpointIO()], max_steps=steps, callbacks=[own])
        trainer.fit(task, ckpt_path=path)
        return by_name(task, trainer.optimizers[0]), own.value, next_draws()[:2], task.losses

    return *fit(SAVED_AT)[:3], fit(7)[3]


def resume_accelerate(path):
    run, own = Run("fsdp2", seed=1), Remembers()
    accelerate_ckpt.enable(run.accelerator)
    run.accelerator.register_for_checkpointing(own)
    run.accelerator.load_state(path)
    return by_name(run.model, run.optimizer), own.value, next_draws(), run.train(range(SAVED_AT, 7))


@pytest.mark.parametrize("size", [WORLD_SIZE, 3])
@pytest.mark.parametrize("name", WRITERS)
def test_resumes(root, name, size):
    skip_if_newer(root, name)
    resume = {"engine": resume_engine, "lightning": resume_lightning}.get(name.split("-")[0], resume_accelerate)
    saved_draws = json.loads((root / "draws.json").read_text())[name]
    results = ranks.run(size, lambda: (dist.get_world_size(), *resume(root / name)))
    for rank, (world_size, state, own, draws, losses) in enumerate(results):
        assert world_size == size
        assert_identical(state, expected(root, name))
        assert_identical(own, own_value(rank if size == WORLD_SIZE else 0))
        assert losses == pytest.approx(uninterrupted_losses(7)[SAVED_AT:], rel=1e-5)
        if draws is not None and rank < WORLD_SIZE:
            assert list(draws) == saved_draws[rank][: len(draws)]
