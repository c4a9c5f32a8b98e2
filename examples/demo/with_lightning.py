"""Fine-tunes under Lightning with FSDP2. The plugin is the only change from a stock script.

Usage: python with_lightning.py RANKS [CHECKPOINT TO RESUME FROM]
"""

import sys

import lightning as L
import task
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from lightning_ckpt import ShardedCheckpointIO


class FineTune(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.steps = model, {}

    def configure_model(self):
        for module in (*self.model.transformer.h, self.model):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        numbers, rows = batch
        loss = self.model(rows, labels=rows).loss
        self.steps[self.global_step + 1] = (
            self.all_gather(loss).mean().item(),
            self.all_gather(numbers).ravel().tolist(),
        )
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
        max_epochs=1,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model, loader = task.model_and_loader(ranks)
    trainer.fit(fine_tune := FineTune(model), loader, ckpt_path=resume_from)
    if trainer.is_global_zero:
        task.report(fine_tune.steps, trainer.world_size)
