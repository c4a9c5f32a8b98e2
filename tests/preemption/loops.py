"""One script for each host, which is the same for a first launch and for a restart. Each returns its losses by step."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

import lightning.pytorch as pl
import torch
from lightning.fabric import Fabric
from torch.utils.data import DataLoader

import accelerate_ckpt
import lightning_ckpt
import sharded_ckpt
from tests.support.accelerate_runs import Remembers, accelerator_for, forget_accelerators
from tests.support.lightning_runs import checkpoints_in, trainer_for
from tests.support.training import Net, adamw, batch, mean_over_ranks, rank_and_size, wrap


@dataclass
class Job:
    folder: object
    every: int = 100
    steps: int = 8
    keep: int = 2
    options: dict = field(default_factory=dict)
    at_step: Callable = int  # called in the middle of each step, with its number from 1
    poisoned_from: int = 1000
    losses: dict = field(default_factory=dict)

    def loss(self, model, done):
        self.at_step(done + 1)
        loss = model(batch(done, *rank_and_size()))
        self.losses[done + 1] = mean_over_ranks(loss)
        return loss * (torch.nan if done + 1 >= self.poisoned_from else 1)


def bare(job):
    model = wrap(Net(), "fsdp2")
    state = {"model": model, "optimizer": (optimizer := adamw(model.parameters())), "step": 0}
    with sharded_ckpt.Checkpointer(job.folder, every=job.every, keep=job.keep, **job.options) as checkpoints:
        checkpoints.resume(state)
        for step in range(state["step"], job.steps):
            job.loss(model, step).backward()
            optimizer.step(), optimizer.zero_grad()
            checkpoints.step(step + 1, state)
    return job.losses


def with_fabric(job):
    plugins = [lightning_ckpt.ShardedCheckpointIO(**job.options)]
    (fabric := Fabric(accelerator="cpu", devices=rank_and_size()[1], strategy="ddp", plugins=plugins)).launch()
    model, optimizer = fabric.setup(net := Net(), adamw(net.parameters()))
    fabric.load(job.folder, state := {"model": model, "optimizer": optimizer, "step": 0})
    for step in range(state["step"], job.steps):
        fabric.backward(job.loss(model, step))
        optimizer.step(), optimizer.zero_grad()
        lightning_ckpt.step(fabric, job.folder, step + 1, state)
        if (step + 1) % job.every == 0:
            fabric.save(f"{job.folder}/{step + 1}.ckpt", state)
    return job.losses


class Task(pl.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.net, self.job = Net(), job

    def training_step(self, _):
        return self.job.loss(self.net, self.global_step)

    def configure_optimizers(self):
        return adamw(self.parameters())


def with_lightning(job, **settings):
    settings = settings or {"callbacks": [checkpoints_in(job.folder, every_n_train_steps=job.every)]}
    plugins = [lightning_ckpt.ShardedCheckpointIO(**job.options)]
    trainer = trainer_for("ddp", plugins=plugins, max_steps=job.steps, default_root_dir=job.folder, **settings)
    trainer.fit(Task(job), DataLoader(range(3)))
    return job.losses


def with_accelerate(job, has_loader=True):
    from accelerate.utils import ProjectConfiguration

    project = ProjectConfiguration(str(job.folder), automatic_checkpoint_naming=True, total_limit=job.keep)
    accelerate_ckpt.enable(accelerator := accelerator_for("ddp", project_config=project), **job.options)
    model, optimizer, loader = accelerator.prepare(net := Net(), adamw(net.parameters()), DataLoader(range(6000)))
    accelerator.register_for_checkpointing(done := Remembers(0))
    if job.options.get("auto_resume"):
        accelerator.load_state()
    for _ in loader if has_loader else range(100):
        if done.value == job.steps:
            break
        accelerator.backward(job.loss(model, done.value))
        optimizer.step(), optimizer.zero_grad()
        done.value += 1
        if done.value % job.every == 0:
            accelerator.save_state()
        if not has_loader:
            accelerate_ckpt.step(accelerator)
    torch.distributed.destroy_process_group, stock = lambda *_: None, torch.distributed.destroy_process_group
    accelerator.end_training()
    torch.distributed.destroy_process_group = stock
    return job.losses


def with_trainer(job):
    import transformers

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return job.loss(model, self.state.global_step)

        def create_optimizer(self, *_):
            self.optimizer = self.optimizer or adamw(self.model.parameters())
            return self.optimizer

    forget_accelerators()
    os.environ["ACCELERATE_USE_CPU"] = "true"
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "remove_unused_columns": False}
    plain = {"max_grad_norm": 0, "lr_scheduler_type": "constant", "ddp_find_unused_parameters": False}
    saving = {"max_steps": job.steps, "save_steps": job.every, "save_total_limit": job.keep}
    net = Net()
    net.head.weight = torch.nn.Parameter(net.head.weight.clone())  # safetensors refuses a tie
    trainer = Trainer(
        net, transformers.TrainingArguments(job.folder, **quiet, **plain, **saving), train_dataset=[{"x": 0}] * 9000
    )
    accelerate_ckpt.enable(trainer.accelerator, **job.options)
    trainer.train()
    return job.losses


LOOPS = {
    "bare": bare,
    "fabric": with_fabric,
    "lightning": with_lightning,
    "accelerate": with_accelerate,
    "trainer": with_trainer,
}
