"""Train on three nodes with a disk each, lose one of them, and resume on the other two.

    python examples/node_local.py

Each process stands for a node, and its working directory for that node's disk. On a cluster, launch `train` with
torchrun and give it a path on the local SSD.
"""

import os
import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import sharded_ckpt


def train(last_step: int) -> list[float]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    state = {"model": model, "optimizer": optimizer, "step": 0}

    if path := sharded_ckpt.latest("run"):
        sharded_ckpt.load(path, state)
        if dist.get_rank() == 0:
            print(f"Resumed {path} on {dist.get_world_size()} ranks", flush=True)

    losses = []
    for step in range(state["step"] + 1, last_step + 1):
        inputs = torch.randn(16, 8, generator=torch.Generator().manual_seed(step))
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step % 4 == 0:
            sharded_ckpt.save(f"run/step-{step}", state | {"step": step}, replicas=2)  # each file on two disks
    return losses


def node(rank: int, disks: list[Path], rendezvous: Path, results: torch.multiprocessing.SimpleQueue) -> None:
    disks[rank].mkdir(exist_ok=True)
    os.chdir(disks[rank])
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=len(disks))
    losses = train(last_step=7)
    if rank == 0:
        results.put(losses)
    dist.barrier()
    dist.destroy_process_group()


def launch(disks: list[Path]) -> list[float]:
    results = torch.multiprocessing.get_context("fork").SimpleQueue()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = disks, Path(scratch, "rendezvous"), results
        torch.multiprocessing.start_processes(node, arguments, nprocs=len(disks), start_method="fork")
    return results.get()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cluster:
        a, b, c = (Path(cluster, name) for name in "abc")
        first = launch([a, b, c])
        shutil.rmtree(a)
        print("Rank 0's node is gone, and its disk with it", flush=True)
        second = launch([c, b])
    torch.testing.assert_close(second, first[4:], rtol=1e-5, atol=0)
    print(f"The losses of steps 5 to 7, {[round(loss, 4) for loss in second]}, match those of a run that lost nothing")
