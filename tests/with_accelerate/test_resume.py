"""`save_state` and `load_state` at another world size and under another mode."""

import os

import pytest

import accelerate_ckpt
import sharded_ckpt
from lightning_ckpt import ShardedCheckpointIO
from tests.support import ranks
from tests.support.accelerate_runs import Run
from tests.support.compare import assert_identical
from tests.support.lightning_runs import Task, trainer_for
from tests.support.training import Net, adamw, by_name, schedule, stored_by_name, train, uninterrupted_losses
from tests.support.versions import needs

LATER_LOSSES = pytest.approx(uninterrupted_losses(7)[3:], rel=1e-5)


def readable(run, layout):
    return by_name(run.model, run.optimizer) if layout in ("ddp", "fsdp2") else None


def train_and_save(path, layout, *, ours=True):
    run = Run(layout)
    if ours:
        accelerate_ckpt.enable(run.accelerator)
    run.train(range(3))
    run.accelerator.save_state(path)
    return readable(run, layout)


def load_and_train(path, again, layout, **options):
    run = Run(layout, seed=1)
    accelerate_ckpt.enable(run.accelerator, **options)
    run.accelerator.load_state(path)
    run.accelerator.save_state(again)
    return readable(run, layout), run.train(range(3, 7))


def stored(path):
    tree = sharded_ckpt.read(path)
    return stored_by_name(tree["model"], tree["optimizer"])


def check_resume(tmp_path, source, before, target, after):
    path, again = tmp_path / "saved", tmp_path / "again"
    saved, *_ = ranks.run(before, train_and_save, path, source)
    sharded_ckpt.verify(path)
    if saved is not None:
        assert_identical(stored(path), saved)
    for restored, losses in ranks.run(after, load_and_train, path, again, target):
        assert losses == LATER_LOSSES
        if restored is not None:
            assert_identical(restored, stored(path))
    assert_identical(stored(again), stored(path))


@pytest.mark.parametrize("target", ["ddp", "fsdp2"])
@pytest.mark.parametrize("source", ["ddp", "fsdp2"])
@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 3), (3, 2), (4, 1)])
def test_resumes_at_another_world_size(tmp_path, before, after, source, target):
    check_resume(tmp_path, source, before, target, after)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("fsdp1", "zero3"),
        ("zero2", "fsdp1"),
        # Under tensor parallelism, Accelerate 1.10 replaces parameters that the optimizer holds already.
        pytest.param("zero3", "tp", marks=needs("accelerate", "1.11")),
        pytest.param("tp", "zero2", marks=needs("accelerate", "1.11")),
    ],
)
@pytest.mark.slow
def test_resumes_under_another_mode(tmp_path, source, target):
    check_resume(tmp_path, source, 2, target, 3)


@pytest.mark.parametrize(
    ("layout", "saving_nodes"), [("ddp", [0, 0]), ("fsdp2", [0, 0]), ("ddp", [0, 1]), ("zero3", [0, 1])]
)
@pytest.mark.slow
def test_resumes_from_rank_0s_disk_or_node_local_disks(tmp_path, layout, saving_nodes):
    nodes = [tmp_path / f"node{rank}" for rank in range(3)]
    ranks.run(2, train_and_save, "saved", layout, cwds=[nodes[index] for index in saving_nodes])
    results = ranks.run(
        3, load_and_train, "saved", "again", layout, cwds=nodes if saving_nodes == [0, 0] else nodes[::-1]
    )
    assert [losses for _, losses in results] == [LATER_LOSSES] * 3


@pytest.mark.parametrize(("source", "target"), [("ddp", "fsdp2"), ("fsdp2", "ddp"), ("zero2", "fsdp2")])
def test_resumes_from_a_stock_folder(tmp_path, source, target):
    ranks.run(2, train_and_save, tmp_path / "stock", source, ours=False)
    assert not (tmp_path / "stock" / "sharded_ckpt.json").exists()
    results = ranks.run(3, load_and_train, tmp_path / "stock", tmp_path / "again", target)
    assert [losses for _, losses in results] == [LATER_LOSSES] * 3


def test_state_crosses_between_accelerate_lightning_and_a_bare_loop(tmp_path):
    ranks.run(2, train_and_save, tmp_path / "accelerate", "fsdp2")

    model = Net(seed=1)
    optimizer = adamw(model.parameters())
    state = {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer)}
    sharded_ckpt.load(tmp_path / "accelerate", state)
    sharded_ckpt.save(tmp_path / "bare", state | {"step": 3})
    assert train(model, optimizer, state["scheduler"], range(3, 7)) == LATER_LOSSES
    assert ranks.run(2, load_and_train, tmp_path / "bare", tmp_path / "again", "ddp")[0][1] == LATER_LOSSES

    class Continues(Task):
        global_step = property(lambda self: self.trainer.global_step + 3)

    task, plugin = Continues(seed=1), ShardedCheckpointIO(rename={"": "net."})
    trainer_for("single", plugins=[plugin], max_steps=4).fit(task, ckpt_path=tmp_path / "accelerate")
    assert task.losses == LATER_LOSSES

    trainer = trainer_for("single", plugins=[ShardedCheckpointIO()], max_steps=3)
    trainer.fit(Task())
    trainer.save_checkpoint(tmp_path / "lightning")
    results = ranks.run(2, load_and_train, tmp_path / "lightning", tmp_path / "again", "fsdp2", rename={"net.": ""})
    assert results[0][1] == LATER_LOSSES


def test_resumes_from_deepspeeds_own_files_on_node_local_disks(tmp_path):
    def save():
        os.makedirs("stock/pytorch_model")  # DeepSpeed makes it on rank 0's node only
        train_and_save("stock", "zero2", ours=False)

    nodes = [tmp_path / f"node{rank}" for rank in range(3)]
    ranks.run(2, save, cwds=nodes[:2])
    assert [len(list(node.rglob("*_optim_states.pt"))) for node in nodes[:2]] == [1, 1]
    results = ranks.run(3, load_and_train, "stock", "again", "fsdp2", cwds=nodes[::-1])
    assert [losses for _, losses in results] == [LATER_LOSSES] * 3
