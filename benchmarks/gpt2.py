"""A real model for the end-to-end figures: distilgpt2's architecture and size, with random weights."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.states import digest
from benchmarks.timing import from_all_ranks

Fingerprint = dict[str, list[bytes]]
MOMENTS = ("exp_avg", "exp_avg_sq")
_PIECES = 6  # every tensor's size divides by it, and it divides among 2 ranks and among 3


def distilgpt2(smoke: bool, blank: bool = False) -> GPT2LMHeadModel:
    """A blank one, of zeros, is quick to make and is for a load to fill."""
    config = GPT2Config(n_layer=1, n_embd=12, n_head=1, n_positions=64) if smoke else GPT2Config(n_layer=6)
    with torch.device("meta"):
        model = GPT2LMHeadModel(config)
    model.to_empty(device="cpu").tie_weights()
    torch.manual_seed(0)
    for each in model.parameters():
        each.detach().zero_() if blank else each.detach().uniform_(-0.02, 0.02)
    return model


def adamw(parameters: Iterable[nn.Parameter]) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameters, lr=1e-4)


def loss_of(model: nn.Module) -> torch.Tensor:
    tokens = torch.randint(50257, (1, 32))
    return model(tokens, labels=tokens, use_cache=False).loss


def local_tensors(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    """This rank's part of each weight and moment."""
    found = {}
    for name, weight in model.named_parameters():
        found[name] = weight
        found |= {f"{name}:{key}": optimizer.state[weight][key] for key in MOMENTS}
    return {name: (each.to_local() if isinstance(each, DTensor) else each).detach() for name, each in found.items()}


def change(tensors: dict[str, torch.Tensor]) -> None:
    """Changes every element, as a step would, in a fraction of a step's time."""
    torch._foreach_add_([each.view(torch.int32) for each in tensors.values()], 1)


def fingerprint(tensors: dict[str, torch.Tensor]) -> Fingerprint:
    """Under ZeRO-3 it does not depend on the world size."""
    count = _PIECES // dist.get_world_size()
    own = {name: [digest([piece]) for piece in each.flatten().tensor_split(count)] for name, each in tensors.items()}
    by_rank = from_all_ranks(own)
    return {name: [piece for each in by_rank for piece in each[name]] for name in own}
