"""A small model with awkward shapes, and a run whose losses do not depend on the layout or the world size."""

import torch
import torch.distributed as dist
from torch import nn

VOCABULARY, WIDTH, BATCH = 11, 6, 12  # the batch divides among 1, 2, 3, 4 and 6 ranks


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 10)
        self.down = nn.Linear(10, WIDTH)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    """Tied embeddings, rows that split unevenly, and a one-row gate that leaves most ranks an empty shard."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.gate = nn.Linear(WIDTH, 1)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.rand(WIDTH) + 0.5)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        logits = self.head(x * self.scale.to(x.dtype) * torch.sigmoid(self.gate(x)))
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.roll(1, 1).flatten())


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.02, weight_decay=0.1)


def schedule(optimizer):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=12)


def rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def batch(step, rank=0, size=1):
    tokens = torch.randint(VOCABULARY, (BATCH, 5), generator=torch.Generator().manual_seed(step))
    return tokens[rank::size]


def mean_over_ranks(loss):
    loss = loss.detach().float().clone()
    if dist.is_initialized():
        dist.all_reduce(loss)
        loss /= dist.get_world_size()
    return loss.item()


def train(model, optimizers, scheduler, steps):
    losses = []
    optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
    for step in steps:
        loss = model(batch(step, *rank_and_size()))
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if scheduler is not None:
            scheduler.step()
        losses.append(mean_over_ranks(loss))
    return losses


def uninterrupted_losses(steps):
    model = Net()
    optimizer = adamw(model.parameters())
    return train(model, optimizer, schedule(optimizer), range(steps))


def shard(model, **kwargs):
    from torch.distributed.fsdp import fully_shard

    for block in model.blocks:
        fully_shard(block, **kwargs)
    return fully_shard(model, **kwargs)


def wrap(model, layout):
    from torch.distributed.tensor import DTensor

    if layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif layout == "fsdp2":
        model = shard(model)
        assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    else:
        assert layout == "plain"
    return model


def gathered(value):
    value = value.full_tensor() if hasattr(value, "full_tensor") else value
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def by_name(model, optimizer):
    """Whole weights and optimizer state under plain names, found with torch alone."""
    model = getattr(model, "module", model)
    found = {name: gathered(value) for name, value in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        for key, value in sorted(optimizer.state.get(parameter, {}).items()):
            found[f"{name}:{key}"] = gathered(value)
    return found


def stored_by_name(weights, optimizer):
    """The same mapping from what `read` gives."""
    state = {f"{name}:{key}": value for name, each in optimizer["state"].items() for key, value in each.items()}
    return {**weights, **state}
