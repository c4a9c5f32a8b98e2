"""A Trainer resumes at another world size and under another strategy, by each of the ways in."""

import json
import os

import fsspec
import lightning.pytorch as pl
import pytest

import sharded_ckpt
from lightning_ckpt import ShardedCheckpointIO
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.lightning_runs import (
    ChecksLayout,
    Task,
    TaskMethods,
    checkpoints_in,
    strategy_for,
    task_for,
    trainer_for,
)
from tests.support.training import Net, adamw, by_name, schedule, stored_by_name, train, uninterrupted_losses

LATER_LOSSES = pytest.approx(uninterrupted_losses(7)[3:], rel=1e-5)


class Records(pl.Callback):
    """The state by name as torch gives it, and as a second checkpoint taken straight after the resume."""

    def __init__(self, layout, again=None):
        self.readable, self.again, self.state = layout in ("single", "ddp", "fsdp2"), again, None

    def on_train_start(self, trainer, task):
        if self.again:
            self.record(trainer, task)
            trainer.save_checkpoint(self.again)

    def on_train_end(self, trainer, task):
        if not self.again:
            self.record(trainer, task)

    def record(self, trainer, task):
        self.state = by_name(task, trainer.optimizers[0]) if self.readable else None


def switched_on(layout, way, **kwargs):
    if way == "strategy":
        return trainer_for(layout, strategy=strategy_for(layout, "lightning_ckpt.strategies"), **kwargs)
    return trainer_for(layout, plugins=[ShardedCheckpointIO()], **kwargs)


def fit_and_save(folder, layout, size, way="plugin"):
    records = Records(layout)
    callbacks = [records, ChecksLayout(layout, size), checkpoints_in(folder)]
    switched_on(layout, way, max_steps=3, callbacks=callbacks).fit(task_for(layout))
    return records.state


def resume(path, again, layout, size, way="plugin"):
    task, records = task_for(layout, seed=1), Records(layout, again)
    switched_on(layout, way, max_steps=7, callbacks=[records, ChecksLayout(layout, size)]).fit(task, ckpt_path=path)
    return records.state, task.losses


def stored(path):
    tree = sharded_ckpt.read(path)
    return stored_by_name(tree["state_dict"], tree["optimizer_states"][0])


def check_resume(tmp_path, source, before, target, after, way="plugin"):
    path, again = tmp_path / "run" / "step=3.ckpt", tmp_path / "again.ckpt"
    saved, *_ = ranks.run(before, fit_and_save, path.parent, source, before, way)
    assert list(path.parent.iterdir()) == [path]
    if source in ("single", "ddp", "fsdp1"):
        assert path.is_file(), "as on stock"
    else:
        assert len(list(path.glob("*.safetensors"))) == before, "every rank writes its own part"
    if saved is not None:
        assert_identical(stored(path), saved)
    for restored, losses in ranks.run(after, resume, path, again, target, after, way):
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
    ("source", "before", "target", "after", "way"),
    [
        ("single", 1, "fsdp1", 2, "plugin"),
        ("fsdp1", 2, "zero3", 3, "plugin"),
        ("zero3", 2, "single", 1, "plugin"),
        ("zero2", 2, "fsdp2", 3, "strategy"),
        ("fsdp2", 2, "zero2", 3, "strategy"),
        ("ddp", 2, "fsdp1", 3, "strategy"),
    ],
)
@pytest.mark.slow
def test_resumes_under_another_strategy(tmp_path, source, before, target, after, way):
    check_resume(tmp_path, source, before, target, after, way)


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
@pytest.mark.parametrize("name", ["run/step=3.ckpt", "last"])
def test_resumes_when_only_rank_0_has_the_checkpoint(tmp_path, layout, name):
    def save():
        callback = checkpoints_in("run", save_last=True)
        switched_on("fsdp2", "plugin", max_steps=3, callbacks=[callback]).fit(task_for("fsdp2"))

    def load():
        task = task_for(layout, seed=1)
        trainer = switched_on(layout, "plugin", max_steps=7, callbacks=[checkpoints_in("run", save_top_k=0)])
        trainer.fit(task, ckpt_path=name)
        return task.losses

    nodes = [tmp_path / f"node{rank}" for rank in range(3)]
    ranks.run(2, save, cwds=[nodes[0]] * 2)
    assert ranks.run(3, load, cwds=nodes) == [LATER_LOSSES] * 3


@pytest.mark.parametrize("layout", ["fsdp2", "zero3"])
@pytest.mark.long
def test_resumes_from_node_local_disks_in_another_order(tmp_path, layout):
    nodes = [tmp_path / f"node{rank}" for rank in range(3)]
    ranks.run(2, fit_and_save, "run", layout, 2, cwds=nodes[:2])
    for node in nodes[:2]:
        assert [path.name for path in (node / "run").iterdir()] == ["step=3.ckpt"], "rotation reaches every disk"
    results = ranks.run(3, resume, "run/step=3.ckpt", "again.ckpt", layout, 3, cwds=nodes[::-1])
    assert [losses for _, losses in results] == [LATER_LOSSES] * 3


@pytest.mark.slow
def test_the_variable_switches_on_a_script_that_imports_nothing_of_ours(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        """
import json, sys
import lightning as L
from tests.support.lightning_runs import QUIET, Task

class Reports(L.Callback):
    def on_train_end(self, trainer, task):
        if trainer.is_global_zero:
            json.dump([trainer.world_size, task.losses], open("losses.json", "w"))

if __name__ == "__main__":
    strategy, devices, steps, path = sys.argv[1:]
    callbacks = [Reports(), L.pytorch.callbacks.ModelCheckpoint("run", save_last=True)]
    trainer = L.Trainer(accelerator="cpu", strategy=strategy, devices=int(devices), max_steps=int(steps),
                        callbacks=callbacks, use_distributed_sampler=False, **QUIET)
    task = Task(seed=int(path == "last"))
    trainer.fit(task, ckpt_path=path or None)
    assert (task.net.gate.bias == Task.load_from_checkpoint("run/last.ckpt").net.gate.bias).all()
"""
    )
    output = ranks.command(["python", script, "ddp_spawn", "2", "3", ""], tmp_path, SHARDED_CKPT="1")
    assert output.count("Saved " + str(tmp_path / "run" / "last.ckpt")) == 3, "one line for each save"
    output = ranks.command(["python", script, "auto", "1", "7", "last"], tmp_path, SHARDED_CKPT="async_save=true")
    assert "world size 2 -> 1" in output
    assert json.loads((tmp_path / "losses.json").read_text()) == [1, LATER_LOSSES]


@pytest.mark.parametrize("way", ["plugin", "strategy"])
def test_works_in_the_pytorch_lightning_namespace(tmp_path, way):
    def fit(steps, path):
        import pytorch_lightning

        task = type("Task", (TaskMethods, pytorch_lightning.LightningModule), {})()
        trainer = switched_on("ddp", way, package=pytorch_lightning, max_steps=steps)
        trainer.fit(task, ckpt_path=path)
        assert isinstance(trainer.strategy, pytorch_lightning.strategies.DDPStrategy)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return task.losses

    ranks.run(2, fit, 3, None)
    assert "random" in sharded_ckpt.read(tmp_path / "3.ckpt")
    assert ranks.run(1, fit, 7, tmp_path / "3.ckpt") == [LATER_LOSSES]


def test_state_crosses_between_lightning_and_a_bare_loop(tmp_path):
    fit_and_save(tmp_path, "single", 1)
    model = Net(seed=1)
    optimizer = adamw(model.parameters())
    state = {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer)}
    sharded_ckpt.load(tmp_path / "step=3.ckpt", state, rename={"net.": ""})
    sharded_ckpt.save(tmp_path / "bare", state)
    assert train(model, optimizer, state["scheduler"], range(3, 7)) == LATER_LOSSES

    class Continues(Task):
        global_step = property(lambda self: self.trainer.global_step + 3)

    task = Continues(seed=1)
    trainer = trainer_for("single", plugins=[ShardedCheckpointIO(rename={"": "net."})], max_steps=4)
    trainer.fit(task, ckpt_path=tmp_path / "bare")
    assert task.losses == LATER_LOSSES


@pytest.mark.parametrize(
    ("source", "target", "disks"), [("fsdp2", "ddp", 1), ("fsdp1", "fsdp2", 1), ("zero2", "fsdp2", 2)]
)
def test_resumes_from_what_a_stock_strategy_saved(tmp_path, source, target, disks):
    """DeepSpeed's own folder is spread over two nodes' disks, which come back in the other order."""

    def save():
        strategy = strategy_for(source)
        if source == "fsdp1":
            strategy._state_dict_type = "sharded"
        if source == "zero2":
            strategy.config["checkpoint"] = {"use_node_local_storage": True}
            os.makedirs("stock/checkpoint")
        trainer = trainer_for(source, strategy=strategy, max_steps=3)
        trainer.fit(task_for(source))
        trainer.save_checkpoint("stock")

    nodes = [tmp_path / f"node{rank % disks}" for rank in range(2)]
    ranks.run(2, save, cwds=nodes)
    assert not list(tmp_path.rglob("sharded_ckpt.json"))
    results = ranks.run(3, resume, "stock", "again", target, 3, cwds=[tmp_path / "new", *nodes[::-1]])
    assert [losses for _, losses in results] == [LATER_LOSSES] * 3


def test_a_url_works_for_saving_rotating_and_resuming():
    def fit(steps, path):
        task, callback = (
            Task(seed=int(path is not None)),
            pl.callbacks.ModelCheckpoint("memory://run", "{step}", save_last=True),
        )
        trainer_for(
            "single", plugins=[ShardedCheckpointIO(async_save=True)], max_steps=steps, callbacks=[callback]
        ).fit(task, ckpt_path=path)
        return task.losses, sorted(fsspec.filesystem("memory").ls("/run", detail=False))

    (((_, names), (losses, _)),) = ranks.run(1, lambda: (fit(3, None), fit(7, "last")), init=False)
    assert names == ["/run/last.ckpt", "/run/step=3.ckpt"]
    assert losses == LATER_LOSSES
