"""Trains from one step to another, under FSDP2 if there are several ranks."""

import json
import sys
from pathlib import Path

import lightning.pytorch as pl
from torch.utils.data import DataLoader
from training import Net, adamw, batch, mean_over_ranks, rank_and_size, schedule, shard

import sharded_ckpt
from lightning_ckpt import ShardedCheckpointIO

size, first, last = map(int, sys.argv[1:])
losses = []


class Task(pl.LightningModule):
    def configure_model(self):
        self.net = shard(Net(first), mesh=self.device_mesh["data_parallel"]) if size > 1 else Net(first)

    def training_step(self, _):
        loss = self.net(batch(self.global_step, *rank_and_size()))
        losses.append(mean_over_ranks(loss))
        return loss

    def configure_optimizers(self):
        optimizer = adamw(self.parameters())
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule(optimizer), "interval": "step"}}


trainer = pl.Trainer(
    accelerator="cpu",
    devices=size,
    strategy=pl.strategies.ModelParallelStrategy(size, 1) if size > 1 else "auto",
    plugins=[ShardedCheckpointIO()],
    max_steps=last,
    use_distributed_sampler=False,
    barebones=True,
)
trainer.fit(Task(), DataLoader([0]), ckpt_path="lightning.ckpt" if first else None)
trainer.save_checkpoint("lightning.ckpt")
if trainer.is_global_zero:
    Path("result.json").write_text(json.dumps([sharded_ckpt.__file__, trainer.world_size, losses]))
