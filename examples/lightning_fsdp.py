"""Lightning with FSDP: train on 2 GPUs, then continue on 3. The plugin is the only change from a stock script.

    python examples/lightning_fsdp.py runs/lightning --devices 2 --epochs 2
    python examples/lightning_fsdp.py runs/lightning --devices 3 --epochs 4

Without GPUs it runs on CPU.
"""

import argparse

import lightning as L
import torch
import without_gpus
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_ckpt import ShardedCheckpointIO

BATCH = 48  # over all ranks, so the losses do not depend on their number


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 101), nn.GELU(), nn.Linear(101, 1))

    def on_train_start(self):
        self.print(f"{type(self.trainer.model).__name__} on {self.trainer.world_size} ranks")

    def training_step(self, rows):
        loss = nn.functional.mse_loss(self.net(rows), rows.sin().sum(1, keepdim=True))
        self.print(f"step {self.global_step + 1} loss {self.all_gather(loss).mean():.5f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.trainer.model.parameters(), lr=0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--devices", type=int, default=2, help="on each node")
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()

    L.seed_everything(0, verbose=False)
    has_gpus = torch.cuda.is_available()
    trainer = L.Trainer(
        plugins=[ShardedCheckpointIO(async_save=True)],
        strategy=(FSDPStrategy if has_gpus else without_gpus.fsdp_strategy)(auto_wrap_policy={nn.Linear}),
        accelerator="cuda" if has_gpus else "cpu",
        num_nodes=args.nodes,
        devices=args.devices,
        max_epochs=args.epochs,
        callbacks=[ModelCheckpoint(args.folder, save_last="link")],
        logger=False,
        enable_progress_bar=False,
    )
    loader = DataLoader(torch.randn(2 * BATCH, 32), batch_size=BATCH // trainer.world_size, shuffle=True)
    trainer.fit(Regression(), loader, ckpt_path="last")  # starts afresh only if nothing was ever saved
