"""DistributedDataParallel, which keeps the parameters that it trains equal on its ranks."""

from typing import Any

from torch import nn

from sharded_ckpt.adapters.model import Model
from sharded_ckpt.adapters.tensors import identity, is_dense, is_sharded
from sharded_ckpt.state.shards import peers_of


def peel(ddp: Any, model: Model) -> nn.Module:
    # Under post-local SGD the ranks' weights differ between averagings.
    drifts = any("post_localSGD" in getattr(hook, "__name__", "") for hook, _ in getattr(ddp, "_comm_hooks", ()))
    named = list(ddp.module.named_parameters(remove_duplicate=False))
    # DDP's reducer knows a parameter of the root module as ".name".
    ignored = {
        id(each) for name, each in named if name in ddp.parameters_to_ignore or f".{name}" in ddp.parameters_to_ignore
    }
    for _, parameter in () if drifts else named:
        synchronised = id(parameter) not in ignored and is_dense(parameter) and not is_sharded(parameter)
        # DDP makes frozen parameters equal only at the start. Some, such as codebooks, are then each rank's own.
        if synchronised and parameter.requires_grad:
            model.replicas[identity(parameter)] = peers_of(ddp.process_group)
    inner: nn.Module = ddp.module
    return inner
