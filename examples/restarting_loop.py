"""A bare FSDP2 loop that resumes by itself. With --interrupt it is signalled, and then killed with the loss of a disk.

torchrun --nproc-per-node 2 --max-restarts 2 examples/restarting_loop.py FOLDER --interrupt
"""

import os
import shutil
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import sharded_ckpt

STEPS, SIGNALLED_IN, KILLED_IN = 12, 3, 8

folder, is_interrupted = Path(sys.argv[1]).absolute(), "--interrupt" in sys.argv
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
# torchrun keeps its store across restarts, and torch would find the addresses of the dead ranks in it.
store, rank, world_size = next(dist.rendezvous("env://"))
dist.init_process_group(store=dist.PrefixStore(f"attempt-{attempt}", store), rank=rank, world_size=world_size)

torch.manual_seed(0)
model = fully_shard(nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1)).to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
data = torch.Generator().manual_seed(rank)  # each rank gets its own stream back
state = {"model": model, "optimizer": optimizer, "data": data, "step": 0}

# A working directory for each rank stands for a node. On a cluster, local_dir is something like /dev/shm/checkpoints.
(node := folder / f"node-{rank}").mkdir(parents=True, exist_ok=True)
os.chdir(node)


def interrupt(step: int) -> None:
    if (step, attempt) == (SIGNALLED_IN, 0):
        os.kill(os.getpid(), signal.SIGTERM)
    if (step, attempt) == (KILLED_IN, 1):
        shutil.rmtree("fast", ignore_errors=True)
        os.kill(os.getpid(), signal.SIGKILL)


options = {"save_on_signal": True, "local_dir": "fast", "local_every": 1}
with sharded_ckpt.Checkpointer(folder / "durable", every=10, keep=2, **options) as checkpoints:
    checkpoints.resume(state)
    for step in range(state["step"] + 1, STEPS + 1):
        if is_interrupted and rank == world_size - 1:
            interrupt(step)
        rows = torch.randn(32, 16, generator=data).to(device)
        loss = (model(rows) - rows.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            # One write for the whole line, so that the line of a background save cannot land inside it.
            print(f"attempt {attempt} step {step} loss {loss.item():.8f}\n", end="", flush=True)
        checkpoints.step(step, state)

dist.destroy_process_group()
