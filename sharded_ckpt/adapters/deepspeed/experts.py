"""DeepSpeed's MoE layers, in which every rank numbers its own experts from 0."""

import sys
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import nn

from sharded_ckpt.adapters.libraries import loaded_class
from sharded_ckpt.adapters.model import Model
from sharded_ckpt.errors import CheckpointError
from sharded_ckpt.state.shards import Peers, peers_of


def expose(root: nn.Module, modules: Iterable[nn.Module], model: Model) -> None:
    """In the plain model, each expert has its number among those of all ranks."""
    kind = loaded_class("deepspeed.moe.sharded_moe", "MOELayer")
    layers: list[Any] = [] if kind is None else [each for each in modules if isinstance(each, kind)]
    for layer in (each for each in layers if each.ep_size > 1):
        if layer.ep_group is None:
            raise CheckpointError("an MoE layer does not know its ranks yet. Call deepspeed.initialize first.")
        experts, first = layer.experts.deepspeed_experts, dist.get_rank(layer.ep_group) * layer.num_local_experts
        plain = {name: each for mapping, name, each in model.edits if mapping is experts._modules}
        numbered = {str(first + int(name)): plain.get(name, each) for name, each in experts._modules.items()}
        model.edits.append((vars(experts), "_modules", numbered))


def replicas_of(parameter: Any, otherwise: Peers) -> Peers:
    """An expert is on only some of the data-parallel ranks."""
    if getattr(parameter, "allreduce", True):
        return otherwise
    return peers_of(sys.modules["deepspeed.utils.groups"]._get_expert_data_parallel_group(parameter.group_name))
