"""One ordinary training script for each host. Each runs one leg of a job, and returns what its optimizer steps saw."""

import contextlib
import math
import os
import random
from dataclasses import dataclass, field
from typing import NamedTuple

import lightning.pytorch as pl
import torch
from lightning.fabric import Fabric
from torch import nn

import accelerate_ckpt
import sharded_ckpt
from lightning_ckpt import ShardedCheckpointIO
from tests.data.loaders import SAMPLES, Numbers, make_loader
from tests.support.accelerate_runs import Remembers, accelerator_for
from tests.support.lightning_runs import trainer_for
from tests.support.training import rank_and_size


@dataclass
class Leg:
    folder: str
    loader: str = "shuffled"
    batch_size: int = 2
    accumulation: int = 1
    epochs: int = 2
    length: int = SAMPLES
    noise: bool = False
    resume: int | None = None  # a step that was saved
    steps: int | None = None  # after which this leg saves and stops. Without it, it runs to the end
    saves_all: bool = False
    options: dict = field(default_factory=dict)

    def path(self, step):
        return f"{self.folder}/checkpoint-{step}"

    def make_loader(self, distributes=False):
        return make_loader(self.loader, self.batch_size, distributes=distributes, length=self.length, noise=self.noise)

    def stops_at(self, step):
        return self.steps is not None and step == (self.resume or 0) + self.steps

    def saves_at(self, step):
        return self.saves_all or self.stops_at(step)


class Step(NamedTuple):
    number: int
    epoch: int
    samples: list
    rate: float
    loss: float


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 8), nn.Dropout(0.25), nn.Linear(8, 1))
        self.steps, self._samples, self._loss = [], [], 0.0

    def forward(self, x):
        loss = (self.net(x.float()[:, None] / SAMPLES) - random.random()).square().mean()
        self._samples += x.long().tolist()
        self._loss += loss.item()
        return {"loss": loss}

    def note_step(self, number, epoch, optimizer):
        self.steps.append(Step(number, epoch, self._samples, optimizer.param_groups[0]["lr"], self._loss))
        self._samples, self._loss = [], 0.0


def start(leg):
    """A resumed script has other random numbers than the first had, until they are restored."""
    torch.manual_seed(0 if leg.resume is None else 1)
    random.seed(leg.resume or 0)
    Numbers.loaded.clear()
    model = Model()
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)


def decay(optimizer, steps):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: max(0.0, 1 - count / steps))


def steps_in(loader, leg):
    try:
        return math.ceil(len(loader) / leg.accumulation) * leg.epochs
    except TypeError:
        return 1000


class GlobalRandom:
    def state_dict(self):
        return {"torch": torch.get_rng_state(), "python": random.getstate()}

    def load_state_dict(self, state):
        torch.set_rng_state(state["torch"]), random.setstate(state["python"])


def bare(leg, fabric=None):
    model, optimizer = start(leg)
    own_split = fabric is None or "datasets" in leg.loader
    loader = leg.make_loader(distributes=own_split)
    loader = loader if fabric is None else fabric.setup_dataloaders(loader)
    wrapped = nn.parallel.DistributedDataParallel(model)
    state = {"model": wrapped, "optimizer": optimizer, "loader": loader, "step": 0, "epoch": 0, "rng": GlobalRandom()}
    scheduler = state["scheduler"] = decay(optimizer, steps_in(loader, leg))
    if leg.resume is not None:
        fabric.load(leg.path(leg.resume), state) if fabric else sharded_ckpt.load(
            leg.path(leg.resume), state, **leg.options
        )
    for epoch in range(state["epoch"], leg.epochs):
        state["epoch"] = epoch
        for each in (loader.dataset, loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
            getattr(each, "set_epoch", int)(state["epoch"])
        for batch in loader:
            wrapped(**batch)["loss"].backward()
            state["step"] += 1
            model.note_step(state["step"], state["epoch"], optimizer)
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
            if leg.saves_at(state["step"]):
                (fabric or sharded_ckpt).save(leg.path(state["step"]), state)
            if leg.stops_at(state["step"]):
                return model.steps
    return model.steps


def with_fabric(leg):
    size = rank_and_size()[1]
    plugins = [ShardedCheckpointIO(**leg.options)]
    fabric = Fabric(accelerator="cpu", devices=size, strategy="ddp" if size > 1 else "auto", plugins=plugins)
    fabric.launch()
    assert fabric.world_size == size
    return bare(leg, fabric)


class StoppedError(Exception):
    pass


class Task(pl.LightningModule):
    def __init__(self, leg):
        super().__init__()
        self.leg, (self.model, _) = leg, start(leg)

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def train_dataloader(self):
        return self.leg.make_loader(distributes="datasets" in self.leg.loader)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5)
        steps = self.trainer.estimated_stepping_batches
        return [optimizer], [{"scheduler": decay(optimizer, steps if steps > 0 else 1000), "interval": "step"}]

    def on_before_optimizer_step(self, optimizer):
        self.model.note_step(self.global_step + 1, self.current_epoch, optimizer)

    def on_train_batch_end(self, *_):
        if self.trainer.fit_loop._should_accumulate():
            return
        if self.leg.saves_at(self.global_step):
            self.trainer.save_checkpoint(self.leg.path(self.global_step))
        if self.leg.stops_at(self.global_step):
            raise StoppedError


def with_lightning(leg, kind=Task, layout=None, **settings):
    size, task = rank_and_size()[1], kind(leg)
    settings = {"max_epochs": leg.epochs, "accumulate_grad_batches": leg.accumulation} | settings
    settings.setdefault("use_distributed_sampler", "blocks" not in leg.loader)
    layout = layout or ("ddp" if size > 1 else "single")
    trainer = trainer_for(layout, plugins=[ShardedCheckpointIO(**leg.options)], **settings)
    with contextlib.suppress(StoppedError):
        trainer.fit(task, ckpt_path=None if leg.resume is None else leg.path(leg.resume))
    assert trainer.world_size == size
    return task.model.steps


def with_accelerate(leg, skipping="skip_first_batches"):
    from accelerate import DataLoaderConfiguration

    words = leg.loader.split()
    loading = DataLoaderConfiguration(
        use_stateful_dataloader="stateful" in words,
        use_seedable_sampler="seedable" in words,
        split_batches="split" in words,
        dispatch_batches="dispatched" in words,
    )
    accelerator = accelerator_for("ddp", gradient_accumulation_steps=leg.accumulation, dataloader_config=loading)
    accelerate_ckpt.enable(accelerator, **leg.options)
    assert accelerator.num_processes == rank_and_size()[1]
    model, optimizer = start(leg)
    wrapped, prepared, loader = accelerator.prepare(model, optimizer, leg.make_loader())
    length = steps_in(loader, leg) * (1 if "split" in words else accelerator.num_processes)
    scheduler, place = accelerator.prepare(decay(optimizer, length)), Remembers((0, 0, 0))
    accelerator.register_for_checkpointing(place)
    if leg.resume is not None:
        accelerator.load_state(leg.path(leg.resume))
    step, first_epoch, done = place.value
    for epoch in range(first_epoch, leg.epochs):
        by_hand, done = (done, 0) if skipping == "by hand" else (0, done)
        batches = accelerator.skip_first_batches(loader, done) if done and skipping == "skip_first_batches" else loader
        for number, batch in enumerate(batches, done + 1):
            if number <= by_hand:
                continue
            with accelerator.accumulate(wrapped):
                accelerator.backward(wrapped(**batch)["loss"])
                if accelerator.sync_gradients:
                    model.note_step(step := step + 1, epoch, optimizer)
                prepared.step(), scheduler.step(), prepared.zero_grad()
            if accelerator.sync_gradients and leg.saves_at(step):
                place.value = (step, epoch + 1, 0) if loader.end_of_dataloader else (step, epoch, number)
                accelerator.save_state(leg.path(step))
                if leg.stops_at(step):
                    accelerator.wait_for_everyone()
                    return model.steps
        done = 0
    accelerator.wait_for_everyone()
    return model.steps


def with_trainer(leg, is_stock=False, **arguments):
    import transformers

    from tests.support.accelerate_runs import forget_accelerators

    forget_accelerators()
    os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    words, (model, _), epochs = leg.loader.split(), start(leg), []

    class Notes(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, train_dataloader, **_):
            has_run_out = train_dataloader not in train_dataloader.gradient_state.dataloader_references
            model.note_step(state.global_step + 1, train_dataloader.iteration - has_run_out, optimizer)

        def on_epoch_end(self, args, state, control, **_):
            assert state.epoch % 1 == 0 or control.should_training_stop or args.max_steps > 0

        def on_step_end(self, args, state, control, **_):
            epochs.append(state.epoch)
            control.should_save = leg.saves_at(state.global_step)
            control.should_training_stop |= leg.stops_at(state.global_step)

    settings = {
        "num_train_epochs": leg.epochs,
        "per_device_train_batch_size": leg.batch_size,
        "gradient_accumulation_steps": leg.accumulation,
        "learning_rate": 0.05,
        "dataloader_num_workers": 2 * ("workers" in words),
        "dataloader_drop_last": "dropping" in words,
        "accelerator_config": {"dispatch_batches": "dispatched" in words},
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "save_strategy": "no",
        "remove_unused_columns": False,
        "dataloader_pin_memory": False,
    }
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(leg.folder, **settings | arguments),
        train_dataset=leg.make_loader().dataset,
        callbacks=[Notes()],
    )
    if not is_stock:
        accelerate_ckpt.enable(trainer.accelerator, **leg.options)
    trainer.train(None if leg.resume is None else leg.path(leg.resume))
    assert trainer.accelerator.num_processes == rank_and_size()[1]
    assert epochs == sorted(epochs)
    return model.steps


HOSTS = {
    "bare": bare,
    "fabric": with_fabric,
    "lightning": with_lightning,
    "accelerate": with_accelerate,
    "trainer": with_trainer,
}
