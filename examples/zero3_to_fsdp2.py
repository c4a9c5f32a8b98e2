"""Train under DeepSpeed ZeRO-3 on 2 GPUs, then continue under FSDP2 on 3, with no conversion step.

    torchrun --nproc-per-node 2 examples/zero3_to_fsdp2.py zero3 runs/step-10
    torchrun --nproc-per-node 3 examples/zero3_to_fsdp2.py fsdp2 runs/step-10

The first command saves at step 10 and trains on, so both print the same losses from there. Without GPUs it runs on CPU.
"""

import os
import sys

import torch
import torch.distributed as dist
import without_gpus
from torch import nn
from torch.distributed.fsdp import fully_shard

import sharded_ckpt

SAVE_AT, STEPS, BATCH = 10, 15, 48


def build(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 101), nn.GELU(), nn.Linear(101, 1)).to(device)


def optimizer_and_scheduler(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)


def loss_at(step, model, device):
    """Each step has one global batch, so the losses do not depend on the number of ranks."""
    inputs = torch.randn(BATCH, 32, generator=torch.Generator().manual_seed(step))
    inputs = inputs[dist.get_rank() :: dist.get_world_size()].to(device)
    loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
    dist.all_reduce(total := loss.detach().clone())
    if dist.get_rank() == 0:
        print(f"step {step} loss {total / dist.get_world_size():.5f}", flush=True)
    return loss


def start_under_zero3(path, device):
    import deepspeed

    if device.type == "cpu":
        without_gpus.allow_deepspeed()
    model = build(device)
    optimizer, scheduler = optimizer_and_scheduler(model)
    config = {
        "train_batch_size": BATCH,
        "gradient_clipping": 0.0,  # the FSDP2 loop does not clip either
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 100_000},
    }
    engine, optimizer, _, _ = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config
    )
    for step in range(STEPS):
        if step == SAVE_AT:
            # The engine is the model. Each rank writes its own partitions.
            sharded_ckpt.save(path, {"model": engine, "optimizer": optimizer, "scheduler": scheduler, "step": step})
        engine.backward(loss_at(step, engine, device))
        engine.step()


def continue_under_fsdp2(path, device):
    model = fully_shard(build(device))
    optimizer, scheduler = optimizer_and_scheduler(model)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}
    sharded_ckpt.load(path, state)  # each rank reads only its own rows
    for step in range(state["step"], STEPS):
        loss_at(step, model, device).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


def main(layout, path):
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    {"zero3": start_under_zero3, "fsdp2": continue_under_fsdp2}[layout](path, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
