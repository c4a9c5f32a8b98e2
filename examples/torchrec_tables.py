"""Train torchrec tables split by columns on 2 GPUs, then continue with each table whole on one of 3.

    torchrun --nproc-per-node 2 examples/torchrec_tables.py columns runs/tables
    torchrun --nproc-per-node 3 examples/torchrec_tables.py tables runs/tables

The first command saves at step 10 and trains on, so both print the same losses from there. Without GPUs it runs on CPU.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import column_wise, construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import sharded_ckpt

ROWS = {"users": 101, "films": 53}
SAVE_AT, STEPS, BATCH = 10, 15, 48


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        tables = [
            EmbeddingBagConfig(name=name, num_embeddings=rows, embedding_dim=16, feature_names=[name])
            for name, rows in ROWS.items()
        ]
        self.tables = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.top = nn.Linear(32, 1)

    def forward(self, features):
        return self.top(self.tables(features).values()).squeeze(1)


def shard(model, split, device):
    size = dist.get_world_size()
    placements = {
        name: column_wise(ranks=list(range(size))) if split == "columns" else table_wise(rank=number % size)
        for number, name in enumerate(ROWS)
    }
    apply_optimizer_in_backward(torch.optim.Adagrad, model.tables.parameters(), {"lr": 0.1})
    plan = construct_module_sharding_plan(model.tables, placements, device_type=device.type)
    return DistributedModelParallel(model, device=device, plan=ShardingPlan({"tables": plan}))


def loss_at(step, model, device):
    """Each step has one global batch, so the losses do not depend on the number of ranks."""
    generator = torch.Generator().manual_seed(step)
    ids = torch.stack([torch.randint(rows, (BATCH,), generator=generator) for rows in ROWS.values()])
    ids = ids[:, dist.get_rank() :: dist.get_world_size()].contiguous().to(device)
    features = KeyedJaggedTensor.from_lengths_sync(list(ROWS), ids.flatten(), torch.ones_like(ids).flatten())
    loss = nn.functional.mse_loss(model(features), ids.float().sin().sum(0))
    dist.all_reduce(total := loss.detach().clone())
    if dist.get_rank() == 0:
        print(f"step {step} loss {total / dist.get_world_size():.5f}", flush=True)
    return loss


def main(split, path):
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model = shard(Recommender(), split, device)
    dense = torch.optim.Adam(model.module.top.parameters(), lr=0.01)

    # The fused optimizer is an entry like any other, even on a rank that holds no table.
    state = {"model": model, "fused": model.fused_optimizer, "dense": dense, "step": 0}
    if split == "tables":
        sharded_ckpt.load(path, state)
    for step in range(state["step"], STEPS):
        if split == "columns" and step == SAVE_AT:
            sharded_ckpt.save(path, state | {"step": step})
        loss_at(step, model, device).backward()  # this also updates the tables
        dense.step()
        dense.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
