"""`ModelCheckpoint` and `ckpt_path` behave as on stock."""

import os
import time
from datetime import timedelta
from pathlib import Path

import fsspec
import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

import sharded_ckpt
from lightning_ckpt import ShardedCheckpointIO
from sharded_ckpt.storage.local import LocalFolder
from tests.storage.states import never_commit
from tests.support import ranks
from tests.support.lightning_runs import Task, checkpoints_in, once, task_for, trainer_for
from tests.support.training import uninterrupted_losses

SCORES = [5.0, 2.0, 4.0, 1.0, 3.0]


class Scored(Task):
    def training_step(self, _):
        self.log("score", SCORES[self.global_step], batch_size=1)
        return super().training_step(_)


def listing(folder):
    """Each checkpoint's name, where it links to, and its step."""

    def step(path):
        return (sharded_ckpt.read(path) if path.is_dir() else torch.load(path))["global_step"]

    return {path.name: (path.is_symlink() and os.readlink(path), step(path)) for path in Path(folder).iterdir()}


SETTINGS = {
    "top-k": {"monitor": "score", "save_top_k": 2},
    "last": {"monitor": "score", "save_last": True},
    "link": {"save_top_k": -1, "save_last": "link"},
    "versions": {"filename": "model", "monitor": "score", "save_top_k": 3},
    "every-2-steps": {"every_n_train_steps": 2, "save_top_k": -1},
    "by-time": {"train_time_interval": timedelta(microseconds=1), "save_top_k": 1},
    "weights-only": {"save_weights_only": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("async_save", [False, True])
def test_leaves_the_same_checkpoints_as_stock(tmp_path, async_save, portable):
    def fit():
        for name, settings in SETTINGS.items():
            for side, plugins in (
                ("stock", []),
                ("ours", [ShardedCheckpointIO(async_save=async_save, portable=portable)]),
            ):
                callback = checkpoints_in(tmp_path / side / name, **settings)
                trainer_for("ddp", max_steps=5, callbacks=[callback], plugins=plugins).fit(Scored())

    ranks.run(2, fit)
    for name in SETTINGS:
        assert listing(tmp_path / "ours" / name) == listing(tmp_path / "stock" / name), name
        assert all(path.is_file() == portable for path in (tmp_path / "ours" / name).iterdir())
        assert all(path.is_file() for path in (tmp_path / "stock" / name).iterdir())
    assert "optimizer_states" not in sharded_ckpt.read(tmp_path / "ours" / "weights-only" / "step=5.ckpt")


def test_an_old_checkpoint_goes_only_after_the_new_one_commits_on_a_slow_disk(tmp_path):
    def fit():
        publish, complete_at_commit = LocalFolder.publish, []

        def slow_publish(folder, *args):
            time.sleep(0.3)
            complete_at_commit.append(sorted(path.parent.name for path in tmp_path.glob("*/sharded_ckpt.json")))
            publish(folder, *args)

        LocalFolder.publish = slow_publish
        plugins = [ShardedCheckpointIO(async_save=True, portable=False)]
        trainer_for("ddp", max_steps=3, callbacks=[checkpoints_in(tmp_path)], plugins=plugins).fit(Task())
        return complete_at_commit

    assert ranks.run(2, fit)[0] == [[], ["step=1.ckpt"], ["step=2.ckpt"]]
    assert listing(tmp_path) == {"step=3.ckpt": (False, 3)}


def test_ranks_that_rank_checkpoints_differently_follow_rank_0(tmp_path):
    class Unsynchronised(Task):
        def training_step(self, _):
            self.log("score", 10.0 - self.global_step * (1 + self.global_rank), batch_size=1)
            return super().training_step(_)

    def fit(steps, path):
        callback = checkpoints_in(tmp_path, filename="{score}", monitor="score")
        trainer = trainer_for("ddp", max_steps=steps, callbacks=[callback], plugins=[ShardedCheckpointIO(timeout=20)])
        trainer.fit(Unsynchronised(), ckpt_path=path)

    ranks.run(2, fit, 2, None)
    ranks.run(2, fit, 4, tmp_path / "score=9.0.ckpt")
    assert listing(tmp_path) == {"score=9.0.ckpt": (False, 2), "score=7.0.ckpt": (False, 4)}


def test_takes_over_from_a_stock_run(tmp_path):
    """Stock's `last.ckpt` is a file, which is resumed from and replaced by a folder, and that by a file."""

    def fit(steps, path, plugins):
        task = Task()
        trainer = trainer_for(
            "ddp", max_steps=steps, callbacks=[checkpoints_in(tmp_path, save_last=True)], plugins=plugins
        )
        trainer.fit(task, ckpt_path=path)
        return task.losses

    ranks.run(2, fit, 3, None, [])
    for steps, portable in ((5, False), (7, True)):
        losses = ranks.run(3, fit, steps, "last", [ShardedCheckpointIO(portable=portable)])[0]
        assert losses == pytest.approx(uninterrupted_losses(steps)[-2:], rel=1e-5)
        assert listing(tmp_path) == {"last.ckpt": (False, steps), f"step={steps}.ckpt": (False, steps)}
        assert (tmp_path / "last.ckpt").is_file() == portable


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "fsdp1", "zero3"])
@pytest.mark.long
def test_validate_test_and_predict_load_by_path_and_by_name(tmp_path, layout):
    def trainer():
        callback = checkpoints_in(tmp_path, monitor="score", save_last=True)
        return trainer_for(
            layout, max_steps=5, callbacks=[callback], plugins=[ShardedCheckpointIO()], default_root_dir=tmp_path
        )

    def run():
        fitted = trainer()
        fitted.fit(task_for(layout, base=Scored))
        fitted.save_checkpoint(tmp_path / "hpc_ckpt_1.ckpt")
        best, last = (trainer() for _ in range(2))
        best.checkpoint_callback.best_model_path = fitted.checkpoint_callback.best_model_path
        return (
            best.validate(task_for(layout, 1), once(), ckpt_path="best", verbose=False)[0]["val"],
            last.test(task_for(layout, 1), once(), ckpt_path="last", verbose=False)[0]["val"],
            trainer().predict(task_for(layout, 1), once(), ckpt_path="hpc")[0].item(),
            trainer().predict(task_for(layout, 1), once(), ckpt_path=tmp_path / "step=4.ckpt")[0].item(),
        )

    found = ranks.run(2, run)[0]
    best, last, final = (
        Task.load_from_checkpoint(tmp_path / name).predict_step(0).item()
        for name in ("step=4.ckpt", "last.ckpt", "hpc_ckpt_1.ckpt")
    )
    assert best != pytest.approx(final)
    assert found == pytest.approx((best, last, final, best), rel=1e-5)


def test_last_is_found_where_a_subclass_says(tmp_path):
    class Elsewhere(ModelCheckpoint):
        def _find_last_checkpoints(self, trainer):
            return {str(each) for each in tmp_path.glob("archive/*.ckpt")}

    def fit(steps, callback, path=None):
        trainer = trainer_for("single", max_steps=steps, callbacks=[callback], plugins=[ShardedCheckpointIO()])
        trainer.fit(task := Task(), ckpt_path=path)
        return len(task.losses)

    fit(2, checkpoints_in(tmp_path / "archive"))
    assert fit(3, Elsewhere(tmp_path / "run", save_last=True), "last") == 1


def test_last_skips_an_incomplete_checkpoint_and_never_starts_afresh_because_of_one(tmp_path):
    def fit(steps, path):
        task, callbacks = Task(), [checkpoints_in(tmp_path, save_last=True, save_top_k=0)]
        trainer_for("single", max_steps=steps, callbacks=callbacks, plugins=[ShardedCheckpointIO(portable=False)]).fit(
            task, ckpt_path=path
        )
        return len(task.losses)

    with pytest.warns(UserWarning, match="found no checkpoint"):
        assert fit(2, "last") == 2
    fit(3, None)
    (tmp_path / "last-v1.ckpt" / "sharded_ckpt.json").unlink()
    with pytest.warns(UserWarning, match=r"Skipped: .*last-v1.ckpt \(incomplete\)"):
        assert fit(3, "last") == 1
    (tmp_path / "last.ckpt" / "sharded_ckpt.json").unlink()
    with pytest.raises(sharded_ckpt.CheckpointError, match="no checkpoint there is complete"):
        fit(4, "last")


@pytest.mark.parametrize(("layout", "raising"), [("ddp", [1]), ("fsdp2", [1]), ("fsdp2", [0, 1])])
def test_a_save_on_exception_neither_hangs_nor_hides_the_exception(tmp_path, layout, raising):
    class Fails(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 2 and trainer.global_rank in raising:
                raise ZeroDivisionError("the user's own")

    def fit():
        callbacks = [Fails(), OnExceptionCheckpoint(tmp_path)]
        trainer = trainer_for(
            layout,
            max_steps=5,
            callbacks=callbacks,
            plugins=[ShardedCheckpointIO(timeout=3)],
            enable_checkpointing=True,
            default_root_dir=tmp_path / "root",
        )
        with pytest.raises(ZeroDivisionError, match="the user's own"), ranks.our_warnings() as said:
            trainer.fit(task_for(layout))
        return dist.get_rank(), said

    assert ranks.run(2, fit, may_die=[rank for rank in (0, 1) if rank not in raising], timeout=50)[1][0] == 1
    if layout == "ddp" or len(raising) == 2:
        assert sharded_ckpt.read(tmp_path / "on_exception.ckpt")["global_step"] == 2
    else:
        assert not (tmp_path / "on_exception.ckpt").exists()


@pytest.mark.parametrize("portable", [False, True])
def test_the_link_never_dangles_while_checkpoints_rotate(tmp_path, monkeypatch, portable):
    delete, dangled = LocalFolder.delete, []

    def watched(folder, name):
        delete(folder, name)
        link = tmp_path / "last.ckpt"
        dangled.append(link.is_symlink() and not (link if portable else link / "sharded_ckpt.json").exists())

    monkeypatch.setattr(LocalFolder, "delete", watched)
    callbacks = [checkpoints_in(tmp_path, save_last="link")]
    trainer_for("single", max_steps=3, callbacks=callbacks, plugins=[ShardedCheckpointIO(portable=portable)]).fit(
        Task()
    )
    assert dangled
    assert not any(dangled)
    assert listing(tmp_path) == {"last.ckpt": ("step=3.ckpt", 3), "step=3.ckpt": (False, 3)}


def test_a_save_over_a_stock_folder_replaces_it(tmp_path):
    def save(plugins):
        trainer = trainer_for("fsdp2", max_steps=1, plugins=plugins)
        trainer.fit(task_for("fsdp2"))
        trainer.save_checkpoint(tmp_path)

    ranks.run(2, save, [])
    (tmp_path / "notes.txt").write_text("the user's own")
    ranks.run(2, save, [ShardedCheckpointIO()])
    assert [path.name for path in tmp_path.iterdir() if not path.name.startswith("sharded")] == ["notes.txt"]


def test_rotation_at_a_url_spares_the_run_resumed_from():
    def job():
        for run, steps, path in (("first", 2, None), ("second", 4, "memory://bucket/first/step=2.ckpt")):
            callbacks = [checkpoints_in(f"memory://bucket/{run}")]
            trainer = trainer_for("single", max_steps=steps, callbacks=callbacks, plugins=[ShardedCheckpointIO()])
            trainer.fit(Task(), ckpt_path=path)
        return set(fsspec.filesystem("memory").find("/bucket"))

    assert ranks.run(1, job, init=False) == [{"/bucket/first/step=2.ckpt", "/bucket/second/step=4.ckpt"}]


def test_last_starts_afresh_after_a_killed_first_save_and_a_named_path_must_exist(tmp_path):
    def fit(path):
        callbacks = [checkpoints_in(tmp_path, save_last=True)]
        with ranks.our_warnings() as said:
            trainer_for("ddp", max_steps=2, callbacks=callbacks, plugins=[ShardedCheckpointIO()]).fit(
                task := Task(), ckpt_path=path
            )
        return len(task.losses), said

    def missing():
        with pytest.raises(FileNotFoundError, match="does not exist"):
            fit(tmp_path / "nowhere.ckpt")

    sharded_ckpt.save(tmp_path / "last.ckpt", {"global_step": 9})
    never_commit(tmp_path / "last.ckpt")
    (steps, said), _ = ranks.run(2, fit, "last")
    assert steps == 2 and "starts afresh" in said[0]
    assert ranks.run(2, fit, tmp_path / "last.ckpt")[0][0] == 0
    ranks.run(2, missing)
