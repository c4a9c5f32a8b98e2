"""Lightning with us on writes stock's file, and what worked on stock still works."""

import copy
import os

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch.plugins import CheckpointIO, TorchCheckpointIO
from torch import nn

import sharded_ckpt
from lightning_ckpt import ShardedCheckpointIO, shared_strategy
from tests.storage.states import flip_bit
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.layouts import compiled
from tests.support.lightning_runs import (
    QUIET,
    ChecksLayout,
    Task,
    checkpoints_in,
    once,
    strategy_for,
    task_for,
    trainer_for,
    world_size,
)
from tests.support.training import Net, adamw, batch, shard, uninterrupted_losses

LATER_LOSSES = pytest.approx(uninterrupted_losses(6)[3:], rel=1e-5)


class TwoGroups(Task):
    def configure_optimizers(self):
        named = list(self.trainer.model.named_parameters())
        kinds = [[each for name, each in named if name.endswith(kind)] for kind in ("bias", "weight")]
        return adamw([{"params": kinds[0], "weight_decay": 0.0}, {"params": kinds[1]}])


class Compiled(Task):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.net.blocks[0] = compiled(self.net.blocks[0])

    def configure_optimizers(self):
        return adamw(self.named_parameters())


def fit(layout, steps, *, ours=True, path=None, save=None, base=Task, callbacks=(), **options):
    strategy, task = strategy_for(layout), task_for(layout, int(path is not None), base)
    if layout == "fsdp2":
        strategy._save_distributed_checkpoint = False
    plugins = [ShardedCheckpointIO(**options)] if ours else []
    callbacks = [ChecksLayout(layout, world_size()), *callbacks]
    trainer = trainer_for(layout, strategy=strategy, max_steps=steps, plugins=plugins, callbacks=callbacks)
    trainer.fit(task, ckpt_path=path)
    if save:
        trainer.save_checkpoint(save)
    return task.losses


@pytest.mark.parametrize(("layout", "base"), [("ddp", TwoGroups), ("ddp", Compiled), ("fsdp2", TwoGroups)])
def test_the_file_is_the_one_that_stock_writes(tmp_path, layout, base):
    def job():
        for side in ("ours", "stock"):
            fit(layout, 3, ours=side == "ours", save=tmp_path / side, base=base)
        resumed = [
            fit(layout, 6, ours=ours, path=tmp_path / side, base=base)
            for ours in (True, False)
            for side in ("ours", "stock")
        ]
        assert all(each == resumed[0] for each in resumed[:2]) and resumed[2] == resumed[3]

    ranks.run(2, job)
    ours, stock = (torch.load(tmp_path / side) for side in ("ours", "stock"))
    assert list(ours) == list(stock)
    assert_identical(ours | {"state_dict": dict(ours["state_dict"])}, stock | {"state_dict": dict(stock["state_dict"])})


@pytest.mark.parametrize(("layout", "options"), [("fsdp1", {}), ("zero3", {"portable": True, "async_save": True})])
@pytest.mark.slow
def test_stock_resumes_in_one_process_what_flat_shards_wrote(tmp_path, layout, options):
    def job():
        fit(layout, 3, callbacks=[checkpoints_in(tmp_path)], **options)

    ranks.run(2, job)
    assert fit("single", 6, ours=False, path=tmp_path / "step=3.ckpt") == LATER_LOSSES


def test_hooks_see_stocks_keys_and_may_migrate_a_checkpoint(tmp_path):
    seen = []

    class Watched(Task):
        def on_save_checkpoint(self, checkpoint):
            seen.append((list(checkpoint), copy.deepcopy(checkpoint["optimizer_states"])))

        on_load_checkpoint = on_save_checkpoint

    class Renamed(Task):
        def __init__(self, seed=0):
            super().__init__(seed)
            self.body = self._modules.pop("net")
            vars(self)["net"] = self.body

        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {
                name.replace("net.", "body."): each for name, each in checkpoint["state_dict"].items()
            }

    for side in ("ours", "stock"):
        first, second = (
            trainer_for("single", max_steps=3, plugins=[ShardedCheckpointIO()] * (side == "ours")) for _ in range(2)
        )
        first.fit(Watched())
        first.save_checkpoint(tmp_path / side)
        second.fit(Watched(), ckpt_path=tmp_path / side)
    assert_identical(seen[:2], seen[2:])
    trainer_for("single", max_steps=6, plugins=[ShardedCheckpointIO()]).fit(
        task := Renamed(1), ckpt_path=tmp_path / "ours"
    )
    assert task.losses == LATER_LOSSES


def test_load_from_checkpoint_is_verified(tmp_path):
    fit("single", 3, save=tmp_path / "a.ckpt")
    assert_identical(
        dict(Task.load_from_checkpoint(tmp_path / "a.ckpt").state_dict()),
        dict(torch.load(tmp_path / "a.ckpt")["state_dict"]),
    )
    flip_bit(tmp_path / "a.ckpt", 15_000)
    with pytest.raises(sharded_ckpt.CheckpointDamagedError):
        Task.load_from_checkpoint(tmp_path / "a.ckpt")


def test_a_folder_records_the_device_for_load_from_checkpoint(tmp_path, monkeypatch):
    from sharded_ckpt.saving.capture import CapturedState

    monkeypatch.setattr(CapturedState, "devices", lambda _: {"state_dict": "cuda:3"})
    fit("single", 1, save=tmp_path / "a.ckpt", portable=False)
    asked = set()
    Task.load_from_checkpoint(tmp_path / "a.ckpt", lambda storage, location: asked.add(location) or storage)
    assert "cuda:3" in asked


def test_rank_0_may_save_and_test_alone(tmp_path):
    def job():
        shared_strategy.PATIENCE_SECONDS = 1.0
        trainer = trainer_for("ddp", max_steps=3, plugins=[ShardedCheckpointIO()])
        trainer.fit(Task())
        if trainer.is_global_zero:
            trainer.strategy.save_checkpoint(trainer._checkpoint_connector.dump_checkpoint(), tmp_path / "direct.pth")
            with pytest.warns(UserWarning, match="Not every rank"):
                trainer.save_checkpoint(tmp_path / "alone.ckpt")
            alone = pl.Trainer(
                accelerator="cpu", devices=1, plugins=[ShardedCheckpointIO()], enable_checkpointing=False, **QUIET
            )
            alone.predict(
                type("Quiet", (Task,), {"predict_step": lambda *_: 0})(), once(), ckpt_path=tmp_path / "alone.ckpt"
            )
        else:
            trainer.strategy.barrier()  # the one in `save_checkpoint`
        dist.barrier()
        trainer.save_checkpoint(tmp_path / "both.ckpt")
        return [fit("ddp", 6, path=tmp_path / name) for name in ("direct.pth", "alone.ckpt", "both.ckpt")]

    assert ranks.run(2, job)[1] == [LATER_LOSSES] * 3


def test_each_rank_may_load_a_file_of_its_own(tmp_path):
    def job():
        fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2, plugins=[ShardedCheckpointIO()])
        fabric.launch()
        torch.save({"w": torch.tensor(fabric.global_rank)}, path := tmp_path / f"{fabric.global_rank}.pt")
        return fabric.load(path)["w"].item()

    assert ranks.run(2, job) == [0, 1]


def test_other_callers_of_the_strategy_get_whole_tensors():
    def job():
        strategy = strategy_for("fsdp2")
        strategy._save_distributed_checkpoint = False
        trainer_for("fsdp2", strategy=strategy, max_steps=1, plugins=[ShardedCheckpointIO()]).fit(task_for("fsdp2"))
        return {type(each) for each in strategy.lightning_module_state_dict().values()}

    assert ranks.run(2, job)[0] == {torch.Tensor}


class Stamps(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint | {"stamp": "theirs"}, path)
        assert os.path.isfile(path), "it could upload the file now"

    def load_checkpoint(self, path, *args, **kwargs):
        checkpoint = super().load_checkpoint(path, *args, **kwargs)
        assert checkpoint.pop("stamp") == "theirs"
        return checkpoint


class Elsewhere(CheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        torch.save(checkpoint, f"{path}.theirs")

    def load_checkpoint(self, path, *args, **kwargs):
        return torch.load(f"{path}.theirs")

    def remove_checkpoint(self, path):
        os.remove(f"{path}.theirs")


@pytest.mark.parametrize(("kind", "name"), [(Stamps, "step=3.ckpt"), (Elsewhere, "step=3.ckpt.theirs")])
def test_a_librarys_own_checkpoint_io_still_runs(tmp_path, kind, name):
    def job(steps, path):
        task, plugin = Task(), kind()
        callbacks = [] if path else [checkpoints_in(tmp_path)]
        trainer = trainer_for("ddp", max_steps=steps, plugins=[plugin], callbacks=callbacks)
        trainer.fit(task, ckpt_path=path)
        assert trainer.strategy.checkpoint_io is plugin
        return task.losses

    ranks.run(2, job, 3, None, env={"SHARDED_CKPT": "async_save=true"})
    assert os.listdir(tmp_path) == [name]
    assert ("random" in sharded_ckpt.read(tmp_path / name)) == (kind is Stamps)
    assert ranks.run(3, job, 6, tmp_path / "step=3.ckpt", env={"SHARDED_CKPT": "1"})[0] == LATER_LOSSES


@pytest.mark.parametrize("portable", [False, True])
def test_another_seed_branches_a_run_and_the_same_seed_continues_it(tmp_path, portable):
    class Draws(pl.Callback):
        def on_train_batch_start(self, trainer, task, *_):
            draws.append(torch.rand(()).item())

    def run(seed, **arguments):
        pl.seed_everything(seed)
        task, draws[:] = Task(), []
        torch.manual_seed(seed)  # building the task has seeded it
        callbacks = [Draws(), checkpoints_in(tmp_path, save_top_k=-1)]
        trainer_for("single", max_epochs=3, plugins=[ShardedCheckpointIO(portable=portable)], callbacks=callbacks).fit(
            task, **arguments
        )
        return draws[-1]

    def job():
        return run(0), [run(seed, ckpt_path=tmp_path / "step=2.ckpt") for seed in (0, 1, 2)]

    draws = []
    ((uninterrupted, resumed),) = ranks.run(1, job, init=False)
    assert resumed[0] == uninterrupted and len(set(resumed)) == 3


@pytest.mark.long
def test_exclude_frozen_parameters_is_honoured(tmp_path):
    def job(steps, path):
        strategy, task = strategy_for("zero2"), Task()
        strategy.exclude_frozen_parameters = True
        task.net.blocks[0].requires_grad_(False)
        trainer = trainer_for("zero2", strategy=strategy, max_steps=steps, plugins=[ShardedCheckpointIO()])
        trainer.fit(task, ckpt_path=path)
        trainer.save_checkpoint(tmp_path / str(steps))
        return task.losses

    whole, _ = ranks.run(2, job, 4, None)[0], ranks.run(2, job, 2, None)
    assert not any("blocks.0" in name for name in sharded_ckpt.read(tmp_path / "2")["state_dict"])
    assert ranks.run(2, job, 4, tmp_path / "2")[0] == whole[2:]


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_fabric_writes_stocks_file_and_returns_stocks_keys(tmp_path, layout):
    def job():
        from lightning.fabric.strategies import ModelParallelStrategy

        for side in ("stock", "ours"):
            strategy = "ddp"
            if layout == "fsdp2":
                strategy = ModelParallelStrategy(
                    lambda model, mesh: shard(model, mesh=mesh["data_parallel"]), 2, 1, False
                )
            fabric = Fabric(
                accelerator="cpu", strategy=strategy, devices=2, plugins=[ShardedCheckpointIO()] * (side == "ours")
            )
            fabric.launch()
            model = fabric.setup(Net())
            optimizer = fabric.setup_optimizers(adamw(model.parameters()))
            fabric.backward(model(batch(0, fabric.global_rank, 2)))
            optimizer.step()
            fabric.save(tmp_path / side, {"model": model, "optimizer": optimizer, "step": 1})
        stock = torch.load(tmp_path / "stock")
        for ours in (torch.load(tmp_path / "ours"), fabric.load(tmp_path / "ours")):
            assert_identical(ours | {"model": dict(ours["model"])}, stock | {"model": dict(stock["model"])})
        if layout == "ddp":
            fabric.load(tmp_path / "ours", {"optimizer": (fresh := adamw(Net().parameters()))})
            assert_identical(fresh.state_dict(), stock["optimizer"])
            fabric.save(tmp_path / "raw", Net(3).state_dict())
            fabric.load_raw(tmp_path / "raw", bare := Net(4))
            assert_identical(bare.state_dict(), Net(3).state_dict())

    ranks.run(2, job)


def test_a_module_among_the_hyperparameters_is_stored_once(tmp_path):
    class Holds(Task):
        def __init__(self, backbone):
            super().__init__()
            self.backbone, self._hparams = backbone, {"backbone": backbone}
            self._hparams_initial = self._hparams

    trainer = trainer_for("single", max_steps=1, plugins=[ShardedCheckpointIO()])
    trainer.fit(task := Holds(nn.Linear(512, 512)))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert (tmp_path / "a.ckpt").stat().st_size < 1.1 * task.backbone.weight.nbytes
    stored = sharded_ckpt.read(tmp_path / "a.ckpt", weights_only=False)
    assert_identical(stored["hyper_parameters"]["backbone"].weight, task.backbone.weight)


def test_a_hook_may_copy_the_trainer_in_mid_resume(tmp_path):
    class Copies(pl.Callback):
        def on_fit_start(self, trainer, task):
            assert copy.deepcopy(trainer).max_steps == 6

    fit("single", 3, save=tmp_path / "a.ckpt")
    assert fit("single", 6, path=tmp_path / "a.ckpt", callbacks=[Copies()]) == LATER_LOSSES


def test_a_lazy_module_that_never_ran_is_saved_and_resumed(tmp_path):
    class WithSpare(Task):
        def __init__(self, seed=0):
            super().__init__(seed)
            self.spare = nn.LazyLinear(2)

    def fit(steps, seed, path, plugins):
        trainer = trainer_for("single", max_steps=steps, plugins=plugins)
        if not plugins:
            os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # as stock needs for its own file
        trainer.fit(task := WithSpare(seed), ckpt_path=path)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return task.losses

    ranks.run(1, lambda: fit(3, 0, None, [ShardedCheckpointIO()]))
    assert ranks.run(1, lambda: fit(6, 1, tmp_path / "3.ckpt", [ShardedCheckpointIO()])) == [LATER_LOSSES]
    assert ranks.run(1, fit, 6, 1, tmp_path / "3.ckpt", []) == [LATER_LOSSES]
