"""Whatever a Lightning run still had to do when it saved, its resume does: once, and with the same result."""

import itertools

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks as stock
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_ckpt import ShardedCheckpointIO
from tests.support import ranks
from tests.support.lightning_runs import checkpoints_in, trainer_for, world_size
from tests.support.ranks import our_warnings


class Events(pl.LightningModule):
    def __init__(self, monitor="val", loaders=None):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.head = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4)), nn.Linear(4, 1)
        self.mean, self.monitor, self.events = torchmetrics.MeanMetric(), monitor, []
        self.rank_correlation = torchmetrics.SpearmanCorrCoef()  # which keeps every sample
        self.loaders = loaders or (lambda: DataLoader(range(8), 2, shuffle=True))

    def training_step(self, batch):
        parts = [each for each in (batch if isinstance(batch, list) else [batch]) if each is not None]
        loss = self.head(self.backbone(torch.cat(parts)[:, None].float())).square().mean()
        self.mean(1.0 + self.global_step)
        self.rank_correlation.update(parts[0].float(), (parts[0] * 3 + self.global_step).float() % 5)
        self.log("rising", 1.0 + self.global_step, on_epoch=True, batch_size=1)
        self.log("mean", self.mean, on_epoch=True)
        self.log("correlation", self.rank_correlation, on_step=False, on_epoch=True)
        rates = [group["lr"] for group in self.optimizers().param_groups]
        self.events.append(
            ("batch", self.current_epoch, self.global_step, torch.cat(parts).tolist(), rates, loss.item())
        )
        return loss

    def validation_step(self, _):
        self.log("val", 1.0 + self.global_step + torch.rand(()), batch_size=1)

    def on_validation_end(self):
        self.events.append(("validated", self.global_step, self.trainer.callback_metrics["val"].item()))

    def on_train_epoch_start(self):
        self.events.append(("epoch", self.current_epoch))

    def on_train_epoch_end(self):
        names = ("rising_epoch", "mean_epoch", "correlation")
        self.events.append(("ended", *(self.trainer.callback_metrics[name].item() for name in names)))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([each for each in self.parameters() if each.requires_grad], lr=0.01, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": self.monitor}}

    def train_dataloader(self):
        return self.loaders()

    def val_dataloader(self):
        return DataLoader(range(2))


class SavesEverywhere(pl.callbacks.Checkpoint):
    """Notes how many events had happened by each save."""

    def __init__(self, folder):
        self.folder, self.saves = folder, []

    def save(self, trainer, task, *_):
        if not trainer.fit_loop._should_accumulate() or trainer.accumulate_grad_batches == 1:
            trainer.save_checkpoint(path := self.folder / f"{len(self.saves)}.ckpt")
            self.saves.append((path, len(task.events)))

    on_train_batch_end = on_train_epoch_end = save

    def on_validation_end(self, trainer, task):
        self.save(trainer, task)
        self.saves[-1] = self.saves[-1][0], self.saves[-1][1] + 1  # the module's own hook comes after a callback's


class Unsized(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(torch.randperm(self.length))


def several(mode, unsized=False):
    sizes = (4, 10)
    return lambda: CombinedLoader(
        [DataLoader(Unsized(n) if unsized else range(n), 2, shuffle=not unsized) for n in sizes], mode
    )


def fit(task, path=None, callbacks=(), **settings):
    layout, settings = "ddp" if world_size() > 1 else "single", {"max_epochs": 3} | settings
    trainer = trainer_for(
        layout, plugins=[ShardedCheckpointIO()], callbacks=list(callbacks), use_distributed_sampler=True, **settings
    )
    trainer.fit(task, ckpt_path=path)
    return trainer


CASES = {
    "a plateau in validation": ({}, {}, list),
    "a plateau in training": ({"monitor": "rising_epoch"}, {}, list),
    "a plateau in a torchmetric": ({"monitor": "mean_epoch"}, {"limit_val_batches": 0}, list),
    "early stopping": ({}, {"max_epochs": 9}, lambda: [stock.EarlyStopping("val", patience=2)]),
    "an unfrozen backbone": ({}, {}, lambda: [stock.BackboneFinetuning(1)]),
    "a limit in steps": (
        {"monitor": "rising_epoch"},
        {"max_epochs": None, "max_steps": 11, "limit_val_batches": 0},
        list,
    ),
    "an interval across epochs": (
        {"monitor": "rising_epoch"},
        {"val_check_interval": 3, "check_val_every_n_epoch": None},
        list,
    ),
    "a schedule of accumulation": ({}, {}, lambda: [stock.GradientAccumulationScheduler({1: 2})]),
    "reloaded loaders": ({}, {"reload_dataloaders_every_n_epochs": 2}, list),
    "no DataLoader": ({"loaders": lambda: torch.arange(8).view(4, 2)}, {}, list),
    "loaders that cycle": ({"loaders": several("max_size_cycle")}, {"max_epochs": 2}, list),
    "streams that cycle": ({"loaders": several("max_size_cycle", unsized=True)}, {"max_epochs": 2}, list),
    "loaders that run out": ({"loaders": several("max_size")}, {"max_epochs": 2}, list),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_events_after_any_save_are_those_of_the_uninterrupted_run(tmp_path, case):
    arguments, settings, callbacks = CASES[case]

    def job():
        fit(whole := Events(**arguments), None, [*callbacks(), saver := SavesEverywhere(tmp_path)], **settings)
        last_batch = max(number for number, each in enumerate(whole.events) if each[0] == "batch")
        for path, done in (each for each in saver.saves if each[1] <= last_batch):
            fit(resumed := Events(**arguments), path, callbacks(), **settings)
            assert resumed.events == whole.events[done:], (path, resumed.events[:3], whole.events[done:][:3])
        return len(saver.saves)

    assert ranks.run(1, job)[0] >= 12


def batches_in(task):
    return [each for each in task.events if each[0] == "batch"]


def test_a_run_that_a_limit_stopped_goes_on_in_the_same_epoch_unless_its_data_is_other(tmp_path):
    def job():
        settings = {"limit_val_batches": 0}
        fit(whole := Events("rising_epoch"), **settings)
        fit(Events("rising_epoch"), max_steps=6, **settings).save_checkpoint(tmp_path / "a.ckpt")
        fit(resumed := Events("rising_epoch"), tmp_path / "a.ckpt", **settings)
        assert batches_in(resumed) == batches_in(whole)[6:]
        with our_warnings() as said:
            fit(other := Events("rising_epoch", lambda: DataLoader(range(2), 2)), tmp_path / "a.ckpt", **settings)
        return [each[1:4] for each in batches_in(other)], said

    ((batches, said),) = ranks.run(1, job)
    assert batches == [(2, 6, [0, 1])]
    assert ["the data has changed" in each for each in said] == [True]


def test_batches_whose_gradients_were_not_applied_are_trained_on_again(tmp_path):
    def job():
        settings = {"accumulate_grad_batches": 2, "val_check_interval": 3}
        fit(whole := Events(), None, [checkpoints_in(tmp_path, save_top_k=-1)], **settings)
        fit(resumed := Events(), tmp_path / "step=1.ckpt", **settings)
        validations = [[each[1] for each in task.events if each[0] == "validated"] for task in (whole, resumed)]
        assert validations[1] == validations[0][1:]
        assert [each[1:4] for each in batches_in(resumed)[:2]] == [each[1:4] for each in batches_in(whole)[2:4]]
        assert batches_in(resumed)[0][-1] == batches_in(whole)[2][-1]

    ranks.run(1, job)


def test_the_step_that_was_resumed_from_is_not_saved_a_second_time(tmp_path):
    def job():
        for path, steps in ((None, 3), (tmp_path / "step=3.ckpt", 5)):
            saver = checkpoints_in(tmp_path, every_n_train_steps=3, save_top_k=-1)
            fit(Events(), path, [saver], accumulate_grad_batches=2, max_steps=steps)

    ranks.run(1, job)
    assert [each.name for each in tmp_path.iterdir()] == ["step=3.ckpt"]


def test_a_hook_that_needs_the_epochs_batches_does_not_stop_a_resume_at_its_end(tmp_path):
    class Collects(Events):
        def on_train_epoch_end(self):
            max(batches_in(self))

    def job():
        fit(Collects(), None, [checkpoints_in(tmp_path, every_n_train_steps=4, save_top_k=-1)])
        with our_warnings() as said:
            fit(resumed := Collects(), tmp_path / "step=4.ckpt")
        return [each[1:3] for each in batches_in(resumed)], said

    ((batches, said),) = ranks.run(1, job)
    assert batches == [(step // 4, step) for step in range(4, 12)]
    assert ["a hook failed with no batch before it" in each for each in said] == [True]


def test_a_stream_that_cannot_be_read_again_loses_nothing_between_epochs(tmp_path):
    class Queue(IterableDataset):
        items = itertools.count()

        def __iter__(self):
            return (next(self.items) for _ in range(4))

    def job(epochs, path):
        fit(task := Events(loaders=lambda: DataLoader(Queue(), 2)), path, max_epochs=epochs).save_checkpoint(
            tmp_path / "a.ckpt"
        )
        return [each[3] for each in batches_in(task)]

    ranks.run(1, job, 1, None)
    assert ranks.run(1, job, 2, tmp_path / "a.ckpt") == [[[0, 1], [2, 3]]]


def test_several_loaders_go_on_at_another_size(tmp_path):
    def job(path):
        task = Events(loaders=lambda: CombinedLoader([DataLoader(range(n, n + 24), 2) for n in (0, 100)], "min_size"))
        fit(task, path, [checkpoints_in(tmp_path, every_n_train_steps=3, save_top_k=-1)] * (path is None), max_epochs=1)
        return [sample for each in batches_in(task)[: 3 if path is None else None] for sample in each[3]]

    seen = itertools.chain(*ranks.run(2, job, None), *ranks.run(3, job, tmp_path / "step=3.ckpt"))
    assert sorted(seen) == [*range(24), *range(100, 124)]


def test_a_tuners_callback_may_load_in_the_middle_of_a_resumed_fit(tmp_path):
    class Tuned(Events):
        lr = 0.01

    class Finds(stock.LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, task):
            if trainer.current_epoch == 1 and self.optimal_lr is None:
                self.lr_find(trainer, task)

    def job():
        fit(Tuned(), max_epochs=1).save_checkpoint(tmp_path / "a.ckpt")
        return fit(Tuned(), tmp_path / "a.ckpt", [Finds(num_training_steps=3, update_attr=False)]).global_step

    assert ranks.run(1, job) == [12]


def test_a_validation_that_an_exception_interrupted_is_repeated_exactly(tmp_path):
    class Fails(Events):
        def validation_step(self, batch):
            super().validation_step(batch)
            raise InterruptedError

    def job():
        fit(whole := Events())
        with pytest.raises(InterruptedError):
            fit(Fails(), None, [stock.OnExceptionCheckpoint(tmp_path)])
        fit(resumed := Events(), tmp_path / "on_exception.ckpt")
        assert resumed.events == whole.events[5:]

    ranks.run(1, job)
