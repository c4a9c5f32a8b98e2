r"""Accelerate with DeepSpeed ZeRO-3: train on 2 GPUs, then continue on 3. The config file switches it on.

    accelerate launch --config_file examples/accelerate_deepspeed.yaml --num_processes 2 \
        examples/accelerate_deepspeed.py runs/accelerate --epochs 2
    accelerate launch --config_file examples/accelerate_deepspeed.yaml --num_processes 3 \
        examples/accelerate_deepspeed.py runs/accelerate --epochs 4 --resume

Without GPUs it runs on CPU.
"""

import argparse

import torch
import without_gpus
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from torch import nn
from torch.utils.data import DataLoader

BATCH = 48  # over all ranks, so the losses do not depend on their number

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()

if not torch.cuda.is_available():
    without_gpus.allow_deepspeed_under_accelerate()

# The older checkpoint is deleted only once the newer one is whole.
project = ProjectConfiguration(args.folder, automatic_checkpoint_naming=True, total_limit=1)
accelerator = Accelerator(project_config=project)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 101), nn.GELU(), nn.Linear(101, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
loader = DataLoader(torch.randn(2 * BATCH, 32), batch_size=BATCH // accelerator.num_processes)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
accelerator.print(f"{type(model).__name__} on {accelerator.num_processes} ranks")

if args.resume:
    accelerator.load_state()  # the newest complete checkpoint, whatever number of ranks saved it

for _ in range(model.global_steps // len(loader), args.epochs):
    for rows in loader:
        loss = nn.functional.mse_loss(model(rows), rows.sin().sum(1, keepdim=True))
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(f"step {model.global_steps} loss {accelerator.gather(loss.detach()).mean():.5f}")
    accelerator.save_state()

accelerator.end_training()
