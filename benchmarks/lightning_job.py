"""distilgpt2 under Lightning's Trainer, with our plugin or without."""

from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from benchmarks import gpt2
from lightning_ckpt import ShardedCheckpointIO
from tests.support.lightning_runs import ChecksLayout, strategy_for, trainer_for, world_size


class Task(pl.LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.after_step: Callable[[], None] | None = None

    def configure_model(self) -> None:
        if self.device_mesh is not None:
            for each in (*self.model.transformer.h, self.model):
                fully_shard(each, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return gpt2.adamw(self.parameters())

    def train_dataloader(self) -> DataLoader[int]:
        return DataLoader(range(2))

    def on_train_batch_start(self, *_: Any) -> int | None:
        self.trainer.should_stop = True
        return None if self.after_step else -1  # a resume ends where its first step would begin

    def training_step(self, _: Any) -> torch.Tensor:
        return gpt2.loss_of(self.model)

    def on_train_batch_end(self, *_: Any) -> None:
        if self.after_step:
            self.after_step()


class LightningJob:
    def __init__(self, layout: str, model: torch.nn.Module, ours: bool, one_file: bool = False) -> None:
        self.task = Task(model)
        plugins = [ShardedCheckpointIO()] if ours else []
        strategy = strategy_for(layout)
        if one_file:
            strategy._save_distributed_checkpoint = False
        self.trainer = trainer_for(
            layout, strategy=strategy, plugins=plugins, callbacks=[ChecksLayout(layout, world_size())], max_epochs=1
        )

    def step_then(self, action: Callable[[], None]) -> None:
        self.task.after_step = action  # once `fit` returns, the wrapper is gone
        self.trainer.fit(self.task)

    def save(self, path: str) -> None:
        self.trainer.save_checkpoint(path)

    def resume(self, path: str) -> None:
        self.trainer.fit(self.task, ckpt_path=path)

    def tensors(self) -> dict[str, torch.Tensor]:
        return gpt2.local_tensors(self.task, self.trainer.optimizers[0])
