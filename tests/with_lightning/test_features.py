"""Hooks, callbacks and tools that touch a Trainer's checkpoints."""

import argparse
import fractions
import functools
import http.server
import random
import threading

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.tuner import Tuner
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import sharded_ckpt
from lightning_ckpt import ShardedCheckpointIO
from tests.cli.running import as_json
from tests.support import ranks
from tests.support.compare import assert_identical
from tests.support.lightning_runs import QUIET, Task, checkpoints_in, task_for, trainer_for
from tests.support.training import batch, gathered, rank_and_size
from tests.support.versions import needs, older_than


def fit(task, steps, path=None, *, layout="single", save=None, options=None, **kwargs):
    fit_arguments = {name: kwargs.pop(name) for name in ("datamodule", "weights_only") if name in kwargs}
    plugins = [ShardedCheckpointIO(**options or {}), *kwargs.pop("plugins", ())]
    trainer = trainer_for(layout, max_steps=steps, plugins=plugins, **kwargs)
    trainer.fit(task, ckpt_path=path, **fit_arguments)
    if save:
        trainer.save_checkpoint(save)
    return trainer


def weights(task):
    return {name: gathered(value) for name, value in task.state_dict().items()}


class Data(pl.LightningDataModule):
    def __init__(self, name="default"):
        super().__init__()
        self.save_hyperparameters()
        self.seen = {}

    def train_dataloader(self):
        return torch.utils.data.DataLoader([0])

    def state_dict(self):
        return self.seen

    def load_state_dict(self, state):
        self.seen = state


def test_load_from_checkpoint_gives_modules_and_data_modules_in_one_process(tmp_path):
    def train():
        task, data = task_for("fsdp2", seed=3), Data("corpus")
        data.seen = {"rank": dist.get_rank()}
        fit(task, 2, layout="fsdp2", save=tmp_path, datamodule=data)
        return weights(task)

    saved, _ = ranks.run(2, train)
    task = Task.load_from_checkpoint(tmp_path)
    assert task.hparams.seed == 3
    assert_identical(weights(task), saved)
    assert_identical(weights(Task.load_from_checkpoint(tmp_path, map_location=lambda storage, _: storage)), saved)
    for location in ("meta", torch.device("meta"), {"cpu": "meta"}):
        with torch.device("meta"):
            assert Task.load_from_checkpoint(tmp_path, map_location=location).device.type == "meta"
    data = Data.load_from_checkpoint(tmp_path)
    assert (data.hparams.name, data.seen) == ("corpus", {"rank": 0})


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "fsdp1", "zero3"])
def test_hooks_may_drop_rename_and_change_weights(tmp_path, layout):
    class Hooked(Task):
        strict_loading = False

        def on_save_checkpoint(self, checkpoint):
            state = checkpoint["state_dict"]
            checkpoint["state_dict"] = {
                name.replace("net.", "old."): each for name, each in state.items() if "scale" not in name
            }
            checkpoint["mine"] = (torch.arange(3), {1: b"x"})

        def on_load_checkpoint(self, checkpoint):
            assert_identical(checkpoint["mine"], (torch.arange(3), {1: b"x"}))
            checkpoint["state_dict"] = {
                name.replace("old.", "net."): each for name, each in checkpoint["state_dict"].items()
            }
            checkpoint["state_dict"]["net.gate.weight"] = checkpoint["state_dict"]["net.gate.weight"] * 2
            checkpoint["state_dict"]["net.gate.bias"].add_(1)

    ranks.run(2, lambda: fit(task_for(layout, 0, Hooked), 2, layout=layout, save="a") and None, cwds=[tmp_path] * 2)
    elsewhere = [tmp_path, tmp_path / "empty", tmp_path / "empty"]
    ranks.run(
        3, lambda: fit(task_for(layout, 1, Hooked), 2, "a", layout=layout, save=tmp_path / "b") and None, cwds=elsewhere
    )
    before, after = (sharded_ckpt.read(tmp_path / name)["state_dict"] for name in "ab")
    assert "old.scale" not in before
    before["old.gate.weight"] *= 2
    before["old.gate.bias"] += 1
    assert_identical(after, before)


def test_strict_loading_decides_whether_other_names_are_an_error(tmp_path):
    fit(Task(), 1, save=tmp_path)
    task = Task(seed=1)
    task.register_buffer("added", torch.ones(1))
    before = weights(task)
    with pytest.raises(sharded_ckpt.CheckpointError, match=r"Missing from the checkpoint: state_dict\.added"):
        fit(task, 1, tmp_path)
    assert_identical(weights(task), before)
    task.strict_loading = False
    fit(task, 1, tmp_path)
    assert_identical(task.net.gate.bias.data, sharded_ckpt.read(tmp_path)["state_dict"]["net.gate.bias"])


def test_callback_precision_and_several_optimizers_come_back(tmp_path):
    class TwoOptimizers(Task):
        automatic_optimization = False

        def configure_optimizers(self):
            matrices, rest = ([p for p in self.parameters() if (p.ndim == 2) == kind] for kind in (True, False))
            return [torch.optim.AdamW(matrices), torch.optim.SGD(rest, lr=0.1, momentum=0.9)]

        def training_step(self, _):
            self.manual_backward(loss := self.net(batch(self.current_epoch, *rank_and_size())))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()
            self.losses.append(loss.item())

    class Average(pl.Callback):
        """Keeps a tensor that is sharded as the weight is."""

        def on_fit_start(self, trainer, task):
            self.total = torch.zeros_like(task.net.embed.weight)

        def on_train_batch_end(self, trainer, task, *_):
            self.total += task.net.embed.weight.detach()

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    def run(steps, path, save):
        average = Average()
        trainer = fit(
            task_for("fsdp2", int(path is not None), TwoOptimizers),
            steps,
            path,
            layout="fsdp2",
            save=save,
            callbacks=[average],
        )
        return gathered(average.total), trainer.current_epoch

    ranks.run(2, run, 4, None, tmp_path)
    total, epoch = ranks.run(3, run, 10, tmp_path, None)[0]
    torch.testing.assert_close(total, ranks.run(1, run, 10, None, None)[0][0])
    assert epoch == 5

    def scaled(initial):
        return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=initial))]

    fit(Task(), 1, save=tmp_path, plugins=scaled(4.0))
    assert fit(Task(), 1, tmp_path, plugins=scaled(64.0)).precision_plugin.scaler.get_scale() == 4.0


@needs("lightning", "2.6")
def test_weight_averaging_resumes_both_sets_of_weights(tmp_path):
    from lightning.pytorch.callbacks import WeightAveraging

    def run(steps, path=None, save=None):
        task = Task(seed=int(path is not None))
        callbacks = [WeightAveraging(), checkpoints_in(save)] if save else [WeightAveraging()]
        fit(task, steps, path, layout="ddp", callbacks=callbacks)
        return task.losses[-2:], weights(task)

    ranks.run(2, run, 3, None, tmp_path)
    assert_identical(ranks.run(2, run, 6, tmp_path / "step=3.ckpt"), ranks.run(2, run, 6))


def test_the_tuner_puts_the_model_back_and_leaves_nothing(tmp_path):
    class Tunable(Task):
        lr = 0.01

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.lr)

    task = Tunable()
    before = weights(task)
    trainer = trainer_for("single", plugins=[ShardedCheckpointIO()], default_root_dir=tmp_path, max_epochs=-1)
    assert len(Tuner(trainer).lr_find(task, num_training=20).results["loss"]) > 5
    assert_identical(weights(task), before)
    assert not list(tmp_path.iterdir())


class Pickles(Task):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["custom"] = fractions.Fraction(1, 3), argparse.Namespace(a=1)

    def on_load_checkpoint(self, checkpoint):
        self.custom = checkpoint["custom"]


@pytest.mark.skipif(not older_than("lightning", "2.6"), reason="this Lightning has a weights_only of its own")
def test_an_older_lightning_unpickles_anything_unless_our_option_forbids_it(tmp_path):
    fit(Pickles(), 1, save=(path := tmp_path / "ckpt"))
    assert fit(Pickles(), 2, path).lightning_module.custom[0] == fractions.Fraction(1, 3)
    assert Pickles.load_from_checkpoint(path).custom[0] == fractions.Fraction(1, 3)
    trainer = trainer_for("single", plugins=[ShardedCheckpointIO(weights_only=True)], max_steps=2)
    assert "fractions.Fraction" in ranks.error_of(trainer.fit, Pickles(), ckpt_path=path)


@needs("lightning", "2.6")
@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_weights_only_follows_lightnings_own_setting(tmp_path, layout):
    def run():
        fit(task_for(layout, 0, Pickles), 1, layout=layout, save=tmp_path)
        refusal = ranks.error_of(fit, task_for(layout, 0, Pickles), 2, tmp_path, layout=layout)
        return refusal, fit(
            task_for(layout, 0, Pickles), 2, tmp_path, layout=layout, weights_only=False
        ).lightning_module.custom

    refusal, custom = ranks.the_same(ranks.run(2, run))
    assert "fractions.Fraction" in refusal
    assert "weights_only=False" in refusal
    assert custom == (fractions.Fraction(1, 3), argparse.Namespace(a=1))


class Noisy(pl.LightningModule):
    """Draws from every random stream, and shuffles."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1))
        self.losses = []

    def training_step(self, rows):
        loss = (self.net(rows) - random.random() - np.random.rand()).square().mean()
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        steps = self.trainer.estimated_stepping_batches  # which sets the loader up before its state is restored
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps), "interval": "step"}
        ]

    def train_dataloader(self):
        return StatefulDataLoader(
            torch.randn(48, 4, generator=torch.Generator().manual_seed(0)), batch_size=4, shuffle=True
        )


@pytest.mark.parametrize("layout", ["single", "ddp"])
def test_a_resume_at_the_same_world_size_is_bit_identical(tmp_path, layout):
    """From every step of three epochs, and from every epoch's end."""

    def run(path, seed, callbacks=()):
        pl.seed_everything(0, verbose=False)
        task = Noisy()
        for seed_stream in (torch.manual_seed, random.seed, np.random.seed):
            seed_stream(seed + rank_and_size()[0])
        fit(
            task,
            -1,
            path,
            layout=layout,
            max_epochs=3,
            accumulate_grad_batches=2,
            callbacks=list(callbacks),
            use_distributed_sampler=True,
        )
        return task.losses

    def compare():
        every = {"save_top_k": -1, "filename": "{step:02d}"}
        savers = (
            checkpoints_in(tmp_path / "steps", every_n_train_steps=1, **every),
            checkpoints_in(tmp_path / "epochs", **every),
        )
        whole = run(None, 1, savers)
        resumed = {path: run(path, 100) for path in sorted(tmp_path.glob("*/*.ckpt"))}
        return len(resumed), [
            str(path) for path, losses in resumed.items() if losses != whole[2 * int(path.stem[-2:]) :]
        ]

    size = 2 if layout == "ddp" else 1
    assert ranks.run(size, compare, init=size > 1) == [(18 // size + 3, [])] * size


def test_another_world_size_gives_one_warning_and_distinct_streams(tmp_path):
    def run(path, save):
        task = Noisy()
        torch.manual_seed(dist.get_rank() if path is None else 0)
        with ranks.our_warnings() as said:
            trainer = fit(task, 2, path, layout="ddp", save=save, use_distributed_sampler=True)
        return said, torch.rand(1).item(), trainer.optimizers[0].param_groups[0]["lr"]

    saved = ranks.run(2, run, None, tmp_path)
    resumed = ranks.run(3, run, tmp_path, None)
    assert [len(said) for said, _, _ in resumed] == [1, 0, 0]
    assert "random streams" in resumed[0][0][0]
    assert "running_mean" in resumed[0][0][0]
    assert len({draw for _, draw, _ in resumed}) == 3
    assert {lr for _, _, lr in resumed} == {saved[0][2]}


def test_lightning_cli_takes_the_plugin_from_yaml_and_hyperparameters_from_the_checkpoint(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        f"""
trainer:
  accelerator: cpu
  logger: false
  max_steps: 2
  default_root_dir: {tmp_path}
  plugins:
    - class_path: lightning_ckpt.ShardedCheckpointIO
      init_args: {{async_save: true, memory_budget: 64MiB}}
"""
    )

    def run(*arguments):
        cli = LightningCLI(Configurable, args=["fit", f"--config={config}", *arguments], save_config_callback=None)
        return cli.model.hparams.seed, cli.trainer.global_step, cli.trainer.checkpoint_callback.best_model_path

    *_, path = ranks.run(1, run, "--model.seed=5", init=False)[0]
    sharded_ckpt.verify(path)
    assert ranks.run(1, run, f"--ckpt_path={path}", "--trainer.max_steps=3", init=False)[0][:2] == (5, 3)


class Configurable(Task):
    def __init__(self, seed: int = 0):
        super().__init__(seed)


def test_a_users_own_strategy_overrides_still_run(tmp_path):
    class Counts(DDPStrategy):
        saves = 0

        def save_checkpoint(self, *args, **kwargs):
            self.saves += 1
            super().save_checkpoint(*args, **kwargs)

    assert ranks.run(
        2, lambda: fit(Task(), 1, layout="ddp", strategy=Counts(), save=tmp_path / "a").strategy.saves
    ) == [1, 1]
    assert as_json("inspect", tmp_path / "a")["world_size"] == 2


def test_lightnings_async_wrapper_means_a_background_save(tmp_path):
    trainer = trainer_for(
        "single", max_steps=1, plugins=[AsyncCheckpointIO(ShardedCheckpointIO())], callbacks=[checkpoints_in(tmp_path)]
    )
    trainer.fit(Task())
    assert trainer.strategy._host.options.async_save
    sharded_ckpt.verify(tmp_path / "step=1.ckpt")


def test_what_cannot_work_is_refused_at_set_up(monkeypatch):
    class Unknown(Strategy):
        root_device, is_global_zero = torch.device("cpu"), True
        all_gather = barrier = broadcast = model_to_device = reduce = None

    class Other(CheckpointIO):
        save_checkpoint = load_checkpoint = remove_checkpoint = None

    with pytest.raises(sharded_ckpt.CheckpointError, match="does not support Unknown"):
        pl.Trainer(strategy=Unknown(), plugins=[ShardedCheckpointIO()], **QUIET)
    with pytest.raises(sharded_ckpt.CheckpointError, match="Did you mean 'async_save'"):
        ShardedCheckpointIO(asnyc_save=True)
    monkeypatch.setenv("SHARDED_CKPT", "portable=false")
    with pytest.raises(sharded_ckpt.CheckpointError, match="the checkpoint plugin Other writes"):
        pl.Trainer(plugins=[Other()], **QUIET)
    monkeypatch.setattr(pl, "__version__", "3.0.0")
    with pytest.raises(sharded_ckpt.CheckpointError, match=r"does not support lightning 3\.0\.0"):
        pl.Trainer(**QUIET)


def test_options_in_code_win_over_the_variable(monkeypatch):
    monkeypatch.setenv("SHARDED_CKPT", "replicas=2,timeout=5")
    options = ShardedCheckpointIO(timeout=9)._host.options
    assert (options.replicas, options.timeout) == (2, 9)


def test_optimizer_state_that_a_hook_kept_from_a_load_can_be_saved_again(tmp_path):
    class Auxiliary(Task):
        def __init__(self):
            super().__init__()
            self.extra = torch.optim.Adam([nn.Parameter(torch.ones(2))])

        def on_train_batch_end(self, *_):
            self.extra.param_groups[0]["params"][0].grad = torch.ones(2)
            self.extra.step()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["extra"] = self.extra.state_dict()

        def on_load_checkpoint(self, checkpoint):
            self.extra.load_state_dict(checkpoint["extra"])

    fit(Auxiliary(), 2, save=tmp_path)
    fit(Auxiliary(), 5, tmp_path, save=tmp_path)
    assert sharded_ckpt.read(tmp_path)["extra"]["state"][0]["step"] == 5


class CompiledInPart(Task):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.net.blocks[0] = torch.compile(self.net.blocks[0], backend="eager")


def test_load_from_checkpoint_of_a_module_that_compiles_a_part(tmp_path):
    def job():
        trainer = trainer_for("single", max_steps=2, plugins=[ShardedCheckpointIO()])
        trainer.fit(task := CompiledInPart())
        trainer.save_checkpoint(tmp_path / "ckpt")
        assert any("_orig_mod" in name for name in task.state_dict())
        assert_identical(CompiledInPart.load_from_checkpoint(tmp_path / "ckpt").state_dict(), task.state_dict())

    ranks.run(1, job, init=False)


def test_a_checkpoint_is_resumed_from_a_web_server_that_gives_only_whole_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "downloads"))
    fit(first := Task(), 2, save=tmp_path / "shared.ckpt")
    resumed = Task()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/shared.ckpt"
        try:
            assert fit(resumed, 2, url).global_step == 2
            assert "does not give parts of a file" in ranks.error_of(sharded_ckpt.read, url)
        finally:
            server.shutdown()
    assert_identical(weights(resumed), weights(first))


def test_a_script_can_tell_that_its_epoch_was_resumed(tmp_path):
    class Notes(Task):
        def train_dataloader(self):
            return torch.utils.data.DataLoader(range(3))

        def on_train_batch_start(self, *_):
            seen.append(self.trainer.fit_loop.restarting)

    seen = []
    fit(Notes(), 1, save=tmp_path / "one.ckpt")
    fit(Notes(), 4, tmp_path / "one.ckpt")
    assert seen == [False, True, True, False]
