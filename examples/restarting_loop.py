"""A bare FSDP2 loop that saves in the background, is killed once, and resumes by itself.

torchrun --nproc-per-node 2 --max-restarts 1 examples/restarting_loop.py FOLDER
"""

import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import sharded_ckpt

STEPS, KILLED_AT = 8, 5

folder = sys.argv[1]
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

# None only if no save was ever begun. A save that the kill interrupted is skipped.
if (path := sharded_ckpt.latest(folder)) is not None:
    sharded_ckpt.load(path, state)

while state["step"] < STEPS:
    rows = torch.randn(32, 16, generator=data).to(device)
    loss = (model(rows) - rows.sum(1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    state["step"] += 1
    if rank == 0:
        print(f"attempt {attempt} step {state['step']} loss {loss.item():.8f}", flush=True)
    sharded_ckpt.save_async(f"{folder}/step-{state['step']}", state)
    if (state["step"], attempt, rank) == (KILLED_AT, 0, world_size - 1):
        os.kill(os.getpid(), signal.SIGKILL)

dist.destroy_process_group()  # the last save goes on, and the process waits for it before it exits
