"""Fine-tunes under Lightning with FSDP2. The plugin is the only change from a stock script.

Usage: python with_lightning.py RANKS [CHECKPOINT TO RESUME FROM]
"""

import sys

import lightning as L
import task
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from lightning_ckpt import ShardedCheckpointIO


class FineTune(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.rows = task.model_and_rows()
        self.losses = {}

    def configure_model(self):
        for module in (*self.model.transformer.h, self.model):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, _):
        rows = self.rows[self.global_step, self.global_rank :: self.trainer.world_size]
        loss = self.model(rows, labels=rows).loss
        self.losses[self.global_step + 1] = self.trainer.strategy.reduce(loss.detach().clone()).item()
        return loss

    def configure_optimizers(self):
        optimizer, scheduler = task.optimizer_and_scheduler(self.model)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


if __name__ == "__main__":
    ranks, resume_from = int(sys.argv[1]), next(iter(sys.argv[2:]), None)
    saver = ModelCheckpoint(
        "lightning", "{step}", every_n_train_steps=task.SAVE_AT, save_top_k=0 if resume_from else -1
    )
    trainer = L.Trainer(
        plugins=[ShardedCheckpointIO()],
        strategy=ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1),
        accelerator="cpu",
        devices=ranks,
        max_steps=task.STEPS,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    fine_tune = FineTune()
    trainer.fit(fine_tune, DataLoader([0]), ckpt_path=resume_from)
    if trainer.is_global_zero:
        task.report(fine_tune.losses, trainer.world_size)
