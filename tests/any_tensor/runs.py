"""Quantised training runs on CPU, and their state as the libraries themselves decode it."""

import pytest
import torch
from torch import nn

from tests.support.layouts import LAYOUTS
from tests.support.training import VOCABULARY

pytest.importorskip("torchao")
pytest.importorskip("bitsandbytes")


class Wide(nn.Module):
    """Large enough to be quantised. With 192 rows, blocks line up on 1, 2 and 3 ranks. With 100, they do not."""

    def __init__(self, seed=0, rows=192):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, 128)
        self.blocks = nn.ModuleList([nn.Linear(128, rows), nn.Linear(rows, 192)])
        self.head = nn.Linear(192, VOCABULARY)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = torch.tanh(block(x))
        return nn.functional.cross_entropy(self.head(x).float().flatten(0, 1), tokens.roll(1, 1).flatten())


def without_a_compiler():
    torch.compile = lambda function=None, **options: function or (lambda each: each)


def optimizer_named(name):
    import bitsandbytes
    import torchao.optim

    without_a_compiler()
    kind = {"bitsandbytes": bitsandbytes.optim.AdamW8bit, "AdamW": torch.optim.AdamW}.get(name)
    return lambda parameters: (kind or getattr(torchao.optim, name))(parameters, lr=0.002)


def start(layout, optimizer, seed=0, rows=192):
    return LAYOUTS[layout](Wide(seed, rows), make_optimizer=optimizer_named(optimizer))


def decoded(value):
    """Of a local tensor."""
    value = value.to_local() if hasattr(value, "to_local") else value
    return value.detach().clone() if type(value) in (torch.Tensor, nn.Parameter) else value.dequantize()


def local_state(optimizer):
    """This rank's state, down to the codes and scales."""

    def parts(value):
        value = value.to_local() if hasattr(value, "to_local") else value
        if not hasattr(value, "__tensor_flatten__"):
            return value.clone() if torch.is_tensor(value) else value
        return type(value).__name__, {name: getattr(value, name).clone() for name in value.__tensor_flatten__()[0]}

    optimizer = getattr(optimizer, "optimizer", optimizer)
    tensors = [each for group in optimizer.param_groups for each in group["params"]]
    return [{key: parts(value) for key, value in optimizer.state.get(each, {}).items()} for each in tensors]
